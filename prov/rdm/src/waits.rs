//! The peers whose CPU this end is waiting for, and how long each has before it is woken.
//!
//! A wait begins with no time. It gets one from [`Waits::stamp`], so an answer that comes within a few polls costs
//! no look at the clock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use weft_transport::{Instant, Link, UpdateFlags};

use crate::keys::{Freed, PeerId, SideTable};
use crate::op::FollowUp;

/// How long a peer has to answer is twice the link's round trip, within these.
const LEAST_PATIENCE: Duration = Duration::from_micros(40);
const MOST_PATIENCE: Duration = Duration::from_millis(4);
/// How often a silent peer is woken, each time after twice as long. A wake-up can be lost, or come too early.
const MAX_ASKS: u8 = 5;

/// What a frame needs of its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    /// It must be carried out, of which the peer says nothing.
    Effect,
    /// A reply or an acknowledgement, which the peer sends as soon as it has taken the frame in.
    Answer,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    None,
    Fresh,
    Timed,
}

#[derive(Clone, Copy, Default)]
struct Wait {
    stage: Stage,
    /// Tells its entry in `timed` from earlier ones.
    turn: u8,
    asks: u8,
    expected: Option<Expected>,
    /// The peer has said that it may be holding frames back.
    has_more: bool,
    is_parked: bool,
}

/// A wait that is being measured.
#[derive(Clone, Copy)]
struct Probe {
    peer: PeerId,
    since: Instant,
    /// When the peer was last prompted, and how long the stream then was. An answer that falls short of that has come
    /// by itself.
    prompted: (Instant, u64),
}

#[derive(Clone, Copy, Default)]
struct RoundTrip {
    estimate: Duration,
    probe: Option<Probe>,
    is_recent: bool,
}

impl RoundTrip {
    fn patience(&self) -> Duration {
        (2 * self.estimate).clamp(LEAST_PATIENCE, MOST_PATIENCE)
    }

    /// One late answer must not make the next computing peer wait long, so a sample counts only up to a point. An early
    /// one counts for little: it may be the answer to a needless prompt, and would cause the next.
    fn add(&mut self, sample: Duration) {
        let weight = if sample < self.estimate { 15 } else { 3 };
        self.estimate = (weight * self.estimate + sample.min(2 * self.patience())) / (weight + 1);
        self.is_recent = true;
    }
}

#[derive(Default)]
pub struct Waits {
    peers: SideTable<PeerId, Wait>,
    fresh: Vec<PeerId>,
    timed: BinaryHeap<Reverse<(Instant, PeerId, u8)>>,
    round_trips: [RoundTrip; Link::ALL.len()],
    /// Peers that may have operations which only our own next poll will start.
    parked: Vec<PeerId>,
}

