//! An endpoint's statistics, as a report.

use std::io::{self, Write};
use std::path::Path;
use std::time::UNIX_EPOCH;

use hashbrown::HashMap;
use weft_rdm::Engine;
use weft_rdm::stats::Report;
use weft_transport::Transports;

use super::process::Process;
use crate::error::{Result, unusable};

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

/// What was taken from an engine under its worker's lock. The rest of the work needs no lock.
pub struct Gathered {
    report: Report,
    process: &'static Process,
}

impl Gathered {
    pub fn new(engine: &Engine<impl Transports>, process: &'static Process) -> Gathered {
        let report = engine.report();
        Gathered { report, process }
    }

    /// Takes what was unmatched and awaited from an earlier report of the same engine.
    pub fn restore_waits(&mut self, earlier: Report) {
        self.report.posted_receives = earlier.posted_receives;
        self.report.unexpected_messages = earlier.unexpected_messages;
        let waits = earlier
            .peers
            .into_iter()
            .map(|peer| (peer.name, peer.waiting));
        let mut waits: HashMap<_, _> = waits.collect();
        for peer in &mut self.report.peers {
            peer.waiting = waits.remove(&peer.name).unwrap_or_default();
        }
    }

    /// The report of an endpoint that is open. It has no time yet, so equal counters give equal reports.
    pub fn complete(self) -> Report {
        let Process {
            identity, devices, ..
        } = self.process;
        let program = std::fs::read_to_string("/proc/self/comm").unwrap_or_default();
        let mut report = Report {
            program: program.trim().into(),
            pid: identity.pid,
            rank: identity.launch.rank,
            ranks: identity.launch.ranks,
            job: identity.launch.job.clone(),
            host: identity.host.clone(),
            uid: Some(rustix::process::geteuid().as_raw()),
            open: true,
            rails: Some(devices.as_ref().map_or(0, |all| all.rails().len())),
            wanted_conns: self.process.wanted_conns,
            ..self.report
        };
        if let Ok(devices) = devices {
            report.pinned_bytes = devices.pinned_bytes();
            report.peak_pinned_bytes = devices.peak_pinned_bytes();
            report.registrations = devices.registrations();
        }
        let Report { links, peers, .. } = &mut report;
        links.retain(|_, traffic| *traffic != Default::default());
        peers.retain(|peer| {
            peer.bytes_sent > 0 || !peer.waiting.is_empty() || !peer.link.is_empty()
        });
        peers.sort_by_key(|peer| std::cmp::Reverse(peer.bytes_sent));
        report
    }
}

/// Dates the report, and makes a line of JSON of it.
pub fn line(mut report: Report) -> String {
    report.time = UNIX_EPOCH.elapsed().ok().map(|since| since.as_secs());
    serde_json::to_string(&report).unwrap_or_default() + "\n"
}
