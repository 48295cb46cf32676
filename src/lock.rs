//! The domain's lock.
//!
//! An atomic read-modify-write waits for every earlier store, and on shm those are stores to lines that the
//! peer is reading. That wait would halve the message rate. So when the application serialises its own calls
//! (`FI_THREAD_DOMAIN`), its side of the lock is plain loads and stores, and the progress thread, which comes
//! rarely, pays for both with `membarrier`. This is Dekker's algorithm with an asymmetric fence.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};

/// No process has this generation.
const CLOSED: u32 = u32::MAX;

/// What the application has promised about its calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Threading {
    Concurrent,
    /// It makes one at a time.
    Serialised,
}

pub struct Lock<T> {
    mutex: Mutex<()>,
    /// The generation of the process whose application may enter without the mutex, so never a forked child's.
    /// Closed, under the mutex, by whoever revokes the bias.
    open: AtomicU32,
    /// The application has done so.
    inside: AtomicBool,
    biased: bool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    mutex: Option<MutexGuard<'a, ()>>,
}

impl<T> Lock<T> {
    /// # Safety
    /// Under [`Threading::Serialised`], no two threads may ever be in `try_lock_biased` or `lock`, or
    /// hold their guards, at once.
    pub unsafe fn new(value: T, threading: Threading) -> Lock<T> {
        let biased = threading == Threading::Serialised
            && membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok();
        Lock {
            mutex: Mutex::new(()),
            open: CLOSED.into(),
            inside: false.into(),
            biased,
            value: value.into(),
        }
    }

    /// For the application's calls, while nobody has revoked the bias.
    #[inline(always)]
    pub fn try_lock_biased(&self) -> Option<Guard<'_, T>> {
        self.inside.store(true, Relaxed);
        compiler_fence(SeqCst);
        let guard = Guard {
            lock: self,
            mutex: None,
        };
        (self.open.load(Acquire) == weft_os::generation()).then_some(guard)
    }

    /// For the application's calls. It restores the bias.
    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        let mutex = self.mutex.lock();
        if self.biased {
            // No other thread is in, and the next one will close this again.
            self.open.store(weft_os::generation(), Relaxed);
        }
        Guard {
            lock: self,
            mutex: Some(mutex),
        }
    }

    /// For every other thread. `None` if the lock is not free within `patience`.
    pub fn lock_revoking(&self, patience: std::time::Duration) -> Option<Guard<'_, T>> {
        let deadline = std::time::Instant::now() + patience;
        let mutex = self.mutex.try_lock_until(deadline)?;
        if self.open.swap(CLOSED, SeqCst) != CLOSED {
            // After this the application has either shown that it is inside, or will see the door closed.
            while membarrier(MembarrierCommand::PrivateExpedited).is_err() {
                std::thread::yield_now();
            }
        }
        for spins in 0u32.. {
            match spins {
                _ if !self.biased || !self.inside.load(Acquire) => break,
                0..50 => std::hint::spin_loop(),
                _ if std::time::Instant::now() > deadline => return None,
                _ => std::thread::sleep(std::time::Duration::from_micros(20)),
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn no_increment_is_lost_between_the_two_sides() {
        // SAFETY: only this thread takes the application's side.
        let lock = unsafe { Lock::new(0u64, Threading::Serialised) };
        let done = AtomicBool::new(false);
        let bump = |value: &mut u64| *value = std::hint::black_box(*value) + 1;
        let entered = std::thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..20_000 {
                    bump(&mut lock.lock_revoking(Duration::from_secs(60)).unwrap());
                }
                done.store(true, SeqCst);
            });
            (0u64..)
                .take_while(|_| !done.load(Relaxed))
                .map(|_| bump(&mut lock.try_lock_biased().unwrap_or_else(|| lock.lock())))
                .count()
        });
        assert_eq!(*lock.lock(), entered as u64 + 20_000);
    }
}
