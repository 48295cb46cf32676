//! Which of an endpoint's rails and addresses lead to a peer's port, and the address vector for that.

use std::cmp::Reverse;
use std::net::Ipv6Addr;

use arrayvec::ArrayVec;
use verbs_sys::*;
use weft_settings::VerbsSettings;
use weft_transport::{Fabric, MAX_PORTS, Name, Port, gid_of};

use crate::addresses::{Addresses, Source};
use crate::rail::{Rail, RailId};
use crate::sysfs;

const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub rail: RailId,
    pub source: Source,
    pub to: Port,
}

/// How likely two addresses are to reach each other, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Distance {
    SamePort,
    SameSubnet,
    Routed,
    /// Every RoCE port has such an address, whether or not it is meant to be used.
    LinkLocal,
}

#[inline]
fn ip_distance(from: Source, to: Ipv6Addr) -> Option<Distance> {
    let kind = |gid: Ipv6Addr| (gid.to_ipv4_mapped().is_some(), gid.is_unicast_link_local());
    match to {
        _ if from.gid == to => Some(Distance::SamePort),
        _ if kind(from.gid) != kind(to) => None,
        _ if to.is_unicast_link_local() => Some(Distance::LinkLocal),
        _ if from.is_near(to) => Some(Distance::SameSubnet),
        _ => Some(Distance::Routed),
    }
}

/// An endpoint's view of one rail.
struct Local {
    rail: &'static Rail,
    addresses: Addresses,
    /// Its datagram queue pair.
    qp: u32,
    traffic_class: Option<u8>,
    has_failed: bool,
}

impl Local {
    #[inline]
    fn distance(&self, from: Source, to: &Port) -> Option<Distance> {
        let own = self.rail.fabric;
        match own {
            _ if own.is_infiniband() => {
                let lacks_gid = to.gid.is_unspecified() && needs_grh(own, to.fabric);
                let meets = to.fabric.is_infiniband() && to.partition == self.addresses.partition();
                (meets && !lacks_gid).then_some(Distance::SameSubnet)
            }
            _ if own != to.fabric => None,
            Fabric::Roce | Fabric::RdmaCm => ip_distance(from, to.gid),
            _ => Some(Distance::SameSubnet),
        }
    }

    fn port(&self, source: Source) -> Port {
        let on_infiniband = self.rail.fabric.is_infiniband();
        Port {
            fabric: self.rail.fabric,
            rail: self.rail.id.0,
            qp: self.qp,
            lid: self.addresses.lid,
            partition: if on_infiniband {
                self.addresses.partition()
            } else {
                0
            },
            gid: source.gid,
        }
    }
}

fn needs_grh(own: Fabric, peers: Fabric) -> bool {
    own != Fabric::Infiniband || peers != Fabric::Infiniband
}

pub struct Paths {
    rails: Vec<Local>,
    /// The endpoint's main address, which a rail that has it prefers.
    main: Ipv6Addr,
    /// The device that the endpoint's domain is named after.
    home: Option<String>,
    service_level: u8,
    version: u32,
}

impl Paths {
    pub fn new(main: std::net::IpAddr, home: Option<String>, settings: &VerbsSettings) -> Paths {
        Paths {
            rails: Vec::new(),
            main: gid_of(main),
            home,
            service_level: settings.service_level.unwrap_or(0),
            version: 0,
        }
    }

    /// Changes when a path that was found earlier may no longer be the best.
    #[inline]
    pub fn version(&self) -> u32 {
        self.version
    }

    /// Whether the endpoint keeps to one device, for as long as that reaches the peer.
    pub fn has_home(&self) -> bool {
        self.home.is_some()
    }

    fn is_away(&self, rail: &Rail) -> bool {
        self.home.as_ref() != Some(&rail.device)
    }

    pub fn outdate(&mut self) {
        self.version = self.version.wrapping_add(1);
    }

