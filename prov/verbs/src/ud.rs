//! An endpoint's datagram queue pair on one rail.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::time::Duration;

use verbs_sys::*;
use weft_transport::{Arrival, Chore, Fabric, Instant, REPOST, Span, View};

use crate::ah::AddressHandles;
use crate::clock::now;
use crate::cq::CompletionQueue;
use crate::deferred::Deferred;
use crate::incidents::Flags;
use crate::mr::{Charge, Registrar};
use crate::paths::{Path, Paths};
use crate::ptr::Owned;
use crate::qp::{self, PostRecv, PostSend};
use crate::rail::Rail;
use crate::ud_chain::{Chain, Refused};
use crate::ud_pool::{BufferId, GRH, MAX_SENDS, Pool};
use crate::ud_sends::{Sends, Signal};
use crate::wr_id::{WorkQueue, WrId};

const QKEY: u32 = 0x7765_6674;
/// An SRD send to a peer that has no receive posted would otherwise keep its buffer for ever.
const SRD_RNR_RETRIES: u8 = 3;
/// What is asked of the device, in turn. The second still holds a header and a frame with 24 bytes.
const INLINE_SIZES: [u32; 3] = [128, 96, 0];
/// How long a failed queue pair may take to stop. An event tells of that only with a shared receive queue, and not on
/// every driver. Soft-RoCE may still be handling a packet on another core, so it waits too.
const DRAIN: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sent {
    Yes,
    /// There is no buffer or no address handle yet.
    Later,
    Unreachable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    /// A send has failed, which stops the send queue and flushes the rest.
    SendsStopped,
    /// It must be reset, once it has stopped.
    Failed,
    Closing,
}

/// The fields are in the order in which they must be dropped.
pub struct Ud {
    qp: Owned<ibv_qp>,
    flags: Box<Flags>,
    _charge: Charge,
    cq: Arc<CompletionQueue>,
    post_send: PostSend,
    post_recv: PostRecv,
    max_inline: usize,
    sends: Sends,
    /// Empty between the transport's calls, except from `send_datagram` to `post_datagrams`.
    chain: Chain,
    /// Where the latest went, if it was unsignalled.
    last_path: Option<Path>,
    handles: AddressHandles,
    state: State,
    /// When one that has failed is taken to have stopped.
    drained_by: Instant,
    pkey_index: u16,
    /// Without a shared queue: which receive buffers the queue pair has, and how often it has been reset.
    posted: Vec<bool>,
    generation: u16,
    /// Receive buffers that have been used, and how many of those make a batch.
    spent: Vec<BufferId>,
    batch: usize,
}

