//! A reliable queue pair: posting work requests, and keeping count of them.

use std::ptr::null_mut;
use std::sync::Arc;

use verbs_sys::*;
use weft_transport::{MAX_WINDOW, REPOST, posted_receives};

use crate::cq::CompletionQueue;
use crate::ptr::Ptr;
use crate::rail::Rail;
use crate::rdmacm::CmId;
use crate::wr_id::{WorkQueue, WrId};

pub const SENDS: usize = 40;
/// How many writes may be unacknowledged. The receiver returns credits about that often.
pub const WINDOW: usize = MAX_WINDOW - 2;
pub const RECEIVES: usize = posted_receives(WINDOW).next_multiple_of(REPOST);
/// A write, the send that stands for its immediate data, the read that may have to follow, and the receipt for a
/// wake-up.
const SENDS_AT_ONCE: usize = 4;
/// One send in this many asks for a completion, which frees the queue entries before it.
const SIGNAL_EVERY: u16 = 16;
/// Completion queue entries for datagrams, and for what destroyed queue pairs leave behind.
const SPARE_ENTRIES: usize = 1024;

/// How long a completion queue must be for `count` queue pairs, even if all of them fail at once.
pub fn cq_entries(count: usize) -> usize {
    count * (RECEIVES + SENDS) + SPARE_ENTRIES
}

/// How many queue pairs one endpoint can have on a rail.
pub fn most_on(rail: &Rail) -> usize {
    let attr = &rail.device_attr;
    let by_cq = (attr.max_cqe as usize).saturating_sub(SPARE_ENTRIES) / (RECEIVES + SENDS);
    by_cq.min(attr.max_qp as usize)
}

/// Returns false if the device refuses.
///
/// # Safety
/// The queue pair must be open.
pub unsafe fn set_state(api: &Api, qp: &Ptr<ibv_qp>, qp_state: ibv_qp_state) -> bool {
    let mut attr = ibv_qp_attr {
        qp_state,
        ..Default::default()
    };
    // SAFETY: the caller's promise, and the attributes last for the call.
    unsafe { (api.ibv_modify_qp)(qp.get(), &mut attr, IBV_QP_STATE as _) == 0 }
}

pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32;
type PostRecv = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32;

#[derive(Clone, Copy)]
pub struct SendWr {
    pub opcode: ibv_wr_opcode,
    pub local: ibv_sge,
    pub remote_addr: u64,
    pub rkey: u32,
    pub immediate: u32,
    /// Without `IBV_SEND_SIGNALED`, the queue pair decides on that.
    pub flags: ibv_send_flags,
}

pub struct Qp {
    /// It owns the queue pair, which must go before the completion queue.
    id: CmId,
    cq: Arc<CompletionQueue>,
    raw: Ptr<ibv_qp>,
    post_send: PostSend,
    post_recv: PostRecv,
    /// Reused, so that only the fields that change are written.
    request: ibv_send_wr,
    max_inline: u32,
    /// Those of the latest send, and of the latest whose completion has been taken.
    posted: WrId,
    reaped: WrId,
    /// How many reads and writes have been counted, modulo 256.
    rma_count: u8,
    failed: bool,
}

// SAFETY: the pointers in `request` are only read during the call that sets them.
unsafe impl Send for Qp {}

