//! Endpoints, as fi_endpoint(3) describes: the object, its options and its name.

pub mod atomic;
mod binding;
pub mod contexts;
pub mod messages;
pub mod rma;

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use libfabric_sys::*;
use weft_rdm::Buffers;

use crate::core::{Context, Incoming, Label, NodeSpec, Outgoing, Role, Triggered};
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, header, missing, table};
use crate::info::{Hints, INJECT_SIZE, IOV_LIMIT, LEVELS, MAX_MSG_SIZE, RX_DEFAULTS, TX_DEFAULTS};
use crate::{address, collective, domain, trigger};

pub struct Endpoint {
    handle: Handle,
    /// The flags of calls that take none, for transmit and for receive. An alias differs only in these.
    defaults: [AtomicU64; 2],
    is_alias: bool,
    /// Its node, once `fi_enable` has been called on this object.
    node: AtomicUsize,
}

type This = Object<fid_ep, Endpoint>;

/// The flags of `fi_inject` and its kin.
const INJECTED: u64 = FI_INJECT | Outgoing::QUIET;
const TX_FLAGS: u64 = TX_DEFAULTS | FI_REMOTE_CQ_DATA | FI_MORE | FI_FENCE | FI_TRIGGER;

pub fn of<'a, P>(other: Arg<P>) -> Option<&'a Handle> {
    This::checked(other, &FID_OPS).map(|endpoint| &endpoint.handle)
}

#[inline(always)]
pub fn tx_defaults(this: Arg<fid_ep>) -> u64 {
    This::of(this).defaults[0].load(Relaxed)
}

#[inline(always)]
fn rx_defaults(this: Arg<fid_ep>) -> u64 {
    This::of(this).defaults[1].load(Relaxed)
}

/// An inject keeps the endpoint's completion level, for its counters.
#[inline(always)]
fn inject_flags(this: Arg<fid_ep>) -> u64 {
    INJECTED | tx_defaults(this) & LEVELS & !FI_MATCH_COMPLETE
}

#[inline(always)]
fn gather<P>(call: Arg<P>, parts: *const iovec, count: usize) -> Result<Buffers> {
    require!(
        count <= IOV_LIMIT,
        libc::EINVAL,
        "{count} buffers are more than iov_limit, {IOV_LIMIT}"
    );
    match call.inner(parts).array(count)? {
        [part] => call
            .inner(part.iov_base)
            .buffer(part.iov_len)
            .map(Buffers::One),
        parts => parts
            .iter()
            .map(|part| call.inner(part.iov_base).buffer(part.iov_len))
            .collect(),
    }
}

#[inline(never)]
fn post(this: Arg<fid_ep>, op: Outgoing) -> Result<isize> {
    post_inline(this, op)
}

/// For callers that know the operation's shape, so that the compiler drops what does not apply.
#[inline(always)]
fn post_inline(this: Arg<fid_ep>, op: Outgoing) -> Result<isize> {
    let handle = &This::of(this).handle;
    if op.flags & FI_TRIGGER != 0 {
        return trigger::defer(
            handle,
            this.inner(op.context as _),
            Triggered::Outgoing(handle.index, op),
        )
        .map(|()| 0);
    }
    handle
        .with(
            #[inline(always)]
            |state, context| state.post(context, op),
        )
        .map(|()| 0)
}

#[inline(never)]
fn receive(this: Arg<fid_ep>, op: Incoming) -> Result<isize> {
    let handle = &This::of(this).handle;
    if op.flags & FI_TRIGGER != 0 {
        return trigger::defer(
            handle,
            this.inner(op.context as _),
            Triggered::Incoming(handle.index, op),
        )
        .map(|()| 0);
    }
    handle
        .with(
            #[inline(always)]
            |state, context| state.receive(context, op),
        )
        .map(|()| 0)
}

static FID_OPS: fi_ops = fi_ops {
    bind: Some(binding::bind),
    control: Some(control),
    ..crate::ffi::fid_ops(binding::close)
};
static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: Some(cancel),
    getopt: Some(get_option),
    setopt: Some(set_option),
    tx_ctx: Some(contexts::open_transmit),
    rx_ctx: Some(contexts::open_receive),
    rx_size_left: missing(),
    tx_size_left: missing(),
};
static CM_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(set_name),
    getname: Some(get_name),
    getpeer: missing(),
    connect: missing(),
    listen: missing(),
    accept: missing(),
    reject: missing(),
    shutdown: missing(),
    join: Some(collective::join),
};

fn publish(
    out: Arg<*mut fid_ep>,
    class: u32,
    context: Arg<c_void>,
    handle: Handle,
    defaults: [u64; 2],
    is_alias: bool,
) -> Result<c_int> {
    let fid = fid_ep {
        fid: header(class, context, &FID_OPS),
        ops: table(&OPS),
        cm: table(&CM_OPS),
        msg: table(&messages::UNTAGGED_OPS),
        rma: table(&rma::OPS),
        tagged: table(&messages::TAGGED_OPS),
        atomic: table(&atomic::OPS),
        collective: table(&collective::OPS),
    };
    This::publish(
        out,
        fid,
        Endpoint {
            handle,
            defaults: defaults.map(AtomicU64::new),
            is_alias,
            node: usize::MAX.into(),
        },
    )
}

