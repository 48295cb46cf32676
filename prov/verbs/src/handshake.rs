//! Connection set-up in datagrams, with no I/O and no clock.
//!
//! The active end repeats its `Request` until it is answered. The passive end never repeats on its own, and answers
//! each copy as it did the first. Either end repeats its `Close` a few times. A random token names the exchange.

use std::collections::VecDeque;
use std::time::Duration;

use hashbrown::HashMap;
use weft_transport::{Instant, MAX_PORT_LEN, MAX_RAILS, ReplyData, WIRE_VERSION};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::wire::ConnParams;

/// Starts a message, where a stream's datagram has its version.
pub const MAGIC: u8 = 0xfc;
/// The time before the first repeat. It doubles up to a second.
const FIRST_INTERVAL: Duration = Duration::from_millis(20);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// After this many sends, a close is given up.
const CLOSE_TRIES: u32 = 4;
/// After this many with no answer, which takes over half a second, a request is in doubt. A peer that lives must not get so
/// far merely by being busy, since the address at which its end is then looked for may be another host's.
const UNANSWERED: u32 = 5;
/// How many ended exchanges are remembered, so that a late copy of their request starts nothing.
const REMEMBERED: usize = 256;
/// For how many exchanges an idle endpoint keeps room.
pub const KEPT: usize = 7;
/// How many messages may wait to be sent, and how many exchanges may stand. Further requests are dropped.
const MAX_OUTBOX: usize = 4096;
const MAX_STANDING: usize = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request = 1,
    /// The request has arrived, and waits for its verdict.
    Wait,
    Accept,
    /// The engine's verdict, with its data.
    Reject,
    /// The transport has no queue pair for it.
    Refuse,
    Close,
    Closed,
}

/// What one end's queue pair needs to know of the other's.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct QpParams {
    pub number: U32,
    /// The first packet sequence number that it sends.
    pub psn: U32,
    /// As an `ibv_mtu`.
    pub mtu: u8,
    /// How many reads it answers at once.
    pub read_depth: u8,
}

/// What a request, an accept or a reject carries.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Body {
    pub qp: QpParams,
    pub params: ConnParams,
    /// The engine's, or a lane's.
    pub data: ReplyData,
    /// A packed port for each of the sender's other rails, or zeros.
    pub rails: [[u8; MAX_PORT_LEN]; MAX_RAILS - 1],
}

/// It fits the smallest MTU.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Message {
    magic: u8,
    version: u8,
    kind: u8,
    token: U64,
    /// The packed port that answers go to, and the GID that they should come from.
    pub from: [u8; MAX_PORT_LEN],
    pub to: [u8; 16],
    pub body: Body,
}

const _: () = assert!(size_of::<Message>() <= 256);

impl Message {
    fn new(kind: Kind, token: Token, body: Option<&Body>) -> Message {
        Message {
            magic: MAGIC,
            version: WIRE_VERSION,
            kind: kind as u8,
            token: token.0.into(),
            body: body.copied().unwrap_or_else(Body::new_zeroed),
            ..Message::new_zeroed()
        }
    }

    /// Later releases may append fields.
    pub fn parse(bytes: &[u8]) -> Option<Message> {
        let (message, _) = Message::read_from_prefix(bytes).ok()?;
        (message.magic == MAGIC && message.version == WIRE_VERSION).then_some(message)
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let all = [Request, Wait, Accept, Reject, Refuse, Close, Closed];
        all.into_iter().find(|kind| *kind as u8 == self.kind)
    }

    pub fn token(&self) -> Token {
        Token(self.token.get())
    }
}

/// What a message means to the owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum News {
    /// It must accept, reject or refuse.
    Requested,
    Accepted,
    Rejected,
    Refused,
    Closed,
}

/// A request or a close of ours.
struct Repeat<P> {
    path: P,
    message: Message,
    sends: u32,
    /// Copies that have left since the last sign of the other end.
    unanswered: u32,
    due: Instant,
}

enum Step {
    Deciding,
    Accepted(Box<Message>),
    /// Our request was accepted.
    Open,
}

/// An endpoint's exchanges. `P` is the way to the other end.
///
/// After any call, send what [`send_with`](Self::send_with) offers. Call [`on_timer`](Self::on_timer) at the
/// [`deadline`](Self::deadline).
pub struct Handshakes<P> {
    repeating: HashMap<Token, Repeat<P>>,
    standing: HashMap<Token, (P, Step)>,
    ended: VecDeque<Token>,
    outbox: VecDeque<(P, Message)>,
}

impl<P> Default for Handshakes<P> {
    fn default() -> Self {
        Handshakes {
            repeating: HashMap::new(),
            standing: HashMap::new(),
            ended: VecDeque::new(),
            outbox: VecDeque::new(),
        }
    }
}

impl<P: Copy> Handshakes<P> {
    /// An exchange's latest message replaces one that has not left yet.
    fn post(&mut self, path: P, message: Message) {
        self.outbox
            .retain(|(_, other)| other.token != message.token);
        if self.outbox.len() < MAX_OUTBOX {
            self.outbox.push_back((path, message));
        }
    }

    fn repeat(&mut self, path: P, message: Message, now: Instant) {
        let (sends, unanswered, due) = (1, 0, now + FIRST_INTERVAL);
        self.repeating.insert(
            message.token(),
            Repeat {
                path,
                message,
                sends,
                unanswered,
                due,
            },
        );
        self.post(path, message);
    }

    fn remember(&mut self, token: Token) {
        if self.ended.len() == REMEMBERED {
            self.ended.pop_front();
        }
        self.ended.push_back(token);
    }

