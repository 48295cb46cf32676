//! The sending half of a stream that goes by datagram: loss recovery and congestion control.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use weft_transport::Instant;

use crate::wire::datagram::{Datagram, HeadFlags};

/// How far past the consumed offset a sender may go.
pub const WINDOW: usize = 96 << 10;
/// A datagram is lost once one that was sent this many later has arrived.
const REORDERING: u32 = 3;
/// The congestion window's start and floor, in bytes.
pub const FIRST_WINDOW: usize = 16 << 10;
const MIN_WINDOW: usize = 1;
/// A run is datagrams that each leave within two round trips of the last. Only one in `ACK_EVERY` of them asks for an
/// acknowledgement, provided that runs have lately been longer than this. A shorter one would not earn the ping that
/// its end may need.
const RUN: u8 = 4;
const ACK_EVERY: u8 = 16;

/// When the receiver acknowledges a datagram.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ack {
    AtOnce,
    /// With a later datagram of either end.
    Delayed,
}

/// What it means that later datagrams have arrived before one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Overtaking {
    ShowsLoss,
    /// Only a timeout shows a loss.
    IsUsual,
}

/// The round trip, as in RFC 6298. All is in nanoseconds.
#[derive(Default)]
struct Rtt {
    smoothed: u64,
    variation: u64,
}

impl Rtt {
    const MIN_TIMEOUT: u64 = 10_000_000;
    const MAX_TIMEOUT: u64 = 1_000_000_000;

    fn update(&mut self, sample: Duration) {
        let sample = sample.as_nanos() as u64;
        if self.smoothed == 0 {
            self.variation = sample / 2;
            self.smoothed = sample.max(1);
        } else {
            self.variation = (3 * self.variation + self.smoothed.abs_diff(sample)) / 4;
            self.smoothed = (7 * self.smoothed + sample).div_ceil(8);
        }
    }

    /// `jitter` adds up to a half.
    #[inline]
    fn deadline(&self, now: Instant, backoff: u32, jitter: u8) -> Instant {
        let measured = self.smoothed + 4 * self.variation;
        let nanos = (measured.max(Self::MIN_TIMEOUT) << backoff.min(7)).min(Self::MAX_TIMEOUT);
        Instant::from_nanos(now.as_nanos() + nanos + nanos * u64::from(jitter) / 512)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    InFlight,
    Arrived,
    Lost,
}

struct Segment {
    bytes: Range<u64>,
    serial: u32,
    sent_at: Instant,
    fate: Fate,
}

impl Segment {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// What to put in the next datagram.
pub struct Due {
    pub bytes: Range<u64>,
    pub serial: u32,
    /// The segment that this repeats.
    pub repeats: Option<usize>,
}

/// Additive increase, multiplicative decrease, and a timeout from the measured round trip.
#[derive(Default)]
pub struct Sender {
    segments: VecDeque<Segment>,
    in_flight: usize,
    lost: usize,
    /// The serial of the latest datagram.
    serial: u32,
    /// That of the latest ping.
    ping: Option<u32>,
    window: usize,
    threshold: usize,
    /// Losses up to this serial have already shrunk the window.
    recovery: u32,
    rtt: Rtt,
    timeouts: u32,
    /// Its application sent the latest acknowledgement, and nothing has timed out since.
    is_receiver_polling: bool,
    /// The last sign of progress.
    heard_at: Instant,
    retry_at: Instant,
    /// When the latest data left.
    sent_at: Instant,
    /// Gains one for each datagram of a run, and loses [`RUN`] at its end.
    run: u8,
    /// How many in a row have had [`Ack::Delayed`].
    delayed: u8,
    /// How far an acknowledgement has been asked for, and since when one is owed.
    asked_end: u64,
    asked_at: Instant,
}

impl Sender {
    pub fn new() -> Sender {
        Sender {
            window: FIRST_WINDOW,
            threshold: WINDOW,
            ..Sender::default()
        }
    }

    /// Forgets what is in flight, because a connection takes over.
    pub fn abandon(&mut self) {
        self.segments.clear();
        self.in_flight = 0;
        self.lost = 0;
        self.timeouts = 0;
    }

    pub fn trim(&mut self) {
        self.segments.shrink_to(4);
    }

    pub fn deadline(&self) -> Option<Instant> {
        (!self.segments.is_empty()).then_some(self.retry_at)
    }

    /// Whether a datagram is known to be lost, and has yet to be repeated.
    pub fn has_lost(&self) -> bool {
        self.lost > 0
    }

