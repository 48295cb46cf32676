//! When a polling thread offers its core to others. With more ranks than cores, the rank that it waits for may need
//! this one. With a core of its own, a yield would only add to its latency.

use std::time::Duration;

use weft_transport::Instant;

use crate::objects::now;

/// This many empty polls in a row, and then every so many more, yield a core that is shared.
const YIELD_AFTER: u32 = 264;
const YIELD_EVERY: u32 = 8;
/// How often the kernel is asked whether it is.
const REVIEW: Duration = Duration::from_millis(10);

pub struct Yielding {
    /// How many more empty polls in a row it takes.
    patience: u32,
    /// How many of the latest reviews have each found the thread preempted, a bit for each.
    history: u8,
    preemptions: u64,
    review_at: Instant,
}

impl Yielding {
    pub fn new() -> Yielding {
        Yielding {
            patience: YIELD_AFTER,
            history: 0,
            preemptions: 0,
            review_at: Instant::ZERO,
        }
    }

    #[inline(always)]
    pub fn on_news(&mut self) {
        self.patience = YIELD_AFTER;
    }

    /// Returns whether the caller, once it has left the lock, should yield.
    #[inline(always)]
    pub fn on_empty_poll(&mut self) -> bool {
        self.patience -= 1;
        self.patience == 0 && self.is_shared()
    }

    /// One preemption is a passing thread, such as weft's own. A yield that finds a taker counts as one too.
    #[cold]
    #[inline(never)]
    fn is_shared(&mut self) -> bool {
        let now = now();
        if now >= self.review_at {
            self.review_at = now + REVIEW;
            let before = std::mem::replace(&mut self.preemptions, weft_os::preemptions());
            self.history = self.history << 1 | u8::from(self.preemptions != before);
        }
        let is_shared = (self.history & 0xf).count_ones() >= 2;
        self.patience = if is_shared { YIELD_EVERY } else { YIELD_AFTER };
        is_shared
    }
}
