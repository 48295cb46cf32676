//! The way down, from the caller's operation to the transport's doorbell.
//!
//! An operation of one frame goes straight into the ring of an open connection. Any other waits in its peer's
//! queues, and [`Engine::progress_tx`] writes it when it can.

use weft_transport::{
    Buffers, Capabilities, ConnId, Host, Link, LocalMemory, RingWrite, Span, Transports,
    UpdateFlags,
};

use super::engine::{Engine, Poller};
use crate::context::offer;
use crate::keys::PeerId;
use crate::op::{
    Completion, CompletionLevel, CompletionSink, Demand, Error, FollowUp, NoSink, TxFlags,
    TxOptions,
};
use crate::ops::{
    Emitted, Outlook, Request, RmaRequest, RmaStart, Stall, Submission, Then, only_frame,
};
use crate::stream::{Carrier, Connection, Departure, Outlet, Path, Phase, Resizing};
use crate::waits::Expected;
use crate::wire::{Frame, FrameFlags, Header, MAX_FRAME, MAX_PAYLOAD};

/// A longer injected message that finds the ring full is refused: waiting for room is quicker than an extra copy.
const KEEP_LIMIT: usize = 1024;

/// What became of a frame that was meant to go straight into the ring.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Written {
    /// The transport has it, or a full window holds it back until the peer's next ring update.
    Done,
    /// It waits for its peer's next turn, to share a doorbell with others.
    Batched,
    /// The transport has not taken it yet.
    Unsent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Blocked {
    /// There is no open connection, it would overtake something, or it must be cut up for a small ring.
    MustQueue,
    RingFull,
}

/// Rings the doorbell. Returns false if the transport has no room.
#[inline(always)]
fn write_ring(transports: &mut impl Transports, carrier: &mut Carrier, write: RingWrite) -> bool {
    let taken = transports.write_ring(carrier.conn().id, write);
    if taken {
        carrier.on_written(write);
    }
    taken
}

impl<T: Transports> Engine<T> {
    /// Sends a message. Only an injected, silent operation fails here for a reason other than [`Error::Again`].
    #[inline(always)]
    pub fn send(
        &mut self,
        peer: PeerId,
        options: TxOptions,
        tag: u64,
        buffers: impl LocalMemory,
        sink: &mut impl CompletionSink,
    ) -> Result<FollowUp, Error> {
        let peer = self.cx.addresses.resolve(peer);
        let TxOptions { op, level, .. } = options;
        let len = buffers.total_len();
        let mut written = Err(Blocked::MustQueue);
        if let Some(buffer) = buffers.contiguous()
            && let Some((header, frame)) = only_frame(&options, tag, len)
        {
            let fill = |room: Span| _ = room.fill(buffer.view());
            written = self.write_frame(peer, options.flags, header, &frame, fill, len);
        }
        let written = match written {
            Ok(written) => written,
            Err(Blocked::RingFull) if options.has(TxFlags::INJECT) && len > KEEP_LIMIT => {
                return Err(Error::Again);
            }
            Err(_) => {
                let submission = Submission {
                    options,
                    request: Request::Send { tag },
                    buffers: buffers.into(),
                };
                return self.send_otherwise(peer, submission);
            }
        };
        let mut follow_up = FollowUp::None;
        if level == CompletionLevel::Delivery {
            follow_up = self.ops.await_ack(&mut self.cx, peer, op, level);
        }
        follow_up |= self.finish_write(peer, written);
        if level == CompletionLevel::Inject {
            follow_up |= offer(
                Completion::success(op),
                sink,
                &mut self.cx.completions,
                || None,
            );
        }
        Ok(follow_up)
    }

