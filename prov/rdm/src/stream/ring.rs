//! The accounts of a connection's two rings: what is written, sent, acknowledged and consumed.

use weft_transport::{MAX_WINDOW, RingUpdate, RingWrite, Rings, Span, View};

use crate::wire::{FrameFlags, Header, MAX_FRAME, Malformed};

/// Positions count bytes since the connection opened. A frame at position `p` starts at `p % size`.
pub struct Ring {
    rings: Rings,
    size: u64,
    written: u64,
    sent: u64,
    acked: u64,
    /// The end of the last frame that reached the ring's end. What follows it starts near the beginning.
    wrap: u64,
    /// Where each unacknowledged write ends.
    write_ends: [u64; MAX_WINDOW],
    writes: usize,
    acked_writes: usize,
    arrived: u64,
    consumed: u64,
    /// How much room the peer has been given back.
    credited: u64,
    /// How many more writes the peer's window allows before our next update.
    writes_left: u8,
    /// The peer waits for our next update.
    update_due: bool,
    /// The engine's count of polls at the latest message, and how many messages have had that count.
    burst: (u32, u8),
}

impl Ring {
    /// # Safety
    /// It must not be used once the rings' connection is closed.
    pub unsafe fn new(rings: Rings) -> Ring {
        Ring {
            rings,
            size: rings.size.into(),
            written: 0,
            sent: 0,
            acked: 0,
            wrap: 0,
            write_ends: [0; MAX_WINDOW],
            writes: 0,
            acked_writes: 0,
            arrived: 0,
            consumed: 0,
            credited: 0,
            writes_left: rings.window,
            update_due: false,
            burst: (0, 0),
        }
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
        self.written + len as u64 - self.acked <= self.size
    }

    /// Room for one frame, if the peer has given enough credits.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<Span<'_>> {
        if !self.has_room(len) {
            return None;
        }
        let at = self.offset(self.written);
        self.written += len as u64;
        if (at + len) as u64 >= self.size {
            self.wrap = self.written;
        }
        Some(self.tx().slice(at, len))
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

    /// Counts a message, and says whether the transport would rather have it after the next poll.
    #[inline(always)]
    pub fn count_burst(&mut self, polls: u32) -> bool {
        if self.burst.0 != polls {
            self.burst = (polls, 1);
            return false;
        }
        self.burst.1 = self.burst.1.saturating_add(1);
        self.rings.burst != 0 && self.burst.1 > self.rings.burst
    }

    /// The write for the oldest unsent frames, if the window allows one.
    #[inline(always)]
    pub fn next_write(&self) -> Option<RingWrite> {
        if self.all_sent() || self.is_window_full() {
            return None;
        }
        Some(self.write_of((self.run_end(self.sent) - self.sent) as usize))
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
            closing: false,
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
        self.writes_left = self.rings.window;
        self.update_due = false;
    }

    #[inline(always)]
    pub fn on_update(&mut self, update: RingUpdate) -> Result<(), Malformed> {
        let acked = self.acked + u64::from(update.credits.wrapping_sub(self.acked as u32));
        let arrived = self.arrived + u64::from(update.tail.wrapping_sub(self.arrived as u32));
        let uncredited = arrived - self.credited;
        if acked > self.sent || uncredited > self.size {
            return Err(Malformed("a ring update is outside the ring"));
        }
        if acked != self.acked {
            self.acked = acked;
            while self.acked_writes < self.writes
                && self.write_ends[self.acked_writes % MAX_WINDOW] <= acked
            {
                self.acked_writes += 1;
            }
        }
        if arrived != self.arrived {
            self.arrived = arrived;
            // Credits are on their way before the sender's window or ring is full. With no window, `writes_left`
            // wraps past 0 so rarely that the spare update does not matter.
            self.writes_left = self.writes_left.wrapping_sub(1);
            if self.writes_left == 1 || uncredited >= self.size / 4 {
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
            .skip(self.offset(position));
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
