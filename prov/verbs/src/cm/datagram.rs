//! Connecting and accepting in datagrams, which asks nothing of rdma_cm or the subnet administrator.
//!
//! The passive end is ready to receive before it answers, and the active end writes first.

use std::collections::VecDeque;
use std::net::Ipv6Addr;

use hashbrown::HashMap;
use slab::Slab;
use weft_transport::*;
use zerocopy::{FromZeros, IntoBytes};

use super::build::Built;
use super::setup::{Setup, lane_cookie, lane_request};
use crate::clock::now;
use crate::errand::Errand;
use crate::handshake::{Body, Handshakes, KEPT, Kind, Message, News, Token};
use crate::multi_rail::{Lane, UpLane};
use crate::paths::Path;
use crate::rail::RailId;
use crate::ud::{Sent, Ud};
use crate::wr_id::{WorkQueue, WrId};

/// How many messages may wait for the next turn. Further ones are dropped, and so repeated.
const MAX_INBOX: usize = 4096;

/// What an exchange is for.
struct Exchange {
    owner: WrId,
    path: Path,
    step: Step,
}

enum Step {
    /// A chore makes the queue pair for this request.
    Preparing(RequestData, Name),
    /// There is no queue pair for a probe, or where the device has only datagrams.
    Requested(Option<Built>, Name),
    /// A chore connects the queue pair to the one in this accept.
    Connecting(Box<Body>),
    /// The same for this request, which then gets that reply.
    Accepting(Box<Body>, ReplyData),
    Up,
}

#[derive(Default)]
pub struct DatagramCm {
    handshakes: Handshakes<Path>,
    inbox: VecDeque<(RailId, Message)>,
    exchanges: HashMap<Token, Exchange>,
    /// Requests that the engine has not answered.
    incoming: Slab<(Token, Path, Body)>,
    errands: Vec<(Token, RailId, Errand<Built>)>,
}

fn pack(port: Port) -> [u8; MAX_PORT_LEN] {
    let packed = port.pack(Ipv6Addr::UNSPECIFIED);
    std::array::from_fn(|at| packed.get(at).copied().unwrap_or(0))
}

/// Zeros read as a port of rdma_cm.
fn unpack(bytes: &[u8]) -> Option<Port> {
    Port::unpack(&mut &*bytes, Ipv6Addr::UNSPECIFIED).filter(|port| port.fabric != Fabric::RdmaCm)
}

fn body_of(setup: &Setup, built: Option<&Built>, data: &[u8]) -> Body {
    let mut body = Body::new_zeroed();
    body.data[..data.len()].copy_from_slice(data);
    if let Some(built) = built {
        body.qp = built.qp().params();
        body.params = built.params();
        let others = setup.paths.other_ports(built.qp().rail().id);
        for (slot, port) in body.rails.iter_mut().zip(others) {
            *slot = pack(port);
        }
    }
    body
}

fn discard(setup: &mut Setup, built: Built) {
    match built {
        Built::Conn(conn) => setup.conns.recycle(*conn),
        Built::Lane(qp, _) => setup.conns.dispose(*qp),
    }
}

impl DatagramCm {
    /// Takes a message from the data path.
    pub fn on_message(&mut self, rail: RailId, message: Message) {
        if self.inbox.len() < MAX_INBOX {
            self.inbox.push_back((rail, message));
        }
    }

    /// Whether `progress` has something to do of which no descriptor tells.
    pub fn is_due(&self) -> bool {
        !self.inbox.is_empty()
            || self.has_output()
            || self.errands.iter().any(|(.., errand)| errand.is_done())
    }

    pub fn has_output(&self) -> bool {
        self.handshakes.has_output()
    }

    /// Those on a rail that has failed are left out, since they may wait for ever for a drain.
    pub fn orphans(&self, setup: &Setup) -> usize {
        let is_orphan =
            |token, rail| !self.exchanges.contains_key(token) && !setup.paths.has_failed(rail);
        let errands = self.errands.iter();
        errands
            .filter(|(token, rail, _)| is_orphan(token, *rail))
            .count()
    }

    /// Once `progress` has nothing to do.
    pub fn shrink(&mut self) {
        self.handshakes.shrink();
        self.inbox.shrink_to(KEPT);
        self.exchanges.shrink_to(KEPT + 2 * self.exchanges.len());
        if self.incoming.is_empty() && self.incoming.capacity() > KEPT {
            self.incoming = Slab::new();
        }
    }

