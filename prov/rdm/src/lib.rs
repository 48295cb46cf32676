//! weft's protocol engine. It has no I/O, clock, threads or libfabric types: those reach it through
//! [`weft_transport::Transports`].
//!
//! Start at [`Engine`]. `docs/architecture.md` has the layers and `docs/wire-protocol.md` the formats.

mod cm;
mod context;
mod endpoint;
mod keys;
mod matching;
mod op;
mod ops;
mod peers;
pub mod reduce;
mod region;
mod schedule;
mod staging;
pub mod stats;
mod stream;
mod waits;
mod ways;
pub mod wire;

pub use cm::{Policy, Quota, RESERVE};
pub use context::{Admit, DeviceWays, Rendezvous};
pub use endpoint::{Config, Engine, Poller, Progress, Unfinished};
pub use keys::PeerId;
pub use matching::Budget;
pub use op::*;
pub use ops::{QUEUE_LIMIT, RmaRequest};
pub use region::{CheckedAccess, Pages, Region, Regions};
pub use staging::Staging;
pub use stream::Ring;
pub use wire::JobKey;
