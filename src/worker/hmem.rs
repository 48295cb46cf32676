//! A domain's device memory: which buffers are that, and which copier each gets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use libfabric_sys::{FI_HMEM_CUDA, FI_HMEM_SYSTEM};
use weft_cuda::Cuda;
use weft_os::unmapped;
use weft_settings::Settings;
use weft_transport::{Backing, Copier, DeviceSpan, Dmabuf, Extent, Span};
use weft_verbs::{Devices, NicCopier};

use super::process::Process;
use crate::error::{Errno, Result, unusable};

/// The nodes of accelerators for which weft has no copier: AMD's, Intel's, AWS's and Habana's.
const OTHER_VENDORS: [&str; 4] = [
    "/dev/kfd",
    "/dev/dri/renderD128",
    "/dev/neuron0",
    "/dev/accel/accel0",
];

/// Whether to offer `FI_HMEM`. A client that is refused it stages memory itself, which serves other vendors better than
/// a failed registration.
pub fn offers_hmem(settings: &Settings) -> bool {
    let exists = |node| std::path::Path::new(node).exists();
    settings
        .hmem
        .unwrap_or_else(|| exists("/dev/nvidiactl") || !OTHER_VENDORS.into_iter().any(exists))
}

/// How the application describes a region's memory.
#[derive(Clone, Copy)]
pub struct Interface {
    pub iface: u32,
    pub device: u64,
}

/// Makes the copier that calls the application's own functions.
pub type Override = Box<dyn Fn(Interface) -> Arc<dyn Copier> + Send + Sync>;

/// What an endpoint asks never to happen to its domain's device memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ban {
    CudaCalls,
    /// Any access but a NIC's.
    Copies,
}

pub struct Hmem {
    /// `FI_MR_HMEM`: a buffer with no descriptor is the host's.
    is_described: bool,
    cuda: std::result::Result<&'static Cuda, &'static str>,
    own_copies: OnceLock<Override>,
    /// By [`Ban`].
    bans: [AtomicBool; 2],
    has_given_copiers: AtomicBool,
}

impl Hmem {
    pub fn new(is_described: bool) -> Hmem {
        Hmem {
            is_described,
            cuda: Cuda::get(),
            own_copies: OnceLock::new(),
            bans: Default::default(),
            has_given_copiers: false.into(),
        }
    }

    /// Whether there is any way to have device memory here, and so likely at peers.
    pub fn is_expected(&self) -> bool {
        self.cuda.is_ok() || self.own_copies.get().is_some()
    }

    pub fn set_override(&self, copies: Override) -> Result {
        require!(
            !self.has_given_copiers.load(Relaxed) && self.own_copies.set(copies).is_ok(),
            FI_EOPBADSTATE,
            "set FI_SET_OPS_HMEM_OVERRIDE once, before any device memory is used"
        );
        Ok(())
    }

    fn bans(&self, ban: Ban) -> bool {
        self.bans[ban as usize].load(Relaxed)
    }

    pub fn has_only_nics(&self) -> bool {
        self.bans(Ban::Copies) || self.bans(Ban::CudaCalls) && self.own_copies.get().is_none()
    }

