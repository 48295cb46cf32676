//! Work that takes long enough to be a chore, and whose outcome is needed.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use weft_transport::{Chore, Failure};

/// The outcome of a chore.
pub struct Errand<T> {
    outcome: Receiver<Result<T, Failure>>,
    is_running: Arc<()>,
}

impl<T: Send + 'static> Errand<T> {
    pub fn new(
        chores: &mut Vec<Chore>,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Errand<T> {
        let ((deliver, outcome), is_running) = (sync_channel(1), Arc::new(()));
        let running = is_running.clone();
        chores.push(Box::new(move || {
            _ = deliver.send(work());
            drop(running);
        }));
        Errand {
            outcome,
            is_running,
        }
    }

    pub fn is_done(&self) -> bool {
        Arc::strong_count(&self.is_running) == 1
    }

    /// Once it is done. A chore that was dropped has failed.
    pub fn take(self) -> Result<T, Failure> {
        self.outcome.recv().unwrap_or(Err(Failure::Silent))
    }
}
