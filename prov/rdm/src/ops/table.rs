//! The owner of operations: what waits for each peer and on each connection, and the table of pending ones.

use std::collections::VecDeque;

use slab::Slab;
use weft_transport::{Access, Buffers, ConnId, MAX_RMA_OPS, RemoteBuffer, Route, Transports};

use super::job::*;
use super::pipeline::{Copied, CopyState, Pipeline};
use super::responder::Responder;
use super::rkeys::RkeyCache;
use crate::context::Context;
use crate::keys::{Freed, PeerId, SideTable};
use crate::op::{Completion, CompletionLevel, Demand, Error, FollowUp, OpContext, TxFlags};
use crate::staging::Slot;
use crate::waits::Expected;
use crate::wire::{Frame, Malformed, Order, Throttle};

/// How many operations may be queued to one peer before [`Error::Again`].
pub const QUEUE_LIMIT: usize = 1024;
/// How many one-sided operations may be unanswered before [`Error::Again`]. It bounds the replies that a peer holds.
const REQUEST_LIMIT: usize = 2 * QUEUE_LIMIT;
/// How many bytes of injected operations may be queued to one peer before [`Error::Again`].
const INJECT_LIMIT: usize = 256 << 10;
/// The length of a goodbye. No frame that is owed to a peer is as short.
const GOODBYE_LEN: usize = 8;

/// An operation that ends when the stream is acknowledged up to `offset`.
pub(super) struct Unacked {
    pub offset: u64,
    pub op: OpContext,
    pub level: CompletionLevel,
}

/// A peer's operations.
#[derive(Default)]
pub(super) struct Queues {
    /// Those behind a fence, or to an unresolved address.
    pub deferred: VecDeque<Submission>,
    /// Where the stream must be acknowledged for the fence at the head of `deferred`.
    pub fence: Option<u64>,
    /// A zero-copy write that later operations must not overtake. They wait in `deferred`.
    pub ordered_write: Option<OpId>,
    /// The caller's, in order.
    pub jobs: VecDeque<Job>,
    /// Data that the peer asked for. It takes turns with `jobs`.
    pub responses: VecDeque<Job>,
    pub responses_turn: bool,
    /// The latest of `jobs` to have a turn has passed a long write.
    pub has_passed: bool,
    /// Those that have zero-copy transfers left to start.
    pub zero_copy: VecDeque<OpId>,
    pub unacked: VecDeque<Unacked>,
    pub reassembly: Option<Box<Reassembly>>,
    pub pipeline: Option<Box<Pipeline>>,
    /// How many are [`Pending`], how many of those are outgoing, how many of those wait to be matched, and how
    /// many of those are abandoned.
    pub pending: usize,
    pub outgoing: usize,
    pub announced: usize,
    pub abandoned: usize,
    /// Bytes that were copied for injected operations in `deferred` and `jobs`.
    pub injected: usize,
}

impl Queues {
    pub fn pipeline(&mut self) -> &mut Pipeline {
        self.pipeline.get_or_insert_default()
    }
}

/// A read or write that a transport has.
pub(super) enum Transfer {
    Bounced(Bounced),
    /// This many bytes of a pending operation.
    Chunk(OpId, usize),
}

/// A connection's zero-copy reads and writes.
#[derive(Default)]
pub(super) struct RmaQueue {
    pub in_flight: VecDeque<Transfer>,
    /// The bytes of the chunks among them.
    pub chunk_bytes: usize,
    /// They wait for a place in `in_flight`.
    pub waiting: VecDeque<Bounced>,
    pub rkeys: RkeyCache,
    /// The latest operation that has asked the target to pin its range, and the reply.
    pub pin: Option<(OpId, Option<RemoteBuffer>)>,
}

impl RmaQueue {
    pub fn len(&self) -> usize {
        self.in_flight.len() + self.waiting.len()
    }

    pub fn bounced(&self) -> impl Iterator<Item = &Bounced> {
        let started = self.in_flight.iter().filter_map(|transfer| match transfer {
            Transfer::Bounced(bounced) => Some(bounced),
            Transfer::Chunk(..) => None,
        });
        started.chain(&self.waiting)
    }
}

