//! What the owner of the streams does for one that datagrams carry.

use weft_transport::{Arrival, Instant, Span, View};

use super::datagrams::{DatagramState, Sent, Turn};
use super::record::Activity;
use super::sender::{Ack, Overtaking};
use super::streams::{Outlet, Streams};
use crate::keys::PeerId;
use crate::wire::Malformed;
use crate::wire::datagram::{Datagram, Front, HeadFlags};

impl Streams {
    #[inline(always)]
    pub fn start_datagrams(&mut self, peer: PeerId) -> &mut DatagramState {
        let buffered = self.streams[peer].activate();
        buffered.datagrams.get_or_insert_with(DatagramState::new)
    }

    pub fn stop_datagrams(&mut self, peer: PeerId) {
        self.streams[peer].activate().datagrams = None;
    }

    /// For bookkeeping that starts nothing, and so leaves a resting peer at rest.
    pub fn datagrams_mut(&mut self, peer: PeerId) -> Option<&mut DatagramState> {
        match &mut self.streams.get_mut(peer)?.activity {
            Activity::Idle => None,
            Activity::Resting(buffered) | Activity::Busy(buffered) => {
                buffered.datagrams.as_deref_mut()
            }
        }
    }

    /// Drops what had come by datagram and made no whole frame, once a ring has repeated it.
    pub fn drop_repeated(&mut self, peer: PeerId) {
        let consumed = self[peer].consumed;
        if let Some(state) = self.datagrams_mut(peer) {
            state.reorder.advance(consumed);
        }
    }

    /// Room for a message of `len` bytes in a frame of `size`, and where that ends in a stream that no connection
    /// carries. `None` if it would overtake a control frame, or too much is unacknowledged.
    #[inline(always)]
    pub fn append_message(
        &mut self,
        peer: PeerId,
        size: usize,
        len: usize,
    ) -> Option<(Span<'_>, u64)> {
        let stream = &mut self.streams[peer];
        let buffered = stream.activate();
        if !buffered.control.is_empty() || !buffered.has_room(Outlet::Datagrams) {
            return None;
        }
        let end = (buffered.retransmit.len() + size) as u64 + stream.acked;
        stream.bytes_sent += len as u64;
        self.usage.count(&mut stream.usage, len);
        Some((stream.activate().retransmit.reserve(size), end))
    }

    /// The peers that have yet to get an acknowledgement which they allowed to be delayed.
    pub fn owed_acks(&self) -> impl Iterator<Item = PeerId> {
        let owed = self
            .streams
            .iter()
            .filter(|(_, stream)| stream.owes_delayed_ack());
        owed.map(|(peer, _)| peer)
    }

    /// Completes `front` and gives it to `send` with each body. The stream's data goes only if datagrams are its
    /// `outlet`.
    #[inline(always)]
    pub fn send_datagrams(
        &mut self,
        peer: PeerId,
        outlet: Option<Outlet>,
        front: &mut Front,
        turn: Turn,
        send: impl FnMut(&[u8], View, Arrival) -> bool,
    ) -> Sent {
        let stream = &mut self.streams[peer];
        front.head.flags.set(HeadFlags::NAMED, !stream.knows_us);
        front.head.epoch = stream.epoch.into();
        front.head.offset = stream.acked.into();
        front.head.consumed = stream.consumed.into();
        let buffered = stream.activate();
        let (retransmit, datagrams) = (&buffered.retransmit, &mut buffered.datagrams);
        let has_data = outlet == Some(Outlet::Datagrams) && !retransmit.is_empty();
        let state = datagrams.get_or_insert_with(DatagramState::new);
        state.send(front, has_data.then(|| retransmit.view()), turn, send)
    }

    /// Notes what a datagram of the current epoch is owed. A resting peer stays at rest if that can wait.
    #[inline(always)]
    pub fn on_datagram(&mut self, peer: PeerId, Datagram { head, body, .. }: &Datagram) {
        let stream = &mut self.streams[peer];
        stream.knows_us = true;
        let (consumed, offset) = (stream.consumed, head.offset.get());
        let is_plain = head.flags.contains(HeadFlags::DELAY_ACK)
            && !head.flags.contains(HeadFlags::MORE)
            && offset == consumed;
        let buffered = match &mut stream.activity {
            Activity::Resting(buffered) if is_plain && buffered.datagrams.is_some() => buffered,
            _ => stream.activate(),
        };
        let state = buffered.datagrams.get_or_insert_with(DatagramState::new);
        if head.flags.contains(HeadFlags::DELAY_ACK) && state.reorder.is_next(consumed, offset) {
            state.on_numbered(head.serial.get(), Ack::Delayed);
        } else if !body.is_empty() || head.flags.contains(HeadFlags::PING) {
            state.on_numbered(head.serial.get(), Ack::AtOnce);
        }
    }

    /// The peer has yet to learn that the stream has started afresh.
    pub fn on_stale_datagram(&mut self, peer: PeerId) {
        self.streams[peer].knows_us = true;
        self.start_datagrams(peer).acknowledge();
    }

    /// Takes the acknowledgement in a busy peer's datagram, and says whether it counted. A connection does its own
    /// accounting.
    #[inline(always)]
    pub fn on_datagram_ack(
        &mut self,
        peer: PeerId,
        ack: &Datagram,
        overtaking: Overtaking,
        now: impl FnOnce() -> Instant,
    ) -> Result<bool, Malformed> {
        let gain = ack.head.consumed.get().checked_sub(self[peer].acked);
        let Some(gain) = gain.filter(|_| self.carrying(peer).is_none()) else {
            return Ok(false);
        };
        let stream = &mut self.streams[peer];
        if gain > stream.retransmit_len() as u64 {
            return Err(Malformed(
                "a datagram acknowledges bytes that were never sent",
            ));
        }
        stream.acked += gain;
        let buffered = stream.activate();
        buffered.retransmit.pop(gain as usize);
        if let Some(state) = &mut buffered.datagrams {
            state.on_ack(ack, gain, overtaking, now);
        }
        Ok(true)
    }
}
