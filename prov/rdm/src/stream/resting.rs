//! Which idle peers keep their buffers and queues, so that their next operation allocates nothing.

use std::collections::VecDeque;

use crate::keys::{Freed, PeerId, SideTable};

/// How many keep all that they have.
pub const RECENT: usize = 16;
/// How many more keep enough for short messages, until a keep-alive period passes in which they are not used and no
/// other is trimmed. So a round over them allocates nothing, however long it takes.
pub const TRIMMED: usize = 1024;

/// Which of the two lists have a peer. It stays in them while it is busy.
#[derive(Clone, Copy, Default)]
struct Listed {
    recent: bool,
    trimmed: bool,
}

/// Both lists have the oldest first.
#[derive(Default)]
pub struct Resting {
    recent: VecDeque<PeerId>,
    trimmed: VecDeque<PeerId>,
    listed: SideTable<PeerId, Listed>,
    /// In this keep-alive period.
    has_trimmed: bool,
}

impl Resting {
    pub fn recent(&self) -> Vec<PeerId> {
        self.recent.iter().copied().collect()
    }

    /// Returns a peer that is no longer recent, and is to be trimmed.
    #[inline]
    pub fn push(&mut self, peer: PeerId) -> Option<PeerId> {
        if std::mem::replace(&mut self.listed[peer].recent, true) {
            return None;
        }
        self.recent.push_back(peer);
        if self.recent.len() <= RECENT {
            return None;
        }
        let oldest = self.recent.pop_front()?;
        self.listed[oldest].recent = false;
        self.has_trimmed = true;
        if !std::mem::replace(&mut self.listed[oldest].trimmed, true) {
            self.trimmed.push_back(oldest);
        }
        Some(oldest)
    }

    /// Returns a peer that there is no more room for.
    pub fn pop_surplus(&mut self) -> Option<PeerId> {
        if self.trimmed.len() <= TRIMMED {
            return None;
        }
        let oldest = self.trimmed.pop_front()?;
        self.listed[oldest].trimmed = false;
        (!self.listed[oldest].recent).then_some(oldest)
    }

    /// Ends a keep-alive period. Returns the trimmed peers that `is_used` denies.
    pub fn take_unused(&mut self, is_used: impl Fn(PeerId) -> bool) -> Vec<PeerId> {
        if std::mem::take(&mut self.has_trimmed) {
            return Vec::new();
        }
        let (used, mut unused): (Vec<_>, Vec<_>) =
            self.trimmed.iter().partition(|peer| is_used(**peer));
        self.trimmed = used.into();
        unused.retain(|peer| {
            self.listed[*peer].trimmed = false;
            !self.listed[*peer].recent
        });
        unused
    }

    pub fn forget(&mut self, freed: &Freed) {
        freed.remove_from(&mut self.recent);
        freed.remove_from(&mut self.trimmed);
        self.listed.forget(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_peers_keep_everything_and_the_next_a_little() {
        let (mut resting, mut trimmed, mut freed) = (Resting::default(), 0, Vec::new());
        for index in (0..RECENT + TRIMMED + 2).flat_map(|index| [index, index]) {
            trimmed += usize::from(resting.push(PeerId::new(index)).is_some());
            freed.extend(resting.pop_surplus());
        }
        assert_eq!(
            (trimmed, freed),
            (TRIMMED + 2, [0, 1].map(PeerId::new).to_vec())
        );
        resting.push(PeerId::new(5));
        assert_eq!(resting.take_unused(|_| false), [], "the round goes on");
        let unused = resting.take_unused(|peer| peer > PeerId::new(6));
        assert_eq!(
            unused,
            [2, 3, 4, 6].map(PeerId::new),
            "peer 5 is recent again"
        );
    }
}
