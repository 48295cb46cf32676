//! `fi_getinfo`: checking hints against what weft does, as fi_getinfo(3) lays down.

use std::ffi::{c_char, c_int, c_void};

use libfabric_sys::*;
use weft_rdm::link::Kind;
use weft_rdm::wire::{MAX_PAYLOAD, MAX_TARGETS, VERSION};
use weft_rdm::{Name, QUEUE_LIMIT};
use weft_settings::Settings;

use crate::address::{self, Format};
use crate::error::{Errno, Result, unusable};
use crate::ffi::{Arg, entry};
use crate::provider::{c_string, library, settings};

pub const INJECT_SIZE: usize = MAX_PAYLOAD;
pub const IOV_LIMIT: usize = 16;
/// What is shown unless the hints ask for more. fi_ubertest rounds the lengths of 6 or 12 parts to a wrong total.
const USUAL_IOV_LIMIT: usize = 4;
pub const MAX_MSG_SIZE: usize = isize::MAX as usize;
/// The most contexts of a scalable endpoint. The queue after the last is the collectives'.
pub const MAX_CONTEXTS: usize = 64;
/// The most completion queues, and the most counters, of a domain.
pub const MAX_OBJECTS: usize = u16::MAX as usize;
const MAX_AUTH_KEY: usize = 4096;
pub const FABRIC_NAME: &str = "weft";

const ONE_SIDED: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const TRANSFERS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
/// Offered only when asked for: MPICH and Open MPI switch on whatever they are shown.
const ON_REQUEST: u64 = FI_SOURCE
    | FI_SOURCE_ERR
    | FI_RMA_EVENT
    | FI_TRIGGER
    | FI_FENCE
    | FI_NAMED_RX_CTX
    | FI_COLLECTIVE
    | FI_SHARED_AV;
const ALL_CAPS: u64 = TRANSFERS
    | FI_SEND
    | FI_RECV
    | ONE_SIDED
    | FI_MULTI_RECV
    | FI_DIRECTED_RECV
    | REACH
    | ON_REQUEST;
const TX_CAPS: u64 = TRANSFERS
    | FI_SEND
    | FI_READ
    | FI_WRITE
    | FI_TRIGGER
    | FI_FENCE
    | FI_NAMED_RX_CTX
    | FI_COLLECTIVE;
const RX_CAPS: u64 =
    ALL_CAPS & !(FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX | FI_SHARED_AV | REACH);
const ATOMIC_ORDER: u64 =
    FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
pub const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
pub const TX_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RX_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;
/// libfabric's own flags for a utility provider that looks for something to layer on.
const LAYERING: u64 = 1 << 59 | 1 << 61;
/// Marked as provider-specific.
const PROTOCOL: u32 = 1 << 31 | 0x77_6566;

/// A copy of an `fi_info`, with zeros for what it leaves out. Its pointers are the caller's.
#[derive(Default)]
pub struct Hints {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub source: Option<Name>,
    destination: Option<Name>,
    pub key: Option<Vec<u8>>,
    domain_name: Option<String>,
    fabric_name: Option<String>,
}

fn copy<T: Copy + Default>(arg: Arg<T>) -> T {
    arg.get().copied().unwrap_or_default()
}

/// A field of `fi_domain_attr` that came with release `since`, or 0 for a caller that is written for an older one.
fn later_field<T: Copy + Default>(attr: Arg<fi_domain_attr>, api: u32, since: u32, at: usize) -> T {
    let present = api >= since && !attr.raw().is_null();
    if present {
        copy(attr.inner(attr.raw().wrapping_byte_add(at).cast()))
    } else {
        T::default()
    }
}

impl Hints {
    pub fn read(arg: Arg<fi_info>) -> Result<Hints> {
        Hints::read_from(arg, copy(arg))
    }

