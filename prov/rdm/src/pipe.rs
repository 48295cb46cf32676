//! The accounts of a connection's two rings: what is written, sent, acknowledged and consumed.

use crate::link::{MAX_WINDOW, Note, Rings};
use crate::mem::{Span, View};
use crate::wire::Malformed;

/// Positions count bytes since the connection opened. A frame at position `p` starts at `p % size`.
pub struct Pipe {
    rings: Rings,
    size: u64,
    pub written: u64,
    sent: u64,
    pub acked: u64,
    /// The end of the last frame that reached the ring's end. What follows it starts near the beginning.
    wrap: u64,
    /// Where each unacknowledged write ends.
    marks: [u64; MAX_WINDOW],
    marked: usize,
    cleared: usize,
    arrived: u64,
    pub consumed: u64,
    reported: u64,
    /// How many more writes the peer's window allows before our next note.
    writes_left: u8,
    /// The peer waits for our next note.
    pub note_due: bool,
    /// The engine's count of polls at the latest message, and how many messages have had that count.
    burst: (u32, u8),
}

impl Pipe {
    pub fn new(rings: Rings) -> Pipe {
        Pipe {
            rings,
            size: rings.size.into(),
            written: 0,
            sent: 0,
            acked: 0,
            wrap: 0,
            marks: [0; MAX_WINDOW],
            marked: 0,
            cleared: 0,
            arrived: 0,
            consumed: 0,
            reported: 0,
            writes_left: rings.window,
            note_due: false,
            burst: (0, 0),
        }
    }

    /// The pipe of a connection that is not up yet: it has no room.
    pub fn unopened() -> Pipe {
        Pipe::new(Rings {
            tx: Span::EMPTY,
            rx: Span::EMPTY,
            size: 0,
            window: 0,
            burst: 0,
            eager: 0,
        })
    }

    pub fn eager(&self) -> usize {
        self.rings.eager as usize
    }

    #[inline]
    fn offset(&self, position: u64) -> usize {
        (position & self.size.wrapping_sub(1)) as usize
    }

    #[inline(always)]
    pub fn has_room(&self, len: usize) -> bool {
        self.written + len as u64 - self.acked <= self.size
    }

    /// Room for one frame, if the peer has consumed enough.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<Span<'static>> {
        let (at, end) = (self.offset(self.written), self.written + len as u64);
        if !self.has_room(len) {
            return None;
        }
        if (at + len) as u64 >= self.size {
            self.wrap = end;
        }
        self.written = end;
        Some(self.rings.tx.slice(at, len))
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

    /// Whether so much is unacknowledged that a live peer would say so.
    pub fn is_half_full(&self) -> bool {
        self.written - self.acked > self.size / 2
    }

    pub fn all_reported(&self) -> bool {
        self.reported == self.consumed
    }

    /// Whether each end has consumed all that the other wrote, and said so.
    pub fn is_settled(&self) -> bool {
        self.acked == self.written && self.all_reported()
    }

    /// Counts a message, and says whether the link would rather have it after the next poll.
    #[inline(always)]
    pub fn is_bursting(&mut self, polls: u32) -> bool {
        if self.burst.0 != polls {
            self.burst = (polls, 1);
            return false;
        }
        self.burst.1 = self.burst.1.saturating_add(1);
        self.rings.burst != 0 && self.burst.1 > self.rings.burst
    }

    /// As `flush`, in the usual case that the only unsent frame is the last `len` bytes. False if it is not sent.
    #[inline(always)]
    pub fn flush_last(
        &mut self,
        len: usize,
        send: impl FnOnce(usize, usize, Note) -> bool,
    ) -> bool {
        let (end, window) = (self.written, usize::from(self.rings.window));
        let note = Note {
            written: end as u32,
            consumed: self.consumed as u32,
            closing: false,
        };
        let sent = self.sent + len as u64 == end
            && (window == 0 || self.marked - self.cleared < window)
            && send(self.offset(self.sent), len, note);
        if sent {
            self.mark_sent(end);
        }
        sent
    }

    #[inline(always)]
    fn mark_sent(&mut self, end: u64) {
        if self.rings.window != 0 {
            self.marks[self.marked % MAX_WINDOW] = end;
            self.marked += 1;
        }
        self.sent = end;
        self.noted();
    }

    /// Whether `flush` has something to send and may send it.
    #[inline(always)]
    pub fn can_flush(&self) -> bool {
        !self.all_sent()
            && (self.rings.window == 0 || self.marked - self.cleared < self.rings.window.into())
    }

    /// Hands written frames to `send` while the window allows. Returns false if `send` refused.
    #[inline]
    pub fn flush(&mut self, mut send: impl FnMut(usize, usize, Note) -> bool) -> bool {
        while self.can_flush() {
            let end = self.run_end(self.sent);
            let note = Note {
                written: end as u32,
                consumed: self.consumed as u32,
                closing: false,
            };
            if !send(self.offset(self.sent), (end - self.sent) as usize, note) {
                return false;
            }
            self.mark_sent(end);
        }
        true
    }

    /// Hands `send` a note with no bytes. Returns false if it refused.
    pub fn send_note(
        &mut self,
        closing: bool,
        send: impl FnOnce(usize, usize, Note) -> bool,
    ) -> bool {
        let taken = send(
            0,
            0,
            Note {
                written: self.sent as u32,
                consumed: self.consumed as u32,
                closing,
            },
        );
        if taken {
            self.noted();
        }
        taken
    }

    #[inline]
    fn noted(&mut self) {
        (self.reported, self.writes_left, self.note_due) =
            (self.consumed, self.rings.window, false);
    }

    /// Takes in the peer's note.
    #[inline(always)]
    pub fn hear(&mut self, note: Note) -> Result<(), Malformed> {
        let acked = self.acked + u64::from(note.consumed.wrapping_sub(self.acked as u32));
        let arrived = self.arrived + u64::from(note.written.wrapping_sub(self.arrived as u32));
        let unreported = arrived - self.reported;
        if acked > self.sent || unreported > self.size {
            return Err(Malformed("a note is outside the ring"));
        }
        if acked != self.acked {
            self.acked = acked;
            while self.cleared < self.marked && self.marks[self.cleared % MAX_WINDOW] <= acked {
                self.cleared += 1;
            }
        }
        if arrived != self.arrived {
            self.arrived = arrived;
            // A report is on its way before the sender's window or ring is full. With no window, `writes_left`
            // wraps past 0 so rarely that the spare note does not matter.
            self.writes_left = self.writes_left.wrapping_sub(1);
            if self.writes_left == 1 || unreported >= self.size / 4 {
                self.note_due = true;
            }
        }
        Ok(())
    }

    /// Bytes that start with the next unconsumed frame and hold all of it, if the peer is honest.
    #[inline(always)]
    pub fn unread(&self) -> Option<View<'static>> {
        if self.arrived == self.consumed {
            return None;
        }
        let rest = self.rings.rx.view().skip(self.offset(self.consumed));
        Some(rest.slice(0, rest.len().min((self.arrived - self.consumed) as usize)))
    }

    /// The frames from position `from` on, as at most two runs.
    pub fn written_since(&self, from: u64) -> [View<'static>; 2] {
        let middle = self.run_end(from);
        [(from, middle), (middle, self.written)].map(|(start, end)| {
            self.rings
                .tx
                .view()
                .slice(self.offset(start), (end - start) as usize)
        })
    }
}
