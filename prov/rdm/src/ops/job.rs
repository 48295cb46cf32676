//! The forms that an operation takes on its way.

use std::ops::Range;
use std::task::Poll;

use weft_transport::{Buffers, DeviceSpan, RemoteBuffer, Rma};

use crate::keys::PeerId;
use crate::matching::{MultiId, Receive};
use crate::op::{Completion, CompletionLevel, Demand, Error, OpContext, RxQueue, TxOptions};
use crate::reduce::Reduction;
use crate::region::Grant;
use crate::staging::Slot;
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD, NO_ID, Target, Targets};

#[derive(Debug)]
pub enum RmaRequest {
    Write {
        targets: Targets,
    },
    /// Reads into the operation's buffers.
    Read {
        targets: Targets,
    },
    /// The operation's buffers hold the operands, then the values to compare with.
    Atomic {
        targets: Targets,
        reduction: Reduction,
        result: Option<Buffers>,
    },
}

impl RmaRequest {
    /// How many bytes of `buffers` go to the peer.
    #[inline]
    pub(crate) fn sent_len(&self, buffers: &Buffers) -> usize {
        match self {
            RmaRequest::Read { .. } => 0,
            _ => buffers.len(),
        }
    }
}

pub enum Request {
    Send { tag: u64 },
    Rma(RmaRequest),
}

/// An outgoing operation as the caller gave it.
pub struct Submission {
    pub options: TxOptions,
    pub request: Request,
    pub buffers: Buffers,
}

impl Submission {
    pub fn demand(&self) -> Demand {
        match (&self.request, self.options.data) {
            (Request::Send { .. }, _) => Demand::Message,
            (Request::Rma(_), data) => Demand::of_rma(data),
        }
    }

    /// Whether it sends at most a frame's worth of device memory. A longer source never reaches a job.
    #[inline]
    pub fn has_short_device_source(&self) -> bool {
        self.buffers.device().is_some() && (1..=MAX_PAYLOAD).contains(&self.sent_len())
    }

    pub fn sent_len(&self) -> usize {
        match &self.request {
            Request::Send { .. } => self.buffers.len(),
            Request::Rma(request) => request.sent_len(&self.buffers),
        }
    }
}

/// Frames to be written.
pub struct Job {
    /// The next frame. It changes as segments go out.
    pub frame: Frame,
    pub flags: FrameFlags,
    pub queue: RxQueue,
    pub payload: Payload,
    /// The part of the payload that is left.
    pub left: Range<usize>,
    pub then: Then,
}

pub enum Payload {
    Buffers(Buffers),
    Region(Box<Grant>),
    /// A piece, with the slot that its bytes are in.
    Staged(Box<(Buffers, Slot)>),
}

/// What follows a job's last frame.
pub enum Then {
    Nothing,
    Complete(OpContext, CompletionLevel),
    /// The operation starts to wait for its reply.
    Await(OpId),
    Report(Box<Completion>),
}

impl Then {
    /// How the peer refers to the operation.
    #[inline]
    pub fn wire_id(&self) -> u64 {
        match self {
            Then::Await(id) => id.0,
            _ => NO_ID,
        }
    }
}

impl Job {
    #[inline]
    pub fn new(
        frame: Frame,
        flags: FrameFlags,
        queue: RxQueue,
        buffers: Buffers,
        then: Then,
    ) -> Job {
        Job {
            frame,
            flags,
            queue,
            left: 0..buffers.len(),
            payload: Payload::Buffers(buffers),
            then,
        }
    }

    /// The data that the peer has asked for under `id`.
    pub fn data(id: u64, payload: Payload, left: Range<usize>, queue: RxQueue, then: Then) -> Job {
        let at = left.start as u64;
        Job {
            frame: Frame::Data { id, at },
            flags: FrameFlags::empty(),
            queue,
            payload,
            left,
            then,
        }
    }

    /// Fails if they are in a region that has closed.
    #[inline]
    pub fn buffers(&self) -> Result<&Buffers, Error> {
        match &self.payload {
            Payload::Buffers(buffers) => Ok(buffers),
            Payload::Region(grant) => grant.buffers(),
            Payload::Staged(staged) => Ok(&staged.0),
        }
    }

    /// A copy of the next `len` bytes, if they are in a region that the CPU cannot simply read.
    #[inline]
    pub fn load(&self, len: usize) -> Result<Option<Buffers>, Error> {
        match &self.payload {
            Payload::Buffers(_) | Payload::Staged(_) => Ok(None),
            Payload::Region(grant) => grant.load(self.left.start, len),
        }
    }

    pub fn kept_len(&self) -> usize {
        self.buffers().map_or(0, Buffers::kept_len)
    }
}

/// A [`Pending`] operation, as the peer quotes it: a serial in the high half, and a reused slot in the low one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpId(pub u64);

