//! One-sided operations as frames, which the target's CPU carries out, and the replies to them.

use weft_transport::{Buffers, Transports, View};

use super::job::{Job, OpId, RmaRequest, Stage, Then};
use super::table::Operations;
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{Completion, CompletionLevel, Error, OpContext, RxQueue, TxOptions};
use crate::wire::{Frame, FrameFlags, Malformed, NO_ID, Targets};

impl Job {
    #[inline(always)]
    pub(super) fn write(
        targets: Targets,
        queue: RxQueue,
        data: Option<u64>,
        buffers: Buffers,
        then: Then,
    ) -> Job {
        let (id, flags) = (then.wire_id(), FrameFlags::for_data(data));
        let data = data.unwrap_or(0);
        let frame = Frame::Write { id, data, targets };
        Job::new(frame, flags, queue, buffers, then)
    }

    #[inline(always)]
    pub(super) fn read(targets: Targets, queue: RxQueue, then: Then) -> Job {
        let id = then.wire_id();
        let frame = Frame::Read { id, targets };
        Job::new(frame, FrameFlags::empty(), queue, Buffers::EMPTY, then)
    }
}

impl<T: Transports> Operations<T> {
    /// The job for an emulated operation.
    #[inline(always)]
    pub fn emulate(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        options: &TxOptions,
        request: RmaRequest,
        buffers: Buffers,
    ) -> Job {
        let (op, level, queue, data) = (options.op, options.level, options.queue, options.data);
        let mut then = |result: Option<Buffers>| match result {
            // It needs no reply, and keeps its context here in case it fails.
            None if level == CompletionLevel::Silent => Then::Complete(op, level),
            result => {
                let result = result.unwrap_or(Buffers::EMPTY);
                Then::Await(self.add(cx, peer, op, level, result).id)
            }
        };
        match request {
            RmaRequest::Write { targets } => Job::write(targets, queue, data, buffers, then(None)),
            RmaRequest::Read { targets } => Job::read(targets, queue, then(Some(buffers))),
            RmaRequest::Atomic {
                targets,
                reduction,
                result,
            } => {
                let reduction = reduction.pack(result.is_some());
                let then = then(result);
                let frame = Frame::Atomic {
                    id: then.wire_id(),
                    data: data.unwrap_or(0),
                    reduction,
                    targets,
                };
                Job::new(frame, FrameFlags::for_data(data), queue, buffers, then)
            }
        }
    }

    pub fn on_data(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        id: u64,
        at: usize,
        segment: View,
    ) -> Result<(), Malformed> {
        let op = self.quoted(peer, OpId(id), |stage| matches!(stage, Stage::Requested))?;
        if at != op.moved || segment.len() > op.len - at {
            return Err(Malformed("data is outside its operation"));
        }
        if let Err(error) = cx.store(&op.buffers, at, segment) {
            op.fail(error);
        }
        op.moved += segment.len();
        if op.moved == op.len {
            self.finish(cx, OpId(id), Ok(()));
        }
        Ok(())
    }

    pub fn on_fin(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        id: u64,
        outcome: Result<(), Error>,
    ) -> Result<(), Malformed> {
        if id != NO_ID {
            let op = self.quoted(peer, OpId(id), |stage| {
                use Stage::*;
                matches!(stage, RtsSent | Abandoned | Requested | Offered | Sent)
            })?;
            if op.registration.is_some() && op.buffers.device().is_some() && outcome.is_ok() {
                cx.stats.events.device_direct_bytes += op.len as u64;
            }
            self.finish(cx, OpId(id), outcome);
        } else if let Err(error) = outcome {
            cx.completions
                .push_back(Completion::failure(OpContext::default(), error, peer));
        }
        Ok(())
    }
}
