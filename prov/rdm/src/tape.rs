//! Stream bytes on the heap.

use crate::mem::{Span, View};
use crate::wire::Header;

/// A queue of bytes that is always contiguous.
#[derive(Default)]
pub struct Tape {
    bytes: Vec<u8>,
    start: usize,
}

impl Tape {
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.start
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn view(&self) -> View<'_> {
        self.bytes[self.start..].into()
    }

    /// Bytes `at..at + len`, growing the tape with zeros to hold them.
    pub fn span(&mut self, at: usize, len: usize) -> Span<'_> {
        let (from, to) = (self.start + at, self.start + at + len);
        self.bytes.resize(to.max(self.bytes.len()), 0);
        self.bytes[from..to].as_mut().into()
    }

    pub fn push(&mut self, bytes: View) {
        bytes.append_to(&mut self.bytes);
    }

    pub fn pop(&mut self, len: usize) {
        self.start += len.min(self.len());
        if self.start >= self.len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
    }

    /// The first frame of a tape that holds whole frames.
    pub fn first_frame(&self) -> Option<View<'_>> {
        let all = Some(self.view()).filter(|all| !all.is_empty())?;
        Some(all.slice(0, Header::unpack(all.word(0)).size().min(all.len())))
    }
}
