//! System calls on TCP sockets. Those for data take spans, which rustix's slices cannot stand for.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use weft_os::Fd;
use weft_transport::{Span, View};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Up to this length, joining a header and its body costs less than having the kernel gather them.
const JOINED: usize = 256;

pub fn open(ip: IpAddr) -> io::Result<Fd> {
    let family = match ip {
        IpAddr::V4(_) => AddressFamily::INET,
        IpAddr::V6(_) => AddressFamily::INET6,
    };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    // Accepted sockets inherit these. Keep-alives free the slot of an idle connection to a host that has vanished.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepcnt(&socket, 4)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket.into())
}

pub fn bound(place: SocketAddr) -> io::Result<Fd> {
    let socket = open(place.ip())?;
    net::bind(&socket, &place)?;
    Ok(socket)
}

pub fn remote_ip(socket: &Fd) -> Option<IpAddr> {
    let remote = SocketAddr::try_from(net::getpeername(socket).ok()??).ok()?;
    Some(remote.ip().to_canonical())
}

/// How many bytes a call moved, which is 0 if it would block.
fn moved(count: isize) -> io::Result<usize> {
    match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        other => other,
    }
}

fn iovec(bytes: View) -> libc::iovec {
    libc::iovec {
        iov_base: bytes.ptr() as _,
        iov_len: bytes.len(),
    }
}

fn message(parts: &mut [libc::iovec; 2]) -> libc::msghdr {
    libc::msghdr {
        msg_iov: parts.as_mut_ptr(),
        msg_iovlen: 2,
        // SAFETY: a message header is plain data, and all zeros is an empty one.
        ..unsafe { std::mem::zeroed() }
    }
}

#[inline]
pub fn send(socket: &Fd, header: View, body: View) -> io::Result<usize> {
    let socket = socket.as_fd().as_raw_fd();
    if header.len() + body.len() <= JOINED {
        let mut record = [0; JOINED];
        let to = Span::from(&mut record[..]);
        let len = to.fill(header) + to.skip(header.len()).fill(body);
        // SAFETY: the record has that many bytes.
        return moved(unsafe { libc::send(socket, to.ptr().cast(), len, libc::MSG_NOSIGNAL) });
    }
    let mut parts = [header, body].map(iovec);
    // SAFETY: a view's bytes can be read.
    moved(unsafe { libc::sendmsg(socket, &message(&mut parts), libc::MSG_NOSIGNAL) })
}

/// Fills `first`, and then `second`.
#[inline]
pub fn receive(socket: &Fd, first: Span, second: Span) -> io::Result<usize> {
    let socket = socket.as_fd().as_raw_fd();
    if first.is_empty() {
        // SAFETY: a span's bytes can be written.
        return moved(unsafe { libc::recv(socket, second.ptr().cast(), second.len(), 0) });
    }
    let mut parts = [first.view(), second.view()].map(iovec);
    // SAFETY: as above.
    moved(unsafe { libc::recvmsg(socket, &mut message(&mut parts), 0) })
}

/// How many times in a row the kernel has retransmitted or probed with no answer.
pub fn retries(socket: &Fd) -> u8 {
    let socket = socket.as_fd().as_raw_fd();
    // SAFETY: the structure is plain data, and has the length that is passed.
    let info = unsafe {
        let mut info = std::mem::zeroed::<libc::tcp_info>();
        let mut len = size_of_val(&info) as _;
        let out = (&raw mut info).cast();
        libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, out, &mut len);
        info
    };
    info.tcpi_retransmits.max(info.tcpi_probes)
}

/// Whether the socket holds bytes that the other host has not acknowledged.
pub fn has_unacknowledged(socket: &Fd) -> bool {
    let mut queued: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
    queued > 0
}