    fn take_request(&mut self, token: Token) -> Option<P> {
        let is_request = self.repeating.get(&token)?.message.kind() == Some(Kind::Request);
        is_request
            .then(|| self.repeating.remove(&token))?
            .map(|repeat| repeat.path)
    }

    pub fn request(&mut self, token: Token, path: P, body: &Body, now: Instant) {
        self.repeat(path, Message::new(Kind::Request, token, Some(body)), now);
    }

    /// Whether a request still waits for our verdict. Its sender may have closed it.
    pub fn is_deciding(&self, token: Token) -> bool {
        matches!(self.standing.get(&token), Some((_, Step::Deciding)))
    }

    /// `verdict` is `Accept`, `Reject` or `Refuse`. Nothing is kept of the last two, so a copy is judged again.
    pub fn answer(&mut self, token: Token, verdict: Kind, body: Option<&Body>) {
        if self.is_deciding(token)
            && let Some((path, _)) = self.standing.remove(&token)
        {
            let message = Message::new(verdict, token, body);
            if verdict == Kind::Accept {
                self.standing
                    .insert(token, (path, Step::Accepted(message.into())));
            }
            self.post(path, message);
        }
    }

    /// Ends an exchange at any step.
    pub fn close(&mut self, token: Token, now: Instant) {
        let standing = self.standing.remove(&token).map(|(path, _)| path);
        if let Some(path) = standing.or_else(|| self.take_request(token)) {
            self.remember(token);
            self.repeat(path, Message::new(Kind::Close, token, None), now);
        }
    }

    /// `back` is the way to its sender.
    pub fn on_message(&mut self, back: P, message: &Message) -> Option<News> {
        let token = message.token();
        let reply = |kind| Message::new(kind, token, None);
        let (answer, news) = match (message.kind()?, self.standing.get(&token)) {
            (Kind::Request, Some((_, Step::Deciding))) => (reply(Kind::Wait), None),
            (Kind::Request, Some((_, Step::Accepted(accept)))) => (**accept, None),
            (Kind::Request, None) if self.ended.contains(&token) => (reply(Kind::Close), None),
            (Kind::Request, None)
                if self.standing.len() < MAX_STANDING && !self.repeating.contains_key(&token) =>
            {
                self.standing.insert(token, (back, Step::Deciding));
                return Some(News::Requested);
            }
            (Kind::Wait, _) => {
                self.repeating.get_mut(&token)?.unanswered = 0;
                return None;
            }
            (Kind::Accept, None) => match self.take_request(token) {
                Some(path) => {
                    self.standing.insert(token, (path, Step::Open));
                    return Some(News::Accepted);
                }
                None => (reply(Kind::Close), None),
            },
            (Kind::Reject, _) => return self.take_request(token).map(|_| News::Rejected),
            (Kind::Refuse, _) => return self.take_request(token).map(|_| News::Refused),
            (Kind::Close, _) => {
                let was_open =
                    self.standing.remove(&token).is_some() || self.take_request(token).is_some();
                self.repeating.remove(&token);
                self.remember(token);
                (reply(Kind::Closed), was_open.then_some(News::Closed))
            }
            (Kind::Closed, _) => {
                let is_close = self.repeating.get(&token)?.message.kind() == Some(Kind::Close);
                is_close.then(|| self.repeating.remove(&token));
                return None;
            }
            (Kind::Request | Kind::Accept, _) => return None,
        };
        self.post(back, answer);
        news
    }

    pub fn deadline(&self) -> Instant {
        let all = self.repeating.values().map(|repeat| repeat.due);
        all.min().unwrap_or(Instant::NEVER)
    }

    /// Repeats what is due. Returns the requests whose other end has been silent for suspiciously long.
    pub fn on_timer(&mut self, now: Instant) -> Vec<Token> {
        let (mut doubted, mut again) = (Vec::new(), Vec::new());
        self.repeating.retain(|token, repeat| {
            if repeat.due > now {
                return true;
            }
            if repeat.message.kind() == Some(Kind::Close) && repeat.sends >= CLOSE_TRIES {
                return false;
            }
            if repeat.unanswered >= UNANSWERED {
                doubted.push(*token);
            }
            repeat.due = now + (FIRST_INTERVAL * (1 << repeat.sends.min(8))).min(MAX_INTERVAL);
            repeat.sends += 1;
            again.push((repeat.path, repeat.message));
            true
        });
        for (path, message) in again {
            self.post(path, message);
        }
        doubted
    }

    /// Offers each message that waits, and keeps those for which `send` returns false.
    pub fn send_with(&mut self, mut send: impl FnMut(&P, &mut Message) -> bool) {
        self.outbox.retain_mut(|(path, message)| {
            let has_left = send(path, message);
            if let Some(repeat) = self.repeating.get_mut(&message.token()) {
                repeat.unanswered += u32::from(has_left);
            }
            !has_left
        });
    }

    /// Gives back what a burst of exchanges has allocated.
    pub fn shrink(&mut self) {
        if self.repeating.is_empty() && self.outbox.is_empty() {
            self.repeating.shrink_to(KEPT);
            self.outbox.shrink_to(KEPT);
            self.standing.shrink_to(KEPT + 2 * self.standing.len());
        }
    }

    pub fn has_output(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether it holds nothing but the memory of ended exchanges.
    pub fn is_idle(&self) -> bool {
        self.repeating.is_empty() && self.standing.is_empty() && self.outbox.is_empty()
    }
}
