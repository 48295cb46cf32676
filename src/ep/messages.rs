//! The calls of fi_msg(3) and fi_tagged(3). An untagged message is a tagged one in a queue of its own.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft_rdm::{Action, Buffers, Span};

use super::{TX_FLAGS, This, gather, inject_flags, post, receive, rx_defaults, tx_defaults};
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
fn message(
    buffers: Buffers,
    address: fi_addr_t,
    tag: Option<u64>,
    data: u64,
    context: u64,
    flags: u64,
) -> Outgoing {
    let class = if tag.is_some() {
        Class::TaggedSend
    } else {
        Class::Send
    };
    Outgoing {
        class,
        address,
        action: Action::Send {
            tag: tag.unwrap_or(0),
        },
        buffers,
        data,
        context,
        flags,
        cntr: None,
    }
}

/// `pattern` is the tag and the bits to ignore.
#[inline(always)]
fn wanted(
    buffers: Buffers,
    address: fi_addr_t,
    pattern: Option<(u64, u64)>,
    context: u64,
    flags: u64,
) -> Incoming {
    let (tag, ignore) = pattern.unwrap_or_default();
    Incoming {
        tagged: pattern.is_some(),
        address,
        tag,
        ignore,
        buffers,
        context,
        flags,
        cntr: None,
    }
}

pub fn untagged(message: &fi_msg) -> fi_msg_tagged {
    let fi_msg {
        msg_iov,
        desc,
        iov_count,
        addr,
        context,
        data,
    } = *message;
    fi_msg_tagged {
        msg_iov,
        desc,
        iov_count,
        addr,
        tag: 0,
        ignore: 0,
        context,
        data,
    }
}

#[inline(always)]
pub fn outgoing<P>(
    call: Arg<P>,
    given: &fi_msg_tagged,
    tagged: bool,
    flags: u64,
) -> Result<Outgoing> {
    // Callers pass on the flags of their fi_info, which may hold these.
    allow_flags(flags, TX_FLAGS | FI_MSG | FI_TAGGED | FI_SEND, "a send")?;
    let buffers = gather(call, given.msg_iov, given.iov_count)?;
    Ok(message(
        buffers,
        given.addr,
        tagged.then_some(given.tag),
        given.data,
        given.context as u64,
        flags,
    ))
}

#[inline(always)]
pub fn incoming<P>(
    call: Arg<P>,
    given: &fi_msg_tagged,
    tagged: bool,
    flags: u64,
) -> Result<Incoming> {
    // Every receive reports remote data and has the data visible, so asking for that changes nothing.
    let idle = FI_MORE
        | FI_MSG
        | FI_TAGGED
        | FI_RECV
        | FI_REMOTE_CQ_DATA
        | FI_TRANSMIT_COMPLETE
        | FI_DELIVERY_COMPLETE;
    allow_flags(
        flags,
        RX_DEFAULTS
            | FI_TRIGGER
            | idle
            | if tagged {
                FI_PEEK | FI_CLAIM | FI_DISCARD
            } else {
                0
            },
        "a receive",
    )?;
    let buffers = if flags & (FI_PEEK | FI_DISCARD) == 0 {
        gather(call, given.msg_iov, given.iov_count)?
    } else {
        Buffers::EMPTY
    };
    Ok(wanted(
        buffers,
        given.addr,
        tagged.then_some((given.tag, given.ignore)),
        given.context as u64,
        flags & !idle,
    ))
}

/// Sends one buffer. `marks` are the tag and the remote data.
#[inline(always)]
fn send_one(
    this: Arg<fid_ep>,
    buffer: Span<'static>,
    to: fi_addr_t,
    marks: (Option<u64>, Option<u64>),
    context: u64,
    flags: u64,
) -> Result<isize> {
    let (domain, node) = (&This::of(this).handle.domain, &This::of(this).node);
    if domain
        .attempt(
            #[inline(always)]
            |state| state.send_quickly(node.load(Relaxed), to, marks, buffer, context, flags),
        )
        .is_some()
    {
        return Ok(0);
    }
    let flags = flags | marks.1.map_or(0, |_| FI_REMOTE_CQ_DATA);
    post(
        this,
        message(
            Buffers::One(buffer),
            to,
            marks.0,
            marks.1.unwrap_or(0),
            context,
            flags,
        ),
    )
}

/// The less common calls share one copy of it.
#[inline(never)]
fn send_any(
    this: Arg<fid_ep>,
    buffer: Span<'static>,
    to: fi_addr_t,
    marks: (Option<u64>, Option<u64>),
    context: u64,
    flags: u64,
) -> Result<isize> {
    send_one(this, buffer, to, marks, context, flags)
}

