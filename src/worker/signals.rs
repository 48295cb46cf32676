//! What wakes a domain's progress thread.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use parking_lot::Mutex;
use weft_os::{EventFd, Interest, Poller};

use crate::objects::WorkerId;

/// A descriptor that has become ready.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Wake,
    Worker(WorkerId),
    Monitor,
}

impl Source {
    pub fn key(self) -> u64 {
        match self {
            Source::Wake => 0,
            Source::Monitor => 1,
            Source::Worker(id) => id.0 + 2,
        }
    }

    fn from_key(key: u64) -> Source {
        match key {
            0 => Source::Wake,
            1 => Source::Monitor,
            _ => Source::Worker(WorkerId(key - 2)),
        }
    }
}

pub struct Signals {
    pub(super) poller: Poller,
    event: EventFd,
    summoned: Mutex<Vec<WorkerId>>,
}

impl Signals {
    pub fn new() -> io::Result<Signals> {
        let signals = Signals {
            poller: Poller::new()?,
            event: EventFd::new()?,
            summoned: Mutex::default(),
        };
        signals.watch(&signals.event, Source::Wake)?;
        Ok(signals)
    }

    pub fn watch(&self, fd: impl AsFd, source: Source) -> io::Result<()> {
        self.poller
            .add(fd, source.key(), Interest::IN | Interest::ET)
    }

    /// Sleeps until there are sources, and gives each once.
    pub fn wait(&self) -> Vec<Source> {
        let mut sources: Vec<_> = self
            .poller
            .ready::<64>(Duration::MAX)
            .map(Source::from_key)
            .collect();
        sources.extend(self.summoned.lock().drain(..).map(Source::Worker));
        sources.sort_unstable();
        sources.dedup();
        sources
    }

    pub fn wake(&self) {
        self.event.signal();
    }

    /// Has the thread visit a worker. Any lock may be held.
    pub fn summon(&self, id: WorkerId) {
        let mut summoned = self.summoned.lock();
        if summoned.last() != Some(&id) {
            summoned.push(id);
            drop(summoned);
            self.wake();
        }
    }
}
