//! `fi_getinfo`: the answer to a caller's hints, as fi_getinfo(3) lays down.

use std::ffi::c_void;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;

use libfabric_sys::*;
use weft_rdm::QUEUE_LIMIT;
use weft_rdm::wire::MAX_TARGETS;
use weft_settings::{Settings, Transport};
use weft_transport::{NAME_LEN, Name, WIRE_VERSION};

use super::hints::{ALL_CAPS, ATOMIC_ORDER, Hints, PROTOCOLS, REACH, TRANSFERS, WRITE_ORDER};
use super::library::{self, c_string, library};
use super::memory::{self, Out};
use super::nic;
use crate::error::{Errno, Result};
use crate::limits::*;
use crate::objects::address::{self, Format};
use crate::objects::is_before_1_5;
use crate::worker::{Offer, offers, offers_hmem};

pub const FABRIC_NAME: &str = "weft";
/// What is shown unless the hints ask for more. fi_ubertest rounds the lengths of 6 or 12 parts to a wrong total.
const USUAL_IOV_LIMIT: usize = 4;
const TX_ONLY: u64 = FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX;
const TX_CAPS: u64 = TRANSFERS | TX_ONLY | FI_TRIGGER | FI_COLLECTIVE | FI_HMEM;
const RX_CAPS: u64 = ALL_CAPS & !(TX_ONLY | FI_SHARED_AV | FI_AV_USER_ID | REACH);
/// libfabric's own flags for a utility provider that looks for something to layer on.
const LAYERING: u64 = 1 << 59 | 1 << 61;

/// A copy that libfabric can free.
fn allocated<T>(bytes: &[u8]) -> *mut T {
    // SAFETY: the block is null or as long as the bytes.
    unsafe {
        let block = libc::malloc(bytes.len());
        memory::put_bytes(block, bytes.len(), bytes);
        block.cast()
    }
}

/// The answer's `auth_key` for one that was given.
fn auth_key(hints: &Hints, given: *mut u8, len: usize) -> *mut u8 {
    match &hints.key {
        Some(key) if !given.is_null() && key.len() == len => allocated(key),
        _ => null_mut(),
    }
}

fn caps(hints: &Hints, settings: &Settings) -> u64 {
    let asked = hints.info.caps | hints.domain.caps | hints.tx.caps | hints.rx.caps;
    let has_network = settings.allows(Transport::Verbs) || settings.allows(Transport::Tcp);
    // shm cannot leave the host, but MPI libraries ask for FI_REMOTE_COMM on one host too.
    if has_network || hints.info.caps == 0 || asked & FI_REMOTE_COMM != 0 {
        hints.offered_caps()
    } else {
        hints.offered_caps() & !FI_REMOTE_COMM
    }
}

fn order(Hints { tx, rx, ep, .. }: &Hints, caps: u64) -> u64 {
    let sizes = ep.max_order_raw_size | ep.max_order_war_size | ep.max_order_waw_size;
    let atomics = if caps & FI_ATOMIC != 0 || sizes != 0 {
        ATOMIC_ORDER
    } else {
        0
    };
    FI_ORDER_SAS | atomics | tx.msg_order | rx.msg_order
}

fn ep_attr(hints: &Hints, order: u64) -> fi_ep_attr {
    let size_if = |orders: u64| if order & orders != 0 { usize::MAX } else { 0 };
    fi_ep_attr {
        type_: FI_EP_RDM,
        protocol: hints.ep.protocol.max(PROTOCOLS[0]),
        protocol_version: WIRE_VERSION.into(),
        max_msg_size: MAX_MSG_SIZE,
        msg_prefix_size: 0,
        max_order_raw_size: size_if(ATOMIC_ORDER | WRITE_ORDER),
        max_order_war_size: size_if(ATOMIC_ORDER),
        max_order_waw_size: size_if(ATOMIC_ORDER | WRITE_ORDER),
        // All 64 bits are matched, whatever their layout.
        mem_tag_format: match hints.ep.mem_tag_format {
            0..=0xffff => 0xaaaa_aaaa_aaaa_aaaa,
            layout => layout | !(u64::MAX >> layout.leading_zeros()),
        },
        tx_ctx_cnt: hints.ep.tx_ctx_cnt.max(1),
        rx_ctx_cnt: hints.ep.rx_ctx_cnt.max(1),
        auth_key: auth_key(hints, hints.ep.auth_key, hints.ep.auth_key_size),
        auth_key_size: hints.ep.auth_key_size,
    }
}

