//! The endpoint, which only routes between the owners: the caller's calls go down in `tx` and `receives`, and the
//! transports' events come up in `rx`.
//!
//! Frame handlers only queue work. Connections open between batches of events, so an event never meets a later
//! connection that has the same index.

mod addresses;
mod awaited;
mod close;
mod datagram_rx;
mod datagram_tx;
mod engine;
mod frames;
mod receives;
mod report;
mod ring_sizes;
mod rx;
mod tx;
mod waking;

pub use engine::{Config, Engine, Poller};
pub use rx::Progress;
pub use waking::Unfinished;
