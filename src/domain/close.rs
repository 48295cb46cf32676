//! Closing endpoints, which first deliver what they owe.

use std::sync::Weak;
use std::time::Duration;

use weft_transport::Instant;

use super::handle::Handle;
use super::instance::{self, Domain};
use super::shared::{Caller, FOR_EVER, Running, SharedWorker, shielded};
use super::state::State;
use crate::endpoint::Quiescence;
use crate::error::Result;
use crate::objects::{EndpointId, Parting, WorkerId, now};
use crate::worker::Worker;

/// The longest that closing an endpoint waits for peers to take what it owes them.
const LINGER: Duration = Duration::from_secs(30);
/// The longest that closing a context waits for its operations.
const CONTEXT_LINGER: Duration = Duration::from_secs(1);
/// At exit, how long a lock is waited for. The thread that holds it may be the one that exits, from a signal handler.
const EXIT_PATIENCE: Duration = Duration::from_secs(1);

/// Runs a step of closing, and the worker's chores. `None` if the worker is gone, or not free within `patience`.
fn step<R>(
    worker: &SharedWorker,
    patience: Duration,
    act: impl FnOnce(&mut Running) -> R,
) -> Option<R> {
    let mut guard = worker.lock.lock_revoking(patience)?;
    let result = shielded(&mut guard, act);
    worker.leave(guard, Caller::Other, Worker::keep_pace);
    result
}

fn begin_close(running: &mut Running) {
    running.settle();
    running.worker.begin_close();
}

/// Waits, for a bounded time, until a worker that is closing has delivered what was injected or
/// reported complete. Then reports its counters.
fn linger(domain: &Domain, worker: &SharedWorker, start: Instant, patience: Duration) {
    let limit = LINGER.min(domain.config().settings.timeout);
    let mut report = None;
    let mut poll = |Running { worker, .. }: &mut Running| {
        let (is_closed, is_late) = (worker.poll_closed(), now() - start > limit);
        if is_late && !is_closed {
            let seconds = limit.as_secs();
            log::error!(
                "closing an endpoint whose last messages a peer has not taken within {seconds} s"
            );
        }
        if is_closed || is_late {
            report = worker.finish_reports();
        }
        is_closed || is_late
    };
    while step(worker, patience, &mut poll) == Some(false) {
        let (least, most) = (Duration::from_micros(20), Duration::from_millis(2));
        std::thread::sleep(((now() - start) / 8).clamp(least, most));
    }
    if let Some(report) = report {
        report.write();
    }
}

impl State {
    /// Takes a worker out of the domain. Its entries can still be read.
    fn remove_worker(&mut self, id: WorkerId) -> Option<Running> {
        let worker = self.workers.directory.remove(id)?;
        let mut guard = worker.lock(self.workers.caller).ok()?;
        let mut running = guard.take();
        if let Some(running) = &mut running {
            running.worker.outputs.part(Parting::Closed);
        }
        drop(guard);
        for members in self.members.values() {
            members.remove(id);
        }
        running
    }
}

impl Handle<EndpointId> {
    pub fn close(&self) -> Result {
        let drop_triggers = |state: &mut State, id| {
            state.take_triggers(|trigger| trigger.action.endpoint() == Some(id))
        };
        let own = self.with(|state, id| {
            let own = state.endpoints.check_unused(id)?;
            drop_triggers(state, id);
            Ok(own)
        })?;
        let workers = Vec::from_iter(own.iter().filter_map(|id| self.domain.workers.get(*id)));
        for worker in &workers {
            let caller = self.domain.stranger(Caller::Owner);
            self.domain
                .run(worker, caller, Worker::keep_pace, begin_close)?;
        }
        let start = now();
        for worker in &workers {
            linger(&self.domain, worker, start, FOR_EVER);
        }
        let deadline = now() + CONTEXT_LINGER;
        let quiesce =
            |state: &mut State, id| Ok(state.endpoints.quiesce(id, deadline, &mut state.workers));
        while own.is_empty() && self.with(quiesce)? == Quiescence::Pending {
            std::thread::yield_now();
        }
        // Destroying its queue pairs takes long, so a worker is dropped once the lock is left.
        let _running = self.with(|state, id| {
            drop_triggers(state, id);
            state.endpoints.remove(id, &mut state.objects);
            Ok(Vec::from_iter(
                own.iter().map(|own| state.remove_worker(*own)),
            ))
        })?;
        Ok(())
    }
}

/// At exit: lets the endpoints that are still open deliver what they owe. Other threads may be
/// inside calls, so the workers are left in place.
pub fn finish_all() {
    let open: Vec<_> = instance::all()
        .lock()
        .iter()
        .filter_map(Weak::upgrade)
        .collect();
    for domain in open {
        let workers = domain
            .workers
            .ids()
            .into_iter()
            .filter_map(|id| domain.workers.get(id));
        let workers: Vec<_> = workers.collect();
        // All stop taking operations first, so that threads that still send cannot keep the earlier ones busy.
        for worker in &workers {
            step(worker, EXIT_PATIENCE, |running| {
                running.settle();
                running.worker.on_exit();
                running.worker.begin_close();
            });
        }
        for worker in &workers {
            linger(&domain, worker, now(), EXIT_PATIENCE);
        }
    }
}
