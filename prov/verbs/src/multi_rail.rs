//! Lanes: a connection's extra queue pairs on other rails, which carry nothing but stripes of large reads and writes.
//!
//! Each end connects its own lanes when it first has a stripe. A lane that fails takes the connection with it.

use std::time::{Duration, Instant};

use verbs_sys::*;
use weft_transport::{MAX_RAILS, Port};

use crate::mr::OwnMemory;
use crate::qp::{Qp, SendWr};
use crate::rail::RailId;
use crate::rdmacm::CmId;
use crate::wire::ConnParams;
use crate::wr_id::WorkQueue;

/// The length of a read or write on a host with several rails.
pub const STRIPE: usize = 256 << 10;
/// How many nanoseconds of work a rail is given ahead of time. More would commit it before its speed is known.
const LOOKAHEAD: u64 = 20_000_000;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// How fast a queue pair works while it has work.
#[derive(Clone, Copy, Default)]
struct Meter {
    queued: usize,
    /// When it began its current stripe, in nanoseconds.
    since: u64,
    /// Nanoseconds per stripe, or 0 before the first.
    cost: u64,
}

impl Meter {
    /// How long it needs for its queue and `bytes` more.
    fn time_for(&self, bytes: usize) -> u64 {
        ((self.queued + bytes) / 1024) as u64 * self.cost / (STRIPE / 1024) as u64
    }

    fn is_hungry(&self) -> bool {
        self.queued < 2 * STRIPE || self.cost > 0 && self.time_for(0) < LOOKAHEAD
    }
}

/// The queue that would finish a stripe first, or `None` if all that may take it have enough to do.
fn fastest(
    meters: impl Iterator<Item = (WorkQueue, Meter)> + Clone,
    remaining: usize,
) -> Option<WorkQueue> {
    // A slow rail must not get a stripe that it would still be carrying when a fast one has done all the rest.
    let measured = meters.clone().filter(|(_, meter)| meter.cost > 0);
    let alone = measured.map(|(_, meter)| meter.time_for(STRIPE + remaining));
    let limit = alone.min().unwrap_or(u64::MAX);
    meters
        .filter(|(_, meter)| meter.is_hungry() && meter.time_for(STRIPE) <= limit)
        .min_by_key(|(_, meter)| (meter.time_for(STRIPE), meter.queued))
        .map(|(queue, _)| queue)
}

pub enum Lane {
    Resolving(CmId),
    /// The connection manager has its queue pair.
    Connecting,
    /// It is connecting, or it is the peer's to use. The memory is its rail's scratch.
    Idle(Qp, &'static OwnMemory),
    Up(UpLane),
}

pub struct UpLane {
    pub qp: Qp,
    pub peer: ConnParams,
    pub scratch: &'static OwnMemory,
}

impl UpLane {
    /// Posts the read that finishes a write. The peer's NIC acknowledges a write before it has reached memory, so
    /// what follows through another NIC could overtake it.
    pub fn flush(&mut self) {
        self.qp.finish_rma_with_next();
        let wr = SendWr {
            opcode: IBV_WR_RDMA_READ,
            local: self.scratch.sge(0, 1),
            remote_addr: self.peer.ring.get(),
            rkey: self.peer.rkey.get(),
            immediate: 0,
            flags: IBV_SEND_SIGNALED,
        };
        // SAFETY: the scratch memory is registered on the lane's rail for good.
        unsafe { self.qp.post_send(wr) };
    }
}

impl Lane {
    pub fn into_qp(self) -> Option<Qp> {
        match self {
            Lane::Resolving(_) | Lane::Connecting => None,
            Lane::Idle(qp, _) | Lane::Up(UpLane { qp, .. }) => Some(qp),
        }
    }
}

#[derive(Default)]
pub struct Lanes {
    /// By the index of a [`WorkQueue`]. Empty until the first stripe.
    lanes: Vec<Option<Lane>>,
    /// One per lane of our own, then one for the connection's queue pair.
    meters: [Meter; MAX_RAILS + 1],
    retry_at: Option<Instant>,
    /// One address of each of the peer's other rails.
    peer_rails: Vec<Port>,
}

impl Lanes {
    /// Takes the first address of each rail.
    pub fn set_peer_rails(&mut self, ports: impl Iterator<Item = Port>) {
        self.peer_rails = ports.collect();
        self.peer_rails.sort_by_key(|port| port.rail);
        self.peer_rails.dedup_by_key(|port| port.rail);
    }

