//! A domain's completion queues and counters, by their keys.

use std::num::NonZeroU16;
use std::sync::Arc;

use slab::Slab;

use super::cntr::Cntr;
use super::cq::Cq;
use super::keys::{CntrId, CqId, OutputId, slot};
use super::wait::Waker;
use crate::error::Result;
use crate::limits::MAX_OBJECTS;

/// Each object is kept with the count of what it is bound to.
#[derive(Default)]
pub struct Registry {
    cqs: Slab<(Arc<Cq>, usize)>,
    cntrs: Slab<(Arc<Cntr>, usize)>,
}

fn insert<T>(slab: &mut Slab<(Arc<T>, usize)>, object: T, what: &str) -> Result<NonZeroU16> {
    require!(
        slab.len() < MAX_OBJECTS,
        ENOSPC,
        "a domain has at most {MAX_OBJECTS} {what}"
    );
    Ok(NonZeroU16::MIN.saturating_add(slab.insert((Arc::new(object), 0)) as u16))
}

impl Registry {
    pub fn open_cq(&mut self, waker: Waker) -> Result<CqId> {
        insert(&mut self.cqs, Cq::new(waker), "completion queues").map(CqId)
    }

    pub fn open_cntr(&mut self, waker: Waker) -> Result<CntrId> {
        insert(&mut self.cntrs, Cntr::new(waker), "counters").map(CntrId)
    }

    pub fn cq(&self, id: CqId) -> &Arc<Cq> {
        &self.cqs[slot(id.0)].0
    }

    pub fn cntr(&self, id: CntrId) -> &Arc<Cntr> {
        &self.cntrs[slot(id.0)].0
    }

    /// `None` if it has been closed.
    pub fn find_cntr(&self, id: CntrId) -> Option<&Cntr> {
        Some(&self.cntrs.get(slot(id.0))?.0)
    }

    fn binds(&mut self, id: OutputId) -> &mut usize {
        match id {
            OutputId::Cq(id) => &mut self.cqs[slot(id.0)].1,
            OutputId::Cntr(id) => &mut self.cntrs[slot(id.0)].1,
        }
    }

    pub fn bind(&mut self, id: OutputId) {
        *self.binds(id) += 1;
    }

    pub fn unbind(&mut self, id: OutputId) {
        *self.binds(id) -= 1;
    }

    pub fn check_unbound(&mut self, id: OutputId) -> Result {
        let cause = match id {
            OutputId::Cq(_) => "completion queue is still bound to an endpoint",
            OutputId::Cntr(_) => "counter is still bound to an endpoint or a region,",
        };
        require!(*self.binds(id) == 0, EBUSY, "the {cause} or in a poll set");
        Ok(())
    }

    /// No worker may know its key any more.
    pub fn close(&mut self, id: OutputId) {
        match id {
            OutputId::Cq(id) => _ = self.cqs.remove(slot(id.0)),
            OutputId::Cntr(id) => _ = self.cntrs.remove(slot(id.0)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.cqs.is_empty() && self.cntrs.is_empty()
    }
}
