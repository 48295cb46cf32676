//! A worker's lock on real threads, with the real `membarrier`.

#[path = "../src/lock.rs"]
mod lock;
#[path = "../src/sync.rs"]
mod sync;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use lock::Lock;

#[test]
fn no_increment_is_lost_between_the_two_sides() {
    let lock = Lock::new(0u64);
    // SAFETY: only this thread takes the application's side.
    unsafe { lock.bias() };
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

#[test]
fn the_application_cannot_restore_a_bias_that_has_ended() {
    let lock = Lock::new(());
    // SAFETY: only this thread takes the application's side.
    unsafe { lock.bias() };
    drop(lock.lock());
    assert_eq!(lock.try_lock_biased().is_some(), sync::has_heavy_fence());
    lock.unbias();
    drop(lock.lock());
    assert!(lock.try_lock_biased().is_none());
}

#[test]
fn it_shows_as_held_however_the_application_has_entered() {
    let lock = Lock::new(());
    // SAFETY: only this thread takes the application's side.
    unsafe { lock.bias() };
    // The first entry takes the mutex, and opens the way for the second.
    for _ in 0..2 {
        assert!(!lock.is_held());
        let _guard = lock.try_lock_biased().unwrap_or_else(|| lock.lock());
        assert!(lock.is_held());
    }
}
