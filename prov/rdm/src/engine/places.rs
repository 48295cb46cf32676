//! Bare names: which endpoint listens at a socket address, and whether that is still certain.
//!
//! Operations on a bare record go to its occupant. Once the occupant may have been replaced, the record is vacated,
//! and they wait in it until a probe or the occupant's own traffic shows who is there. So nothing that is posted
//! after a server has ended is lost with it, and nothing that it may have seen goes to its successor.

use std::net::SocketAddr;

use hashbrown::{HashMap, HashSet};

use super::Engine;
use super::state::*;
use crate::link::{Kind, Links};
use crate::name::Name;
use crate::op::PeerId;

/// The latest endpoint that was known to listen at a place.
#[derive(Clone, Copy)]
struct Tenant {
    peer: PeerId,
    /// Its end has been reported, so operations now wait for a successor.
    ended: bool,
}

/// It stays empty in a program that uses only whole names.
#[derive(Default)]
pub struct Places {
    bare: HashMap<SocketAddr, PeerId>,
    /// `None` until the first bare name is held.
    tenants: Option<HashMap<SocketAddr, Tenant>>,
    /// Where probes found a peer although its name does not say so, as behind a port forward, and by which link.
    unlisted: HashMap<PeerId, Vec<(SocketAddr, Kind)>>,
    /// Tenants whose bare records are vacant.
    doubted: HashSet<PeerId>,
    /// Vacant bare records whose servers the caller knows to have started.
    started: HashSet<PeerId>,
}

impl<L: Links> Engine<L> {
    /// The record that operations on `id` go to.
    #[inline]
    pub fn resolve(&self, id: PeerId) -> PeerId {
        if self.places.bare.is_empty() || id == PeerId::ANY {
            return id;
        }
        Some(self.peer(id).occupant)
            .filter(|occupant| *occupant != PeerId::ANY)
            .unwrap_or(id)
    }

    /// Where the peer listens. Another host's loopback address is not ours.
    fn places_of(&self, id: PeerId) -> impl Iterator<Item = SocketAddr> {
        let name = &self.peer(id).name;
        let listed = name
            .places()
            .filter(|place| !place.ip().is_loopback() || name.host == self.name().host);
        listed.chain(
            self.places
                .unlisted
                .get(&id)
                .into_iter()
                .flatten()
                .map(|(place, _)| *place),
        )
    }

    fn tenant(&self, place: SocketAddr) -> Option<Tenant> {
        self.places.tenants.as_ref()?.get(&place).copied()
    }

    /// Whoever was last known at a bare record's place.
    pub(super) fn last_occupant(&self, bare: PeerId) -> Option<PeerId> {
        let name = Some(&self.peer(bare).name).filter(|name| name.is_bare())?;
        self.tenant(name.target()).map(|tenant| tenant.peer)
    }

    /// The bare records that lead to the peer, or did until they were vacated.
    pub(super) fn bare_records(&self, id: PeerId) -> impl Iterator<Item = PeerId> {
        let places = (!self.places.bare.is_empty())
            .then(|| self.places_of(id))
            .into_iter()
            .flatten();
        let rented =
            places.filter(move |place| self.tenant(*place).is_some_and(|tenant| tenant.peer == id));
        rented.filter_map(|place| self.places.bare.get(&place).copied())
    }

    pub(super) fn bare_peer(&mut self, name: &Name) -> PeerId {
        let place = name.target();
        if let Some(id) = self.places.bare.get(&place) {
            return *id;
        }
        if self.places.tenants.is_none() {
            self.index_tenants();
        }
        let id = self.add_peer(*name);
        self.places.bare.insert(place, id);
        let own = self.config.name;
        if own.places().any(|own| own == place) {
            self.introduce(&own);
        } else if let Some(tenant) = self.tenant(place) {
            if self.is_present(tenant.peer) {
                self.identify(id, tenant.peer);
            } else {
                self.places.doubted.insert(tenant.peer);
            }
        }
        id
    }