    /// Starts a read, a write or an atomic operation. It fails as [`send`](Self::send) does.
    #[inline(always)]
    pub fn rma(
        &mut self,
        peer: PeerId,
        options: TxOptions,
        request: RmaRequest,
        buffers: Buffers,
    ) -> Result<FollowUp, Error> {
        let (peer, len) = (self.cx.addresses.resolve(peer), buffers.len());
        self.has_posted_rma = true;
        let Engine { cx, ops, .. } = self;
        match ops.rma_start(cx, peer, &options, &request, &buffers) {
            RmaStart::Bounce(goal) => {
                cx.streams
                    .count_posted(peer, len, request.sent_len(&buffers));
                let follow_up = ops.bounce(cx, peer, &options, goal, buffers);
                if !self.has_backlog() {
                    return Ok(follow_up);
                } else if !options.has(TxFlags::MORE) {
                    self.catch_up();
                }
                Ok(FollowUp::Needed)
            }
            RmaStart::Emulate(conn) => {
                let job = ops.emulate(cx, peer, &options, request, buffers);
                let written = job.buffers().map(|payload| {
                    let header = job.frame.header(job.flags, options.queue, payload.len());
                    let fill = |room: Span| payload.gather(0, room);
                    self.write_frame(peer, options.flags, header, &job.frame, fill, len)
                });
                let Ok(Ok(written)) = written else {
                    unreachable!("the ring is open and has room")
                };
                let mut follow_up = match job.then {
                    Then::Await(_) => {
                        self.ops
                            .finish_job(&mut self.cx, peer, Outlet::Ring(conn), job.then)
                    }
                    _ => self.cx.expect(peer, Expected::Effect),
                };
                follow_up |= self.finish_write(peer, written);
                Ok(follow_up)
            }
            RmaStart::Queue => self.enqueue(
                peer,
                Submission {
                    options,
                    request: Request::Rma(request),
                    buffers,
                },
            ),
        }
    }

    /// Writes the only frame of an operation on `len` bytes into the ring, and rings the doorbell for it.
    #[inline(always)]
    fn write_frame(
        &mut self,
        peer: PeerId,
        flags: TxFlags,
        header: Header,
        frame: &Frame,
        fill_payload: impl FnOnce(Span),
        len: usize,
    ) -> Result<Written, Blocked> {
        let cx = &mut self.cx;
        let carrier = cx
            .streams
            .carrier_of(peer)
            .filter(|carrier| carrier.conn().phase == Phase::Open(Path::Direct));
        let mut carrier = carrier.ok_or(Blocked::MustQueue)?;
        let is_alone = carrier.conn().ring.all_sent();
        if carrier.append(header, frame).map(fill_payload).is_none() {
            let fits = header.payload_len() <= carrier.conn().ring.max_payload();
            return Err(if fits {
                Blocked::RingFull
            } else {
                Blocked::MustQueue
            });
        }

        let traffic = cx.stats.on(carrier.conn().id.link());
        traffic.count_sent(frame, header.payload_len());
        carrier.count_use(len);

        if flags.contains(TxFlags::MORE) {
            return Ok(Written::Batched);
        }
        let write = carrier.conn().ring.write_of(header.size());
        Ok(match carrier.departure(self.polls) {
            Departure::Now if is_alone && write_ring(&mut cx.transports, &mut carrier, write) => {
                Written::Done
            }
            Departure::Now | Departure::Last => Written::Unsent,
            Departure::AfterCredits if cx.schedule.peer_count() == 0 => Written::Done,
            Departure::AfterCredits if !carrier.conn().ring.is_in_burst(self.polls) => {
                Written::Unsent
            }
            Departure::AfterCredits | Departure::AfterPoll => Written::Batched,
        })
    }

    /// Unless more is to follow, a call also sends what earlier ones have left.
    #[inline(always)]
    fn finish_write(&mut self, peer: PeerId, written: Written) -> FollowUp {
        if written == Written::Done && self.cx.schedule.peer_count() == 0 {
            return FollowUp::None;
        }
        self.schedule(peer, written != Written::Batched)
    }

