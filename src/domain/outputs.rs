//! Reading completion queues and counters, and waiting for them. Both drive their workers, one at a time.

use std::sync::Arc;
use std::time::Duration;

use weft_os::Wake;
use weft_rdm::FollowUp;

use super::handle::Handle;
use super::instance::Domain;
use super::members::Members;
use super::shared::{Caller, Mail, Running, SharedWorker, WorkerGuard, shielded};
use crate::error::{Errno, Result};
use crate::objects::*;
use crate::worker::Worker;

/// How long a blocking call polls before it sleeps.
const SPIN: Duration = Duration::from_micros(50);

/// How a blocking call ended.
pub enum Waited<R> {
    Ready(R),
    TimedOut,
    Interrupted,
}

/// A queue or a counter `T`, with its workers.
pub struct Output<K, T> {
    pub handle: Handle<K>,
    pub object: Arc<T>,
    members: Arc<Members>,
}

pub type CqHandle = Output<CqId, Cq>;
pub type CntrHandle = Output<CntrId, Cntr>;

impl<K: Clone, T> Clone for Output<K, T> {
    fn clone(&self) -> Self {
        Output {
            handle: self.handle.clone(),
            object: self.object.clone(),
            members: self.members.clone(),
        }
    }
}

/// What a pass over the workers has found.
#[derive(Clone, Copy, Default)]
struct Pass {
    entries: Survey,
    should_yield: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Poll,
    /// The caller is about to sleep, so the progress thread takes over.
    Sleep,
}

impl<K, T> Output<K, T> {
    /// Runs a worker, and then counts its entries in `cq`.
    #[inline(always)]
    fn enter(
        &self,
        worker: &SharedWorker,
        caller: Caller,
        purpose: Purpose,
        cq: Option<CqId>,
    ) -> Result<Pass> {
        let (mut guard, mut pass) = (worker.lock(caller)?, Pass::default());
        let follow_up = shielded(
            &mut guard,
            #[inline(always)]
            |Running { worker, .. }| {
                if purpose == Purpose::Sleep {
                    worker.hand_over();
                    return FollowUp::Needed;
                } else if worker.poll() {
                    return worker.handle_for_none();
                }
                pass.should_yield = worker.yielding.on_empty_poll();
                FollowUp::None
            },
        );
        let survey =
            |worker: &mut Worker| cq.map_or(Survey::default(), |cq| worker.outputs.survey(cq));
        let entries = match (follow_up, purpose) {
            (Some(FollowUp::None), _) => guard.as_mut().map(|running| survey(&mut running.worker)),
            (_, Purpose::Poll) => self.finish((worker, guard), caller, Worker::keep_pace, survey),
            (_, Purpose::Sleep) => {
                self.finish((worker, guard), caller, Worker::keep_pace_asleep, survey)
            }
        };
        pass.entries = entries.unwrap_or_default();
        Ok(pass)
    }

    #[inline(never)]
    fn finish<'a>(
        &self,
        locked: (&'a SharedWorker, WorkerGuard<'a>),
        caller: Caller,
        pace: fn(&mut Worker),
        survey: impl FnOnce(&mut Worker) -> Survey,
    ) -> Option<Survey> {
        self.handle.domain.finish(locked, caller, pace, survey)
    }

    /// Enters each worker.
    #[inline(always)]
    fn pass(&self, caller: Caller, purpose: Purpose, cq: Option<CqId>) -> Result<Pass> {
        match self.members.sole() {
            Some(worker) => self.enter(worker, caller, purpose, cq),
            None => self.pass_all(caller, purpose, cq),
        }
    }

    #[inline(never)]
    fn pass_all(&self, caller: Caller, purpose: Purpose, cq: Option<CqId>) -> Result<Pass> {
        self.handle.domain.check_origin()?;
        let mut all = Pass::default();
        for (_, worker) in self.members.all().iter() {
            let pass = self.enter(worker, caller, purpose, cq)?;
            all.entries += pass.entries;
            all.should_yield |= pass.should_yield;
        }
        Ok(all)
    }

    /// Makes progress until `ready` gives something, a signal's handler has run, or `milliseconds` have passed if
    /// that is not negative.
    fn wait_until<R>(
        &self,
        waker: &Waker,
        cq: Option<CqId>,
        milliseconds: i32,
        mut ready: impl FnMut(Survey) -> Option<R>,
    ) -> Result<Waited<R>> {
        let (start, deadline) = (now(), deadline_in(milliseconds));
        let mut time = start;
        loop {
            let sleeper = (time - start >= SPIN && time < deadline).then(|| waker.sleeper());
            let purpose = sleeper.as_ref().map_or(Purpose::Poll, |_| Purpose::Sleep);
            let pass = self.pass(Caller::Owner, purpose, cq)?;
            if let Some(result) = ready(pass.entries) {
                return Ok(Waited::Ready(result));
            } else if time >= deadline {
                return Ok(Waited::TimedOut);
            } else if let Some(sleeper) = sleeper {
                if sleeper.sleep(deadline - time) == Wake::Signal {
                    return Ok(Waited::Interrupted);
                }
            } else if pass.should_yield {
                self.yield_core();
            }
            time = now();
        }
    }

    #[cold]
    #[inline(never)]
    fn yield_core(&self) {
        SharedWorker::yield_core(self.members.all().iter().map(|(_, worker)| &**worker));
    }
}

