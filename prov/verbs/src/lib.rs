//! The verbs transport: rings written by RDMA, zero-copy reads and writes, and datagrams.
//!
//! `connections` and `rc` have the data path of connections, `ud` that of datagrams, and `cm` the set-up. [`Verbs`]
//! passes each call and each completion to one of them. [`Devices`] is what a process's endpoints share.

mod addresses;
mod ah;
mod block;
mod choice;
mod clock;
mod cm;
mod connections;
mod cq;
mod deferred;
mod devices;
mod drain;
mod errand;
mod fork;
pub mod handshake;
mod incidents;
mod large_rings;
mod loopback;
mod monitor;
mod mr;
mod mr_cache;
mod multi_rail;
mod pages;
mod paths;
mod pin;
mod ptr;
mod qp;
mod rail;
mod rc;
mod rdmacm;
mod rma;
mod siw;
mod spares;
pub mod sysfs;
mod ud;
mod ud_chain;
mod ud_pool;
mod ud_sends;
mod verbs;
mod window;
mod wire;
mod wr_id;

pub use crate::block::block_size;
pub use crate::choice::{alike_devices, allowed_ports};
pub use crate::cq::Notify;
pub use crate::devices::{Devices, first_pool_buffers};
pub use crate::loopback::NicCopier;
pub use crate::monitor::MemoryMonitor;
pub use crate::pin::Pin;
pub use crate::rail::Rail;
pub use crate::verbs::{Options, Verbs};
