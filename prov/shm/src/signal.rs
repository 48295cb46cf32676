//! How an endpoint learns of a peer's ring update. `tests/loom.rs` checks this file.
//!
//! A poll looks at a few *watched* connections and one doorbell word, however many peers there are. A sender
//! publishes its update and then checks whether it is watched; a receiver stops watching and then checks the
//! update. Each needs a full barrier between its two steps. Senders are frequent, so where the kernel allows it
//! the receiver pays for both with `membarrier`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;

use weft_transport::RingUpdate;

use crate::atomic::{AtomicU64, fence};

/// A connection's bit in its endpoint's doorbell.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub struct Slot(pub u32);

impl Slot {
    pub const LIMIT: Slot = Slot(64 * 64);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a sender puts between its two steps.
#[derive(Clone, Copy)]
pub enum Barrier {
    /// Enough if both ends have `membarrier`.
    Compiler,
    Full,
}

/// Keeps words that different processes write apart, also where lines are fetched in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Line<T>(pub T);

/// What one end of a connection writes.
#[derive(Default)]
#[repr(C)]
pub struct End {
    update: Line<AtomicU64>,
    /// Not 0 while it polls the other end's update, which then need not ring.
    watching: Line<AtomicU64>,
}

/// One endpoint's doorbell, which all its peers map.
#[derive(Default)]
#[repr(C)]
pub struct Doorbell {
    /// A bit for each word of `rung` that may have bits.
    summary: Line<AtomicU64>,
    /// Not 0 if whoever rings must also write to the socket.
    asleep: Line<AtomicU64>,
    /// Not 0 while the owner copies a long message. It polls after that, and so needs no waking.
    copying: Line<AtomicU64>,
    /// 64 words, in halves because longer arrays have no `Default`.
    rung: [[AtomicU64; 32]; 2],
}

impl Doorbell {
    /// Returns whether the caller must wake the owner.
    pub fn ring(&self, slot: Slot) -> bool {
        self.ring_quietly(slot);
        self.asleep.0.load(SeqCst) != 0 && self.asleep.0.swap(0, SeqCst) != 0
    }

    /// Only an owner that polls will notice.
    pub fn ring_quietly(&self, slot: Slot) {
        let word = slot.index() / 64 % 64;
        self.rung.as_flattened()[word].fetch_or(1 << (slot.0 % 64), SeqCst);
        self.summary.0.fetch_or(1 << word, SeqCst);
    }

    /// Has the next ring wake the owner. Look at the doorbell once more afterwards.
    pub fn sleep(&self) {
        self.asleep.0.store(1, Relaxed);
        fence(SeqCst);
    }

    /// The owner must poll again afterwards.
    pub fn while_copying<R>(&self, copy: impl FnOnce() -> R) -> R {
        self.copying.0.store(1, Relaxed);
        let result = copy();
        self.copying.0.store(0, Relaxed);
        fence(SeqCst);
        result
    }

    /// If so, the owner will see what the caller has published.
    pub fn is_copying(&self) -> bool {
        fence(SeqCst);
        self.copying.0.load(Relaxed) != 0
    }

    pub fn is_rung(&self) -> bool {
        self.summary.0.load(Relaxed) != 0
    }

    /// Clears the slots that were rung, and calls `each` with them.
    pub fn answer(&self, mut each: impl FnMut(Slot)) {
        let bits = |word: u64| {
            std::iter::successors(Some(word), |word| Some(word & word.wrapping_sub(1)))
                .take_while(|word| *word != 0)
                .map(u64::trailing_zeros)
        };
        for word in bits(self.summary.0.swap(0, SeqCst)) {
            for bit in bits(self.rung.as_flattened()[word as usize].swap(0, SeqCst)) {
                each(Slot(64 * word + bit));
            }
        }
    }
}

impl End {
    /// Stores the update, and returns whether the caller must ring the other end's doorbell.
    #[inline(always)]
    pub fn publish(&self, update: RingUpdate, other: &End, barrier: Barrier) -> bool {
        self.update.0.store(update.pack(), Release);
        match barrier {
            Barrier::Compiler => compiler_fence(SeqCst),
            Barrier::Full => fence(SeqCst),
        }
        other.watching.0.load(Relaxed) == 0
    }

    pub fn watch(&self) {
        self.watching.0.store(1, Relaxed);
    }

    /// Stops watching for these ends. Poll the other ends once more afterwards.
    pub fn unwatch<'a>(ends: impl Iterator<Item = &'a End>, membarrier: impl FnOnce()) {
        for end in ends {
            end.watching.0.store(0, Relaxed);
        }
        membarrier();
        fence(SeqCst);
    }

    /// The latest update, if it is not the one in `last`, which it then replaces.
    #[inline]
    pub fn poll(&self, last: &mut u64) -> Option<RingUpdate> {
        let word = self.update.0.load(Acquire);
        if word == *last {
            return None;
        }
        *last = word;
        Some(RingUpdate::unpack(word))
    }
}
