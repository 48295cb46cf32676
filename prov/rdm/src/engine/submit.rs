//! Taking in the caller's outgoing operations.

use super::Engine;
use super::quick::{Envelope, Quick};
use super::state::*;
use crate::link::Links;
use crate::mem::Buffers;
use crate::op::{Action, Common, Completion, Error, Level, PeerId, Queue, Token};
use crate::wire::{ACK, Frame, HAS_DATA, MAX_PAYLOAD, NO_ID, Targets};

/// How many operations may be queued to one peer before [`Error::Again`].
pub const QUEUE_LIMIT: usize = 1024;
/// How many bytes of injected operations may be queued to one peer before [`Error::Again`].
const INJECT_LIMIT: usize = 256 << 10;
/// A longer injected message that finds the ring full is refused: waiting for room is quicker than an extra copy.
const KEEP_LIMIT: usize = 1024;

#[inline]
pub(super) fn data_flag(data: Option<u64>) -> u8 {
    if data.is_some() { HAS_DATA } else { 0 }
}

impl Job {
    pub fn new(frame: Frame, flags: u8, queue: Queue, buffers: Buffers, then: Then) -> Job {
        Job {
            frame,
            flags,
            queue,
            left: 0..buffers.len(),
            payload: Payload::Buffers(buffers),
            then,
        }
    }
}

impl Then {
    /// For a write or an atomic. A silent one has no slot, and keeps its token here in case it fails.
    fn after(op: Option<u32>, token: Token) -> Then {
        op.map_or(Then::Complete(token, Level::Silent), Then::Await)
    }
}

impl<L: Links> Engine<L> {
    /// Sends a message.
    pub fn send(
        &mut self,
        id: PeerId,
        common: Common,
        tag: u64,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let Common {
            token,
            level,
            queue,
            data,
            more,
            ..
        } = common;
        let envelope = Envelope {
            queue,
            tag,
            data,
            confirm: (level == Level::Delivered).then_some(token),
            more,
        };
        let memory = buffers
            .contiguous()
            .filter(|_| level != Level::Matched && !common.fence);
        match memory.map_or(Quick::Declined, |memory| {
            self.send_quickly(id, envelope, memory.view())
        }) {
            Quick::Full if common.inject && buffers.len() > KEEP_LIMIT => return Err(Error::Again),
            Quick::Full | Quick::Declined => {
                return self.submit(id, common, Action::Send { tag }, buffers);
            }
            Quick::Sent | Quick::SentAndMore => {}
        }
        if level == Level::Sent {
            self.completions.push_back(Completion::of(token, None));
        }
        Ok(())
    }

    /// Starts any outgoing operation. Only an injected, silent one fails here for a reason other than `Again`.
    #[inline(never)]
    pub(super) fn submit(
        &mut self,
        id: PeerId,
        common: Common,
        action: Action,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let resolved = self.resolve(id);
        if resolved != id
            && let Action::Send { tag } = action
        {
            return self.send(resolved, common, tag, buffers);
        }
        let id = resolved;
        if self.is_crowded(id, common.inject) {
            return Err(Error::Again);
        }
        if let Some(error) = self.peer(id).dead {
            if common.inject && common.level == Level::Silent {
                return Err(error);
            }
            self.completions
                .push_back(Completion::failed(common.token, error, id));
            return Ok(());
        }

        let (len, connected) = (buffers.len(), self.is_connected(id));
        self.stats.events.cache_misses += u64::from(!connected);
        let peer = &mut self.peers[id.0 as usize];
        if let Some(conn) = self.conns.get_mut(peer.conn as usize) {
            // No message may overtake this operation while it waits for the pump.
            conn.clear = false;
        }
        peer.bytes_sent += if matches!(action, Action::Read { .. }) {
            0
        } else {
            len as u64
        };
        let (stamp, bare) = (peer.usage.stamp, peer.name.is_bare());
        let work = peer.work();
        if !connected {
            work.dial.stamp.get_or_insert(stamp);
        }
        // An atomic's operands are few, and copying them spares its callers a second lifetime to think about.
        let buffers = if common.inject || matches!(action, Action::Atomic { .. }) {
            buffers.keep()
        } else {
            buffers
        };
        if common.fence || bare || !work.deferred.is_empty() {
            work.injected += buffers.kept_len();
            work.deferred.push_back((common, action, buffers));
        } else {
            self.start(id, common, action, buffers);
        }
        self.count_use(id, len);
        self.mark(id);
        if !common.more {
            self.catch_up();
        }
        Ok(())
    }

