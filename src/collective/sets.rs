//! Address vector sets, as fi_av_set(3) describes: ordered lists of addresses.

use std::ffi::{c_int, c_void};

use hashbrown::HashSet;
use libfabric_sys::*;
use parking_lot::Mutex;

use crate::av;
use crate::error::{Errno, Result};
use crate::ffi::{Arg, Handle, Object, entry, fid_ops, header, table};

/// The handle is the address vector's.
type This = Object<fid_av_set, (Handle, Mutex<Vec<fi_addr_t>>)>;

static FID_OPS: fi_ops = fid_ops(close);
static OPS: fi_ops_av_set = fi_ops_av_set {
    size: size_of::<fi_ops_av_set>(),
    set_union: Some(union),
    intersect: Some(intersect),
    diff: Some(difference),
    insert: Some(insert),
    remove: Some(remove),
    addr: Some(address),
};

/// The members of a set of the address vector `table`.
pub fn members(set: Arg<fid_av_set>, table: &Handle) -> Result<Vec<fi_addr_t>> {
    let (own, members) = This::checked(set, &FID_OPS)
        .ok_or_else(|| fault!(libc::EINVAL, "that is not one of weft's sets"))?;
    require!(
        table.sibling(own)? == table.index,
        libc::EINVAL,
        "the set is of another address vector"
    );
    Ok(members.lock().clone())
}

fn filter(this: Arg<fid_av_set>, other: Arg<fid_av_set>, keep_shared: bool) -> Result<c_int> {
    let (table, own) = This::of(this);
    let others: HashSet<_> = members(other, table)?.into_iter().collect();
    own.lock()
        .retain(|member| others.contains(member) == keep_shared);
    Ok(0)
}

entry! {
    pub fn open(av: *mut fid_av, attr: *mut fi_av_set_attr, out: *mut *mut fid_av_set, context: *mut c_void) -> c_int {
        let (handle, attr) = (av::of(av).ok_or(Errno(libc::EINVAL))?, attr.need()?);
        let members = handle.with(|state, index| {
            let table = &mut state.tables[index];
            let range = match (attr.start_addr, attr.end_addr) {
                _ if attr.flags & FI_UNIVERSE != 0 => (0..table.len()).step_by(1),
                (FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL) => (0..0).step_by(1),
                (start, end) => {
                    require!(start <= end && table.get(end).is_some() && attr.stride > 0, libc::EINVAL, "the range is not in the address vector, or its stride is 0");
                    (start..end + 1).step_by(attr.stride as usize)
                }
            };
            table.binds += 1;
            Ok(range.filter(|address| table.get(*address).is_some()).collect())
        })?;
        This::publish(out, fid_av_set { fid: header(FI_CLASS_AV_SET, context, &FID_OPS), ops: table(&OPS) }, (handle.clone(), Mutex::new(members)))
    }

    fn close(this: *mut fid) -> c_int {
        This::of(this).0.with(|state, index| Ok(state.tables[index].binds -= 1))?;
        This::free(this)
    }

    fn union(this: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        let (table, own) = This::of(this);
        let (others, mut own) = (members(other, table)?, own.lock());
        let present: HashSet<_> = own.iter().copied().collect();
        own.extend(others.into_iter().filter(|member| !present.contains(member)));
        Ok(0)
    }

    fn intersect(this: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        filter(this, other, true)
    }

    fn difference(this: *mut fid_av_set, other: *const fid_av_set) -> c_int {
        filter(this, other, false)
    }

    fn insert(this: *mut fid_av_set, address: fi_addr_t) -> c_int {
        let (table, own) = This::of(this);
        let known = table.with(|state, index| Ok(state.tables[index].get(address).is_some()))?;
        let mut own = own.lock();
        require!(known && !own.contains(&address), libc::EINVAL, "the address {address:#x} is unknown, or is already in the set");
        own.push(address);
        Ok(0)
    }

    fn remove(this: *mut fid_av_set, address: fi_addr_t) -> c_int {
        let removed = This::of(this).1.lock().extract_if(.., |member| *member == address).count();
        require!(removed > 0, libc::EINVAL, "the address {address:#x} is not in the set");
        Ok(0)
    }

    /// A join involves only its own members, so the value is never looked at.
    fn address(this: *mut fid_av_set, out: *mut fi_addr_t) -> c_int {
        out.put(0, this.raw() as fi_addr_t);
        Ok(0)
    }
}
