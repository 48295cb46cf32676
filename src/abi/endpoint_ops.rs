//! The rest of fi_endpoint(3): opening endpoints and contexts, their options, and their names.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft_rdm::QUEUE_LIMIT;
use weft_rdm::reduce::MAX_BYTES;
use weft_rdm::wire::MAX_TARGETS;

use super::endpoint::{Ep, Inner, KIND, SHARED_TX_KIND};
use super::entry::{entry, missing};
use super::hints::{self, Hints, WRITE_ORDER};
use super::memory::{self, Out};
use super::object::{DomainFid, table};
use super::{atomic, collective, messages, rma};
use crate::domain::Handle;
use crate::endpoint::{Record, Role};
use crate::error::{Errno, Result, allow_flags};
use crate::limits::{INJECT_SIZE, IOV_LIMIT, MAX_MSG_SIZE, RX_DEFAULTS, TX_DEFAULTS};
use crate::objects::{Context, Side};
use crate::worker::{Ban, Hmem, WorkerSpec};

static SHARED_TX_OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel: missing(),
    getopt: missing(),
    setopt: missing(),
    tx_ctx: missing(),
    rx_ctx: missing(),
    rx_size_left: missing(),
    tx_size_left: missing(),
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_ep = unsafe {
    fi_ops_ep {
        cancel: entry(cancel),
        getopt: entry(get_option),
        setopt: entry(set_option),
        tx_ctx: entry(open_transmit),
        rx_ctx: entry(open_receive),
        ..SHARED_TX_OPS
    }
};
// SAFETY: each function is the call that its slot names.
static CM_OPS: fi_ops_cm = unsafe {
    fi_ops_cm {
        size: size_of::<fi_ops_cm>(),
        setname: entry(set_name),
        getname: entry(get_name),
        getpeer: missing(),
        connect: missing(),
        listen: missing(),
        accept: missing(),
        reject: missing(),
        shutdown: missing(),
        join: entry(collective::join),
    }
};

type Opened = Out<*mut fid_ep>;

fn publish(class: u32, inner: Inner, out: Opened, context: Context) -> Result {
    let wrap = |fid| fid_ep {
        fid,
        ops: table(&OPS),
        cm: table(&CM_OPS),
        msg: table(&messages::UNTAGGED_OPS),
        rma: table(&rma::OPS),
        tagged: table(&messages::TAGGED_OPS),
        atomic: table(&atomic::OPS),
        collective: table(&collective::OPS),
    };
    KIND.create(class, context, inner, wrap).publish(out)
}

/// The traffic class byte for a `tclass`. The labels get the usual DSCP values of RFC 4594 and 8622.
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

fn add(domain: &DomainFid, hints: Hints, role: Role) -> Result<Inner> {
    require!(
        hints.offered_caps() & FI_HMEM == 0 || domain.config().hmem.is_some(),
        EINVAL,
        "an endpoint with FI_HMEM needs a domain that was opened with it"
    );
    let spec = WorkerSpec {
        source: hints.source,
        key: hints.key.clone(),
        traffic_class: traffic_class(hints.tx.tclass).or(traffic_class(domain.config().tclass)),
        orders_writes: hints.orders_writes(),
        ..WorkerSpec::default()
    };
    let endpoint = Record::new(role, hints.caps(), spec);
    let handle = Handle::new(domain, |state| Ok(state.endpoints.open(endpoint)))?;
    Ok(Inner::new(handle, hints.tx.op_flags, hints.rx.op_flags))
}

pub fn open(domain: &DomainFid, info: &fi_info, out: Opened, context: Context) -> Result {
    // SAFETY: the caller's promise.
    let hints = unsafe { Hints::accept(info, "endpoint") }?;
    publish(FI_CLASS_EP, add(domain, hints, Role::Plain)?, out, context)
}

pub fn open_with_flags(
    domain: &DomainFid,
    info: &fi_info,
    out: Opened,
    flags: u64,
    context: Context,
) -> Result {
    allow_flags(flags, 0, "fi_endpoint2")?;
    open(domain, info, out, context)
}

pub fn open_scalable(domain: &DomainFid, info: &fi_info, out: Opened, context: Context) -> Result {
    // SAFETY: the caller's promise.
    let hints = unsafe { Hints::accept(info, "endpoint") }?;
    let role = Role::Scalable([hints.ep.tx_ctx_cnt.max(1), hints.ep.rx_ctx_cnt.max(1)]);
    publish(FI_CLASS_SEP, add(domain, hints, role)?, out, context)
}

