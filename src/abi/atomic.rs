//! The calls of fi_atomic(3).

use std::ffi::c_void;

use libfabric_sys::*;
use weft_rdm::RmaRequest;
use weft_rdm::reduce::{Datatype, MAX_BYTES, Operator, Reduction};
use weft_rdm::wire::Target;

use super::endpoint::Ep;
use super::entry::entry;
use super::hmem::{Desc, Descs, Lone};
use super::memory::{self, Out};
use super::messages::{TX_FLAGS, transmit_any};
use super::object::DomainFid;
use super::rma;
use crate::endpoint::{OpInfo, Request, TxOp};
use crate::error::{Errno, Result, allow_flags};
use crate::limits::IOV_LIMIT;
use crate::objects::Context;
use crate::worker::Hmem;
use weft_transport::Buffers;

// SAFETY: each function is the call that its slot names.
pub static OPS: fi_ops_atomic = unsafe {
    fi_ops_atomic {
        size: size_of::<fi_ops_atomic>(),
        write: entry(write),
        writev: entry(writev),
        writemsg: entry(writemsg),
        inject: entry(inject),
        readwrite: entry(fetch),
        readwritev: entry(fetchv),
        readwritemsg: entry(fetchmsg),
        compwrite: entry(compare),
        compwritev: entry(comparev),
        compwritemsg: entry(comparemsg),
        writevalid: entry(valid::<0>),
        readwritevalid: entry(valid::<FI_FETCH_ATOMIC>),
        compwritevalid: entry(valid::<FI_COMPARE_ATOMIC>),
    }
};

/// The reduction, if the calls of `family` have it. That is 0, `FI_FETCH_ATOMIC` or
/// `FI_COMPARE_ATOMIC`. MPICH asks about every pair, so a refusal is not logged.
pub fn reduction(datatype: fi_datatype, op: fi_op, family: u64) -> Result<Reduction> {
    let fits = |op: &Operator| {
        op.compares() == (family == FI_COMPARE_ATOMIC) && (family != 0 || *op != Operator::Read)
    };
    let operator = Operator::from_number(op).filter(fits);
    let pair = operator.zip(Datatype::from_number(datatype));
    pair.and_then(|(operator, datatype)| Reduction::new(operator, datatype))
        .ok_or(Errno::new(libc::EOPNOTSUPP))
}

/// The local memory of an atomic operation. The lists that it has tell its family.
#[derive(Clone, Copy)]
pub struct Lists<'a> {
    operands: &'a [fi_ioc],
    comparands: Option<&'a [fi_ioc]>,
    results: Option<&'a [fi_ioc]>,
    /// Those of the three lists.
    descs: [Descs; 3],
}

/// An array of the caller's, as a pointer, its descriptors and a count.
type List = (*const fi_ioc, Descs, usize);

/// The operation that `given` describes.
///
/// # Safety
/// All the pointers must be as fi_atomic(3) describes.
pub unsafe fn describe(
    given: &fi_msg_atomic,
    comparands: Option<List>,
    results: Option<List>,
    flags: u64,
    hmem: Option<&Hmem>,
) -> Result<TxOp> {
    let allowed = TX_FLAGS | FI_ATOMIC | FI_READ | FI_WRITE;
    allow_flags(flags, allowed, "an atomic operation")?;
    let info = OpInfo::new(given.context.into(), flags);
    let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(given.data);
    let operands = (given.msg_iov, given.desc, given.iov_count);
    // SAFETY: as this function asks.
    unsafe {
        let lists = Lists::read(given.op, operands, comparands, results)?;
        let ranges = memory::array(given.rma_iov, given.rma_iov_count)?;
        let op = lists.op(info, given.addr, ranges, given.datatype, given.op, hmem)?;
        Ok(TxOp { data, ..op })
    }
}

