//! Sending messages and posting their receives.

use super::*;

impl Job {
    pub(super) fn post_send(&mut self, id: usize, tag: u64, buffers: Buffers) {
        let (pair, whole) = (self.records[id].pair, span(&self.records[id].block));
        let (peer, options) = (self.peer(pair), self.options(id));
        let mut send = |buffers| self.world.send(pair.0, peer, options, tag, buffers);
        // A long inject is refused while the ring is full. In two parts it is queued.
        let outcome = send(buffers)
            .or_else(|_| send([whole.slice(0, 1), whole.skip(1)].into_iter().collect()));
        self.after_post(id, outcome);
    }

    /// Sends a message whose receive is not posted yet.
    pub fn send(&mut self, pair: Pair, len: usize, style: Style) -> usize {
        let bytes = pattern(self.records.len(), len);
        let (id, buffers) = self.record(pair, style, Check::Send, bytes.clone(), bytes);
        if self.living.contains(&pair.1) {
            self.unposted.entry(pair).or_default().push_back(id);
        }
        self.post_send(id, pair.0 as u64, buffers);
        id
    }

    /// Whether an operation that leaves `demand` with its peer would be refused.
    pub fn is_full(&mut self, pair: Pair, demand: Demand) -> bool {
        let peer = self.peer(pair);
        self.world
            .engine(pair.0)
            .is_full(peer, TxFlags::INJECT, demand)
    }

    /// Posts the receives for what has been sent, and returns the last.
    pub fn receive(&mut self, (from, to): Pair) -> Option<usize> {
        let messages = self.unposted.remove(&(from, to))?;
        messages
            .into_iter()
            .map(|message| self.post_receive((from, to), message, from as u64))
            .reduce(|_, last| last)
    }

    pub(super) fn post_receive(&mut self, (from, to): Pair, message: usize, tag: u64) -> usize {
        let (bytes, split) = (self.records[message].bytes.clone(), message % 5 == 4);
        let buffer = vec![0; bytes.len()];
        let (id, buffers) = self.record(
            (to, from),
            Style { split, ..SENT },
            Check::Receive { message },
            buffer,
            bytes,
        );
        let filter = Filter {
            tag,
            ignore: 0,
            source: self.peer((to, from)),
        };
        if self.records[message].fate != Fate::Ordinary {
            self.records[id].fate = Fate::MayBeCancelled;
        }
        self.world.receive(to, QUEUE, filter, buffers, context(id));
        self.harvest(to);
        id
    }

    /// Posts a receive for a message that `from` never sends.
    pub fn receive_in_vain(&mut self, (from, to): Pair) -> usize {
        let (id, buffers) = self.record(
            (to, from),
            SENT,
            Check::Receive {
                message: usize::MAX,
            },
            vec![],
            vec![],
        );
        let filter = Filter {
            tag: u64::MAX,
            ignore: 0,
            source: self.peer((to, from)),
        };
        self.world.receive(to, QUEUE, filter, buffers, context(id));
        id
    }

    /// Sends a message and posts its receive.
    pub fn message(&mut self, pair: Pair, len: usize, style: Style) -> usize {
        let id = self.send(pair, len, style);
        self.receive(pair);
        id
    }
}
