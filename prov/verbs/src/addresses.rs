//! A rail's own addresses: its GIDs, LID and P_Key, or the IP addresses that rdma_cm knows it by.

use std::net::Ipv6Addr;

use verbs_sys::*;
use weft_os::Interface;
use weft_transport::{Fabric, gid_of, link_local};

use crate::rail::Rail;
use crate::sysfs;

const FULL_MEMBER: u16 = 0x8000;

/// One address that a rail can send from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source {
    pub gid: Ipv6Addr,
    /// Its place in the port's GID table.
    pub index: u8,
    /// How many of its 128 bits it shares with its subnet.
    pub prefix: u8,
}

impl Source {
    pub fn of(interface: &Interface, index: u8) -> Source {
        Source {
            gid: gid_of(interface.ip),
            index,
            prefix: interface.prefix as u8 + if interface.ip.is_ipv4() { 96 } else { 0 },
        }
    }

    /// Whether `gid` is in its subnet.
    pub fn is_near(self, gid: Ipv6Addr) -> bool {
        (self.gid.to_bits() ^ gid.to_bits()).leading_zeros() >= self.prefix.into()
    }

    fn link_local(id: u64, index: u8) -> Source {
        Source {
            gid: link_local(id),
            index,
            prefix: 64,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub is_down: bool,
    pub lid: u16,
    pub pkey_index: u16,
    pub pkey: u16,
    /// The top half of an InfiniBand port's GID.
    pub subnet: u64,
    /// IPv4 first, and link-local last.
    pub sources: Vec<Source>,
}

/// The index of the `wanted` partition's key, or else of the first that makes the port a full member: two limited
/// members cannot reach each other.
fn choose_pkey(table: &[u16], wanted: Option<u16>) -> Option<usize> {
    let is_wanted = |key: u16| {
        key & !FULL_MEMBER != 0 && wanted.is_none_or(|wanted| (key ^ wanted) & !FULL_MEMBER == 0)
    };
    let keys = table.iter().enumerate().filter(|(_, key)| is_wanted(**key));
    Some(keys.min_by_key(|(_, key)| *key & FULL_MEMBER == 0)?.0)
}

fn gid(rail: &Rail, index: u8) -> Option<Ipv6Addr> {
    let mut gid = ibv_gid::default();
    // SAFETY: the context is open, and both variants of the union are plain bytes.
    let found = unsafe {
        ((rail.api.ibv_query_gid)(rail.context(), rail.port, index.into(), &mut gid) == 0)
            .then_some(gid.raw)
    };
    // An empty entry may keep the default prefix.
    found
        .map(Ipv6Addr::from)
        .filter(|gid| ![Ipv6Addr::UNSPECIFIED, link_local(0)].contains(gid))
}

fn pkeys(rail: &Rail) -> Vec<u16> {
    let query = |index| {
        let mut key = 0;
        // SAFETY: the context is open, and the output is valid.
        unsafe { (rail.api.ibv_query_pkey)(rail.context(), rail.port, index, &mut key) };
        u16::from_be(key)
    };
    (0..rail.port_attr.pkey_tbl_len.into()).map(query).collect()
}

/// The GIDs of this network namespace's addresses. Those of RoCE v1 count only where there are no others.
fn roce_sources(rail: &Rail) -> Vec<Source> {
    let interfaces = weft_os::interfaces();
    let source = |index: u8| {
        let gid = gid(rail, index)?;
        if gid.is_unicast_link_local() {
            return Some(Source::link_local(gid.to_bits() as u64, index));
        }
        let interface = interfaces.iter().find(|one| gid_of(one.ip) == gid)?;
        Some(Source::of(interface, index))
    };
    let indexes = (0..=u8::MAX).take(rail.port_attr.gid_tbl_len as usize);
    let is_v2 = |source: &Source| sysfs::is_roce_v2(&rail.device, rail.port, source.index);
    let (v2, v1): (Vec<_>, Vec<_>) = indexes.filter_map(source).partition(is_v2);
    let mut sources = if v2.is_empty() { v1 } else { v2 };
    sources.sort_by_key(|one| {
        (
            one.gid.is_unicast_link_local(),
            one.gid.to_ipv4_mapped().is_none(),
        )
    });
    sources.dedup_by_key(|one| one.gid);
    sources
}

impl Addresses {
    /// For a rail that does not use rdma_cm. The error completes a sentence about the port.
    pub fn read(rail: &Rail, wanted_pkey: Option<u16>) -> Result<Addresses, &'static str> {
        let attr = rail.query().ok_or("cannot be queried")?;
        let mut own = Addresses {
            is_down: attr.state != IBV_PORT_ACTIVE,
            ..Addresses::default()
        };
        if rail.fabric == Fabric::Roce {
            own.sources = roce_sources(rail);
        } else if let Some(gid) = gid(rail, 0) {
            own.sources.push(Source {
                gid,
                index: 0,
                prefix: 0,
            });
            if rail.fabric.is_infiniband() {
                let table = pkeys(rail);
                let index = choose_pkey(&table, wanted_pkey);
                let index = index.ok_or("has no P_Key that may be used; check FI_WEFT_PKEY and the subnet manager's partitions")?;
                (own.lid, own.pkey_index, own.pkey) = (attr.lid, index as u16, table[index]);
                own.subnet = (gid.to_bits() >> 64) as u64;
                own.sources[0] = Source::link_local(gid.to_bits() as u64, 0);
            }
        }
        if own.sources.is_empty() {
            return Err("has no GID; give its interface an IP address");
        }
        Ok(own)
    }

    /// Takes a new reading. An address that has gone keeps its place, since it usually comes back with the link, and
    /// without it there would be no route to wait on.
    pub fn update(&mut self, mut now: Addresses) {
        let is_gone = |old: &&Source| now.sources.iter().all(|new| new.gid != old.gid);
        let gone: Vec<Source> = self.sources.iter().filter(is_gone).copied().collect();
        now.sources.extend(gone);
        *self = now;
    }

    /// Equal on InfiniBand ports that are in one subnet and partition, and mostly different on others.
    pub fn partition(&self) -> u8 {
        let mixed = (self.subnet ^ u64::from(self.pkey & !FULL_MEMBER) << 24)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed >> 56) as u8
    }

    pub fn is_only_link_local(&self) -> bool {
        self.sources
            .iter()
            .all(|one| one.gid.is_unicast_link_local())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_full_membership_is_chosen_unless_a_partition_is_named() {
        let table = [0x7fff, 0x8000, 0x8001, 0x0002, 0xffff];
        for (wanted, index) in [
            (None, Some(2)),
            (Some(0x7fff), Some(4)),
            (Some(0x8002), Some(3)),
            (Some(9), None),
        ] {
            assert_eq!(choose_pkey(&table, wanted), index, "{wanted:?}");
        }
        assert_eq!(choose_pkey(&[0, 0x7fff], None), Some(1));
    }
}
