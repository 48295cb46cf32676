//! The queues of outgoing operations: fences, and turning jobs into frames of the stream.

use weft_transport::Transports;

use super::job::{Goal, Job, Request, RmaRequest, Stage, Submission, Then, WriteEnd};
use super::protocol::{WORTH_ORDERING, WORTH_PASSING};
use super::staged_rx::wishes;
use super::staged_tx::writes_in_pieces;
use super::table::{Operations, Queues};
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{Completion, CompletionLevel, Demand, FollowUp, TxFlags, TxOptions};
use crate::stream::Outlet;
use crate::waits::Expected;
use crate::wire::{Frame, FrameFlags};

/// What came of a job's turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Emitted {
    /// There is no job, or no room.
    Nothing,
    Segment,
    Last,
}

/// What an operation waits for before it starts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fence {
    All,
    /// Not a message that has been announced, which only a later operation may get its receiver to take.
    OneSided,
}

impl Queues {
    /// Whether it is the turn of a message of one frame that is next after a long write, where no order is promised
    /// between the two. Of the jobs that have segments, only writes await a reply.
    #[inline]
    fn message_may_pass(&self, max_payload: impl FnOnce() -> usize) -> bool {
        let (Some(first), Some(second)) = (self.jobs.front(), self.jobs.get(1)) else {
            return false;
        };
        matches!(
            (first.frame, second.frame),
            (Frame::More {}, Frame::Eager { .. })
        ) && matches!(first.then, Then::Await(_))
            && first.left.len() > WORTH_PASSING
            && second.left.len() <= max_payload()
            && !self.has_passed
    }
}

impl<T: Transports> Operations<T> {
    /// Puts an operation in line.
    pub fn submit(&mut self, cx: &mut Context<T>, peer: PeerId, mut submission: Submission) {
        // An atomic's operands are few, and copying them spares its callers a second lifetime to think about.
        let is_atomic = matches!(submission.request, Request::Rma(RmaRequest::Atomic { .. }));
        if submission.options.has(TxFlags::INJECT) || is_atomic {
            submission.buffers = submission.buffers.keep();
        }
        if self.is_held_up(cx, peer)
            || self.has_deferred(peer)
            || self.fence_before(cx, peer, &submission).is_some()
        {
            let queues = self.queues(cx, peer);
            queues.injected += submission.buffers.kept_len();
            queues.deferred.push_back(submission);
        } else {
            self.start(cx, peer, submission);
        }
    }

    /// Whether no operation to the peer may start.
    fn is_held_up(&self, cx: &Context<T>, peer: PeerId) -> bool {
        cx.peers[peer].name.is_unresolved()
            || self.test(peer, |queues| queues.ordered_write.is_some())
    }

    /// The stream keeps emulated operations in order by itself, but a transport's transfer could pass them.
    fn fence_before(&self, cx: &Context<T>, peer: PeerId, next: &Submission) -> Option<Fence> {
        if next.options.has(TxFlags::FENCE) {
            return Some(Fence::All);
        }
        (self.is_ordered && self.zero_copy_goal(cx, peer, next).is_some())
            .then_some(Fence::OneSided)
    }

    /// What the peer's transport should try to do for a read or a write.
    fn zero_copy_goal(&self, cx: &Context<T>, peer: PeerId, next: &Submission) -> Option<Goal> {
        let Request::Rma(request) = &next.request else {
            return None;
        };
        // Its fence would wait for the messages that a throttle holds back.
        let is_stopped = self.throttle(peer).stops(Demand::Message);
        if self.is_ordered && (next.buffers.len() < WORTH_ORDERING || is_stopped) {
            return None;
        }
        let route = cx.route_to(peer)?;
        request.zero_copy_goal(&next.options, &next.buffers, route.capabilities)
    }

