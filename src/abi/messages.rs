//! The calls of fi_msg(3) and fi_tagged(3). An untagged message is one in a queue of its own.
//!
//! A call with one buffer and its twin with an iovec share a function.

use libfabric_sys::*;
use weft_transport::{Buffers, LocalMemory};

use super::endpoint::Ep;
use super::entry::entry;
use super::hmem::{Given, Lone, Vector};
use super::trigger;
use crate::endpoint::{OpFlags, OpInfo, Pattern, RxOp, Tag, TxOp, TxRequest};
use crate::error::{Result, allow_flags};
use crate::limits::{RX_DEFAULTS, TX_DEFAULTS};
use crate::objects::{Context, Side};
use crate::offload::Action;
use crate::worker::Hmem;

/// What any transmit call with flags may be given.
pub const TX_FLAGS: u64 = TX_DEFAULTS | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE | FI_TRIGGER;

// SAFETY: each function is the call that its slot names.
pub static TAGGED_OPS: fi_ops_tagged = unsafe {
    fi_ops_tagged {
        size: size_of::<fi_ops_tagged>(),
        recv: entry(trecv::<Lone>),
        recvv: entry(trecv::<Vector>),
        recvmsg: entry(trecvmsg),
        send: entry(tsend::<Lone>),
        sendv: entry(tsend::<Vector>),
        sendmsg: entry(tsendmsg),
        inject: entry(tinject),
        senddata: entry(tsenddata),
        injectdata: entry(tinjectdata),
    }
};
// SAFETY: each function is the call that its slot names.
pub static UNTAGGED_OPS: fi_ops_msg = unsafe {
    fi_ops_msg {
        size: size_of::<fi_ops_msg>(),
        recv: entry(recv::<Lone>),
        recvv: entry(recv::<Vector>),
        recvmsg: entry(recvmsg),
        send: entry(send::<Lone>),
        sendv: entry(send::<Vector>),
        sendmsg: entry(sendmsg),
        inject: entry(inject),
        senddata: entry(senddata),
        injectdata: entry(injectdata),
    }
};

/// Posts a send, an RMA operation or an atomic one.
///
/// # Safety
/// Under `FI_TRIGGER`, the operation's context must be null or a `fi_triggered_context`.
#[inline(always)]
pub unsafe fn transmit(ep: &Ep, op: TxOp<impl TxRequest, impl LocalMemory>) -> Result {
    if op.info.flags.contains(OpFlags::TRIGGER) {
        // SAFETY: as this function asks.
        return unsafe {
            trigger::defer(
                &ep.handle,
                op.info,
                Action::Transmit(ep.handle.key, op.into_general()),
            )
        };
    }
    ep.handle.transmit(op)
}

/// One copy of [`transmit`] for all the less common calls.
///
/// # Safety
/// As for that.
#[inline(never)]
pub unsafe fn transmit_any(ep: &Ep, op: TxOp) -> Result {
    // SAFETY: as this function asks.
    unsafe { transmit(ep, op) }
}

/// # Safety
/// As for [`transmit`].
#[inline(always)]
unsafe fn receive(ep: &Ep, op: RxOp<impl LocalMemory>) -> Result {
    if op.info.flags.contains(OpFlags::TRIGGER) {
        // SAFETY: as this function asks.
        return unsafe {
            trigger::defer(
                &ep.handle,
                op.info,
                Action::Receive(ep.handle.key, op.into_general()),
            )
        };
    }
    ep.handle.receive(op)
}

/// One copy of [`receive`] for device memory.
///
/// # Safety
/// As for that.
#[inline(never)]
unsafe fn receive_any(ep: &Ep, op: RxOp) -> Result {
    // SAFETY: as this function asks.
    unsafe { receive(ep, op) }
}

