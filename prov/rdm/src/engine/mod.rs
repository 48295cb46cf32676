//! One endpoint's protocol state.
//!
//! On an open connection, a small message takes the paths in `quick`, and a small one-sided operation those in `short`.
//! Otherwise sending runs `submit` → `emit` → the link, and receiving `carrier` → `frames` → `deliver` or `target`.
//! Frame handlers only queue work; connections open and close between batches of events, in `dial`,
//! `answer` and `slots`.

mod answer;
mod cancel;
mod carrier;
mod close;
mod datagrams;
mod deliver;
mod dial;
mod direct;
mod emit;
mod fail;
mod frames;
mod idle;
mod peers;
mod places;
mod quick;
mod short;
mod slots;
mod state;
mod submit;
mod sweep;
mod target;
mod timers;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet, HashTable};
use parking_lot::Mutex;
use slab::Slab;

pub use self::quick::{Envelope, Quick};
pub use self::submit::QUEUE_LIMIT;
use self::{deliver::Multi, places::Places, state::*, timers::Timer};
use crate::budget::{Budget, Share};
use crate::cache::{Cache, Policy};
use crate::hello::{Hello, JobKey};
use crate::link::{Control, Event, Links, Request, Window};
use crate::matching::{Inbox, Message};
use crate::name::Name;
use crate::op::{Completion, PeerId};
use crate::region::Regions;
use crate::stats::Stats;
use crate::{SECOND, Time};

#[derive(Clone)]
pub struct Config {
    pub name: Name,
    pub key: JobKey,
    pub policy: Policy,
    /// How long dials may go unanswered.
    pub timeout: Time,
    /// Connect while the victim drains. Only experiments turn this off.
    pub overlap: bool,
    /// A busy peer may earn the slot of another endpoint. Only tests turn this off, to keep a peer on datagrams.
    pub takes_others_slots: bool,
    /// Past this many bytes of unexpected messages, senders are asked to announce instead.
    pub unexpected_budget: usize,
    /// Report every remote access, to any region.
    pub count_remote: bool,
    pub budget: Arc<Budget>,
    pub regions: Regions,
    /// Held during each atomic operation, since no CPU instruction covers some. A process's engines share one.
    pub atomics: Arc<Mutex<()>>,
}

impl Config {
    pub fn new(name: Name, budget: Arc<Budget>) -> Config {
        Config {
            name,
            key: JobKey::new(b""),
            policy: Policy::default(),
            timeout: 300 * SECOND,
            overlap: true,
            takes_others_slots: true,
            unexpected_budget: 64 << 20,
            count_remote: false,
            budget,
            regions: Regions::default(),
            atomics: Arc::default(),
        }
    }
}

/// The protocol of one endpoint, over the links `L`.
///
/// Get a [`PeerId`] from [`hold`](Self::hold), then post operations in any order. Call
/// [`progress`](Self::progress) often. Call [`service`](Self::service) when the links have control events,
/// when `wake` has run, and at [`next_deadline`](Self::next_deadline). Any call may add to `completions`.
/// To finish, call [`begin_close`](Self::begin_close) and go on until [`is_closed`](Self::is_closed).
pub struct Engine<L: Links> {
    pub completions: VecDeque<Completion>,
    pub stats: Stats,
    /// Dropped before the pins in `ops` and `lent`, so that no transfer outlives its memory.
    pub links: L,
    config: Config,
    rng: fastrand::Rng,
    events: Vec<Event>,
    timers: BinaryHeap<Reverse<(Time, Timer)>>,
    closing: bool,
    /// Wraps.
    polls: u32,

    peers: Slab<Peer>,
    by_incarnation: HashTable<u32>,
    places: Places,
    /// Peers that have said goodbye.
    leaving: HashSet<PeerId>,
    /// Clients that may live although a dial to them is refused, as behind NAT or a firewall.
    unverified: HashSet<PeerId>,
    /// Peers that have something to send.
    dirty: VecDeque<PeerId>,
    /// Idle peers that keep their [`Work`] for a while.
    resting: VecDeque<PeerId>,
    /// Peers that the caller does not hold, or that are dead. Their records are freed once both are true.
    unwanted: Vec<PeerId>,
    /// The latest incarnations whose records were freed, so that a late datagram cannot revive one.
    forgotten: VecDeque<u64>,
    /// The cache's clock at the last sweep, and when the next is due.
    swept: u64,
    sweep_at: Time,

    conns: Slab<Conn>,
    share: Share,
    cache: Cache,
    /// Peers that wait to be dialled, probed, and reached over an uncapped link.
    dials: VecDeque<PeerId>,
    probes: VecDeque<PeerId>,
    free_dials: VecDeque<PeerId>,
    /// Probes that nothing waits for. The others go first.
    stray_probes: VecDeque<PeerId>,
    requests: VecDeque<(Request, Hello)>,
    /// The earlier stamps of peers whose slots still have to be paid for with a victim.
    newcomers: VecDeque<Option<u64>>,
    /// One of the lists above, or the budget, has changed.
    unsettled: bool,
    slots_timer: Time,
    /// For each kind of stranger, when the next may be logged.
    quiet_until: [Time; 2],

    ops: Slab<Op<L::Pin>>,
    op_serial: u32,
    /// Regions that peers may reach directly, by key.
    lent: HashMap<u64, (L::Pin, Window)>,

    inboxes: Vec<Inbox>,
    claimed: HashMap<u64, Message>,
    multis: Slab<Multi>,
    unexpected_bytes: usize,
    /// Peers that were asked to announce.
    throttled: Vec<PeerId>,
}

