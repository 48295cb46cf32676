//! Handing out connection slots, and evicting to pay for them.

use std::collections::VecDeque;

use super::Engine;
use super::state::*;
use super::timers::Timer;
use crate::budget::Use;
use crate::hello::Verb;
use crate::link::{ConnId, Links};
use crate::op::PeerId;
use crate::{MILLISECOND, Time};

/// How long a new connection that has work is safe from eviction.
const QUANTUM: Time = 10 * MILLISECOND;
/// With datagrams: the heat that earns a free slot, about eight empty messages.
const MIN_HEAT: u64 = 512;
/// With datagrams: how many times hotter than the victim a peer must be to take its slot.
const MARGIN: u64 = 2;
/// With datagrams: how many of the endpoint's messages a connection outlasts, however cold it is.
const TENURE: u64 = 256;

impl<L: Links> Engine<L> {
    /// Serves the lines of dials and requests in turn, for as long as there are slots.
    pub(super) fn settle_slots(&mut self) {
        while std::mem::take(&mut self.unsettled) {
            while let Some(id) = self.free_dials.pop_front() {
                if self.awaited_slot(id) == Some(None) {
                    self.dial(id);
                }
            }
            // Whoever goes first gets a slot that has just come free, so neither line may always be first.
            let turns = if self.rng.bool() {
                [Use::Accepting, Use::Dialling]
            } else {
                [Use::Dialling, Use::Accepting]
            };
            for purpose in turns.into_iter().chain([Use::Probing]) {
                let served = if purpose == Use::Accepting {
                    self.serve_request()
                } else {
                    self.serve_dial(purpose)
                };
                self.unsettled |= served;
            }
            self.evict_excess();
        }
    }

    fn line(&mut self, purpose: Use) -> &mut VecDeque<PeerId> {
        match purpose {
            Use::Probing if self.probes.is_empty() => &mut self.stray_probes,
            Use::Probing => &mut self.probes,
            _ => &mut self.dials,
        }
    }

    fn serve_dial(&mut self, purpose: Use) -> bool {
        let Some(&id) = self.line(purpose).front() else {
            self.share.leave_line(purpose);
            return false;
        };
        let waits = self.awaited_slot(id) == Some(Some(purpose));
        let dial = self.peer(id).work.as_ref().map(|work| &work.dial);
        let stamp = dial
            .filter(|dial| dial.step == Step::Queued(Verb::Connect))
            .and_then(|dial| dial.stamp);
        if waits && !self.take_slot(purpose, stamp) {
            return false;
        }
        self.line(purpose).pop_front();
        if waits {
            self.dial(id);
        }
        true
    }

    fn serve_request(&mut self) -> bool {
        let Some(&(request, hello)) = self.requests.front() else {
            self.share.leave_line(Use::Accepting);
            return false;
        };
        if let Some(verb) = self.objection(&hello) {
            self.refuse(request, &hello, verb);
        } else {
            let id = self.peer_for(hello.from.get());
            if !self.take_slot(
                Use::Accepting,
                hello.is(Verb::Connect).then_some(self.peer(id).usage.stamp),
            ) {
                return false;
            }
            self.accept(request, &hello);
        }
        self.requests.pop_front();
        true
    }

    fn take_slot(&mut self, purpose: Use, stamp: Option<u64>) -> bool {
        if purpose == Use::Probing {
            return self.share.take(purpose);
        }
        if !self.config.overlap {
            if self.share.free() == 0
                && self.share.used(Use::Draining) == 0
                && self.cache.least_recent().is_some()
            {
                self.evict_one(stamp);
                return false;
            } else if self.share.used(Use::Draining) >= self.share.free().max(1) {
                return false;
            }
        }
        let needs_victim = self.share.free() == 0;
        if needs_victim {
            // An endpoint that has just become busy must not look cheaper than one that is still idle.
            self.share
                .raise_price(self.recent_messages() / (self.share.open() as u64 + 1));
        }
        let taken = self.share.take(purpose);
        if taken && needs_victim {
            self.newcomers.push_back(stamp);
        }
        taken
    }

