//! Transfers that the transport carries out: the reads of a rendezvous, and plain reads and writes.
//!
//! Whatever cannot go that way, or was cut off by a break, is emulated in the stream instead.

use std::ops::Range;
use std::task::Poll;

use weft_transport::{
    Access, Buffers, Capabilities, ConnId, Link, MAX_RMA_OPS, RemoteAccess, RemoteBuffer, RmaKind,
    RmaOp, Transports,
};

use super::job::*;
use super::protocol::{BOUNCE_BELOW, CHECKED_FROM, WORTH_CONNECTING};
use super::rkeys::{Lookup, RemoteRegion};
use super::staged_rx::wishes;
use super::staged_tx::writes_in_pieces;
use super::table::{Operations, Transfer};
use crate::context::{Context, Rendezvous, offer};
use crate::keys::PeerId;
use crate::op::{Completion, CompletionLevel, CompletionSink, FollowUp, RxQueue};
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD, RkeyTerms, Targets};

/// Whether a peer that datagrams reach will soon have a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlook {
    Unknown,
    Soon,
    NotSoon,
}

/// Why the transfers that are left did not start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    /// An event will give the peer its next turn.
    Wait,
    /// The next is worth a connection. Ask for one, and try again with the [`Outlook`].
    WantsConnection,
}

/// Why a transfer does not start now.
enum Obstacle {
    Stall(Stall),
    Emulate,
}

const WAIT: Obstacle = Obstacle::Stall(Stall::Wait);

impl<T: Transports> Operations<T> {
    /// Starts the peer's pending transfers, in order.
    pub fn start_zero_copy(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        outlook: Outlook,
    ) -> Result<(), Stall> {
        while let Some(&id) = self.queues(cx, peer).zero_copy.front() {
            let way = self.find_way(cx, id, outlook);
            if let Err(obstacle) =
                way.and_then(|(conn, remote)| self.start_chunks(cx, id, conn, remote))
            {
                let op = &self.pending[id.slot()];
                match (obstacle, op.stage) {
                    (Obstacle::Stall(stall), _) => return Err(stall),
                    (_, Stage::ZeroCopy { started, .. }) if started > op.moved => {
                        return Err(Stall::Wait);
                    }
                    _ => self.fall_back(cx, id),
                }
            }
            self.queues(cx, peer).zero_copy.pop_front();
        }
        Ok(())
    }

    fn find_way(
        &mut self,
        cx: &mut Context<T>,
        id: OpId,
        outlook: Outlook,
    ) -> Result<(ConnId, RemoteBuffer), Obstacle> {
        let op = &self.pending[id.slot()];
        let Stage::ZeroCopy { goal, .. } = op.stage else {
            return Err(Obstacle::Emulate);
        };
        // Only a long transfer is worth waiting for a connection or for rkeys.
        let is_device = op.buffers.device().is_some();
        let devices = is_device
            && cx
                .route_to(op.peer)
                .is_some_and(|route| cx.reaches_devices(route));
        // SAFETY: the range is not used.
        let is_long = op.len > MAX_PAYLOAD && unsafe { op.buffers.range(devices) }.is_some();
        if is_device && !is_long {
            return Err(Obstacle::Emulate);
        }
        let wait_if = |worth_it: bool| if worth_it { WAIT } else { Obstacle::Emulate };
        if matches!(goal, Goal::Rendezvous { remote, .. } | Goal::Push { remote, .. } if !is_long || remote.rkeys == [0; 3])
        {
            return Err(Obstacle::Emulate);
        }
        let Some(conn) = cx.streams.conn_of(op.peer).filter(|conn| conn.is_open()) else {
            return Err(match outlook {
                _ if cx.outlet(op.peer).is_none() => wait_if(is_long),
                _ if !is_long || op.len < WORTH_CONNECTING => Obstacle::Emulate,
                Outlook::Unknown => Obstacle::Stall(Stall::WantsConnection),
                outlook => wait_if(outlook == Outlook::Soon),
            });
        };
        let (target, access) = match (goal, goal.target()) {
            (_, Some(needed)) => needed,
            (Goal::Push { remote, .. }, _) if conn.route.has(Capabilities::RKEYS) => {
                return Ok((conn.id, remote));
            }
            (Goal::Push { .. }, _) => return Err(Obstacle::Emulate),
            // Only the peer's `Open` says whether its rendezvous buffers are all still there.
            (Goal::Rendezvous { remote, .. }, _) if conn.has_heard_open() && !conn.heard_stale => {
                return Ok((conn.id, remote));
            }
            _ => return Err(wait_if(!conn.has_heard_open())),
        };
        // A region is often read only once, and then the target's reply comes a round trip sooner than an RDMA read.
        let waits = is_long && (access == RemoteAccess::WRITE || op.len > conn.ring.eager_limit());
        let rkeys = &mut self.conns[conn.id].rkeys;
        match rkeys.lookup(target, access) {
            Lookup::Hit(remote) => return Ok((conn.id, remote)),
            Lookup::OnTerms(remote, terms) => {
                let (conn, op) = (conn.id, &mut self.pending[id.slot()]);
                if terms.contains(RkeyTerms::REPORT_WRITES)
                    && let Stage::ZeroCopy {
                        goal: Goal::Write { end, .. },
                        ..
                    } = &mut op.stage
                {
                    *end = WriteEnd::Reported;
                }
                if !terms.contains(RkeyTerms::PIN_FIRST) {
                    return Ok((conn, remote));
                }
                return match self.poll_pin(cx, id, conn, target, access) {
                    Poll::Ready(Some(remote)) => Ok((conn, remote)),
                    Poll::Ready(None) => Err(Obstacle::Emulate),
                    Poll::Pending => Err(WAIT),
                };
            }
            Lookup::Denied => return Err(Obstacle::Emulate),
            Lookup::Requested => {}
            Lookup::Miss if !waits && !rkeys.is_worth_asking() => {}
            Lookup::Miss => {
                rkeys.on_request(target.key, &mut cx.rng);
                let (key, serial) = (target.key, cx.streams[op.peer].serial.into());
                let request = Frame::RkeyRequest { key, serial };
                cx.request(op.peer, request, FrameFlags::empty(), &[]);
            }
        }
        Err(wait_if(waits))
    }

