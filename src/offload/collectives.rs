//! Running schedules. Each is an `async` function that is polled whenever one of its messages
//! completes, by the application's calls or by the progress thread.
//!
//! A member that has met an error still takes every step, and sends the error in place of its data.
//! So the error reaches each member whose result depends on it, and none waits for ever.

use std::sync::Arc;
use std::task::{self, Poll, Waker};

use slab::Slab;
use weft_rdm::{
    Completion, CompletionLevel, Demand, Error, Filter, NoSink, OpContext, PeerId, RxQueue,
    TxFlags, TxOptions,
};
use weft_transport::{Buffers, Span};

use super::groups::{Group, Plan, Schedule};
use super::wire::{Step, Wire};
use crate::limits::MAX_CONTEXTS;
use crate::objects::{CompletionRoute, Context, Eq, Join};
use crate::worker::Worker;

const QUEUE: RxQueue = RxQueue::tagged(MAX_CONTEXTS as u8);

pub enum Ending {
    /// Copies the schedule's result to the buffer, then completes.
    Complete(OpContext, Span<'static>),
    Join(Arc<Eq>, Join),
}

struct Run {
    group: Group,
    wire: Wire,
    schedule: Option<Schedule>,
    ending: Ending,
    in_flight: usize,
    error: Option<Error>,
    /// The ranks that it could not reach. Each further step with one would take another timeout.
    unreachable: Vec<usize>,
}

#[derive(Default)]
pub struct Collectives {
    runs: Slab<Run>,
    ready: Vec<usize>,
}

/// A step's context is its run, then 0 for a send or one more than a receive's mailbox.
fn op_context(run: usize, step: &Step) -> OpContext {
    let (rank, number) = match *step {
        Step::Send(rank, _) => (rank, 0),
        Step::Receive(rank, mailbox) => (rank, mailbox + 1),
    };
    CompletionRoute::step(rank).op(Context((run as u64) << 32 | number as u64))
}

impl Run {
    fn poll_schedule(&mut self) {
        let context = &mut task::Context::from_waker(Waker::noop());
        if let Some(schedule) = &mut self.schedule
            && let Poll::Ready(result) = schedule.as_mut().poll(context)
        {
            self.schedule = None;
            if let (Ending::Complete(_, buffer), None) = (&self.ending, self.error) {
                buffer.fill(result[..].into());
            }
        }
    }

    /// Returns false if one has met a full queue. Each step ends with a completion in the engine's queue.
    fn post_steps(&mut self, index: usize, worker: &mut Worker) -> bool {
        let (mut mail, tag) = (self.wire.mail(), self.group.tag);
        while let Some(step) = mail.steps.pop_front() {
            let op = op_context(index, &step);
            let rank = CompletionRoute::of(op).step_rank();
            let peer = worker.peer(self.group.members[rank]).ok();
            let engine = &mut worker.engine;
            let Some((source, _)) = peer.filter(|_| !self.unreachable.contains(&rank)) else {
                let failure = Completion::failure(op, Error::NoRoute, PeerId::ANY);
                engine.completions_mut().push_back(failure);
                self.in_flight += 1;
                continue;
            };
            if let Ending::Complete(..) = self.ending {
                engine.assume_started(source);
            }
            if matches!(step, Step::Send(..))
                && engine.is_full(source, TxFlags::empty(), Demand::Message)
            {
                mail.steps.push_front(step);
                return false;
            }
            self.in_flight += 1;
            match step {
                Step::Send(_, data) => {
                    let mut options = TxOptions::new(op, CompletionLevel::Inject, QUEUE);
                    options.data = self.error.map(|error| error as u64);
                    let payload = self.error.map_or(data, |_| Vec::new());
                    _ = engine.send(source, options, tag, Buffers::from(payload), &mut NoSink);
                }
                Step::Receive(_, mailbox) => {
                    let data = Span::from(&mut mail.boxes[mailbox].data[..]);
                    // SAFETY: the vector is not touched until this receive completes, and the run outlives that.
                    let buffer = Buffers::One(unsafe { data.detach() });
                    let filter = Filter {
                        tag,
                        ignore: 0,
                        source,
                    };
                    _ = engine.receive(QUEUE, filter, buffer, op);
                }
            }
        }
        true
    }

    fn on_step(&mut self, completion: &Completion) {
        self.in_flight -= 1;
        if completion.error.is_some_and(Error::is_about_peer) {
            self.unreachable
                .push(CompletionRoute::of(completion.op).step_rank());
        }
        let passed_on = completion.data.and_then(Error::from_code);
        self.error = self.error.or(completion.error).or(passed_on);
        if let Some(index) = (completion.op.context as u32).checked_sub(1) {
            let mailbox = &mut self.wire.mail().boxes[index as usize];
            // Members that disagree on the count must not get a result.
            if completion.len != mailbox.data.len() {
                self.error.get_or_insert(Error::Truncated);
            }
            mailbox.is_full = true;
        }
    }
}

impl Collectives {
    pub fn start(&mut self, group: Group, plan: Plan, input: Vec<u8>, ending: Ending) {
        let wire = Wire::new(group.rank, group.members.len());
        let schedule = Some(plan.schedule(wire.clone(), input));
        let run = Run {
            group,
            wire,
            schedule,
            ending,
            in_flight: 0,
            error: None,
            unreachable: Vec::new(),
        };
        self.ready.push(self.runs.insert(run));
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Takes each run that has news as far as it goes. Returns whether any has posted a step.
    pub fn advance(&mut self, worker: &mut Worker) -> bool {
        for completion in worker.steps.drain(..) {
            let index = (completion.op.context >> 32) as usize;
            self.runs[index].on_step(&completion);
            self.ready.push(index);
        }
        let mut has_posted = false;
        for index in std::mem::take(&mut self.ready) {
            let Some(run) = self.runs.get_mut(index) else {
                continue;
            };
            run.poll_schedule();
            let before = run.in_flight;
            let has_posted_all = run.post_steps(index, worker);
            has_posted |= run.in_flight > before;
            if !has_posted_all {
                self.ready.push(index);
            } else if run.in_flight == 0 && run.schedule.is_none() {
                let Run { ending, error, .. } = self.runs.remove(index);
                match ending {
                    Ending::Complete(op, _) => worker.outputs.conclude(op, error.map(Into::into)),
                    Ending::Join(queue, join) => queue.report_join(join, error),
                }
            }
        }
        has_posted
    }
}
