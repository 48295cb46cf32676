//! Threads, random numbers and the credentials of other processes.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::thread::JoinHandle;

/// A random number that is not 0.
pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}

/// Starts a thread that never receives the application's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    // SAFETY: both sets are valid for the calls, and the caller's mask is put back before returning.
    unsafe {
        let mut all = std::mem::zeroed();
        let mut before = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// The process id at the other end of a Unix socket, if it is our own user's. The id is 0 across
/// PID namespaces, which rustix's type cannot hold.
pub fn own_users_pid(socket: impl AsFd) -> Option<libc::pid_t> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: !0,
        gid: !0,
    };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, out) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the output has the length that is passed.
    unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    (peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
}
