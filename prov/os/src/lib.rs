//! What weft's links share of the operating system.

mod fork;
pub mod futex;
mod interfaces;
mod mapping;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::thread::JoinHandle;

pub use fork::{Fd, PerProcess, Private, generation};
pub use interfaces::{Interface, host_name, interfaces, is_own_address};
pub use mapping::Mapping;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll};
use weft_rdm::{SECOND, Time};

pub fn now() -> Time {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as Time * SECOND + time.tv_nsec as Time
}

fn timespec(span: Time) -> Timespec {
    Timespec {
        tv_sec: (span / SECOND) as _,
        tv_nsec: (span % SECOND) as _,
    }
}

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
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = std::thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        thread
    }
}

/// The process id at the other end of a Unix socket, if it is our own user's. The id is 0 across PID namespaces.
pub fn own_users_pid(socket: impl AsFd) -> Option<libc::pid_t> {
    let (mut peer, mut len) = (
        libc::ucred {
            pid: 0,
            uid: !0,
            gid: !0,
        },
        size_of::<libc::ucred>() as libc::socklen_t,
    );
    // SAFETY: the output has the length that is passed.
    unsafe {
        libc::getsockopt(
            socket.as_fd().as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    (peer.uid == rustix::process::geteuid().as_raw()).then_some(peer.pid)
}

/// Waits until `fd` is readable, a signal arrives or `timeout` has passed.
pub fn wait_readable(fd: BorrowedFd, timeout: Time) -> Wake {
    Wake::of(rustix::event::poll(
        &mut [PollFd::new(&fd, PollFlags::IN)],
        Some(&timespec(timeout.min(3600 * SECOND))),
    ))
}

/// Why a sleep ended. One with a timeout is never restarted after a handler, even under `SA_RESTART`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Signal,
    Other,
}

impl Wake {
    fn of<T>(outcome: rustix::io::Result<T>) -> Wake {
        if matches!(outcome, Err(rustix::io::Errno::INTR)) {
            Wake::Signal
        } else {
            Wake::Other
        }
    }
}

/// A descriptor that is readable from `ring` until `clear`.
pub struct Bell(Fd);

impl Bell {
    pub fn new() -> io::Result<Bell> {
        Ok(Bell(
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into(),
        ))
    }

    pub fn ring(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Returns whether it had been rung.
    pub fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set whose members are known by number.
pub struct Poller(Fd);

pub use epoll::EventFlags as Interest;

impl Poller {
    pub fn new() -> io::Result<Poller> {
        Ok(Poller(epoll::create(epoll::CreateFlags::CLOEXEC)?.into()))
    }

    pub fn add(&self, fd: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(
            &self.0,
            fd,
            epoll::EventData::new_u64(key),
            interest,
        )?)
    }

    pub fn change(&self, fd: impl AsFd, key: u64, interest: Interest) {
        _ = epoll::modify(&self.0, fd, epoll::EventData::new_u64(key), interest);
    }

    pub fn remove(&self, fd: impl AsFd) {
        _ = epoll::delete(&self.0, fd);
    }

    /// The keys of up to `N` ready members, waiting at most `timeout`, rounded up to a millisecond, for the first.
    pub fn ready<const N: usize>(&self, timeout: Time) -> impl Iterator<Item = u64> + use<N> {
        let mut room = [const { std::mem::MaybeUninit::uninit() }; N];
        let mut keys = [None; N];
        if let Ok((events, _)) = epoll::wait(
            &self.0,
            &mut room,
            Some(&timespec(timeout.min(3600 * SECOND))),
        ) {
            keys.iter_mut()
                .zip(events)
                .for_each(|(key, event)| *key = Some(event.data.u64()));
        }
        keys.into_iter().map_while(|key| key)
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
