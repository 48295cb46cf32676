//! The ways of the latest peers' datagrams. Working one out from a name takes longer than sending.

use weft_transport::Route;

use crate::keys::{Key, PeerId};
use crate::peers::Peer;

/// Peers whose ids differ by a multiple of this share an entry.
const ENTRIES: usize = 1024;

/// How datagrams reach a peer. `P` is the transports' path.
#[derive(Clone, Copy)]
pub struct Way<P> {
    pub route: Route,
    /// The next attempt to connect takes the same route.
    pub is_next: bool,
    pub path: P,
    pub max_len: usize,
    pub signatures: Signatures,
}

/// What the datagrams of each end carry.
#[derive(Clone, Copy)]
pub struct Signatures {
    pub ours: u32,
    pub theirs: u32,
}

/// All that a way depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Premises {
    incarnation: u64,
    route: u8,
    paths_version: u32,
}

impl Premises {
    #[inline]
    pub fn new(peer: &Peer, paths_version: u32) -> Premises {
        Premises {
            incarnation: peer.name.id(),
            route: peer.route,
            paths_version,
        }
    }
}

pub struct Ways<P>(Vec<Option<(Premises, Way<P>)>>);

impl<P> Default for Ways<P> {
    fn default() -> Self {
        Ways(Vec::new())
    }
}

impl<P: Copy> Ways<P> {
    #[inline]
    pub fn get(&self, peer: PeerId, premises: Premises) -> Option<&Way<P>> {
        let (then, way) = self.0.get(peer.index() % ENTRIES)?.as_ref()?;
        (*then == premises).then_some(way)
    }

    pub fn put(&mut self, peer: PeerId, premises: Premises, way: Way<P>) {
        let at = peer.index() % ENTRIES;
        self.0.resize(self.0.len().max(at + 1), None);
        self.0[at] = Some((premises, way));
    }
}
