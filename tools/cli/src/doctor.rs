//! `weft doctor`: whether weft can run here, and what to change.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;
use weft_settings::{Misspelt, Settings, Transport};
use weft_transport::Fabric;
use weft_verbs::Devices;
use weft_verbs::sysfs::PortStatus;

use crate::buffer::Place;
use crate::libfabric::{Libfabric, PLUGIN};
use crate::mpi::{self, Family};
use crate::probe::{self, Role};
use crate::slurm;
use crate::text::{print, print_json, printable, size};

/// The plugin's default cap with datagrams. A host that cannot hold it has too little locked memory.
const USUAL_CAP: usize = 128;
const RAISE_MEMLOCK: &str = "run ulimit -l unlimited; if that is refused, add \"* - memlock unlimited\" to /etc/security/limits.conf and log in again";

/// Check that weft can run on this host, and print the fix for each problem and the mpirun and srun lines
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// weft runs, but not as well as it could.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    check: &'static str,
    status: Status,
    detail: String,
    fix: Option<String>,
}

#[derive(Default, Serialize)]
struct Findings {
    ok: bool,
    checks: Vec<Check>,
    /// The links that carried a message.
    links: Vec<&'static str>,
    /// One command line for each MPI.
    mpirun: Vec<String>,
    /// The same for Slurm.
    srun: Vec<String>,
    /// The library that each of those lines is for.
    libraries: Vec<String>,
    #[serde(rename = "slurm")]
    has_slurm: bool,
}

impl Findings {
    fn pass(&mut self, check: &'static str, detail: String) {
        self.checks.push(Check {
            check,
            status: Status::Ok,
            detail,
            fix: None,
        });
    }

    fn warn(&mut self, check: &'static str, detail: String, fix: &str) {
        self.checks.push(Check {
            check,
            status: Status::Warning,
            detail,
            fix: Some(fix.into()),
        });
    }

    fn fail(&mut self, check: &'static str, detail: String, fix: &str) {
        self.checks.push(Check {
            check,
            status: Status::Failed,
            detail,
            fix: Some(fix.into()),
        });
    }

    fn libfabric(&mut self) -> Option<Libfabric> {
        let fix = "install libfabric 1.17 or later, such as Debian's libfabric1, or add its folder to LD_LIBRARY_PATH";
        let libfabric = Libfabric::load()
            .map_err(|error| self.fail("libfabric", error.to_string(), fix))
            .ok()?;
        let (major, minor) = libfabric.version();
        let detail = format!("{major}.{minor} at {}", libfabric.path.display());
        if (major, minor) < (1, 17) {
            self.warn("libfabric", detail + " is older than weft supports", fix)
        } else {
            self.pass("libfabric", detail)
        }
        Some(libfabric)
    }

    fn plugin(&mut self, libfabric: &Libfabric) -> Option<PathBuf> {
        let searched = libfabric.searched();
        let places = searched
            .iter()
            .map(|folder| folder.display().to_string())
            .collect::<Vec<_>>()
            .join(" or ");
        let missing = format!("plugin not found: there is no {PLUGIN} in {places}");
        let Some(folder) = libfabric.plugin_folder() else {
            self.fail(
                "plugin",
                missing,
                "install it with scripts/install, or set FI_PROVIDER_PATH to the folder that has it",
            );
            return None;
        };
        let (file, export) = (
            folder.join(PLUGIN).display().to_string(),
            mpi::quote(&folder.to_string_lossy()),
        );
        let export = format!("export FI_PROVIDER_PATH={export}");
        if searched.iter().any(|folder| folder.join(PLUGIN).is_file()) {
            self.pass("plugin", file);
        } else if searched == [libfabric.default_folder()] {
            self.warn(
                "plugin",
                format!("{file} is outside libfabric's own folder, {places}"),
                &export,
            );
        } else {
            self.fail(
                "plugin",
                missing + ", which FI_PROVIDER_PATH names",
                &export,
            );
        }
        Some(folder)
    }

