//! An application over a world. It keeps a record of every operation for [`model`] to check.

mod messages;
mod model;
mod rma;
mod running;
mod taking_back;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use weft_rdm::reduce::{Datatype, Operator, Reduction};
use weft_rdm::wire::{Target, Targets};
use weft_rdm::*;
use weft_sim::device::Device;
use weft_sim::routes::Condition;
use weft_sim::{Block, MILLISECOND, World};
use weft_transport::{Buffers, Instant, Name, Part, RemoteAccess, Span};

use crate::seeds::{Case, Fault};

pub const LANE: usize = 48 << 10;
pub const QUEUE: RxQueue = RxQueue::tagged(0);
const DEADLINE: Duration = Duration::from_secs(120);
/// Outlasts a drain or an accepted connection whose other end has gone.
const IDLE_DEADLINE: Duration = Duration::from_secs(15);
const COUNTER_KEY: u64 = u64::MAX;

pub type Pair = (usize, usize);

#[derive(Clone, Copy)]
pub struct Style {
    pub level: CompletionLevel,
    pub inject: bool,
    pub more: bool,
    pub fence: bool,
    /// Carries remote completion data.
    pub data: bool,
    /// The buffer is given in two parts.
    pub split: bool,
}

pub const SENT: Style = Style {
    level: CompletionLevel::Inject,
    inject: false,
    more: false,
    fence: false,
    data: false,
    split: false,
};
pub const DELIVERED: Style = Style {
    level: CompletionLevel::Delivery,
    ..SENT
};
pub const INJECTED: Style = Style {
    level: CompletionLevel::Silent,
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
    /// If there is one, it has half of the buffers and regions.
    pub device: Option<Arc<Device>>,
    /// Any operation may fail. If this is still set at the end, what is left is not compared with the model.
    pub lenient: bool,
    fault: Option<(u64, Fault)>,
    pub living: BTreeSet<usize>,
    regions: BTreeMap<usize, Regions>,
    peers: BTreeMap<Pair, PeerId>,
    records: Vec<Record>,
    /// Operations that owe a completion.
    pending: BTreeSet<usize>,
    pub unposted: BTreeMap<Pair, VecDeque<usize>>,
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

fn place(device: &Option<Arc<Device>>, spans: &[Span<'static>]) -> Buffers {
    let part = |span: &Span<'static>| match device {
        Some(device) if device.one_in(2) => Part::Device(device.span(*span)),
        _ => Part::Host(*span),
    };
    spans
        .iter()
        .filter(|span| !span.is_empty())
        .map(part)
        .collect()
}

fn context(id: usize) -> OpContext {
    OpContext {
        context: id as u64,
        route: 0,
    }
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

    /// With an odd seed, a sink takes most completions.
    pub fn empty(case: &Case) -> Job {
        let mut world = World::new(case.seed, case.profile);
        if case.seed % 2 == 1 {
            world.use_sink(case.seed);
        }
        Job {
            world,
            steps: 0,
            device: None,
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
        let endpoint = self.world.add_endpoint(process, |config| {
            config.regions = regions.clone();
            adjust(config);
        });
        self.regions.insert(endpoint, regions);
        self.living.insert(endpoint);
        endpoint
    }

    /// Ends an endpoint. From then on operations with it may fail, and no others.
    pub fn kill(&mut self, endpoint: usize) {
        self.world.kill(endpoint);
        self.living.remove(&endpoint);
        self.pending
            .retain(|id| self.records[*id].pair.0 != endpoint);
        self.unposted.retain(|pair, _| pair.1 != endpoint);
    }

    fn survives(&self, (from, to): Pair) -> bool {
        self.living.contains(&from) && self.living.contains(&to)
    }

    pub fn restart(&mut self, endpoint: usize) -> usize {
        self.kill(endpoint);
        let successor = self.world.restart(endpoint, |_| {});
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

    /// Makes `from` know `to` only by its socket address.
    pub fn use_address(&mut self, (from, to): Pair) {
        let name = Name::unresolved(self.world.name(to).place());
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
        if style.level == CompletionLevel::Silent {
            self.unflushed.insert(pair);
        } else {
            self.pending.insert(id);
        }
        (
            id,
            place(&self.device, &[whole.slice(0, cut), whole.skip(cut)]),
        )
    }

    fn options(&self, id: usize) -> TxOptions {
        let style = self.records[id].style;
        let mut options = TxOptions::new(context(id), style.level, QUEUE);
        options.data = style.data.then_some(id as u64);
        options.flags.set(TxFlags::INJECT, style.inject);
        options.flags.set(TxFlags::MORE, style.more);
        options.flags.set(TxFlags::FENCE, style.fence);
        options
    }

    fn after_post(&mut self, id: usize, outcome: Result<(), Error>) {
        assert_eq!(outcome, Ok(()));
        if self.records[id].style.inject {
            self.scribble(id);
        }
        self.harvest(self.records[id].pair.0);
    }

    /// Reuses a buffer, as an application may once it is told so.
    fn scribble(&self, id: usize) {
        let memory = span(&self.records[id].block);
        memory.fill(vec![0xee; memory.len()][..].into());
    }
}