fn new_context(role: Role, caps: u64, spec: NodeSpec) -> Context {
    Context {
        role,
        caps,
        enabled_caps: 0,
        node: None,
        number: 0,
        labels: [Label::new(0, None, None); _],
        min_multi_recv: 64,
        spec,
        table: None,
        cqs: [None; 2],
        cntrs: Vec::new(),
        eq: None,
        shared_tx: None,
        shared_rx: None,
        limits: [1; 2],
        dependants: 0,
        waiting: Default::default(),
    }
}

/// The traffic class byte for a libfabric `tclass`. The labels get the usual DSCP values of RFC 4594 and 8622.
fn traffic_class(tclass: u32) -> Option<u8> {
    let dscp = match tclass {
        FI_TC_BEST_EFFORT => 0,
        FI_TC_LOW_LATENCY => 18,
        FI_TC_DEDICATED_ACCESS => 46,
        FI_TC_BULK_DATA => 10,
        FI_TC_SCAVENGER => 1,
        FI_TC_NETWORK_CTRL => 48,
        _ => (tclass & FI_TC_DSCP != 0).then_some(tclass as u8 & 63)?,
    };
    Some(dscp << 2)
}

fn create(
    domain: Arg<fid_domain>,
    info: Arg<fi_info>,
    role: Role,
    out: Arg<*mut fid_ep>,
    context: Arg<c_void>,
) -> Result<c_int> {
    let hints = info.need().and_then(|_| Hints::read(info))?;
    hints.objection().map_or(Ok(()), |what| {
        Err(fault!(
            libc::EINVAL,
            "the endpoint's fi_info asks for {what}"
        ))
    })?;
    let traffic_class =
        traffic_class(hints.tx.tclass).or(traffic_class(domain::of(domain).domain.traits.tclass));
    let spec = NodeSpec {
        source: hints.source,
        key: hints.key.clone(),
        traffic_class,
        shared_memory: true,
    };
    let entry = Context {
        limits: [hints.ep.tx_ctx_cnt.max(1), hints.ep.rx_ctx_cnt.max(1)],
        ..new_context(role, hints.caps(), spec)
    };
    let handle = domain::add(domain, |state| Ok(state.contexts.insert(entry)))?;
    let class = if role == Role::Scalable {
        FI_CLASS_SEP
    } else {
        FI_CLASS_EP
    };
    publish(
        out,
        class,
        context,
        handle,
        [hints.tx.op_flags, hints.rx.op_flags],
        false,
    )
}

/// Which of the two defaults a control command means, and the flags for it.
fn direction(flags: u64) -> Result<(usize, u64)> {
    let (side, allowed) = match flags & (FI_SEND | FI_RECV) {
        FI_SEND => (0, TX_DEFAULTS | FI_TRIGGER),
        FI_RECV => (1, RX_DEFAULTS | FI_TRIGGER),
        _ => {
            return Err(fault!(
                libc::EINVAL,
                "give exactly one of FI_TRANSMIT and FI_RECV"
            ));
        }
    };
    allow_flags(flags, allowed | FI_SEND | FI_RECV, "an endpoint's defaults")
        .map(|()| (side, flags & allowed))
}

/// The limit that a size option stands for.
fn size_limit(option: u32) -> Option<usize> {
    let atomic = weft_rdm::atomic::MAX_BYTES;
    let limits = [
        MAX_MSG_SIZE,
        MAX_MSG_SIZE,
        MAX_MSG_SIZE,
        atomic,
        INJECT_SIZE,
        INJECT_SIZE,
        INJECT_SIZE,
        atomic,
    ];
    limits
        .get(option.checked_sub(later::OPT_MAX_SIZES)? as usize)
        .copied()
}

fn option_value<'a, T>(value: Arg<c_void>, len: usize) -> Result<&'a T> {
    require!(
        len == size_of::<T>(),
        libc::EINVAL,
        "the option's value has {} bytes, not {len}",
        size_of::<T>()
    );
    value.cast().need()
}