    /// Whether a repeat is likely to be found with no wake-up.
    pub fn is_receiver_polling(&self) -> bool {
        self.is_receiver_polling
    }

    pub fn window(&self) -> usize {
        self.window
    }

    /// Whether the window is full once `len` more bytes are in flight.
    pub fn is_full_after(&self, len: usize) -> bool {
        self.in_flight + len >= self.window
    }

    /// Where the bytes that have never been sent begin, if any that were sent are unacknowledged.
    pub fn sent_end(&self) -> Option<u64> {
        self.segments.back().map(|last| last.bytes.end)
    }

    /// Whether the receiver has been asked for an acknowledgement that has not come.
    #[inline]
    pub fn is_owed_ack(&self) -> bool {
        let first = self.segments.front();
        first.is_some_and(|first| first.bytes.start < self.asked_end)
    }

    /// From when on the receiver's silence means something.
    pub fn awaits_since(&self) -> Instant {
        if self.is_owed_ack() {
            self.asked_at
        } else {
            self.sent_at
        }
    }

    /// After so long with no datagram, a run is over.
    pub fn run_gap(&self) -> Duration {
        Duration::from_nanos(2 * self.rtt.smoothed)
    }

    #[inline]
    fn continues_run(&self, now: Instant) -> bool {
        now.as_nanos().wrapping_sub(self.sent_at.as_nanos()) < 2 * self.rtt.smoothed
    }

    /// What to ask for with `len` new bytes that others follow at once. Two acknowledgements keep a window moving.
    pub fn ack_within_burst(&self, len: usize) -> Ack {
        if self.delayed < ACK_EVERY - 1 && usize::from(self.delayed + 1) * len < self.window / 2 {
            Ack::Delayed
        } else {
            Ack::AtOnce
        }
    }

    /// What to ask for with new data for whose acknowledgement nothing waits.
    #[inline]
    pub fn ack_within_run(&self, now: Instant) -> Ack {
        let is_due = self.delayed >= ACK_EVERY - 1 && !self.segments.is_empty();
        if self.run >= RUN && self.continues_run(now) && !is_due {
            Ack::Delayed
        } else {
            Ack::AtOnce
        }
    }

    /// The datagram that is about to be counted ends at `end`.
    #[inline]
    fn expect(&mut self, ack: Ack, end: u64, now: Instant) {
        if !self.is_owed_ack() {
            self.asked_at = now;
            self.restart_timer(now);
        }
        if self.segments.is_empty() {
            self.delayed = 0;
        }
        if ack == Ack::Delayed {
            self.delayed += 1;
        } else {
            self.delayed = 0;
            self.asked_end = self.asked_end.max(end);
        }
    }

    #[inline]
    fn restart_timer(&mut self, now: Instant) {
        self.heard_at = now;
        self.retry_at = self.rtt.deadline(now, self.timeouts, 0);
    }

    /// The next datagram of at most `room` bytes, if the window allows one.
    #[inline]
    pub fn due(&self, unacked: Range<u64>, room: usize) -> Option<Due> {
        let serial = self.next_serial();
        let probing = self.timeouts > 0 && self.lost > 0;
        if self.in_flight >= self.window && !probing {
            return None;
        }
        if self.lost > 0 {
            let index = self
                .segments
                .iter()
                .position(|segment| segment.fate == Fate::Lost)?;
            let bytes = &self.segments[index].bytes;
            return Some(Due {
                bytes: bytes.start.max(unacked.start)..bytes.end,
                serial,
                repeats: Some(index),
            });
        }
        let start = self.sent_end().unwrap_or(unacked.start);
        let end = unacked
            .end
            .min(start + room as u64)
            .min(unacked.start + WINDOW as u64);
        (start < end).then_some(Due {
            bytes: start..end,
            serial,
            repeats: None,
        })
    }

    #[inline]
    pub fn on_sent(&mut self, due: Due, ack: Ack, now: Instant) {
        self.expect(ack, due.bytes.end, now);
        self.run = if self.continues_run(now) {
            (2 * RUN).min(self.run + 1)
        } else {
            self.run.saturating_sub(RUN)
        };
        self.sent_at = now;
        let segment = Segment {
            bytes: due.bytes,
            serial: due.serial,
            sent_at: now,
            fate: Fate::InFlight,
        };
        self.serial = due.serial;
        self.in_flight += segment.len();
        self.lost -= usize::from(due.repeats.is_some());
        match due.repeats {
            Some(index) => self.segments[index] = segment,
            None => self.segments.push_back(segment),
        }
    }

