//! A worker behind its lock, and how each use of it ends.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weft_transport::Chore;

use crate::error::{Errno, Result};
use crate::lock::{Guard, Lock};
use crate::objects::{CntrId, Origin, Parting};
use crate::offload::{Collectives, Groups};
use crate::worker::{Application, Worker};

/// How long any thread but that of the process's exit waits for a lock.
pub const FOR_EVER: Duration = Duration::from_secs(1 << 30);

/// Who takes a worker's lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// A call that the threading model keeps apart from the others of this kind, if the lock is biased.
    Owner,
    Other,
}

/// What a worker leaves for whoever next holds the domain's lock.
#[derive(Default)]
pub struct Mail {
    pub reached: Vec<CntrId>,
    /// A shared receive context may have a match, or a triggered operation room.
    pub has_news: bool,
}

impl Mail {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.reached.is_empty() && !self.has_news
    }
}

/// What a worker's lock guards.
pub struct Running {
    pub worker: Worker,
    pub groups: Groups,
    /// It comes after the worker, since the NIC may write their buffers until that is dropped.
    pub collectives: Collectives,
    /// A triggered operation waits for room here.
    pub has_stalled_trigger: bool,
}

impl Running {
    /// Reports completions, and takes the collectives as far as they go.
    #[inline(always)]
    pub fn settle(&mut self) {
        self.worker.flush();
        if self.worker.is_offloading || !self.collectives.is_empty() {
            self.settle_collectives();
        }
    }

    #[inline(never)]
    fn settle_collectives(&mut self) {
        while self.collectives.advance(&mut self.worker) {
            self.worker.start_transfers();
            self.worker.flush();
        }
        self.worker.is_offloading = self.has_stalled_trigger || !self.collectives.is_empty();
    }

    #[inline]
    pub fn has_leftovers(&self) -> bool {
        let worker = &self.worker;
        worker.has_chores()
            || worker.outputs.has_reached()
            || self.has_stalled_trigger
            || worker.shares_receives
    }

    pub fn post_to(&mut self, mail: &mut Mail) {
        mail.reached.extend(self.worker.outputs.take_reached());
        mail.has_news |= self.has_stalled_trigger
            || self.worker.shares_receives && self.worker.engine.has_unexpected();
    }
}

/// It is empty once the worker has closed or failed. It has its cache lines to itself.
#[repr(align(128))]
pub struct SharedWorker {
    pub(super) lock: Lock<Option<Running>>,
    origin: Origin,
    /// How many polls have left the lock to offer their core to others.
    yielders: AtomicU32,
}

pub type WorkerGuard<'a> = Guard<'a, Option<Running>>;

#[cold]
pub fn not_running() -> Errno {
    fault!(FI_EOPBADSTATE, "the endpoint is not enabled, or has failed")
}

/// Runs `act` on a worker. A panic fails that worker, and nothing else. The caller catches it.
#[inline(always)]
pub fn shielded<R>(slot: &mut Option<Running>, act: impl FnOnce(&mut Running) -> R) -> Option<R> {
    struct Blame<'a>(&'a mut Option<Running>);
    impl Drop for Blame<'_> {
        #[cold]
        fn drop(&mut self) {
            log::error!(
                "an internal error has stopped an endpoint; please report the message above"
            );
            if let Some(mut running) = self.0.take() {
                _ = catch_unwind(AssertUnwindSafe(move || {
                    running.worker.outputs.part(Parting::Failed)
                }));
            }
        }
    }
    let blame = Blame(slot);
    let result = blame.0.as_mut().map(act);
    std::mem::forget(blame);
    result
}

impl SharedWorker {
    pub fn new(worker: Worker) -> SharedWorker {
        let running = Running {
            worker,
            groups: Groups::default(),
            collectives: Collectives::default(),
            has_stalled_trigger: false,
        };
        SharedWorker {
            lock: Lock::new(Some(running)),
            origin: Origin::here(),
            yielders: AtomicU32::new(0),
        }
    }

    /// Offers the core to other ranks, after a poll of these workers.
    pub fn yield_core<'a>(workers: impl Iterator<Item = &'a SharedWorker> + Clone) {
        for worker in workers.clone() {
            worker.yielders.fetch_add(1, Relaxed);
        }
        std::thread::yield_now();
        for worker in workers {
            worker.yielders.fetch_sub(1, Relaxed);
        }
    }

    /// For the progress thread, before it takes the lock.
    pub fn find_application(&self) -> Application {
        match self.lock.is_held() || self.yielders.load(Relaxed) != 0 {
            true => Application::InCall,
            false => Application::Elsewhere,
        }
    }

    #[inline(always)]
    pub fn lock(&self, caller: Caller) -> Result<WorkerGuard<'_>> {
        if caller == Caller::Owner
            && let Some(guard) = self.lock.try_lock_biased()
        {
            return Ok(guard);
        }
        self.origin.check()?;
        match caller {
            Caller::Owner => Ok(self.lock.lock()),
            Caller::Other => self
                .lock
                .lock_revoking(FOR_EVER)
                .ok_or(Errno::new(libc::ETIMEDOUT)),
        }
    }

    /// Leaves the lock, does the worker's chores, and returns its mail. `pace` sets its alarm after each round.
    #[cold]
    #[inline(never)]
    pub fn leave<'a>(
        &'a self,
        mut guard: WorkerGuard<'a>,
        caller: Caller,
        pace: fn(&mut Worker),
    ) -> Mail {
        let mut mail = Mail::default();
        loop {
            let chores: Option<Vec<Chore>> = shielded(&mut guard, |running| {
                running.post_to(&mut mail);
                running.worker.take_chores()
            });
            drop(guard);
            let Some(chores) = chores.filter(|chores| !chores.is_empty()) else {
                return mail;
            };
            for chore in chores {
                chore();
            }
            let Ok(again) = self.lock(caller) else {
                return mail;
            };
            guard = again;
            shielded(&mut guard, |running| {
                running.worker.resume();
                running.settle();
                pace(&mut running.worker);
            });
        }
    }
}
