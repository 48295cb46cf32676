//! Memory from `mmap`, which forked children do not inherit.

use std::ffi::c_void;
use std::io;
use std::os::fd::AsFd;
use std::ptr::null_mut;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub struct Mapping {
    start: *mut c_void,
    size: usize,
}

// SAFETY: a mapping belongs to no thread, and this type never touches its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeroed memory.
    pub fn private(size: usize) -> io::Result<Mapping> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), size, ACCESS, MapFlags::PRIVATE) }?;
        Ok(Mapping { start, size }.hide_from_children())
    }

    pub fn shared(file: impl AsFd, size: usize) -> io::Result<Mapping> {
        // SAFETY: as above.
        let start = unsafe { mm::mmap(null_mut(), size, ACCESS, MapFlags::SHARED, file, 0) }?;
        Ok(Mapping { start, size }.hide_from_children())
    }

    fn hide_from_children(self) -> Mapping {
        // SAFETY: this owns the range.
        _ = unsafe { mm::madvise(self.start, self.size, Advice::LinuxDontFork) };
        self
    }

    /// Frees the whole pages of a shared mapping from `at` to `end`. They then read as zeros, in every process.
    pub fn free_pages(&self, at: usize, end: usize) {
        let page = rustix::param::page_size();
        let (at, end) = (at.next_multiple_of(page), end.min(self.size) / page * page);
        if at < end {
            // SAFETY: this owns the range, and nothing holds a reference to bytes that other processes can change.
            _ = unsafe { mm::madvise(self.start.add(at), end - at, Advice::LinuxRemove) };
        }
    }

    pub fn ptr(&self) -> *mut u8 {
        self.start.cast()
    }

    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this owns the range.
        _ = unsafe { mm::munmap(self.start, self.size) };
    }
}
