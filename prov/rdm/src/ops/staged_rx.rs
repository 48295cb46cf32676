//! The sink of a transfer in pieces. Each piece is pulled as a rendezvous is, into a slot, and then copied on.

use std::task::Poll;

use weft_transport::{Buffers, Capabilities, Host, Transports, View};

use super::job::{Goal, OpId, Pending, Piece, Role, Stage};
use super::pipeline::{Copied, CopyState, Offer, Pipeline, WINDOW};
use super::responder::Remote;
use super::table::Operations;
use crate::context::{Context, DeviceWays};
use crate::keys::PeerId;
use crate::op::{CompletionLevel, Error};
use crate::staging::Bound;
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD, Malformed, NO_ID};

/// The flags with which to ask a peer for `len` bytes for these buffers.
pub fn wishes<T: Transports>(
    cx: &Context<T>,
    peer: PeerId,
    buffers: &Buffers,
    len: usize,
) -> FrameFlags {
    let Some(device) = buffers.device().filter(|_| len > MAX_PAYLOAD) else {
        return FrameFlags::empty();
    };
    let is_near = |peer| {
        cx.route_to(peer)
            .is_some_and(|route| route.has(Capabilities::SHARED_RING))
    };
    if cx.device_ways.contains(DeviceWays::PEER_TO_PEER)
        && device.contiguous().is_some_and(|span| span.imports())
        && is_near(peer)
    {
        FrameFlags::PIECES | FrameFlags::HANDLE
    } else {
        FrameFlags::PIECES
    }
}

impl<R> Pending<R> {
    /// Asks the peer's operation `id` for the bytes that have yet to be moved.
    pub(super) fn cts(&self, id: u64) -> Frame {
        Frame::Cts {
            id,
            reply: self.id.0,
            from: self.moved as u64,
            to: self.len as u64,
        }
    }

    /// Counts `len` more bytes as announced by the peer's operation `source`.
    fn claim(&mut self, source: u64, len: usize) -> Result<Piece, Malformed> {
        let at = self.claimed();
        if len == 0 || len > self.len - at {
            return Err(Malformed("a piece is outside its operation"));
        }
        let claimed = at + len;
        self.stage = Stage::Taking { source, claimed };
        Ok(Piece::new(self.id, at, len))
    }

    fn claimed(&self) -> usize {
        match self.stage {
            Stage::Taking { claimed, .. } => claimed,
            _ => self.moved,
        }
    }
}

impl<T: Transports> Operations<T> {
    /// Serves a peer's write whose bytes wait to be asked for.
    pub fn on_offered_write(&mut self, cx: &mut Context<T>, write: &Remote) {
        let Some(served) = self.responder.admit_write(cx, write) else {
            return;
        };
        let wish = |buffers| wishes(cx, write.peer, buffers, served.envelope.len);
        let flags = served.grant.buffers().map_or(FrameFlags::empty(), wish);
        let (id, source) = (self.add_served(cx, served), write.id);
        let op = &mut self.pending[id.slot()];
        op.stage = Stage::Taking { source, claimed: 0 };
        cx.request(write.peer, op.cts(source), flags | FrameFlags::PIECES, &[]);
    }

    fn sink(&mut self, peer: PeerId, id: u64) -> Result<&mut Pending<T::Registration>, Malformed> {
        let takes = |stage| matches!(stage, Stage::Requested | Stage::Taking { .. });
        let op = self.quoted(peer, OpId(id), takes)?;
        if let Role::Piece(_) = op.role {
            return Err(Malformed("a piece is cut into pieces"));
        }
        op.registration = None;
        Ok(op)
    }

    /// `rendezvous` has the piece's id and rkeys, or why its bytes are lost.
    pub fn on_piece(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        [reply, source, len]: [u64; 3],
        rendezvous: Result<(u64, weft_transport::RemoteBuffer), Error>,
    ) -> Result<(), Malformed> {
        let piece = self.sink(peer, reply)?.claim(source, len as usize)?;
        let pipeline = self.queues(cx, peer).pipeline();
        match rendezvous {
            Ok((NO_ID, _)) => {
                let copy = CopyState::Ended(Ok(()));
                pipeline.landing.push_back(Copied { copy, piece });
            }
            Ok(_) if piece.len > cx.staging.piece() || pipeline.offers.len() == WINDOW => {
                return Err(Malformed("pieces are too long or too many"));
            }
            Ok((rts, remote)) => pipeline.offers.push_back(Offer { piece, rts, remote }),
            Err(error) => {
                let copy = CopyState::Ended(Err(error));
                pipeline.landing.push_back(Copied { copy, piece });
            }
        }
        cx.schedule.push(peer);
        Ok(())
    }

    pub fn on_handle(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        [reply, source]: [u64; 2],
        handle: View,
    ) -> Result<(), Malformed> {
        let op = self.sink(peer, reply)?;
        let (at, len) = (op.claimed(), op.len - op.claimed());
        if len == 0 {
            return Err(Malformed("a handle has no bytes left to bring"));
        }
        let rest = op.device_slice(at, len);
        let rest = rest.filter(|_| cx.device_ways.contains(DeviceWays::PEER_TO_PEER));
        let Some(started) = rest.and_then(|rest| rest.import(&handle.to_vec())) else {
            cx.request(peer, op.cts(source), FrameFlags::PIECES, &[]);
            return Ok(());
        };
        // The bytes count only once the source has confirmed them, so this piece is empty.
        op.stage = Stage::Taking {
            source,
            claimed: at,
        };
        let (copy, piece) = (started.into(), Piece::new(op.id, at, 0));
        cx.stats.events.device_ipc_bytes += len as u64;
        let landing = &mut self.queues(cx, peer).pipeline().landing;
        landing.push_back(Copied { copy, piece });
        cx.schedule.push(peer);
        Ok(())
    }

