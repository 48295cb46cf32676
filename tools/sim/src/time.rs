//! Virtual time: its units, and the clock with what is due on it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use slab::Slab;
use weft_transport::Instant;

pub const MICROSECOND: Duration = Duration::from_micros(1);
pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);

/// The bits of an entry of `Timeline::order` that hold its slot. The rest keep equal times in order.
const SLOT_BITS: u32 = 26;

pub(crate) struct Timeline<T> {
    now: Instant,
    /// What is due now, in order. It spares a network with no latency the heap.
    due: VecDeque<T>,
    order: BinaryHeap<Reverse<(Instant, u64)>>,
    later: Slab<T>,
    scheduled: u64,
}

impl<T> Timeline<T> {
    pub fn new() -> Self {
        Timeline {
            now: Instant::ZERO + SECOND,
            due: VecDeque::new(),
            order: BinaryHeap::new(),
            later: Slab::new(),
            scheduled: 0,
        }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn schedule(&mut self, at: Instant, item: T) {
        if at <= self.now {
            return self.due.push_back(item);
        }
        let slot = self.later.insert(item) as u64;
        assert!(slot < 1 << SLOT_BITS, "too many packets in flight");
        self.scheduled += 1;
        self.order
            .push(Reverse((at, self.scheduled << SLOT_BITS | slot)));
    }

    pub fn schedule_in(&mut self, delay: Duration, item: T) {
        self.schedule(self.now + delay, item);
    }

    /// Moves the clock to the next item, or to `limit` if that is sooner.
    pub fn advance(&mut self, limit: Instant) -> Option<T> {
        let limit = if self.due.is_empty() {
            limit.max(self.now)
        } else {
            self.now
        };
        let Some(&Reverse((at, entry))) = self.order.peek().filter(|Reverse((at, _))| *at <= limit)
        else {
            self.now = limit;
            return self.due.pop_front();
        };
        self.order.pop();
        self.now = at;
        Some(self.later.remove((entry & ((1 << SLOT_BITS) - 1)) as usize))
    }
}
