//! One worker: its engine, and its queues and counters.

use std::sync::Arc;

use libfabric_sys::{FI_HMEM_P2P_DISABLED, FI_HMEM_P2P_ENABLED};
use weft_rdm::{
    Admit, Completion, Config, DeviceWays, Engine, JobKey, Policy, RESERVE, Regions, Rendezvous,
};
use weft_settings::Settings;
use weft_transport::{Chore, Name};

use super::hmem::Hmem;
use super::pace::Pace;
use super::peer_map::PeerMap;
use super::process::Process;
use super::reports::Gathered;
use super::saving::{LastReport, Recorder, Save};
use super::signals::{Signals, Source};
use super::trace::Trace;
use super::transports::{AllTransports, Listen};
use super::yielding::Yielding;
use crate::error::Result;

use crate::objects::address::Format;
use crate::objects::{CompletionRoute, Context, Fabric, Outputs, Routes, Side, WorkerId, now};

/// How many polls in a row a worker makes before it lets others have its lock.
pub(super) const BURST: usize = 64;

/// What is fixed when a domain is opened.
pub struct DomainConfig {
    pub fabric: Arc<Fabric>,
    pub settings: Settings,
    pub format: Format,
    pub tclass: u32,
    /// The application has not asked for `FI_PROGRESS_MANUAL`.
    pub is_automatic: bool,
    pub key: Option<Vec<u8>>,
    /// If it has `FI_HMEM`.
    pub hmem: Option<Arc<Hmem>>,
}

/// What an endpoint asks of its worker.
#[derive(Clone)]
pub struct WorkerSpec {
    pub source: Option<Name>,
    pub key: Option<Vec<u8>>,
    pub traffic_class: Option<u8>,
    pub shared_memory: bool,
    pub orders_writes: bool,
    /// The value of `FI_OPT_FI_HMEM_P2P`.
    pub peer_to_peer: u32,
}

/// Which of an endpoint's workers one is.
struct Shard {
    index: u8,
    /// Its incarnation, unless it is the only one.
    id: Option<u64>,
}

impl Default for WorkerSpec {
    fn default() -> WorkerSpec {
        WorkerSpec {
            source: None,
            key: None,
            traffic_class: None,
            shared_memory: true,
            orders_writes: false,
            peer_to_peer: FI_HMEM_P2P_ENABLED,
        }
    }
}

/// A domain's workers, each behind its lock.
pub trait Workers {
    /// Runs `act` on one, and reports what that has completed. Fails if the worker has.
    fn with<R>(&mut self, id: WorkerId, act: impl FnOnce(&mut Worker) -> R) -> Result<R>;
}

pub struct Worker {
    pub(super) id: WorkerId,
    pub engine: Engine<AllTransports>,
    pub outputs: Outputs,
    /// Completed steps of collectives.
    pub steps: Vec<Completion>,
    pub(super) pace: Pace,
    pub yielding: Yielding,
    pub(super) signals: Arc<Signals>,
    pub(super) is_automatic: bool,
    /// The thread has left events to the application.
    pub(super) is_behind: bool,
    /// A collective or a triggered operation is under way on it.
    pub is_offloading: bool,
    pub(super) peer_map: PeerMap,
    /// By [`Side`] and number: the routes of the enabled contexts, for completions that carry none.
    contexts: [Vec<Option<Routes>>; 2],
    /// A shared receive context takes its messages.
    pub shares_receives: bool,
    pub(super) trace: Option<Trace>,
    recorder: Option<Box<Recorder>>,
    process: &'static Process,
}

impl Worker {
    /// Opens an endpoint's workers, which answer peers from now on. The first has the endpoint's name.
    pub fn open_all(
        ids: &[WorkerId],
        domain: &DomainConfig,
        spec: &WorkerSpec,
        regions: &Regions,
        signals: &Arc<Signals>,
    ) -> Result<Vec<Worker>> {
        let (random, mut all) = (weft_os::random()?, Vec::<Worker>::new());
        for (index, id) in ids.iter().enumerate() {
            let shard = Shard {
                index: index as u8,
                id: (ids.len() > 1).then(|| Name::shard_id(random, index, ids.len())),
            };
            all.push(Worker::open(
                *id,
                shard,
                domain,
                spec,
                regions.clone(),
                signals.clone(),
            )?);
        }
        let names = Vec::from_iter(all.iter().map(|shard| *shard.engine.name()));
        for shard in &mut all {
            shard.engine.answer_for(&names);
        }
        Ok(all)
    }

