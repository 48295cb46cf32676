//! The data path of reliable connections: ring writes, ring updates, and zero-copy reads and writes.

use std::task::Poll;

use verbs_sys::*;
use weft_transport::*;
use zerocopy::little_endian::U64;

use crate::block::{
    RING_LEN, RX_RING_AT, SCRATCH_AT, UPDATES_IN_AT, UPDATES_OUT, UPDATES_OUT_AT, WAKES_IN_AT,
    WAKES_OUT_AT,
};
use crate::deferred::Deferred;
use crate::drain::Drains;
use crate::large_rings::{Holding, Source};
use crate::mr::{OwnMemory, Registration};
use crate::multi_rail::{Lane, Lanes, STRIPE};
use crate::qp::{Qp, RECEIVES, SendWr, WINDOW};
use crate::rail::RailId;
use crate::rma::{MAX_BOUNCED, RmaQueue};
use crate::spares::{Spare, Spares};
use crate::wire::{self, ConnParams, LARGE_RING, RING};
use crate::wr_id::{WorkQueue, WrId};

const EAGER: u32 = 32 << 10;
const BURST: u8 = 8;
/// The longest read or write on a host with one rail.
const MAX_RMA: usize = 1 << 20;
/// A sixth of a millisecond at 200 Gb/s.
const RMA_WINDOW: usize = 4 << 20;

/// An endpoint's connections, from when they have a queue pair.
pub struct Connections {
    spares: &'static Spares,
    pub large_rings: Source,
    pub drains: Drains,
    /// By the index of a [`ConnId`].
    conns: Vec<Option<Conn>>,
    /// Stopped queue pairs that wait for their port to come up: see `dispose`.
    stranded: Vec<Qp>,
    /// For tests: about how many sends pass between injected faults, and how many until the next. 0 for none.
    fault_interval: u32,
    fault_in: u32,
}

impl Connections {
    pub fn new(spares: &'static Spares, large_rings: Source, fault_interval: u32) -> Connections {
        Connections {
            large_rings,
            spares,
            drains: Drains::default(),
            conns: Vec::new(),
            stranded: Vec::new(),
            fault_interval,
            fault_in: fault_interval,
        }
    }

    pub fn get_mut(&mut self, id: ConnId) -> Option<&mut Conn> {
        self.conns.get_mut(id.index())?.as_mut()
    }

    #[inline(always)]
    pub fn write_ring(
        &mut self,
        id: ConnId,
        write: RingWrite,
        deferred: &mut Vec<Deferred>,
    ) -> bool {
        let Some(conn) = self.get_mut(id) else {
            return false;
        };
        let posted = conn.write_ring(write);
        if conn.qp.has_failed() || self.fault_in != 0 {
            self.defer(id, deferred);
        }
        posted
    }

    pub fn wake(&mut self, id: ConnId, deferred: &mut Vec<Deferred>) {
        if let Some(conn) = self.get_mut(id) {
            conn.wake();
            if conn.has_failed() {
                deferred.push(Deferred::Flush(id));
            }
        }
    }