impl Ud {
    pub fn open(
        registrar: &'static Registrar,
        cq: &Arc<CompletionQueue>,
        pool: Arc<Pool>,
        pkey_index: u16,
    ) -> std::io::Result<Ud> {
        let (rail, flags) = (cq.rail(), Box::<Flags>::default());
        let own_receives = if pool.srq().is_null() {
            pool.receives().len()
        } else {
            0
        };
        let mut init = ibv_qp_init_attr {
            qp_context: flags.context(),
            send_cq: cq.raw(),
            recv_cq: cq.raw(),
            srq: pool.srq(),
            cap: ibv_qp_cap {
                max_send_wr: MAX_SENDS as _,
                max_recv_wr: own_receives as _,
                max_send_sge: 1,
                max_recv_sge: (own_receives > 0).into(),
                max_inline_data: 0,
            },
            qp_type: IBV_QPT_UD,
            sq_sig_all: 0,
        };
        // SAFETY: the domain is never freed, and the result keeps the flags, the pool and the completion queue.
        let mut create = |max_inline: u32| unsafe {
            init.cap.max_inline_data = max_inline;
            init.cap.max_send_sge = if max_inline == 0 { 1 } else { 2 };
            let raw = match (rail.fabric == Fabric::Srd).then(efa_api) {
                Some(Ok(efa)) => {
                    init.qp_type = IBV_QPT_DRIVER;
                    (efa.efadv_create_driver_qp)(rail.pd(), &mut init, EFADV_QP_DRIVER_TYPE_SRD)
                }
                _ => (rail.api.ibv_create_qp)(rail.pd(), &mut init),
            };
            Owned::new(raw, rail.api.ibv_destroy_qp).map(|qp| (qp, max_inline as usize))
        };
        let mut made = Err(std::io::ErrorKind::Unsupported.into());
        // EFA needs a signal on every send, and has no room for a header inline.
        let is_efa = matches!(rail.fabric, Fabric::Ud | Fabric::Srd);
        for size in INLINE_SIZES {
            if made.is_err() && (size == 0 || !is_efa) {
                made = create(size);
            }
        }
        let (qp, max_inline) = made?;
        let (post_send, post_recv) = qp::data_path(rail)?;
        let mut ud = Ud {
            qp,
            flags,
            _charge: registrar.charge_queue(rail, qp::ud_footprint(own_receives)),
            cq: cq.clone(),
            post_send,
            post_recv,
            posted: vec![true; own_receives],
            spent: Vec::new(),
            // At most a sixteenth of them lie idle.
            batch: (pool.receives().len() / 16).clamp(1, REPOST),
            max_inline,
            sends: Sends::new(pool),
            chain: Chain::default(),
            last_path: None,
            handles: AddressHandles::new(rail),
            state: State::Running,
            drained_by: Instant::NEVER,
            pkey_index,
            generation: 0,
        };
        ud.start()?;
        Ok(ud)
    }

