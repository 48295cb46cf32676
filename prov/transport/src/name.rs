//! An endpoint's address.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::link::Link;
use crate::port::{Port, gid_of};

/// Changes with any change to names, handshakes, frames or datagrams that an earlier release could
/// not ignore.
pub const WIRE_VERSION: u8 = 2;
pub const NAME_LEN: usize = size_of::<Name>();
pub const MAX_RAILS: usize = 4;
/// The most addresses of RDMA ports that a name lists.
pub const MAX_PORTS: usize = 7;
const MAGIC: u8 = b'w';
/// In `links`: the endpoint was given its main address to listen at, so an unresolved name reaches it there alone.
const BOUND: u8 = 0x80;
/// In `links`: the main address is IPv6.
const WIDE: u8 = 0x40;
/// In `links`: it is one of the shards of a scalable endpoint. The incarnation's lowest four bits say which, and the
/// next four which is the last.
const SHARD: u8 = 0x20;
/// In `links`: all but the incarnation is another shard's, which will tell the real name. It is never sent.
const BORROWED: u8 = 0x10;
pub const MAX_SHARDS: usize = 16;

/// The 48 bytes that applications exchange.
///
/// An *unresolved* name has a place but no incarnation: it stands for whoever listens there.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Name {
    magic: u8,
    version: u8,
    /// One bit per [`Link`] that the endpoint listens on, [`BOUND`] and [`WIDE`].
    links: u8,
    /// How many ports are listed, in the low half, and [`datagram_mtu`](Self::datagram_mtu) in the high one.
    shape: u8,
    /// The service number: the rdma_cm port, and the alias on shm.
    pub port: U16,
    /// An endpoint on verbs has one even without the tcp link, to answer probes and inquiries. 0 for none.
    pub tcp_port: U16,
    /// Random and never 0, except in an unresolved name.
    pub incarnation: U64,
    /// Equal on endpoints that run under one kernel.
    pub host: U32,
    /// The main address, and then the ports.
    packed: [u8; 28],
}

/// Why bytes are no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadName {
    Foreign,
    /// The one fault that is an administrator's and not a programmer's.
    OtherVersion,
    Length,
    Damaged,
}

