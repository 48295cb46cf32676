//! The caller's receives.

use weft_transport::{Buffers, LocalMemory, Transports};

use super::engine::Engine;
use crate::keys::PeerId;
use crate::matching::Receive;
use crate::op::{Filter, FollowUp, OpContext, Peek, RxQueue};
use crate::wire::Request;

impl<T: Transports> Engine<T> {
    #[inline(always)]
    pub fn receive(
        &mut self,
        queue: RxQueue,
        mut filter: Filter,
        buffers: impl LocalMemory,
        op: OpContext,
    ) -> FollowUp {
        let cx = &mut self.cx;
        let mut can_send = true;
        if filter.source != PeerId::ANY {
            filter.source = cx.addresses.resolve(filter.source);
            let peer = &cx.peers[filter.source];
            can_send = peer.dead.is_none() && !peer.name.is_unresolved();
        }
        if can_send && cx.matcher.can_post_at_once(queue) {
            cx.matcher
                .post(queue, Receive::new(filter, buffers.into(), op));
            return FollowUp::None;
        }
        self.match_receive(queue, Receive::new(filter, buffers.into(), op));
        FollowUp::Needed
    }

    #[cold]
    #[inline(never)]
    fn match_receive(&mut self, queue: RxQueue, mut receive: Receive) {
        receive.filter = self.aim_or_ask(queue, receive.filter);
        self.ops.post_receive(&mut self.cx, queue, receive);
    }

    /// Posts a buffer that takes messages until less than `minimum` of it is free.
    pub fn receive_many(
        &mut self,
        queue: RxQueue,
        filter: Filter,
        free: Buffers,
        minimum: usize,
        op: OpContext,
    ) {
        let filter = self.aim_or_ask(queue, filter);
        let receive = self.cx.matcher.add_multi(queue, filter, free, minimum, op);
        self.ops.post_receive(&mut self.cx, queue, receive);
    }

    /// Reports the oldest message that `filter` accepts, or [`Error::NoMessage`](crate::Error::NoMessage).
    pub fn peek(&mut self, queue: RxQueue, filter: Filter, then: Peek, op: OpContext) {
        let filter = self.aim(queue, filter);
        self.ops.peek(&mut self.cx, queue, filter, then, op);
    }

    /// The source, if it is an address that is unresolved.
    #[inline]
    fn unresolved(&self, source: PeerId) -> Option<PeerId> {
        let source = self.cx.addresses.resolve(source);
        self.cx
            .peers
            .get(source)?
            .name
            .is_unresolved()
            .then_some(source)
    }

    /// Resolves the filter's source. The last listener's messages still count as an address's, even if it has exited.
    #[inline]
    fn aim(&mut self, queue: RxQueue, filter: Filter) -> Filter {
        let Some(address) = self.unresolved(filter.source) else {
            return Filter {
                source: self.cx.addresses.resolve(filter.source),
                ..filter
            };
        };
        let former = self
            .cx
            .addresses
            .last_listener(&self.cx.peers, address)
            .map(|source| Filter { source, ..filter });
        former
            .filter(|former| self.has_match(queue, former))
            .unwrap_or(filter)
    }

    /// For a receive that may wait. If nobody is known at its address, a probe finds out who is there.
    #[inline]
    fn aim_or_ask(&mut self, queue: RxQueue, filter: Filter) -> Filter {
        if let Some(address) = self.unresolved(filter.source)
            && self
                .cx
                .addresses
                .last_listener(&self.cx.peers, address)
                .is_none()
        {
            // It leaves with the next poll, so its verdict finds the receive posted.
            self.cm
                .want(&mut self.cx, &self.ops, address, Request::Probe);
        }
        self.aim(queue, filter)
    }

    pub fn has_claimed(&self, context: u64) -> bool {
        self.cx.matcher.has_claimed(context)
    }

    /// Receives the message that a peek with the same context has claimed, or discards it if there are no buffers.
    pub fn receive_claimed(&mut self, buffers: Option<Buffers>, op: OpContext) {
        self.ops.receive_claimed(&mut self.cx, buffers, op);
    }

    pub fn has_unexpected(&self) -> bool {
        self.cx.matcher.unexpected_count() > 0
    }

    /// Whether a receive with this filter would complete without waiting for a new message.
    pub fn has_match(&mut self, queue: RxQueue, filter: &Filter) -> bool {
        self.cx.matcher.find_unexpected(queue, filter).is_some()
    }

    /// Cancels the oldest posted receive that `wanted` picks. Returns whether there was one.
    pub fn cancel_receive(&mut self, wanted: impl Fn(OpContext) -> bool) -> bool {
        self.cx.matcher.cancel(wanted, &mut self.cx.completions)
    }

    /// Drops a context's posted receives with no completion.
    pub fn drop_receives(&mut self, context: u8) {
        self.cx
            .matcher
            .drop_posted(|queue| queue.context() == context.into());
    }

    /// Says how many entries wait in the caller's completion queues, since peers can add to those too.
    #[inline(always)]
    pub fn set_unread(&mut self, entries: usize) {
        if self.cx.matcher.account.set_unread(entries) {
            self.lift_throttles();
        }
    }

    #[cold]
    fn lift_throttles(&mut self) {
        if self.cx.matcher.account.may_lift() {
            self.cx.lift_throttles();
            self.catch_up();
        }
    }
}
