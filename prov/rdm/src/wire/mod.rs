//! What peers send each other. `docs/wire-protocol.md` describes it in prose.

pub(crate) mod datagram;
mod frame;
mod hello;
mod throttle;

pub use frame::*;
pub use hello::*;
pub use throttle::{Order, Throttle};
