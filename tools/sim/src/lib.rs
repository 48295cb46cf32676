//! Runs real engines over a simulated network, in virtual time. A seed decides everything that happens.
//!
//! Start at [`World`]. It panics when an engine breaks the contract of [`weft_transport::Transports`], breaks a
//! promise to its caller, or fails its own audit.

mod block;
mod caller;
mod connection;
mod delivery;
pub mod device;
mod faults;
mod net;
mod profile;
mod registrations;
pub mod replay;
pub mod routes;
mod time;
mod transport;
mod world;

pub use block::Block;
pub use caller::CallCounts;
pub use profile::Profile;
pub use time::{MICROSECOND, MILLISECOND, SECOND};
pub use transport::SimTransport;
pub use world::World;