    pub fn deadline(&self) -> Instant {
        self.handshakes.deadline()
    }

    fn begin(
        &mut self,
        owner: WrId,
        to: &Name,
        path: Path,
        data: &RequestData,
    ) -> Result<Token, Failure> {
        let token = Token(weft_os::random().map_err(|_| Failure::Exhausted)?);
        let step = Step::Preparing(*data, *to);
        self.exchanges.insert(token, Exchange { owner, path, step });
        Ok(token)
    }

    /// It needs no queue pair.
    pub fn probe(
        &mut self,
        setup: &Setup,
        owner: WrId,
        to: &Name,
        path: Path,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let token = self.begin(owner, to, path, data)?;
        self.request(setup, token, None);
        Ok(())
    }

    pub fn connect(
        &mut self,
        setup: &mut Setup,
        owner: WrId,
        to: &Name,
        path: Path,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let token = self.begin(owner, to, path, data)?;
        let (devices, cq) = (setup.devices, setup.cqs[path.rail.index()].clone());
        match Built::reuse(devices, &cq, owner) {
            None if devices.has_connections() => {
                let build = move || Built::new(devices, &cq, owner, None).ok_or(Failure::Exhausted);
                self.errands
                    .push((token, path.rail, Errand::new(&mut setup.chores, build)));
            }
            built => self.request(setup, token, built),
        }
        Ok(())
    }

    fn request(&mut self, setup: &Setup, token: Token, built: Option<Built>) {
        if let Some(exchange) = self.exchanges.get_mut(&token)
            && let Step::Preparing(data, to) = exchange.step
        {
            self.handshakes.request(
                token,
                exchange.path,
                &body_of(setup, built.as_ref(), &data),
                now(),
            );
            exchange.step = Step::Requested(built, to);
        }
    }

    /// Has a chore connect a queue pair, which is made first if none is given, to the one in `peer`.
    fn join(
        &mut self,
        setup: &mut Setup,
        token: Token,
        owner: WrId,
        path: &Path,
        peer: Body,
        built: Option<Built>,
    ) {
        let (devices, cq) = (setup.devices, setup.cqs[path.rail.index()].clone());
        let (attr, pkey_index) = (setup.paths.attr(path), setup.paths.pkey_index(path.rail));
        let built = built.or_else(|| Built::reuse(devices, &cq, owner));
        let waiting = built
            .as_ref()
            .and_then(|built| setup.conns.drains.waiting_for(built.qp().life()));
        let join = move || {
            let mut built = built
                .or_else(|| Built::new(devices, &cq, owner, None))
                .ok_or(Failure::Exhausted)?;
            let passing = |error| {
                log::debug!("cannot connect a queue pair on {}: {error}", cq.rail());
                Failure::Passing
            };
            built.qp().initialise(pkey_index).map_err(passing)?;
            if let Built::Conn(conn) = &mut built {
                conn.start(peer.params);
            }
            built.qp().connect(attr, &peer.qp).map_err(passing)?;
            Ok(built)
        };
        self.errands.push((
            token,
            path.rail,
            Errand::new(waiting.unwrap_or(&mut setup.chores), join),
        ));
    }

    pub fn accept(
        &mut self,
        setup: &mut Setup,
        conn: ConnId,
        request: RequestId,
        data: &ReplyData,
    ) -> Result<(), Failure> {
        let (token, path, body) = self.incoming.remove(request.id as usize);
        let can_accept = self.handshakes.is_deciding(token) && setup.devices.has_connections();
        let owner = setup.take_owner(conn).ok().filter(|_| can_accept);
        let Some(owner) = owner else {
            self.handshakes.answer(token, Kind::Refuse, None);
            return Err(Failure::Silent);
        };
        self.begin_accept(setup, token, owner, path, body, *data);
        Ok(())
    }

    fn begin_accept(
        &mut self,
        setup: &mut Setup,
        token: Token,
        owner: WrId,
        path: Path,
        body: Body,
        reply: ReplyData,
    ) {
        let step = Step::Accepting(body.into(), reply);
        self.exchanges.insert(token, Exchange { owner, path, step });
        self.join(setup, token, owner, &path, body, None);
    }

