//! Listening, connecting and accepting. A request is the engine's data alone, and a reply's is followed by a verdict.
//!
//! The listener also answers *inquiries*, which ask whether an endpoint is still there. A kernel refuses them as soon
//! as the process has ended, which no RDMA device reliably does. A *watch* is an inquiry that stays open, so that the
//! kernel tells of the end unasked.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use slab::Slab;
use weft_os::{Fd, Interest, Poller};
use weft_transport::*;

use crate::bell::Bell;
use crate::conn::Connections;
use crate::ports::Ports;
use crate::socket;

const ROUTE: Route = Route {
    link: Link::Tcp,
    rail: 0,
    capabilities: Capabilities::CAPPED
        .union(Capabilities::FORWARDED)
        .union(Capabilities::FALLBACK),
};
/// The listener's key in the poller, and the bell's. A handshake's is its index.
const LISTENER: u64 = u64::MAX;
const BELL: u64 = u64::MAX - 1;
/// How many sockets may be open with no request yet, and for how long.
const MAX_SILENT: usize = 128;
const REQUEST_TIME: Duration = Duration::from_secs(10);

/// For how many handshakes an idle endpoint keeps room.
const KEPT: usize = 8;
/// Further watches are answered as plain inquiries.
const MAX_WATCHERS: usize = 512;

/// The answers of the endpoint that is meant. Any other shows that its port has a new owner.
const HERE: u8 = b'y';
const WATCHED: u8 = b'w';

/// Starts an inquiry, where the engine's data has its version. The incarnation is in the second word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Inquiry {
    Once = 0xfe,
    Watch = 0xfd,
}

impl Inquiry {
    fn in_data(data: &[u8]) -> Option<Inquiry> {
        let all = [Inquiry::Once, Inquiry::Watch];
        all.into_iter().find(|kind| *kind as u8 == data[0])
    }

    fn data(self, incarnation: u64) -> RequestData {
        let mut data = RequestData::default();
        data[0] = self as u8;
        data[8..16].copy_from_slice(&incarnation.to_le_bytes());
        data
    }
}

/// What an endpoint's tcp transport is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Link,
    /// Only for inquiries, and for probes of socket addresses.
    Witness,
}

/// The last byte of a reply.
enum Verdict {
    Reject = 0,
    Accept = 1,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    SendRequest(ConnId, RequestData),
    ReadReply(ConnId),
    /// For a connection of another transport.
    Inquire(ConnId, Inquiry, u64),
    ReadAnswer(ConnId, Inquiry),
    /// Either end of a watch, on which nothing more is sent.
    Watch(Option<ConnId>),
    ReadRequest,
    /// The engine has the request.
    AwaitVerdict,
}

impl Step {
    fn inquiry(self) -> Option<Inquiry> {
        match self {
            Step::Inquire(_, kind, _) | Step::ReadAnswer(_, kind) => Some(kind),
            _ => None,
        }
    }
}

struct Handshake {
    socket: Fd,
    since: Instant,
    step: Step,
    received: Vec<u8>,
}

impl Handshake {
    /// The connection, if it is we who asked.
    fn conn(&self) -> Option<ConnId> {
        match self.step {
            Step::SendRequest(id, _) | Step::ReadReply(id) => Some(id),
            Step::Inquire(id, ..) | Step::ReadAnswer(id, _) => Some(id),
            Step::Watch(id) => id,
            Step::ReadRequest | Step::AwaitVerdict => None,
        }
    }

    /// Goes on as far as the socket allows, and returns whether the other end's part has just arrived.
    fn advance(&mut self) -> io::Result<bool> {
        if let Step::SendRequest(id, data) = self.step {
            net::send(&self.socket, &data, SendFlags::NOSIGNAL)?;
            self.step = Step::ReadReply(id);
        }
        if let Step::Inquire(id, kind, incarnation) = self.step {
            net::send(&self.socket, &kind.data(incarnation), SendFlags::NOSIGNAL)?;
            self.step = Step::ReadAnswer(id, kind);
        }
        let mut bytes = [0; REPLY_LEN + 1];
        let missing = match self.step {
            Step::AwaitVerdict => return Ok(false),
            Step::ReadAnswer(..) | Step::Watch(_) => 1,
            Step::ReadRequest => REQUEST_LEN - self.received.len(),
            _ => bytes.len() - self.received.len(),
        };
        let (count, _) = net::recv(&self.socket, &mut bytes[..missing], RecvFlags::empty())?;
        if count == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        self.received.extend(&bytes[..count]);
        Ok(count == missing)
    }
}

fn failure_of(error: io::Error) -> Failure {
    match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => Failure::Refused,
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => Failure::Exhausted,
        Some(Errno::AFNOSUPPORT) => Failure::Absent,
        _ => Failure::Silent,
    }
}

/// One endpoint's tcp transport.
pub struct Tcp {
    pub(crate) conns: Connections,
    poller: Poller,
    listener: Fd,
    handshakes: Slab<Handshake>,
    ready: VecDeque<u64>,
    /// An accept failed, so the listener may have more to give with no new event.
    starved: bool,
    role: Role,
    incarnation: u64,
    host: u32,
}

