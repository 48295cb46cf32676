//! What all of a process's endpoints share: its rails, registrations, datagram buffers and spare queue pairs.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use verbs_sys::*;
use weft_os::Interface;
use weft_settings::VerbsSettings;
use weft_transport::{Fabric, gid_of};

use crate::block::block_size;
use crate::choice::{self, Choice};
use crate::incidents::RailState;
use crate::large_rings::{self, LargeRings};
use crate::mr::{OwnMemory, Registrar};
use crate::mr_cache::MrCache;
use crate::rail::Rail;
use crate::spares::Spares;
use crate::ud_pool::{MAX_RECEIVES, MAX_SENDS, MIN_BUFFERS, Pool, stride};
use crate::{cq, qp};

/// The most pools of datagram buffers on a rail, and the part of the limit on locked memory that they may take if
/// there are several.
const MAX_POOLS: usize = 16;
const POOLS_SHARE: usize = 16;
/// The part of that limit that the first pools of all rails may take.
const FIRST_POOLS_SHARE: usize = 6;
/// The buffers of a pool: as a rule, in a process's first, at the least for streams, and for handshakes alone.
const USUAL_BUFFERS: usize = 320;
const BUFFERS_PER_SLOT: usize = 9;
const STREAM_BUFFERS: usize = 160;
const HANDSHAKE_BUFFERS: usize = 80;

/// How many buffers each of a process's first pools has, where memory allows. A low cap asks for little memory.
pub fn first_pool_buffers(slots: usize, rails: usize) -> usize {
    let by_cap = slots.saturating_mul(BUFFERS_PER_SLOT);
    (by_cap.min(MAX_RECEIVES + MAX_SENDS) / rails).max(USUAL_BUFFERS)
}

/// What the process has on one rail.
struct Shared {
    state: RailState,
    pools: Mutex<Vec<Weak<Pool>>>,
    /// What lanes read to show that their writes are visible, and read into.
    scratch: OnceLock<OwnMemory>,
}

pub struct Devices {
    settings: VerbsSettings,
    registrar: &'static Registrar,
    mr_cache: MrCache,
    shared: Vec<Shared>,
    pub(crate) spares: Spares,
    large_rings: LargeRings,
    /// The interfaces at which rdma_cm reaches the rails. Only socket addresses need them, unless the rails do.
    cm_interfaces: OnceLock<Vec<Interface>>,
    unused: Vec<(String, String)>,
}

impl Devices {
    /// Finds the rails, which then stay open until the process ends. The error says what is missing.
    pub fn open(settings: VerbsSettings) -> Result<Devices, String> {
        let Choice { rails, unused } = choice::choose(&settings)?;
        let (rails, addresses): (Vec<_>, Vec<_>) = rails.into_iter().unzip();
        let registrar = Box::leak(Box::new(Registrar::new(rails)));
        let share = |addresses| Shared {
            state: RailState::new(addresses, settings.pkey),
            pools: Mutex::default(),
            scratch: OnceLock::new(),
        };
        let devices = Devices {
            mr_cache: MrCache::new(registrar, &settings),
            shared: addresses.into_iter().map(share).collect(),
            settings,
            registrar,
            spares: Spares::default(),
            large_rings: LargeRings::default(),
            cm_interfaces: OnceLock::new(),
            unused,
        };
        let needed = devices.fixed_bytes() + 2 * devices.bytes_per_conn();
        if registrar.limit() < needed {
            let advice = memlock_advice(registrar.limit());
            return Err(format!("cannot pin {} KiB: {advice}", needed >> 10));
        }
        Ok(devices)
    }

