//! Memory from `mmap`, which forked children do not inherit.

use std::io;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use weft_rdm::Span;

pub struct Mapping(Span<'static>);

impl Mapping {
    const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    /// Zeroed memory.
    pub fn private(len: usize) -> io::Result<Mapping> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        Ok(Mapping::adopt(
            unsafe { mm::mmap_anonymous(null_mut(), len, Self::ACCESS, MapFlags::PRIVATE) }?,
            len,
        ))
    }

    pub fn shared(file: impl AsFd, len: usize) -> io::Result<Mapping> {
        // SAFETY: as above.
        Ok(Mapping::adopt(
            unsafe { mm::mmap(null_mut(), len, Self::ACCESS, MapFlags::SHARED, file, 0) }?,
            len,
        ))
    }

    fn adopt(start: *mut std::ffi::c_void, len: usize) -> Mapping {
        // SAFETY: the range was just mapped, and stays so until this is dropped.
        unsafe {
            _ = mm::madvise(start, len, Advice::LinuxDontFork);
            Mapping(Span::new(start.cast(), len))
        }
    }

    /// The caller must stop using the span before the mapping is dropped.
    #[inline]
    pub fn span(&self) -> Span<'static> {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this owns the range.
        _ = unsafe { mm::munmap(self.0.ptr().cast(), self.0.len()) };
    }
}
