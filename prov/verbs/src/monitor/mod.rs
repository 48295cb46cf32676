//! The memory monitor: whether a registration still has the pages that the application sees.
//!
//! For a new registration call `admit`, register, then keep the `snapshot`. Before each reuse ask that whether it
//! `is_unchanged`, and then `take_changes` unless it `is_up_to_date`: one that is no longer under way is among those.

mod mappings;
mod pagemap;
mod userfaultfd;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use linux_raw_sys::general::MADV_GUARD_INSTALL;
use verbs_sys::IBV_ACCESS_LOCAL_WRITE;
use weft_settings::VerbsSettings;

use self::pagemap::{Pagemap, Pages};
use self::userfaultfd::{Log, Userfaultfd};
use crate::fork::harmful_forks;

/// With no userfaultfd it compares frame numbers, which is exact and leaves the application's mappings alone.
pub struct MemoryMonitor {
    uffd: Option<Userfaultfd>,
    sources: Arc<Sources>,
}

/// What any thread may ask with no lock.
struct Sources {
    /// A process that is not dumpable cannot open its own.
    pagemap: Option<Pagemap>,
    log: Option<Arc<Log>>,
    counts_faults: bool,
}

/// What the monitor knew of a range when it was pinned.
pub struct Snapshot {
    sources: Arc<Sources>,
    pages: Pages,
    watched: Vec<Range<u64>>,
    faults: Option<u64>,
    forks: u32,
}

impl Snapshot {
    /// `range` is any part of the snapshot's.
    pub fn is_unchanged(&self, range: &Range<u64>) -> bool {
        let Sources { pagemap, log, .. } = &*self.sources;
        let has_same_pages = |pagemap: &Pagemap| {
            pagemap
                .read(range)
                .is_some_and(|now| self.pages.contain(&now))
        };
        self.forks == harmful_forks()
            && log
                .as_ref()
                .is_none_or(|log| log.is_steady(&self.watched, range))
            && self.faults.is_none_or(|faults| faults == page_faults())
            && pagemap.as_ref().is_none_or(has_same_pages)
    }

    /// Whether `take_changes` has nothing to tell.
    pub fn is_up_to_date(&self) -> bool {
        self.sources.log.as_ref().is_none_or(|log| log.is_drained())
    }

    /// Whether it shows the same pages as an earlier one of a part of its range.
    pub fn agrees_with(&self, part: &Snapshot) -> bool {
        self.pages.contain(&part.pages)
    }
}

fn kernel_has_guards() -> bool {
    // SAFETY: with a length of 0 the kernel only checks that it knows the advice.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL as _) == 0 }
}

/// `MADV_GUARD_INSTALL` drops a page with no event. Once the guard is gone and the page is written, the fault is the
/// only trace of that.
fn page_faults() -> u64 {
    // SAFETY: the structure is plain data, and the call fills it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}

/// Whether the same call may well succeed later.
pub fn is_passing(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EAGAIN)
    )
}

impl MemoryMonitor {
    pub fn start(settings: &VerbsSettings) -> io::Result<Self> {
        let (pagemap, uffd) = match Pagemap::open() {
            Ok(pagemap) if pagemap.shows_frames() => (Some(pagemap), None),
            Err(error) if is_passing(&error) => return Err(error),
            pagemap => (pagemap.ok(), Some(Userfaultfd::start()?)),
        };
        let sources = Arc::new(Sources {
            pagemap,
            log: uffd.as_ref().map(Userfaultfd::log),
            counts_faults: uffd.is_some() && settings.guard_pages && kernel_has_guards(),
        });
        Ok(MemoryMonitor { uffd, sources })
    }

    /// Without events, only `is_unchanged` tells of a change.
    pub fn has_events(&self) -> bool {
        self.uffd.is_some()
    }

    /// What a registration must add to its access. With write access the kernel gives the process its own pages at
    /// once, and not at its next store, of which userfaultfd would say nothing.
    pub fn extra_access(&self) -> u32 {
        self.uffd.as_ref().map_or(0, |_| IBV_ACCESS_LOCAL_WRITE)
    }

    /// Whether `range` can be monitored. `changed` is as for `take_changes`.
    pub fn admit(&mut self, range: &Range<u64>, changed: impl FnMut(&Range<u64>)) -> bool {
        let first_page = |pagemap: &Pagemap| pagemap.read(&(range.start..range.start + 1));
        match &mut self.uffd {
            Some(uffd) => uffd.cover(range, changed),
            None => {
                let first = self.sources.pagemap.as_ref().and_then(first_page);
                first.is_some_and(|first| !first.any_is_shared())
            }
        }
    }

    /// The pages that have just been pinned, if they may stay so. A file's must not: the kernel would not learn of
    /// the device's later writes to them.
    pub fn snapshot(&self, range: &Range<u64>) -> Option<Snapshot> {
        let pages = match &self.sources.pagemap {
            Some(pagemap) => pagemap.read(range).filter(Pages::are_private)?,
            None => Pages::default(),
        };
        Some(Snapshot {
            sources: self.sources.clone(),
            pages,
            watched: self
                .uffd
                .as_ref()
                .map_or(Vec::new(), |uffd| uffd.watched_in(range)),
            forks: harmful_forks(),
            faults: self.sources.counts_faults.then(page_faults),
        })
    }

    /// Calls `changed` with each range whose pages are known to have changed since the last call.
    pub fn take_changes(&mut self, changed: impl FnMut(&Range<u64>)) {
        if let Some(uffd) = &mut self.uffd {
            uffd.take_changes(changed);
        }
    }

    /// Lets go of the application's mappings. No earlier snapshot may be used again.
    pub fn release(&mut self) {
        if let Some(uffd) = &mut self.uffd {
            uffd.release();
        }
    }
}
