//! Waiting until a stopped queue pair has given back all its work, after which it may be reset.
//!
//! Soft-RoCE may still be handling a packet on another core until then, and a reset would corrupt its queues.

use std::sync::{Arc, Weak};

use weft_transport::Chore;

use crate::wr_id::{WorkQueue, WrId};

struct Drain {
    /// It dies with the queue pair.
    life: Weak<()>,
    /// That of the last send.
    marker: WrId,
    /// The receives and the marker that have not completed.
    left: usize,
    waiting: Vec<Chore>,
}

/// Those of one endpoint.
#[derive(Default)]
pub struct Drains(Vec<Drain>);

impl Drains {
    pub fn begin(&mut self, life: &Arc<()>, marker: WrId, receives: usize) {
        self.0.retain(|drain| drain.life.strong_count() > 0);
        self.0.push(Drain {
            life: Arc::downgrade(life),
            marker,
            left: receives + 1,
            waiting: Vec::new(),
        });
    }

    /// Where to put a chore that resets the queue pair, if it must wait.
    pub fn waiting_for(&mut self, life: &Arc<()>) -> Option<&mut Vec<Chore>> {
        let drain = self
            .0
            .iter_mut()
            .find(|drain| drain.life.as_ptr() == Arc::as_ptr(life))?;
        Some(&mut drain.waiting)
    }

    /// Takes a completion of a closed connection, and returns the chores that may now run.
    pub fn on_completion(&mut self, wr_id: WrId) -> Vec<Chore> {
        let counts = |Drain { marker, .. }: &Drain| {
            let is_marker = wr_id.queue == marker.queue && wr_id.count == marker.count;
            (wr_id.conn(), wr_id.generation) == (marker.conn(), marker.generation)
                && (is_marker || wr_id.queue == WorkQueue::RECEIVE)
        };
        let Some(at) = self.0.iter().position(counts) else {
            return Vec::new();
        };
        self.0[at].left -= 1;
        match self.0[at].left {
            0 => self.0.swap_remove(at).waiting,
            _ => Vec::new(),
        }
    }
}