    #[inline]
    pub fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        let conn = self.conns.get(id.index())?.as_ref()?;
        wire::rkey(remote, conn.peer.rail).map(|_| RmaLimits {
            max_len: conn.max_rma,
            max_unregistered: MAX_BOUNCED,
            window: RMA_WINDOW,
        })
    }

    /// # Safety
    /// As for [`weft_transport::Rma::post_rma`].
    #[inline(always)]
    pub unsafe fn post_rma(
        &mut self,
        id: ConnId,
        op: &RmaOp,
        mr: Option<&Registration>,
        deferred: &mut Vec<Deferred>,
    ) -> bool {
        let Some(conn) = self.get_mut(id) else {
            return false;
        };
        // SAFETY: the caller's promise.
        let posted = unsafe { conn.post_rma(op, mr) }.is_some();
        let needs_poll = conn.unflushed || conn.has_failed() || self.fault_in != 0;
        if needs_poll && deferred.last() != Some(&Deferred::Flush(id)) {
            self.defer(id, deferred);
        }
        posted
    }

    /// Has the next poll look at the connection, and counts down to an injected fault.
    #[cold]
    fn defer(&mut self, id: ConnId, deferred: &mut Vec<Deferred>) {
        deferred.push(Deferred::Flush(id));
        if self.fault_in == 1 {
            if let Some(conn) = self.get_mut(id) {
                conn.qp.move_to(IBV_QPS_ERR);
            }
            let jitter = weft_os::monotonic_nanos() as u32 / 1024 % self.fault_interval;
            self.fault_in = 2 + self.fault_interval / 2 + jitter;
        }
        self.fault_in = self.fault_in.saturating_sub(1);
    }

    pub fn flush(&mut self, id: ConnId, events: &mut Vec<Event>) {
        if let Some(conn) = self.get_mut(id) {
            conn.flush_writes();
            if conn.has_failed() {
                events.push(Event::Broken(id));
            }
        }
    }

    /// The connection that posted the work, unless it has been closed since.
    #[inline(always)]
    pub fn owner_of(&mut self, wr_id: WrId) -> Option<&mut Conn> {
        self.get_mut(wr_id.conn())
            .filter(|conn| conn.qp.wr_id().generation == wr_id.generation)
    }

    pub fn insert(&mut self, conn: Conn) -> &mut Conn {
        let index = conn.qp.wr_id().conn().index();
        let len = self.conns.len().max(index + 1);
        self.conns.resize_with(len, || None);
        self.conns[index].insert(conn)
    }

    /// The connection that has told its peer this cookie.
    pub fn find(&mut self, cookie: U64) -> Option<&mut Conn> {
        let mut conns = self.conns.iter_mut().flatten();
        conns.find(|conn| conn.cookie == cookie)
    }

    pub fn rail_of(&self, owner: WrId) -> Option<RailId> {
        Some(self.conns.get(owner.conn().index())?.as_ref()?.qp.rail().id)
    }

    /// The connections that post work on a rail.
    pub fn using(&self, rail: RailId) -> impl Iterator<Item = ConnId> {
        let conns = self.conns.iter().flatten();
        let using =
            conns.filter(move |conn| conn.qp.rail().id == rail || conn.lanes.any_uses(rail));
        using.map(|conn| conn.qp.wr_id().conn())
    }

    /// The lane is dropped if its connection has closed.
    pub fn insert_lane(&mut self, owner: WrId, lane: Lane) {
        if let Some(conn) = self.owner_of(owner) {
            conn.lanes.insert(owner.queue, lane);
        }
    }

    /// It must have no transfers in flight.
    pub fn drop_lane(&mut self, owner: WrId) {
        let lane = self
            .owner_of(owner)
            .and_then(|conn| conn.lanes.take(owner.queue));
        if let Some(qp) = lane.and_then(Lane::into_qp) {
            self.dispose(qp);
        }
    }

    pub fn remove(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id.index()).and_then(Option::take) {
            self.recycle(conn);
        }
    }

    /// Ends a connection, and keeps its queue pair and rings for another if the device allows that.
    pub fn recycle(&mut self, mut conn: Conn) {
        let is_kept = conn.stop(&mut self.drains);
        // The large rings stay in `conn`, and so are dropped last.
        let Conn {
            qp, lanes, block, ..
        } = conn;
        for lane in lanes.into_qps() {
            self.dispose(lane);
        }
        let surplus = match is_kept {
            true => self.spares.put(Spare { qp, block }),
            false => Some(Spare { qp, block }),
        };
        if let Some(spare) = surplus {
            self.dispose(spare.qp);
        }
    }

    pub fn clear(&mut self) {
        self.conns.clear();
    }

    /// Destroys a queue pair, or only stops it if its port is down. On soft-RoCE, destroying it would wait for
    /// packets that cannot leave, and the disconnect message that cannot be sent would break the port's rdma_cm.
    pub fn dispose(&mut self, mut qp: Qp) {
        if qp.rail().is_stalled() && qp.stop() {
            self.stranded.push(qp);
        }
    }

    /// Destroys the stopped queue pairs whose port has come up.
    pub fn free_stranded(&mut self) {
        self.stranded.retain(|qp| qp.rail().is_stalled());
    }
}

/// The ring that this end writes, and its copy at the peer. Empty writes may name a copy that the peer has given up,
/// since neither InfiniBand nor iWARP checks their rkey.
#[derive(Clone, Copy)]
struct TxRing {
    /// It is the block's, or the large ring's.
    memory: Span<'static>,
    lkey: u32,
    remote_addr: u64,
    rkey: u32,
}

