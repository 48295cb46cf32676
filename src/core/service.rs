//! The domain's thread. It answers peers and runs timers, and moves data only while the application does not.
//!
//! While the application polls a node, that node's links raise no interrupts, and the thread looks in every few
//! milliseconds. Once a whole tick passes with no poll, the thread arms the links and sleeps on them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use weft_os::{Bell, Interest, Poller};
use weft_rdm::{MILLISECOND, SECOND, Time};

use super::reports::Monitor;
use super::{Domain, State};
use crate::error::Result;

const KICK: u64 = u64::MAX;
const MONITOR: u64 = u64::MAX - 1;
/// The tick doubles from the first to the second while the application keeps polling.
const TICKS: (Time, Time) = (MILLISECOND, 8 * MILLISECOND);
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
        Ok(Signals { poller, kick, budget_changed: false.into(), stop: false.into(), news: 0.into() })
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
        let monitor =
            Monitor::open().filter(|monitor| signals.poller.add(monitor, MONITOR, Interest::IN | Interest::ET).is_ok());
        let (mut tick, mut timeout, mut keys) = (TICKS.0, 0, Vec::new());
        while !signals.stop.load(SeqCst) {
            keys.extend(signals.poller.ready::<64>(timeout));
            let Some(mut state) = self.state.intrude(Duration::from_secs(1)) else { continue };
            let asked = keys.contains(&MONITOR);
            let everything = signals.budget_changed.swap(false, SeqCst);
            let visit = |state: &mut State| {
                for (index, node) in &mut state.nodes {
                    node.signalled |= everything || keys.contains(&(index as u64));
                }
                (state.tend(&mut tick), asked.then(|| state.reports()))
            };
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| state.shielded(visit)));
            drop(state);
            keys.clear();
            let reports;
            (timeout, reports) = outcome.unwrap_or((0, None));
            monitor.iter().zip(reports).for_each(|(monitor, reports)| monitor.answer(&reports));
        }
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

    /// One visit of the thread. Returns how long it may sleep.
    fn tend(&mut self, tick: &mut Time) -> Time {
        let (now, mut ticking) = (weft_os::now(), false);
        let due = self.tick_at <= now;
        self.wake_at = 0;
        let (mut sleep, mut index) = (SECOND, 0);
        while index < self.nodes.capacity() {
            if let Some(node) = self.nodes.get_mut(index) {
                self.current = index;
                let stirred = std::mem::take(&mut node.signalled);
                if stirred || node.engine.next_deadline() <= now {
                    node.signalled = node.engine.service();
                    node.trace.iter_mut().for_each(|trace| trace.flush_if_stale(now));
                    node.armed = false;
                }
                if node.polled {
                    // An early visit must not count as a whole tick with no poll.
                    (node.polled, ticking) = (!due, true);
                    self.unfinished |= node.shared_rx.is_some();
                    self.hand_out(index);
                } else if (!node.armed || node.engine.has_backlog()) && !self.park(index) {
                    sleep = 0;
                }
                let node = &self.nodes[index];
                sleep = if node.signalled { 0 } else { sleep.min(node.engine.next_deadline().saturating_sub(now)) };
                // A link that was busy may become free with no event.
                sleep = sleep.min(if node.engine.has_backlog() { TICKS.0 } else { SECOND });
            }
            index += 1;
        }
        if self.unfinished {
            self.follow_up();
            let restless = |node: &super::Node| node.engine.has_backlog() || node.engine.next_deadline() < now + sleep;
            if self.unfinished || self.nodes.iter().any(|(_, node)| restless(node)) {
                sleep = sleep.min(TICKS.0);
            }
        }
        if due {
            *tick = if ticking { (*tick * 2).min(TICKS.1) } else { TICKS.0 / 2 };
            self.tick_at = now + *tick;
        }
        sleep = if ticking { sleep.min(self.tick_at - now) } else { sleep };
        self.wake_at = now + sleep;
        sleep
    }

    /// Leaves a node to the service thread. Returns false if it is too busy for that yet.
    pub(super) fn park(&mut self, index: usize) -> bool {
        self.current = index;
        let node = &mut self.nodes[index];
        (node.polled, node.armed) = (false, false);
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
