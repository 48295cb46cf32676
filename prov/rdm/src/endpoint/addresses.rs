//! The caller's names for peers.

use weft_transport::{Instant, Link, Name, Transports};

use super::engine::Engine;
use crate::keys::PeerId;

impl<T: Transports> Engine<T> {
    /// The record for `name`, which stays valid until a [`release`](Self::release) with the same index.
    pub fn hold(&mut self, name: &Name, av_index: u32) -> PeerId {
        let peer = if name.is_unresolved() {
            self.address_record(name)
        } else {
            self.cx.peers.set_name(name)
        };
        self.cx.peers.hold(peer, av_index);
        peer
    }

    fn address_record(&mut self, address: &Name) -> PeerId {
        let Engine { cx, ops, cm, .. } = self;
        if let Some(record) = cx.addresses.find(address) {
            return record;
        }
        let rank = |peer: PeerId| {
            let stream = &cx.streams[peer];
            (stream.conn.is_some(), stream.usage.last_used)
        };
        let record = cx.addresses.add(&mut cx.peers, address, rank);
        let own = cx.name;
        if own.places().any(|place| place == address.target()) {
            cm.introduce(cx, ops, &own);
        } else if let Some(listener) = cx.addresses.last_listener(&cx.peers, record) {
            if cx.is_present(listener) {
                let resolved = cx.addresses.resolve_to(listener, vec![record]);
                cm.on_resolved(cx, ops, resolved);
            } else {
                cx.addresses.await_confirmation(listener);
            }
        }
        record
    }

    pub fn release(&mut self, peer: PeerId, av_index: u32) {
        self.cx.peers.release(peer, av_index);
    }

    pub fn knows(&self, name: &Name) -> bool {
        self.cx.peers.find(name.id()).is_some()
    }

    /// The record that operations on `peer` go to.
    #[inline]
    pub fn resolve(&self, peer: PeerId) -> PeerId {
        self.cx.addresses.resolve(peer)
    }

    /// The name of a completion's source, and an index under which it is held, if one is known.
    pub fn identity(&self, peer: PeerId) -> Option<(&Name, Option<u32>)> {
        let name = &self.cx.peers.get(peer)?.name;
        Some((name, self.cx.addresses.av_index(&self.cx.peers, peer)))
    }

    /// Tells the engine that the peer has started, so that what is posted next does not wait for a server there.
    pub fn assume_started(&mut self, peer: PeerId) {
        self.cx.addresses.assume_started(&self.cx.peers, peer);
    }

    /// If a keep-alive is due at `now`: the peers that it may ask after because they are not held. Holding those
    /// that the caller knows spares them that.
    pub fn unheld(&self, now: Instant) -> Vec<Name> {
        self.cm.unheld(&self.cx, now)
    }

    /// Whether the peer, or the last listener at an address, has said that it closes its endpoint.
    pub fn has_said_goodbye(&self, peer: PeerId) -> bool {
        let cx = &self.cx;
        cx.peers[cx.addresses.last_listener(&cx.peers, peer).unwrap_or(peer)].leaving
    }

    /// The link of the connection that carries the peer's stream.
    pub fn link_to(&self, peer: PeerId) -> Option<Link> {
        Some(self.cx.streams.carrying(self.resolve(peer))?.route.link)
    }

    /// Whether the peer has an open connection.
    pub fn is_connected(&self, peer: PeerId) -> bool {
        self.cx.is_connected(peer)
    }
}