    #[cold]
    #[inline(never)]
    fn schedule(&mut self, peer: PeerId, at_once: bool) -> FollowUp {
        self.cx.schedule.push(peer);
        if at_once {
            self.catch_up();
        }
        FollowUp::Needed
    }

    /// Whether the peer has asked for no more operations of this kind.
    pub fn is_throttled(&self, peer: PeerId, demand: Demand) -> bool {
        let peer = self.cx.addresses.resolve(peer);
        self.ops.throttle(peer).stops(demand)
    }

    /// Whether an operation to the peer would get [`Error::Again`].
    pub fn is_full(&self, peer: PeerId, flags: TxFlags, demand: Demand) -> bool {
        self.cx.closing
            || self
                .ops
                .is_full(self.cx.addresses.resolve(peer), flags, demand)
    }

    #[cold]
    #[inline(never)]
    fn enqueue(&mut self, peer: PeerId, mut submission: Submission) -> Result<FollowUp, Error> {
        let options = submission.options;
        let is_fetched = submission.has_short_device_source();
        let flags = if is_fetched {
            TxFlags::INJECT
        } else {
            options.flags
        };
        if self.is_full(peer, flags, submission.demand()) {
            return Err(Error::Again);
        }
        let mut failure = self.cx.peers[peer].dead;
        if is_fetched && failure.is_none() {
            failure = self.fetch(&mut submission.buffers).err();
        }
        let Engine { cx, ops, cm, .. } = self;
        if let Some(error) = failure {
            if options.has(TxFlags::INJECT) && options.level == CompletionLevel::Silent {
                return Err(error);
            }
            cx.complete(Completion::failure(options.op, error, peer), None);
            return Ok(FollowUp::Needed);
        }
        if cx.is_connected(peer) {
            // Nothing may overtake this operation while it waits for its turn.
            cx.streams.set_path(peer, Path::Queued);
        } else {
            cm.on_miss(cx, peer);
        }
        cx.streams
            .count_posted(peer, submission.buffers.len(), submission.sent_len());
        ops.submit(cx, peer, submission);
        Ok(self.schedule(peer, !options.has(TxFlags::MORE)))
    }

    #[cold]
    #[inline(never)]
    fn send_otherwise(&mut self, peer: PeerId, message: Submission) -> Result<FollowUp, Error> {
        let sent = self.send_by_datagram(peer, &message);
        if sent == Some(FollowUp::Needed)
            && self.has_backlog()
            && !message.options.has(TxFlags::MORE)
        {
            self.catch_up();
        }
        match sent.or_else(|| self.send_in_segments(peer, &message)) {
            Some(follow_up) => Ok(follow_up),
            None => self.enqueue(peer, message),
        }
    }

    /// Writes an eager message of several frames straight into a shared ring, where the way through the queues would
    /// take as long as copying a frame. `None` if it must queue.
    #[inline(never)]
    fn send_in_segments(&mut self, peer: PeerId, message: &Submission) -> Option<FollowUp> {
        let (&Request::Send { tag }, options) = (&message.request, &message.options) else {
            return None;
        };
        let (bytes, conn) = (
            message.buffers.contiguous()?.view(),
            self.cx.streams.conn_of(peer)?,
        );
        let (len, most) = (bytes.len(), conn.ring.max_payload());
        let is_direct = conn.phase == Phase::Open(Path::Direct)
            && conn.route.has(Capabilities::SHARED_RING)
            && options.level == CompletionLevel::Inject
            && !options.has(TxFlags::FENCE)
            && (most + 1..=conn.ring.eager_limit()).contains(&len)
            && conn
                .ring
                .has_room(len + len.div_ceil(most) * (MAX_FRAME - MAX_PAYLOAD));
        if !is_direct {
            return None;
        }
        let (data, total) = (options.data.unwrap_or(0), len as u64);
        let (mut frame, mut last) = (Frame::Begin { tag, data, total }, Written::Done);
        for at in (0..len).step_by(most) {
            let segment = bytes.slice(at, most.min(len - at));
            let header = frame.header(
                FrameFlags::for_data(options.data),
                options.queue,
                segment.len(),
            );
            let fill = |room: Span| _ = room.fill(segment);
            let Ok(written) = self.write_frame(peer, options.flags, header, &frame, fill, 0) else {
                unreachable!("the ring is open and has room")
            };
            last = written;
            frame = Frame::More {};
        }
        self.cx.complete(Completion::success(options.op), None);
        _ = self.finish_write(peer, last);
        Some(FollowUp::Needed)
    }

