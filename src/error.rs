//! libfabric's error codes.

use libfabric_sys::*;
use weft_rdm::Error;

/// A positive `FI_E*` code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub i32);

pub type Result<T = ()> = std::result::Result<T, Errno>;

/// An error whose cause goes to libfabric's log.
macro_rules! fault {
    ($code:expr, $($cause:tt)*) => {{
        $crate::error::log_cause(format_args!($($cause)*));
        $crate::error::Errno($code as i32)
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

#[cold]
pub fn log_cause(cause: std::fmt::Arguments) {
    log::warn!("{cause}");
}

impl From<Error> for Errno {
    fn from(error: Error) -> Errno {
        Errno(match error {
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
        })
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Errno {
        let code = error.raw_os_error().unwrap_or(libc::EIO);
        if matches!(code, libc::EMFILE | libc::ENFILE) {
            log::error!(
                "out of file descriptors: RLIMIT_NOFILE is too low; raise it with ulimit -n"
            );
        }
        fault!(code, "{error}")
    }
}

/// A setting or a host that weft cannot work with. The user must see this even with libfabric's log off.
pub fn unusable(code: i32, cause: &str) -> Errno {
    log::error!("{cause}");
    Errno(code)
}
