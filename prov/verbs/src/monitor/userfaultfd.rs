//! Learning from userfaultfd when the pages behind an address range change.
//!
//! Ranges are registered for write protection, which is never switched on: no fault ever comes here, only
//! the unmap, remove and remap events. The thread that causes one sleeps until it has been read, perhaps
//! inside `free`. So the reader never allocates and takes no lock.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER, UFFDIO_UNREGISTER};
use rustix::mm::{UserfaultfdFlags, userfaultfd};
use weft_os::Fd;

use super::mappings;
use crate::pages::{overlap, whole_pages};

const FEATURES: u32 =
    UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_UNMAP;
const UFFDIO_CONTINUE_MODE_DONTWAKE: u32 = 1;

const LOG_LEN: usize = 256;
const EVERYTHING: Range<u64> = 0..u64::MAX;
/// While the application has a userfaultfd, it is looked for again this often.
const STAND_ASIDE: Duration = Duration::from_secs(1);

pub struct Log {
    fd: Fd,
    /// An event has left the kernel and may not be in `changes` yet.
    reading: AtomicBool,
    count: AtomicUsize,
    /// How many changes `take_changes` has passed on.
    taken: AtomicUsize,
    /// The latest changes: start, end, and whether the mapping itself is gone.
    changes: [[AtomicU64; 3]; LOG_LEN],
}

impl Log {
    /// Whether every change that has ended has also been passed on.
    pub fn is_drained(&self) -> bool {
        !self.reading.load(SeqCst) && self.count.load(SeqCst) == self.taken.load(SeqCst)
    }

    /// Whether every page of `range` is in one of `watched` that is still so, and no change is under way. `shmat`
    /// can replace pages with no event, but what it puts there is not watched.
    pub fn is_steady(&self, watched: &[Range<u64>], range: &Range<u64>) -> bool {
        let pages = whole_pages(range);
        let parts = watched.iter().map(|one| intersection(one, &pages));
        let parts = parts.filter(|part| !part.is_empty());
        let steady = parts.take_while(|part| self.probe(part) == Some(libc::EINVAL));
        steady.map(|part| part.end - part.start).sum::<u64>() == pages.end - pages.start
    }