/// # Safety
/// The arguments must be those of the caller's call.
#[inline(always)]
unsafe fn message(
    ep: &Ep,
    info: OpInfo,
    given: impl Given,
    address: fi_addr_t,
    tag: Option<u64>,
    data: Option<u64>,
) -> Result {
    let request = Tag(tag);
    if let Some(hmem) = ep.hmem()
        && let Some(buffers) = given.on_device(hmem)?
    {
        let request = request.into();
        // SAFETY: the flags and the context are the caller's.
        return unsafe {
            transmit_any(
                ep,
                TxOp {
                    info,
                    address,
                    request,
                    buffers,
                    data,
                },
            )
        };
    }
    let buffers = given.on_host()?;
    let op = TxOp {
        info,
        address,
        request,
        buffers,
        data,
    };
    // SAFETY: the flags and the context are the caller's.
    unsafe { transmit(ep, op) }
}

#[inline(always)]
fn tsend<B: Given>(ep: &Ep, buffers: B, to: fi_addr_t, tag: u64, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.tx_info(context), buffers, to, Some(tag), None) }
}

fn tsenddata(ep: &Ep, buffer: Lone, data: u64, to: u64, tag: u64, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.tx_info(context), buffer, to, Some(tag), Some(data)) }
}

fn tinject(ep: &Ep, buffer: Lone, to: fi_addr_t, tag: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.inject_info(), buffer, to, Some(tag), None) }
}

fn tinjectdata(ep: &Ep, buffer: Lone, data: u64, to: fi_addr_t, tag: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.inject_info(), buffer, to, Some(tag), Some(data)) }
}

#[inline(always)]
fn send<B: Given>(ep: &Ep, buffers: B, to: fi_addr_t, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.tx_info(context), buffers, to, None, None) }
}

fn senddata(ep: &Ep, buffer: Lone, data: u64, to: fi_addr_t, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.tx_info(context), buffer, to, None, Some(data)) }
}

fn inject(ep: &Ep, buffer: Lone, to: fi_addr_t) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.inject_info(), buffer, to, None, None) }
}

fn injectdata(ep: &Ep, buffer: Lone, data: u64, to: fi_addr_t) -> Result {
    // SAFETY: the caller's promise.
    unsafe { message(ep, ep.inject_info(), buffer, to, None, Some(data)) }
}

/// # Safety
/// The arguments must be those of the caller's call.
#[inline(always)]
unsafe fn expect(
    ep: &Ep,
    info: OpInfo,
    given: impl Given,
    address: fi_addr_t,
    pattern: Option<Pattern>,
) -> Result {
    if let Some(hmem) = ep.hmem()
        && let Some(buffers) = given.on_device(hmem)?
    {
        // SAFETY: the flags and the context are the caller's.
        return unsafe {
            receive_any(
                ep,
                RxOp {
                    info,
                    address,
                    pattern,
                    buffers,
                },
            )
        };
    }
    let buffers = given.on_host()?;
    let op = RxOp {
        info,
        address,
        pattern,
        buffers,
    };
    // SAFETY: the flags and the context are the caller's.
    unsafe { receive(ep, op) }
}

