//! The `FI_WEFT_*` settings, as the plugin and the command read them.
//!
//! Only their text is checked here. Each transport checks what they name on this host.

mod launch;
mod misspelt;

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub use crate::launch::Launch;
pub use crate::misspelt::Misspelt;

/// Each setting's name after `FI_WEFT_`, and its help text.
pub const HELP: [(&str, &str); 26] = [
    (
        "links",
        "Links that may be used, from shm, verbs and tcp, separated by commas (default: all)",
    ),
    (
        "devices",
        "RDMA devices that may be used, as NAME or NAME:PORT, separated by commas (default: all)",
    ),
    (
        "list_devices",
        "Whether fi_getinfo lists each RDMA device after the domain that stripes over all; no keeps MPI libraries on that one (default: yes)",
    ),
    (
        "iface",
        "Interfaces for tcp, by name, address or subnet such as 10.1.0.0/16, best first (default: the first that is up, container bridges last)",
    ),
    (
        "port_range",
        "The TCP and UDP ports on which endpoints listen, for a firewall, such as 50000-50999 (default: any that the system picks)",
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
        "max_unexpected",
        "Most memory for a process's unexpected messages and unread completions, such as 256M; past it senders are held back (default: 1G, or a fifth of the memory that the process may use if that is less)",
    ),
    (
        "job_key",
        "A secret that all of a job's processes share; peers without it are turned away (default: none)",
    ),
    (
        "private",
        "Whether an endpoint admits only peers that hold its name, which keeps jobs apart with no key; socket addresses then do not reach it (default: no)",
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
        "hmem",
        "Whether FI_HMEM is offered to programs that ask for it (default: yes, unless the host has another vendor's accelerator and none of NVIDIA's)",
    ),
    (
        "staging",
        "Most host memory through which a process stages device memory, such as 128M (default: 64M)",
    ),
    (
        "tclass",
        "Traffic class on RoCE and iWARP, 0 to 255 (default: the port's default_roce_tos, or 0)",
    ),
    (
        "service_level",
        "InfiniBand service level, 0 to 15; on Ethernet 1 to 7 stand for that priority's traffic class (default: 0)",
    ),
    (
        "pkey",
        "InfiniBand partition, such as 0x8001 (default: the first of which the port is a full member)",
    ),
    (
        "rdma_cm",
        "Whether InfiniBand and RoCE connect through rdma_cm as iWARP does, with no datagrams; all ranks must agree (default: no)",
    ),
    (
        "rendezvous",
        "How long messages arrive on verbs: read, or write for devices whose reads are slow (default: read)",
    ),
    (
        "stats",
        "Report counters when an endpoint closes: yes for standard error, or a folder with a slash in it, such as ./stats (default: no)",
    ),
    (
        "stats_interval",
        "Seconds between saves of the counters to the FI_WEFT_STATS folder, which a killed job leaves behind, or no (default: 10, or 1 for every 100 ranks if that is more)",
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

const DEFAULT_STAGING: usize = 64 << 20;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// What `FI_WEFT_LINKS` chooses from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Shm,
    Verbs,
    Tcp,
}

impl Transport {
    pub const ALL: [Transport; 3] = [Transport::Shm, Transport::Verbs, Transport::Tcp];

    pub fn label(self) -> &'static str {
        ["shm", "verbs", "tcp"][self as usize]
    }
}

/// How a connection is picked for eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    Lru,
    #[default]
    LruM,
}

/// Limits of other devices, to impose on the one at hand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Profile {
    #[default]
    Native,
    Erdma,
    Siw,
    Irdma,
}

#[derive(Clone, Debug, Default)]
pub struct VerbsSettings {
    /// Device names, each with an optional `:port`. Empty means all.
    pub devices: Vec<String>,
    /// The device that a domain is named after, if it is named after one of several.
    pub home: Option<String>,
    pub datagrams: bool,
    pub cache_registrations: bool,
    /// The program may put guard pages on memory that it has transferred.
    pub guard_pages: bool,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub pkey: Option<u16>,
    /// Connect through rdma_cm even where datagrams would do.
    pub rdma_cm: bool,
    pub profile: Profile,
    /// Put a queue pair into the error state after about this many writes, to test recovery.
    pub fault_interval: u32,
}

/// Whether an item of `FI_WEFT_DEVICES` stands for this port.
pub fn names_port(item: &str, device: &str, port: u8) -> bool {
    item.eq_ignore_ascii_case(device) || item.eq_ignore_ascii_case(&format!("{device}:{port}"))
}

