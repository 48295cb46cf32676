//! The domain's thread. It answers peers and runs timers, and moves data only while the application does not.
//!
//! While the application polls a node, that node's links raise no interrupts, and the thread looks in every few
//! milliseconds. Once a whole tick passes with no poll, the thread arms the links and sleeps on them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use weft_os::{Bell, Interest, Poller};
use weft_rdm::{MILLISECOND, SECOND, Time};

use super::reports::Monitor;
use super::{Domain, NO_NODE, State};
use crate::error::Result;

const KICK: u64 = u64::MAX;
const MONITOR: u64 = u64::MAX - 1;
/// The tick doubles from the first to the second while the application keeps polling.
const TICKS: (Time, Time) = (MILLISECOND, 16 * MILLISECOND);
/// How many polls the thread makes on one node before it lets the application in.
const BURST: usize = 64;

pub struct Signals {
    /// Has each node's descriptors under the node's index.
    pub poller: Poller,
    kick: Bell,
    budget_changed: AtomicBool,
    stop: AtomicBool,
    /// A futex that changes whenever something completes while threads are blocked.
    pub news: AtomicU32,
}

impl Signals {
    pub fn new() -> io::Result<Signals> {
        let (poller, kick) = (Poller::new()?, Bell::new()?);
        poller.add(&kick, KICK, Interest::IN | Interest::ET)?;
        Ok(Signals {
            poller,
            kick,
            budget_changed: false.into(),
            stop: false.into(),
            news: 0.into(),
        })
    }

    pub fn wake_for_budget(&self) {
        if !self.budget_changed.swap(true, SeqCst) {
            self.kick.ring();
        }
    }
}

impl Domain {
    pub(super) fn start(self: &Arc<Self>) -> Result {
        let mut thread = self.thread.lock();
        if thread.is_none() {
            let domain = self.clone();
            *thread = Some(weft_os::spawn("weft", move || domain.serve())?);
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.signals.stop.store(true, SeqCst);
        self.signals.kick.ring();
        self.thread.lock().take().map(|thread| thread.join());
    }

    fn serve(&self) {
        let signals = &self.signals;
        let monitor = Monitor::open().filter(|monitor| {
            signals
                .poller
                .add(monitor, MONITOR, Interest::IN | Interest::ET)
                .is_ok()
        });
        let (mut plan, mut keys) = (Plan::default(), Vec::new());
        while !signals.stop.load(SeqCst) {
            let mut now = weft_os::now();
            keys.extend(
                signals
                    .poller
                    .ready::<64>(plan.next_look().saturating_sub(now)),
            );
            now = weft_os::now();
            if keys.is_empty() && now < plan.visit_at && plan.skips_visit(now) {
                continue;
            }
            let Some(mut state) = self.state.intrude(Duration::from_secs(1)) else {
                continue;
            };
            let everything = signals.budget_changed.swap(false, SeqCst);
            let visit = |state: &mut State| {
                state.current = NO_NODE;
                for (index, node) in &mut state.nodes {
                    node.signalled |= everything || keys.contains(&(index as u64));
                }
                state.tend(&mut plan);
                keys.contains(&MONITOR).then(|| state.reports())
            };
            let reports =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| state.shielded(visit)))
                    .unwrap_or_default();
            drop(state);
            keys.clear();
            monitor
                .iter()
                .zip(reports)
                .for_each(|(monitor, reports)| monitor.answer(&reports));
        }
    }
}

/// What the thread does next if no descriptor wakes it.
#[derive(Default)]
struct Plan {
    /// When an engine has something due.
    visit_at: Time,
    /// The `polled` flags of the nodes that the application drives.
    driven: Vec<Arc<AtomicBool>>,
    /// When each of them must have been polled again, and how long it had for that.
    tick_at: Time,
    tick: Time,
}

impl Plan {
    fn next_look(&self) -> Time {
        if self.driven.is_empty() {
            self.visit_at
        } else {
            self.visit_at.min(self.tick_at)
        }
    }

    /// Starts the next tick if the application has kept polling.
    fn skips_visit(&mut self, now: Time) -> bool {
        let polling = now >= self.tick_at && self.driven.iter().all(|polled| polled.load(Relaxed));
        if polling {
            self.start_tick(now);
        }
        polling || now < self.tick_at
    }

    fn start_tick(&mut self, now: Time) {
        self.driven
            .iter()
            .for_each(|polled| polled.store(false, Relaxed));
        self.tick = if self.driven.is_empty() {
            TICKS.0 / 2
        } else {
            (2 * self.tick).clamp(TICKS.0, TICKS.1)
        };
        self.tick_at = now + self.tick;
    }
}

impl State {
    /// Wakes the service thread.
    #[cold]
    pub fn kick(&mut self) {
        if std::mem::take(&mut self.wake_at) != 0 {
            self.signals.kick.ring();
        }
    }

    /// One visit of the thread.
    fn tend(&mut self, plan: &mut Plan) {
        let now = weft_os::now();
        // An early visit must not count as a whole tick with no poll.
        let (earlier, early) = (std::mem::take(&mut plan.driven), now < plan.tick_at);
        let mut sleep = SECOND;
        self.wake_at = 0;
        for index in 0..self.nodes.capacity() {
            let Some(node) = self.nodes.get_mut(index) else {
                continue;
            };
            self.current = index;
            if std::mem::take(&mut node.signalled) || node.engine.next_deadline() <= now {
                node.hold_senders(&mut self.tables, now);
                node.signalled = node.engine.service();
                node.trace
                    .iter_mut()
                    .for_each(|trace| trace.flush_if_stale(now));
                node.armed = false;
            }
            let was_driven = || {
                !node.parked
                    && earlier
                        .iter()
                        .any(|polled| Arc::ptr_eq(polled, &node.polled))
            };
            if node.polled.load(Relaxed) || early && was_driven() {
                plan.driven.push(node.polled.clone());
                node.parked = false;
                self.unfinished |= node.shared_rx.is_some();
                self.hand_out(index);
            } else if (!node.armed || node.engine.has_backlog()) && !self.park(index) {
                sleep = 0;
            }
        }
        if self.unfinished {
            self.follow_up();
        }
        for (_, node) in &self.nodes {
            // A link that was busy may become free with no event.
            let restless =
                node.parked && (!node.armed || node.engine.has_backlog()) || self.unfinished;
            let due = if node.signalled {
                0
            } else {
                node.engine.next_deadline().saturating_sub(now)
            };
            sleep = sleep.min(due).min(if restless { TICKS.0 } else { SECOND });
        }
        if !early || earlier.is_empty() {
            plan.start_tick(now);
        }
        (self.wake_at, plan.visit_at) = (now + sleep, now + sleep);
    }

    /// Leaves a node to the service thread. Returns false if it is too busy for that yet.
    pub(super) fn park(&mut self, index: usize) -> bool {
        self.current = index;
        let node = &mut self.nodes[index];
        node.polled.store(false, Relaxed);
        (node.parked, node.armed) = (true, false);
        for _ in 0..BURST {
            let backlog = node.engine.has_backlog();
            if !node.engine.progress() {
                node.engine.links.arm(&self.signals.poller, index as u64);
                // Only a poll after arming shows that nothing was missed. A backlog gets a second try too.
                node.armed = !(node.engine.progress() || backlog && node.engine.progress());
                if node.armed {
                    break;
                }
            }
        }
        let parked = node.armed;
        self.unfinished |= node.shared_rx.is_some() && node.engine.has_unexpected();
        self.hand_out(index);
        parked
    }
}
