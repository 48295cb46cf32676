//! When a polling thread offers its core to others. With more ranks than cores, the rank that it waits for may need
//! this one. With a core of its own, a yield would only add to its latency.

use std::time::Duration;

use weft_transport::Instant;

use crate::objects::now;

/// This many empty polls in a row yield a core that is shared.
const YIELD_AFTER: u32 = 264;
/// While yields find takers, so many more yield it again. One that finds none costs as much as dozens of polls.
const YIELD_EVERY: u32 = 8;
/// How often the kernel is asked whether it is.
const REVIEW: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Core {
    Own,
    /// Other threads have had it, but they may only be passing.
    Shared,
    /// Yields find takers.
    Contended,
}

pub struct Yielding {
    /// How many more empty polls in a row it takes.
    patience: u32,
    core: Core,
    /// How many of the latest reviews have each found the thread preempted, a bit for each.
    history: u8,
    /// At the latest review, and since then.
    preemptions: u64,
    yields: u64,
    review_at: Instant,
}

impl Yielding {
    pub fn new() -> Yielding {
        Yielding {
            patience: YIELD_AFTER,
            core: Core::Own,
            history: 0,
            preemptions: 0,
            yields: 0,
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
        self.patience == 0 && self.on_out_of_patience()
    }

    #[cold]
    #[inline(never)]
    fn on_out_of_patience(&mut self) -> bool {
        let now = now();
        if now >= self.review_at {
            self.review_at = now + REVIEW;
            self.review(weft_os::preemptions());
        }
        self.patience = match self.core {
            Core::Contended => YIELD_EVERY,
            Core::Own | Core::Shared => YIELD_AFTER,
        };
        self.yields += u64::from(self.core != Core::Own);
        self.core != Core::Own
    }

    /// One preemption is a passing thread, such as weft's own. A yield that finds a taker counts as one too.
    fn review(&mut self, preemptions: u64) {
        // Another thread may have polled last, and has a count of its own.
        let recent = preemptions.abs_diff(self.preemptions);
        self.history = self.history << 1 | u8::from(recent != 0);
        self.core = if (self.history & 0xf).count_ones() < 2 {
            Core::Own
        } else if (1..recent.saturating_mul(8)).contains(&self.yields) {
            Core::Contended
        } else {
            Core::Shared
        };
        self.preemptions = preemptions;
        self.yields = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_core_is_yielded_often_only_while_others_take_it() {
        use Core::*;
        let (mut yielding, mut preemptions) = (Yielding::new(), 0);
        for (yields, preempted, expected) in [
            (0, 1, Own),
            (0, 1, Shared),
            (1000, 2, Shared),
            (1000, 900, Contended),
            (5000, 4000, Contended),
            (20_000, 1, Shared),
            (1000, 0, Shared),
            (1000, 0, Shared),
            (1000, 0, Own),
        ] {
            yielding.yields = yields;
            preemptions += preempted;
            yielding.review(preemptions);
            assert_eq!(yielding.core, expected, "{preempted} after {yields} yields");
        }
    }
}
