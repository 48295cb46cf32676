//! One established socket. It carries records, each a header and then bytes for a ring or for a read.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Weak;

use weft_os::{Fd, Mapping};
use weft_rdm::link::{ConnId, Event, MAX_TRANSFERS, Note, RING_SLACK, Rings};
use weft_rdm::{Span, View};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromZeros, IntoBytes};

use crate::Offers;

const RING: usize = 256 << 10;
const RING_LEN: usize = RING + RING_SLACK;
/// Small records are read many at a time into this much, and then copied.
const STAGE: usize = 8 << 10;
/// Up to this length, joining a header and its body costs less than having the kernel gather them.
const JOINED: usize = 256;
/// A small window makes a burst of messages leave in few system calls.
const WINDOW: u8 = 4;
const EAGER: u32 = 64 << 10;
/// How many reads one poll makes on one socket.
const READS: usize = 8;
/// After this many retries in a row with no answer, about 3 s on a local network, the connection counts as broken.
const RETRIES: u8 = 4;

/// `len` bytes for ring offset `a`, then the note in `b`.
const WRITE: u32 = 1;
/// Asks for `len` bytes at address `a` of the offer with key `b`.
const READ: u32 = 2;
/// `len` bytes for the oldest read.
const REPLY: u32 = 3;

#[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
struct Header {
    kind: U32,
    len: U32,
    a: U64,
    b: U64,
}

const HEADER: usize = size_of::<Header>();

struct Outgoing {
    header: Header,
    body: Span<'static>,
    /// The body is the application's, and may only be read while this lives.
    offer: Option<Weak<Span<'static>>>,
    sent: usize,
}

pub struct Stream {
    pub socket: Fd,
    pub remote_ip: Option<IpAddr>,
    /// The two rings, then the stage.
    memory: Mapping,
    outgoing: VecDeque<Outgoing>,
    reads: VecDeque<Span<'static>>,
    /// The record that is coming in: how much of its header is here, and where the rest of its body goes.
    header: Header,
    header_len: usize,
    body: Span<'static>,
    /// The poller has been asked to report room in the socket.
    pub wants_room: bool,
    /// The other host may not have acknowledged all that the socket took.
    unconfirmed: bool,
    last_note: Note,
}

fn damaged() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

fn outcome(count: isize) -> io::Result<Option<usize>> {
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            ) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

fn iovec(bytes: View) -> libc::iovec {
    libc::iovec {
        iov_base: bytes.ptr() as _,
        iov_len: bytes.len(),
    }
}

fn message(parts: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: a message header is plain data, and all zeros is an empty one.
    libc::msghdr {
        msg_iov: parts.as_mut_ptr(),
        msg_iovlen: 2,
        ..unsafe { std::mem::zeroed() }
    }
}

impl Stream {
    pub fn new(socket: Fd) -> io::Result<(Stream, Rings)> {
        let memory = Mapping::private(2 * RING_LEN + STAGE)?;
        let [tx, rx] = [0, RING_LEN].map(|at| memory.span().slice(at, RING_LEN));
        let (outgoing, reads, header) = (VecDeque::new(), VecDeque::new(), Header::new_zeroed());
        let remote = rustix::net::getpeername(&socket)
            .ok()
            .flatten()
            .and_then(|any| SocketAddr::try_from(any).ok());
        let stream = Stream {
            remote_ip: remote.map(|remote| remote.ip().to_canonical()),
            socket,
            memory,
            outgoing,
            reads,
            header,
            header_len: 0,
            body: Span::EMPTY,
            wants_room: false,
            unconfirmed: false,
            last_note: Note::default(),
        };
        Ok((
            stream,
            Rings {
                tx,
                rx,
                size: RING as u32,
                window: WINDOW,
                burst: 0,
                eager: EAGER,
            },
        ))
    }

    fn push(
        &mut self,
        (kind, len, a, b): (u32, usize, u64, u64),
        body: Span<'static>,
        offer: Option<Weak<Span<'static>>>,
    ) {
        let header = Header {
            kind: kind.into(),
            len: (len as u32).into(),
            a: a.into(),
            b: b.into(),
        };
        self.outgoing.push_back(Outgoing {
            header,
            body,
            offer,
            sent: 0,
        });
    }

    pub fn write(&mut self, at: usize, len: usize, note: Note) {
        self.last_note = note;
        self.push(
            (WRITE, len, at as u64, note.pack()),
            self.memory.span().slice(at, len),
            None,
        );
    }

    /// Gives the other host something to acknowledge. Repeating a note changes nothing.
    pub fn ping(&mut self) {
        if !self.unconfirmed {
            self.write(0, 0, self.last_note);
        }
    }

    /// Whether the other host has stopped acknowledging. The kernel would go on trying for a quarter of an hour.
    /// `TCP_USER_TIMEOUT` is of no use, since it also ends a connection to a process that is only stopped.
    pub fn is_unanswered(&mut self) -> bool {
        if !self.unconfirmed {
            return false;
        }
        let (socket, mut queued) = (self.socket.as_fd().as_raw_fd(), 0 as libc::c_int);
        // SAFETY: the structure is plain data, and each output has the length that its call expects.
        let info = unsafe {
            let (mut info, mut len) = (
                std::mem::zeroed::<libc::tcp_info>(),
                size_of::<libc::tcp_info>() as _,
            );
            libc::getsockopt(
                socket,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                (&raw mut info).cast(),
                &mut len,
            );
            libc::ioctl(socket, libc::TIOCOUTQ, &mut queued);
            info
        };
        self.unconfirmed = queued > 0;
        info.tcpi_retransmits.max(info.tcpi_probes) >= RETRIES
    }