    /// Rails come in the order of their ids. `asked` is the endpoint's traffic class, or that of the settings.
    pub fn add_rail(
        &mut self,
        rail: &'static Rail,
        addresses: Addresses,
        qp: u32,
        asked: Option<u8>,
    ) {
        let on_ethernet = u32::from(rail.port_attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        // Ethernet has 8 priorities, which switches take from the top of the class.
        let by_level = self
            .service_level
            .checked_mul(32)
            .filter(|class| *class != 0);
        let by_default = || by_level.or_else(|| sysfs::default_roce_tos(&rail.device, rail.port));
        self.rails.push(Local {
            rail,
            addresses: Addresses::default(),
            qp,
            traffic_class: asked.or_else(|| on_ethernet.then(by_default)?),
            has_failed: false,
        });
        self.update(rail.id, addresses);
    }

    /// Returns whether anything has changed.
    pub fn update(&mut self, rail: RailId, mut addresses: Addresses) -> bool {
        self.outdate();
        addresses.sources.sort_by_key(|one| one.gid != self.main);
        let own = &mut self.rails[rail.index()].addresses;
        std::mem::replace(own, addresses) != *own
    }

    pub fn has_failed(&self, rail: RailId) -> bool {
        self.rails[rail.index()].has_failed
    }

    /// Returns false if that is no news.
    pub fn give_up(&mut self, rail: RailId) -> bool {
        self.outdate();
        !std::mem::replace(&mut self.rails[rail.index()].has_failed, true)
    }

    /// Lists each rail's best address, and then its others, for as long as the name has room.
    pub fn add_to(&self, name: &mut Name) {
        let mut home_first = Vec::from_iter(&self.rails);
        home_first.sort_by_key(|local| self.is_away(local.rail));
        for local in home_first {
            let mut port = local.port(local.addresses.sources[0]);
            // Without its GID the port takes half the room, but a peer that needs a global header cannot reach it.
            let is_short = local.rail.fabric == Fabric::Infiniband;
            if !(is_short && self.rails.len() > 1) && name.add_port(&port) {
                continue;
            }
            if is_short {
                port.gid = Ipv6Addr::UNSPECIFIED;
                name.add_port(&port);
            }
        }
        for local in &self.rails {
            for source in &local.addresses.sources[1..] {
                if !source.gid.is_unicast_link_local() || name.ports().next().is_none() {
                    name.add_port(&local.port(*source));
                }
            }
        }
    }

    /// The best address of each rail but one.
    pub fn other_ports(&self, used: RailId) -> impl Iterator<Item = Port> {
        let others = self
            .rails
            .iter()
            .filter(move |local| local.rail.id != used && !local.has_failed);
        others.map(|local| local.port(local.addresses.sources[0]))
    }

    /// Rails of the same number are paired where nothing else tells them apart, as on two InfiniBand planes.
    #[inline]
    fn best(&self, to: &Port, except: Option<RailId>) -> Option<(Distance, &Local, Source)> {
        let mut best: Option<((bool, Distance, bool), &Local, Source)> = None;
        for local in self
            .rails
            .iter()
            .filter(|local| !local.has_failed && Some(local.rail.id) != except)
        {
            for source in &local.addresses.sources {
                if let Some(distance) = local.distance(*source, to) {
                    let rank = (
                        local.addresses.is_down,
                        distance,
                        local.rail.id.0 != to.rail,
                    );
                    if best.is_none_or(|(least, ..)| rank < least) {
                        best = Some((rank, local, *source));
                    }
                }
            }
        }
        best.map(|((_, distance, _), local, source)| (distance, local, source))
    }

    #[inline]
    pub fn find(&self, to: Port, except: Option<RailId>) -> Option<Path> {
        let (_, local, source) = self.best(&to, except)?;
        Some(Path {
            rail: local.rail.id,
            source,
            to,
        })
    }

    /// The way back to a port that has sent to the address `own` of a rail.
    pub fn back(&self, rail: RailId, own: Ipv6Addr, to: Port) -> Option<Path> {
        let local = &self.rails[rail.index()];
        let sources = local
            .addresses
            .sources
            .iter()
            .filter(|source| local.distance(**source, &to).is_some());
        let source = *sources.min_by_key(|source| source.gid != own)?;
        Some(Path { rail, source, to })
    }

    /// The places in its name of the peer's ports that can be reached, best first. Peers are spread over equal ones.
    #[inline]
    pub fn ranked(&self, to: &Name) -> ArrayVec<u8, MAX_PORTS> {
        let mut found = ArrayVec::<_, MAX_PORTS>::new();
        for (index, port) in (0..).zip(to.ports()) {
            if let Some((
                distance,
                Local {
                    rail, addresses, ..
                },
                _,
            )) = self.best(&port, None)
            {
                // A shard's lowest byte is not random.
                let mixed = to.id().wrapping_mul(0x9e37_79b9_7f4a_7c15);
                let turn = (mixed >> (32 + 8 * port.rail)) as u8;
                let distance = distance.max(Distance::SameSubnet);
                found.push((
                    addresses.is_down,
                    distance,
                    self.is_away(rail),
                    Reverse(rail.megabits),
                    !rail.nearby,
                    turn,
                    index,
                ));
            }
        }
        found.sort_unstable();
        found.into_iter().map(|(.., index)| index).collect()
    }

    /// The way from a rail to itself.
    pub fn to_itself(&self, rail: RailId) -> Option<Path> {
        let local = &self.rails[rail.index()];
        let source = *local.addresses.sources.first()?;
        let to = local.port(source);
        Some(Path { rail, source, to })
    }

    pub fn own_port(&self, path: &Path) -> Port {
        self.rails[path.rail.index()].port(path.source)
    }

    pub fn pkey_index(&self, rail: RailId) -> u16 {
        self.rails[rail.index()].addresses.pkey_index
    }

    pub fn traffic_class(&self, rail: RailId) -> Option<u8> {
        self.rails[rail.index()].traffic_class
    }

    pub fn attr(&self, path: &Path) -> ibv_ah_attr {
        let Local {
            rail,
            addresses,
            traffic_class,
            ..
        } = &self.rails[path.rail.index()];
        let mut attr = ibv_ah_attr {
            dlid: path.to.lid,
            port_num: rail.port,
            ..Default::default()
        };
        let mut gid = path.to.gid.to_bits();
        if rail.fabric.is_infiniband() {
            attr.sl = self.service_level;
            gid = u128::from(addresses.subnet) << 64 | u128::from(gid as u64);
        } else if rail.fabric == Fabric::Roce {
            // The priority in a VLAN tag.
            attr.sl = traffic_class.unwrap_or(0) >> 5;
        }
        if needs_grh(rail.fabric, path.to.fabric) {
            attr.is_global = 1;
            attr.grh.dgid.raw = gid.to_be_bytes();
            attr.grh.sgid_index = path.source.index;
            attr.grh.hop_limit = HOP_LIMIT;
            attr.grh.traffic_class = traffic_class.unwrap_or(0);
        }
        attr
    }
}

#[cfg(test)]
mod tests {
    use super::Distance::*;
    use super::*;

    #[test]
    fn addresses_meet_only_within_their_family_and_scope() {
        let gid = |text: &str| gid_of(text.parse().unwrap());
        for (from, prefix, to, expected) in [
            ("10.0.0.1", 120, "10.0.0.1", Some(SamePort)),
            ("10.0.0.1", 120, "10.0.0.2", Some(SameSubnet)),
            ("10.0.0.1", 120, "10.0.1.2", Some(Routed)),
            ("10.0.0.1", 120, "fd00::2", None),
            ("fd00::1", 64, "fd00::2", Some(SameSubnet)),
            ("fd00::1", 64, "fe80::2", None),
            ("fe80::1", 64, "fe80::2", Some(LinkLocal)),
        ] {
            let source = Source {
                gid: gid(from),
                index: 0,
                prefix,
            };
            assert_eq!(ip_distance(source, gid(to)), expected, "{from} to {to}");
        }
    }
}
