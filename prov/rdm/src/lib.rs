//! weft's protocol engine. It has no I/O, threads or libfabric types: all of those reach it through [`Links`].
//!
//! Start at [`Engine`]. `docs/architecture.md` has the overview and `docs/wire-protocol.md` the formats.

pub mod atomic;
mod budget;
mod cache;
mod datagram;
mod engine;
pub mod hello;
pub mod link;
mod matching;
mod mem;
pub mod name;
mod op;
mod pipe;
mod region;
pub mod stats;
mod tape;
pub mod wire;

pub use budget::{Budget, RESERVE};
pub use cache::Policy;
pub use engine::{Config, Engine, Envelope, QUEUE_LIMIT, Quick};
pub use link::Links;
pub use mem::{Buffers, Span, View};
pub use name::Name;
pub use op::*;
pub use pipe::Pipe;
pub use region::{Access, Region, Regions};

/// Nanoseconds on a monotonic clock.
pub type Time = u64;
pub const MILLISECOND: Time = 1_000_000;
pub const SECOND: Time = 1_000_000_000;
