//! What peers send each other. `docs/wire-protocol.md` describes it in prose.

pub(crate) mod datagram;
mod frame;
mod hello;

pub use frame::*;
pub use hello::*;
