//! A reliable queue pair: its states, and its work requests and their count.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread::JoinHandle;

use verbs_sys::*;
use weft_transport::{MAX_RMA_OPS, MAX_WINDOW, REPOST, posted_receives};

use crate::cq::CompletionQueue;
use crate::handshake::QpParams;
use crate::mr::{Charge, OwnMemory, Registrar};
use crate::ptr::{Owned, Ptr};
use crate::rail::Rail;
use crate::rdmacm::{CmId, ReadDepths};
use crate::window::Window;
use crate::wire::{ACK_TIMEOUT, RETRIES};
use crate::wr_id::{WorkQueue, WrId};

pub const SENDS: usize = 64;
/// How many writes may be unacknowledged. The receiver returns credits about that often.
pub const WINDOW: usize = MAX_WINDOW - 2;
pub const RECEIVES: usize = posted_receives(WINDOW).next_multiple_of(REPOST);
/// A write, the send that stands for its immediate data, the read that may have to follow, and the receipt for a
/// wake-up.
const SENDS_AT_ONCE: usize = 4;
/// One send in this many asks for a completion, which frees the queue entries before it.
const SIGNAL_EVERY: u16 = 16;
const _: () = assert!(MAX_RMA_OPS + SIGNAL_EVERY as usize + SENDS_AT_ONCE <= SENDS);
/// The most reads that a queue pair has on the wire, or answers at once. Drivers round to a power of two.
const READ_DEPTH: i32 = MAX_RMA_OPS.next_power_of_two() as i32;
/// Completion queue entries for datagrams, and for what destroyed queue pairs leave behind.
const SPARE_ENTRIES: usize = 2048;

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

/// What a driver pins for a reliable queue pair. This is mlx5's, whose entries are the largest.
pub fn rc_footprint() -> usize {
    footprint(32 << 10, RECEIVES)
}

/// The same for datagrams, with that many receives of its own.
pub fn ud_footprint(receives: usize) -> usize {
    footprint(16 << 10, receives)
}

fn footprint(send_queue: usize, receives: usize) -> usize {
    send_queue + (16 * receives.next_power_of_two()).next_multiple_of(4096)
}

/// Moves a queue pair to `attr.qp_state`, with the other attributes that `mask` names.
///
/// # Safety
/// The queue pair must be open, and on that rail.
pub unsafe fn modify(
    rail: &Rail,
    qp: *mut ibv_qp,
    mut attr: ibv_qp_attr,
    mask: ibv_qp_attr_mask,
) -> io::Result<()> {
    // SAFETY: the caller's promise, and the attributes last for the call.
    match unsafe { (rail.api.ibv_modify_qp)(qp, &mut attr, (IBV_QP_STATE | mask) as _) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno.abs())),
    }
}

pub fn data_path(rail: &Rail) -> io::Result<(PostSend, PostRecv)> {
    let ops = rail.ops();
    ops.post_send
        .zip(ops.post_recv)
        .ok_or(io::ErrorKind::Unsupported.into())
}

pub type PostSend =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32;
pub type PostRecv =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32;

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

/// What destroys a queue pair.
enum Handle {
    Own(#[expect(dead_code, reason = "it is only dropped")] Owned<ibv_qp>),
    Cm(Arc<CmId>),
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A thread that dials may keep the id for longer.
        if let Handle::Cm(id) = self {
            id.set_owner(None);
        }
    }
}

/// A thread that keeps the queue pair's id until `release` is dropped.
pub struct Dial {
    pub release: Sender<()>,
    pub thread: JoinHandle<()>,
}

/// The fields are in the order in which they must be dropped.
pub struct Qp {
    window: Option<Window>,
    handle: Handle,
    dial: Option<Dial>,
    _charge: Charge,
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
    /// Random for each use, so that a late packet of the last one is out of sequence.
    psn: u32,
    life: Arc<()>,
}

// SAFETY: the pointers in `request` are only read during the call that sets them.
unsafe impl Send for Qp {}

