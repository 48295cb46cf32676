//! One active port of a device, with its context, protection domain and limits.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use verbs_sys::*;
use weft_os::{CloseOnFork, EventFd};
use weft_settings::{Profile, VerbsSettings};
use weft_transport::Fabric;

use crate::fork::without_forks;
use crate::ptr::{Owned, Ptr};
use crate::{siw, sysfs};

/// What `ibv_query_device` gives as the vendor.
const ALIBABA: u32 = 0x1ded;
const AMAZON: u32 = 0x1d0f;
const SOFTWARE: [u32; 3] = [0, 0xff_ffff, siw::VENDOR];
/// No query gives a device's limit on inline data.
const INLINE_SIZES: [u32; 6] = [256, 96, 64, 48, 32, 0];

/// A rail's place among this process's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RailId(pub u8);

impl RailId {
    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// # Safety
/// The device must be present.
pub unsafe fn name_of(device: *const ibv_device) -> String {
    // SAFETY: the caller's promise, and the name is a C string.
    unsafe { CStr::from_ptr((*device).name.as_ptr()) }
        .to_string_lossy()
        .into()
}

/// The port's data rate in Mb/s, from the codes of ibv_query_port(3).
fn megabits(attr: &ibv_port_attr) -> u32 {
    let lanes = match attr.active_width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let per_lane = match attr.active_speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        128 => 100_000,
        _ => 0,
    };
    lanes * per_lane
}

/// What is fixed about an active port.
pub struct Rail {
    pub device: String,
    pub port: u8,
    pub fabric: Fabric,
    pub megabits: u32,
    pub(crate) id: RailId,
    pub(crate) api: &'static Api,
    pub(crate) device_attr: ibv_device_attr,
    pub(crate) port_attr: ibv_port_attr,
    pub(crate) iwarp: bool,
    pub(crate) immediates: bool,
    /// The device is on the NUMA node of the thread that opened it.
    pub(crate) nearby: bool,
    /// It has memory windows that stay with a queue pair through a reset.
    has_windows: AtomicBool,
    most_inline: u32,
    max_inline: OnceLock<u32>,
    next_vector: AtomicU32,
    /// The network interface beneath a software device.
    netdev: Option<String>,
    /// Signalled, and never cleared, when the process's endpoints should look at the rail's state.
    news: EventFd,
    _marks: [CloseOnFork; 2],
    /// This process's own. librdmacm opens one context for each device and never another, so a forked child
    /// gets its parent's. The kernel refuses the child's writes to that, and what it made there would outlive it.
    context: Owned<ibv_context>,
    pd: Ptr<ibv_pd>,
}

impl Rail {
    /// Every active port that the settings allow and that opens.
    pub(crate) fn open_all(api: &'static Api, settings: &VerbsSettings) -> Vec<Rail> {
        let (ports, mut count) = (sysfs::ports(), 0);
        let mut rails = Vec::new();
        // SAFETY: the list has `count` devices, and an open context keeps its device when the list is freed.
        unsafe {
            let list = without_forks(|| (api.ibv_get_device_list)(&mut count));
            let Ok(list) = Owned::new(list, api.ibv_free_device_list) else {
                return rails;
            };
            for device in std::slice::from_raw_parts(list.get(), count as usize) {
                let name = name_of(*device);
                let own = ports
                    .iter()
                    .filter(|port| port.device == name && port.active);
                for port in own.filter(|port| settings.allows(&name, port.port)) {
                    match Rail::open(api, settings, *device, port) {
                        Ok(rail) => rails.push(rail),
                        Err(error) => log::warn!("cannot open {name} port {}: {error}", port.port),
                    }
                }
            }
        }
        rails
    }

