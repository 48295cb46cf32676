//! The forms that an operation takes on its way.

use std::ops::Range;
use std::task::Poll;

use weft_transport::{Buffers, RemoteBuffer, Rma};

use crate::keys::PeerId;
use crate::matching::{MultiId, Receive};
use crate::op::{Completion, CompletionLevel, Demand, Error, OpContext, RxQueue, TxOptions};
use crate::reduce::Reduction;
use crate::region::Grant;
use crate::wire::{Frame, FrameFlags, NO_ID, Target, Targets};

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
        }
    }

    /// A copy of the next `len` bytes, if they are in a region that may have holes.
    #[inline]
    pub fn load(&self, len: usize) -> Result<Option<Buffers>, Error> {
        match &self.payload {
            Payload::Buffers(_) => Ok(None),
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
}

impl<R> Pending<R> {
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
    /// Waits for `Data` or `Fin`.
    Requested,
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
