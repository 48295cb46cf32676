//! Finding, naming and describing peer records.

use std::hash::BuildHasher;
use std::net::Ipv4Addr;

use foldhash::fast::FixedState;
use hashbrown::HashSet;

use super::Engine;
use super::state::*;
use crate::link::{ConnId, Kind, Links};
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

    /// The record for `name`, which stays valid until a [`release`](Self::release) with the same alias.
    pub fn hold(&mut self, name: &Name, alias: u32) -> PeerId {
        let id = if name.is_bare() {
            self.bare_peer(name)
        } else {
            self.named_peer(name)
        };
        let peer = self.peer_mut(id);
        peer.holds += 1;
        peer.alias = peer.alias.min(alias);
        id
    }

    pub fn release(&mut self, id: PeerId, alias: u32) {
        let peer = self.peer_mut(id);
        peer.holds -= 1;
        if peer.alias == alias {
            peer.alias = NO_ALIAS;
        }
        if peer.holds == 0 {
            self.unwanted.push(id);
        }
    }

    pub fn knows(&self, name: &Name) -> bool {
        self.find(name.id()).is_some()
    }

    /// The name of a completion's source, and an alias under which it is held, if one is known.
    pub fn identity(&self, id: PeerId) -> Option<(&Name, Option<u32>)> {
        let peer = self.peers.get(id.0 as usize)?;
        let alias = |id: PeerId| Some(self.peer(id).alias).filter(|alias| *alias != NO_ALIAS);
        Some((
            &peer.name,
            alias(id).or_else(|| self.bare_records(id).find_map(alias)),
        ))
    }

    pub(super) fn find(&self, incarnation: u64) -> Option<PeerId> {
        self.by_incarnation
            .find(hash(incarnation), |id| {
                self.peers[*id as usize].name.id() == incarnation
            })
            .map(|id| PeerId(*id))
    }

    pub(super) fn add_peer(&mut self, name: Name) -> PeerId {
        // Doubling would make a peer cost up to twice its record.
        if self.peers.len() == self.peers.capacity() {
            self.peers.reserve_exact(self.peers.len() / 4 + 4);
        }
        PeerId(self.peers.insert(Peer::new(name)) as u32)
    }

    /// The record for an incarnation whose name may still be unknown.
    pub(super) fn peer_for(&mut self, incarnation: u64) -> PeerId {
        self.find(incarnation).unwrap_or_else(|| {
            let id = self
                .add_peer(Name::new(incarnation, Ipv4Addr::UNSPECIFIED.into(), 0))
                .0;
            self.by_incarnation
                .insert_unique(hash(incarnation), id, |id| {
                    hash(self.peers[*id as usize].name.id())
                });
            self.unwanted.push(PeerId(id));
            PeerId(id)
        })
    }

    pub(super) fn named_peer(&mut self, name: &Name) -> PeerId {
        let id = self.peer_for(name.id());
        self.peer_mut(id).name = *name;
        id
    }

    /// Notes that the peer has nothing in flight, and frees the queues of the one that has rested longest.
    pub(super) fn rest(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        peer.busy = false;
        if peer
            .work
            .as_mut()
            .is_none_or(|work| std::mem::replace(&mut work.resting, true))
        {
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

    /// Frees records that nothing refers to any more.
    pub(super) fn forget(&mut self, freed: &HashSet<PeerId>) {
        let lines = [
            &mut self.dials,
            &mut self.probes,
            &mut self.stray_probes,
            &mut self.free_dials,
        ];
        for list in lines
            .into_iter()
            .chain([&mut self.dirty, &mut self.resting])
        {
            list.retain(|id| !freed.contains(id));
            list.shrink_to(64);
        }
        self.throttled.retain(|id| !freed.contains(id));
        // The highest goes first, so that new records fill the table from its start and its end can be given back.
        let mut freed: Vec<_> = freed.iter().copied().collect();
        freed.sort_unstable_by(|a, b| b.cmp(a));
        for id in freed {
            self.forget_places(id);
            self.leaving.remove(&id);
            self.unverified.remove(&id);
            let name = self.peers.remove(id.0 as usize).name;
            if let Ok(entry) = self
                .by_incarnation
                .find_entry(hash(name.id()), |other| *other == id.0)
            {
                entry.remove();
            }
            if !name.is_bare() && name.port != 0 {
                if self.forgotten.len() == FORGOTTEN {
                    self.forgotten.pop_front();
                }
                self.forgotten.push_back(name.id());
            }
        }
        if self.peers.len() < self.peers.capacity() / 4 {
            self.peers.shrink_to_fit();
            self.by_incarnation
                .shrink_to_fit(|id| hash(self.peers[*id as usize].name.id()));
            self.leaving.shrink_to_fit();
            self.unverified.shrink_to_fit();
        }
    }

    /// The engine's part of a report.
    pub fn report(&self) -> Report {
        let mut receives = hashbrown::HashMap::<PeerId, usize>::new();
        for receive in self.inboxes.iter().flat_map(|inbox| inbox.posted.iter()) {
            *receives.entry(receive.filter.source).or_default() += 1;
        }
        let line = |(id, peer): (usize, &Peer)| {
            let conn = self
                .conns
                .get(peer.conn as usize)
                .filter(|conn| conn.carries());
            let count = |count: fn(&Work) -> usize| peer.work.as_deref().map_or(0, count);
            let waiting = [
                (
                    receives.get(&PeerId(id as u32)).copied().unwrap_or(0),
                    "receives posted",
                ),
                (
                    count(|work| work.queue.len() + work.deferred.len()),
                    "operations queued",
                ),
                (
                    count(|work| work.ops) + conn.map_or(0, |conn| conn.shorts.len()),
                    "transfers to be matched or answered",
                ),
                (count(|work| work.held.len()), "bytes unacknowledged"),
                (
                    count(|work| usize::from(work.dial.step != Step::Idle)),
                    "dial unanswered",
                ),
            ];
            let waiting = waiting
                .iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, what)| format!("{count} {what}"));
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
            unexpected_messages: self
                .inboxes
                .iter()
                .map(|inbox| inbox.unexpected.len())
                .sum(),
            links: self.stats.by_label(),
            events: self.stats.events,
            peers: self.peers.iter().map(line).collect(),
            ..Report::default()
        }
    }

    /// The link of the connection that carries the peer's stream.
    pub fn carrier(&self, id: PeerId) -> Option<Kind> {
        self.conn_of(self.resolve(id))
            .filter(|(_, conn)| conn.carries())
            .map(|(_, conn)| conn.route.kind)
    }

    /// Whether the peer has an open connection.
    pub fn is_connected(&self, id: PeerId) -> bool {
        self.conn_of(id)
            .is_some_and(|(_, conn)| conn.state == State::Open)
    }
}
