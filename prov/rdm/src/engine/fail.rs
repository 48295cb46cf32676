//! Ending what waits on a peer that is dead or given up on.

use super::Engine;
use super::state::*;
use crate::link::Links;
use crate::matching::Body;
use crate::op::{Completion, Error, Level, PeerId};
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
        let slots: Vec<_> = self
            .ops
            .iter()
            .filter(|(_, op)| op.peer == id)
            .map(|(slot, _)| slot as u32)
            .collect();
        // A peer that has closed may have taken silent operations and left before its acknowledgement got through.
        let left = self.leaving.contains(&id);
        let work = self.work(id);
        let resting = work.resting;
        let awaiting = work
            .awaiting
            .drain(..)
            .filter(|awaited| !left || awaited.level != Level::Silent);
        let mut tokens: Vec<_> = awaiting.map(|awaited| awaited.token).collect();
        for job in work.bulk.drain(..).chain(work.queue.drain(..)) {
            if let Then::Complete(token, _) = job.then {
                tokens.push(token);
            }
        }
        tokens.extend(work.deferred.drain(..).map(|(common, ..)| common.token));
        let sink = work.sink.take();
        slots
            .into_iter()
            .for_each(|slot| self.finish_op(slot, Some(error)));
        self.completions.extend(
            tokens
                .into_iter()
                .map(|token| Completion::of(token, Some(error))),
        );
        if let Some(Sink {
            report,
            to: Destination::Posted(receive),
            ..
        }) = sink.map(|sink| *sink)
        {
            self.complete(
                Completion {
                    error: Some(error),
                    len: 0,
                    overflow: 0,
                    ..receive.outcome(report)
                },
                receive.multi,
            );
        }
        self.fail_receives(id, error);
        let stored = self
            .inboxes
            .iter_mut()
            .flat_map(|inbox| inbox.unexpected.iter_mut());
        for message in stored
            .chain(self.claimed.values_mut())
            .filter(|message| message.source == id)
        {
            if let Body::Offer(offer) = &mut message.body {
                offer.lost.get_or_insert(error);
            }
        }
        self.throttled.retain(|other| *other != id);

        for completion in self.completions.range_mut(before..) {
            completion.source = id;
        }
        let failed = self.completions.len() - before;
        let peer = &mut self.peers[id.0 as usize];
        *peer.work() = Work {
            resting,
            ..Work::default()
        };
        (peer.acked, peer.consumed, peer.epoch) = (0, 0, peer.epoch.wrapping_add(1));
        (
            peer.route,
            peer.route_proven,
            peer.wants_announcements,
            peer.deaf,
        ) = (0, false, false, false);
        if failed > 0 && !self.closing {
            log::warn!("{failed} operations with {} failed: {error}", peer.name);
            self.stats.events.peers_failed += 1;
        }
        // These verdicts are about an incarnation. After the others, the peer may yet come back.
        if matches!(error, Error::PeerGone | Error::Denied) {
            if !peer.name.is_bare() {
                peer.dead = Some(error);
                self.unwanted.push(id);
            }
            self.move_out(id);
        }
        self.mark(id);
    }
}
