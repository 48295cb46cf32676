//! Messages that wait for a receive.

use slab::Slab;
use weft_transport::{RemoteBuffer, Span, View};

use super::chains::{Chains, Lists};
use super::class::{Class, Key, SCAN};
use crate::keys::PeerId;
use crate::op::{Completion, Error, Filter, OpContext};

/// Bounds the memory and the work per message. Receives of further classes search the whole queue.
const MAX_INDEXES: usize = 4;
const SMALL: usize = 22;

/// A message whose bytes are still with its sender.
#[derive(Debug)]
pub struct Rts {
    pub id: u64,
    pub total: usize,
    pub remote: RemoteBuffer,
    /// Why the bytes can no longer be had.
    pub lost: Option<Error>,
}

#[derive(Debug)]
pub enum Body {
    Small(u8, [u8; SMALL]),
    Large(Box<[u8]>),
    Rts(Box<Rts>),
}

impl Body {
    #[inline]
    pub fn copy_of(bytes: View) -> Body {
        if bytes.len() > SMALL {
            return Body::Large(bytes.to_vec().into());
        }
        let mut small = [0; SMALL];
        Body::Small(Span::from(&mut small[..]).fill(bytes) as u8, small)
    }

    /// The bytes that are stored here.
    #[inline]
    pub fn stored(&self) -> &[u8] {
        match self {
            Body::Small(len, bytes) => &bytes[..usize::from(*len)],
            Body::Large(bytes) => bytes,
            Body::Rts(_) => &[],
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Body::Rts(rts) => rts.total,
            _ => self.stored().len(),
        }
    }
}

#[derive(Debug)]
pub struct Message {
    tag: u64,
    // An `Option` would make each message a word longer.
    data: u64,
    has_data: bool,
    pub source: PeerId,
    pub body: Body,
}

impl Message {
    #[inline]
    pub fn new(envelope: &Completion, body: Body) -> Message {
        Message {
            tag: envelope.tag,
            data: envelope.data.unwrap_or(0),
            has_data: envelope.data.is_some(),
            source: envelope.source,
            body,
        }
    }

    /// The memory that it takes with its share of the queue's tables, in bytes. That of an announcement includes
    /// what its sender keeps, so that the sender is bounded too.
    #[inline]
    pub fn cost(&self) -> usize {
        match &self.body {
            Body::Small(..) => 96,
            Body::Large(bytes) => 112 + bytes.len(),
            Body::Rts(_) => 512,
        }
    }

    #[inline]
    pub fn envelope(&self, op: OpContext) -> Completion {
        let data = self.has_data.then_some(self.data);
        Completion {
            len: self.body.len(),
            tag: self.tag,
            data,
            source: self.source,
            ..Completion::success(op)
        }
    }
}

struct Index {
    class: Class,
    chains: Chains,
    lists: Lists,
}

#[derive(Default)]
pub struct Unexpected {
    messages: Slab<Message>,
    order: Lists,
    oldest: Option<u32>,
    /// Built when a search of their class first goes deep, and dropped when the queue empties.
    indexes: Vec<Index>,
}

#[inline]
fn keys(messages: &Slab<Message>, class: Class) -> impl Fn(u32) -> Key {
    move |id| class.key(messages[id as usize].tag, messages[id as usize].source)
}

impl Unexpected {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest.is_none()
    }

    pub fn get(&self, id: u32) -> &Message {
        &self.messages[id as usize]
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Message> {
        self.messages.iter_mut().map(|(_, message)| message)
    }

    /// Any message that `wanted` picks. It looks at them all.
    pub fn position(&self, wanted: impl Fn(&Message) -> bool) -> Option<u32> {
        let (id, _) = self.messages.iter().find(|(_, message)| wanted(message))?;
        Some(id as u32)
    }

    #[inline]
    pub fn push(&mut self, message: Message) {
        let id = self.messages.insert(message) as u32;
        self.order.link(id, self.oldest);
        self.oldest.get_or_insert(id);
        for index in &mut self.indexes {
            let keys = keys(&self.messages, index.class);
            index.chains.push(id, &mut index.lists, keys);
        }
    }

    /// The oldest message that `filter` accepts.
    #[inline]
    pub fn find(&mut self, filter: &Filter) -> Option<u32> {
        let oldest = self.oldest?;
        let first = self.get(oldest);
        if filter.accepts(first.tag, first.source) {
            Some(oldest)
        } else {
            self.search(filter)
        }
    }

    fn search(&mut self, filter: &Filter) -> Option<u32> {
        let class = Class::of(filter);
        let key = class.key(filter.tag, filter.source);
        let key_of = keys(&self.messages, class);
        let at = self.indexes.iter().position(|index| index.class == class);
        let at = at.unwrap_or(self.indexes.len());
        if at == self.indexes.len() {
            let accepted = |id: &u32| key_of(*id) == key;
            if self.len() <= 2 * SCAN || at == MAX_INDEXES {
                return self.order.walk(self.oldest).find(accepted);
            }
            let mut index = Index {
                class,
                chains: Chains::default(),
                lists: Lists::default(),
            };
            for id in self.order.walk(self.oldest) {
                index.chains.push(id, &mut index.lists, &key_of);
            }
            self.indexes.push(index);
        }
        self.indexes[at].chains.oldest(key, key_of)
    }

    #[inline]
    pub fn remove(&mut self, id: u32) -> Message {
        for index in &mut self.indexes {
            let keys = keys(&self.messages, index.class);
            index.chains.remove(id, &mut index.lists, keys);
        }
        self.oldest = self.order.unlink(id, self.oldest.unwrap_or(id));
        let message = self.messages.remove(id as usize);
        if self.is_empty() {
            self.indexes.clear();
            // Give back the memory of a flood.
            if self.messages.capacity() > 1 << 17 {
                *self = Unexpected::default();
            }
        }
        message
    }
}
