//! The time, for the deadlines of set-up and recovery.

use weft_transport::Instant;

pub fn now() -> Instant {
    Instant::from_nanos(weft_os::monotonic_nanos())
}
