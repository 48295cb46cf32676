//! Listening, connecting and accepting through rdma_cm, for connections and for their lanes.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use hashbrown::HashMap;
use slab::Slab;
use verbs_sys::*;
use weft_transport::*;
use zerocopy::IntoBytes;

use crate::build::{Build, Built, Order, Side};
use crate::cq::CompletionQueue;
use crate::devices::Devices;
use crate::multi_rail::Lane;
use crate::rail::Rail;
use crate::rc::Connections;
use crate::rdmacm::{Channel, CmId, RdmaEvent, ReadDepths};
use crate::wire::{ConnParams, TRY_AGAIN};
use crate::wr_id::{WorkQueue, WrId};

/// InfiniBand's reason for a reject when nobody listens, and iWARP's.
const NO_LISTENER: [i32; 2] = [8, -libc::ECONNREFUSED];
/// Starts the private data of a lane, where a handshake has its version.
const LANE: u8 = 0xff;
/// Ports above those that Linux hands out by default.
const SPARE_PORTS: std::ops::RangeInclusive<u16> = 61000..=u16::MAX;
/// What the active side of a connection offers, before the device's limits apply.
const ANY_DEPTHS: ReadDepths = ReadDepths {
    responder: u8::MAX,
    initiator: u8::MAX,
};

fn route(rail: u8) -> Route {
    Route {
        link: Link::Verbs,
        rail,
        capabilities: Capabilities::CAPPED | Capabilities::RKEYS | Capabilities::DATAGRAMS,
    }
}

/// The port at which an endpoint that is bound to `place` listens on the rail with address `rail`. On the other
/// rails its own port belongs to whoever is bound there, so it takes a spare one that follows from its place.
fn port_on_rail(place: SocketAddr, rail: IpAddr) -> u16 {
    let address = match place.ip() {
        ip if ip == rail => return place.port(),
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let count = SPARE_PORTS.len() as u128;
    // Neighbouring addresses start far apart, since servers tend to take runs of ports.
    SPARE_PORTS.start() + ((address % count * 1733 + u128::from(place.port())) % count) as u16
}

fn is_loopback(to: &Name) -> bool {
    to.is_unresolved() && to.target().ip().is_loopback()
}

/// As much of `offered` as the device allows.
fn read_depths(rail: &Rail, offered: ReadDepths) -> ReadDepths {
    let most = |device: i32| device.clamp(1, MAX_RMA_OPS as i32) as u8;
    let attr = &rail.device_attr;
    ReadDepths {
        responder: offered.responder.min(most(attr.max_qp_rd_atom)),
        initiator: offered.initiator.min(most(attr.max_qp_init_rd_atom)),
    }
}

fn failure_of(error: io::Error) -> Failure {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Failure::Exhausted,
        _ => Failure::Silent,
    }
}

/// A request that the engine has not answered.
struct Incoming {
    id: CmId,
    params: ConnParams,
    depths: ReadDepths,
}

/// A request of ours that has had no reply.
enum Outgoing {
    Resolving(CmId, RequestData),
    /// The id has gone to the connection's queue pair.
    Sent,
}

/// What is done with a queue pair once it has been made.
enum Then {
    Connect(RequestData),
    Accept(ReplyData, ConnParams, ReadDepths),
    ConnectLane,
    AcceptLane(ReadDepths),
}

pub struct Cm {
    /// By the index of a [`ConnId`].
    outgoing: HashMap<usize, Outgoing>,
    incoming: Slab<Incoming>,
    /// Queue pairs that chores are making, oldest first.
    builds: VecDeque<(WrId, Build, Then)>,
    listeners: Vec<CmId>,
    channel: Arc<Channel>,
    /// One for each rail.
    cqs: Vec<Arc<CompletionQueue>>,
    devices: &'static Devices,
    traffic_class: Option<u8>,
    /// That of the latest connection.
    generation: u16,
}