fn add_context(this: &Ep, side: Side, number: c_int, flags: u64) -> Result<Inner> {
    let (parent, number) = (this.handle.key, number as usize);
    let domain = &this.handle.domain;
    let handle = Handle::new(domain, |state| {
        state.endpoints.open_context(parent, side, number)
    })?;
    Ok(match side {
        Side::Transmit => Inner::new(handle, flags, 0),
        Side::Receive => Inner::new(handle, 0, flags),
    })
}

fn open_transmit(
    this: &Ep,
    number: c_int,
    attr: Option<&mut fi_tx_attr>,
    out: Opened,
    context: Context,
) -> Result {
    let asked = attr.as_ref().map(|attr| attr.op_flags);
    let flags = asked.unwrap_or(this.defaults(Side::Transmit));
    allow_flags(flags, TX_DEFAULTS, "fi_tx_context")?;
    require!(
        attr.as_ref()
            .is_none_or(|attr| attr.msg_order & WRITE_ORDER == 0)
            || this
                .handle
                .with(|state, id| Ok(state.endpoints[id].spec().orders_writes))?,
        EINVAL,
        "a context cannot order writes unless its endpoint does; ask for that in the endpoint's fi_info"
    );
    if let Some(attr) = attr {
        attr.size = attr.size.max(QUEUE_LIMIT);
        attr.inject_size = INJECT_SIZE;
        attr.iov_limit = IOV_LIMIT;
        attr.rma_iov_limit = MAX_TARGETS;
    }
    let inner = add_context(this, Side::Transmit, number, flags)?;
    publish(FI_CLASS_TX_CTX, inner, out, context)
}

fn open_receive(
    this: &Ep,
    number: c_int,
    attr: Option<&mut fi_rx_attr>,
    out: Opened,
    context: Context,
) -> Result {
    let asked = attr.as_ref().map(|attr| attr.op_flags);
    let flags = asked.unwrap_or(this.defaults(Side::Receive));
    allow_flags(flags, RX_DEFAULTS, "fi_rx_context")?;
    if let Some(attr) = attr {
        attr.size = attr.size.max(QUEUE_LIMIT);
        attr.iov_limit = IOV_LIMIT;
    }
    let inner = add_context(this, Side::Receive, number, flags)?;
    publish(FI_CLASS_RX_CTX, inner, out, context)
}

pub fn open_shared_rx(
    domain: &DomainFid,
    attr: Option<&fi_rx_attr>,
    out: Opened,
    context: Context,
) -> Result {
    let flags = attr.map_or(0, |attr| attr.op_flags);
    allow_flags(flags, FI_COMPLETION, "fi_srx_context")?;
    let shared = Record::new(Role::SharedReceive, 0, WorkerSpec::default());
    let handle = Handle::new(domain, |state| Ok(state.endpoints.open(shared)))?;
    publish(FI_CLASS_SRX_CTX, Inner::new(handle, 0, flags), out, context)
}

pub fn open_shared_tx(
    domain: &DomainFid,
    _attr: *mut fi_tx_attr,
    out: Out<*mut fid_stx>,
    context: Context,
) -> Result {
    let handle = Handle::new(domain, |state| Ok(state.others += 1))?;
    let (inner, ops) = ((handle, Arc::default()), table(&SHARED_TX_OPS));
    let wrap = |fid| fid_stx { fid, ops };
    SHARED_TX_KIND
        .create(FI_CLASS_STX_CTX, context, inner, wrap)
        .publish(out)
}

fn cancel(this: &Ep, context: Context) -> Result {
    this.handle.with(|state, id| Ok(state.cancel(id, context)))
}

/// The limit that a size option stands for.
fn size_limit(option: u32) -> Result<usize> {
    // Each list has messages, tagged messages, RMA and atomics, in that order.
    match option.checked_sub(later::OPT_MAX_SIZES) {
        Some(0..3) => Ok(MAX_MSG_SIZE),
        Some(4..7) => Ok(INJECT_SIZE),
        Some(3 | 7) => Ok(MAX_BYTES),
        _ => Err(Errno::new(libc::ENOPROTOOPT)),
    }
}

fn check_level(level: c_int) -> Result {
    match level as u32 {
        FI_OPT_ENDPOINT => Ok(()),
        _ => Err(Errno::new(libc::ENOPROTOOPT)),
    }
}

fn get_option(this: &Ep, level: c_int, option: c_int, out: *mut c_void, len: &mut usize) -> Result {
    let bytes: Vec<u8> = this.handle.with(|state, id| {
        check_level(level)?;
        let endpoint = &mut state.endpoints[id];
        Ok(match option as u32 {
            FI_OPT_MIN_MULTI_RECV => endpoint
                .endpoint
                .min_multi_recv
                .load(Relaxed)
                .to_ne_bytes()
                .into(),
            later::OPT_SHARED_MEMORY_PERMITTED => vec![endpoint.spec().shared_memory.into()],
            FI_OPT_FI_HMEM_P2P => endpoint.spec().peer_to_peer.to_ne_bytes().into(),
            option => size_limit(option)?.to_ne_bytes().into(),
        })
    })?;
    let room = std::mem::replace(len, bytes.len());
    require!(
        room >= *len,
        FI_ETOOSMALL,
        "the option's value has {len} bytes"
    );
    // SAFETY: the caller's promise.
    unsafe { memory::put_bytes(out, room, &bytes) };
    Ok(())
}

