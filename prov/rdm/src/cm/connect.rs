//! The active side of connection set-up: sending requests, and deciding from the replies whether the peer lives.

use std::time::Duration;

use weft_transport::{
    Capabilities, ConnId, Failure, Instant, Link, Name, ReplyData, Rings, Route, Transports,
};

use super::attempt::{Alternative, ConnectAttempt, Next, Overdue, Sought, Step};
use super::connector::is_stray;
use super::manager::ConnectionManager;
use crate::context::Context;
use crate::keys::PeerId;
use crate::op::Error;
use crate::ops::{Operations, Outlook};
use crate::stream::Phase;
use crate::wire::{Answer, Hello, Reply, Request};

/// How long the last listener at an address has to acknowledge a ping, before a probe looks for a successor.
const PING_TIME: Duration = Duration::from_millis(20);

/// Moves to the link's next route, or back to its first.
fn try_next_rail<T: Transports>(cx: &mut Context<T>, id: PeerId, link: Link) {
    let peer = &cx.peers[id];
    let routes = (0..).zip(cx.transports.routes(&peer.name));
    let rails: Vec<u8> = routes
        .filter_map(|(at, route)| (route.link == link).then_some(at))
        .collect();
    let later = rails.iter().find(|at| **at > peer.route);
    let next = later.or(rails.first()).map_or(0, |at| *at);
    if next != peer.route {
        cx.peers.set_route(id, next);
    }
}

/// The name in the reply to a probe of `address`, if that is of an endpoint that operations can go to.
fn listener_in<T: Transports>(
    cx: &Context<T>,
    answer: &Answer,
    address: &Name,
    route: Route,
) -> Result<Name, Failure> {
    let found = answer.name().ok_or(Failure::Denied)?;
    let from = found.id();
    let is_elsewhere = !route.has(Capabilities::FORWARDED) && !found.listens_at(address.target());
    let is_leaving = cx.peers.find(from).is_some_and(|id| cx.peers[id].leaving);
    if is_elsewhere || is_leaving || cx.peers.is_disowned(from) {
        Err(Failure::Refused)
    } else {
        Ok(found)
    }
}

impl<T: Transports> ConnectionManager<T> {
    pub fn want(
        &mut self,
        cx: &mut Context<T>,
        ops: &Operations<T>,
        peer: PeerId,
        request: Request,
    ) {
        self.connector.want(cx, ops, peer, request);
    }

    /// Starts to connect to a peer that has no outlet, if it needs one. Returns another peer that has a ping to send.
    pub fn seek(
        &mut self,
        cx: &mut Context<T>,
        ops: &Operations<T>,
        peer: PeerId,
    ) -> Option<PeerId> {
        if cx.closing && !ops.owes_frames(cx, peer) && !ops.has_zero_copy(peer) {
            // A goodbye is not worth a connection.
        } else if cx.peers[peer].name.is_unresolved() && ops.has_deferred(peer) {
            // A datagram costs far less than a probe.
            if let Some(listener) = cx.addresses.last_listener(&cx.peers, peer)
                && !cx.peers[listener].leaving
                && cx.has_datagrams(listener)
                && !self.is_connecting(peer)
            {
                self.connector
                    .pause_until(cx, peer, Request::Probe, cx.now() + PING_TIME);
                cx.streams.start_datagrams(listener).ping();
                return Some(listener);
            }
            self.want(cx, ops, peer, Request::Probe);
        } else if ops.has_output(cx, peer) || ops.has_zero_copy(peer) {
            let request = match cx.peers[peer].name.is_borrowed() {
                true => Request::Probe,
                false => Request::Connect,
            };
            self.want(cx, ops, peer, request);
        }
        None
    }

    /// Asks for a connection to a peer that datagrams reach.
    pub fn hurry(&mut self, cx: &mut Context<T>, ops: &Operations<T>, peer: PeerId) -> Outlook {
        if self.admits(cx, peer) {
            self.want(cx, ops, peer, Request::Upgrade);
        }
        let phase = cx.streams.conn_of(peer).map(|conn| conn.phase);
        let upgrades = [Step::Queued(Request::Upgrade), Step::Sent(Request::Upgrade)];
        let is_first_try =
            |attempt: &ConnectAttempt| upgrades.contains(&attempt.step) && attempt.is_first_try();
        if phase == Some(Phase::Accepted) || self.connector.get(peer).is_some_and(is_first_try) {
            Outlook::Soon
        } else {
            Outlook::NotSoon
        }
    }

