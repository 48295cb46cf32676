//! The forms in which applications see addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};

use libfabric_sys::*;
use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrArg;
use weft_transport::{BadName, NAME_LEN, Name};

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A whole [`Name`].
    Native,
    /// Socket addresses, for applications that ask for them. They stand for unresolved names.
    V4,
    V6,
}

impl Format {
    pub fn is_known(code: u32) -> bool {
        code == FI_FORMAT_UNSPEC || Format::choose(code, None) != Format::Native
    }

    /// `example` decides where the caller leaves the IP version open.
    pub fn choose(code: u32, example: Option<Name>) -> Format {
        let is_wide = example.is_some_and(|name| name.place().is_ipv6());
        match code {
            FI_SOCKADDR | later::SOCKADDR_IP if is_wide => Format::V6,
            FI_SOCKADDR | later::SOCKADDR_IP | FI_SOCKADDR_IN => Format::V4,
            FI_SOCKADDR_IN6 => Format::V6,
            _ => Format::Native,
        }
    }

    pub fn code(self) -> u32 {
        [FI_FORMAT_UNSPEC, FI_SOCKADDR_IN, FI_SOCKADDR_IN6][self as usize]
    }

    pub fn len(self) -> usize {
        match self {
            Format::Native => NAME_LEN,
            Format::V4 => size_of::<libc::sockaddr_in>(),
            Format::V6 => size_of::<libc::sockaddr_in6>(),
        }
    }

    pub fn holds(self, ip: IpAddr) -> bool {
        self == Format::Native || ip.is_ipv4() == (self == Format::V4)
    }

    pub fn encode(self, name: &Name) -> Vec<u8> {
        if self == Format::Native {
            return name.bytes().into();
        }
        let address = name.place().as_any();
        let len = address.addr_len() as usize;
        // SAFETY: a socket address is initialised for its whole length.
        unsafe { std::slice::from_raw_parts(address.as_ptr().cast(), len) }.into()
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Name> {
        let name = match self {
            Format::Native => Name::parse(bytes).map_err(|bad| {
                if bad == BadName::OtherVersion {
                    log::error!("refusing an address: {}", bad.text());
                }
                bad.text()
            }),
            _ => self
                .decode_socket(bytes)
                .ok_or("it is not a socket address of the domain's family"),
        };
        name.map_err(|why| {
            fault!(
                EINVAL,
                "bad address: {why}; use what fi_getname or fi_getinfo returned"
            )
        })
    }

    fn decode_socket(self, bytes: &[u8]) -> Option<Name> {
        if bytes.len() != self.len() {
            return None;
        }
        // SAFETY: the bytes are readable, and have the length of a socket address.
        let address = unsafe { SocketAddrAny::read(bytes.as_ptr().cast(), bytes.len() as _) };
        let place = SocketAddr::try_from(address).ok()?;
        self.holds(place.ip()).then(|| Name::unresolved(place))
    }

    /// The first bytes tell the format, and zeros there mean that there is no address. More may follow it.
    pub fn decode_any(bytes: &[u8]) -> Result<Option<Name>> {
        let family = bytes.first_chunk().copied().unwrap_or_default();
        let format = match u16::from_ne_bytes(family).into() {
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => Format::V4,
            libc::AF_INET6 => Format::V6,
            _ => Format::Native,
        };
        format
            .decode(&bytes[..bytes.len().min(format.len())])
            .map(Some)
    }

    /// The first place of this format that a node and a service stand for.
    pub fn resolve(self, node: &str, service: Option<&str>) -> Result<SocketAddr> {
        let mut places = resolve(Some(node), service)?.into_iter();
        let place = places.find(|place| self.holds(place.ip()));
        place.ok_or_else(|| fault!(EINVAL, "{node:?} has no address of the domain's family"))
    }
}

fn trimmed(text: Option<&str>) -> Option<&str> {
    text.map(str::trim).filter(|text| !text.is_empty())
}

/// The text form of an address, as `fi_av_straddr` gives it.
fn parse_url(node: &str) -> Option<SocketAddr> {
    node.split_once("://")?.1.split('/').next()?.parse().ok()
}

/// For `FI_NUMERICHOST`.
pub fn check_numeric(node: Option<&str>) -> Result {
    if let Some(node) = trimmed(node) {
        let is_numeric = parse_url(node).is_some() || node.parse::<IpAddr>().is_ok();
        require!(
            is_numeric,
            ENODATA,
            "the node {node:?} is not an IP address"
        );
    }
    Ok(())
}

/// The places that a node and a service stand for. No node means any address of this host.
pub fn resolve(node: Option<&str>, service: Option<&str>) -> Result<Vec<SocketAddr>> {
    let service = trimmed(service);
    let port = service.map_or(Ok(0), str::parse::<u16>);
    let port = port.map_err(|_| fault!(ENODATA, "the service {service:?} is not a port number"))?;
    let Some(node) = trimmed(node) else {
        return Ok(vec![([0u8; 4], port).into(), ([0u8; 16], port).into()]);
    };
    if let Some(place) = parse_url(node) {
        return Ok(vec![place]);
    }
    let places = (node, port).to_socket_addrs();
    let places = places.map_err(|error| fault!(ENODATA, "cannot resolve {node:?}: {error}"))?;
    let mut places: Vec<_> = places.collect();
    places.sort_by_key(SocketAddr::is_ipv6);
    Ok(places)
}

/// The node that is `step` after `first`: the next IP address, or the name with its final number raised.
pub fn nth_node(first: &str, step: usize) -> Result<String> {
    let stem = first.trim_end_matches(|letter: char| letter.is_ascii_digit());
    let width = first.len() - stem.len();
    Ok(
        match (first.parse(), first[stem.len()..].parse::<usize>()) {
            _ if step == 0 => first.into(),
            (Ok(IpAddr::V4(ip)), _) => {
                Ipv4Addr::from(ip.to_bits().wrapping_add(step as _)).to_string()
            }
            (Ok(IpAddr::V6(ip)), _) => {
                Ipv6Addr::from(ip.to_bits().wrapping_add(step as _)).to_string()
            }
            (_, Ok(number)) => format!("{stem}{:0width$}", number.saturating_add(step)),
            _ => {
                return Err(fault!(
                    EINVAL,
                    "cannot count up from the node {first:?}; it must end in a number"
                ));
            }
        },
    )
}