    fn cuda(&self) -> Option<&'static Cuda> {
        self.cuda.ok().filter(|_| !self.bans(Ban::CudaCalls))
    }

    /// Fails if device memory could then not be moved. `nics` says whether they may reach it.
    pub fn ban(&self, ban: Ban, settings: &Settings, nics: bool) -> Result {
        // Without descriptors, only CUDA can tell its memory from the host's.
        let asks_cuda = !self.is_described && self.cuda.is_ok();
        if ban == Ban::Copies || self.own_copies.get().is_none() || asks_cuda {
            let is_possible = self.bans(ban)
                || nics
                    && self.is_described
                    && !self.has_given_copiers.load(Relaxed)
                    && reaching(settings).is_some();
            require!(
                ban == Ban::Copies || self.cuda.is_ok_and(|cuda| is_possible || cuda.has_device()),
                EINVAL,
                "there is no CUDA driver or device"
            );
            require!(
                is_possible,
                EOPNOTSUPP,
                "only a NIC that reaches device memory can do without copies, under FI_MR_HMEM and before the first region; see weft doctor"
            );
        }
        Ok(self.bans[ban as usize].store(true, Relaxed))
    }

    /// A buffer that has come with no descriptor of device memory, if it is that all the same.
    #[inline]
    pub fn discover(&self, memory: Span<'static>) -> Result<Option<DeviceSpan>> {
        match self.cuda() {
            Some(cuda) if !self.is_described && !memory.is_empty() => self.find(cuda, memory),
            _ => Ok(None),
        }
    }

    fn find(&self, cuda: &Cuda, memory: Span<'static>) -> Result<Option<DeviceSpan>> {
        let failure = |status| {
            unusable(
                libc::EIO,
                &format!("cannot use the context of a CUDA buffer: {status}"),
            )
        };
        // SAFETY: the span's own promise.
        let found = unsafe { cuda.find(memory.addr(), memory.len()) }.map_err(failure)?;
        let Some(found) = found else {
            return Ok(None);
        };
        self.has_given_copiers.store(true, Relaxed);
        let Some(copies) = self.own_copies.get() else {
            return Ok(Some(found));
        };
        let (iface, device) = (FI_HMEM_CUDA, cuda.ordinal_at(memory.addr()));
        Ok(Some(served_by(copies(Interface { iface, device }), memory)))
    }

    /// The memory of a region, unless it is the host's. `memory` has only its addresses.
    pub fn region(
        &self,
        memory: Span<'static>,
        interface: Interface,
        dmabuf: Option<Dmabuf>,
        settings: &Settings,
    ) -> Result<Option<DeviceSpan>> {
        let has_address = dmabuf
            .as_ref()
            .is_none_or(|dmabuf| dmabuf.offset != memory.addr());
        if memory.is_empty() || interface.iface == FI_HMEM_SYSTEM && has_address {
            return self.discover(memory);
        }
        let has_dmabuf = dmabuf.is_some();
        let extent = Arc::new(Extent::new(memory, Backing::Device(dmabuf)));
        let cuda = self
            .cuda()
            .filter(|_| interface.iface == FI_HMEM_CUDA && has_address);
        let copied = match (self.own_copies.get(), cuda) {
            (Some(copies), _) => Some(served_by(copies(interface), memory)),
            (None, Some(cuda)) => match self.find(cuda, memory)? {
                // As cuMemAllocHost gives it.
                None if unmapped::is_writable(memory.addr(), 1) => return Ok(None),
                found => found,
            },
            (None, None) => None,
        };
        let served = match copied {
            Some(copied) if !self.bans(Ban::Copies) && has_dmabuf => copied.inside(extent),
            Some(copied) if !self.bans(Ban::Copies) => copied,
            Some(copied) if !has_dmabuf => {
                // SAFETY: the range is not used.
                let own = unsafe { copied.for_nic() }.map(|(_, own)| own.clone());
                by_nic(memory, own.unwrap_or(extent), settings)?
            }
            None if !has_dmabuf && !self.has_only_nics() => return Err(self.refusal(interface)),
            _ => by_nic(memory, extent, settings)?,
        };
        self.has_given_copiers.store(true, Relaxed);
        Ok(Some(served))
    }

    fn refusal(&self, Interface { iface, .. }: Interface) -> Errno {
        let cause = match (iface, self.cuda) {
            (FI_HMEM_CUDA, Err(cause)) => cause.into(),
            (FI_HMEM_CUDA, Ok(_)) => {
                return fault!(EINVAL, "CUDA has no memory at the start of the region");
            }
            _ => format!("only CUDA's is built in, and this is of interface {iface}"),
        };
        let way_out =
            "set FI_SET_OPS_HMEM_OVERRIDE, or FI_WEFT_HMEM=no for the program to stage it";
        unusable(
            libc::ENOSYS,
            &format!("cannot copy device memory: {cause}; {way_out}"),
        )
    }
}

fn by_nic(memory: Span<'static>, extent: Arc<Extent>, settings: &Settings) -> Result<DeviceSpan> {
    let copier = reaching(settings).and_then(|devices| NicCopier::new(devices, &extent));
    let cause = "no NIC can register device memory that only a NIC may reach; give a dmabuf or load a peer-memory module, and see weft doctor";
    let copier = copier.ok_or_else(|| unusable(libc::EOPNOTSUPP, cause))?;
    Ok(served_by(Arc::new(copier), memory).inside(extent))
}

fn served_by(copier: Arc<dyn Copier>, memory: Span<'static>) -> DeviceSpan {
    // SAFETY: the span's own promise, and the application has said of which kind it is.
    unsafe { DeviceSpan::new(copier, memory.addr(), memory.len()) }
}

/// The process's RDMA devices, if they can be the copier of device memory.
fn reaching(settings: &Settings) -> Option<&'static Devices> {
    let devices = Process::get(settings).ok()?.devices.as_ref().ok()?;
    (settings.peer_to_peer && devices.can_copy_devices()).then_some(devices)
}
