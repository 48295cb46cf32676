//! A domain's deferred work queue, as fi_trigger(3) describes.

use std::sync::Arc;

use libfabric_sys::*;

use super::messages::Message;
use super::object::Fid;
use super::rma::Transfer;
use super::trigger::counter;
use super::{atomic, endpoint, memory};
use crate::domain::Domain;
use crate::endpoint::{Counting, OpFlags};
use crate::error::Result;
use crate::objects::{Change, Context};
use crate::offload::{Action, Trigger};

/// # Safety
/// Every pointer in `work` must be as fi_trigger(3) describes.
unsafe fn action(domain: &Arc<Domain>, work: &fi_deferred_work) -> Result<Action> {
    // SAFETY: as this function asks. The union is read as the variant that `op_type` names.
    unsafe {
        let id = |ep: *mut fid_ep| {
            let ep = endpoint::KIND.find(Fid::new(ep));
            let ep = ep.ok_or_else(|| fault!(EINVAL, "deferred work needs an endpoint"))?;
            ep.handle.key_in(domain)
        };
        let hmem = domain.config().hmem.as_deref();
        let transmit = |ep, op| Ok(Action::Transmit(id(ep)?, op));
        let message = |ep, message: Message, flags| match work.op_type {
            FI_OP_SEND | FI_OP_TSEND => transmit(ep, message.outgoing(flags, hmem)?.into_general()),
            _ => Ok(Action::Receive(id(ep)?, message.incoming(flags, hmem)?)),
        };
        let results =
            |fetch: fi_msg_fetch| Some((fetch.msg_iov.cast_const(), fetch.desc, fetch.iov_count));
        match work.op_type {
            FI_OP_SEND | FI_OP_RECV => {
                let op = memory::required(work.op.msg)?;
                message(op.ep, Message::from(&op.msg), op.flags)
            }
            FI_OP_TSEND | FI_OP_TRECV => {
                let op = memory::required(work.op.tagged)?;
                message(op.ep, Message::from(&op.msg), op.flags)
            }
            FI_OP_READ => {
                let op = memory::required(work.op.rma)?;
                transmit(op.ep, Transfer::Read.describe(&op.msg, op.flags, hmem)?)
            }
            FI_OP_WRITE => {
                let op = memory::required(work.op.rma)?;
                transmit(
                    op.ep,
                    Transfer::Write(None).describe(&op.msg, op.flags, hmem)?,
                )
            }
            FI_OP_ATOMIC => {
                let op = memory::required(work.op.atomic)?;
                transmit(
                    op.ep,
                    atomic::describe(&op.msg, None, None, op.flags, hmem)?,
                )
            }
            FI_OP_FETCH_ATOMIC => {
                let op = memory::required(work.op.fetch_atomic)?;
                let described = atomic::describe(&op.msg, None, results(op.fetch), op.flags, hmem);
                transmit(op.ep, described?)
            }
            FI_OP_COMPARE_ATOMIC => {
                let op = memory::required(work.op.compare_atomic)?;
                let comparands = Some((op.compare.msg_iov, op.compare.desc, op.compare.iov_count));
                let described =
                    atomic::describe(&op.msg, comparands, results(op.fetch), op.flags, hmem);
                transmit(op.ep, described?)
            }
            FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
                require!(
                    work.completion_cntr.is_null(),
                    EINVAL,
                    "a deferred counter update has no completion counter"
                );
                let op = memory::required(work.op.cntr)?;
                let change = match work.op_type {
                    FI_OP_CNTR_ADD => Change::Add(op.value),
                    _ => Change::Set(op.value),
                };
                Ok(Action::Count(counter(domain, Fid::new(op.cntr))?, change))
            }
            _ => Err(fault!(ENOSYS, "unknown kind of deferred work")),
        }
    }
}

/// # Safety
/// `work` must be as fi_trigger(3) describes.
pub unsafe fn queue(domain: &Arc<Domain>, work: *const fi_deferred_work) -> Result {
    let id = Context(work as u64);
    // SAFETY: as this function asks.
    let (work, mut action, completion, triggering) = unsafe {
        let work = memory::required(work)?;
        let [completion, triggering] =
            [work.completion_cntr, work.triggering_cntr].map(|cntr| Fid::new(cntr));
        (work, action(domain, work)?, completion, triggering)
    };
    // Deferred work has an entry only if it asks. Then it counts on the endpoint's counter, unless
    // it has its own.
    if let Some(info) = action.info_mut() {
        if !info.flags.contains(OpFlags::COMPLETION) {
            info.is_quiet = true;
            info.counting = Counting::Never;
        }
        if !completion.is_null() {
            info.counting = Counting::On(counter(domain, completion)?);
        }
    }
    let cntr = counter(domain, triggering)?;
    domain.with(|state| state.defer(cntr, work.threshold, Trigger { id, action }))
}

/// Drops the work that waits for one counter, or for any.
pub fn flush(domain: &Arc<Domain>, cntr: Fid) -> Result {
    let only = (!cntr.is_null()).then(|| counter(domain, cntr));
    let only = only.transpose()?;
    domain.with(|state| Ok(state.triggers.flush(only, &state.objects.outputs)))
}
