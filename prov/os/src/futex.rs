//! Sleeping until a word of this process changes.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use rustix::thread::futex::{self, Flags};

use crate::clock::timespec;
use crate::poll::Wake;

/// Sleeps while `word` is `seen`, for at most `timeout`. It may return early.
pub fn wait(word: &AtomicU32, seen: u32, timeout: Duration) -> Wake {
    let timeout = timespec(timeout);
    Wake::of(futex::wait(word, Flags::PRIVATE, seen, Some(&timeout)))
}

/// Changes `word` and wakes all who sleep on it.
pub fn wake_all(word: &AtomicU32) {
    word.fetch_add(1, SeqCst);
    _ = futex::wake(word, Flags::PRIVATE, i32::MAX as u32);
}
