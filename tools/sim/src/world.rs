//! A job: engines, the network between them, and the loop that runs whichever is due.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use weft_rdm::stats::Events;
use weft_rdm::{
    Config, Engine, Error, Filter, FollowUp, NoSink, OpContext, PeerId, Poller, Quota, RmaRequest,
    RxQueue, TxOptions,
};
use weft_transport::{Buffers, Instant, Name, Route};

use crate::caller::{CallCounts, Caller};
use crate::net::{Device, Happening, Net, Slots};
use crate::profile::Profile;
use crate::transport::SimTransport;

pub(crate) struct Endpoint {
    name: Name,
    pub engine: Option<Box<Engine<SimTransport>>>,
    pub stopped: bool,
    pub computing: bool,
    /// A run is scheduled.
    due: bool,
    woken: bool,
    /// When the earliest scheduled timer fires.
    timer: Instant,
    /// Runs in a row that took nothing in and left a backlog.
    spins: u32,
}

impl Endpoint {
    fn engine_mut(&mut self) -> &mut Engine<SimTransport> {
        self.engine.as_mut().expect("the endpoint lives")
    }
}

/// Processes and endpoints are numbered from 0, in the order of their creation.
pub struct World {
    pub(crate) endpoints: Vec<Endpoint>,
    quotas: Vec<Arc<Quota>>,
    woken: Arc<Mutex<Vec<usize>>>,
    pub(crate) net: Rc<RefCell<Net>>,
    caller: Caller,
    audits: bool,
    timers: u64,
}

/// Setting up.
impl World {
    pub fn new(seed: u64, profile: Profile) -> World {
        World {
            endpoints: Vec::new(),
            quotas: Vec::new(),
            woken: Arc::default(),
            net: Rc::new(RefCell::new(Net::new(seed, profile))),
            caller: Caller::default(),
            audits: true,
            timers: 0,
        }
    }

    /// From now on, a sink takes most completions. They are still read from the engine's queue.
    pub fn use_sink(&mut self, seed: u64) {
        self.caller.use_sink(seed);
    }

    /// Stops running [`Engine::audit`] after each step and call, which visits all of the endpoint's peers.
    pub fn skip_audits(&mut self) {
        self.audits = false;
    }

    pub fn add_process(&mut self, cap: usize) -> usize {
        self.net.borrow_mut().slots.push(Slots {
            cap,
            ..Slots::default()
        });
        self.quotas.push(Quota::new(cap));
        self.quotas.len() - 1
    }

    pub fn add_endpoint(&mut self, process: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        let ip = Ipv4Addr::from_bits(0x0a00_0000 + self.endpoints.len() as u32);
        self.start(ip.into(), process, adjust)
    }

    pub(crate) fn start(
        &mut self,
        ip: IpAddr,
        process: usize,
        adjust: impl FnOnce(&mut Config),
    ) -> usize {
        let (endpoint, woken) = (self.endpoints.len(), self.woken.clone());
        let mut net = self.net.borrow_mut();
        let mut name = Name::new(net.rng.u64(1..), ip, 1);
        for route in net.profile.routes {
            name.add_link(route.link);
        }
        net.listeners.insert(ip, endpoint);
        net.devices.push(Device {
            process,
            ..Device::default()
        });
        drop(net);
        let mut config = Config::new(name, self.quotas[process].clone());
        adjust(&mut config);
        let transport = SimTransport::new(self.net.clone(), endpoint);
        let wake = Box::new(move || woken.lock().push(endpoint));
        self.endpoints.push(Endpoint {
            name,
            engine: Some(Box::new(Engine::new(config, transport, wake))),
            stopped: false,
            computing: false,
            due: false,
            woken: false,
            timer: Instant::NEVER,
            spins: 0,
        });
        self.schedule_run(endpoint, Duration::ZERO);
        endpoint
    }
}

/// Calls as an endpoint's application.
impl World {
    pub fn call<T>(
        &mut self,
        endpoint: usize,
        calls: impl FnOnce(&mut Engine<SimTransport>) -> T,
    ) -> T {
        let result = calls(self.endpoints[endpoint].engine_mut());
        self.plan(endpoint);
        result
    }

