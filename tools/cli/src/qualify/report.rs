//! The whole result of a run, as JSON and as a summary for the terminal.

use serde::Serialize;

use super::experiment::{Results, Status, quantile};
use super::finding::{Finding, Severity};
use super::survey::Host;
use super::trial::{Carrier, Kind, Options, Point};
use crate::text::{magnitude, microseconds, plural, printable, size, table};

/// Fields may be added without changing it.
pub const FORMAT: u32 = 1;

/// What no run shows.
pub const LIMITS: [&str; 4] = [
    "Each host ran one pair of processes at a time, so this shows nothing about many ranks on a host, or many senders to one.",
    "Each host met at most three others, so a bad path between two that did not meet is missed.",
    "No MPI library was used. Check one job with the line that weft doctor prints.",
    "It lasted minutes, so a fault that comes once an hour is missed.",
];

/// A provider's speed on one path. Each figure is the median over the pairs of hosts.
#[derive(Serialize)]
pub struct Curve {
    pub name: String,
    pub carrier: Carrier,
    pub rail: Option<usize>,
    pub points: Vec<Point>,
    /// Of one process with one peer, as the kernel counts it.
    pub pinned_bytes: u64,
}

impl Curve {
    pub fn of(results: &Results) -> Option<Curve> {
        let experiment = results.experiment;
        if experiment.kind != Kind::Speed {
            return None;
        }
        let point = |(at, first): (usize, &Point)| {
            let median = |value: fn(&Point) -> f64| {
                quantile(
                    results
                        .passed()
                        .filter_map(|one| one.measured.points.get(at).map(value)),
                    0.5,
                )
            };
            Point {
                bytes: first.bytes,
                latency_us: median(|point| point.latency_us),
                messages_per_second: median(|point| point.messages_per_second),
                bytes_per_second: median(|point| point.bytes_per_second),
            }
        };
        Some(Curve {
            name: match experiment.carrier {
                Carrier::Rxm => experiment.path(),
                _ => format!("weft, {}", experiment.path()),
            },
            carrier: experiment.carrier,
            rail: experiment.rail,
            points: results
                .passed()
                .next()?
                .measured
                .points
                .iter()
                .enumerate()
                .map(point)
                .collect(),
            pinned_bytes: quantile(
                results.passed().map(|one| one.measured.pinned_bytes as f64),
                0.5,
            ) as u64,
        })
    }

    pub const HEADINGS: [&str; 5] = [
        "path",
        ">8-byte latency",
        ">8-byte rate",
        ">best bandwidth",
        ">pinned memory",
    ];

    fn best_bandwidth(&self) -> f64 {
        quantile(self.points.iter().map(|point| point.bytes_per_second), 1.0)
    }

    pub fn row(&self) -> Option<[String; 5]> {
        let first = self.points.first()?;
        Some([
            self.name.clone(),
            microseconds(first.latency_us),
            format!("{}/s", magnitude(first.messages_per_second)),
            format!("{}/s", size(self.best_bandwidth() as u64)),
            size(self.pinned_bytes),
        ])
    }
}

/// weft over rxm on one rail, in a sentence.
pub fn beside_rxm(curves: &[Curve]) -> Option<String> {
    let rxm = curves.iter().find(|curve| curve.carrier == Carrier::Rxm)?;
    let on_verbs = curves
        .iter()
        .filter(|curve| curve.carrier == Carrier::Verbs);
    let weft = on_verbs.max_by_key(|curve| curve.rail)?;
    let (own, other) = (weft.points.first()?, rxm.points.first()?);
    Some(format!(
        "On one rail weft has {:.2} times rxm's latency, {:.2} times its rate and {:.2} times its bandwidth.",
        own.latency_us / other.latency_us,
        own.messages_per_second / other.messages_per_second,
        weft.best_bandwidth() / rxm.best_bandwidth()
    ))
}

#[derive(Serialize)]
pub struct Report {
    pub weft_qualify: u32,
    pub release: &'static str,
    pub passed: bool,
    /// Seconds since 1970.
    pub started: u64,
    pub seconds: f64,
    pub launcher: &'static str,
    pub options: Options,
    pub findings: Vec<Finding>,
    pub curves: Vec<Curve>,
    pub hosts: Vec<Host>,
    pub experiments: Vec<Results>,
    pub limits: Vec<String>,
}

impl Report {
    pub fn verdict(&self) -> &'static str {
        if self.passed { "PASS" } else { "FAIL" }
    }

    /// The sentence that follows the verdict.
    pub fn headline(&self) -> String {
        let count = |severity| {
            self.findings
                .iter()
                .filter(|one| one.severity == severity)
                .count()
        };
        let passed = self
            .experiments
            .iter()
            .filter(|one| one.status == Status::Passed);
        format!(
            "{} passed on {} in {:.0} s, with {} and {}.",
            plural(passed.count(), "experiment", "experiments"),
            plural(self.hosts.len(), "host", "hosts"),
            self.seconds,
            plural(count(Severity::Failed), "failure", "failures"),
            plural(count(Severity::Warning), "warning", "warnings"),
        )
    }

    /// The failures come last, beside the verdict.
    pub fn describe(&self, files: &str) -> String {
        let mut text = String::new();
        if !self.curves.is_empty() {
            text += &format!(
                "\n{}",
                table(Curve::HEADINGS, self.curves.iter().filter_map(Curve::row))
            );
        }
        if let Some(sentence) = beside_rxm(&self.curves) {
            text += &format!("{sentence}\n");
        }
        if self.passed {
            text += &format!(
                "\nThe limits of this run:\n  {}\n",
                self.limits.join("\n  ")
            );
        }
        for (severity, word) in [(Severity::Warning, "warning"), (Severity::Failed, "FAILED")] {
            for one in self.findings.iter().filter(|one| one.severity == severity) {
                let [title, cause, remedy] =
                    [&one.title(), &one.cause, &one.remedy].map(|text| printable(text));
                text += &format!("\n{word}: {title}\n  cause:  {cause}\n  remedy: {remedy}\n");
            }
        }
        text + &format!(
            "\nWrote {}.\n{}: {}\n",
            printable(files),
            self.verdict(),
            self.headline()
        )
    }
}
