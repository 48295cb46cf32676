//! Answering peers' requests. Crossed and late requests are settled here, in [`Engine::objection`].

use std::cmp::Ordering;

use super::Engine;
use super::state::*;
use crate::hello::{Greeting, Hello, JobKey, Stranger, Verb};
use crate::link::{Failure, Links, Request};
use crate::op::{Error, PeerId};
use crate::pipe::Pipe;
use crate::{SECOND, Time};

/// How many requests may wait for a slot. Further ones are told to try again.
const MAX_REQUESTS: usize = 1024;
/// How long an accepted connection may hold a slot before its dialler has written.
const ACCEPT_TIME: Time = 10 * SECOND;

impl<L: Links> Engine<L> {
    pub(super) fn on_request(&mut self, request: Request, greeting: &Greeting) {
        let hello = match Hello::open(greeting, &self.config.key) {
            Ok(hello) => hello,
            Err(stranger) => {
                self.turn_away(request.route.kind.label(), stranger);
                // A signature with the real key would let a stranger guess it at leisure.
                let denial = Hello::new(Verb::Denied, u64::MAX, 0, 0, 0);
                return self.links.reject(
                    request,
                    &denial.answer(&JobKey::new(b""), &self.config.name),
                );
            }
        };
        if hello.to != self.name().id() && !(hello.to == 0 && hello.is(Verb::Probe)) {
            self.refuse(request, &hello, Verb::Gone);
        } else if hello.is(Verb::Probe) {
            self.refuse(
                request,
                &hello,
                if self.is_disowned(hello.from.get()) {
                    Verb::Gone
                } else {
                    Verb::Here
                },
            );
        } else if !request.route.kind.is_capped() {
            match self.objection(&hello) {
                Some(verb) => self.refuse(request, &hello, verb),
                None => self.accept(request, &hello),
            }
        } else if self.requests.len() < MAX_REQUESTS {
            self.requests.push_back((request, hello));
            self.unsettled = true;
        } else {
            self.refuse(request, &hello, Verb::Busy);
        }
    }

    /// Logs each reason at most once a minute: one stranger's retries are one line, and a flood cannot fill the log.
    pub(super) fn turn_away(&mut self, link: &str, stranger: Stranger) {
        self.stats.events.strangers += 1;
        let (now, quiet_until) = (self.links.now(), &mut self.quiet_until[stranger as usize]);
        if now >= *quiet_until {
            *quiet_until = now + 60 * crate::SECOND;
            log::warn!("turned away a peer on {link}: {stranger}");
        }
    }

    /// Whether we have declared this incarnation dead. Its stream must never start again from nothing.
    pub(super) fn is_disowned(&self, incarnation: u64) -> bool {
        self.find(incarnation).map_or_else(
            || self.forgotten.contains(&incarnation),
            |id| self.peer(id).dead.is_some(),
        )
    }

    fn hello_to(&self, incarnation: u64, verb: Verb) -> Hello {
        let (epoch, number) = self
            .find(incarnation)
            .map_or((0, 0), |id| (self.peer(id).epoch, self.peer(id).number));
        Hello::new(verb, self.name().id(), incarnation, epoch, number)
    }

    pub(super) fn refuse(&mut self, request: Request, hello: &Hello, verb: Verb) {
        let answer = self
            .hello_to(hello.from.get(), verb)
            .answer(&self.config.key, &self.config.name);
        self.links.reject(request, &answer);
    }

    /// Compares the peer's epoch with ours, and resets the stream if the peer has.
    pub(super) fn follow_epoch(&mut self, id: PeerId, theirs: u16) -> Ordering {
        let order = (theirs.wrapping_sub(self.peer(id).epoch) as i16).cmp(&0);
        if order.is_gt() {
            self.fail(id, Error::Reset);
            self.peer_mut(id).epoch = theirs;
        }
        order
    }

    /// Why a request to connect must be refused. If there is no reason, the stream's old carrier is closed.
    pub(super) fn objection(&mut self, hello: &Hello) -> Option<Verb> {
        if self.is_disowned(hello.from.get()) || hello.from == self.name().id() {
            return Some(Verb::Gone);
        }
        let id = self.peer_for(hello.from.get());
        if self.follow_epoch(id, hello.epoch.get()).is_lt() {
            return Some(Verb::Busy);
        }
        match self.conn_of(id) {
            Some((number, conn)) => {
                let newer = match hello.number.get().cmp(&self.peer(id).number) {
                    _ if conn.state == State::Probing => true,
                    // Both ends dialled at once. The lower incarnation's request wins.
                    Ordering::Equal => {
                        conn.state == State::Dialling && hello.from < self.name().id()
                    }
                    order => order.is_gt(),
                };
                if !newer {
                    return Some(Verb::Busy);
                }
                self.disconnect(number);
                None
            }
            // A long first write or read asks before this end has seen any of its traffic.
            None if !self.closing && self.has_spare_slot() => None,
            None => (hello.is(Verb::Upgrade) && !self.admits(id)).then_some(Verb::Busy),
        }
    }

    /// Accepts a request that has no objection. The caller has taken its slot.
    pub(super) fn accept(&mut self, request: Request, hello: &Hello) {
        let id = self.peer_for(hello.from.get());
        let number = self.new_conn(id, request.route, State::Accepted, ACCEPT_TIME);
        self.peer_mut(id).number = hello.number.get();
        let answer = self
            .hello_to(hello.from.get(), Verb::Accept)
            .answer(&self.config.key, &self.config.name);
        match self.links.accept(number, request, &answer) {
            Ok(rings) => {
                self.conns[number as usize].pipe = Pipe::new(rings);
                self.stats.events.connections_accepted += u64::from(request.route.kind.is_capped());
                self.work(id).dial.step = Step::Idle;
                self.mark(id);
            }
            Err(failure) => {
                self.disconnect(number);
                if failure == Failure::Exhausted && request.route.kind.is_capped() {
                    self.make_room();
                }
            }
        }
    }
}
