//! The owner of posted receives, multi-receive buffers, and unexpected and claimed messages.
//!
//! A message's *envelope* is the completion that it would have in a buffer that is long enough.

use std::collections::VecDeque;

use hashbrown::HashMap;
use slab::Slab;
use weft_transport::{Buffers, Span};

use super::budget::Account;
use super::posted::{MultiId, Posted, Receive};
use super::unexpected::{Body, Message, Unexpected};
use crate::keys::{Freed, PeerId};
use crate::op::{Cause, Completion, Error, Filter, OpContext, Peek, RxQueue};
use crate::wire::Order;

type Completions = VecDeque<Completion>;

#[derive(Default)]
struct Queues {
    posted: Posted,
    unexpected: Unexpected,
}

/// A buffer that takes many messages.
struct Multi {
    queue: RxQueue,
    filter: Filter,
    op: OpContext,
    free: Buffers,
    /// It retires when less than this is free.
    minimum: usize,
    used: bool,
    retired: bool,
    /// Messages that are still coming into it.
    pieces: usize,
}

pub struct Matcher {
    queues: Vec<Queues>,
    /// By the context of the peek that claimed them.
    claimed: HashMap<u64, Message>,
    multis: Slab<Multi>,
    pub account: Account,
}

impl Matcher {
    pub fn new(account: Account) -> Matcher {
        Matcher {
            queues: Vec::new(),
            claimed: HashMap::new(),
            multis: Slab::new(),
            account,
        }
    }

    #[inline]
    fn queues(&mut self, queue: RxQueue) -> &mut Queues {
        let index = usize::from(queue.0);
        if index >= self.queues.len() {
            self.add_queues(index + 1);
        }
        &mut self.queues[index]
    }

    #[cold]
    fn add_queues(&mut self, count: usize) {
        self.queues.resize_with(count, Queues::default);
    }

    /// Whether a new receive needs neither a search nor an allocation.
    #[inline(always)]
    pub fn can_post_at_once(&self, queue: RxQueue) -> bool {
        let queues = self.queues.get(usize::from(queue.0));
        queues.is_some_and(|queues| queues.unexpected.is_empty() && queues.posted.has_room())
    }

    /// Posts a receive. Unless it is a multi-receive buffer, no unexpected message may match it.
    #[inline(always)]
    pub fn post(&mut self, queue: RxQueue, receive: Receive) {
        self.queues(queue).posted.push(receive);
    }

    /// The receive to post for a buffer that takes messages until less than `minimum` of it is free.
    pub fn add_multi(
        &mut self,
        queue: RxQueue,
        filter: Filter,
        free: Buffers,
        minimum: usize,
        op: OpContext,
    ) -> Receive {
        let multi = Multi {
            queue,
            filter,
            op,
            free,
            minimum,
            used: false,
            retired: false,
            pieces: 0,
        };
        let multi = Some(MultiId(self.multis.insert(multi) as u32));
        Receive {
            multi,
            ..Receive::new(filter, Buffers::EMPTY, op)
        }
    }

    /// See [`Posted::take_plain`].
    #[inline(always)]
    pub fn take_plain(
        &mut self,
        queue: RxQueue,
        envelope: &Completion,
    ) -> Option<(Span<'static>, OpContext)> {
        let posted = &mut self.queues.get_mut(usize::from(queue.0))?.posted;
        posted.take_plain(envelope.tag, envelope.source, envelope.len)
    }

    /// The receive for a message that has just arrived.
    #[inline]
    pub fn take_posted(
        &mut self,
        queue: RxQueue,
        envelope: &Completion,
        out: &mut Completions,
    ) -> Option<Receive> {
        loop {
            let posted = &mut self.queues(queue).posted;
            let receive = posted.take(envelope.tag, envelope.source)?;
            let Some(multi) = receive.multi else {
                return Some(receive);
            };
            if let Some(piece) = self.carve(multi, envelope.len, out) {
                return Some(piece);
            }
        }
    }

    /// Takes room for a message from a multi-receive buffer. A used buffer retires rather than truncate.
    #[inline(never)]
    fn carve(&mut self, id: MultiId, len: usize, out: &mut Completions) -> Option<Receive> {
        let multi = &mut self.multis[id.0 as usize];
        let mut piece = None;
        if len <= multi.free.len() || !multi.used {
            let (free, taken) = (&multi.free, len.min(multi.free.len()));
            // SAFETY: the buffer is the application's.
            let (room, rest) =
                unsafe { (free.slice(0, taken), free.slice(taken, free.len() - taken)) };
            multi.free = rest;
            multi.used = true;
            multi.pieces += 1;
            piece = Some(Receive {
                multi: Some(id),
                ..Receive::new(multi.filter, room, multi.op)
            });
        }
        if piece.is_none() || multi.free.len() < multi.minimum.max(1) {
            multi.retired = true;
            let posted = &mut self.queues[usize::from(multi.queue.0)].posted;
            posted.remove(|receive| receive.multi == Some(id));
            if multi.pieces == 0 {
                let op = self.multis.remove(id.0 as usize).op;
                out.push_back(Completion {
                    cause: Cause::Released,
                    ..Completion::success(op)
                });
            }
        }
        piece
    }

