//! Two faults of soft-iWARP, which would otherwise end a job.

use std::ptr::null_mut;

use verbs_sys::{Api, ibv_context};

/// What `ibv_query_device` gives as its vendor.
pub const VENDOR: u32 = 0x62_6d74;
/// A completion queue of this length takes more than 0x90000 bytes.
const COVERING_ENTRIES: i32 = 16384;

/// # Safety
/// The context must be open. It should have no queue yet.
pub unsafe fn prepare(api: &Api, context: *mut ibv_context) {
    // The kernel maps each queue at the first free offset, and the library takes the offset 0x90000 for an error. A
    // queue that is never used covers it.
    // SAFETY: the caller's promise. The context frees the queue when it is closed.
    unsafe { (api.ibv_create_cq)(context, COVERING_ENTRIES, null_mut(), null_mut(), 0) };
    // It sends in the caller's thread, which gets the signal if the peer has closed its socket.
    weft_os::survive_sigpipe();
}
