//! A domain, and the ways into its locks.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weft_os::PerProcess;

use super::progress::Thread;
use super::shared::{Caller, Mail, Running, SharedWorker, WorkerGuard, shielded};
use super::state::State;
use super::visitor::{Directory, Visitor};
use crate::error::Result;
use crate::objects::address::Format;
use crate::objects::{EndpointId, MemoryRegions, Origin, OutputId, WorkerId};
use crate::worker::{DomainConfig, Signals, Worker, Workers};

/// What the application has promised about its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Model {
    Concurrent,
    /// It makes one at a time on a completion queue and its endpoints.
    PerCompletion,
    /// It makes one at a time.
    Serialised,
}

pub struct Domain {
    config: DomainConfig,
    origin: Origin,
    pub(super) model: Model,
    state: Mutex<State>,
    pub(super) workers: Arc<Directory>,
    /// The latest worker. It is held while any is opened, which takes long.
    opening: Mutex<WorkerId>,
    signals: Arc<Signals>,
    thread: Thread,
}

/// Those of this process that may still be open.
pub(super) fn all() -> &'static Mutex<Vec<Weak<Domain>>> {
    static DOMAINS: PerProcess<Mutex<Vec<Weak<Domain>>>> = PerProcess::new();
    DOMAINS.get(Mutex::default)
}

impl Domain {
    /// # Safety
    /// The callers must keep the promise of `model`, except in calls made as [`Caller::Other`].
    pub unsafe fn new(
        config: DomainConfig,
        regions: MemoryRegions,
        model: Model,
    ) -> Result<Arc<Domain>> {
        let (signals, workers) = (Arc::new(Signals::new()?), Arc::<Directory>::default());
        let visitor = Visitor {
            directory: workers.clone(),
            caller: Caller::Other,
            mail: Mail::default(),
        };
        let domain = Arc::new(Domain {
            config,
            origin: Origin::here(),
            model,
            state: Mutex::new(State::new(regions, visitor)),
            workers,
            opening: Mutex::default(),
            signals,
            thread: Thread::default(),
        });
        let mut all = all().lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    pub fn config(&self) -> &DomainConfig {
        &self.config
    }

    pub fn format(&self) -> Format {
        self.config.format
    }

    /// Whether this is a forked child's copy, which must not be used.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub fn check_origin(&self) -> Result {
        self.origin.check()
    }

    /// What a call is to the workers that it was not made on.
    pub fn stranger(&self, caller: Caller) -> Caller {
        match self.model {
            Model::Serialised => caller,
            Model::Concurrent | Model::PerCompletion => Caller::Other,
        }
    }

    /// Runs one call of the application's under the domain's lock.
    pub fn with<R>(&self, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.with_as(Caller::Owner, act)
    }

    fn with_as<R>(&self, caller: Caller, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.origin.check()?;
        let mut state = self.state.lock();
        state.workers.caller = self.stranger(caller);
        let result = act(&mut state);
        state.follow_up();
        result
    }

    /// Starts what a worker or a counter has made possible elsewhere. No lock may be held.
    pub(super) fn deliver(&self, caller: Caller, mail: Mail) {
        if !mail.is_empty() {
            _ = self.with_as(caller, |state| Ok(state.workers.mail = mail));
        }
    }

    /// Ends a use of a worker that may have left something to do. `last` runs once its completions are reported, and
    /// `pace` sets its alarm.
    #[inline(always)]
    pub(super) fn finish<'a, R>(
        &self,
        (worker, mut guard): (&'a SharedWorker, WorkerGuard<'a>),
        caller: Caller,
        pace: fn(&mut Worker),
        last: impl FnOnce(&mut Worker) -> R,
    ) -> Option<R> {
        let (result, has_leftovers) = shielded(&mut guard, |running| {
            running.settle();
            let result = last(&mut running.worker);
            pace(&mut running.worker);
            // That may have given a peer its turn.
            if !running.worker.engine.completions().is_empty() {
                running.settle();
            }
            (result, running.has_leftovers())
        })?;
        if has_leftovers {
            self.deliver(caller, worker.leave(guard, caller, pace));
        }
        Some(result)
    }

    /// Runs `act` on a worker, and then finishes. `None` if the worker is gone.
    pub(super) fn run<R>(
        &self,
        worker: &SharedWorker,
        caller: Caller,
        pace: fn(&mut Worker),
        act: impl FnOnce(&mut Running) -> R,
    ) -> Result<Option<R>> {
        let mut guard = worker.lock(caller)?;
        let result = shielded(&mut guard, act);
        self.finish((worker, guard), caller, pace, |_| ());
        Ok(result)
    }

    /// The worker that has the endpoint's name. It is opened on first use, with any other shards.
    pub(super) fn worker_of(self: &Arc<Self>, endpoint: EndpointId) -> Result<WorkerId> {
        self.origin.check()?;
        let mut latest = self.opening.lock();
        let (owner, found, spec, count, regions) = self.with(|state| {
            let owner = state.endpoints.addressee(endpoint)?;
            let (record, regions) = (&state.endpoints[owner], state.objects.regions.published());
            Ok((
                owner,
                record.worker(),
                record.spec().clone(),
                record.shard_count(self.format()),
                regions.clone(),
            ))
        })?;
        if let Some(found) = found {
            return Ok(found);
        }
        let domain = self.clone();
        self.thread.start(move || domain.serve())?;
        let ids = Vec::from_iter((1..=count as u64).map(|step| WorkerId(latest.0 + step)));
        latest.0 += count as u64;
        let shards = Worker::open_all(&ids, &self.config, &spec, &regions, &self.signals)?;
        self.with(|state| {
            for (id, worker) in ids.iter().zip(shards) {
                let worker = Arc::new(SharedWorker::new(worker));
                if self.model == Model::Serialised {
                    // SAFETY: what `new` was promised.
                    unsafe { worker.lock.bias() };
                }
                self.workers.insert(*id, worker);
            }
            state.endpoints.set_workers(owner, ids.clone());
            for id in &ids {
                state.workers.with(*id, |worker| {
                    for cntr in &state.named {
                        worker
                            .outputs
                            .learn(OutputId::Cntr(*cntr), &state.objects.outputs);
                    }
                    worker.summon();
                })?;
            }
            Ok(ids[0])
        })
    }

    fn serve(&self) {
        self.thread.serve(&self.signals, &self.workers, |worker| {
            let application = worker.find_application();
            let visit = |running: &mut Running| {
                running.worker.visit(application);
                running.worker.due_save()
            };
            let due = self.run(worker, Caller::Other, Worker::keep_pace_asleep, visit);
            if let Ok(Some(Some(save))) = due {
                save.start();
            }
        });
    }

    /// Ends the progress thread.
    pub fn stop(&self) {
        self.thread.stop(&self.signals);
    }
}
