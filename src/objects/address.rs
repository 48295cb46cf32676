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
    /// `FI_ADDR_STR`: a whole name or a socket address, as text.
    Text,
}

/// The longest text that stands for an address, with its final zero.
pub const MAX_TEXT: usize = 256;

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
            FI_ADDR_STR => Format::Text,
            _ => Format::Native,
        }
    }

    pub fn code(self) -> u32 {
        [
            FI_FORMAT_UNSPEC,
            FI_SOCKADDR_IN,
            FI_SOCKADDR_IN6,
            FI_ADDR_STR,
        ][self as usize]
    }

    pub fn is_socket(self) -> bool {
        matches!(self, Format::V4 | Format::V6)
    }

    /// For text, the most.
    pub fn len(self) -> usize {
        match self {
            Format::Text => MAX_TEXT,
            Format::Native => NAME_LEN,
            Format::V4 => size_of::<libc::sockaddr_in>(),
            Format::V6 => size_of::<libc::sockaddr_in6>(),
        }
    }

    pub fn holds(self, ip: IpAddr) -> bool {
        !self.is_socket() || ip.is_ipv4() == (self == Format::V4)
    }

    pub fn encode(self, name: &Name) -> Vec<u8> {
        match self {
            Format::Native => return name.bytes().into(),
            Format::Text if name.is_unresolved() => return format!("{name}\0").into(),
            Format::Text => return (whole_text(name) + "\0").into(),
            Format::V4 | Format::V6 => {}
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
            Format::Text => {
                let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
                let text = String::from_utf8_lossy(text);
                return parse_name(text.trim());
            }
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
            _ if is_text(bytes) => Format::Text,
            libc::AF_UNSPEC => return Ok(None),
            libc::AF_INET => Format::V4,
            libc::AF_INET6 => Format::V6,
            _ => Format::Native,
        };
        format
            .decode(&bytes[..bytes.len().min(format.len())])
            .map(Some)
    }

    /// The first name of this format that a node and a service stand for.
    pub fn resolve(self, node: &str, service: Option<&str>) -> Result<Name> {
        let mut names = resolve(Some(node), service)?.into_iter();
        let place = names.find(|name| self.holds(name.place().ip()));
        place.ok_or_else(|| fault!(EINVAL, "{node:?} has no address of the domain's family"))
    }
}

fn trimmed(text: Option<&str>) -> Option<&str> {
    text.map(str::trim).filter(|text| !text.is_empty())
}

fn whole_text(name: &Name) -> String {
    format!("{name}/{}", hex::encode(name.bytes()))
}

/// For `fi_av_straddr`. A place alone would not lead to the other shards.
pub fn describe(name: &Name) -> String {
    match name.is_shard() {
        true => whole_text(name),
        false => name.to_string(),
    }
}

/// Whether bytes start as one of the text forms does. Neither a pointer nor another form does.
pub fn is_text(bytes: &[u8]) -> bool {
    let starts = |start: &[u8; 7]| {
        bytes
            .get(..7)
            .is_some_and(|own| own.eq_ignore_ascii_case(start))
    };
    [b"weft://", b"fi_sock"].into_iter().any(starts)
}

/// A whole name if the text has one, and otherwise whoever listens at its place.
fn parse_name(text: &str) -> Result<Name> {
    let bad = || {
        fault!(
            EINVAL,
            "bad address {text:?}; use what fi_getname returned, or fi_sockaddr_in://ADDRESS:PORT"
        )
    };
    match text.split('/').nth(4) {
        Some(digits) => Format::Native.decode(&hex::decode(digits).map_err(|_| bad())?),
        None => parse_url(text).map(Name::unresolved).ok_or_else(bad),
    }
}

/// The text form of an address, as `fi_av_straddr` gives it.
fn parse_url(node: &str) -> Option<SocketAddr> {
    node.split_once("://")?
        .1
        .split(['/', '?'])
        .next()?
        .parse()
        .ok()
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

/// The names that a node and a service stand for. No node means any address of this host.
pub fn resolve(node: Option<&str>, service: Option<&str>) -> Result<Vec<Name>> {
    let service = trimmed(service).unwrap_or("0");
    let by_name = || {
        let is_number = service.bytes().all(|byte| byte.is_ascii_digit());
        weft_os::service_port(&service.to_lowercase()).filter(|_| !is_number)
    };
    let port = service.parse().ok().or_else(by_name).ok_or_else(|| {
        fault!(
            ENODATA,
            "the service {service:?} is neither a port number nor a name in /etc/services"
        )
    })?;
    let mut places: Vec<SocketAddr> = match trimmed(node) {
        None => vec![([0u8; 4], port).into(), ([0u8; 16], port).into()],
        Some(node) if parse_url(node).is_some() => return Ok(vec![parse_name(node)?]),
        Some(node) => {
            let places = (node, port).to_socket_addrs();
            places
                .map_err(|error| fault!(ENODATA, "cannot resolve {node:?}: {error}"))?
                .collect()
        }
    };
    places.sort_by_key(SocketAddr::is_ipv6);
    Ok(places.into_iter().map(Name::unresolved).collect())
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
