//! What the leader, its members and their trials say to each other: one line of JSON at a time.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::survey::Host;
use super::trial::{Address, Fault, Measured, Outcome, Side, Trial};

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
const LONGEST_LINE: u64 = 256 << 10;

/// A member's first line.
#[derive(Clone, Serialize, Deserialize)]
pub struct Hello {
    /// The release.
    pub weft_qualify: String,
    pub host: String,
    /// Equal for members that share a kernel and a network namespace.
    pub machine: String,
    /// These two count only on the meeting port.
    pub rank: usize,
    pub token: String,
}

impl Hello {
    pub fn new(rank: usize, token: &str) -> Hello {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let network = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
        Hello {
            weft_qualify: RELEASE.into(),
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            machine: format!("{} {}", boot.trim(), network.display()),
            rank,
            token: token.into(),
        }
    }
}

/// From the leader. No order names a program, a file or a variable.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Survey {
        salt: u64,
        patience: u16,
    },
    Start(Trial),
    /// What the other side has shared, for this one.
    Share(Side, Vec<Address>),
    /// Kill the trials that are running.
    Stop,
    Leave,
    Refused(String),
}

/// To the leader.
#[derive(Serialize, Deserialize)]
pub enum Note {
    Surveyed {
        host: Box<Host>,
        key_digest: Option<u16>,
    },
    Share(Side, Vec<Address>),
    Done(Side, Box<Outcome>),
}

/// From a trial to its member.
#[derive(Serialize, Deserialize)]
pub enum Said {
    Share(Vec<Address>),
    Ended(Result<Measured, Fault>),
}

pub fn read_line(input: &mut impl BufRead) -> Result<Vec<u8>> {
    let mut line = Vec::new();
    let read = input.take(LONGEST_LINE).read_until(b'\n', &mut line);
    ensure!(read? > 0, "the connection has closed");
    Ok(line)
}

pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<T> {
    serde_json::from_slice(&read_line(input)?)
        .ok()
        .context("the other end is not this release of weft qualify")
}
