//! `weft stats`: a job's counters, once.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use weft_rdm::stats::{Report, Traffic};

use crate::advice::{Advice, Origin, advise};
use crate::live::{self, Snapshot};
use crate::summary::{Flow, Job, Process, Summary};
use crate::text::{percent, plural, print, print_json, printable, size, table};
use crate::{prometheus, reports, svg, totals};

const MOST_PROCESSES: usize = 16;
const MOST_FLOWS: usize = 8;
const MOST_JOBS: usize = 64;
const USUAL_STATE: &str = "/run/weft-totals.json";

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Series {
    Endpoints,
    Totals,
}

/// Sum up a job's counters and say what to change, or read the running jobs once
#[derive(clap::Args)]
pub struct Args {
    /// The FI_WEFT_STATS folder, a log of the job's standard error, or - for standard input (default: running jobs)
    source: Option<PathBuf>,
    /// Take only the job that has this id in the scheduler
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Prometheus text format: each endpoint's counters, or with =totals those of the node and each job
    #[arg(
        long,
        conflicts_with = "json",
        value_name = "SERIES",
        ignore_case = true
    )]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "endpoints")]
    prometheus: Option<Series>,
    /// Where --prometheus=totals keeps the counts of processes that have exited (default: /run/weft-totals.json)
    #[arg(long, value_name = "FILE", conflicts_with = "source")]
    state: Option<PathBuf>,
    /// Also draw who sent how much to whom, as SVG
    #[arg(long, value_name = "FILE")]
    matrix: Option<PathBuf>,
}

#[derive(Serialize)]
struct Output<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    advice: Vec<Advice>,
}

pub fn nothing_runs(job: Option<&str>) -> String {
    let whose = match job {
        Some(job) => format!(" of job {}", printable(job)),
        None if rustix::process::geteuid().is_root() => String::new(),
        None => " of yours".into(),
    };
    format!("No process{whose} is using weft on this host.\n")
}

fn answered(snapshot: Snapshot) -> Vec<Report> {
    for problem in snapshot.problems() {
        eprintln!("weft: {problem}");
    }
    snapshot.reports
}

pub fn run(args: &Args) -> Result<()> {
    let (job, mut of_node) = (args.job.as_deref(), None);
    let wants_totals = args.prometheus == Some(Series::Totals);
    ensure!(
        wants_totals || args.state.is_none(),
        "--state is only for --prometheus=totals"
    );
    let (mut reports, origin) = match &args.source {
        Some(path) => (reports::load(path)?, Origin::Files),
        None if wants_totals => {
            ensure!(
                job.is_none(),
                "a node's totals are of all its jobs; leave out --job, and select by the label job_id"
            );
            let state = args.state.as_deref().unwrap_or(USUAL_STATE.as_ref());
            let (text, snapshot) = totals::of_node(state)?;
            of_node = Some(text);
            (answered(snapshot), Origin::Running)
        }
        None => (answered(live::snapshot()?), Origin::Running),
    };
    reports::keep_job(&mut reports, job);
    ensure!(
        origin == Origin::Running || !reports.is_empty(),
        "no report is of job {}; leave out --job to see which jobs there are",
        job.unwrap_or_default()
    );
    let summary = &Summary::of(&reports);
    if let Some(path) = &args.matrix {
        svg::save(path, &svg::matrix(summary))?;
    }
    match args.prometheus {
        Some(Series::Endpoints) => print(&prometheus::of_endpoints(&reports))?,
        Some(Series::Totals) => print(&of_node.unwrap_or_else(|| totals::of_reports(reports)))?,
        None if args.json => {
            let advice = advise(&reports, origin);
            print_json(&Output { summary, advice })?
        }
        None if reports.is_empty() => print(&nothing_runs(job))?,
        None => print(&(describe(summary) + &describe_advice(summary, &advise(&reports, origin))))?,
    }
    Ok(())
}

fn job_row(job: &Job) -> [String; 8] {
    [
        job.job.clone().unwrap_or("-".into()),
        job.uid.map_or("-".into(), |uid| uid.to_string()),
        Vec::from_iter(job.programs.iter().map(String::as_str)).join(", "),
        job.processes.to_string(),
        job.hosts.to_string(),
        job.traffic.messages_sent.to_string(),
        size(job.traffic.bytes_sent),
        size(job.traffic.direct_bytes),
    ]
}

/// What the processes are, with a row for each of up to `most` jobs unless they are all in none.
pub fn heading(all: &Summary, most: usize) -> String {
    let programs = BTreeSet::from_iter(all.processes.iter().map(|one| printable(&one.program)));
    let mut text = format!(
        "{}: {}, {}\n",
        Vec::from_iter(programs).join(", "),
        plural(all.processes.len(), "process", "processes"),
        plural(all.endpoints, "endpoint", "endpoints")
    );
    if all.jobs.len() > 1 || all.jobs.iter().any(|job| job.job.is_some()) {
        let headings = [
            "job",
            "uid",
            "programs",
            ">processes",
            ">hosts",
            ">messages",
            ">copied",
            ">direct",
        ];
        text += "\n";
        text += &table(headings, all.jobs.iter().take(most).map(job_row));
    }
    if all.jobs.len() > most {
        text += &format!("and {} more, which --json lists\n", all.jobs.len() - most);
    }
    text
}

