//! Turning a peer's queues into frames of its stream.

use super::Engine;
use super::direct::WORTH_CONNECTING;
use super::state::*;
use crate::datagram;
use crate::link::{ConnId, Kind, Links, Purpose};
use crate::mem::{Buffers, Span};
use crate::op::{Completion, Level, PeerId, Queue};
use crate::wire::{ACK, Frame, MAX_PAYLOAD};

/// Without a connection, longer messages are announced.
const TAPE_EAGER: usize = 64 << 10;
/// A peer that is short of room still gets messages this short at once: an announcement would cost it more.
const THROTTLED_EAGER: usize = 128;

/// Where a peer's new frames go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outlet {
    Ring(ConnId, Kind),
    /// `Work::held`, from where datagrams or the endpoint itself take them.
    Tape(Kind),
}

impl Outlet {
    fn kind(self) -> Kind {
        let (Outlet::Ring(_, kind) | Outlet::Tape(kind)) = self;
        kind
    }
}

impl Job {
    pub fn kept_len(&self) -> usize {
        if let Payload::Buffers(buffers) = &self.payload {
            buffers.kept_len()
        } else {
            0
        }
    }
}

impl<L: Links> Engine<L> {
    /// Moves everything of one peer's as far as it can go now.
    pub(super) fn pump(&mut self, id: PeerId) {
        if self.peer(id).busy {
            let work = self.work(id);
            let waiting = !work.deferred.is_empty() || !work.direct.is_empty();
            let outlet = if waiting || work.has_output() {
                self.outlet(id)
            } else {
                None
            };
            if waiting {
                self.release_deferred(id);
                self.start_transfers(id);
            }
            if let Some(outlet) = outlet.filter(|_| self.work(id).has_output()) {
                let queued = self.work(id).queue.len() + self.work(id).bulk.len();
                self.emit(id, outlet);
                // The last job before a fence has gone, and nothing else would bring us back here.
                let work = self.work(id);
                if queued > 0
                    && work.queue.is_empty()
                    && work.bulk.is_empty()
                    && !work.deferred.is_empty()
                {
                    self.mark(id);
                }
            }
            match outlet {
                Some(Outlet::Tape(Kind::Loop)) => self.loop_back(id),
                _ => self.send_datagrams(id, outlet == Some(Outlet::Tape(Kind::Datagram))),
            }
            if outlet.is_none() {
                self.seek_connection(id);
            }
        }
        let peer = &self.peers[id.0 as usize];
        let (number, idle) = (
            peer.conn,
            peer.work.as_ref().is_none_or(|work| work.is_idle()),
        );
        if let Some(conn) = self
            .conns
            .get_mut(number as usize)
            .filter(|conn| conn.carries())
        {
            let empty = |work: &Work| {
                work.held.is_empty() && work.queue.is_empty() && work.deferred.is_empty()
            };
            conn.clear = conn.state == State::Open
                && !peer.wants_announcements
                && !self.closing
                && peer.work.as_deref().is_none_or(empty);
            self.flush(number);
        }
        if idle {
            self.rest(id);
        }
    }

    pub(super) fn outlet(&self, id: PeerId) -> Option<Outlet> {
        match self.conn_of(id) {
            Some((number, conn)) if conn.state == State::Open => {
                Some(Outlet::Ring(number, conn.route.kind))
            }
            Some((_, conn)) if conn.state == State::Draining => None,
            _ if self.peer(id).name.id() == self.name().id() => Some(Outlet::Tape(Kind::Loop)),
            _ => self
                .datagram_limit(id)
                .map(|_| Outlet::Tape(Kind::Datagram)),
        }
    }

    /// Queues a frame ahead of all other work. It never fails and never waits.
    pub(super) fn reply(&mut self, id: PeerId, frame: Frame) {
        self.reply_with(id, frame, 0, &[]);
    }

