//! The caller's receives, and how messages reach them.

use super::Engine;
use crate::hello::Verb;
use crate::link::Links;
use crate::matching::{Body, Inbox, Message, Receive};
use crate::mem::{Buffers, Span, View};
use crate::op::{Cause, Completion, Error, Filter, Peek, PeerId, Queue, Token};
use crate::wire::Frame;

/// A buffer that takes many messages.
pub struct Multi {
    queue: Queue,
    filter: Filter,
    pub token: Token,
    free: Span<'static>,
    /// It retires when less than this is free.
    minimum: usize,
    used: bool,
    retired: bool,
    /// Messages that are still coming into it.
    pieces: usize,
}

impl Receive {
    /// The completion for a message that `report` describes.
    #[inline]
    pub(super) fn outcome(&self, report: Completion) -> Completion {
        let len = report.len.min(self.buffers.len());
        let (overflow, error) = (
            report.len - len,
            (len < report.len).then_some(Error::Truncated),
        );
        Completion {
            token: self.token,
            addr: self.buffers.addr(),
            len,
            overflow,
            error,
            ..report
        }
    }
}

impl Message {
    #[inline]
    fn report(&self, token: Token) -> Completion {
        let data = self.has_data.then_some(self.data);
        Completion {
            len: self.body.len(),
            tag: self.tag,
            data,
            source: self.source,
            ..Completion::of(token, None)
        }
    }
}

impl<L: Links> Engine<L> {
    #[inline]
    fn inbox(&mut self, queue: Queue) -> &mut Inbox {
        let index = usize::from(queue.0);
        if index >= self.inboxes.len() {
            self.add_inboxes(index + 1);
        }
        &mut self.inboxes[index]
    }

    #[cold]
    fn add_inboxes(&mut self, count: usize) {
        self.inboxes.resize_with(count, Inbox::default);
    }

    /// The filter with its source resolved. `vacancy` handles a bare name with no occupant.
    #[inline(always)]
    fn aim(
        &mut self,
        queue: Queue,
        filter: Filter,
        vacancy: fn(&mut Self, Queue, Filter) -> Filter,
    ) -> Filter {
        if filter.source == PeerId::ANY || !self.peer(filter.source).name.is_bare() {
            return filter;
        }
        match self.peer(filter.source).occupant {
            PeerId::ANY => vacancy(self, queue, filter),
            source => Filter { source, ..filter },
        }
    }

    /// The latest occupant's messages still count as the place's, even if it has exited.
    #[cold]
    fn look_back(&mut self, queue: Queue, filter: Filter) -> Filter {
        let former = self
            .last_occupant(filter.source)
            .map(|source| Filter { source, ..filter });
        former
            .filter(|former| self.has_match(queue, former))
            .unwrap_or(filter)
    }

    /// For a receive that may wait. If nobody is known at its place, a probe finds out who is there.
    #[cold]
    fn look_back_or_ask(&mut self, queue: Queue, filter: Filter) -> Filter {
        if self.last_occupant(filter.source).is_none() {
            // It leaves with the next poll, so its verdict finds the receive posted.
            self.want(filter.source, Verb::Probe);
        }
        self.look_back(queue, filter)
    }

    pub fn receive(&mut self, queue: Queue, filter: Filter, buffers: Buffers, token: Token) {
        let filter = self.aim(queue, filter, Self::look_back_or_ask);
        let lives = self
            .peers
            .get(filter.source.0 as usize)
            .is_none_or(|peer| peer.dead.is_none());
        let inbox = self.inbox(queue);
        if lives && inbox.unexpected.is_empty() {
            inbox.posted.push(Receive::new(filter, buffers, token));
        } else {
            self.post(queue, Receive::new(filter, buffers, token));
        }
    }

    /// Posts a buffer that takes messages until less than `minimum` of it is free.
    pub fn receive_many(
        &mut self,
        queue: Queue,
        filter: Filter,
        free: Span<'static>,
        minimum: usize,
        token: Token,
    ) {
        let filter = self.aim(queue, filter, Self::look_back_or_ask);
        let multi = Multi {
            queue,
            filter,
            token,
            free,
            minimum,
            used: false,
            retired: false,
            pieces: 0,
        };
        let multi = Some(self.multis.insert(multi) as u32);
        self.post(
            queue,
            Receive {
                multi,
                ..Receive::new(filter, Buffers::EMPTY, token)
            },
        );
    }

