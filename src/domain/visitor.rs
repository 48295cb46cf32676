//! A domain's workers, as whoever holds the domain's lock reaches them.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::shared::{Caller, Mail, Running, SharedWorker, not_running, shielded};
use crate::error::Result;
use crate::objects::WorkerId;
use crate::worker::{Worker, Workers};

/// It has a lock of its own, so that the progress thread need not take the domain's.
#[derive(Default)]
pub struct Directory(Mutex<BTreeMap<WorkerId, Arc<SharedWorker>>>);

impl Directory {
    pub fn get(&self, id: WorkerId) -> Option<Arc<SharedWorker>> {
        self.0.lock().get(&id).cloned()
    }

    pub fn ids(&self) -> Vec<WorkerId> {
        self.0.lock().keys().copied().collect()
    }

    pub fn insert(&self, id: WorkerId, worker: Arc<SharedWorker>) {
        self.0.lock().insert(id, worker);
    }

    pub fn remove(&self, id: WorkerId) -> Option<Arc<SharedWorker>> {
        self.0.lock().remove(&id)
    }
}

pub struct Visitor {
    pub(super) directory: Arc<Directory>,
    /// Who holds the domain's lock now.
    pub(super) caller: Caller,
    pub(super) mail: Mail,
}

impl Visitor {
    /// Runs `act` under a worker's lock. Its chores are left to the progress thread, since triggered operations and
    /// shared receive contexts need the domain's lock on their data path.
    pub fn enter<R>(&mut self, id: WorkerId, act: impl FnOnce(&mut Running) -> R) -> Result<R> {
        let worker = self.directory.get(id).ok_or_else(not_running)?;
        let outcome = shielded(&mut *worker.lock(self.caller)?, |running| {
            let polls = running.worker.engine.polls();
            let outcome = act(running);
            running.settle();
            running.worker.keep_pace();
            self.mail
                .reached
                .extend(running.worker.outputs.take_reached());
            // Only a poll brings news, and a round of matches or triggers that made none must be the last.
            if running.worker.engine.polls() != polls {
                running.post_to(&mut self.mail);
            }
            if running.worker.has_chores() {
                running.worker.summon();
            }
            outcome
        });
        outcome.ok_or_else(not_running)
    }

    pub fn each(&mut self, mut act: impl FnMut(&mut Worker)) {
        for id in self.directory.ids() {
            _ = self.with(id, &mut act);
        }
    }
}

impl Workers for Visitor {
    fn with<R>(&mut self, id: WorkerId, act: impl FnOnce(&mut Worker) -> R) -> Result<R> {
        self.enter(id, |running| act(&mut running.worker))
    }
}
