//! What `weft doctor` finds of Slurm.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};

/// How the keys of `packaging/slurm/task-prolog` start, and those that it makes up when the job has none.
const PROLOG_KEY: &str = "slurm-";
const MADE_UP_KEY: &str = "slurm-missing-";
pub const RAISE_MEMLOCK: &str = "set PropagateResourceLimitsExcept=MEMLOCK in slurm.conf and LimitMEMLOCK=infinity for slurmd; until then, try srun --propagate=NONE";
const INSTALL_PROLOGS: &str = "set Prolog, TaskProlog and Epilog in slurm.conf to the scripts in share/weft/slurm, and create /etc/weft/slurm.secret";

/// A finding, with its fix if it is a problem.
pub type Note = (String, Option<&'static str>);

/// The job's id, if this process is one of a job's tasks and so has been through the task prolog.
pub fn task_of() -> Option<String> {
    std::env::var_os("SLURM_TASK_PID")?;
    std::env::var("SLURM_JOB_ID").ok()
}

pub fn is_present() -> bool {
    let has_srun = |folder: &Path| folder.join("srun").is_file();
    let folders = crate::mpi::folders_in("PATH");
    task_of().is_some() || folders.iter().any(|folder| has_srun(folder))
}

fn key_of_task(job: &str) -> Note {
    let key = std::env::var("FI_WEFT_JOB_KEY").unwrap_or_default();
    let problem = std::env::var("WEFT_KEY_PROBLEM").unwrap_or_default();
    let missing = format!("no key from the Prolog, so its ranks will refuse each other: {problem}");
    let (state, fix) = match key.trim() {
        "" => (
            "no key, so only FI_WEFT_PRIVATE keeps other jobs out",
            Some(INSTALL_PROLOGS),
        ),
        key if key.starts_with(MADE_UP_KEY) => (missing.as_str(), Some(INSTALL_PROLOGS)),
        key if key.starts_with(PROLOG_KEY) => ("a key from the prolog", None),
        _ => ("a key of your own", None),
    };
    (format!("job {job} has {state}"), fix)
}

fn configuration() -> Result<String> {
    let mut command = Command::new("scontrol");
    command.args(["show", "config"]).stdin(Stdio::null());
    let output = crate::child::output(&mut command, Duration::from_secs(30))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}", said.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn setting<'a>(configuration: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = configuration
        .lines()
        .filter_map(|line| line.split_once('='));
    let (_, value) = pairs.find(|(key, _)| key.trim() == name)?;
    Some(value.trim()).filter(|value| *value != "(null)")
}

/// Whether jobs get the locked-memory limit of the shell that submits them, and not slurmd's.
fn propagates_memlock(configuration: &str) -> bool {
    let covers = |list: &str| {
        let mut items = list.split(',').map(|item| item.trim().to_uppercase());
        items.any(|item| ["ALL", "MEMLOCK", "RLIMIT_MEMLOCK"].contains(&item.as_str()))
    };
    match setting(configuration, "PropagateResourceLimitsExcept") {
        Some(list) => !covers(list),
        None => setting(configuration, "PropagateResourceLimits").is_none_or(covers),
    }
}

/// `memlock` is this process's limit, unless it has none. A task does not ask the controller, since a job may have
/// thousands, and it has the outcome at hand.
pub fn check(memlock: Option<String>) -> Vec<Note> {
    if let Some(job) = task_of() {
        return vec![key_of_task(&job)];
    }
    let configuration = match configuration() {
        Ok(configuration) => configuration,
        Err(error) => {
            let fix = "run srun weft doctor, which checks a job from inside";
            return vec![(format!("scontrol show config fails: {error:#}"), Some(fix))];
        }
    };
    let memory = match (propagates_memlock(&configuration), memlock) {
        (false, _) => (
            "jobs get slurmd's locked-memory limit; srun weft doctor shows it".into(),
            None,
        ),
        (true, None) => (
            "jobs get this shell's locked-memory limit, which is unlimited".into(),
            None,
        ),
        (true, Some(limit)) => (
            format!(
                "jobs get this shell's locked-memory limit of {limit}, whatever their nodes allow"
            ),
            Some(RAISE_MEMLOCK),
        ),
    };
    let key = match setting(&configuration, "TaskProlog") {
        Some(path) => (
            format!("the TaskProlog is {path}; srun weft doctor shows whether it gives jobs a key"),
            None,
        ),
        None => (
            "there is no TaskProlog, so jobs get no key".into(),
            Some(INSTALL_PROLOGS),
        ),
    };
    vec![memory, key]
}
