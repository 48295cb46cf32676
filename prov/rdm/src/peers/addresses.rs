//! Unresolved addresses: which endpoint listens at a socket address, and whether that is still certain.
//!
//! An address has a peer record of its own, and operations on it go to the peer that it resolves to. Once that peer
//! may have been replaced, the address is unresolved again, and they wait in its record until a probe or the peer's
//! own traffic shows who is there. So nothing that is posted after a server has ended is lost with it, and nothing
//! that it may have seen goes to its successor.

use std::net::SocketAddr;

use hashbrown::{HashMap, HashSet};
use weft_transport::{Capabilities, Link, Name, Route};

use super::records::Peers;
use crate::keys::{Freed, PeerId, SideTable};

/// The latest endpoint that was known to listen at a socket address.
#[derive(Clone, Copy)]
struct Listener {
    peer: PeerId,
    /// Its end has been reported, so operations now wait for a successor.
    ended: bool,
}

/// The records of addresses that have just been resolved. What waits in them must move to their peers.
#[must_use]
#[derive(Default)]
pub struct Resolved(pub Vec<PeerId>);

/// It stays empty in a program that uses only whole names.
#[derive(Default)]
pub struct Addresses {
    /// This endpoint's [`Name::host`].
    host: u32,
    records: HashMap<SocketAddr, PeerId>,
    resolved: SideTable<PeerId, Option<PeerId>>,
    /// `None` until the first address is held.
    listeners: Option<HashMap<SocketAddr, Listener>>,
    /// Where probes found a peer although its name does not say so, as behind a port forward, and by which link.
    unlisted: HashMap<PeerId, Vec<(SocketAddr, Link)>>,
    /// Listeners whose addresses are unresolved.
    doubted: HashSet<PeerId>,
    /// Unresolved addresses whose servers the caller knows to have started.
    started: HashSet<PeerId>,
}

impl Addresses {
    pub fn new(own: &Name) -> Addresses {
        Addresses {
            host: own.host.get(),
            ..Addresses::default()
        }
    }

    /// The record that operations on `id` go to.
    #[inline(always)]
    pub fn resolve(&self, id: PeerId) -> PeerId {
        match self.resolved.get(id) {
            Some(Some(peer)) => *peer,
            _ => id,
        }
    }

    #[inline]
    pub fn has_doubts(&self) -> bool {
        !self.doubted.is_empty()
    }

    /// An index under which the caller holds the peer, by its name or by an address.
    #[inline]
    pub fn av_index(&self, peers: &Peers, id: PeerId) -> Option<u32> {
        let by_address = || {
            self.records_of(peers, id)
                .find_map(|record| peers[record].av_index())
        };
        peers.get(id)?.av_index().or_else(by_address)
    }

    /// Whether the caller holds the peer, by its name or by an address.
    pub fn is_held(&self, peers: &Peers, id: PeerId) -> bool {
        let is_held = |record: PeerId| peers[record].is_held();
        is_held(id) || self.records_of(peers, id).any(is_held)
    }

    /// Whether the caller knows the peer by an address.
    pub fn leads_to(&self, peers: &Peers, id: PeerId) -> bool {
        self.records_of(peers, id).next().is_some()
    }

    /// Where the peer listens. Another host's loopback address is not ours.
    fn places_of(&self, peers: &Peers, id: PeerId) -> impl Iterator<Item = SocketAddr> {
        let name = &peers[id].name;
        let is_ours = |place: &SocketAddr| !place.ip().is_loopback() || name.host == self.host;
        let unlisted = self.unlisted.get(&id).into_iter().flatten();
        let listed = name.places().filter(is_ours);
        listed.chain(unlisted.map(|(place, _)| *place))
    }

    fn listener(&self, place: SocketAddr) -> Option<Listener> {
        self.listeners.as_ref()?.get(&place).copied()
    }

    /// The places at which the peer is the latest listener.
    fn served_by(&self, peers: &Peers, id: PeerId) -> impl Iterator<Item = SocketAddr> {
        let places = self.listeners.is_some().then(|| self.places_of(peers, id));
        let is_served =
            move |place: &SocketAddr| self.listener(*place).is_some_and(|at| at.peer == id);
        places.into_iter().flatten().filter(is_served)
    }

    /// The records of the addresses that resolve to the peer, or last did.
    fn records_of(&self, peers: &Peers, id: PeerId) -> impl Iterator<Item = PeerId> {
        self.served_by(peers, id)
            .filter_map(|place| self.records.get(&place).copied())
    }

    /// Whoever was last known at an address.
    pub fn last_listener(&self, peers: &Peers, record: PeerId) -> Option<PeerId> {
        let name = Some(&peers[record].name).filter(|name| name.is_unresolved())?;
        self.listener(name.target()).map(|listener| listener.peer)
    }

    pub fn find(&self, address: &Name) -> Option<PeerId> {
        self.records.get(&address.target()).copied()
    }

    /// Makes the record of an address. Of the known peers that have listened there, `rank` puts the likeliest highest.
    pub fn add<R: Ord>(
        &mut self,
        peers: &mut Peers,
        address: &Name,
        rank: impl Fn(PeerId) -> R,
    ) -> PeerId {
        if self.listeners.is_none() {
            let named = peers.iter().filter(|(_, peer)| peer.name.port != 0);
            let mut named: Vec<_> = named.collect();
            named.sort_by_key(|(id, peer)| (peer.dead.is_none(), rank(*id)));
            let listeners = named.into_iter().flat_map(|(peer, record)| {
                let ended = record.dead.is_some();
                self.places_of(peers, peer)
                    .map(move |place| (place, Listener { peer, ended }))
            });
            self.listeners = Some(listeners.collect());
        }
        let record = peers.add(*address);
        self.records.insert(address.target(), record);
        record
    }

