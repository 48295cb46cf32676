//! IP addresses: this host's own, and the names of others.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::ptr::null_mut;
use std::time::Duration;

use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;

#[derive(Clone, Debug)]
pub struct Interface {
    pub name: String,
    pub ip: IpAddr,
    pub prefix: u32,
}

fn bits(ip: IpAddr) -> u128 {
    match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    }
}

impl Interface {
    /// Whether `ip` is in the interface's subnet.
    pub fn is_near(&self, ip: IpAddr) -> bool {
        ip.is_ipv4() == self.ip.is_ipv4()
            && (bits(ip) ^ bits(self.ip)).leading_zeros() >= self.prefix
    }
}

/// # Safety
/// `address` must be null or point to a whole socket address of its family.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise; the length read is that of the family.
    let any = unsafe {
        let len = match i32::from(address.as_ref()?.sa_family) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
            _ => return None,
        };
        SocketAddrAny::read(address.cast(), len as _)
    };
    SocketAddr::try_from(any).ok().map(|address| address.ip())
}

/// The addresses of interfaces that are up: IPv4 first, loopback last, and no link-local IPv6.
pub fn interfaces() -> Vec<Interface> {
    let mut first = null_mut();
    let mut found = Vec::new();
    // SAFETY: the list is valid from `getifaddrs` until `freeifaddrs`, and its names are C strings.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            if entry.ifa_flags & libc::IFF_UP as u32 != 0
                && let Some(ip) = ip_of(entry.ifa_addr)
                && let Some(mask) = ip_of(entry.ifa_netmask)
            {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into();
                found.push(Interface {
                    name,
                    ip,
                    prefix: bits(mask).leading_ones(),
                });
            }
        }
        libc::freeifaddrs(first);
    }
    found.retain(|interface| !matches!(interface.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    found.sort_by_key(|interface| (interface.ip.is_loopback(), interface.ip.is_ipv6()));
    found
}

/// Whether a socket could be bound to `ip` on this host.
pub fn is_own_address(ip: IpAddr) -> bool {
    ip.is_loopback() || ip.is_unspecified() || interfaces().iter().any(|own| own.ip == ip)
}

/// The TCP port of a service such as `ssh`.
pub fn service_port(name: &str) -> Option<u16> {
    let (name, mut found) = (std::ffi::CString::new(name).ok()?, null_mut());
    // SAFETY: zeros are valid hints. A result has an address of the family that they ask for, and is freed once read.
    unsafe {
        let hints = libc::addrinfo {
            ai_family: libc::AF_INET,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        if libc::getaddrinfo(std::ptr::null(), name.as_ptr(), &hints, &mut found) != 0 {
            return None;
        }
        let port = (*(*found).ai_addr.cast::<libc::sockaddr_in>()).sin_port;
        libc::freeaddrinfo(found);
        Some(u16::from_be(port))
    }
}

/// The name of the host at `ip`, if the resolver has one within `patience`. It may be cut off along with the host.
pub fn host_name(ip: IpAddr, patience: Duration) -> Option<String> {
    let (sender, answer) = std::sync::mpsc::channel();
    let look_up = move || {
        let address = SocketAddr::new(ip, 0).as_any();
        let mut name = [0u8; libc::NI_MAXHOST as usize];
        // SAFETY: the address and the output have the lengths that are passed.
        let failed = unsafe {
            libc::getnameinfo(
                address.as_ptr().cast(),
                address.addr_len(),
                name.as_mut_ptr().cast(),
                libc::NI_MAXHOST,
                null_mut(),
                0,
                libc::NI_NAMEREQD,
            )
        };
        let name = CStr::from_bytes_until_nul(&name)
            .ok()
            .filter(|_| failed == 0);
        _ = sender.send(name.map(|name| name.to_string_lossy().into_owned()));
    };
    crate::process::spawn("weft-lookup", look_up).ok()?;
    answer.recv_timeout(patience).ok()?
}
