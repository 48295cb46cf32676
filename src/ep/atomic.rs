//! The calls of fi_atomic(3).

use std::ffi::{c_int, c_void};

use libfabric_sys::*;
use weft_rdm::atomic::{MAX_BYTES, Op, Operation, Type};
use weft_rdm::wire::Target;
use weft_rdm::{Action, Buffers};

use super::{TX_FLAGS, inject_flags, post, rma, tx_defaults};
use crate::core::{Class, Outgoing};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, allow_flags, entry};
use crate::info::IOV_LIMIT;

pub static OPS: fi_ops_atomic = fi_ops_atomic {
    size: size_of::<fi_ops_atomic>(),
    write: Some(write),
    writev: Some(writev),
    writemsg: Some(writemsg),
    inject: Some(inject),
    readwrite: Some(fetch),
    readwritev: Some(fetchv),
    readwritemsg: Some(fetchmsg),
    compwrite: Some(compare),
    compwritev: Some(comparev),
    compwritemsg: Some(comparemsg),
    writevalid: Some(write_valid),
    readwritevalid: Some(fetch_valid),
    compwritevalid: Some(compare_valid),
};

/// The operation, if this family of calls has it. MPICH asks about every pair, so a refusal is not logged.
pub fn operation(
    datatype: fi_datatype,
    op: fi_op,
    fetches: bool,
    compares: bool,
) -> Result<Operation> {
    let op =
        Op::from_number(op).filter(|op| op.compares() == compares && (fetches || *op != Op::Read));
    op.zip(Type::from_number(datatype))
        .and_then(|(op, kind)| Operation::new(op, kind))
        .ok_or(Errno(libc::EOPNOTSUPP))
}

pub fn outgoing<P>(
    call: Arg<P>,
    given: &fi_msg_atomic,
    compare: Option<&[fi_ioc]>,
    result: Option<&[fi_ioc]>,
    flags: u64,
) -> Result<Outgoing> {
    allow_flags(
        flags & !Outgoing::QUIET,
        TX_FLAGS | FI_ATOMIC | FI_READ | FI_WRITE,
        "an atomic operation",
    )?;
    let operation = operation(
        given.datatype,
        given.op,
        result.is_some(),
        compare.is_some(),
    );
    let operation = operation.map_err(|Errno(code)| {
        fault!(
            code,
            "this call has no operation {} on type {}",
            given.op,
            given.datatype
        )
    })?;
    let size = operation.size();
    let bytes = |parts: &[fi_ioc]| {
        parts.iter().fold(0usize, |sum, part| {
            sum.saturating_add(part.count.saturating_mul(size))
        })
    };
    let operands = call
        .inner(given.msg_iov)
        .array(if operation.op() == Op::Read {
            0
        } else {
            given.iov_count
        })?;
    let len = bytes(if operands.is_empty() {
        result.unwrap_or_default()
    } else {
        operands
    });
    require!(
        len <= MAX_BYTES,
        libc::EMSGSIZE,
        "an atomic operation covers at most {MAX_BYTES} bytes, not {len}"
    );
    let lists = [
        Some(operands).filter(|_| operation.op() != Op::Read),
        compare,
        result,
    ];
    require!(
        lists.iter().flatten().all(|list| list.len() <= IOV_LIMIT),
        libc::EINVAL,
        "more buffers than iov_limit, {IOV_LIMIT}"
    );
    require!(
        lists.iter().flatten().all(|list| bytes(list) == len),
        libc::EINVAL,
        "operands, comparands and results differ in count"
    );
    let span = |part: &fi_ioc| call.inner(part.addr).buffer(part.count * size);
    let buffers = lists[..2]
        .iter()
        .flatten()
        .copied()
        .flatten()
        .map(span)
        .collect::<Result<Buffers>>()?;
    let result = result
        .map(|parts| parts.iter().map(span).collect())
        .transpose()?;
    let ranges = call.inner(given.rma_iov).array(given.rma_iov_count)?.iter();
    let targets = rma::targets(
        ranges.map(|range| Target {
            addr: range.addr,
            len: range.count.saturating_mul(size) as u64,
            key: range.key,
        }),
        len,
    )?;
    let class = if result.is_some() {
        Class::Fetch
    } else {
        Class::Atomic
    };
    let action = Action::Atomic {
        targets,
        operation,
        result,
    };
    Ok(Outgoing {
        class,
        address: given.addr,
        action,
        buffers,
        data: given.data,
        context: given.context as u64,
        flags,
        cntr: None,
    })
}

/// What the calls without a message structure have in common: peer, address, key, type and operator.
type Place = (fi_addr_t, u64, u64, fi_datatype, fi_op);

fn simple(
    this: Arg<fid_ep>,
    lists: [Option<&[fi_ioc]>; 3],
    place: Place,
    context: *mut c_void,
    flags: u64,
) -> Result<isize> {
    let ([operands, compare, result], (addr, remote, key, datatype, op)) = (lists, place);
    let (operands, range) = (
        operands.unwrap_or_default(),
        fi_rma_ioc {
            addr: remote,
            count: MAX_BYTES,
            key,
        },
    );
    let (msg_iov, iov_count, desc) = (operands.as_ptr(), operands.len(), std::ptr::null_mut());
    let given = fi_msg_atomic {
        msg_iov,
        desc,
        iov_count,
        addr,
        rma_iov: &range,
        rma_iov_count: 1,
        datatype,
        op,
        context,
        data: 0,
    };
    post(this, outgoing(this, &given, compare, result, flags)?)
}

