//! What `weft doctor` makes of the libraries on a host. Scripts stand in for their launchers.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};

const HYDRA: &str = "echo 'HYDRA build details:'; echo '    Version:    4.3.0'";
const INTEL: &str = "echo 'Intel(R) MPI Library for Linux* OS, Version 2021.18.1 Build 20260626'";

/// A script cannot be run while a child of another thread holds it open for writing.
static FORKS: Mutex<()> = Mutex::new(());

/// Makes a prefix of executable files, and returns its `bin`.
fn install(name: &str, files: &[(&str, &str)]) -> PathBuf {
    let _alone = FORKS.lock();
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("prefixes")
        .join(name);
    _ = std::fs::remove_dir_all(&prefix);
    for (file, text) in files {
        let path = prefix.join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, format!("#!/bin/sh\n{text}\n")).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    }
    prefix.join("bin")
}

fn install_intel(name: &str) -> PathBuf {
    let launchers = [
        ("bin/mpirun", "mpiexec.hydra \"$@\""),
        ("bin/mpiexec", INTEL),
        ("bin/mpiexec.hydra", INTEL),
    ];
    install(name, &launchers)
}

fn install_hydra(name: &str, library: &str, version: &str, device: &str) -> PathBuf {
    let build = format!(
        "echo '{library} Version: {version}'; echo '{library} Device: {device}'; echo '{library} configure: --prefix=/ofi'"
    );
    install(
        name,
        &[
            ("bin/mpiexec", HYDRA),
            ("bin/mpiexec.hydra", HYDRA),
            ("bin/mpichversion", &build),
        ],
    )
}

fn doctor(path: &[&Path], variables: &[(&str, &Path)]) -> Value {
    let _alone = FORKS.lock();
    let mut command = Command::new(env!("CARGO_BIN_EXE_weft"));
    command
        .args(["doctor", "--json"])
        .env_clear()
        // A bad setting stops doctor before it opens an endpoint.
        .env("FI_WEFT_MAX_CONNS", "many")
        .env("PATH", std::env::join_paths(path).unwrap())
        .envs(variables.iter().copied());
    let output = weft_cli::child::output(&mut command, Duration::from_secs(60)).unwrap();
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_line_ends(findings: &Value, index: usize, start: &str) {
    let line = findings["mpirun"][index].as_str().unwrap();
    assert!(
        line.ends_with(&format!("{start} -n 2 ./your-program")),
        "{line}"
    );
}

#[test]
fn mvapich_has_its_own_name_and_version() {
    let mvapich = install_hydra("mvapich", "MVAPICH", "4.1", "ch4:ucx ofi");
    let mpich = install_hydra("mpich", "MPICH", "4.3.0", "ch4:ofi");
    let findings = doctor(&[&mvapich, &mpich], &[]);
    assert_eq!(findings["libraries"], json!(["MVAPICH 4.1", "MPICH 4.3.0"]));
    assert_line_ends(&findings, 0, "MPIR_CVAR_NOLOCAL=1 mpiexec");
}

#[test]
fn a_build_without_libfabric_gets_no_line() {
    let findings = doctor(
        &[&install_hydra("mvapich2", "MVAPICH2", "2.3.7", "ch3:mrail")],
        &[],
    );
    assert_eq!(findings["mpirun"], json!([]));
    assert!(
        findings
            .to_string()
            .contains("MVAPICH2 2.3.7 is built without libfabric")
    );
}

#[test]
fn intel_mpi_is_listed_once_and_started_by_mpiexec() {
    let findings = doctor(&[&install_intel("intel")], &[]);
    assert_eq!(findings["libraries"], json!(["Intel MPI 2021.18.1"]));
    assert_line_ends(
        &findings,
        0,
        "I_MPI_FABRICS=ofi I_MPI_OFI_PROVIDER=weft mpiexec",
    );
}

#[test]
fn intel_mpi_behind_mpich_is_not_taken_for_it() {
    let mpich = install_hydra("first", "MPICH", "4.3.0", "ch4:ofi");
    let intel = install_intel("second");
    let findings = doctor(&[&mpich, &intel], &[]);
    assert_eq!(
        findings["libraries"],
        json!(["MPICH 4.3.0", "Intel MPI 2021.18.1"])
    );
    let launcher = weft_cli::mpi::quote(&intel.join("mpiexec").to_string_lossy());
    assert_line_ends(&findings, 1, &launcher);
}

#[test]
fn oneccl_is_found_by_its_library() {
    let header = "#define CCL_MAJOR_VERSION 2021\n#define CCL_MINOR_VERSION 16\n#define CCL_UPDATE_VERSION 2";
    let files = [
        ("bin/python", ""),
        ("lib/libccl.so.1", ""),
        ("include/oneapi/ccl/config.h", header),
    ];
    let bin = install("oneccl", &files);
    let prefix = bin.parent().unwrap();
    for findings in [
        doctor(&[&bin], &[]),
        doctor(&[], &[("CCL_ROOT", prefix)]),
        doctor(&[], &[("LD_LIBRARY_PATH", &prefix.join("lib"))]),
    ] {
        assert_eq!(findings["libraries"], json!(["oneCCL 2021.16.2"]));
        assert_line_ends(&findings, 0, "CCL_ATL_TRANSPORT=ofi mpiexec");
    }
    std::fs::remove_dir_all(prefix.join("include")).unwrap();
    assert_eq!(doctor(&[&bin], &[])["libraries"], json!(["oneCCL"]));
}
