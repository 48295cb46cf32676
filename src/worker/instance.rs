//! One worker: its engine, who drives it, and the map from the application's addresses to its peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libfabric_sys::fi_addr_t;
use weft_rdm::{Config, Engine, JobKey, NoSink, PeerId, Policy, RESERVE};
use weft_settings::Settings;
use weft_transport::{Instant, Name};

use super::process::Process;
use super::reports;
use super::signals::{Signals, Source};
use super::trace::Trace;
use super::transports::{AllTransports, Listen};
use crate::error::Result;
use crate::limits::MAX_CONTEXTS;
use crate::objects::address::Format;
use crate::objects::{
    Av, AvId, Avs, CompletionRoute, Context, Fabric, MemoryRegions, Routes, Side, WorkerId,
};

/// How many polls the progress thread makes on one worker before it lets the application in.
const BURST: usize = 64;

/// What is fixed when a domain is opened.
pub struct DomainConfig {
    pub fabric: Arc<Fabric>,
    pub settings: Settings,
    pub format: Format,
    pub tclass: u32,
    pub key: Option<Vec<u8>>,
}

/// What an endpoint asks of its worker.
#[derive(Clone)]
pub struct WorkerSpec {
    pub source: Option<Name>,
    pub key: Option<Vec<u8>>,
    pub traffic_class: Option<u8>,
    pub shared_memory: bool,
}

impl Default for WorkerSpec {
    fn default() -> WorkerSpec {
        WorkerSpec {
            source: None,
            key: None,
            traffic_class: None,
            shared_memory: true,
        }
    }
}

/// Who makes a worker's progress.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Driver {
    /// It polls, so the transports raise no interrupts.
    Application,
    /// The progress thread, which has yet to arm the transports.
    Thread,
    /// The progress thread, which the transports will wake.
    Armed,
}

pub struct Worker {
    pub(super) id: WorkerId,
    pub engine: Engine<AllTransports>,
    pub(super) driver: Driver,
    /// The application has polled it since the progress thread last looked, which it does without the lock.
    polled: Arc<AtomicBool>,
    /// The transports may have connection events.
    signalled: bool,
    av: Option<AvId>,
    /// The peer of each address that has been used, or `ANY`.
    peers: Vec<PeerId>,
    /// By [`Side`] and number: the routes of the enabled contexts, for completions that carry none.
    contexts: [Vec<Option<Routes>>; 2],
    /// A shared receive context takes its messages.
    pub shares_receives: bool,
    pub(super) trace: Option<Trace>,
    process: &'static Process,
}