fn domain_attr(hints: &Hints, caps: u64, name: &str) -> fi_domain_attr {
    let (ep, asked) = (&hints.ep, &hints.domain);
    let or = |hint: u32, default: u32| if hint == 0 { default } else { hint };
    let counts = [
        ep.tx_ctx_cnt,
        ep.rx_ctx_cnt,
        asked.max_ep_tx_ctx,
        asked.max_ep_rx_ctx,
    ];
    let is_several = |count| (2..=MAX_CONTEXTS).contains(count);
    // Open MPI's tagged messaging does not ask for contexts, and uses them only if told to. Its one-sided component
    // would use them unasked.
    let is_for_tags = caps & (FI_TAGGED | FI_RMA | FI_ATOMIC) == FI_TAGGED;
    let is_scalable = is_for_tags || caps & FI_NAMED_RX_CTX != 0 || counts.iter().any(is_several);
    let contexts = if is_scalable { MAX_CONTEXTS } else { 1 };
    let shared = |count, most| usize::from(count == FI_SHARED_CONTEXT || most > 0) * MAX_OBJECTS;
    fi_domain_attr {
        domain: null_mut(),
        name: allocated(c_string(name).as_bytes_with_nul()),
        threading: or(asked.threading, FI_THREAD_SAFE),
        control_progress: or(asked.control_progress, FI_PROGRESS_AUTO),
        data_progress: or(asked.data_progress, FI_PROGRESS_AUTO),
        resource_mgmt: FI_RM_ENABLED,
        av_type: asked.av_type,
        mr_mode: hints.mr_mode(caps),
        mr_key_size: 8,
        cq_data_size: 8,
        cq_cnt: asked.cq_cnt.max(1024),
        ep_cnt: asked.ep_cnt.max(1024),
        tx_ctx_cnt: asked.tx_ctx_cnt.max(MAX_CONTEXTS),
        rx_ctx_cnt: asked.rx_ctx_cnt.max(MAX_CONTEXTS),
        max_ep_tx_ctx: contexts,
        max_ep_rx_ctx: contexts,
        max_ep_stx_ctx: shared(ep.tx_ctx_cnt, asked.max_ep_stx_ctx),
        max_ep_srx_ctx: shared(ep.rx_ctx_cnt, asked.max_ep_srx_ctx),
        cntr_cnt: asked.cntr_cnt.max(1024),
        mr_iov_limit: 1,
        caps: caps & (REACH | FI_SHARED_AV | FI_AV_USER_ID) | asked.caps,
        mode: 0,
        auth_key: auth_key(hints, asked.auth_key, asked.auth_key_size),
        auth_key_size: asked.auth_key_size,
        max_err_data: asked
            .max_err_data
            .max(NAME_LEN)
            .max(Format::choose(hints.info.addr_format, None).len()),
        mr_cnt: asked.mr_cnt.max(1 << 16),
        tclass: asked.tclass,
    }
}

fn answer(hints: &Hints, format: Format, caps: u64, domain: Offer) -> Result<*mut fi_info> {
    let order = order(hints, caps);
    let address = |name: Option<Name>| match name {
        Some(name) => {
            let bytes = format.encode(&name);
            (allocated::<c_void>(&bytes), bytes.len())
        }
        None => (null_mut(), 0),
    };
    // SAFETY: libfabric allocates the result and each attribute, zeroed, at the sizes of its own release.
    unsafe {
        let info = (library().dupinfo)(std::ptr::null()).as_mut();
        let info = info.ok_or(Errno::new(libc::ENOMEM))?;
        info.caps = caps;
        info.addr_format = format.code();
        (info.src_addr, info.src_addrlen) = address(hints.source);
        (info.dest_addr, info.dest_addrlen) = address(hints.destination);
        *info.tx_attr = fi_tx_attr {
            caps: caps & TX_CAPS | hints.tx.caps,
            mode: 0,
            msg_order: order,
            inject_size: INJECT_SIZE,
            size: hints.tx.size.max(QUEUE_LIMIT),
            iov_limit: hints.tx.iov_limit.max(USUAL_IOV_LIMIT),
            rma_iov_limit: MAX_TARGETS,
            ..hints.tx
        };
        *info.rx_attr = fi_rx_attr {
            caps: caps & RX_CAPS | hints.rx.caps,
            mode: 0,
            msg_order: order,
            size: hints.rx.size.max(QUEUE_LIMIT),
            iov_limit: hints.rx.iov_limit.max(USUAL_IOV_LIMIT),
            ..hints.rx
        };
        *info.ep_attr = ep_attr(hints, order);
        *info.domain_attr = domain_attr(hints, caps, &domain.name);
        info.nic = domain.card.map_or(null_mut(), nic::create);
        let field = |at| info.domain_attr.byte_add(at);
        if library().version >= version(1, 20) {
            field(later::MAX_EP_AUTH_KEY_AT).cast::<usize>().write(1);
        }
        if library().version >= version(2, 5) {
            field(later::COUNTER_LIMITS_AT)
                .cast::<[u64; 2]>()
                .write([u64::MAX; 2]);
        }
        (*info.fabric_attr).name = allocated(c_string(FABRIC_NAME).as_bytes_with_nul());
        Ok(info)
    }
}

