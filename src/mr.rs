//! Memory regions, as fi_mr(3) describes. Registering only records the range: a region is pinned when a peer
//! first asks for direct access, and local buffers need no region at all.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft_rdm::{Access, Region};

use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, allow_flags, entry, fid_ops, header};
use crate::{cntr, domain, ep};

/// The handle's index is the key.
type This = Object<fid_mr, Handle>;

pub static DOMAIN_OPS: fi_ops_mr = fi_ops_mr {
    size: size_of::<fi_ops_mr>(),
    reg: Some(register),
    regv: Some(register_vector),
    regattr: Some(register_attr),
};
static FID_OPS: fi_ops = fi_ops {
    bind: Some(bind),
    control: Some(control),
    ..fid_ops(close)
};

fn create(
    domain: Arg<fid>,
    attr: fi_mr_attr,
    parts: &[iovec],
    flags: u64,
    out: Arg<*mut fid_mr>,
) -> Result<c_int> {
    allow_flags(flags, FI_RMA_EVENT, "fi_mr_reg")?;
    let local = FI_SEND
        | FI_RECV
        | FI_READ
        | FI_WRITE
        | FI_COLLECTIVE
        | FI_MSG
        | FI_TAGGED
        | FI_RMA
        | FI_ATOMIC;
    require!(
        attr.access & !(local | FI_REMOTE_READ | FI_REMOTE_WRITE) == 0,
        libc::EINVAL,
        "unknown access flags {:#x}",
        attr.access
    );
    require!(
        parts.len() <= 1 && attr.offset == 0,
        libc::EINVAL,
        "a region is one buffer, and its offset must be 0"
    );
    let memory = parts.first().map_or(Ok(weft_rdm::Span::EMPTY), |part| {
        domain.inner(part.iov_base).buffer(part.iov_len)
    })?;
    let when = |flag: u64, access: Access| if attr.access & flag != 0 { access.0 } else { 0 };
    let access = Access(when(FI_REMOTE_READ, Access::READ) | when(FI_REMOTE_WRITE, Access::WRITE));
    let traits = &domain::of(domain).domain.traits;
    let handle = domain::add(domain, |state| {
        let mut key = attr.requested_key;
        // The key of a local region means nothing, and applications reuse it freely.
        if traits.provider_keys || access.0 == 0 {
            state.next_key += 1;
            key = state.next_key;
        }
        let region = Region::new(
            memory,
            if traits.virtual_addresses {
                memory.addr()
            } else {
                0
            },
            access,
        );
        require!(
            state.regions.insert(key, region),
            FI_ENOKEY,
            "the key {key:#x} is in use; request another"
        );
        state.region_counters.insert(key, None);
        Ok(key as usize)
    })?;
    let fid = fid_mr {
        fid: header(FI_CLASS_MR, domain.inner(attr.context), &FID_OPS),
        mem_desc: std::ptr::null_mut(),
        key: handle.index as u64,
    };
    This::publish(out, fid, handle)
}

/// A raw key is the key's eight bytes, least significant first.
fn describe_raw(region: &Handle, arg: Arg<fi_mr_raw_attr>) -> Result<c_int> {
    let (attr, key) = (arg.need()?, region.index as u64);
    allow_flags(attr.flags, 0, "fi_mr_raw_attr")?;
    let room = *arg.inner(attr.key_size).need()?;
    arg.inner(attr.key_size).put(0, size_of_val(&key));
    if room < size_of_val(&key) {
        return Err(Errno(FI_ETOOSMALL));
    }
    let base =
        region.with(|state, _| Ok(state.regions.get(key).map_or(0, |region| region.base)))?;
    arg.inner(attr.base_addr).put(0, base);
    arg.inner(attr.raw_key).cast().put(0, key.to_le_bytes());
    Ok(0)
}

pub fn map_raw(arg: Arg<fi_mr_map_raw>) -> Result<c_int> {
    let map = arg.need()?;
    allow_flags(map.flags, 0, "fi_mr_map_raw")?;
    let bytes = arg.inner(map.raw_key).array(map.key_size)?.try_into();
    let bytes =
        bytes.map_err(|_| fault!(libc::EINVAL, "a raw key has 8 bytes, not {}", map.key_size))?;
    arg.inner(map.key).put(0, u64::from_le_bytes(bytes));
    Ok(0)
}

entry! {
    fn register(
        domain: *mut fid, buffer: *const c_void, len: usize, access: u64, offset: u64, requested_key: u64, flags: u64,
        out: *mut *mut fid_mr, context: *mut c_void,
    ) -> c_int {
        let attr = fi_mr_attr { access, offset, requested_key, context: context.raw(), ..Default::default() };
        create(domain, attr, &[iovec { iov_base: buffer.raw(), iov_len: len }], flags, out)
    }

    fn register_vector(
        domain: *mut fid, parts: *const iovec, count: usize, access: u64, offset: u64, requested_key: u64, flags: u64,
        out: *mut *mut fid_mr, context: *mut c_void,
    ) -> c_int {
        let attr = fi_mr_attr { access, offset, requested_key, context: context.raw(), ..Default::default() };
        create(domain, attr, parts.array(count)?, flags, out)
    }

    /// `iface` is not read: without FI_HMEM, fi_mr(3) has it ignored.
    fn register_attr(domain: *mut fid, attr: *const fi_mr_attr, flags: u64, out: *mut *mut fid_mr) -> c_int {
        let given = *attr.need()?;
        require!(given.auth_key_size == 0, libc::EINVAL, "a region has no auth_key of its own; set it on the domain or endpoint");
        create(domain, given, attr.inner(given.mr_iov).cast().array(given.iov_count)?, flags, out)
    }

    fn close(this: *mut fid) -> c_int {
        Handle::close::<fid_mr>(this, |state, key| {
            state.regions.remove(key as u64);
            if let Some(Some(cntr)) = state.region_counters.remove(&(key as u64)) {
                state.cntrs[cntr].binds -= 1;
            }
            state.revoke(key as u64);
            Ok(())
        })
    }

    fn bind(this: *mut fid, other: *mut fid, flags: u64) -> c_int {
        let this = This::of(this);
        // Every endpoint of the domain serves every region.
        if let Some(endpoint) = ep::of(other) {
            return this.sibling(endpoint).map(|_| 0);
        }
        let cntr = this.sibling(cntr::of(other).ok_or_else(|| fault!(libc::EINVAL, "a region binds to a counter or an endpoint"))?)?;
        allow_flags(flags, FI_REMOTE_WRITE, "fi_mr_bind")?;
        this.with(|state, key| {
            let key = key as u64;
            require!(state.region_counters.get(&key) == Some(&None), libc::EINVAL, "the region already has a counter");
            state.region_counters.insert(key, Some(cntr));
            state.cntrs[cntr].binds += 1;
            state.regions.get(key).iter().for_each(|region| region.counted.store(true, Relaxed));
            state.revoke(key);
            Ok(0)
        })
    }

    fn control(this: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
        match command as u32 {
            FI_ENABLE => Ok(0),
            FI_GET_RAW_MR => describe_raw(This::of(this), argument.cast()),
            // The next peer that asks pins the pages that are there now.
            FI_REFRESH => This::of(this).with(|state, key| Ok(state.revoke(key as u64))).map(|()| 0),
            _ => Err(Errno(libc::ENOSYS)),
        }
    }
}
