//! The tcp transport. It imitates verbs: writes into the peer's ring, and reads for rendezvous.
//!
//! `cm` sets connections up, and `conn` has their data path.

mod bell;
mod cm;
mod conn;
mod interface;
mod ports;
mod registry;
mod socket;

use std::sync::Arc;
use std::task::Poll;

use weft_transport::*;

pub use crate::cm::{Inquiry, Role, Tcp};
pub use crate::interface::interface;
pub use crate::ports::Ports;
pub use crate::registry::Registration;

// SAFETY: tcp has no datagrams.
unsafe impl WriteRing for Tcp {
    #[inline]
    fn write_ring(&mut self, id: ConnId, write: RingWrite) -> bool {
        self.conns
            .write_ring(id, write.at, write.len, write.update.pack());
        true
    }

    #[inline]
    fn poll(&mut self, events: &mut Vec<Event>) {
        if self.is_in_use() {
            self.conns.poll(events);
        }
    }

    fn wake(&mut self, id: ConnId, peer: &Name) -> bool {
        self.conns.wake(id, peer.place().ip())
    }
}

// SAFETY: it lends nothing.
unsafe impl Resize for Tcp {}

/// Only rendezvous reads, which the peer's CPU answers.
impl Rma for Tcp {
    type Registration = Registration;

    unsafe fn register(
        &mut self,
        _: Link,
        memory: Span,
        access: Access,
        _: Option<&Arc<Extent>>,
    ) -> Option<Registration> {
        // SAFETY: the caller's promise.
        (access == Access::Rendezvous)
            .then(|| unsafe { self.conns.registry_mut().register(memory) })
    }

    fn poll_registration(&mut self, registration: &mut Registration) -> Poll<Option<RemoteBuffer>> {
        Poll::Ready(Some(registration.remote))
    }

    fn rma_limits(&self, _: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        registry::limits(remote)
    }

    unsafe fn post_rma(&mut self, id: ConnId, op: RmaOp, _: Option<&Self::Registration>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.conns.read(id, op.local, &op.remote) };
        true
    }
}