    /// Sends a queued request, whose slot has been taken.
    pub(super) fn connect(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        peer: PeerId,
        request: Request,
    ) {
        let Some(route) = cx.next_route(peer) else {
            return self.fail(cx, ops, peer, Error::NoRoute);
        };
        let attempt = self.connector.attempt(cx, peer);
        attempt.step = Step::Sent(request);
        let phase = match request {
            Request::Probe => Phase::Probing,
            _ => Phase::Connecting,
        };
        let patience = attempt.patience().min(self.timeout);
        let conn = self.slots.add_conn(cx, peer, route, phase, patience);
        let serial = cx.streams[peer].serial + u32::from(request != Request::Probe);
        cx.streams.set_serial(peer, serial);
        let to = cx.addresses.name_by(&cx.peers, peer, route);
        let hello = Hello::new(cx.name.id(), to.id(), cx.streams[peer].epoch, serial);
        let hello = hello.seal(request as u8, &cx.key);
        cx.streams.set_proof(conn, hello.digest(&cx.key));
        let sent = match request {
            Request::Probe => cx.transports.probe(conn, &to, route, &hello.data()),
            _ => cx.transports.connect(conn, &to, route, &hello.data()),
        };
        if let Err(failure) = sent {
            self.on_failure(cx, ops, conn, failure);
        }
    }

    /// Ends a request that has been sent, and returns what it was.
    fn abort(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, peer: PeerId) -> Request {
        let step = self.connector.step(peer);
        self.disconnect(cx, ops, peer);
        match step {
            Step::Sent(request) => request,
            _ => Request::Connect,
        }
    }

    /// An accept comes with `rings`, and a reject without.
    pub fn on_reply(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        conn: ConnId,
        reply: &ReplyData,
        rings: Option<Rings>,
    ) {
        let record = &cx.streams[conn];
        let (peer, phase, route) = (record.peer, record.phase, record.route);
        let name = cx.peers[peer].name;
        let answer = Answer::open(reply, record.proof, &cx.key).ok();
        let Some(answer) = answer.filter(|answer| !answer.hello.says(Reply::Denied)) else {
            return self.on_failure(cx, ops, conn, Failure::Denied);
        };
        let hello = answer.hello;
        if hello.says(Reply::Gone) || !name.is_unresolved() && hello.from != name.id() {
            return self.on_failure(cx, ops, conn, Failure::Refused);
        }
        if name.is_unresolved() {
            let found = match listener_in(cx, &answer, &name, route) {
                Ok(found) => found,
                Err(failure) => return self.on_failure(cx, ops, conn, failure),
            };
            self.stop_connecting(cx, ops, peer);
            if found.is_shard() {
                log::error!(
                    "a socket address such as {name} reaches only the first receive context of this scalable endpoint; insert its name, or have it ask for socket addresses"
                );
            }
            let listener = cx.peers.set_name(&found);
            cx.addresses
                .on_found(&cx.peers, listener, name.target(), route.link);
            self.introduce(cx, ops, &found);
            return;
        }
        if name.is_borrowed() {
            let Some(found) = answer.name() else {
                return self.on_failure(cx, ops, conn, Failure::Denied);
            };
            self.stop_connecting(cx, ops, peer);
            self.introduce(cx, ops, &found);
            return;
        }
        self.liveness[peer].unverified = false;
        self.liveness[peer].quiet_periods = 0;
        cx.peers.prove_route(peer);
        let attempt = self.connector.attempt(cx, peer);
        attempt.on_reply();

        let is_accepted = hello.says(Reply::Accept) && phase == Phase::Connecting;
        if is_accepted && let Some(rings) = rings {
            if route.is_capped() {
                cx.stats.events.connections_opened += 1;
                cx.stats.events.connecting_ns += (cx.now() - attempt.started).as_nanos() as u64;
            } else {
                cx.stats.events.shm_connections += 1;
            }
            // SAFETY: they came with this connection's reply, and `disconnect` removes it before closing it.
            unsafe { cx.streams.set_rings(conn, rings) };
            cx.streams.set_proof(conn, answer.proof(&cx.key));
            return self.open(cx, ops, conn);
        }
        let request = self.abort(cx, ops, peer);
        if self.follow_epoch(cx, ops, peer, hello.epoch.get()).is_gt() {
            // The reset has failed everything that the request was for.
        } else if hello.says(Reply::Here) {
            self.connector.attempt(cx, peer).on_probe_reply();
            let datagrams = cx.streams.datagrams_mut(peer);
            let datagrams = datagrams.filter(|_| !route.has(Capabilities::CONNECTIONLESS));
            if datagrams.is_some_and(|datagrams| datagrams.on_probe_reply()) {
                cx.peers.set_unreachable_by_ud(peer, true);
                log::warn!("datagrams do not reach {name}; using a connection");
            }
        } else {
            cx.streams
                .set_serial(peer, cx.streams[peer].serial.max(hello.serial.get()));
            self.connector.retry(cx, peer, request);
        }
    }

    /// A request has run past its deadline.
    pub(super) fn on_overdue(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        conn: ConnId,
    ) {
        let (peer, link, now) = (cx.streams[conn].peer, conn.link(), cx.now());
        if is_stray(cx, ops, peer) {
            return self.on_failure(cx, ops, conn, Failure::Silent);
        }
        // A transfer that has waited for the connection now goes by datagram.
        cx.schedule.push(peer);
        let routes: Vec<Route> = cx.transports.routes(&cx.peers[peer].name).collect();
        let alternative = match routes.get(usize::from(cx.peers[peer].route) + 1) {
            Some(next) if next.link == link => Alternative::NextRail,
            _ if routes.len() == 1 && !self.slots.quota().is_awaited() => Alternative::None,
            _ => Alternative::SameLink,
        };
        let attempt = self.connector.attempt(cx, peer);
        let limit = attempt.on_silence(self.slots.since(conn)) + self.timeout;
        match attempt.on_overdue(alternative, now, limit) {
            Overdue::WaitUntil(deadline) => self.slots.set_deadline(cx, conn, deadline),
            Overdue::RetryLink => {
                let request = self.abort(cx, ops, peer);
                try_next_rail(cx, peer, link);
                self.connector.retry(cx, peer, request);
            }
            Overdue::Failed => self.on_failure(cx, ops, conn, Failure::Silent),
        }
    }