impl BadName {
    pub fn text(self) -> &'static str {
        match self {
            BadName::Foreign => "it is not a weft address",
            BadName::OtherVersion => {
                "it is from a weft release with another wire protocol; use one release on all ranks"
            }
            BadName::Length => "it is not 48 bytes long",
            BadName::Damaged => "its list of ports is damaged",
        }
    }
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
        match main {
            IpAddr::V4(ip) => name.packed[..4].copy_from_slice(&ip.octets()),
            IpAddr::V6(ip) => name.packed[..16].copy_from_slice(&ip.octets()),
        }
        name.links = if main.is_ipv6() { WIDE } else { 0 };
        name
    }

    pub fn unresolved(place: SocketAddr) -> Name {
        let mut name = Name::new(0, place.ip(), place.port());
        for link in Link::CONNECTED {
            name.add_link(link);
        }
        name
    }

    pub fn parse(bytes: &[u8]) -> Result<Name, BadName> {
        match bytes {
            [MAGIC, WIRE_VERSION, ..] => {}
            [MAGIC, _, ..] => return Err(BadName::OtherVersion),
            _ => return Err(BadName::Foreign),
        }
        let name = Name::read_from_bytes(bytes).map_err(|_| BadName::Length)?;
        if name.port_count() > MAX_PORTS || name.ports().count() != name.port_count() {
            return Err(BadName::Damaged);
        }
        Ok(name)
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

    /// The incarnation of shard `index` of `count`, for an endpoint that has drawn `random`.
    pub fn shard_id(random: u64, index: usize, count: usize) -> u64 {
        random & !0xff | ((count - 1) * MAX_SHARDS + index) as u64
    }

    /// Its incarnation must be from [`shard_id`](Self::shard_id).
    pub fn mark_as_shard(&mut self) {
        self.links |= SHARD;
    }

    pub fn is_shard(&self) -> bool {
        self.links & SHARD != 0
    }

    /// The incarnation, or for a shard that of the first.
    pub fn endpoint_id(&self) -> u64 {
        match self.links & SHARD {
            0 => self.id(),
            _ => self.id() & !(MAX_SHARDS as u64 - 1),
        }
    }

    /// That of the shard which serves a receive context.
    pub fn of_context(mut self, context: u8) -> Name {
        let count = self.id() as u8 / MAX_SHARDS as u8 + 1;
        let wanted = self.endpoint_id() | u64::from(context % count);
        if self.is_shard() && wanted != self.id() {
            self.incarnation = wanted.into();
            self.links |= BORROWED;
            self.set_datagram_mtu(0);
        }
        self
    }

    /// Whether its addresses are those of another shard, which answers only probes for it.
    pub fn is_borrowed(&self) -> bool {
        self.links & BORROWED != 0
    }

    pub fn bind(&mut self) {
        self.links |= BOUND;
    }

    pub fn is_bound(&self) -> bool {
        self.links & BOUND != 0
    }

    /// The longest stream datagram that all its ports take, as an `ibv_mtu`. 0 if it takes none.
    pub fn datagram_mtu(&self) -> u8 {
        self.shape >> 4
    }

    pub fn set_datagram_mtu(&mut self, mtu: u8) {
        self.shape = self.shape & 15 | mtu << 4;
    }

    fn port_count(&self) -> usize {
        usize::from(self.shape & 15)
    }

    /// The main address, and the bytes after it.
    #[inline]
    fn split(&self) -> (IpAddr, &[u8]) {
        let packed = &self.packed;
        if self.links & WIDE == 0 {
            (
                std::array::from_fn::<_, 4, _>(|at| packed[at]).into(),
                &packed[4..],
            )
        } else {
            (
                std::array::from_fn::<_, 16, _>(|at| packed[at]).into(),
                &packed[16..],
            )
        }
    }

    /// Returns false if the name has no room for it.
    pub fn add_port(&mut self, port: &Port) -> bool {
        let (main, mut free) = self.split();
        for _ in 0..self.port_count() {
            Port::unpack(&mut free, gid_of(main));
        }
        let (at, bytes) = (self.packed.len() - free.len(), port.pack(gid_of(main)));
        let fits = bytes.len() <= free.len() && self.port_count() < MAX_PORTS;
        if fits {
            self.packed[at..at + bytes.len()].copy_from_slice(&bytes);
            self.shape += 1;
        }
        fits
    }

    /// Addresses of its rails, best first. They are enough to reach it, and need not be all.
    #[inline]
    pub fn ports(&self) -> impl Iterator<Item = Port> {
        let (main, mut rest) = self.split();
        let main = gid_of(main);
        (0..self.port_count()).map_while(move |_| Port::unpack(&mut rest, main))
    }

    /// The address that tcp uses and that stands in a socket-style name.
    pub fn place(&self) -> SocketAddr {
        SocketAddr::new(self.split().0, self.port.get())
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
        let rails = self.ports().filter_map(|port| port.ip());
        let rails = rails.filter(|_| !self.is_bound());
        let rails = rails.map(|ip| SocketAddr::new(ip, self.port.get()));
        let all = std::iter::once(self.place()).chain(rails);
        all.filter(|_| !self.is_borrowed())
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
    use crate::port::Fabric::{self, *};

    fn port(fabric: Fabric, rail: u8, gid: &str) -> Port {
        let on_infiniband = u8::from(fabric.is_infiniband());
        Port {
            fabric,
            rail,
            qp: if fabric == RdmaCm { 0 } else { 0xabcdef },
            lid: 0x1234 * u16::from(on_infiniband),
            partition: 0x56 * on_infiniband,
            gid: gid_of(gid.parse().unwrap()),
        }
    }

    #[test]
    fn ports_of_every_fabric_survive_packing_until_the_name_is_full() {
        // The main address, the fabric, the rails' addresses, and how many of them fit.
        let v4 = ["10.0.0.1", "10.0.1.1", "10.0.2.1", "10.0.3.1"];
        let table: [(_, _, &[&str], _); 8] = [
            ("10.0.0.1", Roce, &v4, 3),
            ("10.9.0.1", RdmaCm, &v4, 4),
            ("10.0.0.1", Roce, &["fd00::2", "fd00::3"], 1),
            ("fd00::1", Roce, &["fd00::1", "10.0.0.1", "fe80::1"], 2),
            ("fd00::1", Roce, &["fd00::2"], 0),
            ("10.0.0.1", Infiniband, &["::"; 4], 3),
            ("10.0.0.1", InfinibandGrh, &["fe80::2:c903:1:2"; 2], 1),
            ("fd00::1", Srd, &["fe80::1"; 2], 1),
        ];
        for (main, fabric, gids, fitting) in table {
            let mut name = Name::new(7, main.parse().unwrap(), 99);
            name.set_datagram_mtu(5);
            let ports = (0..).zip(gids).map(|(rail, gid)| port(fabric, rail, gid));
            let added: Vec<_> = ports.filter(|port| name.add_port(port)).collect();
            assert_eq!(added.len(), fitting, "{gids:?}");
            let name = Name::parse(name.bytes()).unwrap();
            assert_eq!(name.ports().collect::<Vec<_>>(), added);
            assert_eq!((name.bytes().len(), name.datagram_mtu()), (48, 5));
            assert_eq!(name.place().ip().to_string(), main);
        }
    }

    #[test]
    fn contexts_take_the_shards_in_turn() {
        let plain = Name::new(0x1ff, [10, 0, 0, 1].into(), 99);
        assert_eq!(plain.of_context(5), plain);
        let mut first = Name::new(Name::shard_id(0x1ff, 0, 3), plain.place().ip(), 99);
        first.mark_as_shard();
        assert_eq!((first.of_context(0), first.of_context(63)), (first, first));
        let third = first.of_context(5);
        assert_eq!(third.id(), Name::shard_id(0x1ff, 2, 3));
        assert_eq!(
            [third.endpoint_id(), third.of_context(0).id()],
            [first.id(); 2]
        );
        assert!(third.is_borrowed() && third.places().next().is_none());
    }

    #[test]
    fn damage_is_named() {
        let good = Name::new(7, "fd00::1".parse().unwrap(), 99);
        assert_eq!(good.to_string(), "weft://[fd00::1]:99/0000000000000007");
        let mut of_version_1 = [0; 64];
        of_version_1[..2].copy_from_slice(b"w\x01");
        assert_eq!(Name::parse(&of_version_1), Err(BadName::OtherVersion));
        assert_eq!(Name::parse(&[0; 48]), Err(BadName::Foreign));
        assert_eq!(Name::parse(&good.bytes()[..47]), Err(BadName::Length));
        let (shape, packed) = (1, [0xff; 28]);
        let damaged = Name {
            shape,
            packed,
            ..good
        };
        assert_eq!(Name::parse(damaged.bytes()), Err(BadName::Damaged));
    }
}
