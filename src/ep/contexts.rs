//! Scalable endpoints and shared contexts.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use weft_rdm::QUEUE_LIMIT;
use weft_rdm::wire::MAX_TARGETS;

use super::{This, create, new_context, publish, rx_defaults, tx_defaults};
use crate::core::{Context, NodeSpec, Role};
use crate::domain;
use crate::error::Result;
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header, missing, table};
use crate::info::{INJECT_SIZE, IOV_LIMIT, RX_DEFAULTS, TX_DEFAULTS};

/// Transmitting needs no resource per context, so a shared one only counts the endpoints that hold a clone.
type SharedTx = Object<fid_stx, (Handle, Arc<()>)>;

static SHARED_TX_FID_OPS: fi_ops = fid_ops(close_shared_tx);
static SHARED_TX_OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: missing(),
    getopt: missing(),
    setopt: missing(),
    tx_ctx: missing(),
    rx_ctx: missing(),
    rx_size_left: missing(),
    tx_size_left: missing(),
};

pub fn shared_tx_of(other: Arg<fid>) -> Option<Arc<()>> {
    SharedTx::checked(other, &SHARED_TX_FID_OPS).map(|(_, users)| users.clone())
}

/// Adds context `number` of a scalable endpoint: `side` is 0 to transmit and 1 to receive.
fn add(scalable: Arg<fid_ep>, side: usize, number: c_int) -> Result<Handle> {
    let parent = &This::of(scalable).handle;
    let index = parent.with(|state, index| {
        let (whole, role) = (
            &state.contexts[index],
            [Role::Transmit(index), Role::Receive(index)][side],
        );
        require!(
            whole.role == Role::Scalable,
            libc::ENOSYS,
            "only a scalable endpoint has contexts"
        );
        require!(
            (number as usize) < whole.limits[side],
            libc::EINVAL,
            "the endpoint has {} such contexts",
            whole.limits[side]
        );
        let number = number as u8;
        require!(
            !state
                .contexts
                .iter()
                .any(|(_, other)| (other.role, other.number) == (role, number)),
            libc::EBUSY,
            "that context is already open"
        );
        let context = Context {
            number,
            eq: whole.eq.clone(),
            min_multi_recv: whole.min_multi_recv,
            ..new_context(role, whole.caps, whole.spec.clone())
        };
        state.contexts[index].dependants += 1;
        Ok(state.contexts.insert(context))
    })?;
    Ok(Handle {
        domain: parent.domain.clone(),
        index,
    })
}

entry! {
    pub fn open_scalable(domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        create(domain, info, Role::Scalable, out, context)
    }

    pub fn open_transmit(this: *mut fid_ep, number: c_int, attr: *mut fi_tx_attr, out: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        let flags = attr.get().map_or(tx_defaults(this), |attr| attr.op_flags);
        allow_flags(flags, TX_DEFAULTS, "fi_tx_context")?;
        if let Some(&asked) = attr.get() {
            let size = asked.size.max(QUEUE_LIMIT);
            attr.put(0, fi_tx_attr { size, inject_size: INJECT_SIZE, iov_limit: IOV_LIMIT, rma_iov_limit: MAX_TARGETS, ..asked });
        }
        publish(out, FI_CLASS_TX_CTX, context, add(this, 0, number)?, [flags, 0], false)
    }

    pub fn open_receive(this: *mut fid_ep, number: c_int, attr: *mut fi_rx_attr, out: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        let flags = attr.get().map_or(rx_defaults(this), |attr| attr.op_flags);
        allow_flags(flags, RX_DEFAULTS, "fi_rx_context")?;
        if let Some(&asked) = attr.get() {
            attr.put(0, fi_rx_attr { size: asked.size.max(QUEUE_LIMIT), iov_limit: IOV_LIMIT, ..asked });
        }
        publish(out, FI_CLASS_RX_CTX, context, add(this, 1, number)?, [0, flags], false)
    }

    pub fn open_shared_rx(domain: *mut fid_domain, attr: *mut fi_rx_attr, out: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        let flags = attr.get().map_or(0, |attr| attr.op_flags);
        allow_flags(flags, FI_COMPLETION, "fi_srx_context")?;
        let spec = NodeSpec { source: None, key: None, traffic_class: None, shared_memory: true };
        let handle = domain::add(domain, |state| Ok(state.contexts.insert(new_context(Role::SharedReceive, 0, spec))))?;
        publish(out, FI_CLASS_SRX_CTX, context, handle, [0, flags], false)
    }

    pub fn open_shared_tx(domain: *mut fid_domain, _attr: *mut fi_tx_attr, out: *mut *mut fid_stx, context: *mut c_void) -> c_int {
        let handle = domain::add(domain, |state| Ok(state.others += 1).map(|()| 0))?;
        let fid = fid_stx { fid: header(FI_CLASS_STX_CTX, context, &SHARED_TX_FID_OPS), ops: table(&SHARED_TX_OPS) };
        SharedTx::publish(out, fid, (handle, Arc::default()))
    }

    fn close_shared_tx(this: *mut fid) -> c_int {
        let (handle, users) = SharedTx::of(this);
        if handle.domain.is_inherited() {
            return Ok(0);
        }
        require!(Arc::strong_count(users) == 1, libc::EBUSY, "the shared context is still bound to an endpoint");
        handle.with(|state, _| Ok(state.others -= 1))?;
        SharedTx::free(this)
    }
}
