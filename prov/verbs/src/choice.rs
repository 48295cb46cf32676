//! Which of a host's ports become a process's rails.

use std::cmp::Reverse;

use verbs_sys::api;
use weft_os::Interface;
use weft_settings::{Settings, Transport, VerbsSettings, names_port};
use weft_transport::{Fabric, MAX_RAILS};

use crate::addresses::{Addresses, Source};
use crate::rail::{Rail, RailId};
use crate::rdmacm::{Channel, CmId, CmPort};
use crate::sysfs::{self, Card, PortStatus};

/// A port that is this many times slower than another is left out, unless it is named.
const TOO_SLOW: u32 = 4;

pub struct Choice {
    /// At least one, in an order that is the same on hosts that are alike.
    pub rails: Vec<(Rail, Addresses)>,
    /// Each other port, and why.
    pub unused: Vec<(String, String)>,
}

/// Asks rdma_cm which port is behind each of the host's addresses.
pub fn cm_interfaces() -> Result<Vec<(CmPort, Interface)>, String> {
    let channel = Channel::new()
        .map_err(|error| format!("needs rdma_cm ({error}); load the rdma_ucm module"))?;
    let with_port =
        |one: Interface| Some((CmId::bound(&channel, (one.ip, 0).into()).ok()?.port()?, one));
    let real = weft_os::interfaces()
        .into_iter()
        .filter(|one| !one.ip.is_loopback());
    Ok(real.filter_map(with_port).collect())
}

pub fn interfaces_of<'a>(
    rail: &'a Rail,
    all: &'a [(CmPort, Interface)],
) -> impl Iterator<Item = &'a Interface> {
    all.iter()
        .filter(|(port, _)| port.is(rail))
        .map(|(_, interface)| interface)
}

fn addresses_of(rail: &Rail, settings: &VerbsSettings) -> Result<Addresses, String> {
    if rail.fabric != Fabric::RdmaCm {
        return Ok(Addresses::read(rail, settings.pkey)?);
    }
    let all = cm_interfaces()?;
    let sources: Vec<_> = interfaces_of(rail, &all)
        .map(|one| Source::of(one, 0))
        .collect();
    if sources.is_empty() {
        return Err("has no IP address; give its interface one".into());
    }
    Ok(Addresses {
        sources,
        ..Addresses::default()
    })
}

/// Why a port cannot stand beside the best one, which comes first in `earlier`.
fn objection(
    rail: &Rail,
    earlier: &[(Rail, Addresses)],
    settings: &VerbsSettings,
) -> Option<String> {
    let (best, _) = earlier.first()?;
    let class = |rail: &Rail| (rail.iwarp, rail.fabric.has_connections());
    let choose = "name it alone in FI_WEFT_DEVICES to use it";
    if class(rail) != class(best) {
        Some(format!("is of another kind than {best}; {choose}"))
    } else if settings.devices.is_empty()
        && rail.megabits * TOO_SLOW <= best.megabits
        && rail.megabits < best.megabits
    {
        Some(format!(
            "is at least {TOO_SLOW} times slower than {best}; name it in FI_WEFT_DEVICES to use it"
        ))
    } else if earlier.len() == MAX_RAILS {
        Some(format!(
            "is one too many; weft uses at most {MAX_RAILS} ports, so choose them with FI_WEFT_DEVICES"
        ))
    } else {
        None
    }
}