    /// Hands the transport the rest of the operation, or as much as it takes.
    fn start_chunks(
        &mut self,
        cx: &mut Context<T>,
        id: OpId,
        conn: ConnId,
        remote: RemoteBuffer,
    ) -> Result<(), Obstacle> {
        if cx.rendezvous == Rendezvous::Write
            && cx.streams[conn].route.has(Capabilities::RKEYS)
            && self.pending[id.slot()].buffers.device().is_none()
            && let Stage::ZeroCopy {
                goal: Goal::Rendezvous { rts, .. },
                started: 0,
            } = self.pending[id.slot()].stage
        {
            return match self.invite(cx, id, conn.link(), rts) {
                Poll::Ready(true) => Ok(()),
                Poll::Ready(false) => Err(Obstacle::Emulate),
                Poll::Pending => {
                    cx.schedule.push(cx.streams[conn].peer);
                    Err(WAIT)
                }
            };
        }
        let (op, route) = (&self.pending[id.slot()], cx.streams[conn].route);
        let (limits, devices) = (
            cx.transports.rma_limits(conn, &remote),
            cx.reaches_devices(route),
        );
        // SAFETY: the route says whether its transport can take device memory, and that is never bounced.
        let (Stage::ZeroCopy { goal, started }, Some((memory, _)), Some(limits)) =
            (op.stage, unsafe { op.buffers.range(devices) }, limits)
        else {
            return Err(Obstacle::Emulate);
        };
        let (memory, kind) = (memory.slice(0, op.len), goal.kind(op.level));
        let is_device = op.buffers.device().is_some();
        let can_bounce =
            !is_device && (op.len < CHECKED_FROM || limits.max_unregistered >= limits.max_len);
        if op.registration.is_none()
            && started == 0
            && op.len >= BOUNCE_BELOW
            && (!can_bounce || self.responder.regions.extent_around(memory).is_some())
        {
            let access = match kind {
                RmaKind::Read => Access::Sink,
                _ => Access::Source,
            };
            self.register(cx, id, route, access);
        }
        let (op, queue) = (&mut self.pending[id.slot()], &mut self.conns[conn]);
        let max_len = match op.poll_registration(&mut cx.transports) {
            Poll::Ready(Some(_)) => limits.max_len,
            Poll::Ready(None) if can_bounce => limits.max_len.min(limits.max_unregistered),
            Poll::Ready(None) => return Err(Obstacle::Emulate),
            Poll::Pending => {
                cx.schedule.push(op.peer);
                return Err(WAIT);
            }
        };
        // SAFETY: as above.
        let (Stage::ZeroCopy { started, .. }, Some((memory, _))) =
            (&mut op.stage, unsafe { op.buffers.range(devices) })
        else {
            unreachable!("polling its registration changes neither")
        };
        while *started < op.len {
            if queue.in_flight.len() == MAX_RMA_OPS || queue.chunk_bytes >= limits.window {
                return Err(WAIT);
            }
            let mut len = max_len.min(op.len - *started);
            // The CPU would copy a short last chunk inline.
            if is_device && (1..BOUNCE_BELOW).contains(&(op.len - *started - len)) {
                len -= BOUNCE_BELOW;
            }
            let chunk = RmaOp {
                kind,
                peer: &cx.peers[op.peer].name,
                local: memory.slice(*started, len),
                remote: remote.skip(*started as u64),
                remaining: op.len - *started - len,
            };
            let registration = op.registration.as_ref();
            // SAFETY: an operation with a chunk in flight is neither ended nor emulated until the chunk is done or
            // the connection is closed.
            if !unsafe { cx.transports.post_rma(conn, chunk, registration) } {
                cx.schedule.push(op.peer);
                return Err(WAIT);
            }
            queue.in_flight.push_back(Transfer::Chunk(id, len));
            queue.chunk_bytes += len;
            *started += len;
        }
        Ok(())
    }

