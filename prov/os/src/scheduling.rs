//! How the calling thread shares its core.

use std::num::NonZeroU64;

/// The shortest time slice that Linux grants, in nanoseconds.
const SHORTEST_SLICE: u64 = 100_000;

/// Says that the calling thread runs briefly and should do so on time, even on a core that is computing. Its share
/// of the core stays the same. Kernels before 6.12 ignore the slice, and let a woken thread go first anyway.
pub fn prefer_latency() {
    _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
    // SAFETY: the structure is plain data, and has the size that the kernel is told.
    unsafe {
        let mut attr = std::mem::zeroed::<libc::sched_attr>();
        if libc::syscall(
            libc::SYS_sched_getattr,
            0,
            &raw mut attr,
            size_of_val(&attr),
            0,
        ) == 0
            && attr.sched_policy == libc::SCHED_OTHER as u32
        {
            attr.sched_runtime = SHORTEST_SLICE;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

/// How often the calling thread has lost its core while it could have run on.
pub fn preemptions() -> u64 {
    // SAFETY: the structure is plain data, and the call fills it.
    unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw as u64
    }
}
