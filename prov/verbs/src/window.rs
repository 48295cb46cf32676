//! A memory window that ties a connection's rings to its queue pair.
//!
//! An rkey of a memory region works through every queue pair of its protection domain, so a peer that once had a
//! ring could write to it for ever. That of a type 2 window works only through the queue pair that bound it.

use verbs_sys::*;

use crate::mr::OwnMemory;
use crate::ptr::Owned;
use crate::rail::Rail;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Closed,
    /// Its bind has been posted, and may be flushed.
    Opening,
    Open,
}

pub struct Window {
    raw: Owned<ibv_mw>,
    /// The key that it has once it is bound.
    rkey: u32,
    state: State,
}

impl Window {
    pub fn new(rail: &'static Rail) -> Option<Window> {
        let ops = rail.ops();
        let (allocate, free) = ops
            .alloc_mw
            .zip(ops.dealloc_mw)
            .filter(|_| rail.has_windows())?;
        // SAFETY: the domain is never freed, and the result is checked before it is read.
        let (raw, first) = unsafe {
            let raw = Owned::new(allocate(rail.pd(), IBV_MW_TYPE_2), free).ok()?;
            let first = (*raw.get()).rkey;
            (raw, first)
        };
        // A bind chooses the key's low byte.
        let rkey = first & !0xff | first.wrapping_add(1) & 0xff;
        Some(Window {
            raw,
            rkey,
            state: State::Closed,
        })
    }

    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// The request that opens it on `block` from `at` on. It is given once.
    pub fn bind(&mut self, block: &OwnMemory, at: usize) -> Option<ibv_send_wr> {
        if self.state != State::Closed {
            return None;
        }
        self.state = State::Opening;
        let mut request = ibv_send_wr {
            opcode: IBV_WR_BIND_MW,
            send_flags: IBV_SEND_SIGNALED,
            ..Default::default()
        };
        let bind_info = ibv_mw_bind_info {
            mr: block.raw(),
            addr: block.slice(at, 0).addr(),
            length: (block.size() - at) as u64,
            mw_access_flags: IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        };
        request.__bindgen_anon_2.bind_mw.mw = self.raw.get();
        request.__bindgen_anon_2.bind_mw.rkey = self.rkey;
        request.__bindgen_anon_2.bind_mw.bind_info = bind_info;
        Some(request)
    }

    /// Any send of the queue pair has succeeded, and the bind was the first.
    #[inline]
    pub fn on_send_done(&mut self) {
        self.state = State::Open;
    }

    pub fn is_settled(&self) -> bool {
        self.state != State::Opening
    }
}