    /// Returns whether the operation needed no follow-up.
    fn post(
        &mut self,
        endpoint: usize,
        call: impl FnOnce(&mut Engine<SimTransport>, &mut Caller) -> Result<FollowUp, Error>,
    ) -> Result<bool, Error> {
        let engine = self.endpoints[endpoint].engine_mut();
        let result = self
            .caller
            .call(engine, call, |result| *result != Ok(FollowUp::Needed));
        self.plan(endpoint);
        Ok(result? == FollowUp::None)
    }

    pub fn send(
        &mut self,
        endpoint: usize,
        to: PeerId,
        options: TxOptions,
        tag: u64,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let is_plain = self.post(endpoint, |engine, sink| {
            engine.send(to, options, tag, buffers, sink)
        })?;
        self.caller.counts.plain_sends += u64::from(is_plain);
        Ok(())
    }

    pub fn rma(
        &mut self,
        endpoint: usize,
        to: PeerId,
        options: TxOptions,
        request: RmaRequest,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let is_plain = self.post(endpoint, |engine, _| {
            engine.rma(to, options, request, buffers)
        })?;
        self.caller.counts.plain_rmas += u64::from(is_plain);
        Ok(())
    }

    pub fn receive(
        &mut self,
        endpoint: usize,
        queue: RxQueue,
        filter: Filter,
        buffers: Buffers,
        op: OpContext,
    ) {
        let is_plain = self.post(endpoint, |engine, _| {
            Ok(engine.receive(queue, filter, buffers, op))
        });
        self.caller.counts.plain_receives += u64::from(is_plain == Ok(true));
    }
}

/// Questions.
impl World {
    pub fn now(&self) -> Instant {
        self.net.borrow().now()
    }

    pub fn name(&self, endpoint: usize) -> Name {
        self.endpoints[endpoint].name
    }

    pub fn engine(&self, endpoint: usize) -> &Engine<SimTransport> {
        self.endpoints[endpoint]
            .engine
            .as_ref()
            .expect("the endpoint lives")
    }

    /// The sum of the living endpoints' counters.
    pub fn events(&self) -> Events {
        let mut sum = Events::default();
        for engine in self.endpoints.iter().flat_map(|endpoint| &endpoint.engine) {
            sum += engine.stats().events;
        }
        sum
    }

    /// How often an endpoint has run with one of its engine's timers due.
    pub fn timers(&self) -> u64 {
        self.timers
    }

    pub fn call_counts(&self) -> CallCounts {
        self.caller.counts
    }

    /// How many capped connections a process's devices hold, in any state.
    pub fn connections(&self, process: usize) -> usize {
        self.net.borrow().slots[process].used
    }

    /// The most connections that any process has had at once.
    pub fn peak_connections(&self) -> usize {
        let net = self.net.borrow();
        net.slots.iter().map(|slots| slots.peak).max().unwrap_or(0)
    }

    /// The most receives that ring updates have used up at one end of a connection between two polls.
    pub fn peak_receives(&self) -> usize {
        self.net.borrow().peak_receives
    }

    /// The routes of an endpoint's connections, open or not.
    pub fn routes_in_use(&self, endpoint: usize) -> Vec<Route> {
        let net = self.net.borrow();
        let ends = net.devices[endpoint].conns.iter().flatten();
        ends.map(|end| net.conns[end.slot()].route).collect()
    }

    /// How many pieces of memory are registered.
    pub fn registrations(&self) -> usize {
        self.net.borrow().registrations.len()
    }
}

