//! A stream's way down while datagrams carry it.

use weft_transport::{Instant, Link, Transports, View};

use super::engine::{Engine, Poller};
use crate::keys::PeerId;
use crate::op::{CompletionLevel, FollowUp, TxFlags};
use crate::ops::{Request, Submission, only_frame};
use crate::schedule::Timer;
use crate::stream::{DatagramState, Outlet, Turn};
use crate::waits::Expected;
use crate::wire::datagram::HeadFlags;

impl<T: Transports> Engine<T> {
    /// Puts a message of one frame straight into a stream that datagrams carry. It leaves at once, unless more is to
    /// follow or there is a backlog, which it then joins. `None` if it must queue.
    #[inline(always)]
    pub(super) fn send_by_datagram(
        &mut self,
        peer: PeerId,
        message: &Submission,
    ) -> Option<FollowUp> {
        let Engine { cx, ops, .. } = self;
        let (Request::Send { tag }, options) = (&message.request, &message.options) else {
            return None;
        };
        let buffer = message.buffers.contiguous()?;
        let (header, frame) = only_frame(options, *tag, buffer.len())?;
        if cx.outlet(peer) != Some(Outlet::Datagrams) || cx.closing || ops.must_queue(peer) {
            return None;
        }
        let (room, end) = cx
            .streams
            .append_message(peer, header.size(), buffer.len())?;
        header.write(&frame, room).fill(buffer.view());
        cx.stats.events.cache_misses += 1;
        cx.stats.on(Link::Datagram).count_sent(&frame, buffer.len());
        ops.complete_at(peer, end, options.op, options.level);
        let mut follow_up = cx.waits.expect(peer, Expected::Answer);
        if options.has(TxFlags::MORE) || self.has_backlog() {
            self.cx.schedule.push(peer);
            return Some(FollowUp::Needed);
        }
        let unawaited = match options.level {
            CompletionLevel::Silent => header.size(),
            _ => 0,
        };
        follow_up |= self.send_due_datagrams(peer, Some(Outlet::Datagrams), unawaited);
        Some(follow_up)
    }

    /// Sends an acknowledgement or a ping if one is due, and as much of the stream as the window allows if
    /// datagrams are its `outlet`.
    #[inline]
    pub(super) fn send_datagrams(&mut self, peer: PeerId, outlet: Option<Outlet>) {
        let stream = &self.cx.streams[peer];
        if stream.is_datagram_due()
            || outlet == Some(Outlet::Datagrams) && stream.retransmit_len() > 0
        {
            _ = self.send_due_datagrams(peer, outlet, 0);
        }
    }

    /// See [`Turn`] for `unawaited`.
    #[inline(never)]
    fn send_due_datagrams(
        &mut self,
        peer: PeerId,
        outlet: Option<Outlet>,
        unawaited: usize,
    ) -> FollowUp {
        let Engine {
            cx, ops, cm, front, ..
        } = self;
        let (mut flags, to) = (HeadFlags::empty(), cx.peers[peer].name.id());
        let premises = cx.premises(peer);
        if cx.ways.get(peer, premises).is_none() {
            cx.keep_way(peer, premises);
        }
        let Some(way) = cx.ways.get(peer, premises) else {
            cx.streams.stop_datagrams(peer);
            return FollowUp::Needed;
        };
        // Only the end with the lower incarnation asks for a connection, or the two requests would cross.
        let may_ask = to < cx.name.id();
        flags.set(HeadFlags::WILLING, may_ask && cm.admits(cx, peer));
        flags.set(HeadFlags::GOODBYE, cx.closing && !ops.owes_frames(cx, peer));
        flags.set(HeadFlags::WOKEN, self.poller == Poller::Background);
        front.address(to, way.signatures.ours, flags);
        front.set_throttle(cx.matcher.account.order(peer));
        // An acknowledgement alone starts no timer.
        let in_flight = || cx.streams[peer].datagrams();
        let is_timed =
            outlet.is_some() || in_flight().is_some_and(DatagramState::has_unacknowledged);
        let turn = Turn {
            max_len: way.max_len,
            now: if is_timed {
                cx.transports.now()
            } else {
                Instant::ZERO
            },
            unawaited,
        };
        let send = |front: &[u8], body: View, arrival| {
            cx.transports.send_datagram(&way.path, front, body, arrival)
        };
        let sent = cx.streams.send_datagrams(peer, outlet, front, turn, send);
        cx.transports.post_datagrams(&way.path);
        cx.stats.events.datagrams_sent += sent.datagrams;
        cx.stats.events.retransmissions += sent.retransmissions;
        if let Some(at) = sent.timer {
            cx.schedule.set_timer(at, Timer::Retransmit(peer));
        }
        if sent.stalled {
            cx.schedule.push(peer);
        }
        if sent.stalled || sent.timer.is_some() {
            FollowUp::Needed
        } else {
            FollowUp::None
        }
    }
}