entry! {
    fn tinject(this: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t, tag: u64) -> isize {
        send_one(this, buffer.buffer(len)?, to, (Some(tag), None), 0, inject_flags(this))
    }

    fn tinjectdata(this: *mut fid_ep, buffer: *const c_void, len: usize, data: u64, to: fi_addr_t, tag: u64) -> isize {
        send_one(this, buffer.buffer(len)?, to, (Some(tag), Some(data)), 0, inject_flags(this))
    }

    fn tsend(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        send_one(this, buffer.buffer(len)?, to, (Some(tag), None), context.raw() as u64, tx_defaults(this))
    }

    fn tsenddata(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, data: u64, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        send_one(this, buffer.buffer(len)?, to, (Some(tag), Some(data)), context.raw() as u64, tx_defaults(this))
    }

    fn tsendv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, to: fi_addr_t, tag: u64, context: *mut c_void) -> isize {
        post(this, message(gather(this, parts.raw(), count)?, to, Some(tag), 0, context.raw() as u64, tx_defaults(this)))
    }

    fn tsendmsg(this: *mut fid_ep, given: *const fi_msg_tagged, flags: u64) -> isize {
        post(this, outgoing(this, given.need()?, true, flags)?)
    }

    fn trecv(this: *mut fid_ep, buffer: *mut c_void, len: usize, _desc: *mut c_void, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize {
        let (buffer, context, flags) = (buffer.buffer(len)?, context.raw() as u64, rx_defaults(this) & !FI_MULTI_RECV);
        let (domain, node) = (&This::of(this).handle.domain, &This::of(this).node);
        match domain.attempt(#[inline(always)] |state| state.receive_quickly(node.load(Relaxed), from, (tag, ignore), buffer, context, flags)) {
            Some(()) => Ok(0),
            None => receive(this, wanted(Buffers::One(buffer), from, Some((tag, ignore)), context, flags)),
        }
    }

    fn trecvv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, from: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize {
        receive(this, wanted(gather(this, parts.raw(), count)?, from, Some((tag, ignore)), context.raw() as u64, rx_defaults(this) & !FI_MULTI_RECV))
    }

    fn trecvmsg(this: *mut fid_ep, given: *const fi_msg_tagged, flags: u64) -> isize {
        receive(this, incoming(this, given.need()?, true, flags)?)
    }

    fn inject(this: *mut fid_ep, buffer: *const c_void, len: usize, to: fi_addr_t) -> isize {
        send_any(this, buffer.buffer(len)?, to, (None, None), 0, inject_flags(this))
    }

    fn injectdata(this: *mut fid_ep, buffer: *const c_void, len: usize, data: u64, to: fi_addr_t) -> isize {
        send_any(this, buffer.buffer(len)?, to, (None, Some(data)), 0, inject_flags(this))
    }

    fn send(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, to: fi_addr_t, context: *mut c_void) -> isize {
        send_any(this, buffer.buffer(len)?, to, (None, None), context.raw() as u64, tx_defaults(this))
    }

    fn senddata(this: *mut fid_ep, buffer: *const c_void, len: usize, _desc: *mut c_void, data: u64, to: fi_addr_t, context: *mut c_void) -> isize {
        send_any(this, buffer.buffer(len)?, to, (None, Some(data)), context.raw() as u64, tx_defaults(this))
    }

    fn sendv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, to: fi_addr_t, context: *mut c_void) -> isize {
        post(this, message(gather(this, parts.raw(), count)?, to, None, 0, context.raw() as u64, tx_defaults(this)))
    }

    fn sendmsg(this: *mut fid_ep, given: *const fi_msg, flags: u64) -> isize {
        post(this, outgoing(this, &untagged(given.need()?), false, flags)?)
    }

    fn recv(this: *mut fid_ep, buffer: *mut c_void, len: usize, _desc: *mut c_void, from: fi_addr_t, context: *mut c_void) -> isize {
        receive(this, wanted(Buffers::One(buffer.buffer(len)?), from, None, context.raw() as u64, rx_defaults(this)))
    }

    fn recvv(this: *mut fid_ep, parts: *const iovec, _desc: *mut *mut c_void, count: usize, from: fi_addr_t, context: *mut c_void) -> isize {
        receive(this, wanted(gather(this, parts.raw(), count)?, from, None, context.raw() as u64, rx_defaults(this)))
    }

    fn recvmsg(this: *mut fid_ep, given: *const fi_msg, flags: u64) -> isize {
        receive(this, incoming(this, &untagged(given.need()?), false, flags)?)
    }
}
