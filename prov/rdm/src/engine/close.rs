//! Closing the endpoint: delivering what it owes, and saying goodbye.

use hashbrown::HashSet;

use super::Engine;
use super::state::*;
use crate::link::{ConnId, Links};
use crate::op::{Level, PeerId};
use crate::wire::{Frame, LEAVING};

/// The length of a goodbye. No frame that is owed to a peer is as short.
const GOODBYE_LEN: usize = 8;

impl Work {
    /// Whether the peer still lacks something that the caller believes is sent, or that the peer has asked for.
    pub fn is_owing(&self) -> bool {
        let injected =
            |job: &Job| matches!(job.then, Then::Nothing | Then::Complete(_, Level::Silent));
        self.held.len() + self.replies.len() > GOODBYE_LEN
            || self.injected > 0
            || self.queue.iter().any(injected)
            || self
                .deferred
                .iter()
                .any(|(common, ..)| common.inject || common.level == Level::Silent)
    }
}

impl<L: Links> Engine<L> {
    /// Drops the posted receives, and starts to deliver what the caller was told is sent. From now on new
    /// operations get [`Error::Again`](crate::Error::Again), so that other threads cannot put off the end.
    pub fn begin_close(&mut self) {
        self.closing = true;
        for inbox in &mut self.inboxes {
            inbox.posted = Default::default();
        }
        for (_, conn) in &mut self.conns {
            conn.clear = false;
        }
        // The last acknowledgement by datagram may have been lost, and nobody will be here to repeat it.
        for _ in 0..3 {
            self.answer_recent_datagrams();
        }
    }

    /// If nothing is owed to the peer, the answer is a goodbye too.
    fn answer_recent_datagrams(&mut self) {
        for id in self.resting.clone() {
            if let Some(state) = self
                .peer_mut(id)
                .work
                .as_mut()
                .and_then(|work| work.datagrams.as_mut())
            {
                state.answer_due = true;
                self.send_datagrams(id, false);
                self.mark(id);
            }
        }
    }

    /// After `begin_close`: closes the connections that have delivered everything, and says whether all have.
    pub fn is_closed(&mut self) -> bool {
        let ops = self.ops.iter().map(|(_, op)| (op.peer, &op.buffers));
        let shorts = self
            .conns
            .iter()
            .flat_map(|(_, conn)| conn.shorts.iter().map(|short| (conn.peer, &short.buffers)));
        let silent_ops: HashSet<_> = ops
            .chain(shorts)
            .filter(|(_, buffers)| buffers.kept_len() > 0)
            .map(|(peer, _)| peer)
            .collect();
        let owes = |id: PeerId, peer: &Peer| {
            silent_ops.contains(&id) || peer.work.as_deref().is_some_and(Work::is_owing)
        };
        let finished = self
            .conns
            .iter()
            .filter(|(_, conn)| !owes(conn.peer, self.peer(conn.peer)));
        for number in finished
            .map(|(number, _)| number as ConnId)
            .collect::<Vec<_>>()
        {
            match self.conns[number as usize].state {
                State::Open => self.say_goodbye(number),
                State::Draining => {}
                _ => self.disconnect(number),
            }
        }
        self.catch_up();
        let closed = self.conns.iter().all(|(_, conn)| !conn.carries())
            && !self
                .peers
                .iter()
                .any(|(id, peer)| owes(PeerId(id as u32), peer));
        if closed {
            self.answer_recent_datagrams();
        }
        closed
    }

    fn say_goodbye(&mut self, number: ConnId) {
        let id = self.conns[number as usize].peer;
        self.reply_with(id, Frame::Nop {}, LEAVING, &[]);
        self.pump(id);
        self.drain(number);
    }

    /// The peer is closing its endpoint, so its end will be no surprise.
    pub(super) fn on_goodbye(&mut self, id: PeerId) {
        self.leaving.insert(id);
        if self.peer(id).conn == NO_CONN {
            self.vacate(id);
        }
    }

    /// Whether the peer, or the latest occupant of a bare name, has said that it closes its endpoint.
    pub fn has_said_goodbye(&self, id: PeerId) -> bool {
        self.leaving.contains(&self.last_occupant(id).unwrap_or(id))
    }
}
