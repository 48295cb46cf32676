//! Learning from userfaultfd when the pages behind an address range change.
//!
//! Ranges are registered for write protection, which is never switched on: no fault ever comes here, only
//! the unmap, remove and remap events. The thread that causes one sleeps until it has been read, perhaps
//! inside `free`. So the reader never allocates and takes no lock.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};

use weft_os::Fd;

// From linux/userfaultfd.h.
const USER_MODE_ONLY: libc::c_int = 1;
const API_VERSION: u64 = 0xaa;
const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;
const DO_NOT_WAKE: u64 = 2;
const EVENT_REMAP: u64 = 0x14;
const EVENT_REMOVE: u64 = 0x15;
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0x00);
const IOCTL_WRITE_PROTECT: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x06);

const LOG_LEN: usize = 256;

struct Log {
    fd: Fd,
    /// An event has left the kernel and may not be in `changes` yet.
    reading: AtomicBool,
    count: AtomicUsize,
    /// The latest changes: start, end, and whether the mapping itself is gone.
    changes: [[AtomicU64; 3]; LOG_LEN],
}

impl Log {
    fn ioctl(&self, request: libc::Ioctl, mut argument: [u64; 4]) -> bool {
        // SAFETY: each request reads and writes at most four words.
        unsafe { libc::ioctl(self.fd.as_fd().as_raw_fd(), request, argument.as_mut_ptr()) == 0 }
    }

    fn read_for_ever(&self) {
        loop {
            weft_os::wait_readable(self.fd.as_fd(), u64::MAX);
            self.reading.store(true, SeqCst);
            let mut message = [0; 32];
            if rustix::io::read(&self.fd, &mut message).is_ok() {
                let [_, start, end, len]: [u64; 4] = zerocopy::transmute!(message);
                let event = u64::from(message[0]);
                let change =
                    [start, if event == EVENT_REMAP { start + len } else { end }, (event != EVENT_REMOVE).into()];
                let slot = &self.changes[self.count.load(SeqCst) % LOG_LEN];
                slot.iter().zip(change).for_each(|(word, value)| word.store(value, SeqCst));
                self.count.fetch_add(1, SeqCst);
            }
            self.reading.store(false, SeqCst);
        }
    }
}

pub struct Watch {
    log: Arc<Log>,
    seen: usize,
    watched: Vec<Range<u64>>,
    /// The latest mappings that could not be watched. A stale one only costs speed.
    refused: VecDeque<Range<u64>>,
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Watch {
    /// `None` if the kernel or a sandbox does not allow it.
    pub fn start() -> Option<Watch> {
        // SAFETY: the call takes only flags, and a result that is not negative is a new descriptor.
        let fd = unsafe {
            let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK | USER_MODE_ONLY);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as _))?
        };
        let changes = [const { [const { AtomicU64::new(0) }; 3] }; LOG_LEN];
        let log = Arc::new(Log { fd: fd.into(), reading: false.into(), count: 0.into(), changes });
        log.ioctl(IOCTL_API, [API_VERSION, FEATURES_REMAP_REMOVE_UNMAP, 0, 0]).then_some(())?;
        // A thread allocates while it starts, so it must be running before anything is watched.
        let (reader, (started, wait)) = (log.clone(), std::sync::mpsc::sync_channel(1));
        weft_os::spawn("weft-unmaps", move || {
            _ = started.send(());
            reader.read_for_ever();
        })
        .ok()?;
        wait.recv().ok()?;
        Some(Watch { log, seen: 0, watched: Vec::new(), refused: VecDeque::new() })
    }

    /// Starts to watch `range`, if it is private anonymous memory: other kinds can change with no event.
    pub fn cover(&mut self, range: &Range<u64>) -> bool {
        if self.watched.iter().any(|watched| watched.start <= range.start && range.end <= watched.end) {
            return true;
        } else if self.refused.iter().any(|refused| overlap(refused, range)) {
            return false;
        }
        // Whole mappings are registered, because `mremap` fails on one that a registration has split.
        let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
        let mut whole: Option<Range<u64>> = None;
        for line in String::from_utf8_lossy(&maps).lines() {
            let fields: Vec<&str> = line.split([' ', '-']).take(2).collect();
            let [Ok(start), Ok(end)] = [0, 1].map(|at| u64::from_str_radix(fields.get(at).unwrap_or(&""), 16)) else {
                continue;
            };
            if overlap(&(start..end), range) {
                let mut columns = line.split_ascii_whitespace();
                if columns.nth(1).is_none_or(|mode| !mode.ends_with('p')) || columns.nth(2) != Some("0") {
                    self.refused.truncate(15);
                    self.refused.push_front(start..end);
                    return false;
                }
                whole = Some(whole.map_or(start, |whole| whole.start)..end);
            }
        }
        let registered = whole.filter(|whole| {
            self.log.ioctl(IOCTL_REGISTER, [whole.start, whole.end - whole.start, MODE_WRITE_PROTECT, 0])
        });
        registered.map(|whole| self.watched.push(whole)).is_some()
    }

    /// Whether `addr` is still watched and no change is under way. The kernel refuses this harmless request
    /// from the moment that it starts a change until the event has been read.
    pub fn is_steady(&self, addr: u64) -> bool {
        let page = rustix::param::page_size() as u64;
        self.log.ioctl(IOCTL_WRITE_PROTECT, [addr / page * page, page, DO_NOT_WAKE, 0])
    }

    /// Calls `changed` with each range that has changed since the last call.
    pub fn changes(&mut self, mut changed: impl FnMut(&Range<u64>)) {
        while self.log.reading.load(SeqCst) {
            std::thread::yield_now();
        }
        while self.seen != self.log.count.load(SeqCst) {
            let [mut start, mut end, mut gone] =
                self.log.changes[self.seen % LOG_LEN].each_ref().map(|word| word.load(SeqCst));
            self.seen += 1;
            let count = self.log.count.load(SeqCst);
            if count - self.seen >= LOG_LEN - 1 {
                (start, end, gone, self.seen) = (0, u64::MAX, 1, count);
            }
            self.watched.retain(|watched| gone == 0 || !overlap(watched, &(start..end)));
            changed(&(start..end));
        }
    }
}
