//! A connection as the carrier of a stream: its phases, and how ring positions become stream offsets.

use weft_transport::{
    ConnId, NAME_LEN, Name, RingUpdate, RingWrite, Route, Span, UpdateFlags, View,
};

use super::record::Stream;
use super::ring::{Departure, Ring};
use super::sizing::Sizing;
use super::usage::Usage;
use crate::keys::PeerId;
use crate::wire::{Frame, FrameFlags, Header, Malformed};

/// The length of the `Open` frame, which is in the ring and not in the stream.
pub(super) const OPEN_LEN: u64 = 24 + NAME_LEN as u64;

/// How a new operation reaches an open connection's ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// At once, since nothing is queued that it could overtake.
    Direct,
    Queued,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Probing,
    /// Waiting for the first ring update of the end that connected.
    Accepted,
    Open(Path),
    /// Nothing more is written. Each end says so in a closing update.
    Draining {
        sent: bool,
        heard: bool,
    },
}

/// Only [`Streams`](super::Streams) and [`Carrier`] change it.
pub struct Connection {
    pub id: ConnId,
    pub peer: PeerId,
    pub route: Route,
    pub phase: Phase,
    pub ring: Ring,
    pub sizing: Sizing,
    /// What turns a ring position into a stream offset, with wrapping. The peer's comes with its `Open`.
    pub(super) tx_base: u64,
    pub(super) rx_base: Option<u64>,
    /// While a request awaits its reply, the request's digest. Then what each end's `Open` must quote.
    pub proof: u64,
    pub(super) is_proven: bool,
    /// Our `Open`, and the peer's, said that some rendezvous buffers are gone, so none may be read.
    pub sent_stale: bool,
    pub heard_stale: bool,
    /// One end waits for the other, so the next ring update is news even if it brings nothing.
    pub is_awaited: bool,
}

impl Connection {
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open(_))
    }

    /// Whether our side of the stream is in the ring.
    #[inline]
    pub fn carries(&self) -> bool {
        matches!(self.phase, Phase::Open(_) | Phase::Draining { .. })
    }

    pub fn awaits_reply(&self) -> bool {
        matches!(self.phase, Phase::Connecting | Phase::Probing)
    }

    /// Whether it was accepted for a request that may yet turn out to be a replay.
    pub fn is_unproven(&self) -> bool {
        self.phase == Phase::Accepted && !self.is_proven
    }

    /// Whether the peer's `Open` has come.
    pub fn has_heard_open(&self) -> bool {
        self.rx_base.is_some()
    }

    pub(super) fn acked(&self) -> u64 {
        self.tx_base.wrapping_add(self.ring.acked().max(OPEN_LEN))
    }
}

/// What a ring has next.
pub enum Incoming<'a> {
    Nothing,
    Frame(Header, View<'a>),
    /// The frame that starts a connection, for [`Carrier::on_open`].
    Open(Header, View<'a>),
}

/// A connection with the stream that it carries, looked up once for all the steps of a message.
pub struct Carrier<'a> {
    pub(super) conn: &'a mut Connection,
    pub(super) stream: &'a mut Stream,
    pub(super) usage: &'a mut Usage,
}

impl Carrier<'_> {
    #[inline]
    pub fn conn(&self) -> &Connection {
        self.conn
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.stream.is_busy()
    }

    /// Counts one operation to or from the peer.
    #[inline(always)]
    pub fn count_use(&mut self, bytes: usize) {
        if self.conn.route.is_capped() {
            self.usage.count(&mut self.stream.usage, bytes);
            if self.conn.is_open() {
                self.usage.touch(self.conn.id);
            }
        }
    }

    /// Starts an operation's frame in the ring, and returns the room for its payload.
    #[inline(always)]
    pub fn append(&mut self, header: Header, frame: &Frame) -> Option<Span<'_>> {
        let room = self.conn.ring.reserve(header.size())?;
        self.stream.bytes_sent += header.payload_len() as u64;
        Some(header.write(frame, room))
    }

    /// See [`Ring::departure`].
    #[inline(always)]
    pub fn departure(&mut self, polls: u32) -> Departure {
        self.conn.ring.departure(polls)
    }

    /// Before a flush. If that `is_late`, the application has left the frames that are still unsent.
    pub fn review_burst_limit(&mut self, polls: u32, is_late: bool) {
        let ring = &mut self.conn.ring;
        if is_late && !ring.all_sent() {
            ring.on_abandoned_burst();
        }
        ring.review_burst_limit(polls);
    }

    #[inline]
    pub fn set_awaited(&mut self, is_awaited: bool) {
        self.conn.is_awaited = is_awaited;
    }

    /// The write with no bytes that the peer waits for, if any: credits, or our end of a drain. That end must wait
    /// for the reads and writes that `has_rma` speaks of.
    pub fn next_update(&self, has_rma: impl FnOnce() -> bool) -> Option<RingWrite> {
        let ring = &self.conn.ring;
        let mut write = ring.credit_write();
        let mut is_due = ring.is_update_due() && !ring.all_credited();
        if let Phase::Draining { sent, heard } = self.conn.phase {
            let is_last = ring.all_sent() && !has_rma();
            write.update.flags.set(UpdateFlags::CLOSING, is_last);
            is_due |= is_last && !sent || heard && !ring.all_credited();
        }
        is_due.then_some(write)
    }

    #[inline(always)]
    pub fn on_written(&mut self, write: RingWrite) {
        self.conn.ring.on_written(write);
        if write.update.flags.contains(UpdateFlags::CLOSING)
            && let Phase::Draining { sent, .. } = &mut self.conn.phase
        {
            *sent = true;
        }
    }

    #[inline(always)]
    pub fn on_update(&mut self, update: RingUpdate) -> Result<(), Malformed> {
        self.conn.ring.on_update(update)
    }

    /// Consumes the next frame that is new. A new connection repeats what was not acknowledged, and some of that may
    /// have been consumed.
    ///
    /// # Safety
    /// The bytes must not be used once the connection is closed.
    #[inline(always)]
    pub unsafe fn next_frame<'b>(&mut self) -> Result<Incoming<'b>, Malformed> {
        // SAFETY: our caller makes the same promise.
        while let Some((position, header, bytes)) = unsafe { self.conn.ring.next_frame()? } {
            let Some(base) = self.conn.rx_base else {
                return Ok(Incoming::Open(header, bytes));
            };
            let offset = base.wrapping_add(position);
            if offset >= self.stream.consumed {
                self.stream.consumed = offset + bytes.len() as u64;
                return Ok(Incoming::Frame(header, bytes));
            }
        }
        Ok(Incoming::Nothing)
    }

    /// Takes the peer's first frame, and returns the name in it, which must be of `incarnation`.
    pub fn on_open(
        &mut self,
        header: Header,
        bytes: View,
        incarnation: u64,
    ) -> Result<Name, Malformed> {
        let Frame::Open { offset, proof } = Frame::read(header, bytes)? else {
            return Err(Malformed("a connection does not start with Open"));
        };
        if proof != self.conn.proof {
            return Err(Malformed("a connection does not answer its challenge"));
        }
        self.conn.is_proven = true;
        let name = Name::parse(&header.payload(bytes).to_vec());
        let name = name.map_err(|bad| Malformed(bad.text()))?;
        if name.id() != incarnation || offset > self.stream.consumed {
            return Err(Malformed(
                "a connection resumes a stream that this end does not have",
            ));
        }
        self.conn.rx_base = Some(offset.wrapping_sub(header.size() as u64));
        self.conn.heard_stale = header.flags().contains(FrameFlags::STALE);
        Ok(name)
    }
}
