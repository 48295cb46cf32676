//! Counters in Prometheus's text format.

use std::collections::BTreeMap;

use weft_rdm::stats::{Events, Report, Traffic};

use crate::text::printable;

pub const REGISTRATIONS: &str = "registrations";
/// The meanings of the metrics that are not an engine's counters.
const HELP: [(&str, &str); 10] = [
    (
        REGISTRATIONS,
        "Times that application memory was registered.",
    ),
    ("max_conns", "The cap on the process's connections."),
    (
        "peak_conns",
        "Most capped connections that were open at once.",
    ),
    ("pinned_bytes", "Memory that is pinned."),
    ("peak_pinned_bytes", "Most memory that was pinned at once."),
    ("posted_receives", "Receives that no message has matched."),
    (
        "unexpected_messages",
        "Messages that no receive has matched.",
    ),
    ("processes", "Processes that use weft."),
    ("endpoints", "Open endpoints."),
    (
        "unanswered_processes",
        "Processes that gave no answer, or a bad one.",
    ),
];

pub fn label(name: &str, value: &str) -> String {
    format!(
        "{name}=\"{}\"",
        printable(value).replace('\\', "\\\\").replace('"', "\\\"")
    )
}

/// Samples, gathered by metric.
#[derive(Default)]
pub struct Metrics(BTreeMap<String, String>);

/// Whose samples they are.
pub struct Owner {
    /// What starts the metrics' names.
    pub prefix: &'static str,
    pub labels: Vec<String>,
}

impl Metrics {
    fn family(&mut self, name: &str, kind: &str, field: &str) -> &mut String {
        self.0.entry(name.into()).or_insert_with(|| {
            let mut known = HELP.iter().chain(Events::HELP).chain(Traffic::HELP);
            let help = known.find(|(known, _)| *known == field);
            let help = help.map_or(field, |(_, help)| help);
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n")
        })
    }

    /// `field` is the counter's name in a report.
    pub fn counter(&mut self, owner: &Owner, field: &str, link: Option<&str>, count: u64) {
        let (name, value) = match field.strip_suffix("_ns") {
            Some(stem) => (format!("{stem}_seconds"), (count as f64 / 1e9).to_string()),
            None => (field.into(), count.to_string()),
        };
        let name = format!("{}_{name}_total", owner.prefix);
        let mut labels = owner.labels.clone();
        labels.extend(link.map(|link| label("link", link)));
        *self.family(&name, "counter", field) += &sample(&name, &labels, &value);
    }

    pub fn gauge(&mut self, owner: &Owner, field: &str, value: usize) {
        let name = format!("{}_{field}", owner.prefix);
        *self.family(&name, "gauge", field) += &sample(&name, &owner.labels, &value.to_string());
    }

    pub fn text(self) -> String {
        self.0.into_values().collect()
    }
}

fn sample(name: &str, labels: &[String], value: &str) -> String {
    if labels.is_empty() {
        format!("{name} {value}\n")
    } else {
        format!("{name}{{{}}} {value}\n", labels.join(","))
    }
}

/// A series of each metric for each endpoint.
pub fn of_endpoints(reports: &[Report]) -> String {
    let mut metrics = Metrics::default();
    for report in reports {
        let rank = report.rank.map(|rank| rank.to_string()).unwrap_or_default();
        let labels = [
            ("program", &report.program),
            ("pid", &report.pid.to_string()),
            ("rank", &rank),
            ("endpoint", &report.name),
        ];
        let owner = Owner {
            prefix: "weft",
            labels: labels.map(|(name, value)| label(name, value)).into(),
        };
        for (field, count) in report.events.fields() {
            metrics.counter(&owner, field, None, count);
        }
        for (link, traffic) in &report.links {
            for (field, count) in traffic.fields() {
                metrics.counter(&owner, field, Some(link), count);
            }
        }
        metrics.counter(&owner, REGISTRATIONS, None, report.registrations);
        let gauges = [
            ("max_conns", report.max_conns),
            ("peak_conns", report.peak_conns),
            ("pinned_bytes", report.pinned_bytes),
            ("peak_pinned_bytes", report.peak_pinned_bytes),
            ("posted_receives", report.posted_receives),
            ("unexpected_messages", report.unexpected_messages),
        ];
        for (field, value) in gauges {
            metrics.gauge(&owner, field, value);
        }
    }
    metrics.text()
}
