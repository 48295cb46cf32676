//! The memory that two endpoints share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use weft_os::Mapping;
use weft_transport::{RING_SLACK, Span};

use crate::offer::Offer;
use crate::signal::{Doorbell, End, Line};

pub const RING: usize = 128 << 10;
pub const SMALL_RING: usize = PAGE;
const PAGE: usize = 4 << 10;
/// Each ring starts a page, so that a small one touches only two.
const RING_LEN: usize = (RING + RING_SLACK).next_multiple_of(PAGE);

/// Which end of a connection: the one that asked for it, or the one that accepted.
#[derive(Clone, Copy)]
#[repr(usize)]
pub enum Side {
    Active,
    Passive,
}

impl Side {
    #[inline]
    pub fn other(self) -> Side {
        match self {
            Side::Active => Side::Passive,
            Side::Passive => Side::Active,
        }
    }
}

/// A connection's shared words. Its two rings follow.
#[repr(C)]
pub struct Pair {
    ends: [End; 2],
    cookie: Line<AtomicU64>,
    offers: [Line<Offer>; 2],
    writes: [Line<Offer>; 2],
    closed: Line<AtomicU64>,
}

impl Pair {
    pub fn end(&self, side: Side) -> &End {
        &self.ends[side as usize]
    }

    /// The one that `side` makes when it reads.
    pub fn offer(&self, side: Side) -> &Offer {
        &self.offers[side as usize].0
    }

    /// What `side` offers itself when it writes to a region, so that the region's owner can withdraw it.
    pub fn write(&self, side: Side) -> &Offer {
        &self.writes[side as usize].0
    }

    /// Not 0 once either end has begun to close.
    pub fn closed(&self) -> &AtomicU64 {
        &self.closed.0
    }

    /// Random. Reading it back from the peer's address space proves that a process id is the peer's.
    pub fn cookie(&self) -> &AtomicU64 {
        &self.cookie.0
    }
}

/// A `T` at the start of a memfd, followed by `T::EXTRA` bytes.
pub struct Shared<T> {
    mapping: Mapping,
    kind: std::marker::PhantomData<T>,
}

/// # Safety
/// The type must consist of atomics only, since another process may store anything at any time.
pub unsafe trait Layout {
    const EXTRA: usize;
}

// SAFETY: it has only atomic words.
unsafe impl Layout for Pair {
    // The words lie in the first page. They count once more, so that a build with other words refuses the file.
    const EXTRA: usize = {
        assert!(size_of::<Pair>() <= PAGE);
        PAGE + 2 * RING_LEN
    };
}

// SAFETY: as above.
unsafe impl Layout for Doorbell {
    const EXTRA: usize = 0;
}

impl<T: Layout> Shared<T> {
    const LEN: usize = size_of::<T>() + T::EXTRA;

    pub fn create() -> io::Result<(Shared<T>, OwnedFd)> {
        let file =
            rustix::fs::memfd_create("weft", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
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
        Ok(Shared {
            mapping: Mapping::shared(file, Self::LEN)?,
            kind: std::marker::PhantomData,
        })
    }
}

impl<T: Layout> std::ops::Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and long enough, and any bytes are valid atomics.
        unsafe { &*self.mapping.ptr().cast() }
    }
}

impl Shared<Pair> {
    /// The ring that `side` writes, at its largest.
    #[inline]
    pub fn ring(&self, side: Side) -> Span<'_> {
        let at = PAGE + side as usize * RING_LEN;
        // SAFETY: both rings are inside the mapping, which the span borrows.
        unsafe { Span::new(self.mapping.ptr().add(at), RING_LEN) }
    }

    /// Gives back the pages of a ring that is empty.
    pub fn free_ring(&self, side: Side) {
        let at = PAGE + side as usize * RING_LEN;
        self.mapping.free_pages(at, at + RING_LEN);
    }
}
