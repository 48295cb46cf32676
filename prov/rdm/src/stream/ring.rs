//! The accounts of a connection's two rings: what is written, sent, acknowledged and consumed.

use weft_transport::{
    Direction, Loan, MAX_UNACKED, MAX_WINDOW, MAX_WRITE, RingUpdate, RingWrite, Rings, Span,
    UpdateFlags, View,
};

use crate::wire::{FrameFlags, Header, MAX_FRAME, MAX_PAYLOAD, Malformed};

/// Positions count bytes since the connection opened. A frame at position `p` starts at `p % size`.
pub struct Ring {
    rings: Rings,
    /// The size of the ring that this end writes, and how much of it may be unacknowledged. That is 0 while it moves.
    size: u64,
    capacity: u64,
    /// A frame has found no room since the last credits, and how often that has happened lately.
    is_stalled: bool,
    stalls: u8,
    /// With more than this unacknowledged, the next frame may not fit.
    roomy: u64,
    written: u64,
    sent: u64,
    acked: u64,
    /// The end of the last frame that reached the ring's end. What follows it starts near the beginning.
    wrap: u64,
    /// Where each unacknowledged write ends.
    write_ends: [u64; MAX_WINDOW],
    writes: usize,
    acked_writes: usize,
    /// For the peer's ring: its size less one, a quarter of it, and the most that it can hold with its slack.
    rx_mask: u64,
    rx_quarter: u64,
    rx_most: u64,
    arrived: u64,
    consumed: u64,
    /// How much room the peer has been given back.
    credited: u64,
    /// Counts the peer's writes down to our next update.
    writes_left: u8,
    writes_per_update: u8,
    /// The peer waits for our next update.
    update_due: bool,
    /// The engine's count of polls at the latest message, and how many messages have had that count.
    burst: (u32, u8),
    /// How many of those leave at once. It is the transport's limit, unless raised until that count of `writes`.
    burst_limit: u8,
    raised_until: usize,
    /// Our latest write had [`UpdateFlags::MORE`].
    said_more: bool,
}

/// When a frame that has just been put in the ring can leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Now,
    /// Now, but the next frame may have to wait, so the write must say that more may follow.
    Last,
    /// After the next poll, with the rest of its burst.
    AfterPoll,
    /// When credits come.
    AfterCredits,
}

const TWO_FRAMES: usize = 2 * MAX_FRAME;
/// How far past its tail a sender takes the ring's lines back from whoever read them in the last lap. On shm the
/// receiver's own prefetches would undo that any nearer, and further measures slower.
const WRITE_AHEAD: usize = 128;
/// For how many writes one abandoned burst switches coalescing off.
const RAISED_WRITES: usize = 1024;

/// The last eighth of a window is for what the peer writes while the credits are on their way.
fn writes_per_update(window: u8) -> u8 {
    window - window / 8
}

impl Ring {
    /// # Safety
    /// It must not be used once the rings' connection is closed.
    pub unsafe fn new(rings: Rings) -> Ring {
        let mut ring = Ring {
            rings,
            size: 0,
            capacity: 0,
            is_stalled: false,
            stalls: 0,
            roomy: 0,
            written: 0,
            sent: 0,
            acked: 0,
            wrap: 0,
            write_ends: [0; MAX_WINDOW],
            writes: 0,
            acked_writes: 0,
            rx_mask: 0,
            rx_quarter: 0,
            rx_most: 0,
            arrived: 0,
            consumed: 0,
            credited: 0,
            writes_left: writes_per_update(rings.window),
            writes_per_update: writes_per_update(rings.window),
            update_due: false,
            burst: (0, 0),
            burst_limit: rings.burst,
            raised_until: 0,
            said_more: false,
        };
        // SAFETY: the caller's promise.
        unsafe {
            ring.move_to(Direction::Tx, rings.tx, rings.size);
            ring.move_to(Direction::Rx, rings.rx, rings.rx_size);
        }
        ring
    }

    /// Goes on in other memory, or at another size. Positions keep their meaning.
    ///
    /// # Safety
    /// As for `new`. The ring must be empty.
    pub unsafe fn move_to(&mut self, which: Direction, memory: Loan, size: u32) {
        if which == Direction::Rx {
            self.rings.rx = memory;
            self.rx_mask = size.saturating_sub(1).into();
            self.rx_quarter = (size / 4).into();
            // The old ring's last frames have yet to be credited.
            self.rx_most = self.rx_most.max(u64::from(size) + MAX_FRAME as u64);
            return;
        }
        self.rings.tx = memory;
        self.size = size.into();
        self.capacity = self.size.min(MAX_UNACKED as u64);
        let slack = self.tx().len() - size as usize;
        let longest = slack.min(MAX_FRAME - MAX_PAYLOAD + self.max_payload());
        self.roomy = self.capacity.saturating_sub(longest as u64);
        self.is_stalled = false;
        self.stalls = 0;
    }

