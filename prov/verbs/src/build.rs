//! Making a queue pair and its memory, which takes long enough to be a chore.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use weft_transport::{Chore, Failure};

use crate::block;
use crate::cq::CompletionQueue;
use crate::devices::Devices;
use crate::qp::Qp;
use crate::rc::Conn;
use crate::rdmacm::CmId;
use crate::wire::TRY_AGAIN;
use crate::wr_id::{WorkQueue, WrId};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Active,
    Passive,
}

pub struct Order {
    pub id: CmId,
    /// That of the id's rail, if it is on one.
    pub cq: Option<Arc<CompletionQueue>>,
    pub owner: WrId,
    pub side: Side,
    pub devices: &'static Devices,
}

pub enum Built {
    Conn(Box<Conn>),
    Lane(Box<Qp>),
    Failed(Failure),
    Cancelled,
}

/// An order that has been placed.
pub struct Build {
    outcome: Receiver<Built>,
    is_done: Arc<()>,
    is_cancelled: bool,
}

impl Order {
    pub fn place(self, chores: &mut Vec<Chore>) -> Build {
        let ((deliver, outcome), is_done) = (sync_channel(1), Arc::new(()));
        let running = is_done.clone();
        chores.push(Box::new(move || {
            _ = deliver.send(self.carry_out());
            drop(running);
        }));
        Build {
            outcome,
            is_done,
            is_cancelled: false,
        }
    }

    /// The passive side rejects the request if it fails.
    fn carry_out(self) -> Built {
        let side = self.side;
        let fail = |id: &CmId, failure| {
            if side == Side::Passive {
                id.reject(&TRY_AGAIN);
            }
            Built::Failed(failure)
        };
        let Some(cq) = &self.cq else {
            return fail(&self.id, Failure::Absent);
        };
        let qp = match Qp::new(self.id, cq, self.owner) {
            Ok(qp) if self.owner.queue != WorkQueue::SEND => return Built::Lane(qp.into()),
            Ok(qp) => qp,
            Err(id) if id.is_withdrawn() => return fail(&id, Failure::Silent),
            Err(id) => return fail(&id, Failure::Exhausted),
        };
        match block::allocate(self.devices.mr_cache(), cq.rail()) {
            Some(block) => Built::Conn(Conn::new(qp, block, self.devices.rails().len()).into()),
            None => fail(qp.cm_id(), Failure::Exhausted),
        }
    }
}

impl Build {
    pub fn is_done(&self) -> bool {
        Arc::strong_count(&self.is_done) == 1
    }

    pub fn cancel(&mut self) {
        self.is_cancelled = true;
    }

    /// `None` while the chore has it.
    pub fn take(&mut self) -> Option<Built> {
        match self.outcome.try_recv() {
            Err(TryRecvError::Empty) => None,
            _ if self.is_cancelled => Some(Built::Cancelled),
            Err(TryRecvError::Disconnected) => Some(Built::Failed(Failure::Silent)),
            Ok(built) => Some(built),
        }
    }
}
