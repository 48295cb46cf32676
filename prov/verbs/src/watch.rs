//! Learning from userfaultfd when the pages behind an address range change.
//!
//! Ranges are registered for write protection, which is never switched on: no fault ever comes here, only
//! the unmap, remove and remap events. The thread that causes one sleeps until it has been read, perhaps
//! inside `free`. So the reader never allocates and takes no lock.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use weft_os::Fd;
use weft_rdm::{SECOND, Time};

use crate::mappings;
use crate::pagemap::whole_pages;

// From linux/userfaultfd.h.
const USER_MODE_ONLY: libc::c_int = 1;
const API_VERSION: u64 = 0xaa;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;
const DO_NOT_WAKE: u64 = 1;
const EVENT_REMAP: u64 = 0x14;
const EVENT_REMOVE: u64 = 0x15;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x00);
const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 0x01);
const IOCTL_CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x07);

const LOG_LEN: usize = 256;
const EVERYTHING: Range<u64> = 0..u64::MAX;
/// While the application has a userfaultfd, it is looked for again this often.
const STAND_ASIDE: Time = SECOND;

struct Log {
    fd: Fd,
    /// An event has left the kernel and may not be in `changes` yet.
    reading: AtomicBool,
    count: AtomicUsize,
    /// The latest changes: start, end, and whether the mapping itself is gone.
    changes: [[AtomicU64; 3]; LOG_LEN],
}

impl Log {
    fn ioctl(&self, request: libc::Ioctl, mut argument: [u64; 4]) -> io::Result<()> {
        // SAFETY: each request reads and writes at most four words.
        let result =
            unsafe { libc::ioctl(self.fd.as_fd().as_raw_fd(), request, argument.as_mut_ptr()) };
        if result == 0 {
            Ok(())
        } else {
            Err(io::Error::last_os_error())
        }
    }

    /// Fails if another userfaultfd has any of the pages.
    fn register(&self, pages: &Range<u64>) -> io::Result<()> {
        self.ioctl(
            IOCTL_REGISTER,
            [pages.start, pages.end - pages.start, MODE_WRITE_PROTECT, 0],
        )
    }

    /// Makes a request that anonymous memory does not support, so it touches no page, and returns the error:
    /// `EAGAIN` from the start of a change until its event has been read, `ENOENT` unless one registered mapping
    /// holds all the pages, and otherwise `EINVAL`.
    fn probe(&self, pages: &Range<u64>) -> Option<i32> {
        self.ioctl(
            IOCTL_CONTINUE,
            [pages.start, pages.end - pages.start, DO_NOT_WAKE, 0],
        )
        .err()?
        .raw_os_error()
    }

    fn record(&self, change: [u64; 3]) {
        for (word, value) in self.changes[self.count.load(SeqCst) % LOG_LEN]
            .iter()
            .zip(change)
        {
            word.store(value, SeqCst);
        }
        self.count.fetch_add(1, SeqCst);
    }

    fn read_for_ever(&self) {
        loop {
            weft_os::wait_readable(self.fd.as_fd(), u64::MAX);
            self.reading.store(true, SeqCst);
            let mut message = [0; 32];
            if rustix::io::read(&self.fd, &mut message).is_ok() {
                let [_, first, second, len]: [u64; 4] = zerocopy::transmute!(message);
                match u64::from(message[0]) {
                    EVENT_REMAP => {
                        self.record([first, first + len, 1]);
                        // Pages that left the destination with no event would now look watched again.
                        self.record([second, second + len, 1]);
                    }
                    event => self.record([first, second, (event != EVENT_REMOVE).into()]),
                }
            }
            self.reading.store(false, SeqCst);
        }
    }
}

