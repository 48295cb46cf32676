//! Asks this host's running processes for their reports.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weft_rdm::stats::{LIVE_PREFIX, Report};

use crate::reports;

const PATIENCE: Duration = Duration::from_secs(2);
/// Sockets that are open at once, well within the usual limit on descriptors.
const BATCH: usize = 256;

#[derive(Default)]
pub struct Snapshot {
    pub reports: Vec<Report>,
    /// Processes that did not answer in time, as a stopped one does not.
    pub silent: BTreeSet<i32>,
}

/// Passes over sockets that have gone, and those of other users.
fn connect(name: &str) -> Option<(UnixStream, i32)> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket =
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
    rustix::net::connect(
        &socket,
        &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?,
    )
    .ok()?;
    let pid = weft_os::own_users_pid(&socket)?;
    Some((socket.into(), pid))
}

pub fn snapshot() -> Result<Snapshot> {
    let sockets =
        std::fs::read("/proc/net/unix").context("cannot list running jobs in /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    let names = Vec::from_iter(
        names
            .filter(|name| name.starts_with(LIVE_PREFIX))
            .collect::<BTreeSet<_>>(),
    );
    let mut snapshot = Snapshot::default();
    for batch in names.chunks(BATCH) {
        let asked: Vec<_> = batch.iter().filter_map(|name| connect(name)).collect();
        let deadline = Instant::now() + PATIENCE;
        for (mut socket, pid) in asked {
            socket.set_nonblocking(false)?;
            socket.set_read_timeout(Some(
                (deadline - Instant::now()).max(Duration::from_millis(10)),
            ))?;
            let mut answer = Vec::new();
            match socket.read_to_end(&mut answer) {
                Ok(_) if answer.last().is_none_or(|last| *last == b'\n') => snapshot
                    .reports
                    .extend(reports::read(&answer[..]).with_context(|| format!("process {pid}"))?),
                _ => _ = snapshot.silent.insert(pid),
            }
        }
    }
    snapshot.reports = reports::in_order(snapshot.reports);
    Ok(snapshot)
}
