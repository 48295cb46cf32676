//! The key of a peer, and the table in which each owner keeps its own share of peers or connections.

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use hashbrown::HashSet;
use weft_transport::ConnId;

/// A peer record in one engine. It is reused only when no owner and no completion names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(u32);

impl PeerId {
    /// As a receive's source: anyone. In a completion: no source applies.
    pub const ANY: PeerId = PeerId(u32::MAX);

    pub(crate) const fn new(index: usize) -> PeerId {
        PeerId(index as u32)
    }
}

pub trait Key: Copy {
    fn index(self) -> usize;
}

impl Key for PeerId {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize
    }
}

impl Key for ConnId {
    #[inline]
    fn index(self) -> usize {
        ConnId::index(self)
    }
}

/// Peers whose records are gone, and how many records the table still has room for.
pub struct Freed {
    pub peers: HashSet<PeerId>,
    pub capacity: usize,
}

impl Freed {
    pub fn remove_from(&self, list: &mut VecDeque<PeerId>) {
        list.retain(|peer| !self.peers.contains(peer));
        list.shrink_to(64);
    }
}

/// A value for every key, which is the default until it is first written.
pub struct SideTable<K, T> {
    items: Vec<T>,
    blank: T,
    key: PhantomData<K>,
}

impl<K, T: Default> Default for SideTable<K, T> {
    fn default() -> Self {
        SideTable {
            items: Vec::new(),
            blank: T::default(),
            key: PhantomData,
        }
    }
}

impl<K: Key, T: Default> SideTable<K, T> {
    #[inline]
    pub fn get(&self, key: K) -> Option<&T> {
        self.items.get(key.index())
    }

    #[inline]
    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.items.get_mut(key.index())
    }

    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut()
    }

    /// Frees the values from that index on.
    pub fn truncate(&mut self, len: usize) {
        self.items.truncate(len);
        self.items.shrink_to(len);
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        // Doubling would make a peer cost up to twice its record.
        if len > self.items.capacity() {
            self.items.reserve_exact(len + len / 4 - self.items.len());
        }
        self.items.resize_with(len, T::default);
    }
}

impl<T: Default> SideTable<PeerId, T> {
    pub fn iter(&self) -> impl Iterator<Item = (PeerId, &T)> {
        (0..).map(PeerId).zip(&self.items)
    }

    pub fn forget(&mut self, freed: &Freed) {
        for peer in &freed.peers {
            self.get_mut(*peer).map(std::mem::take);
        }
        self.truncate(freed.capacity);
    }
}

impl<K: Key, T: Default> Index<K> for SideTable<K, T> {
    type Output = T;

    #[inline]
    fn index(&self, key: K) -> &T {
        self.get(key).unwrap_or(&self.blank)
    }
}

impl<K: Key, T: Default> IndexMut<K> for SideTable<K, T> {
    #[inline]
    fn index_mut(&mut self, key: K) -> &mut T {
        if key.index() >= self.items.len() {
            self.grow(key.index() + 1);
        }
        &mut self.items[key.index()]
    }
}
