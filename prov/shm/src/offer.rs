//! How two processes share one long copy.
//!
//! A reader offers the second half to the memory's owner, and copies the first. An owner that is polling claims the
//! offer and writes that half. Otherwise the reader takes it back, so it never waits for a process that computes.
//!
//! A write to a region takes the same steps, all by the writer, so that the region's owner can withdraw it too.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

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

/// What has become of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The reader must copy the part.
    Left,
    /// The owner may write to it at any moment, and rings when it is done.
    Claimed,
    Copied,
}

#[derive(Default)]
#[repr(C)]
pub struct Offer {
    state: AtomicU64,
    from: AtomicU64,
    to: AtomicU64,
    len: AtomicU64,
    /// The owner's system call sets it after the last byte. A signal can stop the owner as that call returns.
    landed: AtomicU64,
}

/// The reader's side.
impl Offer {
    /// The last one must not be [`Outcome::Claimed`].
    pub fn open(&self, part: Part) {
        self.from.store(part.from, Relaxed);
        self.to.store(part.to, Relaxed);
        self.len.store(part.len as u64, Relaxed);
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
    pub fn take_up(&self, write: impl FnOnce(Part, &AtomicU64) -> bool) -> Option<bool> {
        let claim = self.state.compare_exchange(OPEN, CLAIMED, Acquire, Relaxed);
        claim.ok()?;
        let part = Part {
            from: self.from.load(Relaxed),
            to: self.to.load(Relaxed),
            len: self.len.load(Relaxed) as usize,
        };
        let is_copied = write(part, &self.landed);
        let state = if is_copied { COPIED } else { FAILED };
        self.state.store(state, Release);
        Some(is_copied)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PART: Part = Part {
        from: 1,
        to: 2,
        len: 3,
    };

    #[test]
    fn a_part_is_copied_by_one_side_only() {
        let offer = Offer::default();
        offer.open(PART);
        assert_eq!(offer.withdraw(), Outcome::Left);
        assert_eq!(offer.take_up(|_, _| true), None);
        for (succeeds, outcome) in [(true, Outcome::Copied), (false, Outcome::Left)] {
            offer.open(PART);
            offer.take_up(|part, landed| {
                assert_eq!((part, offer.withdraw()), (PART, Outcome::Claimed));
                assert!(offer.is_being_written());
                landed.store(1, Relaxed);
                assert!(!offer.is_being_written());
                succeeds
            });
            assert_eq!(offer.withdraw(), outcome);
        }
    }
}
