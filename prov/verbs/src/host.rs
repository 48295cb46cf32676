//! What all of a process's endpoints share: its rails, their protection domains and the pin budget.

use std::ffi::CStr;
use std::sync::Weak;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use verbs_sys::*;
use weft_os::Interface;
use weft_rdm::name::MAX_RAILS;

use crate::cache::Cache;
use crate::cm::{Channel, Id};
use crate::context::Context;
use crate::memory::Pinned;
use crate::pool::Pool;
use crate::{Ptr, conn, sysfs};

/// Limits of other devices, to impose on the one at hand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    #[default]
    Native,
    Erdma,
    Siw,
    Irdma,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Device names, each with an optional `:port`. Empty means all.
    pub devices: Vec<String>,
    pub datagrams: bool,
    pub cache_registrations: bool,
    /// The program may put guard pages on memory that it has transferred.
    pub guard_pages: bool,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub profile: Profile,
    /// Put a queue pair into the error state after about this many writes, to test recovery.
    pub fault_interval: u32,
}

impl Options {
    pub fn allows(&self, device: &str, port: u8) -> bool {
        let names = [device.into(), format!("{device}:{port}")];
        self.devices.is_empty()
            || self
                .devices
                .iter()
                .any(|wanted| names.iter().any(|name| name.eq_ignore_ascii_case(wanted)))
    }
}

/// An active port with an IP address.
pub struct Rail {
    pub device: String,
    pub port: u8,
    pub interface: Interface,
    pub(crate) context: Context,
    /// What rdma_cm ids on this device point to.
    cm_context: Ptr<ibv_context>,
    pub(crate) pd: Ptr<ibv_pd>,
    pub(crate) attr: ibv_device_attr,
    pub(crate) port_attr: ibv_port_attr,
    pub(crate) iwarp: bool,
    pub(crate) immediates: bool,
    /// The largest inline size that the device has not refused.
    pub(crate) inline: AtomicU32,
    pub(crate) nearby: bool,
}

pub struct Host {
    pub(crate) api: &'static Api,
    pub(crate) options: Options,
    pub rails: Vec<Rail>,
    pub pinned: Pinned,
    pub registrations: AtomicU64,
    pub(crate) cache: Cache,
    /// The datagram buffers, while any endpoint uses them.
    pub(crate) pool: Mutex<Weak<Pool>>,
}

impl Host {
    /// Finds the rails. The error says what is missing.
    pub fn open(options: Options) -> Result<Host, String> {
        let ports = sysfs::ports();
        if ports.is_empty() {
            return Err("this host has no RDMA device".into());
        }
        let api = api()?;
        let channel = Channel::new(api)
            .map_err(|error| format!("cannot open rdma_cm ({error}); load the rdma_ucm module"))?;
        let mut rails: Vec<Rail> = Vec::new();
        for interface in weft_os::interfaces()
            .into_iter()
            .filter(|interface| !interface.ip.is_loopback())
        {
            let Ok(id) = Id::bound(&channel, (interface.ip, 0).into()) else {
                continue;
            };
            let (context, port) = id.device();
            if !context.is_null() && !rails.iter().any(|rail| rail.is(context, port)) {
                rails.extend(Rail::open(api, &options, context, port, interface));
            }
        }
        rails.sort_by_key(|rail| (!rail.nearby, rail.device.clone(), rail.port));
        rails.truncate(MAX_RAILS);
        if rails.is_empty() {
            let allowed: Vec<_> = ports
                .iter()
                .filter(|port| options.allows(&port.device, port.port))
                .collect();
            return Err(
                match allowed.iter().find(|port| port.active).or(allowed.first()) {
                    None => "FI_WEFT_DEVICES names none of this host's devices".into(),
                    Some(port) if port.active => {
                        format!(
                            "{} port {} has no IP address; give its interface one",
                            port.device, port.port
                        )
                    }
                    Some(port) => {
                        format!(
                            "{} port {} is down; check the cable and the subnet manager",
                            port.device, port.port
                        )
                    }
                },
            );
        }
        let (pinned, cache) = (Pinned::new(), Cache::new(options.cache_registrations));
        let host = Host {
            api,
            options,
            rails,
            pinned,
            registrations: 0.into(),
            cache,
            pool: Mutex::default(),
        };
        if host.pinned.limit < 2 * conn::block_size() {
            return Err(host.pinned.refusal(2 * conn::block_size()));
        }
        Ok(host)
    }

    pub fn is_iwarp(&self) -> bool {
        self.rails.iter().any(|rail| rail.iwarp)
    }

