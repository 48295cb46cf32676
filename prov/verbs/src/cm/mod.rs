//! Setting up connections and their lanes: in datagrams, or through rdma_cm.

mod build;
mod datagram;
mod dial;
mod listen;
mod rdma;
mod setup;

pub use self::datagram::DatagramCm;
pub use self::rdma::RdmaCm;
pub use self::setup::{BY_RDMA_CM, Setup};
