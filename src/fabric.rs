//! The fabric, which only counts what was opened from it.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use crate::error::{Errno, Result};
use crate::ffi::{Arg, Object, entry, fid_ops, header, missing, table};
use crate::info::FABRIC_NAME;
use crate::{cntr, cq, domain, eq, sets};

/// Whatever is opened from the fabric holds a clone.
pub struct Fabric {
    pub api_version: u32,
    pub generation: u32,
}

/// An event queue's or a wait set's hold on its fabric. A forked child may open new ones from an inherited fabric.
pub struct Origin {
    _fabric: Arc<Fabric>,
    generation: u32,
}

impl Origin {
    pub fn new(fabric: Arc<Fabric>) -> Origin {
        Origin {
            _fabric: fabric,
            generation: weft_os::generation(),
        }
    }

    /// Whether this is a forked child's copy, whose locks the parent's threads may have held.
    pub fn is_inherited(&self) -> bool {
        self.generation != weft_os::generation()
    }

    pub fn check_owner(&self) -> Result {
        require!(
            !self.is_inherited(),
            FI_EOPBADSTATE,
            "this object belongs to the parent process"
        );
        Ok(())
    }
}

type This = Object<fid_fabric, Arc<Fabric>>;

pub fn of(this: Arg<fid_fabric>) -> Arc<Fabric> {
    This::of(this).clone()
}

static FID_OPS: fi_ops = fid_ops(close);
static OPS: fi_ops_fabric = fi_ops_fabric {
    size: size_of::<fi_ops_fabric>(),
    domain: Some(domain::open),
    passive_ep: missing(),
    eq_open: Some(eq::open),
    wait_open: Some(sets::open_wait_set),
    trywait: Some(trywait),
    domain2: Some(domain::open_with_flags),
};

/// Whether it is safe to block on the object's descriptor, which is then sure to signal its next event.
fn may_block(fid: Arg<fid>) -> Result<bool> {
    let answer = cq::may_block(fid)
        .or_else(|| cntr::may_block(fid))
        .or_else(|| eq::may_block(fid))
        .or_else(|| sets::may_block(fid));
    answer.unwrap_or_else(|| {
        Err(fault!(
            libc::EINVAL,
            "fi_trywait takes weft's queues, counters and wait sets"
        ))
    })
}

entry! {
    pub fn open(attr: *mut fi_fabric_attr, out: *mut *mut fid_fabric, context: *mut c_void) -> c_int {
        let api_version = attr.need()?.api_version;
        if attr.inner(attr.need()?.name).text().is_some_and(|name| name != FABRIC_NAME) {
            return Err(Errno(libc::ENODATA));
        }
        let fid = fid_fabric { fid: header(FI_CLASS_FABRIC, context, &FID_OPS), ops: table(&OPS), api_version };
        This::publish(out, fid, Arc::new(Fabric { api_version, generation: weft_os::generation() }))
    }

    fn close(this: *mut fid) -> c_int {
        require!(Arc::strong_count(This::of(this)) == 1 || This::of(this).generation != weft_os::generation(), libc::EBUSY, "the fabric still has domains or event queues");
        This::free(this)
    }

    fn trywait(_this: *mut fid_fabric, fids: *mut *mut fid, count: c_int) -> c_int {
        for fid in fids.array(count.max(0) as usize)? {
            if !may_block(fids.inner(*fid))? {
                return Err(Errno(libc::EAGAIN));
            }
        }
        Ok(0)
    }
}
