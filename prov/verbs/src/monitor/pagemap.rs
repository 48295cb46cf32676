//! Which page is behind each address, as far as `/proc/self/pagemap` tells.
//!
//! A pinned page's frame is not reused, so the same frame number means the same page. The kernel shows those numbers
//! only to a process with `CAP_SYS_ADMIN`. Others still see that a page is missing, shared or the zero page.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use weft_os::Fd;
use zerocopy::IntoBytes;

use crate::pages::page_numbers;

// From the kernel's Documentation/admin-guide/mm/pagemap.rst.
const FRAME: u64 = (1 << 55) - 1;
const EXCLUSIVE: u64 = 1 << 56;
const FILE_OR_SHARED: u64 = 1 << 61;
const PRESENT: u64 = 1 << 63;

pub struct Pagemap(Fd);

/// The pages behind a range at one moment.
#[derive(Default)]
pub struct Pages {
    first: u64,
    entries: Vec<u64>,
}

impl Pagemap {
    pub fn open() -> io::Result<Pagemap> {
        let file = File::open("/proc/self/pagemap")?;
        Ok(Pagemap(OwnedFd::from(file).into()))
    }

    pub fn shows_frames(&self) -> bool {
        let on_stack = 1u8;
        let addr = std::hint::black_box(&raw const on_stack) as u64;
        self.read(&(addr..addr + 1))
            .is_some_and(|pages| pages.are_private() && pages.entries[0] & FRAME != 0)
    }

    pub fn read(&self, range: &Range<u64>) -> Option<Pages> {
        let numbers = page_numbers(range);
        let mut entries = vec![0u64; (numbers.end - numbers.start) as usize];
        let bytes = entries.as_mut_bytes();
        let offset = numbers.start * size_of::<u64>() as u64;
        if rustix::io::pread(&self.0, &mut *bytes, offset) != Ok(bytes.len()) {
            return None;
        }
        for entry in &mut entries {
            *entry &= FRAME | EXCLUSIVE | FILE_OR_SHARED | PRESENT;
        }
        Some(Pages {
            first: numbers.start,
            entries,
        })
    }
}

impl Pages {
    /// Whether all are in memory, and belong to no file or shared segment.
    pub fn are_private(&self) -> bool {
        self.entries
            .iter()
            .all(|entry| entry & (PRESENT | FILE_OR_SHARED) == PRESENT)
    }

    pub fn any_is_shared(&self) -> bool {
        self.entries.iter().any(|entry| entry & FILE_OR_SHARED != 0)
    }

    /// Whether `part` shows the same pages as this does at those addresses.
    pub fn contain(&self, part: &Pages) -> bool {
        let skipped = part.first.checked_sub(self.first);
        let rest = skipped.and_then(|skipped| self.entries.get(skipped as usize..));
        rest.is_some_and(|rest| rest.starts_with(&part.entries))
    }
}
