//! Pointers to the objects of libibverbs and librdmacm.

use std::ffi::c_int;
use std::io;

/// Not null, and may go to another thread.
pub struct Ptr<T>(*mut T);

// SAFETY: both libraries allow their objects to be used from any thread, and lock what is shared.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Ptr<T> {
    /// Takes the result of a call that returns null and sets `errno` when it fails.
    pub fn checked(raw: *mut T) -> io::Result<Ptr<T>> {
        if raw.is_null() {
            return Err(io::Error::last_os_error());
        }
        Ok(Ptr(raw))
    }

    pub fn get(&self) -> *mut T {
        self.0
    }
}

/// An object that is destroyed when this is dropped.
pub struct Owned<T, R = c_int>(Ptr<T>, unsafe extern "C" fn(*mut T) -> R);

impl<T, R> Owned<T, R> {
    /// # Safety
    /// `raw` must be null or a new object, and `destroy` the function that ends it.
    pub unsafe fn new(raw: *mut T, destroy: unsafe extern "C" fn(*mut T) -> R) -> io::Result<Self> {
        Ok(Owned(Ptr::checked(raw)?, destroy))
    }

    pub fn get(&self) -> *mut T {
        self.0.get()
    }
}

impl<T, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        unsafe { (self.1)(self.get()) };
    }
}
