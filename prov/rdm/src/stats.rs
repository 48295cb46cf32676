//! An engine's counters, and the report that carries them to files and tools.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weft_transport::Link;

use crate::wire::Frame;

/// The format of [`Report`]. Fields may be added without changing it.
pub const FORMAT: u32 = 1;

/// Starts the names of the abstract Unix sockets that give live reports.
pub const LIVE_PREFIX: &str = "weft-live-";
/// The first word of a recorded trace. Its format number follows.
pub const TRACE_MAGIC: &str = "weft-trace";
/// The format in which traces are recorded.
pub const TRACE_FORMAT: u64 = 2;
/// A trace's word for verbs with datagrams. Other links go by [`Link::label`]. No word starts with another, so a
/// line that is cut does not read as a whole one.
pub const TRACE_DATAGRAMS: &str = "datagram+verbs";

/// The extension of the file in which an open endpoint's counters are saved. Its last report has `json`.
pub const PARTIAL_EXTENSION: &str = "partial";

macro_rules! counters {
    ($(#[$about:meta])* $name:ident { $(#[doc = $doc:literal] $field:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(default)]
        pub struct $name {
            $(#[doc = $doc] pub $field: u64,)*
        }

        impl $name {
            /// Each counter's name and meaning.
            pub const HELP: &[(&str, &str)] = &[$((stringify!($field), $doc.trim_ascii())),*];

            /// Each counter's name and value.
            pub fn fields(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($field), self.$field)),*]
            }
        }

        impl std::ops::AddAssign for $name {
            fn add_assign(&mut self, other: $name) {
                $(self.$field = self.$field.saturating_add(other.$field);)*
            }
        }
    };
}

counters! {
    /// What one link carried.
    Traffic {
        /// Messages sent.
        messages_sent,
        /// Messages received.
        messages_received,
        /// Payload of messages, writes and replies, counted on the link that took each piece.
        bytes_sent,
        /// Payload received.
        bytes_received,
        /// One-sided writes started.
        writes,
        /// One-sided reads started.
        reads,
        /// Atomic operations started.
        atomics,
        /// Payload that this end moved by zero-copy reads and writes.
        direct_bytes,
        /// Peers' one-sided operations that this end's CPU carried out.
        served,
    }
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn count_sent(&mut self, frame: &Frame, payload: usize) {
        self.bytes_sent += payload as u64;
        match frame {
            Frame::Eager { .. } | Frame::Begin { .. } | Frame::Rts { .. } => {
                self.messages_sent += 1
            }
            Frame::Write { .. } => self.writes += 1,
            Frame::Read { .. } => self.reads += 1,
            Frame::Atomic { .. } => self.atomics += 1,
            _ => {}
        }
    }
}

counters! {
    /// Connections and datagrams.
    Events {
        /// Capped connections that this end asked for. The sum over a job counts each connection once.
        connections_opened,
        /// Capped connections that a peer asked for.
        connections_accepted,
        /// Connections closed to make room for others.
        connections_evicted,
        /// Connections that the link reported as failed.
        connections_broken,
        /// Connections on shm, which do not count against the cap.
        shm_connections,
        /// Operations to a peer that had no connection at the time.
        cache_misses,
        /// Time from needing a connection to having it.
        connecting_ns,
        /// Time from evicting a connection to freeing its slot.
        draining_ns,
        /// Verbs datagrams sent.
        datagrams_sent,
        /// Verbs datagrams received.
        datagrams_received,
        /// Datagrams sent again.
        retransmissions,
        /// Requests and datagrams turned away, as those of another job are.
        strangers,
        /// Times that the operations with a peer have been failed.
        peers_failed,
        /// Times that this end has woken a peer whose CPU it needed.
        wake_ups_sent,
        /// Times that a ring which this end writes has moved to a larger one.
        rings_grown,
        /// Bytes of this end's device memory that its own transfers had the NIC read or write.
        device_direct_bytes,
        /// Those that it copied from another process's by an IPC handle, or that the other copied so.
        device_ipc_bytes,
        /// Those that it copied to or from host memory.
        device_staged_bytes,
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub links: [Traffic; Link::ALL.len()],
    pub events: Events,
}

impl Stats {
    #[inline]
    pub fn on(&mut self, link: Link) -> &mut Traffic {
        &mut self.links[link as usize]
    }

    pub fn by_label(&self) -> BTreeMap<String, Traffic> {
        let entry = |link: &Link| (link.label().into(), self.links[*link as usize]);
        Link::ALL.iter().map(entry).collect()
    }
}

/// One peer, as a report shows it.
#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerLine {
    pub name: String,
    pub bytes_sent: u64,
    /// The link in use, or empty.
    pub link: String,
    /// What is outstanding with the peer, in words, or empty.
    pub waiting: String,
}

/// Everything that one endpoint says about itself.
#[derive(Clone, Debug, Default, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub weft_stats: u32,
    pub name: String,
    pub program: String,
    pub pid: u32,
    pub rank: Option<u32>,
    /// How many ranks were started together with this one.
    pub ranks: Option<u32>,
    /// The scheduler's id of the job.
    pub job: Option<String>,
    pub host: String,
    pub uid: Option<u32>,
    /// When it was made, in seconds since 1970.
    pub time: Option<u64>,
    /// The endpoint had not closed by then, or its process exited with receives posted.
    pub open: bool,
    /// How many RDMA ports the process uses.
    pub rails: Option<usize>,
    /// The cap before the system's limits lowered it.
    pub wanted_conns: usize,
    pub max_conns: usize,
    pub peak_conns: usize,
    pub pinned_bytes: usize,
    pub peak_pinned_bytes: usize,
    pub registrations: u64,
    pub posted_receives: usize,
    pub unexpected_messages: usize,
    pub links: BTreeMap<String, Traffic>,
    #[serde(flatten)]
    pub events: Events,
    pub peers: Vec<PeerLine>,
}
