//! Reaching a peer: trying its routes in turn, and deciding from their answers whether it lives.

use super::Engine;
use super::state::*;
use super::timers::Timer;
use crate::budget::Use;
use crate::hello::{Answer, HELLO_LEN, Hello, Stranger, Verb};
use crate::link::{ConnId, Failure, Kind, Links, Rings, Route};
use crate::name::Name;
use crate::op::{Error, PeerId};
use crate::pipe::Pipe;
use crate::{MILLISECOND, SECOND, Time};

/// How long the first attempt may hold a slot that others want. It doubles with each attempt, up to 16 times.
const PATIENCE: Time = 2 * SECOND;
/// How many attempts go unanswered on one link before a slower one is tried.
const ATTEMPTS_PER_LINK: u32 = 4;
/// How long a process may stay out of resources before its operations fail.
const EXHAUSTION_TIME: Time = 10 * SECOND;
/// How long the occupant of a bare name has to answer a ping, before a probe looks for a successor.
const PING_TIME: Time = 20 * MILLISECOND;
/// How long an endpoint that is closing waits for a server to start.
const LAST_CALL: Time = SECOND / 2;

impl<L: Links> Engine<L> {
    pub(super) fn route(&self, id: PeerId) -> Option<Route> {
        let peer = self.peer(id);
        self.links.routes(&peer.name).nth(peer.route.into())
    }

    /// Starts to dial a peer that has no carrier, if it needs one.
    pub(super) fn seek_connection(&mut self, id: PeerId) {
        let (bare, closing) = (self.peer(id).name.is_bare(), self.closing);
        let work = self.work(id);
        if closing && !work.is_owing() && work.direct.is_empty() {
            // A goodbye is not worth a connection.
        } else if bare && !work.deferred.is_empty() {
            self.ping_last_occupant(id);
            self.want(id, Verb::Probe);
        } else if work.has_output() || !work.direct.is_empty() {
            self.want(id, Verb::Connect);
        }
    }

    /// Puts off the probe of a bare name while a datagram, which costs far less, asks whether its occupant is there.
    fn ping_last_occupant(&mut self, bare: PeerId) {
        let reachable =
            |id: &PeerId| !self.leaving.contains(id) && self.datagram_limit(*id).is_some();
        let Some(occupant) = self.last_occupant(bare).filter(reachable) else {
            return;
        };
        let resume_at = self.links.now() + PING_TIME;
        let dial = &mut self.work(bare).dial;
        if dial.step == Step::Idle {
            (dial.step, dial.resume_at) = (Step::Paused(Verb::Probe), resume_at);
            self.set_timer(resume_at, Timer::Dial(bare));
            self.work(occupant).datagrams().ping_due = true;
            self.pump(occupant);
        }
    }

    /// Queues a dial, unless the peer has a connection or one is on its way.
    pub(super) fn want(&mut self, id: PeerId, verb: Verb) {
        let peer = self.peer_mut(id);
        // One whose only connection broke before it had introduced itself cannot be dialled. It will call again.
        let nameless = !peer.name.is_bare() && peer.name.port == 0;
        if peer.conn != NO_CONN || peer.dead.is_some() || nameless {
            return;
        }
        let now = self.links.now();
        let dial = &mut self.work(id).dial;
        match &mut dial.step {
            Step::Idle => dial.started = now,
            // A connection also proves that the peer lives.
            Step::Queued(Verb::Probe) if verb == Verb::Connect => dial.started = now,
            Step::Queued(old) | Step::Paused(old) if verb == Verb::Connect => return *old = verb,
            _ => return,
        }
        self.queue_dial(id, verb);
    }

    fn queue_dial(&mut self, id: PeerId, verb: Verb) {
        self.work(id).dial.step = Step::Queued(verb);
        let line = match self.route(id) {
            Some(route) if route.kind.is_capped() && verb == Verb::Probe => {
                if self.is_stray(id) {
                    &mut self.stray_probes
                } else {
                    &mut self.probes
                }
            }
            Some(route) if route.kind.is_capped() => &mut self.dials,
            _ => &mut self.free_dials,
        };
        line.push_back(id);
        self.unsettled = true;
    }

