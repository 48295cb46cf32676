//! The list of experiments, what each must show to have passed, and what came of it.

use serde::Serialize;
use weft_rdm::stats::Traffic;
use weft_settings::Transport;
use weft_transport::Link;

use super::pairs::Pair;
use super::survey::Host;
use super::trial::{Carrier, Counters, Fault, Kind, Measured, Outcome, Symptom};
use crate::text::{microseconds, plural, size};

/// The most that the plugin opens.
const MOST_RAILS: usize = 4;

#[derive(Clone, Copy, Serialize)]
pub struct Experiment {
    pub kind: Kind,
    pub carrier: Carrier,
    /// A place among the near host's rails. Without one, all are used.
    pub rail: Option<usize>,
    /// What must carry the traffic.
    #[serde(skip)]
    pub link: Transport,
}

/// What one pair of hosts did in an experiment.
#[derive(Clone, Serialize)]
pub struct PairResult {
    #[serde(skip)]
    pub pair: Pair,
    pub hosts: [String; 2],
    /// Each host's port, if the experiment keeps to one.
    pub rails: Option<[String; 2]>,
    pub fault: Option<Fault>,
    #[serde(flatten)]
    pub measured: Measured,
    pub counters: Counters,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passed,
    Failed,
    Skipped,
}

impl Status {
    pub fn label(self) -> &'static str {
        ["ok", "FAILED", "skipped"][self as usize]
    }
}

#[derive(Serialize)]
pub struct Results {
    pub name: String,
    #[serde(flatten)]
    pub experiment: Experiment,
    pub status: Status,
    /// What it showed, or why it was skipped.
    pub summary: String,
    pub seconds: f64,
    pub pairs: Vec<PairResult>,
}

/// Every experiment that these hosts, which agree, can do. Those that find bad paths come first.
pub fn all(hosts: &[&Host]) -> Vec<Experiment> {
    let every = |holds: fn(&Host) -> bool| hosts.iter().all(|host| holds(host));
    let has = |link| hosts.iter().all(|host| host.has(link));
    let connects = every(|host| host.has_connections);
    let has_both = connects && every(|host| host.has_datagrams);
    let rails = hosts
        .iter()
        .map(|host| host.rails.len().min(MOST_RAILS))
        .max()
        .unwrap_or(0);
    let is_own_choice =
        |link: &Transport| has(*link) && (*link != Transport::Shm || hosts.len() == 1);
    let own_choice = Transport::ALL.into_iter().find(is_own_choice);

    let mut all = Vec::new();
    let mut add = |kind, carrier: Carrier, rail| {
        let is_possible = match carrier {
            Carrier::Connections | Carrier::Writes | Carrier::Rxm => connects,
            // Where there are no connections, they carry a job's own choice.
            Carrier::Datagrams => has_both,
            _ => true,
        };
        if let Some(link) = carrier
            .link()
            .or(own_choice)
            .filter(|link| is_possible && has(*link))
        {
            all.push(Experiment {
                kind,
                carrier,
                rail,
                link,
            });
        }
    };
    for rail in 0..rails {
        let carrier = if connects {
            Carrier::Connections
        } else {
            Carrier::Verbs
        };
        add(Kind::Reach, carrier, Some(rail));
    }
    add(Kind::Reach, Carrier::Tcp, None);
    for carrier in [
        Carrier::Any,
        Carrier::Connections,
        Carrier::Writes,
        Carrier::Datagrams,
        Carrier::Tcp,
        Carrier::Shm,
    ] {
        add(Kind::Data, carrier, None);
    }
    add(Kind::Evict, Carrier::Connections, None);
    if has_both {
        add(Kind::Evict, Carrier::Verbs, None);
    }
    add(Kind::Evict, Carrier::Tcp, None);
    add(Kind::Break, Carrier::Connections, None);
    for carrier in [Carrier::Verbs, Carrier::Tcp, Carrier::Shm] {
        add(Kind::Kill, carrier, None);
    }
    add(Kind::Speed, Carrier::Verbs, None);
    if rails > 1 {
        // rxm has one rail, so this is its like.
        add(Kind::Speed, Carrier::Verbs, Some(0));
    }
    add(Kind::Speed, Carrier::Rxm, Some(0));
    add(Kind::Speed, Carrier::Tcp, None);
    add(Kind::Speed, Carrier::Shm, None);
    all
}