impl TxRing {
    /// # Safety
    /// It must not be used once `memory` is dropped.
    unsafe fn new(memory: &OwnMemory, len: usize, remote_addr: u64, rkey: u32) -> TxRing {
        TxRing {
            // SAFETY: the caller's promise.
            memory: unsafe { memory.slice(0, len).detach() },
            lkey: memory.sge(0, 0).lkey,
            remote_addr,
            rkey,
        }
    }

    #[inline(always)]
    fn wr(&self, opcode: ibv_wr_opcode, at: usize, len: usize) -> SendWr {
        SendWr {
            opcode,
            local: ibv_sge {
                addr: self.memory.slice(at, len).addr(),
                length: len as u32,
                lkey: self.lkey,
            },
            remote_addr: self.remote_addr.wrapping_add(at as u64),
            rkey: self.rkey,
            immediate: 0,
            flags: 0,
        }
    }
}

pub struct Conn {
    qp: Qp,
    lanes: Lanes,
    /// The memory comes after the queue pairs, so that it outlives them.
    block: OwnMemory,
    /// By [`Direction`].
    large: [Holding; 2],
    /// A large ring that is no longer written, and the send whose completion frees it.
    retired: Option<(Holding, u16)>,
    tx: TxRing,
    peer: ConnParams,
    cookie: U64,
    /// Ring updates travel as immediate data, and not as sends.
    immediates: bool,
    last_update: RingUpdate,
    /// How many more receives complete before a batch is reposted. 0 before the first are posted.
    repost_in: usize,
    rma: RmaQueue,
    max_rma: usize,
    /// A write that must be visible has not been followed by a read yet.
    unflushed: bool,
    /// One receive is set aside for wake-ups, so the next is sent only when the peer has written a receipt.
    wakes_sent: u64,
    wakes_taken: u64,
    owes_receipt: bool,
    is_asked: bool,
}

impl Conn {
    /// `block` is on the queue pair's rail, which is one of `rail_count`.
    pub fn new(qp: Qp, block: OwnMemory, rail_count: usize) -> Conn {
        let max_rma = if rail_count > 1 { STRIPE } else { MAX_RMA };
        Conn {
            cookie: weft_os::random().unwrap_or(0).into(),
            max_rma: max_rma.min(qp.rail().port_attr.max_msg_sz as usize),
            immediates: qp.rail().immediates,
            qp,
            lanes: Lanes::default(),
            // SAFETY: the connection keeps the block.
            tx: unsafe { TxRing::new(&block, RING_LEN, 0, 0) },
            block,
            large: Default::default(),
            retired: None,
            peer: ConnParams::default(),
            last_update: RingUpdate::default(),
            repost_in: 0,
            rma: RmaQueue::default(),
            unflushed: false,
            wakes_sent: 0,
            wakes_taken: 0,
            owes_receipt: false,
            is_asked: false,
        }
    }

    #[inline(always)]
    fn write_ring(&mut self, RingWrite { at, len, update }: RingWrite) -> bool {
        if !self.qp.has_room() {
            return false;
        }
        self.write_with(at, len, wire::pack_update(update), 0);
        true
    }

    /// Writes part of the ring, and then uses up one of the peer's receives for `word`.
    #[inline(always)]
    fn write_with(&mut self, at: usize, len: usize, word: u32, flags: ibv_send_flags) {
        if self.immediates {
            let wr = SendWr {
                immediate: word,
                flags,
                ..self.tx.wr(IBV_WR_RDMA_WRITE_WITH_IMM, at, len)
            };
            // SAFETY: the ring is registered, and outlives the write.
            unsafe { self.qp.post_send(wr) };
        } else {
            self.write_then_send(at, len, word, flags);
        }
    }

    #[cold]
    #[inline(never)]
    fn write_then_send(&mut self, at: usize, len: usize, word: u32, flags: ibv_send_flags) {
        if len != 0 {
            // SAFETY: the ring is registered, and outlives the write.
            unsafe { self.qp.post_send(self.tx.wr(IBV_WR_RDMA_WRITE, at, len)) };
        }
        let word_at = UPDATES_OUT_AT + 4 * (usize::from(self.qp.wr_id().count) % UPDATES_OUT);
        self.block
            .slice(word_at, 4)
            .fill(word.to_be_bytes()[..].into());
        let wr = SendWr {
            flags,
            ..self.ring_wr(IBV_WR_SEND, word_at, 4)
        };
        // SAFETY: the memory is in the registered block, which outlives the queue pair.
        unsafe { self.qp.post_send(wr) };
    }