    /// The line of dials that the peer belongs in, if it still waits: the slot that it needs, or none.
    pub(super) fn awaited_slot(&self, id: PeerId) -> Option<Option<Use>> {
        let peer = self.peer(id);
        let Step::Queued(verb) = peer
            .work
            .as_ref()
            .filter(|_| peer.conn == NO_CONN)?
            .dial
            .step
        else {
            return None;
        };
        let capped = self.route(id).is_some_and(|route| route.kind.is_capped());
        Some(capped.then_some(if verb == Verb::Probe {
            Use::Probing
        } else {
            Use::Dialling
        }))
    }

    /// Dials a queued peer. The caller has taken its slot.
    pub(super) fn dial(&mut self, id: PeerId) {
        let Some(route) = self.route(id) else {
            return self.fail(id, Error::NoRoute);
        };
        let dial = &mut self.work(id).dial;
        let Step::Queued(verb) = dial.step else {
            return;
        };
        dial.step = Step::Dialling(verb);
        let patience = (PATIENCE << dial.attempts.min(4)).min(self.config.timeout);
        let number = self.new_conn(
            id,
            route,
            if verb == Verb::Probe {
                State::Probing
            } else {
                State::Dialling
            },
            patience,
        );
        let peer = &mut self.peers[id.0 as usize];
        peer.number += u32::from(verb != Verb::Probe);
        let hello = Hello::new(
            verb,
            self.config.name.id(),
            peer.name.id(),
            peer.epoch,
            peer.number,
        );
        let to = self.address_of(id, route.kind);
        if let Err(failure) = self
            .links
            .dial(number, &to, route, &hello.seal(&self.config.key))
        {
            self.on_dial_failed(number, failure);
        }
    }

    /// Ends a dial, and returns what it was for.
    fn hang_up(&mut self, number: ConnId) -> (PeerId, Verb) {
        let id = self.conns[number as usize].peer;
        let step = self.work(id).dial.step;
        self.disconnect(number);
        (
            id,
            if let Step::Dialling(verb) = step {
                verb
            } else {
                Verb::Connect
            },
        )
    }

    /// Gives up the search for a peer that has no connection, with no verdict.
    pub(super) fn stop_dialling(&mut self, id: PeerId) {
        if let Some((number, _)) = self.conn_of(id) {
            self.disconnect(number);
        }
        self.work(id).dial = Dial::default();
        self.mark(id);
    }

    /// The name in the answer to a probe of `place`, if that is of an endpoint that operations can go to.
    fn occupant_in(
        &self,
        answer: &Answer,
        from: u64,
        place: &Name,
        kind: Kind,
    ) -> Result<Name, Failure> {
        let found = Name::parse(&answer[HELLO_LEN..])
            .ok()
            .filter(|found| found.id() == from)
            .ok_or(Failure::Denied)?;
        // Only tcp tells a host's addresses apart by itself, and only there can a port be forwarded.
        let elsewhere = kind != Kind::Tcp && !found.listens_at(place.target());
        let leaving = self.find(from).is_some_and(|id| self.leaving.contains(&id));
        if elsewhere || leaving || self.is_disowned(from) {
            Err(Failure::Refused)
        } else {
            Ok(found)
        }
    }

    pub(super) fn on_answer(&mut self, number: ConnId, answer: &Answer, rings: Option<Rings>) {
        let conn = &self.conns[number as usize];
        let (id, state, kind) = (conn.peer, conn.state, conn.route.kind);
        let name = self.peer(id).name;
        let hello = match Hello::open(answer, &self.config.key) {
            Ok(hello) if hello.is(Verb::Denied) => {
                return self.on_dial_failed(number, Failure::Denied);
            }
            Ok(hello) if hello.is(Verb::Gone) || !name.is_bare() && hello.from != name.id() => {
                return self.on_dial_failed(number, Failure::Refused);
            }
            Ok(hello) => hello,
            Err(Stranger::Key | Stranger::Version) => {
                return self.on_dial_failed(number, Failure::Denied);
            }
        };
        if name.is_bare() {
            return match self.occupant_in(answer, hello.from.get(), &name, kind) {
                Ok(found) => {
                    self.stop_dialling(id);
                    self.on_found(id, &found, kind);
                }
                Err(failure) => self.on_dial_failed(number, failure),
            };
        }
        let now = self.links.now();
        self.unverified.remove(&id);
        let peer = self.peer_mut(id);
        (peer.route_proven, peer.quiet_sweeps) = (true, 0);
        let dial = &mut peer.work().dial;
        (dial.silent_since, dial.tried, dial.refused, dial.unanswered) = (None, 0, None, None);
        let waited = now - dial.started;

        if let Some(rings) = rings.filter(|_| hello.is(Verb::Accept) && state == State::Dialling) {
            let events = &mut self.stats.events;
            if kind.is_capped() {
                events.connections_opened += 1;
                events.connecting_ns += waited;
            } else {
                events.shm_connections += 1;
            }
            self.conns[number as usize].pipe = Pipe::new(rings);
            return self.open(number);
        }
        let (_, verb) = self.hang_up(number);
        if self.follow_epoch(id, hello.epoch.get()).is_gt() {
            // The reset has failed everything that the dial was for.
        } else if hello.is(Verb::Here) {
            self.work(id).dial.attempts = 0;
            self.on_probe_answered(id);
        } else {
            let peer = self.peer_mut(id);
            peer.number = peer.number.max(hello.number.get());
            self.pause(id, verb);
        }
    }

