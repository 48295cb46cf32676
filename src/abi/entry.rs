//! The way in from C. [`entry`] makes a slot of a libfabric table from an ordinary function: it
//! converts each argument by [`Parameter`], turns the `Result` into a return code, and stops panics.

use std::ffi::{c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use libfabric_sys::*;

use super::memory::{self, Out};
use crate::error::Result;
use crate::objects::Context;

/// A type that a function may take where C passes a `Raw`.
pub trait Parameter<Raw>: Sized {
    /// # Safety
    /// `raw` must be valid as the man page of the call describes, for as long as the result lives.
    unsafe fn from_raw(raw: Raw) -> Result<Self>;
}

/// Each line reads: from a C type, to a Rust type, by a conversion.
macro_rules! parameters {
    ($([$($generics:tt)*] $from:ty => $to:ty, |$raw:pat_param| $convert:expr;)*) => {$(
        impl<$($generics)*> Parameter<$from> for $to {
            #[inline(always)]
            #[allow(unused_unsafe)]
            unsafe fn from_raw($raw: $from) -> Result<Self> {
                // SAFETY: the caller's promise.
                unsafe { $convert }
            }
        }
    )*};
}

parameters! {
    [T] T => T, |raw| Ok(raw);
    [] *mut c_void => Context, |raw| Ok(raw.into());
    [] *const c_char => Option<String>, |raw| Ok(memory::text(raw));
    [T: Copy] *const T => &T, |raw| memory::required(raw);
    [T: Copy] *mut T => &T, |raw| memory::required(raw);
    [T: Copy] *mut T => &mut T, |raw| raw.as_mut().ok_or_else(memory::null_pointer);
    [T] *const T => Option<&T>, |raw| Ok(raw.as_ref());
    [T] *mut T => Option<&T>, |raw| Ok(raw.as_ref());
    [T] *mut T => Option<&mut T>, |raw| Ok(raw.as_mut());
    [T] *mut T => Out<T>, |raw| Ok(Out::new(raw));
}

impl From<*mut c_void> for Context {
    fn from(pointer: *mut c_void) -> Context {
        Context(pointer as u64)
    }
}

/// What a C function returns, and so how it reports a failure.
pub trait Returned {
    fn failure(code: i32) -> Self;
}

/// What a function may give where C expects an `R`.
pub trait Success<R> {
    fn into_raw(self) -> R;
}

/// Each line reads: a C type, its failure, and the Rust types that become it.
macro_rules! returns {
    ($($raw:ty, |$code:pat_param| $failure:expr, $(|$value:ident: $from:ty| $success:expr),*;)*) => {$(
        impl Returned for $raw {
            fn failure($code: i32) -> $raw {
                $failure
            }
        }
        $(impl Success<$raw> for $from {
            fn into_raw(self) -> $raw {
                let $value = self;
                $success
            }
        })*
    )*};
}

returns! {
    c_int, |code| -code, |_done: ()| 0, |count: usize| count as c_int;
    isize, |code| -code as isize, |_done: ()| 0, |count: usize| count as isize;
    // A counter's value has no way to say that the call failed.
    u64, |_| 0, |value: u64| value;
    *const c_char, |_| std::ptr::null(), |text: *const c_char| text;
}

#[inline(always)]
fn guard<R: Returned, T: Success<R>>(body: impl FnOnce() -> Result<T>) -> R {
    let outcome = catch_unwind(AssertUnwindSafe(
        #[inline(always)]
        || body().map_or_else(|error| R::failure(error.code()), T::into_raw),
    ));
    outcome.unwrap_or_else(|_| R::failure(FI_EOTHER))
}

/// A C function that can be made from the Rust function `F`, which takes `Args`.
pub trait Slot<F, Args> {
    const CALL: Self;
}

/// The slot that runs `function`. If that has fewer parameters than the slot, its second stands for
/// two or three of the slot's, as an operation's local memory does.
///
/// # Safety
/// The result must go in the slot whose man page `function` implements, in the table of the kind of
/// object that it takes first.
pub const unsafe fn entry<F: Copy, Args, S: Slot<F, Args>>(_function: F) -> Option<S> {
    const { assert!(size_of::<F>() == 0) };
    Some(S::CALL)
}

macro_rules! slot {
    ($([$($raw:ident)+] $arg:ident)*) => {
        #[allow(non_snake_case, unused_parens)]
        impl<F, T: Success<R>, R: Returned, $($($raw,)+ $arg: Parameter<($($raw),+)>),*>
            Slot<F, ($($arg,)*)> for unsafe extern "C" fn($($($raw),+),*) -> R
        where
            F: Copy + Fn($($arg),*) -> Result<T>,
        {
            const CALL: Self = {
                unsafe extern "C" fn call<F, T, R, $($($raw,)+ $arg),*>($($($raw: $raw),+),*) -> R
                where
                    F: Copy + Fn($($arg),*) -> Result<T>,
                    T: Success<R>,
                    R: Returned,
                    $($arg: Parameter<($($raw),+)>),*
                {
                    // SAFETY: `entry` was given an `F`, which has no bytes and may be copied. The
                    // arguments are under the caller's promise.
                    guard(#[inline(always)] || unsafe {
                        std::mem::zeroed::<F>()($($arg::from_raw(($($raw),+))?),*)
                    })
                }
                call::<F, T, R, $($($raw,)+ $arg),*>
            };
        }
    };
}

/// Slots of every length up to that of the list.
macro_rules! slots {
    (@ $($raw:ident $arg:ident)*) => {
        slot!([C] A $([$raw] $arg)*);
        slot!([C] A [X Y] B $([$raw] $arg)*);
        slot!([C] A [X Y Z] B $([$raw] $arg)*);
    };
    () => { slots!(@); };
    ($raw:ident $arg:ident $($rest:ident)*) => {
        slots!(@ $raw $arg $($rest)*);
        slots!($($rest)*);
    };
}

slots!(C1 A1 C2 A2 C3 A3 C4 A4 C5 A5 C6 A6 C7 A7 C8 A8 C9 A9 Ca Aa Cb Ab Cc Ac Cd Ad Ce Ae Cf Af);

/// Fills a slot with a call that answers `-FI_ENOSYS`. libfabric calls most without checking them.
pub const fn missing<S: Missing>() -> Option<S> {
    Some(S::CALL)
}

pub trait Missing {
    const CALL: Self;
}

macro_rules! missing_calls {
    ($(($($arg:ident)*))*) => {$(
        impl<R: Returned, $($arg),*> Missing for unsafe extern "C" fn($($arg),*) -> R {
            const CALL: Self = {
                extern "C" fn refuse<R: Returned, $($arg),*>($(_: $arg),*) -> R {
                    R::failure(libc::ENOSYS)
                }
                refuse::<R, $($arg),*>
            };
        }
    )*};
}

missing_calls!((A) (A B) (A B C) (A B C D) (A B C D E));

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_turns_results_and_panics_into_codes() {
        fn half(number: &u32) -> Result<usize> {
            assert!(*number != 13, "a fault for the test");
            Ok(*number as usize / 2)
        }
        // SAFETY: the slot is called just below.
        let slot: unsafe extern "C" fn(*const u32) -> c_int = unsafe { entry(half) }.unwrap();
        // SAFETY: each pointer is null or to a number.
        let codes = unsafe { [slot(&8), slot(std::ptr::null()), slot(&13)] };
        assert_eq!(codes, [4, -libc::EINVAL, -FI_EOTHER]);
    }
}
