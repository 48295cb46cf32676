//! The objects that endpoints are bound to. Each owns its data, and none runs an engine.

pub mod address;
mod av;
mod av_file;
mod cntr;
mod cq;
mod eq;
mod fabric;
mod keys;
mod mr;
mod outputs;
mod route;
mod sink;
mod wait;

pub use self::av::Av;
pub use self::av_file::{AvAccess, AvFile};
pub use self::cntr::{Change, Cntr};
pub use self::cq::{Entry, EntryArray, Failure, NoArray};
pub use self::eq::{Eq, Event, Join, ReadMode};
pub use self::fabric::{Fabric, Origin};
pub use self::keys::*;
pub use self::mr::{Addressing, Keying, MemoryRegions};
pub use self::outputs::{Outputs, Parting};
pub use self::route::{Class, CompletionRoute, RouteFlags, Routes, Side};
pub use self::sink::{Reader, Sink};
pub use self::wait::{WaitObject, Waker, deadline_in, now};

pub type Avs = slotmap::SlotMap<AvId, Av>;

/// Those of one domain.
pub struct Objects {
    pub avs: Avs,
    pub outputs: Outputs,
    pub regions: MemoryRegions,
}
