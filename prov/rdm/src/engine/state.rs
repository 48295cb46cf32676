//! The records that the engine keeps: per peer, per connection and per operation.

use std::collections::VecDeque;

use hashbrown::HashMap;

use crate::Time;
use crate::budget::Use;
use crate::cache::Usage;
use crate::datagram::{Assembly, Flight};
use crate::hello::Verb;
use crate::link::{ConnId, Route, Window};
use crate::matching::Receive;
use crate::mem::Buffers;
use crate::name::Name;
use crate::op::{Action, Common, Completion, Error, Level, PeerId, Queue, Token};
use crate::pipe::Pipe;
use crate::region::{Access, Grant};
use crate::tape::Tape;
use crate::wire::{Frame, Target};

pub const NO_CONN: ConnId = ConnId::MAX;
pub const NO_ALIAS: u32 = u32::MAX;

/// What outlives a peer's connections. This is all that an idle peer costs.
pub struct Peer {
    /// Has only the incarnation until the peer has introduced itself.
    pub name: Name,
    /// How much of our stream the peer is known to have consumed. With a connection, see `Engine::acked`.
    pub acked: u64,
    /// How much of the peer's stream we have consumed.
    pub consumed: u64,
    pub usage: Usage,
    pub bytes_sent: u64,
    pub work: Option<Box<Work>>,
    pub conn: ConnId,
    /// The number of the latest connection or attempt.
    pub number: u32,
    /// The caller's number for the peer.
    pub alias: u32,
    /// For a bare name: whoever is there, or `ANY` if that is not certain.
    pub occupant: PeerId,
    pub holds: u32,
    pub epoch: u16,
    /// Which of the links' routes to dial.
    pub route: u8,
    /// That route has worked, so a refusal there means that the peer is gone.
    pub route_proven: bool,
    pub dead: Option<Error>,
    /// `work` may have something in it.
    pub busy: bool,
    /// Is in `Engine::dirty`.
    pub dirty: bool,
    /// Has asked us to announce.
    pub wants_announcements: bool,
    /// Has sent a datagram, so it knows our name.
    pub knows_us: bool,
    /// Answers probes and not datagrams.
    pub deaf: bool,
    /// Sweeps since it was last heard from, while something waited on it.
    pub quiet_sweeps: u8,
    /// How often a sweep has asked after it.
    pub checks: u8,
}

const _: () = assert!(size_of::<Peer>() <= 144);

/// What a peer has while anything is in flight.
#[derive(Default)]
pub struct Work {
    /// Whole frames that have their place in the stream, and are neither acknowledged nor in a ring.
    pub held: Tape,
    /// Whole frames that go ahead of all other work.
    pub replies: Tape,
    /// The caller's operations, in order.
    pub queue: VecDeque<Job>,
    /// Data that the peer asked for. It takes turns with `queue`.
    pub bulk: VecDeque<Job>,
    pub bulk_turn: bool,
    /// Operations behind a fence, or to a bare name whose occupant is unknown.
    pub deferred: VecDeque<(Common, Action, Buffers)>,
    /// Where the stream must be acknowledged for the fence at the head of `deferred`.
    pub fence: Option<u64>,
    pub awaiting: VecDeque<Awaited>,
    /// Slots of operations that have direct transfers left to start.
    pub direct: VecDeque<u32>,
    /// How many of `Engine::ops` are this peer's, and how many of those the caller started towards it.
    pub ops: usize,
    pub own_ops: usize,
    /// How many of those are at `Stage::Abandoned`.
    pub abandoned: usize,
    /// Bytes that were copied for injected operations in `queue` and `deferred`.
    pub injected: usize,
    pub sink: Option<Box<Sink>>,
    pub dial: Dial,
    pub datagrams: Option<Box<Datagrams>>,
    /// Is in `Engine::resting`.
    pub resting: bool,
}

