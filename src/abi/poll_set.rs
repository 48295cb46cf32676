//! Poll sets, as fi_poll(3) describes.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use parking_lot::Mutex;

use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, DomainFid, Fid, Kind, NO_CALLS, Object, table};
use super::{cntr, cq};
use crate::domain::{Handle, OutputHandle};
use crate::error::{Result, allow_flags};
use crate::objects::{Context, OutputId};

pub struct PollSet {
    handle: Handle<()>,
    members: Mutex<Vec<(OutputId, OutputHandle, Context)>>,
}

type SetFid = Object<fid_poll, PollSet>;

// SAFETY: each function is the call that its slot names.
static KIND: Kind<SetFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_poll = unsafe {
    fi_ops_poll {
        size: size_of::<fi_ops_poll>(),
        poll: entry(poll),
        poll_add: entry(add),
        poll_del: entry(delete),
    }
};

/// The completion queue or counter behind `object`.
pub fn find_output(object: Fid<'_>) -> Option<&OutputHandle> {
    let cq = cq::KIND.find(object).map(|cq| cq.as_ref());
    let cntr = cntr::KIND.find(object).map(|cntr| cntr.as_ref());
    Some(cq.or(cntr)?.handle())
}

fn member(this: &SetFid, object: Fid) -> Result<(OutputId, OutputHandle)> {
    let output = find_output(object)
        .ok_or_else(|| fault!(EINVAL, "a poll set takes completion queues and counters"))?;
    Ok((output.handle().key_in(&this.handle.domain)?, output.clone()))
}

pub fn open(domain: &DomainFid, attr: Option<&fi_poll_attr>, out: Out<*mut fid_poll>) -> Result {
    allow_flags(attr.map_or(0, |attr| attr.flags), 0, "fi_poll_open")?;
    let handle = Handle::new(domain, |state| Ok(state.others += 1))?;
    let (members, ops) = (Mutex::default(), table(&OPS));
    let (set, wrap) = (PollSet { handle, members }, |fid| fid_poll { fid, ops });
    KIND.create(FI_CLASS_POLL, Context::NONE, set, wrap)
        .publish(out)
}

fn close(this: Closing<SetFid>) -> Result {
    let handle = this.handle.clone();
    let is_free = handle.domain.is_inherited() || this.members.lock().is_empty();
    require!(is_free, EBUSY, "the poll set still has members");
    this.close(handle, |state, ()| Ok(state.others -= 1))
}

fn add(this: &SetFid, object: Fid, flags: u64) -> Result {
    allow_flags(flags, 0, "fi_poll_add")?;
    let ((id, output), mut members) = (member(this, object)?, this.members.lock());
    if members.iter().all(|(other, ..)| *other != id) {
        this.handle
            .with(|state, ()| Ok(state.objects.outputs.bind(id)))?;
        members.push((id, output, object.context()));
    }
    Ok(())
}

fn delete(this: &SetFid, object: Fid, _flags: u64) -> Result {
    let ((id, _), mut members) = (member(this, object)?, this.members.lock());
    let removed = members.extract_if(.., |(other, ..)| *other == id).count();
    require!(removed > 0, ENOENT, "the object is not in the poll set");
    this.handle
        .with(|state, ()| Ok(state.objects.outputs.unbind(id)))
}

fn poll(this: &SetFid, contexts: *mut *mut c_void, count: c_int) -> Result<usize> {
    this.handle.domain.check_origin()?;
    let mut members = this.members.lock();
    // So that a short array does not always miss the same members.
    let turn = members.len().min(1);
    members.rotate_left(turn);
    let mut found = 0;
    for (_, output, context) in members.iter() {
        if found < count.max(0) as usize && output.take_news()? {
            // SAFETY: the caller promises room for `count`.
            unsafe { memory::put(contexts, found, context.0 as _) };
            found += 1;
        }
    }
    Ok(found)
}
