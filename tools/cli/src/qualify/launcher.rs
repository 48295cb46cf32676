//! This process's place in a job, from the flags or from the launcher's variables.

use anyhow::{Context, Result, ensure};

use super::args::Args;
use super::hostlist::{self, MOST_HOSTS};

const TOKEN: &str = "WEFT_QUALIFY_TOKEN";

struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// How many ranks this host has. Without it, the launcher has not started this process.
    on_host: &'static str,
    /// Slurm's list whose first host has rank 0.
    hosts: &'static str,
    /// What tells this job from another.
    job: &'static [&'static str],
}

/// An mpirun within an allocation passes Slurm's variables on, so it comes first.
const LAUNCHERS: [Launcher; 3] = [
    Launcher {
        name: "Open MPI",
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        on_host: "OMPI_COMM_WORLD_LOCAL_SIZE",
        hosts: "SLURM_JOB_NODELIST",
        job: &["PMIX_NAMESPACE"],
    },
    Launcher {
        name: "Hydra",
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        on_host: "MPI_LOCALNRANKS",
        hosts: "SLURM_JOB_NODELIST",
        job: &["SLURM_JOB_ID"],
    },
    Launcher {
        name: "srun",
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        on_host: "SLURM_STEP_TASKS_PER_NODE",
        hosts: "SLURM_STEP_NODELIST",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

#[derive(Debug, PartialEq)]
pub struct Place {
    pub launcher: &'static str,
    pub rank: usize,
    pub size: usize,
    /// Rank 0's host, unless all ranks are on this one.
    pub first: Option<String>,
    /// What a rank must say to be admitted.
    pub token: String,
}

/// `get` gives a variable's value. Without a launcher there is no place.
pub fn place(args: &Args, get: impl Fn(&str) -> Option<String>) -> Result<Option<Place>> {
    let mut place = Place {
        launcher: "hand",
        rank: args.rank.unwrap_or(0),
        size: args.size.unwrap_or(0),
        first: (args.first.as_ref()).map(|host| host.trim().trim_matches(['[', ']']).into()),
        token: get(TOKEN).unwrap_or_default().trim().into(),
    };
    if args.rank.is_none() {
        let is_set = |one: &&Launcher| {
            [one.rank, one.size, one.on_host]
                .map(&get)
                .iter()
                .all(Option::is_some)
        };
        let Some(launcher) = LAUNCHERS.iter().find(is_set) else {
            // Each rank would test its own host, and pass.
            let mut sizes = LAUNCHERS.iter().filter_map(|one| get(one.size));
            ensure!(
                sizes.all(|size| size.trim() == "1"),
                "this is one of several ranks, from a launcher that weft qualify does not know; give each --rank, --size and --first"
            );
            return Ok(None);
        };
        let number = |name| {
            let text = get(name).unwrap_or_default();
            let advice = || {
                format!("{name} is {text:?}, which is no number; give --rank, --size and --first")
            };
            text.trim().parse::<usize>().ok().with_context(advice)
        };
        place.launcher = launcher.name;
        place.rank = number(launcher.rank)?;
        place.size = number(launcher.size)?;
        for name in launcher.job {
            place.token += &format!(" {}", get(name).unwrap_or_default());
        }
        if place.first.is_none() && number(launcher.on_host).ok() != Some(place.size) {
            let hosts = get(launcher.hosts).with_context(|| {
                format!("{} does not say where rank 0 is; add --first HOST, with the first host of the job", launcher.name)
            })?;
            place.first = hostlist::parse(&hosts)
                .context(launcher.hosts)?
                .into_iter()
                .next();
        }
    }
    ensure!(
        place.rank < place.size,
        "there is no rank {} among {}; ranks count from 0",
        place.rank,
        place.size
    );
    ensure!(
        place.size <= MOST_HOSTS,
        "there are over {MOST_HOSTS} ranks; start one on each host, or test the hosts in parts"
    );
    Ok(Some(place))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    fn found(flags: &str, variables: &str) -> Result<Option<(usize, usize, Option<String>)>> {
        let line = Line::parse_from(["qualify"].into_iter().chain(flags.split_whitespace()));
        let mut all = variables.split(' ').filter_map(|one| one.split_once('='));
        let all = Vec::from_iter(&mut all);
        let get = |name: &str| Some(all.iter().find(|one| one.0 == name)?.1.into());
        Ok(place(&line.args, get)?.map(|place| (place.rank, place.size, place.first)))
    }

    const STEP: &str = "SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_TASKS_PER_NODE=1(x3) \
                        SLURM_STEP_NODELIST=n[07-09] SLURM_JOB_NODELIST=n[06-09]";
    const MPIRUN: &str =
        "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=1";

    #[test]
    fn srun_has_rank_0_on_the_steps_first_host_and_mpirun_on_the_jobs() {
        assert_eq!(found("", STEP).unwrap(), Some((2, 3, Some("n07".into()))));
        let both = format!("{STEP} {MPIRUN}");
        assert_eq!(found("", &both).unwrap(), Some((3, 4, Some("n06".into()))));
    }

    #[test]
    fn a_batch_script_is_no_launcher() {
        assert_eq!(found("", "SLURM_PROCID=0 SLURM_NTASKS=4").unwrap(), None);
    }

    #[test]
    fn the_ranks_of_an_unknown_launcher_do_not_each_run_alone() {
        let error = found("", "PMI_RANK=0 PMI_SIZE=2").unwrap_err();
        assert!(error.to_string().contains("--rank, --size and --first"));
        assert_eq!(found("", "PMI_RANK=0 PMI_SIZE=1").unwrap(), None);
    }

    #[test]
    fn mpirun_needs_the_first_host_unless_there_is_only_one() {
        assert!(
            found("", MPIRUN)
                .unwrap_err()
                .to_string()
                .contains("--first")
        );
        assert_eq!(
            found("--first [::1]", MPIRUN).unwrap(),
            Some((3, 4, Some("::1".into())))
        );
        let local = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2";
        assert_eq!(found("", local).unwrap(), Some((1, 2, None)));
    }
}
