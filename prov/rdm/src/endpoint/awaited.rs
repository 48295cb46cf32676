//! Whether this end is waiting for a peer's CPU.

use weft_transport::{Capabilities, Link, Transports};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::stream::DatagramState;
use crate::waits::Expected;

impl<T: Transports> Engine<T> {
    /// Whether the peer must act on its connection, apart from what is expected of our frames.
    pub(super) fn is_blocked_on(&self, peer: PeerId) -> bool {
        let Engine { cx, ops, .. } = self;
        cx.streams.carrying(peer).is_some_and(|conn| {
            let is_served = !conn
                .route
                .capabilities
                .intersects(Capabilities::RKEYS | Capabilities::SHARED_RING);
            cx.waits.has_more(peer)
                || conn.ring.is_tight(0)
                || !conn.is_open()
                || !conn.has_heard_open()
                || is_served && ops.has_rma_in_flight(conn.id)
        })
    }

    /// Whether the peer owes no answer, and holds up nothing at this end.
    pub(super) fn awaits_only_effect(&self, peer: PeerId) -> bool {
        self.cx.waits.expected(peer) == Some(Expected::Effect)
            && self.ops.is_settled(&self.cx, peer)
            && !self.is_blocked_on(peer)
    }

    /// The link on which this end is waiting for the peer's CPU.
    pub(super) fn awaited_on(&self, peer: PeerId) -> Option<Link> {
        let cx = &self.cx;
        if let Some(conn) = cx.streams.carrying(peer) {
            let waits = cx.waits.expected(peer).is_some() || self.is_blocked_on(peer);
            return waits.then_some(conn.id.link());
        }
        let state = cx.streams[peer].datagrams();
        let waits = cx.waits.has_more(peer) || state.is_some_and(DatagramState::has_unacknowledged);
        waits.then_some(Link::Datagram)
    }

    /// Ends a peer's turn to send.
    pub(super) fn review_wait(&mut self, peer: PeerId) {
        let is_awaited = self.awaited_on(peer).is_some();
        if is_awaited {
            _ = self.cx.waits.begin(peer);
        }
        if self.ops.has_parked(&self.cx, peer) {
            _ = self.cx.waits.park(peer);
        }
        if let Some(mut carrier) = self.cx.streams.carrier_of(peer) {
            carrier.set_awaited(is_awaited || carrier.conn().ring.has_said_more());
        }
    }
}
