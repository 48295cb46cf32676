//! The calls of fi_av_set(3). A set is an ordered list of addresses.

use hashbrown::HashSet;
use libfabric_sys::*;
use parking_lot::Mutex;

use super::entry::entry;
use super::memory::Out;
use super::object::{Closing, Fid, Kind, NO_CALLS, Object, table};
use crate::domain::Handle;
use crate::error::Result;
use crate::objects::{AvId, Context};

pub struct AvSet {
    av: Handle<AvId>,
    members: Mutex<Vec<fi_addr_t>>,
}

type SetFid = Object<fid_av_set, AvSet>;

// SAFETY: each function is the call that its slot names.
static KIND: Kind<SetFid> = unsafe {
    Kind::new(fi_ops {
        close: entry(close),
        ..NO_CALLS
    })
};
// SAFETY: each function is the call that its slot names.
static OPS: fi_ops_av_set = unsafe {
    fi_ops_av_set {
        size: size_of::<fi_ops_av_set>(),
        set_union: entry(union),
        intersect: entry(intersect),
        diff: entry(difference),
        insert: entry(insert),
        remove: entry(remove),
        addr: entry(address),
    }
};

/// The members of a set, which must be of the address vector `av`.
pub fn members(set: Fid, av: &Handle<AvId>) -> Result<Vec<fi_addr_t>> {
    let set = KIND.find(set);
    let set = set.ok_or_else(|| fault!(EINVAL, "that is not one of weft's sets"))?;
    require!(
        set.av.key_in(&av.domain)? == av.key,
        EINVAL,
        "the set is of another address vector"
    );
    Ok(set.members.lock().clone())
}

pub fn open(
    av: &Handle<AvId>,
    attr: &fi_av_set_attr,
    out: Out<*mut fid_av_set>,
    context: Context,
) -> Result {
    let members = av.av().and_then(|av| {
        let mut av = av.lock();
        let range = match (attr.start_addr, attr.end_addr) {
            _ if attr.flags & FI_UNIVERSE != 0 => (0..av.len()).step_by(1),
            (FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL) => (0..0).step_by(1),
            (start, end) => {
                require!(
                    start <= end && av.look_up(end).is_some() && attr.stride > 0,
                    EINVAL,
                    "the range is not in the address vector, or its stride is 0"
                );
                (start..end + 1).step_by(attr.stride as usize)
            }
        };
        av.bind();
        Ok(range.filter(|index| av.look_up(*index).is_some()).collect())
    })?;
    let (av, members, ops) = (av.clone(), Mutex::new(members), table(&OPS));
    let wrap = |fid| fid_av_set { fid, ops };
    KIND.create(FI_CLASS_AV_SET, context, AvSet { av, members }, wrap)
        .publish(out)
}

fn close(this: Closing<SetFid>) -> Result {
    this.av.av()?.lock().unbind();
    this.free()
}

fn union(this: &SetFid, other: Fid) -> Result {
    let (others, mut own) = (members(other, &this.av)?, this.members.lock());
    let present: HashSet<_> = own.iter().copied().collect();
    own.extend(others.iter().filter(|member| !present.contains(*member)));
    Ok(())
}

fn intersect(this: &SetFid, other: Fid) -> Result {
    let others: HashSet<_> = members(other, &this.av)?.into_iter().collect();
    Ok(this.members.lock().retain(|own| others.contains(own)))
}

fn difference(this: &SetFid, other: Fid) -> Result {
    let others: HashSet<_> = members(other, &this.av)?.into_iter().collect();
    Ok(this.members.lock().retain(|own| !others.contains(own)))
}

fn insert(this: &SetFid, address: fi_addr_t) -> Result {
    let name = this.av.av()?.lock().look_up(address);
    let mut own = this.members.lock();
    require!(
        name.is_some() && !own.contains(&address),
        EINVAL,
        "the address {address:#x} is unknown, or is already in the set"
    );
    Ok(own.push(address))
}

fn remove(this: &SetFid, address: fi_addr_t) -> Result {
    let mut own = this.members.lock();
    require!(
        own.contains(&address),
        EINVAL,
        "the address {address:#x} is not in the set"
    );
    Ok(own.retain(|member| *member != address))
}

/// A join involves only its own members, so the value is never looked at.
fn address(this: &SetFid, out: Out<fi_addr_t>) -> Result {
    Ok(out.put(std::ptr::from_ref(this) as fi_addr_t))
}
