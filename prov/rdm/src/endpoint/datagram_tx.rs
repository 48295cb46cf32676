//! A stream's way down while datagrams carry it.

use weft_transport::{Instant, Transports, View};

use super::engine::{Engine, Poller};
use crate::keys::PeerId;
use crate::schedule::Timer;
use crate::stream::Outlet;
use crate::wire::datagram::{Front, HeadFlags};

impl<T: Transports> Engine<T> {
    /// Sends an acknowledgement or a ping if one is due, and as much of the stream as the window allows if
    /// datagrams are its `outlet`.
    #[inline]
    pub(super) fn send_datagrams(&mut self, peer: PeerId, outlet: Option<Outlet>) {
        let stream = &self.cx.streams[peer];
        if stream.is_datagram_due()
            || outlet == Some(Outlet::Datagrams) && stream.retransmit_len() > 0
        {
            self.send_due_datagrams(peer, outlet);
        }
    }

    #[inline(never)]
    fn send_due_datagrams(&mut self, peer: PeerId, outlet: Option<Outlet>) {
        let Engine { cx, ops, cm, .. } = self;
        let mut flags = HeadFlags::empty();
        // Only the end with the lower incarnation asks for a connection, or the two requests would cross.
        let may_ask = cx.peers[peer].name.id() < cx.name.id();
        flags.set(HeadFlags::WILLING, may_ask && cm.admits(cx, peer));
        flags.set(HeadFlags::GOODBYE, cx.closing && !ops.owes_frames(cx, peer));
        flags.set(HeadFlags::WOKEN, self.poller == Poller::Background);
        let premises = cx.keep_way(peer);
        let Some(way) = cx.ways.get(peer, premises) else {
            return cx.streams.stop_datagrams(peer);
        };
        let mut front = Front::new(&cx.name, &cx.peers[peer].name, way.signatures.ours);
        front.head.flags = flags;
        front.set_throttle(cx.matcher.account.order(peer));
        if !cx.streams[peer].knows_us {
            front.set_name(&cx.name);
        }
        // An acknowledgement alone starts no timer.
        let now = outlet.map_or(Instant::ZERO, |_| cx.transports.now());
        let send = |front: &[u8], body: View, arrival| {
            cx.transports.send_datagram(&way.path, front, body, arrival)
        };
        let sent = cx
            .streams
            .send_datagrams(peer, outlet, &mut front, way.max_len, now, send);
        cx.stats.events.datagrams_sent += sent.datagrams;
        cx.stats.events.retransmissions += sent.retransmissions;
        if let Some(at) = sent.timer {
            cx.schedule.set_timer(at, Timer::Retransmit(peer));
        }
        if sent.stalled {
            cx.schedule.push(peer);
        }
    }
}
