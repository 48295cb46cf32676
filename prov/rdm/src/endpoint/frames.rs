//! Where each frame of a peer's stream goes. No handler waits, and none closes a connection.

use std::collections::VecDeque;

use weft_transport::{Link, RemoteAccess, Transports, View};

use super::engine::Engine;
use crate::context::{Context, offer};
use crate::keys::PeerId;
use crate::matching::{Matcher, Rts};
use crate::op::{Completion, CompletionSink, FollowUp, OpContext};
use crate::ops::{Remote, RemoteRegion};
use crate::stats::Traffic;
use crate::wire::{Frame, FrameFlags, Header, Malformed, Order, RkeyTerms, outcome_of};

/// No sender cuts up a longer message; it uses rendezvous.
const MAX_SEGMENTED: u64 = 1 << 20;

/// The envelope of the message that a frame starts. All three kinds of such frames begin with the tag and the data.
#[inline(always)]
fn envelope(source: PeerId, header: Header, bytes: View, len: usize) -> Completion {
    let (tag, data) = (bytes.word(1), header.data(bytes.word(2)));
    Completion {
        len,
        tag,
        data,
        source,
        ..Completion::success(OpContext::default())
    }
}

#[inline(always)]
fn count_message<T: Transports>(
    cx: &mut Context<T>,
    link: Link,
    envelope: Completion,
) -> Completion {
    cx.stats.on(link).messages_received += 1;
    cx.streams.count_use(envelope.source, envelope.len);
    envelope
}

/// The usual case, on any carrier: the frame is a whole message, and the oldest posted receive is a plain one that
/// takes it. Otherwise it does nothing. It is given only fields, since the frame may borrow another.
#[inline(always)]
pub(super) fn receive_plain(
    (matcher, traffic, queue): (&mut Matcher, &mut Traffic, &mut VecDeque<Completion>),
    (source, header, bytes): (PeerId, Header, View),
    sink: &mut impl CompletionSink,
    count_use: impl FnOnce(usize),
    av_index: impl FnOnce() -> Option<u32>,
) -> Option<FollowUp> {
    if !header.is_eager() {
        return None;
    }
    let envelope = envelope(source, header, bytes, header.payload_len());
    let (buffer, op) = matcher.take_plain(header.queue(), &envelope)?;
    traffic.messages_received += 1;
    traffic.bytes_received += envelope.len as u64;
    count_use(envelope.len);
    let completion = Completion {
        op,
        addr: buffer.addr(),
        ..envelope
    };
    let follow_up = offer(completion, sink, queue, av_index);
    buffer.slice(0, envelope.len).fill(header.payload(bytes));
    Some(follow_up)
}

impl<T: Transports> Engine<T> {
    /// Handles the whole frames at the start of `bytes`, which is at the consumed offset, and returns their length.
    #[inline(always)]
    pub(super) fn on_frames(
        &mut self,
        peer: PeerId,
        link: Link,
        bytes: View,
        sink: &mut impl CompletionSink,
    ) -> Result<(usize, FollowUp), Malformed> {
        let (mut rest, mut follow_up) = (bytes, FollowUp::None);
        while let Some(header) = Header::whole(rest)? {
            self.cx.streams.consume(peer, header.size());
            let cx = &mut self.cx;
            let fields = (&mut cx.matcher, cx.stats.on(link), &mut cx.completions);
            let av_index = || cx.addresses.av_index(&cx.peers, peer);
            let count_use = |len| cx.streams.count_use(peer, len);
            follow_up |=
                match receive_plain(fields, (peer, header, rest), sink, count_use, av_index) {
                    Some(follow_up) => follow_up,
                    None => {
                        self.on_frame(peer, link, header, rest)?;
                        FollowUp::Needed
                    }
                };
            rest = rest.skip(header.size());
        }
        Ok((bytes.len() - rest.len(), follow_up))
    }

