//! What a member finds out about its host.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use weft_os::Interface;
use weft_settings::{HELP, Settings, Transport};
use weft_verbs::Devices;
use weft_verbs::sysfs::{Card, PortStatus};

use crate::libfabric::Libfabric;

/// An RDMA port that a job would use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rail {
    pub device: String,
    pub port: u8,
    pub fabric: String,
    pub megabits: u32,
    pub driver: String,
    pub firmware: String,
    pub is_pci: bool,
    pub interface: Option<String>,
    /// That of its interface, on Ethernet.
    pub mtu: Option<usize>,
    pub subnets: Vec<String>,
}

impl Rail {
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }
}

/// A line of `weft doctor`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Check {
    pub check: String,
    pub status: String,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Deserialize)]
struct Doctor {
    checks: Vec<Check>,
    links: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub kernel: String,
    pub architecture: String,
    /// Those that this process may run on.
    pub cpus: usize,
    pub libfabric: String,
    pub plugin_folder: Option<PathBuf>,
    /// `None` is unlimited.
    pub locked_memory_limit: Option<u64>,
    /// The `FI_WEFT_*` variables that are set, but for the job key.
    pub settings: BTreeMap<String, String>,
    /// Hosts with equal keys have equal numbers, which the leader counts out from 1. `None` is no key.
    pub job_key_group: Option<usize>,
    /// The links that carried a message within the host.
    pub links: Vec<String>,
    /// It has an RDMA port that the settings allow, or they ask for verbs.
    pub expects_verbs: bool,
    pub has_connections: bool,
    pub has_datagrams: bool,
    pub uses_rdma_cm: bool,
    pub rails: Vec<Rail>,
    pub ports_down: Vec<String>,
    pub checks: Vec<Check>,
}

impl Host {
    pub fn has(&self, link: Transport) -> bool {
        self.links.iter().any(|label| label == link.label())
    }

    /// The place of the rail that faces `rail`, the other host's `index`th: the same, unless another is in its subnet.
    pub fn facing(&self, rail: &Rail, index: usize) -> Option<usize> {
        let same = index.checked_rem(self.rails.len())?;
        let is_near = |at: &usize| {
            let mut own = self.rails[*at].subnets.iter();
            own.any(|subnet| rail.subnets.contains(subnet))
        };
        let mut places = [same].into_iter().chain(0..self.rails.len());
        Some(places.find(is_near).unwrap_or(same))
    }
}

fn subnet(Interface { ip, prefix, .. }: &Interface) -> Option<String> {
    let network: IpAddr = match ip {
        IpAddr::V4(ip) => {
            Ipv4Addr::from(ip.to_bits() & !u32::MAX.checked_shr(*prefix).unwrap_or(0)).into()
        }
        IpAddr::V6(ip) if ip.is_unicast_link_local() => return None,
        IpAddr::V6(ip) => {
            Ipv6Addr::from(ip.to_bits() & !u128::MAX.checked_shr(*prefix).unwrap_or(0)).into()
        }
    };
    Some(format!("{network}/{prefix}"))
}

fn rail(devices: &Devices, rail: &weft_verbs::Rail, port: &PortStatus) -> Rail {
    let (card, ips) = (Card::read(port), devices.ips(rail));
    let interfaces = weft_os::interfaces();
    let own = || interfaces.iter().filter(|one| ips.contains(&one.ip));
    Rail {
        device: rail.device.clone(),
        port: rail.port,
        fabric: format!("{:?}", rail.fabric).to_lowercase(),
        megabits: rail.megabits,
        is_pci: card.pci.is_some(),
        mtu: Some(card.mtu).filter(|mtu| *mtu > 0 && card.link_layer == "Ethernet"),
        driver: card.driver,
        firmware: card.firmware,
        interface: own().next().map(|one| one.name.clone()),
        subnets: own().filter_map(subnet).collect(),
    }
}

/// `weft doctor` explains whatever fails here.
fn add_rdma(host: &mut Host, settings: &Settings) {
    let ports = weft_verbs::allowed_ports(settings).unwrap_or_default();
    let is_asked_for = settings.links.is_some() && settings.allows(Transport::Verbs);
    host.expects_verbs = is_asked_for || !ports.is_empty();
    host.uses_rdma_cm = settings.verbs.rdma_cm;
    host.ports_down = (ports.iter().filter(|port| !port.active))
        .map(|port| format!("{}:{}", port.device, port.port))
        .collect();
    if ports.is_empty() {
        return;
    }
    let Ok(devices) = Devices::open(settings.verbs.clone()) else {
        return;
    };
    host.has_datagrams = devices.has_datagrams();
    for port in &ports {
        let mut rails = devices.rails().iter();
        if let Some(own) = rails.find(|own| (&own.device, own.port) == (&port.device, port.port)) {
            host.has_connections |= own.fabric.has_connections();
            host.rails.push(rail(&devices, own, port));
        }
    }
}

fn doctor(limit: Duration) -> Result<Doctor> {
    let mut command = Command::new(std::env::current_exe()?);
    // With no PATH it spends no time on MPI libraries.
    command
        .args(["doctor", "--json"])
        .env("PATH", "/nonexistent");
    let output = crate::child::output(command.stdin(Stdio::null()), limit)?;
    serde_json::from_slice(&output.stdout)
        .ok()
        .with_context(|| {
            let said = String::from_utf8_lossy(&output.stderr);
            format!("it ended with {}: {}", output.status, said.trim())
        })
}

pub fn time_limit(patience: u16) -> Duration {
    Duration::from_secs(40 + 2 * u64::from(patience))
}

pub fn survey(patience: u16) -> Host {
    let system = rustix::system::uname();
    let setting = |(name, _): &(&str, &str)| {
        let name = format!("FI_WEFT_{}", name.to_uppercase());
        let value = std::env::var(&name).ok()?.trim().to_owned();
        (name != "FI_WEFT_JOB_KEY" && !value.is_empty()).then_some((name, value))
    };
    let mut host = Host {
        kernel: system.release().to_string_lossy().into(),
        architecture: system.machine().to_string_lossy().into(),
        cpus: std::thread::available_parallelism().map_or(1, usize::from),
        locked_memory_limit: getrlimit(Resource::Memlock).current,
        settings: HELP.iter().filter_map(setting).collect(),
        ..Host::default()
    };
    match doctor(time_limit(patience)) {
        Ok(Doctor { checks, links }) => {
            host.checks = checks;
            host.checks.retain(|check| check.check != "mpi");
            host.links = links;
        }
        Err(error) => host.checks.push(Check {
            check: "doctor".into(),
            status: "failed".into(),
            detail: format!("weft doctor gave no answer: {error:#}"),
            fix: Some("run weft doctor on that host, and see the kernel's log".into()),
        }),
    }
    if let Ok(libfabric) = Libfabric::load() {
        let (major, minor) = libfabric.version();
        host.libfabric = format!("{major}.{minor}");
        host.plugin_folder = libfabric.plugin_folder();
    }
    if let Ok(settings) = Settings::from_environment() {
        add_rdma(&mut host, &settings);
    }
    host
}

/// It stays in the leader's memory, and is too short to single out a key. Two keys that it takes for equal, as it
/// does once in 65,536 runs, still refuse each other in the first experiment.
pub fn key_digest(salt: u64) -> Option<u16> {
    let key = Settings::from_environment().ok()?.job_key;
    let mut hasher = siphasher::sip::SipHasher24::new_with_keys(salt, 0);
    hasher.write(&key);
    (!key.is_empty()).then(|| hasher.finish() as u16)
}