    fn settings(&mut self) -> Option<(Settings, Vec<PortStatus>)> {
        for Misspelt { name, nearest } in weft_settings::misspelt() {
            self.warn(
                "settings",
                format!("{name} is not a setting, and has no effect"),
                &format!("did you mean {nearest}? man 7 fi_weft has the names"),
            );
        }
        let settings = Settings::from_environment().and_then(|settings| {
            settings.check_shm_dir()?;
            weft_tcp::interface(&settings)?;
            let ports = weft_verbs::allowed_ports(&settings)?;
            Ok((settings, ports))
        });
        settings
            .map_err(|cause| self.fail("settings", cause, "correct or unset it"))
            .ok()
    }

    fn port(&mut self, port: &PortStatus, devices: Option<&Devices>) {
        let name = format!("{} port {}", port.device, port.port);
        let rail = devices
            .iter()
            .flat_map(|devices| devices.rails())
            .find(|rail| (&rail.device, rail.port) == (&port.device, port.port));
        let interface = port.interfaces.first().map_or("INTERFACE", String::as_str);
        let mut unused = devices.iter().flat_map(|devices| devices.unused());
        if let Some((devices, rail)) = devices.zip(rail) {
            let (gigabits, own) = (f64::from(rail.megabits) / 1e3, devices.describe(rail));
            let is_bare = rail.fabric == Fabric::Roce && devices.ips(rail).is_empty();
            if is_bare {
                let fix = format!("run ip address add ADDRESS/PREFIX dev {interface}");
                self.warn(
                    "rdma",
                    format!("{name} has no IP address but {own}, which reaches only its own link"),
                    &fix,
                );
            } else {
                let kind = if rail.fabric.has_connections() {
                    ""
                } else {
                    ", for datagrams only"
                };
                self.pass(
                    "rdma",
                    format!("{name} is active, with {own} at {gigabits} Gb/s{kind}"),
                );
            }
        } else if !port.active {
            let fix = format!(
                "run ip link set {interface} up, and check the cable and the subnet manager"
            );
            self.warn("rdma", format!("{name} is down"), &fix);
        } else if let Some((_, why)) = unused.find(|(port, _)| *port == name) {
            let (cause, fix) = why
                .split_once("; ")
                .unwrap_or((why, "see the kernel's log"));
            self.warn("rdma", format!("{name} is not used: it {cause}"), fix);
        } else if devices.is_some() {
            let fix =
                "install the device's provider from rdma-core, and check access to /dev/infiniband";
            self.warn("rdma", format!("{name} cannot be opened"), fix);
        }
    }

    /// Returns whether verbs can be used.
    fn rdma(&mut self, settings: &Settings, ports: &[PortStatus]) -> bool {
        let limit = getrlimit(Resource::Memlock)
            .current
            .map_or("unlimited".into(), size);
        if ports.is_empty() {
            let cause = if settings.allows(Transport::Verbs) {
                "this host has no RDMA device"
            } else {
                "FI_WEFT_LINKS leaves verbs out"
            };
            self.pass("rdma", format!("not used: {cause}"));
            self.pass(
                "memory",
                format!("locked memory is {limit}; only RDMA needs any"),
            );
            return false;
        }
        let devices = Devices::open(settings.verbs.clone());
        let before = self.checks.len();
        for port in ports {
            self.port(port, devices.as_ref().ok());
        }
        let raise_memlock = slurm::task_of().map_or(RAISE_MEMLOCK, |_| slurm::RAISE_MEMLOCK);
        let wanted = settings.max_conns.unwrap_or(USUAL_CAP);
        match devices.as_ref().map(|all| all.max_conns(weft_rdm::RESERVE)) {
            Ok((usize::MAX, _)) => self.pass(
                "memory",
                format!("locked memory is {limit}; datagrams need little"),
            ),
            Ok((most, _)) if most >= wanted => self.pass(
                "memory",
                format!("locked memory is {limit}; this user can hold {most} connections"),
            ),
            Ok((most, cause)) if cause.contains("RLIMIT_MEMLOCK") => self.warn(
                "memory",
                format!(
                    "locked memory is too low for {wanted} connections, and holds {most}: {cause}"
                ),
                raise_memlock,
            ),
            Ok((most, cause)) => self.warn(
                "rdma",
                format!("the cap is lowered to {most}: {cause}"),
                "lower FI_WEFT_MAX_CONNS",
            ),
            Err(cause) if cause.contains("RLIMIT_MEMLOCK") => self.warn(
                "memory",
                format!("locked memory is too low for RDMA: {cause}"),
                raise_memlock,
            ),
            // Each port has had its own explanation.
            Err(_) if self.checks.len() - before == ports.len() => {}
            Err(cause) => self.warn(
                "rdma",
                cause.clone(),
                "install rdma-core and the device's provider, and check access to /dev/infiniband",
            ),
        }
        if devices.is_ok()
            && let Err(error) = weft_verbs::MemoryMonitor::start(&settings.verbs)
        {
            self.warn(
                "memory",
                format!(
                    "userfaultfd is not allowed ({error}), so a long message registers its buffer every time"
                ),
                "allow that system call, which Docker's default seccomp profile refuses",
            );
        }
        devices.is_ok()
    }

