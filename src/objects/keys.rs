//! How a domain's objects refer to each other.

use std::num::NonZeroU16;

slotmap::new_key_type! {
    pub struct AvId;
}

/// It needs no generation: all that names an endpoint is closed or dropped before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndpointId(pub usize);

/// A slot in the low half, and in the high half a generation that starts at 1. The default names no worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkerId(pub u64);

impl WorkerId {
    pub fn new(slot: usize, generation: u32) -> WorkerId {
        WorkerId(u64::from(generation) << 32 | slot as u64)
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        self.0 as u32 as usize
    }
}

/// Two of these must fit in a completion route, so they have no generation. Instead a closed queue
/// or counter keeps its slot until no worker can name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqId(pub(super) NonZeroU16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CntrId(pub(super) NonZeroU16);

/// Either of the objects that completions go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
