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
    /// Which of the latest reviews have found that the thread lost time to others, a bit for each.
    history: u8,
    preemptions: u64,
    cpu_time: Duration,
    reviewed_at: Instant,
}

impl Yielding {
    pub fn new() -> Yielding {
        Yielding {
            patience: YIELD_AFTER,
            history: 0,
            preemptions: 0,
            cpu_time: Duration::ZERO,
            reviewed_at: Instant::ZERO,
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

    /// A passing thread, such as weft's own, preempts too, but takes little time. A yield that finds a taker counts as a
    /// preemption.
    #[cold]
    #[inline(never)]
    fn is_shared(&mut self) -> bool {
        let now = now();
        if now >= self.reviewed_at + REVIEW {
            let elapsed = now - std::mem::replace(&mut self.reviewed_at, now);
            let (preemptions, cpu_time) = (weft_os::preemptions(), weft_os::thread_cpu_time());
            let ran = cpu_time.saturating_sub(std::mem::replace(&mut self.cpu_time, cpu_time));
            let is_preempted = std::mem::replace(&mut self.preemptions, preemptions) != preemptions;
            self.history = self.history << 1 | u8::from(is_preempted && ran < elapsed * 7 / 8);
        }
        let is_shared = (self.history & 0xf).count_ones() >= 2;
        self.patience = if is_shared { YIELD_EVERY } else { YIELD_AFTER };
        is_shared
    }
}