/// # Safety
/// `value` must be null or point to `len` bytes.
unsafe fn option_value<T: Copy>(value: *const c_void, len: usize) -> Result<T> {
    let size = size_of::<T>();
    require!(
        len == size,
        EINVAL,
        "the option's value has {size} bytes, not {len}"
    );
    // SAFETY: it has the size of a `T`, which is a number.
    unsafe { memory::required(value.cast()) }.copied()
}

/// Without `FI_HMEM` there is nothing to ban.
fn ban(this: &Ep, ban: Ban, spec: &WorkerSpec) -> Result {
    let (settings, nics) = (
        &this.handle.domain.config().settings,
        spec.peer_to_peer != FI_HMEM_P2P_DISABLED,
    );
    this.hmem()
        .map_or(Ok(()), |hmem| hmem.ban(ban, settings, nics))
}

fn set_option(this: &Ep, level: c_int, option: c_int, value: *const c_void, len: usize) -> Result {
    // SAFETY: the caller's promise.
    let size = || unsafe { option_value::<usize>(value, len) };
    // SAFETY: the caller's promise.
    let switch = || unsafe { option_value::<u8>(value, len) };
    this.handle.with(|state, id| {
        check_level(level)?;
        let endpoint = &mut state.endpoints[id];
        match option as u32 {
            FI_OPT_MIN_MULTI_RECV => endpoint.endpoint.min_multi_recv.store(size()?, Relaxed),
            later::OPT_CUDA_API_PERMITTED => {
                if switch()? == 0 {
                    ban(this, Ban::CudaCalls, endpoint.spec())?;
                }
            }
            FI_OPT_FI_HMEM_P2P => {
                // SAFETY: the caller's promise.
                let mode = unsafe { option_value::<u32>(value, len) }?;
                require!(
                    mode <= FI_HMEM_P2P_DISABLED,
                    EINVAL,
                    "FI_OPT_FI_HMEM_P2P has no mode {mode}"
                );
                if mode != endpoint.spec().peer_to_peer {
                    let spec = endpoint.change_spec("set FI_OPT_FI_HMEM_P2P")?;
                    require!(
                        mode != FI_HMEM_P2P_DISABLED
                            || !this.hmem().is_some_and(Hmem::has_only_nics),
                        EOPNOTSUPP,
                        "the domain's device memory is reached by NICs alone"
                    );
                    if mode == FI_HMEM_P2P_REQUIRED {
                        ban(this, Ban::Copies, &WorkerSpec::default())?;
                    }
                    spec.peer_to_peer = mode;
                }
            }
            later::OPT_SHARED_MEMORY_PERMITTED => {
                let spec = endpoint.change_spec("set FI_OPT_SHARED_MEMORY_PERMITTED")?;
                spec.shared_memory = switch()? != 0;
            }
            option => {
                let limit = size_limit(option)?;
                require!(
                    size()? <= limit,
                    EINVAL,
                    "the size is over weft's limit of {limit}"
                );
            }
        }
        Ok(())
    })
}

fn set_name(this: &Ep, name: *mut c_void, len: usize) -> Result {
    // SAFETY: the caller's promise.
    let name = unsafe { hints::address(name, len) }?;
    if let Some(name) = name {
        let ip = name.place().ip();
        require!(
            name.is_unresolved(),
            EINVAL,
            "a name from fi_getname belongs to one endpoint for good; give an address and a port from fi_getinfo"
        );
        require!(
            this.handle.domain.format().holds(ip),
            EINVAL,
            "the address {ip} is not of the domain's family"
        );
        require!(
            weft_os::is_own_address(ip),
            EADDRNOTAVAIL,
            "the address {ip} is not one of this host's"
        );
    }
    this.handle.with(|state, id| {
        state.endpoints[id].change_spec("call fi_setname")?.source = name;
        Ok(())
    })
}

fn get_name(this: &Ep, out: *mut c_void, len: &mut usize) -> Result {
    let bytes = this.handle.domain.format().encode(&this.handle.name()?);
    let room = std::mem::replace(len, bytes.len());
    // SAFETY: the caller's promise.
    if unsafe { memory::put_bytes(out, room, &bytes) } < bytes.len() {
        return Err(Errno::new(FI_ETOOSMALL));
    }
    Ok(())
}
