//! Groups and the calls of fi_collective(3). Where members have a block each, `count` is that of one block.

mod runner;
mod schedules;
pub mod sets;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use hashbrown::HashMap;
use libfabric_sys::*;
use weft_rdm::atomic::{Operation, Type};
use weft_rdm::{Span, Token};

pub use self::runner::Active;
use self::runner::{Ending, Run, Schedule, Wire};
use crate::core::{Class, State};
use crate::ep;
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header};
use crate::info::LEVELS;

/// The most that one collective may hold in memory.
const MAX_BYTES: usize = 1 << 32;

pub struct Group {
    context: usize,
    members: Arc<[fi_addr_t]>,
    rank: usize,
    /// The tag of its next collective. All members start from the same, far from any other group's.
    next_tag: u64,
}

/// By the address of their `fid_mc`, which is also their `fi_addr_t`.
pub type Groups = HashMap<fi_addr_t, Group>;

/// The handle is the endpoint's.
type This = Object<fid_mc, Handle>;

static FID_OPS: fi_ops = fid_ops(close);
pub static OPS: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: Some(barrier),
    broadcast: Some(broadcast),
    alltoall: Some(alltoall),
    allreduce: Some(allreduce),
    allgather: Some(allgather),
    reduce_scatter: Some(reduce_scatter),
    reduce: Some(reduce),
    scatter: Some(scatter),
    gather: Some(gather),
    msg: Some(by_message),
    barrier2: Some(barrier_with_flags),
};

#[derive(Clone, Copy)]
struct Call {
    kind: fi_collective_op,
    /// The input and the result.
    buffers: [Arg<c_void>; 2],
    count: usize,
    group: fi_addr_t,
    root: fi_addr_t,
    datatype: fi_datatype,
    op: fi_op,
}

/// The size of an element, and the reduction if the collective has one.
fn arithmetic(
    kind: fi_collective_op,
    datatype: fi_datatype,
    op: fi_op,
) -> Result<(usize, Option<Operation>)> {
    match kind {
        FI_BARRIER => Ok((0, None)),
        FI_ALLREDUCE | FI_REDUCE | FI_REDUCE_SCATTER => {
            ep::atomic::operation(datatype, op, false, false)
                .map(|operation| (operation.size(), Some(operation)))
        }
        FI_BROADCAST | FI_ALLTOALL | FI_ALLGATHER | FI_SCATTER | FI_GATHER => {
            Type::from_number(datatype)
                .map(|kind| (kind.size(), None))
                .ok_or(Errno(libc::EOPNOTSUPP))
        }
        _ => Err(Errno(libc::EOPNOTSUPP)),
    }
}

/// The call's schedule for one member, and where its result goes.
fn plan(call: Call, group: &Group, wire: Wire) -> Result<(Schedule, Span<'static>)> {
    let (kind, size) = (call.kind, wire.size);
    let (element, operation) = arithmetic(kind, call.datatype, call.op)
        .map_err(|Errno(code)| fault!(code, "no such collective on that type"))?;
    let block = call.count.saturating_mul(element);
    let rooted = matches!(kind, FI_BROADCAST | FI_REDUCE | FI_SCATTER | FI_GATHER);
    let root = if rooted {
        group.members.iter().position(|member| *member == call.root)
    } else {
        Some(0)
    };
    let root = root.ok_or_else(|| {
        fault!(
            libc::EINVAL,
            "the root {:#x} is not in the group",
            call.root
        )
    })?;
    let at_root = usize::from(wire.rank == root);
    let (blocks_in, blocks_out) = match kind {
        FI_BROADCAST => (at_root, 1 - at_root),
        FI_REDUCE => (1, at_root),
        FI_SCATTER => (at_root * size, 1),
        FI_GATHER => (1, at_root * size),
        FI_ALLGATHER => (1, size),
        FI_ALLTOALL => (size, size),
        FI_REDUCE_SCATTER => (size, 1),
        _ => (1, 1),
    };
    let most = if matches!(kind, FI_BROADCAST | FI_REDUCE | FI_ALLREDUCE) {
        block
    } else {
        block.saturating_mul(size)
    };
    require!(
        most <= MAX_BYTES,
        libc::EMSGSIZE,
        "a collective holds at most {MAX_BYTES} bytes"
    );
    let (data, result) = (
        call.buffers[0].buffer(blocks_in * block)?.view().to_vec(),
        call.buffers[1].buffer(blocks_out * block)?,
    );
    let schedule = async move {
        let wire = &wire;
        match kind {
            FI_BROADCAST => schedules::broadcast(wire, root, data, block).await,
            FI_REDUCE => schedules::reduce(wire, root, data, operation).await,
            FI_SCATTER => schedules::scatter(wire, root, data, block).await,
            FI_GATHER => schedules::gather(wire, root, data).await,
            FI_ALLGATHER => schedules::allgather(wire, data).await,
            FI_ALLTOALL => schedules::alltoall(wire, data).await,
            FI_REDUCE_SCATTER => {
                schedules::scatter(
                    wire,
                    0,
                    schedules::reduce(wire, 0, data, operation).await,
                    block,
                )
                .await
            }
            _ => schedules::allreduce(wire, data, operation).await,
        }
    };
    Ok((Box::pin(schedule), result))
}

