//! A worker's lock. `tests/loom.rs` and `tests/lock.rs` check this file.
//!
//! An atomic read-modify-write waits for every earlier store, and on shm those are stores to lines that the
//! peer is reading. That wait would halve the message rate. So when the application serialises its own calls
//! on a worker, its side of the lock is plain loads and stores, and any other thread, which comes rarely, pays
//! for both with `membarrier`. This is Dekker's algorithm with an asymmetric fence.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

use crate::sync::{self, AtomicBool, AtomicU32, Mutex, MutexGuard};

/// No process has this generation.
const CLOSED: u32 = u32::MAX;

pub struct Lock<T> {
    /// It holds whether the lock is biased.
    mutex: Mutex<bool>,
    /// The generation of the process whose application may enter without the mutex, so never a forked child's.
    /// Closed, under the mutex, by whoever revokes the bias.
    open: AtomicU32,
    /// The application has done so.
    inside: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    mutex: Option<MutexGuard<'a, bool>>,
}

impl<T> Lock<T> {
    pub fn new(value: T) -> Lock<T> {
        Lock {
            mutex: Mutex::new(false),
            open: AtomicU32::new(CLOSED),
            inside: AtomicBool::new(false),
            value: value.into(),
        }
    }

    /// # Safety
    /// From now on, no two threads may ever be in `try_lock_biased` or `lock`, or hold their guards, at once.
    pub unsafe fn bias(&self) {
        *self.mutex.lock() = sync::has_heavy_fence();
    }

    /// Ends the promise of [`bias`](Self::bias).
    pub fn unbias(&self) {
        let mut guard = self.lock_revoking(Duration::from_secs(1 << 30));
        if let Some(is_biased) = guard.as_mut().and_then(|guard| guard.mutex.as_mut()) {
            **is_biased = false;
        }
    }

    /// For the application's calls, while nobody has revoked the bias.
    #[inline(always)]
    pub fn try_lock_biased(&self) -> Option<Guard<'_, T>> {
        self.inside.store(true, Relaxed);
        sync::light_fence();
        let guard = Guard {
            lock: self,
            mutex: None,
        };
        (self.open.load(Acquire) == sync::generation()).then_some(guard)
    }

    /// For the application's calls. It restores the bias.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let mutex = self.mutex.lock();
        if *mutex {
            // No other thread is in, and the next one will close this again.
            self.open.store(sync::generation(), Relaxed);
        }
        Guard {
            lock: self,
            mutex: Some(mutex),
        }
    }

    /// Only a hint.
    pub fn is_held(&self) -> bool {
        self.inside.load(Relaxed) || self.mutex.is_locked()
    }

    /// For every other thread. `None` if the lock is not free within `patience`.
    pub fn lock_revoking(&self, patience: Duration) -> Option<Guard<'_, T>> {
        let mutex = sync::lock_within(&self.mutex, patience)?;
        if *mutex {
            if self.open.swap(CLOSED, SeqCst) != CLOSED {
                // After this the application has either shown that it is inside, or will see the door closed.
                sync::heavy_fence();
            }
            let (mut tries, mut since) = (0, None);
            while self.inside.load(Acquire) {
                if since.get_or_insert_with(Instant::now).elapsed() > patience {
                    return None;
                }
                sync::pause(tries);
                tries += 1;
            }
        }
        Some(Guard {
            lock: self,
            mutex: Some(mutex),
        })
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.mutex.is_none() {
            self.lock.inside.store(false, Release);
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.lock.value.get() }
    }
}
