//! Ending operations early: one at the caller's request, all of a context that closes, or all with a peer that has
//! failed. Only the last disturbs the stream, which other operations share.

use weft_transport::{Buffers, ConnId, Transports};

use super::job::*;
use super::table::{Operations, Queues, Transfer};
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::{Completion, CompletionLevel, Error, OpContext};
use crate::wire::{Frame, FrameFlags};

const CANCELLED: Result<(), Error> = Err(Error::Cancelled);

/// Which operations are meant.
#[derive(Clone, Copy)]
enum Choice<'a> {
    Any(&'a dyn Fn(OpContext) -> bool),
    /// Only those that need the caller's memory.
    Borrowing(&'a dyn Fn(OpContext) -> bool),
}

impl Choice<'_> {
    fn picks(self, op: OpContext, borrows: bool) -> bool {
        match self {
            Choice::Any(wanted) => wanted(op),
            Choice::Borrowing(wanted) => borrows && wanted(op),
        }
    }

    fn picks_pending<R>(self, op: &Pending<R>) -> bool {
        self.picks(op.completion.op, borrows(&op.buffers))
    }
}

fn borrows(buffers: &Buffers) -> bool {
    buffers.is_borrowed() && !buffers.is_empty()
}

fn cancelled(op: OpContext) -> Completion {
    Completion::success(op).failed(Error::Cancelled)
}

impl Job {
    /// The pending operation that the job starts.
    fn pending(&self) -> Option<OpId> {
        match (self.frame, &self.then) {
            (Frame::Rts { id, .. }, _) => Some(OpId(id)),
            (Frame::Write { id, .. }, _) if self.flags.contains(FrameFlags::PIECES) => {
                Some(OpId(id))
            }
            (_, Then::Await(id)) => Some(*id),
            _ => None,
        }
    }

    fn has_begun(&self) -> bool {
        matches!(self.frame, Frame::More {}) || self.flags.contains(FrameFlags::PLACED)
    }

    fn borrows(&self) -> bool {
        matches!(&self.payload, Payload::Buffers(buffers) if borrows(buffers))
    }
}

impl Queues {
    /// The receive that segments are coming into.
    fn filling(&mut self) -> Option<&mut crate::matching::Receive> {
        match &mut self.reassembly.as_mut()?.to {
            Destination::Posted(receive) => Some(receive),
            _ => None,
        }
    }
}

impl<T: Transports> Operations<T> {
    /// Tries to cancel one operation that `wanted` picks, and returns its peer.
    pub fn cancel(
        &mut self,
        cx: &mut Context<T>,
        wanted: &dyn Fn(OpContext) -> bool,
    ) -> Option<PeerId> {
        for peer in cx.streams.busy().collect::<Vec<_>>() {
            if self.cancel_waiting(cx, peer, Choice::Any(wanted)) {
                return Some(peer);
            }
        }
        let is_unmatched =
            |op: &&Pending<_>| matches!((op.stage, &op.role), (Stage::RtsSent, Role::Caller));
        let mut unmatched = self.pending().filter(is_unmatched);
        let op = unmatched.find(|op| wanted(op.completion.op))?;
        self.withdraw(cx, op.id);
        Some(op.peer)
    }

    fn picks_job(&self, choice: Choice, job: &Job) -> bool {
        match (&job.then, job.pending().map(|id| &self.pending[id.slot()])) {
            (Then::Complete(op, _), _) => choice.picks(*op, job.borrows()),
            (_, Some(op)) => choice.picks(op.completion.op, job.borrows() || borrows(&op.buffers)),
            _ => false,
        }
    }

