//! A device context of this process's own.
//!
//! librdmacm opens one context for each device and never another, so a forked child gets its parent's. The kernel
//! refuses the child's writes to that descriptor, and what the child made there would outlive it.

use std::io;

use verbs_sys::*;
use weft_os::Private;

use crate::Ptr;

pub struct Context {
    api: &'static Api,
    raw: Ptr<ibv_context>,
    private: Option<[Private; 2]>,
}

impl Context {
    /// # Safety
    /// `device` must come from libibverbs' list, or from an open context.
    pub unsafe fn open(api: &'static Api, device: *mut ibv_device) -> io::Result<Context> {
        // SAFETY: the caller's promise, and the result is checked before it is read.
        unsafe {
            let raw = Ptr::checked((api.ibv_open_device)(device))?;
            Ok(Context {
                api,
                raw,
                private: Some([(*raw.0).cmd_fd, (*raw.0).async_fd].map(Private::new)),
            })
        }
    }

    pub fn raw(&self) -> *mut ibv_context {
        self.raw.0
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.private = None;
        // SAFETY: this owns the context, and a rail that is in use is never dropped.
        unsafe { (self.api.ibv_close_device)(self.raw.0) };
    }
}
