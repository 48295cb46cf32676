//! How far a connection is in changing the size of its rings.

use weft_transport::RingPlace;

/// The steps of the ring that this end writes, in their order. Shrinking starts at `Ready`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Resizing {
    #[default]
    No,
    /// Our own transport is setting a ring aside.
    Reserving,
    /// The peer has been asked for a ring of this size.
    Requested(u32),
    /// The `RingMove` waits for room.
    Ready(RingPlace),
    /// It is the last frame in the old ring, and the peer has yet to consume it.
    Moving(RingPlace),
}

#[derive(Clone, Copy, Default)]
pub struct Sizing {
    pub tx: Resizing,
    /// An attempt to grow has failed in this keep-alive period.
    pub is_declined: bool,
    /// The peer's request waits for our transport.
    pub owes_grant: bool,
    /// The ring's position when this keep-alive period began.
    pub period_start: u64,
}
