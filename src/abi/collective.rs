//! Groups and the calls of fi_collective(3). Where members have a block each, `count` is one's.

use std::ffi::c_void;
use std::ptr::null_mut;

use libfabric_sys::*;
use weft_rdm::reduce::{Datatype, Reduction};
use weft_transport::Buffers;

use super::endpoint::Ep;
use super::entry::entry;
use super::hmem::{Desc, Descs, Given, Lone};
use super::memory::{self, Out};
use super::object::{Closing, DomainFid, Fid, Kind, NO_CALLS, Object};
use super::{atomic, av_set};
use crate::domain::Handle;
use crate::endpoint::OpInfo;
use crate::error::{Errno, Result, allow_flags};
use crate::limits::{LEVELS, MAX_COLLECTIVE_BYTES};
use crate::objects::{Context, EndpointId, Join, Side};
use crate::offload::{Call, Plan};

type GroupFid = Object<fid_mc, Handle<EndpointId>>;

// SAFETY: each function is the call that its slot names.
static KIND: Kind<GroupFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
pub static OPS: fi_ops_collective = unsafe {
    fi_ops_collective {
        size: size_of::<fi_ops_collective>(),
        barrier: entry(barrier),
        broadcast: entry(broadcast),
        alltoall: entry(exchange::<FI_ALLTOALL>),
        allreduce: entry(reduce_to_all::<FI_ALLREDUCE>),
        allgather: entry(exchange::<FI_ALLGATHER>),
        reduce_scatter: entry(reduce_to_all::<FI_REDUCE_SCATTER>),
        reduce: entry(reduce::<FI_REDUCE>),
        scatter: entry(rooted::<FI_SCATTER>),
        gather: entry(rooted::<FI_GATHER>),
        msg: entry(by_message),
        barrier2: entry(barrier_with_flags),
    }
};

pub fn join(
    ep: &Ep,
    given: *const c_void,
    flags: u64,
    out: Out<*mut fid_mc>,
    context: Context,
) -> Result {
    require!(flags & FI_COLLECTIVE != 0, ENOSYS, "weft has no multicast");
    let allowed = FI_COLLECTIVE | FI_SEND | FI_RECV;
    allow_flags(flags, allowed, "fi_join_collective")?;
    // SAFETY: the caller's promise.
    let set = unsafe { Fid::new(memory::required::<fi_collective_addr>(given.cast())?.set) };
    if out.is_null() {
        return Err(memory::null_pointer());
    }
    let wrap = |fid| fid_mc { fid, fi_addr: 0 };
    let mut object = KIND.create(FI_CLASS_MC, context, ep.handle.clone(), wrap);
    let group = &raw const *object as fi_addr_t;
    object.fid.fi_addr = group;
    let members = |av| av_set::members(set, &ep.handle.map(|_| av));
    ep.handle
        .join(Join { group, context }, members, || object.publish(out))
}

fn close(this: Closing<GroupFid>) -> Result {
    let (handle, group) = (this.clone(), this.fid.fi_addr);
    this.close(handle, |state, id| Ok(state.leave_group(id, group)))
}

/// The size of an element, and the reduction if the collective has one.
fn arithmetic(
    kind: fi_collective_op,
    datatype: u32,
    op: u32,
) -> Result<(usize, Option<Reduction>)> {
    match (kind, Datatype::from_number(datatype)) {
        (FI_BARRIER, _) => Ok((0, None)),
        (FI_ALLREDUCE | FI_REDUCE | FI_REDUCE_SCATTER, _) => {
            let reduction = atomic::reduction(datatype, op, 0)?;
            Ok((reduction.size(), Some(reduction)))
        }
        (FI_BROADCAST | FI_ALLTOALL | FI_ALLGATHER | FI_SCATTER | FI_GATHER, Some(datatype)) => {
            Ok((datatype.size(), None))
        }
        _ => Err(Errno::new(libc::EOPNOTSUPP)),
    }
}

pub fn query(_: &DomainFid, kind: u32, attr: &mut fi_collective_attr, flags: u64) -> Result {
    allow_flags(flags, 0, "fi_query_collective")?;
    require!(
        attr.mode == 0,
        EINVAL,
        "fi_collective_attr's mode must be 0"
    );
    let (size, _) = arithmetic(kind, attr.datatype, attr.op)?;
    let count = MAX_COLLECTIVE_BYTES.checked_div(size).unwrap_or(0);
    attr.datatype_attr = fi_atomic_attr { count, size };
    attr.max_members = u32::MAX as usize;
    Ok(())
}

