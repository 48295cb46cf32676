//! What each frame of a peer's stream does. No handler waits, and none closes a connection.

use super::Engine;
use super::state::*;
use crate::link::{Kind, Links};
use crate::matching::{Body, Offer};
use crate::mem::View;
use crate::op::{Completion, Error, Level, PeerId, Queue, Token};
use crate::region::Grant;
use crate::wire::{Frame, Header, LEAVING, MESSAGE, Malformed, NO_ID, WITHDRAW};

/// No sender cuts up a longer message; it announces it.
const MAX_BEGUN: u64 = 1 << 20;

impl<L: Links> Engine<L> {
    /// Handles the whole frames at the start of `bytes`, which is at the consumed offset, and returns their length.
    pub(super) fn consume_run(
        &mut self,
        id: PeerId,
        kind: Kind,
        bytes: View,
    ) -> Result<usize, Malformed> {
        let mut rest = bytes;
        while let Some(header) = Header::whole(rest)? {
            self.peer_mut(id).consumed += header.size() as u64;
            self.on_frame(id, kind, header, rest)?;
            rest = rest.skip(header.size());
        }
        Ok(bytes.len() - rest.len())
    }

    #[inline]
    pub(super) fn on_frame(
        &mut self,
        id: PeerId,
        kind: Kind,
        header: Header,
        bytes: View,
    ) -> Result<(), Malformed> {
        self.stats.on(kind).bytes_received += u64::from(header.payload);
        if header.kind != MESSAGE || header.fields != 2 {
            return self.on_other_frame(id, kind, header, bytes);
        }
        let payload = header.payload(bytes);
        let report = self.arrival(
            id,
            kind,
            bytes.word(1),
            header.data(bytes.word(2)),
            payload.len(),
        );
        match self.take_receive(header.queue, &report) {
            Some(receive) => self.fill_receive(receive, report, payload),
            None => self.keep_unexpected(header.queue, &report, Body::copy_of(payload)),
        }
        Ok(())
    }

    /// Counts a new message, and starts its completion.
    #[inline]
    fn arrival(
        &mut self,
        source: PeerId,
        kind: Kind,
        tag: u64,
        data: Option<u64>,
        len: usize,
    ) -> Completion {
        self.stats.on(kind).messages_received += 1;
        if kind.is_capped() {
            self.count_use(source, len);
        }
        Completion {
            len,
            tag,
            data,
            source,
            ..Completion::of(Token::default(), None)
        }
    }

    #[inline(never)]
    fn on_other_frame(
        &mut self,
        id: PeerId,
        kind: Kind,
        header: Header,
        bytes: View,
    ) -> Result<(), Malformed> {
        let (payload, queue) = (header.payload(bytes), header.queue);
        match Frame::read(header, bytes)? {
            Frame::Begin { tag, data, total } if total <= MAX_BEGUN => {
                let report = self.arrival(id, kind, tag, header.data(data), total as usize);
                self.expect_no_sink(id)?;
                let to = match self.take_receive(queue, &report) {
                    Some(receive) => Destination::Posted(receive),
                    None => Destination::Heap(Vec::with_capacity(report.len)),
                };
                self.work(id).sink = Some(Box::new(Sink {
                    at: 0,
                    total: report.len,
                    queue,
                    report,
                    to,
                }));
                self.on_more(id, payload)?;
            }
            Frame::More {} => self.on_more(id, payload)?,
            Frame::Announce {
                tag,
                data,
                total,
                id: offer,
                window,
            } => {
                let report = self.arrival(id, kind, tag, header.data(data), total as usize);
                let offer = Offer {
                    id: offer,
                    total: report.len,
                    window,
                    lost: None,
                };
                match self.take_receive(queue, &report) {
                    Some(receive) => self.pull(receive, report, &offer),
                    None => self.keep_unexpected(queue, &report, Body::Offer(offer.into())),
                }
            }
            Frame::Fetch {
                id: offer,
                reply,
                from,
                to,
            } => self.on_fetch(id, offer, reply, from as usize..to as usize)?,
            Frame::Data { id: op, at } => self.on_data(id, op, at as usize, payload)?,
            Frame::Done { id: op, status } => self.on_done(id, op, status)?,
            Frame::Write {
                id: op,
                data,
                targets,
            } => self.on_write(id, kind, header, op, data, &targets, payload)?,
            Frame::Read { id: op, targets } => self.on_read(id, kind, queue, op, &targets),
            Frame::Atomic {
                id: op,
                data,
                operation,
                targets,
            } => {
                self.on_atomic(id, kind, header, (op, data, operation), &targets, payload)?;
            }
            Frame::Ask { key, number } => self.on_ask(id, key, number),
            Frame::Lease {
                key,
                number,
                base,
                len,
                access,
                window,
            } => {
                self.on_lease(
                    id,
                    key,
                    number,
                    Lease {
                        base,
                        len,
                        access: crate::Access(access as u8),
                        window,
                    },
                );
            }
            Frame::Revoke { key } => self.on_revoke(id, key),
            Frame::Throttle { on } => {
                self.peer_mut(id).wants_announcements = on != 0;
                self.mark(id);
            }
            Frame::Nop {} if header.flags & LEAVING != 0 => self.on_goodbye(id),
            Frame::Nop {} if header.flags & WITHDRAW != 0 && payload.len() == 8 => {
                self.on_withdraw(id, payload.word(0))
            }
            Frame::Nop {} => {}
            Frame::Message { .. } | Frame::Begin { .. } | Frame::Open { .. } => {
                return Err(Malformed("a frame is out of place or out of bounds"));
            }
        }
        Ok(())
    }

