//! Which connection to evict. Every step takes constant time.

use crate::link::ConnId;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Evict the least recently used connection.
    Lru,
    /// As `Lru` when the working set has moved; otherwise evict the newest connection and keep the clique.
    #[default]
    LruM,
}

impl std::str::FromStr for Policy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Policy, Self::Err> {
        match text.trim().to_lowercase().replace(['_', '-'], "").as_str() {
            "lru" => Ok(Policy::Lru),
            "lrum" => Ok(Policy::LruM),
            _ => Err("it takes lru or lru-m"),
        }
    }
}

impl std::fmt::Display for Policy {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(if *self == Policy::Lru { "lru" } else { "lru-m" })
    }
}

/// `LruM` spares a connection that carried one of this many latest messages: a reply may be due.
const GUARD: u64 = 6;
/// Once `LruM` has seen the working set move, it takes this many first-time peers for part of the move.
const MOMENTUM: u8 = 16;
/// How many connections a choice looks at from either end.
const LOOK: usize = 8;
/// Heat halves every this many messages.
const HALF_LIFE: u64 = 1024;
/// The heat of a message, on top of its bytes.
const MESSAGE_HEAT: u64 = 64;
const NONE: ConnId = ConnId::MAX;

/// How a peer has been used. It outlives the peer's connections.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// The cache's message count at the last use.
    pub stamp: u64,
    /// Recent traffic as of `stamp`.
    heat: u64,
}

impl Usage {
    #[inline]
    fn heat_at(&self, clock: u64) -> u64 {
        self.heat >> (clock / HALF_LIFE - self.stamp / HALF_LIFE).min(63)
    }
}

/// A doubly linked list of connections.
struct Order {
    first: ConnId,
    last: ConnId,
    /// The previous and the next of each member.
    links: Vec<[ConnId; 2]>,
}

impl Order {
    const EMPTY: Order = Order {
        first: NONE,
        last: NONE,
        links: Vec::new(),
    };

    fn push(&mut self, conn: ConnId) {
        if self.links.len() <= conn as usize {
            self.links.resize(conn as usize + 1, [NONE; 2]);
        }
        self.links[conn as usize] = [self.last, NONE];
        *self
            .links
            .get_mut(self.last as usize)
            .map_or(&mut self.first, |last| &mut last[1]) = conn;
        self.last = conn;
    }

    fn remove(&mut self, conn: ConnId) {
        let [before, after] = self.links[conn as usize];
        *self
            .links
            .get_mut(before as usize)
            .map_or(&mut self.first, |before| &mut before[1]) = after;
        *self
            .links
            .get_mut(after as usize)
            .map_or(&mut self.last, |after| &mut after[0]) = before;
    }

    #[inline(never)]
    fn move_to_end(&mut self, conn: ConnId) {
        self.remove(conn);
        self.push(conn);
    }

    fn walk(&self, forward: bool) -> impl Iterator<Item = ConnId> {
        let start = if forward { self.first } else { self.last };
        let step = move |conn: &ConnId| {
            self.links
                .get(*conn as usize)
                .map(|links| links[usize::from(forward)])
        };
        std::iter::successors(Some(start), step)
            .take_while(|conn| *conn != NONE)
            .take(LOOK)
    }
}

/// The open connections that count against the cap.
pub struct Cache {
    policy: Policy,
    /// Messages in and out so far.
    clock: u64,
    /// What is left of [`MOMENTUM`].
    momentum: u8,
    by_use: Order,
    by_age: Order,
}

impl Cache {
    pub fn new(policy: Policy) -> Cache {
        Cache {
            policy,
            clock: 0,
            momentum: 0,
            by_use: Order::EMPTY,
            by_age: Order::EMPTY,
        }
    }

    pub fn insert(&mut self, conn: ConnId) {
        self.by_use.push(conn);
        self.by_age.push(conn);
    }

    pub fn remove(&mut self, conn: ConnId) {
        self.by_use.remove(conn);
        self.by_age.remove(conn);
    }

    /// Counts one message to or from a peer.
    #[inline(always)]
    pub fn count(&mut self, usage: &mut Usage, bytes: usize) {
        self.clock += 1;
        if self.clock ^ usage.stamp >= HALF_LIFE {
            usage.heat = usage.heat_at(self.clock);
        }
        // Only a peer that lies about its sizes can make this wrap, and that costs it its slot.
        *usage = Usage {
            stamp: self.clock,
            heat: usage
                .heat
                .wrapping_add(bytes as u64)
                .wrapping_add(MESSAGE_HEAT),
        };
    }

    #[inline(always)]
    pub fn touch(&mut self, conn: ConnId) {
        if self.by_use.last != conn {
            self.by_use.move_to_end(conn);
        }
    }

    pub fn clock(&self) -> u64 {
        self.clock
    }

    pub fn heat(&self, usage: &Usage) -> u64 {
        usage.heat_at(self.clock)
    }

    pub fn least_recent(&self) -> Option<ConnId> {
        self.by_use.walk(true).next()
    }

    /// Picks a victim for a newcomer that was last used at `newcomer`, before the use that brings it in.
    /// `stamp` gives a connection's last use, or `None` if it may not be evicted yet.
    pub fn victim(
        &mut self,
        newcomer: Option<u64>,
        stamp: impl Fn(ConnId) -> Option<u64>,
    ) -> Option<ConnId> {
        let (tail, tail_stamp) = self
            .by_use
            .walk(true)
            .find_map(|conn| Some((conn, stamp(conn)?)))?;
        let Some(newcomer) = newcomer.filter(|_| self.policy == Policy::LruM) else {
            return Some(tail);
        };
        if tail_stamp < newcomer {
            self.momentum = MOMENTUM;
            return Some(tail);
        } else if newcomer == 0 && self.momentum > 0 {
            self.momentum -= 1;
            return Some(tail);
        }
        // The clock has already counted the newcomer's message.
        let rested = |conn: &ConnId| stamp(*conn).is_some_and(|stamp| self.clock - stamp > GUARD);
        self.by_age.walk(false).find(rested).or(Some(tail))
    }
}