    /// The peer was the last listener at a new address, which its next datagram will resolve.
    pub fn await_confirmation(&mut self, peer: PeerId) {
        self.doubted.insert(peer);
    }

    /// The peer has just told us its name, so it is the one at its addresses now.
    pub fn on_introduced(&mut self, peers: &Peers, peer: PeerId) -> Resolved {
        if self.listeners.is_none() {
            return Resolved::default();
        }
        for place in self.places_of(peers, peer).collect::<Vec<_>>() {
            let listeners = self.listeners.get_or_insert_default();
            listeners.insert(place, Listener { peer, ended: false });
        }
        self.doubted.remove(&peer);
        self.resolve_to(peer, self.records_of(peers, peer).collect())
    }

    /// A probe of `place` has found the peer, over `link`. An introduction follows.
    pub fn on_found(&mut self, peers: &Peers, peer: PeerId, place: SocketAddr, link: Link) {
        if !self.places_of(peers, peer).any(|other| other == place) {
            self.unlisted.entry(peer).or_default().push((place, link));
        }
    }

    /// A datagram has come from the peer, so it has not been replaced.
    #[inline]
    pub fn confirm(&mut self, peers: &Peers, peer: PeerId) -> Resolved {
        if !self.doubted.remove(&peer) {
            return Resolved::default();
        }
        self.resolve_to(peer, self.records_of(peers, peer).collect())
    }

    pub fn resolve_to(&mut self, peer: PeerId, mut records: Vec<PeerId>) -> Resolved {
        records.retain(|record| self.resolved[*record].replace(peer) != Some(peer));
        for record in &records {
            self.started.remove(record);
        }
        Resolved(records)
    }

    /// Makes the addresses that resolve to the peer look for their listener again.
    pub fn doubt(&mut self, peers: &Peers, peer: PeerId) {
        for record in self.records_of(peers, peer).collect::<Vec<_>>() {
            self.resolved[record] = None;
            self.doubted.insert(peer);
        }
    }

    /// The peers that addresses resolve to.
    pub fn resolved_peers(&self) -> impl Iterator<Item = PeerId> {
        let records = self.records.values();
        records.filter_map(|record| self.resolved[*record])
    }

    pub fn assume_started(&mut self, peers: &Peers, id: PeerId) {
        if peers[self.resolve(id)].name.is_unresolved() {
            self.started.insert(id);
        }
    }

    /// Whether a refusal at an address is the first news of its listener's end. If not, a server may be about to
    /// start there.
    pub fn expects_listener(&self, peers: &Peers, record: PeerId) -> bool {
        let listener = self.listener(peers[record].name.target());
        self.started.contains(&record) || listener.is_some_and(|listener| !listener.ended)
    }

    /// The caller has been told that the peer, or an address's listener, is gone.
    pub fn on_gone(&mut self, peers: &Peers, id: PeerId, is_waited_on: impl Fn(PeerId) -> bool) {
        let places = match self.last_listener(peers, id) {
            Some(_) => vec![peers[id].name.target()],
            None => self.served_by(peers, id).collect(),
        };
        self.doubt(peers, id);
        self.started.remove(&id);
        for place in places {
            // What waits in the address's record was posted before this verdict, and gets its own from a probe.
            let record = self.records.get(&place);
            if record.is_none_or(|record| *record == id || !is_waited_on(*record))
                && let Some(listener) = self.listeners.get_or_insert_default().get_mut(&place)
            {
                listener.ended = true;
            }
        }
    }

    /// The name to connect to. A peer that was reached through a forward is reached there again.
    pub fn name_by(&self, peers: &Peers, id: PeerId, route: Route) -> Name {
        let name = peers[id].name;
        let mut found = self.unlisted.get(&id).into_iter().flatten();
        let forward =
            found.rfind(|(_, link)| route.has(Capabilities::FORWARDED) && *link == route.link);
        forward.map_or(name, |(place, _)| {
            Name::new(name.id(), place.ip(), place.port())
        })
    }

    /// Frees the peers' records, once no address leads to them.
    pub fn forget(&mut self, peers: &mut Peers, ids: HashSet<PeerId>) -> Freed {
        for id in &ids {
            if peers[*id].name.is_unresolved() {
                self.records.remove(&peers[*id].name.target());
                self.started.remove(id);
                continue;
            }
            self.doubt(peers, *id);
            for place in self.served_by(peers, *id).collect::<Vec<_>>() {
                self.listeners.get_or_insert_default().remove(&place);
            }
            self.unlisted.remove(id);
            self.doubted.remove(id);
        }
        let freed = peers.forget(ids);
        self.resolved.forget(&freed);
        freed
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn an_address_follows_its_latest_listener_and_waits_while_in_doubt() {
        let name = |id| Name::new(id, Ipv4Addr::new(10, 0, 0, 1).into(), 99);
        let (mut peers, mut addresses) = (Peers::default(), Addresses::new(&name(9)));
        let record = addresses.add(&mut peers, &Name::unresolved(name(1).place()), |_| ());
        peers.hold(record, 4);
        assert!(!addresses.expects_listener(&peers, record));
        for id in [1, 2] {
            let server = peers.set_name(&name(id));
            assert_eq!(addresses.on_introduced(&peers, server).0, [record]);
            assert_eq!(addresses.av_index(&peers, server), Some(4));
            addresses.doubt(&peers, server);
            assert_eq!(addresses.resolve(record), record);
            assert_eq!(addresses.confirm(&peers, server).0, [record]);
            assert_eq!(addresses.resolve(record), server);
            assert!(addresses.expects_listener(&peers, record));
            addresses.on_gone(&peers, server, |_| false);
            assert!(!addresses.expects_listener(&peers, record));
        }
    }
}
