//! The totals of a node and of each job on it, for Prometheus.
//!
//! A sum over running processes falls when one exits. Prometheus would take that for a reset, and count all the others'
//! traffic again. So a ledger, which is kept in a file between runs, adds up only what each endpoint has gained.

use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use rustix::fs::{FlockOperation, flock};
use serde::{Deserialize, Serialize};
use weft_rdm::stats::{Events, Report, Traffic};
use weft_transport::Link;

use crate::live::{self, Snapshot};
use crate::prometheus::{Metrics, Owner, REGISTRATIONS, label};
use crate::summary::{Process, Summary};

/// For how many seconds a job, or an endpoint, is remembered once it is no longer seen. The steps of a job add up if
/// they are no further apart.
const MEMORY: u64 = 15 * 60;
/// What one user can make the ledger hold. Their further jobs go under one id, and further sources are not counted.
const MOST_JOBS: usize = 256;
const MOST_SOURCES: usize = 65536;
const OTHER_JOBS: &str = "other";

/// By a report's field, after its link and a slash if it has one. Zeros are left out.
#[derive(Default, Serialize, Deserialize)]
struct Counts(BTreeMap<String, u64>);

impl Counts {
    fn of_endpoint(report: &Report) -> Counts {
        let mut counts = Counts::default();
        for (field, count) in report.events.fields() {
            counts.add(field, count);
        }
        for (link, traffic) in &report.links {
            for (field, count) in traffic.fields() {
                counts.add(&format!("{link}/{field}"), count);
            }
        }
        counts
    }

    fn of_process(report: &Report) -> Counts {
        let mut counts = Counts::default();
        counts.add(REGISTRATIONS, report.registrations);
        counts
    }

    fn get(&self, key: &str) -> u64 {
        self.0.get(key).copied().unwrap_or(0)
    }

    fn add(&mut self, key: &str, count: u64) {
        if count > 0 {
            self.0
                .insert(key.into(), self.get(key).saturating_add(count));
        }
    }

