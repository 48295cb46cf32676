//! The memory monitor: whether a registration still has the pages that the application sees.
//!
//! For a new registration call `admit`, register, then keep the `snapshot`. Before each reuse ask `is_unchanged`,
//! and then `take_changes`: one that is no longer under way is among those.

mod mappings;
mod pagemap;
mod userfaultfd;

use std::io;
use std::ops::Range;

use linux_raw_sys::general::MADV_GUARD_INSTALL;
use verbs_sys::IBV_ACCESS_LOCAL_WRITE;
use weft_settings::VerbsSettings;

use self::pagemap::{Pagemap, Pages};
use self::userfaultfd::Userfaultfd;

pub enum MemoryMonitor {
    /// Compares frame numbers, which is exact and leaves the application's mappings alone.
    Frames(Pagemap),
    /// Takes events from userfaultfd. A process that is not dumpable cannot open its pagemap.
    Events {
        uffd: Userfaultfd,
        pagemap: Option<Pagemap>,
        counts_faults: bool,
    },
}

/// What the monitor knew of a range when it was pinned.
pub struct Snapshot {
    pages: Pages,
    faults: Option<u64>,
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
        match Pagemap::open() {
            Ok(pagemap) if pagemap.shows_frames() => Ok(Self::Frames(pagemap)),
            Err(error) if is_passing(&error) => Err(error),
            pagemap => Ok(Self::Events {
                counts_faults: settings.guard_pages && kernel_has_guards(),
                uffd: Userfaultfd::start()?,
                pagemap: pagemap.ok(),
            }),
        }
    }

    /// Without events, only `is_unchanged` tells of a change.
    pub fn has_events(&self) -> bool {
        matches!(self, Self::Events { .. })
    }

    fn pagemap(&self) -> Option<&Pagemap> {
        match self {
            Self::Frames(pagemap) => Some(pagemap),
            Self::Events { pagemap, .. } => pagemap.as_ref(),
        }
    }

    /// If `range` can be monitored, the access that its registration must add. `changed` is as for `take_changes`.
    pub fn admit(&mut self, range: &Range<u64>, changed: impl FnMut(&Range<u64>)) -> Option<u32> {
        match self {
            Self::Frames(pagemap) => {
                let first = pagemap.read(&(range.start..range.start + 1))?;
                (!first.any_is_shared()).then_some(0)
            }
            // Write access makes the kernel give the process its own pages now, not at its next store.
            Self::Events { uffd, .. } => {
                uffd.cover(range, changed).then_some(IBV_ACCESS_LOCAL_WRITE)
            }
        }
    }

    /// The pages that have just been pinned, if they may stay so. A file's must not: the kernel would not learn of
    /// the device's later writes to them.
    pub fn snapshot(&self, range: &Range<u64>) -> Option<Snapshot> {
        let pages = self.pagemap().map_or(Some(Pages::default()), |pagemap| {
            pagemap.read(range).filter(Pages::are_private)
        })?;
        Some(Snapshot {
            pages,
            faults: self.faults(),
        })
    }

    fn faults(&self) -> Option<u64> {
        match self {
            Self::Frames(_) => None,
            Self::Events { counts_faults, .. } => counts_faults.then(page_faults),
        }
    }

    /// `range` is any part of the snapshot's.
    pub fn is_unchanged(&self, snapshot: &Snapshot, range: &Range<u64>) -> bool {
        let is_watched = match self {
            Self::Frames(_) => true,
            Self::Events { uffd, .. } => uffd.is_steady(range) && snapshot.faults == self.faults(),
        };
        is_watched
            && self.pagemap().is_none_or(|pagemap| {
                pagemap
                    .read(range)
                    .is_some_and(|now| snapshot.pages.contain(&now))
            })
    }

    /// Calls `changed` with each range whose pages are known to have changed since the last call.
    pub fn take_changes(&mut self, changed: impl FnMut(&Range<u64>)) {
        if let Self::Events { uffd, .. } = self {
            uffd.take_changes(changed);
        }
    }

    /// Lets go of the application's mappings. No earlier snapshot may be used again.
    pub fn release(&mut self) {
        if let Self::Events { uffd, .. } = self {
            uffd.release();
        }
    }
}