    /// At least one. Either all use rdma_cm or none, and all have connections or none.
    pub fn rails(&self) -> &'static [Rail] {
        self.registrar.rails()
    }

    /// The active ports that are left out, as `DEVICE port N`, each with the rest of a sentence that says why.
    pub fn unused(&self) -> &[(String, String)] {
        &self.unused
    }

    /// The rail's addresses, best first, as an administrator knows them.
    pub fn describe(&self, rail: &Rail) -> String {
        let own = self.state(rail).addresses();
        if rail.fabric.is_infiniband() {
            return format!("LID {} and P_Key {:#06x}", own.lid, own.pkey);
        }
        let gids = own
            .sources
            .iter()
            .map(|one| one.gid.to_canonical().to_string());
        gids.collect::<Vec<_>>().join(", ")
    }

    /// The IP addresses among those, but for link-local ones.
    pub fn ips(&self, rail: &Rail) -> Vec<IpAddr> {
        let gids = self
            .state(rail)
            .addresses()
            .sources
            .into_iter()
            .map(|one| one.gid);
        gids.filter(|gid| !gid.is_unicast_link_local())
            .map(|gid| gid.to_canonical())
            .collect()
    }

    /// Whether `ip` is in the subnet of one of the rail's addresses.
    pub fn is_near(&self, rail: &Rail, ip: IpAddr) -> bool {
        let sources = self.state(rail).addresses().sources;
        sources.iter().any(|one| one.is_near(gid_of(ip)))
    }

    /// The interfaces at which rdma_cm reaches the rails, in their order.
    pub fn cm_interfaces(&self) -> &[Interface] {
        self.cm_interfaces.get_or_init(|| {
            let found = choice::cm_interfaces().unwrap_or_default();
            let of_rail = |rail| choice::interfaces_of(rail, &found);
            let rails = self
                .rails()
                .iter()
                .filter(|rail| rail.fabric.has_connections());
            rails.flat_map(of_rail).cloned().collect()
        })
    }

    pub fn is_iwarp(&self) -> bool {
        self.rails()[0].iwarp
    }

    pub(crate) fn uses_rdma_cm(&self) -> bool {
        self.rails()[0].fabric == Fabric::RdmaCm
    }

    pub(crate) fn has_connections(&self) -> bool {
        self.rails()[0].fabric.has_connections()
    }

    /// Whether streams go by datagram: nothing else can carry them, or the pools leave room for connections.
    pub fn has_datagrams(&self) -> bool {
        let is_wanted = self.settings.datagrams && self.affordable_buffers() >= STREAM_BUFFERS;
        !self.uses_rdma_cm() && is_wanted || !self.has_connections()
    }

    /// One buffer on each rail.
    fn buffer_bytes(&self) -> usize {
        let rails = self
            .rails()
            .iter()
            .filter(|rail| rail.fabric != Fabric::RdmaCm);
        rails.map(stride).sum()
    }

    fn affordable_buffers(&self) -> usize {
        self.registrar.limit() / FIRST_POOLS_SHARE / self.buffer_bytes().max(1)
    }

    /// How many buffers a rail's pool has, if that many pools came before it.
    fn buffers(&self, earlier: usize, slots: usize) -> usize {
        let most = match earlier {
            _ if !self.has_datagrams() => HANDSHAKE_BUFFERS,
            0 => first_pool_buffers(slots, self.rails().len()),
            _ => USUAL_BUFFERS,
        };
        most.min(self.affordable_buffers()).max(MIN_BUFFERS)
    }

    fn max_pools(&self) -> usize {
        let each = self.buffers(0, usize::MAX) * self.buffer_bytes().max(1);
        (self.registrar.limit() / POOLS_SHARE / each).clamp(1, MAX_POOLS)
    }

    /// The sum over the rails of what a driver pins for a queue of that size.
    fn on_hardware(&self, bytes: usize) -> usize {
        bytes
            * self
                .rails()
                .iter()
                .filter(|rail| !rail.is_software())
                .count()
    }

    /// What is pinned with no connection.
    fn fixed_bytes(&self) -> usize {
        let buffers: usize = (0..self.max_pools())
            .map(|earlier| self.buffers(earlier, usize::MAX))
            .sum();
        buffers * self.buffer_bytes()
            + self.on_hardware(2 * qp::ud_footprint(0) + cq::footprint(qp::cq_entries(0)))
    }

    /// Completion queues are rounded up to a power of two, which may double their share.
    fn bytes_per_conn(&self) -> usize {
        let entries = qp::cq_entries(1) - qp::cq_entries(0);
        block_size() + self.on_hardware(qp::rc_footprint() + 2 * entries * cq::ENTRY_BYTES)
    }

    /// The largest cap that leaves room for `reserve` more connections, and what sets it: the devices, or the
    /// limit on locked memory.
    pub fn max_conns(&self, reserve: usize) -> (usize, String) {
        if !self.has_connections() {
            return (usize::MAX, String::new());
        }
        let limit = self.registrar.limit();
        let by_memory = (limit / 4 * 3).saturating_sub(self.fixed_bytes()) / self.bytes_per_conn();
        let by_devices = self.rails().iter().map(qp::most_on).min().unwrap_or(0);
        let reason = if by_memory < by_devices {
            memlock_advice(limit)
        } else {
            "the device's max_cqe or max_qp allows no more".into()
        };
        let slots = by_memory.min(by_devices);
        (slots.saturating_sub(reserve).max(1), reason)
    }

    /// One pair for every 8 slots, if the slots leave room for that in the pin budget.
    pub(crate) fn large_rings(&'static self, slots: usize) -> large_rings::Source {
        let taken = self.fixed_bytes() + slots * self.bytes_per_conn();
        let left = (self.registrar.limit() / 4 * 3).saturating_sub(taken);
        large_rings::Source {
            counts: &self.large_rings,
            most: (slots / 8).min(left / (2 * large_rings::footprint())),
            cache: self.mr_cache(),
        }
    }

    /// Whether all rails take a dmabuf. One that does not says so before it looks at the descriptor.
    pub fn has_dmabuf(&self) -> bool {
        let takes = |api: &verbs_sys::DmabufApi, rail: &'static Rail| {
            // SAFETY: the domain is open, and nothing can be registered from that descriptor.
            let made = unsafe { (api.ibv_reg_dmabuf_mr)(rail.pd(), 0, 0, 0, -1, 0) };
            let code = std::io::Error::last_os_error().raw_os_error();
            made.is_null()
                && !matches!(
                    code,
                    Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::ENOSYS | libc::ENOTTY)
                )
        };
        verbs_sys::dmabuf_api().is_ok_and(|api| self.rails().iter().all(|rail| takes(api, rail)))
    }

    /// Whether a kernel module lets the rails register device memory by its address.
    pub fn has_peer_memory(&self) -> bool {
        !self.rails().iter().any(Rail::is_software) && crate::sysfs::has_peer_memory()
    }

    /// Whether a [`NicCopier`](crate::NicCopier) may work.
    pub fn can_copy_devices(&self) -> bool {
        self.has_connections() && !self.is_iwarp() && (self.has_peer_memory() || self.has_dmabuf())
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

    pub(crate) fn registrar(&self) -> &'static Registrar {
        self.registrar
    }

    pub(crate) fn mr_cache(&self) -> &MrCache {
        &self.mr_cache
    }

    pub(crate) fn state(&self, rail: &Rail) -> &RailState {
        &self.shared[rail.id.index()].state
    }

    /// Deregisters the pages that the application has given back.
    pub fn drop_stale(&self) {
        self.mr_cache.drop_stale();
    }

    /// A pool for a new endpoint: its own, or else the least shared, or a small one where none can be shared.
    pub(crate) fn share_pool(&self, rail: &'static Rail, slots: usize) -> Option<Arc<Pool>> {
        let mut pools = self.shared[rail.id.index()].pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        let new = |count| Pool::new(rail, count, self.registrar, &self.mr_cache).map(Arc::new);
        if pools.len() < self.max_pools()
            && let Some(pool) = new(self.buffers(pools.len(), slots))
        {
            pools.push(Arc::downgrade(&pool));
            return Some(pool);
        }
        let sharable = pools
            .iter()
            .filter_map(Weak::upgrade)
            .filter(|pool| !pool.srq().is_null());
        sharable
            .min_by_key(Arc::strong_count)
            .or_else(|| new(MIN_BUFFERS))
    }

    /// Registers it on first use.
    pub(crate) fn scratch(&self, rail: &'static Rail) -> Option<&OwnMemory> {
        let scratch = &self.shared[rail.id.index()].scratch;
        if scratch.get().is_none() {
            // iWARP places a read's data like a remote write.
            let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
            _ = scratch.set(
                self.mr_cache
                    .allocate(rail, rustix::param::page_size(), access)?,
            );
        }
        scratch.get()
    }
}

fn memlock_advice(limit: usize) -> String {
    let kib = limit >> 10;
    format!("RLIMIT_MEMLOCK is {kib} KiB; raise it with ulimit -l")
}
