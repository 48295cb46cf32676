//! What an endpoint is made of.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use weft_transport::{Event, Instant, Name, RemoteAccess, Transports};

use crate::cm::{ConnectionManager, Policy, Quota, QuotaHandle, Slots};
use crate::context::{Admit, Context, DeviceWays, Rendezvous};
use crate::matching::{Account, Budget, Matcher};
use crate::op::Completion;
use crate::ops::{Operations, Responder};
use crate::peers::Addresses;
use crate::region::Regions;
use crate::staging::Staging;
use crate::stats::Stats;
use crate::wire::JobKey;
use crate::wire::datagram::Front;

#[derive(Clone)]
pub struct Config {
    pub name: Name,

    pub key: JobKey,
    pub admission: Admit,
    pub rendezvous: Rendezvous,
    pub device_ways: DeviceWays,
    pub staging: Staging,
    pub policy: Policy,
    /// How long connection requests may have no reply.
    pub timeout: Duration,
    /// A busy peer may earn the slot of another endpoint. Only tests turn this off, to keep a peer on datagrams.
    pub takes_others_slots: bool,
    /// Past this many bytes of unexpected messages, senders are asked to use rendezvous.
    pub unexpected_limit: usize,
    pub budget: Arc<Budget>,
    pub quota: Arc<Quota>,
    pub regions: Regions,
    /// Held for each element of an atomic operation that no CPU instruction covers. A process's engines share one.
    pub atomics: Arc<Mutex<()>>,
}

impl Config {
    pub fn new(name: Name, quota: Arc<Quota>) -> Config {
        Config {
            name,
            key: JobKey::new(b""),
            admission: Admit::default(),
            rendezvous: Rendezvous::default(),
            device_ways: DeviceWays::PEER_TO_PEER,
            staging: Staging::new(0),
            policy: Policy::default(),
            timeout: Duration::from_secs(300),
            takes_others_slots: true,
            unexpected_limit: 64 << 20,
            budget: Budget::new(1 << 30),
            quota,
            regions: Regions::default(),
            atomics: Arc::default(),
        }
    }
}

/// On whose behalf an engine runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poller {
    Application,
    /// The application is busy elsewhere.
    Background,
}

/// The protocol of one endpoint, over the transports `T`.
///
/// Get a [`PeerId`](crate::PeerId) from [`hold`](Self::hold), then post operations in any order. Call
/// [`progress`](Self::progress) often. Call [`service`](Self::service) when the transports have connection events,
/// when `wake` has run, and at [`next_deadline`](Self::next_deadline). Call [`ask`](Self::ask) every few polls, or at
/// [`next_ask`](Self::next_ask). Any call may add to
/// [`completions`](Self::completions). To finish, call [`begin_close`](Self::begin_close) and go on until
/// [`poll_closed`](Self::poll_closed).
pub struct Engine<T: Transports> {
    /// Its transports are dropped before the registrations in `ops`, so that no transfer outlives its memory.
    pub(super) cx: Context<T>,
    pub(super) ops: Operations<T>,
    pub(super) cm: ConnectionManager<T>,
    /// Empty between calls.
    pub(super) events: Vec<Event>,
    /// Reused, so that only the fields that change are written.
    pub(super) front: Front,
    /// Wraps.
    pub(super) polls: u32,
    pub(super) poller: Poller,
    /// A peer's turn has posted its last transfers to a transport that copies with this CPU, at its next poll.
    pub(super) has_due_copies: bool,
    pub(super) has_posted_rma: bool,
}

impl<T: Transports> Engine<T> {
    /// `wake` runs, on any thread, when another engine of the quota leaves this one something to do.
    pub fn new(config: Config, transports: T, wake: Box<dyn Fn() + Send>) -> Self {
        let now = transports.now();
        let mut cx = Context {
            transports,
            name: config.name,
            shards: Vec::new(),
            key: config.key,
            admission: config.admission,
            rendezvous: config.rendezvous,
            device_ways: config.device_ways,
            staging: config.staging,
            closing: false,
            rng: fastrand::Rng::with_seed(config.name.id()),
            stats: Default::default(),
            completions: Default::default(),
            schedule: Default::default(),
            waits: Default::default(),
            peers: Default::default(),
            ways: Default::default(),
            addresses: Addresses::new(&config.name),
            streams: Default::default(),
            matcher: Matcher::new(Account::new(config.budget, config.unexpected_limit)),
        };
        let quota = QuotaHandle::new(config.quota, wake);
        let slots = Slots::new(quota, config.policy, config.takes_others_slots);
        let mut cm = ConnectionManager::new(slots, config.timeout);
        cm.start_period(&mut cx, now);
        let ops = Operations::new(Responder::new(config.regions, config.atomics));
        Engine {
            cx,
            ops,
            cm,
            events: Vec::new(),
            front: Front::new(&config.name),
            polls: 0,
            poller: Poller::Application,
            has_due_copies: false,
            has_posted_rma: false,
        }
    }

    pub fn name(&self) -> &Name {
        &self.cx.name
    }

    pub fn stats(&self) -> &Stats {
        &self.cx.stats
    }

    pub fn transports(&self) -> &T {
        &self.cx.transports
    }

    /// # Safety
    /// The caller must not close a connection or poll, since the engine holds their memory.
    #[inline]
    pub unsafe fn transports_mut(&mut self) -> &mut T {
        &mut self.cx.transports
    }

    /// The completions that no sink has taken, oldest first.
    pub fn completions(&self) -> &VecDeque<Completion> {
        &self.cx.completions
    }

    #[inline]
    pub fn completions_mut(&mut self) -> &mut VecDeque<Completion> {
        &mut self.cx.completions
    }

    /// Whether [`progress`](Self::progress) has something to try even if nothing arrives.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.cx.schedule.has_backlog()
    }

    /// Whether that backlog waits for a copy, which takes microseconds.
    pub fn is_copying(&self) -> bool {
        self.ops.is_copying
    }

    /// When [`service`](Self::service) is next due.
    #[inline]
    pub fn next_deadline(&self) -> Instant {
        self.cx.schedule.next_deadline()
    }

    /// How often it has polled. It wraps.
    #[inline]
    pub fn polls(&self) -> u32 {
        self.polls
    }

    pub fn set_poller(&mut self, poller: Poller) {
        self.poller = poller;
    }

    /// From now on, reports every remote access of these kinds to any region.
    pub fn count_remote(&mut self, access: RemoteAccess) {
        self.ops.responder.count(&mut self.cx, access);
    }

    /// Has it tell the names of its endpoint's shards to peers that ask.
    pub fn answer_for(&mut self, shards: &[Name]) {
        let others = shards
            .iter()
            .filter(|shard| shard.id() != self.cx.name.id());
        self.cx.shards = others.copied().collect();
    }

    /// From now on, a write takes effect before any later read, write, atomic operation or message to its peer.
    pub fn order_after_writes(&mut self) {
        self.ops.order_after_writes();
    }
}

impl<T: Transports> Drop for Engine<T> {
    fn drop(&mut self) {
        for conn in self.cx.streams.conns() {
            self.cx.transports.close(conn.id);
        }
    }
}
