//! Carrying a stream by datagram while it has no connection.

use zerocopy::{FromZeros, IntoBytes};

use super::Engine;
use super::state::*;
use super::timers::Timer;
use crate::datagram::{Assembly, Flight, GOODBYE, HEAD_LEN, Head, NAMED, PING, WILLING, WINDOW};
use crate::hello::{Stranger, Verb};
use crate::link::{Kind, Links};
use crate::mem::{Span, View};
use crate::name::{NAME_LEN, Name};
use crate::op::PeerId;
use crate::wire::{Malformed, VERSION};
use crate::{SECOND, Time};

/// After this much silence a probe asks whether the peer lives.
const SUSPICION: Time = SECOND;
/// How many answered probes it takes to conclude that datagrams do not reach the peer.
const CONTRADICTIONS: u8 = 3;

impl Work {
    pub fn datagrams(&mut self) -> &mut Datagrams {
        self.datagrams.get_or_insert_with(|| {
            let (flight, assembly) = (Flight::new(), Assembly::default());
            Box::new(Datagrams {
                flight,
                assembly,
                echo: 0,
                answer_due: false,
                ping_due: false,
                timer: 0,
                contradictions: 0,
            })
        })
    }
}

impl<L: Links> Engine<L> {
    /// Sends an answer or a ping if one is due, and with `data` as much of the stream as the window allows.
    pub(super) fn send_datagrams(&mut self, id: PeerId, data: bool) {
        let work = self.work(id);
        let data = data && !work.held.is_empty();
        if !data
            && work
                .datagrams
                .as_ref()
                .is_none_or(|datagrams| !datagrams.answer_due && !datagrams.ping_due)
        {
            return;
        }
        let willing = self.peer(id).conn == NO_CONN && self.admits(id);
        let peer = &mut self.peers[id.0 as usize];
        let Some(work) = &mut peer.work else { return };
        let goodbye = self.closing && !work.is_owing();
        work.datagrams();
        let (Some(state), Some(limit)) =
            (&mut work.datagrams, self.links.datagram_limit(&peer.name))
        else {
            return work.datagrams = None;
        };

        let mut head = Head::new_zeroed();
        head.version = VERSION;
        head.flags = if willing { WILLING } else { 0 }
            | if peer.knows_us { 0 } else { NAMED }
            | if goodbye { GOODBYE } else { 0 }
            | if state.ping_due { PING } else { 0 };
        (head.epoch, head.from, head.to) = (
            peer.epoch.into(),
            self.config.name.incarnation,
            peer.name.incarnation,
        );
        (head.consumed, head.echo) = (peer.consumed.into(), state.echo.into());
        state.assembly.advance(peer.consumed);
        state.assembly.describe(&mut head);
        let mut front = [0; HEAD_LEN + NAME_LEN];
        front[HEAD_LEN..].copy_from_slice(self.config.name.bytes());
        let front_len = if peer.knows_us { HEAD_LEN } else { front.len() };

        let (now, held) = (
            self.links.now(),
            peer.acked..peer.acked + work.held.len() as u64,
        );
        let mut stalled = false;
        loop {
            let due = state
                .flight
                .due(held.clone(), limit - front_len)
                .filter(|_| data);
            if due.is_none() && !state.answer_due && !state.ping_due {
                break;
            }
            let (bytes, serial) = due.as_ref().map_or((held.start..held.start, 0), |due| {
                (due.bytes.clone(), due.serial)
            });
            (head.offset, head.serial) = (bytes.start.into(), serial.into());
            head.sign(&self.config.key);
            front[..HEAD_LEN].copy_from_slice(head.as_bytes());
            let body = work.held.view().slice(
                (bytes.start - held.start) as usize,
                (bytes.end - bytes.start) as usize,
            );
            if !self
                .links
                .send_datagram(&peer.name, &front[..front_len], body)
            {
                stalled = true;
                break;
            }
            (state.answer_due, state.ping_due) = (false, false);
            self.stats.events.datagrams_sent += 1;
            if let Some(due) = due {
                self.stats.events.retransmissions += u64::from(due.repeats.is_some());
                state.flight.sent(due, now);
            }
        }
        if let Some(deadline) = state
            .flight
            .deadline()
            .filter(|deadline| state.timer == 0 || *deadline < state.timer)
        {
            state.timer = deadline;
            self.set_timer(deadline, Timer::Datagrams(id));
        }
        if stalled {
            self.mark(id);
        }
    }

