//! The calls of fi_msg(3) and fi_tagged(3). An untagged message is a tagged one in a queue of its own.

use std::ffi::c_void;

use libfabric_sys::*;
use weft_rdm::{Action, Buffers};

use super::{TX_FLAGS, gather, inject_flags, post, receive, rx_defaults, tx_defaults};
use crate::core::{Class, Incoming, Outgoing};
use crate::error::Result;
use crate::ffi::{Arg, allow_flags, entry};
use crate::info::RX_DEFAULTS;

pub static UNTAGGED_OPS: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};
pub static TAGGED_OPS: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
};

#[inline(always)]
fn message(buffers: Buffers, address: fi_addr_t, tag: Option<u64>, data: u64, context: u64, flags: u64) -> Outgoing {
    let class = if tag.is_some() { Class::TaggedSend } else { Class::Send };
    Outgoing {
        class,
        address,
        action: Action::Send { tag: tag.unwrap_or(0) },
        buffers,
        data,
        context,
        flags,
        cntr: None,
    }
}

/// `pattern` is the tag and the bits to ignore.
#[inline(always)]
fn wanted(buffers: Buffers, address: fi_addr_t, pattern: Option<(u64, u64)>, context: u64, flags: u64) -> Incoming {
    let (tag, ignore) = pattern.unwrap_or_default();
    Incoming { tagged: pattern.is_some(), address, tag, ignore, buffers, context, flags, cntr: None }
}

pub fn untagged(message: &fi_msg) -> fi_msg_tagged {
    let fi_msg { msg_iov, desc, iov_count, addr, context, data } = *message;
    fi_msg_tagged { msg_iov, desc, iov_count, addr, tag: 0, ignore: 0, context, data }
}

#[inline(always)]
pub fn outgoing<P>(call: Arg<P>, given: &fi_msg_tagged, tagged: bool, flags: u64) -> Result<Outgoing> {
    // Callers pass on the flags of their fi_info, which may hold these.
    allow_flags(flags, TX_FLAGS | FI_MSG | FI_TAGGED | FI_SEND, "a send")?;
    let buffers = gather(call, given.msg_iov, given.iov_count)?;
    Ok(message(buffers, given.addr, tagged.then_some(given.tag), given.data, given.context as u64, flags))
}

#[inline(always)]
pub fn incoming<P>(call: Arg<P>, given: &fi_msg_tagged, tagged: bool, flags: u64) -> Result<Incoming> {
    // Every receive reports remote data and has the data visible, so asking for that changes nothing.
    let idle = FI_MORE | FI_MSG | FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE;
    allow_flags(
        flags,
        RX_DEFAULTS | FI_TRIGGER | idle | if tagged { FI_PEEK | FI_CLAIM | FI_DISCARD } else { 0 },
        "a receive",
    )?;
    let buffers = if flags & (FI_PEEK | FI_DISCARD) == 0 {
        gather(call, given.msg_iov, given.iov_count)?
    } else {
        Buffers::EMPTY
    };
    Ok(wanted(buffers, given.addr, tagged.then_some((given.tag, given.ignore)), given.context as u64, flags & !idle))
}

#[inline(always)]
fn one(buffer: Arg<c_void>, len: usize) -> Result<Buffers> {
    buffer.buffer(len).map(Buffers::One)
}

/// The less common calls share one copy of the send path.
#[inline(never)]
pub(super) fn post_shared(this: Arg<fid_ep>, op: Outgoing) -> Result<isize> {
    post(this, op)
}

#[inline(never)]
fn receive_shared(this: Arg<fid_ep>, op: Incoming) -> Result<isize> {
    receive(this, op)
}

entry! {
    fn tinject(this: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t, tag: u64) -> isize {
        post(this, message(one(buffer, len)?, to, Some(tag), 0, 0, inject_flags(this)))
    }

    fn tinjectdata(this: *mut fid_ep, buffer: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) -> isize {
        post(this, message(one(buffer, len)?, to, Some(tag), data, 0, inject_flags(this) | FI_REMOTE_CQ_DATA))
    }

    fn tsend(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        post(this, message(one(buffer, len)?, to, Some(tag), 0, context.raw() as u64, tx_defaults(this)))
    }

    fn tsenddata(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, data: u64, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        post(this, message(one(buffer, len)?, to, Some(tag), data, context.raw() as u64, tx_defaults(this) | FI_REMOTE_CQ_DATA))
    }

    fn tsendv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        post_shared(this, message(gather(this, parts.raw(), count)?, to, Some(tag), 0, context.raw() as u64, tx_defaults(this)))
    }

    fn tsendmsg(this: *mut fid_ep, given: *const fi_msg_tagged, flags: u64) -> isize {
        post_shared(this, outgoing(this, given.need()?, true, flags)?)
    }

    fn trecv(this: *mut fid_ep, buffer: *mut c_void, len: usize, _desc: *mut c_void, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize {
        receive(this, wanted(one(buffer, len)?, from, Some((tag, ignore)), context.raw() as u64, rx_defaults(this) & !FI_MULTI_RECV))
    }

    fn trecvv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize {
        receive_shared(this, wanted(gather(this, parts.raw(), count)?, from, Some((tag, ignore)), context.raw() as u64, rx_defaults(this) & !FI_MULTI_RECV))
    }

    fn trecvmsg(this: *mut fid_ep, given: *const fi_msg_tagged, flags: u64) -> isize {
        receive_shared(this, incoming(this, given.need()?, true, flags)?)
    }

    fn inject(this: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t) -> isize {
        post_shared(this, message(one(buffer, len)?, to, None, 0, 0, inject_flags(this)))
    }

    fn injectdata(this: *mut fid_ep, buffer: *const c_void, len: usize, data: u64, to: fi_addr_t) -> isize {
        post_shared(this, message(one(buffer, len)?, to, None, data, 0, inject_flags(this) | FI_REMOTE_CQ_DATA))
    }

    fn send(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, to: fi_addr_t, context: *mut c_void) -> isize {
        post_shared(this, message(one(buffer, len)?, to, None, 0, context.raw() as u64, tx_defaults(this)))
    }

    fn senddata(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, data: u64, to: fi_addr_t, context: *mut c_void) -> isize {
        post_shared(this, message(one(buffer, len)?, to, None, data, context.raw() as u64, tx_defaults(this) | FI_REMOTE_CQ_DATA))
    }

    fn sendv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, to: fi_addr_t, context: *mut c_void) -> isize {
        post_shared(this, message(gather(this, parts.raw(), count)?, to, None, 0, context.raw() as u64, tx_defaults(this)))
    }

    fn sendmsg(this: *mut fid_ep, given: *const fi_msg, flags: u64) -> isize {
        post_shared(this, outgoing(this, &untagged(given.need()?), false, flags)?)
    }

    fn recv(this: *mut fid_ep, buffer: *mut c_void, len: usize, _desc: *mut c_void, from: fi_addr_t, context: *mut c_void) -> isize {
        receive_shared(this, wanted(one(buffer, len)?, from, None, context.raw() as u64, rx_defaults(this)))
    }

    fn recvv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, from: fi_addr_t, context: *mut c_void) -> isize {
        receive_shared(this, wanted(gather(this, parts.raw(), count)?, from, None, context.raw() as u64, rx_defaults(this)))
    }

    fn recvmsg(this: *mut fid_ep, given: *const fi_msg, flags: u64) -> isize {
        receive_shared(this, incoming(this, &untagged(given.need()?), false, flags)?)
    }
}
