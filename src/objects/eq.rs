//! Event queues, as fi_eq(3) describes. weft's only events are the ends of collective joins.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft_os::{Wake, futex};
use weft_rdm::Error;

use super::fabric::{Fabric, Origin};
use super::keys::Context;
use super::wait::{Waker, deadline_in, now};
use crate::error::{Errno, Result};

#[derive(Clone)]
pub struct Event {
    pub kind: u32,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Join {
    /// The address of the group's `fid_mc`.
    pub group: fi_addr_t,
    pub context: Context,
}

#[derive(Clone, Copy)]
pub enum ReadMode {
    Take,
    Peek,
}

struct Contents {
    events: VecDeque<Event>,
    failures: VecDeque<(Join, Error)>,
    waker: Waker,
}

impl Contents {
    fn is_empty(&self) -> bool {
        self.events.is_empty() && self.failures.is_empty()
    }

    fn read(&mut self, room: usize, mode: ReadMode) -> Result<Event> {
        if !self.failures.is_empty() {
            return Err(Errno::new(FI_EAVAIL));
        }
        let event = self.events.front().ok_or(Errno::AGAIN)?.clone();
        let len = event.bytes.len();
        require!(
            len <= room,
            FI_ETOOSMALL,
            "the event has {len} bytes, and the buffer {room}"
        );
        if let ReadMode::Take = mode {
            self.events.pop_front();
        }
        Ok(event)
    }
}

/// Whatever is bound to it holds a clone of its `Arc`.
pub struct Eq {
    contents: Mutex<Contents>,
    /// A futex that changes with the contents.
    news: AtomicU32,
    origin: Origin,
    _fabric: Arc<Fabric>,
}

impl Eq {
    pub fn new(fabric: Arc<Fabric>, waker: Waker) -> Eq {
        let (events, failures) = Default::default();
        Eq {
            contents: Mutex::new(Contents {
                events,
                failures,
                waker,
            }),
            news: 0.into(),
            origin: Origin::here(),
            _fabric: fabric,
        }
    }

    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// For the application's calls.
    fn lock(&self) -> Result<MutexGuard<'_, Contents>> {
        self.origin.check().map(|()| self.contents.lock())
    }

    pub fn with_waker<R>(&self, look: impl FnOnce(&Waker) -> Result<R>) -> Result<R> {
        look(&self.lock()?.waker)
    }

    fn announce(&self, contents: MutexGuard<Contents>) {
        contents.waker.wake();
        futex::wake_all(&self.news);
    }

    pub fn write(&self, event: Event) -> Result {
        let mut contents = self.lock()?;
        contents.events.push_back(event);
        self.announce(contents);
        Ok(())
    }

    /// Reports that a group has been joined, or why not.
    pub fn report_join(&self, join: Join, error: Option<Error>) {
        let mut contents = self.contents.lock();
        match error {
            None => contents.events.push_back(Event {
                kind: FI_JOIN_COMPLETE,
                bytes: [join.group, join.context.0, 0]
                    .map(u64::to_ne_bytes)
                    .concat(),
            }),
            Some(error) => contents.failures.push_back((join, error)),
        }
        self.announce(contents);
    }

    /// The first event, if it has at most `room` bytes.
    pub fn read(&self, room: usize, mode: ReadMode) -> Result<Event> {
        self.lock()?.read(room, mode)
    }

    /// As `read`, once there is something, a signal's handler has run, or the time is up.
    pub fn wait(&self, room: usize, mode: ReadMode, milliseconds: i32) -> Result<Event> {
        let (deadline, mut wake) = (deadline_in(milliseconds), Wake::Other);
        loop {
            let (mut contents, time) = (self.lock()?, now());
            require!(
                contents.waker.can_wait(),
                ENOSYS,
                "the event queue was opened with FI_WAIT_NONE"
            );
            if !contents.is_empty() || time >= deadline || wake == Wake::Signal {
                return contents.read(room, mode);
            }
            let seen = self.news.load(SeqCst);
            drop(contents);
            wake = futex::wait(&self.news, seen, deadline - time);
        }
    }

    pub fn read_failure(&self) -> Result<(Join, Error)> {
        self.lock()?.failures.pop_front().ok_or(Errno::AGAIN)
    }

    /// Arms the descriptor, and returns whether the queue is empty.
    pub fn arm(&self) -> Result<bool> {
        let contents = self.lock()?;
        contents.waker.arm();
        Ok(contents.is_empty())
    }
}
