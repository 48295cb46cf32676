//! The slow sweep, which looks for dead peers and frees the records that nobody needs.

use hashbrown::HashSet;

use super::Engine;
use super::state::*;
use crate::hello::Verb;
use crate::link::Links;
use crate::name::Name;
use crate::op::PeerId;
use crate::{SECOND, Time};

pub const SWEEP: Time = SECOND;
/// How many quiet peers one sweep asks after, of those that something waits on.
const CHECKS: usize = 64;
/// The same of strays. A server's memory stays flat while no more clients than this leave in a second.
const STRAY_CHECKS: usize = 4096;

impl<L: Links> Engine<L> {
    /// Whether the caller holds the peer, under its own name or a bare one.
    fn is_held(&self, id: PeerId) -> bool {
        self.peer(id).holds > 0 || self.bare_records(id).any(|bare| self.peer(bare).holds > 0)
    }

    /// A stray is not held and has nothing in flight. It is asked after only so that its record can be freed.
    pub(super) fn is_stray(&self, id: PeerId) -> bool {
        !self.is_held(id) && self.peer(id).work.as_deref().is_none_or(Work::is_settled)
    }

    /// If a sweep is due at `now`: the peers that it may ask after because they are not held. Holding those that
    /// the caller knows spares them that.
    pub fn unheld(&self, now: Time) -> Vec<Name> {
        let unheld = self
            .unwanted
            .iter()
            .filter(|_| now >= self.sweep_at)
            .filter(|id| !self.is_held(**id));
        unheld
            .map(|id| self.peer(*id).name)
            .filter(|name| !name.is_bare())
            .collect()
    }

    pub(super) fn sweep(&mut self) {
        let receives = self
            .inboxes
            .iter()
            .flat_map(|inbox| inbox.posted.iter())
            .map(|receive| receive.filter.source);
        let mut awaited: Vec<PeerId> = receives.filter(|id| *id != PeerId::ANY).collect();
        let busy = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.busy)
            .map(|(id, _)| PeerId(id as u32));
        awaited.extend(busy.filter(|id| !self.is_stray(*id)));
        // A sender that is refused for lack of room leaves no other trace.
        awaited.extend(
            self.conns
                .iter()
                .filter(|(_, conn)| conn.pipe.is_half_full())
                .map(|(_, conn)| conn.peer),
        );
        awaited.sort_unstable();
        awaited.dedup();
        self.vacate_quiet();
        self.forget_unwanted(&awaited);
        self.review_slots();

        let mut strays = self.unwanted.clone();
        strays.retain(|id| {
            self.peer(*id).conn == NO_CONN
                && self.is_stray(*id)
                && awaited.binary_search(id).is_err()
        });
        // One that lives is asked less and less often.
        strays.retain(|id| {
            self.rng.u8(..) <= u8::MAX >> (self.peers[id.0 as usize].checks / 3).min(7)
        });
        self.check_quiet(awaited, CHECKS.saturating_sub(self.probes.len()));
        self.check_quiet(strays, STRAY_CHECKS.saturating_sub(self.stray_probes.len()));
        self.swept = self.cache.clock();
    }

    fn check_quiet(&mut self, mut peers: Vec<PeerId>, most: usize) {
        let own = self.name().id();
        peers.retain(|id| {
            let peer = &mut self.peers[id.0 as usize];
            peer.quiet_sweeps = if peer.usage.stamp > self.swept {
                0
            } else {
                peer.quiet_sweeps.saturating_add(1)
            };
            peer.quiet_sweeps > 0 && peer.dead.is_none() && peer.name.id() != own
        });
        self.rng.shuffle(&mut peers);
        for id in peers.into_iter().take(most) {
            self.check(id);
        }
    }

    fn check(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        peer.checks = peer.checks.saturating_add(1);
        let quiet_sweeps = peer.quiet_sweeps;
        match self.conn_of(id) {
            Some((number, conn)) if conn.state == State::Open => {
                self.links.check(number, conn.route.kind)
            }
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
        let mut unwanted = self.unwanted.clone();
        unwanted.sort_unstable();
        unwanted.dedup();
        unwanted.retain(|id| self.peer(*id).holds == 0);
        // One with no name has sent nothing yet, and loses nothing with its record.
        let gone = |engine: &Self, id: PeerId| {
            let peer = engine.peer(id);
            let ended = peer.dead.is_some() || engine.leaving.contains(&id) && engine.is_stray(id);
            (ended || peer.name.is_bare() || peer.name.port == 0) && peer.conn == NO_CONN
        };
        if unwanted.iter().any(|id| gone(self, *id)) {
            let stored = self
                .inboxes
                .iter_mut()
                .flat_map(|inbox| inbox.unexpected.iter_mut());
            let mut named: HashSet<PeerId> = stored
                .chain(self.claimed.values_mut())
                .map(|message| message.source)
                .collect();
            named.extend(self.completions.iter().map(|completion| completion.source));
            named.extend(awaited);
            named.extend(awaited.iter().filter_map(|id| self.last_occupant(*id)));
            let freed: HashSet<_> = unwanted
                .extract_if(.., |id| gone(self, *id) && !named.contains(id))
                .collect();
            self.forget(&freed);
        }
        self.unwanted = unwanted;
    }
}
