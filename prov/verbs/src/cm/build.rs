//! Making a queue pair and its memory.

use std::sync::Arc;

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
        devices.spares.drop_oldest();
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
