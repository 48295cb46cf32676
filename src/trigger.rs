//! Operations that wait for a counter, as fi_trigger(3) describes.

use std::ffi::c_void;

use libfabric_sys::*;

use crate::core::{Outgoing, Trigger, Triggered};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle};
use crate::{cntr, ep};

fn counter(sibling: &Handle, cntr: Arg<fid_cntr>) -> Result<usize> {
    sibling.sibling(cntr::of(cntr).ok_or_else(|| {
        fault!(
            libc::EINVAL,
            "a triggered operation needs one of weft's counters"
        )
    })?)
}

fn queue(handle: &Handle, cntr: usize, threshold: u64, trigger: Trigger) -> Result {
    handle.with(|state, _| {
        match &trigger.action {
            Triggered::Outgoing(context, op) => {
                let (node, _) = state.contexts[*context].admit(op.class, 0)?;
                state.nodes[node].peer(op.address, &mut state.tables)?;
                require!(
                    op.flags & FI_INJECT == 0,
                    FI_EBADFLAGS,
                    "a triggered operation cannot be injected"
                );
            }
            Triggered::Incoming(..) | Triggered::Counter { .. } => {}
        }
        if let Some(completion) = trigger.counter() {
            state.cntrs[completion].counts_deferred_work = true;
        }
        state.cntrs[cntr]
            .triggers
            .entry(threshold)
            .or_default()
            .push(trigger);
        state.count(cntr, |_| {});
        state.needs_follow_up();
        Ok(())
    })
}

/// Queues an operation that was posted with `FI_TRIGGER`. Its context says when.
#[cold]
pub fn defer(handle: &Handle, context: Arg<c_void>, action: Triggered) -> Result {
    let when = context.cast::<fi_triggered_context>().need()?;
    require!(
        when.event_type == FI_TRIGGER_THRESHOLD,
        libc::ENOSYS,
        "only FI_TRIGGER_THRESHOLD is supported"
    );
    // SAFETY: the event type says which variant this is.
    let when = unsafe { when.trigger.threshold };
    queue(
        handle,
        counter(handle, context.inner(when.cntr))?,
        when.threshold as u64,
        Trigger {
            id: context.raw() as u64,
            action,
        },
    )
}

fn queue_work(domain: &Handle, arg: Arg<fi_deferred_work>) -> Result {
    let work = arg.need()?;
    // SAFETY: every variant is a pointer, and each is read as the type that `op_type` names.
    let op = arg.inner(unsafe { work.op.cntr });
    let context = |endpoint: *mut fid_ep| {
        domain.sibling(
            ep::of(arg.inner(endpoint))
                .ok_or_else(|| fault!(libc::EINVAL, "deferred work needs an endpoint"))?,
        )
    };
    let outgoing = |endpoint, op: Result<Outgoing>| {
        Ok::<_, Errno>(Triggered::Outgoing(context(endpoint)?, op?))
    };
    let mut action = match work.op_type {
        FI_OP_SEND | FI_OP_RECV | FI_OP_TSEND | FI_OP_TRECV => {
            let tagged = matches!(work.op_type, FI_OP_TSEND | FI_OP_TRECV);
            let (endpoint, message, flags) = if tagged {
                op.cast::<fi_op_tagged>()
                    .need()
                    .map(|op| (op.ep, op.msg, op.flags))?
            } else {
                op.cast::<fi_op_msg>()
                    .need()
                    .map(|op| (op.ep, ep::messages::untagged(&op.msg), op.flags))?
            };
            if matches!(work.op_type, FI_OP_SEND | FI_OP_TSEND) {
                outgoing(
                    endpoint,
                    ep::messages::outgoing(arg, &message, tagged, flags),
                )?
            } else {
                Triggered::Incoming(
                    context(endpoint)?,
                    ep::messages::incoming(arg, &message, tagged, flags)?,
                )
            }
        }
        FI_OP_READ | FI_OP_WRITE => {
            let op = op.cast::<fi_op_rma>().need()?;
            outgoing(
                op.ep,
                ep::rma::outgoing(arg, &op.msg, work.op_type == FI_OP_WRITE, op.flags),
            )?
        }
        FI_OP_ATOMIC => {
            let op = op.cast::<fi_op_atomic>().need()?;
            outgoing(
                op.ep,
                ep::atomic::outgoing(arg, &op.msg, None, None, op.flags),
            )?
        }
        FI_OP_FETCH_ATOMIC => {
            let op = op.cast::<fi_op_fetch_atomic>().need()?;
            let result = arg.inner(op.fetch.msg_iov).array(op.fetch.iov_count)?;
            outgoing(
                op.ep,
                ep::atomic::outgoing(arg, &op.msg, None, Some(result), op.flags),
            )?
        }
        FI_OP_COMPARE_ATOMIC => {
            let op = op.cast::<fi_op_compare_atomic>().need()?;
            let (compare, result) = (
                arg.inner(op.compare.msg_iov).array(op.compare.iov_count)?,
                arg.inner(op.fetch.msg_iov).array(op.fetch.iov_count)?,
            );
            outgoing(
                op.ep,
                ep::atomic::outgoing(arg, &op.msg, Some(compare), Some(result), op.flags),
            )?
        }
        FI_OP_CNTR_SET | FI_OP_CNTR_ADD => {
            require!(
                work.completion_cntr.is_null(),
                libc::EINVAL,
                "a deferred counter update has no completion counter"
            );
            let op = op.need()?;
            Triggered::Counter {
                cntr: counter(domain, arg.inner(op.cntr))?,
                value: op.value,
                add: work.op_type == FI_OP_CNTR_ADD,
            }
        }
        _ => return Err(fault!(libc::ENOSYS, "unknown kind of deferred work")),
    };
    // Deferred work has an entry only if it asks. Then it counts on the endpoint's counter, unless it has its own.
    let completion = (!work.completion_cntr.is_null())
        .then(|| counter(domain, arg.inner(work.completion_cntr)))
        .transpose()?;
    if let Triggered::Outgoing(_, Outgoing { flags, cntr, .. })
    | Triggered::Incoming(_, crate::core::Incoming { flags, cntr, .. }) = &mut action
    {
        let quiet = *flags & FI_COMPLETION == 0;
        *cntr = (quiet || completion.is_some()).then_some(completion);
        *flags |= if quiet { Outgoing::QUIET } else { 0 };
    }
    queue(
        domain,
        counter(domain, arg.inner(work.triggering_cntr))?,
        work.threshold,
        Trigger {
            id: arg.raw() as u64,
            action,
        },
    )
}

/// The domain's commands for deferred work.
pub fn control(domain: &Handle, command: u32, argument: Arg<c_void>) -> Result {
    match command {
        FI_QUEUE_WORK => queue_work(domain, argument.cast()),
        FI_CANCEL_WORK => domain.with(|state, _| {
            let taken = state.take_triggers(|trigger| trigger.id == argument.raw() as u64);
            if taken.is_empty() {
                Err(Errno(libc::ENOENT))
            } else {
                Ok(())
            }
        }),
        FI_FLUSH_WORK => {
            let only = argument
                .get()
                .map(|_| counter(domain, argument.cast()))
                .transpose()?;
            domain.with(|state, _| {
                let picked = state
                    .cntrs
                    .iter_mut()
                    .filter(|(index, _)| only.is_none_or(|only| only == *index));
                picked.for_each(|(_, cntr)| cntr.triggers.clear());
                Ok(())
            })
        }
        _ => Err(Errno(libc::ENOSYS)),
    }
}
