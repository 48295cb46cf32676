//! One active port of a device, with its context, protection domain and limits.

use std::ffi::CStr;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use verbs_sys::*;
use weft_os::{CloseOnFork, Interface};
use weft_settings::{Profile, VerbsSettings};

use crate::ptr::{Owned, Ptr};
use crate::sysfs;

/// A rail's place among this process's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RailId(pub u8);

impl RailId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// A port as rdma_cm ids know it: by librdmacm's context for the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CmPort {
    pub context: *mut ibv_context,
    pub port: u8,
}

/// An active port with an IP address. It is only ever shared, so what it says never changes.
pub struct Rail {
    pub device: String,
    pub port: u8,
    pub interface: Interface,
    pub(crate) id: RailId,
    pub(crate) api: &'static Api,
    pub(crate) device_attr: ibv_device_attr,
    pub(crate) port_attr: ibv_port_attr,
    pub(crate) iwarp: bool,
    pub(crate) immediates: bool,
    /// The device is on the NUMA node of the thread that opened it.
    pub(crate) nearby: bool,
    /// The largest inline size that the device has not refused.
    max_inline: AtomicU32,
    _marks: [CloseOnFork; 2],
    /// This process's own. librdmacm opens one context for each device and never another, so a forked child
    /// gets its parent's. The kernel refuses the child's writes to that, and what it made there would outlive it.
    context: Owned<ibv_context>,
    cm_context: Ptr<ibv_context>,
    pd: Ptr<ibv_pd>,
}

impl Rail {
    /// `None` if the settings leave the port out, or it cannot be used.
    ///
    /// # Safety
    /// `at` must come from an id that is bound to a device.
    pub(crate) unsafe fn open(
        api: &'static Api,
        settings: &VerbsSettings,
        at: CmPort,
        interface: Interface,
    ) -> Option<Rail> {
        // SAFETY: librdmacm keeps the context of a present device open, and the name is a C string.
        let (raw, name) = unsafe {
            let raw = (*at.context).device;
            (raw, CStr::from_ptr((*raw).name.as_ptr()))
        };
        let device: String = name.to_string_lossy().into();
        if !settings.allows(&device, at.port) {
            return None;
        }
        let mut device_attr = ibv_device_attr::default();
        // A newer library may write a longer structure than our headers declare.
        let mut port_attr = [ibv_port_attr::default(); 2];
        // SAFETY: the device is present.
        let context =
            unsafe { Owned::new((api.ibv_open_device)(raw), api.ibv_close_device) }.ok()?;
        let own = context.get();
        // SAFETY: the context owns both descriptors, and is dropped after the marks.
        let marks = unsafe { [(*own).cmd_fd, (*own).async_fd].map(|fd| CloseOnFork::new(fd)) };
        // SAFETY: the context is open, and the outputs are valid.
        let queried = unsafe {
            (api.ibv_query_device)(own, &mut device_attr) == 0
                && (api.ibv_query_port)(own, at.port, port_attr.as_mut_ptr()) == 0
        };
        if !queried || port_attr[0].state != IBV_PORT_ACTIVE || device_attr.max_qp_rd_atom == 0 {
            return None;
        }
        let (iwarp, max_inline) = match settings.profile {
            // SAFETY: the device is present.
            Profile::Native => (unsafe { (*raw).transport_type } == IBV_TRANSPORT_IWARP, 256),
            Profile::Erdma => (true, 96),
            Profile::Siw => (true, 80),
            Profile::Irdma => (true, 48),
        };
        Some(Rail {
            id: RailId::default(),
            api,
            _marks: marks,
            // SAFETY: the context is open.
            pd: Ptr::checked(unsafe { (api.ibv_alloc_pd)(own) }).ok()?,
            nearby: sysfs::is_nearby(&device),
            device,
            port: at.port,
            interface,
            context,
            cm_context: Ptr::checked(at.context).ok()?,
            device_attr,
            port_attr: port_attr[0],
            iwarp,
            immediates: !iwarp || settings.profile == Profile::Erdma,
            max_inline: max_inline.into(),
        })
    }

    /// Puts nearby rails first, and gives each its id.
    pub(crate) fn order(rails: &mut [Rail]) {
        rails.sort_by_key(|rail| (!rail.nearby, rail.device.clone(), rail.port));
        for (index, rail) in rails.iter_mut().enumerate() {
            rail.id = RailId(index as u8);
        }
    }

    /// Only a rail that is never dropped gives out its context and protection domain.
    pub(crate) fn context(&'static self) -> *mut ibv_context {
        self.context.get()
    }

    pub(crate) fn pd(&'static self) -> *mut ibv_pd {
        self.pd.get()
    }

    /// The driver's functions for the data path.
    pub(crate) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context.get()).ops }
    }

    pub(crate) fn is(&self, at: CmPort) -> bool {
        self.cm_context.get() == at.context && self.port == at.port
    }

    /// Whether the port is known to have no link.
    pub(crate) fn is_down(&self) -> bool {
        sysfs::is_down(&self.interface.name)
    }

    /// Calls `create` with smaller and smaller inline sizes, since no query gives the limit.
    pub(crate) fn find_max_inline(&self, mut create: impl FnMut(u32) -> bool) -> Option<u32> {
        let most = self.max_inline.load(Relaxed);
        let mut sizes = [most, 96, 64, 48, 32, 0].into_iter();
        let found = sizes.find(|size| *size <= most && create(*size))?;
        self.max_inline.store(found, Relaxed);
        Some(found)
    }

    /// The RoCE v2 entry for the rail's own address, which is the kind that rdma_cm prefers too.
    pub(crate) fn find_gid_index(&self) -> Option<u8> {
        let (query, context) = (self.api.ibv_query_gid, self.context.get());
        let wanted = gid_of(self.interface.ip);
        let count = self.port_attr.gid_tbl_len.min(256);
        (0..count).map(|index| index as u8).find(|&index| {
            let mut gid = ibv_gid::default();
            // SAFETY: the context is open, and both variants of the union are plain bytes.
            let is_own = unsafe {
                query(context, self.port, index.into(), &mut gid) == 0 && gid.raw == wanted
            };
            is_own && sysfs::is_roce_v2(&self.device, self.port, index)
        })
    }
}

pub fn gid_of(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}
