//! What the lock is made of. `tests/loom.rs` gives it a model of each.

pub use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};
use std::time::Duration;

pub use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, membarrier};
pub use weft_os::generation;

pub fn lock_within<T>(mutex: &Mutex<T>, patience: Duration) -> Option<MutexGuard<'_, T>> {
    mutex.try_lock().or_else(|| mutex.try_lock_for(patience))
}

/// Whether the two fences together work as a full one on each side.
pub fn has_heavy_fence() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

#[inline(always)]
pub fn light_fence() {
    compiler_fence(SeqCst);
}

pub fn heavy_fence() {
    while membarrier(MembarrierCommand::PrivateExpedited).is_err() {
        std::thread::yield_now();
    }
}

/// Waits for another thread, which may need this core, after `tries` such waits.
pub fn pause(tries: u64) {
    match tries {
        0..50 => std::hint::spin_loop(),
        _ => std::thread::sleep(Duration::from_micros(30 << (tries - 50).min(4))),
    }
}