    /// Returns whether tcp can be used.
    fn address(&mut self, settings: &Settings) -> bool {
        let interface = weft_tcp::interface(settings)
            .ok()
            .flatten()
            .filter(|_| settings.allows(Transport::Tcp));
        match &interface {
            Some(own) if own.ip.is_loopback() => self.pass(
                "address",
                format!("tcp uses {}, so it reaches this host only", own.ip),
            ),
            Some(own) => self.pass(
                "address",
                format!(
                    "tcp uses {} on {}; FI_WEFT_IFACE picks another",
                    own.ip, own.name
                ),
            ),
            None if settings.allows(Transport::Tcp) => self.warn(
                "address",
                "no interface is up, so tcp is not used".into(),
                "run ip link set lo up",
            ),
            None => {}
        }
        interface.is_some()
    }

    fn messages(&mut self, folder: &Path, links: impl Iterator<Item = Transport>) {
        for link in links.map(Transport::label) {
            match probe::spawn(
                Role::Both,
                Place::Host,
                folder,
                &[("FI_WEFT_LINKS", link.into())],
                Stdio::null(),
            ) {
                Ok(_) => {
                    self.links.push(link);
                    self.pass(
                        "message",
                        format!("two endpoints on this host exchanged short and long messages over {link}"),
                    );
                }
                Err(error) => {
                    let fix = format!(
                        "check that ldd loads {PLUGIN}, or leave {link} out of FI_WEFT_LINKS"
                    );
                    self.warn("message", format!("{link} does not work: {error:#}"), &fix)
                }
            }
        }
        if self.links.is_empty() {
            self.fail(
                "message",
                "no link carries messages".into(),
                "mend the problems above, or allow more in FI_WEFT_LINKS",
            );
        } else if let Err(error) = probe::spawn(Role::Both, Place::Host, folder, &[], Stdio::null())
        {
            let fix = format!(
                "mend the problems above, or export FI_WEFT_LINKS={}",
                self.links.join(",")
            );
            self.fail(
                "message",
                format!("a job would open all its links, and that fails: {error:#}"),
                &fix,
            );
        }
    }

    fn note(&mut self, check: &'static str, notes: Vec<slurm::Note>) {
        for (detail, fix) in notes {
            match fix {
                Some(fix) => self.warn(check, detail, fix),
                None => self.pass(check, detail),
            }
        }
    }

    fn gpu(&mut self, settings: &Settings, folder: &Path) {
        match crate::gpu::ways(settings, &self.links) {
            Ok(ways) => self.note("gpu", ways),
            Err(cause) => return self.pass("gpu", format!("not used: {cause}")),
        }
        if let Err(error) = probe::spawn(Role::Both, Place::Device, folder, &[], Stdio::null()) {
            let fix = "set FI_WEFT_HMEM=no, so that MPI libraries stage GPU memory themselves";
            self.warn(
                "gpu",
                format!("messages in GPU memory do not arrive: {error:#}"),
                fix,
            );
        }
    }

    fn slurm(&mut self) {
        self.has_slurm = true;
        self.note(
            "slurm",
            slurm::check(getrlimit(Resource::Memlock).current.map(size)),
        );
    }

