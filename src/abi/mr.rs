//! The calls of fi_mr(3).

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::BorrowedFd;

use libfabric_sys::*;
use weft_transport::{DeviceSpan, Dmabuf, RemoteAccess, Span};

use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, DomainFid, Fid, Kind, NO_CALLS, Object};
use super::{cntr, endpoint};
use crate::domain::Handle;
use crate::error::{Errno, Result, allow_flags};
use crate::objects::{Context, MrKey};
use crate::worker::Interface;

pub struct Mr {
    handle: Handle<MrKey>,
    /// Its memory, unless that is the host's.
    pub device: Option<DeviceSpan>,
}

impl std::ops::Deref for Mr {
    type Target = Handle<MrKey>;

    fn deref(&self) -> &Handle<MrKey> {
        &self.handle
    }
}

/// Its descriptor is the object itself.
type MrFid = Object<fid_mr, Mr>;

/// `struct fi_mr_dmabuf`, from libfabric 1.20 on.
#[derive(Clone, Copy)]
#[repr(C)]
struct GivenDmabuf {
    fd: c_int,
    offset: u64,
    len: usize,
    base_addr: u64,
}

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<MrFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        bind: entry(bind),
        control: entry(control),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
pub static DOMAIN_OPS: fi_ops_mr = unsafe {
    fi_ops_mr {
        size: size_of::<fi_ops_mr>(),
        reg: entry(register),
        regv: entry(register_vector),
        regattr: entry(register_attr),
    }
};

type Opened = Out<*mut fid_mr>;

fn register(
    domain: &DomainFid,
    buffer: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: Opened,
    context: *mut c_void,
) -> Result {
    let part = iovec {
        iov_base: buffer.cast_mut(),
        iov_len: len,
    };
    register_vector(domain, &part, 1, access, offset, key, flags, out, context)
}

fn register_vector(
    domain: &DomainFid,
    parts: *const iovec,
    iov_count: usize,
    access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: Opened,
    context: *mut c_void,
) -> Result {
    let attr = fi_mr_attr {
        mr_iov: parts.cast(),
        iov_count,
        access,
        offset,
        requested_key,
        context,
        ..Default::default()
    };
    open(domain, &attr, flags, out)
}

fn register_attr(domain: &DomainFid, attr: *const fi_mr_attr, flags: u64, out: Opened) -> Result {
    let len = match domain.config().fabric.is_before_1_5() {
        true => offset_of!(fi_mr_attr, auth_key_size),
        false if domain.config().hmem.is_some() => offset_of!(fi_mr_attr, device) + 8,
        // Without `FI_HMEM`, fi_mr(3) has the rest ignored.
        false => offset_of!(fi_mr_attr, iface),
    };
    // SAFETY: the caller's promise, and zeros are a valid `fi_mr_attr`.
    open(domain, &unsafe { memory::start_of(attr, len) }?, flags, out)
}

fn open(domain: &DomainFid, attr: &fi_mr_attr, flags: u64, out: Opened) -> Result {
    const TRANSFERS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_COLLECTIVE;
    const LOCAL: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
    require!(
        attr.auth_key_size == 0,
        EINVAL,
        "a region has no auth_key of its own; set it on the domain or endpoint"
    );
    const ON_DEVICES: u64 = FI_HMEM_DEVICE_ONLY | FI_HMEM_HOST_ALLOC | later::MR_DMABUF;
    let config = domain.config();
    let allowed = FI_RMA_EVENT | config.hmem.as_ref().map_or(0, |_| ON_DEVICES);
    allow_flags(flags, allowed, "fi_mr_reg")?;
    let unknown = attr.access & !(TRANSFERS | LOCAL | FI_REMOTE_READ | FI_REMOTE_WRITE);
    require!(
        unknown == 0,
        EINVAL,
        "unknown access flags {:#x}",
        attr.access
    );
    require!(
        attr.iov_count <= 1 && attr.offset == 0,
        EINVAL,
        "a region is one buffer, and its offset must be 0"
    );
    // SAFETY: the caller's promise.
    let (memory, dmabuf) = unsafe { range(attr, flags) }?;
    let device = match &config.hmem {
        Some(hmem) if flags & FI_HMEM_HOST_ALLOC == 0 => {
            // Each vendor's number of a device is an int, at the start of the union.
            let device = u64::from(attr.device as u32);
            let interface = Interface {
                iface: attr.iface,
                device,
            };
            hmem.region(memory, interface, dmabuf, &config.settings)?
        }
        _ => None,
    };
    let memory = device.clone().map_or(memory.into(), Into::into);
    let mut access = RemoteAccess::empty();
    access.set(RemoteAccess::READ, attr.access & FI_REMOTE_READ != 0);
    access.set(RemoteAccess::WRITE, attr.access & FI_REMOTE_WRITE != 0);
    let handle = Handle::new(domain, |state| {
        state
            .objects
            .regions
            .register(memory, access, attr.requested_key)
    })?;
    let (mem_desc, key) = (std::ptr::null_mut(), handle.key.0);
    let wrap = |fid| fid_mr { fid, mem_desc, key };
    let mut object = KIND.create(
        FI_CLASS_MR,
        Context::from(attr.context),
        Mr { handle, device },
        wrap,
    );
    object.fid.mem_desc = (&raw mut *object).cast();
    object.publish(out)
}