    pub fn reject(&mut self, setup: &Setup, request: RequestId, data: &ReplyData) {
        let (token, ..) = self.incoming.remove(request.id as usize);
        self.handshakes
            .answer(token, Kind::Reject, Some(&body_of(setup, None, data)));
    }

    /// Ends the exchanges whose owners `picks`.
    fn close_where(&mut self, setup: &mut Setup, picks: impl Fn(WrId) -> bool) {
        let picked = self
            .exchanges
            .iter()
            .filter(|(_, exchange)| picks(exchange.owner));
        for token in picked.map(|(token, _)| *token).collect::<Vec<_>>() {
            self.end(setup, token);
        }
    }

    /// Ends those of a connection and of its lanes.
    pub fn close(&mut self, setup: &mut Setup, conn: ConnId) {
        self.close_where(setup, |owner| owner.conn() == conn);
    }

    /// Forgets an exchange, and tells its other end unless that knows.
    fn end(&mut self, setup: &mut Setup, token: Token) -> Option<WrId> {
        self.handshakes.close(token, now());
        let Exchange { owner, step, .. } = self.exchanges.remove(&token)?;
        if let Step::Requested(Some(built), _) = step {
            discard(setup, built);
        }
        Some(owner)
    }

    fn fail(&mut self, setup: &mut Setup, token: Token, failure: Failure) {
        self.handshakes.answer(token, Kind::Refuse, None);
        if let Some(owner) = self.end(setup, token) {
            setup.fail(owner, failure);
        }
    }

    /// Starts a lane to each of the peer's other rails that has none.
    pub fn connect_lanes(&mut self, setup: &mut Setup, id: ConnId, to: &Name) {
        let Some(conn) = setup.conns.get_mut(id) else {
            return;
        };
        let (used, first, data) = (
            conn.qp().rail().id,
            conn.qp().wr_id(),
            lane_request(conn.peer_params().cookie),
        );
        for port in conn.lanes_mut().missing() {
            let owner = first.on(WorkQueue::own_lane(port.rail), 0);
            if let Some(path) = setup.paths.find(port, Some(used))
                && self.connect(setup, owner, to, path, &data).is_ok()
            {
                setup.conns.insert_lane(owner, Lane::Connecting);
            }
        }
    }

    fn on_request(&mut self, setup: &mut Setup, token: Token, path: Path, body: Body) {
        let Some(cookie) = lane_cookie(&body.data) else {
            let (route, id) = (
                setup.route(0),
                self.incoming.insert((token, path, body)) as u32,
            );
            let data = std::array::from_fn(|at| body.data[at]);
            return setup
                .events
                .push_back(CmEvent::Request(RequestId { route, id }, data));
        };
        let Some(owner) = setup.lane_owner(cookie, path.rail) else {
            return self.handshakes.answer(token, Kind::Refuse, None);
        };
        self.close_where(setup, |other| {
            other.conn() == owner.conn() && other.queue == owner.queue
        });
        self.begin_accept(setup, token, owner, path, body, [0; REPLY_LEN]);
    }

    fn on_news(&mut self, setup: &mut Setup, news: News, back: Path, message: &Message) {
        let (token, body) = (message.token(), message.body);
        log::debug!("handshake {:x} with {}: {news:?}", token.0, back.to);
        match (news, self.exchanges.get_mut(&token)) {
            (News::Requested, None) => self.on_request(setup, token, back, body),
            (News::Requested, Some(_)) => self.handshakes.answer(token, Kind::Refuse, None),
            (_, None) => {}
            (News::Accepted, Some(exchange)) => {
                let (owner, path) = (exchange.owner, exchange.path);
                match std::mem::replace(&mut exchange.step, Step::Connecting(body.into())) {
                    Step::Requested(built @ Some(_), _) => {
                        self.join(setup, token, owner, &path, body, built)
                    }
                    _ => self.fail(setup, token, Failure::Silent),
                }
            }
            (News::Rejected, Some(&mut Exchange { owner, .. }))
                if owner.queue == WorkQueue::SEND =>
            {
                self.end(setup, token);
                setup
                    .events
                    .push_back(CmEvent::Rejected(owner.conn(), body.data));
            }
            // A lane of ours that is up may have transfers in flight, so it takes the connection with it.
            (
                News::Closed,
                Some(&mut Exchange {
                    owner,
                    step: Step::Up,
                    ..
                }),
            ) if !owner.queue.is_peers_lane() => {
                self.end(setup, token);
                setup.events.push_back(CmEvent::Closed(owner.conn()));
            }
            _ => self.fail(setup, token, Failure::Passing),
        }
    }