    /// # Safety
    /// The device must be present.
    unsafe fn open(
        api: &'static Api,
        settings: &VerbsSettings,
        raw: *mut ibv_device,
        status: &sysfs::PortStatus,
    ) -> io::Result<Rail> {
        // SAFETY: the caller's promise.
        let context = without_forks(|| unsafe {
            Owned::new((api.ibv_open_device)(raw), api.ibv_close_device)
        })?;
        let own = context.get();
        // SAFETY: the context owns both descriptors, and is dropped after the marks.
        let marks = unsafe { [(*own).cmd_fd, (*own).async_fd].map(|fd| CloseOnFork::new(fd)) };
        let mut device_attr = ibv_device_attr::default();
        // SAFETY: the context is open, and the output is valid.
        if unsafe { (api.ibv_query_device)(own, &mut device_attr) } != 0 {
            return Err(io::Error::last_os_error());
        }
        let port_attr =
            query_port(api, &context, status.port).ok_or_else(io::Error::last_os_error)?;
        let (iwarp, most_inline) = match settings.profile {
            // SAFETY: the caller's promise.
            Profile::Native => (unsafe { (*raw).transport_type } == IBV_TRANSPORT_IWARP, 256),
            Profile::Erdma => (true, 96),
            Profile::Siw => (true, 80),
            Profile::Irdma => (true, 48),
        };
        let vendor = device_attr.vendor_id;
        let fabric = match u32::from(port_attr.link_layer) {
            _ if vendor == AMAZON && efa_api().is_ok() => Fabric::Srd,
            _ if vendor == AMAZON || device_attr.max_qp_rd_atom == 0 => Fabric::Ud,
            _ if iwarp || settings.rdma_cm => Fabric::RdmaCm,
            IBV_LINK_LAYER_ETHERNET => Fabric::Roce,
            _ if u32::from(port_attr.flags) & IBV_QPF_GRH_REQUIRED != 0 => Fabric::InfinibandGrh,
            _ => Fabric::Infiniband,
        };
        let has_windows = device_attr.device_cap_flags & IBV_DEVICE_MEM_WINDOW_TYPE_2B != 0;
        let rail = Rail {
            device: status.device.clone(),
            port: status.port,
            fabric,
            megabits: megabits(&port_attr),
            id: RailId::default(),
            api,
            device_attr,
            port_attr,
            iwarp,
            immediates: !iwarp || vendor == ALIBABA || settings.profile == Profile::Erdma,
            nearby: sysfs::is_nearby(&status.device),
            has_windows: (has_windows && fabric != Fabric::RdmaCm).into(),
            most_inline,
            max_inline: OnceLock::new(),
            next_vector: std::process::id().into(),
            netdev: sysfs::parent(&status.device),
            news: EventFd::new()?,
            _marks: marks,
            // SAFETY: the context is open.
            pd: Ptr::checked(unsafe { (api.ibv_alloc_pd)(own) })?,
            context,
        };
        rustix::io::ioctl_fionbio(rail.descriptors()[0], true)?;
        if vendor == siw::VENDOR {
            // SAFETY: the context is open.
            unsafe { siw::prepare(api, own) };
        }
        Ok(rail)
    }

    pub(crate) fn context(&self) -> *mut ibv_context {
        self.context.get()
    }

    /// Only a rail that is never dropped gives out its protection domain.
    pub(crate) fn pd(&'static self) -> *mut ibv_pd {
        self.pd.get()
    }

    /// The driver's functions for the data path.
    pub(crate) fn ops(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context.get()).ops }
    }

    /// The port as it is now.
    pub(crate) fn query(&self) -> Option<ibv_port_attr> {
        query_port(self.api, &self.context, self.port)
    }

    /// For the device's asynchronous events, and for [`announce`](Self::announce). Both are edges.
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: the context owns the descriptor.
        [
            unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) },
            self.news.as_fd(),
        ]
    }

    pub(crate) fn announce(&self) {
        self.news.signal();
    }

    /// A driver in software pins nothing for its queues.
    pub(crate) fn is_software(&self) -> bool {
        SOFTWARE.contains(&self.device_attr.vendor_id)
    }

    /// Whether a send can cause a solicited event, and a queue be armed for those alone. EFA has neither.
    pub(crate) fn has_solicited_events(&self) -> bool {
        self.device_attr.vendor_id != AMAZON
    }

    /// Whether it is a software device whose interface has no link.
    pub(crate) fn is_stalled(&self) -> bool {
        self.netdev.as_deref().is_some_and(sysfs::is_down)
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.has_windows.load(Relaxed)
    }

    pub(crate) fn give_up_windows(&self) {
        if self.has_windows.swap(false, Relaxed) {
            log::warn!("{self} refuses memory windows, so each connection gets a new queue pair");
        }
    }

    /// Spreads the interrupts of a host's processes and endpoints over the device's vectors.
    pub(crate) fn take_vector(&self) -> i32 {
        // SAFETY: the context is open.
        let count = unsafe { (*self.context()).num_comp_vectors }.max(1) as u32;
        (self.next_vector.fetch_add(1, Relaxed) % count) as i32
    }

    /// Calls `create` with the device's inline size, or with smaller and smaller ones until that is known. Only
    /// `EINVAL` shows that a size is too large: a shortage says nothing about the next queue pair.
    pub(crate) fn with_max_inline<T>(
        &self,
        mut create: impl FnMut(u32) -> io::Result<T>,
    ) -> Option<(T, u32)> {
        if let Some(&known) = self.max_inline.get() {
            return Some((create(known).ok()?, known));
        }
        let mut is_certain = true;
        let smaller = INLINE_SIZES
            .into_iter()
            .filter(|size| *size < self.most_inline);
        for size in std::iter::once(self.most_inline).chain(smaller) {
            match create(size) {
                Ok(made) => {
                    if is_certain {
                        _ = self.max_inline.set(size);
                    }
                    return Some((made, size));
                }
                Err(error) => is_certain &= error.raw_os_error() == Some(libc::EINVAL),
            }
        }
        None
    }
}

impl std::fmt::Display for Rail {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} port {}", self.device, self.port)
    }
}

fn query_port(api: &Api, context: &Owned<ibv_context>, port: u8) -> Option<ibv_port_attr> {
    // A newer library may write a longer structure than our headers declare.
    let mut attr = [ibv_port_attr::default(); 2];
    // SAFETY: the context is open, and the output is valid.
    (unsafe { (api.ibv_query_port)(context.get(), port, attr.as_mut_ptr()) } == 0)
        .then_some(attr[0])
}
