//! The memory that two endpoints share, and the protocol by which a sleeping one is woken.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use rustix::fs::{MemfdFlags, SealFlags};
use weft_os::Mapping;
use weft_rdm::Span;
use weft_rdm::link::{Note, RING_SLACK};

pub const RING: usize = 128 << 10;
const RING_LEN: usize = (RING + RING_SLACK).next_multiple_of(128);
/// The most connections that a doorbell tells apart.
pub const MAX_SLOTS: usize = 64 * 64;

/// Keeps words that different processes write apart, also where lines are fetched in pairs.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// What one end of a connection writes.
#[repr(C)]
pub struct End {
    /// Its latest note.
    pub note: Line<AtomicU64>,
    /// Not 0 while it polls the other end's note, which then need not ring.
    pub watching: Line<AtomicU64>,
}

#[repr(C)]
pub struct Pair {
    pub ends: [End; 2],
    /// Random. Reading it back from the peer's address space proves that a process id is the peer's.
    pub cookie: Line<AtomicU64>,
}

/// One endpoint's doorbell, which all its peers map.
#[repr(C)]
pub struct Doorbell {
    /// A bit for each word of `rung` that may have bits.
    pub summary: Line<AtomicU64>,
    /// Not 0 if whoever rings must also write to the socket.
    pub asleep: Line<AtomicU64>,
    pub rung: [AtomicU64; 64],
}

impl Doorbell {
    /// Returns whether the caller must wake the owner.
    pub fn ring(&self, slot: u32) -> bool {
        let word = slot as usize / 64 % 64;
        self.rung[word].fetch_or(1 << (slot % 64), SeqCst);
        self.summary.0.fetch_or(1 << word, SeqCst);
        self.asleep.0.load(SeqCst) != 0 && self.asleep.0.swap(0, SeqCst) != 0
    }

    #[inline]
    pub fn is_rung(&self) -> bool {
        self.summary.0.load(Relaxed) != 0
    }

    /// Clears the slots that were rung, and calls `each` with them.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        let bits = |word: u64| {
            std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)))
                .take_while(|word| *word != 0)
                .map(u64::trailing_zeros)
        };
        for word in bits(self.summary.0.swap(0, SeqCst)) {
            bits(self.rung[word as usize].swap(0, SeqCst)).for_each(|bit| each((64 * word + bit) as usize));
        }
    }
}

impl End {
    #[inline]
    pub fn publish(&self, note: Note) {
        self.note.0.store(note.pack(), Release);
    }

    /// The note, if it is not the one in `last`.
    #[inline]
    pub fn news(&self, last: &mut u64) -> Option<Note> {
        let word = self.note.0.load(Acquire);
        (word != *last).then(|| {
            *last = word;
            Note::unpack(word)
        })
    }
}

/// A `T` at the start of a memfd, followed by `extra` bytes. `T` must consist of atomics only.
pub struct Shared<T> {
    mapping: Mapping,
    kind: std::marker::PhantomData<T>,
}

pub trait Layout {
    const EXTRA: usize;
}

impl Layout for Pair {
    const EXTRA: usize = 2 * RING_LEN;
}

impl Layout for Doorbell {
    const EXTRA: usize = 0;
}

impl<T: Layout> Shared<T> {
    const LEN: usize = size_of::<T>() + T::EXTRA;

    pub fn create() -> io::Result<(Shared<T>, OwnedFd)> {
        let file = rustix::fs::memfd_create("weft", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, Self::LEN as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Shared::open(&file)?, file))
    }

    /// Refuses a file that is short or could become so, since touching it would raise SIGBUS.
    pub fn open(file: impl AsFd) -> io::Result<Shared<T>> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK)
            || rustix::fs::fstat(&file)?.st_size != Self::LEN as i64
        {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Shared { mapping: Mapping::shared(file, Self::LEN)?, kind: std::marker::PhantomData })
    }
}

impl<T> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.mapping.span().ptr().cast() }
    }
}

impl Shared<Pair> {
    /// The ring that end `side` writes.
    #[inline]
    pub fn ring(&self, side: usize) -> Span<'static> {
        self.mapping.span().slice(size_of::<Pair>() + side * RING_LEN, RING_LEN)
    }
}
