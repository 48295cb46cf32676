//! Ending things: operations, regions, and the endpoint, which first delivers what it owes.

use hashbrown::HashSet;
use weft_transport::Transports;

use super::engine::Engine;
use crate::keys::PeerId;
use crate::op::OpContext;
use crate::stream::{Connection, Path, Phase, Resizing};
use crate::wire::{Frame, FrameFlags};

impl<T: Transports> Engine<T> {
    /// Cancels one outgoing operation that `wanted` picks, and returns whether there was one to try.
    /// One that has begun goes on. A rendezvous is cancelled only if its receiver has not matched it.
    pub fn cancel_outgoing(&mut self, wanted: impl Fn(OpContext) -> bool) -> bool {
        let peer = self.ops.cancel(&mut self.cx, &wanted);
        if let Some(peer) = peer {
            self.stop_needless_probe(peer);
        }
        self.catch_up();
        peer.is_some()
    }

    fn stop_needless_probe(&mut self, peer: PeerId) {
        if self.cx.peers[peer].name.is_unresolved() && !self.ops.has_deferred(peer) {
            self.cm.stop_connecting(&mut self.cx, &mut self.ops, peer);
        }
    }

    /// Whether an operation that `wanted` picks is under way, with buffers that the engine may touch.
    pub fn is_using(&self, wanted: impl Fn(OpContext) -> bool) -> bool {
        !self.ops.peers_using(&self.cx, &wanted).is_empty()
    }

    /// Gives back at once the buffers of the operations that `wanted` picks, with no help from their peers.
    /// Injected ones go on, and the others may or may not take effect. Each still has a completion.
    pub fn abandon_operations(&mut self, wanted: impl Fn(OpContext) -> bool) {
        for peer in self.ops.peers_using(&self.cx, &wanted) {
            // Only this stops the transport, and the peer, from touching the buffers. The stream loses nothing by it.
            self.cm.disconnect(&mut self.cx, &mut self.ops, peer);
            self.ops.abandon_queued(&mut self.cx, peer, &wanted);
            self.stop_needless_probe(peer);
        }
        self.ops.await_copies();
        self.ops.abandon_pending(&mut self.cx, &wanted);
        self.catch_up();
    }

    /// Calls `change` on the context of everything that has yet to be reported.
    pub fn change_contexts(&mut self, mut change: impl FnMut(&mut OpContext)) {
        self.ops.change_contexts(&mut change);
        for op in self.cx.matcher.contexts_mut() {
            change(op);
        }
    }

    /// Ends access by rkey to a region, and returns whether there was any. After this no NIC or copy touches it.
    pub fn revoke(&mut self, key: u64) -> bool {
        if self.ops.has_incoming() {
            self.ops.await_copies();
        }
        let was_exposed = self.ops.responder.revoke(&mut self.cx, key);
        if was_exposed {
            self.catch_up();
        }
        was_exposed
    }

    /// Drops the posted receives, and starts to deliver what the caller was told is sent. From now on new
    /// operations get [`Error::Again`](crate::Error::Again), so that other threads cannot put off the end.
    pub fn begin_close(&mut self) {
        self.cx.closing = true;
        self.cx.matcher.drop_posted(|_| true);
        let connected: Vec<_> = self.cx.streams.conns().map(|conn| conn.peer).collect();
        for peer in connected {
            self.cx.streams.set_path(peer, Path::Queued);
        }
        // The last acknowledgement by datagram may have been lost, and nobody will be here to repeat it.
        self.acknowledge_recent_datagrams(3);
    }

    /// If nothing is owed to the peer, the acknowledgement is a goodbye too.
    fn acknowledge_recent_datagrams(&mut self, copies: usize) {
        let mut peers = self.cx.streams.resting();
        peers.extend(self.cx.streams.owed_acks());
        peers.sort_unstable();
        peers.dedup();
        for peer in peers.repeat(copies) {
            if self.cx.streams[peer].datagrams().is_some() {
                self.cx.streams.start_datagrams(peer).acknowledge();
                self.send_datagrams(peer, None);
                self.cx.schedule.push(peer);
            }
        }
    }

    /// After `begin_close`: closes the connections that have delivered everything, and says whether all have.
    pub fn poll_closed(&mut self) -> bool {
        let transfers: HashSet<_> = self.ops.owed_transfers(&self.cx).collect();
        let owes = |engine: &Self, peer| {
            transfers.contains(&peer) || engine.ops.owes_frames(&engine.cx, peer)
        };
        let is_moving =
            |conn: &Connection| conn.is_open() && matches!(conn.sizing.tx, Resizing::Moving(_));
        let conns = self.cx.streams.conns().filter(|conn| !is_moving(conn));
        let conns = conns.map(|conn| (conn.peer, conn.phase));
        let finished: Vec<_> = conns.filter(|(peer, _)| !owes(self, *peer)).collect();
        for (peer, phase) in finished {
            match phase {
                Phase::Open(_) => {
                    self.cx
                        .control_with(peer, Frame::Nop {}, FrameFlags::LEAVING, &[]);
                    self.progress_tx(peer);
                    self.cm.drain(&mut self.cx, peer);
                }
                Phase::Draining { .. } => {}
                _ => self.cm.disconnect(&mut self.cx, &mut self.ops, peer),
            }
        }
        self.catch_up();
        // An acknowledgement may still be waiting for its address handle, and the sender for that acknowledgement.
        let is_open = |peer| owes(self, peer) || self.cx.streams[peer].is_datagram_due();
        let closed = self.cx.streams.conns().all(|conn| !conn.carries())
            && !self.cx.peers.iter().any(|(peer, _)| is_open(peer));
        if closed {
            self.acknowledge_recent_datagrams(1);
        }
        closed
    }
}