    /// Whether the plugin in `folder` reaches jobs that do not name it.
    fn pilot(&mut self, libfabric: &Libfabric, folder: &Path) {
        if folder.join(PLUGIN).with_extension("pilot").exists() {
            self.pass(
                "plugin",
                "it is a pilot: only jobs that name weft get it".into(),
            );
        } else if libfabric
            .default_folder()
            .canonicalize()
            .is_ok_and(|own| own == folder)
        {
            self.pass("plugin", "every program is offered it, and Open MPI 5 takes it unasked; install with --pilot to prevent that".into());
        }
    }

    fn add_lines(&mut self, library: &str, family: Family, launcher: &str, folder: Option<&Path>) {
        self.libraries.push(library.into());
        self.mpirun
            .push(mpi::command_line(family, launcher, folder));
        self.srun.push(mpi::srun_line(family, folder));
    }

    fn mpi(&mut self, folder: Option<&Path>) {
        let installed = mpi::installed();
        for mpi in &installed {
            if mpi.has_libfabric {
                self.warn(
                    "mpi",
                    format!("{}: {}", mpi.title, mpi.bypass),
                    "start jobs with the line below",
                );
                self.add_lines(&mpi.title, mpi.family, &mpi.launcher, folder);
            } else {
                self.warn(
                    "mpi",
                    format!("{} is built without libfabric", mpi.title),
                    "use a build that has ofi support",
                );
            }
        }
        if installed.is_empty() {
            self.pass(
                "mpi",
                "no MPI that weft knows is on the PATH; the lines below are for Open MPI and MPICH"
                    .into(),
            );
            self.add_lines("Open MPI", Family::OpenMpi, "mpirun", folder);
            self.add_lines("MPICH", Family::Mpich, "mpirun", folder);
        }
    }

    fn describe(&self) -> String {
        let check = |check: &Check| {
            let status = ["ok", "warning", "FAILED"][check.status as usize];
            let fix = check
                .fix
                .as_ref()
                .map(|fix| format!("{:20}fix: {}\n", "", printable(fix)))
                .unwrap_or_default();
            format!(
                "{status:9}{:11}{}\n{fix}",
                check.check,
                printable(&check.detail)
            )
        };
        let verdict = if self.ok {
            format!("weft can run here, over {}.", self.links.join(", "))
        } else {
            "weft cannot run as this host is set up.".into()
        };
        let srun = |at: usize| self.srun.get(at).filter(|_| self.has_slurm);
        let mut lines = String::new();
        for (at, library) in self.libraries.iter().enumerate() {
            lines += &format!("  # {}\n", printable(library));
            for line in [&self.mpirun[at]].into_iter().chain(srun(at)) {
                lines += &format!("  {}\n", printable(line));
            }
        }
        let advice = if lines.is_empty() {
            ""
        } else {
            " Start an MPI job with:"
        };
        format!(
            "{}\n{verdict}{advice}\n{lines}",
            self.checks.iter().map(check).collect::<String>()
        )
    }
}

/// Returns whether weft can run.
pub fn run(args: &Args) -> Result<bool> {
    let mut findings = Findings::default();
    let libfabric = findings.libfabric();
    let folder = libfabric
        .as_ref()
        .and_then(|libfabric| findings.plugin(libfabric));
    if let Some((libfabric, folder)) = libfabric.as_ref().zip(folder.as_ref()) {
        findings.pilot(libfabric, folder);
    }
    if let Some((settings, ports)) = findings.settings() {
        let usable = [
            settings.allows(Transport::Shm),
            findings.rdma(&settings, &ports),
            findings.address(&settings),
        ];
        if let Some(folder) = &folder {
            findings.messages(
                folder,
                Transport::ALL
                    .into_iter()
                    .filter(|transport| usable[*transport as usize]),
            );
            findings.gpu(&settings, folder);
        }
    }
    if slurm::is_present() {
        findings.slurm();
    }
    findings.mpi(folder.as_deref());
    findings.ok = findings
        .checks
        .iter()
        .all(|check| check.status != Status::Failed);
    if args.json {
        print_json(&findings)?
    } else {
        print(&findings.describe())?
    }
    Ok(findings.ok)
}
