//! An operation's buffers, by their kind.

use std::ptr;
use std::sync::Arc;

use crate::device::{DeviceBuffers, DeviceSpan, Part};
use crate::rma::Extent;
use crate::span::{Span, View};

/// An operation's buffers, addressed as one run of bytes.
#[derive(Debug)]
pub enum Buffers {
    One(Span<'static>),
    Many(Box<[Span<'static>]>),
    Kept(Kept),
    /// They have no [`spans`](Self::spans), and only their own methods copy.
    Device(Box<DeviceBuffers>),
}

/// A copy on the heap.
#[derive(Debug)]
pub struct Kept(Span<'static>);

impl Drop for Kept {
    fn drop(&mut self) {
        // SAFETY: the span came from a boxed slice in `Buffers::from`, and only this frees it.
        drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(self.0.ptr(), self.0.len())) });
    }
}

impl FromIterator<Span<'static>> for Buffers {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Span<'static>>>(spans: I) -> Self {
        let mut spans = spans.into_iter().filter(|span| !span.is_empty());
        let first = spans.next().unwrap_or(Span::EMPTY);
        match spans.next() {
            None => Buffers::One(first),
            Some(second) => Buffers::Many([first, second].into_iter().chain(spans).collect()),
        }
    }
}

impl FromIterator<Part> for Buffers {
    fn from_iter<I: IntoIterator<Item = Part>>(parts: I) -> Self {
        let parts = Vec::from_iter(parts);
        let on_host = |part: &Part| match part {
            Part::Host(span) => Some(*span),
            Part::Device(_) => None,
        };
        let host: Option<Buffers> = parts.iter().map(on_host).collect();
        host.unwrap_or_else(|| Buffers::Device(DeviceBuffers(parts).into()))
    }
}

#[cold]
#[inline(never)]
fn not_on_host() -> ! {
    panic!("the CPU cannot reach device memory")
}

impl Buffers {
    pub const EMPTY: Buffers = Buffers::One(Span::EMPTY);

    #[inline]
    pub fn spans(&self) -> &[Span<'_>] {
        match self {
            Buffers::One(span) | Buffers::Kept(Kept(span)) => std::slice::from_ref(span),
            Buffers::Many(spans) => spans,
            Buffers::Device(_) => not_on_host(),
        }
    }

    #[inline]
    pub fn device(&self) -> Option<&DeviceBuffers> {
        match self {
            Buffers::Device(buffers) => Some(buffers),
            _ => None,
        }
    }

    /// The parts of `len` bytes from `at` on, as far as they go.
    ///
    /// # Safety
    /// If these are a copy, they must outlive the result.
    pub unsafe fn parts(&self, at: usize, mut len: usize) -> Vec<Part> {
        if let Buffers::Device(buffers) = self {
            return buffers.parts(at, len).collect();
        }
        let part = |span: Span| {
            let taken = len.min(span.len());
            len -= taken;
            // SAFETY: the caller's promise.
            Part::Host(unsafe { span.slice(0, taken).detach() })
        };
        self.tail(at).map(part).collect()
    }

