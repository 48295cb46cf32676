//! Waiting for descriptors.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use arrayvec::{ArrayVec, IntoIter};
pub use rustix::event::epoll::EventFlags as Interest;
use rustix::event::epoll::{self, EventData};
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use crate::clock::timespec;
use crate::fork::Fd;

/// Why a sleep ended. One with a timeout is never restarted after a handler, even under `SA_RESTART`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Signal,
    Other,
}

impl Wake {
    pub(crate) fn of<T>(outcome: rustix::io::Result<T>) -> Wake {
        match outcome {
            Err(rustix::io::Errno::INTR) => Wake::Signal,
            _ => Wake::Other,
        }
    }
}

/// Waits until `fd` is readable, a signal arrives or `timeout` has passed.
pub fn wait_readable(fd: BorrowedFd, timeout: Duration) -> Wake {
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    Wake::of(rustix::event::poll(&mut fds, Some(&timespec(timeout))))
}

/// Waits for at most `timeout`, and returns whether the other end of the socket has been closed.
pub fn wait_hung_up(socket: BorrowedFd, timeout: Duration) -> bool {
    let mut fds = [PollFd::new(&socket, PollFlags::empty())];
    rustix::event::poll(&mut fds, Some(&timespec(timeout))) == Ok(1)
}

/// A descriptor that is readable from `signal` until `clear`.
pub struct EventFd(Fd);

impl EventFd {
    pub fn new() -> io::Result<EventFd> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        Ok(EventFd(rustix::event::eventfd(0, flags)?.into()))
    }

    pub fn signal(&self) {
        _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Returns whether it had been signalled.
    pub fn clear(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that becomes readable at a time of the monotonic clock.
pub struct Timer(Fd);

impl Timer {
    pub fn new() -> io::Result<Timer> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Timer(
            rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?.into(),
        ))
    }

    /// Replaces the earlier time, even if that has come.
    pub fn set(&self, nanos: u64) {
        let time = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: (nanos / 1_000_000_000) as _,
                // A time of zero would switch it off.
                tv_nsec: (nanos % 1_000_000_000).max(1) as _,
            },
        };
        _ = rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &time);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set whose members are known by key.
pub struct Poller(Fd);

impl Poller {
    pub fn new() -> io::Result<Poller> {
        Ok(Poller(epoll::create(epoll::CreateFlags::CLOEXEC)?.into()))
    }

    pub fn add(&self, fd: impl AsFd, key: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.0, fd, EventData::new_u64(key), interest)?)
    }

    pub fn change(&self, fd: impl AsFd, key: u64, interest: Interest) {
        _ = epoll::modify(&self.0, fd, EventData::new_u64(key), interest);
    }

    pub fn remove(&self, fd: impl AsFd) {
        _ = epoll::delete(&self.0, fd);
    }

    /// The keys of up to `N` ready members. It waits for the first for at most `timeout`, rounded up
    /// to a millisecond.
    #[inline]
    pub fn ready<const N: usize>(&self, timeout: Duration) -> IntoIter<u64, N> {
        let mut room = [const { MaybeUninit::uninit() }; N];
        let mut keys = ArrayVec::new();
        if let Ok((events, _)) = epoll::wait(&self.0, &mut room, Some(&timespec(timeout))) {
            keys.extend(events.iter().map(|event| event.data.u64()));
        }
        keys.into_iter()
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