/// Setting it up and ending its use.
impl Qp {
    /// With an `id`, which must be on the rail of `cq`, rdma_cm moves it through its states. Without, it is reset.
    pub fn new(
        registrar: &'static Registrar,
        cq: &Arc<CompletionQueue>,
        first: WrId,
        id: Option<Arc<CmId>>,
    ) -> Option<Qp> {
        let rail = cq.rail();
        let (post_send, post_recv) = data_path(rail).ok()?;
        if id
            .as_ref()
            .is_some_and(|id| !id.port().is_some_and(|port| port.is(rail)))
        {
            return None;
        }
        let ((handle, raw), max_inline) = rail.with_max_inline(|max_inline_data| {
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
            // SAFETY: the rail is the id's, its domain is never freed, and whatever keeps the handle keeps `cq`.
            unsafe {
                if let Some(id) = &id {
                    let raw = id.create_qp(rail.pd(), &mut attr)?;
                    return Ok((Handle::Cm(id.clone()), raw));
                }
                let raw = (rail.api.ibv_create_qp)(rail.pd(), &mut attr);
                Ok((
                    Handle::Own(Owned::new(raw, rail.api.ibv_destroy_qp)?),
                    Ptr::checked(raw)?,
                ))
            }
        })?;
        let mut qp = Qp {
            window: None,
            handle,
            dial: None,
            _charge: registrar.charge_queue(rail, rc_footprint()),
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
            psn: 0,
            life: Arc::default(),
        };
        qp.assign(first);
        Some(qp)
    }

    /// Begins a use of a queue pair that is new or spare.
    pub fn assign(&mut self, first: WrId) {
        (self.posted, self.reaped, self.rma_count, self.failed) = (first, first, 0, false);
        self.psn = weft_os::random().unwrap_or(0) as u32 & 0xff_ffff;
    }

    pub fn uses(&self, cq: &Arc<CompletionQueue>) -> bool {
        Arc::ptr_eq(&self.cq, cq)
    }

    fn modify(&self, attr: ibv_qp_attr, mask: ibv_qp_attr_mask) -> io::Result<()> {
        // SAFETY: the handle keeps the queue pair open.
        unsafe { modify(self.rail(), self.raw.get(), attr, mask) }
    }

    /// Returns false if the device refuses.
    pub fn move_to(&self, qp_state: ibv_qp_state) -> bool {
        self.modify(
            ibv_qp_attr {
                qp_state,
                ..Default::default()
            },
            0,
        )
        .is_ok()
    }

    /// As much of `offered` as the device allows.
    pub fn read_depths(&self, offered: ReadDepths) -> ReadDepths {
        let most = |device: i32| device.clamp(1, READ_DEPTH) as u8;
        let attr = &self.rail().device_attr;
        ReadDepths {
            responder: offered.responder.min(most(attr.max_qp_rd_atom)),
            initiator: offered.initiator.min(most(attr.max_qp_init_rd_atom)),
        }
    }

    pub fn params(&self) -> QpParams {
        QpParams {
            // SAFETY: the handle keeps the queue pair open.
            number: unsafe { (*self.raw.get()).qp_num }.into(),
            psn: self.psn.into(),
            mtu: self.rail().port_attr.active_mtu as u8,
            read_depth: self.read_depths(ReadDepths::ANY).responder,
        }
    }

    /// Lets it take receives. It must be new, or have drained.
    pub fn initialise(&self, pkey_index: u16) -> io::Result<()> {
        self.modify(
            ibv_qp_attr {
                qp_state: IBV_QPS_RESET,
                ..Default::default()
            },
            0,
        )?;
        let attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            pkey_index,
            port_num: self.rail().port,
            qp_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            ..Default::default()
        };
        self.modify(attr, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
    }

