//! The address of an RDMA port, and the short form that it has in a name.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use arrayvec::ArrayVec;

/// The most bytes that [`Port::pack`] gives.
pub const MAX_PORT_LEN: usize = 23;
const LINK_LOCAL: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];

/// How a port is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fabric {
    /// Through rdma_cm, at an IP address and the name's service port.
    RdmaCm,
    Roce,
    Infiniband,
    /// The same, but the port takes only packets with a global routing header.
    InfinibandGrh,
    /// By unreliable datagrams to a GID. There are no connections.
    Ud,
    /// The same by EFA's scalable reliable datagrams.
    Srd,
}

impl Fabric {
    const ALL: [Fabric; 6] = [
        Fabric::RdmaCm,
        Fabric::Roce,
        Fabric::Infiniband,
        Fabric::InfinibandGrh,
        Fabric::Ud,
        Fabric::Srd,
    ];

    pub fn is_infiniband(self) -> bool {
        matches!(self, Fabric::Infiniband | Fabric::InfinibandGrh)
    }

    pub fn has_connections(self) -> bool {
        !matches!(self, Fabric::Ud | Fabric::Srd)
    }
}

/// How much of a GID is written out.
#[derive(Clone, Copy)]
enum Form {
    Absent,
    /// It is the name's main address.
    Main,
    V4,
    LinkLocal,
    Whole,
}

impl Form {
    const ALL: [Form; 5] = [
        Form::Absent,
        Form::Main,
        Form::V4,
        Form::LinkLocal,
        Form::Whole,
    ];

    fn len(self) -> usize {
        [0, 0, 4, 8, 16][self as usize]
    }
}

/// One address of one of an endpoint's rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Port {
    pub fabric: Fabric,
    /// The rail's number at its owner, below [`MAX_RAILS`](crate::MAX_RAILS).
    pub rail: u8,
    /// The endpoint's datagram queue pair, which has 24 bits. 0 with rdma_cm.
    pub qp: u32,
    /// On InfiniBand: the LID, and a hash of the subnet prefix and the P_Key. Otherwise 0.
    pub lid: u16,
    pub partition: u8,
    /// On InfiniBand the link-local form of the port's GUID, or zeros where a name has no room for it.
    pub gid: Ipv6Addr,
}

pub fn gid_of(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

impl Port {
    /// The IP address that stands for the port in a socket address, if there is one.
    pub fn ip(&self) -> Option<IpAddr> {
        let is_ip = matches!(self.fabric, Fabric::RdmaCm | Fabric::Roce);
        (is_ip && !self.gid.is_unicast_link_local()).then(|| self.gid.to_canonical())
    }

    /// Leaves out the GID if that is `main`.
    pub fn pack(&self, main: Ipv6Addr) -> ArrayVec<u8, MAX_PORT_LEN> {
        let gid = self.gid.octets();
        let form = match self.gid {
            Ipv6Addr::UNSPECIFIED => Form::Absent,
            _ if self.gid == main => Form::Main,
            _ if self.gid.to_ipv4_mapped().is_some() => Form::V4,
            _ if gid.starts_with(&LINK_LOCAL) => Form::LinkLocal,
            _ => Form::Whole,
        };
        let mut bytes = ArrayVec::new();
        bytes.push(self.rail & 3 | (self.fabric as u8) << 2 | (form as u8) << 5);
        if self.fabric != Fabric::RdmaCm {
            bytes.extend(self.qp.to_le_bytes().into_iter().take(3));
        }
        if self.fabric.is_infiniband() {
            bytes.extend(self.lid.to_le_bytes());
            bytes.push(self.partition);
        }
        bytes.extend(gid.into_iter().skip(16 - form.len()));
        bytes
    }

    /// Takes one from the front of `bytes`.
    #[inline]
    pub fn unpack(bytes: &mut &[u8], main: Ipv6Addr) -> Option<Port> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            let (first, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(*first)
        }
        let [tag] = take(bytes)?;
        let fabric = *Fabric::ALL.get(usize::from(tag >> 2 & 7))?;
        let [low, middle, high] = match fabric {
            Fabric::RdmaCm => [0; 3],
            _ => take(bytes)?,
        };
        let [lid @ .., partition] = if fabric.is_infiniband() {
            take::<3>(bytes)?
        } else {
            [0; 3]
        };
        let gid = match Form::ALL.get(usize::from(tag >> 5))? {
            Form::Absent => Ipv6Addr::UNSPECIFIED,
            Form::Main => main,
            Form::V4 => Ipv4Addr::from(take::<4>(bytes)?).to_ipv6_mapped(),
            Form::LinkLocal => link_local(u64::from_be_bytes(take(bytes)?)),
            Form::Whole => take::<16>(bytes)?.into(),
        };
        Some(Port {
            fabric,
            rail: tag & 3,
            qp: u32::from_le_bytes([low, middle, high, 0]),
            lid: u16::from_le_bytes(lid),
            partition,
            gid,
        })
    }
}

/// The GID of an interface id or a GUID under the default prefix.
pub fn link_local(id: u64) -> Ipv6Addr {
    Ipv6Addr::from_bits(u128::from(u64::from_be_bytes(LINK_LOCAL)) << 64 | u128::from(id))
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.fabric.is_infiniband() {
            write!(f, "LID {}", self.lid)
        } else {
            self.gid.to_canonical().fmt(f)
        }
    }
}
