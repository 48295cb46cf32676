//! A stream's way up while datagrams carry it.

use weft_transport::{Capabilities, Link, Transports, UpdateFlags, View};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::op::CompletionSink;
use crate::stream::Overtaking;
use crate::wire::datagram::{self, Datagram, HeadFlags};
use crate::wire::{Malformed, Order, Request, Stranger};

impl<T: Transports> Engine<T> {
    /// A fault comes with the peer whose stream must be reset.
    #[inline(never)]
    pub(super) fn on_datagram(
        &mut self,
        bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<(), (PeerId, Malformed)> {
        let Engine { cx, ops, cm, .. } = self;
        let datagram = match Datagram::parse(bytes, &cx.name) {
            Ok(Some(datagram)) => datagram,
            Ok(None) => return Ok(()),
            Err(stranger) => {
                cm.on_stranger(cx, Link::Datagram, stranger);
                return Ok(());
            }
        };
        let head = &datagram.head;
        let Ok(known) = cx.peers.find_unless_disowned(head.from.get()) else {
            return Ok(());
        };
        let kept = known.and_then(|peer| cx.kept_way(peer));
        let signature = kept.map_or_else(
            || datagram::signature(&cx.key, head.from.get(), head.to.get()),
            |way| way.signatures.theirs,
        );
        if !head.is_signed(signature) {
            cm.on_stranger(cx, Link::Datagram, Stranger::Key);
            return Ok(());
        }
        let Some(peer) = datagram
            .name()
            .map(|name| cm.introduce(cx, ops, &name))
            .or(known)
        else {
            return Ok(());
        };
        cx.stats.events.datagrams_received += 1;
        let resolved = cx.addresses.confirm(&cx.peers, peer);
        if !resolved.0.is_empty() {
            cm.on_resolved(cx, ops, resolved);
        }
        let is_current = cm.follow_epoch(cx, ops, peer, head.epoch.get()).is_ge();
        cm.on_heard(cx, peer);
        let state = cx.streams.on_datagram(peer);
        if !is_current {
            state.acknowledge();
        } else if !datagram.body.is_empty() || head.flags.contains(HeadFlags::PING) {
            state.on_numbered(head.serial.get());
        }
        cx.schedule.push(peer);
        if is_current && let Err(fault) = self.on_current_datagram(peer, &datagram, sink) {
            return Err((peer, fault));
        }
        Ok(())
    }

    #[inline(always)]
    fn on_current_datagram(
        &mut self,
        peer: PeerId,
        datagram: &Datagram,
        sink: &mut impl CompletionSink,
    ) -> Result<(), Malformed> {
        let Datagram {
            head,
            troubles,
            body,
            ..
        } = datagram;
        let Engine { cx, ops, .. } = self;
        if troubles.throttle != 0 {
            ops.on_throttle(cx, peer, Order(troubles.throttle.get()));
        }
        let stream = &cx.streams[peer];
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
            let mut flags = UpdateFlags::empty();
            flags.set(UpdateFlags::MORE, head.flags.contains(HeadFlags::MORE));
            flags.set(UpdateFlags::WOKEN, head.flags.contains(HeadFlags::WOKEN));
            self.on_heard(peer, Link::Datagram, flags);
        }
        if !body.is_empty() {
            self.on_stream_bytes(peer, head.offset.get(), *body, sink)?;
        }
        if head.flags.contains(HeadFlags::GOODBYE) {
            self.cx.on_goodbye(peer);
        }
        if head.flags.contains(HeadFlags::WILLING) && self.cm.admits(&self.cx, peer) {
            self.cm
                .want(&mut self.cx, &self.ops, peer, Request::Upgrade);
        }
        Ok(())
    }

    fn on_stream_bytes(
        &mut self,
        peer: PeerId,
        mut offset: u64,
        mut bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<(), Malformed> {
        let stream = &self.cx.streams[peer];
        if offset == stream.consumed && !stream.has_partial_frame() {
            let used = self.on_frames(peer, Link::Datagram, bytes, sink)?;
            offset += used as u64;
            bytes = bytes.skip(used);
        }
        if !bytes.is_empty() {
            let consumed = self.cx.streams[peer].consumed;
            let mut reorder = self.cx.streams.start_datagrams(peer).lend_reorder_buffer();
            reorder.receive(consumed, offset, bytes, |run| {
                self.on_frames(peer, Link::Datagram, run, sink)
            })?;
            self.cx.streams.start_datagrams(peer).put_back(reorder);
        }
        Ok(())
    }
}