pub struct Watch {
    log: Arc<Log>,
    seen: usize,
    /// What is left of the mappings that were registered. No two overlap.
    watched: Vec<Range<u64>>,
    /// Something has been registered since the last `release`.
    holds_mappings: bool,
    /// No mapping is registered before this time.
    resume_at: Time,
    /// The latest mappings that could not be watched. A stale one only costs speed.
    refused: VecDeque<Range<u64>>,
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

fn intersection(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

impl Watch {
    /// Fails if the kernel or a sandbox does not allow it, or for lack of resources.
    pub fn start() -> io::Result<Watch> {
        // SAFETY: the call takes only flags, and a result that is not negative is a new descriptor.
        let fd = unsafe {
            let fd = libc::syscall(
                libc::SYS_userfaultfd,
                libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY,
            );
            (fd >= 0)
                .then(|| OwnedFd::from_raw_fd(fd as _))
                .ok_or_else(io::Error::last_os_error)?
        };
        let changes = [const { [const { AtomicU64::new(0) }; 3] }; LOG_LEN];
        let log = Arc::new(Log {
            fd: fd.into(),
            reading: false.into(),
            count: 0.into(),
            changes,
        });
        log.ioctl(IOCTL_API, [API_VERSION, FEATURES_REMAP_REMOVE_UNMAP, 0, 0])?;
        // Before Linux 5.13 the probe says `EINVAL` to everything.
        let code = Watch::start as fn() -> _ as usize as u64;
        if log.probe(&whole_pages(&(code..code + 1))) != Some(libc::ENOENT) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // A thread allocates while it starts, so it must be running before anything is watched.
        let (reader, (started, wait)) = (log.clone(), std::sync::mpsc::sync_channel(1));
        weft_os::spawn("weft-unmaps", move || {
            _ = started.send(());
            reader.read_for_ever();
        })?;
        wait.recv().map_err(io::Error::other)?;
        Ok(Watch {
            log,
            seen: 0,
            watched: Vec::new(),
            holds_mappings: false,
            resume_at: 0,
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
            || weft_os::now() < self.resume_at
        {
            return false;
        }
        // A mapping can have only one userfaultfd, and the application's comes first.
        if mappings::has_other_userfaultfd(self.log.fd.as_fd()).is_ok_and(|found| found) {
            if self.resume_at == 0 {
                log::info!(
                    "registrations are not cached while the program has a userfaultfd of its own"
                );
            }
            self.resume_at = weft_os::now() + STAND_ASIDE;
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

    /// Whether every page of `range` is still watched and no change is under way. `shmat` can replace pages with
    /// no event, but what it puts there is not watched.
    pub fn is_steady(&self, range: &Range<u64>) -> bool {
        let pages = whole_pages(range);
        let parts = self
            .watched
            .iter()
            .map(|watched| intersection(watched, &pages))
            .filter(|part| !part.is_empty());
        let steady = parts.take_while(|part| self.log.probe(part) == Some(libc::EINVAL));
        steady.map(|part| part.end - part.start).sum::<u64>() == pages.end - pages.start
    }

    fn forget(&mut self, gone: &Range<u64>) {
        let touched: Vec<_> = self
            .watched
            .extract_if(.., |watched| overlap(watched, gone))
            .collect();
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
            for pages in registered
                .iter()
                .filter(|pages| self.log.register(pages).is_ok())
            {
                _ = self.log.ioctl(
                    IOCTL_UNREGISTER,
                    [pages.start, pages.end - pages.start, 0, 0],
                );
            }
        }
    }

    /// Calls `changed` with each range that has changed since the last call.
    pub fn changes(&mut self, mut changed: impl FnMut(&Range<u64>)) {
        while self.log.reading.load(SeqCst) {
            std::thread::yield_now();
        }
        while self.seen != self.log.count.load(SeqCst) {
            let [mut start, mut end, mut gone] = self.log.changes[self.seen % LOG_LEN]
                .each_ref()
                .map(|word| word.load(SeqCst));
            self.seen += 1;
            let count = self.log.count.load(SeqCst);
            if count - self.seen >= LOG_LEN - 1 {
                (start, end, gone, self.seen) = (0, u64::MAX, 1, count);
            }
            if gone != 0 {
                self.forget(&(start..end));
            }
            changed(&(start..end));
        }
    }
}
