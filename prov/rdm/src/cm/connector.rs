//! The attempts to connect, and the lines in which they wait for a slot.

use std::collections::VecDeque;

use hashbrown::HashMap;
use weft_transport::{Instant, Transports};

use super::attempt::{ConnectAttempt, Step};
use super::quota::SlotUse;
use crate::context::Context;
use crate::keys::{Freed, PeerId};
use crate::ops::Operations;
use crate::schedule::Timer;
use crate::wire::Request;

/// A stray is not held and has nothing in flight. It is asked after only so that its record can be freed.
pub fn is_stray<T: Transports>(cx: &Context<T>, ops: &Operations<T>, peer: PeerId) -> bool {
    !cx.addresses.is_held(&cx.peers, peer) && ops.is_settled(cx, peer)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Line {
    /// For routes that need no slot.
    Uncapped,
    Connects,
    Probes,
    /// Probes that nothing waits for. The others go first.
    StrayProbes,
}

impl Line {
    pub fn slot(self) -> Option<SlotUse> {
        match self {
            Line::Uncapped => None,
            Line::Connects => Some(SlotUse::Connecting),
            Line::Probes | Line::StrayProbes => Some(SlotUse::Probing),
        }
    }

    fn of<T: Transports>(cx: &Context<T>, peer: PeerId, request: Request) -> Line {
        match cx.next_route(peer) {
            Some(route) if route.is_capped() && request == Request::Probe => Line::Probes,
            Some(route) if route.is_capped() => Line::Connects,
            _ => Line::Uncapped,
        }
    }
}

#[derive(Default)]
pub struct Connector {
    attempts: HashMap<PeerId, ConnectAttempt>,
    /// A peer whose attempt has moved on stays in its line until it reaches the front.
    lines: [VecDeque<PeerId>; 4],
}

impl Connector {
    pub fn get(&self, peer: PeerId) -> Option<&ConnectAttempt> {
        self.attempts.get(&peer)
    }

    pub fn step(&self, peer: PeerId) -> Step {
        self.get(peer).map_or(Step::Idle, |attempt| attempt.step)
    }

    /// The way to change an attempt, which makes the peer busy.
    pub fn attempt<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
    ) -> &mut ConnectAttempt {
        cx.streams.activate(peer);
        self.attempts.entry(peer).or_default()
    }

    pub fn end(&mut self, peer: PeerId) {
        self.attempts.remove(&peer);
    }

    /// Queues a request, unless the peer has a connection or one is on its way.
    pub fn want<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        ops: &Operations<T>,
        peer: PeerId,
        request: Request,
    ) {
        let record = &cx.peers[peer];
        if cx.streams[peer].conn.is_some() || record.dead.is_some() || record.is_nameless() {
            return;
        }
        let attempt = self.attempt(cx, peer);
        match (&mut attempt.step, request) {
            // A connection also proves that the peer lives.
            (Step::Idle, _) | (Step::Queued(Request::Probe), Request::Connect) => {
                attempt.started = cx.now();
                self.queue(cx, ops, peer, request);
            }
            (Step::Queued(old) | Step::PausedUntil(old, _), Request::Connect) => *old = request,
            _ => {}
        }
    }

    pub fn queue<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        ops: &Operations<T>,
        peer: PeerId,
        request: Request,
    ) {
        self.attempt(cx, peer).step = Step::Queued(request);
        let line = match Line::of(cx, peer, request) {
            Line::Probes if is_stray(cx, ops, peer) => Line::StrayProbes,
            line => line,
        };
        self.lines[line as usize].push_back(peer);
        cx.schedule.push_slots();
    }

    pub fn len(&self, line: Line) -> usize {
        self.lines[line as usize].len()
    }

    /// The first peer in the line, with its request if that still waits there.
    pub fn front<T: Transports>(
        &self,
        cx: &Context<T>,
        line: Line,
    ) -> Option<(PeerId, Option<Request>)> {
        let peer = *self.lines[line as usize].front()?;
        let request = match self.step(peer) {
            Step::Queued(request) if cx.streams[peer].conn.is_none() => Some(request),
            _ => None,
        };
        let is_in_line = |request: &Request| Line::of(cx, peer, *request).slot() == line.slot();
        Some((peer, request.filter(is_in_line)))
    }

    pub fn pop(&mut self, line: Line) {
        self.lines[line as usize].pop_front();
    }

    pub fn pause_until<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        request: Request,
        at: Instant,
    ) {
        self.attempt(cx, peer).step = Step::PausedUntil(request, at);
        cx.schedule.set_timer(at, Timer::Connect(peer));
    }

    /// Tries again after a random, growing time.
    pub fn retry<T: Transports>(&mut self, cx: &mut Context<T>, peer: PeerId, request: Request) {
        let jitter = cx.rng.u64(128..256) as u32;
        let wait = self.attempt(cx, peer).back_off(request, jitter);
        self.pause_until(cx, peer, request, cx.now() + wait);
    }

    pub fn forget(&mut self, freed: &Freed) {
        for line in &mut self.lines {
            freed.remove_from(line);
        }
        self.attempts.retain(|peer, _| !freed.peers.contains(peer));
        self.attempts.shrink_to(64);
    }
}