    pub(super) fn expect_no_sink(&mut self, id: PeerId) -> Result<(), Malformed> {
        self.work(id)
            .sink
            .is_none()
            .then_some(())
            .ok_or(Malformed("a message begins inside another"))
    }

    pub(super) fn on_more(&mut self, id: PeerId, piece: View) -> Result<(), Malformed> {
        let slot = &mut self.work(id).sink;
        let sink = slot
            .as_mut()
            .filter(|sink| piece.len() <= sink.total - sink.at);
        let sink = sink.ok_or(Malformed("a piece belongs to no message"))?;
        match &mut sink.to {
            Destination::Posted(receive) => receive.buffers.scatter(sink.at, piece),
            Destination::Heap(bytes) => piece.append_to(bytes),
            Destination::Region { grant, .. } => {
                if let Ok(Ok(buffers)) = grant.as_ref().map(Grant::buffers) {
                    buffers.scatter(sink.at, piece);
                }
            }
        }
        sink.at += piece.len();
        let Some(sink) = slot.take_if(|sink| sink.at == sink.total) else {
            return Ok(());
        };
        let Sink {
            queue, report, to, ..
        } = *sink;
        match to {
            Destination::Posted(receive) => self.complete(receive.outcome(report), receive.multi),
            // A receive may have been posted since the first piece.
            Destination::Heap(bytes) => match self.take_receive(queue, &report) {
                Some(receive) => self.fill_receive(receive, report, bytes[..].into()),
                None => self.keep_unexpected(queue, &report, Body::Large(bytes.into())),
            },
            Destination::Region { id: op, grant } => self.finish_write(id, op, report, grant),
        }
        Ok(())
    }

    /// The slot of the peer's operation `op`, if it is at a stage that `expected` accepts.
    fn quoted(&self, id: PeerId, op: u64, expected: fn(&Stage) -> bool) -> Result<u32, Malformed> {
        let found = self
            .ops
            .get(op as u32 as usize)
            .filter(|found| found.serial == (op >> 32) as u32);
        let valid = found.is_some_and(|found| found.peer == id && expected(&found.stage));
        valid
            .then_some(op as u32)
            .ok_or(Malformed("an answer belongs to no operation"))
    }

    fn on_fetch(
        &mut self,
        id: PeerId,
        offer: u64,
        reply: u64,
        left: std::ops::Range<usize>,
    ) -> Result<(), Malformed> {
        let slot = self.quoted(id, offer, |stage| {
            matches!(stage, Stage::Offered | Stage::Abandoned)
        })?;
        if left.is_empty() || left.end > self.ops[slot as usize].len {
            return Err(Malformed("a fetch is outside its message"));
        }
        if let Stage::Abandoned = self.ops[slot as usize].stage {
            self.reply(
                id,
                Frame::Done {
                    id: reply,
                    status: Error::Cancelled as u64,
                },
            );
            self.finish_op(slot, Some(Error::Cancelled));
            return Ok(());
        }
        let op = self.take_op(slot);
        let (frame, then) = (
            Frame::Data {
                id: reply,
                at: left.start as u64,
            },
            Then::Complete(op.report.token, op.level),
        );
        self.work(id).bulk.push_back(Job {
            left,
            ..Job::new(frame, 0, Queue(0), op.buffers, then)
        });
        Ok(())
    }

    fn on_data(&mut self, id: PeerId, op: u64, at: usize, piece: View) -> Result<(), Malformed> {
        let slot = self.quoted(id, op, |stage| matches!(stage, Stage::Asked))?;
        let op = &mut self.ops[slot as usize];
        if at != op.moved || piece.len() > op.len - at {
            return Err(Malformed("data is outside its operation"));
        }
        op.buffers.scatter(at, piece);
        op.moved += piece.len();
        if op.moved == op.len {
            self.finish_op(slot, None);
        }
        Ok(())
    }

    fn on_done(&mut self, id: PeerId, op: u64, status: u64) -> Result<(), Malformed> {
        let error = Error::from_code(status);
        if error.is_none() && status != 0 {
            return Err(Malformed("an answer has an unknown status"));
        }
        if op == NO_ID {
            self.completions
                .extend(error.map(|error| Completion::failed(Token::default(), error, id)));
            return Ok(());
        }
        let slot = self.quoted(id, op, |stage| {
            matches!(stage, Stage::Offered | Stage::Abandoned | Stage::Asked)
        })?;
        self.finish_op(slot, error);
        Ok(())
    }

    /// Starts to bring in an announced message.
    pub(super) fn pull(
        &mut self,
        receive: crate::matching::Receive,
        report: Completion,
        offer: &Offer,
    ) {
        let (id, report) = (report.source, receive.outcome(report));
        if offer.lost.is_some() {
            return self.complete(
                Completion {
                    error: offer.lost,
                    len: 0,
                    overflow: 0,
                    ..report
                },
                receive.multi,
            );
        }
        if report.len == 0 {
            self.reply(
                id,
                Frame::Done {
                    id: offer.id,
                    status: 0,
                },
            );
            return self.complete(report, receive.multi);
        }
        let slot = self.add_op(id, report, Level::Sent, receive.buffers, true);
        let op = &mut self.ops[slot as usize];
        (op.len, op.multi) = (report.len, receive.multi);
        self.go_direct(
            slot,
            Goal::Pull {
                offer: offer.id,
                window: offer.window,
            },
        );
        self.mark(id);
    }
}