    #[inline(never)]
    fn post(&mut self, queue: Queue, receive: Receive) {
        let filter = receive.filter;
        let Some(multi) = receive.multi else {
            return match self.inbox(queue).unexpected.find(&filter) {
                Some(found) => self.deliver_stored(queue, found, receive),
                None => self.await_message(queue, receive),
            };
        };
        self.inbox(queue).posted.push(receive);
        while self
            .multis
            .get(multi as usize)
            .is_some_and(|multi| !multi.retired)
            && let Some(found) = self.inbox(queue).unexpected.find(&filter)
        {
            let len = self.inbox(queue).unexpected.get(found).body.len();
            if let Some(piece) = self.carve(multi, len) {
                self.deliver_stored(queue, found, piece);
            }
        }
        if let Some(error) = self
            .peers
            .get(filter.source.0 as usize)
            .and_then(|peer| peer.dead)
        {
            self.fail_receives(filter.source, error);
        }
    }

    #[inline]
    fn await_message(&mut self, queue: Queue, receive: Receive) {
        match self
            .peers
            .get(receive.filter.source.0 as usize)
            .and_then(|peer| peer.dead)
        {
            Some(error) => self.abandon(&receive, error),
            None => self.inbox(queue).posted.push(receive),
        }
    }

    /// Reports the oldest message that `filter` accepts, or [`Error::NoMessage`].
    pub fn peek(&mut self, queue: Queue, filter: Filter, then: Peek, token: Token) {
        let filter = self.aim(queue, filter, Self::look_back);
        let unexpected = &mut self.inbox(queue).unexpected;
        let Some(found) = unexpected.find(&filter) else {
            // Probing a dead peer for ever would be a hang.
            let dead = self
                .peers
                .get(filter.source.0 as usize)
                .and_then(|peer| peer.dead);
            let report = dead.map_or(Completion::of(token, Some(Error::NoMessage)), |error| {
                Completion::failed(token, error, filter.source)
            });
            return self.completions.push_back(Completion {
                tag: filter.tag,
                ..report
            });
        };
        let report = unexpected.get(found).report(token);
        self.completions.push_back(report);
        if then != Peek::Leave {
            let message = self.inbox(queue).unexpected.remove(found);
            let dropped = if then == Peek::Claim {
                self.claimed.insert(token.context, message)
            } else {
                Some(message)
            };
            dropped
                .into_iter()
                .for_each(|message| self.discard(message));
        }
    }

    pub fn has_claimed(&self, context: u64) -> bool {
        self.claimed.contains_key(&context)
    }

    /// Receives the message that was claimed with the token's context, or discards it if there are no buffers.
    pub fn receive_claimed(&mut self, buffers: Option<Buffers>, token: Token) {
        match (self.claimed.remove(&token.context), buffers) {
            (None, _) => self
                .completions
                .push_back(Completion::of(token, Some(Error::NoMessage))),
            (Some(message), Some(buffers)) => {
                self.deliver(message, Receive::new(Filter::ALL, buffers, token))
            }
            (Some(message), None) => {
                self.completions.push_back(Completion {
                    len: 0,
                    ..message.report(token)
                });
                self.discard(message);
            }
        }
    }

    pub fn has_unexpected(&self) -> bool {
        self.inboxes
            .iter()
            .any(|inbox| !inbox.unexpected.is_empty())
    }

    /// Whether a receive with this filter would complete without waiting for a new message.
    pub fn has_match(&mut self, queue: Queue, filter: &Filter) -> bool {
        self.inbox(queue).unexpected.find(filter).is_some()
    }

    /// Cancels the oldest posted receive whose token `wanted` picks. Returns whether there was one.
    pub fn cancel(&mut self, wanted: impl Fn(Token) -> bool) -> bool {
        let found = self
            .inboxes
            .iter_mut()
            .find_map(|inbox| inbox.posted.remove(|receive| wanted(receive.token)));
        found
            .inspect(|receive| self.abandon(receive, Error::Cancelled))
            .is_some()
    }

    /// Drops a context's posted receives with no completion.
    pub fn drop_receives(&mut self, context: u8) {
        [false, true]
            .into_iter()
            .for_each(|tagged| self.inbox(Queue::new(context, tagged)).posted = Default::default());
    }

    /// Ends a receive that has left its queue with no message.
    fn abandon(&mut self, receive: &Receive, error: Error) {
        let report = Completion {
            tag: receive.filter.tag,
            ..Completion::failed(receive.token, error, receive.filter.source)
        };
        if let Some(multi) = receive.multi {
            let multi = &mut self.multis[multi as usize];
            (multi.retired, multi.pieces) = (true, multi.pieces + 1);
        }
        self.complete(
            Completion {
                addr: receive.buffers.addr(),
                ..report
            },
            receive.multi,
        );
    }

    /// Calls `change` on each receive that names `source`, and keeps the others in order.
    fn rework_receives(&mut self, source: PeerId, change: impl Fn(&mut Self, Queue, Receive)) {
        for index in 0..self.inboxes.len() {
            if self.inboxes[index]
                .posted
                .iter()
                .any(|receive| receive.filter.source == source)
            {
                for receive in self.inboxes[index].posted.take_all() {
                    if receive.filter.source == source {
                        change(self, Queue(index as u8), receive);
                    } else {
                        self.inboxes[index].posted.push(receive);
                    }
                }
            }
        }
    }

