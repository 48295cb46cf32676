//! `weft qualify`: whether weft is right and fast on a cluster.
//!
//! The `leader` gathers one `member` for each host at a `meeting`. Each member makes a `survey`, which the
//! leader judges in `setup`. The leader then runs each `experiment` on `pairs` of hosts. A process's links are
//! fixed, so each `side` of an experiment is a child of its member. A `diagnosis` of the results ends in the
//! `report` and the `page`.

mod args;
mod diagnosis;
mod experiment;
mod finding;
mod hostlist;
mod launcher;
mod leader;
mod meeting;
mod member;
mod page;
mod pairs;
mod report;
mod schedule;
mod session;
mod setup;
mod side;
mod speed;
mod survey;
mod team;
mod transfers;
mod trial;
mod wire;

use anyhow::{Context, Result};

pub use self::args::Args;
pub use self::member::serve_parent;
pub use self::side::run_trial;

fn named_hosts(args: &Args) -> Result<Option<Vec<String>>> {
    if let Some(path) = &args.hostfile {
        let read = || hostlist::parse(&std::fs::read_to_string(path)?);
        return read()
            .map(Some)
            .with_context(|| format!("cannot use {}", path.display()));
    }
    args.hosts
        .as_deref()
        .map(hostlist::parse)
        .transpose()
        .context("cannot use --hosts")
}

/// Returns whether the hosts have passed. Only the leader knows, so other ranks return true.
pub fn run(args: &Args) -> Result<bool> {
    if let Some(hosts) = named_hosts(args)? {
        return leader::lead(args, "a remote shell", || meeting::start(args, &hosts));
    }
    match launcher::place(args, |name| std::env::var(name).ok())? {
        Some(place) if place.rank > 0 => meeting::join(args, &place).map(|()| true),
        Some(place) => leader::lead(args, place.launcher, || meeting::host(args, &place)),
        None => leader::lead(args, "hand", || meeting::start(args, &[])),
    }
}