impl Tcp {
    /// Listens at `place`, whose port may be 0, and adds itself to `name`.
    pub fn open(name: &mut Name, place: SocketAddr, role: Role, ports: &Ports) -> io::Result<Tcp> {
        let listen = |port| {
            let listener = socket::bound(SocketAddr::new(place.ip(), port))?;
            net::listen(&listener, 4096)?;
            Ok(listener)
        };
        let listener = match place.port() {
            0 => ports.take(listen)?,
            port => listen(port)?,
        };
        let poller = Poller::new()?;
        poller.add(&listener, LISTENER, Interest::IN | Interest::ET)?;
        let bound = SocketAddr::try_from(net::getsockname(&listener)?)?;
        name.tcp_port = bound.port().into();
        let mut bell = None;
        if role == Role::Link {
            name.add_link(Link::Tcp);
            poller.add(
                &*bell.insert(Bell::open(place.ip(), ports)?),
                BELL,
                Interest::IN | Interest::ET,
            )?;
        }
        Ok(Tcp {
            conns: Connections::new(bell)?,
            poller,
            listener,
            handshakes: Slab::new(),
            ready: VecDeque::new(),
            starved: false,
            role,
            incarnation: name.endpoint_id(),
            host: name.host.get(),
        })
    }

    /// Readable when `poll_cm` has something, or a peer wakes us.
    pub fn cm_descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Readable when `poll` has something.
    pub fn data_descriptor(&self) -> BorrowedFd<'_> {
        self.conns.descriptor()
    }

    pub fn is_in_use(&self) -> bool {
        !self.conns.is_empty()
    }

    fn begin(&mut self, socket: Fd, step: Step) -> io::Result<()> {
        let key = self.handshakes.vacant_key() as u64;
        let interest = Interest::IN | Interest::OUT | Interest::ET;
        self.poller.add(&socket, key, interest)?;
        self.handshakes.insert(Handshake {
            socket,
            since: Instant::now(),
            step,
            received: Vec::new(),
        });
        Ok(())
    }

    /// Begins a handshake with the peer's listener.
    fn call(&mut self, to: &Name, step: Step) -> io::Result<()> {
        let place = SocketAddr::new(to.place().ip(), to.tcp_port.get());
        let socket = socket::open(place.ip())?;
        match net::connect(&socket, &place) {
            Ok(()) | Err(Errno::INPROGRESS) => self.begin(socket, step),
            Err(error) => Err(error.into()),
        }
    }

    /// Asks whether the peer is still there. If it has ended, `conn` fails as refused, here or from `poll_cm`. Closing
    /// `conn` here ends the inquiry.
    pub fn inquire(&mut self, conn: ConnId, to: &Name, kind: Inquiry) -> Option<CmEvent> {
        // An address that both hosts have, as on a bridge for containers, would lead to this one.
        let is_misleading = || to.host != self.host && weft_os::is_own_address(to.place().ip());
        if to.tcp_port == 0
            || self
                .handshakes
                .iter()
                .any(|(_, other)| other.conn() == Some(conn))
            || is_misleading()
        {
            return None;
        }
        let failure = failure_of(
            self.call(to, Step::Inquire(conn, kind, to.endpoint_id()))
                .err()?,
        );
        (failure == Failure::Refused).then_some(CmEvent::Failed(conn, failure))
    }

    /// A new socket always has room for the reply.
    fn reply(&mut self, request: RequestId, data: &ReplyData, verdict: Verdict) -> io::Result<Fd> {
        let socket = self.handshakes.remove(request.id as usize).socket;
        let reply = [&data[..], &[verdict as u8]].concat();
        net::send(&socket, &reply, SendFlags::NOSIGNAL)?;
        Ok(socket)
    }

    /// Takes one socket, and comes back for more after the others have had their turn.
    fn on_listener(&mut self) {
        let socket = match net::accept_with(&self.listener, socket::FLAGS) {
            Ok(socket) => socket.into(),
            Err(error) => {
                self.starved = error != Errno::AGAIN;
                return;
            }
        };
        let all = self.handshakes.iter();
        let silent = all.filter(|(_, other)| other.step == Step::ReadRequest);
        if silent.clone().count() >= MAX_SILENT
            && let Some((oldest, _)) = silent.min_by_key(|(_, other)| other.since)
        {
            self.handshakes.remove(oldest);
        }
        let key = self.handshakes.vacant_key() as u64;
        self.ready.extend([key, LISTENER]);
        _ = self.begin(socket, Step::ReadRequest);
    }

    fn answer(&mut self, id: usize, kind: Inquiry) {
        let all = self.handshakes.iter();
        let watchers = all.filter(|(_, other)| other.step == Step::Watch(None));
        let answer = match kind {
            _ if self.handshakes[id].received != kind.data(self.incarnation) => 0,
            Inquiry::Watch if watchers.count() < MAX_WATCHERS => WATCHED,
            _ => HERE,
        };
        let handshake = &mut self.handshakes[id];
        _ = net::send(&handshake.socket, &[answer], SendFlags::NOSIGNAL);
        if answer == WATCHED {
            // The watcher's host may vanish.
            _ = net::sockopt::set_socket_keepalive(&handshake.socket, true);
            self.keep_watch(id, None);
        } else {
            self.handshakes.remove(id);
        }
    }

    fn keep_watch(&mut self, id: usize, conn: Option<ConnId>) {
        self.handshakes[id].step = Step::Watch(conn);
        // Its end may have come already, with no event of its own.
        self.ready.push_back(id as u64);
    }

    fn on_handshake(&mut self, id: u32) -> Option<CmEvent> {
        let handshake = self.handshakes.get_mut(id as usize)?;
        let kind = handshake.step.inquiry();
        let is_inquiry = kind.is_some();
        // A watch is for a peer that has just been heard, so a refusal only shows that the address misleads.
        let is_proof = kind == Some(Inquiry::Once);
        match (handshake.advance(), handshake.conn()) {
            (Ok(false), _) => None,
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => None,
            (Err(error), conn) => {
                self.handshakes.remove(id as usize);
                let failure = failure_of(error);
                (!is_inquiry || is_proof && failure == Failure::Refused)
                    .then_some(CmEvent::Failed(conn?, failure))
            }
            (Ok(true), conn) if handshake.step == Step::Watch(conn) => {
                self.handshakes.remove(id as usize);
                None
            }
            (Ok(true), conn) if is_inquiry && handshake.received == [WATCHED] => {
                self.keep_watch(id as usize, conn);
                None
            }
            (Ok(true), Some(conn)) if is_inquiry => {
                let is_here = self.handshakes.remove(id as usize).received == [HERE];
                (is_proof && !is_here).then_some(CmEvent::Failed(conn, Failure::Refused))
            }
            (Ok(true), None) => {
                if let Some(kind) = Inquiry::in_data(&handshake.received) {
                    self.answer(id as usize, kind);
                    return None;
                }
                handshake.step = Step::AwaitVerdict;
                let data = *handshake.received.first_chunk()?;
                Some(CmEvent::Request(RequestId { route: ROUTE, id }, data))
            }
            (Ok(true), Some(conn)) => {
                let handshake = self.handshakes.remove(id as usize);
                let data = *handshake.received.first_chunk()?;
                if handshake.received[REPLY_LEN] != Verdict::Accept as u8 {
                    return Some(CmEvent::Rejected(conn, data));
                }
                self.poller.remove(&handshake.socket);
                Some(match self.conns.insert(conn, handshake.socket) {
                    Ok(rings) => CmEvent::Accepted(conn, data, rings),
                    Err(error) => CmEvent::Failed(conn, failure_of(error)),
                })
            }
        }
    }
}

