//! The C boundary: pointer casts, the panic guard, and slots for calls that an object does not have.
//!
//! Every entry point trusts what libfabric's man pages ask of the caller: a non-null pointer points to what its
//! type says, and an object is not used after it is closed. [`Arg`] stands for that promise.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use libfabric_sys::*;

use crate::core::{Domain, State};
use crate::error::{Errno, Result};

/// A pointer that a caller of libfabric has passed, for the length of that call.
pub struct Arg<T>(*mut T);

impl<T> Clone for Arg<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Arg<T> {}

/// How a C parameter reaches the body of an [`entry!`]: pointers as [`Arg`]s, and numbers as they are.
pub trait Parameter {
    type Checked;

    /// # Safety
    /// A pointer must be null, or valid as the man page of the call describes.
    unsafe fn checked(self) -> Self::Checked;
}

macro_rules! parameters {
    ([$($kind:tt)*] $($number:ty)*) => {
        $(impl<T> Parameter for *$kind T {
            type Checked = Arg<T>;

            #[inline(always)]
            unsafe fn checked(self) -> Arg<T> {
                Arg(self as *mut T)
            }
        })*
        $(impl Parameter for $number {
            type Checked = $number;

            #[inline(always)]
            unsafe fn checked(self) -> $number {
                self
            }
        })*
    };
}

parameters!([const mut] i32 u32 u64 usize);

impl<T> Arg<T> {
    #[inline]
    pub fn raw(self) -> *mut T {
        self.0
    }

    #[inline]
    pub fn cast<U>(self) -> Arg<U> {
        Arg(self.0.cast())
    }

    /// A pointer that was found inside this argument, and so is under the same promise.
    #[inline]
    pub fn inner<U>(self, pointer: *const U) -> Arg<U> {
        Arg(pointer.cast_mut())
    }

    #[inline]
    pub fn get<'a>(self) -> Option<&'a T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub fn need<'a>(self) -> Result<&'a T> {
        self.get().ok_or_else(null_pointer)
    }

    /// For a structure that the call may update.
    pub fn need_mut<'a>(self) -> Result<&'a mut T> {
        // SAFETY: the caller's promise.
        unsafe { self.0.as_mut() }.ok_or_else(null_pointer)
    }

    #[inline]
    pub fn array<'a>(self, count: usize) -> Result<&'a [T]> {
        match count {
            0 => Ok(&[]),
            // SAFETY: the caller's promise.
            _ => self
                .need()
                .map(|_| unsafe { std::slice::from_raw_parts(self.0, count) }),
        }
    }

    /// Writes element `index` of an output, unless the output is null.
    #[inline]
    pub fn put(self, index: usize, value: T) {
        if !self.0.is_null() {
            // SAFETY: the caller's promise.
            unsafe { self.0.add(index).write_unaligned(value) }
        }
    }
}

impl Arg<c_char> {
    pub fn text(self) -> Option<String> {
        // SAFETY: the caller's promise.
        self.get()
            .map(|_| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }

    /// Writes as much of `text` as fits in `room` bytes, with a final zero.
    pub fn put_text(self, text: &str, room: usize) {
        if let Some(room) = room.checked_sub(1) {
            self.put(self.cast::<c_void>().put_bytes(text.as_bytes(), room), 0);
        }
    }
}

impl Arg<c_void> {
    /// Writes as many of `bytes` as fit, and returns how many that was.
    pub fn put_bytes(self, bytes: &[u8], room: usize) -> usize {
        bytes
            .iter()
            .take(room)
            .enumerate()
            .map(|(index, byte)| self.cast().put(index, *byte))
            .count()
    }

    /// A data buffer, which the caller keeps valid until its operation completes or its region is closed.
    #[inline]
    pub fn buffer(self, len: usize) -> Result<weft_rdm::Span<'static>> {
        require!(
            len == 0 || !self.0.is_null() && len <= isize::MAX as usize,
            libc::EINVAL,
            "a buffer is null or impossibly long"
        );
        // SAFETY: the caller's promise.
        Ok(unsafe { weft_rdm::Span::new(self.0.cast(), len) })
    }
}

#[cold]
fn null_pointer() -> Errno {
    fault!(libc::EINVAL, "a required pointer is null")
}

/// What a C function returns, and so how it reports a failure. Zero is success, so it is never the default.
pub trait Outcome {
    fn failure(code: i32) -> Self;
}

impl Outcome for c_int {
    fn failure(code: i32) -> Self {
        -code
    }
}

impl Outcome for isize {
    fn failure(code: i32) -> Self {
        -code as isize
    }
}

/// A counter's value has no way to say so.
impl Outcome for u64 {
    fn failure(_: i32) -> Self {
        0
    }
}

impl Outcome for *const c_char {
    fn failure(_: i32) -> Self {
        std::ptr::null()
    }
}

#[inline(always)]
pub fn guard<R: Outcome>(body: impl FnOnce() -> Result<R>) -> R {
    let outcome = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || body().unwrap_or_else(|Errno(code)| R::failure(code)),
    ));
    outcome.unwrap_or_else(|_| R::failure(FI_EOTHER))
}