impl VerbsSettings {
    pub fn allows(&self, device: &str, port: u8) -> bool {
        let is_named = |item: &String| names_port(item, device, port);
        self.devices.is_empty() || self.devices.iter().any(is_named)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    StandardError,
    Folder(PathBuf),
}

/// How often the counters of an open endpoint are saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Saving {
    #[default]
    ByJobSize,
    Every(Duration),
    Never,
}

#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` allows all.
    pub links: Option<Vec<Transport>>,
    pub list_devices: bool,
    pub iface: Vec<String>,
    pub port_range: Option<RangeInclusive<u16>>,
    pub max_conns: Option<usize>,
    pub policy: Policy,
    pub timeout: Duration,
    pub max_unexpected: Option<usize>,
    pub hmem: Option<bool>,
    pub staging: usize,
    /// libfabric's own `FI_HMEM_DISABLE_P2P` is not on.
    pub peer_to_peer: bool,
    /// For tests: the process's other endpoints always count as too busy to give up a slot.
    pub busy_endpoints: bool,
    pub job_key: Vec<u8>,
    /// Endpoints admit only peers that hold their names.
    pub is_private: bool,
    /// Receivers have senders write long messages.
    pub rendezvous_by_write: bool,
    pub shm_dir: Option<PathBuf>,
    pub stats: Option<Output>,
    pub saving: Saving,
    pub trace: Option<PathBuf>,
    pub verbs: VerbsSettings,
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

/// Bytes, with an optional unit that counts in 1,024s.
fn size(text: &str) -> Result<usize, String> {
    let text = text.to_lowercase();
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = match &text[number.len()..] {
        "" | "b" => Some(0),
        unit => {
            let unit = unit
                .strip_suffix("ib")
                .or(unit.strip_suffix('b'))
                .unwrap_or(unit);
            (1..)
                .zip(["k", "m", "g", "t"])
                .find(|(_, name)| *name == unit)
                .map(|(power, _)| power)
        }
    };
    let bytes = power
        .zip(number.trim().parse::<f64>().ok())
        .map(|(power, number)| number * 1024f64.powi(power));
    let bytes = bytes.filter(|bytes| (2f64.powi(20)..=2f64.powi(44)).contains(bytes));
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("it takes a size from 1M to 16T, such as 256M or 1.5G".into())
}

fn duration(text: &str) -> Result<Duration, String> {
    let text = text.to_lowercase();
    let units = [
        ("ms", 1e6),
        ("s", 1e9),
        ("min", 6e10),
        ("m", 6e10),
        ("h", 3.6e12),
        ("", 1e9),
    ];
    let nanos = units.iter().find_map(|(suffix, unit)| {
        Some(text.strip_suffix(suffix)?.trim().parse::<f64>().ok()? * unit)
    });
    nanos
        .filter(|nanos| (1e8..=1e16).contains(nanos))
        .map(|nanos| Duration::from_nanos(nanos as u64))
        .ok_or("it takes from 0.1 to 10000000 seconds, or a time such as 90s or 5m".into())
}

fn links(text: &str) -> Result<Vec<Transport>, String> {
    let find = |item: &String| {
        Transport::ALL
            .into_iter()
            .find(|link| link.label().eq_ignore_ascii_case(item))
    };
    let links: Option<Vec<_>> = list(text).iter().map(find).collect();
    links
        .filter(|links| !links.is_empty())
        .ok_or("it takes one or more of shm, verbs and tcp, separated by commas".into())
}

pub fn policy(text: &str) -> Result<Policy, String> {
    match text.trim().to_lowercase().replace(['_', '-'], "").as_str() {
        "lru" => Ok(Policy::Lru),
        "lrum" => Ok(Policy::LruM),
        _ => Err("it takes lru or lru-m".into()),
    }
}

/// In hexadecimal, as the subnet manager and sysfs give it.
fn pkey(text: &str) -> Result<u16, String> {
    let text = text.to_lowercase();
    let key = u16::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    key.filter(|key| key & 0x7fff != 0)
        .ok_or("it takes a P_Key in hexadecimal, such as 0x8001".into())
}

fn by_write(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "read" => Ok(false),
        "write" => Ok(true),
        _ => Err("it takes read or write".into()),
    }
}

