//! Who the peers are, and which of them listens at a socket address.

mod addresses;
mod records;

pub use addresses::{Addresses, Resolved};
pub use records::{Peer, Peers};
