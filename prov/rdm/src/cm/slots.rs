//! The slots that connections hold: taking one, who has earned one, and evicting to pay for them.

use std::collections::VecDeque;
use std::time::Duration;

use log::Level;
use weft_transport::{Capabilities, ConnId, Instant, Route, Transports};

use super::eviction::{Evictor, Policy};
use super::quota::{QuotaHandle, SlotUse};
use crate::context::Context;
use crate::keys::{PeerId, SideTable};
use crate::schedule::Timer;
use crate::stream::Phase;

/// How long a new connection that has work is safe from eviction.
const QUANTUM: Duration = Duration::from_millis(10);
/// After this long a drain gives up on the peer and closes alone.
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// With datagrams: the traffic score that earns a free slot, about eight empty messages.
const MIN_SCORE: u64 = 512;
/// With datagrams: how many times the victim's score a peer needs to take its slot.
const MARGIN: u64 = 2;
/// With datagrams: how many of the endpoint's messages a connection outlasts, however little it is used.
const TENURE: u64 = 256;

/// How many probes that need no slot may be under way. Each may take a descriptor for a moment.
const MAX_LIGHT_PROBES: usize = 128;

/// What stands between a peer that datagrams reach and a connection.
#[derive(Clone, Copy, Debug)]
enum Rival {
    /// A slot is free.
    None,
    /// Peers that need a connection wait for one.
    Line,
    /// The least recently used connection, which opened `age` messages ago.
    Victim { score: u64, age: u64 },
    /// Other endpoints hold all the slots.
    Others,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Admission {
    No,
    Yes,
    /// Only with the slot of another endpoint.
    IfOutbidding,
}

impl Admission {
    fn of(score: u64, rival: impl FnOnce() -> Rival) -> Admission {
        if score < MIN_SCORE {
            return Admission::No;
        }
        match rival() {
            Rival::None => Admission::Yes,
            Rival::Line => Admission::No,
            Rival::Victim { score: theirs, age } if age >= TENURE && score / MARGIN > theirs => {
                Admission::Yes
            }
            Rival::Victim { .. } | Rival::Others => Admission::IfOutbidding,
        }
    }
}

/// A connection's present phase.
#[derive(Default)]
struct Tenure {
    /// `None` if the connection counts against no cap.
    slot: Option<SlotUse>,
    is_light_probe: bool,
    since: Instant,
    /// [`Usage::clock`](crate::stream::Usage::clock) at that time.
    since_message: u64,
    deadline: Option<Instant>,
}

pub struct Slots {
    quota: QuotaHandle,
    evictor: Evictor,
    takes_others_slots: bool,
    tenures: SideTable<ConnId, Tenure>,
    light_probes: usize,
    /// Slots of closed connections whose queue pairs are still being set up. They count as draining.
    orphans: usize,
    /// The earlier uses of peers whose slots still have to be paid for with a victim.
    newcomers: VecDeque<Option<u64>>,
    /// Peers whose connections have been evicted, and should say so at once.
    evicted: VecDeque<PeerId>,
    timer: Instant,
}

impl Slots {
    pub fn new(quota: QuotaHandle, policy: Policy, takes_others_slots: bool) -> Slots {
        Slots {
            quota,
            evictor: Evictor::new(policy),
            takes_others_slots,
            tenures: SideTable::default(),
            light_probes: 0,
            orphans: 0,
            newcomers: VecDeque::new(),
            evicted: VecDeque::new(),
            timer: Instant::ZERO,
        }
    }

    pub fn quota(&self) -> &QuotaHandle {
        &self.quota
    }

    /// Takes a slot, or joins the line for one. `last_used` is for the choice of a victim.
    pub(super) fn take<T: Transports>(
        &mut self,
        cx: &Context<T>,
        purpose: SlotUse,
        last_used: Option<u64>,
    ) -> bool {
        let needs_victim = purpose != SlotUse::Probing && self.quota.free() == 0;
        if needs_victim {
            // An endpoint that has just become busy must not look cheaper than one that is still idle.
            self.quota
                .raise_price(cx.streams.usage().recent_messages() / (self.quota.open() as u64 + 1));
        }
        let taken = self.quota.take(purpose);
        if taken && needs_victim {
            self.newcomers.push_back(last_used);
        }
        taken
    }

    pub(super) fn has_room_for_light_probe(&self) -> bool {
        self.light_probes < MAX_LIGHT_PROBES
    }