pub struct Operations<T: Transports> {
    pub(super) peers: SideTable<PeerId, Option<Box<Queues>>>,
    /// The latest from each peer that is, or was, short of room.
    pub(super) orders: SideTable<PeerId, Order>,
    pub(super) conns: SideTable<ConnId, RmaQueue>,
    pub(super) pending: Slab<Pending<T::Registration>>,
    /// How many of those a peer waits for: receives, and its own operations.
    pub(super) incoming: usize,
    serial: u32,
    /// No operation may overtake a write.
    pub(super) is_ordered: bool,
    /// A peer's latest turn has left a copy running.
    pub is_copying: bool,
    pub responder: Responder<T>,
}

impl<T: Transports> Operations<T> {
    pub fn new(responder: Responder<T>) -> Self {
        Operations {
            peers: SideTable::default(),
            orders: SideTable::default(),
            conns: SideTable::default(),
            pending: Slab::new(),
            incoming: 0,
            serial: 0,
            is_ordered: false,
            is_copying: false,
            responder,
        }
    }

    pub fn order_after_writes(&mut self) {
        self.is_ordered = true;
    }

    /// The way to add to a peer's queues, which makes it busy.
    #[inline(always)]
    pub(super) fn queues(&mut self, cx: &mut Context<T>, peer: PeerId) -> &mut Queues {
        cx.streams.activate(peer);
        self.peers[peer].get_or_insert_default()
    }

    pub(super) fn enqueue(&mut self, cx: &mut Context<T>, peer: PeerId, job: Job) {
        let queues = self.queues(cx, peer);
        queues.injected += job.kept_len();
        queues.jobs.push_back(job);
    }

    pub fn respond(&mut self, cx: &mut Context<T>, peer: PeerId, job: Job) {
        self.queues(cx, peer).responses.push_back(job);
    }

    /// Makes an outgoing operation pending.
    #[inline]
    pub(super) fn add(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        op: OpContext,
        level: CompletionLevel,
        buffers: Buffers,
    ) -> &mut Pending<T::Registration> {
        let queues = self.queues(cx, peer);
        queues.pending += 1;
        queues.outgoing += 1;
        self.serial = self.serial.wrapping_add(1);
        let entry = self.pending.vacant_entry();
        let id = OpId(u64::from(self.serial) << 32 | entry.key() as u64);
        entry.insert(Pending {
            id,
            peer,
            completion: Completion::success(op),
            level,
            registration: None,
            len: buffers.len(),
            buffers,
            moved: 0,
            pinned_on: None,
            origin: Origin::Outgoing,
            stage: Stage::Queued,
            role: Role::Caller,
        })
    }

    /// The same for one that a peer waits for.
    pub(super) fn add_incoming(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        op: OpContext,
        level: CompletionLevel,
        buffers: Buffers,
    ) -> &mut Pending<T::Registration> {
        let id = self.add(cx, peer, op, level, buffers).id;
        self.queues(cx, peer).outgoing -= 1;
        self.incoming += 1;
        let op = &mut self.pending[id.slot()];
        op.origin = Origin::Incoming(None);
        op
    }

    pub(super) fn add_served(&mut self, cx: &mut Context<T>, served: Served) -> OpId {
        let (peer, level) = (served.envelope.source, CompletionLevel::Silent);
        let op = self.add_incoming(cx, peer, OpContext::default(), level, Buffers::EMPTY);
        op.len = served.envelope.len;
        op.role = Role::Served(served.into());
        op.id
    }

    pub(super) fn queue_zero_copy(&mut self, cx: &mut Context<T>, id: OpId, goal: Goal) {
        let op = &mut self.pending[id.slot()];
        op.stage = Stage::ZeroCopy { goal, started: 0 };
        let peer = op.peer;
        self.queues(cx, peer).zero_copy.push_back(id);
    }

    /// Begins to register the bytes of a pending operation, if a transport on that route can reach them.
    pub(super) fn register(&mut self, cx: &mut Context<T>, id: OpId, route: Route, access: Access) {
        let op = &mut self.pending[id.slot()];
        // SAFETY: the route says whether its transport can take device memory. A pending operation drops its
        // registration no later than its buffers.
        op.registration = unsafe {
            let range = op.buffers.range(cx.reaches_devices(route));
            range.and_then(|(memory, extent)| {
                let memory = memory.slice(0, op.len);
                let extent = extent.or(op.role.slot().map(Slot::extent));
                let extent = extent.or_else(|| self.responder.regions.extent_around(memory));
                cx.transports.register(route.link, memory, access, extent)
            })
        };
    }