    /// The peer's rails that have no lane.
    pub fn missing(&self) -> Vec<Port> {
        let is_missing = |port: &Port| self.get(WorkQueue::own_lane(port.rail)).is_none();
        self.peer_rails.iter().copied().filter(is_missing).collect()
    }

    /// Whether there has ever been one.
    #[inline]
    pub fn exist(&self) -> bool {
        !self.lanes.is_empty()
    }

    fn get(&self, lane: WorkQueue) -> Option<&Lane> {
        self.lanes.get(lane.index())?.as_ref()
    }

    pub fn insert(&mut self, lane: WorkQueue, state: Lane) {
        self.lanes.resize_with(2 * MAX_RAILS, || None);
        self.lanes[lane.index()] = Some(state);
    }

    pub fn take(&mut self, lane: WorkQueue) -> Option<Lane> {
        self.lanes.get_mut(lane.index())?.take()
    }

    pub fn into_qps(self) -> impl Iterator<Item = Qp> {
        self.lanes.into_iter().flatten().filter_map(Lane::into_qp)
    }

    /// `None` unless `queue` is a lane that is up.
    #[inline]
    pub fn up(&mut self, queue: WorkQueue) -> Option<&mut UpLane> {
        match self.lanes.get_mut(queue.index())? {
            Some(Lane::Up(lane)) => Some(lane),
            _ => None,
        }
    }

    fn any_up(&self, test: impl Fn(&Qp) -> bool) -> bool {
        let mut lanes = self.lanes.iter().flatten();
        lanes.any(|lane| matches!(lane, Lane::Up(lane) if test(&lane.qp)))
    }

    pub fn any_has_failed(&self) -> bool {
        self.any_up(Qp::has_failed)
    }

    pub fn any_uses(&self, rail: RailId) -> bool {
        self.any_up(|qp| qp.rail().id == rail)
    }

    /// Claims the turn to connect the missing lanes, which comes once in a while.
    pub fn take_turn(&mut self) -> bool {
        let now = Instant::now();
        let is_due = self.retry_at.is_none_or(|at| now >= at);
        if is_due {
            self.retry_at = Some(now + RETRY_INTERVAL);
        }
        is_due
    }

    /// The queue for a stripe that `remaining` bytes follow, or `None` if it must wait.
    pub fn choose(&self, remaining: usize) -> Option<WorkQueue> {
        if self.lanes.is_empty() {
            return Some(WorkQueue::SEND);
        }
        let usable = (0..MAX_RAILS as u8)
            .map(WorkQueue::own_lane)
            .filter(|lane| matches!(self.get(*lane), Some(Lane::Up(_))))
            .chain([WorkQueue::SEND]);
        let meters = usable.map(|queue| (queue, self.meters[queue.index().min(MAX_RAILS)]));
        fastest(meters, remaining)
    }

    pub fn on_stripe_posted(&mut self, queue: WorkQueue) {
        let meter = &mut self.meters[queue.index().min(MAX_RAILS)];
        if meter.queued == 0 {
            meter.since = weft_os::monotonic_nanos();
        }
        meter.queued += STRIPE;
    }

    pub fn on_stripe_done(&mut self, queue: WorkQueue) {
        let meter = &mut self.meters[queue.index().min(MAX_RAILS)];
        let now = weft_os::monotonic_nanos();
        let sample = now - std::mem::replace(&mut meter.since, now);
        let before = if meter.cost == 0 { sample } else { meter.cost };
        meter.cost = ((7 * before + sample) / 8).max(1);
        meter.queued -= STRIPE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stripe_goes_to_the_rail_that_finishes_it_first() {
        const MS: u64 = 1_000_000;
        // For two rails, the stripes queued and the cost of one; then the stripes that follow, and the choice.
        let table = [
            ([(1, 0), (0, 0)], 9, Some(1)),
            ([(2, 0), (2, 0)], 9, None),
            ([(3, MS), (0, 10 * MS)], 99, Some(0)),
            ([(20, MS), (0, 30 * MS)], 99, Some(1)),
            ([(20, MS), (0, 30 * MS)], 0, None),
        ];
        for (rails, following, expected) in table {
            let meters = (0..).zip(rails).map(|(rail, (stripes, cost))| {
                let (queued, since) = (stripes * STRIPE, 0);
                (
                    WorkQueue::own_lane(rail),
                    Meter {
                        queued,
                        since,
                        cost,
                    },
                )
            });
            let chosen = fastest(meters, following * STRIPE);
            assert_eq!(chosen, expected.map(WorkQueue::own_lane), "{rails:?}");
        }
    }
}
