//! The memory that is registered with simulated devices.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use weft_transport::{Access, Link, RemoteAccess, RemoteBuffer, Span};

struct Entry {
    owner: usize,
    memory: Span<'static>,
    access: Access,
}

#[derive(Default)]
struct Table {
    last_key: u64,
    entries: HashMap<u64, Entry>,
    ended_rendezvous: HashSet<u64>,
}

/// Everything that is registered, by key. No key is used twice.
#[derive(Clone, Default)]
pub(crate) struct Registrations(Rc<RefCell<Table>>);

pub struct Registration {
    pub(crate) key: u64,
    pub(crate) remote: RemoteBuffer,
    pub(crate) is_ready: bool,
    /// How many more polls it takes. A real one that no cache has is a chore, whose end no event tells of.
    pub(crate) polls_left: u8,
    table: Registrations,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let table = &mut *self.table.0.borrow_mut();
        let entry = table.entries.remove(&self.key);
        if entry.is_some_and(|entry| entry.access == Access::Rendezvous) {
            table.ended_rendezvous.insert(self.key);
        }
    }
}

impl Registrations {
    /// The first rkey names the registration, and the second the link.
    pub fn register(
        &self,
        owner: usize,
        link: Link,
        memory: Span<'static>,
        access: Access,
    ) -> Registration {
        let table = &mut *self.0.borrow_mut();
        table.last_key += 1;
        let key = table.last_key;
        table.entries.insert(
            key,
            Entry {
                owner,
                memory,
                access,
            },
        );
        let remote = RemoteBuffer {
            addr: memory.addr(),
            rkeys: [key, link as u64, 0],
        };
        Registration {
            key,
            remote,
            is_ready: false,
            polls_left: (key % 4 * 3) as u8,
            table: self.clone(),
        }
    }

    pub fn contains(&self, key: u64) -> bool {
        self.0.borrow().entries.contains_key(&key)
    }

    /// Such memory can still be read: shm registers nothing, and verbs keeps the registration in its cache.
    pub fn is_ended_rendezvous(&self, remote: RemoteBuffer) -> bool {
        self.0.borrow().ended_rendezvous.contains(&remote.rkeys[0])
    }

    pub fn len(&self) -> usize {
        self.0.borrow().entries.len()
    }

    /// The memory that a peer's read or write names, if `owner` has registered it for that.
    pub fn find(
        &self,
        owner: usize,
        remote: RemoteBuffer,
        len: usize,
        wanted: RemoteAccess,
    ) -> Option<Span<'static>> {
        let table = self.0.borrow();
        let entry = table
            .entries
            .get(&remote.rkeys[0])
            .filter(|entry| entry.owner == owner)?;
        let allowed = match entry.access {
            Access::Rendezvous => RemoteAccess::READ,
            Access::Region(access) | Access::Unchecked(access) => access,
            Access::Source | Access::Sink => RemoteAccess::empty(),
        };
        let at = remote.addr.checked_sub(entry.memory.addr())? as usize;
        (allowed.contains(wanted) && at + len <= entry.memory.len())
            .then(|| entry.memory.slice(at, len))
    }
}