    /// Posts an empty write, which the peer's NIC must acknowledge and its CPU never sees.
    pub fn keep_alive(&mut self) {
        self.is_asked = true;
        if self.qp.has_room() {
            self.post_marker();
        }
    }

    /// Whether no send has completed since the last keep-alive.
    pub fn awaits_keep_alive(&self) -> bool {
        self.is_asked
    }

    fn post_marker(&mut self) {
        let marker = SendWr {
            flags: IBV_SEND_SIGNALED,
            ..self.ring_wr(IBV_WR_RDMA_WRITE, 0, 0)
        };
        // SAFETY: it names no memory.
        unsafe { self.qp.post_send(marker) };
    }

    /// Causes a solicited event at the peer, unless it has yet to take the last.
    fn wake(&mut self) {
        if self.qp.has_room() && self.block.slice(WAKES_IN_AT, 8).view().word(0) == self.wakes_sent
        {
            self.wakes_sent += 1;
            self.write_with(0, 0, wire::WAKE, IBV_SEND_SOLICITED);
        }
    }

    #[cold]
    #[inline(never)]
    fn on_wake(&mut self) {
        self.wakes_taken += 1;
        self.owes_receipt = true;
        self.write_receipt();
    }

    /// If the send queue is full, a send completion leads here again.
    fn write_receipt(&mut self) {
        if self.owes_receipt && self.qp.has_last_room() {
            self.owes_receipt = false;
            self.block
                .slice(WAKES_OUT_AT, 8)
                .set_word(0, self.wakes_taken);
            let wr = SendWr {
                local: self.block.sge(WAKES_OUT_AT, 8),
                ..self.ring_wr(IBV_WR_RDMA_WRITE, WAKES_IN_AT - RX_RING_AT, 0)
            };
            // SAFETY: the memory is in the registered block, which outlives the queue pair.
            unsafe { self.qp.post_send(wr) };
        }
    }

    /// A work request between `len` bytes at `at` of the block, and the same offset of the peer's receive ring.
    #[inline(always)]
    fn ring_wr(&self, opcode: ibv_wr_opcode, at: usize, len: usize) -> SendWr {
        SendWr {
            opcode,
            local: self.block.sge(at, len),
            remote_addr: self.peer.ring.get().wrapping_add(at as u64),
            rkey: self.peer.rkey.get(),
            immediate: 0,
            flags: 0,
        }
    }

