//! The connection manager's state, and the steps that all its work ends in: open, disconnect, and fail.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::time::Duration;

use weft_transport::{Capabilities, ConnId, Instant, Name, RequestId, Transports};

use super::attempt::Step;
use super::connector::{Connector, Line};
use super::quota::{Quota, SlotUse};
use super::slots::Slots;
use crate::context::Context;
use crate::keys::{PeerId, SideTable};
use crate::op::Error;
use crate::ops::Operations;
use crate::peers::Resolved;
use crate::stream::Phase;
use crate::wire::{FrameFlags, Hello};

/// The evidence that a peer lives.
#[derive(Default)]
pub(super) struct Liveness {
    /// Keep-alive periods since it was last heard from, while something waited on it.
    pub quiet_periods: u8,
    /// How often a keep-alive has asked after it.
    pub checks: u8,
    /// It is a client that may live although a request to it is refused, as behind NAT or a firewall.
    pub unverified: bool,
}

pub struct ConnectionManager<T> {
    pub(super) slots: Slots,
    pub(super) connector: Connector,
    /// Incoming requests that wait for a slot.
    pub(super) requests: VecDeque<(RequestId, Hello)>,
    pub(super) liveness: SideTable<PeerId, Liveness>,
    /// How long requests may have no reply.
    pub(super) timeout: Duration,
    pub(super) keep_alive_at: Instant,
    /// For each kind of stranger, when the next may be logged.
    pub(super) quiet_until: [Instant; 3],
    transports: PhantomData<T>,
}

impl<T: Transports> ConnectionManager<T> {
    pub fn new(slots: Slots, timeout: Duration) -> Self {
        ConnectionManager {
            slots,
            connector: Connector::default(),
            requests: VecDeque::new(),
            liveness: SideTable::default(),
            timeout,
            keep_alive_at: Instant::NEVER,
            quiet_until: [Instant::ZERO; 3],
            transports: PhantomData,
        }
    }

    pub fn quota(&self) -> &Quota {
        self.slots.quota().quota()
    }

    pub fn is_connecting(&self, peer: PeerId) -> bool {
        self.connector.step(peer) != Step::Idle
    }

    /// Whether a peer that datagrams reach has no connection, and has earned one at this end.
    #[inline]
    pub fn admits(&self, cx: &Context<T>, peer: PeerId) -> bool {
        let waiting = self.connector.len(Line::Connects);
        cx.streams[peer].conn.is_none()
            && !cx.closing
            && self.slots.admits(cx, peer, waiting)
            && !cx.next_route_has(peer, Capabilities::CONNECTIONLESS)
    }

    /// An operation has found the peer with no open connection.
    pub fn on_miss(&mut self, cx: &mut Context<T>, peer: PeerId) {
        cx.stats.events.cache_misses += 1;
        let last_used = cx.streams[peer].usage.last_used;
        let attempt = self.connector.attempt(cx, peer);
        attempt.last_used.get_or_insert(last_used);
    }

    /// After the transports' connection events.
    pub fn free_orphans(&mut self, cx: &Context<T>) {
        self.slots.free_orphans(cx.transports.orphans());
    }

    /// Frees what is kept for an idle peer.
    pub fn free(&mut self, peer: PeerId) {
        self.connector.end(peer);
    }

    pub(super) fn open(&mut self, cx: &mut Context<T>, ops: &Operations<T>, conn: ConnId) {
        let peer = cx.streams[conn].peer;
        let mut flags = FrameFlags::empty();
        flags.set(FrameFlags::STALE, ops.has_abandoned(peer));
        self.slots.change(cx, conn, Some(SlotUse::Open));
        self.connector.end(peer);
        cx.streams.open(conn, &cx.name, flags);
        self.watch_server(cx, peer);
        cx.schedule.push(peer);
        // Frames that were sent by datagram did not ask for a ring update.
        if ops.has_unacked(peer) {
            cx.request_ack(peer);
        }
    }

    /// What is posted to a socket address after its server has ended must not go into the old connection.
    fn watch_server(&self, cx: &mut Context<T>, peer: PeerId) {
        if let Some(conn) = cx.streams.conn_of(peer)
            && conn.is_open()
            && conn.route.has(Capabilities::MUTE)
            && cx.addresses.leads_to(&cx.peers, peer)
        {
            cx.transports.watch_peer(conn.id, &cx.peers[peer].name);
        }
    }

    /// Moves a connection on after a ring update, which may be a `closing` one.
    pub fn on_ring_update(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        conn: ConnId,
        closing: bool,
    ) {
        let peer = cx.streams[conn].peer;
        if cx.streams[conn].phase == Phase::Accepted {
            self.open(cx, ops, conn);
        }
        ops.on_ack(cx, peer);
        if closing {
            self.drain(cx, peer);
            cx.streams.on_closing(conn);
        }
        // Whoever receives the last update closes, since its sender cannot know that it arrived.
        let conn = &cx.streams[conn];
        let is_drained = matches!(conn.phase, Phase::Draining { sent, heard } if sent && heard);
        if is_drained && conn.ring.is_settled() {
            self.disconnect(cx, ops, peer);
        }
    }

