//! Runs real engines over a simulated network, in virtual time. A seed decides everything that happens.
//!
//! Start at [`World`]. The simulated link panics when an engine breaks the contract of [`weft_rdm::Links`].

mod links;
mod memory;
mod net;
mod profile;
mod quick;
pub mod replay;
pub mod routes;
mod world;

pub use links::SimLinks;
pub use memory::Block;
pub use profile::{MICROSECOND, Profile};
pub use quick::QuickCounts;
pub use world::World;
