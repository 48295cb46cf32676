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

/// What doctor says of a Slurm whose `scontrol` prints this configuration, each with whether it has a fix.
fn slurm_checks(
    name: &str,
    configuration: &str,
    variables: &[(&str, &Path)],
) -> Vec<(String, bool)> {
    let scontrol = format!("echo '{configuration}'");
    let bin = install(name, &[("bin/srun", ""), ("bin/scontrol", &scontrol)]);
    let findings = doctor(&[&bin], variables);
    let checks = findings["checks"].as_array().unwrap().iter();
    let note = |check: &Value| {
        (
            check["detail"].as_str().unwrap().into(),
            check["fix"].is_string(),
        )
    };
    checks
        .filter(|check| check["check"] == "slurm")
        .map(note)
        .collect()
}

#[test]
fn slurm_is_asked_whose_memory_limit_jobs_get() {
    for (limits, except, whose) in [
        ("ALL", "(null)", "this shell's"),
        ("STACK,memlock", "(null)", "this shell's"),
        ("(null)", "CORE", "this shell's"),
        ("NONE", "(null)", "slurmd's"),
        ("(null)", "CORE,MEMLOCK", "slurmd's"),
    ] {
        let configuration = format!(
            "PropagateResourceLimits = {limits}\nPropagateResourceLimitsExcept = {except}\nTaskProlog = (null)"
        );
        let checks = slurm_checks("slurm-limits", &configuration, &[]);
        assert!(
            checks[0].0.starts_with(&format!("jobs get {whose}")),
            "{checks:?}"
        );
        assert_eq!(
            checks[1],
            ("there is no TaskProlog, so jobs get no key".into(), true)
        );
    }
}

#[test]
fn a_task_is_told_of_its_key_and_never_shown_it() {
    for (key, state, has_fix) in [
        ("", "no key, so", true),
        ("slurm-missing-c0ffee", "no key from the Prolog", true),
        ("slurm-c0ffee", "a key from the prolog", false),
        ("c0ffee", "a key of your own", false),
    ] {
        let variables = [
            ("SLURM_JOB_ID", "7"),
            ("SLURM_TASK_PID", "1"),
            ("FI_WEFT_JOB_KEY", key),
        ];
        let variables = variables.map(|(name, value)| (name, Path::new(value)));
        let [(detail, found_fix)] = &slurm_checks("slurm-task", "", &variables)[..] else {
            panic!("a task has one check of Slurm");
        };
        assert!(
            detail.starts_with(&format!("job 7 has {state}")) && !detail.contains("c0ffee"),
            "{detail}"
        );
        assert_eq!(*found_fix, has_fix);
    }
}

#[test]
fn a_misspelt_setting_gets_the_nearest_name() {
    let findings = doctor(&[], &[("FI_WEFT_DEVICE", Path::new("mlx5_0"))]).to_string();
    assert!(
        findings.contains("FI_WEFT_DEVICE is not a setting")
            && findings.contains("did you mean FI_WEFT_DEVICES?"),
        "{findings}"
    );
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
