//! A reliable queue pair: posting work, and keeping count of it.

use std::ptr::null_mut;

use verbs_sys::*;
pub use weft_rdm::link::REPOST;
use weft_rdm::link::{MAX_WINDOW, posted_receives};

use crate::Ptr;
use crate::cm::Id;
use crate::host::Rail;
use crate::port::Port;

pub const SENDS: usize = 40;
/// How many writes may be unacknowledged. The receiver sends a bare note about that often.
pub const WINDOW: usize = MAX_WINDOW - 1;
pub const RECEIVES: usize = posted_receives(WINDOW);
const _: () = assert!(RECEIVES.is_multiple_of(REPOST));
/// One send in this many asks for a completion, which frees the queue entries before it.
const SIGNAL_EVERY: u16 = 16;

/// What a completion is about. It fits a `wr_id`.
#[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes)]
#[repr(C)]
pub struct Ticket {
    pub conn: u16,
    /// Tells the queue pair from earlier ones of the connection number, whose completions may remain.
    pub generation: u16,
    /// How many sends had been posted, or the slot of a receive.
    pub count: u16,
    /// How many of the queue pair's transfers this completion finishes, in all.
    pub finished: u8,
    /// One of the constants below, or the number of a lane.
    pub kind: u8,
}

impl Ticket {
    pub const SEND: u8 = 0x10;
    pub const RECEIVE: u8 = 0x11;
    pub const DATAGRAM_SEND: u8 = 0x12;
    pub const DATAGRAM_RECEIVE: u8 = 0x13;

    pub fn datagram(kind: u8, count: u16) -> u64 {
        zerocopy::transmute!(Ticket {
            conn: 0,
            generation: 0,
            count,
            finished: 0,
            kind
        })
    }
}

/// One piece of send work.
#[derive(Clone, Copy)]
pub struct Work {
    pub opcode: ibv_wr_opcode,
    pub local: ibv_sge,
    pub remote: (u64, u32),
    pub immediate: u32,
}

pub struct Qp {
    raw: Ptr<ibv_qp>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    /// Reused, so that only the fields that change are written.
    request: ibv_send_wr,
    pub inline: u32,
    /// The ticket of the latest send.
    pub ticket: Ticket,
    reaped: Ticket,
    /// The driver refused some work, which it only does for a queue pair that has failed.
    pub failed: bool,
}

// SAFETY: the pointers in `request` are only read during the call that sets them.
unsafe impl Send for Qp {}

impl Qp {
    /// The queue pair belongs to `id`, so the result must not be used once that is dropped.
    pub fn new(id: &Id, rail: &Rail, port: &Port, ticket: Ticket) -> Option<Qp> {
        let inline = rail.with_inline(|max_inline_data| {
            let cap = ibv_qp_cap {
                max_send_wr: SENDS as _,
                max_recv_wr: RECEIVES as _,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data,
            };
            let mut attr = ibv_qp_init_attr {
                send_cq: port.cq.0,
                recv_cq: port.cq.0,
                cap,
                qp_type: IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the rail is the id's, its domain is never freed, and the link drops ports last.
            unsafe { id.create_qp(rail.pd.0, &mut attr) }
        })?;
        Some(Qp {
            raw: Ptr(id.qp()),
            post_send: port.post_send,
            post_recv: port.post_recv,
            request: Default::default(),
            inline,
            ticket,
            reaped: ticket,
            failed: false,
        })
    }

    /// Whether `count` more sends fit.
    #[inline]
    pub fn has_room(&self, count: u16) -> bool {
        usize::from(self.ticket.count.wrapping_sub(self.reaped.count) + count) <= SENDS
    }

    /// Takes a send completion, and returns how many more transfers it finishes.
    #[inline]
    pub fn reap(&mut self, ticket: Ticket) -> u8 {
        ticket
            .finished
            .wrapping_sub(std::mem::replace(&mut self.reaped, ticket).finished)
    }

    /// # Safety
    /// The local memory must be registered under its key, or short enough to go inline, and must stay valid
    /// until the work completes or the queue pair is destroyed.
    #[inline(always)]
    pub unsafe fn post(&mut self, mut work: Work, signal: bool) {
        self.ticket.count = self.ticket.count.wrapping_add(1);
        let signal = signal || self.ticket.count.is_multiple_of(SIGNAL_EVERY);
        let inline = work.local.length <= self.inline && work.opcode != IBV_WR_RDMA_READ;
        let request = &mut self.request;
        request.wr_id = zerocopy::transmute!(self.ticket);
        (request.num_sge, request.opcode) = ((work.local.length != 0).into(), work.opcode);
        request.sg_list = &mut work.local;
        request.send_flags =
            if signal { IBV_SEND_SIGNALED } else { 0 } | if inline { IBV_SEND_INLINE } else { 0 };
        request.__bindgen_anon_1.imm_data = work.immediate.to_be();
        (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = work.remote;
        // SAFETY: the caller's promise, and the request lasts for the call.
        if unsafe { (self.post_send)(self.raw.0, request, &mut null_mut()) } != 0 {
            self.failed = true;
        }
    }

    /// Posts `REPOST` receives for the slots from `first` on. Each has no buffer, or four bytes from `notes`.
    ///
    /// # Safety
    /// `notes` must hold four bytes per slot, registered and valid for as long as the queue pair.
    pub unsafe fn post_receives(&mut self, first: usize, notes: Option<ibv_sge>) {
        let mut buffers = [ibv_sge::default(); REPOST];
        let mut requests = [ibv_recv_wr::default(); REPOST];
        let (buffers, requests) = (buffers.as_mut_ptr(), requests.as_mut_ptr());
        // SAFETY: the indexes are inside both arrays, which last for the call; the rest is the caller's promise.
        unsafe {
            for index in 0..REPOST {
                let slot = first + index;
                if let Some(notes) = notes {
                    *buffers.add(index) = ibv_sge {
                        addr: notes.addr + 4 * slot as u64,
                        length: 4,
                        lkey: notes.lkey,
                    };
                }
                *requests.add(index) = ibv_recv_wr {
                    wr_id: zerocopy::transmute!(Ticket {
                        count: slot as u16,
                        kind: Ticket::RECEIVE,
                        ..self.ticket
                    }),
                    next: if index + 1 < REPOST {
                        requests.add(index + 1)
                    } else {
                        null_mut()
                    },
                    sg_list: buffers.add(index),
                    num_sge: notes.is_some().into(),
                };
            }
            self.failed |= (self.post_recv)(self.raw.0, requests, &mut null_mut()) != 0;
        }
    }
}
