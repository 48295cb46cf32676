//! A connection's life as the carrier of a stream: opening, notes, the polite drain, and closing.

use super::Engine;
use super::state::*;
use super::timers::Timer;
use crate::link::{ConnId, Kind, Links, Note, Route};
use crate::name::{NAME_LEN, Name};
use crate::op::{Completion, Level, PeerId, Queue};
use crate::pipe::Pipe;
use crate::tape::Tape;
use crate::wire::{ACK, Frame, Header, Malformed, STALE};
use crate::{SECOND, Time};

/// The length of the `Open` frame, which is in the ring and not in the stream.
const OPEN_LEN: u64 = 16 + NAME_LEN as u64;
/// After this long a drain gives up on the peer and closes alone.
const DRAIN_TIME: Time = 2 * SECOND;

impl<L: Links> Engine<L> {
    /// The caller has taken a slot if the route needs one.
    pub(super) fn new_conn(
        &mut self,
        id: PeerId,
        route: Route,
        state: State,
        patience: Time,
    ) -> ConnId {
        let now = self.links.now();
        let number = self.conns.insert(Conn {
            peer: id,
            route,
            state,
            clear: false,
            cached: false,
            pipe: Pipe::unopened(),
            tx_base: 0,
            rx_base: None,
            since: now,
            deadline: Time::MAX,
            opened: 0,
            sent_closing: false,
            heard_closing: false,
            transfers: Default::default(),
            shorts: Default::default(),
            shorts_started: 0,
            leases: Default::default(),
            has_lent: false,
            sent_stale: false,
            heard_stale: false,
        }) as ConnId;
        self.peer_mut(id).conn = number;
        // On shm the socket itself shows that the peer lives, and waiting holds no slot.
        if route.kind.is_capped() {
            self.set_deadline(number, now + patience);
        }
        number
    }

    pub(super) fn set_deadline(&mut self, number: ConnId, deadline: Time) {
        self.conns[number as usize].deadline = deadline;
        self.set_timer(deadline, Timer::Conn(number));
    }

    fn set_state(&mut self, number: ConnId, state: Option<State>) {
        let conn = &mut self.conns[number as usize];
        let (before, now) = (conn.slot(), self.links.now());
        if conn.state == State::Draining && conn.route.kind.is_capped() {
            self.stats.events.draining_ns += now - conn.since;
        }
        (conn.state, conn.since, conn.deadline, conn.clear) =
            (state.unwrap_or(conn.state), now, Time::MAX, false);
        if conn.route.kind.is_capped() {
            self.share.change(before, state.map(|_| conn.slot()));
            self.unsettled = true;
            match (
                std::mem::replace(&mut conn.cached, state == Some(State::Open)),
                conn.cached,
            ) {
                (false, true) => self.cache.insert(number),
                (true, false) => self.cache.remove(number),
                _ => {}
            }
        }
        let id = conn.peer;
        self.mark(id);
    }

    /// Makes the connection the stream's carrier, from the first byte that is not known to be consumed.
    pub(super) fn open(&mut self, number: ConnId) {
        self.set_state(number, Some(State::Open));
        let conn = &mut self.conns[number as usize];
        let peer = &mut self.peers[conn.peer.0 as usize];
        let frame = Frame::Open { offset: peer.acked };
        conn.sent_stale = peer.work().abandoned > 0;
        if let Some(room) = conn.pipe.reserve(OPEN_LEN as usize) {
            let flags = if conn.sent_stale { STALE } else { 0 };
            frame
                .header(flags, Queue(0), NAME_LEN)
                .write(&frame, room)
                .fill(self.config.name.bytes().into());
        }
        (conn.tx_base, conn.opened) = (peer.acked.wrapping_sub(OPEN_LEN), self.cache.clock());
        let work = peer.work();
        work.dial = Dial::default();
        if let Some(datagrams) = &mut work.datagrams {
            datagrams.flight.abandon();
        }
        // Frames that were sent by datagram did not ask for a note.
        if !work.awaiting.is_empty() {
            let id = conn.peer;
            self.reply_with(id, Frame::Nop {}, ACK, &[]);
        }
    }

    /// How much of our stream the peer has consumed.
    pub(super) fn acked(&self, id: PeerId) -> u64 {
        let conn = self.conn_of(id).filter(|(_, conn)| conn.carries());
        conn.map_or(self.peer(id).acked, |(_, conn)| {
            conn.tx_base.wrapping_add(conn.pipe.acked.max(OPEN_LEN))
        })
    }

