//! Connecting and accepting through rdma_cm: all of it on iWARP, and elsewhere only probes of socket addresses.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use slab::Slab;
use verbs_sys::*;
use weft_os::{Interest, Poller};
use weft_transport::*;
use zerocopy::IntoBytes;

use super::build::Built;
use super::dial::Dialler;
use super::listen::{Listeners, port_on_rail};
use super::setup::{BY_RDMA_CM, Setup, lane_cookie, lane_request};
use crate::clock::now;
use crate::cq::CompletionQueue;
use crate::errand::Errand;
use crate::multi_rail::{Lane, UpLane};
use crate::rdmacm::{Channel, CmId, RdmaEvent, ReadDepths};
use crate::wire::{ConnParams, TRY_AGAIN};
use crate::wr_id::{WorkQueue, WrId};

/// What InfiniBand and the iWARP drivers say when nobody listens. Some say the same for a full backlog.
const NO_LISTENER: [i32; 3] = [8, -libc::ECONNREFUSED, -libc::ECONNRESET];
/// How long such a request waits for the peer's TCP port to show whether it has ended.
const DOUBT_TIME: Duration = Duration::from_millis(250);

fn failure_of(errno: Option<i32>) -> Failure {
    match errno {
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE | libc::EAGAIN) => Failure::Exhausted,
        Some(libc::ENODEV) => Failure::Absent,
        _ => Failure::Passing,
    }
}

fn is_loopback(to: &Name) -> bool {
    to.is_unresolved() && to.target().ip().is_loopback()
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
    /// It was refused, and fails then unless its peer is found to have ended.
    Doubted(Instant),
}

/// What is done with a queue pair once it has been made.
enum Then {
    Connect(RequestData),
    Accept(ReplyData, ConnParams, ReadDepths),
    Nothing,
}

pub struct RdmaCm {
    outgoing: HashMap<usize, (ConnId, Name, Outgoing)>,
    incoming: Slab<Incoming>,
    /// Queue pairs that chores are making, oldest first.
    builds: VecDeque<(WrId, Errand<Built>, Then)>,
    listeners: Listeners,
    channel: Arc<Channel>,
    dialler: Dialler,
}

/// The completion queue on the id's rail.
fn cq_of<'a>(setup: &'a Setup, id: &CmId) -> Option<&'a Arc<CompletionQueue>> {
    let port = id.port()?;
    setup.cqs.iter().find(|cq| port.is(cq.rail()))
}

impl RdmaCm {
    /// `poller` reports `key` when there is something for `progress`.
    pub fn new(poller: &Poller, key: u64) -> io::Result<RdmaCm> {
        let channel = Channel::new()?;
        poller.add(channel.descriptor(), key, Interest::IN | Interest::ET)?;
        Ok(RdmaCm {
            outgoing: HashMap::new(),
            incoming: Slab::new(),
            builds: VecDeque::new(),
            listeners: Listeners::default(),
            channel,
            dialler: Dialler::new(poller, key)?,
        })
    }

    pub fn listen(&mut self, setup: &Setup, name: &mut Name) -> io::Result<()> {
        self.listeners = Listeners::open(&self.channel, setup.devices, name)?;
        Ok(())
    }

    pub fn is_listening(&self) -> bool {
        !self.listeners.is_empty()
    }

    /// How many ways there are to a socket address. Where connections need rdma_cm, a loopback address has two: to
    /// whoever is bound there, and to whoever listens at all addresses.
    pub fn routes_to_address(setup: &Setup, to: &Name) -> u8 {
        match is_loopback(to) {
            true => 2 * u8::from(setup.devices.uses_rdma_cm()),
            false => u8::from(!setup.devices.cm_interfaces().is_empty()),
        }
    }

