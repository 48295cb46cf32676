//! The calls of fi_av(3). Maps and tables are the same: both hand out 0, 1, 2 and so on.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::net::SocketAddr;

use libfabric_sys::*;
use weft_transport::Name;

use super::av_set;
use super::entry::entry;
use super::memory::{self, Out};
use super::object::{Closing, DomainFid, Kind, NO_CALLS, Object, table};
use crate::domain::{Handle, State};
use crate::error::{Errno, Result, allow_flags};
use crate::objects::address::{self, Format, nth_node};
use crate::objects::{Av, AvAccess, AvFile, AvId, Context, Naming, SharedAv};

pub struct Inner {
    pub handle: Handle<AvId>,
    /// What a named table's `map_addr` points to: the address of each entry, which is its index.
    _map: Vec<fi_addr_t>,
}

type AvFid = Object<fid_av, Inner>;

/// `fi_ops_av` as of 1.20. The calls for authorization keys are absent, which libfabric checks for.
#[repr(C)]
union Ops {
    known: fi_ops_av,
    later: LaterOps,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct LaterOps {
    _earlier: [usize; later::AV_OPS_WORDS + 2],
    set_user_id: Option<unsafe extern "C" fn(*mut fid_av, fi_addr_t, fi_addr_t, u64) -> c_int>,
}

// SAFETY: each function is the call that its slot names.
pub static KIND: Kind<AvFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        ..NO_CALLS
    })
};
#[allow(clippy::needless_update, reason = "newer headers have more fields")]
// SAFETY: each function is the call that its slot names, and optional ones may be all zeros.
static OPS: Ops = unsafe {
    let mut all: Ops = std::mem::zeroed();
    all.known = fi_ops_av {
        size: size_of::<LaterOps>(),
        insert: entry(insert),
        insertsvc: entry(insert_service),
        insertsym: entry(insert_symmetric),
        remove: entry(remove),
        lookup: entry(lookup),
        straddr: entry(straddr),
        av_set: entry(open_set),
        ..std::mem::zeroed()
    };
    all.later.set_user_id = entry(set_user_id);
    all
};

pub fn open(
    domain: &DomainFid,
    attr: &mut fi_av_attr,
    out: Out<*mut fid_av>,
    context: Context,
) -> Result {
    // SAFETY: the caller's promise.
    let name = unsafe { memory::text(attr.name) };
    require!(
        attr.flags & FI_EVENT == 0,
        ENOSYS,
        "insertion is always synchronous; open the address vector without FI_EVENT"
    );
    let allowed = FI_SYMMETRIC | FI_AV_USER_ID | if name.is_some() { FI_READ } else { 0 };
    allow_flags(attr.flags, allowed, "fi_av_open")?;
    let is_known = attr.type_ <= FI_AV_TABLE && (0..=16).contains(&attr.rx_ctx_bits);
    require!(is_known, EINVAL, "bad type, or rx_ctx_bits over 16");
    if attr.type_ == FI_AV_UNSPEC {
        attr.type_ = FI_AV_TABLE;
    }
    let access = match attr.flags & FI_READ {
        0 => AvAccess::Insert,
        _ => AvAccess::Read,
    };
    let file = name.map(|name| AvFile::open(&name, access)).transpose()?;
    let mut _map = Vec::new();
    if file.is_some() {
        _map.extend(0..attr.count.clamp(1024, 1 << 24) as u64);
        attr.map_addr = _map.as_mut_ptr().cast();
    }
    let naming = match attr.flags & FI_AV_USER_ID {
        0 => Naming::Index,
        _ => Naming::UserIdsOnly,
    };
    let av = SharedAv::new(Av::new(attr.rx_ctx_bits as u32, naming, file).into());
    let handle = Handle::new(domain, |state| Ok(state.objects.avs.insert(av)))?;
    let ops = table(&OPS).cast();
    let wrap = |fid| fid_av { fid, ops };
    KIND.create(FI_CLASS_AV, context, Inner { handle, _map }, wrap)
        .publish(out)
}

fn close(this: Closing<AvFid>) -> Result {
    let handle = this.handle.clone();
    this.close(handle, State::close_av)
}

fn open_set(
    this: &AvFid,
    attr: &fi_av_set_attr,
    out: Out<*mut fid_av_set>,
    context: Context,
) -> Result {
    av_set::open(&this.handle, attr, out, context)
}