    /// `info` is a copy of `arg`, perhaps with some fields cleared.
    fn read_from(arg: Arg<fi_info>, info: fi_info) -> Result<Hints> {
        let (ep, domain) = (
            copy(arg.inner(info.ep_attr)),
            copy(arg.inner(info.domain_attr)),
        );
        let keys = [
            (ep.auth_key, ep.auth_key_size),
            (domain.auth_key, domain.auth_key_size),
        ];
        let key = keys
            .into_iter()
            .find(|(key, len)| !key.is_null() && *len > 0);
        require!(
            key.is_none_or(|(_, len)| len <= MAX_AUTH_KEY),
            libc::EINVAL,
            "an auth_key has at most {MAX_AUTH_KEY} bytes"
        );
        Ok(Hints {
            tx: copy(arg.inner(info.tx_attr)),
            rx: copy(arg.inner(info.rx_attr)),
            source: address::read_any(arg.inner(info.src_addr), info.src_addrlen)?,
            destination: address::read_any(arg.inner(info.dest_addr), info.dest_addrlen)?,
            key: key
                .map(|(key, len)| arg.inner(key).array(len).map(Vec::from))
                .transpose()?,
            domain_name: arg.inner(domain.name).text(),
            fabric_name: arg.inner(copy(arg.inner(info.fabric_attr)).name).text(),
            info,
            ep,
            domain,
        })
    }

    /// The first thing that is asked for and that weft cannot give.
    pub fn objection(&self) -> Option<&'static str> {
        let Hints {
            info,
            tx,
            rx,
            ep,
            domain,
            ..
        } = self;
        let contexts = [ep.tx_ctx_cnt, ep.rx_ctx_cnt]
            .map(|count| if count == FI_SHARED_CONTEXT { 1 } else { count });
        let refusals = [
            (
                ![FI_EP_UNSPEC, FI_EP_RDM].contains(&ep.type_),
                "an endpoint type other than FI_EP_RDM",
            ),
            (
                (info.caps | tx.caps | rx.caps | domain.caps) & !ALL_CAPS != 0,
                "a capability that weft lacks, such as FI_HMEM",
            ),
            (
                (info.caps | rx.caps) & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR,
                "FI_SOURCE_ERR without FI_SOURCE",
            ),
            (
                ep.rx_ctx_cnt == FI_SHARED_CONTEXT
                    && (info.caps | rx.caps) & (FI_DIRECTED_RECV | FI_MULTI_RECV) != 0,
                "directed or multi-receive on a shared context",
            ),
            (
                tx.op_flags & !TX_DEFAULTS != 0 || rx.op_flags & !RX_DEFAULTS != 0,
                "unsupported default flags",
            ),
            (
                (tx.msg_order | rx.msg_order) & !(FI_ORDER_SAS | ATOMIC_ORDER) != 0,
                "an order other than sends and atomics",
            ),
            (tx.comp_order | rx.comp_order != 0, "ordered completions"),
            (tx.inject_size > INJECT_SIZE, "too large an inject_size"),
            (
                tx.iov_limit.max(rx.iov_limit) > IOV_LIMIT
                    || tx.rma_iov_limit > MAX_TARGETS
                    || domain.mr_iov_limit > 1,
                "too many iovs",
            ),
            (
                ep.max_msg_size > MAX_MSG_SIZE || ep.msg_prefix_size > 0,
                "a message size or prefix",
            ),
            (
                ![FI_PROTO_UNSPEC, PROTOCOL].contains(&ep.protocol)
                    || ep.protocol_version > VERSION.into(),
                "another protocol",
            ),
            (
                contexts
                    .into_iter()
                    .chain([domain.max_ep_tx_ctx, domain.max_ep_rx_ctx])
                    .any(|count| count > MAX_CONTEXTS),
                "too many contexts",
            ),
            (
                [
                    domain.cq_cnt,
                    domain.cntr_cnt,
                    domain.max_ep_stx_ctx,
                    domain.max_ep_srx_ctx,
                ]
                .iter()
                .any(|count| *count > MAX_OBJECTS)
                    || domain.cq_data_size.max(domain.mr_key_size) > 8,
                "too many queues, or too long keys or data",
            ),
            (
                domain.threading > FI_THREAD_ENDPOINT
                    || domain.av_type > FI_AV_TABLE
                    || domain.resource_mgmt > FI_RM_ENABLED,
                "an unknown mode",
            ),
            (
                domain.data_progress.max(domain.control_progress) > later::PROGRESS_CONTROL_UNIFIED,
                "an unknown progress mode",
            ),
            (
                Format::from_code(info.addr_format, false).is_none(),
                "an address format other than weft's own or a socket address",
            ),
            (
                ep.auth_key_size.max(domain.auth_key_size) > MAX_AUTH_KEY,
                "too long an auth_key, or FI_AV_AUTH_KEY",
            ),
            (!info.handle.is_null(), "a passive endpoint"),
        ];
        refusals
            .into_iter()
            .find(|(refused, _)| *refused)
            .map(|(_, what)| what)
    }

    /// What `fi_getinfo` answers with: all that any of the attributes asks for.
    fn offered_caps(&self) -> u64 {
        with_directions(self.caps() | self.tx.caps | self.rx.caps)
    }

    /// Primary capabilities only if asked for, and all directions if none is named.
    pub fn caps(&self) -> u64 {
        let mut caps = self.info.caps | self.domain.caps;
        if caps & (TRANSFERS | FI_COLLECTIVE) == 0 {
            caps |= (self.tx.caps | self.rx.caps) & ALL_CAPS;
        }
        if caps & (TRANSFERS | FI_COLLECTIVE) == 0 {
            caps |= TRANSFERS
                | if self.ep.rx_ctx_cnt == FI_SHARED_CONTEXT {
                    0
                } else {
                    FI_DIRECTED_RECV | FI_MULTI_RECV
                };
        }
        with_directions(caps) | REACH
    }

    /// weft needs no mode, and takes those of keys and addresses that the application is prepared for.
    fn mr_mode(&self, caps: u64) -> i32 {
        let offered = self.domain.mr_mode;
        let basic = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        match offered {
            FI_MR_BASIC | FI_MR_SCALABLE => offered,
            // The target's CPU serves counted regions anyway, and such programs tend to choose their own keys.
            _ if caps & (FI_RMA | FI_ATOMIC) != 0
                && caps & FI_RMA_EVENT == 0
                && offered & basic == basic =>
            {
                basic
            }
            _ if caps & (FI_RMA | FI_ATOMIC) != 0 => offered & FI_MR_ALLOCATED,
            _ => 0,
        }
    }
}

