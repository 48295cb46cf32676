//! What `/proc/self` says about the process's mappings and userfaultfds.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, io};

pub struct Area {
    pub range: Range<u64>,
    pub is_private_anonymous: bool,
}

/// Reads a line of `maps`, which is also the first line of a record in `smaps`.
fn parse(line: &str) -> Option<Area> {
    let mut columns = line.split_ascii_whitespace();
    let (start, end) = columns.next()?.split_once('-')?;
    let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
    let is_private = columns.next()?.ends_with('p');
    let inode = columns.nth(2)?;
    Some(Area {
        range,
        is_private_anonymous: is_private && inode == "0",
    })
}

/// The process's mappings, in the order of their addresses.
pub fn all() -> io::Result<Vec<Area>> {
    let maps = fs::read("/proc/self/maps")?;
    let maps = String::from_utf8_lossy(&maps);
    Ok(maps.lines().filter_map(parse).collect())
}

/// The mappings that any userfaultfd has registered for write protection. This walks all the page tables.
pub fn write_protectable() -> io::Result<Vec<Range<u64>>> {
    let mut found = Vec::new();
    let mut current = None;
    for line in String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).lines() {
        match line.strip_prefix("VmFlags:") {
            Some(flags) if flags.split(' ').any(|flag| flag == "uw") => {
                found.extend(current.take())
            }
            _ => current = parse(line).map(|area| area.range).or(current),
        }
    }
    Ok(found)
}

/// Whether the process has a userfaultfd besides `own`.
pub fn has_other_userfaultfd(own: BorrowedFd) -> io::Result<bool> {
    let own = own.as_raw_fd().to_string();
    let others = fs::read_dir("/proc/self/fd")?
        .flatten()
        .filter(|entry| entry.file_name() != *own);
    Ok(others
        .flat_map(|entry| fs::read_link(entry.path()))
        .any(|file| file.as_os_str() == "anon_inode:[userfaultfd]"))
}
