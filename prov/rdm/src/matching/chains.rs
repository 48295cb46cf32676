//! A hash table from keys to queues of small ids. It stores no keys, so an entry costs about 16 bytes.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::class::Key;

#[inline]
fn hash(key: Key) -> u64 {
    FixedState::default().hash_one(key)
}

/// Circular doubly linked lists over ids. A list is known by its oldest id.
#[derive(Default)]
pub struct Lists(Vec<[u32; 2]>);

impl Lists {
    /// Adds `id` as the newest of the list that starts at `oldest`, or as a new list.
    #[inline]
    pub fn link(&mut self, id: u32, oldest: Option<u32>) {
        if self.0.len() <= id as usize {
            self.0.resize(id as usize + 1, [0; 2]);
        }
        self.0[id as usize] = [id; 2];
        if let Some(oldest) = oldest {
            let newest = std::mem::replace(&mut self.0[oldest as usize][0], id);
            self.0[newest as usize][1] = id;
            self.0[id as usize] = [newest, oldest];
        }
    }

    /// Takes `id` out of the list that starts at `oldest`, and returns where the list now starts.
    #[inline]
    pub fn unlink(&mut self, id: u32, oldest: u32) -> Option<u32> {
        let [before, after] = self.0[id as usize];
        self.0[before as usize][1] = after;
        self.0[after as usize][0] = before;
        if id != oldest {
            Some(oldest)
        } else {
            Some(after).filter(|after| *after != id)
        }
    }

    #[inline]
    pub fn walk(&self, oldest: Option<u32>) -> impl Iterator<Item = u32> {
        std::iter::successors(oldest, move |id| {
            Some(self.0[*id as usize][1]).filter(|next| Some(*next) != oldest)
        })
    }
}

/// The oldest id for each key. Every call takes the function that gives an id's key, and the lists.
#[derive(Default)]
pub struct Chains(HashTable<u32>);

impl Chains {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn oldest(&self, key: Key, key_of: impl Fn(u32) -> Key) -> Option<u32> {
        self.0.find(hash(key), |id| key_of(*id) == key).copied()
    }

    #[inline]
    pub fn push(&mut self, id: u32, lists: &mut Lists, key_of: impl Fn(u32) -> Key) {
        let key = key_of(id);
        let has_key = |other: &u32| key_of(*other) == key;
        let rehash = |other: &u32| hash(key_of(*other));
        match self.0.entry(hash(key), has_key, rehash) {
            Entry::Occupied(oldest) => lists.link(id, Some(*oldest.get())),
            Entry::Vacant(room) => lists.link(*room.insert(id).get(), None),
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, id: u32, lists: &mut Lists, key_of: impl Fn(u32) -> Key) {
        let key = key_of(id);
        let has_key = |other: &u32| *other == id || key_of(*other) == key;
        let Ok(mut oldest) = self.0.find_entry(hash(key), has_key) else {
            return;
        };
        match lists.unlink(id, *oldest.get()) {
            Some(next) => *oldest.get_mut() = next,
            None => _ = oldest.remove(),
        }
    }
}