    pub fn freeze(&mut self) {
        self.capacity = 0;
        self.roomy = 0;
    }

    pub fn least_size(&self) -> u32 {
        self.rings.least_size
    }

    pub fn is_large(&self) -> bool {
        self.size > self.least_size().into()
    }

    /// The ring holds two segments of this length, so that one is filled while the other is consumed.
    pub fn max_payload(&self) -> usize {
        match self.size as usize {
            size @ ..TWO_FRAMES => (size / 2).saturating_sub(MAX_FRAME - MAX_PAYLOAD).max(64),
            _ => MAX_PAYLOAD,
        }
    }

    pub fn stalls(&self) -> u8 {
        self.stalls
    }

    pub fn forget_stalls(&mut self) {
        self.stalls = 0;
    }

    pub fn is_empty(&self) -> bool {
        self.acked == self.written
    }

    pub fn all_consumed(&self) -> bool {
        self.consumed == self.arrived
    }

    /// The ring of a connection that is not up yet: it has no room.
    pub fn unopened() -> Ring {
        let none = Span::EMPTY.into();
        // SAFETY: it has no memory.
        unsafe {
            Ring::new(Rings {
                tx: none,
                rx: none,
                size: 0,
                rx_size: 0,
                least_size: 0,
                window: 0,
                burst: 0,
                eager: 0,
            })
        }
    }

