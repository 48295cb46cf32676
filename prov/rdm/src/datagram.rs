//! Carrying a stream over datagrams: the header, the sender's recovery and the receiver's reassembly.

use std::collections::VecDeque;
use std::ops::Range;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::hello::JobKey;
use crate::mem::View;
use crate::tape::Tape;
use crate::{MILLISECOND, SECOND, Time};

/// How far past the consumed offset a sender may go.
pub const WINDOW: usize = 96 << 10;
pub const HEAD_LEN: usize = size_of::<Head>();
const RANGES: usize = 4;
/// A datagram is lost once one that was sent this many later has arrived.
const REORDERING: u32 = 3;
const MIN_TIMEOUT: Time = 10 * MILLISECOND;
const FIRST_TIMEOUT: Time = 100 * MILLISECOND;
/// The congestion window's start and floor, in bytes.
const FIRST_WINDOW: usize = 16 << 10;
const MIN_WINDOW: usize = 1;

/// Flag: the sender's name follows the header.
pub const NAMED: u8 = 1;
/// Flag: the sender would give this stream a connection.
pub const WILLING: u8 = 2;
/// Flag: answer even though there is no data.
pub const PING: u8 = 4;
/// Flag: the sender is closing its endpoint, and has nothing more to deliver.
pub const GOODBYE: u8 = 8;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    pub version: u8,
    pub flags: u8,
    pub epoch: U16,
    /// Numbers the data datagrams of a stream, retransmissions included.
    pub serial: U32,
    pub from: U64,
    pub to: U64,
    /// Signs the fields above.
    signature: U32,
    /// The highest serial that has arrived.
    pub echo: U32,
    /// Where the data belongs in the stream.
    pub offset: U64,
    pub consumed: U64,
    /// Starts and ends of what has arrived past `consumed`, relative to it. Unused ones are empty.
    ranges: [[U32; 2]; RANGES],
}

impl Head {
    fn signature_under(&self, key: &JobKey) -> u32 {
        key.sign(&self.as_bytes()[..std::mem::offset_of!(Head, signature)]) as u32
    }

    pub fn sign(&mut self, key: &JobKey) {
        self.signature = self.signature_under(key).into();
    }

    pub fn is_signed_by(&self, key: &JobKey) -> bool {
        self.signature == self.signature_under(key)
    }

    fn has(&self, bytes: &Range<u64>) -> bool {
        let consumed = self.consumed.get();
        let covers = |[from, to]: &[U32; 2]| {
            consumed + u64::from(from.get()) <= bytes.start.max(consumed)
                && bytes.end <= consumed + u64::from(to.get())
        };
        bytes.end <= consumed || self.ranges.iter().any(covers)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Flying,
    Arrived,
    Lost,
}

struct Segment {
    bytes: Range<u64>,
    serial: u32,
    sent_at: Time,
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

/// The sending half: additive increase, multiplicative decrease, and a timeout from the measured round trip.
pub struct Flight {
    segments: VecDeque<Segment>,
    flying: usize,
    lost: usize,
    /// The serial of the latest datagram.
    serial: u32,
    window: usize,
    threshold: usize,
    /// Losses up to this serial have already shrunk the window.
    recovery: u32,
    smoothed: Time,
    variation: Time,
    timeouts: u32,
    /// The last sign of progress.
    pub heard_at: Time,
    retry_at: Time,
}

impl Flight {
    pub fn new() -> Flight {
        Flight {
            segments: VecDeque::new(),
            flying: 0,
            lost: 0,
            serial: 0,
            window: FIRST_WINDOW,
            threshold: WINDOW,
            recovery: 0,
            smoothed: 0,
            variation: 0,
            timeouts: 0,
            heard_at: 0,
            retry_at: 0,
        }
    }

    /// Forgets what is in flight, because a connection has taken over.
    pub fn abandon(&mut self) {
        self.segments.clear();
        (self.flying, self.lost, self.timeouts) = (0, 0, 0);
    }

    pub fn deadline(&self) -> Option<Time> {
        (!self.segments.is_empty()).then_some(self.retry_at)
    }

    fn timeout(&self) -> Time {
        let measured = if self.smoothed == 0 {
            FIRST_TIMEOUT
        } else {
            self.smoothed + 4 * self.variation
        };
        (measured.max(MIN_TIMEOUT) << self.timeouts.min(7)).min(SECOND)
    }

    /// The next datagram for a stream whose unacknowledged bytes are `held`, if the window allows one.
    pub fn due(&self, held: Range<u64>, room: usize) -> Option<Due> {
        let serial = self.serial.wrapping_add(1);
        let probing = self.timeouts > 0 && self.lost > 0;
        if self.flying >= self.window && !probing {
            return None;
        }
        if self.lost > 0 {
            let index = self
                .segments
                .iter()
                .position(|segment| segment.fate == Fate::Lost)?;
            let bytes = &self.segments[index].bytes;
            return Some(Due {
                bytes: bytes.start.max(held.start)..bytes.end,
                serial,
                repeats: Some(index),
            });
        }
        let start = self
            .segments
            .back()
            .map_or(held.start, |last| last.bytes.end);
        let end = held
            .end
            .min(start + room as u64)
            .min(held.start + WINDOW as u64);
        (start < end).then_some(Due {
            bytes: start..end,
            serial,
            repeats: None,
        })
    }

    pub fn sent(&mut self, due: Due, now: Time) {
        if self.segments.is_empty() {
            (self.heard_at, self.retry_at) = (now, now + self.timeout());
        }
        let segment = Segment {
            bytes: due.bytes,
            serial: due.serial,
            sent_at: now,
            fate: Fate::Flying,
        };
        self.serial = due.serial;
        self.flying += segment.len();
        match due.repeats {
            Some(index) => (self.segments[index], self.lost) = (segment, self.lost - 1),
            None => self.segments.push_back(segment),
        }
    }

