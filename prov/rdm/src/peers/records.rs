//! The table of peers: their names, the route to each, and whether they live.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::net::Ipv4Addr;
use std::ops::Index;

use foldhash::fast::FixedState;
use hashbrown::{HashSet, HashTable};
use slab::Slab;
use weft_transport::Name;

use crate::keys::{Freed, Key, PeerId};
use crate::op::Error;

const FORGOTTEN: usize = 1024;
const NO_INDEX: u32 = u32::MAX;

/// Only [`Peers`] changes it.
pub struct Peer {
    /// Has only the incarnation until the peer has introduced itself.
    pub name: Name,
    av_index: u32,
    holds: u32,
    pub dead: Option<Error>,
    /// Has said that it closes its endpoint, so its end will be no surprise.
    pub leaving: bool,
    /// Which of the transports' routes to connect by.
    pub route: u8,
    /// That route has worked, so a refusal there means that the peer is gone.
    pub route_proven: bool,
    /// Replies to probes and not to datagrams.
    pub unreachable_by_ud: bool,
}

const _: () = assert!(size_of::<Peer>() <= 80);

impl Peer {
    #[inline]
    pub fn av_index(&self) -> Option<u32> {
        Some(self.av_index).filter(|index| *index != NO_INDEX)
    }

    pub fn is_held(&self) -> bool {
        self.holds > 0
    }

    /// Whether its only connection broke before it had introduced itself. It will call again.
    pub fn is_nameless(&self) -> bool {
        !self.name.is_unresolved() && self.name.port == 0
    }
}

#[derive(Default)]
pub struct Peers {
    records: Slab<Peer>,
    by_incarnation: HashTable<PeerId>,
    /// Peers that the caller does not hold, or that are dead. Their records are freed once both are true.
    unwanted: Vec<PeerId>,
    /// The latest incarnations whose records were freed, so that a late datagram cannot revive one.
    forgotten: VecDeque<u64>,
}

fn hash(incarnation: u64) -> u64 {
    FixedState::default().hash_one(incarnation)
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, id: PeerId) -> &Peer {
        &self.records[id.index()]
    }
}

impl Peers {
    /// `None` for [`PeerId::ANY`].
    #[inline]
    pub fn get(&self, id: PeerId) -> Option<&Peer> {
        self.records.get(id.index())
    }