/// Starts the collective that `given` describes, but for its buffers.
///
/// # Safety
/// The input and the result must be null, or as long as this member's part in the collective needs.
unsafe fn start(
    ep: &Ep,
    given: &fi_msg_collective,
    [input, result]: [(*const c_void, Desc); 2],
    count: usize,
    flags: u64,
) -> Result {
    let allowed = FI_COMPLETION | FI_INJECT | FI_MORE | FI_SEND | FI_RECV | LEVELS;
    allow_flags(flags, allowed, "a collective")?;
    let info = OpInfo::new(given.context.into(), flags | ep.defaults(Side::Transmit));
    let unknown = |_| fault!(EOPNOTSUPP, "no such collective on that type");
    let (size, reduction) = arithmetic(given.coll, given.datatype, given.op).map_err(unknown)?;
    let call = Call {
        kind: given.coll,
        group: given.coll_addr,
        root: given.root_addr,
        block: count.saturating_mul(size),
        reduction,
    };
    // SAFETY: as this function asks.
    let buffers = |plan: &Plan| unsafe {
        let on_host = |(at, desc), len| match Lone::new(at, len, desc)?.buffers(ep.hmem())? {
            Buffers::One(span) => Ok(span),
            _ => Err(fault!(EOPNOTSUPP, "a collective takes only host memory")),
        };
        Ok([
            on_host(input, plan.input_len)?,
            on_host(result, plan.result_len)?,
        ])
    };
    ep.handle.start_collective(info, call, buffers)
}

fn by_message(
    ep: &Ep,
    given: &fi_msg_collective,
    results: *mut fi_ioc,
    result_descs: Descs,
    result_count: usize,
    flags: u64,
) -> Result {
    require!(
        given.iov_count <= 1 && result_count <= 1,
        EINVAL,
        "a collective takes one buffer each way"
    );
    // SAFETY: the caller's promise.
    unsafe {
        let input = memory::array(given.msg_iov, given.iov_count)?.first();
        let result = memory::array(results, result_count)?.first();
        let count = input.or(result).map_or(0, |part| part.count);
        let described = |part: &fi_ioc, descs: Descs| (part.addr.cast_const(), memory::copy(descs));
        let input = input.map(|part| described(part, given.desc));
        let result = result.map(|part| described(part, result_descs));
        let result = result.or(input.filter(|_| given.coll == FI_BROADCAST));
        start(
            ep,
            given,
            [input, result].map(Option::unwrap_or_default),
            count,
            flags,
        )
    }
}

/// Pointers that are only passed on.
type Ptr = *mut c_void;

/// The call with every parameter, which the others are made from.
fn reduce<const KIND: u32>(
    ep: &Ep,
    input: *const c_void,
    count: usize,
    desc: Ptr,
    result: Ptr,
    result_desc: Ptr,
    coll_addr: fi_addr_t,
    root_addr: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    context: Ptr,
) -> Result {
    let given = fi_msg_collective {
        coll: KIND,
        coll_addr,
        root_addr,
        datatype,
        op,
        context,
        ..Default::default()
    };
    // SAFETY: the caller's promise.
    unsafe {
        start(
            ep,
            &given,
            [(input, desc), (result, result_desc)],
            count,
            flags,
        )
    }
}

fn reduce_to_all<const KIND: u32>(
    ep: &Ep,
    input: *const c_void,
    count: usize,
    desc: Ptr,
    result: Ptr,
    result_desc: Ptr,
    group: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
    flags: u64,
    context: Ptr,
) -> Result {
    reduce::<KIND>(
        ep,
        input,
        count,
        desc,
        result,
        result_desc,
        group,
        0,
        datatype,
        op,
        flags,
        context,
    )
}

fn rooted<const KIND: u32>(
    ep: &Ep,
    input: *const c_void,
    count: usize,
    desc: Ptr,
    result: Ptr,
    result_desc: Ptr,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: Ptr,
) -> Result {
    reduce::<KIND>(
        ep,
        input,
        count,
        desc,
        result,
        result_desc,
        group,
        root,
        datatype,
        0,
        flags,
        context,
    )
}

fn exchange<const KIND: u32>(
    ep: &Ep,
    input: *const c_void,
    count: usize,
    desc: Ptr,
    result: Ptr,
    result_desc: Ptr,
    group: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: Ptr,
) -> Result {
    reduce::<KIND>(
        ep,
        input,
        count,
        desc,
        result,
        result_desc,
        group,
        0,
        datatype,
        0,
        flags,
        context,
    )
}

fn broadcast(
    ep: &Ep,
    buffer: Ptr,
    count: usize,
    desc: Ptr,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    flags: u64,
    context: Ptr,
) -> Result {
    rooted::<FI_BROADCAST>(
        ep, buffer, count, desc, buffer, desc, group, root, datatype, flags, context,
    )
}

fn barrier_with_flags(ep: &Ep, group: fi_addr_t, flags: u64, context: Ptr) -> Result {
    let none = null_mut();
    exchange::<FI_BARRIER>(ep, none, 0, none, none, none, group, 0, flags, context)
}

fn barrier(ep: &Ep, group: fi_addr_t, context: Ptr) -> Result {
    barrier_with_flags(ep, group, 0, context)
}
