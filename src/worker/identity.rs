//! Which process of which job this is, for reports and error lines.

use std::fmt;

use weft_settings::Launch;

pub struct Identity {
    pub launch: Launch,
    pub host: String,
    pub pid: u32,
}

pub fn own_host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

impl Identity {
    pub fn current() -> Identity {
        Identity {
            launch: Launch::from_environment(),
            host: own_host(),
            pid: std::process::id(),
        }
    }
}

/// As in `job 4242, rank 3, process 4711 on node1`.
impl fmt::Display for Identity {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if let Some(job) = &self.launch.job {
            write!(out, "job {}, ", job.escape_debug())?;
        }
        if let Some(rank) = self.launch.rank {
            write!(out, "rank {rank}, ")?;
        }
        write!(out, "process {} on {}", self.pid, self.host.escape_debug())
    }
}
