//! `weft replay`: what a cap would cost a recorded job.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail};
use hashbrown::HashMap;
use serde::Serialize;
use weft_rdm::Policy;
use weft_sim::replay::{Message, Options, Outcome, Path};

use crate::svg;
use crate::text::{percent, plural, print, print_json, size, table};
use crate::trace::{Link, MOST_ENDPOINTS, Pair, Trace, pair_of};

/// A datagram buffer on a port with the largest MTU.
const BUFFER_BYTES: u64 = 4160;
/// The recommended cap opens at most this many connections per pair,
const ENOUGH_OPENED: f64 = 1.1;
/// and its datagram share of the bytes is at most this much above the largest cap's.
const ENOUGH_SHARE: f64 = 0.05;

/// Run a trace through the real engine in the simulator, to find the cap that a job needs
#[derive(clap::Args)]
#[command(after_help = "Limits: ranks from 0 to 65535, and 4096 bytes to a line.")]
pub struct Args {
    /// An FI_WEFT_TRACE folder, a text file of "src dst bytes" lines, or - for standard input
    trace: PathBuf,
    /// The cap on each process's connections (default: try the powers of two and recommend one)
    #[arg(long, value_name = "K", value_parser = |text: &str| weft_settings::count(text, 1..=MOST_ENDPOINTS))]
    max_conns: Option<usize>,
    /// How a connection is picked for eviction when there are no datagrams: lru or lru-m (default: as recorded, or lru-m)
    #[arg(long, value_name = "P", value_parser = crate::trace::parse_policy)]
    policy: Option<Policy>,
    /// Model verbs with datagrams, whatever carried the job (the default if the trace does not say)
    #[arg(long, overrides_with = "no_datagrams")]
    datagrams: bool,
    /// Model the pure connection cache, as with FI_WEFT_DATAGRAMS=0, whatever carried the job
    #[arg(long)]
    no_datagrams: bool,
    /// Model peers that were recorded on shm as if they were on other hosts
    #[arg(long)]
    all_remote: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also draw connections and pinned memory against the cap, as SVG
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[derive(Serialize)]
struct Run {
    max_conns: usize,
    policy: String,
    datagrams: bool,
    endpoints: usize,
    #[serde(flatten)]
    outcome: Outcome,
    /// Pairs that take no slot, and are not among `pairs`.
    #[serde(skip_serializing_if = "is_zero")]
    shm_pairs: usize,
    /// Connections beyond one for each pair.
    reconnects: u64,
    /// Rings and datagram buffers of the process with most connections.
    pinned_bytes: u64,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// What a trace is replayed over: what it records, unless a flag says otherwise.
struct Model {
    policy: Policy,
    /// Of each pair of different endpoints that has a message.
    links: HashMap<Pair, Link>,
    /// For a pair whose link to another host is not recorded.
    usual: Link,
}

impl Model {
    fn new(trace: &Trace, args: &Args) -> Result<Model> {
        let policy = match (args.policy, &trace.policies[..]) {
            (Some(policy), _) | (None, &[policy]) => policy,
            (None, []) => Policy::default(),
            (None, _) => {
                bail!("the trace's endpoints used different policies; pick one with --policy")
            }
        };
        let flagged = |link| match link {
            _ if args.datagrams => Link::VerbsWithDatagrams,
            Link::VerbsWithDatagrams if args.no_datagrams => Link::Verbs,
            link => link,
        };
        let best_remote = trace
            .links
            .values()
            .copied()
            .filter(|link| *link != Link::Shm)
            .min();
        let usual = flagged(best_remote.unwrap_or(Link::VerbsWithDatagrams));
        let link_of = |pair| match trace.links.get(&pair) {
            Some(Link::Shm) if !args.all_remote => Link::Shm,
            Some(Link::Shm) | None => usual,
            Some(link) => flagged(*link),
        };
        let mut links = HashMap::new();
        for pair in trace
            .messages
            .iter()
            .filter(|message| message.from != message.to)
            .map(pair_of)
        {
            links.entry(pair).or_insert_with(|| link_of(pair));
        }
        Ok(Model {
            policy,
            links,
            usual,
        })
    }

