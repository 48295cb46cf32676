//! Reading and writing the caller's memory.
//!
//! # Safety
//! Each function takes a pointer that is null, or valid for the given count while the result lives.
//! That of a data buffer must stay valid until its operation completes or its region is closed.

use std::ffi::{CStr, c_char, c_void};

use libfabric_sys::iovec;
use weft_transport::{Buffers, Span};

use crate::error::{Errno, Result};
use crate::limits::IOV_LIMIT;

/// Where a call puts one result. A null one drops it.
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub unsafe fn new(pointer: *mut T) -> Out<T> {
        Out(pointer)
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn put(self, value: T) {
        // SAFETY: `new` was promised room for one.
        unsafe { put(self.0, 0, value) }
    }
}

#[cold]
pub fn null_pointer() -> Errno {
    fault!(EINVAL, "a required pointer is null")
}

#[inline]
pub unsafe fn required<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: see the top of the file.
    unsafe { pointer.as_ref() }.ok_or_else(null_pointer)
}

/// A copy, or zeros for a null pointer.
pub unsafe fn copy<T: Copy + Default>(pointer: *const T) -> T {
    // SAFETY: see the top of the file.
    unsafe { pointer.as_ref() }.copied().unwrap_or_default()
}

/// A structure of which the caller's release has only the first `len` bytes. Any bytes must be valid in a `T`.
pub unsafe fn start_of<T: Default>(pointer: *const T, len: usize) -> Result<T> {
    let mut whole = T::default();
    // SAFETY: see the top of the file, and `whole` has the room.
    unsafe {
        let given = buffer(pointer.cast(), len.min(size_of::<T>()))?;
        Span::new((&raw mut whole).cast(), size_of::<T>()).fill(given.view());
    }
    Ok(whole)
}

/// Writes only the first `len` bytes of a structure.
pub unsafe fn put_start<T>(pointer: *mut T, len: usize, whole: T) {
    // SAFETY: see the top of the file. Padding is copied as it is.
    unsafe {
        pointer
            .cast::<u8>()
            .copy_from((&raw const whole).cast(), len.min(size_of::<T>()))
    }
}

#[inline]
pub unsafe fn array<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null_pointer()),
        // SAFETY: see the top of the file.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count) }),
    }
}

pub unsafe fn text(pointer: *const c_char) -> Option<String> {
    // SAFETY: see the top of the file.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into())
}

/// Writes element `index` of an output, unless the output is null.
#[inline]
pub unsafe fn put<T>(pointer: *mut T, index: usize, value: T) {
    if !pointer.is_null() {
        // SAFETY: see the top of the file.
        unsafe { pointer.add(index).write_unaligned(value) }
    }
}

/// Writes as many of `bytes` as fit, and returns how many that was.
pub unsafe fn put_bytes(pointer: *mut c_void, room: usize, bytes: &[u8]) -> usize {
    let len = bytes.len().min(room);
    if !pointer.is_null() {
        // SAFETY: see the top of the file.
        unsafe { pointer.cast::<u8>().copy_from(bytes.as_ptr(), len) }
    }
    len
}

/// Writes as much of `text` as fits in `room` bytes, with a final zero.
pub unsafe fn put_text(pointer: *mut c_char, room: usize, text: &[u8]) {
    if let Some(room) = room.checked_sub(1) {
        // SAFETY: see the top of the file.
        unsafe { put(pointer, put_bytes(pointer.cast(), room, text), 0) }
    }
}

#[inline(always)]
pub unsafe fn buffer(pointer: *const c_void, len: usize) -> Result<Span<'static>> {
    let is_possible = len == 0 || !pointer.is_null() && len <= isize::MAX as usize;
    require!(is_possible, EINVAL, "a buffer is null or impossibly long");
    // SAFETY: see the top of the file.
    Ok(unsafe { Span::new(pointer.cast_mut().cast(), len) })
}

#[inline(always)]
pub unsafe fn gather(parts: *const iovec, count: usize) -> Result<Buffers> {
    // SAFETY: see the top of the file, which also holds for the pointer in each part.
    unsafe {
        if count == 1 && !parts.is_null() {
            buffer((*parts).iov_base, (*parts).iov_len).map(Buffers::One)
        } else {
            gather_many(parts, count)
        }
    }
}

pub unsafe fn parts<'a>(parts: *const iovec, count: usize) -> Result<&'a [iovec]> {
    require!(
        count <= IOV_LIMIT,
        EINVAL,
        "{count} buffers are more than iov_limit, {IOV_LIMIT}"
    );
    // SAFETY: see the top of the file.
    unsafe { array(parts, count) }
}

#[cold]
unsafe fn gather_many(list: *const iovec, count: usize) -> Result<Buffers> {
    // SAFETY: as in `gather`.
    unsafe {
        let parts = parts(list, count)?.iter();
        parts
            .map(|part| buffer(part.iov_base, part.iov_len))
            .collect()
    }
}