fn output(text: &str) -> Result<Option<Output>, String> {
    match switch(text) {
        Ok(on) => Ok(on.then_some(Output::StandardError)),
        Err(_) if text.contains('/') => Ok(Some(Output::Folder(text.into()))),
        Err(_) => Err("it takes yes, no, or a folder with a slash in it, such as ./stats".into()),
    }
}

fn saving(text: &str) -> Result<Saving, String> {
    match (duration(text), switch(text)) {
        (Ok(interval), _) if interval >= Duration::from_secs(1) => Ok(Saving::Every(interval)),
        (_, Ok(false)) => Ok(Saving::Never),
        _ => Err("it takes no, or from 1 to 10000000 seconds, or a time such as 90s or 5m".into()),
    }
}

/// With a hyphen, or with a colon as iptables writes it.
fn port_range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once(['-', ':', '–']).unwrap_or((text, text));
    match [first, last].map(|port| port.trim().parse()) {
        [Ok(first @ 1024..), Ok(last)] if first <= last => Ok(first..=last),
        _ => {
            Err("it takes the first and last port, from 1024 to 65535, such as 50000-50999".into())
        }
    }
}

/// The variables of the environment that look like settings and are none, by name.
pub fn misspelt() -> Vec<Misspelt> {
    let known = HELP.map(|(name, _)| name);
    let check = |(name, _): (OsString, _)| Misspelt::check(&name.to_string_lossy(), &known);
    let mut all: Vec<_> = std::env::vars_os().filter_map(check).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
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

/// Gives a setting's text by its name in [`HELP`].
struct Source<F>(F);

impl<F: Fn(&str) -> Option<String>> Source<F> {
    /// Empty if it is not set.
    fn text(&self, name: &str) -> String {
        self.0(name).unwrap_or_default().trim().into()
    }

    fn parse<T>(
        &self,
        name: &str,
        parse: fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let text = self.text(name);
        let refusal = |why| format!("FI_WEFT_{} is {text:?}, but {why}", name.to_uppercase());
        (!text.is_empty())
            .then(|| parse(&text).map_err(refusal))
            .transpose()
    }
}

impl Settings {
    /// `get` gives a setting's text by its name in [`HELP`]. The error names the setting and what it takes.
    pub fn read(get: impl Fn(&str) -> Option<String>) -> Result<Settings, String> {
        let source = Source(get);
        let path = |text: &str| Ok(PathBuf::from(text));
        let imitation = source.parse("imitate", imitation)?.unwrap_or_default();
        Ok(Settings {
            links: source.parse("links", links)?,
            list_devices: source.parse("list_devices", switch)?.unwrap_or(true),
            iface: list(&source.text("iface")),
            port_range: source.parse("port_range", port_range)?,
            max_conns: source.parse("max_conns", |text| count(text, 1..=1 << 16))?,
            policy: source.parse("policy", policy)?.unwrap_or_default(),
            timeout: source
                .parse("timeout", duration)?
                .unwrap_or(DEFAULT_TIMEOUT),
            max_unexpected: source.parse("max_unexpected", size)?,
            hmem: source.parse("hmem", switch)?,
            staging: source.parse("staging", size)?.unwrap_or(DEFAULT_STAGING),
            peer_to_peer: std::env::var("FI_HMEM_DISABLE_P2P")
                .map_or(true, |text| switch(text.trim()) != Ok(true)),
            busy_endpoints: imitation.busy_endpoints,
            job_key: source.text("job_key").into(),
            is_private: source.parse("private", switch)?.unwrap_or(false),
            rendezvous_by_write: source.parse("rendezvous", by_write)?.unwrap_or(false),
            shm_dir: source.parse("shm_dir", path)?,
            stats: source.parse("stats", output)?.flatten(),
            saving: source.parse("stats_interval", saving)?.unwrap_or_default(),
            trace: source.parse("trace", path)?,
            verbs: VerbsSettings {
                devices: list(&source.text("devices")),
                home: None,
                datagrams: source.parse("datagrams", switch)?.unwrap_or(true),
                cache_registrations: source.parse("mr_cache", switch)?.unwrap_or(true),
                guard_pages: source.parse("guard_pages", switch)?.unwrap_or(true),
                traffic_class: source.parse("tclass", |text| Ok(count(text, 0..=255)? as u8))?,
                service_level: source
                    .parse("service_level", |text| Ok(count(text, 0..=15)? as u8))?,
                pkey: source.parse("pkey", pkey)?,
                rdma_cm: source.parse("rdma_cm", switch)?.unwrap_or(false),
                profile: imitation.profile,
                fault_interval: imitation.fault_interval,
            },
        })
    }

    pub fn from_environment() -> Result<Settings, String> {
        Settings::read(|name| {
            std::env::var_os(format!("FI_WEFT_{}", name.to_uppercase()))
                .map(|text| text.to_string_lossy().into())
        })
    }

    pub fn allows(&self, link: Transport) -> bool {
        self.links
            .as_ref()
            .is_none_or(|links| links.contains(&link))
    }

    pub fn check_shm_dir(&self) -> Result<(), String> {
        match &self.shm_dir {
            Some(folder) if self.allows(Transport::Shm) && !folder.is_dir() => Err(format!(
                "FI_WEFT_SHM_DIR is {folder:?}, but it takes a folder that exists"
            )),
            _ => Ok(()),
        }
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
            Some(vec![Transport::Shm, Transport::Verbs])
        );
        assert_eq!(with("max_conns", " 64K ").unwrap().max_conns, Some(65536));
        assert_eq!(with("max_conns", "  ").unwrap().max_conns, None);
        assert_eq!(with("policy", "LRU_M").unwrap().policy, Policy::LruM);
        assert_eq!(
            with("timeout", "1.5 min").unwrap().timeout.as_millis(),
            90_000
        );
        assert_eq!(with("timeout", "500ms").unwrap().timeout.as_millis(), 500);
        assert_eq!(
            with("stats", "Yes").unwrap().stats,
            Some(Output::StandardError)
        );
        for text in ["0x8001", " 0X8001\r\n", "8001"] {
            assert_eq!(with("pkey", text).unwrap().verbs.pkey, Some(0x8001));
        }
        assert!(with("rendezvous", "Write ").unwrap().rendezvous_by_write);
        assert_eq!(with("stats", "off").unwrap().stats, None);
        for text in ["5000-5009", " 5000 - 5009\r\n", "5000:5009"] {
            assert_eq!(
                with("port_range", text).unwrap().port_range,
                Some(5000..=5009)
            );
        }
        for (text, saving) in [
            ("1", Saving::Every(Duration::from_secs(1))),
            ("2 Min", Saving::Every(Duration::from_secs(120))),
            ("Off", Saving::Never),
            ("0", Saving::Never),
        ] {
            assert_eq!(with("stats_interval", text).unwrap().saving, saving);
        }
        for text in ["1536M", " 1.5 GiB\r\n", "1572864k", "1.5gb", "1610612736"] {
            assert_eq!(
                with("max_unexpected", text).unwrap().max_unexpected,
                Some(3 << 29),
                "{text}"
            );
        }
    }

    #[test]
    fn a_misspelt_name_leads_to_the_one_that_was_meant() {
        let known = HELP.map(|(name, _)| name);
        let nearest = |name: &str| Misspelt::check(name, &known).map(|found| found.nearest);
        for (typed, meant) in [
            ("FI_WEFT_MAX_CONN", "MAX_CONNS"),
            ("FI_WEFT_MAX_CONNECTIONS", "MAX_CONNS"),
            ("FI_WEFT_DEVICE", "DEVICES"),
            ("FI_WEFT_LNIKS", "LINKS"),
            ("FI_WEFT_KEY", "JOB_KEY"),
            ("FI_WEFT_PORTS", "PORT_RANGE"),
            ("fi_weft_stats", "STATS"),
        ] {
            assert_eq!(nearest(typed), Some(format!("FI_WEFT_{meant}")));
        }
        for name in known {
            assert_eq!(nearest(&format!("FI_WEFT_{}", name.to_uppercase())), None);
        }
        assert_eq!(nearest("FI_VERBS_IFACE"), None);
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
            ("max_unexpected", "64k"),
            ("max_unexpected", "1 lot"),
            ("max_unexpected", "inf"),
            ("datagrams", "2"),
            ("stats", "maybe"),
            ("tclass", "256"),
            ("imitate", "efa"),
            ("pkey", "0x8000"),
            ("pkey", "default"),
            ("rendezvous", "push"),
            ("port_range", "5009-5000"),
            ("port_range", "80-90"),
            ("port_range", "60000-70000"),
            ("stats_interval", "0.5"),
            ("stats_interval", "yes"),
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