#[inline(always)]
fn trecv<B: Given>(
    ep: &Ep,
    buffers: B,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> Result {
    let info = OpInfo::new(context, ep.defaults(Side::Receive) & !FI_MULTI_RECV);
    // SAFETY: the caller's promise.
    unsafe { expect(ep, info, buffers, from, Some(Pattern { tag, ignore })) }
}

#[inline(always)]
fn recv<B: Given>(ep: &Ep, buffers: B, from: fi_addr_t, context: Context) -> Result {
    let info = OpInfo::new(context, ep.defaults(Side::Receive));
    // SAFETY: the caller's promise.
    unsafe { expect(ep, info, buffers, from, None) }
}

fn tsendmsg(ep: &Ep, given: &fi_msg_tagged, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { send_described(ep, Message::from(given).outgoing(flags, ep.hmem())?) }
}

fn sendmsg(ep: &Ep, given: &fi_msg, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { send_described(ep, Message::from(given).outgoing(flags, ep.hmem())?) }
}

/// # Safety
/// As for [`transmit`].
#[inline(always)]
unsafe fn send_described(ep: &Ep, op: TxOp<Tag>) -> Result {
    let TxOp {
        info,
        address,
        request,
        buffers,
        data,
    } = op;
    // SAFETY: as this function asks.
    unsafe {
        match buffers {
            Buffers::One(buffers) => transmit(
                ep,
                TxOp {
                    info,
                    address,
                    request,
                    buffers,
                    data,
                },
            ),
            _ => transmit_any(
                ep,
                TxOp {
                    info,
                    address,
                    request: request.into(),
                    buffers,
                    data,
                },
            ),
        }
    }
}

fn trecvmsg(ep: &Ep, given: &fi_msg_tagged, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { receive(ep, Message::from(given).incoming(flags, ep.hmem())?) }
}

fn recvmsg(ep: &Ep, given: &fi_msg, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { receive(ep, Message::from(given).incoming(flags, ep.hmem())?) }
}

/// Either of the two structures that describe a message.
pub struct Message(fi_msg, Option<Pattern>);

impl From<&fi_msg> for Message {
    fn from(given: &fi_msg) -> Message {
        Message(*given, None)
    }
}

impl From<&fi_msg_tagged> for Message {
    fn from(given: &fi_msg_tagged) -> Message {
        let common = fi_msg {
            msg_iov: given.msg_iov,
            desc: given.desc,
            iov_count: given.iov_count,
            addr: given.addr,
            context: given.context,
            data: given.data,
        };
        let (tag, ignore) = (given.tag, given.ignore);
        Message(common, Some(Pattern { tag, ignore }))
    }
}

impl Message {
    /// # Safety
    /// Its pointers must be as fi_msg(3) describes.
    #[inline(always)]
    pub unsafe fn outgoing(self, flags: u64, hmem: Option<&Hmem>) -> Result<TxOp<Tag>> {
        let Message(given, pattern) = self;
        // Callers pass on the flags of their fi_info, which may hold these.
        allow_flags(flags, TX_FLAGS | FI_MSG | FI_TAGGED | FI_SEND, "a send")?;
        let tag = pattern.map(|pattern| pattern.tag);
        Ok(TxOp {
            info: OpInfo::new(given.context.into(), flags),
            address: given.addr,
            request: Tag(tag),
            // SAFETY: as this function asks.
            buffers: unsafe { Vector::new(given.msg_iov, given.desc, given.iov_count) }
                .buffers(hmem)?,
            data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(given.data),
        })
    }

    /// # Safety
    /// As for `outgoing`.
    #[inline(always)]
    pub unsafe fn incoming(self, flags: u64, hmem: Option<&Hmem>) -> Result<RxOp> {
        // Every receive reports remote data and has the data visible, so asking changes nothing.
        const ALWAYS: u64 = FI_REMOTE_CQ_DATA | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;
        const IDLE: u64 = ALWAYS | FI_MORE | FI_MSG | FI_TAGGED | FI_RECV;
        let Message(given, pattern) = self;
        let probes = pattern.map_or(0, |_| FI_PEEK | FI_CLAIM | FI_DISCARD);
        allow_flags(flags, RX_DEFAULTS | FI_TRIGGER | IDLE | probes, "a receive")?;
        let buffers = match flags & (FI_PEEK | FI_DISCARD) {
            0 => {
                // SAFETY: as this function asks.
                unsafe { Vector::new(given.msg_iov, given.desc, given.iov_count) }.buffers(hmem)?
            }
            _ => Buffers::EMPTY,
        };
        Ok(RxOp {
            info: OpInfo::new(given.context.into(), flags & !IDLE),
            address: given.addr,
            pattern,
            buffers,
        })
    }
}
