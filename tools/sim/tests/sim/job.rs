//! An application over a world. It keeps a record of every operation for [`model`] to check.

mod model;
mod taking_back;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use weft_rdm::atomic::{Op, Operation, Type};
use weft_rdm::wire::{Target, Targets};
use weft_rdm::*;
use weft_sim::routes::Condition;
use weft_sim::{Block, World};

use crate::seeds::{Case, Fault};

pub const LANE: usize = 48 << 10;
pub const QUEUE: Queue = Queue::new(0, true);
const DEADLINE: Time = 120 * SECOND;
/// Outlasts a drain or an accepted connection whose other end has gone.
const IDLE_DEADLINE: Time = 15 * SECOND;
const COUNTER_KEY: u64 = u64::MAX;

pub type Pair = (usize, usize);

#[derive(Clone, Copy)]
pub struct Style {
    pub level: Level,
    pub inject: bool,
    pub more: bool,
    pub fence: bool,
    /// Carries remote completion data.
    pub data: bool,
    /// The buffer is given in two parts.
    pub split: bool,
}

pub const SENT: Style = Style {
    level: Level::Sent,
    inject: false,
    more: false,
    fence: false,
    data: false,
    split: false,
};
pub const DELIVERED: Style = Style {
    level: Level::Delivered,
    ..SENT
};
pub const INJECTED: Style = Style {
    level: Level::Silent,
    inject: true,
    ..SENT
};

enum Check {
    Send,
    Receive { message: usize },
    Write { at: usize },
    Read,
    Add { fetch: bool },
}

/// What the application has done to an operation since it was posted.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Ordinary,
    MayBeCancelled,
    /// Its buffer was taken back: before a message had matched it, or while it was under way.
    Unposted,
    Abandoned,
}

struct Record {
    /// The endpoint that posted it, and its peer.
    pair: Pair,
    style: Style,
    check: Check,
    block: Block,
    /// What it sends, or must get.
    bytes: Vec<u8>,
    outcome: Option<Option<Error>>,
    noticed: bool,
    fate: Fate,
}

struct Lane {
    block: Block,
    model: Vec<u8>,
    /// The operations since the last fence.
    accesses: Vec<(usize, Range<usize>)>,
}

struct Counter {
    block: Block,
    added: u64,
    fetched: BTreeSet<u64>,
}

pub struct Job {
    /// Dropped first, so that no engine outlives the blocks below.
    pub world: World,
    pub steps: u64,
    /// Any operation may fail. If this is still set at the end, what is left is not compared with the model.
    pub lenient: bool,
    fault: Option<(u64, Fault)>,
    pub living: BTreeSet<usize>,
    regions: BTreeMap<usize, Regions>,
    peers: BTreeMap<Pair, PeerId>,
    records: Vec<Record>,
    /// Operations that owe a completion.
    pending: BTreeSet<usize>,
    unposted: BTreeMap<Pair, VecDeque<usize>>,
    unflushed: BTreeSet<Pair>,
    /// The last receive of a short message that has completed.
    latest_eager: BTreeMap<Pair, usize>,
    lanes: BTreeMap<Pair, Lane>,
    counters: BTreeMap<usize, Counter>,
}

fn span(block: &Block) -> Span<'static> {
    // SAFETY: a job keeps all its blocks until its world is gone.
    unsafe { block.span() }
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

impl Job {
    /// Processes with one endpoint each.
    pub fn new(case: &Case, count: usize, cap: usize) -> Job {
        let mut job = Job::empty(case);
        for _ in 0..count {
            let process = job.world.add_process(cap);
            job.add(process, |_| {});
        }
        job
    }