fn with_directions(mut caps: u64) -> u64 {
    if caps & (FI_MSG | FI_TAGGED | FI_COLLECTIVE) != 0 && caps & (FI_SEND | FI_RECV) == 0 {
        caps |= FI_SEND | FI_RECV;
    }
    if caps & (FI_RMA | FI_ATOMIC) != 0 && caps & ONE_SIDED == 0 {
        caps |= ONE_SIDED;
    }
    caps
}

/// Names the links that an endpoint would have, such as `mlx5_0+shm+tcp`. It opens no device.
fn domain_name(settings: &Settings) -> Result<String> {
    let ports = settings
        .check()
        .map_err(|cause| unusable(libc::EINVAL, &cause))?;
    let mut links: Vec<String> = ports
        .into_iter()
        .filter(|port| port.active)
        .map(|port| port.device)
        .collect();
    links.dedup();
    links.extend(
        [Kind::Shm, Kind::Tcp]
            .into_iter()
            .filter(|kind| settings.allows(*kind))
            .map(|kind| kind.label().into()),
    );
    if links.is_empty() {
        return Err(unusable(
            libc::ENODATA,
            "FI_WEFT_LINKS allows only verbs, but no RDMA port is active; add shm or tcp, or run weft doctor",
        ));
    }
    Ok(links.join("+"))
}

/// A copy that libfabric can free.
fn allocated(bytes: &[u8]) -> *mut c_void {
    // SAFETY: the block is checked, and is as long as the bytes.
    unsafe {
        let block = libc::malloc(bytes.len());
        if !block.is_null() {
            block.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len());
        }
        block
    }
}

