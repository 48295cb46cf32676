//! What all of a process's workers share. It is fixed by the settings of the first.

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use weft_os::{EventFd, PerProcess};
use weft_rdm::{Budget, Quota, RESERVE, Staging};
use weft_settings::{Settings, Transport};
use weft_verbs::Devices;

use super::identity::Identity;

const DEFAULT_CAP: usize = 1024;
const DEFAULT_CAP_WITH_DATAGRAMS: usize = 128;
/// Unless it is set, the bound on unexpected messages is the lower of this and a part of the process's memory.
const DEFAULT_BUDGET: u64 = 1 << 30;
const BUDGET_SHARE: u64 = 5;
/// Enough to open four rails.
const SPARE_DESCRIPTORS: usize = 20;

pub struct Process {
    /// Random, to tell this process's traces from those of others.
    pub id: u64,
    pub identity: Identity,
    pub quota: Arc<Quota>,
    /// The cap before the system's limits lowered it.
    pub wanted_conns: usize,
    pub budget: Arc<Budget>,
    pub atomics: Arc<Mutex<()>>,
    pub staging: Staging,
    /// The RDMA devices, or why there are none.
    pub devices: Result<Devices, String>,
}

fn current() -> &'static OnceLock<Process> {
    static PROCESS: PerProcess<OnceLock<Process>> = PerProcess::new();
    PROCESS.get(OnceLock::new)
}

impl Process {
    pub fn get(settings: &Settings) -> io::Result<&'static Process> {
        // The devices are looked for once, so a passing lack of descriptors must not hide them.
        if current().get().is_none()
            && settings.allows(Transport::Verbs)
            && weft_verbs::sysfs::has_rdma()
        {
            let spare = (0..SPARE_DESCRIPTORS).map(|_| EventFd::new());
            spare.collect::<io::Result<Vec<_>>>()?;
        }
        Ok(current().get_or_init(|| Process::new(settings)))
    }

    /// Unpins the memory that the application has given back. No lock may be held.
    pub fn drop_stale() {
        weft_cuda::Cuda::drop_stale();
        if let Some(Ok(devices)) = current().get().map(|process| &process.devices) {
            devices.drop_stale();
        }
    }

    fn new(settings: &Settings) -> Process {
        let by_default = || DEFAULT_BUDGET.min(weft_os::memory_limit() / BUDGET_SHARE) as usize;
        let devices = if settings.allows(Transport::Verbs) {
            Devices::open(settings.verbs.clone())
        } else {
            Err("FI_WEFT_LINKS leaves it out".into())
        };
        let wanted_conns = match settings.max_conns {
            Some(cap) => cap,
            None if devices.as_ref().is_ok_and(Devices::has_datagrams) => {
                DEFAULT_CAP_WITH_DATAGRAMS
            }
            None => DEFAULT_CAP,
        };
        let mut cap = wanted_conns;
        if let Ok((most, reason)) = devices.as_ref().map(|devices| devices.max_conns(RESERVE))
            && most < cap
        {
            let level = settings
                .max_conns
                .map_or(log::Level::Info, |_| log::Level::Error);
            log::log!(
                level,
                "lowering FI_WEFT_MAX_CONNS from {cap} to {most}: {reason}"
            );
            cap = most;
        }
        Process {
            id: weft_os::random().unwrap_or(1),
            identity: Identity::current(),
            quota: Quota::new(cap),
            wanted_conns,
            budget: Budget::new(settings.max_unexpected.unwrap_or_else(by_default)),
            atomics: Arc::default(),
            staging: Staging::new(settings.staging),
            devices,
        }
    }
}