impl Worker {
    /// Opens the transports. They answer peers from now on.
    pub(super) fn open(
        id: WorkerId,
        domain: &DomainConfig,
        spec: &WorkerSpec,
        regions: &MemoryRegions,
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
        })?;
        transports.add_to(&signals.poller, Source::Worker(id).key())?;
        let key = spec.key.as_ref().or(domain.key.as_ref());
        let config = Config {
            key: JobKey::new(key.unwrap_or(&settings.job_key)),
            policy: match settings.policy {
                weft_settings::Policy::Lru => Policy::Lru,
                weft_settings::Policy::LruM => Policy::LruM,
            },
            timeout: settings.timeout,
            takes_others_slots: !settings.busy_endpoints,
            regions: regions.published().clone(),
            atomics: process.atomics.clone(),
            ..Config::new(name, process.quota.clone())
        };
        let create = |folder| Trace::create(folder, process.id, &config);
        let trace = settings.trace.as_deref().map(create).transpose()?;
        reports::prepare(settings)?;
        let wake = Box::new(move || signals.on_quota_change());
        Ok(Worker {
            id,
            engine: Engine::new(config, transports, wake),
            driver: Driver::Thread,
            polled: Arc::default(),
            signalled: true,
            av: None,
            peers: Vec::new(),
            contexts: Default::default(),
            shares_receives: false,
            trace,
            process,
        })
    }

    pub fn av(&self) -> Result<AvId> {
        self.av
            .ok_or_else(|| fault!(FI_ENOAV, "bind an address vector first"))
    }

    pub fn bind_av(&mut self, av: AvId) {
        self.av = Some(av);
    }

    /// The peer and the receive context of an address.
    #[inline(always)]
    pub fn peer(&mut self, address: fi_addr_t, avs: &mut Avs) -> Result<(PeerId, u8)> {
        match self.peers.get(address as usize) {
            Some(&peer) if peer != PeerId::ANY => Ok((peer, 0)),
            _ => self.look_up(address, avs),
        }
    }

    #[cold]
    #[inline(never)]
    fn look_up(&mut self, address: fi_addr_t, avs: &mut Avs) -> Result<(PeerId, u8)> {
        let av = &mut avs[self.av()?];
        let (index, context) = av.split(address);
        let name = av.look_up(index).filter(|_| context < MAX_CONTEXTS as u64);
        let name = name.ok_or_else(|| Av::lacks(address))?;
        if self.peers.len() <= index as usize {
            self.peers.resize(index as usize + 1, PeerId::ANY);
        }
        let peer = &mut self.peers[index as usize];
        if *peer == PeerId::ANY {
            *peer = self.engine.hold(&name, index as u32);
        }
        Ok((*peer, context as u8))
    }

    /// A sender's index in the address vector, which the engine knows from then on.
    pub(super) fn find_and_hold(&mut self, name: &Name, avs: &mut Avs) -> Option<u32> {
        let index = avs[self.av?].find(name)?;
        _ = self.look_up(index.into(), avs);
        Some(index)
    }

    /// An entry has left the address vector `av`.
    pub fn release(&mut self, av: AvId, index: u64) {
        if self.av == Some(av)
            && let Some(peer) = self.peers.get_mut(index as usize)
            && *peer != PeerId::ANY
        {
            self.engine
                .release(std::mem::replace(peer, PeerId::ANY), index as u32);
        }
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

    pub fn driver(&self) -> Driver {
        self.driver
    }

    pub fn polled(&self) -> &Arc<AtomicBool> {
        &self.polled
    }

    /// Whether it needs a poll even if no descriptor becomes ready.
    pub fn is_restless(&self) -> bool {
        self.driver == Driver::Thread || self.driver == Driver::Armed && self.engine.has_backlog()
    }

    pub fn signal(&mut self) {
        self.signalled = true;
    }

    /// When [`service`](Self::service) is next due.
    pub fn next_deadline(&self) -> Instant {
        if self.signalled {
            Instant::ZERO
        } else {
            self.engine.next_deadline()
        }
    }

    /// Handles connection events and timers.
    pub fn service(&mut self, avs: &mut Avs, now: Instant) {
        // The engine keeps asking after peers that have only sent to us, unless they are held.
        for name in self.engine.unheld(now) {
            self.find_and_hold(&name, avs);
        }
        self.signalled = self.engine.service();
        if let Some(trace) = &mut self.trace {
            trace.flush_if_stale(now);
        }
        if self.driver == Driver::Armed {
            self.driver = Driver::Thread;
        }
    }

    /// Leaves it to the progress thread, armed unless it is too busy for that yet.
    pub(super) fn arm(&mut self, signals: &Signals) {
        self.polled.store(false, Relaxed);
        self.driver = Driver::Thread;
        for _ in 0..BURST {
            let had_backlog = self.engine.has_backlog();
            if self.poll() {
                continue;
            }
            let key = Source::Worker(self.id).key();
            // SAFETY: arming neither closes nor polls.
            unsafe { self.engine.transports_mut() }.arm(&signals.poller, key);
            // Only a poll after arming shows that nothing was missed. A backlog gets a second try too.
            if !(self.poll() || had_backlog && self.poll()) {
                self.driver = Driver::Armed;
                return;
            }
        }
    }

    /// Returns whether anything arrived. The completions wait in the engine.
    #[inline(never)]
    fn poll(&mut self) -> bool {
        self.engine.progress(&mut NoSink).arrived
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
        self.polled.store(true, Relaxed);
        self.signalled |= self.engine.service();
        _ = (0..BURST).all(|_| self.poll());
        self.engine.completions_mut().clear();
        self.engine.poll_closed()
    }

    /// Its statistics, as a line of JSON.
    pub fn report(&self) -> String {
        reports::line(&reports::gather(&self.engine, self.process))
    }

    pub fn finish_reports(&mut self, settings: &Settings) {
        if let Some(trace) = &mut self.trace {
            trace.flush();
        }
        if let Some(output) = &settings.stats {
            reports::write(
                reports::gather(&self.engine, self.process),
                self.engine.name(),
                output,
            );
        }
    }
}
