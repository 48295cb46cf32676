//! Asks this host's running processes for their reports.
//!
//! Root asks every user's, and anyone can listen under a name like weft's. So an answer is untrusted: the kernel says
//! whose it is, its size and its time are bounded, and a bad one costs only itself.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use weft_os::Credentials;
use weft_rdm::stats::{FORMAT, LIVE_PREFIX, PeerLine, Report};
use weft_transport::Link;

use crate::reports;
use crate::text::printable;

const PATIENCE: Duration = Duration::from_secs(2);
/// Sockets that are open at once, well within the usual limit on descriptors.
const BATCH: usize = 256;
/// How many batches may wait in vain for one user's processes.
const STALLS: usize = 3;
/// The limits for each other user: on one answer, on the memory that all of theirs take, and on their endpoints.
const LONGEST_ANSWER: usize = 16 << 20;
const MOST_MEMORY: usize = 512 << 20;
const MOST_ENDPOINTS: usize = 16384;
/// No name is longer, and no counter gets that far.
const LONGEST_NAME: usize = 256;
const LARGEST_COUNT: u64 = 1 << 56;

#[derive(Default)]
pub struct Snapshot {
    pub reports: Vec<Report>,
    /// Processes that did not answer in time, as a stopped one does not.
    pub silent: BTreeSet<i32>,
    /// How many more have been silent for so long that their sockets take no more questions. Their ids are unknown.
    pub clogged: usize,
    /// Processes whose answers were left out, each with the reason.
    pub refused: BTreeMap<i32, String>,
}

impl Snapshot {
    /// A line for each process that is missing from the reports.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let silent = |pid| format!("process {pid} does not answer; is it stopped?");
        let refused = |(pid, cause): (_, &String)| {
            let cause: String = cause.chars().take(LONGEST_NAME).collect();
            format!("leaving out process {pid}: {}", printable(&cause))
        };
        let refused = self.refused.iter().map(refused);
        let clogged = (self.clogged > 0).then(|| {
            let count = self.clogged;
            format!("the sockets of {count} processes are full; have they long been stopped?")
        });
        self.silent.iter().map(silent).chain(clogged).chain(refused)
    }
}

/// What one user's answers have cost so far.
#[derive(Default)]
struct Cost {
    memory: usize,
    endpoints: usize,
    stalls: usize,
}

struct Question {
    socket: UnixStream,
    peer: Credentials,
    answer: Vec<u8>,
}

impl Question {
    /// Passes over sockets that have gone, and those of other users unless this is root.
    fn ask(name: &str, clogged: &mut usize) -> Option<Question> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        let address = SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?;
        let outcome = rustix::net::connect(&socket, &address);
        *clogged += usize::from(outcome == Err(rustix::io::Errno::AGAIN));
        outcome.ok()?;
        let peer = Credentials::of_peer(&socket);
        (peer.is_own_user() || rustix::process::geteuid().is_root()).then(|| Question {
            socket: socket.into(),
            peer,
            answer: Vec::new(),
        })
    }

    /// Takes some of what has arrived, and returns whether the answer has ended.
    fn read(&mut self, cost: &mut Cost) -> Result<bool> {
        const TURN: u64 = 1 << 18;
        let before = self.answer.len();
        let outcome = (&self.socket).take(TURN).read_to_end(&mut self.answer);
        cost.memory += self.answer.len() - before;
        ensure!(
            self.peer.is_own_user() || self.answer.len() <= LONGEST_ANSWER,
            "its answer is over {} MiB",
            LONGEST_ANSWER >> 20
        );
        self.check_cost(cost)?;
        match outcome {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => Ok((other? as u64) < TURN),
        }
    }

    fn check_cost(&self, cost: &Cost) -> Result<()> {
        ensure!(
            self.peer.is_own_user()
                || cost.memory <= MOST_MEMORY && cost.endpoints <= MOST_ENDPOINTS,
            "user {} has more to report than {MOST_ENDPOINTS} endpoints or {} MiB",
            self.peer.uid,
            MOST_MEMORY >> 20
        );
        Ok(())
    }

    fn reports(&self, cost: &mut Cost) -> Result<Vec<Report>> {
        let mut reports = Vec::new();
        for report in serde_json::Deserializer::from_slice(&self.answer).into_iter() {
            let mut report: Report = report.context("its answer is not a whole report")?;
            cost.endpoints += 1;
            cost.memory += report.peers.capacity() * size_of::<PeerLine>();
            self.check_cost(cost)?;
            check(&report)?;
            report.uid = Some(self.peer.uid);
            // In a container, the process knows itself by another number than this host does.
            if self.peer.pid > 0 {
                report.pid = self.peer.pid as u32;
            }
            let is_known = |name: &String| Link::ALL.iter().any(|link| link.label() == name);
            report.links.retain(|name, _| is_known(name));
            reports.push(report);
        }
        Ok(reports)
    }
}

