//! Operations that are cancelled or abandoned. Their messages have tags of their own, since some never arrive.

use super::*;

/// A message and its receive.
pub struct Doomed {
    pub send: usize,
    pub receive: Option<usize>,
}

fn tag_of(send: usize) -> u64 {
    1 << 32 | send as u64
}

impl Job {
    pub fn send_doomed(&mut self, pair: Pair, len: usize, style: Style) -> Doomed {
        let bytes = pattern(self.records.len(), len);
        let (send, buffers) = self.record(pair, style, Check::Send, bytes.clone(), bytes);
        self.records[send].fate = Fate::MayBeCancelled;
        self.post_send(send, tag_of(send), buffers);
        Doomed {
            send,
            receive: None,
        }
    }

    pub fn receive_doomed(&mut self, doomed: &mut Doomed) {
        if doomed.receive.is_none() {
            let (from, to) = self.records[doomed.send].pair;
            let id = self.post_receive((from, to), doomed.send, tag_of(doomed.send));
            doomed.receive = Some(id);
        }
    }

    pub fn cancel(&mut self, id: usize) {
        let (endpoint, meant) = (self.records[id].pair.0, |op: OpContext| {
            op.context == id as u64
        });
        self.world.call(endpoint, |engine| {
            engine.cancel_receive(meant) || engine.cancel_outgoing(meant)
        });
        self.harvest(endpoint);
    }

    /// Takes the operation's buffer back at once, and reuses it.
    pub fn abandon(&mut self, id: usize) {
        let (endpoint, meant) = (self.records[id].pair.0, |op: OpContext| {
            op.context == id as u64
        });
        if self.outcome(id).is_none() {
            let unposted = self
                .world
                .call(endpoint, |engine| engine.cancel_receive(meant));
            self.world
                .call(endpoint, |engine| engine.abandon_operations(meant));
            self.records[id].fate = if unposted {
                Fate::Unposted
            } else {
                Fate::Abandoned
            };
            self.scribble(id);
            self.harvest(endpoint);
        }
    }

    /// Ends the message, and checks that it has arrived if and only if its sender was told so.
    pub fn conclude(&mut self, doomed: &mut Doomed) {
        // A receive that was abandoned before its message came has left the message for another.
        doomed.receive = doomed
            .receive
            .filter(|id| self.records[*id].fate != Fate::Unposted);
        self.receive_doomed(doomed);
        let (receive, sent) = (doomed.receive.unwrap(), self.wait(doomed.send, DEADLINE));
        if sent.is_some() {
            self.run_for(30 * MILLISECOND);
            self.cancel(receive);
        }
        let received = self.wait(receive, DEADLINE);
        if [doomed.send, receive]
            .iter()
            .all(|id| self.records[*id].fate != Fate::Abandoned)
        {
            assert_eq!(sent, received, "message {}", doomed.send);
        }
    }
}
