//! A job: engines, the network between them, and the loop that runs whichever is due.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use parking_lot::Mutex;
use weft_rdm::link::Route;
use weft_rdm::stats::Events;
use weft_rdm::{
    Budget, Buffers, Common, Config, Engine, Error, Filter, Name, PeerId, Queue, RESERVE, Time,
    Token,
};

use crate::net::*;
use crate::quick::{QuickCaller, QuickCounts};
use crate::routes::Condition;
use crate::{Profile, SimLinks};

struct Node {
    engine: Option<Box<Engine<SimLinks>>>,
    stopped: bool,
    /// A run is scheduled.
    due: bool,
    woken: bool,
    /// When the earliest scheduled timer fires.
    timer: Time,
    /// Runs in a row that took nothing in and left a backlog.
    spins: u32,
}

/// Processes and endpoints are numbered from 0, in the order of their creation.
pub struct World {
    nodes: Vec<Node>,
    names: Vec<Name>,
    budgets: Vec<Arc<Budget>>,
    woken: Arc<Mutex<Vec<usize>>>,
    net: Rc<RefCell<Net>>,
    quick: Option<QuickCaller>,
}

impl World {
    pub fn new(seed: u64, profile: Profile) -> World {
        let net = Rc::new(RefCell::new(Net::new(seed, profile)));
        World {
            nodes: Vec::new(),
            names: Vec::new(),
            budgets: Vec::new(),
            woken: Arc::default(),
            net,
            quick: None,
        }
    }

    /// From now on, polls, [`send`](Self::send) and [`receive`](Self::receive) try the fast path first.
    pub fn take_fast_path(&mut self, seed: u64) {
        self.quick = Some(QuickCaller::new(seed));
    }

    /// `None` unless the world takes the fast path.
    pub fn quick_counts(&self) -> Option<QuickCounts> {
        self.quick.as_ref().map(|quick| quick.counts)
    }

    pub fn add_process(&mut self, cap: usize) -> usize {
        self.net.borrow_mut().slots.push(Slots {
            limit: cap + RESERVE,
            used: 0,
            peak: 0,
        });
        self.budgets.push(Budget::new(cap));
        self.budgets.len() - 1
    }

    pub fn add_endpoint(&mut self, process: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        self.start(
            Ipv4Addr::from_bits(0x0a00_0000 + self.nodes.len() as u32).into(),
            process,
            adjust,
        )
    }

    /// Kills an endpoint, and starts another at its address.
    pub fn restart(&mut self, node: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        self.kill(node);
        let process = self.net.borrow().ports[node].process;
        self.start(self.names[node].place().ip(), process, adjust)
    }

    fn start(&mut self, ip: IpAddr, process: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        let (node, woken) = (self.nodes.len(), self.woken.clone());
        let mut net = self.net.borrow_mut();
        let mut name = Name::new(net.rng.u64(1..), ip, 1);
        for route in net.profile.routes {
            name.add_link(route.kind);
        }
        net.places.insert(ip, node);
        net.ports.push(Port {
            process,
            ..Port::default()
        });
        drop(net);
        let mut config = Config::new(name, self.budgets[process].clone());
        adjust(&mut config);
        let links = SimLinks::new(self.net.clone(), node);
        let engine = Some(Box::new(Engine::new(
            config,
            links,
            Box::new(move || woken.lock().push(node)),
        )));
        self.names.push(name);
        self.nodes.push(Node {
            engine,
            stopped: false,
            due: false,
            woken: false,
            timer: Time::MAX,
            spins: 0,
        });
        self.rouse(node, 0);
        node
    }

    pub fn now(&self) -> Time {
        self.net.borrow().now
    }

    pub fn name(&self, node: usize) -> Name {
        self.names[node]
    }

    /// Changes how the network misbehaves. The routes and the rings' shape must stay as they are.
    pub fn adjust(&mut self, change: impl FnOnce(&mut Profile)) {
        change(&mut self.net.borrow_mut().profile);
    }

