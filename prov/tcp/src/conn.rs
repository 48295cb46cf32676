//! The data path. A socket carries records, each a header and then bytes for a ring or for a read.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use weft_os::{Fd, Interest, Mapping, Poller};
use weft_transport::*;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use crate::bell::Bell;
use crate::registry::{self, Readable, Registry};
use crate::socket;

const RING: usize = 256 << 10;
const RING_LEN: usize = RING + RING_SLACK;
/// Small records are read many at a time into this much, and then copied.
const STAGE: usize = 32 << 10;
/// A small window makes a burst of messages leave in few system calls.
const WINDOW: u8 = 4;
const EAGER: u32 = 64 << 10;
/// How many reads one poll makes on one socket.
const READS: usize = 8;
/// After this many retries in a row with no answer, about 3 s on a local network, the connection counts as broken.
const RETRIES: u8 = 4;
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

/// `len` bytes for the ring offset `at`, then the ring update in `word`.
const WRITE: u32 = 1;
/// Asks for `len` bytes at the address `at` of the message whose rkey is `word`.
const READ: u32 = 2;
/// `len` bytes for the oldest read.
const REPLY: u32 = 3;
/// The sender's bell is at the port `at`.
const BELL: u32 = 4;

#[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
struct Header {
    kind: U32,
    len: U32,
    at: U64,
    word: U64,
}

const HEADER: usize = size_of::<Header>();

impl Header {
    fn new(kind: u32, len: usize, at: u64, word: u64) -> Header {
        Header {
            kind: kind.into(),
            len: (len as u32).into(),
            at: at.into(),
            word: word.into(),
        }
    }
}

pub struct Connections {
    /// By the index of a [`ConnId`].
    conns: Vec<Option<Conn>>,
    /// How many of `conns` are there.
    open: usize,
    poller: Poller,
    registry: Registry,
    /// A witness has no connections, and so no bell.
    bell: Option<Bell>,
    /// Those to report at the next poll.
    broken: Vec<ConnId>,
    next_review: Instant,
}