    pub(super) fn reply_with(&mut self, id: PeerId, frame: Frame, flags: u8, payload: &[u8]) {
        let header = frame.header(flags, Queue(0), payload.len());
        let peer = &mut self.peers[id.0 as usize];
        let first = peer
            .work
            .as_ref()
            .is_none_or(|work| work.replies.is_empty());
        let conn = self
            .conns
            .get_mut(peer.conn as usize)
            .filter(|conn| conn.clear && first);
        let room = conn
            .and_then(|conn| conn.pipe.reserve(header.size()))
            .unwrap_or_else(|| {
                let replies = &mut peer.work().replies;
                replies.span(replies.len(), header.size())
            });
        header.write(&frame, room).fill(payload.into());
        self.mark(id);
    }

    fn emit(&mut self, id: PeerId, outlet: Outlet) {
        let work = self.peers[id.0 as usize].work();
        if let Outlet::Ring(number, _) = outlet {
            let pipe = &mut self.conns[number as usize].pipe;
            for tape in [&mut work.held, &mut work.replies] {
                while let Some(frame) = tape.first_frame() {
                    let Some(room) = pipe.reserve(frame.len()) else {
                        return;
                    };
                    let len = room.fill(frame);
                    tape.pop(len);
                }
            }
        } else {
            work.held.push(work.replies.view());
            work.replies.pop(usize::MAX);
        }
        loop {
            let work = self.work(id);
            let bulk = !work.bulk.is_empty() && (work.bulk_turn || work.queue.is_empty());
            let Some(mut job) = (if bulk {
                &mut work.bulk
            } else {
                &mut work.queue
            })
            .pop_front() else {
                return;
            };
            let written = self.write_piece(id, outlet, &mut job);
            let work = self.work(id);
            work.bulk_turn = bulk == written.is_none();
            if written == Some(true) {
                work.injected -= if bulk { 0 } else { job.kept_len() };
                self.finish_job(id, outlet, job.then);
                continue;
            }
            (if bulk {
                &mut work.bulk
            } else {
                &mut work.queue
            })
            .push_front(job);
            match (written, outlet) {
                (None, _) => return,
                // The peer copies out one piece while the next is copied in.
                (_, Outlet::Ring(number, Kind::Shm)) => self.flush(number),
                _ => {}
            }
        }
    }

    /// Writes the job's next frame if there is room, and says whether that was its last.
    fn write_piece(&mut self, id: PeerId, outlet: Outlet, job: &mut Job) -> Option<bool> {
        if let Frame::Message { tag, data } = job.frame {
            self.choose_protocol(id, outlet, job, tag, data);
        }
        let buffers = match &job.payload {
            Payload::Buffers(buffers) => Ok(buffers),
            Payload::Region(grant) => grant.buffers(),
        };
        let buffers = match (buffers, job.frame) {
            (Ok(buffers), _) => buffers,
            (Err(error), frame) => {
                if let Frame::Data { id: op, .. } = frame {
                    self.reply(
                        id,
                        Frame::Done {
                            id: op,
                            status: error as u64,
                        },
                    );
                }
                job.then = Then::Nothing;
                return Some(true);
            }
        };
        let piece = job.left.len().min(MAX_PAYLOAD);
        let last = piece == job.left.len();
        let ack = last && matches!(job.then, Then::Complete(_, level) if level > Level::Sent);
        let header = job
            .frame
            .header(job.flags | if ack { ACK } else { 0 }, job.queue, piece);
        buffers.gather(
            job.left.start,
            header.write(&job.frame, self.room(id, outlet, header.size())?),
        );
        job.left.start += piece;

        self.stats.on(outlet.kind()).count_sent(&job.frame, piece);
        job.frame = match job.frame {
            Frame::Data { id, .. } => Frame::Data {
                id,
                at: job.left.start as u64,
            },
            _ => Frame::More {},
        };
        Some(last)
    }