    /// The ring update in a receive completion, unless that is a wake-up. Its receive is reposted, in a batch, before
    /// the engine sees it.
    #[inline(always)]
    pub fn on_receive(&mut self, completion: &ibv_wc) -> Option<RingUpdate> {
        let slot = usize::from(WrId::of(completion).count);
        let word = if self.immediates {
            // SAFETY: both variants of the union are plain 32-bit numbers.
            u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data })
        } else {
            self.received_word(slot)
        };
        self.repost_in -= 1;
        if self.repost_in == 0 {
            self.repost_in = REPOST;
            self.post_receives((slot + 1).saturating_sub(REPOST));
        }
        if word >= wire::WAKE {
            self.on_wake();
            return None;
        }
        let update = wire::unpack_update(word, self.last_update);
        self.last_update = update;
        Some(update)
    }

    #[cold]
    #[inline(never)]
    fn received_word(&self, slot: usize) -> u32 {
        let mut word = [0; 4];
        Span::from(&mut word[..]).fill(self.block.slice(UPDATES_IN_AT + 4 * slot, 4).view());
        u32::from_be_bytes(word)
    }

    #[inline(never)]
    #[cold]
    fn post_receives(&mut self, first: usize) {
        let words = (!self.immediates).then(|| self.block.sge(UPDATES_IN_AT, 4 * RECEIVES));
        // SAFETY: the words are in the registered block, which outlives the queue pair.
        unsafe { self.qp.post_receives(first, words) }
    }

    /// `None` if it must be tried again after a poll.
    ///
    /// # Safety
    /// As for [`weft_transport::Rma::post_rma`].
    #[inline(always)]
    unsafe fn post_rma(&mut self, op: &RmaOp, registration: Option<&Registration>) -> Option<()> {
        let (len, is_read) = (op.local.len(), op.kind == RmaKind::Read);
        // Beside lanes, what follows a write may go through another NIC, and so could overtake it.
        let is_visible = op.kind == RmaKind::VisibleWrite || !is_read && self.lanes.exist();
        let queue = if len >= STRIPE && registration.is_some() {
            self.lanes.choose(op.remaining)?
        } else {
            WorkQueue::SEND
        };
        let lane = self
            .lanes
            .up(queue)
            .map(|lane| (&mut lane.qp, lane.peer.rail));
        let (qp, peer_rail) = lane.unwrap_or((&mut self.qp, self.peer.rail));
        let rkey = wire::rkey(&op.remote, peer_rail).filter(|_| qp.has_room())?;
        let local = if registration.is_some() || !is_read && len <= qp.max_inline() {
            self.rma.push(queue, len);
            ibv_sge {
                addr: op.local.addr(),
                length: len as u32,
                lkey: registration.map_or(0, |memory| memory.lkey(qp.rail().id)),
            }
        } else {
            // SAFETY: the caller's promise.
            unsafe { self.rma.push_bounced(op, &self.block) }?
        };
        qp.count_rma();
        let needs_flush = if queue == WorkQueue::SEND {
            self.unflushed = !is_read && (self.unflushed || is_visible);
            self.unflushed
        } else {
            !is_read
        };
        if !needs_flush {
            qp.finish_rma_with_next();
        }
        let wr = SendWr {
            opcode: match op.kind {
                RmaKind::Read => IBV_WR_RDMA_READ,
                _ => IBV_WR_RDMA_WRITE,
            },
            local,
            remote_addr: op.remote.addr,
            rkey,
            immediate: 0,
            flags: IBV_SEND_SIGNALED,
        };
        // SAFETY: the memory is inline, in the block, or the caller's until the operation is reported.
        unsafe { qp.post_send(wr) };
        if needs_flush && let Some(lane) = self.lanes.up(queue) {
            lane.flush();
        }
        if len == STRIPE {
            self.lanes.on_stripe_posted(queue);
        }
        Some(())
    }

    /// Posts a read, which the peer's NIC answers only after earlier writes have reached memory.
    fn flush_writes(&mut self) {
        if std::mem::take(&mut self.unflushed) {
            self.qp.finish_rma_with_next();
            let wr = SendWr {
                local: self.block.sge(SCRATCH_AT, 1),
                flags: IBV_SEND_SIGNALED,
                ..self.ring_wr(IBV_WR_RDMA_READ, 0, 0)
            };
            // SAFETY: the memory is in the registered block, which outlives the queue pair.
            unsafe { self.qp.post_send(wr) };
        }
    }

    /// Reports the reads and writes that a send completion finishes, or that the connection is broken.
    pub fn on_send_or_error(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let wr_id = WrId::of(completion);
        let (id, status) = (wr_id.conn(), completion.status);
        if status != IBV_WC_SUCCESS {
            log::debug!("work on {id:?} ended with status {status}");
            if status == IBV_WC_MW_BIND_ERR {
                self.qp.rail().give_up_windows();
            }
            self.qp.on_error();
            return events.push(Event::Broken(id));
        }
        self.is_asked = false;
        let lane = self.lanes.up(wr_id.queue);
        let qp = lane.map_or(&mut self.qp, |lane| &mut lane.qp);
        let finished = qp.reap(completion);
        self.write_receipt();
        self.retired
            .take_if(|(_, count)| self.qp.has_reaped(*count));
        self.rma.finish(wr_id.queue, finished, |len| {
            if len == STRIPE {
                self.lanes.on_stripe_done(wr_id.queue);
            }
        });
        while self.rma.pop_done(&self.block) {
            events.push(Event::RmaDone(id));
        }
    }

    fn has_failed(&self) -> bool {
        self.qp.has_failed() || self.lanes.any_has_failed()
    }

    /// Takes the peer's parameters and posts the receives. The active side writes first, so it may do this late.
    pub fn start(&mut self, peer: ConnParams) {
        // The block may have served another connection.
        self.block.slice(WAKES_IN_AT, 8).set_word(0, 0);
        self.peer = peer;
        self.use_own_tx_ring();
        self.immediates &= peer.immediates != 0;
        self.repost_in = REPOST;
        for first in (0..RECEIVES).step_by(REPOST) {
            self.post_receives(first);
        }
    }

    /// Ends its work without a packet. Returns false if it must be destroyed: that alone frees a transfer's memory at
    /// once, and shuts out a peer that has not finished writing.
    fn stop(&mut self, drains: &mut Drains) -> bool {
        let has_large =
            self.large.iter().any(|ring| ring.memory().is_some()) || self.retired.is_some();
        if !self.qp.is_reusable() || !self.rma.is_empty() || has_large {
            return false;
        }
        if self.repost_in == 0 {
            return true;
        }
        if !self.last_update.flags.contains(UpdateFlags::CLOSING) || !self.qp.move_to(IBV_QPS_ERR) {
            return false;
        }
        self.post_marker();
        drains.begin(
            self.qp.life(),
            self.qp.wr_id(),
            RECEIVES - REPOST + self.repost_in,
        );
        !self.qp.has_failed()
    }

    /// Once the queue pair is connected, and before the peer can write.
    pub fn bind_window(&mut self) {
        // SAFETY: the block outlives the queue pair, here and in a spare.
        unsafe { self.qp.bind_window(&self.block, RX_RING_AT) };
    }

    pub fn rings(&self) -> Rings {
        let ring = |at| self.block.slice(at, RING_LEN).into();
        Rings {
            tx: ring(0),
            rx: ring(RX_RING_AT),
            size: RING as u32,
            rx_size: RING as u32,
            least_size: RING as u32,
            window: WINDOW as u8,
            burst: BURST,
            eager: EAGER,
        }
    }

    /// What the peer must be told.
    pub fn params(&self) -> ConnParams {
        ConnParams {
            ring: self.block.slice(RX_RING_AT, 0).addr().into(),
            rkey: self.qp.window_rkey().unwrap_or(self.block.rkey()).into(),
            cookie: self.cookie,
            rail: self.qp.rail().id.0,
            immediates: self.immediates.into(),
        }
    }

    pub fn peer_params(&self) -> ConnParams {
        self.peer
    }

    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    pub fn qp_mut(&mut self) -> &mut Qp {
        &mut self.qp
    }

    pub fn lanes_mut(&mut self) -> &mut Lanes {
        &mut self.lanes
    }
}

