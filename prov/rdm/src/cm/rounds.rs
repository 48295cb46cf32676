//! Serving the lines that wait for a slot, and the deadlines of connections.

use weft_transport::{Capabilities, ConnId, Instant, Transports};

use super::connector::Line;
use super::manager::ConnectionManager;
use crate::context::Context;
use crate::keys::PeerId;
use crate::ops::Operations;
use crate::wire::Request;

impl<T: Transports> ConnectionManager<T> {
    /// Gives each line a turn, and evicts to pay for the slots. Follow it with [`pop_evicted`](Self::pop_evicted).
    pub fn serve_round(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>) {
        while self.serve_line(cx, ops, Line::Uncapped) {}
        // Whoever goes first gets a slot that has just come free, so neither side may always be first.
        let requests_go_first = cx.rng.bool();
        let mut served = requests_go_first && self.serve_request(cx, ops);
        served |= self.serve_line(cx, ops, Line::Connects);
        served |= !requests_go_first && self.serve_request(cx, ops);
        let probes = if self.connector.len(Line::Probes) > 0 {
            Line::Probes
        } else {
            Line::StrayProbes
        };
        served |= self.serve_line(cx, ops, probes);
        if served {
            cx.schedule.push_slots();
        }
        self.slots.evict_excess(cx);
    }

    /// A peer whose connection has been evicted, and should say so at once.
    pub fn pop_evicted(&mut self) -> Option<PeerId> {
        self.slots.pop_evicted()
    }

    /// Moves the line on by one. Returns false if it is empty, or there is no slot.
    fn serve_line(&mut self, cx: &mut Context<T>, ops: &mut Operations<T>, line: Line) -> bool {
        let Some((peer, request)) = self.connector.front(cx, line) else {
            if let Some(purpose) = line.slot() {
                self.slots.quota().leave_line(purpose);
            }
            return false;
        };
        if request == Some(Request::Probe) && cx.next_route_has(peer, Capabilities::LIGHT_PROBES) {
            if !self.slots.has_room_for_light_probe() {
                return false;
            }
        } else if let Some((purpose, request)) = line.slot().zip(request) {
            let attempt = self.connector.get(peer);
            let last_used = attempt.and_then(|attempt| attempt.last_used);
            let last_used = last_used.filter(|_| request == Request::Connect);
            if !self.slots.take(cx, purpose, last_used) {
                return false;
            }
        }
        self.connector.pop(line);
        if let Some(request) = request {
            self.connect(cx, ops, peer, request);
        }
        true
    }

    /// A connection's timer has fired. It may have been set for an earlier connection with the same index.
    pub fn on_deadline(
        &mut self,
        cx: &mut Context<T>,
        ops: &mut Operations<T>,
        conn: ConnId,
        now: Instant,
    ) {
        let record = cx.streams.conn(conn);
        match record.filter(|_| self.slots.is_overdue(conn, now)) {
            Some(conn) if conn.awaits_reply() => self.on_overdue(cx, ops, conn.id),
            Some(conn) => self.disconnect(cx, ops, conn.peer),
            None => {}
        }
    }
}
