//! Leaving a forked child its memory, and verbs libraries that it can still call.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rustix::mm::{Advice, madvise};
use verbs_sys::Api;

use crate::pages::whole_pages;

/// After `ibv_fork_init`, `RDMAV_FORK_SAFE` or `IBV_FORK_SAFE`, libibverbs keeps registered pages out of children.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protection {
    Off,
    /// Off, and the kernel shares pinned pages with a child. The parent's next store moves it to a new page, and
    /// leaves the device with the old one.
    Lacking,
    /// On, although the kernel gives a child its own copy of each pinned page.
    Needless,
    Needed,
}

/// Not a `OnceLock`, which a fork could leave locked.
static KNOWN: AtomicU8 = AtomicU8::new(u8::MAX);
static HARMFUL_FORKS: AtomicU32 = AtomicU32::new(0);
static EXPOSED: AtomicU32 = AtomicU32::new(0);

/// Changes with each fork after which no earlier registration can be trusted.
#[inline]
pub fn harmful_forks() -> u32 {
    HARMFUL_FORKS.load(SeqCst)
}

/// Counts a registration that peers use, and that nothing can renew after such a fork.
pub struct Exposure(());

impl Exposure {
    pub fn new() -> Exposure {
        EXPOSED.fetch_add(1, SeqCst);
        Exposure(())
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        EXPOSED.fetch_sub(1, SeqCst);
    }
}

impl Protection {
    /// libibverbs lets nobody switch it on after this call, or after the first registration.
    pub fn of(api: &Api) -> Protection {
        use Protection::*;
        const ALL: [Protection; 4] = [Off, Lacking, Needless, Needed];
        if let Some(known) = ALL.get(usize::from(KNOWN.load(SeqCst))) {
            return *known;
        }
        // `ibv_is_fork_initialized` says "unneeded" on such a kernel whether it is on or not. But a request to protect
        // a page that is not mapped fails only if it is on.
        let unmapped = std::ptr::without_provenance_mut(rustix::param::page_size());
        // SAFETY: the address is only passed to `madvise`, and nothing is mapped that low.
        let is_on = without_forks(|| unsafe { (api.ibv_dontfork_range)(unmapped, 1) }) != 0;
        let protection = match (is_on, verbs_sys::kernel_copies_pinned_pages()) {
            (false, true) => Off,
            (false, false) => Lacking,
            (true, true) => Needless,
            (true, false) => Needed,
        };
        KNOWN.store(protection as u8, SeqCst);
        protection
    }
}

/// Lets children inherit application memory that libibverbs has just hidden from them.
pub fn let_children_inherit(memory: &Range<u64>) {
    let pages = whole_pages(memory);
    let len = (pages.end - pages.start) as usize;
    // SAFETY: this advice changes nothing that the process itself can see.
    _ = unsafe { madvise(pages.start as _, len, Advice::LinuxDoFork) };
}

/// A call that hangs in the kernel delays a fork for no longer than this.
const FORK_PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_micros(50);

static CALLS: AtomicU32 = AtomicU32::new(0);
static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    let start = Instant::now();
    while CALLS.load(SeqCst) != 0 && start.elapsed() < FORK_PATIENCE {
        std::thread::sleep(PAUSE);
    }
}

extern "C" fn in_parent() {
    let is_harmful = KNOWN.load(SeqCst) == Protection::Lacking as u8;
    HARMFUL_FORKS.fetch_add(is_harmful.into(), SeqCst);
    FORKS.fetch_sub(1, SeqCst);
    if is_harmful && EXPOSED.load(SeqCst) != 0 {
        log::error!(
            "this process has forked while peers have RDMA access to its memory, which this kernel cannot keep right; set RDMAV_FORK_SAFE=1"
        );
    }
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    CALLS.store(0, SeqCst);
    EXPOSED.store(0, SeqCst);
}

/// Runs a call that takes a process-wide lock of librdmacm or libibverbs. A child that was forked meanwhile would
/// find that lock held for ever. `call` must not come here again.
pub fn without_forks<R>(call: impl FnOnce() -> R) -> R {
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| {
        // SAFETY: the child's handler only stores to atomics, which is safe after a fork.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    });
    CALLS.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) != 0 {
        CALLS.fetch_sub(1, SeqCst);
        std::thread::sleep(PAUSE);
        CALLS.fetch_add(1, SeqCst);
    }
    let result = call();
    CALLS.fetch_sub(1, SeqCst);
    result
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use super::*;

    #[test]
    fn a_child_never_inherits_a_call_in_progress() {
        static INSIDE: AtomicBool = AtomicBool::new(false);
        let (entered, wait) = std::sync::mpsc::channel();
        let caller = std::thread::spawn(move || {
            without_forks(|| {
                INSIDE.store(true, SeqCst);
                entered.send(()).unwrap();
                std::thread::sleep(Duration::from_millis(50));
                INSIDE.store(false, SeqCst);
            })
        });
        wait.recv_timeout(Duration::from_secs(60)).unwrap();
        let mut status = -1;
        // SAFETY: the child only uses atomics, `alarm` and `_exit`, and `status` is valid for the wait.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(60);
                libc::_exit(without_forks(|| INSIDE.load(SeqCst)).into());
            }
            libc::waitpid(child, &mut status, 0);
        }
        assert_eq!(status, 0);
        caller.join().unwrap();
    }
}