    /// With an odd seed, the job takes the fast path wherever the provider would.
    pub fn empty(case: &Case) -> Job {
        let mut world = World::new(case.seed, case.profile);
        if case.seed % 2 == 1 {
            world.take_fast_path(case.seed);
        }
        Job {
            world,
            steps: 0,
            lenient: false,
            fault: case.fault,
            living: BTreeSet::new(),
            regions: BTreeMap::new(),
            peers: BTreeMap::new(),
            records: Vec::new(),
            pending: BTreeSet::new(),
            unposted: BTreeMap::new(),
            unflushed: BTreeSet::new(),
            latest_eager: BTreeMap::new(),
            lanes: BTreeMap::new(),
            counters: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, process: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        let regions = Regions::default();
        let node = self.world.add_endpoint(process, |config| {
            config.regions = regions.clone();
            adjust(config);
        });
        self.regions.insert(node, regions);
        self.living.insert(node);
        node
    }

    /// Ends an endpoint. From then on operations with it may fail, and no others.
    pub fn kill(&mut self, node: usize) {
        self.world.kill(node);
        self.living.remove(&node);
        self.pending.retain(|id| self.records[*id].pair.0 != node);
        self.unposted.retain(|pair, _| pair.1 != node);
    }

    fn survives(&self, (from, to): Pair) -> bool {
        self.living.contains(&from) && self.living.contains(&to)
    }

    pub fn restart(&mut self, node: usize) -> usize {
        self.kill(node);
        let successor = self.world.restart(node, |_| {});
        self.living.insert(successor);
        successor
    }

    pub fn peer(&mut self, (from, to): Pair) -> PeerId {
        let name = self.world.name(to);
        *self.peers.entry((from, to)).or_insert_with(|| {
            self.world
                .call(from, |engine| engine.hold(&name, to as u32))
        })
    }

    /// Makes `from` know `to` only by its place.
    pub fn use_bare_name(&mut self, (from, to): Pair) {
        let name = Name::bare(self.world.name(to).place());
        self.peers.insert(
            (from, to),
            self.world
                .call(from, |engine| engine.hold(&name, to as u32)),
        );
    }

    pub fn is_connected(&mut self, pair: Pair) -> bool {
        let peer = self.peer(pair);
        self.world.engine(pair.0).is_connected(peer)
    }

    /// `None` until the operation has completed, and then its error.
    pub fn outcome(&self, id: usize) -> Option<Option<Error>> {
        self.records[id].outcome
    }

    fn record(
        &mut self,
        pair: Pair,
        style: Style,
        check: Check,
        buffer: Vec<u8>,
        bytes: Vec<u8>,
    ) -> (usize, Buffers) {
        let (id, block) = (self.records.len(), Block::from(buffer));
        let whole = span(&block);
        let cut = if style.split { whole.len() / 3 } else { 0 };
        self.records.push(Record {
            pair,
            style,
            check,
            block,
            bytes,
            outcome: None,
            noticed: false,
            fate: Fate::Ordinary,
        });
        if style.level == Level::Silent {
            self.unflushed.insert(pair);
        } else {
            self.pending.insert(id);
        }
        (
            id,
            [whole.slice(0, cut), whole.skip(cut)].into_iter().collect(),
        )
    }

    fn submit(&mut self, id: usize, action: Action, buffers: Buffers) {
        let Record {
            pair,
            style:
                Style {
                    level,
                    inject,
                    more,
                    fence,
                    data,
                    ..
                },
            ..
        } = self.records[id];
        let (peer, token) = (
            self.peer(pair),
            Token {
                context: id as u64,
                label: 0,
            },
        );
        let common = Common {
            token,
            level,
            queue: QUEUE,
            data: data.then_some(id as u64),
            inject,
            more,
            fence,
        };
        let whole = span(&self.records[id].block);
        let posted = match action {
            // A long inject is refused while the ring is full. In two parts it is queued.
            Action::Send { tag } => {
                self.world
                    .send(pair.0, peer, common, tag, buffers)
                    .or_else(|_| {
                        self.world.send(
                            pair.0,
                            peer,
                            common,
                            tag,
                            [whole.slice(0, 1), whole.skip(1)].into_iter().collect(),
                        )
                    })
            }
            action => self.world.call(pair.0, |engine| {
                engine.access(peer, common, action, buffers)
            }),
        };
        assert_eq!(posted, Ok(()));
        if inject {
            self.scribble(id);
        }
        self.harvest(pair.0);
    }

    /// Reuses a buffer, as an application may once it is told so.
    fn scribble(&self, id: usize) {
        let memory = span(&self.records[id].block);
        memory.fill(vec![0xee; memory.len()][..].into());
    }

    /// Sends a message whose receive is not posted yet.
    pub fn send(&mut self, pair: Pair, len: usize, style: Style) -> usize {
        let bytes = pattern(self.records.len(), len);
        let (id, buffers) = self.record(pair, style, Check::Send, bytes.clone(), bytes);
        if self.living.contains(&pair.1) {
            self.unposted.entry(pair).or_default().push_back(id);
        }
        self.submit(id, Action::Send { tag: pair.0 as u64 }, buffers);
        id
    }

    /// Posts the receives for what has been sent, and returns the last.
    pub fn receive(&mut self, (from, to): Pair) -> Option<usize> {
        let messages = self.unposted.remove(&(from, to))?;
        messages
            .into_iter()
            .map(|message| self.post_receive((from, to), message, from as u64))
            .reduce(|_, last| last)
    }

    fn post_receive(&mut self, (from, to): Pair, message: usize, tag: u64) -> usize {
        let (bytes, split) = (self.records[message].bytes.clone(), message % 5 == 4);
        let buffer = vec![0; bytes.len()];
        let (id, buffers) = self.record(
            (to, from),
            Style { split, ..SENT },
            Check::Receive { message },
            buffer,
            bytes,
        );
        let filter = Filter {
            tag,
            ignore: 0,
            source: self.peer((to, from)),
        };
        let token = Token {
            context: id as u64,
            label: 0,
        };
        if self.records[message].fate != Fate::Ordinary {
            self.records[id].fate = Fate::MayBeCancelled;
        }
        self.world.receive(to, QUEUE, filter, buffers, token);
        self.harvest(to);
        id
    }

    /// Posts a receive for a message that `from` never sends.
    pub fn receive_in_vain(&mut self, (from, to): Pair) -> usize {
        let (id, buffers) = self.record(
            (to, from),
            SENT,
            Check::Receive {
                message: usize::MAX,
            },
            vec![],
            vec![],
        );
        let filter = Filter {
            tag: u64::MAX,
            ignore: 0,
            source: self.peer((to, from)),
        };
        self.world.receive(
            to,
            QUEUE,
            filter,
            buffers,
            Token {
                context: id as u64,
                label: 0,
            },
        );
        id
    }

    /// Sends a message and posts its receive.
    pub fn message(&mut self, pair: Pair, len: usize, style: Style) -> usize {
        let id = self.send(pair, len, style);
        self.receive(pair);
        id
    }

    /// Notes an access to a lane, and fences it if an unfinished one overlaps.
    fn access(
        &mut self,
        pair: Pair,
        range: &Range<usize>,
        style: &mut Style,
    ) -> (&mut Lane, Targets) {
        let lane = self.lanes.entry(pair).or_insert_with(|| {
            let block = Block::zeroed(LANE);
            self.regions[&pair.1].insert(pair.0 as u64, Region::new(span(&block), 0, Access::BOTH));
            Lane {
                block,
                model: vec![0; LANE],
                accesses: Vec::new(),
            }
        });
        lane.accesses
            .retain(|(id, _)| self.records[*id].outcome.is_none());
        style.fence |= lane
            .accesses
            .iter()
            .any(|(_, other)| other.start < range.end && range.start < other.end);
        if style.fence {
            lane.accesses.clear();
        }
        lane.accesses.push((self.records.len(), range.clone()));
        (
            lane,
            Targets::one(Target {
                addr: range.start as u64,
                len: range.len() as u64,
                key: pair.0 as u64,
            }),
        )
    }

    pub fn write(&mut self, pair: Pair, range: Range<usize>, mut style: Style) -> usize {
        let bytes = pattern(self.records.len(), range.len());
        let (lane, targets) = self.access(pair, &range, &mut style);
        lane.model[range.clone()].copy_from_slice(&bytes);
        let (id, buffers) = self.record(
            pair,
            style,
            Check::Write { at: range.start },
            bytes.clone(),
            bytes,
        );
        self.submit(id, Action::Write { targets }, buffers);
        id
    }

    pub fn read(&mut self, pair: Pair, range: Range<usize>, mut style: Style) -> usize {
        let (lane, targets) = self.access(pair, &range, &mut style);
        let bytes = lane.model[range].to_vec();
        let (id, buffers) = self.record(pair, style, Check::Read, vec![0xdd; bytes.len()], bytes);
        self.submit(id, Action::Read { targets }, buffers);
        id
    }

    /// Writes to memory that may not exist.
    pub fn write_astray(&mut self, pair: Pair, target: Target) -> usize {
        let (id, buffers) = self.record(
            pair,
            SENT,
            Check::Send,
            vec![1; target.len as usize],
            vec![],
        );
        self.submit(
            id,
            Action::Write {
                targets: Targets::one(target),
            },
            buffers,
        );
        id
    }

    /// Closes the region that holds a lane. What is in it must stay as it is.
    pub fn close_lane(&mut self, (from, to): Pair) {
        self.regions[&to].remove(from as u64);
        self.world.call(to, |engine| engine.revoke(from as u64));
    }

    /// Adds 1 to the target's counter.
    pub fn add_one(&mut self, pair: Pair, fetch: bool, style: Style) -> usize {
        let counter = self.counters.entry(pair.1).or_insert_with(|| {
            let block = Block::zeroed(8);
            self.regions[&pair.1].insert(COUNTER_KEY, Region::new(span(&block), 0, Access::BOTH));
            Counter {
                block,
                added: 0,
                fetched: BTreeSet::new(),
            }
        });
        counter.added += 1;
        let style = Style {
            inject: false,
            data: false,
            split: false,
            ..style
        };
        let (id, result) = self.record(pair, style, Check::Add { fetch }, vec![0xdd; 8], vec![]);
        let targets = Targets::one(Target {
            addr: 0,
            len: 8,
            key: COUNTER_KEY,
        });
        let operation = Operation::new(Op::Sum, Type::U64).unwrap();
        let action = Action::Atomic {
            targets,
            operation,
            result: fetch.then_some(result),
        };
        self.submit(id, action, 1u64.to_ne_bytes().to_vec().into());
        id
    }

    /// Runs one endpoint, with the case's fault if this is its step. Returns false if none was due by `limit`.
    pub fn step(&mut self, limit: Time) -> bool {
        let fault = self
            .fault
            .take_if(|(step, _)| *step == self.steps)
            .map(|(_, fault)| fault);
        let mut before = None;
        match fault {
            Some(Fault::Break) => self
                .living
                .iter()
                .for_each(|node| self.world.break_connections(*node)),
            Some(Fault::Silence(route)) => {
                for node in &self.living {
                    self.world.set_route(*node, route, Condition::Silent);
                    self.world.cut_route(*node, route);
                }
            }
            Some(fault) => self.world.adjust(|profile| {
                before = Some(*profile);
                *match fault {
                    Fault::Lose => &mut profile.loss,
                    Fault::Repeat => &mut profile.duplication,
                    _ => &mut profile.reordering,
                } = 1.0;
            }),
            None => {}
        }
        let node = self.world.step(limit);
        before
            .into_iter()
            .for_each(|before| self.world.adjust(|profile| *profile = before));
        self.steps += u64::from(node.is_some());
        node.map(|node| self.harvest(node)).is_some()
    }

    pub fn run_for(&mut self, time: Time) {
        let limit = self.world.now() + time;
        while self.step(limit) {}
    }

    pub fn run_until(&mut self, time: Time, mut done: impl FnMut(&mut Job) -> bool) {
        let limit = self.world.now() + time;
        while !done(self) {
            assert!(
                self.step(limit),
                "past the deadline, with {}",
                self.describe()
            );
        }
    }

    fn describe(&self) -> String {
        let mut text = format!(
            "operations {:?} pending",
            self.pending.iter().take(20).collect::<Vec<_>>()
        );
        for node in self.living.iter().take(8) {
            for peer in self
                .world
                .engine(*node)
                .report()
                .peers
                .iter()
                .filter(|peer| !peer.waiting.is_empty())
                .take(8)
            {
                text += &format!(
                    "\n  {node} to {} [{}]: {}",
                    peer.name, peer.link, peer.waiting
                );
            }
        }
        text
    }

    /// Runs until the operation has completed, and returns its error.
    pub fn wait(&mut self, id: usize, time: Time) -> Option<Error> {
        self.run_until(time, |job| job.outcome(id).is_some());
        self.outcome(id).flatten()
    }

    /// Posts the missing receives, and runs until every operation has completed.
    pub fn settle(&mut self) {
        while let Some(pair) = self.unposted.keys().next().copied() {
            self.receive(pair);
        }
        self.run_until(DEADLINE, |job| job.pending.is_empty());
    }

    /// Settles, waits until every peer is idle, and compares what is left with the model.
    pub fn finish(&mut self) {
        for pair in std::mem::take(&mut self.unflushed) {
            if !self.lenient && self.survives(pair) {
                self.send(
                    pair,
                    0,
                    Style {
                        fence: true,
                        ..DELIVERED
                    },
                );
            }
        }
        self.settle();
        // A duplicate may still be on its way.
        self.run_for(30 * MILLISECOND);
        self.wait_until_idle();
        if !self.lenient {
            self.check_remains();
        }
    }

    /// Runs until no living endpoint has a peer with anything in flight.
    pub fn wait_until_idle(&mut self) {
        let start = self.world.now();
        while let Some(busy) = self.busy_peer() {
            let waited = self.world.now() - start;
            assert!(waited < IDLE_DEADLINE, "{busy}, with {}", self.describe());
            self.run_for(waited.clamp(10 * MILLISECOND, 700 * MILLISECOND));
        }
    }

    fn busy_peer(&self) -> Option<String> {
        self.living.iter().find_map(|node| {
            let (name, reason) = self.world.engine(*node).busy_peers().next()?;
            Some(format!(
                "endpoint {node}'s peer {name} is not idle: it has {reason}"
            ))
        })
    }
}
