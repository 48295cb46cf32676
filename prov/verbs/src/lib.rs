//! The verbs transport: rings written by RDMA, zero-copy reads and writes, and datagrams.
//!
//! `rc` has the data path of connections, `ud` that of datagrams, and `cm` the set-up. [`Verbs`]
//! passes each call and each completion to one of them. [`Devices`] is what a process's endpoints share.

mod block;
mod build;
mod cm;
mod cq;
mod deferred;
mod devices;
mod fork;
mod monitor;
mod mr;
mod mr_cache;
mod multi_rail;
mod pages;
mod pin;
mod ptr;
mod qp;
mod rail;
mod rc;
mod rdmacm;
mod rma;
pub mod sysfs;
mod ud;
mod ud_pool;
mod wire;
mod wr_id;

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Poll;

use verbs_sys::{IBV_WC_SUCCESS, ibv_wc};
use weft_transport::*;

pub use crate::block::block_size;
use crate::cm::Cm;
pub use crate::cq::Notify;
use crate::cq::{BATCH, CompletionQueue};
use crate::deferred::Deferred;
pub use crate::devices::{Devices, allowed_ports};
pub use crate::monitor::MemoryMonitor;
use crate::multi_rail::STRIPE;
pub use crate::pin::Pin;
use crate::pin::Pinner;
pub use crate::rail::Rail;
use crate::rc::Connections;
use crate::ud::Ud;
use crate::wr_id::{WorkQueue, WrId};

/// One endpoint's verbs transport.
pub struct Verbs {
    conns: Connections,
    ud: Option<Ud>,
    deferred: Vec<Deferred>,
    /// One for each rail.
    cqs: Vec<Arc<CompletionQueue>>,
    cm: Cm,
    devices: &'static Devices,
    chores: Vec<Chore>,
    pinner: Pinner,
}

impl Verbs {
    /// Listens on every rail at `name`'s port, or at a free one if that is 0, and adds itself to `name`.
    /// The completion queues have room for `slots` connections.
    pub fn open(
        devices: &'static Devices,
        name: &mut Name,
        slots: usize,
        traffic_class: Option<u8>,
    ) -> io::Result<Verbs> {
        let open_cq = |rail| CompletionQueue::new(rail, qp::cq_entries(slots)).map(Arc::new);
        let cqs = devices.rails().iter().map(open_cq);
        let cqs = cqs.collect::<io::Result<Vec<_>>>()?;
        let cm = Cm::listen(devices, cqs.clone(), name, traffic_class)?;
        name.add_link(Link::Verbs);
        let ud = Ud::open(devices, &cqs[0]);
        if let Some(ud) = &ud {
            ud.add_to(name);
        }
        Ok(Verbs {
            conns: Connections::new(devices.settings().fault_interval),
            ud,
            deferred: Vec::new(),
            cqs,
            cm,
            devices,
            chores: Vec::new(),
            pinner: Pinner::new(devices),
        })
    }

    /// Readable when `poll_cm` has something, and after `arm` when `poll` has.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let cqs = self.cqs.iter().map(|cq| cq.descriptor());
        cqs.chain([self.cm.descriptor()])
    }

    /// Makes the next such completion signal the descriptors. Poll once more afterwards.
    pub fn arm(&mut self, notify: Notify) {
        for cq in &self.cqs {
            cq.arm(notify);
        }
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty()
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        std::mem::take(&mut self.chores)
    }

    /// Whether a chore has left something for `poll_cm`, of which no descriptor tells.
    pub fn has_built(&self) -> bool {
        self.cm.has_built()
    }

    /// Goes on from the first queue's batch. A poll with no events must mean that every queue is empty.
    #[cold]
    #[inline(never)]
    fn poll_all(&mut self, first: &[ibv_wc], events: &mut Vec<Event>) {
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let mut batch = first;
        let mut rail = 0;
        loop {
            for completion in batch {
                self.on_completion(completion, events);
            }
            rail += usize::from(batch.len() < BATCH || !events.is_empty());
            let Some(cq) = self.cqs.get(rail) else {
                return;
            };
            batch = cq.poll(&mut room);
        }
    }

    #[inline(always)]
    fn on_completion(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let wr_id = WrId::of(completion);
        if wr_id.queue != WorkQueue::RECEIVE || completion.status != IBV_WC_SUCCESS {
            self.on_other_completion(completion, events);
        } else if let Some(conn) = self.conns.owner_of(wr_id)
            && let Some(update) = conn.on_receive(completion)
        {
            events.push(Event::RingUpdate(wr_id.conn(), update));
        }
    }

    #[cold]
    #[inline(never)]
    fn on_other_completion(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let wr_id = WrId::of(completion);
        if wr_id.queue.is_ud() {
            if let Some(ud) = &mut self.ud {
                ud.on_completion(completion, events, &mut self.deferred);
            }
        } else if let Some(conn) = self.conns.owner_of(wr_id) {
            conn.on_send_or_error(completion, events);
        }
    }

    #[cold]
    #[inline(never)]
    fn run_deferred(&mut self, events: &mut Vec<Event>) {
        while let Some(deferred) = self.deferred.pop() {
            match (deferred, &self.ud) {
                (Deferred::Flush(id), _) => self.conns.flush(id, events),
                (Deferred::Repost(id), Some(ud)) => ud.repost(id),
                (Deferred::Repost(_), None) => {}
            }
        }
    }
}