    pub fn hear(&mut self, head: &Head, now: Time) {
        let echo = head.echo.get();
        // With every range in use, the header says nothing about the bytes after the last.
        let last_end = u64::from(head.ranges[RANGES - 1][1].get());
        let described = if last_end == 0 {
            u64::MAX
        } else {
            head.consumed.get() + last_end
        };
        let patience = if self.timeouts > 0 { 1 } else { REORDERING };
        let (mut gained, mut congested, mut sample) = (0, false, None);
        for segment in self
            .segments
            .iter_mut()
            .filter(|segment| segment.fate != Fate::Arrived)
        {
            let overtaken = (patience..=self.serial.wrapping_sub(segment.serial))
                .contains(&echo.wrapping_sub(segment.serial));
            let fate = if head.has(&segment.bytes) {
                gained += segment.len();
                sample = sample.or((segment.serial == echo).then(|| now - segment.sent_at));
                Fate::Arrived
            } else if segment.fate == Fate::Flying && overtaken && segment.bytes.start < described {
                congested |= segment.serial.wrapping_sub(self.recovery) as i32 > 0;
                Fate::Lost
            } else {
                continue;
            };
            match std::mem::replace(&mut segment.fate, fate) {
                Fate::Flying => self.flying -= segment.len(),
                _ => self.lost -= 1,
            }
            self.lost += usize::from(fate == Fate::Lost);
        }
        while self
            .segments
            .front()
            .is_some_and(|first| first.bytes.end <= head.consumed.get())
        {
            self.segments.pop_front();
        }
        if let Some(sample) = sample {
            let first = self.smoothed == 0;
            self.variation = if first {
                sample / 2
            } else {
                (3 * self.variation + self.smoothed.abs_diff(sample)) / 4
            };
            self.smoothed = if first {
                sample.max(1)
            } else {
                (7 * self.smoothed + sample).div_ceil(8)
            };
        }
        if congested {
            self.shrink();
        } else if self.window < self.threshold {
            self.window += gained;
        } else {
            self.window =
                (self.window + gained * gained.min(4096) / self.window.max(4096)).min(WINDOW);
        }
        if gained > 0 {
            self.timeouts = 0;
            (self.heard_at, self.retry_at) = (now, now + self.timeout());
        }
    }

    fn shrink(&mut self) {
        self.window = (self.window / 2).max(MIN_WINDOW);
        (self.threshold, self.recovery) = (self.window, self.serial);
    }

    /// Nothing came back in time. One segment is repeated, and its answer tells what else is missing.
    pub fn expire(&mut self, now: Time, jitter: u8) {
        self.timeouts += 1;
        // The first timeout mostly means that the peer was not scheduled.
        if self.timeouts > 1 {
            self.shrink();
        }
        // With everything arrived and not consumed, the receiver has dropped its reassembly.
        if self
            .segments
            .iter()
            .all(|segment| segment.fate == Fate::Arrived)
        {
            self.segments
                .iter_mut()
                .for_each(|segment| segment.fate = Fate::Lost);
            self.lost = self.segments.len();
        } else if let Some(first) = self
            .segments
            .iter_mut()
            .find(|segment| segment.fate != Fate::Arrived)
            && first.fate == Fate::Flying
        {
            first.fate = Fate::Lost;
            self.flying -= first.len();
            self.lost += 1;
        }
        self.retry_at = now + self.timeout() + self.timeout() * Time::from(jitter) / 512;
    }
}

/// The receiving half: bytes that have arrived and do not yet make the next whole frame.
#[derive(Default)]
pub struct Assembly {
    /// The stream offset of the tape's first byte.
    base: u64,
    tape: Tape,
    /// Sorted, apart and not empty.
    ranges: Vec<Range<u64>>,
}

impl Assembly {
    /// Bounds the work that scattered datagrams can cause.
    const MAX_RANGES: usize = 128;

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Drops everything before `consumed`.
    pub fn advance(&mut self, consumed: u64) {
        self.tape.pop((consumed - self.base) as usize);
        self.base = consumed;
        self.ranges.retain_mut(|range| {
            range.start = range.start.max(consumed);
            !range.is_empty()
        });
    }

    /// Stores bytes that lie within a window of the base.
    pub fn insert(&mut self, offset: u64, bytes: View) {
        let mut new = offset..offset + bytes.len() as u64;
        let first = self.ranges.partition_point(|range| range.end < new.start);
        let last = self.ranges.partition_point(|range| range.start <= new.end);
        if new.is_empty() || first == last && first > 0 && self.ranges.len() >= Self::MAX_RANGES {
            return;
        }
        match (offset - self.base) as usize {
            at if at == self.tape.len() => self.tape.push(bytes),
            at => _ = self.tape.span(at, bytes.len()).fill(bytes),
        }
        if first < last {
            new = new.start.min(self.ranges[first].start)..new.end.max(self.ranges[last - 1].end);
        }
        self.ranges.splice(first..last, [new]);
    }

    /// The unbroken bytes from the base on.
    pub fn ready(&self) -> View<'_> {
        let first = self.ranges.first().filter(|range| range.start == self.base);
        self.tape.view().slice(
            0,
            first.map_or(0, |range| (range.end - range.start) as usize),
        )
    }

    pub fn describe(&self, head: &mut Head) {
        for (slot, range) in head.ranges.iter_mut().zip(&self.ranges) {
            *slot = [range.start, range.end].map(|offset| ((offset - self.base) as u32).into());
        }
    }
}
