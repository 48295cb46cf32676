//! The memory that peers may reach by rkey.

use hashbrown::HashMap;
use weft_transport::{ConnId, Transports};

use crate::keys::SideTable;

/// What a peer has asked for.
#[derive(Clone, Copy)]
pub enum Wanted {
    /// By its key.
    Region(u64),
    /// By the operation's id.
    Range(u64),
}

pub struct Exposed<T: Transports> {
    /// The regions that peers have rkeys for, by key and the number of the link. One with holes has no registration.
    pub regions: HashMap<(u64, u8), Option<T::Registration>>,
    /// What is pinned for one operation of a connection, with the key of its region.
    pub ranges: HashMap<(ConnId, u64), (u64, T::Registration)>,
    /// Requests whose memory is being pinned.
    pub unanswered: Vec<(ConnId, Wanted)>,
    /// Whether the peer may have cached rkeys of ours.
    pub has_rkeys: SideTable<ConnId, bool>,
}

impl<T: Transports> Default for Exposed<T> {
    fn default() -> Self {
        Exposed {
            regions: HashMap::new(),
            ranges: HashMap::new(),
            unanswered: Vec::new(),
            has_rkeys: SideTable::default(),
        }
    }
}
