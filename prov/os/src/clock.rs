//! The monotonic clock, and timeouts as the kernel takes them.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub fn monotonic_nanos() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[inline]
pub fn timespec(timeout: Duration) -> Timespec {
    let timeout = timeout.min(LONGEST_SLEEP);
    Timespec {
        tv_sec: timeout.as_secs() as _,
        tv_nsec: timeout.subsec_nanos().into(),
    }
}
