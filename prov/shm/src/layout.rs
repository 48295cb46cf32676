//! The memory that two endpoints share.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use rustix::fs::{MemfdFlags, SealFlags};
use weft_os::Mapping;
use weft_rdm::Span;
use weft_rdm::link::RING_SLACK;

use crate::signal::{Doorbell, End, Line};

pub const RING: usize = 128 << 10;
const RING_LEN: usize = (RING + RING_SLACK).next_multiple_of(128);

#[repr(C)]
pub struct Pair {
    pub ends: [End; 2],
    /// Random. Reading it back from the peer's address space proves that a process id is the peer's.
    pub cookie: Line<AtomicU64>,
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
        self.mapping
            .span()
            .slice(size_of::<Pair>() + side * RING_LEN, RING_LEN)
    }
}