    /// Registers a receive's buffer for this message alone, and has the sender write to it. `false` if it cannot be
    /// registered.
    fn invite(&mut self, cx: &mut Context<T>, id: OpId, link: Link, rts: u64) -> Poll<bool> {
        let op = &mut self.pending[id.slot()];
        if op.registration.is_none()
            && let Some(memory) = op.buffers.contiguous()
        {
            let (memory, access) = (memory.slice(0, op.len), Access::Region(RemoteAccess::WRITE));
            // SAFETY: a pending operation drops its registration no later than its buffers.
            op.registration = unsafe { cx.transports.register(link, memory, access, None) };
        }
        let Some(remote) = std::task::ready!(op.poll_registration(&mut cx.transports)) else {
            return Poll::Ready(false);
        };
        op.stage = Stage::Requested;
        let (reply, len) = (id.0, op.len as u64);
        let invite = Frame::Invite {
            id: rts,
            reply,
            len,
            remote,
        };
        cx.request(op.peer, invite, FrameFlags::empty(), &[]);
        Poll::Ready(true)
    }

    /// Sends the part of a message or a write that the peer has asked for with `flags`: as `Data`, which ends a
    /// rendezvous, or in pieces.
    pub(super) fn stream_out(
        &mut self,
        cx: &mut Context<T>,
        id: OpId,
        reply: u64,
        left: Range<usize>,
        flags: FrameFlags,
    ) {
        let op = &self.pending[id.slot()];
        let is_plain = matches!(op.stage, Stage::RtsSent | Stage::Queued)
            && op.buffers.device().is_none()
            && !flags.contains(FrameFlags::PIECES);
        if !is_plain && !matches!(op.role, Role::Piece(_)) {
            return self.send_pieces(cx, id, reply, left, flags);
        }
        let op = self.take(cx, id);
        let (payload, then) = match op.role {
            Role::Piece(mut piece) => {
                let payload = match piece.slot.take() {
                    Some(slot) => Payload::Staged((op.buffers, slot).into()),
                    None => Payload::Buffers(op.buffers),
                };
                self.end_piece(cx, op.peer, op.origin, *piece, Ok(()));
                (payload, Then::Nothing)
            }
            _ => (
                Payload::Buffers(op.buffers),
                Then::Complete(op.completion.op, op.level),
            ),
        };
        let job = Job::data(reply, payload, left, RxQueue::default(), then);
        self.respond(cx, op.peer, job);
    }

    /// Emulates what is left of an operation that has no chunk in flight.
    fn fall_back(&mut self, cx: &mut Context<T>, id: OpId) {
        let op = &mut self.pending[id.slot()];
        let (Stage::ZeroCopy { goal, .. } | Stage::Interrupted(goal)) = op.stage else {
            return;
        };
        let (peer, then) = (op.peer, Then::Await(id));
        op.registration = None;
        op.stage = Stage::Queued;
        match goal {
            Goal::Rendezvous { rts, .. } => {
                op.stage = Stage::Requested;
                cx.request(
                    peer,
                    op.cts(rts),
                    wishes(cx, peer, &op.buffers, op.len),
                    &[],
                );
            }
            // The receiver does not know how much was written.
            Goal::Push { reply, .. } => {
                let len = op.len;
                self.stream_out(cx, id, reply, 0..len, FrameFlags::empty());
            }
            Goal::Write {
                target,
                queue,
                data,
                ..
            } => {
                let job = if writes_in_pieces(cx, &op.buffers, op.level) {
                    self.offer_write(id, Targets::one(target), queue, data)
                } else {
                    let buffers = std::mem::replace(&mut op.buffers, Buffers::EMPTY);
                    Job::write(Targets::one(target), queue, data, buffers, then)
                };
                self.enqueue(cx, peer, job);
            }
            Goal::Read { target, queue } => {
                let mut job = Job::read(Targets::one(target), queue, then);
                job.flags |= wishes(cx, peer, &op.buffers, op.len);
                self.enqueue(cx, peer, job)
            }
        }
    }

