//! How two processes share the copying of a long read, or of several shorter ones.
//!
//! A reader offers the second half of each to the memory's owner, and copies the first. An owner that is polling
//! claims the offer and writes those halves. Otherwise the reader takes it back, so it never waits for a process that
//! computes.
//!
//! A write to a region takes the same steps, all by the writer, so that the region's owner can withdraw it too.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use arrayvec::ArrayVec;

/// The most ranges in one offer, or one system call.
pub const MAX_PARTS: usize = 16;

const NONE: u64 = 0;
const OPEN: u64 = 1;
const CLAIMED: u64 = 2;
const COPIED: u64 = 3;
const FAILED: u64 = 4;

/// `len` bytes, from an address of the owner to one of the reader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub from: u64,
    pub to: u64,
    pub len: usize,
}

impl Part {
    /// Cuts it in the middle, at a cache line if it starts at one.
    pub fn halve(self) -> (Part, Part) {
        let len = self.len / 128 * 64;
        let second = Part {
            from: self.from.wrapping_add(len as u64),
            to: self.to + len as u64,
            len: self.len - len,
        };
        (Part { len, ..self }, second)
    }
}

pub type Parts = ArrayVec<Part, MAX_PARTS>;

pub fn total_len(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.len).sum()
}

/// What has become of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The reader must copy the parts.
    Left,
    /// The owner may write to them at any moment, and rings when it is done.
    Claimed,
    Copied,
}

#[derive(Default)]
#[repr(C)]
pub struct Offer {
    state: AtomicU64,
    /// The owner's system call sets it after the last byte. A signal can stop the owner as that call returns.
    landed: AtomicU64,
    count: AtomicU64,
    parts: [[AtomicU64; 3]; MAX_PARTS],
}

/// The reader's side.
impl Offer {
    /// The last one must not be [`Outcome::Claimed`].
    pub fn open(&self, parts: &[Part]) {
        for ([from, to, len], part) in self.parts.iter().zip(parts) {
            from.store(part.from, Relaxed);
            to.store(part.to, Relaxed);
            len.store(part.len as u64, Relaxed);
        }
        self.count.store(parts.len() as u64, Relaxed);
        self.landed.store(0, Relaxed);
        self.state.store(OPEN, Release);
        // Either a withdrawal sees this, or the caller sees what came before that withdrawal.
        fence(SeqCst);
    }

    /// After this the owner cannot claim it.
    pub fn withdraw(&self) -> Outcome {
        match self.state.compare_exchange(OPEN, NONE, Acquire, Acquire) {
            Err(CLAIMED) => Outcome::Claimed,
            Err(COPIED) => Outcome::Copied,
            _ => Outcome::Left,
        }
    }

    /// Unlike `withdraw`, this leaves the cache line with the owner.
    pub fn is_claimed(&self) -> bool {
        self.state.load(Relaxed) == CLAIMED
    }

    /// Withdraws it, and says whether the owner may still write.
    pub fn is_being_written(&self) -> bool {
        fence(SeqCst);
        self.withdraw() == Outcome::Claimed && self.landed.load(Acquire) == 0
    }
}

/// The owner's side.
impl Offer {
    pub fn is_open(&self) -> bool {
        self.state.load(Relaxed) == OPEN
    }

    /// Claims it if it is open, and returns what `write` says. That gets the word to set after the last byte.
    pub fn take_up(&self, write: impl FnOnce(&[Part], &AtomicU64) -> bool) -> Option<bool> {
        let claim = self.state.compare_exchange(OPEN, CLAIMED, Acquire, Relaxed);
        claim.ok()?;
        let words = self.parts.iter().take(self.count.load(Relaxed) as usize);
        let parts = Parts::from_iter(words.map(|[from, to, len]| Part {
            from: from.load(Relaxed),
            to: to.load(Relaxed),
            len: len.load(Relaxed) as usize,
        }));
        let is_copied = write(&parts, &self.landed);
        let state = if is_copied { COPIED } else { FAILED };
        self.state.store(state, Release);
        Some(is_copied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn part(from: u64, to: u64, len: usize) -> Part {
        Part { from, to, len }
    }

    const PARTS: &[Part] = &[part(1, 2, 3), part(4, 5, 6)];

    #[test]
    fn the_halves_have_each_byte_once() {
        let halves = (part(9, 1, 9984), part(9993, 9985, 10_017));
        assert_eq!(part(9, 1, 20_001).halve(), halves);
    }

    #[test]
    fn a_part_is_copied_by_one_side_only() {
        let offer = Offer::default();
        offer.open(&[part(7, 8, 9); MAX_PARTS]);
        assert_eq!(offer.withdraw(), Outcome::Left);
        assert_eq!(offer.take_up(|_, _| true), None);
        for (succeeds, outcome) in [(true, Outcome::Copied), (false, Outcome::Left)] {
            offer.open(PARTS);
            offer.take_up(|parts, landed| {
                assert_eq!((parts, offer.withdraw()), (PARTS, Outcome::Claimed));
                assert!(offer.is_being_written());
                landed.store(1, Relaxed);
                assert!(!offer.is_being_written());
                succeeds
            });
            assert_eq!(offer.withdraw(), outcome);
        }
    }
}