    /// How long our stream is.
    pub(super) fn produced(&self, id: PeerId) -> u64 {
        let conn = self.conn_of(id).filter(|(_, conn)| conn.carries());
        let held = self
            .peer(id)
            .work
            .as_ref()
            .map_or(0, |work| work.held.len() as u64);
        conn.map_or(self.peer(id).acked, |(_, conn)| {
            conn.tx_base.wrapping_add(conn.pipe.written)
        }) + held
    }

    pub(super) fn complete_acknowledged(&mut self, id: PeerId) {
        let acked = self.acked(id);
        let awaiting = &mut self.peers[id.0 as usize].work().awaiting;
        while let Some(first) = awaiting.front().filter(|first| first.offset <= acked) {
            if first.level != Level::Silent {
                self.completions
                    .push_back(Completion::of(first.token, None));
            }
            awaiting.pop_front();
        }
    }

    pub(super) fn on_note(&mut self, number: ConnId, note: Note) {
        // An earlier event of the batch may have closed it.
        let Some(conn) = self.conns.get_mut(number as usize) else {
            return;
        };
        let (id, kind) = (conn.peer, conn.route.kind);
        if let Err(fault) = conn
            .pipe
            .hear(note)
            .and_then(|()| self.consume_ring(number, id, kind))
        {
            return self.on_malformed(id, fault);
        }
        let conn = &self.conns[number as usize];
        if self.peer(id).busy || note.closing || conn.state != State::Open {
            self.follow_note(number, id, note.closing);
        } else if conn.pipe.note_due || !conn.pipe.all_sent() {
            self.flush(number);
        }
    }

    #[inline(never)]
    fn consume_ring(&mut self, number: ConnId, id: PeerId, kind: Kind) -> Result<(), Malformed> {
        loop {
            let conn = &mut self.conns[number as usize];
            let Some(bytes) = conn.pipe.unread() else {
                return Ok(());
            };
            let header = Header::whole(bytes)?.ok_or(Malformed("a write ends inside a frame"))?;
            let position = conn.pipe.consumed;
            conn.pipe.consumed += header.size() as u64;
            conn.pipe.note_due |= header.flags & ACK != 0;
            let Some(base) = conn.rx_base else {
                self.on_open_frame(number, header, bytes)?;
                continue;
            };
            // A new carrier repeats what was not acknowledged, and some of that may have been consumed.
            let (offset, peer) = (base.wrapping_add(position), &mut self.peers[id.0 as usize]);
            if offset >= peer.consumed {
                peer.consumed = offset + header.size() as u64;
                self.on_frame(id, kind, header, bytes)?;
            }
        }
    }

    #[cold]
    fn on_open_frame(
        &mut self,
        number: ConnId,
        header: Header,
        bytes: crate::View,
    ) -> Result<(), Malformed> {
        let Frame::Open { offset } = Frame::read(header, bytes)? else {
            return Err(Malformed("a connection does not start with Open"));
        };
        let name = Name::parse(&header.payload(bytes).to_vec()).map_err(Malformed)?;
        let conn = &mut self.conns[number as usize];
        let peer = &self.peers[conn.peer.0 as usize];
        if name.id() != peer.name.id() || offset > peer.consumed {
            return Err(Malformed(
                "a connection resumes a stream that this end does not have",
            ));
        }
        conn.rx_base = Some(offset.wrapping_sub(header.size() as u64));
        conn.heard_stale = header.flags & STALE != 0;
        self.introduce(&name);
        Ok(())
    }

    #[inline(never)]
    fn follow_note(&mut self, number: ConnId, id: PeerId, closing: bool) {
        if self.conns[number as usize].state == State::Accepted {
            self.open(number);
        }
        self.complete_acknowledged(id);
        // The ring repeats what had arrived by datagram and made no whole frame.
        let peer = self.peer_mut(id);
        if let Some(datagrams) = peer.work.as_mut().and_then(|work| work.datagrams.as_mut()) {
            datagrams.assembly.advance(peer.consumed);
        }
        let conn = &mut self.conns[number as usize];
        conn.heard_closing |= closing;
        if closing && conn.state == State::Open {
            self.drain(number);
        } else if conn.sent_closing && conn.heard_closing && conn.pipe.is_settled() {
            // Whoever receives the last note closes, since its sender cannot know that it arrived.
            self.disconnect(number);
        }
        self.mark(id);
    }