    /// Queues the transfers of offered pieces, as far as the window allows. `Pending` if it lacks a slot.
    pub(super) fn pull_pieces(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        pipeline: &mut Pipeline,
    ) -> Poll<()> {
        while pipeline.inbound() < WINDOW
            && let Some(Offer {
                mut piece,
                rts,
                remote,
            }) = pipeline.offers.pop_front()
        {
            let op = &self.pending[piece.of.slot()];
            if op.memory().is_ok() && !op.lends_pieces() {
                piece.slot = cx.staging.take(Bound::In, pipeline.inbound());
                if piece.slot.is_none() {
                    pipeline.offers.push_front(Offer { piece, rts, remote });
                    return Poll::Pending;
                }
            }
            match op.buffers_of(&piece) {
                Ok(buffers) => {
                    let (context, level) = (op.completion.op, CompletionLevel::Silent);
                    let own = self.add_incoming(cx, peer, context, level, buffers);
                    own.role = Role::Piece(piece.into());
                    let id = own.id;
                    self.queue_zero_copy(cx, id, Goal::Rendezvous { rts, remote });
                    pipeline.pulling += 1;
                }
                Err(error) => {
                    cx.control(peer, Frame::fin(rts, Ok(())));
                    let copy = CopyState::Ended(Err(error));
                    pipeline.landing.push_back(Copied { copy, piece });
                }
            }
        }
        Poll::Ready(())
    }

    /// Copies on the pieces that have arrived, and ends the operations that have all of theirs.
    pub(super) fn land_pieces(&mut self, cx: &mut Context<T>, pipeline: &mut Pipeline) {
        for Copied { copy, piece } in &mut pipeline.landing {
            if let CopyState::Due = copy {
                *copy = self.start_landing(cx, piece);
            }
        }
        while let Some(first) = pipeline.landing.front_mut()
            && let Poll::Ready(outcome) = first.copy.poll()
        {
            let op = &mut self.pending[first.piece.of.slot()];
            if let Err(error) = outcome {
                op.fail(error);
            }
            let (id, len) = (op.id, first.piece.len);
            op.moved += len;
            pipeline.landing.pop_front();
            match op.stage {
                Stage::Taking { source, .. } if len == 0 => {
                    let copied = Frame::Copied {
                        source,
                        reply: id.0,
                    };
                    cx.request(op.peer, copied, FrameFlags::empty(), &[]);
                }
                Stage::Taking { source, .. } if op.moved == op.len => {
                    self.finish_sink(cx, id, source)
                }
                _ => {}
            }
        }
    }

    fn start_landing(&self, cx: &mut Context<T>, piece: &mut Piece) -> CopyState {
        let op = &self.pending[piece.of.slot()];
        let (memory, slot) = match (op.memory(), &mut piece.slot) {
            (Ok(memory), Some(slot)) => (memory, slot),
            (memory, _) => return CopyState::Ended(memory.map(drop)),
        };
        let from = slot.memory(piece.len).view();
        match (memory.device(), &op.role) {
            (Some(device), _) => {
                slot.pin_for(device);
                cx.stats.events.device_staged_bytes += piece.len as u64;
                // SAFETY: the copy ends before the slot is given back.
                unsafe { device.start(piece.at, Host::Source(from)) }.into()
            }
            (None, Role::Served(served)) => CopyState::Ended(served.grant.store(piece.at, from)),
            (None, _) => CopyState::Ended(Ok(memory.scatter(piece.at, from))),
        }
    }

    /// Only the initiator of a write learns how the sink has fared.
    fn finish_sink(&mut self, cx: &mut Context<T>, id: OpId, source: u64) {
        let op = &self.pending[id.slot()];
        if let Role::Caller = op.role {
            cx.control(op.peer, Frame::fin(source, Ok(())));
            return self.finish(cx, id, Ok(()));
        }
        let op = self.take(cx, id);
        if let Role::Served(served) = op.role {
            let grant = op.completion.error.map_or(Ok(served.grant), Err);
            self.responder
                .finish_write(cx, source, served.envelope, grant);
        }
    }

    /// Moves a peer's pieces on in both directions.
    #[cold]
    pub fn progress_pieces(&mut self, cx: &mut Context<T>, peer: PeerId) {
        let Some(mut pipeline) = self.queues(cx, peer).pipeline.take() else {
            return;
        };
        self.land_pieces(cx, &mut pipeline);
        let steps = [
            self.pull_pieces(cx, peer, &mut pipeline),
            self.cut_pieces(cx, &mut pipeline),
            self.offer_pieces(cx, peer, &mut pipeline),
        ];
        // No event tells of a copy's end, or of a slot that another engine has given back.
        let has_room = pipeline.outbound() < WINDOW && !pipeline.sources.is_empty();
        if steps.contains(&Poll::Pending) || pipeline.is_copying() || has_room {
            self.is_copying |= pipeline.is_copying();
            cx.schedule.push(peer);
        }
        self.queues(cx, peer).pipeline = (!pipeline.is_empty()).then_some(pipeline);
    }

    /// Returns once no copy touches the memory of any operation.
    pub fn await_copies(&mut self) {
        for (_, op) in &self.pending {
            if let Some(pipeline) = self.peers[op.peer]
                .as_mut()
                .and_then(|all| all.pipeline.as_mut())
            {
                pipeline.await_copies();
            }
        }
    }
}