/// What came of polling a queue's only worker.
enum Polled {
    Empty,
    Yield,
    /// All that has completed is in the caller's array.
    Done,
    Unsettled,
}

impl CqHandle {
    pub fn open(domain: &Arc<Domain>, waker: Waker) -> Result<CqHandle> {
        domain.with(|state| {
            let (key, domain) = (state.objects.outputs.open_cq(waker)?, domain.clone());
            Ok(Output {
                handle: Handle { domain, key },
                object: state.objects.outputs.cq(key).clone(),
                members: state.members.entry(OutputId::Cq(key)).or_default().clone(),
            })
        })
    }

    /// Polls a worker, unless that has enough entries already.
    #[inline(always)]
    fn poll(&self, worker: &mut Worker, array: &mut impl EntryArray) -> Polled {
        let waiting = worker.outputs.len(self.handle.key);
        if waiting > 0 {
            if waiting < (array.capacity() - array.filled()).max(1) {
                worker.drive();
            }
            Polled::Unsettled
        } else if worker.poll() {
            self.handle_poll(worker, array)
        } else if worker.yielding.on_empty_poll() {
            Polled::Yield
        } else {
            Polled::Empty
        }
    }

    #[inline(never)]
    fn handle_poll(&self, worker: &mut Worker, array: &mut impl EntryArray) -> Polled {
        match worker.handle(Reader::new(self.handle.key, array)) {
            FollowUp::None if array.filled() > 0 => Polled::Done,
            _ => Polled::Unsettled,
        }
    }

    /// Reports what a poll has left, moves that to `array`, and says what stays.
    #[inline(never)]
    fn settle<'a>(
        &self,
        worker: &'a SharedWorker,
        guard: WorkerGuard<'a>,
        array: &mut impl EntryArray,
    ) -> Option<Survey> {
        let drain = |worker: &mut Worker| worker.outputs.drain(self.handle.key, array);
        self.handle
            .domain
            .finish((worker, guard), Caller::Owner, Worker::keep_pace, drain)
    }

    /// Fills `array`.
    #[inline(always)]
    pub fn read(&self, mut array: impl EntryArray) -> Result<usize> {
        let Some(worker) = self.members.sole() else {
            return self.read_all(&mut array);
        };
        let mut guard = worker.lock(Caller::Owner)?;
        let polled = shielded(
            &mut guard,
            #[inline(always)]
            |running| self.poll(&mut running.worker, &mut array),
        );
        match polled {
            Some(Polled::Empty) => Err(Errno::AGAIN),
            Some(Polled::Done) => Ok(array.filled()),
            Some(Polled::Yield) => {
                drop(guard);
                self.yield_core();
                Err(Errno::AGAIN)
            }
            Some(Polled::Unsettled) | None => match self.settle(worker, guard, &mut array) {
                Some(left) => left.answer(array.filled()),
                None => self.read_all(&mut array),
            },
        }
    }

    #[inline(never)]
    fn read_all(&self, array: &mut impl EntryArray) -> Result<usize> {
        self.handle.domain.check_origin()?;
        let (members, first) = (self.members.all(), self.members.turn());
        let (mut left, mut should_yield) = (self.object.drain_orphans(array), false);
        for at in (first..first + members.len()).map(|at| at % members.len()) {
            // What stays behind is a failure, or has found the array full.
            if array.capacity() > 0 && (left.len > 0 || array.filled() == array.capacity()) {
                self.members.set_turn(at);
                break;
            }
            let worker = &members[at].1;
            let mut guard = worker.lock(Caller::Owner)?;
            match shielded(&mut guard, |running| self.poll(&mut running.worker, array)) {
                Some(Polled::Yield) => should_yield = true,
                Some(Polled::Empty) | None => {}
                Some(_) => left += self.settle(worker, guard, array).unwrap_or_default(),
            }
        }
        if should_yield && array.filled() == 0 {
            self.yield_core();
        }
        left.answer(array.filled())
    }

    pub fn read_failure(&self) -> Result<(Entry, Failure)> {
        let (domain, id) = (&self.handle.domain, self.handle.key);
        domain.check_origin()?;
        let of_worker = |(_, worker): &(_, Arc<SharedWorker>)| {
            domain
                .run(worker, Caller::Owner, Worker::keep_pace, |running| {
                    running.worker.outputs.read_failure(id)
                })
                .ok()??
        };
        let orphan = || self.object.read_orphaned_failure();
        let failure = orphan().or_else(|| self.members.all().iter().find_map(of_worker));
        failure.ok_or(Errno::AGAIN)
    }

    /// Fills `array` once there are `threshold` entries or a failure, or the wait ends otherwise.
    pub fn wait(
        &self,
        mut array: impl EntryArray,
        threshold: usize,
        milliseconds: i32,
    ) -> Result<usize> {
        let (cq, signals) = (&self.object, self.object.signals());
        let waited = self.wait_until(
            &cq.waker,
            Some(self.handle.key),
            milliseconds,
            |mut entries| {
                entries += cq.survey_orphans();
                let is_readable = entries.len >= threshold || entries.has_failure;
                // Another thread may take them first.
                let read = is_readable.then(|| self.read_all(&mut array));
                read.filter(|read| *read != Err(Errno::AGAIN)).or_else(|| {
                    (cq.take_signal() || cq.signals() != signals).then(|| self.read_all(&mut array))
                })
            },
        )?;
        match waited {
            Waited::Ready(filled) => filled,
            Waited::TimedOut | Waited::Interrupted => self.read_all(&mut array),
        }
    }

    fn is_empty(&self, caller: Caller, purpose: Purpose) -> Result<bool> {
        let entries = self.pass(caller, purpose, Some(self.handle.key))?.entries;
        Ok(entries.len + self.object.survey_orphans().len == 0)
    }
}