    /// Cancels one operation of which the peer has seen nothing. Returns whether there was one.
    fn cancel_waiting(&mut self, cx: &mut Context<T>, peer: PeerId, choice: Choice) -> bool {
        let Some(queues) = self.peers[peer].as_deref() else {
            return false;
        };
        let deferred = queues.deferred.iter().position(|submission| {
            let fetches = match &submission.request {
                Request::Rma(RmaRequest::Atomic { result, .. }) => result.is_some(),
                _ => false,
            };
            let borrows = submission.buffers.is_borrowed() || fetches;
            choice.picks(submission.options.op, borrows)
        });
        let is_picked = |job: &Job| !job.has_begun() && self.picks_job(choice, job);
        let job = queues.jobs.iter().position(is_picked);
        let zero_copy = queues.zero_copy.iter().position(|id| {
            let op = &self.pending[id.slot()];
            matches!(op.stage, Stage::ZeroCopy { started: 0, goal } if !matches!(goal, Goal::Push { .. }))
                && op.origin == Origin::Outgoing
                && choice.picks_pending(op)
        });

        let queues = self.queues(cx, peer);
        if let Some(submission) = deferred.and_then(|at| queues.deferred.remove(at)) {
            queues.injected -= submission.buffers.kept_len();
            queues.fence = queues.fence.filter(|_| deferred != Some(0));
            cx.complete(cancelled(submission.options.op), None);
        } else if let Some(job) = job.and_then(|at| queues.jobs.remove(at)) {
            queues.injected -= job.kept_len();
            if let Then::Complete(op, _) = job.then {
                cx.complete(cancelled(op), None);
            } else if let Some(id) = job.pending() {
                self.finish(cx, id, CANCELLED);
            }
        } else if let Some(id) = zero_copy.and_then(|at| queues.zero_copy.remove(at)) {
            self.finish(cx, id, CANCELLED);
        } else {
            return false;
        }
        cx.schedule.push(peer);
        true
    }

