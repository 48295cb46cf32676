//! `weft top`: running jobs, live.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use hashbrown::HashMap;
use weft_rdm::stats::Traffic;

use crate::summary::{Flow, Process, Summary};
use crate::text::{percent, print, print_json, size, table};
use crate::{live, reports, stats};

/// Show this host's running jobs, live, until interrupted
#[derive(clap::Args)]
pub struct Args {
    /// Seconds between views, from 0.1 to 3600
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Stop after this many views
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Show only the job that has this id in the scheduler
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print one JSON object per view, as weft stats does
    #[arg(long)]
    json: bool,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|seconds| (0.1..=3600.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("it takes from 0.1 to 3600 seconds")
}

pub fn run(args: &Args) -> Result<()> {
    let (mut before, mut then) = (Summary::default(), Instant::now());
    for round in 0..args.count.unwrap_or(u64::MAX) {
        if round > 0 {
            std::thread::sleep(args.interval);
        }
        let mut snapshot = live::snapshot()?;
        reports::keep_job(&mut snapshot.reports, args.job.as_deref());
        let (now, seconds) = (Summary::of(&snapshot.reports), then.elapsed().as_secs_f64());
        then = Instant::now();
        let screen = rustix::termios::tcgetwinsize(std::io::stdout())
            .ok()
            .filter(|screen| screen.ws_row > 0);
        // The four long tables share what the headings and the links leave.
        let rows = screen.map_or(64, |screen| {
            (usize::from(screen.ws_row).saturating_sub(16) / 4).max(2)
        });
        if args.json {
            print_json(&now)?;
        } else {
            let start = if std::io::stdout().is_terminal() {
                "\x1b[H\x1b[J"
            } else if round > 0 {
                "\n"
            } else {
                ""
            };
            let problems =
                String::from_iter(snapshot.problems().take(rows).map(|line| line + "\n"));
            let idle = now.processes.is_empty() && problems.is_empty();
            let view = if idle {
                stats::nothing_runs(args.job.as_deref())
            } else {
                view(&now, &before, seconds, rows)
            };
            print(&format!("{start}{problems}{view}"))?;
        }
        before = now;
    }
    Ok(())
}

fn view(now: &Summary, before: &Summary, seconds: f64, rows: usize) -> String {
    if now.processes.is_empty() {
        return String::new();
    }
    // There is no rate for what the view before did not have.
    let rate = |now: u64, before: Option<u64>| {
        before.map(|before| (now.saturating_sub(before) as f64 / seconds) as u64)
    };
    let show = |rate: Option<u64>, unit: fn(u64) -> String| rate.map_or("-".into(), unit);
    let rates = |now: &Traffic, before: Option<&Traffic>| {
        let messages = rate(now.messages_sent, before.map(|before| before.messages_sent));
        [
            show(messages, |count| count.to_string()),
            show(rate(now.bytes_sent, before.map(|old| old.bytes_sent)), size),
            show(
                rate(now.direct_bytes, before.map(|old| old.direct_bytes)),
                size,
            ),
        ]
    };

    let link = |(name, traffic): (&String, &Traffic)| {
        let [messages, copied, direct] = rates(traffic, before.links.get(name));
        [
            name.clone(),
            messages,
            copied,
            direct,
            traffic.messages_sent.to_string(),
            size(traffic.bytes_sent),
            size(traffic.direct_bytes),
        ]
    };
    let links = table(
        [
            "link",
            ">messages/s",
            ">copied/s",
            ">direct/s",
            ">messages",
            ">copied",
            ">direct",
        ],
        now.links.iter().map(link),
    );

    let process = |one: &Process| {
        let old = before.processes.iter().find(|old| old.is(one));
        let [messages, copied, direct] = rates(&one.traffic, old.map(|old| &old.traffic));
        let [evicted, resent] = [one.events.connections_evicted, one.events.retransmissions]
            .map(|count| count.to_string());
        let (hits, conns) = (
            one.hit_share().map_or("-".into(), percent),
            format!("{}/{}", one.peak_conns, one.max_conns),
        );
        [
            now.label(one),
            one.program.clone(),
            messages,
            copied,
            direct,
            hits,
            conns,
            evicted,
            resent,
            size(one.pinned_bytes as u64),
        ]
    };
    let headings = [
        "process",
        "program",
        ">messages/s",
        ">copied/s",
        ">direct/s",
        ">hits",
        ">peak/cap",
        ">evicted",
        ">resent",
        ">pinned",
    ];
    let processes = table(headings, now.processes.iter().take(rows).map(process));

    let key = |all: &Summary, flow: &Flow| (all.processes[flow.from].pid, flow.peer.clone());
    let sent: HashMap<_, _> = before
        .flows
        .iter()
        .map(|flow| (key(before, flow), flow.bytes_sent))
        .collect();
    let mut flows: Vec<_> = now
        .flows
        .iter()
        .map(|flow| {
            (
                rate(flow.bytes_sent, sent.get(&key(now, flow)).copied()),
                flow,
            )
        })
        .collect();
    flows.sort_by_key(|(rate, _)| std::cmp::Reverse(*rate));
    let flow = |(rate, flow): (Option<u64>, &Flow)| {
        let [from, to] = now.ends(flow);
        let link = if flow.link.is_empty() {
            "none"
        } else {
            &flow.link
        };
        [
            from,
            to,
            link.into(),
            show(rate, size),
            size(flow.bytes_sent),
        ]
    };
    let flows = table(
        ["from", "to", "connection", ">total/s", ">total"],
        flows.into_iter().take(rows).map(flow),
    );
    [stats::heading(now, rows), links, processes, flows].join("\n") + &stats::waits(now, rows)
}
