//! An `fi_info` that the caller has given, and whether weft can meet it.

use std::ffi::c_void;

use libfabric_sys::*;
use weft_rdm::wire::MAX_TARGETS;
use weft_transport::{Name, WIRE_VERSION};

use super::memory;
use crate::error::Result;
use crate::limits::*;
use crate::objects::address::Format;

const MAX_AUTH_KEY: usize = 4096;
const ONE_SIDED: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
pub const TRANSFERS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
pub const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
/// What a shared receive context cannot do.
const UNSHARED: u64 = FI_DIRECTED_RECV | FI_MULTI_RECV;
const SELECTIVE: u64 = later::TAGGED_DIRECTED_RECV;
const SOURCES: u64 = FI_SOURCE | FI_SOURCE_ERR;
/// Offered only when asked for: MPICH and Open MPI switch on whatever they are shown.
const ON_REQUEST: u64 = SOURCES
    | FI_RMA_EVENT
    | FI_TRIGGER
    | FI_FENCE
    | FI_NAMED_RX_CTX
    | FI_COLLECTIVE
    | FI_SHARED_AV
    | FI_AV_USER_ID
    | FI_HMEM
    | SELECTIVE;
pub const ALL_CAPS: u64 = TRANSFERS | FI_SEND | FI_RECV | ONE_SIDED | UNSHARED | REACH | ON_REQUEST;
pub const ATOMIC_ORDER: u64 =
    FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
/// These cost short writes their way around the target's CPU, so they too are only for those who ask.
pub const WRITE_ORDER: u64 =
    FI_ORDER_RAW | FI_ORDER_WAW | FI_ORDER_SAW | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAW;
/// The first lacks the top bit that marks a provider's own numbers, because Mercury wants a positive `int`.
pub const PROTOCOLS: [u32; 2] = [0x77_6566, 1 << 31 | 0x77_6566];

/// A copy of an `fi_info`, with zeros for what it leaves out. Its pointers are the caller's.
pub struct Hints {
    pub info: fi_info,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub source: Option<Name>,
    pub destination: Option<Name>,
    pub key: Option<Vec<u8>>,
    pub domain_name: Option<String>,
    pub fabric_name: Option<String>,
}