/// Defines C entry points. Each body returns a `Result`, and no panic leaves it.
macro_rules! entry {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        $vis unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            // SAFETY: libfabric's caller makes the promise.
            $(let $arg = unsafe { $crate::ffi::Parameter::checked($arg) };)*
            $crate::ffi::guard(#[inline(always)] || $body)
        }
    )*};
}
pub(crate) use entry;

/// A table of calls that libfabric reads through a mutable pointer, and never writes.
pub const fn table<T>(ops: &'static T) -> *mut T {
    std::ptr::from_ref(ops).cast_mut()
}

/// Fills any slot with a call that answers `-FI_ENOSYS`. libfabric calls most slots without checking them.
pub trait Missing {
    const MISSING: Self;
}

pub const fn missing<F: Missing>() -> Option<F> {
    Some(F::MISSING)
}

macro_rules! missing_calls {
    ($(($($arg:ident)*))*) => {$(
        impl<R: Outcome, $($arg),*> Missing for unsafe extern "C" fn($($arg),*) -> R {
            const MISSING: Self = {
                extern "C" fn refuse<R: Outcome, $($arg),*>($(_: $arg),*) -> R {
                    R::failure(libc::ENOSYS)
                }
                refuse::<R, $($arg),*>
            };
        }
    )*};
}

missing_calls!((A) (A B) (A B C) (A B C D) (A B C D E));

/// The generic calls of an object, to which it adds its own.
pub const fn fid_ops(close: unsafe extern "C" fn(*mut fid) -> c_int) -> fi_ops {
    fi_ops {
        size: size_of::<fi_ops>(),
        close: Some(close),
        bind: missing(),
        control: missing(),
        ops_open: missing(),
        tostr: missing(),
        ops_set: missing(),
    }
}

pub fn header(class: u32, context: Arg<c_void>, ops: &'static fi_ops) -> fid {
    fid {
        fclass: class as usize,
        context: context.raw(),
        ops: table(ops),
    }
}

/// An object as C holds it: libfabric's structure `F`, which starts with a `fid`, and then our `T`.
#[repr(C)]
pub struct Object<F, T> {
    pub fid: F,
    pub inner: T,
}

impl<F, T> Object<F, T> {
    /// Gives a new object to the caller.
    pub fn publish(out: Arg<*mut F>, fid: F, inner: T) -> Result<c_int> {
        out.put(0, Box::into_raw(Box::new(Object { fid, inner })).cast());
        Ok(0)
    }

    /// The object behind the first argument of one of its own calls.
    #[inline]
    pub fn of<'a, P>(this: Arg<P>) -> &'a T {
        // SAFETY: libfabric found the call in this object's table, and only `publish` makes such objects.
        unsafe { &(*this.0.cast::<Self>()).inner }
    }

    /// The object behind any `fid`, if that has the given calls.
    pub fn checked<'a, P>(other: Arg<P>, ops: &'static fi_ops) -> Option<&'a T> {
        other
            .cast::<fid>()
            .get()
            .filter(|header| header.ops == table(ops))
            .map(|_| Self::of(other))
    }

    /// Frees the object, from its own `close`.
    pub fn free(this: Arg<fid>) -> Result<c_int> {
        // SAFETY: `publish` boxed it, and a closed object is not used again.
        drop(unsafe { Box::from_raw(this.0.cast::<Self>()) });
        Ok(0)
    }
}

/// An object that is an entry in its domain's state.
#[derive(Clone)]
pub struct Handle {
    pub domain: Arc<Domain>,
    pub index: usize,
}

impl Handle {
    #[inline(always)]
    pub fn with<R>(&self, act: impl FnOnce(&mut State, usize) -> Result<R>) -> Result<R> {
        self.domain.with(
            #[inline(always)]
            |state| act(state, self.index),
        )
    }

    /// The index of `other`, which must be of this domain.
    pub fn sibling(&self, other: &Handle) -> Result<usize> {
        require!(
            Arc::ptr_eq(&self.domain, &other.domain),
            FI_EDOMAIN,
            "the two objects belong to different domains"
        );
        Ok(other.index)
    }

    /// Closes the object if `remove` agrees. In a forked child it only says so: the state is the parent's.
    pub fn close<F>(
        this: Arg<fid>,
        remove: impl FnOnce(&mut State, usize) -> Result,
    ) -> Result<c_int> {
        let handle = Object::<F, Handle>::of(this);
        if handle.domain.is_inherited() {
            return Ok(0);
        }
        handle.with(remove)?;
        Object::<F, Handle>::free(this)
    }
}

/// Refuses flags outside `allowed`.
#[inline]
pub fn allow_flags(flags: u64, allowed: u64, call: &str) -> Result {
    require!(
        flags & !allowed == 0,
        FI_EBADFLAGS,
        "{call} does not take the flags {:#x}",
        flags & !allowed
    );
    Ok(())
}
