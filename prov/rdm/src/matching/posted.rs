//! Receives that wait for a message.

use std::collections::VecDeque;

use slab::Slab;
use weft_transport::{Buffers, Span};

use super::chains::{Chains, Lists};
use super::class::{Class, Key, SCAN};
use crate::keys::PeerId;
use crate::op::{Completion, Error, Filter, OpContext};

/// A multi-receive buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MultiId(pub(super) u32);

#[derive(Debug)]
pub struct Receive {
    pub filter: Filter,
    pub buffers: Buffers,
    pub op: OpContext,
    /// The multi-receive buffer that this is, or is a piece of.
    pub multi: Option<MultiId>,
}

impl Receive {
    #[inline]
    pub fn new(filter: Filter, buffers: Buffers, op: OpContext) -> Receive {
        Receive {
            filter,
            buffers,
            op,
            multi: None,
        }
    }

    /// The completion for the message that `envelope` describes.
    #[inline]
    pub fn completion(&self, envelope: Completion) -> Completion {
        let len = envelope.len.min(self.buffers.len());
        Completion {
            op: self.op,
            addr: self.buffers.addr(),
            len,
            overflow: envelope.len - len,
            error: (len < envelope.len).then_some(Error::Truncated),
            ..envelope
        }
    }
}

#[derive(Default)]
pub struct Posted {
    /// The newest receives, in order. All of them are newer than the indexed ones.
    recent: VecDeque<Receive>,
    /// Receives that a search has passed over, each with its place in the order.
    indexed: Slab<(u64, Receive)>,
    classes: Vec<(Class, Chains)>,
    lists: Lists,
    next_place: u64,
}

#[inline]
fn keys(indexed: &Slab<(u64, Receive)>, class: Class) -> impl Fn(u32) -> Key {
    move |id| {
        let filter = &indexed[id as usize].1.filter;
        class.key(filter.tag, filter.source)
    }
}

impl Posted {
    #[inline]
    pub fn push(&mut self, receive: Receive) {
        self.recent.push_back(receive);
    }

    /// Whether `push` needs no allocation, which lets the compiler build the receive in place.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.recent.len() != self.recent.capacity()
    }

    /// The usual case of `take`: the oldest receive of all accepts the message, and has one buffer that holds it.
    #[inline(always)]
    pub fn take_plain(
        &mut self,
        tag: u64,
        source: PeerId,
        len: usize,
    ) -> Option<(Span<'static>, OpContext)> {
        let Receive {
            filter,
            buffers: Buffers::One(buffer),
            op,
            multi: None,
        } = *self.recent.front()?
        else {
            return None;
        };
        if !self.indexed.is_empty() || !filter.accepts(tag, source) || buffer.len() < len {
            return None;
        }
        // It owns nothing.
        std::mem::forget(self.recent.pop_front());
        Some((buffer, op))
    }

    /// Removes the oldest receive that accepts the message. Of a multi-receive buffer it gives only the identity.
    #[inline]
    pub fn take(&mut self, tag: u64, source: PeerId) -> Option<Receive> {
        if self.indexed.is_empty() {
            let first = self.recent.front()?;
            if first.filter.accepts(tag, source) && first.multi.is_none() {
                return self.recent.pop_front();
            }
        }
        self.search(tag, source)
    }

    fn search(&mut self, tag: u64, source: PeerId) -> Option<Receive> {
        let stand_in = |multi: &Receive| Receive {
            buffers: Buffers::EMPTY,
            ..*multi
        };
        let firsts = self.classes.iter().filter_map(|(class, chains)| {
            chains.oldest(class.key(tag, source), keys(&self.indexed, *class))
        });
        if let Some(id) = firsts.min_by_key(|id| self.indexed[*id as usize].0) {
            let receive = &self.indexed[id as usize].1;
            return Some(if receive.multi.is_some() {
                stand_in(receive)
            } else {
                self.unindex(id)
            });
        }
        let accepts = |receive: &Receive| receive.filter.accepts(tag, source);
        let mut at = self.recent.iter().position(accepts);
        let passed = at.unwrap_or(self.recent.len());
        if passed > SCAN {
            for _ in 0..passed {
                self.index_oldest();
            }
            at = at.map(|_| 0);
        }
        let receive = &self.recent[at?];
        if receive.multi.is_some() {
            Some(stand_in(receive))
        } else {
            self.recent.remove(at?)
        }
    }

    fn index_oldest(&mut self) {
        let Some(receive) = self.recent.pop_front() else {
            return;
        };
        let class = Class::of(&receive.filter);
        let id = self.indexed.insert((self.next_place, receive)) as u32;
        self.next_place += 1;
        let at = self.classes.iter().position(|(other, _)| *other == class);
        let at = at.unwrap_or_else(|| {
            self.classes.retain(|(_, chains)| !chains.is_empty());
            self.classes.push((class, Chains::default()));
            self.classes.len() - 1
        });
        let (_, chains) = &mut self.classes[at];
        chains.push(id, &mut self.lists, keys(&self.indexed, class));
    }

    #[inline(always)]
    fn unindex(&mut self, id: u32) -> Receive {
        let class = Class::of(&self.indexed[id as usize].1.filter);
        if let Some((_, chains)) = self.classes.iter_mut().find(|(other, _)| *other == class) {
            chains.remove(id, &mut self.lists, keys(&self.indexed, class));
        }
        self.indexed.remove(id as usize).1
    }

    pub fn iter(&self) -> impl Iterator<Item = &Receive> {
        let indexed = self.indexed.iter().map(|(_, (_, receive))| receive);
        indexed.chain(&self.recent)
    }

    pub fn contexts_mut(&mut self) -> impl Iterator<Item = &mut OpContext> {
        let indexed = self.indexed.iter_mut().map(|(_, (_, receive))| receive);
        let all = indexed.chain(&mut self.recent);
        all.map(|receive| &mut receive.op)
    }

    /// Removes the oldest receive that `wanted` picks.
    pub fn remove(&mut self, wanted: impl Fn(&Receive) -> bool) -> Option<Receive> {
        let indexed = self.indexed.iter();
        let picked = indexed.filter(|(_, (_, receive))| wanted(receive));
        match picked.min_by_key(|(_, (place, _))| *place) {
            Some((id, _)) => Some(self.unindex(id as u32)),
            None => self.recent.remove(self.recent.iter().position(wanted)?),
        }
    }

    /// Removes all receives, oldest first.
    pub fn take_all(&mut self) -> impl Iterator<Item = Receive> + use<> {
        let all = std::mem::take(self);
        let mut older: Vec<_> = all.indexed.into_iter().map(|(_, entry)| entry).collect();
        older.sort_unstable_by_key(|(place, _)| *place);
        let older = older.into_iter().map(|(_, receive)| receive);
        older.chain(all.recent)
    }
}