    pub fn read(&mut self, to: Span<'static>, addr: u64, key: u64) {
        self.reads.push_back(to);
        self.push((READ, to.len(), addr, key), Span::EMPTY, None);
    }

    /// Sends what the socket takes, and returns whether that was all.
    pub fn flush(&mut self) -> io::Result<bool> {
        while let Some(first) = self.outgoing.front_mut() {
            if first
                .offer
                .as_ref()
                .is_some_and(|offer| offer.strong_count() == 0)
            {
                return Err(damaged());
            }
            let header = View::from(&first.header.as_bytes()[first.sent.min(HEADER)..]);
            let (body, socket) = (
                first.body.view().skip(first.sent.saturating_sub(HEADER)),
                self.socket.as_fd().as_raw_fd(),
            );
            // SAFETY: the header is ours, and the body is in our ring or in an offer that still stands.
            let count = unsafe {
                if header.len() + body.len() <= JOINED {
                    let mut record = [0; JOINED];
                    let to = Span::from(&mut record[..]);
                    let len = to.fill(header) + to.skip(header.len()).fill(body);
                    libc::send(socket, to.ptr().cast(), len, libc::MSG_NOSIGNAL)
                } else {
                    libc::sendmsg(
                        socket,
                        &message(&mut [iovec(header), iovec(body)]),
                        libc::MSG_NOSIGNAL,
                    )
                }
            };
            self.unconfirmed = true;
            first.sent += outcome(count)?.unwrap_or(0);
            if first.sent < HEADER + first.body.len() {
                return Ok(false);
            }
            self.outgoing.pop_front();
        }
        Ok(true)
    }

    pub fn receive(
        &mut self,
        id: ConnId,
        offers: &Offers,
        events: &mut Vec<Event>,
    ) -> io::Result<()> {
        let stage = self.memory.span().skip(2 * RING_LEN);
        for _ in 0..READS {
            let (body, socket) = (self.body, self.socket.as_fd().as_raw_fd());
            // SAFETY: the stage is ours, and the body is in our ring or is the buffer of a read in flight.
            let count = unsafe {
                if body.is_empty() {
                    libc::recv(socket, stage.ptr().cast(), STAGE, 0)
                } else {
                    libc::recvmsg(
                        socket,
                        &mut message(&mut [iovec(body.view()), iovec(stage.view())]),
                        0,
                    )
                }
            };
            let Some(count) = outcome(count)? else { break };
            self.body = body.skip(count.min(body.len()));
            self.parse(
                stage.view().slice(0, count.saturating_sub(body.len())),
                id,
                offers,
                events,
            )?;
            if count < body.len() + STAGE {
                break;
            }
        }
        Ok(())
    }

    fn parse(
        &mut self,
        mut bytes: View,
        id: ConnId,
        offers: &Offers,
        events: &mut Vec<Event>,
    ) -> io::Result<()> {
        loop {
            if self.header_len < HEADER {
                let taken =
                    Span::from(&mut self.header.as_mut_bytes()[self.header_len..]).fill(bytes);
                (self.header_len, bytes) = (self.header_len + taken, bytes.skip(taken));
                if self.header_len < HEADER {
                    return Ok(());
                }
                self.body = self.begin(offers).ok_or_else(damaged)?;
            }
            let taken = self.body.fill(bytes);
            (self.body, bytes) = (self.body.skip(taken), bytes.skip(taken));
            if !self.body.is_empty() {
                return Ok(());
            }
            self.header_len = 0;
            match self.header.kind.get() {
                WRITE => events.push(Event::Note(id, Note::unpack(self.header.b.get()))),
                REPLY => events.push(Event::Transferred(id)),
                _ => {}
            }
        }
    }

    /// Checks a header, and says where its body goes.
    fn begin(&mut self, offers: &Offers) -> Option<Span<'static>> {
        let (len, a) = (self.header.len.get() as usize, self.header.a.get());
        let within = |whole: Span<'static>, at: u64| {
            (at <= whole.len().checked_sub(len)? as u64).then(|| whole.slice(at as usize, len))
        };
        match self.header.kind.get() {
            WRITE => within(self.memory.span().slice(RING_LEN, RING_LEN), a),
            REPLY => self.reads.pop_front().filter(|to| to.len() == len),
            READ if self.outgoing.len() < 8 * MAX_TRANSFERS => {
                let offer = offers.get(&self.header.b.get())?;
                let memory = *offer.upgrade()?;
                self.push(
                    (REPLY, len, 0, 0),
                    within(memory, a.wrapping_sub(memory.addr()))?,
                    Some(offer.clone()),
                );
                Some(Span::EMPTY)
            }
            _ => None,
        }
    }
}