/// Inserts what it can, and returns how many that was.
///
/// # Safety
/// `out`, and under `FI_SYNC_ERR` `errors`, must be null or have room for each name.
unsafe fn insert_all(
    this: &AvFid,
    names: impl Iterator<Item = Result<Name>>,
    out: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> Result<usize> {
    allow_flags(flags, FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID, "fi_av_insert")?;
    let (av, has_ids) = (this.handle.av()?, flags & FI_AV_USER_ID != 0);
    require!(
        !has_ids || !out.is_null() && av.lock().naming() == Naming::Index,
        EINVAL,
        "FI_AV_USER_ID takes the ids in fi_addr; if the address vector was opened with it, use fi_av_set_user_id"
    );
    let mut inserted = 0;
    for (at, name) in names.enumerate() {
        let mut av = av.lock();
        let index = name.and_then(|name| av.insert(name));
        // SAFETY: there is room for this name.
        unsafe {
            if has_ids && let Ok(index) = index {
                av.set_user_id(index, out.add(at).read_unaligned());
            }
            memory::put(out, at, index.map_or(FI_ADDR_NOTAVAIL, u64::from));
            if flags & FI_SYNC_ERR != 0 {
                memory::put(errors.cast(), at, index.err().map_or(0, Errno::code));
            }
        }
        inserted += usize::from(index.is_ok());
    }
    Ok(inserted)
}

/// fi_av(3) passes an array of strings. Programs for libfabric 1's shm pass the strings themselves, end to end.
///
/// # Safety
/// `addresses` must be `count` strings in either form.
unsafe fn texts(addresses: *const c_void, count: usize) -> Result<Vec<Result<Name>>> {
    let parse = |text: &CStr| Format::Text.decode(text.to_bytes());
    // SAFETY: as this function asks. Either form has at least a pointer's bytes.
    unsafe {
        if address::is_text(memory::array(
            addresses.cast(),
            count.min(1) * size_of::<usize>(),
        )?) {
            let mut next = addresses.cast::<c_char>();
            let take = |_| {
                let text = CStr::from_ptr(next);
                next = next.add(text.count_bytes() + 1);
                parse(text)
            };
            return Ok((0..count).map(take).collect());
        }
        let take = |text: &*const c_char| parse(CStr::from_ptr(memory::required(*text)?));
        Ok(memory::array(addresses.cast(), count)?
            .iter()
            .map(take)
            .collect())
    }
}

fn insert(
    this: &AvFid,
    addresses: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> Result<usize> {
    let format = this.handle.domain.format();
    require!(
        count <= c_int::MAX as usize,
        EINVAL,
        "cannot insert {count} addresses at once"
    );
    // SAFETY: the caller promises `count` of each.
    unsafe {
        if format == Format::Text {
            return insert_all(
                this,
                texts(addresses, count)?.into_iter(),
                out,
                flags,
                errors,
            );
        }
        let each = memory::array(addresses.cast(), count * format.len())?.chunks(format.len());
        let names = each.map(|bytes| format.decode(bytes));
        insert_all(this, names, out, flags, errors)
    }
}

fn insert_service(
    this: &AvFid,
    node: Option<String>,
    service: Option<String>,
    out: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> Result<usize> {
    require!(node.is_some(), EINVAL, "fi_av_insertsvc needs a node");
    insert_symmetric(this, node, 1, service, 1, out, flags, errors)
}

fn insert_symmetric(
    this: &AvFid,
    node: Option<String>,
    nodes: usize,
    service: Option<String>,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    errors: *mut c_void,
) -> Result<usize> {
    let format = this.handle.domain.format();
    let node = node.ok_or_else(|| fault!(EINVAL, "fi_av_insertsym needs a node"))?;
    require!(
        nodes.saturating_mul(services) <= 1 << 24,
        EINVAL,
        "cannot insert over 16 million addresses at once"
    );
    // A resolver may be slow, so it is asked before any lock is taken.
    let first = |step| format.resolve(&nth_node(&node, step)?, service.as_deref());
    let firsts: Vec<_> = (0..nodes).map(first).collect();
    let nth = |first: Result<Name>, step: usize| {
        if step == 0 {
            return first;
        }
        let port = u16::try_from(usize::from(first?.place().port()) + step);
        let port = port.map_err(|_| fault!(EINVAL, "a port is over 65535"))?;
        Ok(Name::unresolved(SocketAddr::new(first?.place().ip(), port)))
    };
    let of_node = |first| (0..services).map(move |step| nth(first, step));
    let names = firsts.into_iter().flat_map(of_node);
    // SAFETY: the caller promises room for each service of each node.
    unsafe { insert_all(this, names, out, flags, errors) }
}

fn remove(this: &AvFid, addresses: *mut fi_addr_t, count: usize, flags: u64) -> Result {
    allow_flags(flags, 0, "fi_av_remove")?;
    // SAFETY: the caller's promise.
    let addresses = unsafe { memory::array(addresses, count) }?;
    this.handle.with(|state, av| {
        let mut outcome = Ok(());
        for address in addresses {
            outcome = state.remove_address(av, *address).and(outcome);
        }
        outcome
    })
}

fn set_user_id(this: &AvFid, address: fi_addr_t, id: fi_addr_t, flags: u64) -> Result {
    allow_flags(flags, 0, "fi_av_set_user_id")?;
    this.handle
        .with(|state, av| state.set_user_id(av, address, id))
}

fn lookup(this: &AvFid, address: fi_addr_t, out: *mut c_void, len: &mut usize) -> Result {
    let av = this.handle.av()?;
    let (index, _) = Av::split(address, av.lock().context_bits());
    let name = av.lock().look_up(index).ok_or_else(|| Av::lacks(address))?;
    let bytes = this.handle.domain.format().encode(&name);
    // SAFETY: the caller's promise.
    unsafe { memory::put_bytes(out, *len, &bytes) };
    *len = bytes.len();
    Ok(())
}

fn straddr(
    this: &AvFid,
    address: *const c_void,
    out: *mut c_char,
    len: &mut usize,
) -> Result<*const c_char> {
    let format = this.handle.domain.format();
    // SAFETY: the caller's promise.
    let text = unsafe {
        match format {
            Format::Text => memory::text(address.cast()).ok_or_else(memory::null_pointer)?,
            _ => format
                .decode(memory::array(address.cast(), format.len())?)
                .map_or("weft://invalid".into(), |name| address::describe(&name)),
        }
    };
    // SAFETY: the caller's promise.
    unsafe { memory::put_text(out, *len, text.as_bytes()) };
    *len = text.len() + 1;
    Ok(out)
}