/// Whether the fields that later releases added ask for several keys or for peer groups.
///
/// # Safety
/// `attr` must be null or as long as release `api` has it.
unsafe fn asks_for_later_features(attr: *const fi_domain_attr, api: u32) -> bool {
    let has = |since| !attr.is_null() && api >= since;
    // SAFETY: as this function asks.
    unsafe {
        has(version(1, 20)) && *attr.byte_add(later::MAX_EP_AUTH_KEY_AT).cast::<usize>() > 1
            || has(version(2, 0)) && *attr.byte_add(later::MAX_GROUP_ID_AT).cast::<u32>() > 0
    }
}

fn no_match(what: &str) -> Errno {
    log::info!("no match: the caller asks for {what}");
    Errno::new(libc::ENODATA)
}

pub fn getinfo(
    api: u32,
    node: Option<String>,
    service: Option<String>,
    flags: u64,
    hints: Option<&fi_info>,
    out: Out<*mut fi_info>,
) -> Result {
    if flags & LAYERING != 0 {
        return Err(no_match("a core provider to layer on"));
    }
    let mut given = hints.copied().unwrap_or_default();
    let (is_named, is_source) = (node.is_some() || service.is_some(), flags & FI_SOURCE != 0);
    // The node and the service take the place of one of the addresses, which is then not looked at.
    if is_named && is_source {
        given.src_addr = null_mut();
    } else if is_named {
        given.dest_addr = null_mut();
    }
    // SAFETY: the caller's promise.
    if unsafe { asks_for_later_features(given.domain_attr, api) } {
        return Err(no_match(
            "several authorization keys for one endpoint, or peer groups",
        ));
    }
    // SAFETY: the caller's promise.
    let hints = unsafe { Hints::read(given) };
    let mut hints = hints.map_err(|_| no_match("an address that is not weft's"))?;
    if let Some(what) = hints.objection() {
        return Err(no_match(what));
    }
    if is_before_1_5(api) {
        hints.domain.mr_mode = match hints.domain.mr_mode {
            0 => FI_MR_SCALABLE,
            mode @ (FI_MR_BASIC | FI_MR_SCALABLE) => mode,
            _ => return Err(no_match("mr_mode bits, with an API version before 1.5")),
        };
    }
    let settings = library::settings()?;
    if hints.offered_caps() & FI_HMEM != 0 && !offers_hmem(&settings) {
        return Err(no_match("FI_HMEM, which FI_WEFT_HMEM=yes would offer"));
    }
    let mut domains = offers(&settings)?;
    match &hints.domain_name {
        Some(name) => domains.retain(|domain| domain.name == *name),
        None if !settings.list_devices => domains.truncate(1),
        None => {}
    }
    if domains.is_empty()
        || hints
            .fabric_name
            .as_ref()
            .is_some_and(|name| name != FABRIC_NAME)
    {
        return Err(no_match("another fabric or domain"));
    }

    let code = hints.info.addr_format;
    if is_named {
        let node = node.as_deref().or((!is_source).then_some("localhost"));
        if flags & FI_NUMERICHOST != 0 {
            address::check_numeric(node)?;
        }
        let mut names = address::resolve(node, service.as_deref())?.into_iter();
        let name = names.find(|name| Format::choose(code, Some(*name)).holds(name.place().ip()));
        let name = Some(name.ok_or_else(|| no_match("a node of another family"))?);
        if is_source {
            hints.source = name;
        } else {
            hints.destination = name;
        }
    }
    let example = hints.source.or(hints.destination);
    let format = Format::choose(code, example);
    if hints
        .source
        .is_some_and(|name| !weft_os::is_own_address(name.place().ip()))
    {
        return Err(no_match("a source address that is not this host's"));
    }
    let anywhere: IpAddr = match example {
        Some(name) if name.place().is_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
        _ if format == Format::V6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    hints
        .source
        .get_or_insert(Name::unresolved((anywhere, 0).into()));
    let mut first = null_mut();
    for domain in domains.into_iter().rev() {
        let entry = answer(&hints, format, caps(&hints, &settings), domain);
        // SAFETY: both are lists that only this function has.
        unsafe {
            let entry = entry.inspect_err(|_| (library().freeinfo)(first))?;
            (*entry).next = std::mem::replace(&mut first, entry);
        }
    }
    Ok(out.put(first))
}
