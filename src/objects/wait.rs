//! Wait objects, as fi_poll(3) describes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};
use std::time::Duration;

use weft_os::{EventFd, Wake, futex};
use weft_transport::Instant;

pub fn now() -> Instant {
    Instant::from_nanos(weft_os::monotonic_nanos())
}

/// The end of one of libfabric's timeouts, where a negative one means never.
pub fn deadline_in(milliseconds: i32) -> Instant {
    let span = u64::try_from(milliseconds).map(Duration::from_millis);
    span.map_or(Instant::NEVER, |span| now() + span)
}

#[derive(Default)]
pub enum WaitObject {
    #[default]
    None,
    /// Blocking calls work, but there is no descriptor.
    Yield,
    Fd(EventFd),
    /// The descriptor of a wait set.
    Set(Arc<EventFd>),
}

/// Whether the application may be waiting for an object, and not polling it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attention {
    None,
    /// It has the descriptor, and could block on that with no warning.
    Possible,
    Certain,
}

/// The next event makes the descriptor readable.
const DESCRIPTOR: u8 = 1;
/// That is because `fi_trywait` was called, and not because the object is new.
const TRIED: u8 = 2;
/// The next event changes the futex.
const FUTEX: u8 = 4;

/// Tells whoever waits for an object of its next event.
#[derive(Default)]
pub struct Waker {
    object: WaitObject,
    wanted: AtomicU8,
    news: AtomicU32,
    sleepers: AtomicU32,
    is_exported: AtomicBool,
}

/// A thread that will sleep unless it finds news first.
pub struct Sleeper<'a>(&'a Waker, u32);

impl Waker {
    pub fn new(object: WaitObject) -> Waker {
        Waker {
            is_exported: matches!(object, WaitObject::Set(_)).into(),
            object,
            wanted: DESCRIPTOR.into(),
            ..Waker::default()
        }
    }

    pub fn can_wait(&self) -> bool {
        !matches!(self.object, WaitObject::None)
    }

    /// The object's own descriptor.
    pub fn fd(&self) -> Option<&EventFd> {
        match &self.object {
            WaitObject::Fd(fd) => Some(fd),
            _ => None,
        }
    }

    /// The application has asked for the descriptor.
    pub fn export(&self) {
        self.is_exported.store(true, Relaxed);
    }

    pub fn attention(&self) -> Attention {
        if self.sleepers.load(Relaxed) > 0 || self.wanted.load(Relaxed) & TRIED != 0 {
            Attention::Certain
        } else if self.is_exported.load(Relaxed) {
            Attention::Possible
        } else {
            Attention::None
        }
    }

    /// Makes the descriptor unreadable until the next event. A set clears its own, once for all. Look for news
    /// afterwards.
    pub fn arm(&self) {
        if let Some(fd) = self.fd() {
            fd.clear();
        }
        self.wanted.fetch_or(DESCRIPTOR | TRIED, SeqCst);
    }

    /// Look for news afterwards.
    pub fn sleeper(&self) -> Sleeper<'_> {
        self.sleepers.fetch_add(1, Relaxed);
        let seen = self.news.load(SeqCst);
        self.wanted.fetch_or(FUTEX, SeqCst);
        Sleeper(self, seen)
    }

    /// Follows each event.
    #[inline]
    pub fn wake(&self) {
        if self.wanted.load(SeqCst) != 0 {
            self.tell(0);
        }
    }

    /// As `wake`, armed or not.
    pub fn signal(&self) {
        self.tell(DESCRIPTOR);
    }

    #[cold]
    fn tell(&self, anyway: u8) {
        let wanted = self.wanted.swap(0, SeqCst) | anyway;
        match &self.object {
            WaitObject::Fd(fd) if wanted & DESCRIPTOR != 0 => fd.signal(),
            WaitObject::Set(fd) if wanted & DESCRIPTOR != 0 => fd.signal(),
            _ => {}
        }
        if wanted & FUTEX != 0 {
            futex::wake_all(&self.news);
        }
    }
}

impl Sleeper<'_> {
    /// It may return early.
    pub fn sleep(self, timeout: Duration) -> Wake {
        futex::wait(&self.0.news, self.1, timeout)
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.sleepers.fetch_sub(1, Relaxed);
    }
}
