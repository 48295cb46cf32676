//! How a domain's objects refer to each other.

use std::num::NonZeroU16;

slotmap::new_key_type! {
    pub struct AvId;
}

/// It needs no generation: all that names an endpoint is closed or dropped before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointId(pub usize);

/// None is used twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkerId(pub u64);

/// Two of these must fit in a completion route, so they have no generation. Instead closing a queue
/// or a counter takes it out of each worker first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(super) NonZeroU16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CntrId(pub(super) NonZeroU16);

impl CntrId {
    /// `None` for 0.
    pub fn from_number(number: u16) -> Option<CntrId> {
        NonZeroU16::new(number).map(CntrId)
    }
}

/// The place of either in a table.
#[inline(always)]
pub(super) fn slot(id: NonZeroU16) -> usize {
    usize::from(id.get()) - 1
}

/// Either of the objects that completions go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OutputId {
    Cq(CqId),
    Cntr(CntrId),
}

/// A region's key, as peers know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MrKey(pub u64);

/// The application's pointer for an object or an operation, which is only ever given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context(pub u64);

impl Context {
    pub const NONE: Context = Context(0);
}
