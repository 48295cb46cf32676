//! The MPI libraries on the `PATH` and oneCCL, and how each is made to use weft.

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
    /// MVAPICH too, which reads MPICH's variables.
    Mpich,
    Intel,
    /// Not an MPI. It calls libfabric itself, in ranks that Intel MPI's launcher starts.
    OneCcl,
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

pub fn folders_in(variable: &str) -> Vec<PathBuf> {
    std::env::var_os(variable)
        .map(|list| std::env::split_paths(&list).collect())
        .unwrap_or_default()
}

fn said(program: &Path, arguments: &[&str]) -> Option<String> {
    // Intel's mpirun is a script that runs the first mpiexec.hydra on the PATH, which may be another library's.
    let own = program.parent().map(Path::to_path_buf);
    let path = std::env::join_paths(own.into_iter().chain(folders_in("PATH"))).ok()?;
    let output = crate::child::output(
        Command::new(program)
            .args(arguments)
            .env("PATH", path)
            .stdin(Stdio::null()),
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

/// What follows `label` on the first line that has it.
fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines()
        .find_map(|line| Some(line.split_once(label)?.1.trim()))
}

const OWN_SHARED_MEMORY: &str = "by default its own shared memory bypasses libfabric within a host";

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
    } else if about.contains("Intel(R) MPI") {
        // Its mpirun can also replace FI_PROVIDER_PATH, by reading vars.sh. The mpiexec beside it does neither.
        (!path.ends_with("mpirun")).then(|| Mpi {
            family: Family::Intel,
            launcher,
            title: format!("Intel MPI {number}"),
            has_libfabric: true,
            bypass: format!("{OWN_SHARED_MEMORY}, and its vars.sh replaces FI_PROVIDER_PATH"),
        })
    } else if about.contains("HYDRA") {
        // MVAPICH's launcher gives the version of the MPICH that it comes from.
        let build = said(&path.with_file_name("mpichversion"), &[]).unwrap_or_default();
        let title = ["MVAPICH", "MVAPICH2"]
            .into_iter()
            .find_map(|name| {
                Some(format!(
                    "{name} {}",
                    field(&build, &format!("{name} Version:"))?
                ))
            })
            .unwrap_or_else(|| format!("MPICH {number}"));
        Some(Mpi {
            family: Family::Mpich,
            launcher,
            title,
            has_libfabric: field(&build, " Device:").is_none_or(|device| device.contains("ofi")),
            bypass: OWN_SHARED_MEMORY.into(),
        })
    } else {
        None
    }
}

/// oneCCL has no program of its own, so this looks for its library.
fn oneccl(mpis: &[Mpi]) -> Option<Mpi> {
    let roots = folders_in("CCL_ROOT")
        .into_iter()
        .map(|root| root.join("lib"));
    let beside_programs = folders_in("PATH").into_iter().map(|bin| bin.join("../lib"));
    let folder = folders_in("LD_LIBRARY_PATH")
        .into_iter()
        .chain(roots)
        .chain(beside_programs)
        .find(|folder| folder.join("libccl.so.1").is_file())?;
    let header =
        std::fs::read_to_string(folder.join("../include/oneapi/ccl/config.h")).unwrap_or_default();
    let number = ["MAJOR", "MINOR", "UPDATE"]
        .map(|part| field(&header, &format!("#define CCL_{part}_VERSION")));
    let intel = mpis.iter().find(|mpi| mpi.family == Family::Intel);
    Some(Mpi {
        family: Family::OneCcl,
        launcher: intel.map_or("mpiexec", |mpi| &mpi.launcher).into(),
        title: match number {
            [Some(major), Some(minor), Some(update)] => format!("oneCCL {major}.{minor}.{update}"),
            _ => "oneCCL".into(),
        },
        has_libfabric: true,
        bypass: "by default it sends through MPI, which can bypass libfabric".into(),
    })
}

pub fn installed() -> Vec<Mpi> {
    let folders = folders_in("PATH");
    let (mut seen, mut homes, mut found) = (Vec::new(), Vec::new(), Vec::new());
    for name in LAUNCHERS {
        let paths = folders.iter().map(|folder| folder.join(name));
        for (index, (real, path)) in paths
            .filter_map(|path| Some((path.canonicalize().ok()?, path)))
            .enumerate()
        {
            if seen.contains(&real) {
                continue;
            }
            let launcher = if index == 0 {
                name.into()
            } else {
                path.display().to_string()
            };
            if let Some(mpi) = identify(&path, launcher) {
                // In a wheel, the launchers are copies and not links.
                let home = (real.with_file_name(""), mpi.title.clone());
                if !homes.contains(&home) {
                    homes.push(home);
                    found.push(mpi);
                }
            }
            seen.push(real);
        }
    }
    found.extend(oneccl(&found));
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

/// Open MPI's parameters that send messages and windows through libfabric.
const MCA: [(&str, &str); 4] = [
    ("pml", "cm"),
    ("mtl", "ofi"),
    ("btl", "self,ofi"),
    ("osc", "rdma"),
];
const PROGRAM: &str = "-n 2 ./your-program";

/// `folder` is where the plugin is. It is always named, since the MPI may bring a libfabric of its own.
fn weft_variables(folder: Option<&Path>) -> Vec<String> {
    let path =
        folder.map(|folder| format!("FI_PROVIDER_PATH={}", quote(&folder.to_string_lossy())));
    let all = ["FI_PROVIDER=weft".into()].into_iter().chain(path);
    all.chain(["FI_WEFT_PRIVATE=yes".into()]).collect()
}

/// All the variables that lead a library to weft, as a shell takes them before a command.
fn variables(family: Family, folder: Option<&Path>) -> String {
    // Sites often set I_MPI_OFI_PROVIDER, which Intel MPI reads beside FI_PROVIDER.
    const INTEL: &str = "I_MPI_FABRICS=ofi I_MPI_OFI_PROVIDER=weft";
    let own = match family {
        Family::OpenMpi => MCA
            .map(|(name, value)| format!("OMPI_MCA_{name}={value}"))
            .join(" "),
        Family::Mpich => "MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1".into(),
        Family::Intel => INTEL.into(),
        Family::OneCcl => format!("{INTEL} CCL_ATL_TRANSPORT=ofi"),
    };
    format!("{} {own}", weft_variables(folder).join(" "))
}

pub fn command_line(family: Family, launcher: &str, folder: Option<&Path>) -> String {
    let launcher = quote(launcher);
    if family != Family::OpenMpi {
        return format!("{} {launcher} {PROGRAM}", variables(family, folder));
    }
    let root = if rustix::process::geteuid().is_root() {
        " --allow-run-as-root"
    } else {
        ""
    };
    let exports = weft_variables(folder).join(" -x ");
    let options = MCA
        .map(|(name, value)| format!("--mca {name} {value}"))
        .join(" ");
    format!("{launcher}{root} -x {exports} {options} {PROGRAM}")
}

/// The same under Slurm. `--export=ALL` undoes an `sbatch --export=NONE`, which `srun` would inherit.
pub fn srun_line(family: Family, folder: Option<&Path>) -> String {
    let (library, pmi) = match family {
        Family::OpenMpi => ("", "pmix"),
        Family::Mpich => ("", "pmi2"),
        Family::Intel | Family::OneCcl => (" I_MPI_PMI_LIBRARY=libpmi2.so.0", "pmi2"),
    };
    let variables = variables(family, folder);
    format!("{variables}{library} srun --mpi={pmi} --export=ALL {PROGRAM}")
}
