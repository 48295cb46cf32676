//! The calls of fi_rma(3). A call with one buffer and its twin with an iovec share a function.

use libfabric_sys::*;
use weft_rdm::RmaRequest;
use weft_rdm::wire::{MAX_TARGETS, Target, Targets};
use weft_transport::Buffers;

use super::endpoint::Ep;
use super::entry::entry;
use super::hmem::{Given, Lone, Vector};
use super::memory;
use super::messages::{TX_FLAGS, transmit, transmit_any};
use crate::endpoint::{OpInfo, Request, TxOp};
use crate::error::{Result, allow_flags};
use crate::objects::Context;
use crate::worker::Hmem;

// SAFETY: each function is the call that its slot names.
pub static OPS: fi_ops_rma = unsafe {
    fi_ops_rma {
        size: size_of::<fi_ops_rma>(),
        read: entry(read::<Lone>),
        readv: entry(read::<Vector>),
        readmsg: entry(readmsg),
        write: entry(write::<Lone>),
        writev: entry(write::<Vector>),
        writemsg: entry(writemsg),
        inject: entry(inject),
        writedata: entry(writedata),
        injectdata: entry(injectdata),
    }
};

#[derive(Clone, Copy)]
pub enum Transfer {
    Read,
    /// With remote completion data, or not.
    Write(Option<u64>),
}

impl Transfer {
    #[inline(always)]
    fn op(self, info: OpInfo, buffers: Buffers, address: fi_addr_t, targets: Targets) -> TxOp {
        let (request, data) = match self {
            Transfer::Read => (RmaRequest::Read { targets }, None),
            Transfer::Write(data) => (RmaRequest::Write { targets }, data),
        };
        TxOp {
            info,
            address,
            request: Request::Rma(request),
            buffers,
            data,
        }
    }

    /// Posts it for one remote range.
    ///
    /// # Safety
    /// The arguments must be those of the caller's call.
    #[inline(never)]
    unsafe fn post(
        self,
        ep: &Ep,
        info: OpInfo,
        buffers: Buffers,
        to: u64,
        addr: u64,
        key: u64,
    ) -> Result {
        let len = buffers.len() as u64;
        let op = self.op(info, buffers, to, Targets::one(Target { addr, len, key }));
        // SAFETY: the flags and the context are the caller's.
        unsafe { transmit(ep, op) }
    }

    /// The operation that `given` describes.
    ///
    /// # Safety
    /// Its pointers must be as fi_rma(3) describes.
    pub unsafe fn describe(
        self,
        given: &fi_msg_rma,
        flags: u64,
        hmem: Option<&Hmem>,
    ) -> Result<TxOp> {
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(given.data);
        let (transfer, allowed) = match self {
            Transfer::Read => (self, TX_FLAGS & !FI_REMOTE_CQ_DATA),
            Transfer::Write(_) => (Transfer::Write(data), TX_FLAGS),
        };
        let allowed = allowed | FI_RMA | FI_READ | FI_WRITE;
        allow_flags(flags, allowed, "a read or write")?;
        // SAFETY: as this function asks.
        let buffers =
            unsafe { Vector::new(given.msg_iov, given.desc, given.iov_count) }.buffers(hmem)?;
        // SAFETY: as this function asks.
        let ranges = unsafe { memory::array(given.rma_iov, given.rma_iov_count) }?;
        let target = |range: &fi_rma_iov| Target {
            addr: range.addr,
            len: range.len as u64,
            key: range.key,
        };
        let targets = targets(ranges.iter().map(target), buffers.len())?;
        let info = OpInfo::new(given.context.into(), flags);
        Ok(transfer.op(info, buffers, given.addr, targets))
    }
}

/// The remote ranges of an operation on `len` bytes. Any excess in them is left untouched.
pub fn targets(ranges: impl Iterator<Item = Target>, len: usize) -> Result<Targets> {
    let mut left = len as u64;
    let trimmed = ranges.map(|range| {
        let len = range.len.min(left);
        left -= len;
        Target { len, ..range }
    });
    let too_many = || {
        fault!(
            EINVAL,
            "more remote ranges than rma_iov_limit, {MAX_TARGETS}"
        )
    };
    let targets = Targets::new(trimmed).ok_or_else(too_many)?;
    require!(
        left == 0,
        EINVAL,
        "the remote ranges are {left} bytes shorter than the local buffers"
    );
    Ok(targets)
}

fn read<B: Given>(ep: &Ep, buffers: B, from: u64, addr: u64, key: u64, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        Transfer::Read.post(
            ep,
            ep.tx_info(context),
            buffers.buffers(ep.hmem())?,
            from,
            addr,
            key,
        )
    }
}

fn write<B: Given>(ep: &Ep, buffers: B, to: u64, addr: u64, key: u64, context: Context) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        Transfer::Write(None).post(
            ep,
            ep.tx_info(context),
            buffers.buffers(ep.hmem())?,
            to,
            addr,
            key,
        )
    }
}

fn writedata(
    ep: &Ep,
    buffers: Lone,
    data: u64,
    to: u64,
    addr: u64,
    key: u64,
    context: Context,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        Transfer::Write(Some(data)).post(
            ep,
            ep.tx_info(context),
            buffers.buffers(ep.hmem())?,
            to,
            addr,
            key,
        )
    }
}

fn inject(ep: &Ep, buffers: Lone, to: u64, addr: u64, key: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        Transfer::Write(None).post(
            ep,
            ep.inject_info(),
            buffers.buffers(ep.hmem())?,
            to,
            addr,
            key,
        )
    }
}

fn injectdata(ep: &Ep, buffers: Lone, data: u64, to: u64, addr: u64, key: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        Transfer::Write(Some(data)).post(
            ep,
            ep.inject_info(),
            buffers.buffers(ep.hmem())?,
            to,
            addr,
            key,
        )
    }
}

fn readmsg(ep: &Ep, given: &fi_msg_rma, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { transmit_any(ep, Transfer::Read.describe(given, flags, ep.hmem())?) }
}

fn writemsg(ep: &Ep, given: &fi_msg_rma, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { transmit_any(ep, Transfer::Write(None).describe(given, flags, ep.hmem())?) }
}