    /// Sends what the window allows, and a note if one is owed.
    #[inline(never)]
    pub(super) fn flush(&mut self, number: ConnId) {
        let conn = &mut self.conns[number as usize];
        let kind = conn.route.kind;
        let mut send = |at, len, note| self.links.send(number, kind, at, len, note);
        let mut taken = conn.pipe.flush(&mut send);
        let closing =
            conn.state == State::Draining && conn.pipe.all_sent() && conn.transfers.is_empty();
        if conn.pipe.note_due && !conn.pipe.all_reported()
            || closing && !conn.sent_closing
            || conn.heard_closing && !conn.pipe.all_reported()
        {
            let noted = conn.pipe.send_note(closing, send);
            conn.sent_closing |= closing && noted;
            taken &= noted;
        }
        if !taken {
            let id = conn.peer;
            self.mark(id);
        }
    }

    /// Stops writing to the connection, and closes it once both ends have consumed what is in the rings.
    pub(super) fn drain(&mut self, number: ConnId) {
        self.set_state(number, Some(State::Draining));
        self.set_deadline(number, self.links.now() + DRAIN_TIME);
    }

    pub(super) fn on_broken(&mut self, number: ConnId) {
        let Some(conn) = self.conns.get(number as usize) else {
            return;
        };
        if !conn.carries() && conn.state != State::Accepted {
            return self.on_dial_failed(number, crate::link::Failure::Silent);
        }
        // The end of a drain looks like a break to the side that did not close.
        if conn.state == State::Open {
            log::info!(
                "the {} connection to {} broke",
                conn.route.kind.label(),
                self.peer(conn.peer).name
            );
            self.stats.events.connections_broken += 1;
        }
        self.disconnect(number);
    }

    pub(super) fn on_closed(&mut self, number: ConnId) {
        // What the peer sent before it closed may still be waiting.
        _ = (0..1024).all(|_| self.conns.contains(number as usize) && self.poll_links());
        match self.conns.get(number as usize).map(|conn| conn.state) {
            Some(State::Dialling | State::Probing) => {
                self.on_dial_failed(number, crate::link::Failure::Silent)
            }
            Some(_) => self.disconnect(number),
            None => {}
        }
    }

    /// Takes what the end of a connection says about its peer. A drain says nothing, and a break may be its death.
    fn note_departure(&mut self, number: ConnId) {
        let conn = &self.conns[number as usize];
        let (id, kind, broke) = (conn.peer, conn.route.kind, conn.state == State::Open);
        let peer = self.peer(id);
        // RDMA and shm have no forwards, and no firewall refuses for them.
        if kind == Kind::Tcp
            && !peer.route_proven
            && !(broke && self.links.comes_from(number, kind, &peer.name))
        {
            self.unverified.insert(id);
        } else {
            self.unverified.remove(&id);
        }
        if broke || self.leaving.contains(&id) {
            self.vacate(id);
        }
    }

    /// Closes the connection at once. What it had not delivered waits for the next carrier.
    pub(super) fn disconnect(&mut self, number: ConnId) {
        let conn = &self.conns[number as usize];
        let (id, kind) = (conn.peer, conn.route.kind);
        if conn.carries() {
            self.note_departure(number);
            let conn = &self.conns[number as usize];
            let mut held = Tape::default();
            conn.pipe
                .written_since(conn.pipe.acked.max(OPEN_LEN))
                .into_iter()
                .for_each(|run| held.push(run));
            self.peer_mut(id).acked = self.acked(id);
            let work = self.work(id);
            held.push(work.held.view());
            work.held = held;
        }
        self.links.close(number, kind);
        self.set_state(number, None);
        let conn = self.conns.remove(number as usize);
        let peer = self.peer_mut(id);
        peer.conn = NO_CONN;
        if kind == Kind::Tcp && conn.carries() {
            // A faster link may work again.
            (peer.route, peer.route_proven) = (0, false);
        }
        let dial = &mut peer.work().dial;
        if let Step::Dialling(_) = dial.step {
            dial.step = Step::Idle;
        }
        self.interrupt_transfers(conn);
    }
}
