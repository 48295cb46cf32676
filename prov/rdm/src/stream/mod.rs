//! The resumable stream of frames to and from each peer, over a connection's rings or by datagram.

mod bytes;
mod connection;
mod datagrams;
mod record;
mod reorder;
mod ring;
mod sender;
mod streams;
mod usage;

pub use connection::{Carrier, Incoming, Path, Phase};
pub use datagrams::DatagramState;
pub use ring::{Departure, Ring};
pub use sender::Overtaking;
pub use streams::{Outlet, Streams};
pub use usage::{ConnList, Usage};
