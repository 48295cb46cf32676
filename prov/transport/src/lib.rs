//! What the engine and the transports share. A transport moves bytes and knows no protocol.
//!
//! Each implements [`Connect`], [`WriteRing`] and [`Rma`], and [`Datagrams`] and [`Resize`] if it has them.
//! It states its [`Capabilities`] in each [`Route`], and the engine decides by those alone.

mod buffer;
mod device;
mod event;
mod link;
mod name;
mod port;
mod resize;
mod rma;
mod span;
mod time;
mod traits;

pub use buffer::{Buffers, LocalMemory};
pub use device::*;
pub use event::*;
pub use link::{Capabilities, ConnId, Link, Route};
pub use name::{BadName, MAX_PORTS, MAX_RAILS, MAX_SHARDS, NAME_LEN, Name, WIRE_VERSION};
pub use port::{Fabric, MAX_PORT_LEN, Port, gid_of, link_local};
pub use resize::*;
pub use rma::*;
pub use span::{Loan, Span, View};
pub use time::Instant;
pub use traits::*;
