//! A domain, and the ways into its lock.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use weft_os::PerProcess;

use super::progress::Thread;
use super::state::State;
use crate::error::{Errno, Result};
use crate::lock::{Guard, Lock, Threading};
use crate::objects::address::Format;
use crate::objects::{EndpointId, MemoryRegions, Origin, WorkerId};
use crate::worker::{DomainConfig, Signals, Workers};

pub struct Domain {
    config: DomainConfig,
    origin: Origin,
    /// The one lock. Every call takes it, and the progress thread does when it has work. Inside it
    /// only the process's quota, registration cache and buffer pool are locked, and those never call back.
    pub(super) state: Lock<State>,
    thread: Thread,
}

/// Those of this process that may still be open.
pub(super) fn all() -> &'static Mutex<Vec<Weak<Domain>>> {
    static DOMAINS: PerProcess<Mutex<Vec<Weak<Domain>>>> = PerProcess::new();
    DOMAINS.get(Mutex::default)
}

impl Domain {
    /// # Safety
    /// As for [`Lock::new`], where [`with`](Self::with) takes the lock.
    pub unsafe fn new(
        config: DomainConfig,
        regions: MemoryRegions,
        threading: Threading,
    ) -> Result<Arc<Domain>> {
        let signals = Arc::new(Signals::new()?);
        let state = State::new(regions, Workers::new(signals.clone()));
        let domain = Arc::new(Domain {
            config,
            origin: Origin::here(),
            // SAFETY: the caller's promise.
            state: unsafe { Lock::new(state, threading) },
            thread: Thread::new(signals),
        });
        let mut all = all().lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&domain));
        Ok(domain)
    }

    pub fn config(&self) -> &DomainConfig {
        &self.config
    }

    pub fn format(&self) -> Format {
        self.config.format
    }

    /// Whether this is a forked child's copy, which must not be used.
    pub fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Runs one call of the application's under the lock.
    pub fn with<R>(&self, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.lock()?.shielded(|state| state.call(act))
    }

    /// For the data path, which must enter or leave a worker before anything that could panic, and
    /// follow up for itself.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<Guard<'_, State>> {
        match self.state.try_lock_biased() {
            Some(state) => Ok(state),
            None => self.origin.check().map(|()| self.state.lock()),
        }
    }

    /// As `with`, for calls that may come while another thread is in one, whatever the threading model.
    pub fn interrupt<R>(&self, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.origin.check()?;
        let state = self.state.lock_revoking(Duration::from_secs(3600));
        let mut state = state.ok_or(Errno::new(libc::ETIMEDOUT))?;
        state.shielded(|state| state.call(act))
    }

    /// The endpoint's worker, which is opened on first use.
    pub(super) fn worker_of(
        self: &Arc<Self>,
        state: &mut State,
        id: EndpointId,
    ) -> Result<WorkerId> {
        state.endpoints.worker(id, |spec| {
            let domain = self.clone();
            self.thread
                .start(move || domain.thread.serve(&domain.state))?;
            state
                .workers
                .open(&self.config, spec, &state.objects.regions)
        })
    }

    /// Ends the progress thread.
    pub fn stop(&self) {
        self.thread.stop();
    }
}