    /// Replaces buffers in device memory with a copy, so that the operation goes on like an injected one.
    #[cold]
    fn fetch(&mut self, buffers: &mut Buffers) -> Result<(), Error> {
        let mut copy = vec![0; buffers.len()];
        if let Some(device) = buffers.device() {
            self.cx
                .copy(device, 0, Host::Sink(copy[..].as_mut().into()))?;
            *buffers = copy.into();
        }
        Ok(())
    }

    /// Gives each scheduled peer a turn, then hands out connection slots.
    #[cold]
    #[inline(never)]
    pub(super) fn catch_up(&mut self) {
        self.ops.is_copying = false;
        for _ in 0..self.cx.schedule.peer_count() {
            if let Some(peer) = self.cx.schedule.pop() {
                self.progress_tx(peer);
            }
        }
        while self.cx.schedule.pop_slots() {
            self.cm.serve_round(&mut self.cx, &mut self.ops);
            while let Some(peer) = self.cm.pop_evicted() {
                self.progress_tx(peer);
            }
        }
    }

    /// Moves everything of one peer's as far as it can go now. Only this makes a path direct or a peer idle.
    pub(super) fn progress_tx(&mut self, peer: PeerId) {
        if self.ops.responder.has_unanswered() {
            self.ops.responder.answer_again(&mut self.cx, peer);
        }
        self.progress_ring_sizes(peer);
        if self.cx.streams[peer].is_busy() {
            self.progress_queues(peer);
        }
        if let Some(conn) = self.cx.streams.carrying(peer).map(|conn| conn.id) {
            self.cx.streams.set_path(peer, self.path(peer));
            self.flush(conn);
        }
        self.review_wait(peer);
        if self.is_idle(peer)
            && let Some(rested) = self.cx.streams.rest(peer)
        {
            self.ops.trim(rested);
            self.cm.free(rested);
            if let Some(surplus) = self.cx.streams.free_surplus() {
                self.ops.free(surplus);
            }
        }
    }

    pub(super) fn path(&self, peer: PeerId) -> Path {
        let must_queue = self.cx.closing
            || self.cx.streams[peer].retransmit_len() > 0
            || self.ops.must_queue(peer);
        if must_queue {
            Path::Queued
        } else {
            Path::Direct
        }
    }

    pub(super) fn is_idle(&self, peer: PeerId) -> bool {
        let is_resizing = |conn: &Connection| conn.is_open() && conn.sizing.tx != Resizing::No;
        self.ops.is_settled(&self.cx, peer)
            && !self.cm.is_connecting(peer)
            && !self.cx.streams.conn_of(peer).is_some_and(is_resizing)
    }

