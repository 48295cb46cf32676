//! One endpoint's completion queue on one rail.

use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use verbs_sys::*;
use weft_os::CloseOnFork;

use crate::incidents::Flags;
use crate::mr::{Charge, Registrar};
use crate::ptr::Owned;
use crate::rail::Rail;

pub const BATCH: usize = 32;
pub const ENTRY_BYTES: usize = 64;

/// What a driver pins for a queue of that length.
pub fn footprint(entries: usize) -> usize {
    (entries + 1).next_power_of_two() * ENTRY_BYTES
}

/// Which completions make a queue's descriptor readable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notify {
    Any,
    /// A peer's wake-ups, and errors. These never replace a request for any.
    Solicited,
}

/// Each queue pair keeps a reference to it. The fields are in the order in which they must be dropped.
pub struct CompletionQueue {
    rail: &'static Rail,
    raw: Owned<ibv_cq>,
    flags: Box<Flags>,
    _charge: Charge,
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, i32, *mut ibv_wc) -> i32,
    req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, i32) -> i32,
    _mark: CloseOnFork,
    channel: Owned<ibv_comp_channel>,
}

impl CompletionQueue {
    /// It has `entries`, or as many as the device allows.
    pub fn new(
        registrar: &'static Registrar,
        rail: &'static Rail,
        entries: usize,
    ) -> io::Result<CompletionQueue> {
        let (api, context) = (rail.api, rail.context());
        let entries = entries.min(rail.device_attr.max_cqe as usize) as i32;
        let poll_cq = rail.ops().poll_cq.ok_or(ErrorKind::Unsupported)?;
        let req_notify_cq = rail.ops().req_notify_cq.ok_or(ErrorKind::Unsupported)?;
        // SAFETY: the context is open, each result is checked, and the channel is dropped last.
        unsafe {
            let channel = (api.ibv_create_comp_channel)(context);
            let channel = Owned::new(channel, api.ibv_destroy_comp_channel)?;
            let fd = (*channel.get()).fd;
            let mark = CloseOnFork::new(fd);
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(fd), true)?;
            let flags = Box::<Flags>::default();
            let raw = (api.ibv_create_cq)(
                context,
                entries,
                flags.context(),
                channel.get(),
                rail.take_vector(),
            );
            Ok(CompletionQueue {
                rail,
                raw: Owned::new(raw, api.ibv_destroy_cq)?,
                flags,
                _charge: registrar.charge_queue(rail, footprint(entries as usize)),
                poll_cq,
                req_notify_cq,
                _mark: mark,
                channel,
            })
        }
    }

    pub fn rail(&self) -> &'static Rail {
        self.rail
    }

    pub fn raw(&self) -> *mut ibv_cq {
        self.raw.get()
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.channel.get()).fd) }
    }

    #[inline]
    pub fn poll<'a>(&self, room: &'a mut [MaybeUninit<ibv_wc>; BATCH]) -> &'a [ibv_wc] {
        // SAFETY: the driver fills as many entries as it returns, at most `BATCH`.
        unsafe {
            let count = (self.poll_cq)(self.raw.get(), BATCH as _, room.as_mut_ptr().cast());
            if count < 0 {
                self.fail();
                return &[];
            }
            std::slice::from_raw_parts(room.as_ptr().cast(), count as usize)
        }
    }

    /// Has the endpoint give up the rail.
    #[cold]
    #[inline(never)]
    pub fn fail(&self) {
        if !self.flags.failed.swap(true, SeqCst) {
            self.rail.announce();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.flags.failed.load(SeqCst)
    }

    /// Makes the next such completion wake whoever waits on the descriptor. Poll once more afterwards.
    pub fn arm(&self, notify: Notify) {
        let (api, channel) = (self.rail.api, self.channel.get());
        // SAFETY: the channel and the queue are open, the outputs are valid, and the channel has no other queue.
        unsafe {
            while (api.ibv_get_cq_event)(channel, &mut null_mut(), &mut null_mut()) == 0 {
                // Destroying the queue would wait for an event that is not acknowledged.
                (api.ibv_ack_cq_events)(self.raw.get(), 1);
            }
            if notify == Notify::Any || self.rail.has_solicited_events() {
                (self.req_notify_cq)(self.raw.get(), (notify == Notify::Solicited).into());
            }
        }
    }
}
