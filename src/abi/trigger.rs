//! Operations that are posted with `FI_TRIGGER`, as fi_trigger(3) describes.

use std::sync::Arc;

use libfabric_sys::*;

use super::object::Fid;
use super::{cntr, memory};
use crate::domain::{Domain, Handle};
use crate::endpoint::OpInfo;
use crate::error::Result;
use crate::objects::{CntrId, EndpointId};
use crate::offload::{Action, Trigger};

pub fn counter(domain: &Arc<Domain>, cntr: Fid) -> Result<CntrId> {
    let unknown = || fault!(EINVAL, "a triggered operation needs one of weft's counters");
    let cntr = cntr::KIND.find(cntr).ok_or_else(unknown)?;
    cntr.cntr.handle.key_in(domain)
}

/// Queues an operation until the counter that its context names has reached a threshold.
///
/// # Safety
/// The context must be null or a `fi_triggered_context`.
#[cold]
pub unsafe fn defer(endpoint: &Handle<EndpointId>, info: OpInfo, action: Action) -> Result {
    let (domain, id) = (&endpoint.domain, info.context);
    // SAFETY: as this function asks. The event type says which variant the union holds.
    let (cntr, threshold) = unsafe {
        let when = memory::required(id.0 as *const fi_triggered_context)?;
        require!(
            when.event_type == FI_TRIGGER_THRESHOLD,
            ENOSYS,
            "only FI_TRIGGER_THRESHOLD is supported"
        );
        let when = when.trigger.threshold;
        (counter(domain, Fid::new(when.cntr))?, when.threshold as u64)
    };
    domain.with(|state| state.defer(cntr, threshold, Trigger { id, action }))
}
