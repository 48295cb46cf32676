//! From the experiments' results to findings: what failed and why, and which host or link is slow.

use std::collections::BTreeMap;

use weft_settings::Transport;

use super::experiment::{PairResult, Results, Status, quantile};
use super::finding::Severity::{Failed, Warning};
use super::finding::{Finding, some_of};
use super::pairs::{Pair, suspects};
use super::schedule::OUT_OF_TIME;
use super::survey::Host;
use super::trial::{Kind, Symptom};
use crate::text::{microseconds, percent, plural, size};

/// A pair is slow below this share of the usual bandwidth, or above this multiple of the usual latency.
const SLOW_BANDWIDTH: f64 = 0.7;
const SLOW_LATENCY: f64 = 2.5;
/// A card is slow below this share of its port's rate.
const SLOW_PORT: f64 = 0.5;

/// What a symptom means, and the remedy.
fn explain(symptom: Symptom, link: Transport) -> (&'static str, &'static str) {
    let report = "run this experiment again with --only and FI_LOG_LEVEL=warn, see the kernel's log, and attach the page to a bug report";
    match (symptom, link) {
        (Symptom::HostLost, _) => ("a host was lost", super::team::LOST_REMEDY),
        (Symptom::CannotOpen, _) => ("an endpoint did not open", "run weft doctor on that host"),
        (Symptom::WrongData, _) => (
            "data was corrupted",
            "run no jobs on this path; if other hosts pass, suspect this one's card, firmware or memory, and otherwise attach the page to a bug report",
        ),
        (Symptom::Crashed, _) => ("a process crashed", report),
        (Symptom::Refused, _) => (
            "the peer refused the connection",
            "give every rank the same FI_WEFT_JOB_KEY and the same release of the plugin",
        ),
        (Symptom::NoMemory, _) => (
            "locked memory or descriptors ran out",
            "raise ulimit -l and ulimit -n for jobs",
        ),
        (Symptom::Unreachable, Transport::Verbs) => (
            "nothing gets through",
            "check the cable and the switch port, and that both ports are in one subnet, VLAN or partition",
        ),
        (Symptom::Unreachable, Transport::Tcp) => (
            "nothing gets through",
            "check the cable, the routes and the firewall, or name another interface in FI_WEFT_IFACE",
        ),
        (Symptom::LongMessagesLost, _) => (
            "small packets get through, but it seems that large ones do not",
            "check that every switch and router between the hosts carries their interfaces' MTU, and then the cable",
        ),
        (Symptom::Stalled | Symptom::Stopped, _) => (
            "transfers stalled",
            "check the cable, the ports' error counters and the hosts' load; on a slow network, raise --patience",
        ),
        (Symptom::Unproven, _) => (
            "the data was right, but did not go as it should",
            "run weft doctor on these hosts, and check the limit on locked memory and the FI_WEFT_* settings",
        ),
        (Symptom::TransferFailed | Symptom::Unreachable, _) => ("a transfer failed", report),
    }
}

fn pairs_of<'a>(results: impl IntoIterator<Item = &'a PairResult>) -> Vec<Pair> {
    results.into_iter().map(|one| one.pair).collect()
}

/// One finding for each symptom. It names the host that the failures have in common, if there is one.
fn failures(results: &Results, hosts: &[Host]) -> Vec<Finding> {
    let mut by_symptom = BTreeMap::<_, Vec<_>>::new();
    for one in &results.pairs {
        if let Some(fault) = &one.fault {
            by_symptom
                .entry(fault.symptom)
                .or_default()
                .push((one, fault));
        }
    }
    // Such a host has a finding of its own.
    by_symptom.remove(&Symptom::HostLost);
    let good = pairs_of(results.passed());
    let finding = |(symptom, failed): (Symptom, Vec<(&PairResult, _)>)| {
        let (meaning, remedy) = explain(symptom, results.experiment.link);
        let bad = pairs_of(failed.iter().map(|(one, _)| *one));
        let suspects = suspects(&bad, &good);
        let unexplained = bad
            .iter()
            .filter(|pair| !pair.iter().any(|host| suspects.contains(host)));
        let blamed = suspects.iter().chain(unexplained.flatten());
        let paths: Vec<_> = failed.iter().map(|(one, _)| one.label()).collect();
        let cause = format!("{meaning} ({}). {}", some_of(&paths), failed[0].1);
        Finding::new(Failed, &results.name, cause, remedy).on(blamed.map(|host| &hosts[*host].name))
    };
    by_symptom.into_iter().map(finding).collect()
}