fn answer(
    hints: &Hints,
    format: Format,
    settings: &Settings,
    domain_name: &str,
) -> Result<*mut fi_info> {
    let (caps, or) = (
        hints.offered_caps(),
        |hint: u32, default: u32| if hint == 0 { default } else { hint },
    );
    let asked_order = hints.tx.msg_order | hints.rx.msg_order;
    let asked_sizes =
        hints.ep.max_order_raw_size | hints.ep.max_order_war_size | hints.ep.max_order_waw_size;
    let order = FI_ORDER_SAS
        | if caps & FI_ATOMIC != 0 || asked_sizes != 0 {
            ATOMIC_ORDER
        } else {
            asked_order
        };
    let asked_contexts = [
        hints.ep.tx_ctx_cnt,
        hints.ep.rx_ctx_cnt,
        hints.domain.max_ep_tx_ctx,
        hints.domain.max_ep_rx_ctx,
    ];
    let scalable = caps & FI_NAMED_RX_CTX != 0
        || asked_contexts
            .iter()
            .any(|count| (2..=MAX_CONTEXTS).contains(count));
    let contexts = if scalable { MAX_CONTEXTS } else { 1 };
    let shared = |count: usize, asked: usize| {
        if count == FI_SHARED_CONTEXT || asked > 0 {
            MAX_OBJECTS
        } else {
            0
        }
    };
    // Only shm, which cannot leave the host. MPI libraries ask for FI_REMOTE_COMM on one host too.
    let local = !settings.allows(Kind::Verbs)
        && !settings.allows(Kind::Tcp)
        && hints.info.caps != 0
        && (hints.info.caps | hints.domain.caps | hints.tx.caps | hints.rx.caps) & FI_REMOTE_COMM
            == 0;
    let caps = if local { caps & !FI_REMOTE_COMM } else { caps };
    let text = |text: &str| allocated(c_string(text).as_bytes_with_nul()).cast();
    let key = |given: *mut u8, len: usize| {
        hints
            .key
            .as_ref()
            .filter(|key| !given.is_null() && key.len() == len)
            .map_or((std::ptr::null_mut(), len), |key| {
                (allocated(key).cast(), len)
            })
    };
    let address = |name: Option<Name>| {
        name.map_or((std::ptr::null_mut(), 0), |name| {
            (allocated(&format.encode(&name)), format.len())
        })
    };

    // SAFETY: libfabric allocates the result and each attribute, zeroed, at the sizes of its own release.
    unsafe {
        let info = (library().dupinfo)(std::ptr::null())
            .as_mut()
            .ok_or(Errno(libc::ENOMEM))?;
        (info.caps, info.addr_format) = (caps, format.code());
        (info.src_addr, info.src_addrlen) = address(hints.source);
        (info.dest_addr, info.dest_addrlen) = address(hints.destination);
        let tx = &mut *info.tx_attr;
        (tx.caps, tx.op_flags, tx.msg_order, tx.tclass) = (
            caps & TX_CAPS | hints.tx.caps,
            hints.tx.op_flags,
            order,
            hints.tx.tclass,
        );
        (tx.inject_size, tx.size, tx.iov_limit, tx.rma_iov_limit) = (
            INJECT_SIZE,
            hints.tx.size.max(QUEUE_LIMIT),
            hints.tx.iov_limit.max(USUAL_IOV_LIMIT),
            MAX_TARGETS,
        );
        let rx = &mut *info.rx_attr;
        (rx.caps, rx.op_flags, rx.msg_order) =
            (caps & RX_CAPS | hints.rx.caps, hints.rx.op_flags, order);
        rx.total_buffered_recv = hints.rx.total_buffered_recv;
        (rx.size, rx.iov_limit) = (
            hints.rx.size.max(QUEUE_LIMIT),
            hints.rx.iov_limit.max(USUAL_IOV_LIMIT),
        );
        let ep = &mut *info.ep_attr;
        (ep.type_, ep.protocol, ep.protocol_version, ep.max_msg_size) =
            (FI_EP_RDM, PROTOCOL, VERSION.into(), MAX_MSG_SIZE);
        let ordered = if order & ATOMIC_ORDER != 0 {
            usize::MAX
        } else {
            0
        };
        (
            ep.max_order_raw_size,
            ep.max_order_war_size,
            ep.max_order_waw_size,
        ) = (ordered, ordered, ordered);
        // All 64 bits are matched, whatever their layout.
        ep.mem_tag_format = match hints.ep.mem_tag_format {
            0..=0xffff => 0xaaaa_aaaa_aaaa_aaaa,
            layout => layout | !(u64::MAX >> layout.leading_zeros()),
        };
        (ep.tx_ctx_cnt, ep.rx_ctx_cnt) = (hints.ep.tx_ctx_cnt.max(1), hints.ep.rx_ctx_cnt.max(1));
        (ep.auth_key, ep.auth_key_size) = key(hints.ep.auth_key, hints.ep.auth_key_size);
        let (auth_key, auth_key_size) = key(hints.domain.auth_key, hints.domain.auth_key_size);
        *info.domain_attr = fi_domain_attr {
            domain: std::ptr::null_mut(),
            name: text(domain_name),
            threading: or(hints.domain.threading, FI_THREAD_SAFE),
            control_progress: or(hints.domain.control_progress, FI_PROGRESS_AUTO),
            data_progress: or(hints.domain.data_progress, FI_PROGRESS_AUTO),
            resource_mgmt: FI_RM_ENABLED,
            av_type: hints.domain.av_type,
            mr_mode: hints.mr_mode(caps),
            mr_key_size: 8,
            cq_data_size: 8,
            cq_cnt: hints.domain.cq_cnt.max(1024),
            ep_cnt: hints.domain.ep_cnt.max(1024),
            tx_ctx_cnt: hints.domain.tx_ctx_cnt.max(MAX_CONTEXTS),
            rx_ctx_cnt: hints.domain.rx_ctx_cnt.max(MAX_CONTEXTS),
            max_ep_tx_ctx: contexts,
            max_ep_rx_ctx: contexts,
            max_ep_stx_ctx: shared(hints.ep.tx_ctx_cnt, hints.domain.max_ep_stx_ctx),
            max_ep_srx_ctx: shared(hints.ep.rx_ctx_cnt, hints.domain.max_ep_srx_ctx),
            cntr_cnt: hints.domain.cntr_cnt.max(1024),
            mr_iov_limit: 1,
            caps: caps & (REACH | FI_SHARED_AV) | hints.domain.caps,
            mode: 0,
            auth_key,
            auth_key_size,
            max_err_data: hints.domain.max_err_data.max(weft_rdm::name::NAME_LEN),
            mr_cnt: hints.domain.mr_cnt.max(1 << 16),
            tclass: hints.domain.tclass,
        };
        if library().version >= version(1, 20) {
            info.domain_attr
                .byte_add(later::MAX_EP_AUTH_KEY_AT)
                .cast::<usize>()
                .write(1);
        }
        if library().version >= version(2, 5) {
            info.domain_attr
                .byte_add(later::COUNTER_LIMITS_AT)
                .cast::<[u64; 2]>()
                .write([u64::MAX; 2]);
        }
        (*info.fabric_attr).name = text(FABRIC_NAME);
        Ok(info)
    }
}