    /// Keeps room for only as many connections as the streams have room for.
    pub(super) fn shrink(&mut self, capacity: usize) {
        self.tenures.truncate(capacity);
    }

    /// Makes a connection, which has `patience` to be set up. If its route needs a slot, one has been taken.
    pub(super) fn add_conn<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        route: Route,
        phase: Phase,
        patience: Duration,
    ) -> ConnId {
        let (conn, since) = (cx.streams.add_conn(peer, route, phase), cx.now());
        let is_light_probe = phase == Phase::Probing && route.has(Capabilities::LIGHT_PROBES);
        self.light_probes += usize::from(is_light_probe);
        self.tenures[conn] = Tenure {
            since,
            is_light_probe,
            ..Tenure::default()
        };
        // Without a cap the transport itself shows that the peer lives, and waiting holds no slot.
        if route.is_capped() {
            self.tenures[conn].slot = match phase {
                Phase::Probing if is_light_probe => None,
                Phase::Probing => Some(SlotUse::Probing),
                Phase::Accepted => Some(SlotUse::Accepting),
                _ => Some(SlotUse::Connecting),
            };
            self.set_deadline(cx, conn, since + patience);
        }
        conn
    }

    pub(super) fn since(&self, conn: ConnId) -> Instant {
        self.tenures[conn].since
    }

    pub(super) fn is_overdue(&self, conn: ConnId, now: Instant) -> bool {
        self.tenures[conn].deadline.is_some_and(|at| at <= now)
    }

