//! The calls of fi_cntr(3).

use std::ffi::c_int;

use libfabric_sys::*;

use super::entry::entry;
use super::memory::Out;
use super::object::{DomainFid, Kind, NO_CALLS, Object, table};
use super::wait::{self, Output};
use crate::domain::{CntrHandle, OutputHandle, Waited};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::{Change, Cntr, Context};

pub struct Inner {
    pub cntr: CntrHandle,
    output: Output,
}

impl AsRef<Output> for Inner {
    fn as_ref(&self) -> &Output {
        &self.output
    }
}

type CntrFid = Object<fid_cntr, Inner>;

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<CntrFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(wait::close_output::<fid_cntr, Inner>),
        control: entry(wait::control_output::<fid_cntr, Inner>),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_cntr = unsafe {
    fi_ops_cntr {
        size: size_of::<fi_ops_cntr>(),
        read: entry(|this: &CntrFid| this.cntr.read(Cntr::value)),
        readerr: entry(|this: &CntrFid| this.cntr.read(Cntr::show_errors)),
        add: entry(|this: &CntrFid, count: u64| this.cntr.write(Change::Add(count))),
        set: entry(|this: &CntrFid, value: u64| this.cntr.write(Change::Set(value))),
        wait: entry(wait),
        adderr: entry(|this: &CntrFid, count: u64| this.cntr.write(Change::AddErrors(count))),
        seterr: entry(|this: &CntrFid, value: u64| this.cntr.write(Change::SetErrors(value))),
    }
};

pub fn open(
    domain: &DomainFid,
    attr: &fi_cntr_attr,
    out: Out<*mut fid_cntr>,
    context: Context,
) -> Result {
    allow_flags(attr.flags, 0, "fi_cntr_open")?;
    require!(
        attr.events == FI_CNTR_EVENTS_COMP,
        ENOSYS,
        "counters count completions, not bytes"
    );
    // SAFETY: the caller's promise.
    let (waker, membership) = unsafe { wait::choose(attr.wait_obj, attr.wait_set) }?;
    let cntr = CntrHandle::open(domain, waker)?;
    let output = Output::new(OutputHandle::Cntr(cntr.clone()), membership);
    let ops = table(&OPS);
    let wrap = |fid| fid_cntr { fid, ops };
    KIND.create(FI_CLASS_CNTR, context, Inner { cntr, output }, wrap)
        .publish(out)
}

/// fi_cntr(3) rules this out under `FI_WAIT_NONE`, but programs do it, and it needs no wait object.
fn wait(this: &CntrFid, threshold: u64, timeout: c_int) -> Result {
    let errors = this.cntr.object.errors_shown();
    let waited = this.cntr.wait(timeout, |cntr| {
        if cntr.value() >= threshold {
            return Some(Ok(()));
        }
        (cntr.show_errors() != errors).then_some(Err(Errno::new(FI_EAVAIL)))
    })?;
    match waited {
        Waited::Ready(outcome) => outcome,
        Waited::TimedOut => Err(Errno::new(libc::ETIMEDOUT)),
        Waited::Interrupted => Err(Errno::new(libc::EINTR)),
    }
}
