//! Deadlines, and the slow sweep that looks for dead peers.

use std::cmp::Reverse;

use hashbrown::HashSet;

use super::Engine;
use super::state::*;
use crate::hello::Verb;
use crate::link::{ConnId, Links};
use crate::op::PeerId;
use crate::{SECOND, Time};

pub const SWEEP: Time = SECOND;
/// How many quiet peers one sweep asks after.
const CHECKS: usize = 64;

/// A timer is never cancelled: whoever it names checks its own deadline.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Conn(ConnId),
    Dial(PeerId),
    Datagrams(PeerId),
    Slots,
    Sweep,
}

impl<L: Links> Engine<L> {
    pub(super) fn set_timer(&mut self, at: Time, timer: Timer) {
        self.timers.push(Reverse((at, timer)));
    }

    /// When [`service`](Self::service) is next due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.timers.peek().map_or(Time::MAX, |Reverse((at, _))| *at)
    }

    pub(super) fn run_timers(&mut self) {
        let now = self.links.now();
        while self.next_deadline() <= now
            && let Some(Reverse((_, timer))) = self.timers.pop()
        {
            match timer {
                Timer::Conn(number) => match self.conns.get(number as usize).filter(|conn| conn.deadline <= now) {
                    Some(conn) if matches!(conn.state, State::Dialling | State::Probing) => {
                        self.on_dial_overdue(number)
                    }
                    Some(_) => self.disconnect(number),
                    None => {}
                },
                Timer::Dial(id) => self.resume_dial(id, now),
                Timer::Datagrams(id) => self.on_datagram_timer(id, now),
                Timer::Slots => self.unsettled = true,
                Timer::Sweep => {
                    self.sweep();
                    self.set_timer(now + SWEEP, Timer::Sweep);
                }
            }
        }
    }

    /// Asks after quiet peers that something waits on, and frees the records of those that are gone.
    fn sweep(&mut self) {
        let receives = self.inboxes.iter().flat_map(|inbox| inbox.posted.iter()).map(|receive| receive.filter.source);
        let mut awaited: Vec<PeerId> = receives.filter(|id| *id != PeerId::ANY).collect();
        awaited.extend(self.peers.iter().filter(|(_, peer)| peer.busy).map(|(id, _)| PeerId(id as u32)));
        // A sender that is refused for lack of room leaves no other trace.
        awaited.extend(self.conns.iter().filter(|(_, conn)| conn.pipe.is_half_full()).map(|(_, conn)| conn.peer));
        awaited.sort_unstable();
        awaited.dedup();
        self.forget_unwanted(&awaited);

        let (swept, own) = (std::mem::replace(&mut self.swept, self.cache.clock()), self.name().id());
        // A released peer that lives is asked less and less often.
        let released = self.unwanted.iter().filter(|id| {
            let peer = &self.peers[id.0 as usize];
            peer.conn == NO_CONN && self.rng.u8(..) <= u8::MAX >> (peer.checks / 3).min(7)
        });
        awaited.extend(released);
        awaited.retain(|id| {
            let peer = &mut self.peers[id.0 as usize];
            peer.quiet_sweeps = if peer.usage.stamp > swept { 0 } else { peer.quiet_sweeps.saturating_add(1) };
            peer.quiet_sweeps > 0 && peer.dead.is_none() && peer.name.id() != own
        });
        self.rng.shuffle(&mut awaited);
        for id in awaited.into_iter().take(CHECKS.saturating_sub(self.probes.len())) {
            self.check(id);
        }
    }

    fn check(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        peer.checks = peer.checks.saturating_add(1);
        let quiet_sweeps = peer.quiet_sweeps;
        match self.conn_of(id) {
            Some((number, conn)) if conn.state == State::Open => self.links.check(number, conn.route.kind),
            Some(_) => {}
            // A ping is much cheaper than a probe, but only a probe can tell dead from stopped.
            None if quiet_sweeps < 3 && self.datagram_limit(id).is_some() => {
                self.work(id).datagrams().ping_due = true;
                self.mark(id);
            }
            None => self.want(id, Verb::Probe),
        }
    }

    fn forget_unwanted(&mut self, awaited: &[PeerId]) {
        let mut unwanted = std::mem::take(&mut self.unwanted);
        unwanted.sort_unstable();
        unwanted.dedup();
        unwanted.retain(|id| self.peer(*id).holds == 0);
        let gone = |peer: &Peer| (peer.dead.is_some() || peer.name.is_bare()) && peer.conn == NO_CONN;
        if unwanted.iter().any(|id| gone(self.peer(*id))) {
            let stored = self.inboxes.iter_mut().flat_map(|inbox| inbox.unexpected.iter_mut());
            let mut named: HashSet<PeerId> =
                stored.chain(self.claimed.values_mut()).map(|message| message.source).collect();
            named.extend(self.completions.iter().map(|completion| completion.source));
            named.extend(awaited);
            unwanted.retain(|id| {
                let free = gone(self.peer(*id)) && !named.contains(id);
                if free {
                    self.forget(*id);
                }
                !free
            });
        }
        self.unwanted = unwanted;
    }
}