    /// Whether an operation to the peer would get [`Error::Again`].
    pub fn is_crowded(&self, id: PeerId, inject: bool) -> bool {
        self.closing
            || self
                .peer(self.resolve(id))
                .work
                .as_ref()
                .is_some_and(|work| {
                    work.queue.len() + work.deferred.len() + work.direct.len() >= QUEUE_LIMIT
                        || inject && work.injected >= INJECT_LIMIT
                })
    }

    /// Tells the cache about one message to or from the peer.
    #[inline]
    pub(super) fn count_use(&mut self, id: PeerId, bytes: usize) {
        let peer = &mut self.peers[id.0 as usize];
        match self.conns.get(peer.conn as usize) {
            Some(conn) if conn.cached => self.cache.touch(peer.conn),
            Some(conn) if !conn.route.kind.is_capped() => return,
            _ => {}
        }
        self.cache.count(&mut peer.usage, bytes);
    }

    fn start(&mut self, id: PeerId, common: Common, action: Action, buffers: Buffers) {
        let Common {
            token,
            level,
            queue,
            data,
            ..
        } = common;
        let direct = |targets: &Targets| match targets.list() {
            [target] if !common.fence && !buffers.is_empty() && buffers.contiguous().is_some() => {
                Some(*target)
            }
            _ => None,
        };
        match action {
            Action::Send { tag } => {
                let frame = Frame::Message {
                    tag,
                    data: data.unwrap_or(0),
                };
                self.enqueue(
                    id,
                    Job::new(
                        frame,
                        data_flag(data),
                        queue,
                        buffers,
                        Then::Complete(token, level),
                    ),
                );
            }
            // A small write with remote data is one frame, so that data and notice travel together.
            Action::Write { targets } => {
                match direct(&targets).filter(|_| data.is_none() || buffers.len() > MAX_PAYLOAD) {
                    Some(target) if self.may_go_direct(id) => {
                        let op = self.new_op(id, token, level, buffers);
                        self.go_direct(
                            op,
                            Goal::Write {
                                target,
                                queue,
                                data,
                            },
                        );
                    }
                    _ => {
                        let op = (level != Level::Silent)
                            .then(|| self.new_op(id, token, level, Buffers::EMPTY));
                        self.write_by_stream(
                            id,
                            Then::after(op, token),
                            targets,
                            queue,
                            data,
                            buffers,
                        );
                    }
                }
            }
            Action::Read { targets } => {
                let target = direct(&targets).filter(|_| self.may_go_direct(id));
                let op = self.new_op(id, token, level, buffers);
                match target {
                    Some(target) => self.go_direct(op, Goal::Read { target, queue }),
                    None => self.read_by_stream(op, targets, queue),
                }
            }
            Action::Atomic {
                targets,
                operation,
                result,
            } => {
                let operation = operation.pack(result.is_some());
                let answered = level != Level::Silent || result.is_some();
                let op = answered
                    .then(|| self.new_op(id, token, level, result.unwrap_or(Buffers::EMPTY)));
                let frame = Frame::Atomic {
                    id: self.op_id(op),
                    data: data.unwrap_or(0),
                    operation,
                    targets,
                };
                self.enqueue(
                    id,
                    Job::new(
                        frame,
                        data_flag(data),
                        queue,
                        buffers,
                        Then::after(op, token),
                    ),
                );
            }
        }
    }

