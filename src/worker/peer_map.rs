//! The map from the application's addresses to a worker's peers.

use std::sync::Arc;

use hashbrown::HashMap;
use weft_rdm::PeerId;

use crate::objects::SharedAv;

/// A scalable endpoint may be a different peer for each receive context.
#[derive(Default)]
pub struct PeerMap {
    pub av: Option<SharedAv>,
    /// That of the address vector.
    pub context_bits: u32,
    /// The context that the worker mostly serves.
    pub usual_context: u8,
    /// By index, the peer for that context, or `ANY`.
    pub peers: Vec<PeerId>,
    /// By index and context, those for the others.
    pub others: HashMap<(u32, u8), PeerId>,
}

impl PeerMap {
    pub fn new(usual_context: u8) -> PeerMap {
        PeerMap {
            usual_context,
            ..PeerMap::default()
        }
    }

    #[inline(always)]
    pub fn usual(&self, index: u64) -> Option<PeerId> {
        let peer = self.peers.get(index as usize).copied();
        peer.filter(|peer| *peer != PeerId::ANY)
    }

    pub fn is_of(&self, av: &SharedAv) -> bool {
        self.av.as_ref().is_some_and(|own| Arc::ptr_eq(own, av))
    }
}
