//! The process that leads a run: rank 0, or the one that was given the hosts.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::args::Args;
use super::experiment::{self, Results};
use super::finding::{self, Finding, Severity};
use super::meeting::Meeting;
use super::report::{Curve, FORMAT, LIMITS, Report};
use super::schedule::Schedule;
use super::survey::{self, Host};
use super::team::Team;
use super::{diagnosis, page, setup, wire};
use crate::text::{plural, print, print_json, printable};

/// Created at the start, so that a bad path costs no run, and an earlier verdict cannot pass for this one's.
struct Output {
    path: PathBuf,
    file: File,
}

impl Output {
    fn create(stem: &Path, extension: &str) -> Result<Output> {
        let mut path = match stem.extension() {
            _ if stem.is_dir() => stem.join("weft-qualify"),
            Some(own) if own == "json" || own == "html" => stem.with_extension(""),
            _ => stem.into(),
        };
        path.as_mut_os_string().push(format!(".{extension}"));
        let file = File::create(&path).with_context(|| {
            format!(
                "cannot write {}; choose another place with --output",
                path.display()
            )
        })?;
        Ok(Output { path, file })
    }

    fn write(&self, text: &str) -> Result<()> {
        (&self.file)
            .write_all(text.as_bytes())
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

fn progress(start: Instant, text: &str) {
    let seconds = start.elapsed().as_secs();
    let line = format!(
        "{:2}:{:02}  {}\n",
        seconds / 60,
        seconds % 60,
        printable(text)
    );
    _ = std::io::stderr().write_all(line.as_bytes());
}

fn run_experiments(
    args: &Args,
    start: Instant,
    team: &mut Team,
    hosts: &[Host],
    fit: &[&Host],
) -> Vec<Results> {
    let mut all = experiment::all(fit);
    all.retain(|one| args.only.is_empty() || args.only.contains(&one.kind));
    let is_fit = |at: &usize| fit.iter().any(|host| std::ptr::eq(*host, &hosts[*at]));
    let mut schedule = Schedule {
        team,
        hosts,
        fit: (0..hosts.len()).filter(is_fit).collect(),
        options: args.options(),
        deadline: start + args.time_limit(),
        cut: Vec::new(),
    };
    let mut results = Vec::new();
    for (at, experiment) in all.iter().enumerate() {
        let one = schedule.run(*experiment);
        let (count, status) = (format!("{}/{}", at + 1, all.len()), one.status.label());
        progress(
            start,
            &format!("{count:>5}  {status:8}{:35}{}", one.name, one.summary),
        );
        results.push(one);
    }
    results
}

fn limits(args: &Args, hosts: &[Host]) -> Vec<String> {
    let of_this_run = [
        (
            hosts.len() == 1,
            "It had one host, so nothing crossed a network.",
        ),
        (
            hosts.iter().all(|host| host.rails.is_empty()),
            "It used no RDMA.",
        ),
        (
            args.device,
            "With --device its buffers were in GPU memory, and none on the host.",
        ),
        (
            args.quick,
            "With --quick it moved little data, and its figures are rough.",
        ),
        (
            !args.only.is_empty(),
            "With --only it left experiments out.",
        ),
    ];
    let own = of_this_run
        .into_iter()
        .filter(|(holds, _)| *holds)
        .map(|(_, limit)| limit);
    own.chain(LIMITS).map(String::from).collect()
}

/// Returns whether the hosts have passed.
pub fn lead(
    args: &Args,
    launcher: &'static str,
    meet: impl FnOnce() -> Result<Meeting>,
) -> Result<bool> {
    let (start, started) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let (json, html) = (
        Output::create(&args.output, "json")?,
        Output::create(&args.output, "html")?,
    );
    // Each host takes up to three descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?;

    progress(start, "waiting for the hosts");
    let Meeting {
        children: _children,
        arrivals,
        absences: mut findings,
    } = meet()?;
    let mut team = Team::new(arrivals, &mut findings);
    progress(
        start,
        &format!(
            "checking the set-up of {}",
            plural(team.len(), "host", "hosts")
        ),
    );
    let limit = Instant::now() + survey::time_limit(args.patience) + args.options().patience();
    let hosts = team.survey(args.patience, limit.min(start + args.time_limit()))?;
    let surveyed = hosts
        .iter()
        .enumerate()
        .filter(|(at, _)| !team.is_lost(*at));
    let (faults, fit) = setup::judge(&Vec::from_iter(surveyed.map(|(_, host)| host)));
    findings.extend(faults);
    progress(
        start,
        &format!(
            "{} of {} fit for experiments",
            fit.len(),
            plural(hosts.len(), "host is", "hosts are")
        ),
    );

    // What one host does alone says nothing about the several that were asked for.
    let has_failed =
        |findings: &[Finding]| findings.iter().any(|one| one.severity == Severity::Failed);
    let experiments = match fit.len() {
        0 => Vec::new(),
        1 if hosts.len() > 1 || has_failed(&findings) => Vec::new(),
        _ => run_experiments(args, start, &mut team, &hosts, &fit),
    };
    findings.extend(team.losses());
    findings.extend(diagnosis::diagnose(&experiments, &hosts));
    if experiments.is_empty() && !has_failed(&findings) {
        let cause = "these hosts can run none of the experiments that --only names";
        findings.push(Finding::new(
            Severity::Failed,
            "experiments",
            cause,
            "name others, or leave it out",
        ));
    }
    let report = Report {
        weft_qualify: FORMAT,
        release: wire::RELEASE,
        passed: !has_failed(&findings),
        started,
        seconds: start.elapsed().as_secs_f64(),
        launcher,
        options: args.options(),
        findings: finding::merge(findings),
        curves: experiments.iter().filter_map(Curve::of).collect(),
        limits: limits(args, &hosts),
        hosts,
        experiments,
    };
    // The members stay until this is done, since a launcher may end the job when one of them ends.
    json.write(&(serde_json::to_string(&report)? + "\n"))?;
    html.write(&page::render(&report))?;
    let printed = if args.json {
        print_json(&report)
    } else {
        print(&report.describe(&format!(
            "{} and {}",
            json.path.display(),
            html.path.display()
        )))
    };
    // A reader that has gone must not turn a failure into a success.
    if report.passed {
        printed?;
    }
    Ok(report.passed)
}
