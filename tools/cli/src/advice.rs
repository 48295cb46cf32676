//! What a job's counters say should be changed.

use std::collections::BTreeSet;

use serde::Serialize;
use weft_rdm::stats::{Report, Traffic};
use weft_transport::Link;

use crate::summary::{Summary, by_job};
use crate::text::{percent, plural, size};

/// Below these, a job has not done enough of something for it to matter.
const MANY_EVICTIONS: u64 = 100;
const MANY_DATAGRAMS: u64 = 1000;
const MANY_BYTES: u64 = 64 << 20;
/// These are for one process.
const MANY_REGISTRATIONS: u64 = 10_000;
const MANY_UNEXPECTED: usize = 10_000;
const LARGEST_CAP: usize = 1 << 16;
const MOST_NAMES: usize = 4;

/// Where the reports have come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// They are this host's alone, and all of open endpoints.
    Running,
    Files,
}

#[derive(Serialize)]
pub struct Advice {
    pub job: Option<String>,
    /// A word for the kind of finding, which stays the same when its text changes.
    pub topic: &'static str,
    pub finding: String,
    pub remedy: String,
}

struct Job<'a> {
    reports: &'a [Report],
    all: Summary,
    origin: Origin,
}

/// A finding and its remedy.
type Verdict = Option<(String, String)>;
type Rule = fn(&Job) -> Verdict;

const RULES: [(&str, Rule); 10] = [
    ("unfinished", unfinished),
    ("missing_ranks", missing_ranks),
    ("failed_peers", failed_peers),
    ("strangers", strangers),
    ("tcp", tcp),
    ("cap", cap),
    ("broken_connections", broken_connections),
    ("retransmissions", retransmissions),
    ("registrations", registrations),
    ("unexpected_messages", unexpected_messages),
];

/// The first few of `count` things.
fn some_of(names: impl Iterator<Item = impl ToString>, count: usize) -> String {
    let names = Vec::from_iter(names.take(MOST_NAMES).map(|name| name.to_string()));
    match count.saturating_sub(MOST_NAMES) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names.join(", ")),
    }
}

impl Job<'_> {
    fn on(&self, link: Link) -> Traffic {
        self.all
            .links
            .get(link.label())
            .copied()
            .unwrap_or_default()
    }

    fn bytes_on(&self, link: Link) -> u64 {
        let traffic = self.on(link);
        traffic.bytes_sent.saturating_add(traffic.direct_bytes)
    }

    /// The most peers that one endpoint has sent to, other than by an open shm connection.
    fn most_peers(&self) -> usize {
        let count = |report: &Report| {
            let peers = report.peers.iter();
            peers.filter(|peer| peer.link != Link::Shm.label()).count()
        };
        self.reports.iter().map(count).max().unwrap_or(0)
    }
}

fn unfinished(job: &Job) -> Verdict {
    let open = job.all.processes.iter().filter(|one| one.open).count();
    (job.origin == Origin::Files && open > 0).then(|| {
        let processes = plural(job.all.processes.len(), "process", "processes");
        (
            format!("{open} of {processes} did not close their endpoints, so they were killed, left with receives posted, or still run"),
            "if the job hung, start from the peers that they wait on, above; if it was only slow, raise its time limit".into(),
        )
    })
}

fn missing_ranks(job: &Job) -> Verdict {
    let ranks = job.reports.iter().filter_map(|report| report.ranks).max()?;
    let heard = BTreeSet::from_iter(job.reports.iter().filter_map(|report| report.rank));
    let count = ranks as usize - heard.range(..ranks).count();
    (job.origin == Origin::Files && count > 0).then(|| {
        let missing = some_of((0..ranks).filter(|rank| !heard.contains(rank)), count);
        (
            format!("{count} of {ranks} ranks left no report: {missing}"),
            "set FI_WEFT_STATS to a folder that all hosts share; if it is one, they ended before their first save or did not use weft".into(),
        )
    })
}

fn failed_peers(job: &Job) -> Verdict {
    let count = job.all.events.peers_failed;
    (count > 0).then(|| {
        (
            format!("the operations with a peer failed {}", plural(count as usize, "time", "times")),
            "find the first line that starts with \"weft:\" in the job's standard error, which has the cause".into(),
        )
    })
}

fn strangers(job: &Job) -> Verdict {
    let count = job.all.events.strangers;
    (count > 0).then(|| {
        (
            format!("{} turned away", plural(count as usize, "request was", "requests were")),
            "if they were this job's, give all ranks the same FI_WEFT_JOB_KEY and the same release of weft".into(),
        )
    })
}