entry! {
    pub fn open(domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, context: *mut c_void) -> c_int {
        create(domain, info, Role::Endpoint, out, context)
    }

    pub fn open_with_flags(domain: *mut fid_domain, info: *mut fi_info, out: *mut *mut fid_ep, flags: u64, context: *mut c_void) -> c_int {
        allow_flags(flags, 0, "fi_endpoint2")?;
        create(domain, info, Role::Endpoint, out, context)
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        let Endpoint { handle, defaults, .. } = This::of(this);
        match command as u32 {
            FI_ENABLE => This::of(this).node.store(binding::enable(handle)?, Relaxed),
            FI_GETOPSFLAG => {
                let flags = argument.cast::<u64>().need_mut()?;
                *flags = defaults[direction(*flags & (FI_SEND | FI_RECV))?.0].load(Relaxed);
            }
            FI_SETOPSFLAG => direction(*argument.cast().need()?).map(|(side, flags)| defaults[side].store(flags, Relaxed))?,
            FI_ALIAS => {
                let (alias, original) = (argument.cast::<fi_alias>().need()?, this.need()?);
                let ((side, flags), mut defaults) = (direction(alias.flags)?, defaults.each_ref().map(|flags| flags.load(Relaxed)));
                defaults[side] = flags;
                handle.with(|state, index| Ok(state.contexts[index].dependants += 1))?;
                publish(this.inner(alias.fid).cast(), original.fclass as u32, this.inner(original.context), handle.clone(), defaults, true)?;
            }
            _ => return Err(Errno(libc::ENOSYS)),
        }
        Ok(0)
    }

    fn cancel(this: *mut fid, context: *mut c_void) -> isize {
        This::of(this).handle.with(|state, index| state.cancel(index, context.raw() as u64)).map(|()| 0)
    }

    fn get_option(this: *mut fid, level: c_int, option: c_int, out: *mut c_void, len: *mut usize) -> c_int {
        let bytes = This::of(this).handle.with(|state, index| match (level as u32, option as u32) {
            (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => Ok(state.contexts[index].min_multi_recv.to_ne_bytes().to_vec()),
            (FI_OPT_ENDPOINT, later::OPT_SHARED_MEMORY_PERMITTED) => Ok(vec![state.contexts[index].spec.shared_memory.into()]),
            (FI_OPT_ENDPOINT, option) => size_limit(option).map(|limit| limit.to_ne_bytes().into()).ok_or(Errno(libc::ENOPROTOOPT)),
            _ => Err(Errno(libc::ENOPROTOOPT)),
        })?;
        let room = std::mem::replace(len.need_mut()?, bytes.len());
        require!(room >= bytes.len(), FI_ETOOSMALL, "the option's value has {} bytes", bytes.len());
        out.put_bytes(&bytes, room);
        Ok(0)
    }

    fn set_option(this: *mut fid, level: c_int, option: c_int, value: *const c_void, len: usize) -> c_int {
        This::of(this).handle.with(|state, index| {
            let context = &mut state.contexts[index];
            match (level as u32, option as u32) {
                (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) => context.min_multi_recv = *option_value(value, len)?,
                // weft never calls CUDA, so either answer is kept.
                (FI_OPT_ENDPOINT, later::OPT_CUDA_API_PERMITTED) => _ = option_value::<u8>(value, len)?,
                (FI_OPT_ENDPOINT, later::OPT_SHARED_MEMORY_PERMITTED) => {
                    require!(context.node.is_none(), FI_EOPBADSTATE, "set FI_OPT_SHARED_MEMORY_PERMITTED before fi_enable and fi_getname");
                    context.spec.shared_memory = *option_value::<u8>(value, len)? != 0;
                }
                (FI_OPT_ENDPOINT, option) => {
                    let limit = size_limit(option).ok_or(Errno(libc::ENOPROTOOPT))?;
                    require!(*option_value::<usize>(value, len)? <= limit, libc::EINVAL, "the size is over weft's limit of {limit}");
                }
                _ => return Err(Errno(libc::ENOPROTOOPT)),
            }
            Ok(0)
        })
    }

    fn set_name(this: *mut fid, name: *mut c_void, len: usize) -> c_int {
        let name = address::read_any(name, len)?;
        if let Some(name) = name {
            let (ip, format) = (name.place().ip(), This::of(this).handle.domain.traits.format);
            require!(name.is_bare(), libc::EINVAL, "a name from fi_getname belongs to one endpoint for good; give an address and a port from fi_getinfo");
            require!(format.holds(ip), libc::EINVAL, "the address {ip} is not of the domain's family");
            require!(weft_os::is_own_address(ip), libc::EADDRNOTAVAIL, "the address {ip} is not one of this host's");
        }
        This::of(this).handle.with(|state, index| {
            require!(state.contexts[index].node.is_none(), FI_EOPBADSTATE, "call fi_setname before fi_enable and fi_getname");
            state.contexts[index].spec.source = name;
            Ok(0)
        })
    }

    fn get_name(this: *mut fid, out: *mut c_void, len: *mut usize) -> c_int {
        let handle = &This::of(this).handle;
        let name = handle.with(|state, index| binding::node_of(handle, state, index).map(|node| *state.nodes[node].engine.name()))?;
        let bytes = handle.domain.traits.format.encode(&name);
        let copied = out.put_bytes(&bytes, std::mem::replace(len.need_mut()?, bytes.len()));
        if copied == bytes.len() { Ok(0) } else { Err(Errno(FI_ETOOSMALL)) }
    }
}
