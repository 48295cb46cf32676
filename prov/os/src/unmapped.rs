//! Reaching addresses of this process that may not be mapped. The kernel does the access, so nothing faults.

use std::ffi::c_void;

/// Returns whether all `len` bytes were copied.
///
/// # Safety
/// Whatever is mapped at `to` must be the caller's to change.
pub unsafe fn try_copy(to: *mut u8, from: *const u8, len: usize) -> bool {
    let part = |base: *const u8| libc::iovec {
        iov_base: base as *mut c_void,
        iov_len: len,
    };
    // The process's own id stops working when its first thread exits.
    let thread = || rustix::thread::gettid().as_raw_nonzero().get();
    // SAFETY: the kernel checks both ranges, and the caller may write to `to`.
    len == 0
        || unsafe { libc::process_vm_readv(thread(), &part(to), 1, &part(from), 1, 0) }
            == len as isize
}

/// Whether each page of the range can be written. It changes nothing.
pub fn is_writable(start: u64, len: usize) -> bool {
    let (page, nobody) = (rustix::param::page_size(), 0u32);
    let mut pages = (start & !(page as u64 - 1)..start.saturating_add(len as u64)).step_by(page);
    let (call, add_0) = (
        libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG,
        // A word that equals this wakes a waiter of the application's, which futex(2) allows at any time.
        libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x7fd),
    );
    // SAFETY: the kernel checks the address, and adds 0 to the word there atomically.
    pages.all(
        |page| unsafe { libc::syscall(libc::SYS_futex, &nobody, call, 0, 0, page, add_0) } >= 0,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mapped_pages_with_the_right_access_pass() {
        static CONSTANT: [u8; 8] = *b"constant";
        let mut room = [0; 8];
        // SAFETY: the one mapped and writable destination is `room`.
        unsafe {
            assert!(try_copy(room.as_mut_ptr(), CONSTANT.as_ptr(), 8));
            assert!(!try_copy(room.as_mut_ptr(), std::ptr::null(), 8));
            assert!(!try_copy(CONSTANT.as_ptr().cast_mut(), room.as_ptr(), 8));
        }
        assert!(is_writable(room.as_mut_ptr() as u64 + 1, 7) && room == CONSTANT);
        assert!(!is_writable(CONSTANT.as_ptr() as u64, 8) && !is_writable(8, 8));
        assert!(!is_writable(u64::MAX - 8, 8));
    }
}