entry! {
    pub fn getinfo(api: u32, node: *const c_char, service: *const c_char, flags: u64, hints: *const fi_info, out: *mut *mut fi_info) -> c_int {
        let no = |what: &str| {
            log::info!("no match: the caller asks for {what}");
            Errno(libc::ENODATA)
        };
        // MVAPICH asks for version 0.0.
        if flags & LAYERING != 0 || (1..version(1, 5)).contains(&api) {
            return Err(no("a core provider to layer on, or an API before 1.5"));
        }
        let (node, service, mut given) = (node.text(), service.text(), copy(hints));
        let (named, is_source) = (node.is_some() || service.is_some(), flags & FI_SOURCE != 0);
        // The node and the service take the place of one of the addresses, which is then not looked at.
        if named {
            *(if is_source { &mut given.src_addr } else { &mut given.dest_addr }) = std::ptr::null_mut();
        }
        let domain = hints.inner(given.domain_attr);
        if later_field::<usize>(domain, api, version(1, 20), later::MAX_EP_AUTH_KEY_AT) > 1
            || later_field::<u32>(domain, api, version(2, 0), later::MAX_GROUP_ID_AT) > 0
        {
            return Err(no("several authorization keys for one endpoint, or peer groups"));
        }
        let mut hints = Hints::read_from(hints, given).map_err(|_| no("an address that is not weft's"))?;
        hints.objection().map_or(Ok(()), |what| Err(no(what)))?;
        let settings = settings()?;
        let domain_name = domain_name(&settings)?;
        if hints.domain_name.as_ref().is_some_and(|name| *name != domain_name) || hints.fabric_name.as_ref().is_some_and(|name| name != FABRIC_NAME) {
            return Err(no("another fabric or domain"));
        }

        let code = hints.info.addr_format;
        if named {
            let node = node.as_deref().or((!is_source).then_some("localhost"));
            let places = address::resolve(node, service.as_deref(), flags & FI_NUMERICHOST != 0)?;
            let place = places.into_iter().find(|place| Format::from_code(code, place.is_ipv6()).is_some_and(|format| format.holds(place.ip())));
            *(if is_source { &mut hints.source } else { &mut hints.destination }) = Some(Name::bare(place.ok_or_else(|| no("a node of another family"))?));
        }
        let wide = hints.source.or(hints.destination).is_some_and(|name| name.place().is_ipv6());
        let format = Format::from_code(code, wide).unwrap_or(Format::Native);
        if hints.source.is_some_and(|name| !weft_os::is_own_address(name.place().ip())) {
            return Err(no("a source address that is not this host's"));
        }
        let anywhere = if wide || format == Format::V6 { ([0u8; 16], 0).into() } else { ([0u8; 4], 0).into() };
        hints.source.get_or_insert(Name::bare(anywhere));
        out.put(0, answer(&hints, format, &settings, &domain_name)?);
        Ok(0)
    }
}