    fn edit(&mut self, id: PeerId) -> &mut Peer {
        &mut self.records[id.index()]
    }

    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &Peer)> {
        let records = self.records.iter();
        records.map(|(index, peer)| (PeerId::new(index), peer))
    }

    #[inline(always)]
    pub fn find(&self, incarnation: u64) -> Option<PeerId> {
        let is_it = |id: &PeerId| self[*id].name.id() == incarnation;
        self.by_incarnation.find(hash(incarnation), is_it).copied()
    }

    /// Whether we have declared this incarnation dead. Its stream must never start again from nothing.
    pub fn is_disowned(&self, incarnation: u64) -> bool {
        self.find_unless_disowned(incarnation).is_err()
    }

    #[inline(always)]
    pub fn find_unless_disowned(&self, incarnation: u64) -> Result<Option<PeerId>, Error> {
        match self.find(incarnation) {
            Some(id) => self[id].dead.map_or(Ok(Some(id)), Err),
            None if self.forgotten.contains(&incarnation) => Err(Error::PeerGone),
            None => Ok(None),
        }
    }

    pub(super) fn add(&mut self, name: Name) -> PeerId {
        // Doubling would make a peer cost up to twice its record.
        if self.records.len() == self.records.capacity() {
            self.records.reserve_exact(self.records.len() / 4 + 4);
        }
        PeerId::new(self.records.insert(Peer {
            name,
            av_index: NO_INDEX,
            holds: 0,
            dead: None,
            leaving: false,
            route: 0,
            route_proven: false,
            unreachable_by_ud: false,
        }))
    }

    /// The record for an incarnation whose name may still be unknown.
    pub fn find_or_add(&mut self, incarnation: u64) -> PeerId {
        self.find(incarnation).unwrap_or_else(|| {
            let id = self.add(Name::new(incarnation, Ipv4Addr::UNSPECIFIED.into(), 0));
            let rehash = |id: &PeerId| hash(self.records[id.index()].name.id());
            self.by_incarnation
                .insert_unique(hash(incarnation), id, rehash);
            self.unwanted.push(id);
            id
        })
    }

    pub fn set_name(&mut self, name: &Name) -> PeerId {
        let id = self.find_or_add(name.id());
        if !name.is_borrowed() || self[id].is_nameless() {
            self.edit(id).name = *name;
        }
        id
    }

    pub fn hold(&mut self, id: PeerId, av_index: u32) {
        let peer = self.edit(id);
        peer.holds += 1;
        peer.av_index = peer.av_index.min(av_index);
    }

    pub fn release(&mut self, id: PeerId, av_index: u32) {
        let peer = self.edit(id);
        peer.holds -= 1;
        if peer.av_index == av_index {
            peer.av_index = NO_INDEX;
        }
        if peer.holds == 0 {
            self.unwanted.push(id);
        }
    }

    pub fn set_leaving(&mut self, id: PeerId) {
        self.edit(id).leaving = true;
    }

    pub fn set_dead(&mut self, id: PeerId, error: Error) {
        self.edit(id).dead = Some(error);
        self.unwanted.push(id);
    }

    /// Picks a route that has yet to be proven.
    pub fn set_route(&mut self, id: PeerId, route: u8) {
        self.edit(id).route = route;
        self.edit(id).route_proven = false;
    }

    pub fn prove_route(&mut self, id: PeerId) {
        self.edit(id).route_proven = true;
    }

    pub fn set_unreachable_by_ud(&mut self, id: PeerId, unreachable: bool) {
        self.edit(id).unreachable_by_ud = unreachable;
    }

    pub fn unwanted(&self) -> &[PeerId] {
        &self.unwanted
    }

    /// Leaves each peer that is not held in [`unwanted`](Self::unwanted) once, in order.
    pub fn review_unwanted(&mut self) {
        self.unwanted.sort_unstable();
        self.unwanted.dedup();
        self.unwanted
            .retain(|id| !self.records[id.index()].is_held());
        self.unwanted.shrink_to_fit();
    }

    /// Frees records that nothing refers to any more. Every other owner must then forget them.
    pub fn forget(&mut self, peers: HashSet<PeerId>) -> Freed {
        // The highest goes first, so that new records fill the table from its start and its end can be given back.
        for id in self.unwanted.iter().rev().filter(|id| peers.contains(*id)) {
            let name = self.records.remove(id.index()).name;
            let key = hash(name.id());
            if let Ok(entry) = self.by_incarnation.find_entry(key, |other| other == id) {
                entry.remove();
            }
            if !name.is_unresolved() && name.port != 0 {
                if self.forgotten.len() == FORGOTTEN {
                    self.forgotten.pop_front();
                }
                self.forgotten.push_back(name.id());
            }
        }
        self.unwanted.retain(|id| !peers.contains(id));
        if self.records.len() < self.records.capacity() / 4 {
            self.records.shrink_to_fit();
            self.by_incarnation
                .shrink_to_fit(|id| hash(self.records[id.index()].name.id()));
        }
        Freed {
            peers,
            capacity: self.records.capacity(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_peer_stays_disowned_and_a_held_one_keeps_its_lowest_index() {
        let mut peers = Peers::default();
        let [held, gone] =
            [7, 8].map(|id| peers.set_name(&Name::new(id, Ipv4Addr::LOCALHOST.into(), 1)));
        peers.hold(held, 5);
        peers.hold(held, 3);
        peers.release(held, 5);
        peers.review_unwanted();
        assert_eq!(peers.unwanted(), [gone]);
        peers.forget([gone].into());
        assert_eq!((peers.find(8), peers.is_disowned(8)), (None, true));
        assert_eq!((peers.find(7), peers.is_disowned(7)), (Some(held), false));
        assert_eq!(peers[held].av_index(), Some(3));
    }
}
