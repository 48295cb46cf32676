//! The shm transport: rings in a memfd, set up over a Unix socket that also reports the peer's death.
//!
//! `cm` sets connections up, `conn` has their data path, and `copies` has their zero-copy transfers.

mod cm;
mod cma;
mod conn;
mod copies;
mod layout;
mod offer;
mod ring_pool;
mod signal;
mod socket;

// `signal` takes its atomics from here, so that the loom test can give it others.
use std::sync::{Arc, atomic};
use std::task::Poll;

use weft_transport::*;

pub use crate::cm::Shm;
pub use crate::cma::Registration;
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

// SAFETY: a connection's mapping has both rings at their largest.
unsafe impl Resize for Shm {
    fn reserve_ring(&mut self, id: ConnId, which: Direction) -> Poll<Option<RingPlace>> {
        let size = self.conns.reserve_ring(id, which);
        Poll::Ready(size.map(|size| RingPlace {
            size: size as u32,
            ..RingPlace::default()
        }))
    }

    fn move_ring(&mut self, id: ConnId, which: Direction, to: RingPlace) -> Option<Loan> {
        self.conns.move_ring(id, which, to.size as usize)
    }

    fn release_ring(&mut self, id: ConnId) {
        self.conns.release_ring(id);
    }

    fn pool(&self, _: ConnId) -> Pool {
        self.conns.pool()
    }
}

/// By cross-memory attach, which pins nothing.
impl Rma for Shm {
    type Registration = Registration;

    unsafe fn register(
        &mut self,
        _: Link,
        memory: Span,
        access: Access,
        _: Option<&Arc<Extent>>,
    ) -> Option<Registration> {
        match access {
            Access::Rendezvous => Some(Registration::of_message(memory)),
            Access::Region(_) | Access::Unchecked(_) => Registration::of_region(memory),
            Access::Source | Access::Sink => None,
        }
    }

    fn poll_registration(&mut self, registration: &mut Registration) -> Poll<Option<RemoteBuffer>> {
        Poll::Ready(Some(registration.remote))
    }

    fn await_writes(&mut self) {
        self.conns.await_writes();
    }

    fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        self.conns.rma_limits(id, remote)
    }

    unsafe fn post_rma(&mut self, id: ConnId, op: RmaOp, _: Option<&Registration>) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.conns.copy(id, op) }
    }
}