    pub fn next_serial(&self) -> u32 {
        self.serial.wrapping_add(1)
    }

    /// A ping leaves long after the data before it, so its echo shows that what has not arrived is lost.
    pub fn on_ping_sent(&mut self, serial: u32, now: Instant) {
        if let Some(end) = self.sent_end() {
            self.expect(Ack::AtOnce, end, now);
        }
        self.serial = serial;
        self.ping = Some(serial);
    }

    #[inline]
    pub fn on_ack(
        &mut self,
        ack: &Datagram,
        overtaking: Overtaking,
        now: impl FnOnce() -> Instant,
    ) {
        if !self.segments.is_empty() {
            self.review_segments(ack, overtaking, now());
        }
    }

    fn review_segments(&mut self, ack: &Datagram, overtaking: Overtaking, now: Instant) {
        self.is_receiver_polling = !ack.head.flags.contains(HeadFlags::WOKEN);
        let echo = ack.head.echo.get();
        let patience = match overtaking {
            _ if self.timeouts > 0 => 1,
            Overtaking::ShowsLoss if self.ping == Some(echo) => 1,
            Overtaking::ShowsLoss => REORDERING,
            Overtaking::IsUsual => u32::MAX,
        };
        let (mut gained, mut congested, mut sample) = (0, false, None);
        for segment in self
            .segments
            .iter_mut()
            .filter(|segment| segment.fate != Fate::Arrived)
        {
            let later = patience..=self.serial.wrapping_sub(segment.serial);
            let overtaken = later.contains(&echo.wrapping_sub(segment.serial));
            let fate = if ack.acknowledges(&segment.bytes) {
                gained += segment.len();
                sample = sample.or((segment.serial == echo).then_some(segment.sent_at));
                Fate::Arrived
            } else if segment.fate == Fate::InFlight
                && overtaken
                && segment.bytes.start < ack.described_end()
            {
                congested |= segment.serial.wrapping_sub(self.recovery) as i32 > 0;
                Fate::Lost
            } else {
                continue;
            };
            match std::mem::replace(&mut segment.fate, fate) {
                Fate::InFlight => self.in_flight -= segment.len(),
                _ => self.lost -= 1,
            }
            self.lost += usize::from(fate == Fate::Lost);
        }
        while self
            .segments
            .front()
            .is_some_and(|first| first.bytes.end <= ack.head.consumed.get())
        {
            self.segments.pop_front();
        }
        // On a path that is longer than the first timeout, every datagram is repeated before its echo comes.
        let is_unmeasured = self.rtt.smoothed == 0 && gained > 0 && self.timeouts > 0;
        if let Some(sent_at) = sample.or(is_unmeasured.then_some(self.heard_at)) {
            self.rtt.update(now - sent_at);
        }
        if congested {
            self.shrink();
        } else if self.window < self.threshold {
            self.window += gained;
        } else {
            // A step for each window. Short messages take short steps, which must not round to nothing in a short window.
            let step = gained.min(4096);
            let growth = gained * step / self.window.max(step);
            self.window = (self.window + growth).min(WINDOW);
        }
        if gained > 0 {
            self.timeouts = 0;
            self.restart_timer(now);
        }
    }

    fn shrink(&mut self) {
        self.window = (self.window / 2).max(MIN_WINDOW);
        self.threshold = self.window;
        self.recovery = self.serial;
    }

    /// Nothing came back in time. One segment is repeated, and its acknowledgement tells what else is missing.
    /// Returns how long the peer has been silent.
    pub fn on_timeout(&mut self, now: Instant, jitter: u8) -> Duration {
        self.timeouts += 1;
        self.is_receiver_polling = false;
        // Or else the repeat would start the timer afresh.
        self.asked_end = self.sent_end().unwrap_or(0);
        // The first timeout mostly means that the peer was not scheduled.
        if self.timeouts > 1 {
            self.shrink();
        }
        match self
            .segments
            .iter_mut()
            .find(|segment| segment.fate != Fate::Arrived)
        {
            Some(first) if first.fate == Fate::InFlight => {
                first.fate = Fate::Lost;
                self.in_flight -= first.len();
                self.lost += 1;
            }
            Some(_) => {}
            // With everything arrived and not consumed, the receiver has dropped its reorder buffer.
            None => {
                for segment in &mut self.segments {
                    segment.fate = Fate::Lost;
                }
                self.lost = self.segments.len();
            }
        }
        self.retry_at = self.rtt.deadline(now, self.timeouts, jitter);
        now - self.heard_at
    }
}