/// The value that is `share` of the way up, and 0 if there is none.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    let at = (values.len().saturating_sub(1) as f64 * share).round();
    values.get(at as usize).copied().unwrap_or(0.0)
}

impl Experiment {
    pub fn path(&self) -> String {
        match (self.rail, self.carrier) {
            (None, carrier) | (_, carrier @ Carrier::Rxm) => carrier.label().into(),
            (Some(rail), _) => format!("verbs rail {}", rail + 1),
        }
    }

    pub fn name(&self) -> String {
        format!("{:?} on {}", self.kind, self.path()).to_lowercase()
    }

    /// Holds the plugin's counters against what the experiment is for.
    fn prove(&self, counters: &Counters) -> Result<(), String> {
        let on = |link: Link| {
            counters
                .links
                .get(link.label())
                .copied()
                .unwrap_or_default()
        };
        let own: &[Link] = match (self.link, self.carrier) {
            (_, Carrier::Rxm) => return Ok(()),
            (_, Carrier::Connections | Carrier::Writes) => &[Link::Verbs],
            // Containers that share a folder count as hosts here, and use shm.
            (Transport::Verbs, Carrier::Any) => &[Link::Verbs, Link::Datagram, Link::Shm],
            (Transport::Tcp, Carrier::Any) => &[Link::Tcp, Link::Shm],
            (Transport::Verbs, _) => &[Link::Verbs, Link::Datagram],
            (Transport::Tcp, _) => &[Link::Tcp],
            (Transport::Shm, _) => &[Link::Shm],
        };
        let mut used = Link::ALL
            .into_iter()
            .filter(|link| on(*link).messages_sent > 0)
            .peekable();
        if used.peek().is_none() {
            return Err("weft counted no message".into());
        }
        if let Some(other) = used.find(|link| !own.contains(link)) {
            return Err(format!(
                "messages went by {}, and not by {}",
                other.label(),
                self.link.label()
            ));
        }
        let Traffic {
            writes,
            reads,
            atomics,
            ..
        } = on(Link::Datagram);
        let (count, lack) = match (self.kind, self.carrier) {
            (Kind::Evict, _) => (
                counters.events.connections_evicted,
                "no connection was evicted",
            ),
            (Kind::Break, _) => (counters.events.connections_broken, "no queue pair broke"),
            (Kind::Kill, _) => (counters.events.peers_failed, "weft counted no failed peer"),
            (Kind::Data, Carrier::Datagrams) => (
                writes.min(reads).min(atomics),
                "datagrams did not carry every kind of operation",
            ),
            (Kind::Data, Carrier::Connections | Carrier::Writes) => (
                on(Link::Verbs).direct_bytes,
                "nothing moved by zero-copy RDMA",
            ),
            _ => return Ok(()),
        };
        if count > 0 { Ok(()) } else { Err(lack.into()) }
    }

    /// Joins the two sides' outcomes. The figures are the near side's.
    pub fn conclude(&self, result: &mut PairResult, outcomes: [Outcome; 2]) {
        match outcomes {
            [Ok((near, counters)), Ok((far, far_counters))] => {
                result.measured = Measured {
                    checked_bytes: near.checked_bytes.saturating_add(far.checked_bytes),
                    pinned_bytes: near.pinned_bytes.max(far.pinned_bytes),
                    ..near
                };
                result.counters = counters;
                result.counters.add(&far_counters);
                let lack = self.prove(&result.counters).err();
                result.fault = lack.map(|lack| Fault::new(Symptom::Unproven, lack));
            }
            outcomes => {
                let sides = outcomes.into_iter().zip(&result.hosts);
                let faults = sides.filter_map(|(outcome, host)| Some((outcome.err()?, host)));
                result.fault =
                    faults
                        .min_by_key(|(fault, _)| fault.symptom)
                        .map(|(fault, host)| {
                            Fault::new(fault.symptom, format!("{host} says: {fault}"))
                        });
            }
        }
    }