    /// Starts the orderly end of the peer's connection, if that is open.
    pub fn drain(&mut self, cx: &mut Context<T>, peer: PeerId) {
        if let Some(conn) = cx.streams[peer].conn.filter(|_| cx.is_connected(peer)) {
            self.slots.drain(cx, conn);
        }
    }

    /// Once the last abandoned rendezvous has ended, replaces a connection on which the peer may not read.
    pub fn renew_if_stale(&mut self, cx: &mut Context<T>, ops: &Operations<T>, peer: PeerId) {
        if cx.streams.conn_of(peer).is_some_and(|conn| conn.sent_stale) && !ops.has_abandoned(peer)
        {
            self.drain(cx, peer);
        }
    }

    /// Closes the peer's connection at once, if it has one. What that had not delivered waits for the next.
    pub fn disconnect(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, peer: PeerId) {
        let Some(conn) = cx.streams[peer].conn else {
            return;
        };
        if cx.streams[conn].carries() {
            self.on_departure(cx, conn);
        }
        cx.streams.remove_conn(conn);
        cx.transports.close(conn);
        self.slots.change(cx, conn, None);
        if let Step::Sent(_) = self.connector.step(peer) {
            self.connector.attempt(cx, peer).step = Step::Idle;
        }
        ops.on_closed(cx, peer, conn);
        cx.schedule.push(peer);
    }

    /// Takes what the end of a connection says about its peer. A drain says nothing, and a break may be its death.
    fn on_departure(&mut self, cx: &mut Context<T>, conn: ConnId) {
        let conn = &cx.streams[conn];
        let (peer, broke) = (&cx.peers[conn.peer], conn.is_open());
        self.liveness[conn.peer].unverified = conn.route.has(Capabilities::FORWARDED)
            && !peer.route_proven
            && !(broke && cx.transports.comes_from(conn.id, &peer.name));
        if broke || peer.leaving {
            cx.addresses.doubt(&cx.peers, conn.peer);
        }
        if conn.route.has(Capabilities::FALLBACK) {
            // A faster link may work again.
            cx.peers.set_route(conn.peer, 0);
        }
    }

    /// Gives up the search for a peer, with no verdict.
    pub fn stop_connecting(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, peer: PeerId) {
        self.disconnect(cx, ops, peer);
        self.connector.end(peer);
        cx.streams.activate(peer);
        cx.schedule.push(peer);
    }

    /// Ends each operation that waits on the peer with one error, and gives its stream a new epoch.
    #[cold]
    pub fn fail(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        peer: PeerId,
        error: Error,
    ) {
        self.stop_connecting(cx, ops, peer);
        let failed = ops.fail(cx, peer, error);
        cx.streams.reset(peer);
        cx.peers.set_route(peer, 0);
        cx.peers.set_unreachable_by_ud(peer, false);
        if failed > 0 && !cx.closing {
            let name = &cx.peers[peer].name;
            log::warn!("{failed} operations with {name} failed: {error}");
            cx.stats.events.peers_failed += 1;
        }
        // These verdicts are about an incarnation. After the others, the peer may yet come back.
        if matches!(error, Error::PeerGone | Error::Denied) {
            if !cx.peers[peer].name.is_unresolved() {
                cx.peers.set_dead(peer, error);
            }
            let is_waited_on = |record| {
                ops.has_deferred(record) || cx.matcher.awaited().any(|source| source == record)
            };
            cx.addresses.on_gone(&cx.peers, peer, is_waited_on);
        }
    }

    /// Compares the peer's epoch with ours, and resets the stream if the peer has.
    pub fn follow_epoch(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        peer: PeerId,
        theirs: u16,
    ) -> Ordering {
        let order = (theirs.wrapping_sub(cx.streams[peer].epoch) as i16).cmp(&0);
        if order.is_gt() {
            self.fail(cx, ops, peer, Error::Reset);
            cx.streams.set_epoch(peer, theirs);
        }
        order
    }

    /// The peer has just told us its name.
    pub fn introduce(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        name: &Name,
    ) -> PeerId {
        let peer = cx.peers.set_name(name);
        let resolved = cx.addresses.on_introduced(&cx.peers, peer);
        self.on_resolved(cx, ops, resolved);
        peer
    }

    #[inline]
    pub fn on_resolved(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        resolved: Resolved,
    ) {
        for record in resolved.0 {
            if cx.streams[record].conn.is_none() {
                self.stop_connecting(cx, ops, record);
            }
            self.watch_server(cx, cx.addresses.resolve(record));
            ops.on_resolved(cx, record);
        }
    }
}
