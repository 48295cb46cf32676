//! How a receiver tells a sender what it has no room for.

use crate::op::Demand;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Throttle: u8 {
        /// Send all but the shortest messages by rendezvous.
        const RENDEZVOUS = 1;
        /// Send no messages.
        const MESSAGES = 2;
        /// Send nothing that yields a completion queue entry: neither messages nor remote data.
        const ENTRIES = 4;
    }
}

impl Throttle {
    #[inline]
    pub fn stops(self, demand: Demand) -> bool {
        match demand {
            Demand::None => false,
            Demand::Entry => self.contains(Throttle::ENTRIES),
            Demand::Message => self.intersects(Throttle::MESSAGES | Throttle::ENTRIES),
        }
    }
}

/// A [`Throttle`] in the low byte, under a serial. The highest that has arrived holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Order(pub u64);

impl Order {
    /// One that replaces this and all before it.
    pub fn next(self, throttle: Throttle) -> Order {
        Order((self.0 | 0xff) + 1 + u64::from(throttle.bits()))
    }

    #[inline]
    pub fn throttle(self) -> Throttle {
        Throttle::from_bits_truncate(self.0 as u8)
    }
}
