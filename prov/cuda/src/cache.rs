//! What is kept of allocations, our own or other processes', because making it again takes milliseconds.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::allocation::Allocation;

/// Each entry keeps its memory from being reused, even once it has been freed.
const MOST: usize = 64;
/// An entry that has not been used for this long is idle.
const IDLE: Duration = Duration::from_secs(3);

struct Entry<T> {
    owner: u64,
    id: u64,
    range: Range<u64>,
    value: Arc<T>,
    /// When it was last used, or found worth keeping.
    seen: Instant,
}

/// The most recently used comes last.
pub struct Cache<T>(Vec<Entry<T>>);

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Cache(Vec::new())
    }
}

impl<T> Cache<T> {
    /// The entry for an allocation of `owner`. Those that had its addresses before it are dropped before `make` runs.
    pub fn get(
        &mut self,
        owner: u64,
        allocation: &Allocation,
        make: impl FnOnce() -> Option<T>,
    ) -> Option<Arc<T>> {
        let (id, range) = (allocation.id, allocation.range.clone());
        let is_it = |entry: &Entry<T>| (entry.owner, entry.id, &entry.range) == (owner, id, &range);
        let entry = match self.0.iter().rposition(is_it) {
            Some(at) => self.0.remove(at),
            None => {
                self.0.retain(|entry| {
                    entry.owner != owner
                        || entry.range.end <= range.start
                        || range.end <= entry.range.start
                });
                if self.0.len() == MOST {
                    self.0.remove(0);
                }
                let value = make()?.into();
                Entry {
                    owner,
                    id,
                    range,
                    value,
                    seen: Instant::now(),
                }
            }
        };
        let value = entry.value.clone();
        let seen = Instant::now();
        self.0.push(Entry { seen, ..entry });
        Some(value)
    }

    /// Takes out the idle entries that `is_useless` picks by their address and id.
    pub fn take_idle(&mut self, is_useless: impl Fn(u64, u64) -> bool) -> Vec<Arc<T>> {
        let now = Instant::now();
        let goes = |entry: &mut Entry<T>| {
            let is_idle = now - entry.seen > IDLE;
            if is_idle {
                entry.seen = now;
            }
            is_idle && is_useless(entry.range.start, entry.id)
        };
        self.0
            .extract_if(.., goes)
            .map(|entry| entry.value)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_allocation_displaces_those_at_its_addresses_and_then_the_oldest() {
        let mut cache = Cache::default();
        let mut get = |owner, id, start: u64, value| {
            let range = start..start + 10;
            let allocation = Allocation {
                id,
                range,
                ..Default::default()
            };
            *cache.get(owner, &allocation, || Some(value)).unwrap()
        };
        assert_eq!(
            [get(1, 1, 0, 'a'), get(2, 1, 0, 'b'), get(1, 1, 0, 'c')],
            ['a', 'b', 'a']
        );
        assert_eq!(
            [get(1, 2, 5, 'd'), get(2, 1, 0, 'e'), get(1, 1, 0, 'f')],
            ['d', 'b', 'f']
        );
        for id in 1..MOST as u64 {
            get(3, id, 10 * id, 'g');
        }
        assert_eq!([get(1, 1, 0, 'h'), get(2, 1, 0, 'i')], ['f', 'i']);
    }
}
