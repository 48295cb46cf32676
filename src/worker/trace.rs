//! The trace of an endpoint's operations, which `weft replay` reads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use weft_rdm::stats::{TRACE_DATAGRAMS, TRACE_FORMAT, TRACE_MAGIC};
use weft_rdm::{Config, Engine, PeerId};
use weft_transport::{Capabilities, Instant, Link, Name, Transports};

use super::reports::make_folder;
use crate::error::Result;

pub struct Trace {
    file: BufWriter<File>,
    flushed: Instant,
    /// The link to each socket address. Working it out takes system calls.
    links: HashMap<SocketAddr, Option<&'static str>>,
}

/// How a trace refers to an endpoint: by incarnation, or by place if that is all that the sender has.
fn trace_id(name: &Name) -> String {
    if name.is_unresolved() {
        name.place().to_string()
    } else {
        format!("{:016x}", name.id())
    }
}

/// The trace's word for the first link that leads to a peer, if one does.
fn first_link(engine: &Engine<impl Transports>, to: &Name) -> Option<&'static str> {
    // A socket address does not show whether its owner has datagrams, so take it to be set up as this end is.
    let known = if to.is_unresolved() {
        engine.name()
    } else {
        to
    };
    let route = engine.transports().routes(to).next()?;
    if route.has(Capabilities::DATAGRAMS)
        && engine.transports().datagram_path(known, route).is_some()
    {
        Some(TRACE_DATAGRAMS)
    } else {
        Some(route.link.label())
    }
}

fn check(outcome: io::Result<()>) {
    if let Err(error) = outcome {
        log::error!("the trace in FI_WEFT_TRACE is incomplete: {error}");
    }
}

impl Trace {
    pub fn create(folder: &Path, process: u64, config: &Config) -> Result<Trace> {
        let Config { name, policy, .. } = config;
        make_folder("TRACE", folder)?;
        let file = File::create(folder.join(format!("{:016x}.trace", name.id())))?;
        let mut file = BufWriter::with_capacity(1 << 16, file);
        let (id, place) = (trace_id(name), name.place());
        writeln!(
            file,
            "{TRACE_MAGIC} {TRACE_FORMAT} {process:016x} {id} {place} {policy}"
        )?;
        file.flush()?;
        Ok(Trace {
            file,
            flushed: Instant::ZERO,
            links: HashMap::new(),
        })
    }

    #[cold]
    pub fn record(&mut self, engine: &Engine<impl Transports>, peer: PeerId, len: usize) {
        let Some((to, _)) = engine.identity(peer) else {
            return;
        };
        let find = || first_link(engine, to);
        let link = match engine.link_to(peer) {
            // A peer whose best route has failed ends up there.
            Some(Link::Tcp) => Some(Link::Tcp.label()),
            _ if to.is_unresolved() => *self.links.entry(to.place()).or_insert_with(find),
            _ => find(),
        };
        if let Some(link) = link {
            let time = SystemTime::UNIX_EPOCH
                .elapsed()
                .unwrap_or_default()
                .as_nanos();
            check(writeln!(self.file, "{time} {} {len} {link}", trace_id(to)));
        }
    }

    /// So that a job that is killed loses at most its last seconds.
    pub fn flush_if_stale(&mut self, now: Instant) {
        if now - self.flushed >= Duration::from_secs(1) {
            self.flushed = now;
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        check(self.file.flush());
    }
}
