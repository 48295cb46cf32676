//! A domain's workers, and running one on behalf of the application or the progress thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;
use weft_rdm::{Completion, Error, FollowUp, PeerId, Progress};
use weft_transport::Instant;

use super::completions::flush_completions;
use super::instance::{DomainConfig, Driver, Worker, WorkerSpec};
use super::signals::Signals;
use super::verdicts::explain;
use crate::error::{Result, stale_key};
use crate::objects::{EntryArray, MemoryRegions, NoArray, Objects, Reader, Sink, WorkerId};

/// This many empty polls in a row, and then every so many more, offer the core to other ranks.
const YIELD_AFTER: u32 = 264;
const YIELD_EVERY: u32 = 8;

pub struct Workers {
    all: Slab<Box<Worker>>,
    /// How many have been opened.
    generation: u32,
    /// The one that ran last in this call, which is the one to blame for a panic.
    running: WorkerId,
    /// How many more empty polls in a row it takes to yield.
    patience: u32,
    /// When the progress thread next wakes by itself, or zero if it is awake.
    wake_at: Instant,
    signals: Arc<Signals>,
    /// Completed steps of collectives.
    steps: Vec<Completion>,
    /// A worker with a shared receive context may have new messages.
    has_arrivals: bool,
}

impl Workers {
    pub fn new(signals: Arc<Signals>) -> Workers {
        Workers {
            all: Slab::new(),
            generation: 0,
            running: WorkerId::default(),
            patience: YIELD_AFTER,
            wake_at: Instant::ZERO,
            signals,
            steps: Vec::new(),
            has_arrivals: false,
        }
    }

    pub fn open(
        &mut self,
        domain: &DomainConfig,
        spec: &WorkerSpec,
        regions: &MemoryRegions,
    ) -> Result<WorkerId> {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        let id = WorkerId::new(self.all.vacant_key(), self.generation);
        let worker = Worker::open(id, domain, spec, regions, self.signals.clone())?;
        self.all.insert(Box::new(worker));
        self.wake_thread();
        Ok(id)
    }

    /// Destroys a worker and its connections.
    pub fn remove(&mut self, id: WorkerId) {
        if self.contains(id) {
            self.all.remove(id.slot());
        }
    }

