//! What follows a match, or the lack of one, between a receive and a message.

use weft_transport::{Buffers, Transports, View};

use super::table::Operations;
use crate::context::Context;
use crate::keys::PeerId;
use crate::matching::{Body, Message, Receive, Rts};
use crate::op::{Completion, Error, Filter, OpContext, Peek, RxQueue};
use crate::wire::Frame;

#[inline(always)]
fn fill<T: Transports>(cx: &mut Context<T>, receive: Receive, envelope: Completion, bytes: View) {
    match cx.store(&receive.buffers, 0, bytes) {
        Ok(()) => cx.complete(receive.completion(envelope), receive.multi),
        Err(error) => cx.complete(receive.completion(envelope).failed(error), receive.multi),
    }
}

#[inline]
fn keep<T: Transports>(cx: &mut Context<T>, queue: RxQueue, envelope: &Completion, body: Body) {
    let message = Message::new(envelope, body);
    if let Some(order) = cx.matcher.push_unexpected(queue, message) {
        cx.throttle(envelope.source, order);
    }
}

#[inline]
fn release<T: Transports>(cx: &mut Context<T>, message: &Message) {
    if let Some(order) = cx.matcher.account.refund(message.source, message.cost()) {
        cx.throttle(message.source, order);
    }
    if cx.matcher.account.may_lift() {
        cx.lift_throttles();
    }
}

fn discard<T: Transports>(cx: &mut Context<T>, message: Message) {
    if let Body::Rts(rts) = &message.body
        && rts.lost.is_none()
    {
        cx.control(message.source, Frame::fin(rts.id, Ok(())));
    }
    release(cx, &message);
}

impl<T: Transports> Operations<T> {
    /// An eager message has arrived.
    #[inline(never)]
    pub fn on_eager(&self, cx: &mut Context<T>, queue: RxQueue, envelope: Completion, bytes: View) {
        match cx.take_posted(queue, &envelope) {
            Some(receive) => fill(cx, receive, envelope, bytes),
            None => keep(cx, queue, &envelope, Body::copy_of(bytes)),
        }
    }

    /// All of a message has arrived on the heap. A receive may have been posted since its first segment.
    pub(super) fn on_reassembled(
        &self,
        cx: &mut Context<T>,
        queue: RxQueue,
        envelope: Completion,
        bytes: Vec<u8>,
    ) {
        match cx.take_posted(queue, &envelope) {
            Some(receive) => fill(cx, receive, envelope, bytes[..].into()),
            None => keep(cx, queue, &envelope, Body::Large(bytes.into())),
        }
    }

    pub fn on_rts(&mut self, cx: &mut Context<T>, queue: RxQueue, envelope: Completion, rts: Rts) {
        match cx.take_posted(queue, &envelope) {
            Some(receive) => self.pull(cx, receive, envelope, &rts),
            None => keep(cx, queue, &envelope, Body::Rts(rts.into())),
        }
    }

    pub fn on_withdraw(&self, cx: &mut Context<T>, peer: PeerId, id: u64) {
        if let Some(message) = cx.matcher.withdraw(peer, id) {
            cx.control(peer, Frame::fin(id, Err(Error::Cancelled)));
            release(cx, &message);
        }
    }

    /// Gives a receive what has come for it, and leaves it posted if it can take more.
    #[inline]
    pub fn post_receive(&mut self, cx: &mut Context<T>, queue: RxQueue, receive: Receive) {
        let filter = receive.filter;
        if let Some(multi) = receive.multi {
            cx.matcher.post(queue, receive);
            while let Some((message, piece)) =
                cx.matcher
                    .take_for_multi(multi, &filter, &mut cx.completions)
            {
                self.deliver(cx, message, piece);
            }
            if let Some(error) = cx.death_of(filter.source) {
                cx.matcher
                    .fail_receives(filter.source, error, &mut cx.completions);
            }
        } else if let Some(message) = cx.matcher.take_unexpected(queue, &filter) {
            self.deliver(cx, message, receive);
        } else if let Some(error) = cx.death_of(filter.source) {
            cx.matcher.fail(&receive, error, &mut cx.completions);
        } else {
            cx.matcher.post(queue, receive);
        }
    }

    #[inline]
    fn deliver(&mut self, cx: &mut Context<T>, message: Message, receive: Receive) {
        let envelope = message.envelope(receive.op);
        match &message.body {
            Body::Rts(rts) => self.pull(cx, receive, envelope, rts),
            body => fill(cx, receive, envelope, body.stored().into()),
        }
        release(cx, &message);
    }

    pub fn peek(
        &self,
        cx: &mut Context<T>,
        queue: RxQueue,
        filter: Filter,
        then: Peek,
        op: OpContext,
    ) {
        let Some(envelope) = cx.matcher.find_unexpected(queue, &filter) else {
            // Probing a dead peer for ever would be a hang.
            let failure = match cx.death_of(filter.source) {
                Some(error) => Completion::failure(op, error, filter.source),
                None => Completion::failure(op, Error::NoMessage, PeerId::ANY),
            };
            let tag = filter.tag;
            return cx.completions.push_back(Completion { tag, ..failure });
        };
        cx.completions.push_back(Completion { op, ..envelope });
        if let Some(message) = cx.matcher.after_peek(queue, &filter, then, op.context) {
            discard(cx, message);
        }
    }

    pub fn receive_claimed(
        &mut self,
        cx: &mut Context<T>,
        buffers: Option<Buffers>,
        op: OpContext,
    ) {
        match (cx.matcher.take_claimed(op.context), buffers) {
            (None, _) => cx.complete(Completion::success(op).failed(Error::NoMessage), None),
            (Some(message), Some(buffers)) => {
                self.deliver(cx, message, Receive::new(Filter::ALL, buffers, op))
            }
            (Some(message), None) => {
                let envelope = message.envelope(op);
                cx.complete(Completion { len: 0, ..envelope }, None);
                discard(cx, message);
            }
        }
    }

    /// Hands what waited in an address's record to the peer that it now resolves to.
    pub fn on_resolved(&mut self, cx: &mut Context<T>, record: PeerId) {
        let peer = cx.addresses.resolve(record);
        let from = self.queues(cx, record);
        let deferred = std::mem::take(&mut from.deferred);
        let injected = std::mem::take(&mut from.injected);
        let to = self.queues(cx, peer);
        to.deferred.extend(deferred);
        to.injected += injected;
        cx.schedule.push(record);
        cx.schedule.push(peer);
        for (queue, mut receive) in cx.matcher.take_queues_naming(record) {
            if receive.filter.source == record {
                receive.filter.source = peer;
                self.post_receive(cx, queue, receive);
            } else {
                cx.matcher.post(queue, receive);
            }
        }
    }
}
