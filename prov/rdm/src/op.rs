//! What the engine's caller asks for, and what it gets back.

use crate::keys::PeerId;

/// Two words of the caller's, returned with the operation's completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OpContext {
    pub context: u64,
    /// Where the caller reports the completion.
    pub route: u64,
}

/// When an outgoing operation completes, as in fi_cq(3). A failure is reported at every level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CompletionLevel {
    /// Success is not reported.
    Silent,
    /// Its buffer is free, and a live connection has the data.
    Inject,
    /// The peer's CPU can see the data.
    Delivery,
    /// A receive has taken the message.
    Match,
}

/// Which of an endpoint's receive queues a message is for: its context, and whether it is tagged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RxQueue(pub(crate) u8);

impl RxQueue {
    #[inline]
    pub const fn untagged(context: u8) -> RxQueue {
        RxQueue(context << 1)
    }

    #[inline]
    pub const fn tagged(context: u8) -> RxQueue {
        RxQueue(context << 1 | 1)
    }

    /// The queue that a peer's one-sided operation named, from that operation's completion here.
    pub fn of_remote(op: OpContext) -> RxQueue {
        RxQueue(op.route as u8)
    }

    /// From the same completion: what [`Region::count_accesses`](crate::Region::count_accesses) was given, or 0.
    pub fn counter_of_remote(op: OpContext) -> u16 {
        (op.route >> 8) as u16
    }

    pub fn context(self) -> usize {
        (self.0 >> 1).into()
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct TxFlags: u8 {
        /// The source buffers are only valid during the call.
        const INJECT = 1;
        /// Another operation follows at once.
        const MORE = 2;
        /// Start only when every earlier operation to the peer has completed.
        const FENCE = 4;
    }
}

/// What an operation leaves with its peer until the application there takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    None,
    /// A completion queue entry, for remote data.
    Entry,
    Message,
}

impl Demand {
    pub fn of_rma(data: Option<u64>) -> Demand {
        data.map_or(Demand::None, |_| Demand::Entry)
    }
}

/// What every outgoing operation has.
#[derive(Clone, Copy, Debug)]
pub struct TxOptions {
    pub op: OpContext,
    pub level: CompletionLevel,
    pub queue: RxQueue,
    /// Remote completion data.
    pub data: Option<u64>,
    pub flags: TxFlags,
}

impl TxOptions {
    pub fn new(op: OpContext, level: CompletionLevel, queue: RxQueue) -> TxOptions {
        TxOptions {
            op,
            level,
            queue,
            data: None,
            flags: TxFlags::empty(),
        }
    }

    #[inline]
    pub(crate) fn has(&self, flag: TxFlags) -> bool {
        self.flags.contains(flag)
    }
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
        "the peer turned this endpoint away; set the same FI_WEFT_JOB_KEY or auth_key on all ranks, use one release of weft, and give the whole name of an endpoint that has FI_WEFT_PRIVATE"
    )]
    Denied,
    #[error(
        "the stream to the peer was reset after a timeout or a malformed frame; check the network, and FI_WEFT_TIMEOUT at the peer"
    )]
    Reset,
    #[error("the target has no open region with this key")]
    BadKey,
    #[error("the address range is outside the target's region, or not mapped there")]
    OutOfRange,
    #[error("the target's region was not registered for this kind of access")]
    Forbidden,
    #[error("out of descriptors or locked memory; raise ulimit -n and ulimit -l")]
    Exhausted,
    #[error(
        "a copy to or from device memory has failed; the process that owns the memory says why"
    )]
    CopyFailed,
}

impl From<weft_transport::CopyFailed> for Error {
    fn from(_: weft_transport::CopyFailed) -> Error {
        Error::CopyFailed
    }
}

impl Error {
    pub const ALL: [Error; 14] = {
        use Error::*;
        [
            Again, Truncated, Cancelled, NoMessage, PeerGone, TimedOut, NoRoute, Denied, Reset,
            BadKey, OutOfRange, Forbidden, Exhausted, CopyFailed,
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
    /// A peer wrote or read a region. The context is the region's key; see [`RxQueue::of_remote`].
    Written,
    Read,
    /// As `Written` and `Read`, by an atomic operation.
    Updated,
    Fetched,
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub op: OpContext,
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
    pub fn success(op: OpContext) -> Completion {
        Completion {
            op,
            len: 0,
            overflow: 0,
            addr: 0,
            tag: 0,
            data: None,
            source: PeerId::ANY,
            cause: Cause::Own,
            error: None,
        }
    }

    pub fn failure(op: OpContext, error: Error, source: PeerId) -> Completion {
        Completion {
            source,
            ..Completion::success(op).failed(error)
        }
    }

    pub(crate) fn failed(self, error: Error) -> Completion {
        Completion {
            error: Some(error),
            len: 0,
            overflow: 0,
            ..self
        }
    }
}

/// Takes completions as they happen, which spares them the engine's own queue.
///
/// It is offered only successes with [`Cause::Own`], in order, and none while an earlier completion
/// is queued. A message may be copied just after its completion is offered.
pub trait CompletionSink {
    /// Returns false to have the completion queued. `av_index` finds the source's address.
    fn accept(&mut self, completion: &Completion, av_index: impl FnOnce() -> Option<u32>) -> bool;
}

/// Has every completion queued.
pub struct NoSink;

impl CompletionSink for NoSink {
    fn accept(&mut self, _: &Completion, _: impl FnOnce() -> Option<u32>) -> bool {
        false
    }
}

/// Whether a call may have queued a completion or a message, left a backlog, or set a deadline.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FollowUp {
    None,
    Needed,
}

impl std::ops::BitOrAssign for FollowUp {
    #[inline]
    fn bitor_assign(&mut self, other: FollowUp) {
        if other == FollowUp::Needed {
            *self = other;
        }
    }
}