    fn start(&mut self, cx: &mut Context<T>, peer: PeerId, submission: Submission) {
        let goal = self.zero_copy_goal(cx, peer, &submission);
        let (options, buffers) = (submission.options, submission.buffers);
        let TxOptions { op, level, .. } = options;
        let job = match submission.request {
            Request::Send { tag } => {
                let flags = FrameFlags::for_data(options.data);
                let data = options.data.unwrap_or(0);
                let (frame, then) = (Frame::Eager { tag, data }, Then::Complete(op, level));
                Job::new(frame, flags, options.queue, buffers, then)
            }
            Request::Rma(request) => {
                if let Some(mut goal) = goal {
                    let id = self.add(cx, peer, op, level, buffers).id;
                    if self.is_ordered
                        && let Goal::Write { end, .. } = &mut goal
                    {
                        *end = WriteEnd::Visible.max(*end);
                        self.queues(cx, peer).ordered_write = Some(id);
                    }
                    return self.queue_zero_copy(cx, id, goal);
                }
                match request {
                    RmaRequest::Write { targets } if writes_in_pieces(cx, &buffers, level) => {
                        let id = self.add(cx, peer, op, level, buffers).id;
                        if self.is_ordered {
                            self.queues(cx, peer).ordered_write = Some(id);
                        }
                        self.offer_write(id, targets, options.queue, options.data)
                    }
                    request => {
                        let flags = wishes(cx, peer, &buffers, buffers.len());
                        let mut job = self.emulate(cx, peer, &options, request, buffers);
                        job.flags |= flags;
                        job
                    }
                }
            }
        };
        self.enqueue(cx, peer, job);
    }

    /// Starts deferred operations, as far as fences allow.
    pub fn release_deferred(&mut self, cx: &mut Context<T>, peer: PeerId) {
        while !self.is_held_up(cx, peer)
            && let Some(first) = self.peers[peer]
                .as_ref()
                .and_then(|all| all.deferred.front())
        {
            let fence = self.fence_before(cx, peer, first);
            if fence.is_some_and(|fence| !self.pass_fence(cx, peer, fence)) {
                break;
            }
            let queues = self.queues(cx, peer);
            queues.fence = None;
            if let Some(first) = queues.deferred.pop_front() {
                queues.injected -= first.buffers.kept_len();
                self.start(cx, peer, first);
            }
        }
    }

    /// Whether everything before the fence has completed. Silent operations show only in the acknowledged offset.
    fn pass_fence(&mut self, cx: &mut Context<T>, peer: PeerId, fence: Fence) -> bool {
        let conn = cx.streams[peer].conn;
        let has_bounced = conn.is_some_and(|conn| self.conns[conn].bounced().next().is_some());
        let queues = self.queues(cx, peer);
        let is_behind = match fence {
            Fence::All => queues.outgoing > 0 || !queues.responses.is_empty(),
            Fence::OneSided => queues.outgoing > queues.announced,
        };
        if has_bounced || is_behind || !queues.jobs.is_empty() {
            return false;
        }
        let (acked, produced) = (cx.streams.acked(peer), cx.streams.produced(peer));
        let fence = &mut self.queues(cx, peer).fence;
        if fence.unwrap_or(produced) <= acked {
            return true;
        }
        if fence.is_none() {
            *fence = Some(produced);
            cx.request_ack(peer);
        }
        false
    }

    /// Writes the next frame of the job whose turn it is.
    pub fn emit(&mut self, cx: &mut Context<T>, peer: PeerId, outlet: Outlet) -> Emitted {
        let next = self.next_job(peer);
        let keeps_order = self.is_ordered || !self.throttle(peer).is_empty();
        let queues = self.queues(cx, peer);
        let passes = !keeps_order && queues.message_may_pass(|| cx.streams.max_payload(outlet));
        let responds = !queues.responses.is_empty() && (queues.responses_turn || next.is_none());
        let job = match next {
            _ if responds => queues.responses.pop_front(),
            _ if passes => queues.jobs.remove(1),
            Some(0) => queues.jobs.pop_front(),
            _ => next.and_then(|at| queues.jobs.remove(at)),
        };
        let Some(mut job) = job else {
            return Emitted::Nothing;
        };
        self.choose_protocol(cx, peer, outlet, &mut job);
        if self.poll_rts(cx, &mut job.frame).is_pending() {
            self.queues(cx, peer).jobs.insert(passes.into(), job);
            cx.schedule.push(peer);
            return Emitted::Nothing;
        }
        let emitted = write_segment(cx, peer, outlet, &mut job);
        let queues = self.queues(cx, peer);
        // A line that found no room keeps its turn.
        queues.responses_turn = responds == (emitted == Emitted::Nothing);
        if emitted != Emitted::Nothing && !responds {
            queues.has_passed = passes;
        }
        match (emitted, responds) {
            (Emitted::Last, _) => {
                queues.injected -= if responds { 0 } else { job.kept_len() };
                _ = self.finish_job(cx, peer, outlet, job.then);
            }
            (_, true) => queues.responses.push_front(job),
            (_, false) => queues.jobs.insert(passes.into(), job),
        }
        emitted
    }