// SAFETY: a connection owns the mapping of its rings, and only `close` removes it.
unsafe impl Connect for Tcp {
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        let is_usable = to.has_link(Link::Tcp) && (self.role == Role::Link || to.is_unresolved());
        is_usable.then_some(ROUTE).into_iter()
    }

    fn connect(
        &mut self,
        id: ConnId,
        to: &Name,
        _: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        self.call(to, Step::SendRequest(id, *data))
            .map_err(failure_of)
    }

    fn accept(
        &mut self,
        id: ConnId,
        from: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        if self.role == Role::Witness {
            self.handshakes.remove(from.id as usize);
            return Err(Failure::Absent);
        }
        let socket = self.reply(from, data, Verdict::Accept);
        let socket = socket.map_err(failure_of)?;
        self.poller.remove(&socket);
        self.conns.insert(id, socket).map(Some).map_err(failure_of)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        _ = self.reply(request, data, Verdict::Reject);
    }

    fn close(&mut self, id: ConnId) {
        self.handshakes.retain(|_, other| other.conn() != Some(id));
        if id.link() == Link::Tcp {
            self.conns.remove(id);
        }
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        if std::mem::take(&mut self.starved) {
            self.ready.push_back(LISTENER);
        }
        loop {
            if self.ready.is_empty() {
                self.ready.extend(self.poller.ready::<32>(Duration::ZERO));
            }
            let Some(key) = self.ready.pop_front() else {
                break;
            };
            if key == LISTENER {
                self.on_listener();
            } else if key == BELL
                && let Some(bell) = self.conns.bell()
            {
                bell.silence();
            } else if let Some(event) = self.on_handshake(key as u32) {
                return Some(event);
            }
        }
        let now = Instant::now();
        self.conns.review(now);
        self.handshakes
            .retain(|_, one| one.step != Step::ReadRequest || now - one.since < REQUEST_TIME);
        if self.handshakes.is_empty() && self.handshakes.capacity() > KEPT {
            self.handshakes = Slab::new();
        }
        None
    }

    fn keep_alive(&mut self, id: ConnId, _: &Name) {
        self.conns.keep_alive(id);
    }

    fn comes_from(&self, id: ConnId, name: &Name) -> bool {
        self.conns.comes_from(id, name.place().ip())
    }
}