    /// A dial has run past its deadline.
    pub(super) fn on_dial_overdue(&mut self, number: ConnId) {
        let conn = &self.conns[number as usize];
        let (id, route, since, now) = (conn.peer, conn.route, conn.since, self.links.now());
        if self.is_stray(id) {
            return self.on_dial_failed(number, Failure::Silent);
        }
        let peer = self.peer(id);
        let routes: Vec<Route> = self.links.routes(&peer.name).collect();
        let silent_since = *self.work(id).dial.silent_since.get_or_insert(since);
        // A transfer that has waited for the connection now goes by datagram.
        self.mark(id);
        // The peer may only be slow, and hanging up would lose our place in its line.
        if routes.len() == 1 && !self.share.is_awaited() && now - silent_since < self.config.timeout
        {
            return self.set_deadline(
                number,
                (now + PATIENCE).min(silent_since + self.config.timeout),
            );
        }
        let last_of_link = routes
            .get(usize::from(self.peer(id).route) + 1)
            .is_none_or(|next| next.kind != route.kind);
        if last_of_link
            && self.work(id).dial.attempts < ATTEMPTS_PER_LINK
            && now - silent_since < self.config.timeout
        {
            let (_, verb) = self.hang_up(number);
            self.try_next_rail(id, route.kind);
            self.work(id).dial.tried = 0;
            return self.pause(id, verb);
        }
        self.on_dial_failed(number, Failure::Silent);
    }

    pub(super) fn on_dial_failed(&mut self, number: ConnId, failure: Failure) {
        let conn = &self.conns[number as usize];
        let (route, since, now) = (conn.route, conn.since, self.links.now());
        if conn.carries() || conn.state == State::Accepted {
            return self.on_broken(number);
        }
        let (id, verb) = self.hang_up(number);
        let peer = &mut self.peers[id.0 as usize];
        log::debug!(
            "dialling {} over {} failed: {failure:?}",
            peer.name,
            route.kind.label()
        );
        let (bare, routes) = (
            peer.name.is_bare(),
            self.links.routes(&peer.name).count() as u8,
        );
        if matches!(failure, Failure::Refused | Failure::Denied) && peer.route_proven && !bare {
            return self.fail(id, Error::PeerGone);
        }
        if failure == Failure::Exhausted && route.kind.is_capped() && self.make_room() {
            return self.pause(id, verb);
        }
        // Datagrams go on working, so a failed upgrade only moves on to the next rail.
        if verb == Verb::Upgrade {
            self.try_next_rail(id, route.kind);
            return self.pause(id, verb);
        }
        let peer = &mut self.peers[id.0 as usize];
        (peer.route, peer.route_proven) = ((peer.route + 1) % routes.max(1), false);
        let dial = &mut peer.work().dial;
        dial.tried += 1;
        match failure {
            Failure::Absent => {}
            Failure::Refused => _ = dial.refused.get_or_insert(Error::PeerGone),
            // Another job may own the address on this route, while the peer is at the end of the next.
            Failure::Denied => dial.refused = Some(Error::Denied),
            Failure::Silent => dial.unanswered = Some(Error::TimedOut),
            Failure::Exhausted => dial.unanswered = Some(Error::Exhausted),
        }
        let silent_since = *dial.silent_since.get_or_insert(since);
        if dial.tried < routes {
            return self.queue_dial(id, verb);
        }
        dial.tried = 0;
        let (error, limit) = match (dial.unanswered.take(), dial.refused.take()) {
            // Nothing waits for a verdict on a stray, so it gets one only with proof. A later sweep asks again.
            outcome
                if verb == Verb::Probe
                    && !bare
                    && self.is_stray(id)
                    && (outcome != (None, Some(Error::PeerGone))
                        || self.unverified.contains(&id)) =>
            {
                return self.stop_dialling(id);
            }
            (Some(Error::Exhausted), _) => {
                (Error::Exhausted, EXHAUSTION_TIME.min(self.config.timeout))
            }
            (Some(error), _) => (error, self.config.timeout),
            // A server may not have started yet.
            (None, Some(Error::PeerGone)) if bare && !self.expects_occupant(id) => {
                if self.closing && now - silent_since >= LAST_CALL {
                    log::error!(
                        "closing an endpoint whose last messages found no server at {}",
                        self.peer(id).name
                    );
                }
                (
                    Error::TimedOut,
                    if self.closing {
                        LAST_CALL
                    } else {
                        self.config.timeout
                    },
                )
            }
            (None, refusal) => (refusal.unwrap_or(Error::NoRoute), 0),
        };
        if now - silent_since >= limit {
            self.fail(id, error)
        } else {
            self.pause(id, verb)
        }
    }

