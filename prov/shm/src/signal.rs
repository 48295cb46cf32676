//! How an endpoint learns of a peer's note. `tests/loom.rs` checks this file.
//!
//! A poll looks at a few *watched* connections and one doorbell word, however many peers there are. A sender
//! publishes its note and then checks whether it is watched; a receiver stops watching and then checks the
//! note. Each needs a full barrier between its two steps. Senders are frequent, so where the kernel allows it
//! the receiver pays for both with `membarrier`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use weft_rdm::link::Note;

use crate::atomic::{AtomicU64, fence};

/// The most connections that a doorbell tells apart.
pub const MAX_SLOTS: usize = 64 * 64;

/// Keeps words that different processes write apart, also where lines are fetched in pairs.
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// What one end of a connection writes.
#[repr(C)]
pub struct End {
    /// Its latest note.
    pub note: Line<AtomicU64>,
    /// Not 0 while it polls the other end's note, which then need not ring.
    pub watching: Line<AtomicU64>,
}

/// One endpoint's doorbell, which all its peers map.
#[repr(C)]
pub struct Doorbell {
    /// A bit for each word of `rung` that may have bits.
    pub summary: Line<AtomicU64>,
    /// Not 0 if whoever rings must also write to the socket.
    pub asleep: Line<AtomicU64>,
    pub rung: [AtomicU64; 64],
}

impl Doorbell {
    /// Returns whether the caller must wake the owner.
    pub fn ring(&self, slot: u32) -> bool {
        let word = slot as usize / 64 % 64;
        self.rung[word].fetch_or(1 << (slot % 64), SeqCst);
        self.summary.0.fetch_or(1 << word, SeqCst);
        self.asleep.0.load(SeqCst) != 0 && self.asleep.0.swap(0, SeqCst) != 0
    }

    /// Has the next ring wake the owner. Look at the doorbell once more afterwards.
    pub fn sleep(&self) {
        self.asleep.0.store(1, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    pub fn is_rung(&self) -> bool {
        self.summary.0.load(Relaxed) != 0
    }

    /// Clears the slots that were rung, and calls `each` with them.
    pub fn answer(&self, mut each: impl FnMut(usize)) {
        let bits = |word: u64| {
            std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)))
                .take_while(|word| *word != 0)
                .map(u64::trailing_zeros)
        };
        for word in bits(self.summary.0.swap(0, SeqCst)) {
            bits(self.rung[word as usize].swap(0, SeqCst))
                .for_each(|bit| each((64 * word + bit) as usize));
        }
    }
}

impl End {
    /// Returns whether the caller must ring the other end's doorbell. `light` says that that end has `membarrier`.
    #[inline(always)]
    pub fn publish(&self, note: Note, other: &End, light: bool) -> bool {
        self.note.0.store(note.pack(), Release);
        if light {
            compiler_fence(SeqCst)
        } else {
            fence(SeqCst)
        }
        other.watching.0.load(Relaxed) == 0
    }

    pub fn watch(&self) {
        self.watching.0.store(1, Relaxed);
    }

    /// Stops watching for these ends. Look for news once more afterwards.
    pub fn unwatch<'a>(ends: impl Iterator<Item = &'a End>, membarrier: impl FnOnce()) {
        ends.for_each(|end| end.watching.0.store(0, Relaxed));
        membarrier();
        fence(SeqCst);
    }

    /// The note, if it is not the one in `last`.
    #[inline]
    pub fn news(&self, last: &mut u64) -> Option<Note> {
        let word = self.note.0.load(Acquire);
        (word != *last).then(|| {
            *last = word;
            Note::unpack(word)
        })
    }
}
