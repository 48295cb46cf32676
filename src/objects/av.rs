//! An address vector's contents. An entry costs its name and a few bytes.

use std::collections::BTreeSet;
use std::hash::BuildHasher;
use std::net::SocketAddr;

use foldhash::fast::FixedState;
use hashbrown::{HashMap, HashTable};
use libfabric_sys::{FI_ADDR_NOTAVAIL, fi_addr_t};
use weft_transport::Name;

use super::av_file::AvFile;
use crate::error::{Errno, Result};

/// What tells entries apart. All the shards of a scalable endpoint have the same.
fn identity(name: &Name) -> (u64, Option<SocketAddr>) {
    (
        name.endpoint_id(),
        name.is_unresolved().then(|| name.place()),
    )
}

fn hash(name: &Name) -> u64 {
    FixedState::default().hash_one(identity(name))
}

#[derive(Default)]
struct Entries {
    names: Vec<Name>,
    present: Vec<bool>,
    by_name: HashTable<u32>,
    free: BTreeSet<u32>,
}

impl Entries {
    /// Takes the lowest free index, so that every process that inserts the same gets the same.
    fn add(&mut self, name: Name) -> u32 {
        let index = self.free.pop_first().unwrap_or(self.names.len() as u32);
        if index as usize == self.names.len() {
            self.names.push(name);
            self.present.push(true);
        }
        self.names[index as usize] = name;
        self.present[index as usize] = true;
        let rehash = |other: &u32| hash(&self.names[*other as usize]);
        self.by_name.insert_unique(hash(&name), index, rehash);
        index
    }

    /// Reads what other processes have added.
    fn refresh(&mut self, file: Option<&AvFile>) {
        while let Some(name) = file.and_then(|file| file.read(self.names.len())) {
            self.add(name);
        }
    }

    fn index_of(&self, name: &Name) -> Option<u32> {
        let is_it = |index: &u32| identity(&self.names[*index as usize]) == identity(name);
        self.by_name.find(hash(name), is_it).copied()
    }

    fn find(&self, name: &Name) -> Option<u32> {
        let by_place = || {
            name.places()
                .find_map(|place| self.index_of(&Name::unresolved(place)))
        };
        let index = self.index_of(name).or_else(by_place)?;
        self.present[index as usize].then_some(index)
    }
}

pub struct Av {
    entries: Entries,
    file: Option<AvFile>,
    /// How many of an address's top bits select a receive context.
    context_bits: u32,
    naming: Naming,
    user_ids: HashMap<u32, fi_addr_t>,
    binds: usize,
}

/// What a completion shows as the source of an entry that has no user id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Index,
    /// `FI_ADDR_NOTAVAIL`: the address vector was opened with `FI_AV_USER_ID`.
    UserIdsOnly,
}

impl Av {
    pub fn new(context_bits: u32, naming: Naming, file: Option<AvFile>) -> Av {
        let mut entries = Entries::default();
        entries.refresh(file.as_ref());
        Av {
            entries,
            file,
            context_bits,
            naming,
            user_ids: HashMap::new(),
            binds: 0,
        }
    }

    pub fn lacks(address: fi_addr_t) -> Errno {
        fault!(
            EINVAL,
            "the address {address:#x} is not in the address vector"
        )
    }

    pub fn bind(&mut self) {
        self.binds += 1;
    }

    pub fn unbind(&mut self) {
        self.binds -= 1;
    }

    pub fn is_bound(&self) -> bool {
        self.binds > 0
    }

    /// One past the highest index.
    pub fn len(&self) -> u64 {
        self.entries.names.len() as u64
    }

    pub fn context_bits(&self) -> u32 {
        self.context_bits
    }

    pub fn naming(&self) -> Naming {
        self.naming
    }

    /// What completions show for an entry.
    pub fn source(&self, index: u32) -> fi_addr_t {
        match (self.user_ids.get(&index), self.naming) {
            (Some(id), _) => *id,
            (None, Naming::Index) => index.into(),
            (None, Naming::UserIdsOnly) => FI_ADDR_NOTAVAIL,
        }
    }

    pub fn set_user_id(&mut self, index: u32, id: fi_addr_t) {
        self.user_ids.insert(index, id);
    }

    /// The index and the receive context in an address.
    pub fn split(address: fi_addr_t, context_bits: u32) -> (u64, u64) {
        let context = address.checked_shr(64 - context_bits).unwrap_or(0);
        (address & u64::MAX >> context_bits, context)
    }

    pub fn insert(&mut self, name: Name) -> Result<u32> {
        let entries = &mut self.entries;
        let Some(file) = &self.file else {
            require!(
                entries.names.len() < u32::MAX as usize,
                ENOSPC,
                "the address vector is full"
            );
            return Ok(entries.add(name));
        };
        file.locked(|| {
            entries.refresh(Some(file));
            let Some(index) = entries.index_of(&name) else {
                return file.append(&name).map(|()| entries.add(name));
            };
            entries.present[index as usize] = true;
            Ok(index)
        })
    }

    pub fn remove(&mut self, index: u64) -> Option<Name> {
        let name = self.look_up(index)?;
        self.entries.present[index as usize] = false;
        self.user_ids.remove(&(index as u32));
        if self.file.is_none() {
            let is_it = |other: &u32| u64::from(*other) == index;
            let entry = self.entries.by_name.find_entry(hash(&name), is_it).ok()?;
            entry.remove();
        }
        Some(name)
    }

    /// Lets an index that has been removed be given out again.
    pub fn recycle(&mut self, index: u64) {
        if self.file.is_none() {
            self.entries.free.insert(index as u32);
        }
    }

    /// A named address vector first catches up with its file if it must. So does `find`.
    pub fn look_up(&mut self, index: u64) -> Option<Name> {
        if index >= self.len() {
            self.entries.refresh(self.file.as_ref());
        }
        let name = self.entries.names.get(index as usize)?;
        self.entries.present[index as usize].then_some(*name)
    }

    /// The entry for an endpoint, under its whole name or an unresolved address.
    pub fn find(&mut self, name: &Name) -> Option<u32> {
        self.entries.find(name).or_else(|| {
            self.entries.refresh(Some(self.file.as_ref()?));
            self.entries.find(name)
        })
    }
}
