//! What the engine needs from the world. A link moves bytes and knows no protocol.

use crate::Time;
use crate::hello::{Answer, Greeting};
use crate::mem::{Span, View};
use crate::name::Name;
use crate::wire::MAX_FRAME;

/// A connection. The engine picks small numbers, and reuses one only after [`Links::close`].
pub type ConnId = u32;

/// Room past a ring's end for the frame that crosses it, so that frames are never split or padded.
pub const RING_SLACK: usize = MAX_FRAME;
/// The most unacknowledged writes that a link may ask the engine to allow.
pub const MAX_WINDOW: usize = 32;
/// The most reads and writes that the engine has in flight on one connection.
pub const MAX_TRANSFERS: usize = 16;
/// A link whose notes use up receives posts them again in batches of this many.
pub const REPOST: usize = 16;

/// How many receives such a link posts: a window of writes, a note for each of its own writes and two closing
/// notes, plus one batch to repost. The simulator holds the engine to this.
pub const fn posted_receives(window: usize) -> usize {
    2 * window + 2 + REPOST
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Shm,
    Verbs,
    Tcp,
    Datagram,
    /// An endpoint's messages to itself.
    Loop,
}

impl Kind {
    pub const CONNECTED: [Kind; 3] = [Kind::Shm, Kind::Verbs, Kind::Tcp];
    pub const ALL: [Kind; 5] = [
        Kind::Shm,
        Kind::Verbs,
        Kind::Tcp,
        Kind::Datagram,
        Kind::Loop,
    ];

    pub fn label(self) -> &'static str {
        ["shm", "verbs", "tcp", "datagram", "self"][self as usize]
    }

    /// Whether its connections count against the cap.
    pub fn is_capped(self) -> bool {
        self != Kind::Shm
    }
}

/// One way to dial a peer. `rail` tells a link's own routes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub kind: Kind,
    pub rail: u8,
}

/// An open connection's memory and limits. Both rings stay valid until it is closed.
#[derive(Clone, Copy, Debug)]
pub struct Rings {
    /// Each has `size` bytes and then the slack.
    pub tx: Span<'static>,
    pub rx: Span<'static>,
    /// A power of two, the same at both ends, and over twice the largest frame.
    pub size: u32,
    /// How many writes may be unacknowledged, or 0 for any number.
    pub window: u8,
    /// After this many messages with no poll between them, the next ones wait for a poll and leave in one write.
    /// 0 for no limit.
    pub burst: u8,
    /// Longer messages are announced.
    pub eager: u32,
}

/// The state of a connection at one end, as ring positions that wrap at 2^32. Notes arrive in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    pub written: u32,
    pub consumed: u32,
    /// Nothing more will be written.
    pub closing: bool,
}

impl Note {
    /// Positions are multiples of 8, which leaves a bit for the flag.
    #[inline]
    pub fn pack(self) -> u64 {
        u64::from(self.consumed) << 32 | u64::from(self.written) | u64::from(self.closing)
    }

    #[inline]
    pub fn unpack(word: u64) -> Note {
        Note {
            written: word as u32 & !7,
            consumed: (word >> 32) as u32,
            closing: word & 1 != 0,
        }
    }
}

/// How a peer reaches pinned memory. The keys mean something to the link only; all zero is no access.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub addr: u64,
    pub keys: [u64; 3],
}

/// What memory is pinned for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A message that the peer will read.
    Offer,
    /// The local side of a write.
    Source,
    /// The local side of a read.
    Sink,
    /// A region for peers to use. Dropping the pin must revoke that at once.
    Lease { read: bool, write: bool },
}

/// One direct read or write.
pub struct Transfer<'a, Pin> {
    pub peer: &'a Name,
    pub local: Span<'static>,
    /// How much of the operation follows this transfer.
    pub remaining: usize,
    /// Without a pin the link copies, and a write's source is only valid during the call.
    pub pin: Option<&'a Pin>,
    pub remote: Window,
    pub write: bool,
    /// A write finishes only once the target's CPU can see it.
    pub visible: bool,
}

/// What a connection can do with a [`Window`].
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// The longest transfer.
    pub chunk: usize,
    /// The longest transfer without a pin.
    pub unpinned: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    Note(ConnId, Note),
    /// The connection's oldest transfer has succeeded.
    Transferred(ConnId),
    Broken(ConnId),
    /// Valid until the next poll.
    Datagram(Span<'static>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// This route does not lead to the peer's host.
    Absent,
    /// The host answered, and nobody listens there.
    Refused,
    /// Whoever listens there has another job key or wire protocol.
    Denied,
    /// No answer, or an answer that means nothing.
    Silent,
    /// This process is out of descriptors, queue pairs or locked memory.
    Exhausted,
}

/// An incoming request that has not been answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub route: Route,
    pub id: u32,
}

#[derive(Debug)]
pub enum Control {
    Request(Request, Greeting),
    Accepted(ConnId, Answer, Rings),
    Rejected(ConnId, Answer),
    Failed(ConnId, Failure),
    /// The other end has closed.
    Closed(ConnId),
}

/// All the links of one endpoint. No call blocks, and nothing is reported about a closed connection.
pub trait Links {
    /// Keeps memory reachable by the link until it is dropped.
    type Pin;

    fn now(&self) -> Time;

    /// The ways to dial `to`, best first.
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route>;
    fn dial(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        greeting: &Greeting,
    ) -> Result<(), Failure>;
    /// The engine writes to an accepted connection only after the first note from the dialler.
    /// On failure the link turns the request away.
    fn accept(&mut self, conn: ConnId, request: Request, answer: &Answer)
    -> Result<Rings, Failure>;
    fn reject(&mut self, request: Request, answer: &Answer);
    /// When this returns, the link no longer touches the connection's rings or the memory of its transfers.
    fn close(&mut self, conn: ConnId, kind: Kind);
    /// The next event of the kind that costs a system call to learn.
    fn control(&mut self) -> Option<Control>;

    /// Copies `len` bytes at ring offset `at` to the same place in the peer's ring, then delivers `note`.
    /// Returns false if it must be tried again after a poll.
    fn send(&mut self, conn: ConnId, kind: Kind, at: usize, len: usize, note: Note) -> bool;
    fn poll(&mut self, events: &mut Vec<Event>);
    /// Makes a connection to a host that has vanished report [`Event::Broken`].
    fn check(&mut self, conn: ConnId, kind: Kind);

    /// Whether an accepted connection comes from the address in its dialler's name, and not through a forward or NAT.
    fn comes_from(&self, _conn: ConnId, _kind: Kind, _name: &Name) -> bool {
        true
    }

    /// `None` means that the data must be copied instead.
    fn pin(
        &mut self,
        kind: Kind,
        memory: Span<'static>,
        purpose: Purpose,
    ) -> Option<(Self::Pin, Window)>;
    fn reach(&self, conn: ConnId, kind: Kind, window: &Window) -> Option<Reach>;
    /// Returns false if it must be tried again after a poll.
    fn transfer(&mut self, conn: ConnId, kind: Kind, transfer: Transfer<Self::Pin>) -> bool;

    /// The longest datagram that reaches `to`, if any does.
    fn datagram_limit(&self, to: &Name) -> Option<usize>;
    /// Sends `head` and `body` as one datagram, which may be lost. Returns false if there was no room.
    fn send_datagram(&mut self, to: &Name, head: &[u8], body: View) -> bool;
}
