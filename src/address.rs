//! The forms in which applications see addresses.

use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use libfabric_sys::*;
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;
use weft_rdm::Name;
use weft_rdm::name::NAME_LEN;

use crate::error::Result;
use crate::ffi::Arg;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A whole [`Name`].
    Native,
    /// Socket addresses, for applications that ask for them. They stand for bare names.
    V4,
    V6,
}

impl Format {
    /// `wide` decides where the caller leaves the IP version open.
    pub fn from_code(code: u32, wide: bool) -> Option<Format> {
        match code {
            FI_FORMAT_UNSPEC => Some(Format::Native),
            FI_SOCKADDR_IN => Some(Format::V4),
            FI_SOCKADDR_IN6 => Some(Format::V6),
            FI_SOCKADDR | later::SOCKADDR_IP => Some(if wide { Format::V6 } else { Format::V4 }),
            _ => None,
        }
    }

    pub fn code(self) -> u32 {
        [FI_FORMAT_UNSPEC, FI_SOCKADDR_IN, FI_SOCKADDR_IN6][self as usize]
    }

    pub fn len(self) -> usize {
        [
            NAME_LEN,
            size_of::<libc::sockaddr_in>(),
            size_of::<libc::sockaddr_in6>(),
        ][self as usize]
    }

    pub fn holds(self, ip: IpAddr) -> bool {
        self == Format::Native || ip.is_ipv4() == (self == Format::V4)
    }

    pub fn encode(self, name: &Name) -> Vec<u8> {
        if self == Format::Native {
            return name.bytes().into();
        }
        let address = name.place().as_any();
        // SAFETY: a socket address is initialised for its whole length.
        unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), address.addr_len() as usize) }
            .into()
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Name> {
        let name = if self == Format::Native {
            Name::parse(bytes)
        } else {
            // SAFETY: the bytes are readable, and have the length of a socket address.
            let address = (bytes.len() == self.len())
                .then(|| unsafe { SocketAddrAny::read(bytes.as_ptr().cast(), bytes.len() as _) });
            let place = address
                .and_then(|address| SocketAddr::try_from(address).ok())
                .filter(|place| self.holds(place.ip()));
            place
                .map(Name::bare)
                .ok_or("it is not a socket address of the domain's family")
        };
        name.map_err(|why| {
            fault!(
                libc::EINVAL,
                "bad address: {why}; use what fi_getname or fi_getinfo returned"
            )
        })
    }
}

/// An address in an `fi_info` or given to `fi_setname`. Its first bytes tell its format, and zeros there mean that
/// there is none. The length may be that of a larger buffer.
pub fn read_any(address: Arg<c_void>, len: usize) -> Result<Option<Name>> {
    let bytes = if address.raw().is_null() {
        &[]
    } else {
        address.cast::<u8>().array(len)?
    };
    let format = match bytes
        .first_chunk()
        .map_or(libc::AF_UNSPEC, |family| u16::from_ne_bytes(*family).into())
    {
        libc::AF_UNSPEC => return Ok(None),
        libc::AF_INET => Format::V4,
        libc::AF_INET6 => Format::V6,
        _ => Format::Native,
    };
    format.decode(&bytes[..len.min(format.len())]).map(Some)
}

/// The places that a node and a service stand for. No node means any address of this host.
pub fn resolve(
    node: Option<&str>,
    service: Option<&str>,
    numeric: bool,
) -> Result<Vec<SocketAddr>> {
    let [node, service] =
        [node, service].map(|text| text.map(str::trim).filter(|text| !text.is_empty()));
    let port = service.map_or(Ok(0), str::parse::<u16>);
    let port = port.map_err(|_| {
        fault!(
            libc::ENODATA,
            "the service {service:?} is not a port number"
        )
    })?;
    let Some(node) = node else {
        return Ok(vec![
            SocketAddr::new([0; 4].into(), port),
            SocketAddr::new([0; 16].into(), port),
        ]);
    };
    // The text form of an address, as fi_av_straddr gives it.
    if let Some(place) = node
        .split_once("://")
        .and_then(|(_, rest)| rest.split('/').next()?.parse().ok())
    {
        return Ok(vec![place]);
    }
    require!(
        !numeric || node.parse::<IpAddr>().is_ok(),
        libc::ENODATA,
        "the node {node:?} is not an IP address"
    );
    let mut places: Vec<_> = (node, port)
        .to_socket_addrs()
        .map_err(|error| fault!(libc::ENODATA, "cannot resolve {node:?}: {error}"))?
        .collect();
    places.sort_by_key(SocketAddr::is_ipv6);
    Ok(places)
}