    /// The operation that the peer quotes, if it is at a stage that `expected` accepts.
    pub(super) fn quoted(
        &mut self,
        peer: PeerId,
        id: OpId,
        expected: fn(Stage) -> bool,
    ) -> Result<&mut Pending<T::Registration>, Malformed> {
        let found = self.pending.get_mut(id.slot());
        let found = found.filter(|op| op.id == id && op.peer == peer && expected(op.stage));
        found.ok_or(Malformed("a reply belongs to no operation"))
    }

    pub(super) fn take(&mut self, cx: &mut Context<T>, id: OpId) -> Pending<T::Registration> {
        let op = self.pending.remove(id.slot());
        self.incoming -= usize::from(op.origin != Origin::Outgoing);
        let queues = self.queues(cx, op.peer);
        queues.pending -= 1;
        queues.announced -= usize::from(matches!(op.stage, Stage::RtsSent | Stage::Abandoned));
        queues.outgoing -= usize::from(op.origin == Origin::Outgoing);
        queues.abandoned -= usize::from(matches!(op.stage, Stage::Abandoned));
        if queues.ordered_write.take_if(|write| *write == id).is_some() {
            cx.schedule.push(op.peer);
        }
        if let Some(serial) = op.pinned_on
            && cx.streams[op.peer]
                .conn_with_serial(serial.into())
                .is_some()
        {
            cx.control(op.peer, Frame::Unpin { id: id.0 });
        }
        op
    }

    pub(super) fn finish(&mut self, cx: &mut Context<T>, id: OpId, outcome: Result<(), Error>) {
        let Pending {
            completion,
            level,
            origin,
            peer,
            role,
            ..
        } = self.take(cx, id);
        match role {
            Role::Caller => {}
            Role::Piece(piece) => return self.end_piece(cx, peer, origin, *piece, outcome),
            Role::Served(_) if outcome.is_err() || completion.error.is_some() => return,
            Role::Served(served) => {
                return cx
                    .completions
                    .extend(self.responder.report(served.envelope, &served.grant));
            }
        }
        let multi = match origin {
            Origin::Incoming(multi) => multi,
            Origin::Outgoing => None,
        };
        match outcome {
            Err(error) => cx.complete(completion.failed(error), multi),
            Ok(()) if level == CompletionLevel::Silent && completion.error.is_none() => {}
            Ok(()) => cx.complete(completion, multi),
        }
    }

    /// Leaves a piece that is no longer pending to its peer's next turn.
    #[cold]
    pub(super) fn end_piece(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        origin: Origin,
        piece: Piece,
        outcome: Result<(), Error>,
    ) {
        let pipeline = self.queues(cx, peer).pipeline();
        if origin == Origin::Outgoing {
            pipeline.offered -= 1;
        } else {
            let copy =
                outcome.map_or_else(|error| CopyState::Ended(Err(error)), |()| CopyState::Due);
            pipeline.pulling -= 1;
            pipeline.landing.push_back(Copied { copy, piece });
            // The source cuts its next piece only if it runs, so it is woken if it does not.
            if outcome.is_ok() {
                cx.request_ack(peer);
            }
        }
        cx.schedule.push(peer);
    }

    /// Has the operation complete when the peer has consumed the stream so far.
    pub fn await_ack(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        op: OpContext,
        level: CompletionLevel,
    ) -> FollowUp {
        cx.streams.activate(peer);
        self.complete_at(peer, cx.streams.produced(peer), op, level);
        cx.expect(peer, Expected::Answer)
    }

    /// Has the operation complete when a busy peer has consumed the stream up to `offset`.
    #[inline(always)]
    pub fn complete_at(
        &mut self,
        peer: PeerId,
        offset: u64,
        op: OpContext,
        level: CompletionLevel,
    ) {
        let queues = self.peers[peer].get_or_insert_default();
        queues.unacked.push_back(Unacked { offset, op, level });
    }