    fn on_built(&mut self, setup: &mut Setup, token: Token, built: Built) {
        let Some(exchange) = self.exchanges.get_mut(&token) else {
            return discard(setup, built);
        };
        if let Step::Preparing(..) = exchange.step {
            return self.request(setup, token, Some(built));
        }
        let (owner, id) = (exchange.owner, exchange.owner.conn());
        let (peer, is_active) = match std::mem::replace(&mut exchange.step, Step::Up) {
            Step::Connecting(peer) => (peer, true),
            Step::Accepting(peer, reply) => {
                self.handshakes.answer(
                    token,
                    Kind::Accept,
                    Some(&body_of(setup, Some(&built), &reply)),
                );
                (peer, false)
            }
            _ => unreachable!("no other step has an errand"),
        };
        match built {
            Built::Conn(conn) => {
                let conn = setup.conns.insert(*conn);
                conn.bind_window();
                conn.lanes_mut()
                    .set_peer_rails(peer.rails.iter().filter_map(|bytes| unpack(bytes)));
                setup.events.push_back(match is_active {
                    true => CmEvent::Accepted(id, peer.data, conn.rings()),
                    false => CmEvent::Ready(id, conn.rings()),
                });
            }
            Built::Lane(qp, scratch) if is_active => {
                let (qp, peer) = (*qp, peer.params);
                setup
                    .conns
                    .insert_lane(owner, Lane::Up(UpLane { qp, peer, scratch }));
            }
            Built::Lane(qp, scratch) => setup.conns.insert_lane(owner, Lane::Idle(*qp, scratch)),
        }
    }

    /// Takes one step, and returns whether there was one. The engine must see its event before the next.
    pub fn progress(&mut self, setup: &mut Setup) -> bool {
        if let Some(done) = self
            .errands
            .iter()
            .position(|(.., errand)| errand.is_done())
        {
            let (token, _, errand) = self.errands.remove(done);
            match errand.take() {
                Ok(built) => self.on_built(setup, token, built),
                Err(failure) => self.fail(setup, token, failure),
            }
        } else if let Some((rail, message)) = self.inbox.pop_front() {
            if let Some(from) = unpack(&message.from)
                && let Some(back) = setup.paths.back(rail, message.to.into(), from)
                && let Some(news) = self.handshakes.on_message(back, &message)
            {
                self.on_news(setup, news, back, &message);
            }
        } else {
            return false;
        }
        true
    }

    pub fn on_timer(&mut self, setup: &mut Setup, now: Instant) {
        for token in self.handshakes.on_timer(now) {
            match self.exchanges.get(&token) {
                Some(Exchange {
                    owner,
                    step: Step::Requested(_, to),
                    ..
                }) if owner.queue == WorkQueue::SEND => {
                    setup.doubts.push((owner.conn(), *to));
                }
                _ => self.fail(setup, token, Failure::Silent),
            }
        }
    }

    /// Sends the messages that can go.
    pub fn flush(&mut self, setup: &mut Setup, uds: &mut [Ud]) {
        let mut unreachable = Vec::new();
        self.handshakes.send_with(|path, message| {
            message.from = pack(setup.paths.own_port(path));
            message.to = path.to.gid.octets();
            let arrival = match message.kind() {
                Some(Kind::Closed) => Arrival::Quiet,
                _ => Arrival::Wakes,
            };
            let (ud, parts) = (
                &mut uds[path.rail.index()],
                [message.as_bytes().into(), View::EMPTY],
            );
            let sent = match setup.paths.has_failed(path.rail) {
                true => Sent::Unreachable,
                false => ud.send(path, &setup.paths, parts, arrival, &mut setup.chores),
            };
            if sent == Sent::Unreachable && message.kind() == Some(Kind::Request) {
                unreachable.push(message.token());
            }
            sent != Sent::Later
        });
        for ud in uds {
            ud.post_held();
        }
        for token in unreachable {
            self.fail(setup, token, Failure::Silent);
        }
    }
}