/// The addresses of a region, and its dmabuf if it is given as one.
///
/// # Safety
/// The pointers in `attr` must be as fi_mr(3) describes.
unsafe fn range(attr: &fi_mr_attr, flags: u64) -> Result<(Span<'static>, Option<Dmabuf>)> {
    // SAFETY: as this function asks. A host region that starts at null or is impossibly long gets checked access, and
    // the CPU never touches a device's.
    unsafe {
        if flags & later::MR_DMABUF == 0 {
            let parts = memory::array::<iovec>(attr.mr_iov.cast(), attr.iov_count)?;
            let part = parts.first().copied().unwrap_or_default();
            return Ok((Span::new(part.iov_base.cast(), part.iov_len), None));
        }
        let GivenDmabuf {
            fd,
            offset,
            len,
            base_addr,
        } = *memory::required(attr.mr_iov.cast())?;
        let start = base_addr
            .checked_add(offset)
            .filter(|start| start.checked_add(len as u64).is_some());
        let start = start
            .filter(|_| fd >= 0)
            .ok_or_else(|| fault!(EINVAL, "a dmabuf needs a descriptor and a range that fits"))?;
        // The program may close its own at once.
        let fd = BorrowedFd::borrow_raw(fd).try_clone_to_owned()?;
        Ok((Span::new(start as _, len), Some(Dmabuf { fd, offset })))
    }
}

fn close(this: Closing<MrFid>) -> Result {
    if this.domain.is_inherited() {
        return Ok(());
    }
    this.with(|state, key| Ok(state.close_region(key)))?;
    this.free()
}

fn bind(this: &MrFid, other: Fid, flags: u64) -> Result {
    // Every endpoint of the domain serves every region.
    if let Some(endpoint) = endpoint::KIND.find(other) {
        return endpoint.handle.key_in(&this.domain).map(drop);
    }
    let cntr = cntr::KIND.find(other);
    let cntr = cntr.ok_or_else(|| fault!(EINVAL, "a region binds to a counter or an endpoint"))?;
    let cntr = cntr.cntr.handle.key_in(&this.domain)?;
    allow_flags(flags, FI_REMOTE_WRITE, "fi_mr_bind")?;
    this.with(|state, key| state.bind_region(key, cntr))
}

fn control(this: &MrFid, command: c_int, argument: *mut c_void) -> Result {
    match command as u32 {
        FI_ENABLE => Ok(()),
        // SAFETY: the caller promises that the argument is what the command takes.
        FI_GET_RAW_MR => unsafe { describe_raw(this, argument.cast()) },
        FI_REFRESH => this
            .with(|state, key| Ok(state.refresh_region(key)))
            .map(drop),
        _ => Err(Errno::new(libc::ENOSYS)),
    }
}

/// A raw key is the key's eight bytes, least significant first.
///
/// # Safety
/// `attr` must be as `fi_mr_raw_attr` passes it.
unsafe fn describe_raw(this: &MrFid, attr: *const fi_mr_raw_attr) -> Result {
    let key = this.key.0.to_le_bytes();
    // SAFETY: as this function asks.
    unsafe {
        let attr = memory::required(attr)?;
        allow_flags(attr.flags, 0, "fi_mr_raw_attr")?;
        let room = *memory::required(attr.key_size)?;
        memory::put(attr.key_size, 0, key.len());
        if room < key.len() {
            return Err(Errno::new(FI_ETOOSMALL));
        }
        let base = this.with(|state, key| Ok(state.objects.regions.base(key)))?;
        memory::put(attr.base_addr, 0, base);
        memory::put(attr.raw_key.cast(), 0, key);
    }
    Ok(())
}

/// # Safety
/// `map` must be as `fi_mr_map_raw` passes it.
pub unsafe fn map_raw(map: *const fi_mr_map_raw) -> Result {
    // SAFETY: as this function asks.
    unsafe {
        let map = memory::required(map)?;
        allow_flags(map.flags, 0, "fi_mr_map_raw")?;
        let len = map.key_size;
        let bytes = memory::array(map.raw_key, len)?.try_into();
        let bytes = bytes.map_err(|_| fault!(EINVAL, "a raw key has 8 bytes, not {len}"))?;
        memory::put(map.key, 0, u64::from_le_bytes(bytes));
    }
    Ok(())
}