    /// The job's last frame has its place in the stream.
    #[inline]
    pub fn finish_job(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        outlet: Outlet,
        then: Then,
    ) -> FollowUp {
        // A datagram says nothing about whether the peer lives, so by datagram every level waits for it.
        let is_reliable = outlet != Outlet::Datagrams;
        match then {
            Then::Nothing => {}
            Then::Complete(_, CompletionLevel::Silent) if is_reliable => {}
            Then::Complete(op, CompletionLevel::Inject) if is_reliable => {
                cx.complete(Completion::success(op), None)
            }
            Then::Complete(op, level) => return self.await_ack(cx, peer, op, level),
            Then::Await(id) => {
                let op = &mut self.pending[id.slot()];
                op.stage = Stage::Requested;
                op.moved = 0;
                op.len = op.buffers.len();
                return cx.expect(peer, Expected::Answer);
            }
            Then::Report(completion) => cx.complete(*completion, None),
        }
        FollowUp::None
    }
}

fn write_segment<T: Transports>(
    cx: &mut Context<T>,
    peer: PeerId,
    outlet: Outlet,
    job: &mut Job,
) -> Emitted {
    let len = match job.frame {
        Frame::Eager { .. } | Frame::Atomic { .. } => job.left.len(),
        _ => job.left.len().min(cx.streams.max_payload(outlet)),
    };
    let copy = job.load(len);
    let source = match &copy {
        Ok(None) => job.buffers().map(|buffers| (buffers, job.left.start)),
        Ok(Some(copy)) => Ok((copy, 0)),
        Err(error) => Err(*error),
    };
    let (buffers, from) = match source {
        Ok(source) => source,
        Err(error) => {
            if let Frame::Data { id, .. } = job.frame {
                cx.control(peer, Frame::fin(id, Err(error)));
            }
            job.then = Then::Nothing;
            return Emitted::Last;
        }
    };
    let is_last = len == job.left.len();
    let mut flags = job.flags;
    let awaits_ack =
        matches!(job.then, Then::Complete(_, level) if level > CompletionLevel::Inject);
    if is_last && awaits_ack {
        flags |= FrameFlags::ACK;
    }
    let header = job.frame.header(flags, job.queue, len);
    let Some(room) = cx.streams.reserve(peer, outlet, header.size()) else {
        return Emitted::Nothing;
    };
    buffers.gather(from, header.write(&job.frame, room));
    cx.stats.on(outlet.link()).count_sent(&job.frame, len);
    match job.frame {
        Frame::Rts { .. } => _ = cx.expect(peer, Expected::Answer),
        Frame::Write { .. } if flags.contains(FrameFlags::PIECES) => {
            _ = cx.expect(peer, Expected::Answer)
        }
        Frame::Write { .. } | Frame::Atomic { .. } => _ = cx.expect(peer, Expected::Effect),
        _ => {}
    }
    job.left.start += len;
    let at = job.left.start as u64;
    job.frame = match job.frame {
        Frame::Data { id, .. } => Frame::Data { id, at },
        _ => Frame::More {},
    };
    if is_last {
        Emitted::Last
    } else {
        Emitted::Segment
    }
}
