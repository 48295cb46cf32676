//! Many endpoints' reports, merged into one.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use serde::Serialize;
use weft_rdm::stats::{Events, FORMAT, Report, Traffic};

#[derive(Default, Serialize)]
pub struct Process {
    pub program: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub address: String,
    pub job: Option<String>,
    pub uid: Option<u32>,
    pub host: String,
    pub endpoints: usize,
    /// One of them had not closed.
    pub open: bool,
    pub max_conns: usize,
    pub peak_conns: usize,
    pub pinned_bytes: usize,
    pub peak_pinned_bytes: usize,
    pub posted_receives: usize,
    pub unexpected_messages: usize,
    pub traffic: Traffic,
    #[serde(flatten)]
    pub events: Events,
}

/// What one process has sent to one peer.
#[derive(Serialize)]
pub struct Flow {
    /// An index into the processes.
    pub from: usize,
    /// The same, if the peer's own report is among those merged.
    pub to: Option<usize>,
    pub peer: String,
    /// Copied and zero-copy bytes together.
    pub total_bytes: u64,
    /// The same under its older name, which in [`Traffic`] stands for the copied bytes alone.
    pub bytes_sent: u64,
    pub link: String,
    pub waiting: String,
}

/// One user's processes in one job, or outside any.
#[derive(Serialize)]
pub struct Job {
    pub job: Option<String>,
    pub uid: Option<u32>,
    pub programs: BTreeSet<String>,
    pub processes: usize,
    pub hosts: usize,
    pub traffic: Traffic,
}

#[derive(Default, Serialize)]
pub struct Summary {
    pub weft_summary: u32,
    pub endpoints: usize,
    pub links: BTreeMap<String, Traffic>,
    /// Of all links.
    pub traffic: Traffic,
    #[serde(flatten)]
    pub events: Events,
    pub cache_hit_share: Option<f64>,
    /// These three are the largest of any process.
    pub max_conns: usize,
    pub peak_conns: usize,
    pub peak_pinned_bytes: usize,
    pub jobs: Vec<Job>,
    pub processes: Vec<Process>,
    /// Largest first.
    pub flows: Vec<Flow>,
}

/// `weft://ADDRESS:PORT/INCARNATION` without its incarnation, which is how some peers know an endpoint.
fn unresolved(name: &str) -> &str {
    name.rsplit_once('/')
        .filter(|(place, _)| place.contains("://"))
        .map_or(name, |(place, _)| place)
}

fn hit_share(traffic: &Traffic, events: &Events) -> Option<f64> {
    let operations: f64 = [
        traffic.messages_sent,
        traffic.writes,
        traffic.reads,
        traffic.atomics,
    ]
    .map(|count| count as f64)
    .iter()
    .sum();
    (operations > 0.0).then(|| (1.0 - events.cache_misses as f64 / operations).max(0.0))
}

/// Splits reports that are [in order](crate::reports::in_order).
pub fn by_job(reports: &[Report]) -> impl Iterator<Item = &[Report]> {
    reports.chunk_by(|a, b| (a.uid, &a.job) == (b.uid, &b.job))
}

impl Job {
    fn of(processes: &[Process]) -> Job {
        let mut traffic = Traffic::default();
        for process in processes {
            traffic += process.traffic;
        }
        Job {
            job: processes[0].job.clone(),
            uid: processes[0].uid,
            programs: processes.iter().map(|one| one.program.clone()).collect(),
            processes: processes.len(),
            hosts: BTreeSet::from_iter(processes.iter().map(Process::place)).len(),
            traffic,
        }
    }
}

impl Process {
    /// Its host's name, or its address if the report has none.
    pub fn place(&self) -> &str {
        if self.host.is_empty() {
            &self.address
        } else {
            &self.host
        }
    }

    pub fn label(&self) -> String {
        self.rank
            .map_or(format!("pid {}", self.pid), |rank| format!("rank {rank}"))
    }

    /// The share of operations that found a connection open.
    pub fn hit_share(&self) -> Option<f64> {
        hit_share(&self.traffic, &self.events)
    }