/// On a cluster with no RDMA, tcp is no fault.
fn tcp(job: &Job) -> Verdict {
    let rails = || job.reports.iter().filter_map(|report| report.rails);
    if job.on(Link::Tcp) == Traffic::default() || rails().all(|count| count == 0) {
        return None;
    }
    let bare = job.reports.iter().filter(|report| report.rails == Some(0));
    let bare = BTreeSet::from_iter(bare.map(|report| &report.host));
    let remedy = match bare.len() {
        0 => {
            "run weft doctor on the hosts, and check that their RDMA ports reach each other".into()
        }
        count => format!(
            "run weft doctor inside a job on {}, where weft had no RDMA port",
            some_of(bare.iter(), count)
        ),
    };
    let bytes = size(job.bytes_on(Link::Tcp));
    Some((
        format!("{bytes} went by tcp, which is much slower than the job's RDMA"),
        remedy,
    ))
}

fn cap(job: &Job) -> Verdict {
    let is_full = |report: &&Report| report.peak_conns >= report.max_conns;
    let full = job.reports.iter().filter(is_full);
    let tightest = full.min_by_key(|report| report.max_conns)?;
    let (cap, events) = (tightest.max_conns, &job.all.events);
    let (evicted, opened) = (events.connections_evicted, events.connections_opened);
    let [by_datagram, connected] = [Link::Datagram, Link::Verbs].map(|link| job.bytes_on(link));
    let share = by_datagram as f64 / (by_datagram as f64 + connected as f64);
    let finding = if evicted >= MANY_EVICTIONS && evicted > opened / 2 {
        format!("at a cap of {cap}, the job opened {opened} connections and evicted {evicted}")
    } else if by_datagram >= MANY_BYTES && connected > 0 && share > 0.25 {
        format!(
            "at a cap of {cap}, {} of the RDMA bytes went by datagram",
            percent(share)
        )
    } else {
        return None;
    };
    let remedy = if cap < tightest.wanted_conns {
        format!(
            "the system's limits lowered the cap from {}; raise ulimit -l and ulimit -n for the job",
            tightest.wanted_conns
        )
    } else {
        let peers = job.most_peers().max(cap.saturating_mul(2)).min(LARGEST_CAP);
        format!(
            "set FI_WEFT_MAX_CONNS={}; weft replay finds the least that will do",
            peers.next_power_of_two()
        )
    };
    Some((finding, remedy))
}

/// A peer that dies breaks its connections too, and that is no fault of the network.
fn broken_connections(job: &Job) -> Verdict {
    let count = job.all.events.connections_broken;
    let is_whole = unfinished(job)
        .or(missing_ranks(job))
        .or(failed_peers(job))
        .is_none();
    (count > 0 && is_whole).then(|| {
        (
            format!(
                "{} broke, with no data lost",
                plural(count as usize, "connection", "connections")
            ),
            "unless ranks were killed, check the cables and the ports' error counters".into(),
        )
    })
}

fn retransmissions(job: &Job) -> Verdict {
    let events = &job.all.events;
    let share = events.retransmissions as f64 / events.datagrams_sent as f64;
    (events.datagrams_sent >= MANY_DATAGRAMS && share > 0.02).then(|| {
        (
            format!("{} of the datagrams were sent again", percent(share)),
            "check the network's flow control and MTU, and that each rank has a core; FI_WEFT_DATAGRAMS=no avoids datagrams".into(),
        )
    })
}

fn registrations(job: &Job) -> Verdict {
    let most = job
        .reports
        .iter()
        .map(|report| report.registrations)
        .max()?;
    (most >= MANY_REGISTRATIONS).then(|| {
        (
            format!("a process registered memory {most} times"),
            "reuse buffers, leave FI_WEFT_MR_CACHE on, and on Linux 6.13 or later set FI_WEFT_GUARD_PAGES=no; weft doctor says if the cache cannot work".into(),
        )
    })
}

fn unexpected_messages(job: &Job) -> Verdict {
    let processes = job.all.processes.iter();
    let worst = processes.max_by_key(|process| process.unexpected_messages)?;
    (worst.unexpected_messages >= MANY_UNEXPECTED).then(|| {
        (
            format!("{} holds {} messages that it has not received", worst.label(), worst.unexpected_messages),
            "post its receives sooner, or raise FI_WEFT_MAX_UNEXPECTED so that its senders are not held back".into(),
        )
    })
}

/// For each job in turn, the most serious first.
pub fn advise(reports: &[Report], origin: Origin) -> Vec<Advice> {
    let mut advice = Vec::new();
    for reports in by_job(reports) {
        let all = Summary::of(reports);
        let job = Job {
            reports,
            all,
            origin,
        };
        for (topic, rule) in RULES {
            advice.extend(rule(&job).map(|(finding, remedy)| Advice {
                job: reports[0].job.clone(),
                topic,
                finding,
                remedy,
            }));
        }
    }
    advice
}
