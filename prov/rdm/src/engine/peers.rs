//! Finding, naming and describing peer records.

use std::hash::BuildHasher;
use std::net::Ipv4Addr;

use foldhash::fast::FixedState;

use super::Engine;
use super::state::*;
use crate::link::{ConnId, Links};
use crate::name::Name;
use crate::op::PeerId;
use crate::stats::{FORMAT, PeerLine, Report};

/// How many idle peers keep their queues allocated.
const RESTING: usize = 16;
const FORGOTTEN: usize = 1024;

fn hash(incarnation: u64) -> u64 {
    FixedState::default().hash_one(incarnation)
}

impl Peer {
    fn new(name: Name) -> Peer {
        Peer {
            name,
            acked: 0,
            consumed: 0,
            usage: Default::default(),
            bytes_sent: 0,
            work: None,
            conn: NO_CONN,
            number: 0,
            alias: NO_ALIAS,
            occupant: PeerId::ANY,
            holds: 0,
            epoch: 0,
            route: 0,
            route_proven: false,
            dead: None,
            busy: false,
            dirty: false,
            wants_announcements: false,
            knows_us: false,
            deaf: false,
            quiet_sweeps: 0,
            checks: 0,
        }
    }

    #[inline]
    pub fn work(&mut self) -> &mut Work {
        self.busy = true;
        self.work.get_or_insert_default()
    }
}

impl<L: Links> Engine<L> {
    #[inline]
    pub(super) fn peer(&self, id: PeerId) -> &Peer {
        &self.peers[id.0 as usize]
    }

