//! What a stream keeps while datagrams carry it.

use std::time::Duration;

use weft_transport::{Arrival, Instant, View};

use super::reorder::ReorderBuffer;
use super::sender::{Ack, FIRST_WINDOW, Overtaking, Sender, WINDOW};
use crate::wire::datagram::{Datagram, Front, HeadFlags};

/// How many probes with a reply it takes to conclude that datagrams do not reach the peer.
const CONTRADICTIONS: u8 = 3;

/// What came of a turn to send.
#[derive(Default)]
pub struct Sent {
    pub datagrams: u64,
    pub retransmissions: u64,
    /// The transport had no room for one.
    pub stalled: bool,
    /// A retransmit timer must be set.
    pub timer: Option<Instant>,
}

/// What a turn to send is given.
#[derive(Clone, Copy)]
pub struct Turn {
    /// The longest datagram.
    pub max_len: usize,
    /// Needed only if there is data to send, or in flight.
    pub now: Instant,
    /// Nothing waits for the acknowledgement of this many bytes at the stream's end.
    pub unawaited: usize,
}

#[derive(Default)]
pub struct DatagramState {
    sender: Sender,
    pub(super) reorder: ReorderBuffer,
    echo: u32,
    /// The acknowledgement that has yet to leave.
    owed: Option<Ack>,
    ping_due: Option<Arrival>,
    /// When the earliest retransmit timer fires.
    timer: Option<Instant>,
    /// Probes that had a reply while datagrams had none.
    contradictions: u8,
}

impl DatagramState {
    pub(super) fn new() -> Box<DatagramState> {
        Box::new(DatagramState {
            sender: Sender::new(),
            ..DatagramState::default()
        })
    }

    /// How much may be put in the stream ahead of the acknowledgements. It is what a throttle comes too late for.
    pub(super) fn backlog(state: Option<&DatagramState>) -> usize {
        let window = state.map_or(0, |state| state.sender.window());
        (2 * window.max(FIRST_WINDOW)).min(WINDOW)
    }

    pub fn has_unacknowledged(&self) -> bool {
        self.sender.deadline().is_some()
    }

    /// Asks for an acknowledgement, and wakes the peer for it.
    pub fn ping(&mut self) {
        self.ping_due = Some(Arrival::Wakes);
    }

    /// As `ping`, but a peer that has been allowed to keep silent is not woken. Returns whether it is.
    pub fn prompt(&mut self) -> Arrival {
        let is_excused = self.is_excused();
        *self.ping_due.insert(match self.ping_due {
            None if is_excused => Arrival::Quiet,
            _ => Arrival::Wakes,
        })
    }

    /// Whether all that is in flight has allowed the peer to keep silent.
    pub fn is_excused(&self) -> bool {
        self.has_unacknowledged() && !self.sender.is_owed_ack()
    }

    /// For a peer that is excused: see [`Sender::run_gap`].
    pub fn run_gap(&self) -> Option<Duration> {
        self.is_excused().then(|| self.sender.run_gap())
    }

    /// From when on the peer's silence means something, if data is in flight.
    pub fn awaits_since(&self) -> Option<Instant> {
        self.has_unacknowledged()
            .then(|| self.sender.awaits_since())
    }

    pub fn has_lost(&self) -> bool {
        self.sender.has_lost()
    }

    pub fn owes_ack(&self) -> bool {
        self.owed.is_some()
    }

    pub fn acknowledge(&mut self) {
        self.owed = Some(Ack::AtOnce);
    }

    pub(super) fn is_due(&self) -> bool {
        self.owed == Some(Ack::AtOnce) || self.ping_due.is_some()
    }

    pub(super) fn abandon(&mut self) {
        self.sender.abandon();
    }