impl Connections {
    pub fn new(bell: Option<Bell>) -> io::Result<Connections> {
        Ok(Connections {
            conns: Vec::new(),
            open: 0,
            poller: Poller::new()?,
            registry: Registry::new()?,
            bell,
            broken: Vec::new(),
            next_review: Instant::now(),
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    pub fn bell(&self) -> Option<&Bell> {
        self.bell.as_ref()
    }

    /// See [`WriteRing::wake`]. `ip` is the address in the peer's name.
    pub fn wake(&mut self, id: ConnId, ip: IpAddr) -> bool {
        let Some(Some(conn)) = self.conns.get_mut(id.index()) else {
            return true;
        };
        if std::mem::take(&mut conn.is_streaming) {
            return false;
        }
        if let Some((bell, port)) = self.bell.as_ref().zip(conn.bell_port) {
            bell.ring((ip, port).into());
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.open == 0
    }

    pub fn registry_mut(&mut self) -> &mut Registry {
        &mut self.registry
    }

    pub fn insert(&mut self, id: ConnId, socket: Fd) -> io::Result<Rings> {
        self.poller.add(&socket, id.index() as u64, Interest::IN)?;
        let conn = Conn::new(id, socket)?;
        let rings = Rings {
            tx: conn.tx.into(),
            rx: conn.rx.into(),
            size: RING as u32,
            rx_size: RING as u32,
            least_size: RING as u32,
            window: WINDOW,
            burst: 0,
            eager: EAGER,
        };
        let len = self.conns.len().max(id.index() + 1);
        self.conns.resize_with(len, || None);
        self.conns[id.index()] = Some(conn);
        self.open += 1;
        let header = Header::new(BELL, 0, self.bell.as_ref().map_or(0, Bell::port).into(), 0);
        self.drive(id, |conn, _| Ok(conn.queue(header, Span::EMPTY, None)));
        Ok(rings)
    }

    pub fn remove(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id.index()).and_then(Option::take) {
            self.poller.remove(&conn.socket);
            self.open -= 1;
            self.broken.retain(|other| *other != id);
        }
    }

    /// Runs `act` on a connection, and then sends what it has queued.
    fn drive(&mut self, id: ConnId, act: impl FnOnce(&mut Conn, &Registry) -> io::Result<()>) {
        if let Some(Some(conn)) = self.conns.get_mut(id.index())
            && let Err(error) = act(conn, &self.registry).and_then(|()| conn.flush(&self.poller))
        {
            log::debug!("tcp connection {} ended: {error}", id.index());
            self.broken.push(id);
        }
    }

    /// It takes a [`RingWrite`] in parts, so that callers on other links need not build one in memory.
    #[inline(never)]
    pub fn write_ring(&mut self, id: ConnId, at: usize, len: usize, update: u64) {
        let update = RingUpdate::unpack(update);
        let write = RingWrite { at, len, update };
        self.drive(id, |conn, _| Ok(conn.queue_write(write)));
    }

    /// # Safety
    /// `to` must stay valid until the read is reported, or the connection is removed.
    pub unsafe fn read(&mut self, id: ConnId, to: Span, from: &RemoteBuffer) {
        let header = Header::new(READ, to.len(), from.addr, registry::rkey(from));
        self.drive(id, |conn, _| {
            // SAFETY: the caller's promise.
            conn.reads.push_back(unsafe { to.detach() });
            Ok(conn.queue(header, Span::EMPTY, None))
        });
    }

    /// Even one socket is read only when it is ready: a read that finds nothing still takes the socket's lock.
    #[inline(never)]
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        for key in self.poller.ready::<32>(Duration::ZERO) {
            let id = ConnId::new(Link::Tcp, key as usize);
            self.drive(id, |conn, registry| conn.receive(registry, events));
        }
        events.extend(self.broken.drain(..).map(Event::Broken));
    }

    /// Gives the other host something to acknowledge. Repeating a ring update changes nothing.
    pub fn keep_alive(&mut self, id: ConnId) {
        self.drive(id, |conn, _| {
            if !conn.unconfirmed {
                let header = Header::new(WRITE, 0, 0, conn.last_update.pack());
                conn.queue(header, Span::EMPTY, None);
            }
            Ok(())
        });
    }

    /// Finds the connections whose other host has vanished. The kernel would go on trying for a quarter of an
    /// hour. `TCP_USER_TIMEOUT` is of no use, since it also ends a connection to a process that is only stopped.
    pub fn review(&mut self, now: Instant) {
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW_INTERVAL;
        let conns = self.conns.iter_mut().flatten();
        for conn in conns.filter(|conn| conn.unconfirmed) {
            if socket::retries(&conn.socket) >= RETRIES {
                self.broken.push(conn.id);
            }
            conn.unconfirmed = socket::has_unacknowledged(&conn.socket);
        }
    }

    /// A process of this host calls a loopback address from a loopback address, whichever it listens at.
    pub fn comes_from(&self, id: ConnId, ip: IpAddr) -> bool {
        let conn = self.conns.get(id.index()).and_then(Option::as_ref);
        conn.and_then(|conn| conn.remote_ip).is_some_and(|source| {
            source == ip || source.is_loopback() && weft_os::is_own_address(ip)
        })
    }
}

struct Outgoing {
    header: Header,
    body: Span<'static>,
    /// The message that the body is part of, if it is the application's.
    owner: Option<Readable>,
    sent: usize,
}

struct Conn {
    id: ConnId,
    socket: Fd,
    remote_ip: Option<IpAddr>,
    /// The parts of `_memory`.
    tx: Span<'static>,
    rx: Span<'static>,
    stage: Span<'static>,
    _memory: Mapping,
    outgoing: VecDeque<Outgoing>,
    reads: VecDeque<Span<'static>>,
    /// The record that is coming in: how much of its header is here, and where the rest of its body goes.
    header: Header,
    header_len: usize,
    body: Span<'static>,
    /// What the poller has been asked to report.
    interest: Interest,
    /// The other host may not have acknowledged all that the socket took.
    unconfirmed: bool,
    last_update: RingUpdate,
    bell_port: Option<u16>,
    /// Part of a long record has moved since the last `wake`, of which the engine knows nothing.
    is_streaming: bool,
}

impl Conn {
    fn new(id: ConnId, socket: Fd) -> io::Result<Conn> {
        let memory = Mapping::private(2 * RING_LEN + STAGE)?;
        // SAFETY: the connection keeps the mapping, and `Rings` are valid only until it is closed.
        let whole = unsafe { Span::new(memory.ptr(), memory.size()) };
        Ok(Conn {
            id,
            remote_ip: socket::remote_ip(&socket),
            socket,
            tx: whole.slice(0, RING_LEN),
            rx: whole.slice(RING_LEN, RING_LEN),
            stage: whole.skip(2 * RING_LEN),
            _memory: memory,
            outgoing: VecDeque::new(),
            reads: VecDeque::new(),
            header: Header::new_zeroed(),
            header_len: 0,
            body: Span::EMPTY,
            interest: Interest::IN,
            unconfirmed: false,
            last_update: RingUpdate::default(),
            bell_port: None,
            is_streaming: false,
        })
    }

    fn queue_write(&mut self, RingWrite { at, len, update }: RingWrite) {
        self.last_update = update;
        let header = Header::new(WRITE, len, at as u64, update.pack());
        self.queue(header, self.tx.slice(at, len), None);
    }

    fn queue(&mut self, header: Header, body: Span<'static>, owner: Option<Readable>) {
        self.outgoing.push_back(Outgoing {
            header,
            body,
            owner,
            sent: 0,
        });
    }

    /// Sends what the socket takes, and has `poller` report room for the rest.
    fn flush(&mut self, poller: &Poller) -> io::Result<()> {
        let mut interest = Interest::IN;
        while let Some(first) = self.outgoing.front_mut() {
            if first.owner.as_ref().map(Readable::strong_count) == Some(0) {
                return Err(ErrorKind::InvalidData.into());
            }
            let header = View::from(&first.header.as_bytes()[first.sent.min(HEADER)..]);
            let body = first.body.view().skip(first.sent.saturating_sub(HEADER));
            self.unconfirmed = true;
            let sent = socket::send(&self.socket, header, body)?;
            self.is_streaming |= first.sent > 0 && sent > 0;
            first.sent += sent;
            if first.sent < HEADER + first.body.len() {
                interest |= Interest::OUT;
                break;
            }
            self.outgoing.pop_front();
        }
        if interest != self.interest {
            self.interest = interest;
            poller.change(&self.socket, self.id.index() as u64, interest);
        }
        Ok(())
    }

    fn receive(&mut self, registry: &Registry, events: &mut Vec<Event>) -> io::Result<()> {
        for _ in 0..READS {
            let body = self.body;
            let count = socket::receive(&self.socket, body, self.stage)?;
            if count == 0 {
                break;
            }
            self.body = body.skip(count.min(body.len()));
            self.is_streaming = !self.body.is_empty();
            let staged = self.stage.slice(0, count.saturating_sub(body.len()));
            self.parse(staged.view(), registry, events)
                .ok_or(ErrorKind::InvalidData)?;
            if count < body.len() + STAGE {
                break;
            }
        }
        Ok(())
    }

    /// `None` if a record is damaged.
    fn parse(&mut self, mut bytes: View, keys: &Registry, out: &mut Vec<Event>) -> Option<()> {
        loop {
            if self.header_len < HEADER {
                let rest = &mut self.header.as_mut_bytes()[self.header_len..];
                let taken = Span::from(rest).fill(bytes);
                self.header_len += taken;
                bytes = bytes.skip(taken);
                if self.header_len < HEADER {
                    return Some(());
                }
                self.body = self.on_header(keys)?;
            }
            let taken = self.body.fill(bytes);
            self.body = self.body.skip(taken);
            bytes = bytes.skip(taken);
            if !self.body.is_empty() {
                return Some(());
            }
            self.header_len = 0;
            let update = RingUpdate::unpack(self.header.word.get());
            match self.header.kind.get() {
                WRITE => out.push(Event::RingUpdate(self.id, update)),
                REPLY => out.push(Event::RmaDone(self.id)),
                _ => {}
            }
        }
    }

    /// Checks a header, and says where its body goes.
    fn on_header(&mut self, registry: &Registry) -> Option<Span<'static>> {
        let len = self.header.len.get() as usize;
        let at = self.header.at.get();
        let within = |whole: Span<'static>, at: u64| {
            (at <= whole.len().checked_sub(len)? as u64).then(|| whole.slice(at as usize, len))
        };
        match self.header.kind.get() {
            WRITE => within(self.rx, at),
            BELL => {
                self.bell_port = Some(at.try_into().ok()?);
                Some(Span::EMPTY)
            }
            REPLY => self.reads.pop_front().filter(|to| to.len() == len),
            READ if self.outgoing.len() < 8 * MAX_RMA_OPS => {
                let owner = registry.get(self.header.word.get())?;
                let memory = *owner.upgrade()?;
                let body = within(memory, at.wrapping_sub(memory.addr()))?;
                self.queue(Header::new(REPLY, len, 0, 0), body, Some(owner.clone()));
                Some(Span::EMPTY)
            }
            _ => None,
        }
    }
}
