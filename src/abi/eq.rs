//! The calls of fi_eq(3).

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use libfabric_sys::*;

use super::cq;
use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, FabricFid, Kind, NO_CALLS, Object, table};
use super::wait::{self, Member, Membership};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::{Context, Eq, Event, ReadMode};

pub struct Inner {
    pub queue: Arc<Eq>,
    membership: Membership,
    flags: u64,
}

type EqFid = Object<fid_eq, Inner>;

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<EqFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        control: entry(control),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_eq = unsafe {
    fi_ops_eq {
        size: size_of::<fi_ops_eq>(),
        read: entry(read),
        readerr: entry(read_error),
        write: entry(write),
        sread: entry(wait),
        strerror: entry(cq::strerror),
    }
};

pub fn open(
    fabric: &FabricFid,
    attr: &fi_eq_attr,
    out: Out<*mut fid_eq>,
    context: Context,
) -> Result {
    allow_flags(attr.flags, FI_WRITE | FI_AFFINITY, "fi_eq_open")?;
    // SAFETY: the caller's promise.
    let (waker, membership) = unsafe { wait::choose(attr.wait_obj, attr.wait_set) }?;
    let queue = Arc::new(Eq::new((*fabric).clone(), waker));
    membership.join(Member::Eq(Arc::downgrade(&queue)));
    let (flags, ops) = (attr.flags, table(&OPS));
    let eq = Inner {
        queue,
        membership,
        flags,
    };
    let wrap = |fid| fid_eq { fid, ops };
    KIND.create(FI_CLASS_EQ, context, eq, wrap).publish(out)
}

fn close(this: Closing<EqFid>) -> Result {
    if this.queue.origin().is_inherited() {
        return Ok(());
    }
    let member = Member::Eq(Arc::downgrade(&this.queue));
    // A thread in fi_wait holds a clone only while it has the set's lock.
    this.membership.leave(member, || {
        let is_free = Arc::strong_count(&this.queue) == 1;
        require!(is_free, EBUSY, "the event queue is still bound");
        Ok(())
    })?;
    this.free()
}

fn control(this: &EqFid, command: c_int, out: *mut c_void) -> Result {
    // SAFETY: the caller's promise.
    this.queue
        .with_waker(|waker| unsafe { wait::describe(waker.fd(), command, out) })
}

fn mode(flags: u64) -> ReadMode {
    match flags & FI_PEEK {
        0 => ReadMode::Take,
        _ => ReadMode::Peek,
    }
}

fn read(this: &EqFid, kind: Out<u32>, out: *mut c_void, room: usize, flags: u64) -> Result<usize> {
    let event = this.queue.read(room, mode(flags))?;
    kind.put(event.kind);
    // SAFETY: the caller's promise.
    Ok(unsafe { memory::put_bytes(out, room, &event.bytes) })
}

fn wait(
    this: &EqFid,
    kind: Out<u32>,
    out: *mut c_void,
    room: usize,
    timeout: c_int,
    flags: u64,
) -> Result<usize> {
    let event = this.queue.wait(room, mode(flags), timeout)?;
    kind.put(event.kind);
    // SAFETY: the caller's promise.
    Ok(unsafe { memory::put_bytes(out, room, &event.bytes) })
}

/// Only a join fails, and API versions before 1.5, whose entry is shorter, have none.
fn read_error(this: &EqFid, out: *mut fi_eq_err_entry, _flags: u64) -> Result<usize> {
    require!(!out.is_null(), EINVAL, "a required pointer is null");
    let (join, error) = this.queue.read_failure()?;
    // SAFETY: the caller's promise.
    let out = unsafe { &mut *out };
    *out = fi_eq_err_entry {
        fid: join.group as _,
        context: join.context.0 as _,
        data: 0,
        err: Errno::from(error).code(),
        prov_errno: error as c_int,
        err_data: out.err_data,
        err_data_size: 0,
    };
    Ok(size_of::<fi_eq_err_entry>())
}

fn write(this: &EqFid, kind: u32, bytes: *const c_void, len: usize, _flags: u64) -> Result<usize> {
    require!(
        this.flags & FI_WRITE != 0,
        EINVAL,
        "the event queue was opened without FI_WRITE"
    );
    // SAFETY: the caller's promise.
    let bytes = unsafe { memory::buffer(bytes, len) }?.view().to_vec();
    this.queue.write(Event { kind, bytes }).map(|()| len)
}