    /// An id that has begun to resolve the peer's port, or else a socket address by its `way`.
    fn resolve(
        &self,
        setup: &Setup,
        to: &Name,
        port: Option<Port>,
        way: u8,
        owner: WrId,
    ) -> io::Result<CmId> {
        let used = setup
            .conns
            .rail_of(owner)
            .filter(|_| owner.queue != WorkQueue::SEND);
        let own = setup
            .devices
            .cm_interfaces()
            .first()
            .filter(|_| is_loopback(to));
        let ip = own
            .map(|own| own.ip)
            .or(port.and_then(|port| port.ip()))
            .unwrap_or(to.target().ip());
        let service = if to.is_bound() || is_loopback(to) && way == 0 {
            port_on_rail(to.target(), ip)
        } else {
            to.port.get()
        };
        // With several ports in one subnet, routing alone would send everything through the first.
        let path = port.and_then(|port| setup.paths.find(port, used));
        let source = path
            .filter(|path| path.source.is_near(path.to.gid))
            .map(|path| path.source.gid.to_canonical());
        let id = CmId::new(&self.channel)?;
        id.set_owner(Some(owner));
        if let Some(class) = setup
            .paths
            .traffic_class(path.map(|path| path.rail).unwrap_or_default())
        {
            id.set_traffic_class(class);
        }
        id.resolve_address(
            source.map(|ip| SocketAddr::new(ip, 0)),
            (ip, service).into(),
        )?;
        Ok(id)
    }

    /// Has a chore give an id its queue pair. The passive side rejects the request if that fails.
    fn build(&mut self, setup: &mut Setup, id: CmId, owner: WrId, then: Then) {
        let (devices, cq, is_passive) = (
            setup.devices,
            cq_of(setup, &id).cloned(),
            matches!(then, Then::Accept(..)),
        );
        let build = move || {
            let id = Arc::new(id);
            let built = cq.ok_or(Failure::Absent).and_then(|cq| {
                let failure = || {
                    if id.is_withdrawn() {
                        Failure::Silent
                    } else {
                        Failure::Exhausted
                    }
                };
                Built::new(devices, &cq, owner, Some(id.clone())).ok_or_else(failure)
            });
            if built.is_err() && is_passive {
                id.reject(&TRY_AGAIN);
            }
            built
        };
        self.builds
            .push_back((owner, Errand::new(&mut setup.chores, build), then));
    }

    /// Whether `progress` has something to do of which no descriptor tells.
    pub fn is_due(&self) -> bool {
        self.builds
            .front()
            .is_some_and(|(_, build, _)| build.is_done())
    }

    fn on_built(
        &self,
        setup: &mut Setup,
        owner: WrId,
        mut built: Built,
        then: &Then,
    ) -> io::Result<()> {
        let (params, id) = (built.params(), owner.conn());
        let private = |data: &[u8]| [data, params.as_bytes()].concat();
        match then {
            Then::Connect(data) => {
                let depths = built.qp().read_depths(ReadDepths::ANY);
                self.dialler.dial(built.qp_mut(), private(data), depths)?;
            }
            Then::Accept(data, peer, depths) => {
                if let Built::Conn(conn) = &mut built {
                    conn.start(*peer);
                }
                built.qp().accept(&private(data), *depths)?;
            }
            Then::Nothing => return Ok(()),
        }
        match built {
            Built::Conn(conn) => {
                let rings = setup.conns.insert(*conn).rings();
                if let Then::Accept(..) = then {
                    setup.events.push_back(CmEvent::Ready(id, rings));
                }
            }
            Built::Lane(qp, scratch) => setup.conns.insert_lane(owner, Lane::Idle(*qp, scratch)),
        }
        Ok(())
    }

    pub fn connect(
        &mut self,
        setup: &Setup,
        owner: WrId,
        to: &Name,
        way: u8,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let id = self.resolve(setup, to, to.ports().nth(way.into()), way, owner);
        let id = id.map_err(|error| failure_of(error.raw_os_error()))?;
        let conn = owner.conn();
        self.outgoing
            .insert(conn.index(), (conn, *to, Outgoing::Resolving(id, *data)));
        Ok(())
    }

    pub fn accept(
        &mut self,
        setup: &mut Setup,
        conn: ConnId,
        request: RequestId,
        data: &ReplyData,
    ) -> Result<(), Failure> {
        let Incoming { id, params, depths } = self.incoming.remove(request.id as usize);
        if id.is_withdrawn() {
            return Err(Failure::Silent);
        }
        let owner = setup.take_owner(conn)?;
        id.set_owner(Some(owner));
        self.build(setup, id, owner, Then::Accept(*data, params, depths));
        Ok(())
    }

    pub fn reject(&mut self, request: RequestId, data: &ReplyData) {
        self.incoming.remove(request.id as usize).id.reject(data);
    }

    pub fn close(&mut self, conn: ConnId) {
        self.outgoing.remove(&conn.index());
        for (_, _, then) in self
            .builds
            .iter_mut()
            .filter(|(owner, ..)| owner.conn() == conn)
        {
            *then = Then::Nothing;
        }
    }