    /// Reports an operation. The last piece of a retired multi-receive buffer gives the buffer back.
    #[inline]
    pub fn complete(
        &mut self,
        mut completion: Completion,
        multi: Option<MultiId>,
        out: &mut Completions,
    ) {
        if let Some(MultiId(id)) = multi {
            let multi = &mut self.multis[id as usize];
            multi.pieces -= 1;
            if multi.retired && multi.pieces == 0 {
                self.multis.remove(id as usize);
                completion.cause = Cause::Last;
            }
        }
        out.push_back(completion);
    }

    /// Ends a receive that is in no queue with no message.
    pub fn fail(&mut self, receive: &Receive, error: Error, out: &mut Completions) {
        if let Some(MultiId(id)) = receive.multi {
            self.multis[id as usize].retired = true;
            self.multis[id as usize].pieces += 1;
        }
        let failure = Completion {
            tag: receive.filter.tag,
            addr: receive.buffers.addr(),
            ..Completion::failure(receive.op, error, receive.filter.source)
        };
        self.complete(failure, receive.multi, out);
    }

    /// Cancels the oldest posted receive that `wanted` picks. Returns whether there was one.
    pub fn cancel(&mut self, wanted: impl Fn(OpContext) -> bool, out: &mut Completions) -> bool {
        let take = |queues: &mut Queues| queues.posted.remove(|receive| wanted(receive.op));
        let Some(receive) = self.queues.iter_mut().find_map(take) else {
            return false;
        };
        self.fail(&receive, Error::Cancelled, out);
        true
    }

    /// Drops the posted receives of the queues that `wanted` picks, with no completion.
    pub fn drop_posted(&mut self, wanted: impl Fn(RxQueue) -> bool) {
        for (queue, queues) in (0..=u8::MAX).map(RxQueue).zip(&mut self.queues) {
            if wanted(queue) {
                queues.posted = Posted::default();
            }
        }
    }

    /// Empties each queue in which a receive names `source`. All must be posted again in this order, or ended.
    pub fn take_queues_naming(&mut self, source: PeerId) -> Vec<(RxQueue, Receive)> {
        let mut taken = Vec::new();
        for (queue, Queues { posted, .. }) in (0..=u8::MAX).map(RxQueue).zip(&mut self.queues) {
            if posted.iter().any(|receive| receive.filter.source == source) {
                taken.extend(posted.take_all().map(|receive| (queue, receive)));
            }
        }
        taken
    }

    pub fn fail_receives(&mut self, source: PeerId, error: Error, out: &mut Completions) {
        for (queue, receive) in self.take_queues_naming(source) {
            if receive.filter.source == source {
                self.fail(&receive, error, out);
            } else {
                self.post(queue, receive);
            }
        }
    }

    /// The peer's stream has been reset, so the bytes of its rendezvous messages can no longer be had.
    pub fn on_reset(&mut self, source: PeerId, error: Error, out: &mut Completions) {
        self.fail_receives(source, error, out);
        for message in self.messages().filter(|message| message.source == source) {
            if let Body::Rts(rts) = &mut message.body {
                rts.lost.get_or_insert(error);
            }
        }
        self.account.on_reset(source);
    }

    /// Keeps a message that has no receive. Returns what its sender must now be told.
    #[inline]
    pub fn push_unexpected(&mut self, queue: RxQueue, message: Message) -> Option<Order> {
        let order = self.account.charge(message.source, message.cost());
        self.queues(queue).unexpected.push(message);
        order
    }

    /// The envelope of the oldest message that `filter` accepts.
    pub fn find_unexpected(&mut self, queue: RxQueue, filter: &Filter) -> Option<Completion> {
        let unexpected = &mut self.queues(queue).unexpected;
        let found = unexpected.find(filter)?;
        Some(unexpected.get(found).envelope(OpContext::default()))
    }

    #[inline]
    pub fn take_unexpected(&mut self, queue: RxQueue, filter: &Filter) -> Option<Message> {
        let unexpected = &mut self.queues(queue).unexpected;
        let found = unexpected.find(filter)?;
        Some(unexpected.remove(found))
    }

    /// The next message for a posted multi-receive buffer, with its piece of the buffer.
    pub fn take_for_multi(
        &mut self,
        id: MultiId,
        filter: &Filter,
        out: &mut Completions,
    ) -> Option<(Message, Receive)> {
        let multi = self.multis.get(id.0 as usize);
        let queue = multi.filter(|multi| !multi.retired)?.queue;
        let len = self.find_unexpected(queue, filter)?.len;
        let piece = self.carve(id, len, out)?;
        Some((self.take_unexpected(queue, filter)?, piece))
    }

