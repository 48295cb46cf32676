//! What all of a process's endpoints share: its rails, registrations and datagram buffers.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use verbs_sys::api;
use weft_settings::{Profile, Settings, Transport, VerbsSettings, names_port};
use weft_transport::MAX_RAILS;

use crate::block::block_size;
use crate::mr::Registrar;
use crate::mr_cache::MrCache;
use crate::qp;
use crate::rail::Rail;
use crate::rdmacm::{Channel, CmId};
use crate::sysfs::{self, PortStatus};
use crate::ud_pool::Pool;

/// The most pools of datagram buffers, and the part of the limit on locked memory that they may take if there are
/// several.
const MAX_POOLS: usize = 16;
const POOLS_SHARE: usize = 16;

pub struct Devices {
    settings: VerbsSettings,
    registrar: &'static Registrar,
    mr_cache: MrCache,
    /// The datagram buffers that endpoints use.
    pools: Mutex<Vec<Weak<Pool>>>,
}

impl Devices {
    /// Finds the rails, which then stay open until the process ends. The error says what is missing.
    pub fn open(settings: VerbsSettings) -> Result<Devices, String> {
        let ports = sysfs::ports();
        if ports.is_empty() {
            return Err("this host has no RDMA device".into());
        }
        let rails = find_rails(&settings)?;
        if rails.is_empty() {
            return Err(why_no_rail(&ports, &settings));
        }
        let registrar = Registrar::new(rails);
        let (needed, limit) = (2 * block_size(), registrar.limit());
        if limit < needed {
            return Err(format!(
                "cannot pin {} KiB: {}",
                needed >> 10,
                memlock_advice(limit)
            ));
        }
        let registrar = Box::leak(Box::new(registrar));
        Ok(Devices {
            mr_cache: MrCache::new(registrar, &settings),
            settings,
            registrar,
            pools: Mutex::default(),
        })
    }

    /// At least one.
    pub fn rails(&self) -> &'static [Rail] {
        self.registrar.rails()
    }

    pub fn is_iwarp(&self) -> bool {
        self.rails().iter().any(|rail| rail.iwarp)
    }

    /// Whether this process sends datagrams: the first rail can, and the pool leaves room for connections.
    pub fn has_datagrams(&self) -> bool {
        let rail = &self.rails()[0];
        self.settings.datagrams
            && self.settings.profile == Profile::Native
            && !rail.iwarp
            && rail.device_attr.max_srq > 0
            && self.registrar.limit() >= 3 * Pool::size(rail)
    }

    /// The largest cap that leaves room for `reserve` more connections, and what sets it: the devices, or the
    /// limit on locked memory.
    pub fn max_conns(&self, reserve: usize) -> (usize, String) {
        let limit = self.registrar.limit();
        let pools = self.max_pools() * Pool::size(&self.rails()[0]);
        let by_memory = (limit / 4 * 3 - pools) / block_size();
        let by_devices = self.rails().iter().map(qp::most_on).min().unwrap_or(0);
        let reason = if by_memory < by_devices {
            memlock_advice(limit)
        } else {
            "the device's max_cqe or max_qp allows no more".into()
        };
        let slots = by_memory.min(by_devices);
        (slots.saturating_sub(reserve).max(1), reason)
    }

    pub fn pinned_bytes(&self) -> usize {
        self.registrar.pinned_bytes()
    }

    pub fn peak_pinned_bytes(&self) -> usize {
        self.registrar.peak_pinned_bytes()
    }

    /// How often application memory has been registered.
    pub fn registrations(&self) -> u64 {
        self.registrar.registrations()
    }

    pub(crate) fn settings(&self) -> &VerbsSettings {
        &self.settings
    }

    pub(crate) fn mr_cache(&self) -> &MrCache {
        &self.mr_cache
    }

    /// Deregisters the pages that the application has given back.
    pub fn drop_stale(&self) {
        self.mr_cache.drop_stale();
    }

    fn max_pools(&self) -> usize {
        let affordable = self.registrar.limit() / POOLS_SHARE / Pool::size(&self.rails()[0]);
        usize::from(self.has_datagrams()) * affordable.clamp(1, MAX_POOLS)
    }

    /// A pool for a new endpoint: its own, or else the least shared. `None` if the process sends no datagrams.
    pub(crate) fn share_pool(&self) -> Option<Arc<Pool>> {
        let mut pools = self.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        if pools.len() < self.max_pools()
            && let Some(pool) = Pool::new(&self.rails()[0], &self.mr_cache).map(Arc::new)
        {
            pools.push(Arc::downgrade(&pool));
            return Some(pool);
        }
        pools
            .iter()
            .filter_map(Weak::upgrade)
            .min_by_key(Arc::strong_count)
    }
}

fn memlock_advice(limit: usize) -> String {
    let kib = limit >> 10;
    format!("RLIMIT_MEMLOCK is {kib} KiB; raise it with ulimit -l")
}

/// Asks rdma_cm which port is behind each of the host's addresses.
fn find_rails(settings: &VerbsSettings) -> Result<Vec<Rail>, String> {
    let api = api()?;
    let channel = Channel::new(api)
        .map_err(|error| format!("cannot open rdma_cm ({error}); load the rdma_ucm module"))?;
    let mut rails: Vec<Rail> = Vec::new();
    for interface in weft_os::interfaces() {
        if !interface.ip.is_loopback()
            && let Ok(id) = CmId::bound(&channel, (interface.ip, 0).into())
            && let Some(port) = id.port()
            && !rails.iter().any(|rail| rail.is(port))
        {
            // SAFETY: the id is bound to that port.
            rails.extend(unsafe { Rail::open(api, settings, port, interface) });
        }
    }
    Rail::order(&mut rails);
    rails.truncate(MAX_RAILS);
    Ok(rails)
}

fn why_no_rail(ports: &[PortStatus], settings: &VerbsSettings) -> String {
    let is_allowed = |one: &&PortStatus| settings.allows(&one.device, one.port);
    let Some(best) = ports
        .iter()
        .filter(is_allowed)
        .min_by_key(|one| !one.active)
    else {
        return "FI_WEFT_DEVICES names none of this host's devices".into();
    };
    let problem = if best.active {
        "has no IP address; give its interface one"
    } else {
        "is down; check the cable and the subnet manager"
    };
    format!("{} port {} {problem}", best.device, best.port)
}

/// The RDMA ports that may be used. It is an error if `FI_WEFT_DEVICES` names a device that is not there.
pub fn allowed_ports(settings: &Settings) -> Result<Vec<PortStatus>, String> {
    if !settings.allows(Transport::Verbs) {
        return Ok(Vec::new());
    }
    let mut ports = sysfs::ports();
    let exists = |item: &String| {
        let is_named = |one: &PortStatus| names_port(item, &one.device, one.port);
        ports.iter().any(is_named)
    };
    if settings.verbs.devices.iter().all(exists) {
        ports.retain(|one| settings.verbs.allows(&one.device, one.port));
        return Ok(ports);
    }
    let label = |one: &PortStatus| format!("{}:{}", one.device, one.port);
    let have = match &ports[..] {
        [] => "it has none".into(),
        ports => ports.iter().map(label).collect::<Vec<_>>().join(", "),
    };
    Err(format!(
        "FI_WEFT_DEVICES is {:?}, but it takes RDMA devices of this host: {have}",
        settings.verbs.devices.join(",")
    ))
}
