//! What the simulated device can do, how long it takes, and how it misbehaves.

use std::time::Duration;

use weft_transport::{RING_SLACK, Route};

use crate::routes::{RAILS, SRD};

#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// The ways to connect to any endpoint, best first.
    pub routes: &'static [Route],
    /// The least time that a packet takes.
    pub latency: Duration,
    /// The most that chance adds to a packet's time, and to the time before an endpoint notices it.
    pub jitter: Duration,
    /// The least time that a request, a reply or the news of a close takes.
    pub control_latency: Duration,
    /// If not, a process at its cap holds back its side of a handshake until another connection has closed.
    /// That shows what the engine gains by connecting while its victim drains.
    pub overlap: bool,
    pub ring: u32,
    /// If given, rings start at this size, and two of an endpoint's may grow to `ring`.
    pub small_ring: Option<u32>,
    /// At least as long as the longest frame that will be sent.
    pub slack: usize,
    /// The two ends use one ring per direction, which halves the memory and saves the copy.
    pub shared_rings: bool,
    /// Unacknowledged writes on a verbs route. If not 0, a ring update that finds no receive posted is fatal.
    /// A burst is half as long.
    pub window: u8,
    pub eager: u32,
    /// The longest zero-copy read or write, if the device has them.
    pub max_rma: Option<usize>,
    /// The longest datagram, if the device has them.
    pub datagram: Option<usize>,
    /// How many datagrams wait for an endpoint before further ones are dropped.
    pub datagram_queue: usize,
    /// The chances that a datagram is lost, arrives twice, and is overtaken.
    pub loss: f32,
    pub duplication: f32,
    pub reordering: f32,
    /// The chance that the send queue is full, and that a registration or an accepted connection is not ready yet.
    pub refusal: f32,
    /// The chance that memory cannot be registered.
    pub registration_failure: f32,
}

impl Profile {
    /// Reliable connections, zero-copy transfers and datagrams.
    pub const ROCE: Profile = Profile {
        routes: &[RAILS[0]],
        latency: Duration::from_micros(2),
        jitter: Duration::from_micros(3),
        control_latency: Duration::from_micros(20),
        overlap: true,
        ring: 32 << 10,
        small_ring: None,
        slack: RING_SLACK,
        shared_rings: false,
        window: 8,
        eager: 32 << 10,
        max_rma: Some(16 << 10),
        datagram: Some(4096),
        datagram_queue: 256,
        loss: 0.0,
        duplication: 0.0,
        reordering: 0.0,
        refusal: 0.0,
        registration_failure: 0.0,
    };

    /// No datagrams, and few receives.
    pub const IWARP: Profile = Profile {
        datagram: None,
        window: 4,
        ..Profile::ROCE
    };

    /// Only a stream of bytes.
    pub const SOCKET: Profile = Profile {
        datagram: None,
        max_rma: None,
        window: 0,
        ..Profile::ROCE
    };

    /// As `ROCE`, with small datagrams that are lost, repeated and reordered.
    pub const LOSSY: Profile = Profile {
        datagram: Some(1024),
        loss: 0.05,
        duplication: 0.05,
        reordering: 0.05,
        ..Profile::ROCE
    };

    /// Only datagrams, which overtake each other.
    pub const SRD: Profile = Profile {
        routes: &[SRD],
        jitter: Duration::from_micros(100),
        datagram_queue: 4096,
        ..Profile::ROCE
    };

    /// With rings that hold only frames of up to 120 bytes, so that a large job fits in memory.
    pub const fn compact(self) -> Profile {
        Profile {
            ring: 256,
            slack: 120,
            shared_rings: true,
            max_rma: None,
            ..self
        }
    }
}