    /// Whether this process sends datagrams: the first rail can, and the pool leaves room for connections.
    pub fn has_datagrams(&self) -> bool {
        let rail = &self.rails[0];
        self.options.datagrams
            && self.options.profile == Profile::Native
            && !rail.iwarp
            && rail.attr.max_srq > 0
            && self.pinned.limit >= 3 * Pool::size(rail)
    }

    /// The largest cap that the devices and the pin budget allow, and which of them sets it.
    pub fn max_conns(&self) -> (usize, String) {
        let pool = if self.has_datagrams() {
            Pool::size(&self.rails[0])
        } else {
            0
        };
        let by_memory = (self.pinned.limit / 4 * 3 - pool) / conn::block_size();
        let by_device = |rail: &Rail| {
            (crate::port::conns_for(rail.attr.max_cqe as usize)).min(rail.attr.max_qp as usize)
        };
        let by_devices = self.rails.iter().map(by_device).min().unwrap_or(0);
        let (slots, reason) = if by_memory < by_devices {
            (
                by_memory,
                format!(
                    "RLIMIT_MEMLOCK is {} KiB; raise it with ulimit -l",
                    self.pinned.limit >> 10
                ),
            )
        } else {
            (
                by_devices,
                "the device's max_cqe or max_qp allows no more".into(),
            )
        };
        (slots.saturating_sub(weft_rdm::RESERVE).max(1), reason)
    }

    pub(crate) fn rail_of(&self, id: &Id) -> Option<usize> {
        let (context, port) = id.device();
        self.rails.iter().position(|rail| rail.is(context, port))
    }

    /// Whether the id's port is known to have no link.
    pub(crate) fn is_down(&self, id: &Id) -> bool {
        self.rail_of(id)
            .is_some_and(|rail| sysfs::is_down(&self.rails[rail].interface.name))
    }
}

impl Rail {
    fn open(
        api: &'static Api,
        options: &Options,
        cm_context: *mut ibv_context,
        port: u8,
        interface: Interface,
    ) -> Option<Rail> {
        // SAFETY: librdmacm keeps the context of a present device open, and the name is a C string.
        let (raw_device, device, iwarp) = unsafe {
            let raw = (*cm_context).device;
            let name: String = CStr::from_ptr((*raw).name.as_ptr())
                .to_string_lossy()
                .into();
            (raw, name, (*raw).transport_type == IBV_TRANSPORT_IWARP)
        };
        if !options.allows(&device, port) {
            return None;
        }
        let mut attr = ibv_device_attr::default();
        // A newer library may write a longer structure than our headers declare.
        let mut port_attr = [ibv_port_attr::default(); 2];
        // SAFETY: the device is present, its context is open once that has succeeded, and the outputs are valid.
        let (context, pd) = unsafe {
            let context = Context::open(api, raw_device).ok()?;
            let queried = (api.ibv_query_device)(context.raw(), &mut attr) == 0
                && (api.ibv_query_port)(context.raw(), port, port_attr.as_mut_ptr()) == 0;
            if !queried || port_attr[0].state != IBV_PORT_ACTIVE || attr.max_qp_rd_atom == 0 {
                return None;
            }
            let pd = (api.ibv_alloc_pd)(context.raw());
            (context, pd)
        };
        let (iwarp, inline) = match options.profile {
            Profile::Native => (iwarp, 256),
            Profile::Erdma => (true, 96),
            Profile::Siw => (true, 80),
            Profile::Irdma => (true, 48),
        };
        let immediates = !iwarp || options.profile == Profile::Erdma;
        (!pd.is_null()).then(|| Rail {
            nearby: sysfs::is_nearby(&device),
            device,
            port,
            interface,
            context,
            cm_context: Ptr(cm_context),
            pd: Ptr(pd),
            attr,
            port_attr: port_attr[0],
            iwarp,
            immediates,
            inline: inline.into(),
        })
    }

    fn is(&self, context: *mut ibv_context, port: u8) -> bool {
        self.cm_context.0 == context && self.port == port
    }

    /// Calls `create` with smaller and smaller inline sizes, since no query gives the limit.
    pub(crate) fn with_inline(&self, mut create: impl FnMut(u32) -> bool) -> Option<u32> {
        let most = self.inline.load(Ordering::Relaxed);
        let inline = [most, 96, 64, 48, 32, 0]
            .into_iter()
            .filter(|size| *size <= most)
            .find(|size| create(*size))?;
        self.inline.store(inline, Ordering::Relaxed);
        Some(inline)
    }
}
