//! A ring that keeps filling up moves to a larger one, and moves back when others need that more.
//!
//! The sender sets its own half aside and sends `RingRequest`. The receiver does the same and answers with
//! `RingGrant`. The sender then ends the old ring with `RingMove`, and goes on in the new one once that is consumed.

use std::task::Poll;

use weft_transport::{ConnId, Direction, Link, Pool, RemoteBuffer, RingPlace, Transports};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::stream::{Connection, Resizing};
use crate::waits::Expected;
use crate::wire::{Frame, FrameFlags, Malformed};

/// How often a ring must fill up in one keep-alive period to earn a larger one.
const STALLS: u8 = 4;
/// How many times as much a small ring must carry as a large one, to take its place.
const MARGIN: u64 = 2;

fn has_earned_more(conn: &Connection) -> bool {
    conn.ring.stalls() >= STALLS && !conn.ring.is_large()
}

/// In this keep-alive period.
fn bytes_carried(conn: &Connection) -> u64 {
    conn.ring.written() - conn.sizing.period_start
}

impl<T: Transports> Engine<T> {
    /// Begins a peer's turn to send.
    #[inline]
    pub(super) fn progress_ring_sizes(&mut self, peer: PeerId) {
        if let Some(conn) = self.cx.streams.conn_of(peer)
            && (conn.sizing.tx != Resizing::No
                || conn.sizing.owes_grant
                || has_earned_more(conn) && self.may_grow(conn))
            && conn.is_open()
        {
            self.resize(peer, conn.id);
        }
    }

    /// The pool is asked each time, since a ring that gives way comes back to it in the middle of a period.
    #[cold]
    fn may_grow(&self, conn: &Connection) -> bool {
        !conn.sizing.is_declined && self.cx.transports.pool(conn.id) == Pool::HasRoom
    }

    #[cold]
    fn resize(&mut self, peer: PeerId, conn: ConnId) {
        let grows =
            has_earned_more(&self.cx.streams[conn]) && self.may_grow(&self.cx.streams[conn]);
        let cx = &mut self.cx;
        let (mut sizing, proof) = (cx.streams[conn].sizing, cx.streams[conn].proof);
        if sizing.owes_grant {
            match cx.transports.reserve_ring(conn, Direction::Rx) {
                Poll::Pending => cx.schedule.push(peer),
                Poll::Ready(place) => {
                    sizing.owes_grant = false;
                    let RingPlace { size, remote } = place.unwrap_or_default();
                    let size = size.into();
                    cx.control(
                        peer,
                        Frame::RingGrant {
                            proof,
                            size,
                            remote,
                        },
                    );
                }
            }
        }
        if sizing.tx == Resizing::No && grows {
            sizing.tx = Resizing::Reserving;
        }
        match sizing.tx {
            Resizing::No | Resizing::Requested(_) => {}
            // A ring that is moving has no room for the goodbye.
            Resizing::Reserving | Resizing::Ready(_) if cx.closing => {
                sizing.tx = Resizing::No;
                sizing.is_declined = true;
            }
            Resizing::Reserving => match cx.transports.reserve_ring(conn, Direction::Tx) {
                Poll::Pending => cx.schedule.push(peer),
                Poll::Ready(Some(place)) => {
                    sizing.tx = Resizing::Requested(place.size);
                    cx.request(peer, Frame::RingRequest { proof }, FrameFlags::empty(), &[]);
                }
                Poll::Ready(None) => {
                    sizing.tx = Resizing::No;
                    sizing.is_declined = true;
                }
            },
            Resizing::Ready(place) => {
                let size = place.size.into();
                if cx.streams.end_ring(conn, Frame::RingMove { proof, size }) {
                    sizing.tx = Resizing::Moving(place);
                    _ = cx.expect(peer, Expected::Answer);
                }
            }
            Resizing::Moving(_) if !cx.streams[conn].ring.is_empty() => {}
            Resizing::Moving(place) => {
                let memory = cx.transports.move_ring(conn, Direction::Tx, place);
                let memory = memory.expect("the size is the least, or no more than was set aside");
                // SAFETY: the transport has just lent it for this ring.
                unsafe {
                    cx.streams
                        .move_ring(conn, Direction::Tx, memory, place.size)
                };
                sizing.tx = Resizing::No;
                cx.stats.events.rings_grown += u64::from(cx.streams[conn].ring.is_large());
            }
        }
        *cx.streams.sizing_mut(conn) = sizing;
        cx.streams.activate(peer);
    }