    pub fn orphans(&self) -> usize {
        let builds = self.builds.iter();
        builds
            .filter(|(.., then)| matches!(then, Then::Nothing))
            .count()
    }

    pub fn deadline(&self) -> Instant {
        let doubted = self
            .outgoing
            .values()
            .filter_map(|(.., outgoing)| match outgoing {
                Outgoing::Doubted(until) => Some(*until),
                _ => None,
            });
        doubted.min().unwrap_or(Instant::NEVER)
    }

    pub fn on_timer(&mut self, setup: &mut Setup, now: Instant) {
        for (conn, _, outgoing) in self.outgoing.values_mut() {
            if matches!(outgoing, Outgoing::Doubted(until) if *until <= now) {
                *outgoing = Outgoing::Sent;
                setup
                    .events
                    .push_back(CmEvent::Failed(*conn, Failure::Passing));
            }
        }
    }

    /// Takes one step, and returns whether there was one. The engine must see its event before the next.
    pub fn progress(&mut self, setup: &mut Setup) -> bool {
        // Taking an event changes its id, so none is taken while a chore has one.
        if !self.builds.is_empty() {
            let Some((owner, build, then)) =
                self.is_due().then(|| self.builds.pop_front()).flatten()
            else {
                return false;
            };
            let outcome = build.take().and_then(|built| {
                self.on_built(setup, owner, built, &then)
                    .map_err(|error| failure_of(error.raw_os_error()))
            });
            if let (Err(failure), Then::Connect(_) | Then::Accept(..)) = (outcome, then) {
                setup.fail(owner, failure);
            }
        } else if let Some((owner, error)) = self.dialler.take_failure() {
            if setup.conns.owner_of(owner).is_some() {
                self.on_refusal(setup, owner, -error.raw_os_error().unwrap_or(0));
            }
        } else if let Some(mut event) = self.channel.take_event() {
            let (kind, status, owner) = (event.kind, event.status, event.owner);
            log::debug!("rdma_cm event {kind} with status {status} for {owner:?}");
            match (event.request.take(), owner) {
                (Some(id), _) => self.on_request(setup, id, &event),
                (None, None) if kind == RDMA_CM_EVENT_ADDR_CHANGE => {
                    self.listeners.renew(&self.channel)
                }
                _ if matches!(
                    kind,
                    RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE
                ) => {}
                (None, Some(owner)) if owner.queue == WorkQueue::SEND => {
                    self.on_event(setup, owner, &event)
                }
                (None, Some(owner)) => self.on_lane_event(setup, owner, &event),
                (None, None) => {}
            }
        } else {
            return false;
        }
        true
    }

    fn on_request(&mut self, setup: &mut Setup, id: CmId, event: &RdmaEvent) {
        let Some(rail) = cq_of(setup, &id).map(|cq| cq.rail().id) else {
            return id.reject(&TRY_AGAIN);
        };
        let (params, depths) = (
            ConnParams::parse(&event.private[REQUEST_LEN..]),
            event.depths,
        );
        let Some(cookie) = lane_cookie(&event.private) else {
            let (route, id) = (
                setup.route(BY_RDMA_CM),
                self.incoming.insert(Incoming { id, params, depths }) as u32,
            );
            let data = std::array::from_fn(|at| event.private[at]);
            return setup
                .events
                .push_back(CmEvent::Request(RequestId { route, id }, data));
        };
        if let Some(owner) = setup.lane_owner(cookie, rail) {
            id.set_owner(Some(owner));
            self.build(
                setup,
                id,
                owner,
                Then::Accept([0; REPLY_LEN], params, depths),
            );
        }
    }

    /// A request has ended with no word from the peer's engine. `status` is as in an event.
    fn on_refusal(&mut self, setup: &mut Setup, owner: WrId, status: i32) {
        let outgoing = self.outgoing.get_mut(&owner.conn().index());
        match outgoing.filter(|_| owner.queue == WorkQueue::SEND && NO_LISTENER.contains(&status)) {
            Some((_, to, _)) if to.is_unresolved() => setup.fail(owner, Failure::Refused),
            Some((conn, to, outgoing)) => {
                *outgoing = Outgoing::Doubted(now() + DOUBT_TIME);
                setup.doubts.push((*conn, *to));
            }
            None => setup.fail(owner, failure_of(Some(-status))),
        }
    }