    /// The peers with an operation that `wanted` picks and that needs the caller's memory.
    pub fn peers_using(&self, cx: &Context<T>, wanted: &dyn Fn(OpContext) -> bool) -> Vec<PeerId> {
        let is_queued = |queues: &Queues| {
            let fills = |open: &Reassembly| matches!(&open.to, Destination::Posted(receive) if wanted(receive.op));
            let mut jobs = queues.jobs.iter().chain(&queues.responses);
            jobs.any(|job| self.picks_job(Choice::Borrowing(wanted), job))
                || queues.reassembly.as_deref().is_some_and(fills)
                || queues.deferred.iter().any(|op| wanted(op.options.op))
        };
        let busy = cx.streams.busy();
        let mut peers: Vec<_> = busy.filter(|peer| self.test(*peer, is_queued)).collect();
        let pending = self.pending().filter(|op| wanted(op.completion.op));
        peers.extend(pending.map(|op| op.peer));
        let has_bounced =
            |conn: ConnId| self.conns[conn].bounced().any(|bounced| wanted(bounced.op));
        let bounces = cx.streams.conns().filter(|conn| has_bounced(conn.id));
        peers.extend(bounces.map(|conn| conn.peer));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Takes the caller's buffers out of the queues of a peer that has no connection.
    pub fn abandon_queued(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        wanted: &dyn Fn(OpContext) -> bool,
    ) {
        let choice = Choice::Borrowing(wanted);
        while self.cancel_waiting(cx, peer, choice) {}
        for mut job in std::mem::take(&mut self.queues(cx, peer).responses) {
            // A piece has no context of its own.
            if let (Payload::Buffers(lent), Then::Nothing) = (&mut job.payload, &job.then) {
                *lent = std::mem::replace(lent, Buffers::EMPTY).keep();
            }
            match (job.frame, &job.then) {
                (Frame::Data { id, .. }, &Then::Complete(op, _))
                    if self.picks_job(choice, &job) =>
                {
                    cx.control(peer, Frame::fin(id, CANCELLED));
                    cx.complete(cancelled(op), None);
                }
                _ => self.respond(cx, peer, job),
            }
        }
        // The peer waits for the rest of what has begun, so that is sent from a copy.
        let begun = |job: &Job| job.borrows() && self.picks_job(choice, job);
        let is_picked = self.test(peer, |queues| queues.jobs.front().is_some_and(begun));
        let queues = self.queues(cx, peer);
        if let Some(job) = queues.jobs.front_mut().filter(|_| is_picked)
            && let Payload::Buffers(buffers) = &mut job.payload
        {
            *buffers = std::mem::replace(buffers, Buffers::EMPTY).keep();
            queues.injected += buffers.kept_len();
        }
        if let Some(receive) = queues.filling().filter(|receive| wanted(receive.op)) {
            receive.buffers = Buffers::EMPTY;
        }
    }

    /// Takes the caller's buffers out of pending operations, whose peers have no connection.
    pub fn abandon_pending(&mut self, cx: &mut Context<T>, wanted: &dyn Fn(OpContext) -> bool) {
        let choice = Choice::Borrowing(wanted);
        let picked = self.pending().filter(|op| choice.picks_pending(op));
        for (id, peer) in picked.map(|op| (op.id, op.peer)).collect::<Vec<_>>() {
            let op = &mut self.pending[id.slot()];
            op.registration = None;
            op.buffers = Buffers::EMPTY;
            match op.stage {
                Stage::RtsSent => {
                    op.stage = Stage::Abandoned;
                    self.queues(cx, peer).abandoned += 1;
                    self.withdraw(cx, id);
                }
                Stage::ZeroCopy { goal, .. } | Stage::Interrupted(goal) => {
                    match goal {
                        Goal::Rendezvous { rts, .. } => cx.control(peer, Frame::fin(rts, Ok(()))),
                        Goal::Push { reply, .. } => cx.control(peer, Frame::fin(reply, CANCELLED)),
                        Goal::Write { .. } | Goal::Read { .. } => {}
                    }
                    self.queues(cx, peer).zero_copy.retain(|other| *other != id);
                    self.finish(cx, id, CANCELLED);
                }
                // The reply finds no room and is dropped, and pieces are lost.
                _ => {}
            }
        }
    }

    /// Ends each operation that waits on a peer with no connection with one error, and returns how many there were.
    pub fn fail(&mut self, cx: &mut Context<T>, peer: PeerId, error: Error) -> usize {
        let before = cx.completions.len();
        let pending = self.pending().filter(|op| op.peer == peer);
        for id in pending.map(|op| op.id).collect::<Vec<_>>() {
            self.finish(cx, id, Err(error));
        }
        let queues = std::mem::take(self.queues(cx, peer));
        // A peer that has closed may have taken silent operations and left before its acknowledgement got through.
        let has_left = cx.peers[peer].leaving;
        let out = &mut cx.completions;
        let mut fail = |op| out.push_back(Completion::failure(op, error, peer));
        for unacked in &queues.unacked {
            if !has_left || unacked.level != CompletionLevel::Silent {
                fail(unacked.op);
            }
        }
        for job in queues.responses.iter().chain(&queues.jobs) {
            if let Then::Complete(op, _) = job.then {
                fail(op);
            }
        }
        for submission in &queues.deferred {
            fail(submission.options.op);
        }
        if let Some(open) = &queues.reassembly
            && let Destination::Posted(receive) = &open.to
        {
            let completion = receive.completion(open.envelope);
            cx.complete(completion.failed(error), receive.multi);
        }
        cx.matcher.on_reset(peer, error, &mut cx.completions);
        self.orders.get_mut(peer).map(std::mem::take);
        cx.waits.reset(peer);
        for completion in cx.completions.range_mut(before..) {
            completion.source = peer;
        }
        cx.completions.len() - before
    }

    /// Calls `change` on the context of every operation that has yet to be reported.
    pub fn change_contexts(&mut self, change: &mut impl FnMut(&mut OpContext)) {
        for queues in self.peers.values_mut().flatten() {
            for job in queues.jobs.iter_mut().chain(&mut queues.responses) {
                if let Then::Complete(op, _) = &mut job.then {
                    change(op);
                }
            }
            if let Some(receive) = queues.filling() {
                change(&mut receive.op);
            }
            for submission in &mut queues.deferred {
                change(&mut submission.options.op);
            }
            for unacked in &mut queues.unacked {
                change(&mut unacked.op);
            }
        }
        for (_, op) in &mut self.pending {
            change(&mut op.completion.op);
        }
        for queue in self.conns.values_mut() {
            for transfer in &mut queue.in_flight {
                if let Transfer::Bounced(bounced) = transfer {
                    change(&mut bounced.op);
                }
            }
            for bounced in &mut queue.waiting {
                change(&mut bounced.op);
            }
        }
    }
}