fn launch(
    state: &mut State,
    context: usize,
    node: usize,
    call: Call,
    ending: impl FnOnce(Span<'static>) -> Ending,
) -> Result {
    let group = state
        .groups
        .get_mut(&call.group)
        .filter(|group| group.context == context);
    let group = group.ok_or_else(|| {
        fault!(
            libc::EINVAL,
            "the address is not a group that this endpoint has joined; use fi_mc_addr"
        )
    })?;
    let wire = Wire::new(group.rank, group.members.len());
    let (schedule, result) = plan(call, group, wire.clone())?;
    group.next_tag = group.next_tag.wrapping_add(1);
    let run = Run {
        node,
        members: group.members.clone(),
        tag: group.next_tag,
        wire,
        schedule: Some(schedule),
        ending: ending(result),
    };
    state.collectives.start(run);
    state.needs_follow_up();
    Ok(())
}

fn start(this: Arg<fid_ep>, call: Call, flags: u64, context: *mut c_void) -> Result<isize> {
    allow_flags(
        flags,
        FI_COMPLETION | FI_INJECT | FI_MORE | FI_SEND | FI_RECV | LEVELS,
        "a collective",
    )?;
    ep::of(this)
        .ok_or(Errno(libc::EINVAL))?
        .with(|state, index| {
            let (node, label) =
                state.contexts[index].admit(Class::Collective, flags | ep::tx_defaults(this))?;
            launch(state, index, node, call, |result| {
                Ending::Complete(
                    Token {
                        context: context as u64,
                        label: label.0,
                    },
                    result,
                )
            })
            .map(|()| 0)
        })
}

fn barrier_call(this: Arg<fid_ep>, group: fi_addr_t) -> Call {
    Call {
        kind: FI_BARRIER,
        buffers: [this.cast(); 2],
        count: 0,
        group,
        root: 0,
        datatype: 0,
        op: 0,
    }
}

/// Finds this endpoint among the members, and derives the first tag from their names.
fn new_group(
    state: &mut State,
    context: usize,
    node: usize,
    members: Vec<fi_addr_t>,
) -> Result<Group> {
    let (own, table) = (
        *state.nodes[node].engine.name(),
        &mut state.tables[state.nodes[node].table],
    );
    let names: Option<Vec<_>> = members
        .iter()
        .map(|member| table.get(*member).copied())
        .collect();
    let names =
        names.ok_or_else(|| fault!(libc::EINVAL, "a member has left the address vector"))?;
    let rank = names.iter().position(|name| {
        *name == own || name.is_bare() && own.places().any(|place| place == name.place())
    });
    let rank =
        rank.ok_or_else(|| fault!(libc::EINVAL, "the endpoint's own address is not in the set"))?;
    let identity = names.iter().fold(0u64, |sum, name| {
        sum.rotate_left(7).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            ^ name.id()
            ^ u64::from(name.port.get())
    });
    let earlier = state.collectives.joins.entry((node, identity)).or_default();
    *earlier += 1;
    Ok(Group {
        context,
        members: members.into(),
        rank,
        next_tag: identity.wrapping_add(*earlier << 40),
    })
}

entry! {
    /// The join is a barrier among the new group's members.
    pub fn join(this: *mut fid_ep, given: *const c_void, flags: u64, out: *mut *mut fid_mc, context: *mut c_void) -> c_int {
        require!(flags & FI_COLLECTIVE != 0, libc::ENOSYS, "weft has no multicast");
        allow_flags(flags, FI_COLLECTIVE | FI_SEND | FI_RECV, "fi_join_collective")?;
        let (handle, set) = (ep::of(this).ok_or(Errno(libc::EINVAL))?, this.inner(given.cast::<fi_collective_addr>().need()?.set));
        out.need()?;
        handle.with(|state, index| {
            let (node, _) = state.contexts[index].admit(Class::Collective, 0)?;
            let queue = state.contexts[index].eq.clone().or(state.eq.clone()).ok_or_else(|| fault!(FI_ENOEQ, "bind an event queue before joining"))?;
            require!(state.tables.contains(state.nodes[node].table), FI_ENOAV, "bind an address vector first");
            let members = sets::members(set, &Handle { index: state.nodes[node].table, ..handle.clone() })?;
            let group = new_group(state, index, node, members)?;
            This::publish(out, fid_mc { fid: header(FI_CLASS_MC, context, &FID_OPS), fi_addr: 0 }, handle.clone())?;
            let address = *out.need()? as fi_addr_t;
            out.inner(*out.need()?).need_mut()?.fi_addr = address;
            state.groups.insert(address, group);
            state.contexts[index].dependants += 1;
            launch(state, index, node, barrier_call(this, address), |_| Ending::Join(queue, address, context.raw() as u64)).map(|()| 0)
        })
    }

    fn close(this: *mut fid) -> c_int {
        Handle::close::<fid_mc>(this, |state, index| {
            state.groups.remove(&(this.raw() as fi_addr_t));
            state.contexts[index].dependants -= 1;
            Ok(())
        })
    }

    pub fn query(_domain: *mut fid_domain, kind: fi_collective_op, attr: *mut fi_collective_attr, flags: u64) -> c_int {
        allow_flags(flags, 0, "fi_query_collective")?;
        let attr = attr.need_mut()?;
        require!(attr.mode == 0, libc::EINVAL, "fi_collective_attr's mode must be 0");
        let (size, _) = arithmetic(kind, attr.datatype, attr.op)?;
        (attr.datatype_attr, attr.max_members) = (fi_atomic_attr { count: MAX_BYTES.checked_div(size).unwrap_or(0), size }, u32::MAX as usize);
        Ok(0)
    }

    fn barrier(this: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> isize {
        start(this, barrier_call(this, group), 0, context.raw())
    }

    fn barrier_with_flags(this: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void) -> isize {
        start(this, barrier_call(this, group), flags, context.raw())
    }

    fn broadcast(
        this: *mut fid_ep, buffer: *mut c_void, count: usize, _desc: *mut c_void,
        group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64, context: *mut c_void,
    ) -> isize {
        start(this, Call { kind: FI_BROADCAST, buffers: [buffer; 2], count, group, root, datatype, op: 0 }, flags, context.raw())
    }

    fn by_message(this: *mut fid_ep, given: *const fi_msg_collective, results: *mut fi_ioc, _desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize {
        let given = given.need()?;
        require!(given.iov_count <= 1 && result_count <= 1, libc::EINVAL, "a collective takes one buffer each way");
        let [input, result] = [this.inner(given.msg_iov).array(given.iov_count)?, results.array(result_count)?].map(|list| list.first().copied());
        let (count, result) = (input.or(result).map_or(0, |part| part.count), result.or(input.filter(|_| given.coll == FI_BROADCAST)));
        let buffers = [input, result].map(|part| this.inner(part.unwrap_or_default().addr));
        let (kind, group, root, datatype, op) = (given.coll, given.coll_addr, given.root_addr, given.datatype, given.op);
        start(this, Call { kind, buffers, count, group, root, datatype, op }, flags, given.context)
    }
}

/// The other calls differ only in whether they take a root and an operator.
macro_rules! calls {
    ($($name:ident $kind:ident [$($root:ident)?] [$($op:ident)?];)*) => {entry! {$(
        fn $name(
            this: *mut fid_ep, buffer: *const c_void, count: usize, _desc: *mut c_void, result: *mut c_void, _result_desc: *mut c_void,
            group: fi_addr_t, $($root: fi_addr_t,)? datatype: fi_datatype, $($op: fi_op,)? flags: u64, context: *mut c_void,
        ) -> isize {
            let call = Call { kind: $kind, buffers: [buffer, result], count, datatype, $($root,)? $($op,)? ..barrier_call(this, group) };
            start(this, call, flags, context.raw())
        }
    )*}};
}

calls! {
    alltoall FI_ALLTOALL [] [];
    allgather FI_ALLGATHER [] [];
    allreduce FI_ALLREDUCE [] [op];
    reduce_scatter FI_REDUCE_SCATTER [] [op];
    reduce FI_REDUCE [root] [op];
    scatter FI_SCATTER [root] [];
    gather FI_GATHER [root] [];
}