/// See [`Resize`].
impl Conn {
    pub fn reserve_ring(
        &mut self,
        source: &Source,
        which: Direction,
        chores: &mut Vec<Chore>,
    ) -> Poll<Option<RingPlace>> {
        let place = |memory: &OwnMemory| RingPlace {
            size: LARGE_RING as u32,
            remote: wire::remote_buffer(memory.slice(0, 0).addr(), [memory.rkey()].into_iter()),
        };
        if which == Direction::Tx && self.retired.is_some() {
            return Poll::Ready(None);
        }
        let memory = self.large[which as usize].reserve(source, self.qp.rail(), which, chores);
        memory.map(|memory| memory.map(place))
    }

    pub fn move_ring(&mut self, which: Direction, to: RingPlace) -> Option<Loan> {
        let large = &mut self.large[which as usize];
        if to.size as usize == LARGE_RING {
            let (memory, len) = (large.memory()?, LARGE_RING + RING_SLACK);
            if which == Direction::Tx {
                // With no rkey the first write breaks the connection.
                let rkey = wire::rkey(&to.remote, 0).unwrap_or(0);
                // SAFETY: the ring is given up only below, which replaces this.
                self.tx = unsafe { TxRing::new(memory, len, to.remote.addr, rkey) };
            }
            return Some(memory.slice(0, len).into());
        } else if to.size as usize != RING {
            return None;
        }
        let large = std::mem::take(large);
        if which == Direction::Rx {
            return Some(self.rings().rx);
        }
        self.use_own_tx_ring();
        // A send queue with no room has signalled sends to come.
        let last = self.qp.wr_id().count;
        if self.qp.has_room() {
            self.post_marker();
        }
        self.retired = Some((large, last));
        Some(self.rings().tx)
    }

    pub fn release_ring(&mut self) {
        if self.tx.memory.len() == RING_LEN {
            self.large[Direction::Tx as usize] = Holding::None;
        }
    }

    fn use_own_tx_ring(&mut self) {
        // SAFETY: the connection keeps the block.
        self.tx = unsafe {
            TxRing::new(
                &self.block,
                RING_LEN,
                self.peer.ring.get(),
                self.peer.rkey.get(),
            )
        };
    }
}
