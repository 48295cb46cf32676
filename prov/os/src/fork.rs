//! Surviving `fork`. A child that kept weft's sockets open would make its dead parent look alive.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, Ordering};

/// One bit per descriptor, up to the kernel's default `fs.nr_open`. Untouched pages cost nothing.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static GENERATION: AtomicU32 = AtomicU32::new(0);

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    for (index, word) in PRIVATE.iter().enumerate() {
        if word.load(Ordering::Relaxed) == 0 {
            continue;
        }
        let bits = word.swap(0, Ordering::Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: the owner belongs to an earlier generation, which is never used or dropped here.
            unsafe { libc::close((64 * index + bit) as RawFd) };
        }
    }
}

fn watch_forks() {
    static ONCE: Once = Once::new();
    // SAFETY: the handler only uses atomics and `close`, which are safe after a fork.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Changes in a forked child. What an earlier generation made must be neither used nor dropped.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// While this lives, a forked child closes the descriptor.
pub struct CloseOnFork(RawFd);

impl CloseOnFork {
    /// # Safety
    /// The caller must own the descriptor, and drop the result before closing it.
    pub unsafe fn new(fd: RawFd) -> CloseOnFork {
        watch_forks();
        if let Some(word) = PRIVATE.get(fd as usize / 64) {
            word.fetch_or(1 << (fd % 64), Ordering::Relaxed);
        }
        CloseOnFork(fd)
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        if let Some(word) = PRIVATE.get(self.0 as usize / 64) {
            word.fetch_and(!(1 << (self.0 % 64)), Ordering::Relaxed);
        }
    }
}

/// A descriptor that forked children do not keep.
pub struct Fd {
    /// Dropped together, and only by the process that made them.
    owned: ManuallyDrop<(CloseOnFork, OwnedFd)>,
    generation: u32,
}

impl From<OwnedFd> for Fd {
    fn from(fd: OwnedFd) -> Fd {
        // SAFETY: a tuple drops its first field first.
        let mark = unsafe { CloseOnFork::new(fd.as_raw_fd()) };
        Fd {
            owned: ManuallyDrop::new((mark, fd)),
            generation: generation(),
        }
    }
}

impl Drop for Fd {
    fn drop(&mut self) {
        if self.generation == generation() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.owned) }
        }
    }
}

impl AsFd for Fd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owned.1.as_fd()
    }
}

/// A value that is made once per process, and anew in a forked child.
pub struct PerProcess<T>(AtomicPtr<(u32, std::sync::OnceLock<T>)>);

impl<T: Send + Sync> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&'static self, make: impl FnOnce() -> T) -> &'static T {
        watch_forks();
        loop {
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from a box that is never freed.
            if let Some((made, cell)) = unsafe { current.as_ref() }
                && *made == generation()
            {
                return cell.get_or_init(make);
            }
            let fresh = Box::into_raw(Box::new((generation(), std::sync::OnceLock::new())));
            _ = self
                .0
                .compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