impl Qp {
    /// Gives the id back if the device refuses, or is not that of `cq`.
    pub fn new(id: CmId, cq: &Arc<CompletionQueue>, first: WrId) -> Result<Qp, CmId> {
        let rail = cq.rail();
        let on_rail = id.port().is_some_and(|port| rail.is(port));
        let ops = rail.ops();
        let Some((post_send, post_recv)) = ops.post_send.zip(ops.post_recv).filter(|_| on_rail)
        else {
            return Err(id);
        };
        let mut raw = None;
        let max_inline = rail.find_max_inline(|max_inline_data| {
            let mut attr = ibv_qp_init_attr {
                send_cq: cq.raw(),
                recv_cq: cq.raw(),
                cap: ibv_qp_cap {
                    max_send_wr: SENDS as _,
                    max_recv_wr: RECEIVES as _,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the rail is the id's, its domain is never freed, and the result keeps `cq`.
            raw = unsafe { id.create_qp(rail.pd(), &mut attr) };
            raw.is_some()
        });
        let Some((raw, max_inline)) = raw.zip(max_inline) else {
            return Err(id);
        };
        Ok(Qp {
            id,
            cq: cq.clone(),
            raw,
            post_send,
            post_recv,
            request: Default::default(),
            max_inline,
            posted: first,
            reaped: first,
            rma_count: 0,
            failed: false,
        })
    }

    pub fn cm_id(&self) -> &CmId {
        &self.id
    }

    pub fn rail(&self) -> &'static Rail {
        self.cq.rail()
    }

    /// That of the latest send.
    pub fn wr_id(&self) -> WrId {
        self.posted
    }

    pub fn max_inline(&self) -> usize {
        self.max_inline as usize
    }

    /// Whether the driver has refused a work request, which it only does for a queue pair that has failed.
    pub fn has_failed(&self) -> bool {
        self.failed
    }

    pub fn has_room(&self) -> bool {
        usize::from(self.posted.count.wrapping_sub(self.reaped.count)) + SENDS_AT_ONCE <= SENDS
    }

    /// Whether one more send fits, with the read that may have to follow earlier ones.
    pub fn has_last_room(&self) -> bool {
        usize::from(self.posted.count.wrapping_sub(self.reaped.count)) + 2 <= SENDS
    }

    /// Counts a read or write that is about to be posted.
    pub fn count_rma(&mut self) {
        self.rma_count = self.rma_count.wrapping_add(1);
    }

    /// Has the completion of the next send finish all the reads and writes that have been counted.
    pub fn finish_rma_with_next(&mut self) {
        self.posted.finished = self.rma_count;
    }

    /// Takes a send completion, and returns how many more reads and writes it finishes.
    #[inline]
    pub fn reap(&mut self, wr_id: WrId) -> u8 {
        let before = std::mem::replace(&mut self.reaped, wr_id);
        wr_id.finished.wrapping_sub(before.finished)
    }

    /// `ibv_post_send`.
    ///
    /// # Safety
    /// The local memory must be registered under its key, or short enough to go inline, and must stay valid
    /// until the work completes or the queue pair is destroyed.
    #[inline(always)]
    pub unsafe fn post_send(&mut self, wr: SendWr) {
        let mut local = wr.local;
        self.posted.count = self.posted.count.wrapping_add(1);
        let signal = self.posted.count.is_multiple_of(SIGNAL_EVERY);
        let inline = wr.local.length <= self.max_inline && wr.opcode != IBV_WR_RDMA_READ;
        let when = |wanted, flag| if wanted { flag } else { 0 };
        let request = &mut self.request;
        request.wr_id = self.posted.pack();
        request.opcode = wr.opcode;
        request.num_sge = (wr.local.length != 0).into();
        request.sg_list = &mut local;
        request.send_flags =
            wr.flags | when(signal, IBV_SEND_SIGNALED) | when(inline, IBV_SEND_INLINE);
        request.__bindgen_anon_1.imm_data = wr.immediate.to_be();
        request.wr.rdma.remote_addr = wr.remote_addr;
        request.wr.rdma.rkey = wr.rkey;
        // SAFETY: the caller's promise, and the request lasts for the call.
        if unsafe { (self.post_send)(self.raw.get(), request, &mut null_mut()) } != 0 {
            self.failed = true;
        }
    }

    /// Posts `REPOST` receives for the slots from `first` on. Each has no buffer, or four bytes of `words`.
    ///
    /// # Safety
    /// `words` must hold four bytes per slot, registered and valid for as long as the queue pair.
    pub unsafe fn post_receives(&mut self, first: usize, words: Option<ibv_sge>) {
        let mut buffers = [ibv_sge::default(); REPOST];
        let mut requests = [ibv_recv_wr::default(); REPOST];
        let (buffers, requests) = (buffers.as_mut_ptr(), requests.as_mut_ptr());
        // SAFETY: the indexes are inside both arrays, which last for the call; the rest is the caller's promise.
        unsafe {
            for index in 0..REPOST {
                let slot = first + index;
                if let Some(words) = words {
                    *buffers.add(index) = ibv_sge {
                        addr: words.addr + 4 * slot as u64,
                        length: 4,
                        lkey: words.lkey,
                    };
                }
                *requests.add(index) = ibv_recv_wr {
                    wr_id: self.posted.on(WorkQueue::RECEIVE, slot as u16).pack(),
                    next: requests.add(index + 1),
                    sg_list: buffers.add(index),
                    num_sge: words.is_some().into(),
                };
            }
            (*requests.add(REPOST - 1)).next = null_mut();
            self.failed |= (self.post_recv)(self.raw.get(), requests, &mut null_mut()) != 0;
        }
    }

    /// Returns false if the device refuses.
    pub fn move_to(&self, state: ibv_qp_state) -> bool {
        // SAFETY: the id keeps the queue pair open.
        unsafe { set_state(self.rail().api, &self.raw, state) }
    }

    /// Ends all work and all events without a packet, and returns whether the device could.
    pub fn stop(&mut self) -> bool {
        self.id.set_owner(None);
        self.move_to(IBV_QPS_ERR) && self.move_to(IBV_QPS_RESET)
    }
}
