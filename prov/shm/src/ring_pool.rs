//! How much shared memory an endpoint's rings may touch. Each is mapped at its largest, and pages count once written.

use weft_transport::Pool;

use crate::layout::{RING, SMALL_RING};

/// With 128 ranks on a host, that is a quarter of a GiB.
const BUDGET: usize = 2 << 20;
/// What a small ring touches: two pages, and half of the connection's first.
const SMALL_COST: usize = 10 << 10;
/// Past this many connections, a ring grows to only half the largest size, so that more can.
const CROWD: usize = 32;

#[derive(Default)]
pub struct RingPool {
    conns: usize,
    /// What rings touch beyond that, slack included.
    grown: usize,
}

fn extra_cost(size: usize) -> usize {
    if size == SMALL_RING {
        0
    } else {
        size + (4 << 10)
    }
}

impl RingPool {
    fn used(&self) -> usize {
        self.conns * SMALL_COST + self.grown
    }

    fn large_size(&self) -> usize {
        if self.conns > CROWD { RING / 2 } else { RING }
    }

    pub fn state(&self) -> Pool {
        match BUDGET.checked_sub(self.used()) {
            None => Pool::Overdrawn,
            Some(left) if left < extra_cost(self.large_size()) => Pool::Full,
            Some(_) => Pool::HasRoom,
        }
    }

    /// Counts a new connection, and returns the size of the ring that this end writes.
    pub fn add(&mut self) -> usize {
        self.conns += 1;
        self.take().unwrap_or(SMALL_RING)
    }

    pub fn remove(&mut self, size: usize) {
        self.conns -= 1;
        self.give_back(size);
    }

    /// The size to which a small ring may grow.
    pub fn take(&mut self) -> Option<usize> {
        let size = (self.state() == Pool::HasRoom).then(|| self.large_size())?;
        self.grown += extra_cost(size);
        Some(size)
    }

    pub fn give_back(&mut self, size: usize) {
        self.grown -= extra_cost(size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn few_peers_all_have_large_rings_and_many_share_what_is_left() {
        let mut pool = RingPool::default();
        let sizes: Vec<_> = (0..127).map(|_| pool.add()).collect();
        assert_eq!(
            (&sizes[..14], &sizes[14..]),
            (&[RING; 14][..], &[SMALL_RING; 113][..])
        );
        assert_eq!(pool.state(), Pool::Overdrawn);
        for size in sizes {
            pool.give_back(size);
        }
        assert_eq!(
            std::iter::from_fn(|| pool.take()).collect::<Vec<_>>(),
            [RING / 2; 11]
        );
        assert_eq!(pool.state(), Pool::Full);
    }
}