    /// The same as buffers. Panics if the range is not inside a lone buffer.
    ///
    /// # Safety
    /// As for [`parts`](Self::parts).
    #[inline]
    pub unsafe fn slice(&self, at: usize, len: usize) -> Buffers {
        match self {
            Buffers::One(span) => Buffers::One(span.slice(at, len)),
            // SAFETY: it has no bytes, and only keeps its address for a completion.
            _ if len == 0 => Buffers::One(unsafe { Span::new((self.addr() + at as u64) as _, 0) }),
            // SAFETY: the caller's promise.
            _ => unsafe { self.parts(at, len) }.into_iter().collect(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Buffers::One(span) | Buffers::Kept(Kept(span)) => span.len(),
            Buffers::Many(spans) => spans
                .iter()
                .fold(0, |sum, span| sum.saturating_add(span.len())),
            Buffers::Device(buffers) => buffers.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the first buffer starts.
    #[inline]
    pub fn addr(&self) -> u64 {
        match self {
            Buffers::Device(buffers) => buffers.addr(),
            _ => self.spans().first().map_or(0, |span| span.addr()),
        }
    }

    #[inline]
    pub fn contiguous(&self) -> Option<Span<'_>> {
        match self {
            Buffers::One(span) | Buffers::Kept(Kept(span)) => Some(*span),
            Buffers::Many(_) | Buffers::Device(_) => None,
        }
    }

    /// As `contiguous`, but with `devices` also device memory that a NIC may reach, and what to register for that.
    ///
    /// # Safety
    /// With `devices`, as for [`DeviceSpan::for_nic`](crate::DeviceSpan::for_nic).
    #[inline]
    pub unsafe fn range(&self, devices: bool) -> Option<(Span<'_>, Option<&Arc<Extent>>)> {
        let Buffers::Device(device) = self else {
            return Some((self.contiguous()?, None));
        };
        // SAFETY: the caller's promise.
        let (memory, extent) = unsafe { device.contiguous().filter(|_| devices)?.for_nic() }?;
        Some((memory, Some(extent)))
    }

    /// The spans from offset `at` on.
    pub fn tail(&self, mut at: usize) -> impl Iterator<Item = Span<'_>> {
        self.spans().iter().map(move |span| {
            let skipped = at.min(span.len());
            at -= skipped;
            span.skip(skipped)
        })
    }

    /// Stores `from` at offset `at`, dropping what does not fit.
    #[inline]
    pub fn scatter(&self, at: usize, from: View) {
        match self {
            Buffers::One(span) | Buffers::Kept(Kept(span)) => {
                _ = span.skip(at.min(span.len())).fill(from)
            }
            _ => {
                _ = self
                    .tail(at)
                    .fold(from, |from, span| from.skip(span.fill(from)))
            }
        }
    }

    /// Fills `to` from offset `at`.
    #[inline]
    pub fn gather(&self, at: usize, to: Span) {
        match self {
            Buffers::One(span) | Buffers::Kept(Kept(span)) => _ = to.fill(span.skip(at).view()),
            _ => {
                _ = self
                    .tail(at)
                    .fold(to, |to, span| to.skip(to.fill(span.view())))
            }
        }
    }

    /// Whether they are the application's, and not a copy.
    pub fn is_borrowed(&self) -> bool {
        !matches!(self, Buffers::Kept(_))
    }

    /// How many bytes are a copy on the heap.
    pub fn kept_len(&self) -> usize {
        if let Buffers::Kept(Kept(span)) = self {
            span.len()
        } else {
            0
        }
    }

    /// Buffers that hold the same bytes and outlast the caller's.
    pub fn keep(self) -> Buffers {
        if let Buffers::Kept(_) = self {
            return self;
        }
        let mut bytes = Vec::with_capacity(self.len());
        for span in self.spans() {
            span.view().append_to(&mut bytes);
        }
        bytes.into()
    }
}

impl From<Span<'static>> for Buffers {
    #[inline]
    fn from(span: Span<'static>) -> Buffers {
        Buffers::One(span)
    }
}

impl From<DeviceSpan> for Buffers {
    fn from(span: DeviceSpan) -> Buffers {
        Buffers::Device(DeviceBuffers(vec![Part::Device(span)]).into())
    }
}

/// What an operation is given. Code that takes either stays in registers for a lone [`Span`], which
/// has nothing to drop.
pub trait LocalMemory: Into<Buffers> {
    fn total_len(&self) -> usize;
    fn contiguous(&self) -> Option<Span<'_>>;
}

impl LocalMemory for Span<'static> {
    #[inline]
    fn total_len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn contiguous(&self) -> Option<Span<'_>> {
        Some(*self)
    }
}

impl LocalMemory for Buffers {
    #[inline]
    fn total_len(&self) -> usize {
        self.len()
    }

    #[inline]
    fn contiguous(&self) -> Option<Span<'_>> {
        Buffers::contiguous(self)
    }
}

impl From<Vec<u8>> for Buffers {
    fn from(bytes: Vec<u8>) -> Buffers {
        Buffers::Kept(Kept(Box::leak(bytes.into_boxed_slice()).into()))
    }
}
