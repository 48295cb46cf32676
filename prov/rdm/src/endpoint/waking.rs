//! Whoever waits asks: a peer whose CPU this end needs, and that has been silent for two round trips, is woken.

use std::time::Duration;

use weft_transport::{Arrival, Instant, Link, Transports, UpdateFlags};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::stream::DatagramState;
use crate::waits::Expected;

/// Why an engine must be run again soon, whether or not the application comes back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfinished {
    Nothing,
    /// Only the application's own operations would be late.
    Own,
    /// A peer would be kept waiting, and could not tell that waking this end would help.
    Peers,
}

impl<T: Transports> Engine<T> {
    /// The peer has sent a ring update or a datagram. Its next turn to send begins a new wait, if one is needed.
    pub(super) fn on_heard(&mut self, peer: PeerId, link: Link, flags: UpdateFlags) {
        let Engine { cx, ops, .. } = self;
        let answer = || (cx.transports.now(), cx.streams.acked(peer));
        cx.waits.measure(peer, link, flags, answer);
        cx.waits.on_heard(peer, flags, || {
            cx.streams.acked(peer) == cx.streams.produced(peer)
                && cx.streams[peer].buffered_len() == 0
                && ops.next_job(peer).is_none()
        });
    }

    /// After a poll: wakes the peers that have been silent for too long.
    pub fn ask(&mut self, now: Instant) {
        while let Some(peer) = self.cx.waits.pop_overdue(now) {
            let Some(link) = self.awaited_on(peer) else {
                continue;
            };
            // In a run of datagrams the peer may have been told to keep silent.
            let datagrams = self.cx.streams[peer].datagrams();
            let since = datagrams.and_then(DatagramState::awaits_since);
            let run_gap = datagrams.and_then(DatagramState::run_gap);
            let patience = self.cx.waits.patience(link, run_gap);
            if let Some(since) =
                since.filter(|since| self.cx.waits.is_early(peer, patience, now - *since))
            {
                self.cx.waits.stamp(peer, patience, since);
            } else if self.prompt(peer) {
                let patience = self.cx.waits.patience(link, None);
                self.cx.waits.stamp(peer, patience, now);
                self.time_answer(peer, link, now);
            }
        }
        if self.has_backlog() {
            self.catch_up();
        }
        while let Some(peer) = self.cx.waits.pop_fresh() {
            if let Some(link) = self.awaited_on(peer) {
                let start = match self.awaits_only_effect(peer) {
                    true => now + self.cx.waits.grace(link),
                    false => now,
                };
                let datagrams = self.cx.streams[peer].datagrams();
                let run_gap = datagrams.and_then(DatagramState::run_gap);
                let patience = self.cx.waits.patience(link, run_gap);
                self.cx.waits.stamp(peer, patience, start);
                if run_gap.is_none() {
                    self.time_answer(peer, link, now);
                }
            }
        }
        while let Some(peer) = self.cx.waits.last_parked()
            && !self.ops.has_parked(&self.cx, peer)
        {
            self.cx.waits.unpark_last();
        }
    }

    fn time_answer(&mut self, peer: PeerId, link: Link, now: Instant) {
        let produced = self.cx.streams.produced(peer);
        self.cx.waits.time_answer(peer, link, now, produced);
    }

    /// Returns false if there is no way to the peer.
    fn prompt(&mut self, peer: PeerId) -> bool {
        let is_blocked = self.is_blocked_on(peer);
        let cx = &mut self.cx;
        let is_woken = match cx.streams.carrying(peer).map(|conn| conn.id) {
            // A peer that polls has had nothing to say, and is spared the wake-up.
            Some(_) if !is_blocked && cx.waits.expected(peer) == Some(Expected::Effect) => {
                cx.request_ack(peer);
                false
            }
            Some(conn) => cx.transports.wake(conn, &cx.peers[peer].name),
            None if cx.has_datagrams(peer) => {
                cx.schedule.push(peer);
                cx.streams.start_datagrams(peer).prompt() == Arrival::Wakes
            }
            None => return false,
        };
        if is_woken {
            cx.stats.events.wake_ups_sent += 1;
            cx.waits.on_woken(peer);
        }
        true
    }

    /// How long polling peers take to answer, on the slowest link in use.
    pub fn round_trip(&self) -> Duration {
        self.cx.waits.longest_round_trip()
    }

    /// When [`ask`](Self::ask) next has something to do.
    pub fn next_ask(&self) -> Instant {
        self.cx.waits.next_due()
    }

    #[inline]
    pub fn unfinished(&self) -> Unfinished {
        if self.has_backlog() || self.ops.has_incoming() || self.cx.waits.last_parked().is_some() {
            Unfinished::Peers
        } else if self.ops.has_pending() || !self.cx.waits.is_empty() {
            Unfinished::Own
        } else {
            Unfinished::Nothing
        }
    }

    /// If so, a target may be watching its memory for what is unfinished here, and has no way to ask for it.
    pub fn has_posted_rma(&self) -> bool {
        self.has_posted_rma
    }

    /// Whether a transfer is under way, so that one call can take long.
    #[inline]
    pub fn is_transferring(&self) -> bool {
        self.ops.has_pending()
    }

    /// Whether a read or write to the peer would have to wait for one in flight, which may have ended already.
    #[inline]
    pub fn is_rma_full(&self, peer: PeerId) -> bool {
        let conn = self.cx.streams[self.resolve(peer)].conn;
        conn.is_some_and(|conn| self.ops.is_rma_full(conn))
    }

    /// Whether the operation that was just posted to the peer may be waiting for credits that have already come.
    pub fn lacks_credits(&self, peer: PeerId) -> bool {
        let conn = self.cx.streams.carrying(self.resolve(peer));
        conn.is_some_and(|conn| conn.ring.is_tight(0))
            && self.ops.next_job(self.resolve(peer)).is_some()
    }
}
