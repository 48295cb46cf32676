//! The calls of fi_fabric(3).

use std::ffi::c_int;
use std::sync::Arc;

use libfabric_sys::*;

use super::entry::{entry, missing};
use super::info::FABRIC_NAME;
use super::memory::{self, Out};
use super::object::{Closing, FabricFid, Fid, Kind, NO_CALLS, table};
use super::{domain, eq, poll_set, wait};
use crate::domain::{Caller, OutputHandle};
use crate::error::{Errno, Result};
use crate::objects::{Context, Fabric, Origin};

// SAFETY: each function is the call that its slot names.
static KIND: Kind<FabricFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_fabric = unsafe {
    fi_ops_fabric {
        size: size_of::<fi_ops_fabric>(),
        domain: entry(domain::open),
        passive_ep: missing(),
        eq_open: entry(eq::open),
        wait_open: entry(wait::open),
        trywait: entry(trywait),
        domain2: entry(domain::open_with_flags),
    }
};

pub fn open(attr: &fi_fabric_attr, out: Out<*mut fid_fabric>, context: Context) -> Result {
    // SAFETY: the caller's promise.
    if unsafe { memory::text(attr.name) }.is_some_and(|name| name != FABRIC_NAME) {
        return Err(Errno::new(libc::ENODATA));
    }
    let (api_version, origin, ops) = (attr.api_version, Origin::here(), table(&OPS));
    let fabric = Arc::new(Fabric {
        api_version,
        origin,
    });
    let wrap = |fid| fid_fabric {
        fid,
        ops,
        api_version,
    };
    KIND.create(FI_CLASS_FABRIC, context, fabric, wrap)
        .publish(out)
}

fn close(this: Closing<FabricFid>) -> Result {
    let is_free = Arc::strong_count(&this) == 1 || this.origin.is_inherited();
    require!(
        is_free,
        EBUSY,
        "the fabric still has domains or event queues"
    );
    this.free()
}

/// Whether it is safe to block on the object's descriptor, which then signals its next event.
fn arm(object: Fid) -> Result<bool> {
    if let Some(output) = poll_set::find_output(object) {
        let what = match output {
            OutputHandle::Cq(_) => "completion queue",
            OutputHandle::Cntr(_) => "counter",
        };
        require!(
            output.waker().can_wait(),
            EINVAL,
            "the {what} was opened with FI_WAIT_NONE"
        );
        output.arm(Caller::Owner)
    } else if let Some(eq) = eq::KIND.find(object) {
        eq.queue.arm()
    } else if let Some(set) = wait::KIND.find(object) {
        set.arm()
    } else {
        Err(fault!(
            EINVAL,
            "fi_trywait takes weft's queues, counters and wait sets"
        ))
    }
}

fn trywait(_: &FabricFid, fids: *mut *mut fid, count: c_int) -> Result {
    // SAFETY: the caller's promise.
    for fid in unsafe { memory::array(fids, count.max(0) as usize) }? {
        // SAFETY: the caller's promise.
        if !arm(unsafe { Fid::new(*fid) })? {
            return Err(Errno::AGAIN);
        }
    }
    Ok(())
}
