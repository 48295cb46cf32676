//! Replays a trace of messages through real engines, to learn what a cap would cost.
//!
//! The network is instant, and each message arrives before the next is sent. Every message is a rendezvous of
//! its true size with a receive with no room, so the cache sees the size and no payload moves.

use std::time::Duration;

use hashbrown::HashMap;
use weft_rdm::{CompletionLevel, Filter, OpContext, PeerId, Policy, RxQueue, TxOptions};
use weft_transport::{Buffers, Link};

use crate::block::Block;
use crate::profile::Profile;
use crate::world::World;

/// The virtual time in which each endpoint sends one message, on average.
const PACE: Duration = Duration::from_micros(100);
/// Every message is made of copies of one block that is never touched.
const BLOCK: u64 = 64 << 20;
/// The cache takes a longer message for one of this size.
const LONGEST: u64 = 16 << 30;
const PATIENCE: Duration = Duration::from_secs(60);
/// How many messages pass between reports of progress.
const STRIDE: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub max_conns: usize,
    pub policy: Policy,
    pub datagrams: bool,
}

/// What joins two endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// It takes no slot, so its messages are only counted.
    SharedMemory,
    /// Connections, and datagrams if the options have them.
    Any,
    ConnectionsOnly,
}

/// `from` and `to` are endpoint numbers.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: u32,
    pub to: u32,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize)]
pub struct Outcome {
    pub messages: u64,
    pub bytes: u64,
    /// Pairs of different endpoints with a message in either direction, except those on shared memory.
    pub pairs: u64,
    /// Each connection counts once.
    pub connections_opened: u64,
    pub evictions: u64,
    /// The most connections that one process had at once, the reserve included.
    pub peak_conns: u64,
    /// From 0 to 1.
    pub datagram_message_share: f64,
    pub datagram_byte_share: f64,
}

/// As [`run_over`], with every pair on [`Path::Any`].
pub fn run(
    process_of: &[u32],
    messages: &[Message],
    options: Options,
    progress: impl FnMut(usize),
) -> Result<Outcome, String> {
    run_over(process_of, messages, options, |_| Path::Any, progress)
}

/// Endpoint `i` belongs to process `process_of[i]`, whose endpoints share one cap. `path_of` must give the same for
/// all messages of a pair. `progress` is told from time to time how many messages have arrived.
pub fn run_over(
    process_of: &[u32],
    messages: &[Message],
    options: Options,
    path_of: impl Fn(&Message) -> Path,
    mut progress: impl FnMut(usize),
) -> Result<Outcome, String> {
    if options.max_conns == 0 {
        return Err("the cap must be at least 1".into());
    }
    let zeros = Block::zeroed(BLOCK as usize);
    let mut world = build(process_of, options);
    // Each pair's records of each other, the lower endpoint's first.
    let mut pairs: HashMap<(u32, u32), [PeerId; 2]> = HashMap::new();
    let (mut bytes, mut datagram_bytes, mut datagram_messages) = (0u128, 0u128, 0u64);
    for (index, message) in messages.iter().enumerate() {
        let Message { from, to, .. } = *message;
        if from.max(to) as usize >= process_of.len() {
            return Err(format!(
                "message {} names endpoint {}, which does not exist",
                index + 1,
                from.max(to)
            ));
        }
        bytes += u128::from(message.bytes);
        let path = path_of(message);
        if from != to && path != Path::SharedMemory {
            // Only one pair has traffic at a time, so the whole network can take on its path.
            let datagram = Profile::ROCE
                .datagram
                .filter(|_| options.datagrams && path == Path::Any);
            world.adjust(|profile| profile.datagram = datagram);
            let (low, high) = (from.min(to), from.max(to));
            let records = pairs.entry((low, high)).or_insert_with(|| {
                [(low, high), (high, low)].map(|(endpoint, other)| {
                    let name = world.name(other as usize);
                    world.call(endpoint as usize, |engine| engine.hold(&name, other))
                })
            });
            let len = message.bytes.min(LONGEST);
            // SAFETY: the block is declared before the world, so it outlives every engine.
            let block = unsafe { zeros.span() };
            let spans = (0..len)
                .step_by(BLOCK as usize)
                .map(|at| block.slice(0, BLOCK.min(len - at) as usize));
            let carried = carry(
                &mut world,
                from as usize,
                to as usize,
                records[usize::from(from > to)],
                spans.collect(),
            );
            if carried.map_err(|fault| format!("message {} did not arrive: {fault}", index + 1))?
                == Link::Datagram
            {
                datagram_messages += 1;
                datagram_bytes += u128::from(message.bytes);
            }
            world.run_for(PACE / process_of.len() as u32);
        }
        if (index + 1) % STRIDE == 0 {
            progress(index + 1);
        }
    }
    progress(messages.len());
    let events = world.events();
    Ok(Outcome {
        messages: messages.len() as u64,
        bytes: bytes.try_into().unwrap_or(u64::MAX),
        pairs: pairs.len() as u64,
        connections_opened: events.connections_opened,
        evictions: events.connections_evicted,
        peak_conns: world.peak_connections() as u64,
        datagram_message_share: datagram_messages as f64 / messages.len().max(1) as f64,
        datagram_byte_share: datagram_bytes as f64 / bytes.max(1) as f64,
    })
}

fn build(process_of: &[u32], options: Options) -> World {
    let mut world = World::new(
        1,
        Profile {
            latency: Duration::ZERO,
            jitter: Duration::ZERO,
            control_latency: Duration::ZERO,
            ..Profile::ROCE.compact()
        },
    );
    world.skip_audits();
    let (mut processes, cap) = (HashMap::new(), options.max_conns.min(u32::MAX as usize));
    for process in process_of {
        let process = *processes
            .entry(*process)
            .or_insert_with(|| world.add_process(cap));
        world.add_endpoint(process, |config| config.policy = options.policy);
    }
    world
}

/// Sends one message, waits until it is matched, and returns what carried it.
fn carry(
    world: &mut World,
    from: usize,
    to: usize,
    peer: PeerId,
    buffers: Buffers,
) -> Result<Link, String> {
    let (queue, op) = (RxQueue::untagged(0), OpContext::default());
    let by_datagram =
        |world: &World| world.engine(from).stats().links[Link::Datagram as usize].messages_sent;
    let (before, limit) = (by_datagram(world), world.now() + PATIENCE);
    world.receive(to, queue, Filter::ALL, Buffers::EMPTY, op);
    let options = TxOptions::new(op, CompletionLevel::Match, queue);
    let sent = world.send(from, peer, options, 0, buffers);
    sent.map_err(|error| error.to_string())?;
    while world.engine(from).completions().is_empty() {
        world.step(limit).ok_or("the engines made no progress")?;
    }
    world.call(to, |engine| engine.completions_mut().clear());
    match world
        .call(from, |engine| engine.completions_mut().pop_front())
        .and_then(|completion| completion.error)
    {
        Some(error) => Err(error.to_string()),
        None => Ok(if by_datagram(world) > before {
            Link::Datagram
        } else {
            Link::Verbs
        }),
    }
}