    /// The connection that a frame about rings is for, unless the frame is a repeat from an earlier one.
    fn resized_conn(&self, peer: PeerId, link: Link, proof: u64) -> Option<ConnId> {
        let conn = self.cx.streams.conn_of(peer)?;
        (conn.proof == proof && conn.id.link() == link).then_some(conn.id)
    }

    pub(super) fn on_ring_request(&mut self, peer: PeerId, link: Link, proof: u64) {
        if let Some(conn) = self.resized_conn(peer, link, proof) {
            self.cx.streams.sizing_mut(conn).owes_grant = true;
            self.cx.streams.activate(peer);
        }
    }

    pub(super) fn on_ring_grant(
        &mut self,
        peer: PeerId,
        link: Link,
        proof: u64,
        size: u64,
        remote: RemoteBuffer,
    ) {
        let Some(conn) = self.resized_conn(peer, link, proof) else {
            return;
        };
        let sizing = self.cx.streams.sizing_mut(conn);
        match sizing.tx {
            Resizing::Requested(ours) if size >= ours.into() => {
                sizing.tx = Resizing::Ready(RingPlace { size: ours, remote });
            }
            Resizing::Requested(_) => {
                sizing.tx = Resizing::No;
                sizing.is_declined = true;
                self.cx.transports.release_ring(conn);
            }
            _ => {}
        }
        self.cx.streams.activate(peer);
    }

    pub(super) fn on_ring_move(
        &mut self,
        peer: PeerId,
        link: Link,
        proof: u64,
        size: u64,
    ) -> Result<(), Malformed> {
        let Some(conn) = self.resized_conn(peer, link, proof) else {
            return Ok(());
        };
        let (cx, size) = (&mut self.cx, size.try_into().unwrap_or(0));
        let place = RingPlace {
            size,
            ..RingPlace::default()
        };
        let is_last = cx.streams[conn].ring.all_consumed();
        let memory = is_last.then(|| cx.transports.move_ring(conn, Direction::Rx, place));
        let memory = memory
            .flatten()
            .ok_or(Malformed("a ring cannot move there"))?;
        // SAFETY: the transport has just lent it for this ring.
        unsafe { cx.streams.move_ring(conn, Direction::Rx, memory, size) };
        Ok(())
    }

    /// Ends a keep-alive period: takes large rings from the peers that need them least.
    pub(super) fn review_ring_sizes(&mut self) {
        let cx = &mut self.cx;
        for link in Link::CONNECTED {
            let conns = || {
                cx.streams
                    .conns()
                    .filter(|conn| conn.id.link() == link && conn.is_open())
            };
            let by_traffic = |test: &dyn Fn(&Connection) -> bool| {
                let picked = conns().filter(|conn| conn.sizing.tx == Resizing::No && test(conn));
                let mut picked: Vec<_> =
                    picked.map(|conn| (bytes_carried(conn), conn.id)).collect();
                picked.sort_unstable();
                picked
            };
            let mut rivals = by_traffic(&has_earned_more);
            for (bytes, conn) in by_traffic(&|conn| conn.ring.is_large()) {
                let Connection {
                    peer,
                    route,
                    ref ring,
                    ..
                } = cx.streams[conn];
                let gives_way = match cx.transports.pool(conn) {
                    // Its memory is pinned at both ends, and other peers of the receiver cannot ask for it.
                    _ if route.is_capped() && bytes == 0 => true,
                    Pool::HasRoom => false,
                    Pool::Full => rivals
                        .pop()
                        .is_some_and(|(theirs, _)| theirs / MARGIN > bytes),
                    Pool::Overdrawn => true,
                };
                if gives_way {
                    let place = RingPlace {
                        size: ring.least_size(),
                        ..RingPlace::default()
                    };
                    cx.streams.sizing_mut(conn).tx = Resizing::Ready(place);
                    cx.streams.activate(peer);
                    cx.schedule.push(peer);
                }
            }
        }
        cx.streams.start_sizing_period();
    }
}
