//! Messages that stay with their sender until they are matched.
//!
//! The sender's `Rts` has the rkeys. The receiver reads the bytes and sends `Fin`, or asks for them with `Cts`, or
//! sends its own rkeys in an `Invite`.

use std::ops::Range;
use std::task::Poll;

use weft_transport::{Access, Buffers, Capabilities, RemoteBuffer, Transports};

use super::job::{Goal, Job, OpId, Origin, Payload, Stage, Then};
use super::protocol::{SendProtocol, THROTTLED_EAGER, UNCONNECTED_EAGER, WORTH_CONNECTING};
use super::table::Operations;
use crate::context::Context;
use crate::keys::PeerId;
use crate::matching::{Receive, Rts};
use crate::op::{Completion, CompletionLevel, Error};
use crate::stream::Outlet;
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD, Malformed, Throttle};

impl<T: Transports> Operations<T> {
    /// Settles the protocol of a message that has not begun, now that its outlet is known.
    pub(super) fn choose_protocol(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        outlet: Outlet,
        job: &mut Job,
    ) {
        let (Frame::Eager { tag, data }, Payload::Buffers(buffers), &Then::Complete(op, level)) =
            (job.frame, &mut job.payload, &job.then)
        else {
            return;
        };
        let eager_limit = match outlet {
            _ if self.throttle(peer).contains(Throttle::RENDEZVOUS) => THROTTLED_EAGER,
            Outlet::Ring(conn) => cx.streams[conn].ring.eager_limit(),
            _ => UNCONNECTED_EAGER,
        };
        let (len, total) = (buffers.len(), buffers.len() as u64);
        match SendProtocol::choose(buffers, level, eager_limit) {
            SendProtocol::Eager if len <= cx.streams.max_payload(outlet) => return,
            SendProtocol::Eager | SendProtocol::Segmented => {
                return job.frame = Frame::Begin { tag, data, total };
            }
            SendProtocol::Rendezvous => {}
        }
        let route = match cx.streams.conn_of(peer) {
            Some(conn) => Some(conn.route),
            None if outlet == Outlet::Datagrams && len >= WORTH_CONNECTING => {
                let route = cx.next_route(peer);
                route.filter(|route| !route.has(Capabilities::CONNECTIONLESS))
            }
            None => None,
        };
        // A copy now belongs to the pending operation.
        let queues = self.queues(cx, peer);
        queues.injected -= buffers.kept_len();
        queues.announced += 1;
        let buffers = std::mem::replace(buffers, Buffers::EMPTY);
        let id = self.add(cx, peer, op, level, buffers).id;
        if let Some(route) = route.filter(|_| len > MAX_PAYLOAD) {
            self.register(cx, id, route, Access::Rendezvous);
        }
        let op = &mut self.pending[id.slot()];
        op.stage = Stage::RtsSent;
        job.frame = Frame::Rts {
            tag,
            data,
            total,
            id: op.id.0,
            remote: Default::default(),
        };
        job.flags |= FrameFlags::ACK;
        job.left = 0..0;
        job.then = Then::Nothing;
    }

    /// Puts the rkeys in an `Rts`. Any other frame is ready as it is.
    pub(super) fn poll_rts(&mut self, cx: &mut Context<T>, frame: &mut Frame) -> Poll<()> {
        if let Frame::Rts { id, remote, .. } = frame {
            let op = &mut self.pending[OpId(*id).slot()];
            *remote =
                std::task::ready!(op.poll_registration(&mut cx.transports)).unwrap_or_default();
        }
        Poll::Ready(())
    }

    /// Starts to bring in a message that has been matched.
    pub(super) fn pull(
        &mut self,
        cx: &mut Context<T>,
        receive: Receive,
        envelope: Completion,
        rts: &Rts,
    ) {
        let (peer, completion) = (envelope.source, receive.completion(envelope));
        if let Some(error) = rts.lost {
            return cx.complete(completion.failed(error), receive.multi);
        }
        if completion.len == 0 {
            cx.control(peer, Frame::fin(rts.id, Ok(())));
            return cx.complete(completion, receive.multi);
        }
        let level = CompletionLevel::Inject;
        let op = self.add_incoming(cx, peer, receive.op, level, receive.buffers);
        op.completion = completion;
        op.len = completion.len;
        op.origin = Origin::Incoming(receive.multi);
        let id = op.id;
        let (rts, remote) = (rts.id, rts.remote);
        self.queue_zero_copy(cx, id, Goal::Rendezvous { rts, remote });
        cx.schedule.push(peer);
    }

    /// The rendezvous of which the peer wants `range` for `reply`, unless it has been abandoned and ends here.
    fn asked_for(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        [id, reply]: [u64; 2],
        range: &Range<usize>,
        expected: fn(Stage) -> bool,
    ) -> Result<Option<OpId>, Malformed> {
        let op = self.quoted(peer, OpId(id), expected)?;
        if range.is_empty() || range.end > op.len {
            return Err(Malformed("a CTS is outside its message"));
        }
        if let Stage::Abandoned = op.stage {
            cx.control(peer, Frame::fin(reply, Err(Error::Cancelled)));
            self.finish(cx, OpId(id), Err(Error::Cancelled));
            return Ok(None);
        }
        Ok(Some(OpId(id)))
    }

    pub fn on_cts(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        [id, reply]: [u64; 2],
        left: Range<usize>,
        flags: FrameFlags,
    ) -> Result<(), Malformed> {
        use Stage::*;
        let awaits_cts = |stage| matches!(stage, RtsSent | Abandoned | Offered | Exported { .. });
        if let Some(id) = self.asked_for(cx, peer, [id, reply], &left, awaits_cts)? {
            self.stream_out(cx, id, reply, left, flags);
        }
        Ok(())
    }

    pub fn on_invite(
        &mut self,
        cx: &mut Context<T>,
        peer: PeerId,
        id: u64,
        reply: u64,
        len: usize,
        remote: RemoteBuffer,
    ) -> Result<(), Malformed> {
        let is_announced = |stage| matches!(stage, Stage::RtsSent | Stage::Abandoned);
        if let Some(id) = self.asked_for(cx, peer, [id, reply], &(0..len), is_announced)? {
            self.pending[id.slot()].len = len;
            self.queues(cx, peer).announced -= 1;
            self.queue_zero_copy(cx, id, Goal::Push { reply, remote });
            cx.schedule.push(peer);
        }
        Ok(())
    }

    /// Asks the receiver to drop an `Rts`. It ends the operation either way.
    pub(super) fn withdraw(&self, cx: &mut Context<T>, id: OpId) {
        let (peer, payload) = (self.pending[id.slot()].peer, id.0.to_le_bytes());
        cx.request(peer, Frame::Nop {}, FrameFlags::WITHDRAW, &payload);
    }
}
