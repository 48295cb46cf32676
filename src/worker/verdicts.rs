//! Saying on standard error why operations with a peer fail. MPI libraries report an error entry badly or not at all.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::PerProcess;
use weft_rdm::{Engine, Error, PeerId};
use weft_transport::{Name, Transports};

use super::identity::own_host;

/// The most lines from one process. When a host fails, every rank of the job has the same to say about each of its.
const MAX_LINES: usize = 8;
/// How long the endpoint waits for the name of the peer's host.
const LOOKUP_TIME: Duration = Duration::from_millis(250);

/// A resolver that has kept the domain waiting once is not asked again.
fn host_name(ip: IpAddr) -> Option<String> {
    static SLOW: AtomicBool = AtomicBool::new(false);
    if SLOW.load(Relaxed) {
        return None;
    }
    let start = Instant::now();
    let name = weft_os::host_name(ip, LOOKUP_TIME);
    SLOW.store(start.elapsed() >= LOOKUP_TIME, Relaxed);
    name
}

/// Prints each cause once for each peer, and nothing about a peer that has closed its endpoint.
#[cold]
pub fn explain(engine: &Engine<impl Transports>, peer: PeerId, error: Error) {
    static SAID: PerProcess<Mutex<Vec<(Name, Error)>>> = PerProcess::new();
    let Some((name, _)) = engine.identity(peer) else {
        return;
    };
    let mut said = SAID.get(Mutex::default).lock();
    if engine.has_said_goodbye(peer) || said.len() == MAX_LINES || said.contains(&(*name, error)) {
        return;
    }
    said.push((*name, error));
    let last = match said.len() {
        MAX_LINES => " (FI_LOG_LEVEL=warn shows further failures)",
        _ => "",
    };
    drop(said);

    let ip = name.target().ip();
    let may_be_local = name.is_unresolved() || name.host == engine.name().host;
    let host = if may_be_local && weft_os::is_own_address(ip) {
        own_host()
    } else {
        host_name(ip).unwrap_or_else(|| ip.to_string())
    };
    log::error!("operations with {name} on {host} failed: {error}{last}");
}
