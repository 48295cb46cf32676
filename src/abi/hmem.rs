//! An operation's local memory with its descriptors, which say what is in device memory, and the application's own copies.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use libfabric_sys::*;
use weft_transport::{Buffers, Copier, CopyFailed, DeviceSpan, Host, LocalMemory, Part, Span};

use super::entry::Parameter;
use super::memory;
use super::mr;
use super::object::{DomainFid, Fid};
use crate::error::{Errno, Result, allow_flags};
use crate::worker::{Hmem, Interface};

pub type Desc = *mut c_void;
/// Null, or one for each buffer.
pub type Descs = *mut Desc;

/// Local memory as a call gives it. Only a domain with `FI_HMEM` looks at descriptors.
pub trait Given: Copy {
    type Host: LocalMemory;

    fn on_host(self) -> Result<Self::Host>;

    /// `None` if all of it is the host's.
    fn on_device(self, hmem: &Hmem) -> Result<Option<Buffers>>;

    #[inline(always)]
    fn buffers(self, hmem: Option<&Hmem>) -> Result<Buffers> {
        if let Some(hmem) = hmem
            && let Some(buffers) = self.on_device(hmem)?
        {
            return Ok(buffers);
        }
        self.on_host().map(Into::into)
    }
}

/// One buffer.
#[derive(Clone, Copy)]
pub struct Lone(Span<'static>, Desc);

impl Lone {
    /// # Safety
    /// As for [`memory::buffer`], and the descriptor must be null or that of an open region.
    #[inline(always)]
    pub unsafe fn new(pointer: *const c_void, len: usize, desc: Desc) -> Result<Lone> {
        // SAFETY: the caller's promise.
        Ok(Lone(unsafe { memory::buffer(pointer, len) }?, desc))
    }

    /// As `new`, with element `index` of a list of descriptors.
    ///
    /// # Safety
    /// As for `new`, and a list must have that element.
    pub unsafe fn listed(
        pointer: *const c_void,
        len: usize,
        descs: Descs,
        index: usize,
    ) -> Result<Lone> {
        // SAFETY: the caller's promise.
        unsafe {
            let desc = if descs.is_null() {
                std::ptr::null_mut()
            } else if descs.read().addr() == FI_CLASS_MR as usize {
                // Open MPI's matched receive gives the descriptor in place of the list.
                descs.cast()
            } else {
                *descs.add(index)
            };
            Lone::new(pointer, len, desc)
        }
    }

    fn device(self, hmem: &Hmem) -> Result<Option<DeviceSpan>> {
        let Lone(memory, desc) = self;
        // SAFETY: `new` was promised an open region, whose descriptor is its object.
        let region = mr::KIND.find(unsafe { Fid::new(desc) });
        let Some(whole) = region
            .and_then(|region| region.device.as_ref())
            .filter(|_| !memory.is_empty())
        else {
            return hmem.discover(memory);
        };
        let outside = || fault!(EINVAL, "a buffer is outside the region of its descriptor");
        whole
            .part(memory.addr(), memory.len())
            .map(Some)
            .ok_or_else(outside)
    }

    pub fn part(self, hmem: &Hmem) -> Result<Part> {
        Ok(self.device(hmem)?.map_or(Part::Host(self.0), Part::Device))
    }
}

impl Given for Lone {
    type Host = Span<'static>;

    #[inline(always)]
    fn on_host(self) -> Result<Span<'static>> {
        Ok(self.0)
    }

    #[cold]
    #[inline(never)]
    fn on_device(self, hmem: &Hmem) -> Result<Option<Buffers>> {
        Ok(self.device(hmem)?.map(Into::into))
    }
}

/// An iovec.
#[derive(Clone, Copy)]
pub struct Vector(*const iovec, Descs, usize);

impl Vector {
    /// # Safety
    /// As for [`memory::gather`] and [`Lone::listed`].
    #[inline(always)]
    pub unsafe fn new(parts: *const iovec, descs: Descs, count: usize) -> Vector {
        Vector(parts, descs, count)
    }
}

impl Given for Vector {
    type Host = Buffers;

