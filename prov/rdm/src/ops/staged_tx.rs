//! The source of a transfer in pieces. Each piece is copied to a slot, and then offered as a rendezvous of its own, so
//! copies overlap the link's work and each piece may take any carrier.
//!
//! A failure does not cut the exchange short: the rest is announced as lost, and the sink's `Fin` ends it as usual.

use std::ops::Range;
use std::task::Poll;

use weft_transport::{Access, Buffers, Host, Transports};

use super::job::{Job, OpId, Piece, Role, Stage, Then};
use super::pipeline::{Copied, CopyState, Pipeline, WINDOW};
use super::protocol::WORTH_STAGING;
use super::responder::Remote;
use super::table::Operations;
use crate::context::{Context, DeviceWays};
use crate::keys::PeerId;
use crate::op::{CompletionLevel, RxQueue};
use crate::staging::Bound;
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD, Malformed, NO_ID, Targets};

/// Whether a write that no NIC carries out goes in pieces. A target's device memory takes frames only slowly.
/// A silent one from the host keeps to frames, since closing the endpoint waits for those.
pub fn writes_in_pieces<T: Transports>(
    cx: &Context<T>,
    buffers: &Buffers,
    level: CompletionLevel,
) -> bool {
    buffers.device().is_some()
        || cx.device_ways.contains(DeviceWays::EXPECTED)
            && buffers.len() > WORTH_STAGING
            && level != CompletionLevel::Silent
}

impl<T: Transports> Operations<T> {
    /// The job that has the target ask for a pending write's bytes.
    pub(super) fn offer_write(
        &mut self,
        id: OpId,
        targets: Targets,
        queue: RxQueue,
        data: Option<u64>,
    ) -> Job {
        self.pending[id.slot()].stage = Stage::Offered;
        let mut job = Job::write(targets, queue, data, Buffers::EMPTY, Then::Await(id));
        job.flags |= FrameFlags::PIECES | FrameFlags::ACK;
        job.then = Then::Nothing;
        job
    }

    /// Serves a peer's read.
    pub fn on_read(&mut self, cx: &mut Context<T>, read: &Remote) {
        let Some(served) = self.responder.admit_read(cx, read) else {
            return;
        };
        let (flags, len) = (read.header.flags(), served.envelope.len);
        let is_device = served.grant.device().is_some();
        if len > MAX_PAYLOAD && (is_device || flags.contains(FrameFlags::PIECES)) {
            let id = self.add_served(cx, served);
            return self.send_pieces(cx, id, read.id, 0..len, flags);
        }
        if is_device {
            cx.stats.events.device_staged_bytes += len as u64;
        }
        let job = self.responder.reply_to_read(read, served);
        self.respond(cx, read.peer, job);
    }

    /// Begins to send a part of an operation's bytes to the peer's operation `reply`, which has asked with `flags`.
    pub(super) fn send_pieces(
        &mut self,
        cx: &mut Context<T>,
        id: OpId,
        reply: u64,
        left: Range<usize>,
        flags: FrameFlags,
    ) {
        let op = &mut self.pending[id.slot()];
        let (peer, before) = (op.peer, op.stage);
        if let Stage::Exported { len } = before {
            cx.stats.events.device_ipc_bytes -= len as u64;
        }
        let may_export =
            flags.contains(FrameFlags::HANDLE) && cx.device_ways.contains(DeviceWays::PEER_TO_PEER);
        let rest = may_export.then(|| op.device_slice(left.start, left.len()));
        let handle = rest.flatten().and_then(|rest| rest.export());
        op.registration = None;
        op.len = left.end;
        op.moved = left.start;
        op.stage = match handle {
            Some(_) => Stage::Exported { len: left.len() },
            None => Stage::Sending { reply },
        };
        let queues = self.queues(cx, peer);
        queues.announced -= usize::from(matches!(before, Stage::RtsSent));
        if let Some(handle) = handle {
            cx.stats.events.device_ipc_bytes += left.len() as u64;
            let frame = Frame::Handle {
                reply,
                source: id.0,
            };
            return cx.request(peer, frame, FrameFlags::empty(), &handle);
        }
        queues.pipeline().sources.push_back(id);
        cx.schedule.push(peer);
    }