/// The error says what is missing.
pub fn choose(settings: &VerbsSettings) -> Result<Choice, String> {
    let ports = sysfs::ports();
    if ports.is_empty() {
        return Err("this host has no RDMA device".into());
    }
    let (mut usable, mut unused) = (Vec::new(), Vec::new());
    for rail in Rail::open_all(api()?, settings) {
        match addresses_of(&rail, settings) {
            Ok(addresses) => usable.push((rail, addresses)),
            Err(why) => unused.push((rail.to_string(), why)),
        }
    }
    // A RoCE port that was given no address may lead nowhere, however fast it is.
    let is_bare =
        |rail: &Rail, own: &Addresses| rail.fabric == Fabric::Roce && own.is_only_link_local();
    let merit = |(rail, own): &(Rail, Addresses)| {
        (
            rail.is_software(),
            is_bare(rail, own),
            Reverse(rail.megabits),
            !rail.fabric.has_connections(),
            rail.iwarp,
        )
    };
    let place = |(rail, _): &(Rail, Addresses)| (rail.device.clone(), rail.port);
    let is_away = |(rail, _): &(Rail, Addresses)| settings.home.as_ref() != Some(&rail.device);
    usable.sort_by_key(|one| (merit(one), is_away(one), !one.0.nearby, place(one)));
    let mut rails = Vec::new();
    for (rail, addresses) in usable {
        match objection(&rail, &rails, settings) {
            Some(why) => unused.push((rail.to_string(), why)),
            None => rails.push((rail, addresses)),
        }
    }
    rails.sort_by_key(|one| (merit(one), place(one)));
    for (index, (rail, _)) in (0..).zip(&mut rails) {
        rail.id = RailId(index);
    }
    for (port, why) in &unused {
        log::info!("{port} {why}");
    }
    match unused.first() {
        _ if !rails.is_empty() => Ok(Choice { rails, unused }),
        Some((port, why)) => Err(format!("{port} {why}")),
        None => Err(why_none_opens(&ports, settings)),
    }
}

fn why_none_opens(ports: &[PortStatus], settings: &VerbsSettings) -> String {
    let is_allowed = |one: &&PortStatus| settings.allows(&one.device, one.port);
    let Some(best) = ports
        .iter()
        .filter(is_allowed)
        .min_by_key(|one| !one.active)
    else {
        return "FI_WEFT_DEVICES names none of this host's devices".into();
    };
    let problem = if best.active {
        "cannot be opened; install the device's provider from rdma-core, and check access to /dev/infiniband"
    } else {
        "is down; check the cable and the subnet manager"
    };
    format!("{} port {} {problem}", best.device, best.port)
}

/// The devices of `ports` that could stand beside the best one, so that a program may pick any and still reach its
/// peers. Unlike `choose`, it opens none.
pub fn alike_devices(ports: &[PortStatus], settings: &VerbsSettings) -> Vec<Card> {
    let active = ports.iter().filter(|port| port.active);
    let mut cards: Vec<Card> = active.map(Card::read).collect();
    cards.dedup_by(|one, other| one.name == other.name);
    let merit = |card: &&Card| (card.is_software, Reverse(card.megabits));
    let Some(best) = cards.iter().min_by_key(merit).cloned() else {
        return cards;
    };
    let is_fast =
        |card: &Card| card.megabits * TOO_SLOW > best.megabits || card.megabits == best.megabits;
    cards.retain(|card| card.kind == best.kind && (is_fast(card) || !settings.devices.is_empty()));
    cards
}

/// The RDMA ports that may be used. It is an error if `FI_WEFT_DEVICES` names a device that is not there.
pub fn allowed_ports(settings: &Settings) -> Result<Vec<PortStatus>, String> {
    if !settings.allows(Transport::Verbs) {
        return Ok(Vec::new());
    }
    let mut ports = sysfs::ports();
    let exists = |item: &String| {
        let is_named = |one: &PortStatus| names_port(item, &one.device, one.port);
        ports.iter().any(is_named)
    };
    if settings.verbs.devices.iter().all(exists) {
        ports.retain(|one| settings.verbs.allows(&one.device, one.port));
        return Ok(ports);
    }
    let label = |one: &PortStatus| format!("{}:{}", one.device, one.port);
    let have = match &ports[..] {
        [] => "it has none".into(),
        ports => ports.iter().map(label).collect::<Vec<_>>().join(", "),
    };
    Err(format!(
        "FI_WEFT_DEVICES is {:?}, but it takes RDMA devices of this host: {have}",
        settings.verbs.devices.join(",")
    ))
}
