//! Queue pairs and their rings, kept between connections so that an eviction makes and registers nothing.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::cq::CompletionQueue;
use crate::mr::OwnMemory;
use crate::qp::Qp;

/// A cache at its cap has no more connections than this coming and going at once.
const MAX_SPARES: usize = 8;

/// The queue pair is stopped, may still be draining, and goes first.
pub struct Spare {
    pub qp: Qp,
    pub block: OwnMemory,
}

/// Those of a process, oldest first. Each serves only the completion queue that it was made for.
#[derive(Default)]
pub struct Spares(Mutex<VecDeque<Spare>>);

impl Spares {
    pub fn take(&self, cq: &Arc<CompletionQueue>) -> Option<Spare> {
        let mut spares = self.0.lock();
        let oldest = spares.iter().position(|spare| spare.qp.uses(cq))?;
        spares.remove(oldest)
    }

    /// Returns one that there is no room for.
    pub fn put(&self, spare: Spare) -> Option<Spare> {
        let mut spares = self.0.lock();
        spares.push_back(spare);
        (spares.len() > MAX_SPARES).then(|| spares.pop_front())?
    }

    /// Before a new one is made, so that spares and connections together never exceed the most connections.
    pub fn drop_oldest(&self) {
        let oldest = self.0.lock().pop_front();
        drop(oldest);
    }
}
