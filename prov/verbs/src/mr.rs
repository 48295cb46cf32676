//! Memory regions, and the limit on locked memory that they are charged to.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use verbs_sys::*;
use weft_os::Mapping;
use weft_transport::{Backing, Extent, RemoteBuffer, Span};

use crate::fork::{Exposure, Protection, let_children_inherit, without_forks};
use crate::pages::{footprint, range_of};
use crate::ptr::Ptr;
use crate::rail::{Rail, RailId};
use crate::wire;

/// An access bit of weft's own, for memory that peers write to or cache rkeys of.
///
/// Its writes keep their order, since only a later read shows that they are visible. It also gets addresses that no
/// recent registration had: a device may give its rkey to the next one at once, and a late write must then miss.
pub const REGION: u32 = 1 << 31;
/// Such addresses differ from the virtual ones in the bits from here on.
const TAG_SHIFT: u32 = 48;

/// Bytes that count as pinned until this is dropped.
pub struct Charge(&'static Registrar, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.pinned.fetch_sub(self.1, Relaxed);
    }
}

/// Whose memory a region has.
#[derive(Clone, Copy)]
enum Owner<'a> {
    Weft,
    Application,
    /// It is not locked memory. With a dmabuf, the offset is that of the range.
    Device(Option<(BorrowedFd<'a>, u64)>),
}

/// Registers memory on a process's rails, and counts the bytes that this pins.
pub struct Registrar {
    rails: Vec<Rail>,
    limit: usize,
    pinned: AtomicUsize,
    peak: AtomicUsize,
    /// The part of `pinned` that is the application's memory.
    borrowed: AtomicUsize,
    registrations: AtomicU64,
    regions: AtomicU64,
}

impl Registrar {
    pub fn new(rails: Vec<Rail>) -> Registrar {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        let limit = getrlimit(Resource::Memlock).current.filter(|_| !exempt);
        Registrar {
            rails,
            limit: limit.map_or(usize::MAX, |limit| limit as usize),
            pinned: 0.into(),
            peak: 0.into(),
            borrowed: 0.into(),
            registrations: 0.into(),
            regions: 0.into(),
        }
    }

    pub fn rails(&self) -> &[Rail] {
        &self.rails
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn pinned_bytes(&self) -> usize {
        self.pinned.load(Relaxed)
    }

    pub fn peak_pinned_bytes(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }

    fn pin(&'static self, bytes: usize) -> Charge {
        self.peak
            .fetch_max(self.pinned.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Charge(self, bytes)
    }

    /// Counts a queue, which a hardware driver pins and charges to the limit like a registration.
    pub fn charge_queue(&'static self, rail: &Rail, bytes: usize) -> Charge {
        self.pin(if rail.is_software() { 0 } else { bytes })
    }

    /// Whether the application's memory may take `bytes` more. Rings need the rest to make any progress.
    pub fn has_room(&self, bytes: usize) -> bool {
        self.borrowed.load(Relaxed).saturating_add(bytes) <= self.limit / 4
    }

    /// What registering the application's memory would pin, on all rails together.
    pub fn charge(&self, memory: &Range<u64>) -> usize {
        footprint(memory).saturating_mul(self.rails.len())
    }

    /// The kernel checks the range, so it may have been freed meanwhile.
    ///
    /// # Safety
    /// No key of the result may be used for memory that has been freed.
    pub unsafe fn register(
        &'static self,
        memory: &Range<u64>,
        access: u32,
    ) -> Option<Registration> {
        // SAFETY: the caller's promise.
        unsafe { self.register_as(memory, access, Owner::Application) }
    }

    /// Registers a part of a device's extent: by its dmabuf, or else by its address.
    pub fn register_device(
        &'static self,
        extent: &Extent,
        memory: &Range<u64>,
        access: u32,
    ) -> Option<Registration> {
        let Backing::Device(dmabuf) = &extent.backing else {
            return None;
        };
        let at = memory.start - extent.memory.addr();
        let has_address = dmabuf
            .as_ref()
            .is_none_or(|dmabuf| dmabuf.offset != extent.memory.addr());
        let dmabuf = dmabuf
            .as_ref()
            .map(|dmabuf| (dmabuf.fd.as_fd(), dmabuf.offset + at));
        // With no peer-memory module and for reading alone, the kernel would pin the empty pages at those addresses.
        let access = access | IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the registration keeps device memory from being reused.
        let register = |dmabuf| unsafe { self.register_as(memory, access, Owner::Device(dmabuf)) };
        dmabuf
            .and_then(|dmabuf| register(Some(dmabuf)))
            .or_else(|| has_address.then(|| register(None))?)
    }

    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_as(
        &'static self,
        memory: &Range<u64>,
        access: u32,
        owner: Owner,
    ) -> Option<Registration> {
        let is_region = access & REGION != 0;
        let access = if is_region {
            access & !REGION
        } else {
            access | IBV_ACCESS_RELAXED_ORDERING
        };
        // siw ignores the address that it is given, and iWARP's drivers pick keys at random.
        let tag = match is_region && !self.rails[0].iwarp {
            true => (self.regions.fetch_add(1, Relaxed) % 0x7fff + 1) << TAG_SHIFT,
            false => 0,
        };
        // SAFETY: the caller's promise.
        let on = |rail| unsafe { self.reg_mr(rail, memory, tag, access, owner) };
        let mrs = self.rails.iter().map(on).collect::<Option<_>>()?;
        self.registrations.fetch_add(1, Relaxed);
        Some(Registration {
            mrs,
            tag,
            _exposure: is_region.then(Exposure::new),
        })
    }

    /// Registers weft's own memory on one rail, or gives it back.
    pub fn register_own(
        &'static self,
        rail: &'static Rail,
        mapping: Mapping,
        access: u32,
    ) -> Result<OwnMemory, Mapping> {
        // SAFETY: the region is kept with the mapping, and is dropped first.
        let mr = unsafe {
            let memory = Span::new(mapping.ptr(), mapping.size());
            self.reg_mr(rail, &range_of(memory), 0, access, Owner::Weft)
        };
        match mr {
            Some(mr) => Ok(OwnMemory { mr, mapping }),
            None => Err(mapping),
        }
    }

    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn reg_mr(
        &'static self,
        rail: &'static Rail,
        memory: &Range<u64>,
        tag: u64,
        access: u32,
        owner: Owner,
    ) -> Option<Mr> {
        let (charge, borrowed) = match owner {
            Owner::Weft => (footprint(memory), 0),
            Owner::Application if self.has_room(footprint(memory)) => {
                (footprint(memory), footprint(memory))
            }
            Owner::Device(dmabuf) if dmabuf.is_some() || !rail.is_software() => (0, 0),
            _ => return None,
        };
        let (len, iova) = (
            (memory.end - memory.start) as usize,
            memory.start.wrapping_add(tag),
        );
        let protection = Protection::of(rail.api);
        let raw = without_forks(|| {
            // SAFETY: the kernel checks the range.
            let raw = unsafe {
                match owner {
                    Owner::Device(Some((fd, offset))) => {
                        let reg_mr = dmabuf_api().ok()?.ibv_reg_dmabuf_mr;
                        reg_mr(rail.pd(), offset, len, iova, fd.as_raw_fd(), access as _)
                    }
                    _ => {
                        (rail.api.ibv_reg_mr_iova2)(rail.pd(), memory.start as _, len, iova, access)
                    }
                }
            };
            // The application does not know that its memory is registered, and may well use it in a child.
            if matches!(owner, Owner::Application) && protection == Protection::Needless {
                let_children_inherit(memory);
            }
            Ptr::checked(raw).ok()
        })?;
        self.borrowed.fetch_add(borrowed, Relaxed);
        // SAFETY: the region was just made.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw.get() };
        Some(Mr {
            raw,
            charge: self.pin(charge),
            borrowed,
            lkey,
            rkey,
        })
    }
}

/// One memory region on one rail.
struct Mr {
    raw: Ptr<ibv_mr>,
    charge: Charge,
    /// What it adds to the registrar's `borrowed`.
    borrowed: usize,
    lkey: u32,
    rkey: u32,
}

impl Drop for Mr {
    fn drop(&mut self) {
        let Charge(registrar, _) = self.charge;
        let api = registrar.rails[0].api;
        // SAFETY: this owns the region.
        without_forks(|| unsafe { (api.ibv_dereg_mr)(self.raw.get()) });
        registrar.borrowed.fetch_sub(self.borrowed, Relaxed);
    }
}

/// Application memory, registered on every rail.
pub struct Registration {
    mrs: Vec<Mr>,
    /// What peers must add to an address. With one, the lkeys are of no use.
    tag: u64,
    _exposure: Option<Exposure>,
}

impl Registration {
    pub(crate) fn lkey(&self, rail: RailId) -> u32 {
        self.mrs[rail.index()].lkey
    }

    pub(crate) fn rkey(&self, rail: RailId) -> u32 {
        self.mrs[rail.index()].rkey
    }

    pub(crate) fn remote_buffer(&self, addr: u64) -> RemoteBuffer {
        wire::remote_buffer(
            addr.wrapping_add(self.tag),
            self.mrs.iter().map(|mr| mr.rkey),
        )
    }
}

/// weft's own memory, registered on one rail.
pub struct OwnMemory {
    mr: Mr,
    mapping: Mapping,
}

impl OwnMemory {
    /// Panics if the range is not inside.
    #[inline]
    pub fn slice(&self, at: usize, len: usize) -> Span<'_> {
        // SAFETY: the span borrows the mapping.
        unsafe { Span::new(self.mapping.ptr(), self.mapping.size()) }.slice(at, len)
    }

    #[inline]
    pub fn sge(&self, at: usize, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.slice(at, len).addr(),
            length: len as u32,
            lkey: self.mr.lkey,
        }
    }

    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    pub fn raw(&self) -> *mut ibv_mr {
        self.mr.raw.get()
    }

    pub fn rkey(&self) -> u32 {
        self.mr.rkey
    }
}