    pub(super) fn write_by_stream(
        &mut self,
        id: PeerId,
        then: Then,
        targets: Targets,
        queue: Queue,
        data: Option<u64>,
        buffers: Buffers,
    ) {
        let op = if let Then::Await(slot) = then {
            Some(slot)
        } else {
            None
        };
        let frame = Frame::Write {
            id: self.op_id(op),
            data: data.unwrap_or(0),
            targets,
        };
        self.enqueue(id, Job::new(frame, data_flag(data), queue, buffers, then));
    }

    pub(super) fn read_by_stream(&mut self, op: u32, targets: Targets, queue: Queue) {
        let frame = Frame::Read {
            id: self.op_id(Some(op)),
            targets,
        };
        self.enqueue(
            self.ops[op as usize].peer,
            Job::new(frame, 0, queue, Buffers::EMPTY, Then::Await(op)),
        );
    }

    pub(super) fn enqueue(&mut self, id: PeerId, job: Job) {
        let work = self.work(id);
        work.injected += job.kept_len();
        work.queue.push_back(job);
    }

    /// Starts deferred operations, as far as fences allow.
    pub(super) fn release_deferred(&mut self, id: PeerId) {
        while !self.peer(id).name.is_bare()
            && let Some((common, ..)) = self.work(id).deferred.front()
            && (!common.fence || self.pass_fence(id))
            && let Some((common, action, buffers)) = self.work(id).deferred.pop_front()
        {
            self.work(id).injected -= buffers.kept_len();
            self.start(id, common, action, buffers);
        }
    }

    /// Whether everything before the fence has completed. Silent operations show only in the acknowledged offset.
    fn pass_fence(&mut self, id: PeerId) -> bool {
        let (acked, produced) = (self.acked(id), self.produced(id));
        let shorts = self.conn_of(id).map_or(0, |(_, conn)| conn.shorts.len());
        let work = self.work(id);
        if work.own_ops + shorts > 0 || !work.queue.is_empty() || !work.bulk.is_empty() {
            return false;
        }
        if work.fence.unwrap_or(produced) <= acked {
            work.fence = None;
            return true;
        }
        if work.fence.is_none() {
            work.fence = Some(produced);
            self.reply_with(id, Frame::Nop {}, ACK, &[]);
        }
        false
    }

    pub(super) fn new_op(
        &mut self,
        id: PeerId,
        token: Token,
        level: Level,
        buffers: Buffers,
    ) -> u32 {
        self.add_op(id, Completion::of(token, None), level, buffers, false)
    }

    pub(super) fn add_op(
        &mut self,
        id: PeerId,
        report: Completion,
        level: Level,
        buffers: Buffers,
        incoming: bool,
    ) -> u32 {
        let work = self.work(id);
        work.ops += 1;
        work.own_ops += usize::from(!incoming);
        self.op_serial = self.op_serial.wrapping_add(1);
        let (serial, len, stage) = (self.op_serial, buffers.len(), Stage::Queued);
        let op = Op {
            peer: id,
            serial,
            report,
            level,
            pin: None,
            buffers,
            len,
            moved: 0,
            incoming,
            multi: None,
            stage,
        };
        self.ops.insert(op) as u32
    }

    /// How the peer refers to an operation.
    pub(super) fn op_id(&self, op: Option<u32>) -> u64 {
        op.map_or(NO_ID, |slot| {
            u64::from(self.ops[slot as usize].serial) << 32 | u64::from(slot)
        })
    }

    pub(super) fn take_op(&mut self, slot: u32) -> Op<L::Pin> {
        let op = self.ops.remove(slot as usize);
        let work = self.work(op.peer);
        work.ops -= 1;
        work.own_ops -= usize::from(!op.incoming);
        if let Stage::Abandoned = op.stage {
            self.end_abandoned(op.peer);
        }
        op
    }

    pub(super) fn finish_op(&mut self, slot: u32, error: Option<Error>) {
        let Op {
            mut report,
            level,
            multi,
            ..
        } = self.take_op(slot);
        if error.is_some() {
            (report.error, report.len, report.overflow) = (error, 0, 0);
        }
        if level != Level::Silent || error.is_some() {
            self.complete(report, multi);
        }
    }
}
