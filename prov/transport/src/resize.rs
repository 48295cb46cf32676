//! Rings that grow for busy peers, out of a bounded pool.

use std::task::Poll;

use crate::link::ConnId;
use crate::rma::RemoteBuffer;
use crate::span::Loan;

/// One of a connection's two rings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Tx,
    Rx,
}

/// A ring's size, and where the sender must write if that is the receiver's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingPlace {
    pub size: u32,
    pub remote: RemoteBuffer,
}

/// How a link's pool of ring memory stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    HasRoom,
    Full,
    Overdrawn,
}

/// The defaults are for a transport whose rings have one size.
///
/// # Safety
/// A [`Loan`] must have the size and then the slack, and stay valid until the ring is next moved or its connection is
/// closed.
pub unsafe trait Resize {
    /// Sets a larger ring aside, until the next [`move_ring`](Self::move_ring). `None` if there is none to be had.
    fn reserve_ring(&mut self, _conn: ConnId, _which: Direction) -> Poll<Option<RingPlace>> {
        Poll::Ready(None)
    }

    /// Moves an empty ring into the one that was set aside, or back to its [least size](crate::Rings::least_size).
    /// `None`, with nothing changed, if it cannot have that size.
    fn move_ring(&mut self, _conn: ConnId, _which: Direction, _to: RingPlace) -> Option<Loan> {
        None
    }

    /// Gives back what was set aside for sending, and will not be used.
    fn release_ring(&mut self, _conn: ConnId) {}

    fn pool(&self, _conn: ConnId) -> Pool {
        Pool::Full
    }
}
