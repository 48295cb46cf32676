//! The calls of fi_rma(3).

use std::ffi::c_void;

use libfabric_sys::*;
use weft_rdm::wire::{MAX_TARGETS, Target, Targets};
use weft_rdm::{Action, Buffers, Span};

use super::{TX_FLAGS, gather, inject_flags, post, post_inline, tx_defaults};
use crate::core::{Class, Outgoing};
use crate::error::Result;
use crate::ffi::{Arg, allow_flags, entry};

pub static OPS: fi_ops_rma = fi_ops_rma {
    size: size_of::<fi_ops_rma>(),
    read: Some(read),
    readv: Some(readv),
    readmsg: Some(readmsg),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    writedata: Some(writedata),
    injectdata: Some(injectdata),
};

/// The remote ranges of an operation on `len` bytes. Any excess in them is left untouched.
pub fn targets(ranges: impl Iterator<Item = Target>, len: usize) -> Result<Targets> {
    let mut left = len as u64;
    let trimmed = ranges.map(|range| {
        let len = range.len.min(left);
        left -= len;
        Target { len, ..range }
    });
    let targets = Targets::new(trimmed).ok_or_else(|| {
        fault!(
            libc::EINVAL,
            "more remote ranges than rma_iov_limit, {MAX_TARGETS}"
        )
    })?;
    require!(
        left == 0,
        libc::EINVAL,
        "the remote ranges are {left} bytes shorter than the local buffers"
    );
    Ok(targets)
}

#[inline(always)]
fn operation(
    buffers: Buffers,
    address: fi_addr_t,
    targets: Targets,
    write: bool,
    context: u64,
    flags: u64,
) -> Outgoing {
    let (class, action) = if write {
        (Class::Write, Action::Write { targets })
    } else {
        (Class::Read, Action::Read { targets })
    };
    Outgoing {
        class,
        address,
        action,
        buffers,
        data: 0,
        context,
        flags,
        cntr: None,
    }
}

/// An operation on one remote range, given as an address and a key.
#[inline(always)]
fn simple(
    buffers: Buffers,
    peer: fi_addr_t,
    (addr, key): (u64, u64),
    write: bool,
    context: u64,
    flags: u64,
) -> Outgoing {
    let targets = Targets::one(Target {
        addr,
        len: buffers.len() as u64,
        key,
    });
    operation(buffers, peer, targets, write, context, flags)
}

#[inline(never)]
fn write_one(
    this: Arg<fid_ep>,
    buffer: Span<'static>,
    (peer, addr, key): (fi_addr_t, u64, u64),
    data: u64,
    context: u64,
    flags: u64,
) -> Result<isize> {
    post_inline(
        this,
        Outgoing {
            data,
            ..simple(
                Buffers::One(buffer),
                peer,
                (addr, key),
                true,
                context,
                flags,
            )
        },
    )
}

pub fn outgoing<P>(call: Arg<P>, given: &fi_msg_rma, write: bool, flags: u64) -> Result<Outgoing> {
    let allowed = TX_FLAGS & if write { u64::MAX } else { !FI_REMOTE_CQ_DATA };
    allow_flags(
        flags,
        allowed | FI_RMA | FI_READ | FI_WRITE,
        "a read or write",
    )?;
    let buffers = gather(call, given.msg_iov, given.iov_count)?;
    let ranges = call.inner(given.rma_iov).array(given.rma_iov_count)?.iter();
    let targets = targets(
        ranges.map(|range| Target {
            addr: range.addr,
            len: range.len as u64,
            key: range.key,
        }),
        buffers.len(),
    )?;
    Ok(Outgoing {
        data: given.data,
        ..operation(
            buffers,
            given.addr,
            targets,
            write,
            given.context as u64,
            flags,
        )
    })
}

entry! {
    fn read(this: *mut fid_ep, buffer: *mut c_void, len: usize, _desc: *mut c_void, peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize {
        post_inline(this, simple(Buffers::One(buffer.buffer(len)?), peer, (addr, key), false, context.raw() as u64, tx_defaults(this)))
    }

    fn readv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize {
        post(this, simple(gather(this, parts.raw(), count)?, peer, (addr, key), false, context.raw() as u64, tx_defaults(this)))
    }

    fn readmsg(this: *mut fid_ep, given: *const fi_msg_rma, flags: u64) -> isize {
        post(this, outgoing(this, given.need()?, false, flags)?)
    }

    fn write(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize {
        write_one(this, buffer.buffer(len)?, (peer, addr, key), 0, context.raw() as u64, tx_defaults(this))
    }

    fn writev(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize {
        post(this, simple(gather(this, parts.raw(), count)?, peer, (addr, key), true, context.raw() as u64, tx_defaults(this)))
    }

    fn writemsg(this: *mut fid_ep, given: *const fi_msg_rma, flags: u64) -> isize {
        post(this, outgoing(this, given.need()?, true, flags)?)
    }

    fn inject(this: *mut fid_ep, buffer: *const c_void, len: usize, peer: fi_addr_t, addr: u64, key: u64) -> isize {
        write_one(this, buffer.buffer(len)?, (peer, addr, key), 0, 0, inject_flags(this))
    }

    fn writedata(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, data: u64, peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize {
        let flags = tx_defaults(this) | FI_REMOTE_CQ_DATA;
        write_one(this, buffer.buffer(len)?, (peer, addr, key), data, context.raw() as u64, flags)
    }

    fn injectdata(this: *mut fid_ep, buffer: *const c_void, len: usize, data: u64, peer: fi_addr_t, addr: u64, key: u64) -> isize {
        let flags = inject_flags(this) | FI_REMOTE_CQ_DATA;
        write_one(this, buffer.buffer(len)?, (peer, addr, key), data, 0, flags)
    }
}
