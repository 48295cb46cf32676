//! The shm transport: rings in a memfd, set up over a Unix socket that also reports the peer's death.
//!
//! `cm` sets connections up, and `conn` has their data path.

mod cm;
mod conn;
mod layout;
mod signal;
mod socket;

// `signal` takes its atomics from here, so that the loom test can give it others.
use std::sync::{Arc, atomic};
use std::task::Poll;

use weft_transport::*;

pub use crate::cm::Shm;
pub use crate::socket::host_id;

// SAFETY: shm has no datagrams.
unsafe impl WriteRing for Shm {
    #[inline(always)]
    fn write_ring(&mut self, id: ConnId, write: RingWrite) -> bool {
        self.conns.write_ring(id, write.update)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) {
        self.conns.poll(events);
    }

    fn wake(&mut self, id: ConnId, _: &Name) -> bool {
        self.conns.wake(id);
        true
    }
}

/// Only rendezvous reads, by cross-memory attach, which needs no registration.
impl Rma for Shm {
    type Registration = RemoteBuffer;

    unsafe fn register(
        &mut self,
        _: Link,
        memory: Span,
        access: Access,
        _: Option<&Arc<Extent>>,
    ) -> Option<RemoteBuffer> {
        (!matches!(access, Access::Region(_))).then(|| conn::remote_buffer(memory))
    }

    fn poll_registration(&mut self, remote: &mut RemoteBuffer) -> Poll<Option<RemoteBuffer>> {
        Poll::Ready(Some(*remote))
    }

    fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        self.conns.rma_limits(id, remote)
    }

    unsafe fn post_rma(&mut self, id: ConnId, op: RmaOp, _: Option<&RemoteBuffer>) -> bool {
        self.conns.read(id, op)
    }
}