    fn room(&mut self, id: PeerId, outlet: Outlet, len: usize) -> Option<Span<'_>> {
        match outlet {
            Outlet::Ring(number, _) => self.conns[number as usize].pipe.reserve(len),
            Outlet::Tape(_) => {
                let held = &mut self.work(id).held;
                (held.len() < datagram::WINDOW).then(|| held.span(held.len(), len))
            }
        }
    }

    /// Decides between one frame, several, and an announcement, now that the carrier is known.
    fn choose_protocol(&mut self, id: PeerId, outlet: Outlet, job: &mut Job, tag: u64, data: u64) {
        let (Then::Complete(token, level), injected) =
            (&job.then, (1..=MAX_PAYLOAD).contains(&job.kept_len()))
        else {
            return;
        };
        let (total, token, level) = (job.left.len(), *token, *level);
        let eager = match outlet {
            _ if injected => usize::MAX,
            _ if self.peer(id).wants_announcements => THROTTLED_EAGER,
            Outlet::Ring(number, _) => self.conns[number as usize].pipe.eager(),
            Outlet::Tape(_) => TAPE_EAGER,
        };
        if total <= eager && level != Level::Matched {
            if total > MAX_PAYLOAD {
                job.frame = Frame::Begin {
                    tag,
                    data,
                    total: total as u64,
                };
            }
            return;
        }
        let Payload::Buffers(buffers) =
            std::mem::replace(&mut job.payload, Payload::Buffers(Buffers::EMPTY))
        else {
            return;
        };
        let expected = (outlet == Outlet::Tape(Kind::Datagram) && total >= WORTH_CONNECTING)
            .then_some(Kind::Verbs);
        let kind = self
            .conn_of(id)
            .map(|(_, conn)| conn.route.kind)
            .or(expected);
        let memory = buffers.contiguous().filter(|_| total > MAX_PAYLOAD);
        let (pin, window) = kind
            .zip(memory)
            .and_then(|(kind, memory)| self.links.pin(kind, memory, Purpose::Offer))
            .unzip();
        let kept = buffers.kept_len();
        let slot = self.new_op(id, token, level, buffers);
        let op = &mut self.ops[slot as usize];
        (op.pin, op.stage) = (pin, Stage::Offered);
        job.frame = Frame::Announce {
            tag,
            data,
            total: total as u64,
            id: self.op_id(Some(slot)),
            window: window.unwrap_or_default(),
        };
        (job.left, job.then) = (0..0, Then::Nothing);
        // The copy now belongs to the operation.
        self.work(id).injected -= kept;
    }

    fn finish_job(&mut self, id: PeerId, outlet: Outlet, then: Then) {
        match then {
            Then::Nothing => {}
            // A datagram says nothing about whether the peer lives, so by datagram even these wait for an answer.
            Then::Complete(_, Level::Silent) if outlet != Outlet::Tape(Kind::Datagram) => {}
            Then::Complete(token, Level::Sent) if outlet != Outlet::Tape(Kind::Datagram) => {
                self.completions.push_back(Completion::of(token, None));
            }
            Then::Complete(token, level) => {
                let offset = self.produced(id);
                self.work(id).awaiting.push_back(Awaited {
                    offset,
                    token,
                    level,
                });
            }
            Then::Await(slot) => {
                let op = &mut self.ops[slot as usize];
                (op.stage, op.moved, op.len) = (Stage::Asked, 0, op.buffers.len());
            }
            Then::Report(report) => self.completions.push_back(*report),
        }
    }

    /// Consumes what the endpoint has sent to itself.
    fn loop_back(&mut self, id: PeerId) {
        let frames = std::mem::take(&mut self.work(id).held);
        if frames.is_empty() {
            return;
        }
        let consumed = self.consume_run(id, Kind::Loop, frames.view()).unwrap_or(0);
        assert_eq!(consumed, frames.len(), "our own frames are well formed");
        self.peer_mut(id).acked += consumed as u64;
        self.complete_acknowledged(id);
        self.mark(id);
    }
}
