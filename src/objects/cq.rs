//! A completion queue's contents, as fi_cq(3) describes.

use std::collections::VecDeque;

use libfabric_sys::*;
use weft_rdm::{Completion, Error};
use weft_transport::Name;

use super::route::CompletionRoute;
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
    /// The rest is the next of `Cq::failures`.
    Failed,
}

/// It grows as needed, so that no entry is ever dropped.
#[derive(Default)]
pub struct Cq {
    entries: VecDeque<(Entry, Outcome)>,
    failures: VecDeque<Failure>,
    /// `fi_cq_signal` was called and no wait has seen it yet.
    signalled: bool,
    /// How often it has been called, so that every waiting thread sees it.
    signals: u64,
    /// What the latest error entry's `err_data` points to.
    err_data: Vec<u8>,
}

impl Cq {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn push(&mut self, entry: Entry) {
        self.entries.push_back((entry, Outcome::Succeeded));
    }

    pub(super) fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.entries.push_back((entry, Outcome::Failed));
        self.failures.push_back(failure);
    }

    /// Moves the entries before the first failure to `array`.
    #[inline]
    pub fn drain(&mut self, array: &mut impl EntryArray) {
        while let Some((entry, Outcome::Succeeded)) = self.entries.front()
            && array.push(entry)
        {
            self.entries.pop_front();
        }
    }

    /// The answer to a read that has got no entry.
    #[cold]
    pub fn nothing_read(&self) -> Result<usize> {
        match self.entries.front() {
            None => Err(Errno::AGAIN),
            Some((_, Outcome::Failed)) => Err(Errno::new(FI_EAVAIL)),
            Some(_) => Ok(0),
        }
    }

    pub fn read(&mut self, array: &mut impl EntryArray) -> Result<usize> {
        self.drain(array);
        match array.filled() {
            0 => self.nothing_read(),
            filled => Ok(filled),
        }
    }

    pub fn read_failure(&mut self) -> Option<(Entry, Failure)> {
        let failure = self.failures.pop_front()?;
        let mut outcomes = self.entries.iter().map(|(_, outcome)| *outcome);
        let at = outcomes.position(|outcome| outcome == Outcome::Failed)?;
        Some((self.entries.remove(at)?.0, failure))
    }

    /// Keeps an error entry's data until the next is read.
    pub fn keep_err_data(&mut self, bytes: Vec<u8>) -> &mut [u8] {
        self.err_data = bytes;
        &mut self.err_data
    }

    pub(super) fn signal(&mut self) {
        self.signalled = true;
        self.signals += 1;
    }

    pub(super) fn take_signal(&mut self) -> bool {
        std::mem::take(&mut self.signalled)
    }

    pub fn signals(&self) -> u64 {
        self.signals
    }

    /// Whether a wait for `threshold` entries is over, if it began when there had been `signals`.
    pub fn end_wait(&mut self, threshold: usize, signals: u64) -> bool {
        let readable = self.len() >= threshold || !self.failures.is_empty();
        readable || self.take_signal() || self.signals != signals
    }
}
