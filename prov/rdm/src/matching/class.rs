//! How the queues are indexed.
//!
//! MPI ignores a few tag bits on every receive, so "exact or wildcard" is no useful split. Instead receives
//! fall into [`Class`]es, and within a class a match is equality of keys, which a hash table finds. While
//! things match near the head of a queue, as they mostly do, nothing is hashed at all.

use crate::keys::PeerId;
use crate::op::Filter;

/// How many entries are compared one by one before a queue is indexed.
pub const SCAN: usize = 2;

/// Which parts of a message a receive looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    ignore: u64,
    directed: bool,
}

pub type Key = (u64, PeerId);

impl Class {
    pub fn of(filter: &Filter) -> Class {
        Class {
            ignore: filter.ignore,
            directed: filter.source != PeerId::ANY,
        }
    }

    #[inline]
    pub fn key(self, tag: u64, source: PeerId) -> Key {
        let source = if self.directed { source } else { PeerId::ANY };
        (tag & !self.ignore, source)
    }
}