impl<L: Links> Engine<L> {
    /// `wake` runs, on any thread, when another engine of the budget leaves this one something to do.
    pub fn new(config: Config, links: L, wake: Box<dyn Fn() + Send>) -> Self {
        let sweep_at = links.now() + sweep::SWEEP;
        Engine {
            completions: VecDeque::new(),
            stats: Stats::default(),
            rng: fastrand::Rng::with_seed(config.name.id()),
            events: Vec::new(),
            timers: [Reverse((sweep_at, Timer::Sweep))].into(),
            closing: false,
            polls: 0,
            peers: Slab::new(),
            by_incarnation: HashTable::new(),
            places: Places::default(),
            leaving: HashSet::new(),
            unverified: HashSet::new(),
            dirty: VecDeque::new(),
            resting: VecDeque::new(),
            unwanted: Vec::new(),
            forgotten: VecDeque::new(),
            swept: 0,
            sweep_at,
            conns: Slab::new(),
            share: Share::new(config.budget.clone(), wake),
            cache: Cache::new(config.policy),
            dials: VecDeque::new(),
            probes: VecDeque::new(),
            free_dials: VecDeque::new(),
            stray_probes: VecDeque::new(),
            requests: VecDeque::new(),
            newcomers: VecDeque::new(),
            unsettled: false,
            quiet_until: [0; 2],
            slots_timer: 0,
            ops: Slab::new(),
            op_serial: 0,
            lent: HashMap::new(),
            inboxes: Vec::new(),
            claimed: HashMap::new(),
            multis: Slab::new(),
            unexpected_bytes: 0,
            throttled: Vec::new(),
            links,
            config,
        }
    }

    pub fn name(&self) -> &Name {
        &self.config.name
    }

    /// Takes in what has arrived and sends what can go. Returns whether anything arrived.
    pub fn progress(&mut self) -> bool {
        let arrived = self.poll_links();
        if self.has_backlog() {
            self.catch_up();
        }
        arrived
    }

    /// The first half of `progress`, for a caller that counts instructions. Returns whether `finish_poll` must follow.
    #[inline(always)]
    pub fn start_poll(&mut self) -> bool {
        self.collect_events() || self.has_backlog()
    }

    /// The second half. `take` is offered the completions of small messages, in order, and those that it declines
    /// are queued. Returns false if those were all that happened.
    #[inline(always)]
    pub fn finish_poll(&mut self, take: impl FnMut(&Completion) -> bool) -> bool {
        let more = self.handle_events(take);
        if self.has_backlog() {
            self.catch_up();
            return true;
        }
        more || !self.completions.is_empty()
    }

    /// Whether `progress` has something to try even if nothing arrives.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.dirty.is_empty() || self.unsettled
    }

    /// Returns whether there are any.
    #[inline(always)]
    fn collect_events(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        self.links.poll(&mut self.events);
        !self.events.is_empty()
    }

    fn poll_links(&mut self) -> bool {
        let arrived = self.collect_events();
        self.handle_events(|_| false);
        arrived
    }

    /// Returns whether any needed the general code.
    #[inline(always)]
    fn handle_events(&mut self, mut take: impl FnMut(&Completion) -> bool) -> bool {
        let (mut index, mut general) = (0, false);
        while let Some(&event) = self.events.get(index) {
            let handled = match event {
                Event::Note(conn, note) => self.hear_quickly(conn, note, &mut take),
                Event::Transferred(conn) => self.land_short(conn, &mut take),
                _ => false,
            };
            if !handled {
                self.handle_event(index);
                general = true;
            }
            index += 1;
        }
        self.events.clear();
        general
    }

    #[inline(never)]
    fn handle_event(&mut self, index: usize) {
        match self.events[index] {
            Event::Note(conn, note) => self.on_note(conn, note),
            Event::Transferred(conn) => self.on_transferred(conn),
            Event::Broken(conn) => self.on_broken(conn),
            Event::Datagram(bytes) => self.on_datagram(bytes.view()),
        }
    }

    #[inline(never)]
    fn catch_up(&mut self) {
        for _ in 0..self.dirty.len() {
            let Some(id) = self.dirty.pop_front() else {
                break;
            };
            self.peer_mut(id).dirty = false;
            self.pump(id);
        }
        if self.unsettled {
            self.settle_slots();
        }
    }

    /// Handles control events and timers, then does what `progress` does.
    /// Returns true if a flood has left control events for another call.
    pub fn service(&mut self) -> bool {
        let mut allowance = 256;
        while allowance > 0
            && let Some(control) = self.links.control()
        {
            allowance -= 1;
            match control {
                Control::Request(request, greeting) => self.on_request(request, &greeting),
                Control::Accepted(conn, answer, rings) => {
                    self.on_answer(conn, &answer, Some(rings))
                }
                Control::Rejected(conn, answer) => self.on_answer(conn, &answer, None),
                Control::Failed(conn, failure) => self.on_dial_failed(conn, failure),
                Control::Closed(conn) => self.on_closed(conn),
            }
        }
        // An answer that is already here must not count as a timeout.
        self.poll_links();
        self.run_timers();
        self.unsettled = true;
        self.catch_up();
        allowance == 0
    }
}

impl<L: Links> Drop for Engine<L> {
    fn drop(&mut self) {
        for (id, conn) in &self.conns {
            self.links.close(id as u32, conn.route.kind);
            if conn.route.kind.is_capped() {
                self.share.change(conn.slot(), None);
            }
        }
    }
}