    pub fn ids(&self) -> Vec<WorkerId> {
        self.iter().map(|worker| worker.id).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Worker> {
        self.all.iter().map(|(_, worker)| &**worker)
    }

    pub fn contains(&self, id: WorkerId) -> bool {
        self.all
            .get(id.slot())
            .is_some_and(|worker| worker.id == id)
    }

    /// A worker that is about to run. A panic from now on is its fault.
    #[inline(always)]
    pub fn enter(&mut self, id: WorkerId) -> &mut Worker {
        self.running = id;
        self.all.get_mut(id.slot()).unwrap_or_else(|| stale_key())
    }

    #[inline(always)]
    pub fn running(&self) -> WorkerId {
        self.running
    }

    /// Ends the blame of the worker that ran last, and returns it.
    #[inline(always)]
    pub fn leave(&mut self) -> WorkerId {
        std::mem::take(&mut self.running)
    }

    /// Polls a worker for the application. If it returns true, `handle` must be the next call.
    #[inline(always)]
    pub fn poll(&mut self, id: WorkerId) -> bool {
        let worker = self.enter(id);
        worker.polled().store(true, Relaxed);
        worker.engine.poll() || worker.driver != Driver::Application
    }

    /// Handles what that poll has found. Plain successes go straight to `reader`.
    #[inline(always)]
    pub fn handle(&mut self, objects: &mut Objects, reader: Reader<impl EntryArray>) -> Progress {
        let worker = &mut *self.all[self.running.slot()];
        let mut progress = worker
            .engine
            .handle(&mut Sink::new(&mut objects.outputs, reader));
        if progress.follow_up == FollowUp::Needed || worker.driver != Driver::Application {
            progress.follow_up = FollowUp::Needed;
            self.after_progress(self.running, objects);
        }
        progress
    }

    /// Both of those, for a call that reads no queue.
    #[inline(never)]
    pub fn drive(&mut self, id: WorkerId, objects: &mut Objects) -> Progress {
        self.poll(id);
        self.handle(objects, Reader::none(&mut NoArray))
    }

    #[cold]
    #[inline(never)]
    fn after_progress(&mut self, id: WorkerId, objects: &mut Objects) {
        if self.leave_to_application(id) != Driver::Application {
            self.wake_thread();
        }
        self.settle(id, objects);
    }

    /// Returns who drove it before.
    pub fn leave_to_application(&mut self, id: WorkerId) -> Driver {
        let worker = &mut self.all[id.slot()];
        self.has_arrivals |= worker.shares_receives;
        std::mem::replace(&mut worker.driver, Driver::Application)
    }

    /// Leaves a worker to the progress thread. Returns false if it is too busy to be armed yet.
    pub fn arm(&mut self, id: WorkerId, objects: &mut Objects) -> bool {
        self.running = id;
        let worker = &mut self.all[id.slot()];
        worker.arm(&self.signals);
        let is_armed = worker.driver == Driver::Armed;
        self.has_arrivals |= worker.shares_receives && worker.engine.has_unexpected();
        self.flush(id, objects);
        is_armed
    }

    /// Ends a call that has run a worker's engine: reports its completions, and wakes the progress
    /// thread if there is now something that it would sleep through.
    #[cold]
    #[inline(never)]
    pub fn settle(&mut self, id: WorkerId, objects: &mut Objects) {
        self.running = id;
        let worker = &mut self.all[id.slot()];
        let is_stirred = worker.driver != Driver::Application && worker.engine.has_backlog();
        if is_stirred {
            worker.driver = Driver::Thread;
        }
        let is_due = worker.engine.next_deadline() < self.wake_at;
        if !worker.engine.completions().is_empty() {
            flush_completions(worker, objects, &mut self.steps);
        }
        if is_stirred || is_due {
            self.wake_thread();
        }
    }

    pub fn flush(&mut self, id: WorkerId, objects: &mut Objects) {
        self.running = id;
        flush_completions(&mut self.all[id.slot()], objects, &mut self.steps);
    }

    /// Ends a call that has posted `len` bytes, if it left more to do, was refused or is traced.
    #[cold]
    #[inline(never)]
    pub fn after_post(
        &mut self,
        objects: &mut Objects,
        peer: PeerId,
        len: usize,
        refusal: Option<Error>,
    ) {
        let id = self.running;
        let Worker { engine, trace, .. } = self.enter(id);
        match (refusal, trace) {
            (None, None) => {}
            (None, Some(trace)) => trace.record(engine, peer, len),
            // A caller that only retries must still get somewhere.
            (Some(Error::Again), _) => {
                let progress = self.drive(id, objects);
                self.count_poll(progress.arrived);
            }
            (Some(error), _) => explain(engine, engine.resolve(peer), error),
        }
        self.settle(id, objects);
    }

    #[inline(always)]
    pub fn count_poll(&mut self, arrived: bool) {
        self.patience = match self.patience {
            _ if arrived => YIELD_AFTER,
            0 => YIELD_EVERY - 1,
            left => left - 1,
        };
    }

    /// Whether the caller, once it has left the lock, should yield. With more ranks than cores, the
    /// rank that it waits for may need this core.
    #[inline(always)]
    pub fn should_yield(&self) -> bool {
        self.patience == 0
    }

    #[cold]
    pub fn wake_thread(&mut self) {
        if std::mem::take(&mut self.wake_at) != Instant::ZERO {
            self.signals.wake();
        }
    }

    /// The progress thread sleeps until `at`. Zero says that it is awake.
    pub fn set_wake_time(&mut self, at: Instant) {
        self.wake_at = at;
    }

    /// Whether collectives or shared receive contexts have something to look at.
    #[inline]
    pub fn has_mail(&self) -> bool {
        self.has_arrivals || !self.steps.is_empty()
    }

    pub fn take_steps(&mut self) -> Vec<Completion> {
        std::mem::take(&mut self.steps)
    }

    pub fn take_arrivals(&mut self) -> bool {
        std::mem::take(&mut self.has_arrivals)
    }

    /// Has the shared receive contexts matched again.
    pub fn note_arrivals(&mut self) {
        self.has_arrivals = true;
    }
}