    fn index_tenants(&mut self) {
        let mut named: Vec<_> = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.name.port != 0)
            .collect();
        named
            .sort_by_key(|(_, peer)| (peer.dead.is_none(), peer.conn != NO_CONN, peer.usage.stamp));
        let tenancies = named.into_iter().flat_map(|(id, peer)| {
            let tenant = Tenant {
                peer: PeerId(id as u32),
                ended: peer.dead.is_some(),
            };
            self.places_of(tenant.peer)
                .map(move |place| (place, tenant))
        });
        self.places.tenants = Some(tenancies.collect());
    }

    /// Whether the peer's end would have shown by now, or it has been in use since the last sweep.
    fn is_present(&self, id: PeerId) -> bool {
        let peer = self.peer(id);
        let in_use = peer.usage.stamp > self.swept && peer.dead.is_none();
        let own = peer.name.id() == self.name().id();
        own || !self.leaving.contains(&id)
            && (in_use || self.conn_of(id).is_some_and(|(_, conn)| conn.carries()))
    }

    /// The peer has just told us its name, so it is the one at its places now.
    pub(super) fn introduce(&mut self, name: &Name) -> PeerId {
        let id = self.named_peer(name);
        if self.places.tenants.is_some() {
            self.move_in(id);
        }
        id
    }

    /// A probe of a bare record has been answered over the link `kind`.
    pub(super) fn on_found(&mut self, bare: PeerId, name: &Name, kind: Kind) {
        let (id, place) = (self.named_peer(name), self.peer(bare).name.target());
        if !self.places_of(id).any(|other| other == place) {
            self.places
                .unlisted
                .entry(id)
                .or_default()
                .push((place, kind));
        }
        self.move_in(id);
    }

    /// A datagram has come from the peer, so it has not been replaced.
    pub(super) fn confirm(&mut self, id: PeerId) {
        if !self.places.doubted.is_empty() && self.places.doubted.remove(&id) {
            for bare in self.bare_records(id).collect::<Vec<_>>() {
                self.identify(bare, id);
            }
        }
    }

    fn move_in(&mut self, id: PeerId) {
        for place in self.places_of(id).collect::<Vec<_>>() {
            self.places.tenants.get_or_insert_default().insert(
                place,
                Tenant {
                    peer: id,
                    ended: false,
                },
            );
            if let Some(bare) = self.places.bare.get(&place) {
                self.identify(*bare, id);
            }
        }
        self.places.doubted.remove(&id);
    }

    /// Hands what waited on a bare name to the endpoint that was found there.
    fn identify(&mut self, bare: PeerId, occupant: PeerId) {
        if std::mem::replace(&mut self.peer_mut(bare).occupant, occupant) == occupant {
            return;
        }
        self.places.started.remove(&bare);
        if self.peer(bare).conn == NO_CONN {
            self.stop_dialling(bare);
        }
        let work = self.work(bare);
        let (deferred, injected) = (
            std::mem::take(&mut work.deferred),
            std::mem::take(&mut work.injected),
        );
        let work = self.work(occupant);
        work.deferred.extend(deferred);
        work.injected += injected;
        self.mark(bare);
        self.mark(occupant);
        self.redirect_receives(bare);
    }

    /// Makes the bare names that lead to the peer look for their occupant again.
    pub(super) fn vacate(&mut self, id: PeerId) {
        for bare in self.bare_records(id).collect::<Vec<_>>() {
            self.peer_mut(bare).occupant = PeerId::ANY;
            self.places.doubted.insert(id);
        }
    }

    /// Vacates the records whose occupants could have ended unnoticed.
    pub(super) fn vacate_quiet(&mut self) {
        let occupants = self
            .places
            .bare
            .values()
            .map(|bare| self.peer(*bare).occupant);
        let quiet: Vec<_> = occupants
            .filter(|id| *id != PeerId::ANY && !self.is_present(*id))
            .collect();
        for id in quiet {
            self.vacate(id);
        }
    }

    /// Tells the engine that the peer has started, so that what is posted next does not wait for a server at its place.
    pub fn assume_started(&mut self, id: PeerId) {
        if self.peer(self.resolve(id)).name.is_bare() {
            self.places.started.insert(id);
        }
    }

    /// Whether a refusal at a bare record's place is the first news of its occupant's end. If not, a server may be
    /// about to start there.
    pub(super) fn expects_occupant(&self, bare: PeerId) -> bool {
        self.places.started.contains(&bare)
            || self
                .tenant(self.peer(bare).name.target())
                .is_some_and(|tenant| !tenant.ended)
    }

    /// The caller has been told that the peer, or a bare record's occupant, is gone.
    pub(super) fn move_out(&mut self, id: PeerId) {
        let (peer, places) = match self.last_occupant(id) {
            Some(occupant) => (occupant, vec![self.peer(id).name.target()]),
            None => (id, self.places_of(id).collect()),
        };
        self.vacate(id);
        self.places.started.remove(&id);
        for place in places {
            // What waits in the bare record was posted before this verdict, and gets its own from a probe.
            if self
                .places
                .bare
                .get(&place)
                .is_some_and(|bare| *bare != id && self.is_waited_on(*bare))
            {
                continue;
            }
            let tenant = self
                .places
                .tenants
                .as_mut()
                .and_then(|tenants| tenants.get_mut(&place));
            if let Some(tenant) = tenant.filter(|tenant| tenant.peer == peer) {
                tenant.ended = true;
            }
        }
    }

    fn is_waited_on(&self, bare: PeerId) -> bool {
        let mut receives = self.inboxes.iter().flat_map(|inbox| inbox.posted.iter());
        self.peer(bare)
            .work
            .as_ref()
            .is_some_and(|work| !work.deferred.is_empty())
            || receives.any(|receive| receive.filter.source == bare)
    }

    /// Removes a record that is about to be freed.
    pub(super) fn forget_places(&mut self, id: PeerId) {
        let name = self.peer(id).name;
        if name.is_bare() {
            self.places.bare.remove(&name.target());
            self.places.started.remove(&id);
            return;
        }
        self.vacate(id);
        for place in self.places_of(id).collect::<Vec<_>>() {
            if self.tenant(place).is_some_and(|tenant| tenant.peer == id) {
                self.places.tenants.get_or_insert_default().remove(&place);
            }
        }
        self.places.unlisted.remove(&id);
        self.places.doubted.remove(&id);
    }

    /// The name to dial. A peer that tcp has reached at another address than its own is dialled there again.
    pub(super) fn address_of(&self, id: PeerId, kind: Kind) -> Name {
        let (name, mut found) = (
            self.peer(id).name,
            self.places.unlisted.get(&id).into_iter().flatten(),
        );
        let forward = found.rfind(|(_, by)| kind == Kind::Tcp && *by == kind);
        forward.map_or(name, |(place, _)| {
            Name::new(name.id(), place.ip(), place.port())
        })
    }
}
