//! Matching receives with messages, oldest first, in time that does not grow with the queues.

mod budget;
mod chains;
mod class;
mod matcher;
mod posted;
mod unexpected;

pub use budget::{Account, Budget};
pub use matcher::Matcher;
pub use posted::{MultiId, Receive};
pub use unexpected::{Body, Message, Rts};