/// The loop.
impl World {
    /// Delivers packets until an endpoint has run, and returns which. If none is due by `limit`, the clock
    /// stops there.
    pub fn step(&mut self, limit: Instant) -> Option<usize> {
        loop {
            while let Some(endpoint) = { self.woken.lock().pop() } {
                self.endpoints[endpoint].woken = true;
                self.schedule_run(endpoint, Duration::ZERO);
            }
            let happening = self.net.borrow_mut().timeline.advance(limit)?;
            let has_news = match happening {
                Happening::Packet(end, packet) => self.net.borrow_mut().deliver(end, packet),
                Happening::Datagram {
                    from,
                    to,
                    bytes,
                    arrival,
                } => self
                    .net
                    .borrow_mut()
                    .deliver_datagram(from, to, bytes, arrival),
                Happening::Timer(endpoint) if self.endpoints[endpoint].timer <= self.now() => {
                    self.endpoints[endpoint].timer = Instant::NEVER;
                    Some(endpoint)
                }
                Happening::Run(endpoint) if self.run(endpoint) => return Some(endpoint),
                Happening::Timer(_) | Happening::Run(_) => None,
            };
            if let Some(endpoint) = has_news {
                self.schedule_run(endpoint, Duration::ZERO);
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        let limit = self.now() + time;
        while self.step(limit).is_some() {}
    }

    pub(crate) fn schedule_run(&mut self, endpoint: usize, delay: Duration) {
        if !std::mem::replace(&mut self.endpoints[endpoint].due, true) {
            let net = &mut *self.net.borrow_mut();
            let delay = delay + net.jitter();
            net.timeline.schedule_in(delay, Happening::Run(endpoint));
        }
    }

    /// Returns false if the endpoint is stopped or dead, or computes and has nothing to interrupt it.
    fn run(&mut self, index: usize) -> bool {
        let now = self.now();
        let has_cm_events = !self.net.borrow().devices[index].cm_events.is_empty();
        let endpoint = &mut self.endpoints[index];
        endpoint.due = false;
        let Some(engine) = endpoint.engine.as_mut().filter(|_| !endpoint.stopped) else {
            return false;
        };
        let has_timer = engine.next_deadline() <= now;
        let needs_service = std::mem::take(&mut endpoint.woken) || has_cm_events || has_timer;
        let is_interrupted =
            std::mem::take(&mut self.net.borrow_mut().devices[index].is_interrupted);
        if endpoint.computing && !needs_service && !is_interrupted {
            self.set_timer(index);
            return false;
        }
        self.timers += u64::from(has_timer);
        engine.set_poller(if endpoint.computing {
            Poller::Background
        } else {
            Poller::Application
        });
        let arrived = if needs_service {
            endpoint.woken = engine.service();
            has_cm_events
        } else {
            let progress = self.caller.call(engine, Engine::progress, |progress| {
                progress.follow_up == FollowUp::None
            });
            progress.arrived
        };
        while endpoint.computing && engine.progress(&mut NoSink).arrived {}
        engine.ask(now);
        endpoint.spins = if arrived || !engine.has_backlog() {
            0
        } else {
            endpoint.spins + 1
        };
        self.plan(index);
        true
    }

    /// Follows everything that an engine does: audits it, and schedules its next run and its next timer.
    fn plan(&mut self, index: usize) {
        let endpoint = &mut self.endpoints[index];
        let Some(engine) = &endpoint.engine else {
            return;
        };
        if self.audits
            && let Some((peer, fault)) = engine.audit().next()
        {
            panic!("endpoint {index} fails its audit of {peer}: {fault}");
        }
        let has_cm_events = !self.net.borrow().devices[index].cm_events.is_empty();
        if engine.has_backlog() || endpoint.woken || has_cm_events {
            // An engine that spins lets ever more time pass, so that it runs into the caller's deadline.
            let delay = Duration::from_nanos((1 << (endpoint.spins / 4).min(30)) / 16);
            self.schedule_run(index, delay);
        }
        self.set_timer(index);
    }

    fn set_timer(&mut self, index: usize) {
        let endpoint = &mut self.endpoints[index];
        let Some(engine) = &endpoint.engine else {
            return;
        };
        let next_ask = if endpoint.computing {
            Instant::NEVER
        } else {
            engine.next_ask()
        };
        let deadline = engine.next_deadline().min(next_ask);
        if deadline < endpoint.timer {
            endpoint.timer = deadline;
            self.net
                .borrow_mut()
                .timeline
                .schedule(deadline, Happening::Timer(index));
        }
    }
}