    fn rail(&self) -> &'static Rail {
        self.cq.rail()
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is open.
        unsafe { (*self.qp.get()).qp_num }
    }

    fn modify(&self, qp_state: ibv_qp_state, mask: ibv_qp_attr_mask) -> std::io::Result<()> {
        let attr = ibv_qp_attr {
            qp_state,
            cur_qp_state: IBV_QPS_SQE,
            pkey_index: self.pkey_index,
            port_num: self.rail().port,
            qkey: QKEY,
            rnr_retry: SRD_RNR_RETRIES,
            ..Default::default()
        };
        // SAFETY: the queue pair is open.
        unsafe { qp::modify(self.rail(), self.qp.get(), attr, mask) }
    }

    /// Brings a queue pair that is new or reset into service.
    fn start(&mut self) -> std::io::Result<()> {
        self.modify(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)?;
        self.state = State::Running;
        let own = self.sends.pool.receives().zip(&self.posted);
        self.post_own(&Vec::from_iter(
            own.filter_map(|(id, is_posted)| is_posted.then_some(id)),
        ));
        self.modify(IBV_QPS_RTR, 0)?;
        if self.rail().fabric == Fabric::Srd
            && self
                .modify(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY)
                .is_ok()
        {
            return Ok(());
        }
        self.modify(IBV_QPS_RTS, IBV_QP_SQ_PSN)
    }

    /// Goes on after a failed send, once the rest have been flushed.
    #[cold]
    fn resume_sends(&mut self) {
        if self.state != State::SendsStopped || self.sends.awaits_completion() {
            return;
        }
        self.sends.finish_all();
        // The driver does not know that the device has changed the state, so it must be told.
        match self.modify(IBV_QPS_RTS, IBV_QP_CUR_STATE) {
            Ok(()) => self.state = State::Running,
            Err(_) => self.fail(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.state == State::Failed
    }

    /// Whether it has failed, and the device will add no more of its completions to the queue.
    pub fn is_reset_due(&self) -> bool {
        let is_drained = self.flags.drained.load(SeqCst) && !self.is_sending();
        self.has_failed() && (is_drained || now() >= self.drained_by)
    }

    /// Empty the completion queue first. A card discards what is left there, which loses the shared queue's buffers.
    pub fn reset(&mut self) {
        self.generation = self.generation.wrapping_add(1);
        self.flags.drained.store(false, SeqCst);
        let restarted = self.modify(IBV_QPS_RESET, 0).and_then(|()| {
            self.sends.finish_all();
            self.start()
        });
        if let Err(error) = restarted {
            log::warn!(
                "cannot restart the datagram queue pair on {}: {error}",
                self.rail()
            );
            self.state = State::Closing;
            self.cq.fail();
        }
    }

    /// Follows the rail's events. `pkey_index` is given if its addresses have changed.
    pub fn review(&mut self, pkey_index: Option<u16>) {
        if pkey_index.is_some() {
            self.handles.clear();
        }
        let is_moved =
            pkey_index.is_some_and(|index| std::mem::replace(&mut self.pkey_index, index) != index);
        if self.flags.failed.swap(false, SeqCst) || is_moved {
            self.fail();
        }
    }

    /// After this the device sends nothing that is still queued. The endpoint's timer sees to the reset.
    #[cold]
    fn fail(&mut self) {
        if matches!(self.state, State::Failed | State::Closing) {
            return;
        }
        _ = self.modify(IBV_QPS_ERR, 0);
        self.state = State::Failed;
        self.drained_by = now() + DRAIN;
        self.rail().announce();
    }

    pub fn has_lost_its_receives(&self) -> bool {
        self.sends.pool.has_failed()
    }

    #[inline]
    pub fn may_reach(&self, path: &Path) -> bool {
        self.handles.may_reach(path)
    }

    /// One that is short goes inline and at once, and mostly unsignalled. A longer one may wait for `post_held`.
    #[inline]
    pub fn send(
        &mut self,
        path: &Path,
        paths: &Paths,
        parts: [View; 2],
        arrival: Arrival,
        chores: &mut Vec<Chore>,
    ) -> Sent {
        let handle = match self.handles.get(path, paths, chores) {
            Poll::Ready(Some(handle)) if self.state == State::Running && self.sends.has_room() => {
                handle
            }
            Poll::Ready(None) => return Sent::Unreachable,
            _ => return Sent::Later,
        };
        let len = parts[0].len() + parts[1].len();
        let mut local = parts.map(|part| ibv_sge {
            addr: part.ptr() as u64,
            length: part.len() as u32,
            lkey: 0,
        });
        let mut request = ibv_send_wr {
            num_sge: i32::from(len > 0) + i32::from(!parts[1].is_empty()),
            opcode: IBV_WR_SEND,
            send_flags: IBV_SEND_INLINE,
            ..Default::default()
        };
        let mut buffer = None;
        if len > self.max_inline {
            buffer = self.sends.pool.take_send_buffer();
            let Some(id) = buffer else {
                return Sent::Later;
            };
            let room = self.sends.pool.buffer(id);
            room.skip(room.fill(parts[0])).fill(parts[1]);
            local[0] = self.sends.pool.sge(id, len);
            request.num_sge = 1;
            request.send_flags = 0;
        }
        if arrival == Arrival::Wakes && self.rail().has_solicited_events() {
            request.send_flags |= IBV_SEND_SOLICITED;
        }
        request.sg_list = local.as_mut_ptr();
        request.wr.ud.ah = handle.get();
        request.wr.ud.remote_qpn = path.to.qp;
        request.wr.ud.remote_qkey = QKEY;
        let (slot, signal) = self.sends.begin(handle, buffer);
        self.last_path = (signal == Signal::No).then_some(*path);
        if signal == Signal::Yes {
            request.send_flags |= IBV_SEND_SIGNALED;
        }
        request.wr_id =
            WrId::datagram(WorkQueue::UD_SEND, path.rail, slot, self.sends.generation()).pack();
        if buffer.is_none() || !self.chain.hold(request, local[0]) {
            self.post(Some(&mut request));
        }
        Sent::Yes
    }

    #[inline]
    pub fn post_held(&mut self) {
        if !self.chain.is_empty() {
            self.post(None);
        }
    }

    #[inline(always)]
    fn post(&mut self, last: Option<&mut ibv_send_wr>) {
        // SAFETY: the bytes of `last` are inline, or like those of the others in a registered buffer. That is kept with
        // the address handle until a completion.
        let outcome = self.chain.post(last, |first, bad| unsafe {
            (self.post_send)(self.qp.get(), first, bad)
        });
        if let Err(refused) = outcome {
            self.on_refused(refused);
        }
    }

    /// The datagrams count as lost.
    #[cold]
    fn on_refused(&mut self, refused: Refused) {
        if refused.may_be_queued {
            self.fail();
        }
        for wr_id in refused.wr_ids {
            self.sends.undo(WrId::unpack(wr_id).count);
        }
        self.resume_sends();
    }

    /// Follows unsignalled sends with an empty datagram, whose completion shows that they have left.
    pub fn flush(&mut self, paths: &Paths) {
        if let Some(path) = self.last_path {
            self.sends.signal_next();
            self.send(
                &path,
                paths,
                [View::EMPTY; 2],
                Arrival::Quiet,
                &mut Vec::new(),
            );
        }
    }

    pub fn on_send(&mut self, completion: &ibv_wc) {
        let wr_id = WrId::of(completion);
        if wr_id.generation != self.sends.generation() {
            return;
        }
        self.sends.finish(wr_id.count);
        // SRD reports a send that its peer did not take, and goes on.
        if completion.status != IBV_WC_SUCCESS
            && self.state == State::Running
            && self.rail().fabric != Fabric::Srd
        {
            self.state = State::SendsStopped;
        }
        if self.state != State::Running {
            self.resume_sends();
        }
    }

    /// The datagram, which is empty after an error. It lasts until `repost`.
    #[inline]
    pub fn on_receive(&mut self, completion: &ibv_wc, deferred: &mut Vec<Deferred>) -> Span<'_> {
        let wr_id = WrId::of(completion);
        let (id, pool) = (BufferId(wr_id.count), &self.sends.pool);
        if let Some(is_posted) = self.posted.get_mut(pool.receive_index(id)) {
            if wr_id.generation != self.generation {
                return Span::EMPTY;
            }
            if completion.status == IBV_WC_WR_FLUSH_ERR {
                self.fail();
                return Span::EMPTY;
            }
            *is_posted = false;
        }
        self.spent.push(id);
        if self.spent.len() >= self.batch || self.is_sharing() {
            deferred.push(Deferred::Repost(wr_id.rail()));
        }
        let prefix = if self.rail().fabric == Fabric::Srd {
            0
        } else {
            GRH
        };
        let len = match completion.status {
            IBV_WC_SUCCESS => (completion.byte_len as usize).saturating_sub(prefix),
            _ => 0,
        };
        self.sends.pool.buffer(id).slice(prefix, len)
    }

    /// Gives the receive buffers that have been used back to the device.
    pub fn repost(&mut self) {
        if self.posted.is_empty() {
            self.sends.pool.post_shared(&self.spent);
        } else {
            self.post_own(&self.spent);
            for id in &self.spent {
                self.posted[self.sends.pool.receive_index(*id)] = true;
            }
        }
        self.spent.clear();
    }

    fn post_own(&self, ids: &[BufferId]) {
        // SAFETY: the queue pair is open, and its pool outlives it.
        let post = |chain| unsafe { (self.post_recv)(self.qp.get(), chain, &mut null_mut()) };
        self.sends.pool.post(ids, self.generation, post);
    }

    /// Whether other endpoints use its pool.
    fn is_sharing(&self) -> bool {
        Arc::strong_count(&self.sends.pool) > 1
    }

    pub fn is_sending(&self) -> bool {
        self.sends.awaits_completion()
    }

    /// Stops the queue pair, so that all its buffers come back in completions.
    pub fn stop(&mut self) {
        self.state = State::Closing;
        _ = self.modify(IBV_QPS_ERR, 0);
    }

    /// After `stop`: whether it may still take a buffer that other endpoints need. Software takes none once stopped.
    pub fn is_draining(&self) -> bool {
        self.is_sharing() && !self.rail().is_software() && !self.flags.drained.load(SeqCst)
    }
}
