//! The `FI_WEFT_*` settings, as the plugin and the command read them.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use weft_os::Interface;
use weft_rdm::link::Kind;
use weft_rdm::{MILLISECOND, Policy, SECOND, Time};
use weft_verbs::Profile;
use weft_verbs::sysfs::PortStatus;

/// Each setting's name after `FI_WEFT_`, and its help text.
pub const HELP: [(&str, &str); 16] = [
    (
        "links",
        "Links that may be used, from shm, verbs and tcp, separated by commas (default: all)",
    ),
    (
        "devices",
        "RDMA devices that may be used, as NAME or NAME:PORT, separated by commas (default: all)",
    ),
    (
        "iface",
        "Interfaces for tcp, by name, address or subnet such as 10.1.0.0/16, best first (default: the first that is up, container bridges last)",
    ),
    (
        "max_conns",
        "Most verbs and tcp connections that a process keeps open (default: 128 with datagrams, else 1024; less if locked memory is short)",
    ),
    (
        "policy",
        "How a connection is picked for eviction when there are no datagrams: lru or lru-m (default: lru-m)",
    ),
    (
        "datagrams",
        "Whether peers with no connection are reached by verbs datagrams (default: yes)",
    ),
    (
        "timeout",
        "Seconds for which an unreachable host is retried before its operations fail (default: 300)",
    ),
    (
        "job_key",
        "A secret that all of a job's processes share; peers without it are turned away (default: none)",
    ),
    (
        "shm_dir",
        "A folder for shm's sockets, so that containers which share it can use shm (default: none)",
    ),
    (
        "mr_cache",
        "Whether memory registrations are cached for reuse (default: yes)",
    ),
    (
        "guard_pages",
        "Whether the program may use MADV_GUARD_INSTALL on its buffers; no gives more cache hits (default: yes)",
    ),
    (
        "tclass",
        "RoCE traffic class, 0 to 255 (default: the system's)",
    ),
    (
        "service_level",
        "InfiniBand service level, 0 to 15; connections ask for it as their type of service (default: 0)",
    ),
    (
        "stats",
        "Report counters when an endpoint closes: yes for standard error, or a folder with a slash in it, such as ./stats (default: no)",
    ),
    (
        "trace",
        "A folder in which to record every send, for weft replay (default: none)",
    ),
    (
        "imitate",
        "For tests: impose the limits of erdma, siw or irdma, faults:N to break a queue pair every N writes, or busy to keep each endpoint from taking the slots of others (default: none)",
    ),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    StandardError,
    Folder(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` allows all.
    pub links: Option<Vec<Kind>>,
    pub iface: Vec<String>,
    pub max_conns: Option<usize>,
    pub policy: Policy,
    pub timeout: Time,
    /// For tests: the process's other endpoints always count as too busy to give up a slot.
    pub busy_endpoints: bool,
    pub job_key: Vec<u8>,
    pub shm_dir: Option<PathBuf>,
    pub stats: Option<Output>,
    pub trace: Option<PathBuf>,
    pub verbs: weft_verbs::Options,
}

fn list(text: &str) -> Vec<String> {
    text.split([',', ';', ' ', '\t'])
        .filter(|item| !item.is_empty())
        .map(String::from)
        .collect()
}

fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "1" | "y" | "yes" | "true" | "on" => Ok(true),
        "0" | "n" | "no" | "false" | "off" => Ok(false),
        _ => Err("it takes yes or no".into()),
    }
}

/// A whole number, with an optional `k` for 1,024.
pub fn count(text: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let (digits, unit) = text
        .trim()
        .strip_suffix(['k', 'K'])
        .map_or((text, 1), |digits| (digits, 1024));
    let value = digits
        .trim()
        .parse::<usize>()
        .ok()
        .and_then(|value| value.checked_mul(unit));
    value.filter(|value| range.contains(value)).ok_or(format!(
        "it takes a whole number from {} to {}",
        range.start(),
        range.end()
    ))
}

fn duration(text: &str) -> Result<Time, String> {
    let text = text.to_lowercase();
    let units = [
        ("ms", MILLISECOND),
        ("s", SECOND),
        ("min", 60 * SECOND),
        ("m", 60 * SECOND),
        ("h", 3600 * SECOND),
        ("", SECOND),
    ];
    let time = units.iter().find_map(|(suffix, unit)| {
        Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? * *unit as f64)
    });
    let valid = time.filter(|time| (1e8..=1e16).contains(time));
    valid
        .map(|time| time as Time)
        .ok_or("it takes from 0.1 to 10000000 seconds, or a time such as 90s or 5m".into())
}

fn links(text: &str) -> Result<Vec<Kind>, String> {
    let kind = |item: &String| {
        Kind::CONNECTED
            .into_iter()
            .find(|kind| kind.label().eq_ignore_ascii_case(item))
    };
    let kinds: Option<Vec<Kind>> = list(text).iter().map(kind).collect();
    kinds
        .filter(|kinds| !kinds.is_empty())
        .ok_or("it takes one or more of shm, verbs and tcp, separated by commas".into())
}

#[derive(Default)]
struct Imitation {
    profile: Profile,
    fault_interval: u32,
    busy_endpoints: bool,
}

fn imitation(text: &str) -> Result<Imitation, String> {
    let mut imitation = Imitation::default();
    for item in list(&text.to_lowercase()) {
        match (item.as_str(), item.strip_prefix("faults:")) {
            ("erdma", _) => imitation.profile = Profile::Erdma,
            ("siw", _) => imitation.profile = Profile::Siw,
            ("irdma", _) => imitation.profile = Profile::Irdma,
            ("busy", _) => imitation.busy_endpoints = true,
            (_, Some(interval)) => imitation.fault_interval = count(interval, 16..=1 << 30)? as u32,
            _ => return Err("it takes erdma, siw, irdma, busy or faults:N".into()),
        }
    }
    Ok(imitation)
}

fn subnet(text: &str) -> Option<Interface> {
    let (ip, prefix) = text
        .split_once('/')
        .map_or((text, None), |(ip, prefix)| (ip, Some(prefix)));
    let ip: IpAddr = ip.parse().ok()?;
    let most = if ip.is_ipv4() { 32 } else { 128 };
    let prefix = prefix
        .map_or(Some(most), |prefix| prefix.parse().ok())
        .filter(|prefix| *prefix <= most)?;
    Some(Interface {
        name: String::new(),
        ip,
        prefix,
    })
}

impl Settings {
    /// `get` gives a setting's text by its name in [`HELP`]. The error names the setting and what it takes.
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Result<Settings, String> {
        macro_rules! parse {
            ($name:literal, $parse:expr) => {
                match get($name)
                    .as_deref()
                    .map(str::trim)
                    .filter(|text| !text.is_empty())
                {
                    None => None,
                    Some(text) => Some($parse(text).map_err(|why| {
                        format!("FI_WEFT_{} is {text:?}, but {why}", $name.to_uppercase())
                    })?),
                }
            };
        }
        let text = |text: &str| Ok::<_, String>(text.to_owned());
        let output = |text: &str| {
            let folder = Some(Output::Folder(text.into())).filter(|_| text.contains('/'));
            let chosen = switch(text).map(|on| on.then_some(Output::StandardError));
            chosen.or_else(|_| {
                folder
                    .map(Some)
                    .ok_or("it takes yes, no, or a folder with a slash in it, such as ./stats")
            })
        };
        let Imitation {
            profile,
            fault_interval,
            busy_endpoints,
        } = parse!("imitate", imitation).unwrap_or_default();
        Ok(Settings {
            links: parse!("links", links),
            iface: list(&parse!("iface", text).unwrap_or_default()),
            max_conns: parse!("max_conns", |text| count(text, 1..=1 << 16)),
            policy: parse!("policy", str::parse::<Policy>).unwrap_or_default(),
            timeout: parse!("timeout", duration).unwrap_or(300 * SECOND),
            busy_endpoints,
            job_key: parse!("job_key", text).unwrap_or_default().into(),
            shm_dir: parse!("shm_dir", text).map(PathBuf::from),
            stats: parse!("stats", output).flatten(),
            trace: parse!("trace", text).map(PathBuf::from),
            verbs: weft_verbs::Options {
                devices: list(&parse!("devices", text).unwrap_or_default()),
                datagrams: parse!("datagrams", switch).unwrap_or(true),
                cache_registrations: parse!("mr_cache", switch).unwrap_or(true),
                guard_pages: parse!("guard_pages", switch).unwrap_or(true),
                traffic_class: parse!("tclass", |text| count(text, 0..=255))
                    .map(|class| class as u8),
                service_level: parse!("service_level", |text| count(text, 0..=15))
                    .map(|level| level as u8),
                profile,
                fault_interval,
            },
        })
    }

    pub fn from_environment() -> Result<Settings, String> {
        Settings::read(|name| {
            std::env::var_os(format!("FI_WEFT_{}", name.to_uppercase()))
                .map(|text| text.to_string_lossy().into())
        })
    }

    pub fn allows(&self, kind: Kind) -> bool {
        self.links
            .as_ref()
            .is_none_or(|links| links.contains(&kind))
    }

    /// Checks that the folder, interface and devices that are named exist on this host.
    /// Returns the RDMA ports that may be used.
    pub fn check(&self) -> Result<Vec<PortStatus>, String> {
        match self
            .shm_dir
            .as_ref()
            .filter(|folder| self.allows(Kind::Shm) && !folder.is_dir())
        {
            Some(folder) => Err(format!(
                "FI_WEFT_SHM_DIR is {folder:?}, but it takes a folder that exists"
            )),
            None => self.interface().and_then(|_| self.ports()),
        }
    }

    /// The address for tcp, or `None` if no interface is up.
    pub fn interface(&self) -> Result<Option<Interface>, String> {
        let all = weft_os::interfaces();
        if self.iface.is_empty() {
            // A bridge for containers has the same address on every host.
            let is_bridge = |one: &&Interface| {
                ["docker", "virbr", "br-", "cni", "podman"]
                    .iter()
                    .any(|prefix| one.name.starts_with(prefix))
            };
            return Ok(all
                .iter()
                .find(|one| !is_bridge(one))
                .or(all.first())
                .cloned());
        }
        let find = |wanted: &String| {
            all.iter().find(|one| {
                one.name.eq_ignore_ascii_case(wanted)
                    || subnet(wanted).is_some_and(|net| net.is_near(one.ip))
            })
        };
        self.iface.iter().find_map(find).cloned().map(Some).ok_or_else(|| {
            let have: Vec<_> = all.iter().map(|one| format!("{} {}", one.name, one.ip)).collect();
            format!(
                "FI_WEFT_IFACE is {:?}, but it takes a name or subnet of an interface that is up: {}",
                self.iface.join(","),
                have.join(", ")
            )
        })
    }

    /// It is an error if `FI_WEFT_DEVICES` names a device that is not there.
    fn ports(&self) -> Result<Vec<PortStatus>, String> {
        let all = if self.allows(Kind::Verbs) {
            weft_verbs::sysfs::ports()
        } else {
            return Ok(Vec::new());
        };
        let allowed: Vec<_> = all
            .iter()
            .filter(|port| self.verbs.allows(&port.device, port.port))
            .cloned()
            .collect();
        let exists = |name: &String| {
            let only = weft_verbs::Options {
                devices: vec![name.clone()],
                ..Default::default()
            };
            all.iter().any(|port| only.allows(&port.device, port.port))
        };
        if !self.verbs.devices.iter().all(exists) {
            let have: Vec<_> = all
                .iter()
                .map(|port| format!("{}:{}", port.device, port.port))
                .collect();
            let have = if have.is_empty() {
                "it has none".into()
            } else {
                have.join(", ")
            };
            return Err(format!(
                "FI_WEFT_DEVICES is {:?}, but it takes RDMA devices of this host: {have}",
                self.verbs.devices.join(",")
            ));
        }
        Ok(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, String> {
        Settings::read(|asked| (asked == name).then(|| value.into()))
    }

    #[test]
    fn untidy_values_read_like_clean_ones() {
        assert_eq!(
            with("links", " SHM , Verbs\r\n").unwrap().links,
            Some(vec![Kind::Shm, Kind::Verbs])
        );
        assert_eq!(with("max_conns", " 64K ").unwrap().max_conns, Some(65536));
        assert_eq!(with("max_conns", "  ").unwrap().max_conns, None);
        assert_eq!(with("policy", "LRU_M").unwrap().policy, Policy::LruM);
        assert_eq!(with("timeout", "1.5 min").unwrap().timeout, 90 * SECOND);
        assert_eq!(with("timeout", "500ms").unwrap().timeout, SECOND / 2);
        assert_eq!(
            with("stats", "Yes").unwrap().stats,
            Some(Output::StandardError)
        );
        assert_eq!(with("stats", "off").unwrap().stats, None);
    }

    #[test]
    fn nonsense_names_the_setting_and_what_it_takes() {
        let bad = [
            ("max_conns", "0"),
            ("max_conns", "-1"),
            ("max_conns", "abc"),
            ("links", "ib"),
            ("links", ","),
            ("policy", "fifo"),
        ];
        let more = [
            ("timeout", "nan"),
            ("timeout", "0"),
            ("datagrams", "2"),
            ("stats", "maybe"),
            ("tclass", "256"),
            ("imitate", "efa"),
        ];
        for (name, value) in bad.into_iter().chain(more) {
            let error = with(name, value).unwrap_err();
            assert!(
                error.starts_with(&format!("FI_WEFT_{} is", name.to_uppercase()))
                    && error.contains("it takes"),
                "{error}"
            );
        }
    }
}
