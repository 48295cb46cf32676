//! Memory that simulated devices touch: blocks on the heap, and the table of what is pinned.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use weft_rdm::link::{Kind, Purpose, Window};
use weft_rdm::{Buffers, Span};

/// Bytes that stay in place and are only reached through spans.
pub struct Block(Buffers);

impl Block {
    pub fn zeroed(len: usize) -> Block {
        vec![0; len].into()
    }

    /// # Safety
    /// The span and its copies must not be used after the block is dropped.
    pub unsafe fn span(&self) -> Span<'static> {
        self.0.spans()[0]
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.0.spans()[0].view().to_vec()
    }
}

impl From<Vec<u8>> for Block {
    fn from(bytes: Vec<u8>) -> Block {
        Block(bytes.into())
    }
}

struct Pinned {
    owner: usize,
    memory: Span<'static>,
    purpose: Purpose,
}

#[derive(Default)]
struct Table {
    last_key: u64,
    pinned: HashMap<u64, Pinned>,
    ended_offers: HashSet<u64>,
}

/// Everything that is pinned, by key. No key is used twice.
#[derive(Clone, Default)]
pub(crate) struct Pins(Rc<RefCell<Table>>);

pub struct Pin {
    pub(crate) key: u64,
    pins: Pins,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let table = &mut *self.pins.0.borrow_mut();
        if table
            .pinned
            .remove(&self.key)
            .is_some_and(|pinned| pinned.purpose == Purpose::Offer)
        {
            table.ended_offers.insert(self.key);
        }
    }
}

impl Pins {
    /// The window's first key names the pin, and its second the link.
    pub fn pin(
        &self,
        owner: usize,
        kind: Kind,
        memory: Span<'static>,
        purpose: Purpose,
    ) -> (Pin, Window) {
        let table = &mut *self.0.borrow_mut();
        table.last_key += 1;
        let key = table.last_key;
        table.pinned.insert(
            key,
            Pinned {
                owner,
                memory,
                purpose,
            },
        );
        (
            Pin {
                key,
                pins: self.clone(),
            },
            Window {
                addr: memory.addr(),
                keys: [key, kind as u64, 0],
            },
        )
    }

    pub fn holds(&self, key: u64) -> bool {
        self.0.borrow().pinned.contains_key(&key)
    }

    /// Such memory can still be read: shm pins nothing, and verbs keeps the registration in its cache.
    pub fn is_ended_offer(&self, window: Window) -> bool {
        self.0.borrow().ended_offers.contains(&window.keys[0])
    }

    pub fn len(&self) -> usize {
        self.0.borrow().pinned.len()
    }

    /// The memory that a peer's transfer names, if `owner` has pinned it for that.
    pub fn remote(
        &self,
        owner: usize,
        window: Window,
        len: usize,
        writing: bool,
    ) -> Option<Span<'static>> {
        let table = self.0.borrow();
        let pinned = table
            .pinned
            .get(&window.keys[0])
            .filter(|pinned| pinned.owner == owner)?;
        let allowed = match pinned.purpose {
            Purpose::Offer => !writing,
            Purpose::Lease { write, .. } if writing => write,
            Purpose::Lease { read, .. } => read,
            Purpose::Source | Purpose::Sink => false,
        };
        let at = window.addr.checked_sub(pinned.memory.addr())? as usize;
        (allowed && at + len <= pinned.memory.len()).then(|| pinned.memory.slice(at, len))
    }
}