    /// The connection's oldest transfer is done.
    #[inline(never)]
    pub fn on_rma_done(
        &mut self,
        cx: &mut Context<T>,
        conn: ConnId,
        sink: &mut impl CompletionSink,
    ) -> FollowUp {
        // An earlier event of the batch may have closed the connection.
        let Some(transfer) = self.conns[conn].in_flight.pop_front() else {
            return FollowUp::None;
        };
        let peer = cx.streams[conn].peer;
        let follow_up = match transfer {
            Transfer::Bounced(done) => {
                let (op, traffic) = (done.op, cx.stats.on(conn.link()));
                traffic.direct_bytes += done.buffers.len() as u64;
                done.goal.count_done(traffic, done.buffers.len());
                match done.level {
                    CompletionLevel::Silent => FollowUp::None,
                    _ => offer(Completion::success(op), sink, &mut cx.completions, || None),
                }
            }
            Transfer::Chunk(id, len) => {
                self.on_chunk_done(cx, conn, id, len);
                FollowUp::Needed
            }
        };
        if !self.conns[conn].waiting.is_empty() {
            self.start_bounced(cx, conn);
        }
        // A fence, a longer transfer or a drain may have waited for it.
        if cx.streams[peer].is_busy() || !cx.streams[conn].is_open() {
            cx.schedule.push(peer);
        }
        follow_up
    }

    fn on_chunk_done(&mut self, cx: &mut Context<T>, conn: ConnId, id: OpId, len: usize) {
        let op = &mut self.pending[id.slot()];
        let traffic = &mut cx.stats.links[conn.link() as usize];
        self.conns[conn].chunk_bytes -= len;
        op.moved += len;
        traffic.direct_bytes += len as u64;
        if op.buffers.device().is_some() {
            cx.stats.events.device_direct_bytes += len as u64;
        }
        let (Stage::ZeroCopy { goal, .. }, true) = (op.stage, op.moved == op.len) else {
            return;
        };
        goal.count_done(traffic, op.len);
        let peer = op.peer;
        match goal {
            Goal::Write {
                target,
                queue,
                data,
                end: WriteEnd::Reported,
            } => {
                op.stage = Stage::Queued;
                op.registration = None;
                op.buffers = Buffers::EMPTY;
                let (targets, then) = (Targets::one(target), Then::Await(id));
                let mut notice = Job::write(targets, queue, data, Buffers::EMPTY, then);
                notice.flags |= FrameFlags::PLACED;
                return self.enqueue(cx, peer, notice);
            }
            Goal::Rendezvous { rts, .. } => cx.control(peer, Frame::fin(rts, Ok(()))),
            Goal::Push { reply, .. } => cx.control(peer, Frame::fin(reply, Ok(()))),
            _ => {}
        }
        self.finish(cx, id, Ok(()));
    }

    /// Takes back the transfers of a connection that the transport has closed.
    pub fn on_closed(&mut self, cx: &mut Context<T>, peer: PeerId, conn: ConnId) {
        self.responder.on_closed(conn);
        let queue = self
            .conns
            .get_mut(conn)
            .map(std::mem::take)
            .unwrap_or_default();
        let mut bounced = queue.waiting;
        for transfer in queue.in_flight.into_iter().rev() {
            match transfer {
                Transfer::Bounced(op) => bounced.push_front(op),
                Transfer::Chunk(id, _) => {
                    let op = &mut self.pending[id.slot()];
                    let Stage::ZeroCopy { goal, started } = op.stage else {
                        continue;
                    };
                    op.stage = Stage::Interrupted(goal);
                    // Only an operation with all its chunks started has left the queue.
                    if started == op.len {
                        self.queues(cx, peer).zero_copy.push_front(id);
                    }
                }
            }
        }
        self.make_pending(cx, peer, bounced);
    }

    pub fn on_rkey_reply(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        key: u64,
        serial: u64,
        region: RemoteRegion,
    ) {
        let Some(conn) = cx.streams[peer].conn_with_serial(serial) else {
            return;
        };
        if !self.conns[conn].rkeys.on_reply(key, region) {
            return;
        }
        // No such region, for now: send what waited to the target, and ask again next time.
        if region.len == 0 {
            _ = self.start_zero_copy(cx, peer, Outlook::Soon);
            self.conns[conn].rkeys.on_gone(key);
        }
        cx.schedule.push(peer);
    }

    pub fn on_rkey_revoke(&mut self, cx: &mut Context<T>, peer: PeerId, key: u64) {
        if let Some(conn) = cx.streams[peer].conn {
            self.conns[conn].rkeys.on_gone(key);
            let pending = &self.pending;
            self.conns[conn].pin.take_if(|(id, reply)| {
                let stage = pending.get(id.slot()).map(|op| op.stage);
                reply.is_some()
                    && matches!(stage, Some(Stage::ZeroCopy { goal, .. }) if goal.target().is_some_and(|(target, _)| target.key == key))
            });
            cx.schedule.push(peer);
        }
    }
}
