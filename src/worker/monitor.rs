//! Live reports, for `weft top` and `weft stats`.

use std::cell::LazyCell;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use rustix::net::{SendFlags, SocketFlags, accept_with};
use weft_os::{Credentials, Fd};
use weft_rdm::stats::LIVE_PREFIX;

use super::reports::{Gathered, line};

/// A socket that gives the domain's reports to any process of the same user, or of root, that connects.
pub struct Monitor(Fd);

impl Monitor {
    pub fn open() -> Option<Monitor> {
        let name = format!("{LIVE_PREFIX}{:016x}", weft_os::random().ok()?);
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()?;
        listener.set_nonblocking(true).ok()?;
        Some(Monitor(OwnedFd::from(listener).into()))
    }

    /// `gather` takes the workers' locks, so nobody else who connects gets it called.
    pub fn answer(&self, gather: impl FnOnce() -> Vec<Gathered>) {
        let patience = Some(Duration::from_millis(50));
        let reports = LazyCell::new(|| {
            String::from_iter(gather().into_iter().map(|one| line(one.complete())))
        });
        while let Ok(socket) = accept_with(&self.0, SocketFlags::CLOEXEC).map(UnixStream::from) {
            let asker = Credentials::of_peer(&socket);
            if (asker.is_own_user() || asker.uid == 0) && socket.set_write_timeout(patience).is_ok()
            {
                _ = rustix::net::send(&socket, reports.as_bytes(), SendFlags::NOSIGNAL);
            }
        }
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
