//! The connection manager: it opens and closes connections within the process's quota, and finds dead peers.
//!
//! Each file uses only those before it in this order: `quota`, `eviction`, `slots`, `attempt`, `connector`,
//! `manager`, `connect`, `accept`, `keep_alive`, `rounds`.

mod accept;
mod attempt;
mod connect;
mod connector;
mod eviction;
mod keep_alive;
mod manager;
mod quota;
mod rounds;
mod slots;

pub use eviction::Policy;
pub use manager::ConnectionManager;
pub use quota::{Quota, QuotaHandle, RESERVE};
pub use slots::Slots;