impl OpId {
    #[inline]
    pub fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

/// An operation that needs more than a place in the stream.
pub struct Pending<R> {
    pub id: OpId,
    pub peer: PeerId,
    pub completion: Completion,
    pub level: CompletionLevel,
    /// Dropped before the buffers.
    pub registration: Option<R>,
    pub buffers: Buffers,
    /// How many bytes it moves, and how many have been moved.
    pub len: usize,
    pub moved: usize,
    /// The serial of the connection on which it has asked the target to pin its range.
    pub pinned_on: Option<u32>,
    pub origin: Origin,
    pub stage: Stage,
    pub role: Role,
}

/// Whose a pending operation is.
pub enum Role {
    Caller,
    /// A part of another, and has that one's context.
    Piece(Box<Piece>),
    /// A peer's read or write that goes in pieces.
    Served(Box<Served>),
}

impl Role {
    pub fn slot(&self) -> Option<&Slot> {
        match self {
            Role::Piece(piece) => piece.slot.as_ref(),
            _ => None,
        }
    }
}

/// A range of an operation's bytes.
pub struct Piece {
    pub of: OpId,
    pub at: usize,
    pub len: usize,
    /// Where they are staged, unless the operation lends its own buffer.
    pub slot: Option<Slot>,
}

impl Piece {
    pub fn new(of: OpId, at: usize, len: usize) -> Piece {
        let slot = None;
        Piece { of, at, len, slot }
    }
}

/// A peer's one-sided operation, with the completion that it may yield here.
pub struct Served {
    pub grant: Grant,
    pub envelope: Completion,
}

impl<R> Pending<R> {
    /// It ends with this error, once the peer is done with it.
    pub fn fail(&mut self, error: Error) {
        if self
            .completion
            .error
            .is_none_or(|first| first == Error::Truncated)
        {
            self.completion = self.completion.failed(error);
        }
    }

    /// What its pieces come from or go to, or why they no longer do.
    pub fn memory(&self) -> Result<&Buffers, Error> {
        match (self.completion.error, &self.role) {
            (Some(error), _) if error != Error::Truncated => Err(error),
            (_, Role::Served(served)) => served.grant.buffers(),
            _ if self.buffers.len() < self.len => Err(Error::Cancelled),
            _ => Ok(&self.buffers),
        }
    }

    /// Whether its pieces need no slots. A region's always do, since it may close at any time.
    pub fn lends_pieces(&self) -> bool {
        matches!((&self.role, &self.buffers), (Role::Caller, Buffers::One(_)))
    }

    /// The host memory that has a piece on its way.
    pub fn buffers_of(&self, piece: &Piece) -> Result<Buffers, Error> {
        match (&piece.slot, self.memory()?) {
            (Some(slot), _) => Ok(slot.memory(piece.len).into()),
            (None, Buffers::One(span)) => Ok(span.slice(piece.at, piece.len).into()),
            (None, _) => unreachable!("only a lone buffer is lent"),
        }
    }

    /// A part of its memory, if that is one range of device memory.
    pub fn device_slice(&self, at: usize, len: usize) -> Option<DeviceSpan> {
        Some(self.memory().ok()?.device()?.contiguous()?.slice(at, len))
    }

    /// `None` if it has no registration, which includes one that has failed.
    pub fn poll_registration(
        &mut self,
        transports: &mut impl Rma<Registration = R>,
    ) -> Poll<Option<RemoteBuffer>> {
        let Some(registration) = &mut self.registration else {
            return Poll::Ready(None);
        };
        let remote = std::task::ready!(transports.poll_registration(registration));
        if remote.is_none() {
            self.registration = None;
        }
        Poll::Ready(remote)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Outgoing,
    /// A receive, perhaps into a multi-receive buffer.
    Incoming(Option<MultiId>),
}

#[derive(Clone, Copy)]
pub enum Stage {
    /// Waits for `Cts` or `Fin`.
    RtsSent,
    /// As `RtsSent`, but the caller has taken its buffers back.
    Abandoned,
    ZeroCopy {
        goal: Goal,
        started: usize,
    },
    /// A connection broke under its zero-copy transfer, so the rest is emulated.
    Interrupted(Goal),
    /// Its request is in a queue.
    Queued,
    /// Waits for `Data`, pieces or `Fin`.
    Requested,
    /// A write that waits for `Cts` or `Fin`.
    Offered,
    /// Its bytes leave in pieces, for the peer's operation `reply`.
    Sending {
        reply: u64,
    },
    /// All pieces have been announced. Waits for `Fin`.
    Sent,
    /// The peer has an IPC handle to `len` bytes. Waits for `Copied`, or for another `Cts`.
    Exported {
        len: usize,
    },
    /// The peer's operation `source` has announced pieces up to `claimed`.
    Taking {
        source: u64,
        claimed: usize,
    },
}

/// What a zero-copy transfer is for.
#[derive(Clone, Copy)]
pub enum Goal {
    Rendezvous {
        rts: u64,
        remote: RemoteBuffer,
    },
    /// The sender's side of a rendezvous that was invited to write.
    Push {
        reply: u64,
        remote: RemoteBuffer,
    },
    Write {
        target: Target,
        queue: RxQueue,
        data: Option<u64>,
        end: WriteEnd,
    },
    Read {
        target: Target,
        queue: RxQueue,
    },
}

/// What a zero-copy write needs at the least before it completes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteEnd {
    Acknowledged,
    /// The target's CPU can see it.
    Visible,
    /// The target has been told of it, in a frame.
    Reported,
}

/// A read or write that is so short that the transport copies it through a bounce buffer. It has no [`Pending`]
/// unless it must go another way.
pub struct Bounced {
    pub op: OpContext,
    pub level: CompletionLevel,
    pub goal: Goal,
    pub buffers: Buffers,
}

/// An eager message or a write of several segments that is coming in.
pub struct Reassembly {
    pub at: usize,
    pub queue: RxQueue,
    pub envelope: Completion,
    pub to: Destination,
}

impl Reassembly {
    pub fn new(queue: RxQueue, envelope: Completion, to: Destination) -> Reassembly {
        Reassembly {
            at: 0,
            queue,
            envelope,
            to,
        }
    }
}

pub enum Destination {
    Posted(Receive),
    Heap(Vec<u8>),
    Region {
        id: u64,
        grant: Result<Grant, Error>,
    },
}