    pub fn is(&self, other: &Process) -> bool {
        (self.pid, self.rank, &self.address) == (other.pid, other.rank, &other.address)
    }

    /// The cap and pinned memory are the process's own, so each of its endpoints repeats them.
    fn add(&mut self, report: &Report) {
        self.endpoints += 1;
        self.open |= report.open;
        self.max_conns = self.max_conns.max(report.max_conns);
        self.peak_conns = self.peak_conns.max(report.peak_conns);
        self.pinned_bytes = self.pinned_bytes.max(report.pinned_bytes);
        self.peak_pinned_bytes = self.peak_pinned_bytes.max(report.peak_pinned_bytes);
        self.posted_receives = self.posted_receives.saturating_add(report.posted_receives);
        self.unexpected_messages = self
            .unexpected_messages
            .saturating_add(report.unexpected_messages);
        for traffic in report.links.values() {
            self.traffic += *traffic;
        }
        self.events += report.events;
    }
}

impl Summary {
    pub fn of(reports: &[Report]) -> Summary {
        let mut all = Summary {
            weft_summary: FORMAT,
            endpoints: reports.len(),
            ..Summary::default()
        };
        let (mut indices, mut owners) = (HashMap::new(), HashMap::new());
        let mut senders = Vec::new();
        for report in reports {
            let Report { pid, rank, uid, .. } = *report;
            let place = unresolved(&report.name).trim_start_matches("weft://");
            let address = place.rsplit_once(':').map_or(place, |(address, _)| address);
            let key = (uid, &report.job, &report.host, pid, rank, address);
            let index = *indices.entry(key).or_insert_with(|| {
                let (program, address) = (report.program.clone(), address.into());
                all.processes.push(Process {
                    program,
                    pid,
                    rank,
                    address,
                    job: report.job.clone(),
                    uid,
                    host: report.host.clone(),
                    ..Process::default()
                });
                all.processes.len() - 1
            });
            owners.extend([
                (report.name.as_str(), index),
                (unresolved(&report.name), index),
            ]);
            senders.push(index);
            all.processes[index].add(report);
            for (link, traffic) in &report.links {
                *all.links.entry(link.clone()).or_default() += *traffic;
            }
            all.events += report.events;
            all.max_conns = all.max_conns.max(report.max_conns);
            all.peak_conns = all.peak_conns.max(report.peak_conns);
            all.peak_pinned_bytes = all.peak_pinned_bytes.max(report.peak_pinned_bytes);
        }
        for (report, from) in reports.iter().zip(senders) {
            all.flows.extend(report.peers.iter().map(|peer| Flow {
                from,
                to: owners.get(peer.name.as_str()).copied(),
                peer: peer.name.clone(),
                total_bytes: peer.bytes_sent,
                bytes_sent: peer.bytes_sent,
                link: peer.link.clone(),
                waiting: peer.waiting.clone(),
            }));
        }
        all.flows
            .sort_by_key(|flow| std::cmp::Reverse(flow.bytes_sent));
        let mut total = Traffic::default();
        for traffic in all.links.values() {
            total += *traffic;
        }
        let jobs = all
            .processes
            .chunk_by(|a, b| (a.uid, &a.job) == (b.uid, &b.job));
        Summary {
            traffic: total,
            jobs: jobs.map(Job::of).collect(),
            cache_hit_share: hit_share(&total, &all.events),
            ..all
        }
    }

    /// Among several jobs, a rank alone does not say which process is meant.
    pub fn label(&self, process: &Process) -> String {
        match &process.job {
            _ if self.jobs.len() < 2 => process.label(),
            Some(job) => format!("job {job} {}", process.label()),
            None => format!("pid {}", process.pid),
        }
    }

    pub fn ends(&self, flow: &Flow) -> [String; 2] {
        let to = flow.to.map_or_else(
            || unresolved(&flow.peer).into(),
            |to| self.label(&self.processes[to]),
        );
        [self.label(&self.processes[flow.from]), to]
    }
}