    #[inline(always)]
    fn on_host(self) -> Result<Buffers> {
        // SAFETY: what `new` was promised.
        unsafe { memory::gather(self.0, self.2) }
    }

    #[cold]
    #[inline(never)]
    fn on_device(self, hmem: &Hmem) -> Result<Option<Buffers>> {
        let Vector(parts, descs, count) = self;
        // SAFETY: what `new` was promised.
        unsafe {
            let parts = memory::parts(parts, count)?;
            let lone = |(index, part): (usize, &iovec)| {
                Lone::listed(part.iov_base, part.iov_len, descs, index)
            };
            if let [only] = parts {
                return lone((0, only))?.on_device(hmem);
            }
            let parts = parts
                .iter()
                .enumerate()
                .filter(|(_, part)| part.iov_len > 0);
            let buffers: Buffers = parts
                .map(|part| lone(part)?.part(hmem))
                .collect::<Result<_>>()?;
            Ok(buffers.device().is_some().then_some(buffers))
        }
    }
}

macro_rules! given {
    ($($raw:ty => $to:ty, |$pattern:pat_param| $convert:expr;)*) => {$(
        impl Parameter<$raw> for $to {
            #[inline(always)]
            unsafe fn from_raw($pattern: $raw) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { $convert }
            }
        }
    )*};
}

given! {
    (*const c_void, usize) => Lone, |(at, len)| Lone::new(at, len, std::ptr::null_mut());
    (*const c_void, usize, Desc) => Lone, |(at, len, desc)| Lone::new(at, len, desc);
    (*mut c_void, usize, Desc) => Lone, |(at, len, desc)| Lone::new(at, len, desc);
    (*const iovec, Descs, usize) => Vector, |(at, descs, count)| Ok(Vector::new(at, descs, count));
}

/// The functions of `FI_SET_OPS_HMEM_OVERRIDE`, for one device.
struct Overridden(fi_hmem_override_ops, Interface);

impl std::fmt::Debug for Overridden {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the application's copies")
    }
}

impl Copier for Overridden {
    fn copy(&self, addr: u64, host: Host) -> std::result::Result<(), CopyFailed> {
        let (Overridden(ops, Interface { iface, device }), len) = (self, host.len());
        let part = iovec {
            iov_base: addr as _,
            iov_len: len,
        };
        let part = (&raw const part).cast();
        // SAFETY: both sides have that length, and the functions are as fi_domain(3) describes.
        let copied = unsafe {
            match host {
                Host::Sink(to) => ops
                    .copy_from_hmem_iov
                    .map(|copy| copy(to.ptr().cast(), len, *iface, *device, part, 1, 0)),
                Host::Source(from) => ops
                    .copy_to_hmem_iov
                    .map(|copy| copy(*iface, *device, part, 1, 0, from.ptr().cast(), len)),
            }
        };
        if copied == Some(len as isize) {
            return Ok(());
        }
        log::error!(
            "the program's own copy of device memory has failed, or has copied too little; see its FI_SET_OPS_HMEM_OVERRIDE"
        );
        Err(CopyFailed)
    }
}

/// `fi_set_ops` on a domain.
pub fn set_ops(
    domain: &DomainFid,
    name: *const c_char,
    flags: u64,
    ops: *mut c_void,
    _context: *mut c_void,
) -> Result {
    // SAFETY: the caller's promise.
    let name = unsafe { memory::text(name) };
    let (Some("hmem_override_ops"), Some(hmem)) = (name.as_deref(), &domain.config().hmem) else {
        return Err(Errno::new(libc::ENOSYS));
    };
    allow_flags(flags, 0, "fi_set_ops")?;
    // SAFETY: the caller's promise. The structure starts with its size.
    let ops: fi_hmem_override_ops =
        unsafe { memory::start_of(ops.cast(), *memory::required(ops.cast())?) }?;
    require!(
        ops.copy_from_hmem_iov.is_some() && ops.copy_to_hmem_iov.is_some(),
        EINVAL,
        "fi_hmem_override_ops needs its size and both functions"
    );
    hmem.set_override(Box::new(move |interface| {
        Arc::new(Overridden(ops, interface))
    }))
}
