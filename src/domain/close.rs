//! Closing endpoints, which first deliver what they owe.

use std::sync::Weak;
use std::time::Duration;

use weft_settings::Settings;

use super::handle::Handle;
use super::instance;
use super::state::State;
use crate::endpoint::Quiescence;
use crate::error::Result;
use crate::objects::{EndpointId, Parting, WorkerId, now};

/// The longest that closing an endpoint waits for peers to take what it owes them.
const LINGER: Duration = Duration::from_secs(30);
/// The longest that closing a context waits for its operations.
const CONTEXT_LINGER: Duration = Duration::from_secs(1);

fn begin_close(state: &mut State, id: WorkerId) {
    if state.workers.contains(id) {
        state.workers.settle(id, &mut state.objects);
        state.follow_up();
        state.workers.enter(id).begin_close();
    }
}

/// Waits, for a bounded time, until a worker that is closing has delivered what was injected or
/// reported complete. Then reports its counters. `visit` runs a step under the lock.
fn linger(id: WorkerId, settings: &Settings, visit: impl Fn(&dyn Fn(&mut State) -> bool) -> bool) {
    let (start, limit) = (now(), LINGER.min(settings.timeout));
    let step = |state: &mut State| {
        if !state.workers.contains(id) {
            return true;
        }
        let worker = state.workers.enter(id);
        let (is_closed, is_late) = (worker.poll_closed(), now() - start > limit);
        if is_late && !is_closed {
            let seconds = limit.as_secs();
            log::error!(
                "closing an endpoint whose last messages a peer has not taken within {seconds} s"
            );
        }
        if is_closed || is_late {
            worker.finish_reports(settings);
        }
        is_closed || is_late
    };
    while !visit(&step) {
        let (least, most) = (Duration::from_micros(20), Duration::from_millis(2));
        std::thread::sleep(((now() - start) / 8).clamp(least, most));
    }
}

impl Handle<EndpointId> {
    pub fn close(&self) -> Result {
        let domain = &self.domain;
        let worker = self.with(|state, id| {
            let worker = state.endpoints.check_unused(id)?;
            state
                .triggers
                .take(|trigger| trigger.action.endpoint() == Some(id));
            Ok(worker)
        })?;
        if let Some(worker) = worker {
            domain.with(|state| Ok(begin_close(state, worker)))?;
            linger(worker, &domain.config().settings, |step| {
                domain.with(|state| Ok(step(state))).unwrap_or(true)
            });
        }
        let deadline = now() + CONTEXT_LINGER;
        let quiesce = |state: &mut State, id| {
            let (workers, objects) = (&mut state.workers, &mut state.objects);
            Ok(state.endpoints.quiesce(id, deadline, workers, objects))
        };
        while worker.is_none() && self.with(quiesce)? == Quiescence::Pending {
            std::thread::yield_now();
        }
        self.with(|state, id| {
            if let Some(worker) = worker {
                state.remove_worker(worker, Parting::Closed);
            }
            state
                .triggers
                .take(|trigger| trigger.action.endpoint() == Some(id));
            Ok(state.endpoints.remove(id, &mut state.objects))
        })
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
        let lock = || domain.state.lock_revoking(Duration::from_secs(1));
        let ids = lock().map(|state| state.workers.ids()).unwrap_or_default();
        // All stop taking operations first, so that threads that still send cannot keep the earlier ones busy.
        for id in &ids {
            if let Some(mut state) = lock() {
                begin_close(&mut state, *id);
            }
        }
        for id in ids {
            linger(id, &domain.config().settings, |step| {
                lock().is_none_or(|mut state| step(&mut state))
            });
        }
    }
}
