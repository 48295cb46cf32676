//! The network: each endpoint's device, the connections between them, and the packets in flight.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use weft_transport::{Arrival, CmEvent, Event, Instant, Link, Name, Route};

use crate::connection::{ACTIVE, Connection, End, EndId, PASSIVE, Packet, Phase};
use crate::profile::Profile;
use crate::registrations::Registrations;
use crate::routes::Condition;
use crate::time::Timeline;

pub enum Happening {
    Packet(EndId, Packet),
    Datagram {
        from: usize,
        to: usize,
        bytes: Vec<u8>,
        arrival: Arrival,
    },
    Run(usize),
    Timer(usize),
}

/// What the network keeps for one endpoint.
#[derive(Default)]
pub struct Device {
    pub process: usize,
    pub dead: bool,
    pub isolated: bool,
    /// A route that is not listed works.
    pub conditions: Vec<(Route, Condition)>,
    /// By the index of the engine's key.
    pub conns: Vec<Option<EndId>>,
    pub events: Vec<Event>,
    pub datagrams: Vec<Vec<u8>>,
    pub cm_events: VecDeque<CmEvent>,
    /// The ends whose wake-ups have arrived.
    pub wake_ups: Vec<EndId>,
    /// Something has come that runs the endpoint even while its application computes.
    pub is_interrupted: bool,
}

impl Device {
    pub fn condition(&self, route: Route) -> Condition {
        let listed = self.conditions.iter().find(|(of, _)| *of == route);
        listed.map_or(Condition::Working, |(_, condition)| *condition)
    }

    pub fn is_cut_off(&self, route: Route) -> bool {
        route.link != Link::Shm && (self.isolated || self.condition(route) == Condition::Silent)
    }
}

/// A process's capped connections, as its devices count them.
#[derive(Default)]
pub struct Slots {
    pub cap: usize,
    pub used: usize,
    pub peak: usize,
    /// Without [`Profile::overlap`]: the requests and accepts that wait for a victim to close, each with its end.
    pub held: VecDeque<(EndId, Packet)>,
}

pub struct Net {
    pub timeline: Timeline<Happening>,
    pub rng: fastrand::Rng,
    pub profile: Profile,
    pub devices: Vec<Device>,
    pub slots: Vec<Slots>,
    /// The latest endpoint at each address.
    pub listeners: HashMap<IpAddr, usize>,
    pub conns: Slab<Connection>,
    pub registrations: Registrations,
    /// The most receives that ring updates have used up at one end between two polls.
    pub peak_receives: usize,
    last_serial: u32,
}

impl Net {
    pub fn new(seed: u64, profile: Profile) -> Net {
        Net {
            timeline: Timeline::new(),
            rng: fastrand::Rng::with_seed(seed),
            profile,
            devices: Vec::new(),
            slots: Vec::new(),
            listeners: HashMap::new(),
            conns: Slab::new(),
            registrations: Registrations::default(),
            peak_receives: 0,
            last_serial: 0,
        }
    }

    pub fn now(&self) -> Instant {
        self.timeline.now()
    }

    pub fn chance(&mut self, chance: f32) -> bool {
        chance > 0.0 && self.rng.f32() < chance
    }

    pub fn jitter(&mut self) -> Duration {
        Duration::from_nanos(self.rng.u64(..=self.profile.jitter.as_nanos() as u64))
    }

    /// A jitter that is doubled fewer than `doublings` times.
    pub fn long_jitter(&mut self, doublings: u32) -> Duration {
        self.jitter() * (1 << self.rng.u32(..doublings))
    }

    pub fn locate(&self, name: &Name) -> Option<usize> {
        self.listeners.get(&name.place().ip()).copied()
    }

    /// Returns the active end.
    pub fn add_conn(&mut self, from: usize, to: usize, route: Route) -> EndId {
        self.last_serial = self.last_serial.wrapping_add(1);
        let slot = self.conns.insert(Connection {
            serial: self.last_serial,
            route,
            ends: [from, to].map(End::new),
            cut: false,
            broken: false,
            memory: None,
        });
        self.conns[slot].end_id(slot, ACTIVE)
    }

    pub fn end(&mut self, id: EndId) -> &mut End {
        &mut self.conns[id.slot()].ends[id.side()]
    }

    /// Sends a packet to one end of a connection. Packets keep their order.
    pub fn post(&mut self, to: EndId, packet: Packet) {
        let latency = if packet.is_data() {
            self.profile.latency
        } else {
            self.profile.control_latency
        };
        let at = self.now() + (self.jitter() + latency);
        let end = self.end(to);
        let at = at.max(end.last_arrival);
        end.last_arrival = at;
        self.timeline.schedule(at, Happening::Packet(to, packet));
    }

    /// Loses what is in flight on a connection. Each end learns of it in its own time.
    pub fn break_conn(&mut self, slot: usize) {
        if std::mem::replace(&mut self.conns[slot].broken, true) {
            return;
        }
        self.conns[slot].cut = true;
        for side in [ACTIVE, PASSIVE] {
            let (end, delay) = (self.conns[slot].end_id(slot, side), self.long_jitter(7));
            self.timeline
                .schedule_in(delay, Happening::Packet(end, Packet::Break));
        }
    }

    /// Closes one end, with a last packet for the other.
    pub fn close_end(&mut self, id: EndId, last: Packet) {
        self.end(id).phase = Phase::Closed;
        if self.end(id.other()).phase == Phase::Closed {
            self.conns.remove(id.slot());
        } else {
            self.post(id.other(), last);
        }
    }
}