pub fn latency(result: &PairResult) -> f64 {
    result
        .measured
        .points
        .first()
        .map_or(0.0, |point| point.latency_us)
}

pub fn bandwidth(result: &PairResult) -> f64 {
    result
        .measured
        .points
        .last()
        .map_or(0.0, |point| point.bytes_per_second)
}

/// What healthy pairs do. Among few hosts, one bad one is in most pairs, so the median would not serve.
pub struct Usual {
    latency: f64,
    pub bandwidth: f64,
}

impl Usual {
    pub fn of(results: &Results) -> Usual {
        Usual {
            latency: quantile(results.passed().map(latency), 0.24),
            bandwidth: quantile(results.passed().map(bandwidth), 0.76),
        }
    }

    pub fn is_slow(&self, result: &PairResult) -> bool {
        bandwidth(result) < SLOW_BANDWIDTH * self.bandwidth
            || latency(result) > SLOW_LATENCY * self.latency
    }
}

fn figures(latency: f64, bandwidth: f64) -> String {
    format!("{} and {}/s", microseconds(latency), size(bandwidth as u64))
}

fn slow_pairs(results: &Results, hosts: &[Host]) -> Vec<Finding> {
    let (usual, path) = (Usual::of(results), results.experiment.path());
    let (mut slow, fast): (Vec<_>, Vec<_>) = results.passed().partition(|one| usual.is_slow(one));
    let beside = format!(
        "where the usual is {}",
        figures(usual.latency, usual.bandwidth)
    );
    let mut findings = Vec::new();
    let medians = |host: usize| {
        let own = || results.passed().filter(|one| one.pair.contains(&host));
        (
            host,
            quantile(own().map(latency), 0.5),
            quantile(own().map(bandwidth), 0.5),
        )
    };
    let suspects = suspects(&pairs_of(slow.clone()), &pairs_of(fast));
    slow.retain(|one| !one.pair.iter().any(|host| suspects.contains(host)));
    if !suspects.is_empty() {
        let mut worst: Vec<_> = suspects.into_iter().map(medians).collect();
        worst.sort_by(|a, b| a.2.total_cmp(&b.2));
        let describe = |&(host, latency, bandwidth): &(usize, _, _)| {
            format!("{} has {}", hosts[host].name, figures(latency, bandwidth))
        };
        let cases: Vec<_> = worst.iter().map(describe).collect();
        let cause = format!(
            "on {path}, whatever the partner, {}, {beside}",
            some_of(&cases)
        );
        let remedy = "check the host's cable, its port's error counters, the width and speed of the card's PCIe link, and what else runs there";
        let names = worst.iter().map(|(host, ..)| &hosts[*host].name);
        findings.push(Finding::new(Warning, "slow host", cause, remedy).on(names));
    }
    if !slow.is_empty() {
        slow.sort_by(|a, b| bandwidth(a).total_cmp(&bandwidth(b)));
        let describe = |one: &&PairResult| {
            format!(
                "{} has {}",
                one.label(),
                figures(latency(one), bandwidth(one))
            )
        };
        let cases: Vec<_> = slow.iter().map(describe).collect();
        let cause = format!("on {path}, {}, {beside}", some_of(&cases));
        let remedy = "check the switches and cables between them; all pairs of a round run at once, so a shared uplink shows here too";
        findings.push(
            Finding::new(Warning, "slow link", cause, remedy)
                .on(slow.iter().flat_map(|one| &one.hosts)),
        );
    }
    findings
}

/// Compares each rail with its port's rate, and with the other rails. This needs no third host.
fn slow_rails(all: &[&Results], hosts: &[Host]) -> Vec<Finding> {
    let mut rails = Vec::new();
    for results in all {
        if let (Some(at), Some(first)) = (results.experiment.rail, results.passed().next()) {
            let (rail, bandwidth) = (
                &hosts[first.pair[0]].rails[at],
                Usual::of(results).bandwidth,
            );
            let share = bandwidth * 8.0 / (f64::from(rail.megabits) * 1e6);
            rails.push((results.experiment.path(), rail, bandwidth, share));
        }
    }
    rails.retain(|(_, rail, ..)| rail.megabits > 0);
    let best = quantile(rails.iter().map(|(.., share)| *share), 1.0);
    let mut findings = Vec::new();
    for (path, rail, bandwidth, share) in rails {
        let mut cause = format!(
            "{path} ({}) carries {}/s, which is {} of its port's rate",
            rail.name(),
            size(bandwidth as u64),
            percent(share)
        );
        if share < SLOW_PORT * best {
            cause += &format!(", where the best rail reaches {}", percent(best));
        } else if !rail.is_pci || share >= SLOW_PORT {
            continue;
        }
        let remedy = "check the width and speed of the card's PCIe link, flow control on RoCE, and that the rank runs on the card's NUMA node";
        findings.push(Finding::new(Warning, "slow rail", cause, remedy));
    }
    findings
}

