//! The tcp transport. It imitates verbs: writes into the peer's ring, and reads for rendezvous.
//!
//! `cm` sets connections up, and `conn` has their data path.

mod cm;
mod conn;
mod interface;
mod registry;
mod socket;

use weft_transport::*;

pub use crate::cm::Tcp;
pub use crate::interface::interface;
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
}

/// Only rendezvous reads, which the peer's CPU answers.
impl Rma for Tcp {
    /// The local side of a read needs none.
    type Registration = Option<Registration>;

    unsafe fn register(
        &mut self,
        _: Link,
        memory: Span,
        access: Access,
    ) -> Option<(Self::Registration, RemoteBuffer)> {
        match access {
            Access::Rendezvous => {
                // SAFETY: the caller's promise.
                let (registration, remote) = unsafe { self.conns.registry_mut().register(memory) };
                Some((Some(registration), remote))
            }
            Access::Source | Access::Sink => Some((None, RemoteBuffer::default())),
            Access::Region(_) => None,
        }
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