    /// The peer may have consumed more of the stream.
    pub fn on_ack(&mut self, cx: &mut Context<T>, peer: PeerId) {
        let acked = cx.streams.acked(peer);
        let unacked = &mut self.queues(cx, peer).unacked;
        while let Some(first) = unacked.front().filter(|first| first.offset <= acked) {
            if first.level != CompletionLevel::Silent {
                cx.completions.push_back(Completion::success(first.op));
            }
            unacked.pop_front();
        }
    }

    pub fn on_throttle(&mut self, cx: &mut Context<T>, peer: PeerId, order: Order) {
        if order > self.orders[peer] {
            self.orders[peer] = order;
            cx.schedule.push(peer);
        }
    }

    /// Leaves the queues of an idle peer room for only a few operations.
    pub fn trim(&mut self, peer: PeerId) {
        if let Some(Some(queues)) = self.peers.get_mut(peer) {
            queues.deferred.shrink_to(0);
            queues.jobs.shrink_to(4);
            queues.responses.shrink_to(0);
            queues.zero_copy.shrink_to(4);
            queues.unacked.shrink_to(4);
        }
    }

    /// Frees the queues of an idle peer.
    pub fn free(&mut self, peer: PeerId) {
        self.peers.get_mut(peer).map(Option::take);
    }

    pub fn forget(&mut self, freed: &Freed) {
        self.peers.forget(freed);
        self.orders.forget(freed);
    }
}

/// Questions.
impl<T: Transports> Operations<T> {
    #[inline]
    pub(super) fn test(&self, peer: PeerId, test: impl FnOnce(&Queues) -> bool) -> bool {
        self.peers[peer].as_deref().is_some_and(test)
    }

    pub(super) fn pending(&self) -> impl Iterator<Item = &Pending<T::Registration>> {
        self.pending.iter().map(|(_, op)| op)
    }

    /// Whether any operation needs more than a place in the stream.
    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether a peer's message is being brought in.
    pub fn has_incoming(&self) -> bool {
        self.incoming > 0
    }

    /// What the peer has no room for.
    #[inline]
    pub fn throttle(&self, peer: PeerId) -> Throttle {
        self.orders[peer].throttle()
    }

    /// The peers that have stopped some of our operations.
    pub fn stopped_by(&self) -> impl Iterator<Item = PeerId> {
        let stops = |(_, order): &(_, &Order)| order.throttle().stops(Demand::Message);
        self.orders.iter().filter(stops).map(|(peer, _)| peer)
    }

