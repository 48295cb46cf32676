//! Host memory that Rust must not take references to.
//!
//! Application buffers and rings may be uninitialised, may overlap, and may be written by a NIC or another
//! process at any time. They are only ever copied through raw pointers, and only here.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr;

/// Unlike `assert!`, it has no arguments for the usual case to prepare.
#[inline(always)]
fn check_bounds(is_inside: bool) {
    #[cold]
    #[inline(never)]
    fn fail() -> ! {
        panic!("a range is outside its buffer")
    }
    if !is_inside {
        fail()
    }
}

/// Bytes that can be read.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    ptr: *const u8,
    len: usize,
    owner: PhantomData<&'a [u8]>,
}

/// Bytes that can be read and written.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    ptr: *mut u8,
    len: usize,
    owner: PhantomData<&'a mut [u8]>,
}

// SAFETY: a span is an address and a length; the memory belongs to no thread.
unsafe impl Send for Span<'static> {}
// SAFETY: as above. Concurrent copies race on the bytes only, which nothing holds a reference to.
unsafe impl Sync for Span<'static> {}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        View {
            ptr: bytes.as_ptr(),
            len: bytes.len(),
            owner: PhantomData,
        }
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Span {
            ptr: bytes.as_mut_ptr(),
            len: bytes.len(),
            owner: PhantomData,
        }
    }
}

impl View<'_> {
    pub const EMPTY: View<'static> = Span::EMPTY.view();

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn ptr(self) -> *const u8 {
        self.ptr
    }

    /// Panics if the range is not inside.
    #[inline]
    pub fn slice(self, at: usize, len: usize) -> Self {
        check_bounds(at <= self.len && len <= self.len - at);
        View {
            ptr: self.ptr.wrapping_add(at),
            len,
            owner: PhantomData,
        }
    }

    #[inline]
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len.wrapping_sub(count))
    }

    /// The little-endian word at `8 * index`, read once.
    #[inline]
    pub fn word(self, index: usize) -> u64 {
        check_bounds(index < self.len / 8);
        // SAFETY: the word is inside the view, and a byte array needs no alignment.
        u64::from_le_bytes(unsafe { self.ptr.cast::<[u8; 8]>().add(index).read() })
    }

    /// Starts to bring the byte at `at` into the processor's cache.
    #[inline(always)]
    pub fn prefetch(self, at: usize) {
        let _byte = self.ptr.wrapping_add(at);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch is a hint, and never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_byte.cast())
        }
    }

    /// Starts to take the line at `at` from other processors' caches, so that a store to it will not wait.
    #[inline(always)]
    pub fn prefetch_for_write(self, at: usize) {
        let _byte = self.ptr.wrapping_add(at);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: as above. A 64-bit processor that does not know this one ignores it.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _byte, options(nostack, readonly, preserves_flags))
        }
    }

    pub fn append_to(self, vec: &mut Vec<u8>) {
        vec.reserve(self.len);
        // SAFETY: the view is readable, the room was just reserved, and the copy fills all of it.
        unsafe {
            ptr::copy(self.ptr, vec.as_mut_ptr().add(vec.len()), self.len);
            vec.set_len(vec.len() + self.len);
        }
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut vec = Vec::with_capacity(self.len);
        self.append_to(&mut vec);
        vec
    }
}

impl<'a> Span<'a> {
    pub const EMPTY: Span<'static> = Span {
        ptr: ptr::null_mut(),
        len: 0,
        owner: PhantomData,
    };

    /// # Safety
    /// The memory must stay valid for as long as the span or a copy of it is used: for a buffer given to the
    /// engine, until its operation completes. It may be read-only if it is only used as a source.
    #[inline]
    pub unsafe fn new(ptr: *mut u8, len: usize) -> Self {
        Span {
            ptr,
            len,
            owner: PhantomData,
        }
    }

    /// Lets the span be kept beyond the borrow that it came from.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    #[inline]
    pub unsafe fn detach(self) -> Span<'static> {
        // SAFETY: the caller's promise.
        unsafe { Span::new(self.ptr, self.len) }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn ptr(self) -> *mut u8 {
        self.ptr
    }

    #[inline]
    pub fn addr(self) -> u64 {
        self.ptr as u64
    }

    #[inline]
    pub const fn view(self) -> View<'a> {
        View {
            ptr: self.ptr,
            len: self.len,
            owner: PhantomData,
        }
    }

    /// Panics if the range is not inside.
    #[inline]
    pub fn slice(self, at: usize, len: usize) -> Self {
        Span {
            ptr: self.view().slice(at, len).ptr.cast_mut(),
            len,
            owner: PhantomData,
        }
    }

    #[inline]
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len.wrapping_sub(count))
    }

    #[inline]
    pub fn set_word(self, index: usize, value: u64) {
        check_bounds(index < self.len / 8);
        // SAFETY: the word is inside the span, and a byte array needs no alignment.
        unsafe {
            self.ptr
                .cast::<[u8; 8]>()
                .add(index)
                .write(value.to_le_bytes())
        }
    }

    /// Copies as much of `from` as fits, and returns how much that was.
    #[inline(always)]
    pub fn fill(self, from: View) -> usize {
        let len = self.len.min(from.len);
        // SAFETY: both sides are valid for `len` bytes. `copy` allows overlap, and so does reading both words first.
        unsafe {
            if (8..=16).contains(&len) {
                let words = [0, len - 8]
                    .map(|at| from.ptr.add(at).cast::<MaybeUninit<u64>>().read_unaligned());
                self.ptr
                    .cast::<MaybeUninit<u64>>()
                    .write_unaligned(words[0]);
                self.ptr
                    .add(len - 8)
                    .cast::<MaybeUninit<u64>>()
                    .write_unaligned(words[1]);
            } else {
                ptr::copy(from.ptr, self.ptr, len);
            }
        }
        len
    }
}

/// Memory that a transport lends to the engine, for as long as its trait promises.
#[derive(Clone, Copy, Debug)]
pub struct Loan(Span<'static>);

impl From<Span<'_>> for Loan {
    #[inline]
    fn from(span: Span) -> Loan {
        // SAFETY: only `span` gives it out again.
        Loan(unsafe { span.detach() })
    }
}

impl Loan {
    /// # Safety
    /// The result must not be used once the loan has ended.
    #[inline]
    pub unsafe fn span(self) -> Span<'static> {
        self.0
    }
}
