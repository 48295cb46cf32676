//! The file behind a named address vector.

use std::fs::File;
use std::hash::BuildHasher;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use foldhash::fast::FixedState;
use rustix::fs::{FlockOperation, flock};
use weft_transport::{NAME_LEN, Name};

use crate::error::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AvAccess {
    Read,
    Insert,
}

/// The entries, in order, in a file that all its users append to. Each holds a read lock on it, so
/// a file with none is what a killed job left. They come, go and insert under `flock`, which is a
/// separate lock.
pub struct AvFile {
    file: File,
    path: PathBuf,
    access: AvAccess,
}

impl AvFile {
    pub fn open(name: &str, access: AvAccess) -> Result<AvFile> {
        let user = rustix::process::geteuid().as_raw();
        let hash = FixedState::default().hash_one(name);
        let path = PathBuf::from(format!("/dev/shm/weft-av-{user}-{hash:016x}"));
        let (mut options, inserts) = (File::options(), access == AvAccess::Insert);
        options.read(true).append(inserts).create(inserts);
        options.mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = loop {
            let file = options.open(&path)?;
            let owner = file.metadata()?.uid();
            require!(
                owner == user,
                EACCES,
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
                inserts,
                ENOENT,
                "no process has the address vector {name:?} open"
            );
            file.set_len(0)?;
        }
        lock_range(&file, libc::F_OFD_SETLK, libc::F_RDLCK);
        _ = flock(&file, FlockOperation::Unlock);
        Ok(AvFile { file, path, access })
    }

    pub(super) fn read(&self, index: usize) -> Option<Name> {
        let (mut bytes, at) = ([0; NAME_LEN], (index * NAME_LEN) as u64);
        self.file.read_exact_at(&mut bytes, at).ok()?;
        Name::parse(&bytes).ok()
    }

    /// Keeps other processes from appending while `change` runs.
    pub(super) fn locked<R>(&self, change: impl FnOnce() -> Result<R>) -> Result<R> {
        flock(&self.file, FlockOperation::LockExclusive).map_err(std::io::Error::from)?;
        let outcome = change();
        _ = flock(&self.file, FlockOperation::Unlock);
        outcome
    }

    pub(super) fn append(&self, name: &Name) -> Result {
        require!(
            self.access == AvAccess::Insert,
            EPERM,
            "the address is not in an address vector that was opened with FI_READ"
        );
        Ok((&self.file).write_all(name.bytes())?)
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

impl Drop for AvFile {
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