    fn ioctl(&self, request: u32, mut argument: [u64; 4]) -> io::Result<()> {
        let fd = self.fd.as_fd().as_raw_fd();
        // SAFETY: each request of userfaultfd that is made here reads and writes at most four words.
        match unsafe { libc::ioctl(fd, request as _, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    fn ioctl_on(&self, request: u32, pages: &Range<u64>, mode: u32) -> io::Result<()> {
        let len = pages.end - pages.start;
        self.ioctl(request, [pages.start, len, mode.into(), 0])
    }

    /// Fails if another userfaultfd has any of the pages.
    fn register(&self, pages: &Range<u64>) -> io::Result<()> {
        self.ioctl_on(UFFDIO_REGISTER, pages, UFFDIO_REGISTER_MODE_WP)
    }

    /// Makes a request that anonymous memory does not support, so it touches no page, and returns the error:
    /// `EAGAIN` from the start of a change until its event has been read, `ENOENT` unless one registered mapping
    /// holds all the pages, and otherwise `EINVAL`.
    fn probe(&self, pages: &Range<u64>) -> Option<i32> {
        let outcome = self.ioctl_on(UFFDIO_CONTINUE, pages, UFFDIO_CONTINUE_MODE_DONTWAKE);
        outcome.err()?.raw_os_error()
    }

    fn record(&self, change: [u64; 3]) {
        let entry = &self.changes[self.count.load(SeqCst) % LOG_LEN];
        for (word, value) in entry.iter().zip(change) {
            word.store(value, SeqCst);
        }
        self.count.fetch_add(1, SeqCst);
    }

    fn read_for_ever(&self) {
        loop {
            weft_os::wait_readable(self.fd.as_fd(), Duration::MAX);
            self.reading.store(true, SeqCst);
            let mut message = [0; 32];
            if rustix::io::read(&self.fd, &mut message).is_ok() {
                let [_, first, second, len]: [u64; 4] = zerocopy::transmute!(message);
                match u32::from(message[0]) {
                    UFFD_EVENT_REMAP => {
                        self.record([first, first + len, 1]);
                        // Pages that left the destination with no event would now look watched again.
                        self.record([second, second + len, 1]);
                    }
                    event => self.record([first, second, (event != UFFD_EVENT_REMOVE).into()]),
                }
            }
            self.reading.store(false, SeqCst);
        }
    }
}

pub struct Userfaultfd {
    log: Arc<Log>,
    seen: usize,
    /// What is left of the mappings that were registered. No two overlap.
    watched: Vec<Range<u64>>,
    /// Something has been registered since the last `release`.
    holds_mappings: bool,
    /// No mapping is registered before this time.
    resume_at: Option<Instant>,
    /// The latest mappings that could not be watched. A stale one only costs speed.
    refused: VecDeque<Range<u64>>,
}

fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Userfaultfd {
    /// Fails if the kernel or a sandbox does not allow it, or for lack of resources.
    pub fn start() -> io::Result<Userfaultfd> {
        let flags =
            UserfaultfdFlags::from_bits_retain(O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
        // SAFETY: no fault is ever handled through it, so it changes the contents of no page.
        let fd = unsafe { userfaultfd(flags) }?;
        let changes = [const { [const { AtomicU64::new(0) }; 3] }; LOG_LEN];
        let log = Arc::new(Log {
            fd: fd.into(),
            reading: false.into(),
            count: 0.into(),
            taken: 0.into(),
            changes,
        });
        log.ioctl(UFFDIO_API, [UFFD_API.into(), FEATURES.into(), 0, 0])?;
        // Before Linux 5.13 the probe says `EINVAL` to everything.
        let code = Userfaultfd::start as fn() -> _ as usize as u64;
        if log.probe(&whole_pages(&(code..code + 1))) != Some(libc::ENOENT) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // A thread allocates while it starts, so it must be running before anything is watched.
        let (started, wait) = std::sync::mpsc::sync_channel(1);
        let reader = log.clone();
        weft_os::spawn("weft-unmaps", move || {
            _ = started.send(());
            reader.read_for_ever();
        })?;
        wait.recv().map_err(io::Error::other)?;
        Ok(Userfaultfd {
            log,
            seen: 0,
            watched: Vec::new(),
            holds_mappings: false,
            resume_at: None,
            refused: VecDeque::new(),
        })
    }

    /// Starts to watch `range`, if it is private anonymous memory: other kinds can change with no event.
    /// Calls `changed` with each range that has gone unwatched, since its pages may be new.
    pub fn cover(&mut self, range: &Range<u64>, mut changed: impl FnMut(&Range<u64>)) -> bool {
        if self.is_steady(range) {
            return true;
        }
        if self.refused.iter().any(|refused| overlap(refused, range))
            || self.resume_at.is_some_and(|at| Instant::now() < at)
        {
            return false;
        }
        // A mapping can have only one userfaultfd, and the application's comes first.
        if mappings::has_other_userfaultfd(self.log.fd.as_fd()).is_ok_and(|found| found) {
            if self.resume_at.is_none() {
                log::info!(
                    "registrations are not cached while the program has a userfaultfd of its own"
                );
            }
            self.resume_at = Some(Instant::now() + STAND_ASIDE);
            changed(&EVERYTHING);
            self.release();
            return false;
        }
        let Ok(areas) = mappings::all() else {
            return false;
        };
        // Whole mappings are registered, because `mremap` fails on one that a registration has split.
        for area in areas.into_iter().filter(|area| overlap(&area.range, range)) {
            if !self.is_steady(&intersection(&area.range, range)) {
                changed(&area.range);
            }
            self.forget(&area.range);
            if !area.is_private_anonymous || self.log.register(&area.range).is_err() {
                self.refused.truncate(15);
                self.refused.push_front(area.range);
                return false;
            }
            self.holds_mappings = true;
            self.watched.push(area.range);
        }
        self.is_steady(range)
    }

    pub fn log(&self) -> Arc<Log> {
        self.log.clone()
    }

    /// The watched mappings that hold any of `range`.
    pub fn watched_in(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let watched = self.watched.iter().cloned();
        watched.filter(|one| overlap(one, range)).collect()
    }

    fn is_steady(&self, range: &Range<u64>) -> bool {
        self.log.is_steady(&self.watched, range)
    }

    fn forget(&mut self, gone: &Range<u64>) {
        let touched = self.watched.extract_if(.., |one| overlap(one, gone));
        let touched: Vec<_> = touched.collect();
        let sides = touched
            .iter()
            .flat_map(|watched| [watched.start..gone.start, gone.end..watched.end]);
        self.watched.extend(sides.filter(|side| !side.is_empty()));
    }

    /// Stops watching, wherever the mappings have moved or grown. Closing the descriptor would not do: while a child
    /// made by a raw `clone` kept it open, `munmap` would wait for a reader that has gone.
    pub fn release(&mut self) {
        self.watched.clear();
        if self.holds_mappings
            && let Ok(registered) = mappings::write_protectable()
        {
            self.holds_mappings = false;
            // Some kernels let one userfaultfd unregister another's pages. Only our own can be registered again.
            for pages in &registered {
                if self.log.register(pages).is_ok() {
                    _ = self.log.ioctl_on(UFFDIO_UNREGISTER, pages, 0);
                }
            }
        }
    }

    /// Calls `changed` with each range that has changed since the last call.
    pub fn take_changes(&mut self, mut changed: impl FnMut(&Range<u64>)) {
        while self.log.reading.load(SeqCst) {
            std::thread::yield_now();
        }
        while self.seen != self.log.count.load(SeqCst) {
            let entry = &self.log.changes[self.seen % LOG_LEN];
            let mut change = entry.each_ref().map(|word| word.load(SeqCst));
            self.seen += 1;
            let count = self.log.count.load(SeqCst);
            if count - self.seen >= LOG_LEN - 1 {
                // The reader may have overwritten the entry.
                change = [EVERYTHING.start, EVERYTHING.end, 1];
                self.seen = count;
            }
            let [start, end, gone] = change;
            if gone != 0 {
                self.forget(&(start..end));
            }
            changed(&(start..end));
        }
        self.log.taken.store(self.seen, SeqCst);
    }
}
