//! One endpoint's completion queue on one rail.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use verbs_sys::*;
use weft_os::Private;

use crate::host::Host;
use crate::qp::{RECEIVES, SENDS};
use crate::{Ptr, cm};

/// Entries for datagrams, and for what destroyed queue pairs leave behind.
const SPARE: usize = 1024;
pub const BATCH: usize = 32;

/// How many queue pairs a queue of `entries` serves, even if all of them fail at once.
pub fn conns_for(entries: usize) -> usize {
    entries.saturating_sub(SPARE) / (RECEIVES + SENDS)
}

/// It must outlive its queue pairs.
pub struct Port {
    api: &'static Api,
    channel: Ptr<ibv_comp_channel>,
    private: Option<Private>,
    pub cq: Ptr<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    pub post_send:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    pub post_recv:
        unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
    notify: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    armed: bool,
}

impl Port {
    pub fn new(host: &Host, rail: usize, slots: usize) -> io::Result<Port> {
        let (api, rail) = (host.api, &host.rails[rail]);
        let entries = (slots * (RECEIVES + SENDS) + SPARE).min(rail.attr.max_cqe as usize);
        // SAFETY: the context is open, each result is checked, and `drop` copes with a null queue.
        unsafe {
            let ops = &(*rail.context.raw()).ops;
            let (Some(poll), Some(post_send), Some(post_recv), Some(notify)) =
                (ops.poll_cq, ops.post_send, ops.post_recv, ops.req_notify_cq)
            else {
                return Err(io::ErrorKind::Unsupported.into());
            };
            let channel = Ptr::checked((api.ibv_create_comp_channel)(rail.context.raw()))?;
            let private = Some(Private::new((*channel.0).fd));
            let mut port = Port {
                api,
                channel,
                private,
                cq: Ptr(null_mut()),
                poll,
                post_send,
                post_recv,
                notify,
                armed: false,
            };
            cm::set_nonblocking(port.fd())?;
            port.cq = Ptr::checked((api.ibv_create_cq)(
                rail.context.raw(),
                entries as _,
                null_mut(),
                channel.0,
                0,
            ))?;
            Ok(port)
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.0).fd) }
    }

    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>; BATCH]) -> &'a [ibv_wc] {
        // SAFETY: the driver fills as many entries as it returns, at most `BATCH`.
        unsafe {
            let count = (self.poll)(self.cq.0, BATCH as _, room.as_mut_ptr().cast());
            std::slice::from_raw_parts(room.as_ptr().cast(), count.max(0) as usize)
        }
    }

    /// Makes the next completion wake whoever waits on the descriptor. Poll once more afterwards.
    pub fn arm(&mut self) {
        let (mut cq, mut context) = (null_mut(), null_mut());
        // SAFETY: the channel and the queue are open, and the outputs are valid.
        unsafe {
            if self.armed && (self.api.ibv_get_cq_event)(self.channel.0, &mut cq, &mut context) == 0
            {
                (self.api.ibv_ack_cq_events)(cq, 1);
                self.armed = false;
            }
            if !self.armed {
                self.armed = (self.notify)(self.cq.0, 0) == 0;
            }
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.private = None;
        // SAFETY: this owns both, and has acknowledged every event that it took.
        unsafe {
            if !self.cq.0.is_null() {
                (self.api.ibv_destroy_cq)(self.cq.0);
            }
            (self.api.ibv_destroy_comp_channel)(self.channel.0);
        }
    }
}
