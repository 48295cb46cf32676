//! What wakes a domain's progress thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use weft_os::{EventFd, Interest, Poller};

use crate::objects::WorkerId;

/// A descriptor that has become ready.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Wake,
    Monitor,
    Worker(WorkerId),
}

impl Source {
    /// A worker's key is never below 2^32.
    pub fn key(self) -> u64 {
        match self {
            Source::Wake => 0,
            Source::Monitor => 1,
            Source::Worker(id) => id.0,
        }
    }

    fn from_key(key: u64) -> Source {
        match key {
            0 => Source::Wake,
            1 => Source::Monitor,
            _ => Source::Worker(WorkerId(key)),
        }
    }
}

pub struct Signals {
    pub(super) poller: Poller,
    event: EventFd,
    quota_changed: AtomicBool,
}

impl Signals {
    pub fn new() -> io::Result<Signals> {
        let signals = Signals {
            poller: Poller::new()?,
            event: EventFd::new()?,
            quota_changed: false.into(),
        };
        signals.watch(&signals.event, Source::Wake)?;
        Ok(signals)
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        self.poller
            .add(fd, source.key(), Interest::IN | Interest::ET)
    }

    pub fn wait(&self, timeout: Duration) -> impl Iterator<Item = Source> {
        self.poller.ready::<64>(timeout).map(Source::from_key)
    }

    pub fn wake(&self) {
        self.event.signal();
    }

    /// Another engine of the process has left one of this domain's something to do.
    pub(super) fn on_quota_change(&self) {
        if !self.quota_changed.swap(true, SeqCst) {
            self.wake();
        }
    }

    pub fn take_quota_change(&self) -> bool {
        self.quota_changed.swap(false, SeqCst)
    }
}