    /// Zeros too, so that a rate shows a series's first rise.
    fn export(&self, owner: &Owner, metrics: &mut Metrics) {
        let events = Events::HELP.iter().map(|(field, _)| *field);
        for field in events.chain([REGISTRATIONS]) {
            metrics.counter(owner, field, None, self.get(field));
        }
        for link in Link::ALL.map(Link::label) {
            for (field, _) in Traffic::HELP {
                let count = self.get(&format!("{link}/{field}"));
                metrics.counter(owner, field, Some(link), count);
            }
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Entry {
    /// When it was last seen, in seconds since 1970.
    seen: u64,
    counts: Counts,
}

/// An endpoint, or a process for what its endpoints share, with the counts that have been added up so far.
#[derive(Default, Serialize, Deserialize)]
struct Source {
    pid: u32,
    job: String,
    entry: Entry,
}

#[derive(Default, Serialize, Deserialize)]
struct User {
    /// Processes outside any job have the empty id.
    jobs: BTreeMap<String, Entry>,
    sources: BTreeMap<String, Source>,
}

impl User {
    /// The id under which a job is counted.
    fn job_id<'a>(&self, job: Option<&'a str>) -> &'a str {
        let job = job.unwrap_or_default();
        if self.jobs.len() < MOST_JOBS || self.jobs.contains_key(job) {
            job
        } else {
            OTHER_JOBS
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    node: Counts,
    /// By user id, as text. It is empty for reports that have none.
    users: BTreeMap<String, User>,
}

fn uid_text(uid: Option<u32>) -> String {
    uid.map(|uid| uid.to_string()).unwrap_or_default()
}

fn export_gauges(processes: &[&Process], owner: &Owner, metrics: &mut Metrics) {
    let sum = |part: fn(&Process) -> usize| {
        let parts = processes.iter().map(|process| part(process));
        parts.fold(0, usize::saturating_add)
    };
    for (field, value) in [
        ("processes", processes.len()),
        ("endpoints", sum(|one| one.endpoints)),
        ("pinned_bytes", sum(|one| one.pinned_bytes)),
        ("posted_receives", sum(|one| one.posted_receives)),
        ("unexpected_messages", sum(|one| one.unexpected_messages)),
    ] {
        metrics.gauge(owner, field, value);
    }
}

impl Ledger {
    fn enter(&mut self, report: &Report, key: String, counts: Counts, now: u64) {
        let user = self.users.entry(uid_text(report.uid)).or_default();
        let id = user.job_id(report.job.as_deref());
        let job = user.jobs.entry(id.into()).or_default();
        job.seen = now;
        let source = user.sources.entry(key).or_default();
        source.pid = report.pid;
        source.job = id.into();
        source.entry.seen = now;
        for (key, count) in &counts.0 {
            let gain = count.saturating_sub(source.entry.counts.get(key));
            for total in [&mut source.entry.counts, &mut job.counts, &mut self.node] {
                total.add(key, gain);
            }
        }
    }

    fn enter_report(&mut self, report: &Report, now: u64) {
        let process = format!("{} {} {:?}", report.host, report.pid, report.job);
        self.enter(report, process, Counts::of_process(report), now);
        self.enter(
            report,
            report.name.clone(),
            Counts::of_endpoint(report),
            now,
        );
    }

    fn update(&mut self, snapshot: &Snapshot, now: u64) {
        for report in &snapshot.reports {
            let user = self.users.get(&uid_text(report.uid));
            if user.is_none_or(|user| {
                user.sources.len() < MOST_SOURCES || user.sources.contains_key(&report.name)
            }) {
                self.enter_report(report, now);
            }
        }
        let is_recent = |entry: &Entry| now.saturating_sub(entry.seen) <= MEMORY;
        for User { jobs, sources } in self.users.values_mut() {
            // A suspended job may answer again days later, and must not be counted twice then.
            for source in sources.values_mut() {
                let pid = source.pid as i32;
                if snapshot.silent.contains(&pid)
                    || snapshot.refused.contains_key(&pid)
                    || snapshot.clogged > 0 && Path::new(&format!("/proc/{pid}")).exists()
                {
                    source.entry.seen = now;
                    jobs.entry(source.job.clone()).or_default().seen = now;
                }
            }
            jobs.retain(|_, job| is_recent(job));
            sources.retain(|_, source| is_recent(&source.entry));
        }
        self.users.retain(|_, user| !user.jobs.is_empty());
    }

    fn export(&self, snapshot: &Snapshot) -> String {
        let (summary, mut metrics) = (Summary::of(&snapshot.reports), Metrics::default());
        let node = Owner {
            prefix: "weft_node",
            labels: Vec::new(),
        };
        self.node.export(&node, &mut metrics);
        export_gauges(&Vec::from_iter(&summary.processes), &node, &mut metrics);
        let unanswered = snapshot.silent.len() + snapshot.clogged + snapshot.refused.len();
        metrics.gauge(&node, "unanswered_processes", unanswered);
        for (uid, user) in &self.users {
            let processes = summary.processes.iter();
            let processes = Vec::from_iter(processes.filter(|one| uid_text(one.uid) == *uid));
            for (id, job) in &user.jobs {
                // Prometheus keeps the label `job` for itself.
                let owner = Owner {
                    prefix: "weft_job",
                    labels: vec![label("job_id", id), label("uid", uid)],
                };
                job.counts.export(&owner, &mut metrics);
                let mut own = processes.clone();
                own.retain(|process| user.job_id(process.job.as_deref()) == id);
                export_gauges(&own, &owner, &mut metrics);
            }
        }
        metrics.text()
    }
}

/// The totals of reports that have been read from files.
pub fn of_reports(reports: Vec<Report>) -> String {
    let mut ledger = Ledger::default();
    for report in &reports {
        ledger.enter_report(report, 0);
    }
    ledger.export(&Snapshot {
        reports,
        ..Snapshot::default()
    })
}

fn beside(path: &Path, ending: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(ending);
    name.into()
}

/// The ledger has endpoints' names, which may be secrets.
fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW);
    options
}

fn load(path: &Path) -> Result<Ledger> {
    match std::fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Ledger::default()),
        text => Ok(serde_json::from_slice(&text?)?),
    }
}

fn store(ledger: &Ledger, path: &Path) -> Result<()> {
    let draft = beside(path, ".draft");
    _ = std::fs::remove_file(&draft);
    let mut file = private().create_new(true).open(&draft)?;
    file.write_all(&serde_json::to_vec(ledger)?)?;
    Ok(std::fs::rename(draft, path)?)
}

