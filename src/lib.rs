//! The libfabric plugin. Each of these layers uses only those before it:
//!
//! - [`limits`], [`error`] and [`lock`].
//! - [`objects`]: address vectors, queues, counters and regions.
//! - [`worker`]: an engine with its transports, and its way to the queues and counters.
//! - [`endpoint`]: endpoints and contexts, and posting operations through them.
//! - [`offload`]: triggered operations and collectives.
//! - [`domain`]: the lock around all of those, the routing between them, and the progress thread.
//! - [`abi`]: libfabric's tables of calls and their argument checks. Nothing else sees a C pointer.

#[macro_use]
mod error;

mod abi;
mod domain;
mod endpoint;
mod limits;
mod lock;
mod objects;
mod offload;
mod sync;
mod worker;