/// What ranks are waiting for, or nothing if none is.
pub fn waits(all: &Summary, most: usize) -> String {
    let row = |flow: &Flow| {
        let [from, to] = all.ends(flow);
        [from, to, flow.waiting.clone()]
    };
    let receives = |process: &Process| {
        let (posted, early) = (process.posted_receives, process.unexpected_messages);
        [
            all.label(process),
            "all peers".into(),
            format!("{posted} receives posted, {early} messages not yet received"),
        ]
    };
    let unmatched = all
        .processes
        .iter()
        .filter(|process| process.posted_receives > 0 || process.unexpected_messages > 0);
    let named = all.flows.iter().filter(|flow| !flow.waiting.is_empty());
    let rows: Vec<_> = named
        .map(row)
        .chain(unmatched.map(receives))
        .take(most)
        .collect();
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{}", table(["process", "waits on", "with"], rows))
    }
}

fn describe(all: &Summary) -> String {
    let link = |(name, traffic): (&String, &Traffic)| {
        let Traffic {
            messages_sent,
            writes,
            reads,
            atomics,
            ..
        } = *traffic;
        let [messages, writes, reads, atomics] =
            [messages_sent, writes, reads, atomics].map(|count| count.to_string());
        [
            name.clone(),
            messages,
            writes,
            reads,
            atomics,
            size(traffic.bytes_sent),
            size(traffic.direct_bytes),
        ]
    };
    let links = table(
        [
            "link",
            ">messages",
            ">writes",
            ">reads",
            ">atomics",
            ">copied",
            ">direct",
        ],
        all.links.iter().map(link),
    );

    let (events, hits) = (&all.events, |share: Option<f64>| {
        share.map_or("-".into(), percent)
    });
    let mut totals = vec![
        format!(
            "cap          {} per process, at most {} open at once",
            all.max_conns, all.peak_conns
        ),
        format!(
            "connections  {} opened, {} evicted, {} broken, {} on shm",
            events.connections_opened,
            events.connections_evicted,
            events.connections_broken,
            events.shm_connections
        ),
        format!(
            "cache        {} hits, {} misses",
            hits(all.cache_hit_share),
            events.cache_misses
        ),
        format!(
            "time         {:.3} s connecting, {:.3} s draining, over all connections",
            events.connecting_ns as f64 / 1e9,
            events.draining_ns as f64 / 1e9
        ),
        format!(
            "datagrams    {} sent, {} retransmitted",
            events.datagrams_sent, events.retransmissions
        ),
        format!(
            "pinned       at most {} per process",
            size(all.peak_pinned_bytes as u64)
        ),
        format!(
            "peers        {} failed, {} turned away",
            events.peers_failed, events.strangers
        ),
    ];
    let ways = [
        events.device_direct_bytes,
        events.device_ipc_bytes,
        events.device_staged_bytes,
    ];
    if ways != [0; 3] {
        let [direct, ipc, staged] = ways.map(size);
        totals.push(format!(
            "gpu          {direct} straight to the NIC, {ipc} by IPC, {staged} staged"
        ));
    }

    let process = |one: &Process| {
        let [messages, opened, evicted] = [
            one.traffic.messages_sent,
            one.events.connections_opened,
            one.events.connections_evicted,
        ]
        .map(|n| n.to_string());
        let (sent, pinned) = (
            size(one.traffic.bytes_sent),
            size(one.peak_pinned_bytes as u64),
        );
        [
            all.label(one),
            one.place().into(),
            messages,
            sent,
            size(one.traffic.direct_bytes),
            hits(one.hit_share()),
            opened,
            evicted,
            pinned,
        ]
    };
    let headings = [
        "process",
        "host",
        ">messages",
        ">copied",
        ">direct",
        ">hits",
        ">opened",
        ">evicted",
        ">pinned",
    ];
    let mut processes = table(
        headings,
        all.processes.iter().take(MOST_PROCESSES).map(process),
    );
    if all.processes.len() > MOST_PROCESSES {
        processes += &format!(
            "and {} more, which --json lists\n",
            all.processes.len() - MOST_PROCESSES
        );
    }
    let flow = |flow: &Flow| {
        let [from, to] = all.ends(flow);
        [from, to, size(flow.total_bytes)]
    };
    let flows = table(
        ["busiest from", "to", ">total"],
        all.flows.iter().take(MOST_FLOWS).map(flow),
    );
    [
        heading(all, MOST_JOBS),
        links,
        totals.join("\n") + "\n",
        processes,
        flows,
    ]
    .join("\n")
        + &waits(all, MOST_FLOWS)
}

fn describe_advice(all: &Summary, advice: &[Advice]) -> String {
    let item = |advice: &Advice| {
        let job = advice.job.as_ref().filter(|_| all.jobs.len() > 1);
        let job = job.map(|job| format!("job {job}: ")).unwrap_or_default();
        let finding = printable(&(job + &advice.finding));
        format!("- {finding}\n  fix: {}\n", printable(&advice.remedy))
    };
    if advice.is_empty() {
        "\nThe counters show nothing to change.\n".into()
    } else {
        format!(
            "\nWhat to change:\n{}",
            String::from_iter(advice.iter().map(item))
        )
    }
}