/// The totals of what runs on this host, and has run since the ledger in `state` was begun.
pub fn of_node(state: &Path) -> Result<(String, Snapshot)> {
    let name = state.display();
    let unwritable =
        || format!("cannot keep the totals in {name}; give --state a file that you can write");
    // Runs take turns, or one could store older counts over another's.
    let lock = private().create(true).open(beside(state, ".lock"));
    let lock = lock.with_context(unwritable)?;
    flock(&lock, FlockOperation::LockExclusive).with_context(unwritable)?;
    let mut ledger = load(state).with_context(|| {
        format!("{name} does not hold weft's totals; give --state another file, or remove it to start from 0")
    })?;
    let snapshot = live::snapshot()?;
    ledger.update(&snapshot, UNIX_EPOCH.elapsed()?.as_secs());
    store(&ledger, state).with_context(unwritable)?;
    Ok((ledger.export(&snapshot), snapshot))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each process is its pid, its job, and how many messages it has sent.
    fn running(processes: &[(u32, &str, u64)]) -> Snapshot {
        let report = |&(pid, job, messages_sent): &(u32, &str, u64)| {
            let traffic = Traffic {
                messages_sent,
                ..Traffic::default()
            };
            Report {
                name: format!("endpoint {pid}"),
                pid,
                uid: Some(1000),
                job: Some(job.into()),
                links: [("tcp".into(), traffic)].into(),
                ..Report::default()
            }
        };
        Snapshot {
            reports: processes.iter().map(report).collect(),
            ..Snapshot::default()
        }
    }

    /// The messages on tcp of each job, and then of the node.
    fn messages(ledger: &mut Ledger, snapshot: &Snapshot, now: u64) -> Vec<u64> {
        ledger.update(snapshot, now);
        let text = ledger.export(snapshot);
        let wanted = |line: &&str| line.contains("_messages_sent_total{") && line.contains("tcp");
        let value = |line: &str| line.rsplit(' ').next().unwrap().parse().unwrap();
        text.lines().filter(wanted).map(value).collect()
    }

    #[test]
    fn totals_never_fall_and_an_ended_job_goes_in_time() {
        let mut ledger = Ledger::default();
        let mut at = |now, processes: &[_]| messages(&mut ledger, &running(processes), now);
        assert_eq!(
            at(0, &[(1, "7", 10), (2, "7", 20), (3, "8", 5)]),
            [30, 5, 35]
        );
        assert_eq!(at(15, &[(1, "7", 11)]), [31, 5, 36]);
        // The job's next step.
        assert_eq!(at(30, &[(4, "7", 100)]), [131, 5, 136]);
        assert_eq!(at(MEMORY + 1, &[]), [131, 136]);
        assert_eq!(at(MEMORY + 31, &[]), [136]);
        assert!(ledger.users.is_empty());
    }

    #[test]
    fn a_suspended_job_is_not_counted_twice() {
        let mut ledger = Ledger::default();
        assert_eq!(
            messages(&mut ledger, &running(&[(1, "7", 10)]), 0),
            [10, 10]
        );
        let suspended = Snapshot {
            silent: [1].into(),
            ..Snapshot::default()
        };
        assert_eq!(messages(&mut ledger, &suspended, 9 * MEMORY), [10, 10]);
        let clogged = Snapshot {
            clogged: 1,
            ..Snapshot::default()
        };
        assert_eq!(messages(&mut ledger, &clogged, 99 * MEMORY), [10, 10]);
        let resumed = running(&[(1, "7", 12)]);
        assert_eq!(messages(&mut ledger, &resumed, 99 * MEMORY + 15), [12, 12]);
    }

    #[test]
    fn a_user_cannot_add_series_without_end() {
        let ids = Vec::from_iter((0..1000).map(|id| id.to_string()));
        let processes = Vec::from_iter((0..).zip(&ids).map(|(pid, id)| (pid, id.as_str(), 1)));
        let counts = messages(&mut Ledger::default(), &running(&processes), 0);
        assert_eq!(counts[MOST_JOBS..], [1000 - MOST_JOBS as u64, 1000]);
    }
}
