//! A worker's lock under loom, which tries the interleavings of up to three preemptions, with weak memory.

#[allow(
    dead_code,
    reason = "`unbias` only takes the lock as any other thread does, and `is_held` is only a hint"
)]
#[path = "../src/lock.rs"]
mod lock;

use std::time::Duration;

use lock::Lock;
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

/// loom has no `membarrier`, so each side has the full fence that the pair amounts to.
mod sync {
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::Duration;

    pub use loom::sync::MutexGuard;
    pub use loom::sync::atomic::{AtomicBool, AtomicU32};

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Mutex(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub fn is_locked(&self) -> bool {
            self.0.try_lock().is_err()
        }
    }

    pub fn lock_within<T>(mutex: &Mutex<T>, _: Duration) -> Option<MutexGuard<'_, T>> {
        Some(mutex.lock())
    }

    pub fn generation() -> u32 {
        0
    }

    pub fn has_heavy_fence() -> bool {
        true
    }

    pub fn light_fence() {
        loom::sync::atomic::fence(SeqCst);
    }

    pub use light_fence as heavy_fence;

    pub fn pause(_: u64) {
        loom::thread::yield_now();
    }
}

/// loom fails a model in which two uses of this are not ordered.
type Counter = UnsafeCell<usize>;

fn bump(counter: &Counter) -> usize {
    // SAFETY: loom checks that no other access overlaps.
    counter.with_mut(|count| unsafe {
        *count += 1;
        *count
    })
}

/// The application enters `calls` times, and each of the other threads as often as `visits` says.
fn explore(calls: usize, visits: &'static [usize]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let lock = Arc::new(Lock::new(Counter::new(0)));
        // SAFETY: only this thread takes the application's side.
        unsafe { lock.bias() };
        drop(lock.lock());
        let start = |&times: &usize| {
            let lock = lock.clone();
            thread::spawn(move || {
                for _ in 0..times {
                    bump(&lock.lock_revoking(Duration::MAX).unwrap());
                }
            })
        };
        let visitors: Vec<_> = visits.iter().map(start).collect();
        for _ in 0..calls {
            bump(&lock.try_lock_biased().unwrap_or_else(|| lock.lock()));
        }
        for visitor in visitors {
            visitor.join().unwrap();
        }
        assert_eq!(bump(&lock.lock()), calls + visits.iter().sum::<usize>() + 1);
    });
}

#[test]
fn the_bias_is_revoked_restored_and_revoked_again() {
    explore(3, &[2]);
}

#[test]
fn a_second_visitor_finds_the_bias_revoked() {
    explore(2, &[1, 1]);
}
