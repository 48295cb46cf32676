//! An endpoint's statistics: at close, and live for `weft top`.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use rustix::net::{SendFlags, SocketFlags, accept_with};
use weft_os::Fd;
use weft_rdm::Engine;
use weft_rdm::stats::{LIVE_PREFIX, Report};
use weft_settings::{Output, Settings};
use weft_transport::{Name, Transports};

use super::process::Process;
use crate::error::{Result, unusable};

/// A line on standard error must be short enough for launchers to pass it on whole.
const PEERS_ON_A_LINE: usize = 16;
const RANK_VARIABLES: [&str; 4] = [
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "SLURM_PROCID",
];

/// In one write, so that ranks do not mix their lines.
pub fn print_error(text: &str) {
    _ = io::stderr().write_all(text.as_bytes());
}

pub fn make_folder(setting: &str, folder: &Path) -> Result {
    let writable = |()| Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?);
    std::fs::create_dir_all(folder).and_then(writable).map_err(|error| {
        let cause = format!("FI_WEFT_{setting} is {folder:?}, but it takes a folder that can be written: {error}");
        unusable(libc::EINVAL, &cause)
    })
}

/// Fails now rather than lose the statistics at the end of the job.
pub fn prepare(settings: &Settings) -> Result {
    match &settings.stats {
        Some(Output::Folder(folder)) => make_folder("STATS", folder),
        _ => Ok(()),
    }
}

pub fn gather(engine: &Engine<impl Transports>, process: &Process) -> Report {
    let program = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
    let rank = |name| std::env::var(name).ok()?.parse().ok();
    let mut report = Report {
        program: program.trim().into(),
        pid: std::process::id(),
        rank: RANK_VARIABLES.into_iter().find_map(rank),
        ..engine.report()
    };
    if let Ok(devices) = &process.devices {
        report.pinned_bytes = devices.pinned_bytes();
        report.peak_pinned_bytes = devices.peak_pinned_bytes();
        report.registrations = devices.registrations();
    }
    let Report { links, peers, .. } = &mut report;
    links.retain(|_, traffic| *traffic != Default::default());
    peers.retain(|peer| peer.bytes_sent > 0 || !peer.waiting.is_empty() || !peer.link.is_empty());
    peers.sort_by_key(|peer| std::cmp::Reverse(peer.bytes_sent));
    report
}

pub fn line(report: &Report) -> String {
    serde_json::to_string(report).unwrap_or_default() + "\n"
}

pub fn write(mut report: Report, name: &Name, output: &Output) {
    match output {
        Output::StandardError => {
            report.peers.truncate(PEERS_ON_A_LINE);
            print_error(&format!("weft: {}", line(&report)));
        }
        Output::Folder(folder) => {
            let path = folder.join(format!("{:016x}.json", name.id()));
            if let Err(error) = std::fs::write(&path, line(&report)) {
                log::error!("cannot write {path:?}: {error}");
            }
        }
    }
}

/// A socket that gives the domain's reports to any process of the same user that connects.
pub struct Monitor(Fd);

impl Monitor {
    pub fn open() -> Option<Monitor> {
        let name = format!("{LIVE_PREFIX}{:016x}", weft_os::random().ok()?);
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
        listener.set_nonblocking(true).ok()?;
        Some(Monitor(OwnedFd::from(listener).into()))
    }

    pub fn answer(&self, reports: &str) {
        let patience = Some(Duration::from_millis(50));
        while let Ok(socket) = accept_with(&self.0, SocketFlags::CLOEXEC).map(UnixStream::from) {
            if weft_os::own_users_pid(&socket).is_some()
                && socket.set_write_timeout(patience).is_ok()
            {
                _ = rustix::net::send(&socket, reports.as_bytes(), SendFlags::NOSIGNAL);
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
