//! libfabric's error codes.

use std::num::NonZeroI32;

use libfabric_sys::*;
use weft_rdm::Error;

/// A positive `FI_E*` code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(NonZeroI32);

impl Errno {
    pub const AGAIN: Errno = Errno::new(libc::EAGAIN);

    pub const fn new(code: i32) -> Errno {
        Errno(NonZeroI32::new(code).expect("zero is not an error"))
    }

    pub fn code(self) -> i32 {
        self.0.get()
    }
}

/// The names that `fault!` takes.
pub mod codes {
    pub use libc::{
        EACCES, EADDRNOTAVAIL, EBUSY, EINVAL, EMSGSIZE, ENODATA, ENOENT, ENOSPC, ENOSYS,
        EOPNOTSUPP, EPERM,
    };
    pub use libfabric_sys::*;
}

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// An error whose cause goes to libfabric's log.
macro_rules! fault {
    ($code:ident, $($cause:tt)*) => {{
        $crate::error::log_cause(format_args!($($cause)*));
        $crate::error::Errno::new($crate::error::codes::$code)
    }};
}

/// Returns a `fault!` unless the condition holds.
macro_rules! require {
    ($condition:expr, $($fault:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(fault!($($fault)*));
        }
    };
}

/// Refuses flags outside `allowed`.
#[inline(always)]
pub fn allow_flags(flags: u64, allowed: u64, call: &str) -> Result {
    #[cold]
    fn refuse(excess: u64, call: &str) -> Errno {
        fault!(FI_EBADFLAGS, "{call} does not take the flags {excess:#x}")
    }
    match flags & !allowed {
        0 => Ok(()),
        excess => Err(refuse(excess, call)),
    }
}

#[cold]
pub fn log_cause(cause: std::fmt::Arguments) {
    log::warn!("{cause}");
}

impl From<Error> for Errno {
    fn from(error: Error) -> Errno {
        Errno::new(match error {
            Error::Again => libc::EAGAIN,
            Error::Truncated => FI_ETRUNC,
            Error::Cancelled => libc::ECANCELED,
            Error::NoMessage => libc::ENOMSG,
            Error::PeerGone | Error::Reset => libc::ECONNRESET,
            Error::TimedOut => libc::ETIMEDOUT,
            Error::NoRoute => libc::EHOSTUNREACH,
            Error::Denied => libc::ECONNREFUSED,
            Error::BadKey => libc::EKEYREJECTED,
            Error::OutOfRange | Error::Forbidden => libc::EACCES,
            Error::Exhausted => libc::ENOMEM,
            Error::CopyFailed => libc::EIO,
        })
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Errno {
        let code = error
            .raw_os_error()
            .filter(|code| *code != 0)
            .unwrap_or(libc::EIO);
        if matches!(code, libc::EMFILE | libc::ENFILE) {
            log::error!(
                "out of file descriptors: RLIMIT_NOFILE is too low; raise it with ulimit -n"
            );
        }
        log::warn!("{error}");
        Errno::new(code)
    }
}

/// A setting or a host that weft cannot work with. The user must see this even with libfabric's log off.
pub fn unusable(code: i32, cause: &str) -> Errno {
    log::error!("{cause}");
    Errno::new(code)
}
