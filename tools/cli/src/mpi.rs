//! The MPI libraries on the `PATH`, and how each is made to use weft.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

const LAUNCHERS: [&str; 6] = [
    "mpirun",
    "mpiexec",
    "mpirun.openmpi",
    "mpirun.mpich",
    "mpiexec.mpich",
    "mpiexec.hydra",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    OpenMpi,
    Mpich,
}

pub struct Mpi {
    pub family: Family,
    /// The launcher's name if the `PATH` gives this one for it, or else its path.
    pub launcher: String,
    pub title: String,
    /// False if it is known to be built without libfabric.
    pub has_libfabric: bool,
    /// Why a plain launch would not reach weft.
    pub bypass: String,
}

fn said(program: &Path, arguments: &[&str]) -> Option<String> {
    let output = crate::child::output(
        Command::new(program).args(arguments).stdin(Stdio::null()),
        Duration::from_secs(30),
    );
    Some(
        String::from_utf8_lossy(&output.ok().filter(|output| output.status.success())?.stdout)
            .into(),
    )
}

/// Whether a list of Open MPI components, such as `^ofi,psm`, leaves out ofi.
fn excludes_ofi(list: &str) -> bool {
    let list = list.trim().trim_matches('"');
    !list.is_empty()
        && list.starts_with('^')
            == list
                .trim_start_matches('^')
                .split(',')
                .any(|item| item.trim() == "ofi")
}

/// Open MPI's default for `mtl`, and where it is set.
fn default_mtl(info: &str) -> Option<(String, String)> {
    let system = info
        .lines()
        .find_map(|line| line.strip_prefix("path:sysconfdir:"));
    let own = std::env::home_dir().map(|home| home.join(".openmpi/mca-params.conf"));
    let in_file = |file: PathBuf| {
        let text = std::fs::read_to_string(&file).ok()?;
        let (_, list) = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .rfind(|(key, _)| key.trim() == "mtl")?;
        Some((list.trim().into(), file.display().to_string()))
    };
    let mut files = own
        .into_iter()
        .chain(system.map(|folder| Path::new(folder).join("openmpi-mca-params.conf")));
    std::env::var("OMPI_MCA_mtl")
        .ok()
        .map(|list| (list, "OMPI_MCA_mtl".into()))
        .or_else(|| files.find_map(in_file))
}

fn identify(path: &Path, launcher: String) -> Option<Mpi> {
    let about = said(path, &["--version"])?;
    let number = about
        .split_whitespace()
        .find(|word| word.starts_with(|one: char| one.is_ascii_digit()))
        .unwrap_or("");
    if about.contains("Open MPI") || about.contains("OpenRTE") {
        let info = path.with_file_name("ompi_info");
        let paths = said(&info, &["--parsable", "--path", "sysconfdir"]).unwrap_or_default();
        let bypass = match default_mtl(&paths).filter(|(list, _)| excludes_ofi(list)) {
            Some((list, place)) => {
                format!("its defaults bypass libfabric, since {place} sets mtl = {list}")
            }
            None => {
                "by default it may choose UCX or its own transports and bypass libfabric".into()
            }
        };
        let has_libfabric =
            said(&info, &["--parsable"]).is_none_or(|all| all.contains("mca:mtl:ofi:"));
        Some(Mpi {
            family: Family::OpenMpi,
            launcher,
            title: format!("Open MPI {number}"),
            has_libfabric,
            bypass,
        })
    } else if about.contains("HYDRA") {
        let device = said(&path.with_file_name("mpichversion"), &["--device"]);
        let has_libfabric = device.is_none_or(|device| device.contains("ofi"));
        let bypass = "by default its own shared memory bypasses libfabric within a host".into();
        Some(Mpi {
            family: Family::Mpich,
            launcher,
            title: format!("MPICH {number}"),
            has_libfabric,
            bypass,
        })
    } else {
        None
    }
}

pub fn installed() -> Vec<Mpi> {
    let folders: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let (mut seen, mut found) = (Vec::new(), Vec::new());
    for name in LAUNCHERS {
        let paths = folders.iter().map(|folder| folder.join(name));
        for (index, (real, path)) in paths
            .filter_map(|path| Some((path.canonicalize().ok()?, path)))
            .enumerate()
        {
            if !seen.contains(&real) {
                seen.push(real);
                found.extend(identify(
                    &path,
                    if index == 0 {
                        name.into()
                    } else {
                        path.display().to_string()
                    },
                ));
            }
        }
    }
    found
}

/// A word that a shell reads back unchanged.
pub fn quote(word: &str) -> String {
    let is_plain = word
        .chars()
        .all(|one| one.is_ascii_alphanumeric() || "/._-+:".contains(one));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', "'\\''"))
    }
}

/// `folder` is where the plugin is. It is always named, since the MPI may bring a libfabric of its own.
pub fn command_line(family: Family, launcher: &str, folder: Option<&Path>) -> String {
    let path =
        folder.map(|folder| format!("FI_PROVIDER_PATH={}", quote(&folder.to_string_lossy())));
    let (launcher, variables) = (
        quote(launcher),
        ["FI_PROVIDER=weft".into()]
            .into_iter()
            .chain(path)
            .chain(["FI_WEFT_PRIVATE=yes".into()]),
    );
    let start = match family {
        Family::OpenMpi => {
            let variables: String = variables
                .map(|variable| format!(" -x {variable}"))
                .collect();
            let root = if rustix::process::geteuid().is_root() {
                " --allow-run-as-root"
            } else {
                ""
            };
            format!(
                "{launcher}{root}{variables} --mca pml cm --mca mtl ofi --mca btl self,ofi --mca osc rdma"
            )
        }
        Family::Mpich => {
            format!(
                "{} MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 {launcher}",
                Vec::from_iter(variables).join(" ")
            )
        }
    };
    start + " -n 2 ./your-program"
}