/// An address in an `fi_info` or given to `fi_setname`.
///
/// # Safety
/// The pointer must be null or to `len` bytes.
pub unsafe fn address(pointer: *const c_void, len: usize) -> Result<Option<Name>> {
    let len = if pointer.is_null() { 0 } else { len };
    // SAFETY: as this function asks.
    Format::decode_any(unsafe { memory::array(pointer.cast(), len) }?)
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

impl Hints {
    /// # Safety
    /// The pointers in `info` must be as fi_getinfo(3) describes.
    pub unsafe fn read(info: fi_info) -> Result<Hints> {
        // SAFETY: as this function asks.
        unsafe {
            let (ep, domain) = (memory::copy(info.ep_attr), memory::copy(info.domain_attr));
            let keys = [
                (ep.auth_key, ep.auth_key_size),
                (domain.auth_key, domain.auth_key_size),
            ];
            let key = keys
                .into_iter()
                .find(|(key, len)| !key.is_null() && *len > 0);
            require!(
                key.is_none_or(|(_, len)| len <= MAX_AUTH_KEY),
                EINVAL,
                "an auth_key has at most {MAX_AUTH_KEY} bytes"
            );
            let key = key.map(|(key, len)| memory::array(key, len).map(Vec::from));
            Ok(Hints {
                tx: memory::copy(info.tx_attr),
                rx: memory::copy(info.rx_attr),
                source: address(info.src_addr, info.src_addrlen)?,
                destination: address(info.dest_addr, info.dest_addrlen)?,
                key: key.transpose()?,
                domain_name: memory::text(domain.name),
                fabric_name: memory::text(memory::copy(info.fabric_attr).name),
                info,
                ep,
                domain,
            })
        }
    }

    /// Those for opening an `object`, if weft can meet them.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    pub unsafe fn accept(info: &fi_info, object: &str) -> Result<Hints> {
        // SAFETY: as this function asks.
        let hints = unsafe { Hints::read(*info) }?;
        match hints.objection() {
            Some(what) => Err(fault!(EINVAL, "the {object}'s fi_info asks for {what}")),
            None => Ok(hints),
        }
    }

    /// The first thing that is asked for and that weft cannot give.
    pub fn objection(&self) -> Option<&'static str> {
        let (info, tx, rx, ep, domain) = (&self.info, &self.tx, &self.rx, &self.ep, &self.domain);
        let rx_caps = info.caps | rx.caps;
        let contexts = [ep.tx_ctx_cnt, ep.rx_ctx_cnt].into_iter();
        let contexts = contexts.filter(|count| *count != FI_SHARED_CONTEXT);
        let contexts = contexts.fold(domain.max_ep_tx_ctx.max(domain.max_ep_rx_ctx), usize::max);
        let shared = domain.max_ep_stx_ctx.max(domain.max_ep_srx_ctx);
        let objects = shared.max(domain.cq_cnt).max(domain.cntr_cnt);
        Some(if ![FI_EP_UNSPEC, FI_EP_RDM].contains(&ep.type_) {
            "an endpoint type other than FI_EP_RDM"
        } else if (rx_caps | tx.caps | domain.caps) & !ALL_CAPS != 0 {
            "a capability that weft lacks, such as FI_MULTICAST"
        } else if rx_caps & SOURCES == FI_SOURCE_ERR {
            "FI_SOURCE_ERR without FI_SOURCE"
        } else if ep.rx_ctx_cnt == FI_SHARED_CONTEXT && rx_caps & (UNSHARED | SELECTIVE) != 0 {
            "directed or multi-receive on a shared context"
        } else if tx.op_flags & !TX_DEFAULTS != 0 || rx.op_flags & !RX_DEFAULTS != 0 {
            "unsupported default flags"
        } else if (tx.msg_order | rx.msg_order) & !(FI_ORDER_SAS | ATOMIC_ORDER | WRITE_ORDER) != 0
        {
            "an order other than among sends, among atomics, or after writes"
        } else if tx.comp_order | rx.comp_order != 0 {
            "ordered completions"
        } else if tx.inject_size > INJECT_SIZE {
            "too large an inject_size"
        } else if tx.iov_limit.max(rx.iov_limit) > IOV_LIMIT
            || tx.rma_iov_limit > MAX_TARGETS
            || domain.mr_iov_limit > 1
        {
            "too many iovs"
        } else if ep.max_msg_size > MAX_MSG_SIZE || ep.msg_prefix_size > 0 {
            "a message size or prefix"
        } else if ep.protocol != FI_PROTO_UNSPEC && !PROTOCOLS.contains(&ep.protocol)
            || ep.protocol_version > WIRE_VERSION.into()
        {
            "another protocol"
        } else if contexts > MAX_CONTEXTS {
            "too many contexts"
        } else if objects > MAX_OBJECTS || domain.cq_data_size.max(domain.mr_key_size) > 8 {
            "too many queues, or too long keys or data"
        } else if domain.threading > FI_THREAD_ENDPOINT
            || domain.av_type > FI_AV_TABLE
            || domain.resource_mgmt > FI_RM_ENABLED
        {
            "an unknown mode"
        } else if domain.data_progress.max(domain.control_progress)
            > later::PROGRESS_CONTROL_UNIFIED
        {
            "an unknown progress mode"
        } else if !Format::is_known(info.addr_format) {
            "an address format other than weft's own, a socket address or FI_ADDR_STR"
        } else if ep.auth_key_size.max(domain.auth_key_size) > MAX_AUTH_KEY {
            "too long an auth_key, or FI_AV_AUTH_KEY"
        } else if !info.handle.is_null() {
            "a passive endpoint"
        } else {
            return None;
        })
    }

    /// What `fi_getinfo` answers with: all that any of the attributes asks for.
    pub fn offered_caps(&self) -> u64 {
        with_directions(self.caps() | self.tx.caps | self.rx.caps)
    }

    /// Primary capabilities only if asked for, and all directions if none is named.
    pub fn caps(&self) -> u64 {
        let mut caps = self.info.caps | self.domain.caps;
        if caps & (TRANSFERS | FI_COLLECTIVE) == 0 {
            caps |= (self.tx.caps | self.rx.caps) & ALL_CAPS;
        }
        if caps & (TRANSFERS | FI_COLLECTIVE) == 0 {
            caps |= TRANSFERS;
            if self.ep.rx_ctx_cnt != FI_SHARED_CONTEXT {
                caps |= UNSHARED;
            }
        }
        with_directions(caps) | REACH
    }

    pub fn orders_writes(&self) -> bool {
        (self.tx.msg_order | self.rx.msg_order) & WRITE_ORDER != 0
    }

    /// weft needs no mode, and takes those of keys and addresses that the application is prepared for.
    pub fn mr_mode(&self, caps: u64) -> i32 {
        let offered = self.domain.mr_mode;
        let basic = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        // Descriptors spare it asking CUDA about each buffer.
        let described = if caps & FI_HMEM == 0 {
            0
        } else {
            offered & FI_MR_HMEM as i32
        };
        described
            | match offered {
                FI_MR_BASIC | FI_MR_SCALABLE => offered,
                _ if caps & (FI_RMA | FI_ATOMIC) == 0 => offered & FI_MR_ALLOCATED,
                // The target's CPU serves counted regions anyway, and such programs tend to choose their own keys.
                _ if caps & FI_RMA_EVENT == 0 && offered & basic == basic => basic,
                _ => offered & FI_MR_ALLOCATED,
            }
    }
}