    pub(super) fn set_deadline<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        conn: ConnId,
        deadline: Instant,
    ) {
        self.tenures[conn].deadline = Some(deadline);
        cx.schedule.set_timer(deadline, Timer::Conn(conn));
    }

    /// The connection enters a new phase, or with `None` is gone.
    pub(super) fn change<T: Transports>(
        &mut self,
        cx: &mut Context<T>,
        conn: ConnId,
        to: Option<SlotUse>,
    ) {
        let Tenure {
            slot,
            since,
            is_light_probe,
            ..
        } = self.tenures[conn];
        if is_light_probe {
            self.light_probes -= 1;
            cx.schedule.push_slots();
        }
        let (now, since_message) = (cx.now(), cx.streams.usage().clock());
        self.tenures[conn] = Tenure {
            slot: slot.and(to),
            is_light_probe: false,
            since: now,
            since_message,
            deadline: None,
        };
        let Some(from) = slot else { return };
        match from {
            SlotUse::Open => self.evictor.remove(conn),
            SlotUse::Draining => cx.stats.events.draining_ns += (now - since).as_nanos() as u64,
            _ if to == Some(SlotUse::Open) => self.evictor.insert(conn),
            _ => {}
        }
        if to.is_none() && self.orphans < cx.transports.orphans() {
            self.orphans += 1;
            self.quota.change(from, Some(SlotUse::Draining));
        } else {
            self.quota.change(from, to);
        }
        cx.schedule.push_slots();
    }

    /// Frees the slots of orphans, but for those that are `left`.
    pub(super) fn free_orphans(&mut self, left: usize) {
        while self.orphans > left {
            self.orphans -= 1;
            self.quota.change(SlotUse::Draining, None);
        }
    }

    /// Stops writing to an open connection, which closes once both ends have consumed what is in the rings.
    pub(super) fn drain<T: Transports>(&mut self, cx: &mut Context<T>, conn: ConnId) {
        self.change(cx, conn, Some(SlotUse::Draining));
        cx.streams.drain(conn);
        cx.schedule.push(cx.streams[conn].peer);
        self.set_deadline(cx, conn, self.since(conn) + DRAIN_TIME);
    }

    pub(super) fn evict_excess<T: Transports>(&mut self, cx: &mut Context<T>) {
        while self.quota.must_evict() {
            if !self.evict_one(cx, self.newcomers.front().copied().flatten()) {
                return;
            }
            self.newcomers.pop_front();
        }
        self.newcomers.clear();
    }

    /// Returns false, and sets a timer, if every connection is still in its quantum.
    fn evict_one<T: Transports>(&mut self, cx: &mut Context<T>, newcomer: Option<u64>) -> bool {
        let now = cx.now();
        let last_used = |id: ConnId| {
            let conn = &cx.streams[id];
            let stream = &cx.streams[conn.peer];
            let has_had_its_turn = conn.has_heard_open() && !stream.is_busy();
            (has_had_its_turn || now - self.tenures[id].since >= QUANTUM)
                .then_some(stream.usage.last_used)
        };
        let Some(victim) = self.evictor.victim(cx.streams.usage(), newcomer, last_used) else {
            if self.timer <= now {
                self.timer = now + QUANTUM / 8;
                cx.schedule.set_timer(self.timer, Timer::Slots);
            }
            return false;
        };
        cx.stats.events.connections_evicted += 1;
        self.drain(cx, victim);
        self.quota.raise_price(self.price(cx));
        self.evicted.push_back(cx.streams[victim].peer);
        true
    }

    pub(super) fn pop_evicted(&mut self) -> Option<PeerId> {
        self.evicted.pop_front()
    }

    /// What losing a slot would cost this endpoint: nothing if a connection has been idle for all of this keep-alive
    /// period, and otherwise its messages for each connection.
    fn price<T: Transports>(&self, cx: &Context<T>) -> u64 {
        let usage = cx.streams.usage();
        let oldest = usage.lru.first_few().next();
        let oldest = oldest.map(|conn| &cx.streams[cx.streams[conn].peer]);
        if oldest.is_some_and(|stream| !usage.is_recent(&stream.usage) && !stream.is_busy()) {
            return 0;
        }
        let open = self.quota.open().max(1) as u64;
        usage.recent_messages().div_ceil(open)
    }

    /// Tells the process's other endpoints what our slots are worth, and lets a lowered cap rise.
    pub(super) fn review<T: Transports>(&self, cx: &Context<T>) {
        self.quota.set_price(self.price(cx));
        self.quota.quota().recover(cx.now());
    }

    /// The system refused a connection's resources. If giving up others can help, lowers the cap to do so.
    pub(super) fn make_room<T: Transports>(&mut self, cx: &mut Context<T>) -> bool {
        let (open, quota) = (self.quota.used(SlotUse::Open), self.quota.quota());
        let cap = quota.cap();
        if open > 0 && open.saturating_sub(1).max(1) < cap {
            let first = quota.lower(open - 1, cx.now());
            let level = if first { Level::Error } else { Level::Warn };
            log::log!(
                level,
                "lowering the connection cap from {cap} to {} for now: the system refused the descriptors, queue pair \
                 or locked memory for another; raise ulimit -n and ulimit -l",
                quota.cap()
            );
        } else if open > 0 && self.evict_one(cx, None) {
            // Its turn in the schedule is soon enough, and its record may be freed before the next round.
            self.evicted.pop_back();
        }
        open + self.quota.used(SlotUse::Draining) + self.quota.used(SlotUse::Accepting) > 0
    }

    /// Whether a peer that datagrams reach has earned a connection at this end, while `waiting` others need one.
    pub(super) fn admits<T: Transports>(
        &self,
        cx: &Context<T>,
        peer: PeerId,
        waiting: usize,
    ) -> bool {
        let usage = cx.streams.usage();
        let score = |peer: PeerId| usage.score(&cx.streams[peer].usage);
        let rival = || match usage.lru.first_few().next() {
            _ if self.quota.free() > waiting => Rival::None,
            _ if waiting > 0 || !self.newcomers.is_empty() => Rival::Line,
            Some(conn) => Rival::Victim {
                score: score(cx.streams[conn].peer),
                age: usage.clock() - self.tenures[conn].since_message,
            },
            None => Rival::Others,
        };
        match Admission::of(score(peer), rival) {
            Admission::IfOutbidding => {
                self.takes_others_slots && self.quota.outbids(usage.recent_messages() / MARGIN)
            }
            admission => admission == Admission::Yes,
        }
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.free_orphans(0);
        for slot in self.tenures.values().filter_map(|tenure| tenure.slot) {
            self.quota.change(slot, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_earns_a_free_slot_by_its_traffic_and_a_taken_one_by_a_margin() {
        let victim = |score, age| Rival::Victim { score, age };
        for (score, rival, expected) in [
            (511, Rival::None, Admission::No),
            (512, Rival::None, Admission::Yes),
            (1 << 30, Rival::Line, Admission::No),
            (1002, victim(500, 256), Admission::Yes),
            (1000, victim(500, 256), Admission::IfOutbidding),
            (1 << 30, victim(0, 255), Admission::IfOutbidding),
            (512, Rival::Others, Admission::IfOutbidding),
        ] {
            assert_eq!(
                Admission::of(score, || rival),
                expected,
                "{score} against {rival:?}"
            );
        }
    }
}
