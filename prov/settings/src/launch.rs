//! What the scheduler and the launcher tell a process about its job.

/// Slurm's, PBS's and LSF's.
const JOB_VARIABLES: [&str; 3] = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"];
/// Each rank's variable, with that of the job's size. An MPI's launcher goes before Slurm, which may have started only
/// that launcher's daemons.
const RANK_VARIABLES: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "SLURM_STEP_NUM_TASKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub job: Option<String>,
    pub rank: Option<u32>,
    /// How many ranks were started together with this one.
    pub ranks: Option<u32>,
}

impl Launch {
    fn read(get: impl Fn(&str) -> Option<String>) -> Launch {
        let text = |name| Some(get(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let number = |name| text(name)?.parse::<u32>().ok();
        let place = RANK_VARIABLES
            .into_iter()
            .find_map(|(rank, size)| Some((number(rank)?, number(size))));
        Launch {
            job: JOB_VARIABLES.into_iter().find_map(text),
            rank: place.map(|(rank, _)| rank),
            ranks: place.and_then(|(_, ranks)| ranks),
        }
    }

    pub fn from_environment() -> Launch {
        Launch::read(|name| std::env::var(name).ok())
    }

    /// Whether this process says what all of the job's would.
    pub fn speaks_for_job(&self) -> bool {
        self.rank.is_none_or(|rank| rank == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mpirun_inside_slurm_gives_the_rank_and_slurm_the_job() {
        let variables = [
            ("SLURM_JOB_ID", "4242"),
            ("SLURM_PROCID", "0"),
            ("SLURM_STEP_NUM_TASKS", "2"),
            ("OMPI_COMM_WORLD_RANK", "5"),
            ("OMPI_COMM_WORLD_SIZE", "64"),
        ];
        let with = |count: usize| {
            Launch::read(|name| {
                let found = variables[..count].iter().find(|(known, _)| *known == name);
                found.map(|(_, value)| value.to_string())
            })
        };
        let launch = |rank, ranks| Launch {
            job: Some("4242".into()),
            rank,
            ranks,
        };
        assert_eq!(with(5), launch(Some(5), Some(64)));
        assert_eq!(with(3), launch(Some(0), Some(2)));
        assert_eq!(with(1), launch(None, None));
        assert_eq!(
            [5, 3, 0].map(|count| with(count).speaks_for_job()),
            [false, true, true]
        );
    }
}
