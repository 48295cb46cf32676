//! What the engine's caller asks for, and what it gets back.

use crate::atomic::Operation;
use crate::mem::Buffers;
use crate::wire::Targets;

/// A peer record in one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub u32);

impl PeerId {
    /// As a receive's source: anyone. In a completion: no source applies.
    pub const ANY: PeerId = PeerId(u32::MAX);
}

/// Two words of the caller's, returned with the operation's completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Token {
    pub context: u64,
    pub label: u64,
}

/// When an outgoing operation completes. A failure is reported at every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Success is not reported.
    Silent,
    /// Its buffer is free, and a live connection has the data.
    Sent,
    /// The peer's CPU can see the data.
    Delivered,
    /// A receive has taken the message.
    Matched,
}

/// Which of an endpoint's receive queues a message is for: its context, and whether it is tagged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue(pub u8);

impl Queue {
    #[inline]
    pub const fn new(context: u8, tagged: bool) -> Queue {
        Queue(context << 1 | tagged as u8)
    }

    pub fn context(self) -> usize {
        (self.0 >> 1).into()
    }
}

/// What every outgoing operation has.
#[derive(Clone, Copy, Debug)]
pub struct Common {
    pub token: Token,
    pub level: Level,
    pub queue: Queue,
    /// Remote completion data.
    pub data: Option<u64>,
    /// The source buffers are only valid during the call.
    pub inject: bool,
    /// Another operation follows at once.
    pub more: bool,
    /// Start only when every earlier operation to the peer has completed.
    pub fence: bool,
}

impl Common {
    pub fn new(token: Token, level: Level, queue: Queue) -> Common {
        Common {
            token,
            level,
            queue,
            data: None,
            inject: false,
            more: false,
            fence: false,
        }
    }
}

#[derive(Debug)]
pub enum Action {
    Send {
        tag: u64,
    },
    Write {
        targets: Targets,
    },
    /// Reads into the request's buffers.
    Read {
        targets: Targets,
    },
    /// The request's buffers hold the operands, then the values to compare with.
    Atomic {
        targets: Targets,
        operation: Operation,
        result: Option<Buffers>,
    },
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Filter {
    pub tag: u64,
    pub ignore: u64,
    pub source: PeerId,
}

impl Filter {
    pub const ALL: Filter = Filter {
        tag: 0,
        ignore: 0,
        source: PeerId::ANY,
    };

    #[inline]
    pub fn accepts(&self, tag: u64, source: PeerId) -> bool {
        (self.tag ^ tag) & !self.ignore == 0
            && (self.source == PeerId::ANY || self.source == source)
    }
}

/// What to do with a message that a peek finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peek {
    Leave,
    Claim,
    Discard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[repr(u8)]
pub enum Error {
    #[error("the queue to this peer is full; read the completion queue and try again")]
    Again = 1,
    #[error("the message is longer than the receive buffer")]
    Truncated,
    #[error("the operation was cancelled")]
    Cancelled,
    #[error("no such message has arrived")]
    NoMessage,
    #[error("the peer has exited or closed its endpoint; look at its output for the reason")]
    PeerGone,
    #[error(
        "the peer did not answer within FI_WEFT_TIMEOUT; check the network, or raise the setting"
    )]
    TimedOut,
    #[error("no link reaches the peer; check FI_WEFT_LINKS and the devices at both ends")]
    NoRoute,
    #[error(
        "the peer turned this endpoint away; set the same FI_WEFT_JOB_KEY or auth_key on all ranks, and use one release of weft"
    )]
    Denied,
    #[error(
        "the stream to the peer was reset after a timeout or a malformed frame; check the network, and FI_WEFT_TIMEOUT at the peer"
    )]
    Reset,
    #[error("the target has no open region with this key")]
    BadKey,
    #[error("the address range is outside the target's region")]
    OutOfRange,
    #[error("the target's region was not registered for this kind of access")]
    Forbidden,
    #[error("out of descriptors or locked memory; raise ulimit -n and ulimit -l")]
    Exhausted,
}

impl Error {
    pub const ALL: [Error; 13] = {
        use Error::*;
        [
            Again, Truncated, Cancelled, NoMessage, PeerGone, TimedOut, NoRoute, Denied, Reset,
            BadKey, OutOfRange, Forbidden, Exhausted,
        ]
    };

    /// Whether it says that the peer could not be reached, and not that one operation was at fault.
    pub fn is_about_peer(self) -> bool {
        use Error::*;
        matches!(
            self,
            PeerGone | TimedOut | NoRoute | Denied | Reset | Exhausted
        )
    }

    pub fn from_code(code: u64) -> Option<Error> {
        Error::ALL.into_iter().find(|error| *error as u64 == code)
    }
}

/// Why a completion exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// One of the caller's operations ended.
    Own,
    /// As `Own`, and the multi-receive buffer that it came from is the caller's again.
    Last,
    /// A multi-receive buffer is the caller's again; there is no message.
    Released,
    /// A peer wrote or read a region. The token's context is the region's key, and its label the [`Queue`].
    Written,
    Read,
    /// As `Written` and `Read`, by an atomic operation.
    Updated,
    Fetched,
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub token: Token,
    /// Bytes stored; for a peek, the message's length.
    pub len: usize,
    /// Bytes that did not fit.
    pub overflow: usize,
    pub addr: u64,
    pub tag: u64,
    pub data: Option<u64>,
    /// The sender of a message, or the peer that a failure is about.
    pub source: PeerId,
    pub cause: Cause,
    pub error: Option<Error>,
}

impl Completion {
    #[inline]
    pub fn of(token: Token, error: Option<Error>) -> Completion {
        let (source, cause) = (PeerId::ANY, Cause::Own);
        Completion {
            token,
            len: 0,
            overflow: 0,
            addr: 0,
            tag: 0,
            data: None,
            source,
            cause,
            error,
        }
    }

    pub fn failed(token: Token, error: Error, peer: PeerId) -> Completion {
        Completion {
            source: peer,
            ..Completion::of(token, Some(error))
        }
    }
}