fn one(buffer: Arg<c_void>, count: usize) -> [fi_ioc; 1] {
    [fi_ioc {
        addr: buffer.raw(),
        count,
    }]
}

/// The flags that an application may pass have no place for our own.
fn public(flags: u64) -> Result<u64> {
    allow_flags(flags, !Outgoing::QUIET, "an atomic operation").map(|()| flags)
}

fn valid(
    datatype: fi_datatype,
    op: fi_op,
    fetches: bool,
    compares: bool,
    count: Arg<usize>,
) -> Result<c_int> {
    count.put(
        0,
        MAX_BYTES / operation(datatype, op, fetches, compares)?.size(),
    );
    Ok(0)
}

entry! {
    fn write(
        this: *mut fid_ep, buffer: *const c_void, count: usize, _desc: *mut c_void,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        simple(this, [Some(&one(buffer, count)), None, None], (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn writev(
        this: *mut fid_ep, parts: *const fi_ioc, _desc: *mut *mut c_void, count: usize,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        simple(this, [Some(parts.array(count)?), None, None], (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn writemsg(this: *mut fid_ep, given: *const fi_msg_atomic, flags: u64) -> isize {
        post(this, outgoing(this, given.need()?, None, None, public(flags)?)?)
    }

    fn inject(this: *mut fid_ep, buffer: *const c_void, count: usize, peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op) -> isize {
        simple(this, [Some(&one(buffer, count)), None, None], (peer, addr, key, datatype, op), std::ptr::null_mut(), inject_flags(this))
    }

    fn fetch(
        this: *mut fid_ep, buffer: *const c_void, count: usize, _desc: *mut c_void, result: *mut c_void, _result_desc: *mut c_void,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        simple(this, [Some(&one(buffer, count)), None, Some(&one(result, count))], (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn fetchv(
        this: *mut fid_ep, parts: *const fi_ioc, _desc: *mut *mut c_void, count: usize,
        results: *mut fi_ioc, _result_desc: *mut *mut c_void, result_count: usize,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        let operands = parts.array(if parts.raw().is_null() { 0 } else { count })?;
        simple(this, [Some(operands), None, Some(results.array(result_count)?)], (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn fetchmsg(this: *mut fid_ep, given: *const fi_msg_atomic, results: *mut fi_ioc, _result_desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize {
        post(this, outgoing(this, given.need()?, None, Some(results.array(result_count)?), public(flags)?)?)
    }

    fn compare(
        this: *mut fid_ep, buffer: *const c_void, count: usize, _desc: *mut c_void,
        comparands: *const c_void, _compare_desc: *mut c_void, result: *mut c_void, _result_desc: *mut c_void,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        let lists = [buffer, comparands, result].map(|buffer| one(buffer, count));
        simple(this, lists.each_ref().map(|list| Some(&list[..])), (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn comparev(
        this: *mut fid_ep, parts: *const fi_ioc, _desc: *mut *mut c_void, count: usize,
        comparands: *const fi_ioc, _compare_desc: *mut *mut c_void, compare_count: usize,
        results: *mut fi_ioc, _result_desc: *mut *mut c_void, result_count: usize,
        peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op, context: *mut c_void,
    ) -> isize {
        let lists = [parts.array(count)?, comparands.array(compare_count)?, results.array(result_count)?];
        simple(this, lists.map(Some), (peer, addr, key, datatype, op), context.raw(), tx_defaults(this))
    }

    fn comparemsg(
        this: *mut fid_ep, given: *const fi_msg_atomic, comparands: *const fi_ioc, _compare_desc: *mut *mut c_void, compare_count: usize,
        results: *mut fi_ioc, _result_desc: *mut *mut c_void, result_count: usize, flags: u64,
    ) -> isize {
        let (comparands, results) = (comparands.array(compare_count)?, results.array(result_count)?);
        post(this, outgoing(this, given.need()?, Some(comparands), Some(results), public(flags)?)?)
    }

    fn write_valid(_this: *mut fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        valid(datatype, op, false, false, count)
    }

    fn fetch_valid(_this: *mut fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        valid(datatype, op, true, false, count)
    }

    fn compare_valid(_this: *mut fid_ep, datatype: fi_datatype, op: fi_op, count: *mut usize) -> c_int {
        valid(datatype, op, true, true, count)
    }

    pub fn query(_domain: *mut fid_domain, datatype: fi_datatype, op: fi_op, attr: *mut fi_atomic_attr, flags: u64) -> c_int {
        if flags & FI_TAGGED != 0 {
            return Err(Errno(libc::EOPNOTSUPP));
        }
        require!([0, FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC].contains(&flags), FI_EBADFLAGS, "give FI_FETCH_ATOMIC, FI_COMPARE_ATOMIC or neither");
        let size = operation(datatype, op, flags != 0, flags == FI_COMPARE_ATOMIC)?.size();
        attr.put(0, fi_atomic_attr { count: MAX_BYTES / size, size });
        Ok(0)
    }
}
