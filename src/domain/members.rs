//! The workers that reading a queue or a counter drives.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::shared::SharedWorker;
use crate::objects::WorkerId;

type List = Arc<[(WorkerId, Arc<SharedWorker>)]>;

#[derive(Default)]
pub struct Members {
    first: OnceLock<Arc<SharedWorker>>,
    /// Another has joined the first, or that has gone.
    has_changed: AtomicBool,
    /// It is replaced and never changed, so that nobody holds this lock while entering a worker.
    all: Mutex<List>,
    /// Where the next read begins, so that a short array does not always miss the same workers.
    turn: AtomicUsize,
}

impl Members {
    /// The only worker, found with no lock.
    #[inline(always)]
    pub fn sole(&self) -> Option<&SharedWorker> {
        let first = self.first.get()?;
        (!self.has_changed.load(Acquire)).then_some(first)
    }

    pub fn all(&self) -> List {
        self.all.lock().clone()
    }

    pub fn turn(&self) -> usize {
        self.turn.load(Relaxed)
    }

    pub fn set_turn(&self, turn: usize) {
        self.turn.store(turn, Relaxed);
    }

    pub fn add(&self, id: WorkerId, worker: &Arc<SharedWorker>) {
        let mut all = self.all.lock();
        if all.iter().all(|(other, _)| *other != id) {
            *all = all.iter().cloned().chain([(id, worker.clone())]).collect();
            if self.first.set(worker.clone()).is_err() {
                self.has_changed.store(true, Release);
            }
        }
    }

    pub fn remove(&self, id: WorkerId) {
        let mut all = self.all.lock();
        if all.iter().any(|(other, _)| *other == id) {
            *all = all
                .iter()
                .filter(|(other, _)| *other != id)
                .cloned()
                .collect();
            self.has_changed.store(true, Release);
        }
    }
}