fn late_deaths(results: &Results) -> Option<Finding> {
    let is_late = |one: &&PairResult| one.measured.death.is_some_and(|death| death.by_timeout);
    let hosts: Vec<_> = results
        .passed()
        .filter(is_late)
        .flat_map(|one| &one.hosts)
        .collect();
    let cause = "only FI_WEFT_TIMEOUT showed that the peer had died, so a job with a dead rank will wait that long";
    let remedy = "let the hosts reach each other's TCP ports, or name an interface on which they do in FI_WEFT_IFACE";
    (!hosts.is_empty()).then(|| Finding::new(Warning, &results.name, cause, remedy).on(hosts))
}

pub fn diagnose(all: &[Results], hosts: &[Host]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for results in all
        .iter()
        .filter(|results| results.status == Status::Failed)
    {
        findings.extend(failures(results, hosts));
    }
    let late = all
        .iter()
        .filter(|results| results.summary == OUT_OF_TIME)
        .count();
    if late > 0 {
        let cause = format!(
            "{OUT_OF_TIME} with {} unfinished",
            plural(late, "experiment", "experiments")
        );
        findings.push(Finding::new(
            Failed,
            "time",
            cause,
            "mend any other failure first, or raise --time-limit",
        ));
    }
    let reaches: Vec<_> = all
        .iter()
        .filter(|results| results.experiment.kind == Kind::Reach)
        .collect();
    for results in &reaches {
        findings.extend(slow_pairs(results, hosts));
    }
    findings.extend(slow_rails(&reaches, hosts));
    findings.extend(all.iter().filter_map(late_deaths));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::qualify::experiment::Experiment;
    use crate::qualify::pairs::candidates;
    use crate::qualify::survey::Rail;
    use crate::qualify::trial::{Carrier, Fault, Measured, Point};

    /// The findings' titles for cards of 100 Gb/s, given each pair's GB/s. At 0 it has failed.
    fn titles(count: usize, speed: impl Fn(Pair) -> f64) -> Vec<String> {
        let host = |index| Host {
            name: format!("n{index}"),
            rails: vec![Rail {
                megabits: 100_000,
                is_pci: true,
                ..Rail::default()
            }],
            ..Host::default()
        };
        let hosts: Vec<_> = (0..count).map(host).collect();
        let result = |pair: Pair| PairResult {
            pair,
            hosts: pair.map(|host| hosts[host].name.clone()),
            rails: None,
            fault: (speed(pair) == 0.0).then(|| Fault::new(Symptom::Unreachable, "")),
            measured: Measured {
                points: vec![Point {
                    bytes: 8,
                    latency_us: 1.0,
                    messages_per_second: 1.0,
                    bytes_per_second: speed(pair) * 1e9,
                }],
                ..Measured::default()
            },
            counters: Default::default(),
        };
        let results = Results {
            name: "reach".into(),
            experiment: Experiment {
                kind: Kind::Reach,
                carrier: Carrier::Connections,
                rail: Some(0),
                link: Transport::Verbs,
            },
            status: Status::Failed,
            summary: String::new(),
            seconds: 1.0,
            pairs: candidates(&Vec::from_iter(0..count))
                .into_iter()
                .map(result)
                .collect(),
        };
        diagnose(&[results], &hosts)
            .iter()
            .map(Finding::title)
            .collect()
    }

    #[test]
    fn a_slow_or_dead_host_is_told_from_its_partners() {
        for count in [3, 4, 9, 300] {
            let with = |speed| titles(count, |pair| if pair.contains(&2) { speed } else { 12.0 });
            assert!(with(11.0).is_empty());
            assert_eq!(with(6.0), ["slow host, on n2"]);
            assert_eq!(with(0.0), ["reach, on n2"]);
        }
    }

    #[test]
    fn one_slow_pair_is_a_link_and_all_are_a_rail() {
        assert_eq!(
            titles(8, |pair| if pair == [3, 4] { 6.0 } else { 12.0 }),
            ["slow link, on n3, n4"]
        );
        assert_eq!(titles(2, |_| 3.0), ["slow rail"]);
    }
}
