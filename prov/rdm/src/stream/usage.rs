//! How much each peer is used, and which connection was used longest ago. Every step takes constant time.

use weft_transport::ConnId;

use crate::keys::SideTable;

/// A traffic score halves every this many messages.
const HALF_LIFE: u64 = 1024;
/// The score of a message, on top of its bytes.
const MESSAGE_SCORE: u64 = 64;
/// How many connections a walk looks at from either end.
const LOOK: usize = 8;

/// A doubly linked list of connections.
#[derive(Default)]
pub struct ConnList {
    first: Option<ConnId>,
    last: Option<ConnId>,
    before: SideTable<ConnId, Option<ConnId>>,
    after: SideTable<ConnId, Option<ConnId>>,
}

impl ConnList {
    pub fn push(&mut self, conn: ConnId) {
        self.before[conn] = self.last;
        self.after[conn] = None;
        match self.last.replace(conn) {
            Some(last) => self.after[last] = Some(conn),
            None => self.first = Some(conn),
        }
    }

    pub fn remove(&mut self, conn: ConnId) {
        let (before, after) = (self.before[conn], self.after[conn]);
        *before.map_or(&mut self.first, |before| &mut self.after[before]) = after;
        *after.map_or(&mut self.last, |after| &mut self.before[after]) = before;
    }

    #[inline(never)]
    fn move_to_end(&mut self, conn: ConnId) {
        self.remove(conn);
        self.push(conn);
    }

    pub fn first_few(&self) -> impl Iterator<Item = ConnId> {
        std::iter::successors(self.first, |conn| self.after[*conn]).take(LOOK)
    }

    pub fn last_few(&self) -> impl Iterator<Item = ConnId> {
        std::iter::successors(self.last, |conn| self.before[*conn]).take(LOOK)
    }
}

/// How a peer has been used. It outlives the peer's connections.
#[derive(Clone, Copy, Default)]
pub struct PeerUsage {
    /// [`Usage::clock`] at the last use.
    pub last_used: u64,
    /// Recent traffic as of then.
    score: u64,
}

/// The endpoint's messages over transports that have a cap.
#[derive(Default)]
pub struct Usage {
    clock: u64,
    /// The clock when the current keep-alive period began.
    period_start: u64,
    /// The open connections that count against the cap, the least recently used first.
    pub lru: ConnList,
}

impl Usage {
    /// Counts one message to or from a peer.
    #[inline(always)]
    pub fn count(&mut self, peer: &mut PeerUsage, bytes: usize) {
        self.clock += 1;
        if self.clock ^ peer.last_used >= HALF_LIFE {
            peer.score = self.score(peer);
        }
        peer.last_used = self.clock;
        // Only a peer that lies about its sizes can make this wrap, and that costs it its slot.
        peer.score = peer
            .score
            .wrapping_add(bytes as u64)
            .wrapping_add(MESSAGE_SCORE);
    }

    #[inline(always)]
    pub fn touch(&mut self, conn: ConnId) {
        if self
            .lru
            .last
            .is_none_or(|last| last.index() != conn.index())
        {
            self.lru.move_to_end(conn);
        }
    }

    /// Messages in and out so far.
    pub fn clock(&self) -> u64 {
        self.clock
    }

    #[inline]
    pub fn score(&self, peer: &PeerUsage) -> u64 {
        peer.score >> (self.clock / HALF_LIFE - peer.last_used / HALF_LIFE).min(63)
    }

    pub fn start_period(&mut self) {
        self.period_start = self.clock;
    }

    pub fn recent_messages(&self) -> u64 {
        self.clock - self.period_start
    }

    pub fn is_recent(&self, peer: &PeerUsage) -> bool {
        peer.last_used > self.period_start
    }
}
