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

/// A named table's entries, in order, in a file that all its users append to. Each holds a read lock on it, so a file
/// with none is what a killed job left. They come, go and insert under `flock`, which is a separate lock.
struct Shared {
    file: File,
    path: PathBuf,
    read_only: bool,
}

impl Shared {
    fn open(name: &str, read_only: bool) -> Result<Shared> {
        let user = rustix::process::geteuid().as_raw();
        let path = PathBuf::from(format!(
            "/dev/shm/weft-av-{user}-{:016x}",
            FixedState::default().hash_one(name)
        ));
        let mut options = File::options();
        options
            .read(true)
            .append(!read_only)
            .create(!read_only)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW);
        let file = loop {
            let file = options.open(&path)?;
            let owner = file.metadata()?.uid();
            require!(
                owner == user,
                libc::EACCES,
                "{path:?} belongs to another user; pick another name"
            );
            flock(&file, FlockOperation::LockExclusive).map_err(std::io::Error::from)?;
            // Its last user may have removed it meanwhile.
            if file.metadata()?.nlink() > 0 {
                break file;
            }
        };
        if !has_other_users(&file) {
            require!(
                !read_only,
                libc::ENOENT,
                "no process has the address vector {name:?} open"
            );
            file.set_len(0)?;
        }
        lock_range(&file, libc::F_OFD_SETLK, libc::F_RDLCK);
        _ = flock(&file, FlockOperation::Unlock);
        Ok(Shared {
            file,
            path,
            read_only,
        })
    }
}

/// Returns the kind of lock that the kernel leaves in the request.
fn lock_range(file: &File, command: i32, kind: i32) -> i32 {
    let mut range = libc::flock {
        l_type: kind as _,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: the command reads and writes one `flock`.
    unsafe { libc::fcntl(file.as_raw_fd(), command, &mut range) };
    range.l_type.into()
}

fn has_other_users(file: &File) -> bool {
    lock_range(file, libc::F_OFD_GETLK, libc::F_WRLCK) != libc::F_UNLCK
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = flock(&self.file, FlockOperation::LockExclusive);
        if !has_other_users(&self.file) {
            _ = std::fs::remove_file(&self.path);
        }
        // A forked child may share the open file, so closing it is not enough.
        lock_range(&self.file, libc::F_OFD_SETLK, libc::F_UNLCK);
        _ = flock(&self.file, FlockOperation::Unlock);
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
        let shared = name.map(|name| Shared::open(name, read_only)).transpose()?;
        let mut table = Table {
            context_bits,
            shared,
            ..Table::default()
        };
        table.refresh();
        Ok(table)
    }

    fn add(&mut self, name: Name) -> u32 {
        let index = self.free.pop_first().unwrap_or(self.names.len() as u32);
        if index as usize == self.names.len() {
            self.names.push(name);
            self.present.push(true);
        }
        (self.names[index as usize], self.present[index as usize]) = (name, true);
        self.by_name.insert_unique(hash(&name), index, |other| {
            hash(&self.names[*other as usize])
        });
        index
    }

    /// Reads what other processes have added.
    fn refresh(&mut self) {
        let mut bytes = [0; NAME_LEN];
        while self.shared.as_ref().is_some_and(|shared| {
            shared
                .file
                .read_exact_at(&mut bytes, (self.names.len() * NAME_LEN) as u64)
                .is_ok()
        }) && let Ok(name) = Name::parse(&bytes)
        {
            self.add(name);
        }
    }

    /// Entries get the lowest free index, so that every process that inserts the same gets the same.
    pub fn insert(&mut self, name: Name) -> Result<u32> {
        let Some(shared) = &self.shared else {
            require!(
                self.names.len() < u32::MAX as usize,
                libc::ENOSPC,
                "the address vector is full"
            );
            return Ok(self.add(name));
        };
        let (mut file, read_only) = (shared.file.try_clone()?, shared.read_only);
        flock(&file, FlockOperation::LockExclusive).map_err(std::io::Error::from)?;
        self.refresh();
        let index = match self.index_of(&name) {
            Some(index) => Ok(index),
            None if read_only => Err(fault!(
                libc::EPERM,
                "the address is not in a table that was opened with FI_READ"
            )),
            None => file
                .write_all(name.bytes())
                .map(|()| self.add(name))
                .map_err(Into::into),
        };
        _ = flock(&file, FlockOperation::Unlock);
        index.inspect(|index| self.present[*index as usize] = true)
    }

    pub fn remove(&mut self, index: u64) -> Option<Name> {
        let name = *self.get(index)?;
        self.present[index as usize] = false;
        if self.shared.is_none() {
            self.by_name
                .find_entry(hash(&name), |other| u64::from(*other) == index)
                .ok()?
                .remove();
            self.free.insert(index as u32);
        }
        Some(name)
    }

    pub fn get(&mut self, index: u64) -> Option<&Name> {
        if index >= self.len() {
            self.refresh();
        }
        self.names
            .get(index as usize)
            .filter(|_| self.present[index as usize])
    }

    /// One past the highest index.
    pub fn len(&self) -> u64 {
        self.names.len() as u64
    }

    fn index_of(&self, name: &Name) -> Option<u32> {
        self.by_name
            .find(hash(name), |index| self.names[*index as usize] == *name)
            .copied()
    }

    /// The entry for an endpoint, under its whole name or a bare one.
    pub fn find(&mut self, name: &Name) -> Option<u32> {
        self.find_known(name).or_else(|| {
            self.refresh();
            self.shared.as_ref().and_then(|_| self.find_known(name))
        })
    }

    fn find_known(&self, name: &Name) -> Option<u32> {
        let index = self.index_of(name).or_else(|| {
            name.places()
                .find_map(|place| self.index_of(&Name::bare(place)))
        });
        index.filter(|index| self.present[*index as usize])
    }
}