    fn count(&self, link: Link) -> usize {
        self.links.values().filter(|other| **other == link).count()
    }

    fn has(&self, link: Link) -> bool {
        self.count(link) > 0 || self.links.is_empty() && self.usual == link
    }

    fn path_of(&self, message: &Message) -> Path {
        match self.links.get(&pair_of(message)) {
            Some(Link::Shm) => Path::SharedMemory,
            Some(Link::VerbsWithDatagrams) => Path::Any,
            _ => Path::ConnectionsOnly,
        }
    }

    /// Of a process with one rail and this many connections. tcp pins nothing.
    fn pinned_bytes(&self, connections: u64, max_conns: usize) -> u64 {
        let buffers = weft_verbs::first_pool_buffers(max_conns + weft_rdm::RESERVE, 1);
        let rings = connections * weft_verbs::block_size() as u64;
        match (self.has(Link::VerbsWithDatagrams), self.has(Link::Verbs)) {
            (true, _) => rings + buffers as u64 * BUFFER_BYTES,
            (false, true) => rings,
            (false, false) => 0,
        }
    }
}

fn replay(trace: &Trace, model: &Model, max_conns: usize, shown: &mut Instant) -> Result<Run> {
    let (policy, datagrams) = (model.policy, model.has(Link::VerbsWithDatagrams));
    let options = Options {
        max_conns,
        policy,
        datagrams,
    };
    let path_of = |message: &Message| model.path_of(message);
    let terminal = std::io::stderr().is_terminal();
    let mut dirty = false;
    let (pause, end) = if terminal {
        (Duration::from_millis(500), "\x1b[K\r")
    } else {
        (Duration::from_secs(5), "\n")
    };
    let outcome = weft_sim::replay::run_over(
        &trace.process_of,
        &trace.messages,
        options,
        path_of,
        |done| {
            if shown.elapsed() >= pause {
                *shown = Instant::now();
                dirty = terminal;
                eprint!(
                    "weft: cap {max_conns}: {done} of {} messages{end}",
                    trace.messages.len()
                );
            }
        },
    );
    if dirty {
        eprint!("{end}");
    }
    let outcome = outcome.map_err(Error::msg)?;
    Ok(Run {
        max_conns,
        policy: policy.to_string(),
        datagrams,
        endpoints: trace.process_of.len(),
        reconnects: outcome.connections_opened.saturating_sub(outcome.pairs),
        shm_pairs: model.count(Link::Shm),
        pinned_bytes: model.pinned_bytes(outcome.peak_conns, max_conns),
        outcome,
    })
}

/// The powers of two, up to the first that holds all the remote peers of every process.
fn caps(trace: &Trace, model: &Model) -> Vec<usize> {
    let mut peers = vec![0usize; trace.process_of.len()];
    for end in model
        .links
        .iter()
        .filter(|(_, link)| **link != Link::Shm)
        .flat_map(|(pair, _)| pair)
    {
        peers[trace.process_of[*end as usize] as usize] += 1;
    }
    let most = peers.into_iter().fold(1, usize::max).min(MOST_ENDPOINTS);
    (0..=most.next_power_of_two().ilog2())
        .map(|power| 1 << power)
        .collect()
}

fn recommend(runs: &[Run]) -> Option<&Run> {
    let largest = runs.last()?;
    let is_enough = |run: &&Run| {
        run.outcome.connections_opened as f64 <= ENOUGH_OPENED * run.outcome.pairs as f64
            && run.outcome.datagram_byte_share <= largest.outcome.datagram_byte_share + ENOUGH_SHARE
    };
    runs.iter().find(is_enough).or(Some(largest))
}

pub fn run(args: &Args) -> Result<()> {
    let (trace, mut shown) = (Trace::load(&args.trace)?, Instant::now());
    if trace.cut_lines > 0 {
        let recordings = plural(trace.cut_lines, "recording", "recordings");
        eprintln!(
            "weft: dropping the last line of {recordings}: it has no line ending, so it may be cut"
        );
    }
    let model = Model::new(&trace, args)?;
    let caps = args
        .max_conns
        .map_or_else(|| caps(&trace, &model), |cap| vec![cap]);
    let runs = caps
        .into_iter()
        .map(|cap| replay(&trace, &model, cap, &mut shown))
        .collect::<Result<Vec<_>>>()?;
    let best = recommend(&runs).filter(|_| args.max_conns.is_none());
    match (args.json, best) {
        (true, None) => print_json(&runs[0])?,
        (true, Some(best)) => print_json(
            &serde_json::json!({ "recommended_max_conns": best.max_conns, "sweep": runs }),
        )?,
        (false, _) => print(&describe(&runs, best))?,
    }
    args.plot
        .as_ref()
        .map_or(Ok(()), |path| svg::save(path, &plot(&runs, best)))
}

fn describe(runs: &[Run], best: Option<&Run>) -> String {
    let row = |run: &Run| {
        let Outcome {
            connections_opened,
            evictions,
            datagram_message_share,
            datagram_byte_share,
            ..
        } = run.outcome;
        let [cap, opened, again, evicted] = [
            run.max_conns as u64,
            connections_opened,
            run.reconnects,
            evictions,
        ]
        .map(|count| count.to_string());
        [
            cap,
            opened,
            again,
            evicted,
            percent(datagram_message_share),
            percent(datagram_byte_share),
            size(run.pinned_bytes),
        ]
    };
    let headings = [
        ">cap",
        ">opened",
        ">reconnects",
        ">evicted",
        ">datagram messages",
        ">datagram bytes",
        ">pinned",
    ];
    let Run {
        outcome,
        endpoints,
        policy,
        datagrams,
        shm_pairs,
        ..
    } = &runs[0];
    let local = (*shm_pairs > 0).then(|| {
        let pairs = plural(*shm_pairs, "pair", "pairs");
        format!("Not counted: {pairs} on shm, which takes no slot. --all-remote puts them on different hosts.\n")
    });
    let advice = |best: &Run| {
        format!(
            "\nRecommended: FI_WEFT_MAX_CONNS={}, which pins {} per process.\n",
            best.max_conns,
            size(best.pinned_bytes)
        )
    };
    format!(
        "{} ({}), {}, {}; {}\n{}\n{}{}",
        plural(outcome.messages as usize, "message", "messages"),
        size(outcome.bytes),
        plural(*endpoints, "endpoint", "endpoints"),
        plural(outcome.pairs as usize, "pair", "pairs"),
        if *datagrams {
            "with datagrams".into()
        } else {
            format!("no datagrams, policy {policy}")
        },
        local.unwrap_or_default(),
        table(headings, runs.iter().map(row)),
        best.map(advice).unwrap_or_default()
    )
}

fn plot(runs: &[Run], best: Option<&Run>) -> String {
    let series =
        |title, value: fn(&Run) -> (f64, String)| (title, runs.iter().map(value).collect());
    let mut panels = vec![
        series("Connections opened", |run| {
            (
                run.outcome.connections_opened as f64,
                run.outcome.connections_opened.to_string(),
            )
        }),
        series("Bytes sent by datagram", |run| {
            (
                run.outcome.datagram_byte_share,
                percent(run.outcome.datagram_byte_share),
            )
        }),
        series("Pinned memory per process", |run| {
            (run.pinned_bytes as f64, size(run.pinned_bytes))
        }),
    ];
    if !runs[0].datagrams {
        panels.remove(1);
    }
    svg::sweep(
        &Vec::from_iter(runs.iter().map(|run| run.max_conns)),
        best.map(|run| run.max_conns),
        &panels,
    )
}