    /// Moves to the link's next route, or back to its first.
    fn try_next_rail(&mut self, id: PeerId, kind: Kind) {
        let peer = &mut self.peers[id.0 as usize];
        let rails = || {
            (0..)
                .zip(self.links.routes(&peer.name))
                .filter(|(_, route)| route.kind == kind)
                .map(|(at, _)| at)
        };
        let next = rails()
            .find(|at| *at > peer.route)
            .or_else(|| rails().next())
            .unwrap_or(0);
        (peer.route, peer.route_proven) = (next, peer.route_proven && next == peer.route);
    }

    /// Tries again after a random, growing time.
    fn pause(&mut self, id: PeerId, verb: Verb) {
        let (now, jitter) = (self.links.now(), self.rng.u64(128..256));
        let dial = &mut self.work(id).dial;
        dial.attempts += 1;
        let wait = if verb == Verb::Upgrade {
            100 * MILLISECOND
        } else {
            MILLISECOND
        } << dial.attempts.min(8);
        (dial.step, dial.resume_at) = (
            Step::Paused(verb),
            now + wait.min(2 * SECOND) * jitter / 256,
        );
        let resume_at = dial.resume_at;
        self.set_timer(resume_at, Timer::Dial(id));
    }

    pub(super) fn resume_dial(&mut self, id: PeerId, now: Time) {
        let Some(work) = self
            .peers
            .get_mut(id.0 as usize)
            .and_then(|peer| peer.work.as_mut())
        else {
            return;
        };
        let Step::Paused(verb) = work.dial.step else {
            return;
        };
        if work.dial.resume_at > now {
            return;
        }
        work.dial.step = Step::Idle;
        if self.peer(id).occupant != PeerId::ANY {
            self.stop_dialling(id);
        } else if verb == Verb::Probe && self.peer(id).conn == NO_CONN {
            self.queue_dial(id, verb);
        }
        // The pump dials again if a connection is still needed.
        self.mark(id);
    }

    /// Asks for a connection to a peer that datagrams reach. Returns whether one is likely to be open soon.
    pub(super) fn hurry_connection(&mut self, id: PeerId) -> bool {
        if self.peer(id).conn == NO_CONN && self.admits(id) {
            self.want(id, Verb::Upgrade);
        }
        let dial = &self.work(id).dial;
        let first_try = dial.attempts == 0 && dial.silent_since.is_none();
        match (dial.step, self.conn_of(id)) {
            (_, Some((_, conn))) if conn.state == State::Accepted => true,
            (Step::Queued(Verb::Upgrade) | Step::Dialling(Verb::Upgrade), _) => first_try,
            _ => false,
        }
    }

    /// Whether datagrams are the way to the peer while it has no connection, and how long they may be.
    pub(super) fn datagram_limit(&self, id: PeerId) -> Option<usize> {
        let peer = self.peer(id);
        let usable = !peer.deaf && peer.dead.is_none() && self.route(id)?.kind == Kind::Verbs;
        usable.then(|| self.links.datagram_limit(&peer.name))?
    }
}