    /// What the pairs that passed have shown.
    pub fn summary(&self, passed: &[&PairResult]) -> String {
        let total = |count: fn(&PairResult) -> u64| {
            passed
                .iter()
                .map(|one| count(one))
                .fold(0, u64::saturating_add)
        };
        let median = |value: fn(&Measured) -> Option<f64>| {
            quantile(passed.iter().filter_map(|one| value(&one.measured)), 0.5)
        };
        let checked = format!("{} checked", size(total(|one| one.measured.checked_bytes)));
        let count = |count: u64, one, many| plural(count as usize, one, many);
        match self.kind {
            Kind::Reach | Kind::Speed => format!(
                "{}, {}/s",
                microseconds(median(|one| Some(one.points.first()?.latency_us))),
                size(median(|one| Some(one.points.last()?.bytes_per_second)) as u64)
            ),
            Kind::Data => {
                let links = passed
                    .iter()
                    .flat_map(|one| one.counters.links.keys().cloned());
                let links = Vec::from_iter(std::collections::BTreeSet::from_iter(links));
                format!("{checked}, by {}", links.join(" and "))
            }
            Kind::Evict => {
                let evictions = total(|one| one.counters.events.connections_evicted);
                format!(
                    "{checked}, across {}",
                    count(evictions, "eviction", "evictions")
                )
            }
            Kind::Break => {
                let breaks = total(|one| one.counters.events.connections_broken);
                format!("{checked}, across {}", count(breaks, "break", "breaks"))
            }
            Kind::Kill => format!(
                "noticed in {:.2} s",
                median(|one| Some(one.death?.noticed_after_seconds))
            ),
        }
    }
}

impl Results {
    pub fn passed(&self) -> impl Iterator<Item = &PairResult> {
        self.pairs.iter().filter(|one| one.fault.is_none())
    }
}

impl PairResult {
    pub fn label(&self) -> String {
        let [near, far] = &self.hosts;
        match &self.rails {
            Some([own, other]) => format!("{near} {own} to {far} {other}"),
            None if near == far => format!("within {near}"),
            None => format!("{near} to {far}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proof(kind: Kind, carrier: Carrier, links: &[&str]) -> Result<(), String> {
        let traffic = Traffic {
            messages_sent: 1,
            ..Traffic::default()
        };
        let counters = Counters {
            links: links
                .iter()
                .map(|link| (link.to_string(), traffic))
                .collect(),
            ..Counters::default()
        };
        Experiment {
            kind,
            carrier,
            rail: None,
            link: Transport::Verbs,
        }
        .prove(&counters)
    }

    #[test]
    fn right_data_is_not_enough_without_the_counters() {
        assert_eq!(
            proof(Kind::Data, Carrier::Any, &["verbs", "datagram"]),
            Ok(())
        );
        for (kind, carrier, links, lack) in [
            (
                Kind::Data,
                Carrier::Any,
                &["verbs", "tcp"][..],
                "went by tcp",
            ),
            (Kind::Data, Carrier::Any, &[], "no message"),
            (Kind::Data, Carrier::Connections, &["verbs"], "zero-copy"),
            (Kind::Data, Carrier::Datagrams, &["datagram"], "every kind"),
            (Kind::Evict, Carrier::Connections, &["verbs"], "evicted"),
            (Kind::Break, Carrier::Connections, &["verbs"], "broke"),
        ] {
            assert!(
                proof(kind, carrier, links).unwrap_err().contains(lack),
                "{lack}"
            );
        }
    }
}
