//! The data path of a reliable connection: ring writes, ring updates, and zero-copy reads and writes.

use std::task::Poll;

use verbs_sys::*;
use weft_transport::*;
use zerocopy::little_endian::U64;

use crate::block::{
    RING_LEN, RX_RING_AT, SCRATCH_AT, UPDATES_IN_AT, UPDATES_OUT, UPDATES_OUT_AT, WAKES_IN_AT,
    WAKES_OUT_AT,
};
use crate::drain::Drains;
use crate::large_rings::{Holding, Source};
use crate::mr::{OwnMemory, Registration};
use crate::multi_rail::{Lanes, STRIPE};
use crate::qp::{Qp, RECEIVES, SendWr, WINDOW};
use crate::rail::RailId;
use crate::rma::{MAX_BOUNCED, RmaQueue};
use crate::spares::Spare;
use crate::wire::{self, ConnParams, LARGE_RING, RING};
use crate::wr_id::{WorkQueue, WrId};

const EAGER: u32 = 32 << 10;
const BURST: u8 = 8;
/// The longest read or write on a host with one rail.
const MAX_RMA: usize = 1 << 20;
/// A sixth of a millisecond at 200 Gb/s.
const RMA_WINDOW: usize = 4 << 20;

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
    pub fn write_ring(&mut self, RingWrite { at, len, update }: RingWrite) -> bool {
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
    pub fn wake(&mut self) {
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

    #[inline]
    pub fn rma_limits(&self, remote: &RemoteBuffer) -> Option<RmaLimits> {
        wire::rkey(remote, self.peer.rail).map(|_| RmaLimits {
            max_len: self.max_rma,
            max_unregistered: MAX_BOUNCED,
            window: RMA_WINDOW,
        })
    }

    /// `None` if it must be tried again after a poll.
    ///
    /// # Safety
    /// As for [`weft_transport::Rma::post_rma`].
    #[inline(always)]
    pub unsafe fn post_rma(
        &mut self,
        op: &RmaOp,
        registration: Option<&Registration>,
    ) -> Option<()> {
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

    pub fn is_unflushed(&self) -> bool {
        self.unflushed
    }

    /// Posts a read, which the peer's NIC answers only after earlier writes have reached memory.
    pub fn flush_writes(&mut self) {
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

    pub fn has_failed(&self) -> bool {
        self.qp.has_failed() || self.lanes.any_has_failed()
    }

    /// Whether it posts work on the rail.
    pub fn uses(&self, rail: RailId) -> bool {
        self.qp.rail().id == rail || self.lanes.any_uses(rail)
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
    pub fn stop(&mut self, drains: &mut Drains) -> bool {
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

    /// The large rings must be dropped after the queue pair.
    pub fn into_parts(self) -> (Spare, Lanes, impl Sized) {
        let (qp, block) = (self.qp, self.block);
        (Spare { qp, block }, self.lanes, (self.large, self.retired))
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