impl Lists<'_> {
    /// # Safety
    /// Each list must be an array, except the operands of a read, which are not looked at.
    unsafe fn read(
        op: fi_op,
        operands: List,
        comparands: Option<List>,
        results: Option<List>,
    ) -> Result<Self> {
        // SAFETY: as this function asks.
        let array = |(parts, _, count)| unsafe { memory::array(parts, count) };
        let descs = |list: Option<List>| list.map_or(std::ptr::null_mut(), |(_, descs, _)| descs);
        Ok(Lists {
            descs: [Some(operands), comparands, results].map(descs),
            operands: if op == FI_ATOMIC_READ {
                &[]
            } else {
                array(operands)?
            },
            comparands: comparands.map(array).transpose()?,
            results: results.map(array).transpose()?,
        })
    }

    /// # Safety
    /// Each part must point to its count of `datatype`.
    unsafe fn op(
        self,
        info: OpInfo,
        address: fi_addr_t,
        ranges: &[fi_rma_ioc],
        datatype: fi_datatype,
        op: fi_op,
        hmem: Option<&Hmem>,
    ) -> Result<TxOp> {
        let family = match (self.comparands, self.results) {
            (Some(_), _) => FI_COMPARE_ATOMIC,
            (None, Some(_)) => FI_FETCH_ATOMIC,
            (None, None) => 0,
        };
        let unknown = |_| {
            fault!(
                EOPNOTSUPP,
                "this call has no operation {op} on type {datatype}"
            )
        };
        let reduction = reduction(datatype, op, family).map_err(unknown)?;
        let size = reduction.size();
        let bytes = |parts: &[fi_ioc]| {
            let lens = parts.iter().map(|part| part.count.saturating_mul(size));
            lens.fold(0, usize::saturating_add)
        };
        let len = match self.operands {
            [] => bytes(self.results.unwrap_or_default()),
            operands => bytes(operands),
        };
        require!(
            len <= MAX_BYTES,
            EMSGSIZE,
            "an atomic operation covers at most {MAX_BYTES} bytes, not {len}"
        );
        let operands = (op != FI_ATOMIC_READ).then_some(self.operands);
        let lists = [operands, self.comparands, self.results];
        require!(
            lists.iter().flatten().all(|list| list.len() <= IOV_LIMIT),
            EINVAL,
            "more buffers than iov_limit, {IOV_LIMIT}"
        );
        require!(
            lists.iter().flatten().all(|list| bytes(list) == len),
            EINVAL,
            "operands, comparands and results differ in count"
        );
        let [operands, comparands, results] = self.descs;
        // SAFETY: as this function asks.
        let (buffers, result) = unsafe {
            let sent = [
                (self.operands, operands),
                (self.comparands.unwrap_or(&[]), comparands),
            ];
            let result = self
                .results
                .map(|parts| gather(&[(parts, results)], size, hmem));
            (gather(&sent, size, hmem)?, result)
        };
        let target = |range: &fi_rma_ioc| Target {
            addr: range.addr,
            len: range.count.saturating_mul(size) as u64,
            key: range.key,
        };
        let request = Request::Rma(RmaRequest::Atomic {
            result: result.transpose()?,
            targets: rma::targets(ranges.iter().map(target), len)?,
            reduction,
        });
        Ok(TxOp {
            info,
            address,
            request,
            buffers,
            data: None,
        })
    }
}

/// The parts of some lists, whose elements have `size` bytes, as one run.
///
/// # Safety
/// Each part must point to its count of elements, and have a descriptor unless its list has none.
#[inline(always)]
unsafe fn gather(
    lists: &[(&[fi_ioc], Descs)],
    size: usize,
    hmem: Option<&Hmem>,
) -> Result<Buffers> {
    let parts = lists.iter().flat_map(|&(parts, descs)| {
        parts
            .iter()
            .enumerate()
            .map(move |(index, part)| (part, descs, index))
    });
    // SAFETY: as this function asks.
    unsafe {
        let Some(hmem) = hmem else {
            return parts
                .map(|(part, ..)| memory::buffer(part.addr, part.count * size))
                .collect();
        };
        parts
            .map(|(part, descs, index)| {
                Lone::listed(part.addr, part.count * size, descs, index)?.part(hmem)
            })
            .collect()
    }
}

/// What the calls without a message structure have in common: peer, address, key, type, operator.
struct Remote(fi_addr_t, u64, u64, fi_datatype, fi_op);

/// # Safety
/// The arguments must be those of the caller's call.
#[inline(never)]
unsafe fn post(
    ep: &Ep,
    info: OpInfo,
    Remote(peer, addr, key, datatype, op): Remote,
    operands: List,
    comparands: Option<List>,
    results: Option<List>,
) -> Result {
    let count = MAX_BYTES;
    let ranges = [fi_rma_ioc { addr, count, key }];
    // SAFETY: the lists, the flags and the context are the caller's.
    unsafe {
        let lists = Lists::read(op, operands, comparands, results)?;
        transmit_any(ep, lists.op(info, peer, &ranges, datatype, op, ep.hmem())?)
    }
}

/// # Safety
/// The arguments must be those of the caller's call.
#[inline(never)]
unsafe fn post_message(
    ep: &Ep,
    given: &fi_msg_atomic,
    comparands: Option<List>,
    results: Option<List>,
    flags: u64,
) -> Result {
    // SAFETY: all of it is the caller's.
    unsafe { transmit_any(ep, describe(given, comparands, results, flags, ep.hmem())?) }
}

fn part(buffer: *const c_void, count: usize) -> fi_ioc {
    let addr = buffer.cast_mut();
    fi_ioc { addr, count }
}

fn write(
    ep: &Ep,
    buffer: *const c_void,
    count: usize,
    mut desc: Desc,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let (remote, part) = (Remote(peer, addr, key, datatype, op), part(buffer, count));
    // SAFETY: the caller's promise.
    unsafe {
        post(
            ep,
            ep.tx_info(context),
            remote,
            (&part, &mut desc, 1),
            None,
            None,
        )
    }
}

fn writev(
    ep: &Ep,
    parts: *const fi_ioc,
    descs: Descs,
    count: usize,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let remote = Remote(peer, addr, key, datatype, op);
    // SAFETY: the caller's promise.
    unsafe {
        post(
            ep,
            ep.tx_info(context),
            remote,
            (parts, descs, count),
            None,
            None,
        )
    }
}

