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
mod registry;
mod route;
mod sink;
mod wait;

pub use self::av::{Av, Naming};
pub use self::av_file::{AvAccess, AvFile};
pub use self::cntr::{Change, Cntr};
pub use self::cq::{Cq, Entry, EntryArray, Failure, NoArray, Survey};
pub use self::eq::{Eq, Event, Join, ReadMode};
pub use self::fabric::{Fabric, Origin, is_before_1_5};
pub use self::keys::*;
pub use self::mr::{Addressing, Keying, MemoryRegions};
pub use self::outputs::{Outputs, Parting};
pub use self::registry::Registry;
pub use self::route::{Class, CompletionRoute, RouteFlags, Routes, SharedRoutes, Side};
pub use self::sink::{Reader, Sink};
pub use self::wait::{Attention, WaitObject, Waker, deadline_in, now};

/// A worker takes its lock once for each address, and remembers the peer.
pub type SharedAv = std::sync::Arc<parking_lot::Mutex<Av>>;

/// Those of one domain.
pub struct Objects {
    pub avs: slotmap::SlotMap<AvId, SharedAv>,
    pub outputs: Registry,
    pub regions: MemoryRegions,
}