    fn progress_queues(&mut self, peer: PeerId) {
        let Engine { cx, ops, cm, .. } = self;
        if ops.has_pieces(peer) {
            ops.progress_pieces(cx, peer);
        }
        let is_waiting = ops.has_deferred(peer) || ops.has_zero_copy(peer);
        if !is_waiting && !ops.has_output(cx, peer) {
            return self.send_datagrams(peer, None);
        }
        let outlet = cx.outlet(peer);
        if is_waiting {
            ops.release_deferred(cx, peer);
            if ops.start_zero_copy(cx, peer, Outlook::Unknown) == Err(Stall::WantsConnection) {
                let outlook = cm.hurry(cx, ops, peer);
                _ = ops.start_zero_copy(cx, peer, outlook);
            }
            self.has_due_copies |= !ops.has_zero_copy(peer)
                && cx.streams.conn_of(peer).is_some_and(|conn| {
                    conn.route.has(Capabilities::SHARED_RING) && ops.has_rma_in_flight(conn.id)
                });
        }
        if let Some(outlet) = outlet.filter(|_| ops.has_output(cx, peer)) {
            self.emit(peer, outlet);
        }
        if outlet == Some(Outlet::Loopback) {
            return self.loop_back(peer);
        }
        self.send_datagrams(peer, outlet);
        if outlet.is_none()
            && let Some(pinged) = self.cm.seek(&mut self.cx, &self.ops, peer)
        {
            self.progress_tx(pinged);
        }
    }

    /// Writes the peer's buffered frames and then its jobs, for as long as the outlet has room.
    fn emit(&mut self, peer: PeerId, outlet: Outlet) {
        if !self.cx.streams.flush_buffered(peer, outlet) || !self.ops.has_jobs(peer) {
            return;
        }
        loop {
            match (self.ops.emit(&mut self.cx, peer, outlet), outlet) {
                (Emitted::Nothing, _) => break,
                // The peer copies out one segment while the next is copied in.
                (Emitted::Segment, Outlet::Ring(conn))
                    if self.cx.streams[conn].route.has(Capabilities::SHARED_RING) =>
                {
                    self.flush(conn);
                }
                _ => {}
            }
        }
        // The last job before a fence has gone, and nothing else would give the peer another turn.
        if !self.ops.has_jobs(peer) && self.ops.has_deferred(peer) {
            self.cx.schedule.push(peer);
        }
    }

    /// Rings the doorbell for what the window allows, and for a ring update if one is owed.
    #[cold]
    #[inline(never)]
    pub(super) fn flush(&mut self, conn: ConnId) {
        let Engine { cx, ops, .. } = self;
        let Some(mut carrier) = cx.streams.carrier(conn) else {
            return;
        };
        let is_woken = self.poller == Poller::Background;
        carrier.review_burst_limit(self.polls, is_woken);
        let mut send = |carrier: &mut Carrier, mut write: RingWrite| {
            carrier.conn().ring.say_more(&mut write, self.polls);
            write.update.flags.set(UpdateFlags::WOKEN, is_woken);
            write_ring(&mut cx.transports, carrier, write)
        };
        let mut taken = true;
        while taken && let Some(write) = carrier.conn().ring.next_write() {
            taken = send(&mut carrier, write);
        }
        if let Some(update) = carrier.next_update(|| ops.has_rma_in_flight(conn)) {
            taken &= send(&mut carrier, update);
        }
        let (peer, ring) = (carrier.conn().peer, &carrier.conn().ring);
        if !taken || ring.has_said_more() && ring.is_in_burst(self.polls) {
            cx.schedule.push(peer);
        } else if ring.has_said_more() && !ring.is_tight(0) && carrier.conn().is_open() {
            // Nothing has followed, and the peer would wake us to find that out.
            if cx.streams[peer].buffered_len() == 0 {
                cx.control(peer, Frame::Nop {});
            }
        }
    }

    /// Consumes what the endpoint has sent to itself.
    fn loop_back(&mut self, peer: PeerId) {
        let frames = self.cx.streams.take_loopback(peer);
        if frames.is_empty() {
            return;
        }
        let consumed = self.on_frames(peer, Link::Loop, frames.view(), &mut NoSink);
        let consumed = consumed.map(|(len, _)| len);
        assert_eq!(consumed, Ok(frames.len()), "our own frames are well formed");
        self.ops.on_ack(&mut self.cx, peer);
        self.cx.schedule.push(peer);
    }
}
