//! The data path: polling, ring writes, zero-copy transfers and datagrams.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::task::Poll;

use verbs_sys::{IBV_WC_SUCCESS, ibv_wc};
use weft_transport::*;

use super::state::Verbs;
use crate::cq::BATCH;
use crate::deferred::Deferred;
use crate::handshake::{MAGIC, Message};
use crate::multi_rail::STRIPE;
use crate::paths::Path;
use crate::pin::Pin;
use crate::ud::Sent;
use crate::ud_pool::mtu_bytes;
use crate::wr_id::{WorkQueue, WrId};

impl Verbs {
    #[inline]
    pub(super) fn path(&self, to: &Name, by: Route) -> Option<Path> {
        self.setup.paths.find(to.ports().nth(by.rail.into())?, None)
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
            let Some(cq) = self.setup.cqs.get(rail) else {
                return;
            };
            batch = cq.poll(&mut room);
        }
    }

    #[inline(always)]
    fn on_completion(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let wr_id = WrId::of(completion);
        if wr_id.queue == WorkQueue::RECEIVE
            && completion.status == IBV_WC_SUCCESS
            && let Some(conn) = self.setup.conns.owner_of(wr_id)
        {
            if let Some(update) = conn.on_receive(completion) {
                events.push(Event::RingUpdate(wr_id.conn(), update));
            }
        } else {
            self.on_other_completion(completion, events);
        }
    }

    #[cold]
    #[inline(never)]
    fn on_other_completion(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let wr_id = WrId::of(completion);
        if wr_id.queue == WorkQueue::UD_SEND {
            self.uds[wr_id.rail().index()].on_send(completion);
        } else if wr_id.queue == WorkQueue::UD_RECEIVE {
            self.on_datagram(completion, events);
        } else if let Some(conn) = self.setup.conns.owner_of(wr_id) {
            conn.on_send_or_error(completion, events);
        } else {
            for chore in self.setup.conns.drains.on_completion(wr_id) {
                self.setup.chores.push(chore);
                events.push(Event::Chores);
            }
        }
    }

    fn on_datagram(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let rail = WrId::of(completion).rail();
        let bytes = self.uds[rail.index()].on_receive(completion, &mut self.deferred);
        if bytes.is_empty() {
            return;
        }
        let is_handshake =
            bytes.len() >= size_of::<Message>() && bytes.view().word(0).to_le_bytes()[0] == MAGIC;
        match is_handshake
            .then(|| Message::parse(&bytes.view().to_vec()))
            .flatten()
        {
            // The owner asks for connection events after any chore.
            Some(message) => {
                self.datagram_cm.on_message(rail, message);
                if self.setup.chores.is_empty() {
                    self.setup.chores.push(Box::new(|| ()));
                }
                events.push(Event::Chores);
            }
            None => events.push(Event::Datagram(bytes.into())),
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn run_deferred(&mut self, events: &mut Vec<Event>) {
        while let Some(deferred) = self.deferred.pop() {
            match deferred {
                Deferred::Flush(id) => self.setup.conns.flush(id, events),
                Deferred::Repost(rail) => self.uds[rail.index()].repost(),
                // What this defers must wait, as the engine has yet to read the datagrams that it finds.
                Deferred::Reset => return self.reset_uds(events),
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn reset_uds(&mut self, events: &mut Vec<Event>) {
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        for rail in 0..self.uds.len() {
            while self.uds[rail].is_reset_due() {
                let batch = self.setup.cqs[rail].poll(&mut room);
                for completion in batch {
                    self.on_completion(completion, events);
                }
                if batch.len() < BATCH {
                    self.uds[rail].reset();
                }
            }
        }
    }

    #[inline(never)]
    fn connect_lanes(&mut self, id: ConnId, to: &Name) {
        if !self
            .setup
            .conns
            .get_mut(id)
            .is_some_and(|conn| conn.lanes_mut().take_turn())
        {
            return;
        }
        match &self.rdma_cm {
            Some(rdma_cm) if self.uds.is_empty() => rdma_cm.connect_lanes(&mut self.setup, id, to),
            _ => self.datagram_cm.connect_lanes(&mut self.setup, id, to),
        }
    }
}

// SAFETY: a datagram's buffer goes back to the device only at the start of a later poll.
unsafe impl WriteRing for Verbs {
    #[inline(always)]
    fn write_ring(&mut self, id: ConnId, write: RingWrite) -> bool {
        self.setup.conns.write_ring(id, write, &mut self.deferred)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) {
        if !self.deferred.is_empty() {
            self.run_deferred(events);
        }
        let mut room = [const { MaybeUninit::uninit() }; BATCH];
        let [cq] = &self.setup.cqs[..] else {
            return self.poll_all(self.setup.cqs[0].poll(&mut room), events);
        };
        match cq.poll(&mut room) {
            [] => {}
            [only] => self.on_completion(only, events),
            batch => self.poll_all(batch, events),
        }
    }

    fn wake(&mut self, id: ConnId, _: &Name) -> bool {
        self.setup.conns.wake(id, &mut self.deferred);
        true
    }
}

// SAFETY: a connection keeps a large ring until it moves out of it, and its block for good.
unsafe impl Resize for Verbs {
    fn reserve_ring(&mut self, id: ConnId, which: Direction) -> Poll<Option<RingPlace>> {
        let (source, setup) = (self.setup.conns.large_rings, &mut self.setup);
        let conn = setup.conns.get_mut(id);
        conn.map_or(Poll::Ready(None), |conn| {
            conn.reserve_ring(&source, which, &mut setup.chores)
        })
    }

    fn move_ring(&mut self, id: ConnId, which: Direction, to: RingPlace) -> Option<Loan> {
        self.setup.conns.get_mut(id)?.move_ring(which, to)
    }

    fn release_ring(&mut self, id: ConnId) {
        if let Some(conn) = self.setup.conns.get_mut(id) {
            conn.release_ring();
        }
    }

    fn pool(&self, _: ConnId) -> Pool {
        match self.setup.conns.large_rings.has_room() {
            true => Pool::HasRoom,
            false => Pool::Full,
        }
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
        Some(unsafe {
            self.pinner
                .begin(memory, access, extent, &mut self.setup.chores)
        })
    }

    fn poll_registration(&mut self, pin: &mut Pin) -> Poll<Option<RemoteBuffer>> {
        self.pinner.poll(pin)
    }

    fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        self.setup.conns.rma_limits(id, remote)
    }

    #[inline(always)]
    unsafe fn post_rma(
        &mut self,
        id: ConnId,
        mut op: RmaOp,
        mr: Option<&Self::Registration>,
    ) -> bool {
        if op.remaining >= STRIPE && self.setup.cqs.len() > 1 && !self.setup.paths.has_home() {
            self.connect_lanes(id, op.peer);
        }
        // On iWARP a write's completion only says that its source is free.
        if op.kind == RmaKind::Write && self.setup.devices.is_iwarp() {
            op.kind = RmaKind::VisibleWrite;
        }
        let mr = mr.and_then(Pin::registration);
        // SAFETY: the caller's promise.
        unsafe { self.setup.conns.post_rma(id, &op, mr, &mut self.deferred) }
    }
}

impl Datagrams for Verbs {
    type Path = Path;

    fn datagram_path(&self, to: &Name, by: Route) -> Option<(Path, usize)> {
        let mtu = Some(self.datagram_mtu.min(to.datagram_mtu())).filter(|mtu| *mtu != 0)?;
        let path = self.path(to, by)?;
        self.uds[path.rail.index()]
            .may_reach(&path)
            .then(|| (path, mtu_bytes(mtu.into())))
    }

    #[inline]
    fn paths_version(&self) -> u32 {
        self.setup.paths.version()
    }

    #[inline(always)]
    fn send_datagram(&mut self, path: &Path, head: &[u8], body: View, arrival: Arrival) -> bool {
        let (ud, setup) = (&mut self.uds[path.rail.index()], &mut self.setup);
        let sent = ud.send(
            path,
            &setup.paths,
            [head.into(), body],
            arrival,
            &mut setup.chores,
        );
        if sent == Sent::Unreachable {
            setup.paths.outdate();
        }
        sent == Sent::Yes
    }

    #[inline(always)]
    fn post_datagrams(&mut self, path: &Path) {
        self.uds[path.rail.index()].post_held();
    }
}
