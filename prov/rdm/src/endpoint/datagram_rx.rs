//! A stream's way up while datagrams carry it.

use weft_transport::{Capabilities, Link, Transports, UpdateFlags, View};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::op::{CompletionSink, FollowUp};
use crate::stream::{DatagramState, Overtaking};
use crate::wire::datagram::{self, Datagram, HeadFlags};
use crate::wire::{Malformed, Order, Request, Stranger};

impl<T: Transports> Engine<T> {
    /// A fault comes with the peer whose stream must be reset.
    #[inline(never)]
    pub(super) fn on_datagram(
        &mut self,
        bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<FollowUp, (PeerId, Malformed)> {
        let Engine { cx, ops, cm, .. } = self;
        let datagram = match Datagram::parse(bytes, &cx.name) {
            Ok(Some(datagram)) => datagram,
            Ok(None) => return Ok(FollowUp::None),
            Err(stranger) => {
                cm.on_stranger(cx, Link::Datagram, stranger);
                return Ok(FollowUp::Needed);
            }
        };
        let head = &datagram.head;
        let Ok(known) = cx.peers.find_unless_disowned(head.from.get()) else {
            return Ok(FollowUp::None);
        };
        let kept = known.and_then(|peer| cx.kept_way(peer));
        let signature = kept.map_or_else(
            || datagram::signature(&cx.key, head.from.get(), head.to.get()),
            |way| way.signatures.theirs,
        );
        if !head.is_signed(signature) {
            cm.on_stranger(cx, Link::Datagram, Stranger::Key);
            return Ok(FollowUp::Needed);
        }
        let Some(peer) = datagram
            .name()
            .map(|name| cm.introduce(cx, ops, &name))
            .or(known)
        else {
            return Ok(FollowUp::None);
        };
        cx.stats.events.datagrams_received += 1;
        if cx.addresses.has_doubts() {
            let resolved = cx.addresses.confirm(&cx.peers, peer);
            cm.on_resolved(cx, ops, resolved);
        }
        let is_current = cm.follow_epoch(cx, ops, peer, head.epoch.get()).is_ge();
        cm.on_heard(cx, peer);
        let handled = if is_current {
            self.on_current_datagram(peer, &datagram, sink)
        } else {
            cx.streams.on_stale_datagram(peer);
            Ok(FollowUp::Needed)
        };
        match handled {
            Err(fault) => Err((peer, fault)),
            Ok(follow_up) if !self.cx.streams[peer].is_busy() => Ok(follow_up),
            Ok(_) => {
                self.cx.schedule.push(peer);
                Ok(FollowUp::Needed)
            }
        }
    }

    #[inline(always)]
    fn on_current_datagram(
        &mut self,
        peer: PeerId,
        datagram: &Datagram,
        sink: &mut impl CompletionSink,
    ) -> Result<FollowUp, Malformed> {
        let (head, throttle) = (&datagram.head, datagram.troubles.throttle.get());
        let Engine { cx, ops, .. } = self;
        cx.streams.on_datagram(peer, datagram);
        if throttle != 0 {
            ops.on_throttle(cx, peer, Order(throttle));
        }
        // A peer at rest has nothing of ours to acknowledge.
        if cx.streams[peer].is_busy() {
            self.on_datagram_ack(peer, datagram)?;
        } else if cx.streams[peer].conn.is_none() {
            cx.waits.reset(peer);
        }
        let mut follow_up = FollowUp::None;
        if !datagram.body.is_empty() {
            follow_up = self.on_stream_bytes(peer, head.offset.get(), datagram.body, sink)?;
        }
        if head.flags.contains(HeadFlags::GOODBYE) {
            self.cx.on_goodbye(peer);
        }
        if head.flags.contains(HeadFlags::WILLING) && self.cm.admits(&self.cx, peer) {
            self.cm
                .want(&mut self.cx, &self.ops, peer, Request::Upgrade);
        }
        Ok(follow_up)
    }

    #[inline(never)]
    fn on_datagram_ack(&mut self, peer: PeerId, datagram: &Datagram) -> Result<(), Malformed> {
        let Engine { cx, ops, .. } = self;
        let (head, stream) = (&datagram.head, &cx.streams[peer]);
        let is_behind = head.consumed.get() < cx.streams.produced(peer);
        let overtaking = if is_behind && cx.next_route_has(peer, Capabilities::UNORDERED) {
            Overtaking::IsUsual
        } else {
            Overtaking::ShowsLoss
        };
        let had_unacked = stream.retransmit_len() > 0;
        if cx
            .streams
            .on_datagram_ack(peer, datagram, overtaking, || cx.transports.now())?
        {
            if had_unacked || ops.has_unacked(peer) {
                ops.on_ack(cx, peer);
            }
            let state = cx.streams[peer].datagrams();
            if state.is_some_and(DatagramState::has_lost) {
                cx.waits.on_loss(peer);
            }
            let mut flags = UpdateFlags::empty();
            flags.set(UpdateFlags::MORE, head.flags.contains(HeadFlags::MORE));
            flags.set(UpdateFlags::WOKEN, head.flags.contains(HeadFlags::WOKEN));
            self.on_heard(peer, Link::Datagram, flags);
        }
        Ok(())
    }

    #[inline(always)]
    fn on_stream_bytes(
        &mut self,
        peer: PeerId,
        offset: u64,
        bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<FollowUp, Malformed> {
        let (stream, mut used) = (&self.cx.streams[peer], 0);
        if offset == stream.consumed && !stream.has_partial_frame() {
            let follow_up;
            (used, follow_up) = self.on_frames(peer, Link::Datagram, bytes, sink)?;
            if used == bytes.len() {
                return Ok(follow_up);
            }
        }
        self.reorder(peer, offset + used as u64, bytes.skip(used), sink)?;
        Ok(FollowUp::Needed)
    }

    /// Takes bytes that are out of order, or part of a frame.
    #[inline(never)]
    fn reorder(
        &mut self,
        peer: PeerId,
        offset: u64,
        bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<(), Malformed> {
        let consumed = self.cx.streams[peer].consumed;
        let mut reorder = self.cx.streams.start_datagrams(peer).lend_reorder_buffer();
        reorder.receive(consumed, offset, bytes, |run| {
            Ok(self.on_frames(peer, Link::Datagram, run, sink)?.0)
        })?;
        self.cx.streams.start_datagrams(peer).put_back(reorder);
        Ok(())
    }
}
