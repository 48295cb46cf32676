//! Zero-copy reads and writes.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use crate::name::Name;
use crate::span::Span;

/// The most reads and writes that the engine has in flight on one connection.
pub const MAX_RMA_OPS: usize = 44;

/// How a peer reaches registered memory. Only the transport can read the rkeys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteBuffer {
    pub addr: u64,
    /// All zero gives no access.
    pub rkeys: [u64; 3],
}

impl RemoteBuffer {
    #[inline]
    pub fn skip(self, count: u64) -> RemoteBuffer {
        RemoteBuffer {
            addr: self.addr.wrapping_add(count),
            ..self
        }
    }
}

bitflags::bitflags! {
    /// What peers may do with a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RemoteAccess: u8 {
        const READ = 1;
        const WRITE = 2;
    }
}

/// A region whose pages the application has promised to keep. One registration serves all transfers inside it.
#[derive(Debug)]
pub struct Extent {
    pub memory: Span<'static>,
    pub backing: Backing,
    /// For the transport that pins memory, which fills it on first use.
    pub registration: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Extent {
    pub fn new(memory: Span<'static>, backing: Backing) -> Extent {
        Extent {
            memory,
            backing,
            registration: OnceLock::new(),
        }
    }
}

/// What is behind an extent's addresses.
#[derive(Debug)]
pub enum Backing {
    Host,
    /// Only a NIC may touch it: through the dmabuf, or else with the help of a peer-memory module.
    Device(Option<Dmabuf>),
}

#[derive(Debug)]
pub struct Dmabuf {
    pub fd: OwnedFd,
    /// Where the extent starts in it.
    pub offset: u64,
}

/// What memory is registered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// A message that the peer will read.
    Rendezvous,
    /// The local side of a write.
    Source,
    /// The local side of a read.
    Sink,
    /// A region for peers to use. Dropping the registration, and then [`await_writes`](crate::Rma::await_writes), must
    /// revoke that.
    Region(RemoteAccess),
    /// As `Region`, for memory that may not be mapped or accessible. Then it fails, or the transfer does.
    Unchecked(RemoteAccess),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RmaKind {
    Read,
    Write,
    /// It finishes only once the target's CPU can see it.
    VisibleWrite,
}

/// One read or write.
#[derive(Clone, Copy)]
pub struct RmaOp<'a> {
    pub kind: RmaKind,
    pub peer: &'a Name,
    pub local: Span<'a>,
    pub remote: RemoteBuffer,
    /// How much of the application's operation follows this part.
    pub remaining: usize,
}

/// What a connection can do with a [`RemoteBuffer`].
#[derive(Clone, Copy, Debug)]
pub struct RmaLimits {
    /// The longest read or write.
    pub max_len: usize,
    /// The longest without a registration.
    pub max_unregistered: usize,
    /// No transfer starts while this many bytes are in flight, since a message may have to wait behind them all.
    pub window: usize,
}
