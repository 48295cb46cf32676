//! Taking back the caller's outgoing operations: one at its request, or all of a context that closes.
//!
//! Neither disturbs the stream, which other operations share.

use super::Engine;
use super::state::*;
use crate::link::Links;
use crate::matching::Body;
use crate::mem::Buffers;
use crate::op::{Action, Completion, Error, PeerId, Token};
use crate::wire::{Frame, PLACED, WITHDRAW};

impl Buffers {
    fn is_callers(&self) -> bool {
        !matches!(self, Buffers::Kept(_))
    }
}

impl Job {
    /// The slot of the operation that the job starts.
    fn slot(&self) -> Option<u32> {
        match (self.frame, &self.then) {
            (Frame::Announce { id, .. }, _) => Some(id as u32),
            (_, Then::Await(slot)) => Some(*slot),
            _ => None,
        }
    }

    fn has_begun(&self) -> bool {
        matches!(self.frame, Frame::More {}) || self.flags & PLACED != 0
    }

    fn has_callers_payload(&self) -> bool {
        matches!(&self.payload, Payload::Buffers(buffers) if buffers.is_callers() && !buffers.is_empty())
    }
}

impl<Pin> Op<Pin> {
    fn has_callers_buffers(&self) -> bool {
        self.buffers.is_callers() && !self.buffers.is_empty()
    }
}

/// Chooses an operation by its token, and by whether it needs the caller's memory.
trait Choice: Fn(Token, bool) -> bool {}

impl<F: Fn(Token, bool) -> bool> Choice for F {}

impl<L: Links> Engine<L> {
    /// Cancels one outgoing operation whose token `wanted` picks, and returns whether there was one to try.
    /// One that has begun goes on. An announced message is cancelled only if its receiver has not matched it.
    pub fn cancel_outgoing(&mut self, wanted: impl Fn(Token) -> bool) -> bool {
        let found = self
            .peers_with_work()
            .into_iter()
            .any(|id| self.cancel_waiting(id, &|token, _| wanted(token)));
        let offered =
            |op: &Op<L::Pin>| matches!(op.stage, Stage::Offered) && wanted(op.report.token);
        let offer = self
            .ops
            .iter()
            .find(|(_, op)| !found && offered(op))
            .map(|(slot, _)| slot as u32);
        if let Some(slot) = offer {
            self.withdraw(slot);
        }
        self.catch_up();
        found || offer.is_some()
    }

    fn peers_with_work(&self) -> Vec<PeerId> {
        self.peers
            .iter()
            .filter(|(_, peer)| peer.busy)
            .map(|(id, _)| PeerId(id as u32))
            .collect()
    }

    fn chooses_job(&self, job: &Job, choice: &impl Choice) -> bool {
        let op = job.slot().map(|slot| &self.ops[slot as usize]);
        let token = if let Then::Complete(token, _) = job.then {
            Some(token)
        } else {
            op.map(|op| op.report.token)
        };
        token.is_some_and(|token| {
            choice(
                token,
                job.has_callers_payload() || op.is_some_and(Op::has_callers_buffers),
            )
        })
    }

    fn chooses_op(&self, slot: u32, choice: &impl Choice) -> bool {
        let op = &self.ops[slot as usize];
        choice(op.report.token, op.has_callers_buffers())
    }

