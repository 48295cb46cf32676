//! An endpoint's address.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::link::Link;

/// Changes with any change to names, handshakes, frames or datagrams that an earlier release could
/// not ignore.
pub const WIRE_VERSION: u8 = 2;
pub const NAME_LEN: usize = size_of::<Name>();
pub const MAX_RAILS: usize = 4;
const MAGIC: u8 = b'w';
/// In `links`: the endpoint was given its main address to listen at, so an unresolved name reaches it there alone.
const BOUND: u8 = 0x80;

/// The 64 bytes that applications exchange.
///
/// An *unresolved* name has a place but no incarnation: it stands for whoever listens there.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Name {
    magic: u8,
    version: u8,
    /// One bit per [`Link`] that the endpoint listens on, and [`BOUND`].
    links: u8,
    ip_count: u8,
    /// The service number: the rdma_cm port, and the alias on shm.
    pub port: U16,
    pub tcp_port: U16,
    /// Random and never 0, except in an unresolved name.
    pub incarnation: U64,
    /// Equal on endpoints that run under one kernel.
    pub host: U32,
    /// The datagram queue pair on the first rail, or 0.
    pub datagram_qp: U32,
    pub datagram_lid: U16,
    pub datagram_mtu: u8,
    /// Bit `i` is set if address `i` is IPv6.
    wide: u8,
    /// The main address, then one per rail, packed.
    ips: [u8; 36],
}

impl Name {
    pub fn new(incarnation: u64, main: IpAddr, port: u16) -> Name {
        let mut name = Name {
            magic: MAGIC,
            version: WIRE_VERSION,
            ..Name::new_zeroed()
        };
        name.incarnation = incarnation.into();
        name.port = port.into();
        name.tcp_port = port.into();
        name.add_rail(main);
        name
    }

    pub fn unresolved(place: SocketAddr) -> Name {
        let mut name = Name::new(0, place.ip(), place.port());
        name.add_rail(place.ip());
        for link in Link::CONNECTED {
            name.add_link(link);
        }
        name
    }

    /// What [`parse`](Self::parse) says of the one fault that is an administrator's and not a programmer's.
    pub const OTHER_VERSION: &str =
        "it is from a weft release with another wire protocol; use one release on all ranks";

    pub fn parse(bytes: &[u8]) -> Result<Name, &'static str> {
        let name = Name::read_from_bytes(bytes).map_err(|_| "it is not 64 bytes long")?;
        if name.magic != MAGIC {
            Err("it is not a weft address")
        } else if name.version != WIRE_VERSION {
            Err(Name::OTHER_VERSION)
        } else if !(1..=MAX_RAILS + 1).contains(&name.ip_count.into())
            || name.packed_len() > name.ips.len()
        {
            Err("its list of IP addresses is damaged")
        } else {
            Ok(name)
        }
    }

    pub fn bytes(&self) -> &[u8] {
        self.as_bytes()
    }

    pub fn id(&self) -> u64 {
        self.incarnation.get()
    }

    pub fn is_unresolved(&self) -> bool {
        self.id() == 0
    }

    pub fn add_link(&mut self, link: Link) {
        self.links |= 1 << link as u8;
    }

    pub fn has_link(&self, link: Link) -> bool {
        self.links & 1 << link as u8 != 0
    }

    pub fn bind(&mut self) {
        self.links |= BOUND;
    }

    pub fn is_bound(&self) -> bool {
        self.links & BOUND != 0
    }

    fn width(&self, index: u8) -> usize {
        if self.wide & 1 << index == 0 { 4 } else { 16 }
    }

    fn packed_len(&self) -> usize {
        (0..self.ip_count).map(|index| self.width(index)).sum()
    }

    /// Returns false if the name has no room for the address.
    pub fn add_rail(&mut self, ip: IpAddr) -> bool {
        let octets = match ip {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let at = self.packed_len();
        let room = self
            .ips
            .get_mut(at..at + octets.len())
            .filter(|_| usize::from(self.ip_count) <= MAX_RAILS);
        let Some(room) = room else { return false };
        room.copy_from_slice(&octets);
        self.wide |= u8::from(ip.is_ipv6()) << self.ip_count;
        self.ip_count += 1;
        true
    }

    #[inline]
    fn ip(&self, index: u8) -> IpAddr {
        let at = (0..index).map(|before| self.width(before)).sum();
        let rest = self.ips.get(at..).unwrap_or_default();
        match self.width(index) {
            4 => rest.first_chunk::<4>().copied().unwrap_or_default().into(),
            _ => rest.first_chunk::<16>().copied().unwrap_or_default().into(),
        }
    }

    /// The address that tcp uses and that stands in a socket-style name.
    pub fn place(&self) -> SocketAddr {
        SocketAddr::new(self.ip(0), self.port.get())
    }

    pub fn rails(&self) -> impl ExactSizeIterator<Item = IpAddr> {
        (1..self.ip_count).map(|index| self.ip(index))
    }

    /// Where an unresolved name leads. As with sockets, no address means this host.
    pub fn target(&self) -> SocketAddr {
        let ip = match self.place().ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        };
        SocketAddr::new(ip, self.port.get())
    }

    /// The places at which an unresolved name is sure to mean this endpoint.
    pub fn places(&self) -> impl Iterator<Item = SocketAddr> {
        let count = if self.is_bound() { 1 } else { self.ip_count };
        (0..count).map(|index| SocketAddr::new(self.ip(index), self.port.get()))
    }

    /// Whether it serves `place`, which is an address of its host.
    pub fn listens_at(&self, place: SocketAddr) -> bool {
        if self.is_bound() {
            self.place() == place
        } else {
            self.port == place.port()
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "weft://{}", self.place())?;
        if self.is_unresolved() {
            Ok(())
        } else {
            write!(f, "/{:016x}", self.id())
        }
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_of_both_families_survive_packing() {
        let ips: Vec<IpAddr> = ["fd00::1", "10.0.0.1", "fd00::2"]
            .iter()
            .map(|ip| ip.parse().unwrap())
            .collect();
        let mut name = Name::new(7, ips[0], 99);
        assert!(name.add_rail(ips[1]) && name.add_rail(ips[2]));
        assert!(!name.add_rail(ips[1]), "all 36 bytes are taken");
        let name = Name::parse(name.bytes()).unwrap();
        assert_eq!(name.rails().collect::<Vec<_>>(), ips[1..]);
        assert_eq!(name.to_string(), "weft://[fd00::1]:99/0000000000000007");
    }

    #[test]
    fn damage_is_named() {
        let good = Name::new(7, Ipv4Addr::LOCALHOST.into(), 1);
        assert!(
            Name::parse(&[0; 64])
                .unwrap_err()
                .contains("not a weft address")
        );
        assert!(
            Name::parse(
                Name {
                    version: 200,
                    ..good
                }
                .bytes()
            )
            .unwrap_err()
            .contains("wire protocol")
        );
        assert!(
            Name::parse(
                Name {
                    ip_count: 5,
                    wide: 31,
                    ..good
                }
                .bytes()
            )
            .unwrap_err()
            .contains("damaged")
        );
    }
}
