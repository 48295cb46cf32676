//! The leader's side of its members: it gives orders and gathers the answers, always with a deadline.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::mpsc::{Receiver, sync_channel};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::finding::{Finding, Severity};
use super::meeting::Arrival;
use super::pairs::Pair;
use super::survey::Host;
use super::trial::{Fault, Outcome, Symptom, Trial};
use super::wire::{Note, Order, RELEASE, receive};
use crate::probe::send_line;

/// How long a member may take to kill its trials.
const STOP_PATIENCE: Duration = Duration::from_secs(10);
pub const LOST_REMEDY: &str =
    "check that the host is up and that its rank was not killed, and see its kernel's log";

struct Member {
    name: String,
    output: Box<dyn Write + Send>,
    /// Why it is given no more orders.
    lost: Option<String>,
}

/// The members are numbered as the hosts are.
pub struct Team {
    members: Vec<Member>,
    /// Further ranks on a host, and those of another release. They only wait for the end.
    idle: Vec<Arrival>,
    notes: Receiver<(usize, Result<Note>)>,
}

/// One experiment between two hosts.
pub struct Match {
    pub pair: Pair,
    pub trials: [Trial; 2],
}

impl Team {
    pub fn new(arrivals: Vec<Arrival>, findings: &mut Vec<Finding>) -> Team {
        let (sender, notes) = sync_channel(64);
        let (mut members, mut idle, mut seen) = (Vec::<Member>::new(), Vec::new(), Vec::new());
        for arrival in arrivals {
            let hello = arrival.hello.clone();
            if hello.weft_qualify != RELEASE {
                let cause = format!(
                    "it has weft {}, and the first host has {RELEASE}",
                    hello.weft_qualify
                );
                let remedy = "install one release on every host";
                findings.push(
                    Finding::new(Severity::Failed, "release", cause, remedy).on([&hello.host]),
                );
            }
            let identity = (hello.host.clone(), hello.machine);
            if seen.contains(&identity) {
                let cause = "several ranks share a host, and only the first of them was used";
                let remedy = "start one on each host, with srun --ntasks-per-node=1, mpirun --map-by ppr:1:node or mpiexec -ppn 1";
                findings.push(
                    Finding::new(Severity::Warning, "ranks", cause, remedy).on([&hello.host]),
                );
            }
            if hello.weft_qualify != RELEASE || seen.contains(&identity) {
                idle.push(arrival);
                continue;
            }
            let name = match seen.iter().filter(|(name, _)| *name == hello.host).count() {
                0 => hello.host,
                namesakes => format!("{} ({})", hello.host, namesakes + 1),
            };
            seen.push(identity);
            let (
                Arrival {
                    mut input, output, ..
                },
                at,
                sender,
            ) = (arrival, members.len(), sender.clone());
            std::thread::spawn(move || {
                loop {
                    let note = receive(&mut input);
                    let is_last = note.is_err();
                    if sender.send((at, note)).is_err() || is_last {
                        return;
                    }
                }
            });
            members.push(Member {
                name,
                output,
                lost: None,
            });
        }
        Team {
            members,
            idle,
            notes,
        }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn is_lost(&self, host: usize) -> bool {
        self.members[host].lost.is_some()
    }

    pub fn losses(&self) -> impl Iterator<Item = Finding> {
        self.members.iter().filter_map(|member| {
            let cause = format!("its rank was lost: {}", member.lost.as_ref()?);
            Some(Finding::new(Severity::Failed, "host", cause, LOST_REMEDY).on([&member.name]))
        })
    }

    fn lose(&mut self, host: usize, cause: &str) {
        self.members[host].lost.get_or_insert_with(|| cause.into());
    }

    fn order(&mut self, host: usize, order: &Order) {
        if !self.is_lost(host)
            && let Err(error) = send_line(&mut self.members[host].output, order)
        {
            self.lose(host, &error.to_string());
        }
    }

    /// Gives nothing at the deadline, or when a member is lost.
    fn next_note(&mut self, deadline: Instant) -> Option<(usize, Note)> {
        let left = deadline.checked_duration_since(Instant::now())?;
        let (host, note) = self.notes.recv_timeout(left).ok()?;
        let note = note.map_err(|error| self.lose(host, &error.to_string()));
        Some((host, note.ok()?)).filter(|_| !self.is_lost(host))
    }

    /// A host that is lost has nothing but its name.
    pub fn survey(&mut self, patience: u16, deadline: Instant) -> Result<Vec<Host>> {
        let salt = weft_os::random()?;
        let mut answers = vec![None; self.len()];
        for host in 0..self.len() {
            self.order(host, &Order::Survey { salt, patience });
        }
        while let Some(host) =
            (0..self.len()).find(|host| answers[*host].is_none() && !self.is_lost(*host))
        {
            if Instant::now() >= deadline {
                self.lose(host, "it did not finish checking its set-up in time");
            } else if let Some((from, Note::Surveyed { host, key_digest })) =
                self.next_note(deadline)
            {
                answers[from] = Some((*host, key_digest));
            }
        }
        let (mut hosts, mut groups) = (Vec::new(), BTreeMap::new());
        for (member, answer) in self.members.iter().zip(answers) {
            let ((mut host, digest), next) = (answer.unwrap_or_default(), groups.len() + 1);
            host.name = member.name.clone();
            host.job_key_group = digest.map(|digest| *groups.entry(digest).or_insert(next));
            hosts.push(host);
        }
        Ok(hosts)
    }

    /// Runs the matches at once. When one side fails or `deadline` comes, both are stopped.
    pub fn round(&mut self, matches: &[Match], deadline: Instant) -> Vec<[Outcome; 2]> {
        let mut seats = BTreeMap::new();
        for (at, one) in matches.iter().enumerate() {
            for (host, trial) in one.pair.into_iter().zip(one.trials) {
                self.order(host, &Order::Start(trial));
                seats.insert((host, trial.side as usize), at);
            }
        }
        let mut outcomes: Vec<[Option<Outcome>; 2]> = vec![[None, None]; matches.len()];
        // When each match's members must have obeyed the order to stop.
        let mut stopping: Vec<Option<Instant>> = vec![None; matches.len()];
        while !seats.is_empty() {
            let (now, mut done) = (Instant::now(), Vec::new());
            for (&(host, side), &at) in &seats {
                if stopping[at].is_some_and(|limit| now >= limit) {
                    self.lose(host, "it did not answer, or could not kill a process");
                }
                let has_failed = outcomes[at].iter().flatten().any(Result::is_err);
                if let Some(cause) = &self.members[host].lost {
                    let fault =
                        Fault::new(Symptom::HostLost, format!("its rank was lost: {cause}"));
                    done.push((host, side, Err(fault)));
                } else if stopping[at].is_none() && (has_failed || now >= deadline) {
                    stopping[at] = Some(now + STOP_PATIENCE);
                    for host in matches[at].pair {
                        self.order(host, &Order::Stop);
                    }
                }
            }
            match self.next_note(now + Duration::from_millis(100)) {
                Some((host, Note::Share(side, addresses))) => {
                    if let Some(&at) = seats.get(&(host, side as usize)) {
                        let other = side.other();
                        self.order(
                            matches[at].pair[other as usize],
                            &Order::Share(other, addresses),
                        );
                    }
                }
                Some((host, Note::Done(side, outcome))) => {
                    done.push((host, side as usize, *outcome))
                }
                _ => {}
            }
            for (host, side, outcome) in done {
                if let Some(at) = seats.remove(&(host, side)) {
                    outcomes[at][side] = Some(outcome);
                }
            }
        }
        let filled = |one: Option<Outcome>| one.expect("each seat is removed with its outcome");
        outcomes.into_iter().map(|both| both.map(filled)).collect()
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        for host in 0..self.len() {
            self.order(host, &Order::Leave);
        }
        for arrival in &mut self.idle {
            _ = send_line(&mut arrival.output, &Order::Leave);
        }
    }
}