    #[inline]
    pub(super) fn peer_mut(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.0 as usize]
    }

    #[inline]
    pub(super) fn work(&mut self, id: PeerId) -> &mut Work {
        self.peer_mut(id).work()
    }

    #[inline]
    pub(super) fn conn_of(&self, id: PeerId) -> Option<(ConnId, &Conn)> {
        let conn = self.peer(id).conn;
        Some((conn, self.conns.get(conn as usize)?))
    }

    /// Has the peer pumped before the next poll returns.
    pub(super) fn mark(&mut self, id: PeerId) {
        if !std::mem::replace(&mut self.peer_mut(id).dirty, true) {
            self.dirty.push_back(id);
        }
    }

    /// The record for `name`, which stays valid until a matching [`release`](Self::release).
    pub fn hold(&mut self, name: &Name, alias: u32) -> PeerId {
        let id = if name.is_bare() { self.bare_peer(name) } else { self.named_peer(name) };
        let peer = self.peer_mut(id);
        peer.holds += 1;
        peer.alias = alias;
        id
    }

    pub fn release(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        peer.holds -= 1;
        if peer.holds == 0 {
            peer.alias = NO_ALIAS;
            self.unwanted.push(id);
        }
    }

    pub fn knows(&self, name: &Name) -> bool {
        self.find(name.id()).is_some()
    }

    /// The name of a completion's source, and the alias under which it is held.
    pub fn identity(&self, id: PeerId) -> Option<(&Name, Option<u32>)> {
        let peer = self.peers.get(id.0 as usize)?;
        let by_place = || self.by_place.values().map(|bare| self.peer(*bare)).find(|bare| bare.occupant == id);
        let holder = Some(peer).filter(|peer| peer.alias != NO_ALIAS).or_else(by_place);
        Some((&peer.name, holder.map(|holder| holder.alias).filter(|alias| *alias != NO_ALIAS)))
    }

    pub(super) fn find(&self, incarnation: u64) -> Option<PeerId> {
        self.by_incarnation
            .find(hash(incarnation), |id| self.peers[*id as usize].name.id() == incarnation)
            .map(|id| PeerId(*id))
    }

    fn add_peer(&mut self, name: Name) -> PeerId {
        // Doubling would make a peer cost up to twice its record.
        if self.peers.len() == self.peers.capacity() {
            self.peers.reserve_exact(self.peers.len() / 4 + 4);
        }
        PeerId(self.peers.insert(Peer::new(name)) as u32)
    }

    /// The record for an incarnation whose name may still be unknown.
    pub(super) fn peer_for(&mut self, incarnation: u64) -> PeerId {
        self.find(incarnation).unwrap_or_else(|| {
            let id = self.add_peer(Name::new(incarnation, Ipv4Addr::UNSPECIFIED.into(), 0)).0;
            self.by_incarnation.insert_unique(hash(incarnation), id, |id| hash(self.peers[*id as usize].name.id()));
            PeerId(id)
        })
    }

    pub(super) fn named_peer(&mut self, name: &Name) -> PeerId {
        let id = self.peer_for(name.id());
        self.peer_mut(id).name = *name;
        id
    }

    /// The peer has just told us its name, so it is the one at its places now.
    pub(super) fn introduce(&mut self, name: &Name) -> PeerId {
        let id = self.named_peer(name);
        if !self.by_place.is_empty() {
            for place in name.places() {
                if let Some(bare) = self.by_place.get(&place) {
                    self.identify(*bare, id);
                }
            }
        }
        id
    }

    fn bare_peer(&mut self, name: &Name) -> PeerId {
        let place = name.place();
        if let Some(id) = self.by_place.get(&place) {
            return *id;
        }
        let id = self.add_peer(*name);
        self.by_place.insert(place, id);
        let own = self.config.name;
        let occupant = if own.places().any(|own| own == place) {
            Some(self.named_peer(&own))
        } else {
            // Its messages may be waiting here even if it has exited.
            let waiting = self.inboxes.iter_mut().flat_map(|inbox| inbox.unexpected.iter_mut());
            let there = |source: &PeerId| self.peers[source.0 as usize].name.places().any(|other| other == place);
            waiting.map(|message| message.source).find(there)
        };
        self.peer_mut(id).occupant = occupant.unwrap_or(PeerId::ANY);
        id
    }

    /// The record that operations on `id` go to.
    #[inline]
    pub(super) fn resolve(&self, id: PeerId) -> PeerId {
        if self.by_place.is_empty() || id == PeerId::ANY {
            return id;
        }
        Some(self.peer(id).occupant).filter(|occupant| *occupant != PeerId::ANY).unwrap_or(id)
    }

    /// Hands what waited on a bare name to the endpoint that was found there.
    pub(super) fn identify(&mut self, bare: PeerId, occupant: PeerId) {
        if std::mem::replace(&mut self.peer_mut(bare).occupant, occupant) == occupant {
            return;
        }
        let work = self.work(bare);
        let (deferred, injected) = (std::mem::take(&mut work.deferred), std::mem::take(&mut work.injected));
        let work = self.work(occupant);
        work.deferred.extend(deferred);
        work.injected += injected;
        self.mark(bare);
        self.mark(occupant);
        self.redirect_receives(bare);
    }

    /// Notes that the peer has nothing in flight, and frees the queues of the one that has rested longest.
    pub(super) fn rest(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        peer.busy = false;
        if peer.work.as_mut().is_none_or(|work| std::mem::replace(&mut work.resting, true)) {
            return;
        }
        self.resting.push_back(id);
        if self.resting.len() > RESTING
            && let Some(oldest) = self.resting.pop_front()
        {
            let peer = self.peer_mut(oldest);
            match &mut peer.work {
                Some(work) if peer.busy => work.resting = false,
                work => *work = None,
            }
        }
    }

    /// Makes the bare names that lead to the peer look for their occupant again.
    pub(super) fn vacate(&mut self, id: PeerId) {
        for bare in self.by_place.values() {
            if let Some(bare) = self.peers.get_mut(bare.0 as usize).filter(|bare| bare.occupant == id) {
                bare.occupant = PeerId::ANY;
            }
        }
    }

    /// Frees a record that nothing refers to any more.
    pub(super) fn forget(&mut self, id: PeerId) {
        let name = self.peers.remove(id.0 as usize).name;
        for list in [&mut self.dirty, &mut self.resting, &mut self.dials, &mut self.probes, &mut self.free_dials] {
            list.retain(|other| *other != id);
        }
        self.throttled.retain(|other| *other != id);
        self.vacate(id);
        if name.is_bare() {
            self.by_place.remove(&name.place());
        } else if let Ok(entry) = self.by_incarnation.find_entry(hash(name.id()), |other| *other == id.0) {
            entry.remove();
            if self.forgotten.len() == FORGOTTEN {
                self.forgotten.pop_front();
            }
            self.forgotten.push_back(name.id());
        }
    }

    /// The engine's part of a report.
    pub fn report(&self) -> Report {
        let mut receives = hashbrown::HashMap::<PeerId, usize>::new();
        for receive in self.inboxes.iter().flat_map(|inbox| inbox.posted.iter()) {
            *receives.entry(receive.filter.source).or_default() += 1;
        }
        let line = |(id, peer): (usize, &Peer)| {
            let conn = self.conns.get(peer.conn as usize).filter(|conn| conn.carries());
            let count = |count: fn(&Work) -> usize| peer.work.as_deref().map_or(0, count);
            let waiting = [
                (receives.get(&PeerId(id as u32)).copied().unwrap_or(0), "receives posted"),
                (count(|work| work.queue.len() + work.deferred.len()), "operations queued"),
                (
                    count(|work| work.ops) + conn.map_or(0, |conn| conn.shorts.len()),
                    "transfers to be matched or answered",
                ),
                (count(|work| work.held.len()), "bytes unacknowledged"),
                (count(|work| usize::from(work.dial.step != Step::Idle)), "dial unanswered"),
            ];
            let waiting = waiting.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
            PeerLine {
                name: peer.name.to_string(),
                bytes_sent: peer.bytes_sent,
                link: conn.map_or("", |conn| conn.route.kind.label()).into(),
                waiting: waiting.collect::<Vec<_>>().join(", "),
            }
        };
        Report {
            weft_stats: FORMAT,
            name: self.name().to_string(),
            max_conns: self.share.budget().cap(),
            peak_conns: self.share.budget().peak(),
            posted_receives: receives.values().sum(),
            unexpected_messages: self.inboxes.iter().map(|inbox| inbox.unexpected.len()).sum(),
            links: self.stats.by_label(),
            events: self.stats.events,
            peers: self.peers.iter().map(line).collect(),
            ..Report::default()
        }
    }

    /// Whether the peer has an open connection.
    pub fn is_connected(&self, id: PeerId) -> bool {
        self.conn_of(id).is_some_and(|(_, conn)| conn.state == State::Open)
    }
}