    /// Cancels one operation of which the peer has seen nothing. Returns whether there was one.
    fn cancel_waiting(&mut self, id: PeerId, choice: &impl Choice) -> bool {
        let Some(work) = self.peer(id).work.as_deref() else {
            return false;
        };
        let deferred = work.deferred.iter().position(|(common, action, buffers)| {
            choice(
                common.token,
                buffers.is_callers()
                    || matches!(
                        action,
                        Action::Atomic {
                            result: Some(_),
                            ..
                        }
                    ),
            )
        });
        let queued = work
            .queue
            .iter()
            .position(|job| !job.has_begun() && self.chooses_job(job, choice));
        let direct = work.direct.iter().position(|slot| {
            let op = &self.ops[*slot as usize];
            let untouched = matches!(
                op.stage,
                Stage::Direct(Direct {
                    started: 0,
                    interrupted: false,
                    ..
                })
            );
            untouched && !op.incoming && self.chooses_op(*slot, choice)
        });

        let (work, cancelled) = (self.work(id), Some(Error::Cancelled));
        if let Some((common, _, buffers)) = deferred.and_then(|at| work.deferred.remove(at)) {
            work.injected -= buffers.kept_len();
            work.fence = work.fence.filter(|_| deferred != Some(0));
            if work.deferred.is_empty() && self.peer(id).name.is_bare() {
                self.stop_dialling(id);
            }
            self.completions
                .push_back(Completion::of(common.token, cancelled));
        } else if let Some(job) = queued.and_then(|at| work.queue.remove(at)) {
            work.injected -= job.kept_len();
            if let Then::Complete(token, _) = job.then {
                self.completions.push_back(Completion::of(token, cancelled));
            } else if let Some(slot) = job.slot() {
                self.finish_op(slot, cancelled);
            }
        } else if let Some(slot) = direct.and_then(|at| work.direct.remove(at)) {
            self.finish_op(slot, cancelled);
        } else {
            return false;
        }
        self.mark(id);
        true
    }

    /// Asks the receiver to drop an announcement. It ends the operation either way.
    fn withdraw(&mut self, slot: u32) {
        let offer = self.op_id(Some(slot));
        self.reply_with(
            self.ops[slot as usize].peer,
            Frame::Nop {},
            WITHDRAW,
            &offer.to_le_bytes(),
        );
    }

    pub(super) fn on_withdraw(&mut self, id: PeerId, offer: u64) {
        let meant = |body: &Body| matches!(body, Body::Offer(kept) if kept.id == offer && kept.lost.is_none());
        let removed = self.inboxes.iter_mut().find_map(|inbox| {
            let found = inbox
                .unexpected
                .position(|message| message.source == id && meant(&message.body))?;
            Some(inbox.unexpected.remove(found))
        });
        if removed.is_some() {
            self.reply(
                id,
                Frame::Done {
                    id: offer,
                    status: Error::Cancelled as u64,
                },
            );
        }
    }

