//! The host's IP addresses.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};

use rustix::net::SocketAddrAny;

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
        ip.is_ipv4() == self.ip.is_ipv4() && (bits(ip) ^ bits(self.ip)).leading_zeros() >= self.prefix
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
    let (mut first, mut found) = (std::ptr::null_mut(), Vec::new());
    // SAFETY: the list is valid from `getifaddrs` until `freeifaddrs`, and its names are C strings.
    unsafe {
        if libc::getifaddrs(&mut first) != 0 {
            return found;
        }
        for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let up = entry.ifa_flags & libc::IFF_UP as u32 != 0;
            if let (true, Some(ip), Some(mask)) = (up, ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask)) {
                let name = CStr::from_ptr(entry.ifa_name).to_string_lossy().into();
                found.push(Interface { name, ip, prefix: bits(mask).leading_ones() });
            }
        }
        libc::freeifaddrs(first);
    }
    found.retain(|interface| !matches!(interface.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    found.sort_by_key(|interface| (interface.ip.is_loopback(), interface.ip.is_ipv6()));
    found
}