    fn open(
        id: WorkerId,
        shard: Shard,
        domain: &DomainConfig,
        spec: &WorkerSpec,
        regions: Regions,
        signals: Arc<Signals>,
    ) -> Result<Worker> {
        let settings = &domain.settings;
        let process = Process::get(settings)?;
        let (transports, name) = AllTransports::open(&Listen {
            settings,
            devices: &process.devices,
            slots: process.quota.limit() + RESERVE,
            source: spec.source,
            traffic_class: spec.traffic_class,
            shared_memory: spec.shared_memory,
            format: domain.format,
            shard_id: shard.id,
        })?;
        let watched = transports.add_to(&signals.poller, Source::Worker(id).key());
        // Each worker watches each rail's events, and epoll allows a descriptor 500 paths of that length.
        watched.inspect_err(|error| {
            if error.raw_os_error() == Some(libc::EINVAL) {
                log::error!(
                    "a process can have 500 endpoints on verbs; close some, or open fewer contexts"
                );
            }
        })?;
        let pace = Pace::new()?;
        signals.watch(pace.descriptor(), Source::Worker(id))?;
        let key = spec.key.as_ref().or(domain.key.as_ref());
        let mut device_ways = DeviceWays::empty();
        device_ways.set(
            DeviceWays::EXPECTED,
            domain.hmem.as_deref().is_some_and(Hmem::is_expected),
        );
        device_ways.set(
            DeviceWays::PEER_TO_PEER,
            settings.peer_to_peer && spec.peer_to_peer != FI_HMEM_P2P_DISABLED,
        );
        let config = Config {
            device_ways,
            staging: process.staging.clone(),
            key: JobKey::new(key.unwrap_or(&settings.job_key)),
            admission: if settings.is_private {
                Admit::HoldersOfName
            } else {
                Admit::Anyone
            },
            rendezvous: if settings.rendezvous_by_write {
                Rendezvous::Write
            } else {
                Rendezvous::Read
            },
            policy: match settings.policy {
                weft_settings::Policy::Lru => Policy::Lru,
                weft_settings::Policy::LruM => Policy::LruM,
            },

            timeout: settings.timeout,
            takes_others_slots: !settings.busy_endpoints,
            regions,
            budget: process.budget.clone(),
            atomics: process.atomics.clone(),
            ..Config::new(name, process.quota.clone())
        };
        let create = |folder| Trace::create(folder, process.id, &config);
        let trace = settings.trace.as_deref().map(create).transpose()?;
        let recorder = Recorder::open(settings, &name, &process.identity.launch)?.map(Box::new);
        let for_quota = signals.clone();
        let wake = Box::new(move || for_quota.summon(id));
        let mut engine = Engine::new(config, transports, wake);
        if spec.orders_writes {
            engine.order_after_writes();
        }
        Ok(Worker {
            id,
            engine,
            outputs: Outputs::default(),
            steps: Vec::new(),
            pace,
            yielding: Yielding::new(),
            signals,
            is_automatic: domain.is_automatic,
            is_behind: false,
            is_offloading: false,
            peer_map: PeerMap::new(shard.index),
            contexts: Default::default(),
            shares_receives: false,
            trace,
            recorder,
            process,
        })
    }

    /// Says where a context's completions go, or with `None` that it has closed.
    pub fn set_context(&mut self, side: Side, number: u8, routes: Option<Routes>) {
        let (contexts, number) = (&mut self.contexts[side as usize], usize::from(number));
        contexts.resize(contexts.len().max(number + 1), None);
        contexts[number] = routes;
    }

    pub(super) fn contexts(&self, side: Side) -> &[Option<Routes>] {
        &self.contexts[side as usize]
    }

    #[inline(always)]
    pub fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    /// Has the progress thread come at once.
    pub fn summon(&self) {
        self.signals.summon(self.id);
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        self.engine.transports().has_chores()
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        // SAFETY: this neither closes nor polls.
        unsafe { self.engine.transports_mut() }.take_chores()
    }

    /// What the application has left in flight ends with no completion.
    pub fn begin_close(&mut self) {
        self.contexts[Side::Receive as usize].clear();
        self.engine.begin_close();
        self.engine
            .change_contexts(|op| *op = CompletionRoute::DROPPED.op(Context(op.context)));
    }

    /// After `begin_close`: whether all that was injected or reported complete has been delivered.
    pub fn poll_closed(&mut self) -> bool {
        self.engine.service();
        for _ in 0..BURST {
            if !self.engine.progress(&mut weft_rdm::NoSink).arrived {
                break;
            }
        }
        self.engine.ask(now());
        self.engine.completions_mut().clear();
        self.engine.poll_closed()
    }

    pub fn gather(&self) -> Gathered {
        Gathered::new(&self.engine, self.process)
    }

    /// Its counters, if it is time to save them. The result is for after the lock is left.
    pub fn due_save(&mut self) -> Option<Save> {
        let file = self.recorder.as_mut()?.take_turn(now())?;
        Some(Save::new(file, self.gather()))
    }

    /// Before `begin_close`, if it is the process's exit that closes it.
    pub fn on_exit(&mut self) {
        if let Some(recorder) = &mut self.recorder {
            recorder.on_exit(self.engine.report());
        }
    }

    /// The result is for after the lock is left.
    pub fn finish_reports(&mut self) -> Option<LastReport> {
        if let Some(trace) = &mut self.trace {
            trace.flush();
        }
        Some(self.recorder.take()?.finish(self.gather()))
    }
}
