//! Stream bytes on the heap.

use weft_transport::{Span, View};

use crate::wire::Header;

/// A queue of bytes that is always contiguous.
#[derive(Default)]
pub struct ByteQueue {
    bytes: Vec<u8>,
    start: usize,
}

impl ByteQueue {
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

    /// Bytes `at..at + len`, growing the queue with zeros to hold them.
    pub fn span(&mut self, at: usize, len: usize) -> Span<'_> {
        let (from, to) = (self.start + at, self.start + at + len);
        self.bytes.resize(to.max(self.bytes.len()), 0);
        self.bytes[from..to].as_mut().into()
    }

    pub fn reserve(&mut self, len: usize) -> Span<'_> {
        self.span(self.len(), len)
    }

    pub fn push(&mut self, bytes: View) {
        bytes.append_to(&mut self.bytes);
    }

    /// Keeps room for a few short frames.
    pub fn trim(&mut self) {
        self.bytes.shrink_to(512);
    }

    #[inline]
    pub fn pop(&mut self, len: usize) {
        self.start += len.min(self.len());
        if self.start >= self.len() {
            self.bytes.drain(..self.start);
            self.start = 0;
        }
    }

    /// The first frame of a queue that holds whole frames.
    pub fn first_frame(&self) -> Option<View<'_>> {
        let all = Some(self.view()).filter(|all| !all.is_empty())?;
        Some(all.slice(0, Header::from_word(all.word(0)).size().min(all.len())))
    }
}