    /// Makes calls as the endpoint's application.
    pub fn call<T>(&mut self, node: usize, calls: impl FnOnce(&mut Engine<SimLinks>) -> T) -> T {
        let result = calls(
            self.nodes[node]
                .engine
                .as_mut()
                .expect("the endpoint lives"),
        );
        self.plan(node);
        result
    }

    pub fn send(
        &mut self,
        node: usize,
        to: PeerId,
        common: Common,
        tag: u64,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let engine = self.nodes[node]
            .engine
            .as_mut()
            .expect("the endpoint lives");
        let sent = self
            .quick
            .as_mut()
            .is_some_and(|quick| quick.send(engine, to, common, tag, &buffers));
        self.call(node, |engine| {
            if sent {
                Ok(())
            } else {
                engine.send(to, common, tag, buffers)
            }
        })
    }

    pub fn receive(
        &mut self,
        node: usize,
        queue: Queue,
        filter: Filter,
        buffers: Buffers,
        token: Token,
    ) {
        let engine = self.nodes[node]
            .engine
            .as_mut()
            .expect("the endpoint lives");
        if !self
            .quick
            .as_mut()
            .is_some_and(|quick| quick.receive(engine, queue, filter, &buffers, token))
        {
            engine.receive(queue, filter, buffers, token);
        }
        self.plan(node);
    }

    pub fn engine(&self, node: usize) -> &Engine<SimLinks> {
        self.nodes[node]
            .engine
            .as_ref()
            .expect("the endpoint lives")
    }

    /// The sum of the living endpoints' counters.
    pub fn events(&self) -> Events {
        let mut sum = Events::default();
        self.nodes
            .iter()
            .filter_map(|node| node.engine.as_ref())
            .for_each(|engine| sum += engine.stats.events);
        sum
    }

    /// How many capped connections the device holds for a process, in any state.
    pub fn connections(&self, process: usize) -> usize {
        self.net.borrow().slots[process].used
    }

    /// The most connections that any process has had at once.
    pub fn peak_connections(&self) -> usize {
        self.net
            .borrow()
            .slots
            .iter()
            .map(|slots| slots.peak)
            .max()
            .unwrap_or(0)
    }

    /// The most receives that notes have used up at one end of a connection between two polls.
    pub fn peak_receives(&self) -> usize {
        self.net.borrow().peak_receives
    }

    /// The routes of an endpoint's connections and dials.
    pub fn routes_in_use(&self, node: usize) -> Vec<Route> {
        let net = self.net.borrow();
        net.ports[node]
            .conns
            .iter()
            .flatten()
            .map(|end| net.wires[end.wire as usize].route)
            .collect()
    }

    /// How many pieces of memory are pinned.
    pub fn pins(&self) -> usize {
        self.net.borrow().pins.len()
    }

    /// Stops or continues an endpoint. Its device goes on receiving.
    pub fn set_stopped(&mut self, node: usize, stopped: bool) {
        self.nodes[node].stopped = stopped;
        self.rouse(node, 0);
    }

    /// Cuts an endpoint's host off from the network, or joins it again.
    pub fn set_isolated(&mut self, node: usize, isolated: bool) {
        self.net.borrow_mut().ports[node].isolated = isolated;
    }

    pub fn condition(&self, node: usize, route: Route) -> Condition {
        self.net.borrow().ports[node].condition(route)
    }

    /// Changes one route to an endpoint. Connections on a silent route break when they are next used.
    pub fn set_route(&mut self, node: usize, route: Route, condition: Condition) {
        let conditions = &mut self.net.borrow_mut().ports[node].conditions;
        conditions.retain(|(of, _)| *of != route);
        conditions.push((route, condition));
    }

    /// Ends an endpoint with no goodbye. Its host closes its connections and refuses further ones.
    pub fn kill(&mut self, node: usize) {
        if self.nodes[node].engine.take().is_none() {
            return;
        }
        let net = &mut *self.net.borrow_mut();
        net.ports[node].dead = true;
        net.ports[node].controls.clear();
        let unanswered = net.wires.iter().filter(|(_, wire)| {
            let end = &wire.ends[ACCEPTOR];
            end.node == node && end.phase == Phase::Waiting
        });
        let ends = unanswered.map(|(index, wire)| EndId {
            wire: index as u32,
            serial: wire.serial,
            side: 1,
        });
        ends.collect::<Vec<_>>()
            .into_iter()
            .for_each(|end| net.retire(end, Packet::Refuse));
    }