    /// On RoCE this may wait for a neighbour. Flow control is exact, so a missing receive is never retried.
    pub fn connect(&self, ah_attr: ibv_ah_attr, peer: &QpParams) -> io::Result<()> {
        let depths = self.read_depths(ReadDepths {
            initiator: peer.read_depth,
            ..ReadDepths::ANY
        });
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            ah_attr,
            path_mtu: self.rail().port_attr.active_mtu.min(peer.mtu.into()),
            dest_qp_num: peer.number.get(),
            rq_psn: peer.psn.get(),
            max_dest_rd_atomic: depths.responder,
            sq_psn: self.psn,
            max_rd_atomic: depths.initiator,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        self.modify(
            attr,
            path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        attr.qp_state = IBV_QPS_RTS;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(attr, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Accepts the request that its id came with.
    pub fn accept(&self, private: &[u8], offered: ReadDepths) -> io::Result<()> {
        let (id, _) = self.hold().ok_or(io::ErrorKind::Unsupported)?;
        id.accept(private, self.read_depths(offered))
    }

    /// Its id, and what must outlive that.
    pub fn hold(&self) -> Option<(Arc<CmId>, Arc<CompletionQueue>)> {
        match &self.handle {
            Handle::Own(_) => None,
            Handle::Cm(id) => Some((id.clone(), self.cq.clone())),
        }
    }

    /// No work may be posted until `end_dial`, since the queue pair may outlive this.
    pub fn set_dial(&mut self, dial: Dial) {
        self.dial = Some(dial);
    }

    /// Its request has been answered, so the thread is about to end.
    pub fn end_dial(&mut self) {
        if let Some(Dial { release, thread }) = self.dial.take() {
            drop(release);
            _ = thread.join();
        }
    }

    /// Returns whether it now has a window, through which alone its peer reaches its rings.
    pub fn add_window(&mut self) -> bool {
        self.window = Window::new(self.rail());
        self.window.is_some()
    }

    pub fn window_rkey(&self) -> Option<u32> {
        self.window.as_ref().map(Window::rkey)
    }

    /// Opens the window on `block` from `at` on, unless it is open. The queue pair must be connected.
    ///
    /// # Safety
    /// The block must outlive the queue pair.
    pub unsafe fn bind_window(&mut self, block: &OwnMemory, at: usize) {
        if let Some(mut request) = self
            .window
            .as_mut()
            .and_then(|window| window.bind(block, at))
        {
            self.posted.count = self.posted.count.wrapping_add(1);
            request.wr_id = self.posted.pack();
            // SAFETY: the caller's promise, and the request lasts for the call.
            if unsafe { (self.post_send)(self.raw.get(), &mut request, &mut null_mut()) } != 0 {
                self.rail().give_up_windows();
                self.failed = true;
            }
        }
    }

    /// Whether it can serve another connection once it has drained.
    pub fn is_reusable(&self) -> bool {
        self.window.as_ref().is_some_and(Window::is_settled) && !self.failed && self.has_last_room()
    }

    /// Lasts as long as the queue pair.
    pub fn life(&self) -> &Arc<()> {
        &self.life
    }

    /// Ends all work and all events without a packet, and returns whether the device could.
    pub fn stop(&mut self) -> bool {
        if let Handle::Cm(id) = &self.handle {
            id.set_owner(None);
        }
        // Its block is about to go, which a window would prevent.
        self.window = None;
        self.move_to(IBV_QPS_ERR) && self.move_to(IBV_QPS_RESET)
    }
}

/// The data path.
impl Qp {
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

    pub fn on_error(&mut self) {
        self.failed = true;
    }

    /// Whether a work request has failed, or the driver has refused one, which it only does after a failure.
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

    /// Whether the send that had this count has completed.
    pub fn has_reaped(&self, count: u16) -> bool {
        self.reaped.count.wrapping_sub(count) as i16 >= 0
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
    ///
    /// siw completes a send or a write ahead of earlier reads. On iWARP every transfer ends in a read, so only those
    /// count there.
    #[inline]
    pub fn reap(&mut self, completion: &ibv_wc) -> u8 {
        let wr_id = WrId::of(completion);
        if let Some(window) = &mut self.window {
            window.on_send_done();
        }
        if wr_id.count.wrapping_sub(self.reaped.count) as i16 > 0 {
            self.reaped.count = wr_id.count;
        }
        if completion.opcode != IBV_WC_RDMA_READ && self.rail().iwarp {
            return 0;
        }
        let before = std::mem::replace(&mut self.reaped.finished, wr_id.finished);
        wr_id.finished.wrapping_sub(before)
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
}