impl CntrHandle {
    pub fn open(domain: &Arc<Domain>, waker: Waker) -> Result<CntrHandle> {
        domain.with(|state| {
            let (key, domain) = (state.objects.outputs.open_cntr(waker)?, domain.clone());
            Ok(Output {
                handle: Handle { domain, key },
                object: state.objects.outputs.cntr(key).clone(),
                members: state
                    .members
                    .entry(OutputId::Cntr(key))
                    .or_default()
                    .clone(),
            })
        })
    }

    pub fn read(&self, value: impl FnOnce(&Cntr) -> u64) -> Result<u64> {
        if self.pass(Caller::Owner, Purpose::Poll, None)?.should_yield {
            self.yield_core();
        }
        Ok(value(&self.object))
    }

    /// Another thread may be waiting, whatever the threading model.
    pub fn write(&self, change: Change) -> Result {
        self.handle.domain.check_origin()?;
        let has_reached = self.object.apply(change);
        self.object.take_news_for_poll();
        let mail = Mail {
            reached: Vec::from_iter(has_reached.then_some(self.handle.key)),
            has_news: false,
        };
        Ok(self.handle.domain.deliver(Caller::Other, mail))
    }

    pub fn wait<R>(
        &self,
        milliseconds: i32,
        ready: impl Fn(&Cntr) -> Option<R>,
    ) -> Result<Waited<R>> {
        self.wait_until(&self.object.waker, None, milliseconds, |_| {
            ready(&self.object)
        })
    }
}

/// For the calls that take either.
#[derive(Clone)]
pub enum OutputHandle {
    Cq(CqHandle),
    Cntr(CntrHandle),
}

impl OutputHandle {
    pub fn handle(&self) -> Handle<OutputId> {
        match self {
            OutputHandle::Cq(cq) => cq.handle.map(OutputId::Cq),
            OutputHandle::Cntr(cntr) => cntr.handle.map(OutputId::Cntr),
        }
    }

    pub fn waker(&self) -> &Waker {
        match self {
            OutputHandle::Cq(cq) => &cq.object.waker,
            OutputHandle::Cntr(cntr) => &cntr.object.waker,
        }
    }

    /// The application has asked for the descriptor.
    pub fn export(&self) -> Result {
        self.waker().export();
        self.handle()
            .with(|state, id| Ok(state.each_user(id, Worker::review_pace)))
    }

    /// Prepares for the caller to block on the descriptor. Returns false if there is news first.
    pub fn arm(&self, caller: Caller) -> Result<bool> {
        let domain = self.handle().domain;
        domain.check_origin()?;
        let caller = domain.stranger(caller);
        self.waker().arm();
        match self {
            OutputHandle::Cq(cq) => {
                Ok(cq.is_empty(caller, Purpose::Sleep)? && !cq.object.take_signal())
            }
            OutputHandle::Cntr(cntr) => {
                cntr.pass(caller, Purpose::Sleep, None)?;
                Ok(!cntr.object.take_news_for_wait())
            }
        }
    }

    /// For a poll set.
    pub fn take_news(&self) -> Result<bool> {
        match self {
            OutputHandle::Cq(cq) => {
                Ok(!cq.is_empty(cq.handle.domain.stranger(Caller::Owner), Purpose::Poll)?)
            }
            OutputHandle::Cntr(cntr) => cntr
                .read(|cntr| cntr.take_news_for_poll().into())
                .map(|news| news != 0),
        }
    }
}