    fn on_event(&mut self, setup: &mut Setup, owner: WrId, event: &RdmaEvent) {
        let conn = owner.conn();
        let data: ReplyData = std::array::from_fn(|at| event.private[at]);
        let is_answer = matches!(
            event.kind,
            RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_REJECTED
        );
        if is_answer && let Some(open) = setup.conns.get_mut(conn) {
            open.qp_mut().end_dial();
        }
        let outgoing = self
            .outgoing
            .get_mut(&conn.index())
            .map(|(.., outgoing)| outgoing);
        match (event.kind, outgoing) {
            (RDMA_CM_EVENT_ESTABLISHED, None) | (_, Some(Outgoing::Doubted(_))) => {}
            (_, None) => setup.events.push_back(CmEvent::Closed(conn)),
            (RDMA_CM_EVENT_ADDR_RESOLVED, Some(Outgoing::Resolving(id, _))) => {
                if let Err(error) = id.resolve_route() {
                    setup.fail(owner, failure_of(error.raw_os_error()));
                }
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(outgoing)) => {
                if let Outgoing::Resolving(id, data) = std::mem::replace(outgoing, Outgoing::Sent) {
                    self.build(setup, id, owner, Then::Connect(data));
                }
            }
            (RDMA_CM_EVENT_ESTABLISHED, _) => {
                self.outgoing.remove(&conn.index());
                if let Some(open) = setup.conns.get_mut(conn) {
                    open.start(ConnParams::parse(&event.private[REPLY_LEN..]));
                    setup
                        .events
                        .push_back(CmEvent::Accepted(conn, data, open.rings()));
                }
            }
            // iWARP reports the peer's own reject as a refusal too, so the private data decides.
            (RDMA_CM_EVENT_REJECTED, _) if data[0] != 0 => {
                setup.events.push_back(CmEvent::Rejected(conn, data))
            }
            (RDMA_CM_EVENT_REJECTED, _) if data[..2] == TRY_AGAIN => {
                setup.fail(owner, Failure::Passing)
            }
            _ => self.on_refusal(setup, owner, event.status),
        }
    }

    /// Starts a lane to each of the peer's other rails that has none.
    pub fn connect_lanes(&self, setup: &mut Setup, id: ConnId, to: &Name) {
        let Some(conn) = setup.conns.get_mut(id) else {
            return;
        };
        let (used, first) = (conn.peer_params().rail, conn.qp().wr_id());
        conn.lanes_mut()
            .set_peer_rails(to.ports().filter(|port| port.rail != used));
        for port in conn.lanes_mut().missing() {
            let owner = first.on(WorkQueue::own_lane(port.rail), 0);
            if let Ok(id) = self.resolve(setup, to, Some(port), 0, owner) {
                setup.conns.insert_lane(owner, Lane::Resolving(id));
            }
        }
    }

    /// A lane that fails before it is up is dropped, and may be tried again later.
    fn on_lane_event(&mut self, setup: &mut Setup, owner: WrId, event: &RdmaEvent) {
        let Some(conn) = setup.conns.owner_of(owner) else {
            return;
        };
        let (used, cookie) = (conn.qp().rail().id, conn.peer_params().cookie);
        let next = match (event.kind, conn.lanes_mut().take(owner.queue)) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Some(Lane::Resolving(id)))
                if cq_of(setup, &id).is_some_and(|cq| cq.rail().id != used)
                    && id.resolve_route().is_ok() =>
            {
                Lane::Resolving(id)
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(Lane::Resolving(id))) => {
                self.build(setup, id, owner, Then::Connect(lane_request(cookie)));
                Lane::Connecting
            }
            (RDMA_CM_EVENT_ESTABLISHED, Some(Lane::Idle(mut qp, scratch)))
                if owner.queue.is_own_lane() =>
            {
                qp.end_dial();
                let peer = ConnParams::parse(&event.private[REPLY_LEN..]);
                Lane::Up(UpLane { qp, peer, scratch })
            }
            (RDMA_CM_EVENT_ESTABLISHED, Some(lane)) => lane,
            (_, Some(lane @ Lane::Up(_))) => {
                setup.events.push_back(CmEvent::Closed(owner.conn()));
                lane
            }
            (_, lane) => {
                if let Some(qp) = lane.and_then(Lane::into_qp) {
                    setup.conns.dispose(qp);
                }
                return;
            }
        };
        setup.conns.insert_lane(owner, next);
    }
}
