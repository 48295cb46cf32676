//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::value_parser;

use super::trial::{Kind, Options};
use crate::buffer::Place;

/// Prove weft on a cluster: start one on each host with srun or mpirun, or name the hosts
#[derive(clap::Args)]
pub struct Args {
    /// Start on these hosts by remote shell, such as a,b or node[01-16]; with no hosts and no launcher, test this one
    #[arg(long, value_name = "LIST", group = "start")]
    pub hosts: Option<String>,
    /// The same, from a file with a host on each line
    #[arg(long, value_name = "FILE", group = "start")]
    pub hostfile: Option<PathBuf>,
    /// What runs a command on a host; it is given the host, and then the command
    #[arg(long, value_name = "COMMAND", default_value = "ssh -o BatchMode=yes")]
    pub remote_shell: String,
    /// The name or address of rank 0's host, where the launcher does not give it
    #[arg(long, value_name = "HOST")]
    pub first: Option<String>,
    /// This process's rank, from 0, for a launcher that weft does not know
    #[arg(long, requires_all = ["size", "first"], group = "start")]
    pub rank: Option<usize>,
    /// The number of ranks, with --rank
    #[arg(long, requires = "rank")]
    pub size: Option<usize>,
    /// The TCP port of rank 0's host on which the ranks meet
    #[arg(long, default_value_t = 18521, value_parser = value_parser!(u16).range(1..))]
    pub port: u16,
    /// Write the results to PATH.json and PATH.html
    #[arg(long, short, value_name = "PATH", default_value = "weft-qualify")]
    pub output: PathBuf,
    /// Move less data and measure only briefly
    #[arg(long)]
    pub quick: bool,
    /// Keep weft's buffers in the memory of each host's first GPU, and leave rxm out
    #[arg(long)]
    pub device: bool,
    /// After the set-up, run only these: reach, data, evict, break, kill or speed
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = kind)]
    pub only: Vec<Kind>,
    /// How long to wait for every host to join
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u16).range(1..))]
    pub wait: u16,
    /// How long a transfer may make no progress
    #[arg(long, value_name = "SECONDS", default_value_t = 10, value_parser = value_parser!(u16).range(1..))]
    pub patience: u16,
    /// Stop the experiments, and fail, this long after the start
    #[arg(long, value_name = "SECONDS", default_value_t = 570, value_parser = value_parser!(u16).range(1..))]
    pub time_limit: u16,
    /// Print the JSON in place of the summary
    #[arg(long)]
    pub json: bool,
}

fn kind(text: &str) -> Result<Kind, &'static str> {
    clap::ValueEnum::from_str(text.trim(), true)
        .map_err(|_| "it takes reach, data, evict, break, kill or speed")
}

impl Args {
    pub fn options(&self) -> Options {
        Options {
            quick: self.quick,
            memory: Place::of_flag(self.device),
            patience: self.patience,
        }
    }

    pub fn wait(&self) -> Duration {
        Duration::from_secs(self.wait.into())
    }

    pub fn time_limit(&self) -> Duration {
        Duration::from_secs(self.time_limit.into())
    }

    /// A member that has no order for this long has lost its leader.
    pub fn longest_silence(&self) -> Duration {
        self.wait() + self.time_limit() + Duration::from_secs(60)
    }
}
