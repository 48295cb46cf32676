//! The network: the clock, the packets in flight, and what each does when it arrives.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::net::IpAddr;

use hashbrown::HashMap;
use slab::Slab;
use weft_rdm::hello::{Answer, Greeting};
use weft_rdm::link::{ConnId, Control, Event, Failure, Kind, Note, Request, Rings, Route, Window};
use weft_rdm::link::{REPOST, posted_receives};
use weft_rdm::{Name, SECOND, Span, Time};

use crate::Profile;
use crate::memory::{Block, Pins};
use crate::routes::{Condition, RAILS};

pub const DIALLER: usize = 0;
pub const ACCEPTOR: usize = 1;
/// How long a device repeats a handshake that is being lost before it gives up.
const HANDSHAKE_TIME: Time = 3 * SECOND;

/// One end of a wire. The serial tells the wire from a later one in the same slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct EndId {
    pub wire: u32,
    pub serial: u32,
    pub side: u8,
}

impl EndId {
    pub fn other(self) -> EndId {
        EndId {
            side: self.side ^ 1,
            ..self
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Phase {
    /// The request has not been answered.
    Waiting,
    Up,
    Closed,
}

pub struct End {
    pub node: usize,
    pub conn: ConnId,
    pub phase: Phase,
    /// When the latest packet for this end arrives.
    last_arrival: Time,
    /// Notes that have arrived and are not polled.
    pub notes: u32,
    pub transfers: u32,
    pub has_heard: bool,
}

impl End {
    pub fn new(node: usize, conn: ConnId) -> End {
        End {
            node,
            conn,
            phase: Phase::Waiting,
            last_arrival: 0,
            notes: 0,
            transfers: 0,
            has_heard: false,
        }
    }
}

/// A connection. It lasts until both ends are closed.
pub struct Wire {
    pub serial: u32,
    pub route: Route,
    pub ends: [End; 2],
    /// Carries no more notes or transfers.
    pub cut: bool,
    pub broken: bool,
    pub memory: Option<Block>,
}

impl Wire {
    pub fn rings(&self, side: usize, profile: &Profile) -> Rings {
        // SAFETY: the wire outlives both ends, and an engine uses its rings only until it closes its end.
        let memory = unsafe { self.memory.as_ref().expect("the wire is accepted").span() };
        let len = profile.ring as usize + profile.slack;
        let [tx, rx] = [
            side,
            if profile.shared_rings {
                side ^ 1
            } else {
                side + 2
            },
        ];
        let [tx, rx] = [tx, rx].map(|index| memory.slice(index * len, len));
        let window = if self.route.kind == Kind::Verbs {
            profile.window
        } else {
            0
        };
        Rings {
            tx,
            rx,
            size: profile.ring,
            window,
            burst: window / 2,
            eager: profile.eager,
        }
    }
}

pub struct Movement {
    pub local: Span<'static>,
    pub pin: Option<u64>,
    pub remote: Window,
    pub write: bool,
    pub bytes: Vec<u8>,
}

pub enum Packet {
    Request(Greeting),
    Accept(Box<Answer>),
    Reject(Box<Answer>),
    Refuse,
    Deny,
    /// What comes back from a host that is cut off.
    Silence,
    Close,
    Break,
    Check,
    Note {
        at: usize,
        bytes: Vec<u8>,
        note: Note,
    },
    Transfer(Box<Movement>),
    Transferred(Box<Movement>),
}

pub enum Happening {
    Packet(EndId, Packet),
    Datagram {
        from: usize,
        to: usize,
        bytes: Vec<u8>,
    },
    Run(usize),
    Timer(usize),
}

/// What the network keeps for one endpoint.
#[derive(Default)]
pub struct Port {
    pub process: usize,
    pub dead: bool,
    pub isolated: bool,
    /// A route that is not listed works.
    pub conditions: Vec<(Route, Condition)>,
    pub conns: Vec<Option<EndId>>,
    pub events: Vec<Event>,
    pub datagrams: Vec<Vec<u8>>,
    pub controls: VecDeque<Control>,
}

impl Port {
    pub fn condition(&self, route: Route) -> Condition {
        self.conditions
            .iter()
            .find(|(of, _)| *of == route)
            .map_or(Condition::Working, |(_, condition)| *condition)
    }

    pub fn has_arrivals(&self) -> bool {
        !self.events.is_empty() || !self.datagrams.is_empty()
    }

    fn is_cut_off(&self, route: Route) -> bool {
        route.kind != Kind::Shm && (self.isolated || self.condition(route) == Condition::Silent)
    }
}

/// A process's capped connections, as the device counts them.
pub struct Slots {
    pub limit: usize,
    pub used: usize,
    pub peak: usize,
}

pub struct Net {
    pub now: Time,
    pub rng: fastrand::Rng,
    pub profile: Profile,
    pub ports: Vec<Port>,
    pub slots: Vec<Slots>,
    /// The latest endpoint at each address.
    pub places: HashMap<IpAddr, usize>,
    pub wires: Slab<Wire>,
    pub wire_serial: u32,
    pub pins: Pins,
    /// The most receives that notes have used up at one end between two polls.
    pub peak_receives: usize,
    /// What is due now, in order. It spares a network with no latency the heap.
    due: VecDeque<Happening>,
    order: BinaryHeap<Reverse<(Time, u64)>>,
    later: Slab<Happening>,
    scheduled: u64,
}

/// The bits of an entry of `Net::order` that hold its slot. The rest keep equal times in order.
const SLOT_BITS: u32 = 26;

impl Net {
    pub fn new(seed: u64, profile: Profile) -> Net {
        Net {
            now: SECOND,
            rng: fastrand::Rng::with_seed(seed),
            profile,
            ports: Vec::new(),
            slots: Vec::new(),
            places: HashMap::new(),
            wires: Slab::new(),
            wire_serial: 0,
            pins: Pins::default(),
            peak_receives: 0,
            due: VecDeque::new(),
            order: BinaryHeap::new(),
            later: Slab::new(),
            scheduled: 0,
        }
    }

    pub fn chance(&mut self, chance: f32) -> bool {
        chance > 0.0 && self.rng.f32() < chance
    }

    pub fn jitter(&mut self) -> Time {
        self.rng.u64(..=self.profile.jitter)
    }

    pub fn locate(&self, name: &Name) -> Option<usize> {
        self.places.get(&name.place().ip()).copied()
    }

    pub fn schedule(&mut self, at: Time, happening: Happening) {
        if at <= self.now {
            return self.due.push_back(happening);
        }
        let slot = self.later.insert(happening) as u64;
        assert!(slot < 1 << SLOT_BITS, "too many packets in flight");
        self.scheduled += 1;
        self.order
            .push(Reverse((at, self.scheduled << SLOT_BITS | slot)));
    }

    /// Moves the clock to the next happening, or to `limit` if that is sooner.
    pub fn next(&mut self, limit: Time) -> Option<Happening> {
        let limit = if self.due.is_empty() {
            limit.max(self.now)
        } else {
            self.now
        };
        let Some(&Reverse((at, entry))) = self.order.peek().filter(|Reverse((at, _))| *at <= limit)
        else {
            self.now = limit;
            return self.due.pop_front();
        };
        self.order.pop();
        self.now = at;
        Some(self.later.remove((entry & ((1 << SLOT_BITS) - 1)) as usize))
    }

    fn wire(&mut self, end: EndId) -> Option<&mut Wire> {
        self.wires
            .get_mut(end.wire as usize)
            .filter(|wire| wire.serial == end.serial)
    }

    pub fn end(&mut self, id: EndId) -> &mut End {
        &mut self.wires[id.wire as usize].ends[usize::from(id.side)]
    }

    /// Sends a packet to one end of a wire. Packets keep their order.
    pub fn post(&mut self, to: EndId, packet: Packet) {
        let fast = matches!(
            packet,
            Packet::Note { .. } | Packet::Transfer(_) | Packet::Transferred(_)
        );
        let at = self.now
            + self.jitter()
            + if fast {
                self.profile.latency
            } else {
                self.profile.control_latency
            };
        let end = self.end(to);
        end.last_arrival = end.last_arrival.max(at);
        let at = end.last_arrival;
        self.schedule(at, Happening::Packet(to, packet));
    }

    /// Loses what is in flight on a wire. Each end learns of it in its own time.
    pub fn break_wire(&mut self, index: usize) {
        let wire = &mut self.wires[index];
        if !std::mem::replace(&mut wire.broken, true) {
            wire.cut = true;
            let serial = wire.serial;
            for side in [0, 1] {
                let at = self.now + (self.jitter() << self.rng.u32(0..7));
                self.schedule(
                    at,
                    Happening::Packet(
                        EndId {
                            wire: index as u32,
                            serial,
                            side,
                        },
                        Packet::Break,
                    ),
                );
            }
        }
    }

    /// Closes one end, with a last packet for the other.
    pub fn retire(&mut self, id: EndId, farewell: Packet) {
        self.end(id).phase = Phase::Closed;
        if self.end(id.other()).phase == Phase::Closed {
            self.wires.remove(id.wire as usize);
        } else {
            self.post(id.other(), farewell);
        }
    }

    /// Returns the endpoint that now has something to do.
    pub fn deliver_datagram(&mut self, from: usize, to: usize, bytes: Vec<u8>) -> Option<usize> {
        let (lost, port) = (self.ports[from].is_cut_off(RAILS[0]), &mut self.ports[to]);
        let lost = lost || port.isolated || port.condition(RAILS[0]) != Condition::Working;
        let lost = lost || port.dead || port.datagrams.len() >= self.profile.datagram_queue;
        (!lost).then(|| port.datagrams.push(bytes)).map(|()| to)
    }

    /// Returns the endpoint that now has something to do.
    pub fn deliver(&mut self, to: EndId, packet: Packet) -> Option<usize> {
        let (side, wire) = (usize::from(to.side), self.wire(to)?);
        let (
            End {
                node, conn, phase, ..
            },
            cut,
            broken,
        ) = (&wire.ends[side], wire.cut, wire.broken);
        let (node, conn, phase, sender) = (*node, *conn, *phase, wire.ends[side ^ 1].node);
        let route = wire.route;
        let reachable =
            !self.ports[node].is_cut_off(route) && !self.ports[sender].is_cut_off(route);
        let control = match packet {
            Packet::Request(_) if phase == Phase::Closed => return None,
            Packet::Request(greeting) => {
                let refusal = match self.ports[node].condition(route) {
                    _ if !reachable => Some(Packet::Silence),
                    Condition::Absent | Condition::Silent => Some(Packet::Silence),
                    Condition::Denied => Some(Packet::Deny),
                    Condition::Refused => Some(Packet::Refuse),
                    Condition::Working => self.ports[node].dead.then_some(Packet::Refuse),
                };
                if let Some(refusal) = refusal {
                    self.retire(to, refusal);
                    return None;
                }
                Control::Request(Request { route, id: to.wire }, greeting)
            }
            Packet::Check | Packet::Note { .. } | Packet::Transfer(_) | Packet::Transferred(_) => {
                if !reachable || phase == Phase::Closed {
                    self.break_wire(to.wire as usize);
                } else if !cut {
                    return self.deliver_data(to, packet);
                }
                return None;
            }
            _ if phase == Phase::Closed || phase == Phase::Waiting && side == ACCEPTOR => {
                return None;
            }
            Packet::Break if phase == Phase::Up => {
                self.ports[node].events.push(Event::Broken(conn));
                return Some(node);
            }
            Packet::Break => Control::Failed(conn, Failure::Silent),
            _ if !reachable || broken || matches!(packet, Packet::Silence) => {
                if phase == Phase::Waiting {
                    self.schedule(
                        self.now + HANDSHAKE_TIME,
                        Happening::Packet(to, Packet::Break),
                    );
                }
                return None;
            }
            Packet::Accept(answer) => {
                self.end(to).phase = Phase::Up;
                Control::Accepted(
                    conn,
                    *answer,
                    self.wires[to.wire as usize].rings(side, &self.profile),
                )
            }
            Packet::Reject(answer) => Control::Rejected(conn, *answer),
            Packet::Refuse | Packet::Silence => Control::Failed(conn, Failure::Refused),
            Packet::Deny => Control::Failed(conn, Failure::Denied),
            Packet::Close => Control::Closed(conn),
        };
        self.ports[node].controls.push_back(control);
        Some(node)
    }

    fn deliver_data(&mut self, to: EndId, packet: Packet) -> Option<usize> {
        let (side, wire) = (usize::from(to.side), &mut self.wires[to.wire as usize]);
        let (rings, initiator_closed) = (
            wire.rings(side, &self.profile),
            wire.ends[side ^ 1].phase == Phase::Closed,
        );
        let end = &mut wire.ends[side];
        let event = match packet {
            Packet::Note { at, bytes, note } => {
                rings.rx.skip(at).fill(bytes[..].into());
                end.notes += 1;
                if rings.window != 0 {
                    // A batch may be waiting to be posted again.
                    let (used, posted) = (
                        end.notes as usize,
                        posted_receives(rings.window.into()) - REPOST,
                    );
                    assert!(used <= posted, "a note found no receive posted");
                    self.peak_receives = self.peak_receives.max(used);
                }
                Event::Note(end.conn, note)
            }
            Packet::Transfer(mut movement) if !initiator_closed => {
                assert!(
                    !self.pins.is_ended_offer(movement.remote),
                    "a read of a buffer that its owner has back"
                );
                let Some(memory) = self.pins.remote(
                    end.node,
                    movement.remote,
                    movement.local.len(),
                    movement.write,
                ) else {
                    self.break_wire(to.wire as usize);
                    return None;
                };
                if movement.write {
                    memory.fill(movement.bytes[..].into());
                } else {
                    movement.bytes = memory.view().to_vec();
                }
                self.post(to.other(), Packet::Transferred(movement));
                return None;
            }
            Packet::Transferred(movement) => {
                assert!(
                    movement.pin.is_none_or(|key| self.pins.holds(key)),
                    "a transfer outlived its pin"
                );
                if !movement.write {
                    movement.local.fill(movement.bytes[..].into());
                }
                end.transfers -= 1;
                Event::Transferred(end.conn)
            }
            Packet::Transfer(_) => {
                wire.cut = true;
                return None;
            }
            _ => return None,
        };
        self.ports[end.node].events.push(event);
        Some(end.node)
    }
}