    #[cold]
    #[inline(never)]
    pub(super) fn on_frame(
        &mut self,
        peer: PeerId,
        link: Link,
        header: Header,
        bytes: View,
    ) -> Result<(), Malformed> {
        let Engine { cx, ops, cm, .. } = self;
        let (payload, queue, flags) = (header.payload(bytes), header.queue(), header.flags());
        cx.stats.on(link).bytes_received += payload.len() as u64;
        let arrival = |len: u64| envelope(peer, header, bytes, len as usize);
        let remote = |id, data, targets| Remote {
            peer,
            link,
            header,
            payload,
            id,
            data,
            targets,
        };
        let frame = Frame::read(header, bytes)?;
        let adds_entry = frame.starts_message() || flags.contains(FrameFlags::HAS_DATA);
        match frame {
            Frame::Eager { .. } if header.is_eager() => {
                let envelope = count_message(cx, link, arrival(payload.len() as u64));
                ops.on_eager(cx, queue, envelope, payload);
            }
            Frame::Begin { total, .. } if total <= MAX_SEGMENTED => {
                let envelope = count_message(cx, link, arrival(total));
                ops.on_begin(cx, queue, envelope, payload)?;
            }
            Frame::More {} => ops.on_more(cx, peer, payload)?,
            Frame::Rts {
                total, id, remote, ..
            } => {
                let envelope = count_message(cx, link, arrival(total));
                let rts = Rts {
                    id,
                    total: envelope.len,
                    remote,
                    lost: None,
                };
                ops.on_rts(cx, queue, envelope, rts);
            }
            Frame::Cts {
                id,
                reply,
                from,
                to,
            } => {
                ops.on_cts(cx, peer, [id, reply], from as usize..to as usize, flags)?;
                cm.renew_if_stale(cx, ops, peer);
            }
            Frame::Invite {
                id,
                reply,
                len,
                remote,
            } => {
                ops.on_invite(cx, peer, id, reply, len as usize, remote)?;
                cm.renew_if_stale(cx, ops, peer);
            }
            Frame::Data { id, at } => ops.on_data(cx, peer, id, at as usize, payload)?,
            Frame::Fin { id, status } => {
                ops.on_fin(cx, peer, id, outcome_of(status)?)?;
                cm.renew_if_stale(cx, ops, peer);
            }
            Frame::Write {
                id,
                data,
                ref targets,
            } => {
                let write = remote(id, data, targets);
                if flags.contains(FrameFlags::PIECES) {
                    ops.on_offered_write(cx, &write);
                } else if let Some(unfinished) = ops.responder.on_write(cx, &write) {
                    ops.reassemble(cx, unfinished, payload)?;
                }
            }
            Frame::Read { id, ref targets } => ops.on_read(cx, &remote(id, 0, targets)),
            Frame::Piece {
                reply,
                source,
                len,
                status,
                id,
                remote,
            } => {
                let rendezvous = outcome_of(status)?.map(|()| (id, remote));
                ops.on_piece(cx, peer, [reply, source, len], rendezvous)?
            }
            Frame::Copied { source, reply } => ops.on_copied(cx, peer, source, reply)?,
            Frame::Handle { reply, source } => ops.on_handle(cx, peer, [reply, source], payload)?,
            Frame::Atomic {
                id,
                data,
                reduction,
                ref targets,
            } => {
                ops.responder
                    .on_atomic(cx, &remote(id, data, targets), reduction)?;
            }
            Frame::RkeyRequest { key, serial } => {
                ops.responder.on_rkey_request(cx, peer, key, serial)
            }
            Frame::RkeyReply {
                key,
                serial,
                base,
                len,
                access,
                remote,
            } => {
                let region = RemoteRegion {
                    base,
                    len,
                    access: RemoteAccess::from_bits_truncate(access as u8),
                    terms: RkeyTerms::from_bits_truncate(access),
                    remote,
                };
                ops.on_rkey_reply(cx, peer, key, serial, region);
            }
            Frame::RkeyRevoke { key } => ops.on_rkey_revoke(cx, peer, key),
            Frame::PinRequest {
                id,
                serial,
                access,
                ref targets,
            } => {
                let access = RemoteAccess::from_bits_truncate(access as u8);
                ops.responder
                    .on_pin_request(cx, &remote(id, 0, targets), serial, access)
            }
            Frame::PinReply { id, serial, remote } => {
                ops.on_pin_reply(cx, peer, id, serial, remote)
            }
            Frame::Unpin { id } => ops.responder.on_unpin(cx, peer, id),
            Frame::RingRequest { proof } => self.on_ring_request(peer, link, proof),
            Frame::RingGrant {
                proof,
                size,
                remote,
            } => self.on_ring_grant(peer, link, proof, size, remote),
            Frame::RingMove { proof, size } => self.on_ring_move(peer, link, proof, size)?,
            Frame::Throttle { order } => ops.on_throttle(cx, peer, Order(order)),
            Frame::Nop {} if flags.contains(FrameFlags::LEAVING) => cx.on_goodbye(peer),
            Frame::Nop {} if flags.contains(FrameFlags::WITHDRAW) && payload.len() == 8 => {
                ops.on_withdraw(cx, peer, payload.word(0));
            }
            Frame::Nop {} => {}
            Frame::Eager { .. } | Frame::Begin { .. } | Frame::Open { .. } => {
                return Err(Malformed("a frame is out of place or out of bounds"));
            }
        }
        let cx = &mut self.cx;
        if adds_entry && let Some(order) = cx.matcher.account.on_entry(peer, cx.completions.len()) {
            cx.throttle(peer, order);
        }
        Ok(())
    }
}
