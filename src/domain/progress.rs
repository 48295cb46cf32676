//! The progress thread. It sleeps until a handshake comes, a peer wakes it, or a worker's alarm rings.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::shared::{Caller, SharedWorker};
use super::visitor::Directory;
use crate::error::Result;
use crate::worker::{Gathered, Monitor, Process, Signals, Source};

#[derive(Default)]
pub struct Thread {
    stop: AtomicBool,
    handle: Mutex<Option<JoinHandle<()>>>,
}

fn gather(workers: &Directory) -> Vec<Gathered> {
    let of_one = |id| {
        let worker = workers.get(id)?;
        let guard = worker.lock(Caller::Other).ok()?;
        Some(guard.as_ref()?.worker.gather())
    };
    workers.ids().into_iter().filter_map(of_one).collect()
}

impl Thread {
    /// Starts it, unless it runs. `run` must call [`serve`](Self::serve).
    pub fn start(&self, run: impl FnOnce() + Send + 'static) -> Result {
        let mut handle = self.handle.lock();
        if handle.is_none() {
            *handle = Some(weft_os::spawn("weft", run)?);
        }
        Ok(())
    }

    pub fn stop(&self, signals: &Signals) {
        self.stop.store(true, SeqCst);
        signals.wake();
        if let Some(handle) = self.handle.lock().take() {
            _ = handle.join();
        }
    }

    pub fn serve(&self, signals: &Signals, workers: &Directory, visit: impl Fn(&SharedWorker)) {
        weft_os::prefer_latency();
        let monitor = Monitor::open().filter(|own| signals.watch(own, Source::Monitor).is_ok());
        let answer = |source| match (source, &monitor) {
            (Source::Worker(id), _) => _ = workers.get(id).map(|worker| visit(&worker)),
            (Source::Monitor, Some(monitor)) => monitor.answer(|| gather(workers)),
            _ => {}
        };
        while !self.stop.load(SeqCst) {
            for source in signals.wait() {
                _ = catch_unwind(AssertUnwindSafe(|| answer(source)));
            }
            Process::drop_stale();
        }
    }
}
