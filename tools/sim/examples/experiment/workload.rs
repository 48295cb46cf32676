//! The synthetic job. Each endpoint visits peers in turn, and waits for each message to be delivered.

use std::time::Duration;

use fastrand::Rng;
use weft_rdm::stats::Events;
use weft_rdm::{CompletionLevel, Filter, OpContext, PeerId, Policy, RxQueue, TxOptions};
use weft_sim::{MICROSECOND, Profile, SECOND, World};
use weft_transport::Buffers;

pub const CAPS: [usize; 3] = [128, 32, 4];
const PEERS: usize = 100;
const VISITS: usize = 200;
const MESSAGES_PER_VISIT: usize = 5;
const MESSAGES: usize = VISITS * MESSAGES_PER_VISIT;
/// How many peers own the data that the current tasks need.
const NEIGHBOURHOOD: usize = 24;
const CLIQUE: usize = 24;
const QUEUE: RxQueue = RxQueue::untagged(0);

#[derive(Clone, Copy)]
pub enum Pattern {
    /// Each task goes to a random peer of a neighbourhood, which moves once around all the peers.
    Tasks,
    /// Three visits in four cycle through a clique, and the fourth goes to any outsider. The clique changes halfway.
    Cliques,
}

impl Pattern {
    pub const ALL: [Pattern; 2] = [Pattern::Tasks, Pattern::Cliques];

    pub fn label(self) -> &'static str {
        ["tasks", "cliques"][self as usize]
    }

    /// Which of its peers an endpoint visits.
    fn peer(self, visit: usize, rng: &mut Rng) -> usize {
        match self {
            Pattern::Tasks => (visit * PEERS / VISITS + rng.usize(..NEIGHBOURHOOD)) % PEERS,
            Pattern::Cliques if visit % 4 == 3 => 2 * CLIQUE + rng.usize(..PEERS - 2 * CLIQUE),
            Pattern::Cliques => visit / (VISITS / 2) * CLIQUE + (visit - visit / 4) % CLIQUE,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub pattern: Pattern,
    pub cap: usize,
    pub policy: Policy,
    pub overlap: bool,
}

struct Rank {
    rng: Rng,
    sent: usize,
    peer: PeerId,
}

/// Returns the sum of all counters, the virtual time taken, and the most connections that a process had.
pub fn run(endpoints: usize, setup: Setup) -> Result<(Events, Duration, usize), String> {
    let profile = Profile {
        jitter: 20 * MICROSECOND,
        control_latency: 250 * MICROSECOND,
        overlap: setup.overlap,
        ..Profile::IWARP.compact()
    };
    let mut world = World::new(1, profile);
    world.skip_audits();
    // An endpoint's peers are its number XOR each of these, so being peers is mutual.
    let mut masks: Vec<usize> = (1..endpoints).collect();
    Rng::with_seed(1).shuffle(&mut masks);
    let mut ranks = Vec::new();
    for endpoint in 0..endpoints {
        let process = world.add_process(setup.cap);
        world.add_endpoint(process, |config| config.policy = setup.policy);
        world.receive(
            endpoint,
            QUEUE,
            Filter::ALL,
            Buffers::EMPTY,
            OpContext::default(),
        );
        ranks.push(Rank {
            rng: Rng::with_seed(endpoint as u64),
            sent: 0,
            peer: PeerId::ANY,
        });
    }
    let mut send_next = |world: &mut World, endpoint: usize| {
        let rank = &mut ranks[endpoint];
        if rank.sent == MESSAGES {
            return Ok(());
        }
        if rank.sent.is_multiple_of(MESSAGES_PER_VISIT) {
            let to = endpoint
                ^ masks[setup
                    .pattern
                    .peer(rank.sent / MESSAGES_PER_VISIT, &mut rank.rng)];
            let name = world.name(to);
            rank.peer = world.call(endpoint, |engine| engine.hold(&name, to as u32));
        }
        rank.sent += 1;
        let options = TxOptions::new(OpContext::default(), CompletionLevel::Delivery, QUEUE);
        world
            .send(endpoint, rank.peer, options, 0, Buffers::EMPTY)
            .map_err(|error| error.to_string())
    };

    let (start, mut delivered, mut received) = (world.now(), 0, 0);
    for endpoint in 0..endpoints {
        send_next(&mut world, endpoint)?;
    }
    while delivered < endpoints * MESSAGES {
        let endpoint = world
            .step(start + 600 * SECOND)
            .ok_or("the job did not finish")?;
        while !world.engine(endpoint).completions().is_empty()
            && let Some(completion) =
                world.call(endpoint, |engine| engine.completions_mut().pop_front())
        {
            if let Some(error) = completion.error {
                return Err(error.to_string());
            } else if completion.source == PeerId::ANY {
                delivered += 1;
                send_next(&mut world, endpoint)?;
            } else {
                received += 1;
                world.receive(
                    endpoint,
                    QUEUE,
                    Filter::ALL,
                    Buffers::EMPTY,
                    OpContext::default(),
                );
            }
        }
    }
    if received != delivered {
        return Err(format!(
            "{delivered} messages were delivered and {received} received"
        ));
    }
    Ok((
        world.events(),
        world.now() - start,
        world.peak_connections(),
    ))
}
