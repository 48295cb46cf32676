//! An address vector's contents. An entry costs its name and a few bytes.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use foldhash::fast::FixedState;
use hashbrown::HashTable;
use rustix::fs::{FlockOperation, flock};
use weft_rdm::Name;
use weft_rdm::name::NAME_LEN;

use crate::error::Result;

/// A named table's entries, in order, in a file that all its users append to.
struct Shared {
    file: File,
    /// Set in the process that made the file, which also removes it.
    created: Option<PathBuf>,
    read_only: bool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.created.iter().for_each(|path| _ = std::fs::remove_file(path));
    }
}

#[derive(Default)]
pub struct Table {
    names: Vec<Name>,
    present: Vec<bool>,
    by_name: HashTable<u32>,
    free: std::collections::BTreeSet<u32>,
    shared: Option<Shared>,
    /// How many of an address's top bits select a receive context.
    pub context_bits: u32,
    pub binds: usize,
    /// What a named table's `map_addr` points to: the address of each entry, which is its index.
    pub addresses: Box<[u64]>,
}

fn hash(name: &Name) -> u64 {
    FixedState::default().hash_one(name.bytes())
}

impl Table {
    pub fn new(context_bits: u32, name: Option<&str>, read_only: bool) -> Result<Table> {
        let mut table = Table { context_bits, ..Table::default() };
        if let Some(name) = name {
            let user = rustix::process::geteuid().as_raw();
            let path = PathBuf::from(format!("/dev/shm/weft-av-{user}-{:016x}", FixedState::default().hash_one(name)));
            let mut options = File::options();
            options.read(true).append(!read_only).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let file = options.create(!read_only).open(&path)?;
            require!(
                file.metadata()?.uid() == user,
                libc::EACCES,
                "{path:?} belongs to another user; pick another name"
            );
            // Every user holds a read lock. If there is none, the file is what a killed job left.
            let lock = |kind: i32, command: i32| {
                let range = libc::flock { l_type: kind as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
                // SAFETY: the command reads one `flock`.
                unsafe { libc::fcntl(file.as_raw_fd(), command, &range) == 0 }
            };
            let alone = !read_only && lock(libc::F_WRLCK, libc::F_OFD_SETLK);
            if alone {
                file.set_len(0)?;
            }
            lock(libc::F_RDLCK, libc::F_OFD_SETLKW);
            let created = alone.then_some(path);
            table.shared = Some(Shared { file, created, read_only });
            table.refresh();
        }
        Ok(table)
    }

    fn add(&mut self, name: Name) -> u32 {
        let index = self.free.pop_first().unwrap_or(self.names.len() as u32);
        if index as usize == self.names.len() {
            self.names.push(name);
            self.present.push(true);
        }
        (self.names[index as usize], self.present[index as usize]) = (name, true);
        self.by_name.insert_unique(hash(&name), index, |other| hash(&self.names[*other as usize]));
        index
    }

    /// Reads what other processes have added.
    fn refresh(&mut self) {
        let mut bytes = [0; NAME_LEN];
        while self
            .shared
            .as_ref()
            .is_some_and(|shared| shared.file.read_exact_at(&mut bytes, (self.names.len() * NAME_LEN) as u64).is_ok())
            && let Ok(name) = Name::parse(&bytes)
        {
            self.add(name);
        }
    }

    /// Entries get the lowest free index, so that every process that inserts the same gets the same.
    pub fn insert(&mut self, name: Name) -> Result<u32> {
        let Some(shared) = &self.shared else {
            require!(self.names.len() < u32::MAX as usize, libc::ENOSPC, "the address vector is full");
            return Ok(self.add(name));
        };
        let (mut file, read_only) = (shared.file.try_clone()?, shared.read_only);
        flock(&file, FlockOperation::LockExclusive).map_err(std::io::Error::from)?;
        self.refresh();
        let index = match self.index_of(&name) {
            Some(index) => Ok(index),
            None if read_only => Err(fault!(libc::EPERM, "the address is not in a table that was opened with FI_READ")),
            None => file.write_all(name.bytes()).map(|()| self.add(name)).map_err(Into::into),
        };
        _ = flock(&file, FlockOperation::Unlock);
        index.inspect(|index| self.present[*index as usize] = true)
    }

    pub fn remove(&mut self, index: u64) -> Option<Name> {
        let name = *self.get(index)?;
        self.present[index as usize] = false;
        if self.shared.is_none() {
            self.by_name.find_entry(hash(&name), |other| u64::from(*other) == index).ok()?.remove();
            self.free.insert(index as u32);
        }
        Some(name)
    }

    pub fn get(&mut self, index: u64) -> Option<&Name> {
        if index >= self.len() {
            self.refresh();
        }
        self.names.get(index as usize).filter(|_| self.present[index as usize])
    }

    /// One past the highest index.
    pub fn len(&self) -> u64 {
        self.names.len() as u64
    }

    fn index_of(&self, name: &Name) -> Option<u32> {
        self.by_name.find(hash(name), |index| self.names[*index as usize] == *name).copied()
    }

    /// The entry for an endpoint, under its whole name or a bare one.
    pub fn find(&self, name: &Name) -> Option<u32> {
        let index = self.index_of(name).or_else(|| name.places().find_map(|place| self.index_of(&Name::bare(place))));
        index.filter(|index| self.present[*index as usize])
    }
}