fn check(report: &Report) -> Result<()> {
    ensure!(
        report.weft_stats == FORMAT,
        "its report is in format {}, but this weft reads format {FORMAT}",
        report.weft_stats
    );
    let names = [&report.name, &report.program, &report.host];
    let mut names = names.into_iter().chain(&report.job);
    ensure!(
        names.all(|name| name.len() <= LONGEST_NAME),
        "its report has a name of over {LONGEST_NAME} bytes"
    );
    let traffic = report.links.values().flat_map(|traffic| traffic.fields());
    let counts = traffic
        .chain(report.events.fields())
        .map(|(_, count)| count);
    ensure!(
        counts.fold(report.registrations, u64::max) <= LARGEST_COUNT,
        "its report has an impossible count"
    );
    Ok(())
}

#[derive(Default)]
struct Survey {
    snapshot: Snapshot,
    costs: BTreeMap<u32, Cost>,
}

impl Survey {
    /// Returns whether the question is still open.
    fn hear(&mut self, question: &mut Question) -> bool {
        let cost = self.costs.entry(question.peer.uid).or_default();
        let outcome = match question.read(cost) {
            Ok(false) => return true,
            Ok(true) => question.reports(cost),
            Err(error) => Err(error),
        };
        let Snapshot {
            reports, refused, ..
        } = &mut self.snapshot;
        match outcome {
            Ok(found) => reports.extend(found),
            Err(error) => _ = refused.insert(question.peer.pid, format!("{error:#}")),
        }
        false
    }

    fn is_given_up(&self, question: &Question) -> bool {
        let cost = self.costs.get(&question.peer.uid);
        !question.peer.is_own_user() && cost.is_some_and(|cost| cost.stalls >= STALLS)
    }

    /// Reads all the answers side by side, so that a slow one uses up nobody else's time.
    fn ask(&mut self, names: &[&str]) -> Result<()> {
        let clogged = &mut self.snapshot.clogged;
        let mut open = Vec::from_iter(names.iter().filter_map(|name| Question::ask(name, clogged)));
        let deadline = Instant::now() + PATIENCE;
        loop {
            // The last round begins after the deadline, however long the one before it took.
            let left = deadline.saturating_duration_since(Instant::now());
            open.retain_mut(|question| self.hear(question));
            if left.is_zero() || open.iter().all(|question| self.is_given_up(question)) {
                break;
            }
            let sockets = open.iter().map(|question| &question.socket);
            let mut sockets = Vec::from_iter(sockets.map(|one| PollFd::new(one, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut sockets, left.try_into().ok().as_ref()))?;
        }
        for uid in BTreeSet::from_iter(open.iter().map(|question| question.peer.uid)) {
            self.costs.entry(uid).or_default().stalls += 1;
        }
        let silent = open.iter().map(|question| question.peer.pid);
        Ok(self.snapshot.silent.extend(silent))
    }
}

pub fn snapshot() -> Result<Snapshot> {
    let sockets =
        std::fs::read("/proc/net/unix").context("cannot list running jobs in /proc/net/unix")?;
    let sockets = String::from_utf8_lossy(&sockets);
    let names = sockets
        .lines()
        .filter_map(|line| line.split_whitespace().nth(7)?.strip_prefix('@'));
    let names = Vec::from_iter(
        names
            .filter(|name| name.starts_with(LIVE_PREFIX))
            .collect::<BTreeSet<_>>(),
    );
    let mut survey = Survey::default();
    for batch in names.chunks(BATCH) {
        survey.ask(batch)?;
    }
    let mut snapshot = survey.snapshot;
    snapshot.reports = reports::in_order(snapshot.reports);
    Ok(snapshot)
}