    /// The peer has copied by a handle, which nothing can take back. It learns here whether the bytes were still lent.
    pub fn on_copied(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        source: u64,
        reply: u64,
    ) -> Result<(), Malformed> {
        let op = self.quoted(peer, OpId(source), |stage| {
            matches!(stage, Stage::Exported { .. })
        })?;
        let error = op.memory().err();
        if let Some(error) = error {
            op.fail(error);
        }
        op.stage = Stage::Sent;
        let verdict = Frame::Piece {
            reply,
            source,
            len: (op.len - op.moved) as u64,
            status: error.map_or(0, |error| error as u64),
            id: NO_ID,
            remote: Default::default(),
        };
        Ok(cx.request(peer, verdict, FrameFlags::empty(), &[]))
    }

    /// Starts copies as far as the window allows. `Pending` if it lacks a slot.
    pub(super) fn cut_pieces(&mut self, cx: &mut Context<T>, pipeline: &mut Pipeline) -> Poll<()> {
        while pipeline.outbound() < WINDOW
            && let Some(&id) = pipeline.sources.front()
        {
            let op = &mut self.pending[id.slot()];
            let mut piece = Piece::new(id, op.moved, cx.staging.piece().min(op.len - op.moved));
            let copy = match op.memory() {
                Err(error) => {
                    piece.len = op.len - op.moved;
                    CopyState::Ended(Err(error))
                }
                Ok(_) if op.lends_pieces() => CopyState::Ended(Ok(())),
                Ok(memory) => {
                    let Some(slot) = cx.staging.take(Bound::Out, pipeline.outbound()) else {
                        return Poll::Pending;
                    };
                    let slot = piece.slot.insert(slot);
                    let to = slot.memory(piece.len);
                    match (memory.device(), &op.role) {
                        (Some(device), _) => {
                            slot.pin_for(device);
                            cx.stats.events.device_staged_bytes += piece.len as u64;
                            // SAFETY: the copy ends before the slot is given back.
                            unsafe { device.start(piece.at, Host::Sink(to)) }.into()
                        }
                        (None, Role::Served(served)) => {
                            CopyState::Ended(served.grant.gather(piece.at, to))
                        }
                        (None, _) => CopyState::Ended(Ok(memory.gather(piece.at, to))),
                    }
                }
            };
            op.moved += piece.len;
            if op.moved == op.len {
                pipeline.sources.pop_front();
            }
            pipeline.filling.push_back(Copied { copy, piece });
        }
        Poll::Ready(())
    }

    /// Tells the peer of the pieces that are ready, in order. `Pending` if one is not.
    pub(super) fn offer_pieces(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        pipeline: &mut Pipeline,
    ) -> Poll<()> {
        loop {
            if let Some((id, mut frame)) = pipeline.unsent {
                if let Frame::Piece { remote, .. } = &mut frame
                    && let Ok(own) = self.quoted(peer, id, |_| true)
                {
                    let polled = own.poll_registration(&mut cx.transports);
                    *remote = std::task::ready!(polled).unwrap_or_default();
                }
                pipeline.unsent = None;
                cx.request(peer, frame, FrameFlags::empty(), &[]);
            }
            let Some(first) = pipeline.filling.front_mut() else {
                return Poll::Ready(());
            };
            let copied = std::task::ready!(first.copy.poll());
            let Some(Copied { piece, .. }) = pipeline.filling.pop_front() else {
                continue;
            };
            let (source, len) = (piece.of.0, piece.len as u64);
            let op = &mut self.pending[piece.of.slot()];
            let Stage::Sending { reply } = op.stage else {
                unreachable!("only its last piece ends that stage")
            };
            if piece.at + piece.len == op.len {
                op.stage = Stage::Sent;
            }
            let frame = |id, status| Frame::Piece {
                reply,
                source,
                len,
                status,
                id,
                remote: Default::default(),
            };
            match copied.and_then(|()| op.buffers_of(&piece)) {
                Ok(buffers) => {
                    let context = op.completion.op;
                    let id = self
                        .add(cx, peer, context, CompletionLevel::Silent, buffers)
                        .id;
                    self.queues(cx, peer).announced += 1;
                    let own = &mut self.pending[id.slot()];
                    own.role = Role::Piece(piece.into());
                    own.stage = Stage::RtsSent;
                    if let Some(route) = cx.streams.conn_of(peer).map(|conn| conn.route) {
                        self.register(cx, id, route, Access::Rendezvous);
                    }
                    pipeline.offered += 1;
                    pipeline.unsent = Some((id, frame(id.0, 0)));
                }
                Err(error) => {
                    op.fail(error);
                    cx.request(peer, frame(0, error as u64), FrameFlags::empty(), &[]);
                }
            }
        }
    }
}
