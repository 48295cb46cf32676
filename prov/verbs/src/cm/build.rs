//! Making a queue pair and its memory, and other work that takes long enough to be a chore.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, sync_channel};

use weft_transport::{Chore, Failure};

use crate::block;
use crate::cq::CompletionQueue;
use crate::devices::Devices;
use crate::mr::OwnMemory;
use crate::qp::Qp;
use crate::rc::Conn;
use crate::rdmacm::CmId;
use crate::spares::Spare;
use crate::wire::ConnParams;
use crate::wr_id::{WorkQueue, WrId};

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

pub enum Built {
    Conn(Box<Conn>),
    /// With its rail's scratch memory.
    Lane(Box<Qp>, &'static OwnMemory),
}

impl Built {
    /// A connection from a spare, which takes no time.
    pub fn reuse(devices: &Devices, cq: &Arc<CompletionQueue>, owner: WrId) -> Option<Built> {
        let Spare { mut qp, block } =
            (owner.queue == WorkQueue::SEND).then(|| devices.spares.take(cq))??;
        qp.assign(owner);
        Some(Built::Conn(
            Conn::new(qp, block, devices.rails().len()).into(),
        ))
    }

    /// With an `id`, the queue pair is that id's.
    pub fn new(
        devices: &'static Devices,
        cq: &Arc<CompletionQueue>,
        owner: WrId,
        id: Option<Arc<CmId>>,
    ) -> Option<Built> {
        let (rail, registrar) = (cq.rail(), devices.registrar());
        if owner.queue != WorkQueue::SEND {
            let scratch = devices.scratch(rail)?;
            return Some(Built::Lane(
                Qp::new(registrar, cq, owner, id)?.into(),
                scratch,
            ));
        }
        if id.is_none() {
            devices.spares.drop_oldest();
        }
        let is_reusable = id.is_none();
        let mut qp = Qp::new(registrar, cq, owner, id)?;
        let block = block::allocate(devices.mr_cache(), rail, is_reusable && qp.add_window())?;
        Some(Built::Conn(
            Conn::new(qp, block, devices.rails().len()).into(),
        ))
    }

    pub fn qp(&self) -> &Qp {
        match self {
            Built::Conn(conn) => conn.qp(),
            Built::Lane(qp, _) => qp,
        }
    }

    pub fn qp_mut(&mut self) -> &mut Qp {
        match self {
            Built::Conn(conn) => conn.qp_mut(),
            Built::Lane(qp, _) => qp,
        }
    }

    /// What the peer must be told.
    pub fn params(&self) -> ConnParams {
        match self {
            Built::Conn(conn) => conn.params(),
            Built::Lane(qp, scratch) => ConnParams {
                ring: scratch.slice(0, 0).addr().into(),
                rkey: scratch.rkey().into(),
                rail: qp.rail().id.0,
                ..ConnParams::default()
            },
        }
    }
}
