//! The slow keep-alive, which looks for dead peers and frees the records that nobody needs.

use std::time::Duration;

use hashbrown::HashSet;
use weft_transport::{Capabilities, Instant, Name, Transports};

use super::connector::{Line, is_stray};
use super::manager::ConnectionManager;
use crate::context::Context;
use crate::keys::PeerId;
use crate::ops::Operations;
use crate::schedule::Timer;
use crate::wire::Request;

const PERIOD: Duration = Duration::from_secs(1);
/// How many quiet peers are asked after in one period, of those that something waits on.
const CHECKS: usize = 64;
/// The same of strays.
const STRAY_CHECKS: usize = 4096;

/// The peers that something waits on, in order.
fn awaited<T: Transports>(cx: &Context<T>, ops: &Operations<T>) -> Vec<PeerId> {
    let sources = cx.matcher.awaited();
    let mut awaited: Vec<_> = sources.filter(|peer| *peer != PeerId::ANY).collect();
    awaited.extend(cx.streams.busy().filter(|peer| !is_stray(cx, ops, *peer)));
    // A sender that is refused for lack of room leaves no other trace.
    let crowded = cx.streams.conns().filter(|conn| conn.ring.is_half_full());
    awaited.extend(crowded.map(|conn| conn.peer).chain(ops.stopped_by()));
    awaited.sort_unstable();
    awaited.dedup();
    awaited
}

impl<T: Transports> ConnectionManager<T> {
    pub fn start_period(&mut self, cx: &mut Context<T>, now: Instant) {
        cx.streams.start_usage_period();
        // All the endpoints of a host keep the same beat, so that one wake-up serves those of a domain.
        let (earliest, period) = ((now + PERIOD / 2).as_nanos(), PERIOD.as_nanos() as u64);
        self.keep_alive_at = Instant::from_nanos(earliest.next_multiple_of(period));
        cx.schedule.set_timer(self.keep_alive_at, Timer::KeepAlive);
    }

    /// See [`Engine::unheld`](crate::Engine::unheld).
    pub fn unheld(&self, cx: &Context<T>, now: Instant) -> Vec<Name> {
        if now < self.keep_alive_at {
            return Vec::new();
        }
        let unwanted = cx.peers.unwanted().iter();
        let unheld = unwanted.filter(|peer| !cx.addresses.is_held(&cx.peers, **peer));
        let names = unheld.map(|peer| cx.peers[*peer].name);
        names.filter(|name| !name.is_unresolved()).collect()
    }

    /// A datagram has come from the peer.
    pub fn on_heard(&mut self, cx: &mut Context<T>, peer: PeerId) {
        cx.peers.set_unreachable_by_ud(peer, false);
        self.liveness[peer].quiet_periods = 0;
    }

    pub fn keep_alive(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, now: Instant) {
        let awaited = awaited(cx, ops);
        let resolved = cx.addresses.resolved_peers();
        let absent: Vec<_> = resolved.filter(|peer| !cx.is_present(*peer)).collect();
        for peer in absent {
            cx.addresses.doubt(&cx.peers, peer);
        }
        self.forget_unwanted(cx, ops, &awaited);
        for peer in cx.streams.free_unused() {
            ops.free(peer);
        }
        if cx.streams.usage().recent_messages() == 0 {
            cx.ways = Default::default();
        }
        self.slots.review(cx);
        // Another endpoint may have made room.
        cx.lift_throttles();
        cx.waits.age();

        let mut strays = cx.peers.unwanted().to_vec();
        strays.retain(|peer| {
            let conn = cx.streams.conn_of(*peer);
            conn.is_none_or(|conn| conn.route.has(Capabilities::MUTE))
                && is_stray(cx, ops, *peer)
                && awaited.binary_search(peer).is_err()
        });
        // One that lives is asked less and less often.
        strays.retain(|peer| cx.rng.u8(..) <= u8::MAX >> (self.liveness[*peer].checks / 3).min(7));
        let most = CHECKS.saturating_sub(self.connector.len(Line::Probes));
        self.check_quiet(cx, ops, awaited, most);
        let most = STRAY_CHECKS.saturating_sub(self.connector.len(Line::StrayProbes));
        self.check_quiet(cx, ops, strays, most);
        cx.schedule.shrink();
        self.start_period(cx, now);
    }

    fn check_quiet(
        &mut self,
        cx: &mut Context<T>,
        ops: &Operations<T>,
        mut peers: Vec<PeerId>,
        most: usize,
    ) {
        peers.retain(|&peer| {
            let is_recent = cx.streams.usage().is_recent(&cx.streams[peer].usage);
            let quiet = &mut self.liveness[peer].quiet_periods;
            *quiet = if is_recent {
                0
            } else {
                quiet.saturating_add(1)
            };
            !is_recent && cx.peers[peer].dead.is_none() && !cx.is_self(peer)
        });
        cx.rng.shuffle(&mut peers);
        for peer in peers.into_iter().take(most) {
            let liveness = &mut self.liveness[peer];
            liveness.checks = liveness.checks.saturating_add(1);
            match cx.streams.conn_of(peer) {
                Some(conn) if conn.is_open() => {
                    cx.transports.keep_alive(conn.id, &cx.peers[peer].name)
                }
                Some(_) => {}
                // A ping is much cheaper than a probe, but only a probe can tell dead from stopped.
                None if liveness.quiet_periods < 2 && cx.has_datagrams(peer) => {
                    cx.streams.start_datagrams(peer).ping();
                    cx.schedule.push(peer);
                }
                None => self.connector.want(cx, ops, peer, Request::Probe),
            }
        }
    }

    fn forget_unwanted(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        awaited: &[PeerId],
    ) {
        cx.peers.review_unwanted();
        let is_gone = |&id: &PeerId| {
            let peer = &cx.peers[id];
            let has_ended = peer.dead.is_some() || peer.leaving && is_stray(cx, ops, id);
            // One with no name has sent nothing yet, and loses nothing with its record.
            (has_ended || peer.name.is_unresolved() || peer.is_nameless())
                && cx.streams[id].conn.is_none()
        };
        let unwanted = cx.peers.unwanted().iter().copied();
        let mut gone: HashSet<_> = unwanted.filter(is_gone).collect();
        if gone.is_empty() {
            return;
        }
        let awaited = awaited.iter().copied();
        let listener = |peer| cx.addresses.last_listener(&cx.peers, peer);
        let listeners = awaited.clone().filter_map(listener);
        let sources = cx.completions.iter().map(|completion| completion.source);
        let senders = cx.matcher.senders().chain(sources);
        for named in senders.chain(awaited).chain(listeners) {
            gone.remove(&named);
        }
        let freed = cx.addresses.forget(&mut cx.peers, gone);
        cx.schedule.forget(&freed);
        cx.waits.forget(&freed);
        cx.ways = Default::default();
        cx.streams.forget(&freed);
        cx.matcher.forget(&freed);
        ops.forget(&freed);
        self.connector.forget(&freed);
        self.slots.shrink(cx.streams.conn_capacity());
        self.liveness.forget(&freed);
    }
}
