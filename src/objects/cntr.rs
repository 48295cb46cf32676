//! A counter, as fi_cntr(3) describes. It needs no lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::wait::Waker;

const NO_THRESHOLD: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub enum Change {
    Add(u64),
    Set(u64),
    AddErrors(u64),
    SetErrors(u64),
}

/// The value and the errors as someone last saw them.
#[derive(Default)]
struct Seen([AtomicU64; 2]);

/// It has its cache lines to itself, since other threads count beside it.
#[derive(Default)]
#[repr(align(128))]
pub struct Cntr {
    value: AtomicU64,
    errors: AtomicU64,
    pub waker: Waker,
    /// The lowest threshold that a triggered operation waits for.
    threshold: AtomicU64,
    /// The highest level that it has had at or past that, since the last look.
    peak: AtomicU64,
    /// `errors` when the application last learnt of it.
    errors_shown: AtomicU64,
    seen_by_wait: Seen,
    seen_by_poll: Seen,
}

impl Cntr {
    pub fn new(waker: Waker) -> Cntr {
        Cntr {
            waker,
            threshold: NO_THRESHOLD.into(),
            ..Cntr::default()
        }
    }

    pub fn value(&self) -> u64 {
        self.value.load(SeqCst)
    }

    /// What thresholds are compared with.
    fn level(&self) -> u64 {
        self.value().saturating_add(self.errors.load(SeqCst))
    }

    /// The highest level since the last call, even if the counter has fallen again.
    pub fn take_level(&self) -> u64 {
        self.peak.swap(0, SeqCst).max(self.level())
    }

    pub fn show_errors(&self) -> u64 {
        let errors = self.errors.load(SeqCst);
        self.errors_shown.store(errors, Relaxed);
        errors
    }

    pub fn errors_shown(&self) -> u64 {
        self.errors_shown.load(Relaxed)
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.threshold.load(SeqCst) != NO_THRESHOLD
    }

    /// Look at the level afterwards.
    pub fn set_threshold(&self, threshold: Option<u64>) {
        let threshold = threshold.map_or(NO_THRESHOLD, |first| first.min(NO_THRESHOLD - 1));
        self.threshold.store(threshold, SeqCst);
    }

    /// Counts a success while no triggered operation waits.
    #[inline]
    pub(super) fn add_one(&self) {
        self.value.fetch_add(1, SeqCst);
        self.waker.wake();
    }

    /// Returns whether it has reached its threshold.
    pub fn apply(&self, change: Change) -> bool {
        match change {
            Change::Add(count) => _ = self.value.fetch_add(count, SeqCst),
            Change::Set(value) => self.value.store(value, SeqCst),
            Change::AddErrors(count) => _ = self.errors.fetch_add(count, SeqCst),
            Change::SetErrors(errors) => {
                self.errors.store(errors, SeqCst);
                self.errors_shown.store(errors, Relaxed);
            }
        }
        self.waker.wake();
        let level = self.level();
        let has_reached = self.is_awaited() && level >= self.threshold.load(SeqCst);
        if has_reached {
            self.peak.fetch_max(level, SeqCst);
        }
        has_reached
    }

    fn take_news(&self, Seen([value, errors]): &Seen) -> bool {
        let changed = |seen: &AtomicU64, now| seen.swap(now, Relaxed) != now;
        changed(value, self.value()) | changed(errors, self.errors.load(SeqCst))
    }

    /// Whether it has changed since a wait last looked.
    pub fn take_news_for_wait(&self) -> bool {
        self.take_news(&self.seen_by_wait)
    }

    /// Whether it has changed since a poll set last looked, or the application wrote it.
    pub fn take_news_for_poll(&self) -> bool {
        self.take_news(&self.seen_by_poll)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_is_reported_even_if_the_counter_falls_again() {
        let cntr = Cntr::new(Waker::default());
        cntr.set_threshold(Some(2));
        let reached =
            [Change::Add(1), Change::AddErrors(1), Change::Set(0)].map(|change| cntr.apply(change));
        assert_eq!(reached, [false, true, false]);
        assert_eq!([cntr.take_level(), cntr.take_level()], [2, 1]);
    }
}