    /// Hands `send` an acknowledgement or a ping if one is due, and as much of `unacked` as the window allows.
    /// `front` has the offset of `unacked`.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        front: &mut Front,
        unacked: Option<View>,
        turn: Turn,
        mut send: impl FnMut(&[u8], View, Arrival) -> bool,
    ) -> Sent {
        front.head.echo = self.echo.into();
        if !self.reorder.is_empty() {
            self.reorder.advance(front.head.consumed.get());
            front.set_ranges(self.reorder.ranges());
        }
        let flags = front.head.flags;
        let (start, room, mut sent) = (
            front.head.offset.get(),
            front.room(turn.max_len),
            Sent::default(),
        );
        loop {
            let due =
                unacked.and_then(|bytes| self.sender.due(start..start + bytes.len() as u64, room));
            if due.is_none() && !self.is_due() {
                break;
            }
            let range = due.as_ref().map_or(start..start, |due| due.bytes.clone());
            let (head, serial) = (&mut front.head, self.sender.next_serial());
            head.offset = range.start.into();
            head.serial = serial.into();
            let body = unacked
                .unwrap_or(View::EMPTY)
                .skip((range.start - start) as usize);
            let len = (range.end - range.start) as usize;
            let sent_end = self.sender.sent_end().unwrap_or(start).max(range.end);
            // Unless it is set, nothing new is left to send after this.
            let is_full = unacked.is_some() && self.sender.is_full_after(len);
            let has_more = unacked.is_some_and(|bytes| sent_end < start + bytes.len() as u64);
            let may_hold = has_more || is_full;
            let is_repeat = due.as_ref().is_some_and(|due| due.repeats.is_some());
            let arrival = match self.ping_due {
                _ if is_repeat && !self.sender.is_receiver_polling() => Arrival::Wakes,
                ping => ping.unwrap_or(Arrival::Quiet),
            };
            let ack = if len == 0 || is_full || is_repeat || self.ping_due.is_some() {
                Ack::AtOnce
            } else if has_more && sent_end < start + WINDOW as u64 {
                self.sender.ack_within_burst(len)
            } else if len <= turn.unawaited {
                self.sender.ack_within_run(turn.now)
            } else {
                Ack::AtOnce
            };
            let when = |is_set, flag| if is_set { flag } else { HeadFlags::empty() };
            head.flags = flags
                | when(self.ping_due.is_some(), HeadFlags::PING)
                | when(may_hold, HeadFlags::MORE)
                | when(ack == Ack::Delayed, HeadFlags::DELAY_ACK);
            sent.stalled = !send(front.bytes(), body.slice(0, len), arrival);
            if sent.stalled {
                break;
            }
            self.owed = None;
            if self.ping_due.take().is_some() {
                self.sender.on_ping_sent(serial, turn.now);
            }
            sent.datagrams += 1;
            if let Some(due) = due {
                sent.retransmissions += u64::from(is_repeat);
                self.sender.on_sent(due, ack, turn.now);
            }
            if !may_hold && !is_repeat {
                break;
            }
        }
        sent.timer = self
            .sender
            .deadline()
            .filter(|deadline| self.timer.is_none_or(|timer| *deadline < timer));
        self.timer = sent.timer.or(self.timer);
        sent
    }

    #[inline]
    pub(super) fn on_ack(
        &mut self,
        ack: &Datagram,
        gain: u64,
        overtaking: Overtaking,
        now: impl FnOnce() -> Instant,
    ) {
        self.sender.on_ack(ack, overtaking, now);
        // Only an acknowledgement shows that our datagrams arrive. The peer's may get through while ours do not.
        if gain > 0 {
            self.contradictions = 0;
        }
    }

    /// A ping or a datagram with data has come, and must be acknowledged.
    #[inline]
    pub fn on_numbered(&mut self, serial: u32, ack: Ack) {
        if self.owed != Some(Ack::AtOnce) {
            self.owed = Some(ack);
        }
        // Either end may have dropped its counters while idle, so a serial far behind starts them anew.
        if !(1..1024).contains(&self.echo.wrapping_sub(serial)) || self.reorder.is_empty() {
            self.echo = serial;
        }
    }

    /// Gives back the memory that only long messages need.
    pub(super) fn trim(&mut self) {
        self.sender.trim();
        self.reorder = ReorderBuffer::default();
    }

    /// Until [`put_back`](Self::put_back).
    pub fn lend_reorder_buffer(&mut self) -> ReorderBuffer {
        std::mem::take(&mut self.reorder)
    }

    pub fn put_back(&mut self, reorder: ReorderBuffer) {
        self.reorder = reorder;
    }

    /// If the sender needs a turn: how long the peer has been silent, or zero if nothing has timed out.
    pub fn on_timer(&mut self, now: Instant, rng: &mut fastrand::Rng) -> Option<Duration> {
        if self.timer.is_some_and(|timer| timer > now) {
            return None;
        }
        self.timer = None;
        if self.sender.deadline()? > now {
            return Some(Duration::ZERO);
        }
        if self.is_excused() && self.ping_due.is_none() {
            self.prompt();
            return Some(Duration::ZERO);
        }
        Some(self.sender.on_timeout(now, rng.u8(..)))
    }

    /// Returns true, and stops sending, if it is now clear that datagrams do not reach the peer.
    pub fn on_probe_reply(&mut self) -> bool {
        if self.sender.deadline().is_none() {
            return false;
        }
        self.contradictions += 1;
        if self.contradictions >= CONTRADICTIONS {
            self.sender.abandon();
        }
        self.contradictions >= CONTRADICTIONS
    }
}
