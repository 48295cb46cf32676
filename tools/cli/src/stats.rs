//! `weft stats`: a job's counters, once.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use weft_rdm::stats::{Report, Traffic};

use crate::summary::{Flow, Process, Summary};
use crate::text::{percent, plural, print, print_json, printable, size, table};
use crate::{live, reports, svg};

const MOST_PROCESSES: usize = 16;
const MOST_FLOWS: usize = 8;
pub const NOTHING_RUNS: &str = "No process of yours is using weft on this host.\n";

/// Merge a finished job's counters into one report, or read the running jobs once
#[derive(clap::Args)]
pub struct Args {
    /// The FI_WEFT_STATS folder, a log of the job's standard error, or - for standard input (default: running jobs)
    source: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print each endpoint's counters in Prometheus text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Also draw who sent how much to whom, as SVG
    #[arg(long, value_name = "FILE")]
    matrix: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let reports = match &args.source {
        Some(path) => reports::load(path)?,
        None => {
            let snapshot = live::snapshot()?;
            for pid in &snapshot.silent {
                eprintln!("weft: process {pid} does not answer; is it stopped?");
            }
            snapshot.reports
        }
    };
    let summary = Summary::of(&reports);
    if let Some(path) = &args.matrix {
        svg::save(path, &svg::matrix(&summary))?;
    }
    if args.json {
        print_json(&summary)?
    } else if args.prometheus {
        print(&prometheus(&reports))?
    } else if reports.is_empty() {
        print(NOTHING_RUNS)?
    } else {
        print(&describe(&summary))?
    }
    Ok(())
}

pub fn heading(all: &Summary) -> String {
    let mut programs: Vec<_> = all
        .processes
        .iter()
        .map(|process| printable(&process.program))
        .collect();
    programs.sort();
    programs.dedup();
    let processes = plural(all.processes.len(), "process", "processes");
    format!(
        "{}: {processes}, {}\n",
        programs.join(", "),
        plural(all.endpoints, "endpoint", "endpoints")
    )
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
            process.label(),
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
            ">sent",
            ">direct",
        ],
        all.links.iter().map(link),
    );

    let (events, hits) = (&all.events, |share: Option<f64>| {
        share.map_or("-".into(), percent)
    });
    let totals = [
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
            one.label(),
            one.address.clone(),
            messages,
            sent,
            hits(one.hit_share()),
            opened,
            evicted,
            pinned,
        ]
    };
    let headings = [
        "process",
        "address",
        ">messages",
        ">sent",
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
        [from, to, size(flow.bytes_sent)]
    };
    let flows = table(
        ["busiest from", "to", ">sent"],
        all.flows.iter().take(MOST_FLOWS).map(flow),
    );
    [
        heading(all),
        links,
        totals.join("\n") + "\n",
        processes,
        flows,
    ]
    .join("\n")
        + &waits(all, MOST_FLOWS)
}

fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        printable(value).replace('\\', "\\\\").replace('"', "\\\"")
    )
}

fn prometheus(reports: &[Report]) -> String {
    let mut families = BTreeMap::<String, String>::new();
    let mut add = |name: String, labels: &str, value: String| {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let family = families
            .entry(name.clone())
            .or_insert_with(|| format!("# TYPE weft_{name} {kind}\n"));
        *family += &format!("weft_{name}{{{labels}}} {value}\n");
    };
    for report in reports {
        let rank = report.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let own = [
            ("program", &report.program),
            ("pid", &report.pid.to_string()),
            ("rank", &rank),
            ("endpoint", &report.name),
        ];
        let own = own.map(|(name, value)| label(name, value)).join(",");
        for (name, value) in report.events.fields() {
            match name.strip_suffix("_ns") {
                Some(name) => add(
                    format!("{name}_seconds_total"),
                    &own,
                    (value as f64 / 1e9).to_string(),
                ),
                None => add(format!("{name}_total"), &own, value.to_string()),
            }
        }
        for (link, traffic) in &report.links {
            let labels = format!("{own},{}", label("link", link));
            for (name, value) in traffic.fields() {
                add(format!("{name}_total"), &labels, value.to_string());
            }
        }
        add(
            "registrations_total".into(),
            &own,
            report.registrations.to_string(),
        );
        let gauges = [
            ("max_conns", report.max_conns),
            ("peak_conns", report.peak_conns),
            ("pinned_bytes", report.pinned_bytes),
            ("peak_pinned_bytes", report.peak_pinned_bytes),
            ("posted_receives", report.posted_receives),
            ("unexpected_messages", report.unexpected_messages),
        ];
        for (name, value) in gauges {
            add(name.to_string(), &own, value.to_string());
        }
    }
    families.into_values().collect()
}