impl Waits {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.timed.is_empty()
    }

    /// What is owed for frames that the peer is not known to have taken in.
    #[inline]
    pub fn expected(&self, peer: PeerId) -> Option<Expected> {
        self.peers[peer].expected
    }

    #[inline]
    pub fn has_more(&self, peer: PeerId) -> bool {
        self.peers[peer].has_more
    }

    /// Begins a wait, unless there is one or the peer has been woken in vain.
    #[inline]
    pub fn begin(&mut self, peer: PeerId) -> FollowUp {
        let wait = &mut self.peers[peer];
        if wait.stage != Stage::None || wait.asks == MAX_ASKS {
            return FollowUp::None;
        }
        wait.stage = Stage::Fresh;
        self.fresh.push(peer);
        FollowUp::Needed
    }

    #[inline]
    pub fn expect(&mut self, peer: PeerId, expected: Expected) -> FollowUp {
        let wait = &mut self.peers[peer];
        if wait.expected != Some(Expected::Answer) {
            wait.expected = Some(expected);
        }
        wait.asks = wait.asks.min(MAX_ASKS - 1);
        self.begin(peer)
    }

    /// Ends the wait for a peer that has spoken. If it has not `caught_up` with the stream, its next answer may
    /// have to be asked for.
    #[inline]
    pub fn on_heard(&mut self, peer: PeerId, flags: UpdateFlags, caught_up: impl FnOnce() -> bool) {
        if flags.contains(UpdateFlags::MORE) || self.peers.get(peer).is_some() {
            let wait = &mut self.peers[peer];
            wait.has_more = flags.contains(UpdateFlags::MORE);
            wait.expected = wait
                .expected
                .filter(|_| !caught_up())
                .and(Some(Expected::Effect));
            wait.asks = 0;
            if wait.stage == Stage::Timed {
                wait.stage = Stage::None;
            }
        }
    }

    /// Measures the round trip, if this is the answer that is being timed and the peer was polling. `answer` gives its
    /// time, and how much of the stream is now acknowledged.
    #[inline]
    pub fn measure(
        &mut self,
        peer: PeerId,
        link: Link,
        flags: UpdateFlags,
        answer: impl FnOnce() -> (Instant, u64),
    ) {
        let round_trip = &mut self.round_trips[link as usize];
        if let Some(probe) = round_trip.probe.take_if(|probe| probe.peer == peer)
            && !flags.contains(UpdateFlags::WOKEN)
        {
            let ((now, acked), (prompted_at, produced)) = (answer(), probe.prompted);
            round_trip.add(
                now - if acked < produced {
                    probe.since
                } else {
                    prompted_at
                },
            );
        }
    }

    /// Takes a wait that has no time yet. It ends unless it is stamped.
    pub fn pop_fresh(&mut self) -> Option<PeerId> {
        let peer = self.fresh.pop()?;
        self.peers[peer].stage = Stage::None;
        Some(peer)
    }

    /// How long a peer has to answer on `link`, where the caller may know that `enough` will do.
    pub fn patience(&self, link: Link, enough: Option<Duration>) -> Duration {
        let usual = self.round_trips[link as usize].patience();
        enough.map_or(usual, |enough| enough.clamp(LEAST_PATIENCE, usual))
    }

    /// Starts the time that the peer has to answer.
    pub fn stamp(&mut self, peer: PeerId, patience: Duration, now: Instant) {
        let wait = &mut self.peers[peer];
        if wait.stage != Stage::None || wait.asks == MAX_ASKS {
            return;
        }
        wait.stage = Stage::Timed;
        wait.turn = wait.turn.wrapping_add(1);
        let due = now + patience * (1 << wait.asks);
        self.timed.push(Reverse((due, peer, wait.turn)));
    }

    /// Times the answer to a stream that is `produced` bytes long, unless the peer has been woken or another is timed.
    pub fn time_answer(&mut self, peer: PeerId, link: Link, now: Instant, produced: u64) {
        let slot = &mut self.round_trips[link as usize].probe;
        let running = slot.filter(|probe| now - probe.since <= 4 * MOST_PATIENCE);
        if self.peers[peer].asks == 0 && running.is_none_or(|probe| probe.peer == peer) {
            *slot = Some(Probe {
                peer,
                since: running.map_or(now, |probe| probe.since),
                prompted: (now, produced),
            });
        }
    }

    /// An answer that reports a loss is late for that reason, so it is not measured. This is Karn's rule.
    pub fn on_loss(&mut self, peer: PeerId) {
        let round_trip = &mut self.round_trips[Link::Datagram as usize];
        round_trip.probe.take_if(|probe| probe.peer == peer);
    }

    /// Whether a peer that has owed an answer for only so long still has time for it.
    pub fn is_early(&self, peer: PeerId, patience: Duration, owed_for: Duration) -> bool {
        let wait = &self.peers[peer];
        wait.asks == 0 && !wait.has_more && owed_for < patience
    }

    /// Takes a wait whose time is up. It ends unless it is stamped again.
    pub fn pop_overdue(&mut self, now: Instant) -> Option<PeerId> {
        while let Some(&Reverse((due, peer, turn))) = self.timed.peek() {
            let wait = &mut self.peers[peer];
            let is_current = wait.stage == Stage::Timed && wait.turn == turn;
            if is_current && due > now {
                break;
            }
            self.timed.pop();
            if is_current {
                wait.stage = Stage::None;
                return Some(peer);
            }
        }
        None
    }

    /// How much longer a peer has that owes no answer. If it polls, it will likely speak by itself meanwhile.
    pub fn grace(&self, link: Link) -> Duration {
        3 * self.round_trips[link as usize].patience()
    }

    pub fn longest_round_trip(&self) -> Duration {
        let estimates = self.round_trips.iter().map(|link| link.estimate);
        estimates.max().unwrap_or_default()
    }

    pub fn on_woken(&mut self, peer: PeerId) {
        self.peers[peer].asks += 1;
    }

    /// When a wait next needs a time, or runs out.
    pub fn next_due(&self) -> Instant {
        match self.timed.peek() {
            _ if !self.fresh.is_empty() => Instant::ZERO,
            Some(Reverse((due, ..))) => *due,
            None => Instant::NEVER,
        }
    }

    #[inline]
    pub fn park(&mut self, peer: PeerId) -> FollowUp {
        if std::mem::replace(&mut self.peers[peer].is_parked, true) {
            return FollowUp::None;
        }
        self.parked.push(peer);
        FollowUp::Needed
    }

    /// One of the peers that are parked.
    #[inline]
    pub fn last_parked(&self) -> Option<PeerId> {
        self.parked.last().copied()
    }

    pub fn unpark_last(&mut self) {
        if let Some(peer) = self.parked.pop() {
            self.peers[peer].is_parked = false;
        }
    }

    /// Once in a keep-alive period: halves the round trips that nothing has confirmed.
    pub fn age(&mut self) {
        for round_trip in &mut self.round_trips {
            if !std::mem::take(&mut round_trip.is_recent) {
                round_trip.estimate /= 2;
            }
        }
        self.fresh.shrink_to(64);
        self.timed.shrink_to(64);
    }

    /// The peer has nothing left to answer.
    #[inline]
    pub fn reset(&mut self, peer: PeerId) {
        self.on_heard(peer, UpdateFlags::empty(), || true);
    }

    pub fn forget(&mut self, freed: &Freed) {
        let is_kept = |peer: &PeerId| !freed.peers.contains(peer);
        self.fresh.retain(is_kept);
        self.parked.retain(is_kept);
        self.timed.retain(|Reverse((_, peer, _))| is_kept(peer));
        self.peers.forget(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PEER: PeerId = PeerId::new(2);

    /// Begins a wait at `start`, and returns how long it has.
    fn patience(waits: &mut Waits, start: Instant) -> Duration {
        _ = waits.expect(PEER, Expected::Answer);
        assert_eq!(waits.pop_fresh(), Some(PEER));
        waits.stamp(PEER, waits.patience(Link::Verbs, None), start);
        waits.time_answer(PEER, Link::Verbs, start, 0);
        assert_eq!(waits.pop_overdue(start), None);
        waits.next_due() - start
    }

    #[test]
    fn patience_follows_polling_peers_and_not_woken_ones() {
        let answer = Duration::from_micros(300);
        for (flags, expected) in [
            (UpdateFlags::empty(), 2 * answer),
            (UpdateFlags::WOKEN, LEAST_PATIENCE),
        ] {
            let (mut waits, mut now) = (Waits::default(), Instant::ZERO);
            for _ in 0..50 {
                patience(&mut waits, now);
                now = now + answer;
                waits.measure(PEER, Link::Verbs, flags, || (now, 0));
                waits.on_heard(PEER, flags, || true);
            }
            assert!(patience(&mut waits, now).abs_diff(expected) < answer / 100);
        }
    }

    #[test]
    fn patience_is_two_round_trips_whether_a_prompted_peer_answers_the_prompt_or_the_frame() {
        let round_trip = Duration::from_micros(300);
        for speaks_unasked in [true, false] {
            let (mut waits, mut now) = (Waits::default(), Instant::ZERO);
            for _ in 0..80 {
                let prompt_at = now + patience(&mut waits, now);
                let answered = if speaks_unasked { now } else { prompt_at };
                now = answered + round_trip;
                if prompt_at < now {
                    assert_eq!(waits.pop_overdue(prompt_at), Some(PEER));
                    waits.stamp(PEER, waits.patience(Link::Verbs, None), prompt_at);
                    waits.time_answer(PEER, Link::Verbs, prompt_at, 8);
                }
                let acked = if speaks_unasked { 0 } else { 8 };
                waits.measure(PEER, Link::Verbs, UpdateFlags::empty(), || (now, acked));
                waits.on_heard(PEER, UpdateFlags::empty(), || true);
            }
            assert!(patience(&mut waits, now).abs_diff(2 * round_trip) < round_trip / 100);
        }
    }

    #[test]
    fn a_silent_peer_is_woken_ever_less_often_and_then_left_alone() {
        let (mut waits, mut times) = (Waits::default(), Vec::new());
        patience(&mut waits, Instant::ZERO);
        while !waits.is_empty() {
            let now = waits.next_due();
            assert_eq!(waits.pop_overdue(now), Some(PEER));
            times.push((now - Instant::ZERO).as_micros());
            waits.on_woken(PEER);
            waits.stamp(PEER, waits.patience(Link::Verbs, None), now);
        }
        assert_eq!(times, [40, 120, 280, 600, 1240]);
        assert_eq!(waits.begin(PEER), FollowUp::None);
    }
}
