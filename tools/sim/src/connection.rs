//! A connection as the network sees it, and the packets that travel on it.

use weft_transport::{
    ConnId, Instant, Link, RemoteAccess, RemoteBuffer, ReplyData, RequestData, RingUpdate, Rings,
    Route, Span,
};

use crate::block::Block;
use crate::profile::Profile;

/// The sides of a connection: the one that connects, and the one that accepts.
pub const ACTIVE: usize = 0;
pub const PASSIVE: usize = 1;

/// One end of a connection. The serial tells the connection from a later one in the same slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct EndId {
    slot: u32,
    pub serial: u32,
    side: u8,
}

impl EndId {
    pub fn slot(self) -> usize {
        self.slot as usize
    }

    pub fn side(self) -> usize {
        self.side.into()
    }

    pub fn other(self) -> EndId {
        EndId {
            side: self.side ^ 1,
            ..self
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Phase {
    /// The request has had no reply.
    Waiting,
    Up,
    Closed,
}

pub struct End {
    pub endpoint: usize,
    /// The engine's key. The passive end has none until it accepts.
    pub conn: Option<ConnId>,
    pub phase: Phase,
    /// When the latest packet for this end arrives.
    pub last_arrival: Instant,
    /// Ring updates that have arrived and are not polled.
    pub updates: usize,
    pub rma_in_flight: usize,
    pub has_large_ring: bool,
    pub has_polled_update: bool,
    /// A wake-up for this end has been sent and not polled.
    pub has_wake_up: bool,
}

impl End {
    pub fn new(endpoint: usize) -> End {
        End {
            endpoint,
            conn: None,
            phase: Phase::Waiting,
            last_arrival: Instant::ZERO,
            updates: 0,
            rma_in_flight: 0,
            has_large_ring: false,
            has_polled_update: false,
            has_wake_up: false,
        }
    }
}

/// It lasts until both ends are closed.
pub struct Connection {
    pub serial: u32,
    pub route: Route,
    pub ends: [End; 2],
    /// Carries no more ring updates, reads or writes.
    pub cut: bool,
    pub broken: bool,
    pub memory: Option<Block>,
}

impl Connection {
    /// `slot` is its place in the network's table.
    pub fn end_id(&self, slot: usize, side: usize) -> EndId {
        EndId {
            slot: slot as u32,
            serial: self.serial,
            side: side as u8,
        }
    }

    pub fn allocate_rings(&mut self, profile: &Profile) {
        let count = if profile.shared_rings { 2 } else { 4 };
        self.memory = Some(Block::zeroed(
            count * (profile.ring as usize + profile.slack),
        ));
    }

    pub fn rings(&self, side: usize, profile: &Profile) -> Rings {
        let block = self.memory.as_ref().expect("the connection is accepted");
        // SAFETY: the connection outlives both ends, and an engine uses its rings only until it closes its end.
        let memory = unsafe { block.span() };
        let len = profile.ring as usize + profile.slack;
        let rx = if profile.shared_rings {
            side ^ 1
        } else {
            side + 2
        };
        let window = if self.route.link == Link::Verbs {
            profile.window
        } else {
            0
        };
        let size = profile.small_ring.unwrap_or(profile.ring);
        Rings {
            tx: memory.slice(side * len, len).into(),
            rx: memory.slice(rx * len, len).into(),
            size,
            rx_size: size,
            least_size: size,
            window,
            burst: window / 2,
            eager: profile.eager,
        }
    }
}

/// A read or a write on its way.
pub struct Transfer {
    pub local: Span<'static>,
    /// The key of the local memory's registration.
    pub registration: Option<u64>,
    pub remote: RemoteBuffer,
    pub access: RemoteAccess,
    pub bytes: Vec<u8>,
}

pub enum Packet {
    Request(RequestData),
    Accept(Box<ReplyData>),
    Reject(Box<ReplyData>),
    Refuse,
    Deny,
    Mishap,
    /// What comes back from a host that is cut off.
    Silence,
    Close,
    Break,
    KeepAlive,
    Wake,
    RingWrite {
        at: usize,
        bytes: Vec<u8>,
        update: RingUpdate,
    },
    Rma(Box<Transfer>),
    RmaDone(Box<Transfer>),
}

impl Packet {
    pub fn is_data(&self) -> bool {
        matches!(
            self,
            Packet::Wake | Packet::RingWrite { .. } | Packet::Rma(_) | Packet::RmaDone(_)
        )
    }
}
