//! Ending things: a peer that is dead or given up on, and the endpoint itself.

use hashbrown::HashSet;

use super::Engine;
use super::state::*;
use crate::link::{ConnId, Links};
use crate::matching::Body;
use crate::op::{Completion, Error, Level, PeerId, Token};
use crate::wire::Malformed;

impl<L: Links> Engine<L> {
    /// Replaying the stream would repeat the fault, so it starts afresh.
    #[cold]
    pub(super) fn on_malformed(&mut self, id: PeerId, fault: Malformed) {
        log::warn!("{} broke the protocol: {fault}", self.peer(id).name);
        self.fail(id, Error::Reset);
    }

    /// Ends each operation that waits on the peer with one error, and gives its stream a new epoch.
    #[cold]
    pub(super) fn fail(&mut self, id: PeerId, error: Error) {
        if let Some((number, _)) = self.conn_of(id) {
            self.disconnect(number);
        }
        let before = self.completions.len();
        let slots: Vec<_> = self.ops.iter().filter(|(_, op)| op.peer == id).map(|(slot, _)| slot as u32).collect();
        let work = self.work(id);
        let resting = work.resting;
        let mut tokens: Vec<_> = work.awaiting.drain(..).map(|(_, token)| token).collect();
        for job in work.bulk.drain(..).chain(work.queue.drain(..)) {
            if let Then::Complete(token, _) = job.then {
                tokens.push(token);
            }
        }
        tokens.extend(work.deferred.drain(..).map(|(common, ..)| common.token));
        let sink = work.sink.take();
        slots.into_iter().for_each(|slot| self.finish_op(slot, Some(error)));
        self.completions.extend(tokens.into_iter().map(|token| Completion::of(token, Some(error))));
        if let Some(Sink { report, to: Destination::Posted(receive), .. }) = sink.map(|sink| *sink) {
            self.complete(
                Completion { error: Some(error), len: 0, overflow: 0, ..receive.outcome(report) },
                receive.multi,
            );
        }
        self.fail_receives(id, error);
        let stored = self.inboxes.iter_mut().flat_map(|inbox| inbox.unexpected.iter_mut());
        for message in stored.chain(self.claimed.values_mut()).filter(|message| message.source == id) {
            if let Body::Offer(offer) = &mut message.body {
                offer.lost.get_or_insert(error);
            }
        }
        self.throttled.retain(|other| *other != id);

        let failed = self.completions.len() - before;
        let peer = &mut self.peers[id.0 as usize];
        *peer.work() = Work { resting, ..Work::default() };
        (peer.acked, peer.consumed, peer.epoch) = (0, 0, peer.epoch.wrapping_add(1));
        (peer.route, peer.route_proven, peer.wants_announcements, peer.deaf) = (0, false, false, false);
        if failed > 0 && !self.closing {
            log::warn!("{failed} operations with {} failed: {error}", peer.name);
            self.stats.events.peers_failed += 1;
        }
        // These verdicts are about an incarnation. After the others, the peer may yet come back.
        if matches!(error, Error::PeerGone | Error::Denied) && !peer.name.is_bare() {
            peer.dead = Some(error);
            self.unwanted.push(id);
            self.vacate(id);
        }
        self.mark(id);
    }

    /// Whether an operation with a token that `wanted` picks is under way, with buffers that the engine may touch.
    /// With `abort`, resets the streams that have one, which ends it.
    pub fn is_using(&mut self, wanted: impl Fn(Token) -> bool, abort: bool) -> bool {
        let in_work = |work: &Work| {
            let queued = work.queue.iter().chain(&work.bulk).any(|job| {
                matches!(job.then, Then::Complete(token, _) if wanted(token))
                    || matches!(job.then, Then::Nothing) && job.kept_len() == 0
            });
            let filling = work
                .sink
                .as_ref()
                .is_some_and(|sink| matches!(&sink.to, Destination::Posted(receive) if wanted(receive.token)));
            queued || filling || work.deferred.iter().any(|(common, ..)| wanted(common.token))
        };
        let busy = self
            .peers
            .iter()
            .filter(|(_, peer)| peer.work.as_deref().is_some_and(in_work))
            .map(|(id, _)| PeerId(id as u32));
        let ops = self.ops.iter().filter(|(_, op)| wanted(op.report.token)).map(|(_, op)| op.peer);
        let shorts = self.conns.iter().filter(|(_, conn)| conn.shorts.iter().any(|short| wanted(short.token)));
        let peers: Vec<_> = busy.chain(ops).chain(shorts.map(|(_, conn)| conn.peer)).collect();
        peers.iter().filter(|_| abort).for_each(|id| self.fail(*id, Error::Reset));
        !peers.is_empty() && !abort
    }

    /// Drops the posted receives, and starts to deliver what the caller was told is sent.
    pub fn begin_close(&mut self) {
        self.closing = true;
        self.inboxes.iter_mut().for_each(|inbox| inbox.posted = Default::default());
        // The last acknowledgement by datagram may have been lost, and nobody will be here to repeat it.
        for id in self.resting.clone() {
            for _ in 0..3 {
                if let Some(state) = self.peer_mut(id).work.as_mut().and_then(|work| work.datagrams.as_mut()) {
                    state.answer_due = true;
                    self.send_datagrams(id, false);
                    self.mark(id);
                }
            }
        }
    }

    /// After `begin_close`: closes the connections that have delivered everything, and says whether all have.
    pub fn is_closed(&mut self) -> bool {
        let ops = self.ops.iter().map(|(_, op)| (op.peer, &op.buffers));
        let shorts =
            self.conns.iter().flat_map(|(_, conn)| conn.shorts.iter().map(|short| (conn.peer, &short.buffers)));
        let silent_ops: HashSet<_> =
            ops.chain(shorts).filter(|(_, buffers)| buffers.kept_len() > 0).map(|(peer, _)| peer).collect();
        let owes = |id: usize, peer: &Peer| {
            let injected =
                |job: &Job| matches!(job.then, Then::Nothing | Then::Complete(_, Level::Silent)) || job.kept_len() > 0;
            silent_ops.contains(&PeerId(id as u32))
                || peer.work.as_ref().is_some_and(|work| {
                    !work.held.is_empty()
                        || !work.replies.is_empty()
                        || work.injected > 0
                        || work.queue.iter().any(injected)
                })
        };
        let finished = self.conns.iter().filter(|(_, conn)| !owes(conn.peer.0 as usize, self.peer(conn.peer)));
        for number in finished.map(|(number, _)| number as ConnId).collect::<Vec<_>>() {
            let conn = &self.conns[number as usize];
            match conn.state {
                State::Open => self.drain(number),
                State::Draining => {}
                _ => self.disconnect(number),
            }
        }
        self.catch_up();
        self.conns.iter().all(|(_, conn)| !conn.carries()) && !self.peers.iter().any(|(id, peer)| owes(id, peer))
    }
}
