//! The larger rings that busy connections earn, of which a process has only a few.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;

use verbs_sys::*;
use weft_transport::{Chore, Direction, Failure, RING_SLACK};

use crate::errand::Errand;
use crate::mr::OwnMemory;
use crate::mr_cache::MrCache;
use crate::rail::Rail;
use crate::wire::LARGE_RING;

/// What one pins.
pub fn footprint() -> usize {
    (LARGE_RING + RING_SLACK).next_multiple_of(rustix::param::page_size())
}

/// Counts a process's, for each direction.
#[derive(Default)]
pub struct LargeRings([AtomicUsize; 2]);

/// What one endpoint needs to get them.
#[derive(Clone, Copy)]
pub struct Source {
    pub counts: &'static LargeRings,
    /// For each direction.
    pub most: usize,
    pub cache: &'static MrCache,
}

struct Ticket(&'static AtomicUsize);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

pub struct LargeRing {
    pub memory: OwnMemory,
    _ticket: Ticket,
}

impl Source {
    pub fn has_room(&self) -> bool {
        self.counts.0[Direction::Tx as usize].load(Relaxed) < self.most
    }

    fn order(
        &self,
        rail: &'static Rail,
        which: Direction,
        chores: &mut Vec<Chore>,
    ) -> Option<Errand<LargeRing>> {
        let (count, cache) = (&self.counts.0[which as usize], self.cache);
        let is_within = count.fetch_add(1, Relaxed) < self.most;
        let _ticket = Ticket(count);
        let remote = match which {
            Direction::Tx => 0,
            Direction::Rx => IBV_ACCESS_REMOTE_WRITE,
        };
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING | remote;
        let allocate = move || {
            let memory = cache.allocate(rail, footprint(), access);
            Ok(LargeRing {
                memory: memory.ok_or(Failure::Exhausted)?,
                _ticket,
            })
        };
        is_within.then(|| Errand::new(chores, allocate))
    }
}

/// A connection's large ring for one direction. It is registered for that connection alone, so that no later user of
/// its memory can be written to by this peer.
#[derive(Default)]
pub enum Holding {
    #[default]
    None,
    Ordered(Errand<LargeRing>),
    Held(LargeRing),
}

impl Holding {
    pub fn reserve(
        &mut self,
        source: &Source,
        rail: &'static Rail,
        which: Direction,
        chores: &mut Vec<Chore>,
    ) -> Poll<Option<&OwnMemory>> {
        *self = match std::mem::take(self) {
            Holding::None => source
                .order(rail, which, chores)
                .map_or(Holding::None, Holding::Ordered),
            Holding::Ordered(errand) if errand.is_done() => {
                errand.take().map_or(Holding::None, Holding::Held)
            }
            same => same,
        };
        match self {
            Holding::Ordered(_) => Poll::Pending,
            _ => Poll::Ready(self.memory()),
        }
    }

    pub fn memory(&self) -> Option<&OwnMemory> {
        match self {
            Holding::Held(ring) => Some(&ring.memory),
            _ => None,
        }
    }
}
