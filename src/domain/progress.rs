//! The progress thread. It answers peers and runs timers, and moves data only while the application does not.
//!
//! While the application polls a worker, that worker's transports raise no interrupts, and the thread
//! looks in every few milliseconds. Once a whole tick passes with no poll, it arms them and sleeps on them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::Mutex;
use weft_transport::Instant;

use super::state::State;
use crate::error::Result;
use crate::lock::Lock;
use crate::objects::now;
use crate::worker::{Driver, Monitor, Signals, Source, Worker};

/// The tick doubles from the first to the last while the application keeps polling.
const FIRST_TICK: Duration = Duration::from_millis(1);
const LAST_TICK: Duration = Duration::from_millis(16);
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct Thread {
    signals: Arc<Signals>,
    stop: AtomicBool,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Thread {
    pub fn new(signals: Arc<Signals>) -> Thread {
        let (stop, handle) = Default::default();
        Thread {
            signals,
            stop,
            handle,
        }
    }

    /// Starts it, unless it runs. `run` must call [`serve`](Self::serve).
    pub fn start(&self, run: impl FnOnce() + Send + 'static) -> Result {
        let mut handle = self.handle.lock();
        if handle.is_none() {
            *handle = Some(weft_os::spawn("weft", run)?);
        }
        Ok(())
    }

    pub fn stop(&self) {
        self.stop.store(true, SeqCst);
        self.signals.wake();
        if let Some(handle) = self.handle.lock().take() {
            _ = handle.join();
        }
    }

    pub fn serve(&self, state: &Lock<State>) {
        let signals = &self.signals;
        let monitor = Monitor::open().filter(|own| signals.watch(own, Source::Monitor).is_ok());
        let (mut plan, mut ready) = (Plan::default(), Vec::new());
        while !self.stop.load(SeqCst) {
            ready.extend(signals.wait(plan.next_look() - now()));
            let time = now();
            if ready.is_empty() && time < plan.visit_at && plan.skip_visit(time) {
                continue;
            }
            let Some(mut state) = state.lock_revoking(LONGEST_SLEEP) else {
                continue;
            };
            let signals_all = signals.take_quota_change();
            let visit = |state: &mut State| {
                for id in state.workers.ids() {
                    if signals_all || ready.contains(&Source::Worker(id)) {
                        state.workers.enter(id).signal();
                    }
                }
                state.workers.leave();
                plan.visit(state);
                let reports = || state.workers.iter().map(Worker::report).collect::<String>();
                ready.contains(&Source::Monitor).then(reports)
            };
            let reports = catch_unwind(AssertUnwindSafe(|| state.shielded(visit)));
            drop(state);
            ready.clear();
            if let (Some(monitor), Ok(Some(reports))) = (&monitor, reports) {
                monitor.answer(&reports);
            }
        }
    }
}

/// What the thread does next if no descriptor wakes it.
#[derive(Default)]
struct Plan {
    /// When an engine has something due.
    visit_at: Instant,
    /// The `polled` flags of the workers that the application drives.
    driven: Vec<Arc<AtomicBool>>,
    /// When each of them must have been polled again, and how long it had for that.
    tick_at: Instant,
    tick: Duration,
}

impl Plan {
    fn next_look(&self) -> Instant {
        if self.driven.is_empty() {
            self.visit_at
        } else {
            self.visit_at.min(self.tick_at)
        }
    }

    /// Starts the next tick if the application has kept polling. Returns false if a visit is needed.
    fn skip_visit(&mut self, now: Instant) -> bool {
        let polling = now >= self.tick_at && self.driven.iter().all(|polled| polled.load(Relaxed));
        if polling {
            self.start_tick(now);
        }
        polling || now < self.tick_at
    }

    fn start_tick(&mut self, now: Instant) {
        for polled in &self.driven {
            polled.store(false, Relaxed);
        }
        self.tick = if self.driven.is_empty() {
            FIRST_TICK / 2
        } else {
            (2 * self.tick).clamp(FIRST_TICK, LAST_TICK)
        };
        self.tick_at = now + self.tick;
    }

    fn visit(&mut self, state: &mut State) {
        let (
            State {
                workers, objects, ..
            },
            now,
        ) = (&mut *state, now());
        // An early visit must not count as a whole tick with no poll.
        let (earlier, is_early) = (std::mem::take(&mut self.driven), now < self.tick_at);
        let mut sleep = LONGEST_SLEEP;
        workers.set_wake_time(Instant::ZERO);
        for id in workers.ids() {
            let worker = workers.enter(id);
            if worker.next_deadline() <= now {
                worker.service(&mut objects.avs, now);
            }
            let (polled, driver) = (worker.polled(), worker.driver());
            let was_driven = || {
                driver == Driver::Application
                    && earlier.iter().any(|other| Arc::ptr_eq(other, polled))
            };
            if polled.load(Relaxed) || is_early && was_driven() {
                self.driven.push(polled.clone());
                workers.leave_to_application(id);
                workers.flush(id, objects);
            } else if (driver != Driver::Armed || worker.is_restless()) && !workers.arm(id, objects)
            {
                sleep = Duration::ZERO;
            }
        }
        state.follow_up();
        for worker in state.workers.iter() {
            sleep = sleep.min(worker.next_deadline() - now);
            // A transport that was busy may become free with no event.
            if worker.is_restless() || state.is_stalled() {
                sleep = sleep.min(FIRST_TICK);
            }
        }
        if !is_early || earlier.is_empty() {
            self.start_tick(now);
        }
        self.visit_at = now + sleep;
        state.workers.set_wake_time(self.visit_at);
    }
}