    pub(super) fn fail_receives(&mut self, source: PeerId, error: Error) {
        self.rework_receives(source, |engine, _, receive| engine.abandon(&receive, error));
    }

    /// Points the receives that name a bare record at its occupant.
    pub(super) fn redirect_receives(&mut self, bare: PeerId) {
        self.rework_receives(bare, |engine, queue, mut receive| {
            receive.filter.source = engine.resolve(bare);
            engine.post(queue, receive);
        });
    }

    /// The receive for a message that has just arrived.
    #[inline]
    pub(super) fn take_receive(&mut self, queue: Queue, message: &Completion) -> Option<Receive> {
        loop {
            let receive = self.inbox(queue).posted.take(message.tag, message.source)?;
            let Some(multi) = receive.multi else {
                return Some(receive);
            };
            if let Some(piece) = self.carve(multi, message.len) {
                return Some(piece);
            }
        }
    }

    /// Takes room for a message from a multi-receive buffer. A used buffer retires rather than truncate.
    #[inline(never)]
    fn carve(&mut self, id: u32, len: usize) -> Option<Receive> {
        let multi = &mut self.multis[id as usize];
        let piece = (len <= multi.free.len() || !multi.used).then(|| {
            let room = multi.free.slice(0, len.min(multi.free.len()));
            (multi.free, multi.used, multi.pieces) =
                (multi.free.skip(room.len()), true, multi.pieces + 1);
            Receive {
                multi: Some(id),
                ..Receive::new(multi.filter, Buffers::One(room), multi.token)
            }
        });
        if piece.is_none() || multi.free.len() < multi.minimum.max(1) {
            multi.retired = true;
            self.inboxes[usize::from(multi.queue.0)]
                .posted
                .remove(|receive| receive.multi == Some(id));
            if multi.pieces == 0 {
                let token = self.multis.remove(id as usize).token;
                self.completions.push_back(Completion {
                    cause: Cause::Released,
                    ..Completion::of(token, None)
                });
            }
        }
        piece
    }

    /// Reports an operation. The last piece of a retired multi-receive buffer gives the buffer back.
    #[inline]
    pub(super) fn complete(&mut self, mut report: Completion, multi: Option<u32>) {
        if let Some(id) = multi {
            let multi = &mut self.multis[id as usize];
            multi.pieces -= 1;
            if multi.retired && multi.pieces == 0 {
                self.multis.remove(id as usize);
                report.cause = Cause::Last;
            }
        }
        self.completions.push_back(report);
    }

    #[inline]
    pub(super) fn fill_receive(&mut self, receive: Receive, report: Completion, bytes: View) {
        receive.buffers.scatter(0, bytes);
        self.complete(receive.outcome(report), receive.multi);
    }

    #[inline(never)]
    pub(super) fn keep_unexpected(&mut self, queue: Queue, report: &Completion, body: Body) {
        let source = report.source;
        self.unexpected_bytes += body.stored().len();
        let message = Message {
            tag: report.tag,
            data: report.data.unwrap_or(0),
            has_data: report.data.is_some(),
            source,
            body,
        };
        self.inbox(queue).unexpected.push(message);
        if self.unexpected_bytes > self.config.unexpected_budget
            && !self.throttled.contains(&source)
        {
            self.throttled.push(source);
            self.reply(source, Frame::Throttle { on: 1 });
        }
    }

    #[inline]
    fn deliver_stored(&mut self, queue: Queue, found: u32, receive: Receive) {
        let message = self.inbox(queue).unexpected.remove(found);
        self.deliver(message, receive);
    }

    #[inline]
    fn deliver(&mut self, message: Message, receive: Receive) {
        let report = message.report(receive.token);
        match &message.body {
            Body::Offer(offer) => self.pull(receive, report, offer),
            body => self.fill_receive(receive, report, body.stored().into()),
        }
        self.forget_stored(&message);
    }

    fn discard(&mut self, message: Message) {
        if let Body::Offer(offer) = &message.body
            && offer.lost.is_none()
        {
            self.reply(
                message.source,
                Frame::Done {
                    id: offer.id,
                    status: 0,
                },
            );
        }
        self.forget_stored(&message);
    }

    #[inline]
    fn forget_stored(&mut self, message: &Message) {
        self.unexpected_bytes -= message.body.stored().len();
        while self.unexpected_bytes <= self.config.unexpected_budget / 2
            && let Some(id) = self.throttled.pop()
        {
            self.reply(id, Frame::Throttle { on: 0 });
        }
    }
}
