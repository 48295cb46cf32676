//! The resumable stream of frames to and from each peer, over a connection's rings or by datagram.

mod bytes;
mod connection;
mod datagrams;
mod record;
mod reorder;
mod resting;
mod ring;
mod sender;
mod sizing;
mod streams;
mod unconnected;
mod usage;

pub use connection::{Carrier, Connection, Incoming, Path, Phase};
pub use datagrams::{DatagramState, Turn};
pub use ring::{Departure, Ring};
pub use sender::Overtaking;
pub use sizing::Resizing;
pub use streams::{Outlet, Streams};
pub use usage::{ConnList, Usage};