    /// The peers with an operation that `wanted` picks and that needs the caller's memory.
    fn peers_using(&self, wanted: impl Fn(Token) -> bool) -> Vec<PeerId> {
        let choice = |token, callers| callers && wanted(token);
        let in_work = |work: &Work| {
            let filling = |sink: &Sink| matches!(&sink.to, Destination::Posted(receive) if wanted(receive.token));
            work.queue
                .iter()
                .chain(&work.bulk)
                .any(|job| self.chooses_job(job, &choice))
                || work.sink.as_deref().is_some_and(filling)
                || work
                    .deferred
                    .iter()
                    .any(|(common, ..)| wanted(common.token))
        };
        let mut peers = self.peers_with_work();
        peers.retain(|id| self.peer(*id).work.as_deref().is_some_and(in_work));
        peers.extend(
            self.ops
                .iter()
                .filter(|(_, op)| wanted(op.report.token))
                .map(|(_, op)| op.peer),
        );
        let shorts = self
            .conns
            .iter()
            .filter(|(_, conn)| conn.shorts.iter().any(|short| wanted(short.token)));
        peers.extend(shorts.map(|(_, conn)| conn.peer));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Whether an operation with a token that `wanted` picks is under way, with buffers that the engine may touch.
    pub fn is_using(&self, wanted: impl Fn(Token) -> bool) -> bool {
        !self.peers_using(wanted).is_empty()
    }

    /// Gives back at once the buffers of the operations that `wanted` picks, with no help from their peers.
    /// Injected ones go on, and the others may or may not take effect. Each still has a completion.
    pub fn abandon_operations(&mut self, wanted: impl Fn(Token) -> bool) {
        let choice = |token, callers| callers && wanted(token);
        for id in self.peers_using(&wanted) {
            // Only this stops the link, and the peer, from touching the buffers. The stream loses nothing by it.
            if let Some((number, _)) = self.conn_of(id) {
                self.disconnect(number);
            }
            while self.cancel_waiting(id, &choice) {}
            self.abandon_jobs(id, &choice);
            let sink = self.work(id).sink.as_deref_mut();
            if let Some(Sink {
                to: Destination::Posted(receive),
                ..
            }) = sink
                && wanted(receive.token)
            {
                receive.buffers = Buffers::EMPTY;
            }
        }
        let slots = self.ops.iter().map(|(slot, _)| slot as u32);
        for slot in slots
            .filter(|slot| self.chooses_op(*slot, &choice))
            .collect::<Vec<_>>()
        {
            self.abandon_op(slot);
        }
        self.catch_up();
    }

    fn abandon_jobs(&mut self, id: PeerId, choice: &impl Choice) {
        for job in std::mem::take(&mut self.work(id).bulk) {
            match (job.frame, &job.then) {
                (Frame::Data { id: asker, .. }, &Then::Complete(token, _))
                    if self.chooses_job(&job, choice) =>
                {
                    self.reply(
                        id,
                        Frame::Done {
                            id: asker,
                            status: Error::Cancelled as u64,
                        },
                    );
                    self.completions
                        .push_back(Completion::of(token, Some(Error::Cancelled)));
                }
                _ => self.work(id).bulk.push_back(job),
            }
        }
        // The peer waits for the rest of what has begun, so that is sent from a copy.
        let Some(mut first) = self.work(id).queue.pop_front() else {
            return;
        };
        if first.has_callers_payload()
            && self.chooses_job(&first, choice)
            && let Payload::Buffers(buffers) = &mut first.payload
        {
            *buffers = std::mem::replace(buffers, Buffers::EMPTY).keep();
            self.work(id).injected += first.kept_len();
        }
        self.work(id).queue.push_front(first);
    }

    /// The operation's peer has no connection.
    fn abandon_op(&mut self, slot: u32) {
        let op = &mut self.ops[slot as usize];
        let id = op.peer;
        op.pin = None;
        op.buffers = Buffers::EMPTY;
        match op.stage {
            Stage::Offered => {
                op.stage = Stage::Abandoned;
                self.work(id).abandoned += 1;
                self.withdraw(slot);
            }
            Stage::Direct(Direct { goal, .. }) => {
                if let Goal::Pull { offer, .. } = goal {
                    self.reply(
                        id,
                        Frame::Done {
                            id: offer,
                            status: 0,
                        },
                    );
                }
                self.work(id).direct.retain(|other| *other != slot);
                self.finish_op(slot, Some(Error::Cancelled));
            }
            // The answer finds no room, and is dropped.
            Stage::Queued | Stage::Asked | Stage::Abandoned => {}
        }
    }

    /// An abandoned announcement has ended. After the last, a new connection may read directly again.
    #[cold]
    pub(super) fn end_abandoned(&mut self, id: PeerId) {
        self.work(id).abandoned -= 1;
        if self.work(id).abandoned == 0
            && let Some((
                number,
                Conn {
                    state: State::Open,
                    sent_stale: true,
                    ..
                },
            )) = self.conn_of(id)
        {
            self.drain(number);
        }
    }

    /// Calls `change` on the token of everything that has yet to be reported.
    pub fn change_tokens(&mut self, mut change: impl FnMut(&mut Token)) {
        for work in self
            .peers
            .iter_mut()
            .filter_map(|(_, peer)| peer.work.as_deref_mut())
        {
            for job in work.queue.iter_mut().chain(&mut work.bulk) {
                if let Then::Complete(token, _) = &mut job.then {
                    change(token);
                }
            }
            if let Some(Sink {
                to: Destination::Posted(receive),
                ..
            }) = work.sink.as_deref_mut()
            {
                change(&mut receive.token);
            }
            let deferred = work
                .deferred
                .iter_mut()
                .map(|(common, ..)| &mut common.token);
            deferred
                .chain(work.awaiting.iter_mut().map(|awaited| &mut awaited.token))
                .for_each(&mut change);
        }
        let ops = self.ops.iter_mut().map(|(_, op)| &mut op.report.token);
        let shorts = self
            .conns
            .iter_mut()
            .flat_map(|(_, conn)| &mut conn.shorts)
            .map(|short| &mut short.token);
        let receives = self
            .inboxes
            .iter_mut()
            .flat_map(|inbox| inbox.posted.tokens_mut());
        let multis = self.multis.iter_mut().map(|(_, multi)| &mut multi.token);
        ops.chain(shorts)
            .chain(receives)
            .chain(multis)
            .for_each(change);
    }
}
