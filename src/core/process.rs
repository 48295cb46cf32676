//! What all of a process's domains share. It is fixed by the settings of the first endpoint.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use weft_os::{Bell, PerProcess};
use weft_rdm::Budget;
use weft_rdm::link::Kind;
use weft_settings::Settings;
use weft_verbs::Host;

use super::Domain;

const DEFAULT_CAP: usize = 1024;
const DEFAULT_CAP_WITH_DATAGRAMS: usize = 128;
/// Enough to open four rails.
const SPARE_DESCRIPTORS: usize = 20;

pub struct Process {
    /// Random, to tell this process's traces from those of others.
    pub id: u64,
    pub budget: Arc<Budget>,
    pub atomics: Arc<Mutex<()>>,
    /// The RDMA devices, or why there are none.
    pub host: Result<Host, String>,
}

impl Process {
    pub fn get(settings: &Settings) -> io::Result<&'static Process> {
        static PROCESS: PerProcess<Mutex<Option<&'static Process>>> = PerProcess::new();
        let mut process = PROCESS.get(Mutex::default).lock();
        // The devices are looked for once, so a passing lack of descriptors must not hide them.
        if process.is_none() && settings.allows(Kind::Verbs) && weft_verbs::sysfs::has_rdma() {
            (0..SPARE_DESCRIPTORS)
                .map(|_| Bell::new())
                .collect::<io::Result<Vec<_>>>()?;
        }
        Ok(*process.get_or_insert_with(|| Box::leak(Box::new(Process::new(settings)))))
    }

    fn new(settings: &Settings) -> Process {
        let host = if settings.allows(Kind::Verbs) {
            Host::open(settings.verbs.clone())
        } else {
            Err("FI_WEFT_LINKS leaves it out".into())
        };
        let datagrams = host.as_ref().is_ok_and(Host::has_datagrams);
        let mut cap = settings.max_conns.unwrap_or(if datagrams {
            DEFAULT_CAP_WITH_DATAGRAMS
        } else {
            DEFAULT_CAP
        });
        if let Ok((most, reason)) = host.as_ref().map(Host::max_conns)
            && most < cap
        {
            let level = if settings.max_conns.is_some() {
                log::Level::Error
            } else {
                log::Level::Info
            };
            log::log!(
                level,
                "lowering FI_WEFT_MAX_CONNS from {cap} to {most}: {reason}"
            );
            cap = most;
        }
        Process {
            id: weft_os::random().unwrap_or(1),
            budget: Budget::new(cap),
            atomics: Arc::default(),
            host,
        }
    }
}

fn domains() -> &'static Mutex<Vec<Weak<Domain>>> {
    static DOMAINS: PerProcess<Mutex<Vec<Weak<Domain>>>> = PerProcess::new();
    DOMAINS.get(Mutex::default)
}

pub fn remember(domain: &Arc<Domain>) {
    let mut domains = domains().lock();
    domains.retain(|other| other.strong_count() > 0);
    domains.push(Arc::downgrade(domain));
}

/// At exit: lets the endpoints that are still open deliver what they owe.
pub fn finish_all() {
    let open: Vec<_> = domains().lock().iter().filter_map(Weak::upgrade).collect();
    open.iter().for_each(|domain| domain.finish());
}