    #[inline]
    pub(super) fn has_many_requests(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| {
            queues.outgoing - queues.announced >= REQUEST_LIMIT
        })
    }

    pub fn is_full(&self, peer: PeerId, flags: TxFlags, demand: Demand) -> bool {
        let throttle = self.throttle(peer);
        // Messages that a throttle holds in the queue must leave room for the rest.
        let share = 1 + usize::from(throttle.stops(Demand::Message));
        throttle.stops(demand)
            || demand != Demand::Message && self.has_many_requests(peer)
            || self.test(peer, |queues| {
                queues.jobs.len() + queues.deferred.len() + queues.zero_copy.len()
                    >= share * QUEUE_LIMIT
                    || flags.contains(TxFlags::INJECT) && queues.injected >= share * INJECT_LIMIT
            })
    }

    /// Whether operations wait that only this end's next poll will start.
    pub fn has_parked(&self, cx: &Context<T>, peer: PeerId) -> bool {
        let conn = cx.streams[peer].conn;
        self.has_deferred(peer) && !cx.peers[peer].name.is_unresolved()
            || conn.is_some_and(|conn| !self.conns[conn].waiting.is_empty())
    }

    /// The first of the caller's jobs that the peer has room for. One-sided operations pass messages that must wait.
    pub fn next_job(&self, peer: PeerId) -> Option<usize> {
        let is_stopped = self.throttle(peer).stops(Demand::Message);
        let mut jobs = self.peers[peer].as_ref()?.jobs.iter();
        jobs.position(|job| !(is_stopped && job.frame.starts_message()))
    }

    pub fn has_deferred(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| !queues.deferred.is_empty())
    }

    pub fn has_zero_copy(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| !queues.zero_copy.is_empty())
    }

    #[inline]
    pub fn has_pieces(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| queues.pipeline.is_some())
    }

    pub fn has_jobs(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| {
            !queues.jobs.is_empty() || !queues.responses.is_empty()
        })
    }

    pub fn has_unacked(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| !queues.unacked.is_empty())
    }

    pub fn has_abandoned(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| queues.abandoned > 0)
    }

    pub fn has_rma_in_flight(&self, conn: ConnId) -> bool {
        !self.conns[conn].in_flight.is_empty()
    }

    #[inline]
    pub fn is_rma_full(&self, conn: ConnId) -> bool {
        self.conns[conn].in_flight.len() == MAX_RMA_OPS
    }

    /// Whether the peer has frames to be sent.
    pub fn has_output(&self, cx: &Context<T>, peer: PeerId) -> bool {
        cx.streams[peer].buffered_len() > 0
            || self.next_job(peer).is_some()
            || self.test(peer, |queues| !queues.responses.is_empty())
    }

    /// Whether a new operation must go through the queues.
    #[inline]
    pub fn must_queue(&self, peer: PeerId) -> bool {
        let has_queued = |queues: &Queues| {
            !queues.jobs.is_empty() || !queues.deferred.is_empty() || queues.ordered_write.is_some()
        };
        !self.throttle(peer).is_empty() || self.test(peer, has_queued)
    }

    /// Whether nothing is in flight with the peer, an attempt to connect aside.
    pub fn is_settled(&self, cx: &Context<T>, peer: PeerId) -> bool {
        let waits = |queues: &Queues| {
            queues.pending + queues.deferred.len() + queues.unacked.len() > 0
                || queues.reassembly.is_some()
        };
        cx.streams[peer].is_settled() && !self.has_jobs(peer) && !self.test(peer, waits)
    }

    /// Whether the peer still lacks frames that the caller believes are sent, or that the peer has asked for.
    pub fn owes_frames(&self, cx: &Context<T>, peer: PeerId) -> bool {
        let job = |job: &Job| match job.then {
            Then::Complete(_, level) => level == CompletionLevel::Silent,
            Then::Nothing => true,
            _ => false,
        };
        let deferred = |Submission { options, .. }: &Submission| {
            options.has(TxFlags::INJECT) || options.level == CompletionLevel::Silent
        };
        cx.streams[peer].buffered_len() > GOODBYE_LEN
            || self.test(peer, |queues| {
                queues.injected > 0
                    || queues.jobs.iter().any(job)
                    || queues.deferred.iter().any(deferred)
            })
    }

    /// The peers of injected operations that go by rendezvous or zero-copy.
    pub fn owed_transfers(&self, cx: &Context<T>) -> impl Iterator<Item = PeerId> {
        let pending = self.pending().map(|op| (op.peer, &op.buffers));
        let bounced = cx.streams.conns().flat_map(|conn| {
            let bounced = self.conns[conn.id].bounced();
            bounced.map(|op| (conn.peer, &op.buffers))
        });
        let all = pending.chain(bounced);
        all.filter_map(|(peer, buffers)| (buffers.kept_len() > 0).then_some(peer))
    }

    pub fn queued_count(&self, peer: PeerId) -> usize {
        let queues = self.peers[peer].as_ref();
        queues.map_or(0, |queues| queues.jobs.len() + queues.deferred.len())
    }

    /// How many operations wait to be matched or to get their reply.
    pub fn pending_count(&self, cx: &Context<T>, peer: PeerId) -> usize {
        let conn = cx.streams[peer].conn;
        let bounced = conn.map_or(0, |conn| self.conns[conn].bounced().count());
        bounced + self.peers[peer].as_ref().map_or(0, |queues| queues.pending)
    }

    /// Whether a peer that is settled still counts something.
    pub fn has_leftovers(&self, peer: PeerId) -> bool {
        self.test(peer, |queues| {
            queues.outgoing
                + queues.announced
                + queues.abandoned
                + queues.injected
                + queues.zero_copy.len()
                > 0
                || queues.fence.is_some()
                || queues.pipeline.is_some()
        })
    }
}