    /// Breaks every connection and dial of an endpoint.
    pub fn break_connections(&mut self, node: usize) {
        self.break_wires(node, |_| true);
    }

    /// Breaks an endpoint's connections and dials on one route.
    pub fn cut_route(&mut self, node: usize, route: Route) {
        self.break_wires(node, |of| of == route);
    }

    fn break_wires(&mut self, node: usize, wanted: impl Fn(Route) -> bool) {
        let net = &mut *self.net.borrow_mut();
        for end in net.ports[node].conns.clone().into_iter().flatten() {
            if wanted(net.wires[end.wire as usize].route) {
                net.break_wire(end.wire as usize);
            }
        }
    }

    /// Hands an endpoint a datagram of any bytes.
    pub fn inject_datagram(&mut self, to: usize, bytes: Vec<u8>) {
        self.net.borrow_mut().schedule(
            0,
            Happening::Datagram {
                from: to,
                to,
                bytes,
            },
        );
    }

    /// Delivers packets until an endpoint has run, and returns which. If none is due by `limit`, the clock
    /// stops there.
    pub fn step(&mut self, limit: Time) -> Option<usize> {
        loop {
            while let Some(node) = { self.woken.lock().pop() } {
                self.nodes[node].woken = true;
                self.rouse(node, 0);
            }
            let mut net = self.net.borrow_mut();
            let roused = match net.next(limit)? {
                Happening::Packet(end, packet) => net.deliver(end, packet),
                Happening::Datagram { from, to, bytes } => net.deliver_datagram(from, to, bytes),
                Happening::Timer(node) => (self.nodes[node].timer <= net.now).then(|| {
                    self.nodes[node].timer = Time::MAX;
                    node
                }),
                Happening::Run(node) => {
                    drop(net);
                    if self.run(node) {
                        return Some(node);
                    }
                    continue;
                }
            };
            drop(net);
            roused.into_iter().for_each(|node| self.rouse(node, 0));
        }
    }

    pub fn run_for(&mut self, time: Time) {
        let limit = self.now() + time;
        while self.step(limit).is_some() {}
    }

    fn rouse(&mut self, node: usize, delay: Time) {
        if !std::mem::replace(&mut self.nodes[node].due, true) {
            let net = &mut *self.net.borrow_mut();
            let at = net.now + delay + net.jitter();
            net.schedule(at, Happening::Run(node));
        }
    }

    fn run(&mut self, index: usize) -> bool {
        let (now, controls) = (
            self.now(),
            !self.net.borrow().ports[index].controls.is_empty(),
        );
        let node = &mut self.nodes[index];
        node.due = false;
        let Some(engine) = node.engine.as_mut().filter(|_| !node.stopped) else {
            return false;
        };
        let arrived =
            if std::mem::take(&mut node.woken) || controls || engine.next_deadline() <= now {
                node.woken = engine.service();
                controls
            } else if let Some(quick) = &mut self.quick {
                // `start_poll` does not tell an arrival from a backlog.
                let arrived = self.net.borrow().ports[index].has_arrivals();
                quick.poll(engine);
                arrived
            } else {
                engine.progress()
            };
        node.spins = if arrived || !engine.has_backlog() {
            0
        } else {
            node.spins + 1
        };
        self.plan(index);
        true
    }

    /// Schedules the endpoint's next run and its next timer.
    fn plan(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(engine) = &node.engine else { return };
        let deadline = engine.next_deadline();
        if deadline < node.timer {
            node.timer = deadline;
            self.net
                .borrow_mut()
                .schedule(deadline, Happening::Timer(index));
        }
        if engine.has_backlog() || node.woken {
            // An engine that spins lets ever more time pass, so that it runs into the caller's deadline.
            let delay = (1 << (node.spins / 4).min(30)) / 16;
            self.rouse(index, delay);
        }
    }
}
