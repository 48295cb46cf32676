//! What is due: at the next poll, and at a later time.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use weft_transport::{ConnId, Instant};

use crate::keys::{Freed, PeerId, SideTable};

/// A timer is never cancelled: whoever it names checks its own deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Conn(ConnId),
    Connect(PeerId),
    Retransmit(PeerId),
    Slots,
    KeepAlive,
}

#[derive(Default)]
pub struct Schedule {
    /// Peers that have something to send, each at most once.
    peers: VecDeque<PeerId>,
    is_listed: SideTable<PeerId, bool>,
    /// Someone waits for a connection slot, or one has changed hands.
    slots: bool,
    timers: BinaryHeap<Reverse<(Instant, Timer)>>,
}

impl Schedule {
    /// Gives the peer a turn to send before the next poll returns.
    pub fn push(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.is_listed[peer], true) {
            self.peers.push_back(peer);
        }
    }

    pub fn pop(&mut self) -> Option<PeerId> {
        let peer = self.peers.pop_front()?;
        self.is_listed[peer] = false;
        Some(peer)
    }

    pub fn contains(&self, peer: PeerId) -> bool {
        self.is_listed[peer]
    }

    #[inline]
    pub fn peer_count(&self) -> usize {
        self.peers.len()
    }

    pub fn push_slots(&mut self) {
        self.slots = true;
    }

    pub fn pop_slots(&mut self) -> bool {
        std::mem::take(&mut self.slots)
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.peers.is_empty() || self.slots
    }

    pub fn set_timer(&mut self, at: Instant, timer: Timer) {
        self.timers.push(Reverse((at, timer)));
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.timers
            .peek()
            .map_or(Instant::NEVER, |Reverse((at, _))| *at)
    }

    pub fn next_timer(&self) -> Option<Timer> {
        self.timers.peek().map(|Reverse((_, timer))| *timer)
    }

    pub fn pop_timer(&mut self, now: Instant) -> Option<Timer> {
        if self.next_deadline() > now {
            return None;
        }
        self.timers.pop().map(|Reverse((_, timer))| timer)
    }

    /// Gives back the memory of a storm of timers.
    pub fn shrink(&mut self) {
        self.timers.shrink_to(4 * self.timers.len() + 64);
    }

    pub fn forget(&mut self, freed: &Freed) {
        freed.remove_from(&mut self.peers);
        self.is_listed.forget(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_has_one_turn_however_often_it_asks() {
        let mut schedule = Schedule::default();
        for index in [3, 1, 3, 1] {
            schedule.push(PeerId::new(index));
        }
        assert_eq!(schedule.pop(), Some(PeerId::new(3)));
        schedule.push(PeerId::new(3));
        let rest: Vec<_> = std::iter::from_fn(|| schedule.pop()).collect();
        assert_eq!(rest, [1, 3].map(PeerId::new));
        assert!(!schedule.has_backlog());
    }
}
