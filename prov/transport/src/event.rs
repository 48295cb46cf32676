//! What transports report, and the rings that come with a connection.

use crate::link::{ConnId, Route};
use crate::span::Loan;

/// Room past a ring's end for the frame that crosses it, so that frames are never split or padded.
pub const RING_SLACK: usize = 8320;
/// The most bytes in one write, and the most that are unacknowledged. They bound the steps of a [`RingUpdate`].
pub const MAX_WRITE: usize = (128 << 10) - 8;
pub const MAX_UNACKED: usize = (256 << 10) - 8;
/// The most unacknowledged writes that a transport may ask the engine to allow.
pub const MAX_WINDOW: usize = 32;
/// A transport whose ring updates use up receives posts them again in batches of this many.
pub const REPOST: usize = 16;

/// How many receives such a transport posts: a window of writes, an update for each of its own
/// writes, two closing updates and a wake-up, plus one batch to repost. The simulator holds the engine to this.
pub const fn posted_receives(window: usize) -> usize {
    2 * window + 3 + REPOST
}

/// Version 1 has the same two lengths, so either end reads the other's refusal whole.
pub const REQUEST_LEN: usize = 32;
pub const REPLY_LEN: usize = 96;
/// The engine's private data in a connection request, and in the accept or reject that follows.
pub type RequestData = [u8; REQUEST_LEN];
pub type ReplyData = [u8; REPLY_LEN];

/// An open connection's memory and limits.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    /// Each has its size and then the slack, and is valid until it is moved or the connection is closed.
    pub tx: Loan,
    pub rx: Loan,
    /// The sizes of `tx` and `rx`, which are powers of two, and the least to which either may [shrink](crate::Resize).
    pub size: u32,
    pub rx_size: u32,
    pub least_size: u32,
    /// How many writes may be unacknowledged, or 0 for any number.
    pub window: u8,
    /// After this many messages with no poll between them, the next ones wait for a poll or a
    /// wake-up, and leave in one write. 0 for no limit.
    pub burst: u8,
    /// Longer messages go by rendezvous.
    pub eager: u32,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct UpdateFlags: u8 {
        /// Nothing more will be written. It never comes with `MORE`.
        const CLOSING = 1;
        /// This end may be holding frames back, and sends them if it is woken.
        const MORE = 2;
        /// This end's application is not polling, so the update says nothing about the round trip.
        const WOKEN = 4;
    }
}

/// The state of a connection at one end, as ring positions that wrap at 2^32. They arrive in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RingUpdate {
    /// How far this end has written.
    pub tail: u32,
    /// How far it has consumed the other end's ring, which gives that room back.
    pub credits: u32,
    pub flags: UpdateFlags,
}

impl RingUpdate {
    /// Positions are multiples of 8, which leaves three bits for the flags.
    #[inline]
    pub fn pack(self) -> u64 {
        u64::from(self.credits) << 32 | u64::from(self.tail) | u64::from(self.flags.bits())
    }

    #[inline]
    pub fn unpack(word: u64) -> RingUpdate {
        RingUpdate {
            tail: word as u32 & !7,
            credits: (word >> 32) as u32,
            flags: UpdateFlags::from_bits_truncate(word as u8),
        }
    }
}

/// Copies `len` bytes at ring offset `at` to the same place in the peer's ring, then delivers `update`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingWrite {
    pub at: usize,
    pub len: usize,
    pub update: RingUpdate,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    RingUpdate(ConnId, RingUpdate),
    /// The connection's oldest read or write has succeeded.
    RmaDone(ConnId),
    Broken(ConnId),
    /// Valid until the next poll.
    Datagram(Loan),
    /// The transport has left its owner a chore.
    Chores,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// This route does not lead to the peer's host.
    Absent,
    /// The host answered, and nobody listens there.
    Refused,
    /// Whoever listens there has another job key or wire protocol.
    Denied,
    /// No reply, or one that means nothing.
    Silent,
    /// It may well work in a moment, as when the peer's backlog was full or a path query timed out.
    Passing,
    /// This process is out of descriptors, queue pairs or locked memory.
    Exhausted,
}

/// An incoming connection request that has had no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    pub route: Route,
    pub id: u32,
}

/// An event of connection set-up, which costs a system call to learn.
#[derive(Debug)]
pub enum CmEvent {
    Request(RequestId, RequestData),
    Accepted(ConnId, ReplyData, Rings),
    /// The rings of a connection that `accept` gave none for.
    Ready(ConnId, Rings),
    Rejected(ConnId, ReplyData),
    Failed(ConnId, Failure),
    /// The other end has closed.
    Closed(ConnId),
}

impl CmEvent {
    pub fn conn(&self) -> Option<ConnId> {
        match *self {
            CmEvent::Request(..) => None,
            CmEvent::Accepted(conn, ..)
            | CmEvent::Ready(conn, _)
            | CmEvent::Rejected(conn, _)
            | CmEvent::Failed(conn, _)
            | CmEvent::Closed(conn) => Some(conn),
        }
    }
}
