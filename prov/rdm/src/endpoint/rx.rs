//! The way up, from the transports' events and the timers to the owners and the caller's completions.

use std::time::Duration;

use weft_transport::{
    CmEvent, ConnId, Event, Failure, Instant, RingUpdate, Transports, UpdateFlags, View,
};

use super::engine::Engine;
use super::frames::receive_plain;
use crate::keys::PeerId;
use crate::op::{CompletionSink, Error, FollowUp, NoSink};
use crate::schedule::Timer;
use crate::stream::Incoming;
use crate::wire::{Header, Malformed, Request, Stranger};

/// After this much silence by datagram, a probe asks whether the peer lives.
const SUSPICION: Duration = Duration::from_secs(1);
/// How many connection events one call of `service` takes.
const CM_EVENTS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    /// The transports had events.
    pub arrived: bool,
    pub follow_up: FollowUp,
}

impl<T: Transports> Engine<T> {
    /// Takes in what has arrived and sends what can go.
    #[inline(always)]
    pub fn progress(&mut self, sink: &mut impl CompletionSink) -> Progress {
        self.poll();
        self.handle(sink)
    }

    /// The first half of [`progress`](Self::progress), for a caller that keeps an idle poll short.
    /// If it returns true, [`handle`](Self::handle) must be the next call.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.polls = self.polls.wrapping_add(1);
        // A datagram's bytes last only until this poll.
        self.events.clear();
        self.cx.transports.poll(&mut self.events);
        !self.events.is_empty() || self.has_backlog()
    }

    /// The second half of [`progress`](Self::progress).
    #[inline(always)]
    pub fn handle(&mut self, sink: &mut impl CompletionSink) -> Progress {
        let progress = self.on_events(sink);
        if !self.has_backlog() {
            return progress;
        }
        Progress {
            arrived: self.catch_up_and_copy() || progress.arrived,
            follow_up: FollowUp::Needed,
        }
    }

    /// A transfer that ends in the call that began it keeps its peer waiting for no later call, and needs no alarm.
    /// Returns whether the poll for that had events.
    #[cold]
    #[inline(never)]
    fn catch_up_and_copy(&mut self) -> bool {
        self.has_due_copies = false;
        self.catch_up();
        if !self.has_due_copies {
            return false;
        }
        let arrived = self.poll_into_queue();
        self.catch_up();
        arrived
    }

    #[inline(always)]
    fn on_events(&mut self, sink: &mut impl CompletionSink) -> Progress {
        let arrived = !self.events.is_empty();
        let follow_up = match self.events[..] {
            [Event::RingUpdate(conn, update)] => self.on_ring_update(conn, update, sink),
            _ => self.on_each_event(sink),
        };
        self.events.clear();
        Progress { arrived, follow_up }
    }

    #[cold]
    #[inline(never)]
    fn on_each_event(&mut self, sink: &mut impl CompletionSink) -> FollowUp {
        let mut follow_up = FollowUp::None;
        for index in 0..self.events.len() {
            follow_up |= match self.events[index] {
                Event::RingUpdate(conn, update) => self.on_ring_update(conn, update, sink),
                Event::RmaDone(conn) => self.ops.on_rma_done(&mut self.cx, conn, sink),
                Event::Broken(conn) => self.on_broken(conn),
                Event::Chores => FollowUp::Needed,
                // SAFETY: the events are those of the latest poll, and no handler polls.
                Event::Datagram(bytes) => self
                    .on_datagram(unsafe { bytes.span() }.view(), sink)
                    .unwrap_or_else(|(peer, fault)| self.reset_stream(peer, fault)),
            };
        }
        follow_up
    }

    #[inline(never)]
    fn poll_into_queue(&mut self) -> bool {
        self.poll();
        self.on_events(&mut NoSink).arrived
    }

    #[inline(always)]
    fn on_ring_update(
        &mut self,
        conn: ConnId,
        update: RingUpdate,
        sink: &mut impl CompletionSink,
    ) -> FollowUp {
        // An earlier event of the batch may have closed it.
        let Some(mut carrier) = self.cx.streams.carrier(conn) else {
            return FollowUp::None;
        };
        let (peer, mut follow_up) = (carrier.conn().peer, FollowUp::None);
        if let Err(fault) = carrier.on_update(update) {
            return self.on_malformed(peer, fault);
        }
        loop {
            // SAFETY: the bytes are used only in this turn of the loop, and no frame's handler closes a connection.
            let handled = match unsafe { carrier.next_frame() } {
                Ok(Incoming::Nothing) => break,
                Ok(Incoming::Frame(header, bytes)) => {
                    let fields = (
                        &mut self.cx.matcher,
                        self.cx.stats.on(conn.link()),
                        &mut self.cx.completions,
                    );
                    let av_index = || self.cx.addresses.av_index(&self.cx.peers, peer);
                    let count_use = |len| carrier.count_use(len);
                    if let Some(more) =
                        receive_plain(fields, (peer, header, bytes), sink, count_use, av_index)
                    {
                        follow_up |= more;
                        continue;
                    }
                    self.on_frame(peer, conn.link(), header, bytes)
                }
                Ok(Incoming::Open(header, bytes)) => self.on_open(conn, header, bytes),
                Err(fault) => Err(fault),
            };
            if let Err(fault) = handled {
                return self.on_malformed(peer, fault);
            }
            follow_up = FollowUp::Needed;
            carrier = self
                .cx
                .streams
                .carrier(conn)
                .expect("no frame closes a connection");
        }
        let ring = &carrier.conn().ring;
        let is_news = update.flags.bits() | u8::from(carrier.conn().is_awaited) != 0;
        if carrier.is_busy() || is_news || !carrier.conn().is_open() {
            return self.after_ring_update(peer, conn, update);
        } else if ring.is_update_due() || !ring.all_sent() {
            self.flush(conn);
        }
        follow_up
    }

    #[cold]
    #[inline(never)]
    fn on_open(&mut self, conn: ConnId, header: Header, bytes: View) -> Result<(), Malformed> {
        let Engine { cx, ops, cm, .. } = self;
        if let Some(mut carrier) = cx.streams.carrier(conn) {
            let name = carrier.on_open(header, bytes, cx.peers[carrier.conn().peer].name.id())?;
            cm.introduce(cx, ops, &name);
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn after_ring_update(&mut self, peer: PeerId, conn: ConnId, update: RingUpdate) -> FollowUp {
        if self.cx.streams[conn].is_unproven() {
            return self.on_malformed(peer, Malformed("a connection does not start with Open"));
        }
        self.cx.streams.drop_repeated(peer);
        let closing = update.flags.contains(UpdateFlags::CLOSING);
        self.cm
            .on_ring_update(&mut self.cx, &mut self.ops, conn, closing);
        self.on_heard(peer, conn.link(), update.flags);
        self.cx.schedule.push(peer);
        FollowUp::Needed
    }

    /// A fault in a connection's ring.
    #[cold]
    fn on_malformed(&mut self, peer: PeerId, fault: Malformed) -> FollowUp {
        // Whoever replayed a request is not the peer, and must not be able to reset its stream.
        if let Some(conn) = self
            .cx
            .streams
            .conn_of(peer)
            .filter(|conn| conn.is_unproven())
        {
            let link = conn.id.link();
            self.cm.on_stranger(&mut self.cx, link, Stranger::Key);
            self.cm.disconnect(&mut self.cx, &mut self.ops, peer);
            return FollowUp::Needed;
        }
        self.reset_stream(peer, fault)
    }

    /// Replaying the stream would repeat the fault, so it starts afresh.
    #[cold]
    fn reset_stream(&mut self, peer: PeerId, fault: Malformed) -> FollowUp {
        log::warn!("{} broke the protocol: {fault}", self.cx.peers[peer].name);
        self.cm
            .fail(&mut self.cx, &mut self.ops, peer, Error::Reset);
        FollowUp::Needed
    }

    #[cold]
    fn on_broken(&mut self, conn: ConnId) -> FollowUp {
        self.cm
            .on_failure(&mut self.cx, &mut self.ops, conn, Failure::Silent);
        FollowUp::Needed
    }

    /// Handles connection events and timers, then does what `progress` does.
    /// Returns true if a flood has left connection events for another call.
    pub fn service(&mut self) -> bool {
        let mut count = 0;
        while count < CM_EVENTS
            && let Some(event) = self.cx.transports.poll_cm()
        {
            count += 1;
            let Engine { cx, ops, cm, .. } = self;
            match event {
                CmEvent::Request(id, data) => cm.on_request(cx, ops, id, &data),
                CmEvent::Accepted(conn, data, rings) => {
                    cm.on_reply(cx, ops, conn, &data, Some(rings))
                }
                // SAFETY: they are this connection's, and `disconnect` removes it before closing it.
                CmEvent::Ready(conn, rings) => unsafe { cx.streams.set_rings(conn, rings) },
                CmEvent::Rejected(conn, data) => cm.on_reply(cx, ops, conn, &data, None),
                CmEvent::Failed(conn, failure) => self.on_failed(conn, failure),
                CmEvent::Closed(conn) => self.on_closed(conn),
            }
        }
        self.cm.free_orphans(&self.cx);
        // A reply that is already here must not count as a timeout.
        self.poll_into_queue();
        let now = self.cx.now();
        while let Some(timer) = self.cx.schedule.pop_timer(now) {
            self.on_timer(timer, now);
        }
        self.cx.schedule.push_slots();
        self.catch_up();
        count == CM_EVENTS
    }

    /// Whether the next timer is one that [`retransmit`](Self::retransmit) runs.
    pub fn retransmits_next(&self) -> bool {
        matches!(self.cx.schedule.next_timer(), Some(Timer::Retransmit(_)))
    }

    /// After a poll: runs the timers of datagrams, which are frequent and need no `service`.
    pub fn retransmit(&mut self, now: Instant) {
        while self.retransmits_next()
            && let Some(timer) = self.cx.schedule.pop_timer(now)
        {
            self.on_timer(timer, now);
        }
        if self.has_backlog() {
            self.catch_up();
        }
    }

    /// What the peer sent before a connection ended may still be waiting.
    fn take_remains(&mut self, conn: ConnId) {
        for _ in 0..1024 {
            if self.cx.streams.conn(conn).is_none() || !self.poll_into_queue() {
                break;
            }
        }
    }

    fn on_failed(&mut self, conn: ConnId, failure: Failure) {
        if self
            .cx
            .streams
            .conn(conn)
            .is_some_and(|conn| conn.carries())
        {
            self.take_remains(conn);
        }
        self.cm
            .on_failure(&mut self.cx, &mut self.ops, conn, failure);
    }

    fn on_closed(&mut self, conn: ConnId) {
        self.take_remains(conn);
        let Engine { cx, ops, cm, .. } = self;
        match cx.streams.conn(conn) {
            Some(closed) if closed.awaits_reply() => cm.on_failure(cx, ops, conn, Failure::Silent),
            Some(closed) => cm.disconnect(cx, ops, closed.peer),
            None => {}
        }
    }

    fn on_timer(&mut self, timer: Timer, now: Instant) {
        let Engine { cx, ops, cm, .. } = self;
        match timer {
            Timer::Conn(conn) => cm.on_deadline(cx, ops, conn, now),
            Timer::Connect(peer) => cm.resume(cx, ops, peer, now),
            Timer::Retransmit(peer) => {
                let state = cx.streams.datagrams_mut(peer);
                let Some(silence) = state.and_then(|state| state.on_timer(now, &mut cx.rng)) else {
                    return;
                };
                if silence >= SUSPICION {
                    cm.want(cx, ops, peer, Request::Probe);
                }
                cx.schedule.push(peer);
            }
            Timer::Slots => cx.schedule.push_slots(),
            Timer::KeepAlive => {
                cm.keep_alive(cx, ops, now);
                self.review_ring_sizes();
            }
        }
    }
}
