//! Which connection to evict. Every step takes constant time.

use weft_transport::ConnId;

use crate::stream::{ConnList, Usage};

/// `LruM` spares a connection that carried one of this many latest messages: a reply may be due.
const GUARD: u64 = 6;
/// Once `LruM` has seen the working set move, it takes this many first-time peers for part of the move.
const MOMENTUM: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Evict the least recently used connection.
    Lru,
    /// As `Lru` when the working set has moved; otherwise evict the newest connection and keep the clique.
    #[default]
    LruM,
}

impl std::fmt::Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(if *self == Policy::Lru { "lru" } else { "lru-m" })
    }
}

#[derive(Default)]
pub struct Evictor {
    policy: Policy,
    /// What is left of [`MOMENTUM`].
    momentum: u8,
    /// The open connections that count against the cap, oldest first.
    by_age: ConnList,
}

impl Evictor {
    pub fn new(policy: Policy) -> Evictor {
        Evictor {
            policy,
            ..Evictor::default()
        }
    }

    pub fn insert(&mut self, conn: ConnId) {
        self.by_age.push(conn);
    }

    pub fn remove(&mut self, conn: ConnId) {
        self.by_age.remove(conn);
    }

    /// Picks a victim for a newcomer that was last used at `newcomer`, before the use that brings it in.
    /// `last_used` gives a connection's last use, or `None` if it may not be evicted yet.
    pub fn victim(
        &mut self,
        usage: &Usage,
        newcomer: Option<u64>,
        last_used: impl Fn(ConnId) -> Option<u64>,
    ) -> Option<ConnId> {
        let mut oldest = usage.lru.first_few();
        let (tail, tail_used) = oldest.find_map(|conn| Some((conn, last_used(conn)?)))?;
        let Some(newcomer) = newcomer.filter(|_| self.policy == Policy::LruM) else {
            return Some(tail);
        };
        if tail_used < newcomer {
            self.momentum = MOMENTUM;
            return Some(tail);
        } else if newcomer == 0 && self.momentum > 0 {
            self.momentum -= 1;
            return Some(tail);
        }
        // The clock has already counted the newcomer's message.
        let rested =
            |conn: &ConnId| last_used(*conn).is_some_and(|used| usage.clock() - used > GUARD);
        self.by_age.last_few().find(rested).or(Some(tail))
    }
}

#[cfg(test)]
mod tests {
    use weft_transport::Link;

    use super::*;

    #[test]
    fn lru_m_gives_up_the_newest_rested_connection_unless_the_working_set_has_moved() {
        let used = [10, 20, 30, 99];
        for (policy, newcomer, expected) in [
            (Policy::Lru, Some(5), 0),
            (Policy::LruM, None, 0),
            (Policy::LruM, Some(11), 0),
            (Policy::LruM, Some(5), 2),
        ] {
            let (mut evictor, mut usage) = (Evictor::new(policy), Usage::default());
            for _ in 0..100 {
                usage.count(&mut Default::default(), 0);
            }
            for conn in (0..used.len()).map(|index| ConnId::new(Link::Verbs, index)) {
                evictor.insert(conn);
                usage.lru.push(conn);
            }
            let victim = evictor.victim(&usage, newcomer, |conn| Some(used[conn.index()]));
            assert_eq!(
                victim.map(ConnId::index),
                Some(expected),
                "{policy} for {newcomer:?}"
            );
        }
    }
}
