//! One side of one experiment between two processes: what it is told, and what comes of it.
//!
//! A [`Trial`] comes from the network, so it has no text. Each variable that it sets is chosen here.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use weft_rdm::stats::{Events, Report, Traffic};
use weft_settings::Transport;

use super::survey::Rail;
use crate::fabric::RemoteBuffer;

pub const RXM: &std::ffi::CStr = c"verbs;ofi_rxm";

/// What holds for every experiment of a run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Options {
    pub quick: bool,
    pub memory: crate::buffer::Place,
    /// Seconds for which nothing may complete.
    pub patience: u16,
}

impl Options {
    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.patience.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Each rail and tcp, between each host and up to three others
    Reach,
    /// Checked messages, writes, reads and atomics on each carrier
    Data,
    /// Checked messages to more peers than the cap allows
    Evict,
    /// Checked transfers while queue pairs are broken
    Break,
    /// A peer is killed in mid-transfer
    Kill,
    /// Latency, rate and bandwidth by size, and pinned memory
    Speed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Carrier {
    /// Whatever a job would get.
    Any,
    Shm,
    Tcp,
    /// Connections and datagrams, as the settings have it.
    Verbs,
    Connections,
    /// Connections, on which senders write long messages.
    Writes,
    Datagrams,
    /// Not weft, but the provider that it is compared with.
    Rxm,
}

impl Carrier {
    pub fn link(self) -> Option<Transport> {
        match self {
            Carrier::Any => None,
            Carrier::Shm => Some(Transport::Shm),
            Carrier::Tcp => Some(Transport::Tcp),
            _ => Some(Transport::Verbs),
        }
    }

    pub fn label(self) -> &'static str {
        match self {
            Carrier::Any => "a job's own choice",
            Carrier::Shm => "shm",
            Carrier::Tcp => "tcp",
            Carrier::Verbs => "verbs",
            Carrier::Connections => "verbs connections",
            Carrier::Writes => "verbs rendezvous by write",
            Carrier::Datagrams => "verbs datagrams",
            Carrier::Rxm => "verbs;ofi_rxm",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// It measures, evicts and survives.
    Near,
    Far,
}

impl Side {
    pub const BOTH: [Side; 2] = [Side::Near, Side::Far];

    pub fn other(self) -> Side {
        Side::BOTH[1 - self as usize]
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Trial {
    pub kind: Kind,
    pub carrier: Carrier,
    /// A place among this host's rails. Without one, all are used.
    pub rail: Option<usize>,
    pub side: Side,
    pub options: Options,
}

impl Trial {
    /// How long nothing may complete. A death may show only once a card's retries have run out.
    pub fn patience(&self) -> Duration {
        self.options.patience() * if self.kind == Kind::Kill { 3 } else { 1 }
    }

    pub fn endpoints(&self) -> usize {
        match (self.kind, self.carrier, self.side) {
            (Kind::Evict, _, Side::Far) => 6,
            // The first takes the only slot, which leaves datagrams to the second.
            (_, Carrier::Datagrams, _) => 2,
            _ => 1,
        }
    }

    /// The variables that confine a process to this experiment.
    pub fn variables(&self, rail: Option<&Rail>) -> Vec<(&'static str, String)> {
        let mut all = Vec::new();
        let mut set = |name, value: &str| all.push((name, value.to_owned()));
        if self.carrier == Carrier::Rxm {
            set("FI_PROVIDER", &RXM.to_string_lossy());
            // rxm sizes its queues for a large job otherwise, which not every device allows.
            set("FI_UNIVERSE_SIZE", "16");
            if let Some(rail) = rail {
                set("FI_VERBS_DEVICE_NAME", &rail.device);
            }
            if let Some(interface) = rail.and_then(|rail| rail.interface.as_ref()) {
                set("FI_VERBS_IFACE", interface);
            }
            return all;
        }
        set("FI_PROVIDER", "weft");
        set("FI_WEFT_STATS", "yes");
        set("FI_WEFT_TIMEOUT", &self.patience().as_secs().to_string());
        if let Some(link) = self.carrier.link() {
            set("FI_WEFT_LINKS", link.label());
        }
        if let Some(rail) = rail {
            set("FI_WEFT_DEVICES", &rail.name());
        }
        let imitated = std::env::var("FI_WEFT_IMITATE").unwrap_or_default();
        match self.carrier {
            Carrier::Connections => {
                set("FI_WEFT_DATAGRAMS", "no");
                if self.kind == Kind::Data {
                    set("FI_WEFT_RENDEZVOUS", "read");
                }
            }
            Carrier::Writes => {
                set("FI_WEFT_DATAGRAMS", "no");
                set("FI_WEFT_RENDEZVOUS", "write");
            }
            Carrier::Datagrams => {
                set("FI_WEFT_MAX_CONNS", "1");
                set("FI_WEFT_IMITATE", &format!("{imitated},busy"));
            }
            _ => {}
        }
        match (self.kind, self.side) {
            (Kind::Evict, Side::Near) => set("FI_WEFT_MAX_CONNS", "1"),
            (Kind::Evict, Side::Far) => set("FI_WEFT_MAX_CONNS", "8"),
            (Kind::Break, _) => set("FI_WEFT_IMITATE", &format!("{imitated},faults:40")),
            _ => {}
        }
        all
    }
}

/// How to reach one endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    pub name: Vec<u8>,
    pub region: RemoteBuffer,
}

/// When both sides fail, the earlier of these is taken for the cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    HostLost,
    CannotOpen,
    WrongData,
    Crashed,
    Refused,
    NoMemory,
    /// Nothing has ever arrived.
    Unreachable,
    /// The first message has arrived, and no long one has.
    LongMessagesLost,
    Stalled,
    TransferFailed,
    /// The counters do not show what the experiment was meant to do.
    Unproven,
    /// It ran past its deadline, or the other side had failed.
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub symptom: Symptom,
    pub detail: String,
}

impl Fault {
    pub fn new(symptom: Symptom, detail: impl Into<String>) -> Fault {
        let detail = detail.into();
        Fault { symptom, detail }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.detail)
    }
}

impl std::error::Error for Fault {}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Point {
    pub bytes: usize,
    /// Half of the median round trip.
    pub latency_us: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
}

/// What a side has seen for itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measured {
    /// Bytes that arrived and were compared with what was sent.
    pub checked_bytes: u64,
    pub points: Vec<Point>,
    /// The most that the kernel was seen to count as pinned.
    pub pinned_bytes: u64,
    pub death: Option<Death>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Death {
    pub noticed_after_seconds: f64,
    /// Nothing but `FI_WEFT_TIMEOUT` showed it.
    pub by_timeout: bool,
}

/// The plugin's reports, summed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub links: BTreeMap<String, Traffic>,
    pub events: Events,
    pub peak_pinned_bytes: usize,
}

impl Counters {
    pub fn add(&mut self, other: &Counters) {
        for (link, traffic) in &other.links {
            *self.links.entry(link.clone()).or_default() += *traffic;
        }
        self.events += other.events;
        self.peak_pinned_bytes = self.peak_pinned_bytes.max(other.peak_pinned_bytes);
    }
}

impl From<Report> for Counters {
    fn from(report: Report) -> Counters {
        Counters {
            links: report.links,
            events: report.events,
            peak_pinned_bytes: report.peak_pinned_bytes,
        }
    }
}

pub type Outcome = Result<(Measured, Counters), Fault>;