impl Work {
    pub fn has_output(&self) -> bool {
        !(self.held.is_empty()
            && self.replies.is_empty()
            && self.queue.is_empty()
            && self.bulk.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        self.dial.step == Step::Idle && self.is_settled()
    }

    /// Whether nothing is in flight, a dial aside.
    pub fn is_settled(&self) -> bool {
        !self.has_output()
            && self.deferred.is_empty()
            && self.awaiting.is_empty()
            && self.ops == 0
            && self.sink.is_none()
            && self
                .datagrams
                .as_ref()
                .is_none_or(|datagrams| datagrams.assembly.is_empty() && !datagrams.answer_due)
    }
}

/// An operation that ends when the stream is acknowledged up to `offset`.
pub struct Awaited {
    pub offset: u64,
    pub token: Token,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Idle,
    Queued(Verb),
    Dialling(Verb),
    /// Waiting for a timer, to try again.
    Paused(Verb),
}

/// The search for a way to a peer.
#[derive(Default)]
pub struct Dial {
    pub step: Step,
    pub resume_at: Time,
    /// The peer's stamp before the operation that needs the connection.
    pub stamp: Option<u64>,
    pub started: Time,
    /// Since when nothing has answered.
    pub silent_since: Option<Time>,
    pub attempts: u32,
    /// This pass over the routes: how many were tried, and what they said.
    pub tried: u8,
    pub refused: Option<Error>,
    pub unanswered: Option<Error>,
}

pub struct Datagrams {
    pub flight: Flight,
    pub assembly: Assembly,
    pub echo: u32,
    pub answer_due: bool,
    pub ping_due: bool,
    /// When the earliest timer for `flight` fires, or 0.
    pub timer: Time,
    /// Probes that were answered while datagrams were not.
    pub contradictions: u8,
}

/// Frames to be written.
pub struct Job {
    /// The next frame. It changes as pieces go out.
    pub frame: Frame,
    pub flags: u8,
    pub queue: Queue,
    pub payload: Payload,
    /// The part of the payload that is left.
    pub left: std::ops::Range<usize>,
    pub then: Then,
}

pub enum Payload {
    Buffers(Buffers),
    Region(Box<Grant>),
}

/// What follows a job's last frame.
pub enum Then {
    Nothing,
    Complete(Token, Level),
    /// The operation in this slot starts to wait for its answer.
    Await(u32),
    Report(Box<Completion>),
}

/// A message or write of several frames that is coming in.
pub struct Sink {
    pub at: usize,
    pub total: usize,
    pub queue: Queue,
    pub report: Completion,
    pub to: Destination,
}

pub enum Destination {
    Posted(Receive),
    Heap(Vec<u8>),
    Region {
        id: u64,
        grant: Result<Grant, Error>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Dialling,
    Probing,
    /// Waiting for the dialler's first note.
    Accepted,
    Open,
    Draining,
}

pub struct Conn {
    pub peer: PeerId,
    pub route: Route,
    pub state: State,
    /// It is open and nothing is queued, so a message may go straight into the ring.
    pub clear: bool,
    /// Is in the cache.
    pub cached: bool,
    pub pipe: Pipe,
    /// What turns a ring position into a stream offset, with wrapping. The peer's comes with its `Open`.
    pub tx_base: u64,
    pub rx_base: Option<u64>,
    /// When the state began, and when it must end.
    pub since: Time,
    pub deadline: Time,
    /// The cache's clock when it opened.
    pub opened: u64,
    pub sent_closing: bool,
    pub heard_closing: bool,
    /// The operation slot and length of each direct transfer in flight.
    pub transfers: VecDeque<(u32, usize)>,
    /// The first `shorts_started` are among `transfers`, and the others wait for a place there.
    pub shorts: VecDeque<Short>,
    pub shorts_started: usize,
    /// The peer's regions, by key. `None` is asked for and not yet answered.
    pub leases: HashMap<u64, Option<Lease>>,
    /// The peer may hold leases on our regions.
    pub has_lent: bool,
    /// Our `Open`, and the peer's, said that some announced buffers are gone. Their messages must be fetched.
    pub sent_stale: bool,
    pub heard_stale: bool,
}

impl Conn {
    pub fn slot(&self) -> Use {
        match self.state {
            State::Dialling => Use::Dialling,
            State::Probing => Use::Probing,
            State::Accepted => Use::Accepting,
            State::Open => Use::Open,
            State::Draining => Use::Draining,
        }
    }

    /// Whether our side of the stream is in the ring.
    pub fn carries(&self) -> bool {
        matches!(self.state, State::Open | State::Draining)
    }
}

#[derive(Clone, Copy)]
pub struct Lease {
    pub base: u64,
    pub len: u64,
    pub access: Access,
    pub window: Window,
}

/// A read or write that is so short that the link copies it. It has no `Op` unless it must go another way.
pub struct Short {
    pub token: Token,
    pub level: Level,
    pub queue: Queue,
    pub target: Target,
    pub write: bool,
    pub buffers: Buffers,
}

/// An operation that needs more than a place in the stream.
pub struct Op<Pin> {
    pub peer: PeerId,
    /// With the slot, this makes the id that the peer quotes.
    pub serial: u32,
    pub report: Completion,
    pub level: Level,
    pub pin: Option<Pin>,
    pub buffers: Buffers,
    /// How many bytes it moves, and how many have been moved.
    pub len: usize,
    pub moved: usize,
    /// It is a receive, not something that the caller sent.
    pub incoming: bool,
    pub multi: Option<u32>,
    pub stage: Stage,
}

pub enum Stage {
    /// Announced: waits for `Fetch` or `Done`.
    Offered,
    /// As `Offered`, but the caller has taken its buffers back.
    Abandoned,
    Direct(Direct),
    /// Its request is in a queue.
    Queued,
    /// Waits for `Data` or `Done`.
    Asked,
}

pub struct Direct {
    pub goal: Goal,
    pub started: usize,
    /// A connection broke under it, so the rest goes through the stream.
    pub interrupted: bool,
}

#[derive(Clone, Copy)]
pub enum Goal {
    Pull {
        offer: u64,
        window: Window,
    },
    Write {
        target: Target,
        queue: Queue,
        data: Option<u64>,
    },
    Read {
        target: Target,
        queue: Queue,
    },
}
