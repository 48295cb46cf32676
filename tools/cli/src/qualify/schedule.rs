//! Runs each experiment on its pairs of hosts, and leaves out the paths that are known to be bad.

use std::time::{Duration, Instant};

use weft_settings::Transport;

use super::experiment::{Experiment, PairResult, Results, Status};
use super::pairs::{self, Pair};
use super::survey::Host;
use super::team::{Match, Team};
use super::trial::{Carrier, Kind, Options, Side, Symptom, Trial};
use crate::text::plural;

pub const OUT_OF_TIME: &str = "the time limit was reached";

pub struct Schedule<'a> {
    pub team: &'a mut Team,
    pub hosts: &'a [Host],
    /// The places of the hosts that take part.
    pub fit: Vec<usize>,
    pub options: Options,
    pub deadline: Instant,
    /// Pairs that have failed to reach each other.
    pub cut: Vec<(Transport, Pair)>,
}

impl Schedule<'_> {
    fn rounds(&self, experiment: &Experiment) -> Vec<Vec<Pair>> {
        let mut all = match experiment.carrier {
            Carrier::Shm => self.fit.iter().map(|host| [*host; 2]).collect(),
            _ => pairs::candidates(&self.fit),
        };
        all.retain(|pair| !pair.iter().any(|host| self.team.is_lost(*host)));
        all.retain(|[near, _]| {
            experiment
                .rail
                .is_none_or(|rail| rail < self.hosts[*near].rails.len())
        });
        if experiment.kind == Kind::Reach {
            return pairs::rounds(&all);
        }
        all.retain(|pair| !self.cut.contains(&(experiment.link, *pair)));
        let mut rounds = pairs::rounds(&pairs::cover(&all));
        if experiment.kind == Kind::Speed {
            rounds.truncate(1);
        }
        rounds
    }

    fn prepare(&self, experiment: &Experiment, pair: Pair) -> (Match, PairResult) {
        let [near, far] = pair.map(|host| &self.hosts[host]);
        let rails =
            (experiment.rail).and_then(|rail| Some([rail, far.facing(&near.rails[rail], rail)?]));
        let trials = Side::BOTH.map(|side| Trial {
            kind: experiment.kind,
            carrier: experiment.carrier,
            rail: rails.map(|rails| rails[side as usize]),
            side,
            options: self.options,
        });
        let result = PairResult {
            pair,
            hosts: [near.name.clone(), far.name.clone()],
            rails: rails.map(|[own, other]| [near.rails[own].name(), far.rails[other].name()]),
            fault: None,
            measured: Default::default(),
            counters: Default::default(),
        };
        (Match { pair, trials }, result)
    }

    pub fn run(&mut self, experiment: Experiment) -> Results {
        let (start, mut results) = (Instant::now(), Vec::new());
        let round_limit = Duration::from_secs(60) + 3 * self.options.patience();
        let mut is_cut_short = false;
        for round in self.rounds(&experiment) {
            let now = Instant::now();
            is_cut_short = now >= self.deadline;
            if is_cut_short {
                break;
            }
            let (matches, prepared): (Vec<_>, Vec<_>) = round
                .into_iter()
                .map(|pair| self.prepare(&experiment, pair))
                .unzip();
            let outcomes = self
                .team
                .round(&matches, self.deadline.min(now + round_limit));
            for (mut result, outcomes) in prepared.into_iter().zip(outcomes) {
                experiment.conclude(&mut result, outcomes);
                match &result.fault {
                    Some(fault)
                        if fault.symptom == Symptom::Stopped && Instant::now() >= self.deadline =>
                    {
                        is_cut_short = true;
                        continue;
                    }
                    Some(_) if experiment.kind == Kind::Reach => {
                        self.cut.push((experiment.link, result.pair))
                    }
                    _ => {}
                }
                results.push(result);
            }
        }

        let passed: Vec<_> = results.iter().filter(|one| one.fault.is_none()).collect();
        let all = plural(results.len(), "pair", "pairs");
        let (status, summary) = match results.iter().find_map(|one| one.fault.as_ref()) {
            // What weft is compared with cannot fail weft.
            Some(fault) if experiment.carrier == Carrier::Rxm && passed.is_empty() => {
                (Status::Skipped, fault.to_string())
            }
            Some(_) if experiment.carrier != Carrier::Rxm => (
                Status::Failed,
                format!("{} of {all}", results.len() - passed.len()),
            ),
            _ if is_cut_short => (Status::Skipped, OUT_OF_TIME.into()),
            _ if results.is_empty() => (Status::Skipped, "no pair of hosts is left for it".into()),
            _ => (
                Status::Passed,
                format!("{all}: {}", experiment.summary(&passed)),
            ),
        };
        Results {
            name: experiment.name(),
            experiment,
            status,
            summary,
            seconds: start.elapsed().as_secs_f64(),
            pairs: results,
        }
    }
}
