//! What an endpoint tells about itself: statistics at close, the same live for `weft top`, and traces.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use rustix::net::{SendFlags, SocketFlags};
use weft_os::Fd;
use weft_rdm::link::{Kind, Links};
use weft_rdm::stats::{LIVE_PREFIX, Report, TRACE_DATAGRAMS, TRACE_FORMAT, TRACE_MAGIC};
use weft_rdm::{Config, Engine, Name, PeerId, SECOND, Time};
use weft_settings::{Output, Settings};

use super::{Node, State};
use crate::error::{Result, unusable};

/// A line on standard error must be short enough for launchers to pass it on whole.
const PEERS_ON_A_LINE: usize = 16;

fn make_folder(setting: &str, folder: &Path) -> Result {
    let cause = |error| {
        format!(
            "FI_WEFT_{setting} is {folder:?}, but it takes a folder that can be written: {error}"
        )
    };
    let writable = || Ok(rustix::fs::access(folder, rustix::fs::Access::WRITE_OK)?);
    std::fs::create_dir_all(folder)
        .and_then(|()| writable())
        .map_err(|error: std::io::Error| unusable(libc::EINVAL, &cause(error)))
}

/// Fails now rather than lose the statistics at the end of the job.
pub fn prepare(settings: &Settings) -> Result {
    if let Some(Output::Folder(folder)) = &settings.stats {
        make_folder("STATS", folder)
    } else {
        Ok(())
    }
}

pub struct Trace {
    file: BufWriter<File>,
    flushed: Time,
    /// The link to each socket address. Working it out takes system calls.
    links: HashMap<std::net::SocketAddr, Option<&'static str>>,
}

/// How a trace refers to an endpoint: by incarnation, or by place if that is all that the sender has.
fn trace_id(name: &Name) -> String {
    if name.is_bare() {
        name.place().to_string()
    } else {
        format!("{:016x}", name.id())
    }
}

/// The trace's word for the first link that leads to a peer, if one does.
fn trace_link(engine: &Engine<impl Links>, to: &Name) -> Option<&'static str> {
    // A socket address does not show whether its owner has datagrams, so take it to be set up as this end is.
    let known = if to.is_bare() { engine.name() } else { to };
    Some(match engine.links.routes(to).next()?.kind {
        Kind::Verbs if engine.links.datagram_limit(known).is_some() => TRACE_DATAGRAMS,
        kind => kind.label(),
    })
}

impl Trace {
    pub fn create(folder: &Path, process: u64, config: &Config) -> Result<Trace> {
        let Config { name, policy, .. } = config;
        make_folder("TRACE", folder)?;
        let mut file = BufWriter::with_capacity(
            1 << 16,
            File::create(folder.join(format!("{:016x}.trace", name.id())))?,
        );
        writeln!(
            file,
            "{TRACE_MAGIC} {TRACE_FORMAT} {process:016x} {} {} {policy}",
            trace_id(name),
            name.place()
        )?;
        file.flush()?;
        Ok(Trace {
            file,
            flushed: 0,
            links: HashMap::new(),
        })
    }

    pub fn record(&mut self, engine: &Engine<impl Links>, (peer, to): (PeerId, &Name), len: usize) {
        let find = || trace_link(engine, to);
        let link = if to.is_bare() {
            *self.links.entry(to.place()).or_insert_with(find)
        } else {
            find()
        };
        // A peer whose best route has failed ends up on tcp.
        let link = if engine.carrier(peer) == Some(Kind::Tcp) {
            Some(Kind::Tcp.label())
        } else {
            link
        };
        let Some(link) = link else { return };
        let time = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_nanos();
        Trace::check(writeln!(self.file, "{time} {} {len} {link}", trace_id(to)));
    }

    /// So that a job that is killed loses at most its last seconds.
    pub fn flush_if_stale(&mut self, now: Time) {
        if now - self.flushed >= SECOND {
            self.flushed = now;
            Trace::check(self.file.flush());
        }
    }

    fn check(outcome: std::io::Result<()>) {
        outcome.unwrap_or_else(|error| {
            log::error!("the trace in FI_WEFT_TRACE is incomplete: {error}")
        });
    }
}

impl Node {
    fn report(&self) -> Report {
        let host = self.process.host.as_ref().ok();
        let rank = [
            "OMPI_COMM_WORLD_RANK",
            "PMI_RANK",
            "PMIX_RANK",
            "SLURM_PROCID",
        ]
        .iter()
        .find_map(|name| std::env::var(name).ok()?.parse().ok());
        let mut report = Report {
            program: std::fs::read_to_string("/proc/self/comm")
                .unwrap_or_default()
                .trim()
                .into(),
            pid: std::process::id(),
            rank,
            pinned_bytes: host.map_or(0, |host| host.pinned.now()),
            peak_pinned_bytes: host.map_or(0, |host| host.pinned.peak()),
            registrations: host.map_or(0, |host| host.registrations.load(Relaxed)),
            ..self.engine.report()
        };
        report
            .links
            .retain(|_, traffic| *traffic != Default::default());
        report.peers.retain(|peer| {
            peer.bytes_sent > 0 || !peer.waiting.is_empty() || !peer.link.is_empty()
        });
        report
            .peers
            .sort_by_key(|peer| std::cmp::Reverse(peer.bytes_sent));
        report
    }

    pub(super) fn finish_reports(&mut self, settings: &Settings) {
        self.trace
            .iter_mut()
            .for_each(|trace| Trace::check(trace.file.flush()));
        let Some(output) = &settings.stats else {
            return;
        };
        let mut report = self.report();
        match output {
            Output::StandardError => {
                report.peers.truncate(PEERS_ON_A_LINE);
                crate::provider::print_error(&format!("weft: {}", line(&report)));
            }
            Output::Folder(folder) => {
                let path = folder.join(format!("{:016x}.json", self.engine.name().id()));
                std::fs::write(&path, line(&report))
                    .unwrap_or_else(|error| log::error!("cannot write {path:?}: {error}"));
            }
        }
    }
}

fn line(report: &Report) -> String {
    serde_json::to_string(report).unwrap_or_default() + "\n"
}

impl State {
    pub(super) fn reports(&self) -> String {
        self.nodes
            .iter()
            .map(|(_, node)| line(&node.report()))
            .collect()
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
        while let Ok(socket) =
            rustix::net::accept_with(&self.0, SocketFlags::CLOEXEC).map(UnixStream::from)
        {
            if weft_os::own_users_pid(&socket).is_some()
                && socket
                    .set_write_timeout(Some(Duration::from_millis(50)))
                    .is_ok()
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