fn writemsg(ep: &Ep, given: &fi_msg_atomic, flags: u64) -> Result {
    // SAFETY: the caller's promise.
    unsafe { post_message(ep, given, None, None, flags) }
}

fn inject(
    ep: &Ep,
    buffer: *const c_void,
    count: usize,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
) -> Result {
    let (remote, part) = (Remote(peer, addr, key, datatype, op), part(buffer, count));
    // SAFETY: the caller's promise.
    unsafe {
        post(
            ep,
            ep.inject_info(),
            remote,
            (&part, std::ptr::null_mut(), 1),
            None,
            None,
        )
    }
}

fn fetch(
    ep: &Ep,
    buffer: *const c_void,
    count: usize,
    mut desc: Desc,
    result: *mut c_void,
    mut result_desc: Desc,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let (info, remote) = (ep.tx_info(context), Remote(peer, addr, key, datatype, op));
    let (operand, result) = (part(buffer, count), part(result, count));
    // SAFETY: the caller's promise.
    unsafe {
        post(
            ep,
            info,
            remote,
            (&operand, &mut desc, 1),
            None,
            Some((&result, &mut result_desc, 1)),
        )
    }
}

fn fetchv(
    ep: &Ep,
    parts: *const fi_ioc,
    descs: Descs,
    count: usize,
    results: *mut fi_ioc,
    result_descs: Descs,
    result_count: usize,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let (info, remote) = (ep.tx_info(context), Remote(peer, addr, key, datatype, op));
    let results = Some((results.cast_const(), result_descs, result_count));
    // SAFETY: the caller's promise.
    unsafe { post(ep, info, remote, (parts, descs, count), None, results) }
}

fn fetchmsg(
    ep: &Ep,
    given: &fi_msg_atomic,
    results: *mut fi_ioc,
    result_descs: Descs,
    result_count: usize,
    flags: u64,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        post_message(
            ep,
            given,
            None,
            Some((results, result_descs, result_count)),
            flags,
        )
    }
}

fn compare(
    ep: &Ep,
    buffer: *const c_void,
    count: usize,
    mut desc: Desc,
    comparands: *const c_void,
    mut compare_desc: Desc,
    result: *mut c_void,
    mut result_desc: Desc,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let (info, remote) = (ep.tx_info(context), Remote(peer, addr, key, datatype, op));
    let parts = [buffer, comparands, result].map(|buffer| part(buffer, count));
    let descs = [&raw mut desc, &raw mut compare_desc, &raw mut result_desc];
    let [operands, comparands, results] =
        std::array::from_fn(|at| (&raw const parts[at], descs[at], 1));
    // SAFETY: the caller's promise.
    unsafe { post(ep, info, remote, operands, Some(comparands), Some(results)) }
}

fn comparev(
    ep: &Ep,
    parts: *const fi_ioc,
    descs: Descs,
    count: usize,
    comparands: *const fi_ioc,
    compare_descs: Descs,
    compare_count: usize,
    results: *mut fi_ioc,
    result_descs: Descs,
    result_count: usize,
    peer: fi_addr_t,
    addr: u64,
    key: u64,
    datatype: fi_datatype,
    op: fi_op,
    context: Context,
) -> Result {
    let (info, remote) = (ep.tx_info(context), Remote(peer, addr, key, datatype, op));
    let comparands = Some((comparands, compare_descs, compare_count));
    let results = Some((results.cast_const(), result_descs, result_count));
    // SAFETY: the caller's promise.
    unsafe { post(ep, info, remote, (parts, descs, count), comparands, results) }
}

fn comparemsg(
    ep: &Ep,
    given: &fi_msg_atomic,
    comparands: *const fi_ioc,
    compare_descs: Descs,
    compare_count: usize,
    results: *mut fi_ioc,
    result_descs: Descs,
    result_count: usize,
    flags: u64,
) -> Result {
    let comparands = Some((comparands, compare_descs, compare_count));
    // SAFETY: the caller's promise.
    unsafe {
        post_message(
            ep,
            given,
            comparands,
            Some((results, result_descs, result_count)),
            flags,
        )
    }
}

fn valid<const FAMILY: u64>(_: &Ep, datatype: fi_datatype, op: fi_op, count: Out<usize>) -> Result {
    Ok(count.put(MAX_BYTES / reduction(datatype, op, FAMILY)?.size()))
}

pub fn query(
    _: &DomainFid,
    datatype: fi_datatype,
    op: fi_op,
    attr: Out<fi_atomic_attr>,
    flags: u64,
) -> Result {
    if flags & FI_TAGGED != 0 {
        return Err(Errno::new(libc::EOPNOTSUPP));
    }
    require!(
        matches!(flags, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC),
        FI_EBADFLAGS,
        "give FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC or neither"
    );
    let size = reduction(datatype, op, flags)?.size();
    let count = MAX_BYTES / size;
    Ok(attr.put(fi_atomic_attr { count, size }))
}
