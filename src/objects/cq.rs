//! A completion queue's contents, as fi_cq(3) describes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use libfabric_sys::*;
use parking_lot::{Mutex, MutexGuard};
use weft_rdm::{Completion, Error};
use weft_transport::Name;

use super::route::CompletionRoute;
use super::wait::Waker;
use crate::error::{Errno, Result};

/// The fields of `fi_cq_tagged_entry`, and the sender's address.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub context: u64,
    pub flags: u64,
    pub len: u64,
    pub buffer: u64,
    pub data: u64,
    pub tag: u64,
    pub source: fi_addr_t,
}

impl Entry {
    const BLANK: Entry = Entry {
        context: 0,
        flags: 0,
        len: 0,
        buffer: 0,
        data: 0,
        tag: 0,
        source: 0,
    };
    #[inline]
    pub fn new(route: CompletionRoute, completion: &Completion) -> Entry {
        Entry {
            context: completion.op.context,
            flags: route.entry_flags() | completion.data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: completion.len as u64,
            buffer: completion.addr,
            data: completion.data.unwrap_or(0),
            tag: completion.tag,
            source: FI_ADDR_NOTAVAIL,
        }
    }
}

/// What an error entry adds.
#[derive(Clone, Copy)]
pub struct Failure {
    pub code: Errno,
    pub cause: Option<Error>,
    pub overflow: usize,
    /// A sender that is not in the address vector.
    pub stranger: Option<Name>,
}

impl From<Errno> for Failure {
    fn from(code: Errno) -> Failure {
        Failure {
            code,
            cause: None,
            overflow: 0,
            stranger: None,
        }
    }
}

impl From<Error> for Failure {
    fn from(cause: Error) -> Failure {
        Failure {
            cause: Some(cause),
            ..Errno::from(cause).into()
        }
    }
}

/// The array that a caller has passed to be filled.
pub trait EntryArray {
    fn filled(&self) -> usize;
    fn capacity(&self) -> usize;
    /// Returns false if it is full.
    fn push(&mut self, entry: &Entry) -> bool;
}

/// For calls that read no queue.
pub struct NoArray;

impl EntryArray for NoArray {
    fn filled(&self) -> usize {
        0
    }

    fn capacity(&self) -> usize {
        0
    }

    fn push(&mut self, _: &Entry) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Succeeded,
    /// The rest is the next of `Entries::failures`.
    Failed,
}

/// What waits to be read.
#[derive(Clone, Copy, Default)]
pub struct Survey {
    pub len: usize,
    pub has_failure: bool,
    /// A failure comes before any success.
    is_blocked: bool,
}

impl std::ops::AddAssign for Survey {
    fn add_assign(&mut self, other: Survey) {
        self.len += other.len;
        self.has_failure |= other.has_failure;
        self.is_blocked |= other.is_blocked;
    }
}

impl Survey {
    /// The answer to a read that has got `filled` entries, and has left these.
    #[inline]
    pub fn answer(self, filled: usize) -> Result<usize> {
        match (filled, self.len) {
            (0, 0) => Err(Errno::AGAIN),
            (0, _) if self.is_blocked => Err(Errno::new(FI_EAVAIL)),
            _ => Ok(filled),
        }
    }
}

/// One worker's entries in a queue. It grows as needed, so that no entry is ever dropped.
#[derive(Default)]
pub(super) struct Entries {
    entries: VecDeque<(Entry, Outcome)>,
    failures: VecDeque<Failure>,
}

impl Entries {
    #[inline]
    pub fn survey(&self) -> Survey {
        Survey {
            len: self.entries.len(),
            has_failure: !self.failures.is_empty(),
            is_blocked: matches!(self.entries.front(), Some((_, Outcome::Failed))),
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: Entry) {
        // `push_back` is a call, and so would take the entry through the stack.
        static BLANK: (Entry, Outcome) = (Entry::BLANK, Outcome::Succeeded);
        self.entries.push_back(BLANK);
        if let Some(last) = self.entries.back_mut() {
            last.0 = entry;
        }
    }

    pub(super) fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.entries.push_back((entry, Outcome::Failed));
        self.failures.push_back(failure);
    }

    /// Moves the entries before the first failure to `array`, and returns how many that was.
    #[inline]
    pub fn drain(&mut self, array: &mut impl EntryArray) -> usize {
        let before = self.entries.len();
        while let Some((entry, Outcome::Succeeded)) = self.entries.front()
            && array.push(entry)
        {
            self.entries.pop_front();
        }
        before - self.entries.len()
    }

    pub fn read_failure(&mut self) -> Option<(Entry, Failure)> {
        let failure = self.failures.pop_front()?;
        let mut outcomes = self.entries.iter().map(|(_, outcome)| *outcome);
        let at = outcomes.position(|outcome| outcome == Outcome::Failed)?;
        Some((self.entries.remove(at)?.0, failure))
    }
}

/// What a queue has apart from its workers' entries.
#[derive(Default)]
pub struct Cq {
    pub waker: Waker,
    /// The entries of workers that have gone.
    orphans: Mutex<Entries>,
    /// `fi_cq_signal` was called and no wait has seen it yet.
    signalled: AtomicBool,
    /// How often it has been called, so that every waiting thread sees it.
    signals: AtomicU64,
    /// What the latest error entry's `err_data` points to.
    err_data: Mutex<Vec<u8>>,
}

impl Cq {
    pub(super) fn new(waker: Waker) -> Cq {
        Cq {
            waker,
            ..Cq::default()
        }
    }

    pub(super) fn adopt(&self, left: Entries) {
        let mut orphans = self.orphans.lock();
        orphans.entries.extend(left.entries);
        orphans.failures.extend(left.failures);
    }

    pub fn survey_orphans(&self) -> Survey {
        self.orphans.lock().survey()
    }

    /// Says what is left.
    pub fn drain_orphans(&self, array: &mut impl EntryArray) -> Survey {
        let mut orphans = self.orphans.lock();
        orphans.drain(array);
        orphans.survey()
    }

    pub fn read_orphaned_failure(&self) -> Option<(Entry, Failure)> {
        self.orphans.lock().read_failure()
    }

    /// Keeps an error entry's data until the next is read.
    pub fn keep_err_data(&self, bytes: Vec<u8>) -> MutexGuard<'_, Vec<u8>> {
        let mut kept = self.err_data.lock();
        *kept = bytes;
        kept
    }

    /// Ends the waits on it.
    pub fn signal(&self) {
        self.signalled.store(true, SeqCst);
        self.signals.fetch_add(1, SeqCst);
        self.waker.signal();
    }

    pub fn take_signal(&self) -> bool {
        self.signalled.swap(false, SeqCst)
    }

    pub fn signals(&self) -> u64 {
        self.signals.load(SeqCst)
    }
}