    /// A transport reports that a request has failed, or that a connection has broken.
    pub fn on_failure(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        conn: ConnId,
        failure: Failure,
    ) {
        // An earlier event of the batch may have closed it.
        let Some(conn) = cx.streams.conn(conn) else {
            return;
        };
        let (peer, route, sent) = (conn.peer, conn.route, self.slots.since(conn.id));
        let (name, link) = (cx.peers[peer].name, route.link.label());
        if !conn.awaits_reply() {
            // The end of a drain looks like a break to the side that did not close.
            let broke = conn.is_open();
            if broke {
                log::info!("the {link} connection to {name} broke");
                cx.stats.events.connections_broken += 1;
            }
            self.disconnect(cx, ops, peer);
            if failure == Failure::Exhausted && route.is_capped() {
                self.slots.make_room(cx);
            }
            // Its card has stopped answering, and its host says that it has ended.
            if broke && failure == Failure::Refused {
                return self.fail(cx, ops, peer, Error::PeerGone);
            }
            // The peer may have been dead for seconds already.
            let is_awaited =
                || !ops.is_settled(cx, peer) || cx.matcher.awaited().any(|source| source == peer);
            if broke && route.has(Capabilities::MUTE) && is_awaited() {
                self.want(cx, ops, peer, Request::Probe);
            }
            return;
        }
        log::debug!("connecting to {name} over {link} failed: {failure:?}");
        let request = self.abort(cx, ops, peer);
        let is_refused = matches!(failure, Failure::Refused | Failure::Denied);
        if is_refused && cx.peers[peer].route_proven && !name.is_unresolved() {
            return self.fail(cx, ops, peer, Error::PeerGone);
        }
        if failure == Failure::Exhausted && route.is_capped() && self.slots.make_room(cx) {
            return self.connector.retry(cx, peer, request);
        }
        if failure == Failure::Passing && self.connector.attempt(cx, peer).has_retries_left() {
            return self.connector.retry(cx, peer, request);
        }
        // Datagrams go on working, so a failed upgrade only moves on to the next rail.
        if request == Request::Upgrade {
            try_next_rail(cx, peer, route.link);
            return self.connector.retry(cx, peer, request);
        }
        let routes = cx.transports.routes(&name).count() as u8;
        cx.peers
            .set_route(peer, (cx.peers[peer].route + 1) % routes.max(1));
        let sought = self.sought(cx, ops, peer, request);
        let attempt = self.connector.attempt(cx, peer);
        let silence = cx.now() - attempt.on_silence(sent);
        match attempt.on_failure(failure, routes, sought, silence, self.timeout) {
            Next::TryRoute => self.connector.queue(cx, ops, peer, request),
            Next::Retry => self.connector.retry(cx, peer, request),
            Next::Stop => self.stop_connecting(cx, ops, peer),
            Next::GiveUp(error) => {
                if sought == Sought::LastServer && error == Error::TimedOut {
                    log::error!(
                        "closing an endpoint whose last messages found no server at {name}"
                    );
                }
                self.fail(cx, ops, peer, error);
            }
        }
    }

    fn sought(
        &self,
        cx: &Context<T>,
        ops: &Operations<T>,
        peer: PeerId,
        request: Request,
    ) -> Sought {
        let is_address = cx.peers[peer].name.is_unresolved();
        let is_server = is_address && !cx.addresses.expects_listener(&cx.peers, peer);
        let is_stray = !is_address && request == Request::Probe && is_stray(cx, ops, peer);
        match (is_server, is_stray) {
            (true, _) if cx.closing => Sought::LastServer,
            (true, _) => Sought::Server,
            (_, true) if self.liveness[peer].unverified => Sought::UnverifiedStray,
            (_, true) => Sought::Stray,
            _ => Sought::Peer,
        }
    }

    /// The timer of a paused attempt has fired.
    pub fn resume(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        peer: PeerId,
        now: Instant,
    ) {
        let Step::PausedUntil(request, at) = self.connector.step(peer) else {
            return;
        };
        if at > now {
            return;
        }
        self.connector.attempt(cx, peer).step = Step::Idle;
        if cx.addresses.resolve(peer) != peer {
            self.stop_connecting(cx, ops, peer);
        } else if request == Request::Probe && cx.streams[peer].conn.is_none() {
            self.connector.queue(cx, ops, peer, request);
        }
        // Its turn asks again if a connection is still needed.
        cx.schedule.push(peer);
    }
}