impl Cm {
    /// Adds the rails that it listens on to `name`, and the port if that is 0.
    pub fn listen(
        devices: &'static Devices,
        cqs: Vec<Arc<CompletionQueue>>,
        name: &mut Name,
        traffic_class: Option<u8>,
    ) -> io::Result<Cm> {
        let channel = Channel::new(devices.rails()[0].api)?;
        let mut listeners = Vec::new();
        for ip in devices.rails().iter().map(|rail| rail.interface.ip) {
            let port = if name.is_bound() {
                port_on_rail(name.place(), ip)
            } else {
                name.port.get()
            };
            let id = CmId::bound(&channel, (ip, port).into())?;
            let port = id.listen()?;
            if name.port == 0 {
                name.port = port.into();
            }
            listeners.push(id);
            if !name.add_rail(ip) {
                break;
            }
        }
        // On InfiniBand over rdma_cm the same option selects the service level.
        let settings = devices.settings();
        let by_level = settings.service_level.map(|level| level << 5);
        Ok(Cm {
            outgoing: HashMap::new(),
            incoming: Slab::new(),
            builds: VecDeque::new(),
            listeners,
            channel,
            cqs,
            devices,
            traffic_class: traffic_class.or(settings.traffic_class).or(by_level),
            generation: 0,
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.descriptor()
    }

    /// The peer's rails. A nearby one of ours comes first, and otherwise peers are spread over them.
    /// A loopback address has two routes: to whoever is bound there, and to whoever listens at all addresses.
    pub fn routes(&self, to: &Name) -> impl Iterator<Item = Route> + use<> {
        let rails = usize::from(to.has_link(Link::Verbs)) * to.rails().len();
        let count = rails + usize::from(is_loopback(to));
        let nearby = self.devices.rails().iter().filter(|rail| rail.nearby);
        let favoured = match nearby.count() {
            0 => self.listeners.len(),
            nearby => nearby,
        };
        let first = to.id() as usize % favoured.min(count).max(1);
        (0..count).map(move |step| route(((first + step) % count) as u8))
    }

    /// An id that has begun to resolve one of the peer's rails.
    fn resolve(&self, to: &Name, peer_rail: u8, owner: WrId) -> io::Result<CmId> {
        let rails = self.devices.rails();
        let own = is_loopback(to).then_some(rails[0].interface.ip);
        let ip = own.or(to.rails().nth(peer_rail.into()));
        let ip = ip.ok_or(io::ErrorKind::NotFound)?;
        let port = if to.is_bound() || is_loopback(to) && peer_rail == 0 {
            port_on_rail(to.target(), ip)
        } else {
            to.port.get()
        };
        // With several ports in one subnet, routing alone would send everything through the first.
        let near = rails.iter().filter(|own| own.interface.is_near(ip));
        let near: Vec<IpAddr> = near.map(|own| own.interface.ip).collect();
        let spread = near.get(usize::from(peer_rail) % near.len().max(1));
        let from = near.iter().find(|own| **own == ip).or(spread);
        let mut id = CmId::new(&self.channel)?;
        id.set_owner(Some(owner));
        if let Some(class) = self.traffic_class {
            id.set_traffic_class(class);
        }
        id.resolve_address(from.map(|from| (*from, 0).into()), (ip, port).into())?;
        Ok(id)
    }

    /// The completion queue on the id's rail.
    fn cq_of(&self, id: &CmId) -> Option<&Arc<CompletionQueue>> {
        let port = id.port()?;
        self.cqs.iter().find(|cq| cq.rail().is(port))
    }

    fn take_owner(&mut self, conn: ConnId) -> Option<WrId> {
        self.generation = self.generation.wrapping_add(1);
        WrId::first(conn, self.generation)
    }

    /// Has a chore give an id its queue pair, and its memory unless it is a lane's.
    fn build(&mut self, id: CmId, owner: WrId, then: Then, chores: &mut Vec<Chore>) {
        let order = Order {
            cq: self.cq_of(&id).cloned(),
            id,
            owner,
            side: match then {
                Then::Connect(_) | Then::ConnectLane => Side::Active,
                Then::Accept(..) | Then::AcceptLane(_) => Side::Passive,
            },
            devices: self.devices,
        };
        self.builds.push_back((owner, order.place(chores), then));
    }

    pub fn has_built(&self) -> bool {
        self.builds
            .front()
            .is_some_and(|(_, build, _)| build.is_done())
    }

    fn on_built(
        &self,
        conns: &mut Connections,
        owner: WrId,
        built: Built,
        then: Then,
    ) -> Option<CmEvent> {
        let id = owner.conn();
        let outcome = match (built, then) {
            (Built::Conn(conn), Then::Connect(data)) => {
                let conn = conns.insert(*conn);
                let private = [&data[..], conn.params().as_bytes()].concat();
                let depths = read_depths(conn.qp().rail(), ANY_DEPTHS);
                conn.qp().cm_id().connect(&private, depths).map(|()| None)
            }
            (Built::Conn(conn), Then::Accept(data, params, depths)) => {
                let conn = conns.insert(*conn);
                let private = [&data[..], conn.params().as_bytes()].concat();
                let ready = CmEvent::Ready(id, conn.start(params));
                let depths = read_depths(conn.qp().rail(), depths);
                conn.qp()
                    .cm_id()
                    .accept(&private, depths)
                    .map(|()| Some(ready))
            }
            (Built::Failed(failure), Then::Connect(_) | Then::Accept(..)) => {
                return Some(CmEvent::Failed(id, failure));
            }
            (Built::Lane(qp), then) => {
                let conn = conns.get_mut(id)?;
                let begun = if let Then::AcceptLane(depths) = then {
                    let depths = read_depths(qp.rail(), depths);
                    qp.cm_id().accept(&[LANE, qp.rail().id.0], depths)
                } else {
                    let private = [&[LANE], conn.peer_params().as_bytes()].concat();
                    let mut depths = read_depths(qp.rail(), ANY_DEPTHS);
                    depths.responder = 1;
                    qp.cm_id().connect(&private, depths)
                };
                match begun {
                    Ok(()) => conn.lanes_mut().insert(owner.queue, Lane::Idle(*qp)),
                    Err(_) => conns.dispose(*qp),
                }
                Ok(None)
            }
            _ => Ok(None),
        };
        outcome.unwrap_or_else(|error| Some(CmEvent::Failed(id, failure_of(error))))
    }

    pub fn connect(
        &mut self,
        conn: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let owner = self.take_owner(conn).ok_or(Failure::Exhausted)?;
        let id = self.resolve(to, by.rail, owner).map_err(failure_of)?;
        self.outgoing
            .insert(conn.index(), Outgoing::Resolving(id, *data));
        Ok(())
    }

    pub fn accept(
        &mut self,
        conn: ConnId,
        request: RequestId,
        data: &ReplyData,
        chores: &mut Vec<Chore>,
    ) -> Result<(), Failure> {
        let mut incoming = self.incoming.remove(request.id as usize);
        if incoming.id.is_withdrawn() {
            return Err(Failure::Silent);
        }
        let owner = self.take_owner(conn).ok_or(Failure::Silent)?;
        incoming.id.set_owner(Some(owner));
        let then = Then::Accept(*data, incoming.params, incoming.depths);
        Ok(self.build(incoming.id, owner, then, chores))
    }

    pub fn reject(&mut self, request: RequestId, data: &ReplyData) {
        self.incoming.remove(request.id as usize).id.reject(data);
    }

    pub fn abort(&mut self, conn: ConnId) {
        self.outgoing.remove(&conn.index());
        for (owner, build, _) in &mut self.builds {
            if owner.conn() == conn {
                build.cancel();
            }
        }
    }

    pub fn poll(&mut self, conns: &mut Connections, chores: &mut Vec<Chore>) -> Option<CmEvent> {
        loop {
            // Taking an event changes its id, so none is taken while a chore has one.
            while let Some((_, build, _)) = self.builds.front_mut() {
                let built = build.take()?;
                let (owner, _, then) = self.builds.pop_front()?;
                if let Some(event) = self.on_built(conns, owner, built, then) {
                    return Some(event);
                }
            }
            let Some(mut event) = self.channel.take_event() else {
                break;
            };
            let (kind, status, owner) = (event.kind, event.status, event.owner);
            log::debug!("rdma_cm event {kind} with status {status} for {owner:?}");
            let is_lane = owner.is_some_and(|owner| owner.queue != WorkQueue::SEND);
            let outcome = match event.request.take() {
                Some(id) if event.private[0] == LANE => {
                    self.accept_lane(conns, id, &event, chores).and(None)
                }
                Some(id) => self.on_request(id, &event),
                None if is_lane => self.on_lane_event(conns, &event, chores),
                None => self.on_event(conns, &event, chores),
            };
            if outcome.is_some() {
                return outcome;
            }
        }
        conns.free_stranded();
        None
    }

    fn on_request(&mut self, id: CmId, event: &RdmaEvent) -> Option<CmEvent> {
        let route = route(self.cq_of(&id)?.rail().id.0);
        let id = self.incoming.insert(Incoming {
            id,
            params: ConnParams::parse(&event.private[REQUEST_LEN..]),
            depths: event.depths,
        }) as u32;
        let data = *event.private.first_chunk()?;
        Some(CmEvent::Request(RequestId { route, id }, data))
    }

    fn on_event(
        &mut self,
        conns: &mut Connections,
        event: &RdmaEvent,
        chores: &mut Vec<Chore>,
    ) -> Option<CmEvent> {
        let owner = event.owner?;
        let conn = owner.conn();
        let data: ReplyData = *event.private.first_chunk()?;
        let has_no_listener = NO_LISTENER.contains(&event.status) && data[..2] != TRY_AGAIN;
        let failure = match (event.kind, self.outgoing.get(&conn.index())) {
            (RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE, _) => return None,
            (RDMA_CM_EVENT_ESTABLISHED, None) => return None,
            (_, None) => return Some(CmEvent::Closed(conn)),
            (RDMA_CM_EVENT_ADDR_RESOLVED, Some(Outgoing::Resolving(id, _))) => {
                failure_of(id.resolve_route().err()?)
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(Outgoing::Resolving(..))) => {
                let before = self.outgoing.insert(conn.index(), Outgoing::Sent);
                if let Some(Outgoing::Resolving(id, data)) = before {
                    self.build(id, owner, Then::Connect(data), chores);
                }
                return None;
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) => {
                self.outgoing.remove(&conn.index());
                let params = ConnParams::parse(&event.private[REPLY_LEN..]);
                let rings = conns.get_mut(conn)?.start(params);
                return Some(CmEvent::Accepted(conn, data, rings));
            }
            // iWARP reports the peer's own reject as a refusal too, so the private data decides.
            (RDMA_CM_EVENT_REJECTED, _) if data[0] != 0 => {
                return Some(CmEvent::Rejected(conn, data));
            }
            (RDMA_CM_EVENT_REJECTED, _) if has_no_listener => Failure::Refused,
            _ => Failure::Silent,
        };
        Some(CmEvent::Failed(conn, failure))
    }

    /// Starts a lane to each of the peer's other rails that has none.
    pub fn connect_lanes(&self, conns: &mut Connections, conn: ConnId, to: &Name) {
        let Some(conn) = conns.get_mut(conn) else {
            return;
        };
        let (used, owner) = (conn.peer_params().rail, conn.qp().wr_id());
        let lanes = conn.lanes_mut();
        if !lanes.take_turn() {
            return;
        }
        for rail in (0..to.rails().count() as u8).filter(|rail| *rail != used) {
            let lane = WorkQueue::own_lane(rail);
            if lanes.get(lane).is_none()
                && let Ok(id) = self.resolve(to, rail, owner.on(lane, 0))
            {
                lanes.insert(lane, Lane::Resolving(id));
            }
        }
    }

    /// A lane is admitted by quoting our parameters, which only the connection's peer has seen.
    fn accept_lane(
        &mut self,
        conns: &mut Connections,
        mut id: CmId,
        event: &RdmaEvent,
        chores: &mut Vec<Chore>,
    ) -> Option<()> {
        let cq = self.cq_of(&id)?;
        let conn = conns.find(ConnParams::parse(&event.private[1..]))?;
        let rail = cq.rail().id.0;
        let owner = conn.qp().wr_id().on(WorkQueue::peers_lane(rail), 0);
        id.set_owner(Some(owner));
        Some(self.build(id, owner, Then::AcceptLane(event.depths), chores))
    }

    /// A lane that fails before it is up is dropped, and may be tried again later.
    fn on_lane_event(
        &mut self,
        conns: &mut Connections,
        event: &RdmaEvent,
        chores: &mut Vec<Chore>,
    ) -> Option<CmEvent> {
        let owner = event.owner?;
        let conn = conns.get_mut(owner.conn())?;
        let mut outcome = None;
        let next = match (event.kind, conn.lanes_mut().take(owner.queue)?) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Lane::Resolving(id)) => {
                let is_other = self.cq_of(&id)?.rail().id != conn.qp().rail().id;
                (is_other && id.resolve_route().is_ok()).then_some(Lane::Resolving(id))?
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Lane::Resolving(id)) => {
                self.build(id, owner, Then::ConnectLane, chores);
                return None;
            }
            (RDMA_CM_EVENT_ESTABLISHED, Lane::Idle(qp)) if owner.queue.is_own_lane() => {
                let peer_rail = event.private[1];
                Lane::Up { qp, peer_rail }
            }
            (RDMA_CM_EVENT_ESTABLISHED, lane) => lane,
            (RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE, lane) => lane,
            (_, lane @ Lane::Up { .. }) => {
                outcome = Some(CmEvent::Closed(owner.conn()));
                lane
            }
            (_, lane) => {
                conns.dispose(lane.into_qp()?);
                return None;
            }
        };
        conn.lanes_mut().insert(owner.queue, next);
        outcome
    }
}