    pub(super) fn on_datagram(&mut self, bytes: View) {
        let mut head = Head::new_zeroed();
        if Span::from(head.as_mut_bytes()).fill(bytes) < HEAD_LEN || head.version != VERSION {
            return self.turn_away(Kind::Datagram.label(), Stranger::Version);
        }
        // One that is meant for an earlier owner of the queue pair's number is no stranger.
        if head.to != self.name().id() || head.from == head.to {
            return;
        }
        if !head.is_signed_by(&self.config.key) {
            return self.turn_away(Kind::Datagram.label(), Stranger::Key);
        }
        let mut body = bytes.skip(HEAD_LEN);
        let mut name = None;
        if head.flags & NAMED != 0 {
            let mut copy = [0; NAME_LEN];
            body = body.skip(Span::from(&mut copy[..]).fill(body));
            name = Name::parse(&copy)
                .ok()
                .filter(|name| name.incarnation == head.from && !name.is_bare());
        }
        if self.is_disowned(head.from.get()) {
            return;
        }
        let Some(id) = name
            .map(|name| self.introduce(&name))
            .or_else(|| self.find(head.from.get()))
        else {
            return;
        };
        self.stats.events.datagrams_received += 1;
        self.confirm(id);
        let current = self.follow_epoch(id, head.epoch.get()).is_ge();
        let peer = self.peer_mut(id);
        (peer.knows_us, peer.deaf, peer.quiet_sweeps) = (true, false, 0);
        let state = peer.work().datagrams();
        state.answer_due |= !current || !body.is_empty() || head.flags & PING != 0;
        self.mark(id);
        if !current {
            return;
        }
        if let Err(fault) = self
            .hear_acknowledgement(id, &head)
            .and_then(|()| self.hear_data(id, &head, body))
        {
            return self.on_malformed(id, fault);
        }
        if head.flags & GOODBYE != 0 {
            self.on_goodbye(id);
        }
        // Only one end dials, or the two requests would cross.
        if head.flags & WILLING != 0
            && head.to < head.from
            && self.peer(id).conn == NO_CONN
            && self.admits(id)
        {
            self.want(id, Verb::Upgrade);
        }
    }

    fn hear_acknowledgement(&mut self, id: PeerId, head: &Head) -> Result<(), Malformed> {
        // A connection does its own accounting.
        let Some(gain) = head.consumed.get().checked_sub(self.peer(id).acked) else {
            return Ok(());
        };
        if self.conn_of(id).is_some_and(|(_, conn)| conn.carries()) {
            return Ok(());
        }
        let now = self.links.now();
        let peer = self.peer_mut(id);
        let work = peer.work();
        if gain > work.held.len() as u64 {
            return Err(Malformed(
                "a datagram acknowledges bytes that were never sent",
            ));
        }
        work.held.pop(gain as usize);
        let state = work.datagrams();
        state.flight.hear(head, now);
        // Only an acknowledgement shows that our datagrams arrive. The peer's may get through while ours do not.
        if gain > 0 {
            state.contradictions = 0;
        }
        peer.acked += gain;
        self.complete_acknowledged(id);
        Ok(())
    }

    fn hear_data(&mut self, id: PeerId, head: &Head, body: View) -> Result<(), Malformed> {
        if body.is_empty() {
            return Ok(());
        }
        let (consumed, offset) = (self.peer(id).consumed, head.offset.get());
        let state = self.work(id).datagrams();
        // Either end may have dropped its counters while idle, so a serial far behind starts them anew.
        if !(1..1024).contains(&state.echo.wrapping_sub(head.serial.get()))
            || state.assembly.is_empty()
        {
            state.echo = head.serial.get();
        }
        if offset > consumed + WINDOW as u64 {
            return Ok(());
        }
        let mut body = body.skip((consumed.saturating_sub(offset) as usize).min(body.len()));
        let mut offset = offset.max(consumed);
        let mut assembly = std::mem::take(&mut state.assembly);
        if offset == consumed && assembly.is_empty() {
            let used = self.consume_run(id, Kind::Datagram, body)?;
            (body, offset) = (body.skip(used), offset + used as u64);
        }
        assembly.advance(self.peer(id).consumed);
        assembly.insert(offset, body);
        self.consume_run(id, Kind::Datagram, assembly.ready())?;
        assembly.advance(self.peer(id).consumed);
        self.work(id).datagrams().assembly = assembly;
        Ok(())
    }

    pub(super) fn on_datagram_timer(&mut self, id: PeerId, now: Time) {
        let work = self
            .peers
            .get_mut(id.0 as usize)
            .and_then(|peer| peer.work.as_mut());
        let Some(state) = work
            .and_then(|work| work.datagrams.as_mut())
            .filter(|state| state.timer <= now)
        else {
            return;
        };
        state.timer = 0;
        let Some(deadline) = state.flight.deadline() else {
            return;
        };
        if deadline <= now {
            state.flight.expire(now, self.rng.u8(..));
            if now - state.flight.heard_at >= SUSPICION {
                self.want(id, Verb::Probe);
            }
        }
        self.mark(id);
    }

    pub(super) fn on_probe_answered(&mut self, id: PeerId) {
        let peer = self.peer_mut(id);
        let unanswered = peer
            .work()
            .datagrams
            .as_mut()
            .filter(|state| state.flight.deadline().is_some());
        if let Some(state) = unanswered {
            state.contradictions += 1;
            if state.contradictions >= CONTRADICTIONS {
                state.flight.abandon();
                peer.deaf = true;
                log::warn!("datagrams do not reach {}; using a connection", peer.name);
            }
        }
    }
}
