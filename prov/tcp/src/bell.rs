//! How one end wakes the other. The progress thread does not wait on a polling process's connections, since each
//! record would wake it. It waits on this UDP socket, whose datagrams say nothing but "poll".

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, RecvFlags, SendFlags};
use weft_os::Fd;

use crate::ports::Ports;

/// How many datagrams one visit takes. Each new one causes another.
const BATCH: usize = 256;

pub struct Bell {
    socket: Fd,
    port: u16,
}

impl Bell {
    pub fn open(ip: IpAddr, ports: &Ports) -> io::Result<Bell> {
        let socket = ports.take(|port| UdpSocket::bind((ip, port)))?;
        socket.set_nonblocking(true)?;
        Ok(Bell {
            port: socket.local_addr()?.port(),
            socket: OwnedFd::from(socket).into(),
        })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// It may not arrive, as through a firewall. The peer then only notices later.
    pub fn ring(&self, peer: SocketAddr) {
        _ = net::sendto(&self.socket, &[0], SendFlags::empty(), &peer);
    }

    pub fn silence(&self) {
        _ = (0..BATCH).all(|_| net::recv(&self.socket, &mut [0], RecvFlags::empty()).is_ok());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