    #[inline(always)]
    fn tx(&self) -> Span<'_> {
        // SAFETY: what `new` was promised.
        unsafe { self.rings.tx.span() }
    }

    pub fn eager_limit(&self) -> usize {
        self.rings.eager as usize
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        (position & self.size.wrapping_sub(1)) as usize
    }

    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.written + len as u64 - self.acked <= self.capacity
    }

    /// Room for one frame, if the peer has given enough credits.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<Span<'_>> {
        if !self.has_room(len) {
            self.on_stall();
            return None;
        }
        Some(self.take(len))
    }

    /// As `reserve`, and also for a frame that a small ring holds only with its slack. That is free once the frames
    /// which reached the ring's end are acknowledged.
    #[inline]
    pub fn reserve_any(&mut self, len: usize) -> Option<Span<'_>> {
        let is_long = len > MAX_FRAME - MAX_PAYLOAD + self.max_payload();
        if is_long && self.wrap <= self.acked && self.capacity != 0 {
            return Some(self.take(len));
        }
        self.reserve(len)
    }

    #[inline(always)]
    fn on_stall(&mut self) {
        if !std::mem::replace(&mut self.is_stalled, true) {
            self.stalls = self.stalls.saturating_add(1);
        }
    }

    #[inline(always)]
    fn take(&mut self, len: usize) -> Span<'_> {
        let at = self.offset(self.written);
        self.written += len as u64;
        if (at + len) as u64 >= self.size {
            self.wrap = self.written;
        }
        let room = self.tx().slice(at, len);
        room.view().prefetch_for_write(len + WRITE_AHEAD);
        room
    }

    /// The end of the contiguous run of frames that starts at `from`.
    #[inline]
    fn run_end(&self, from: u64) -> u64 {
        if from < self.wrap {
            self.wrap
        } else {
            self.written
        }
    }

    #[inline]
    pub fn all_sent(&self) -> bool {
        self.sent == self.written
    }

    pub fn all_credited(&self) -> bool {
        self.credited == self.consumed
    }

    #[inline]
    pub fn is_update_due(&self) -> bool {
        self.update_due
    }

    /// Whether so much is unacknowledged that a live peer would say so.
    pub fn is_half_full(&self) -> bool {
        self.written - self.acked > self.size / 2
    }

    /// Whether each end has consumed all that the other wrote, and said so.
    pub fn is_settled(&self) -> bool {
        self.acked == self.written && self.all_credited()
    }

    /// Counts the message that has just been put in the ring, at the engine's count of `polls`.
    #[inline(always)]
    pub fn departure(&mut self, polls: u32) -> Departure {
        let count = if self.burst.0 == polls {
            self.burst.1.saturating_add(1)
        } else {
            1
        };
        self.burst = (polls, count);
        // A limit of 0 wraps, and is never reached.
        let is_in_burst = count > self.burst_limit.wrapping_sub(1);
        let unacked = (self.writes - self.acked_writes) as u8;
        let is_at_window = unacked >= self.rings.window.wrapping_sub(1);
        if !is_in_burst && !is_at_window && self.written - self.acked <= self.roomy {
            Departure::Now
        } else if self.is_window_full() {
            Departure::AfterCredits
        } else if is_in_burst && count > self.burst_limit {
            Departure::AfterPoll
        } else {
            Departure::Last
        }
    }

    /// The application has not come back for the rest of a burst. It will likely do the same again, so for a while
    /// its bursts leave whole, unless one outgrows the window.
    pub fn on_abandoned_burst(&mut self) {
        if self.rings.burst != 0 && self.burst.1 <= self.rings.window {
            self.burst_limit = self.rings.window;
            self.raised_until = self.writes + RAISED_WRITES;
        }
    }

    /// Between bursts, ends what `on_abandoned_burst` began if that is due.
    pub fn review_burst_limit(&mut self, polls: u32) {
        let is_due = self.writes >= self.raised_until || self.burst.1 > self.rings.window;
        if is_due && self.burst.0 != polls {
            self.burst_limit = self.rings.burst;
        }
    }

    /// Whether the next message would wait for a poll.
    pub fn is_in_burst(&self, polls: u32) -> bool {
        self.burst.0 == polls && self.burst.1 > self.burst_limit.wrapping_sub(1)
    }

    /// Whether the next frame may have to wait for credits, once `writes` more have been made.
    pub fn is_tight(&self, writes: usize) -> bool {
        let window = usize::from(self.rings.window);
        self.written - self.acked > self.roomy
            || self.is_stalled && self.wrap > self.acked
            || window != 0 && self.writes + writes - self.acked_writes >= window
    }

    pub fn has_said_more(&self) -> bool {
        self.said_more
    }

    /// Has `write` say whether frames may be held back after it.
    pub fn say_more(&self, write: &mut RingWrite, polls: u32) {
        let may_hold = self.is_tight((write.len != 0).into()) || self.is_in_burst(polls);
        let is_holding = self.sent + (write.len as u64) < self.written;
        let flags = &mut write.update.flags;
        let is_closing = flags.contains(UpdateFlags::CLOSING);
        flags.set(UpdateFlags::MORE, (may_hold || is_holding) && !is_closing);
    }

    /// The write for the oldest unsent frames, if the window allows one.
    #[inline(always)]
    pub fn next_write(&self) -> Option<RingWrite> {
        if self.all_sent() || self.is_window_full() {
            return None;
        }
        let len = (self.run_end(self.sent) - self.sent) as usize;
        Some(self.write_of(if len <= MAX_WRITE {
            len
        } else {
            self.longest_write()
        }))
    }

    /// The length of as many unsent frames as one write takes, of which there must be more.
    #[cold]
    fn longest_write(&self) -> usize {
        let (frames, mut len) = (self.tx().view().skip(self.offset(self.sent)), 0);
        while len + MAX_FRAME <= MAX_WRITE {
            len += Header::from_word(frames.word(len / 8)).size();
        }
        len
    }

    #[inline(always)]
    pub fn is_window_full(&self) -> bool {
        let window = usize::from(self.rings.window);
        window != 0 && self.writes - self.acked_writes >= window
    }

    /// The write for the next `len` unsent bytes, which must be whole frames in one run.
    #[inline(always)]
    pub fn write_of(&self, len: usize) -> RingWrite {
        RingWrite {
            at: self.offset(self.sent),
            len,
            update: self.update(self.sent + len as u64),
        }
    }

    /// A write of no bytes, which only returns credits.
    pub fn credit_write(&self) -> RingWrite {
        RingWrite {
            at: 0,
            len: 0,
            update: self.update(self.sent),
        }
    }

    #[inline]
    fn update(&self, tail: u64) -> RingUpdate {
        RingUpdate {
            tail: tail as u32,
            credits: self.consumed as u32,
            flags: UpdateFlags::empty(),
        }
    }

    /// The transport has taken the latest of these writes.
    #[inline(always)]
    pub fn on_written(&mut self, write: RingWrite) {
        self.sent += write.len as u64;
        if self.rings.window != 0 && write.len != 0 {
            self.write_ends[self.writes % MAX_WINDOW] = self.sent;
            self.writes += 1;
        }
        self.credited = self.consumed;
        self.writes_left = self.writes_per_update;
        self.update_due = false;
        self.said_more = write.update.flags.contains(UpdateFlags::MORE);
    }

    #[inline(always)]
    pub fn on_update(&mut self, update: RingUpdate) -> Result<(), Malformed> {
        let acked = self.acked + u64::from(update.credits.wrapping_sub(self.acked as u32));
        let arrived = self.arrived + u64::from(update.tail.wrapping_sub(self.arrived as u32));
        if acked > self.sent || arrived - self.credited > self.rx_most {
            return Err(Malformed("a ring update is outside the ring"));
        }
        if acked != self.acked {
            self.acked = acked;
            self.is_stalled = false;
            while self.acked_writes < self.writes
                && self.write_ends[self.acked_writes % MAX_WINDOW] <= acked
            {
                self.acked_writes += 1;
            }
        }
        if arrived != self.arrived {
            self.arrived = arrived;
            // Credits leave at each quarter of the ring, and before the sender's window is full. With no window,
            // `writes_left` wraps past 0 so rarely that the spare update does not matter.
            self.writes_left = self.writes_left.wrapping_sub(1);
            if self.writes_left == 1 || arrived ^ self.credited >= self.rx_quarter {
                self.update_due = true;
            }
        }
        Ok(())
    }

    /// Consumes the next frame, and returns its position, its header and its bytes.
    ///
    /// # Safety
    /// The bytes must not be used once the connection is closed.
    #[inline(always)]
    pub unsafe fn next_frame<'a>(&mut self) -> Result<Option<(u64, Header, View<'a>)>, Malformed> {
        let position = self.consumed;
        if self.arrived == position {
            return Ok(None);
        }
        // SAFETY: the caller's promise.
        let rest = unsafe { self.rings.rx.span() }
            .view()
            .skip((position & self.rx_mask) as usize);
        // The slack holds any frame that starts in the ring.
        let header = Header::from_word(rest.word(0));
        let size = header.size();
        if size as u64 > (self.arrived - position).min(MAX_FRAME as u64) {
            return Err(Malformed("a frame is too long, or a write ends inside it"));
        }
        let bytes = rest.slice(0, size);
        self.consumed += size as u64;
        self.update_due |= header.flags().contains(FrameFlags::ACK);
        Ok(Some((position, header, bytes)))
    }

    /// The frames from position `from` on, as at most two runs.
    pub fn written_since(&self, from: u64) -> [View<'_>; 2] {
        let middle = self.run_end(from);
        [(from, middle), (middle, self.written)].map(|(start, end)| {
            self.tx()
                .view()
                .slice(self.offset(start), (end - start) as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a burst of `len` messages would leave in their own calls, given credits for all.
    fn leaving(ring: &mut Ring, polls: u32, len: usize) -> usize {
        ring.review_burst_limit(polls);
        let departures = (0..len).map(|_| ring.departure(polls));
        departures.filter(|at| *at != Departure::AfterPoll).count()
    }

    #[test]
    fn a_ring_that_shrinks_may_still_owe_more_credits_than_it_holds() {
        let (mut ring, none) = (Ring::unopened(), Span::EMPTY.into());
        let update = RingUpdate {
            tail: 30_000,
            ..RingUpdate::default()
        };
        for size in [128 << 10, 4 << 10] {
            // SAFETY: no frame is read.
            unsafe { ring.move_to(Direction::Rx, none, size) };
            assert_eq!(ring.on_update(update), Ok(()));
        }
    }

    #[test]
    fn an_abandoned_burst_switches_coalescing_off_for_a_while() {
        let mut ring = Ring::unopened();
        (ring.rings.burst, ring.rings.window) = (8, 30);
        assert_eq!(leaving(&mut ring, 1, 20), 8);
        ring.on_abandoned_burst();
        assert_eq!(leaving(&mut ring, 2, 20), 20);
        (ring.writes, ring.acked_writes) = (RAISED_WRITES, RAISED_WRITES);
        assert_eq!(leaving(&mut ring, 3, 20), 8);
        ring.on_abandoned_burst();
        assert_eq!(leaving(&mut ring, 4, 64), 30);
        assert_eq!(leaving(&mut ring, 5, 64), 8);
    }
}
