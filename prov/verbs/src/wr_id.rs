//! What a work completion is about.

use verbs_sys::ibv_wc;
use weft_transport::{ConnId, Link, MAX_RAILS};
use zerocopy::{FromBytes, IntoBytes};

use crate::rail::RailId;

/// A kind of work queue. The send queue of a lane is known by the lane's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(transparent)]
pub struct WorkQueue(u8);

impl WorkQueue {
    pub const SEND: WorkQueue = WorkQueue(0x10);
    pub const RECEIVE: WorkQueue = WorkQueue(0x11);
    pub const UD_SEND: WorkQueue = WorkQueue(0x12);
    pub const UD_RECEIVE: WorkQueue = WorkQueue(0x13);

    /// The lane that we connect to this rail of the peer.
    pub fn own_lane(peer_rail: u8) -> WorkQueue {
        WorkQueue(peer_rail)
    }

    /// The lane that the peer connects to this rail of ours.
    pub fn peers_lane(rail: u8) -> WorkQueue {
        WorkQueue(MAX_RAILS as u8 + rail)
    }

    pub fn is_own_lane(self) -> bool {
        self.index() < MAX_RAILS
    }

    pub fn is_peers_lane(self) -> bool {
        (MAX_RAILS..2 * MAX_RAILS).contains(&self.index())
    }

    /// Own lanes come first, then the peer's, and then the rest.
    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct WrId {
    /// The index of a connection, or a datagram's rail.
    conn: u16,
    /// Tells the queue pair from earlier ones of the connection's index, whose completions may remain.
    pub generation: u16,
    /// How many sends had been posted, or the slot of a receive, or the buffer of a datagram.
    pub count: u16,
    /// How many of the queue pair's reads and writes this completion finishes, in all.
    pub finished: u8,
    pub queue: WorkQueue,
}

impl WrId {
    /// For a new send queue. `None` if the connection's index does not fit.
    pub fn first(conn: ConnId, generation: u16) -> Option<WrId> {
        Some(WrId {
            conn: conn.index().try_into().ok()?,
            generation,
            queue: WorkQueue::SEND,
            ..WrId::default()
        })
    }

    pub fn datagram(queue: WorkQueue, rail: RailId, buffer: u16, generation: u16) -> WrId {
        WrId {
            conn: rail.0.into(),
            generation,
            count: buffer,
            finished: 0,
            queue,
        }
    }

    /// That of a datagram.
    pub fn rail(self) -> RailId {
        RailId(self.conn as u8)
    }

    /// For another queue of the same connection.
    #[inline]
    pub fn on(self, queue: WorkQueue, count: u16) -> WrId {
        WrId {
            count,
            finished: 0,
            queue,
            ..self
        }
    }

    pub fn conn(self) -> ConnId {
        ConnId::new(Link::Verbs, self.conn.into())
    }

    pub fn of(completion: &ibv_wc) -> WrId {
        WrId::unpack(completion.wr_id)
    }

    pub fn pack(self) -> u64 {
        zerocopy::transmute!(self)
    }

    pub fn unpack(word: u64) -> WrId {
        zerocopy::transmute!(word)
    }
}