    fn evict_excess(&mut self) {
        while self.share.must_evict() {
            if !self.evict_one(self.newcomers.front().copied().flatten()) {
                return;
            }
            self.newcomers.pop_front();
        }
        self.newcomers.clear();
    }

    /// Returns false, and sets a timer, if every connection is still in its quantum.
    fn evict_one(&mut self, newcomer: Option<u64>) -> bool {
        let now = self.links.now();
        let stamp = |number: ConnId| {
            let conn = &self.conns[number as usize];
            let peer = &self.peers[conn.peer.0 as usize];
            (now - conn.since >= QUANTUM || conn.rx_base.is_some() && !peer.busy)
                .then_some(peer.usage.stamp)
        };
        let Some(victim) = self.cache.victim(newcomer, stamp) else {
            if self.slots_timer <= now {
                self.slots_timer = now + QUANTUM / 8;
                self.set_timer(self.slots_timer, Timer::Slots);
            }
            return false;
        };
        self.stats.events.connections_evicted += 1;
        self.drain(victim);
        self.share.raise_price(self.price());
        let id = self.conns[victim as usize].peer;
        self.pump(id);
        true
    }

    /// What losing a slot would cost this endpoint: nothing if a connection has been idle since the last sweep, and
    /// otherwise its messages for each connection since then.
    fn price(&self) -> u64 {
        let oldest = self
            .cache
            .least_recent()
            .map(|number| self.peer(self.conns[number as usize].peer));
        if oldest.is_some_and(|peer| peer.usage.stamp <= self.swept && !peer.busy) {
            return 0;
        }
        self.recent_messages()
            .div_ceil(self.share.open().max(1) as u64)
    }

    fn recent_messages(&self) -> u64 {
        self.cache.clock() - self.swept
    }

    /// At each sweep: tells the process's other endpoints what our slots are worth, and lets a lowered cap rise.
    pub(super) fn review_slots(&mut self) {
        self.share.set_price(self.price());
        self.share.budget().recover(self.links.now());
    }

    /// The system refused a connection's resources. If giving up others can help, lowers the cap to do so.
    pub(super) fn make_room(&mut self) -> bool {
        let (open, cap) = (self.share.used(Use::Open), self.share.budget().cap());
        if open > 0 && open.saturating_sub(1).max(1) < cap {
            let first = self.share.budget().lower(open - 1, self.links.now());
            log::log!(
                if first {
                    log::Level::Error
                } else {
                    log::Level::Warn
                },
                "lowering the connection cap from {cap} to {} for now: the system refused the descriptors, queue pair \
                 or locked memory for another; raise ulimit -n and ulimit -l",
                self.share.budget().cap()
            );
        } else if open > 0 {
            self.evict_one(None);
        }
        open + self.share.used(Use::Draining) + self.share.used(Use::Accepting) > 0
    }

    /// Whether a slot is free that no queued dial will take.
    pub(super) fn has_spare_slot(&self) -> bool {
        self.share.free() > self.dials.len()
    }

    /// Whether a peer that datagrams reach has earned a connection at this end.
    pub(super) fn admits(&self, id: PeerId) -> bool {
        let heat = self.cache.heat(&self.peer(id).usage);
        if heat < MIN_HEAT || self.closing {
            return false;
        }
        if self.has_spare_slot() {
            return true;
        } else if !self.dials.is_empty() || !self.newcomers.is_empty() {
            return false;
        }
        let victim = self
            .cache
            .least_recent()
            .map(|number| &self.conns[number as usize]);
        let is_colder = |victim: &Conn| {
            self.cache.clock() - victim.opened >= TENURE
                && heat / MARGIN > self.cache.heat(&self.peer(victim.peer).usage)
        };
        victim.is_some_and(is_colder)
            || self.share.outbids(self.recent_messages() / MARGIN) && self.config.takes_others_slots
    }
}
