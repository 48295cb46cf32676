//! The Unix sockets over which shm connections are made.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::net::{self, *};
use weft_os::Fd;

/// Equal for processes under one running kernel. It only saves useless attempts: a connection proves more.
pub fn host_id() -> u32 {
    let mut hasher = DefaultHasher::new();
    std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_default()
        .hash(&mut hasher);
    hasher.finish() as u32
}

/// In the abstract namespace, which leaves nothing behind but is one per network namespace; or in `folder`.
fn address(folder: Option<&Path>, name: &str) -> io::Result<SocketAddrUnix> {
    Ok(match folder {
        Some(folder) => SocketAddrUnix::new(folder.join(name))?,
        None => SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    })
}

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn socket() -> io::Result<Fd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?.into())
}

pub fn connect(folder: Option<&Path>, name: &str) -> io::Result<Fd> {
    let socket = socket()?;
    net::connect(&socket, &address(folder, name)?)?;
    Ok(socket)
}

pub struct Listener {
    socket: Fd,
    path: Option<PathBuf>,
}

impl Listener {
    pub fn new(folder: Option<&Path>, name: &str) -> io::Result<Listener> {
        let socket = socket()?;
        let path = folder.map(|folder| folder.join(name));
        // A killed process leaves its file behind.
        if let Some(path) = &path
            && let Err(error) = connect(folder, name)
            && error.kind() == io::ErrorKind::ConnectionRefused
        {
            std::fs::remove_file(path)?;
        }
        net::bind(&socket, &address(folder, name)?)?;
        net::listen(&socket, 4096)?;
        Ok(Listener { socket, path })
    }

    pub fn accept(&self) -> io::Result<Fd> {
        Ok(net::accept_with(&self.socket, FLAGS)?.into())
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            _ = std::fs::remove_file(path);
        }
    }
}

pub fn send(socket: &Fd, parts: [&[u8]; 2], files: &[BorrowedFd]) -> io::Result<()> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut room);
    control.push(SendAncillaryMessage::ScmRights(files));
    let parts = parts.map(IoSlice::new);
    net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// One message and its files. A length of 0 is the end.
pub fn receive(socket: &Fd, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let mut parts = [IoSliceMut::new(bytes)];
    let message = net::recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let files = control.drain().flat_map(|item| match item {
        RecvAncillaryMessage::ScmRights(files) => files.collect(),
        _ => Vec::new(),
    });
    Ok((message.bytes, files.collect()))
}