// SAFETY: a connection owns the block that has its rings, and only `close` removes it.
unsafe impl Connect for Verbs {
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        self.cm.routes(to)
    }

    fn connect(
        &mut self,
        id: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        self.cm.connect(id, to, by, data)
    }

    fn accept(
        &mut self,
        id: ConnId,
        from: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        self.cm
            .accept(id, from, data, &mut self.chores)
            .map(|()| None)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        self.cm.reject(request, data);
    }

    fn close(&mut self, id: ConnId) {
        self.cm.abort(id);
        self.conns.remove(id);
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        self.cm.poll(&mut self.conns, &mut self.chores)
    }

    fn keep_alive(&mut self, id: ConnId) {
        self.conns.keep_alive(id);
    }
}

// SAFETY: a datagram's buffer goes back to the device only at the start of the next poll.
unsafe impl WriteRing for Verbs {
    #[inline(always)]
    fn write_ring(&mut self, id: ConnId, write: RingWrite) -> bool {
        self.conns.write_ring(id, write, &mut self.deferred)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) {
        if !self.deferred.is_empty() {
            self.run_deferred(events);
        }
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let [cq] = &self.cqs[..] else {
            return self.poll_all(self.cqs[0].poll(&mut room), events);
        };
        match cq.poll(&mut room) {
            [] => {}
            [only] => self.on_completion(only, events),
            batch => self.poll_all(batch, events),
        }
    }

    fn wake(&mut self, id: ConnId, _: &Name) -> bool {
        self.conns.wake(id, &mut self.deferred);
        true
    }
}

impl Rma for Verbs {
    type Registration = Pin;

    unsafe fn register(
        &mut self,
        _: Link,
        memory: Span,
        access: Access,
        extent: Option<&Arc<Extent>>,
    ) -> Option<Pin> {
        // SAFETY: the caller's promise.
        Some(unsafe { self.pinner.begin(memory, access, extent, &mut self.chores) })
    }

    fn poll_registration(&mut self, pin: &mut Pin) -> Poll<Option<RemoteBuffer>> {
        self.pinner.poll(pin)
    }

    fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        self.conns.rma_limits(id, remote)
    }

    #[inline(always)]
    unsafe fn post_rma(
        &mut self,
        id: ConnId,
        mut op: RmaOp,
        mr: Option<&Self::Registration>,
    ) -> bool {
        if op.remaining >= STRIPE && self.cqs.len() > 1 {
            self.cm.connect_lanes(&mut self.conns, id, op.peer);
        }
        // On iWARP a write's completion only says that its source is free.
        if op.kind == RmaKind::Write && self.devices.is_iwarp() {
            op.kind = RmaKind::VisibleWrite;
        }
        let mr = mr.and_then(Pin::registration);
        // SAFETY: the caller's promise.
        unsafe { self.conns.post_rma(id, &op, mr, &mut self.deferred) }
    }
}

impl Datagrams for Verbs {
    fn max_datagram(&self, to: &Name) -> Option<usize> {
        self.ud.as_ref()?.max_len(to)
    }

    fn send_datagram(&mut self, to: &Name, head: &[u8], body: View, arrival: Arrival) -> bool {
        let ud = self.ud.as_mut();
        ud.is_some_and(|ud| ud.send(to, head, body, arrival, &mut self.chores))
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.conns.clear();
        // The other endpoints need the buffers that our completions still hold.
        if let Some(ud) = &self.ud {
            ud.stop();
            for _ in 0..64 {
                self.poll(&mut Vec::new());
            }
            self.run_deferred(&mut Vec::new());
        }
    }
}