    /// Acts on the message that a peek has found. Returns one that is to be discarded.
    pub fn after_peek(
        &mut self,
        queue: RxQueue,
        filter: &Filter,
        then: Peek,
        context: u64,
    ) -> Option<Message> {
        if then == Peek::Leave {
            return None;
        }
        let message = self.take_unexpected(queue, filter)?;
        match then {
            Peek::Claim => self.claimed.insert(context, message),
            _ => Some(message),
        }
    }

    pub fn has_claimed(&self, context: u64) -> bool {
        self.claimed.contains_key(&context)
    }

    pub fn take_claimed(&mut self, context: u64) -> Option<Message> {
        self.claimed.remove(&context)
    }

    /// Takes the unexpected `Rts` with this id.
    pub fn withdraw(&mut self, source: PeerId, id: u64) -> Option<Message> {
        let is_it = |message: &Message| {
            message.source == source
                && matches!(&message.body, Body::Rts(rts) if rts.id == id && rts.lost.is_none())
        };
        let take = |queues: &mut Queues| {
            Some(queues.unexpected.remove(queues.unexpected.position(is_it)?))
        };
        self.queues.iter_mut().find_map(take)
    }

    pub fn unexpected_count(&self) -> usize {
        let counts = self.queues.iter().map(|queues| queues.unexpected.len());
        counts.sum()
    }

    fn messages(&mut self) -> impl Iterator<Item = &mut Message> {
        let queues = self.queues.iter_mut();
        let unexpected = queues.flat_map(|queues| queues.unexpected.iter_mut());
        unexpected.chain(self.claimed.values_mut())
    }

    /// The source of each message that is kept.
    pub fn senders(&mut self) -> impl Iterator<Item = PeerId> {
        self.messages().map(|message| message.source)
    }

    /// The source that each posted receive names.
    pub fn awaited(&self) -> impl Iterator<Item = PeerId> {
        let posted = self.queues.iter().flat_map(|queues| queues.posted.iter());
        posted.map(|receive| receive.filter.source)
    }

    pub fn contexts_mut(&mut self) -> impl Iterator<Item = &mut OpContext> {
        let queues = self.queues.iter_mut();
        let posted = queues.flat_map(|queues| queues.posted.contexts_mut());
        posted.chain(self.multis.iter_mut().map(|(_, multi)| &mut multi.op))
    }

    pub fn forget(&mut self, freed: &Freed) {
        self.account.forget(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUEUE: RxQueue = RxQueue::tagged(0);

    fn envelope(tag: u64, source: PeerId, data: u64) -> Completion {
        Completion {
            tag,
            source,
            data: Some(data),
            ..Completion::success(OpContext::default())
        }
    }

    /// Both queues against plain lists, with more classes than there are indexes.
    #[test]
    fn matches_agree_with_a_linear_search() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut matcher, mut receives, mut messages) = (
                Matcher::new(Account::new(super::super::Budget::new(1 << 30), 1 << 30)),
                Vec::new(),
                Vec::new(),
            );
            for step in 0..600 {
                let (tag, source) = (rng.u64(0..16), PeerId::new(rng.usize(0..3)));
                if rng.u64(0..100) < if step / 100 % 2 == 0 { 20 } else { 80 } {
                    let ignore = rng.choice([0, 0, 0, 1, 6, !0]).unwrap();
                    let filter = Filter {
                        tag,
                        ignore,
                        source: if rng.bool() { source } else { PeerId::ANY },
                    };
                    let expected = messages
                        .iter()
                        .position(|(tag, source, _)| filter.accepts(*tag, *source));
                    let op = OpContext {
                        context: step,
                        route: 0,
                    };
                    let found = matcher
                        .take_unexpected(QUEUE, &filter)
                        .and_then(|message| message.envelope(op).data);
                    assert_eq!(
                        found,
                        expected.map(|at| messages.remove(at).2),
                        "seed {seed}"
                    );
                    if found.is_none() {
                        receives.push((filter, step));
                        matcher.post(QUEUE, Receive::new(filter, Buffers::EMPTY, op));
                    }
                } else {
                    let expected = receives
                        .iter()
                        .position(|(filter, _)| filter.accepts(tag, source));
                    let envelope = envelope(tag, source, step);
                    let found = matcher.take_posted(QUEUE, &envelope, &mut VecDeque::new());
                    let found = found.map(|receive| receive.op.context);
                    assert_eq!(
                        found,
                        expected.map(|at| receives.remove(at).1),
                        "seed {seed}"
                    );
                    if found.is_none() {
                        messages.push((tag, source, step));
                        matcher.push_unexpected(
                            QUEUE,
                            Message::new(&envelope, Body::Large([].into())),
                        );
                    }
                }
            }
        }
    }
}
