//! One-sided operations of at most one frame on an open connection, which skip the peer's queues.
//!
//! A plain read or write under a lease goes to the NIC as a [`Short`]. The others are written straight into the ring.

use super::Engine;
use super::direct::COPY_BELOW;
use super::state::*;
use super::submit::{QUEUE_LIMIT, data_flag};
use crate::link::{ConnId, Kind, Links, MAX_TRANSFERS, Transfer};
use crate::mem::Buffers;
use crate::op::{Action, Common, Completion, Error, Level, PeerId};
use crate::region::Access;
use crate::wire::{Frame, MAX_FRAME, MAX_PAYLOAD};

/// In `Conn::transfers`: the oldest of `Conn::shorts`.
pub(super) const SHORT: (u32, usize) = (u32::MAX, 0);

impl<L: Links> Engine<L> {
    /// Starts a read, a write or an atomic operation.
    #[inline(always)]
    pub fn access(
        &mut self,
        id: PeerId,
        common: Common,
        action: Action,
        buffers: Buffers,
    ) -> Result<(), Error> {
        let (
            len,
            Common {
                token,
                level,
                queue,
                data,
                ..
            },
        ) = (buffers.len(), common);
        let usable =
            |(_, conn): &(ConnId, &Conn)| conn.clear && !common.fence && len <= MAX_PAYLOAD;
        let Some((number, conn)) = self.conn_of(id).filter(usable) else {
            return self.submit(id, common, action, buffers);
        };
        let (peer, write) = (self.peer(id), !matches!(action, Action::Read { .. }));
        if let Action::Write { targets } | Action::Read { targets } = &action
            && let (&[target], Kind::Verbs, None) = (targets.list(), conn.route.kind, data)
        {
            let first_in_line =
                !peer.busy || peer.work.as_ref().is_none_or(|work| work.direct.is_empty());
            let plain = (1..COPY_BELOW).contains(&len) && buffers.contiguous().is_some();
            if !(plain && first_in_line && conn.shorts.len() < QUEUE_LIMIT) {
                return self.submit(id, common, action, buffers);
            }
            let buffers = if common.inject {
                buffers.keep()
            } else {
                buffers
            };
            self.conns[number as usize].shorts.push_back(Short {
                token,
                level,
                queue,
                target,
                write,
                buffers,
            });
            self.start_shorts(number);
            if !common.more && self.has_backlog() {
                self.catch_up();
            }
        } else if conn
            .pipe
            .has_room(MAX_FRAME - MAX_PAYLOAD + len.next_multiple_of(8))
        {
            self.write_access(id, number, common, action, buffers);
        } else {
            return self.submit(id, common, action, buffers);
        }
        self.peer_mut(id).bytes_sent += if write { len as u64 } else { 0 };
        self.count_use(id, len);
        Ok(())
    }

    /// Writes the operation's one frame into the ring, which has room for it.
    #[inline(always)]
    fn write_access(
        &mut self,
        id: PeerId,
        number: ConnId,
        common: Common,
        action: Action,
        buffers: Buffers,
    ) {
        let Common {
            token,
            level,
            queue,
            data,
            more,
            ..
        } = common;
        let mut ask = |sink: Option<Buffers>| {
            let answered = level != Level::Silent || sink.is_some();
            let op =
                answered.then(|| self.new_op(id, token, level, sink.unwrap_or(Buffers::EMPTY)));
            op.inspect(|op| self.ops[*op as usize].stage = Stage::Asked);
            self.op_id(op)
        };
        let (frame, payload) = match action {
            Action::Send { .. } => unreachable!("messages go through `send`"),
            Action::Write { targets } => (
                Frame::Write {
                    id: ask(None),
                    data: data.unwrap_or(0),
                    targets,
                },
                buffers,
            ),
            Action::Read { targets } => (
                Frame::Read {
                    id: ask(Some(buffers)),
                    targets,
                },
                Buffers::EMPTY,
            ),
            Action::Atomic {
                targets,
                operation,
                result,
            } => {
                let operation = operation.pack(result.is_some());
                (
                    Frame::Atomic {
                        id: ask(result),
                        data: data.unwrap_or(0),
                        operation,
                        targets,
                    },
                    buffers,
                )
            }
        };
        let (conn, header) = (
            &mut self.conns[number as usize],
            frame.header(data_flag(data), queue, payload.len()),
        );
        payload.gather(
            0,
            header.write(
                &frame,
                conn.pipe
                    .reserve(header.size())
                    .expect("the caller found room"),
            ),
        );
        let kind = conn.route.kind;
        self.stats.on(kind).count_sent(&frame, payload.len());
        let more = more || conn.pipe.is_bursting(self.polls);
        let flushed = !more
            && conn.pipe.flush_last(
                header.size(),
                #[inline(always)]
                |at, len, note| self.links.send(number, kind, at, len, note),
            );
        if !flushed || !self.dirty.is_empty() {
            self.finish_send(id, more);
        }
    }

    /// Hands the link the shorts that wait. Afterwards some wait only if a transfer in flight will end and call this.
    #[inline(never)]
    pub(super) fn start_shorts(&mut self, number: ConnId) {
        let conn = &mut self.conns[number as usize];
        let (id, kind) = (conn.peer, conn.route.kind);
        while let Some(short) = conn
            .shorts
            .get(conn.shorts_started)
            .filter(|_| conn.transfers.len() < MAX_TRANSFERS)
        {
            let &Short {
                target,
                write,
                level,
                ..
            } = short;
            let lease = conn.leases.get(&target.key).and_then(Option::as_ref);
            let remote = lease.and_then(|lease| {
                lease.window(target, if write { Access::WRITE } else { Access::READ })
            });
            let started = remote
                .zip(short.buffers.contiguous())
                .is_some_and(|(remote, local)| {
                    let (peer, visible) = (
                        &self.peers[id.0 as usize].name,
                        write && level >= Level::Delivered,
                    );
                    let transfer = Transfer {
                        peer,
                        local,
                        remaining: 0,
                        pin: None,
                        remote,
                        write,
                        visible,
                    };
                    self.links
                        .reach(number, kind, &remote)
                        .is_some_and(|reach| local.len() <= reach.unpinned)
                        && self.links.transfer(number, kind, transfer)
                });
            if !started {
                let waiting = conn.shorts.split_off(conn.shorts_started);
                return self.queue_shorts(id, waiting);
            }
            conn.transfers.push_back(SHORT);
            conn.shorts_started += 1;
        }
    }

    /// Turns shorts into ordinary operations, which find a way of their own.
    #[cold]
    pub(super) fn queue_shorts(&mut self, id: PeerId, shorts: impl IntoIterator<Item = Short>) {
        for Short {
            token,
            level,
            queue,
            target,
            write,
            buffers,
        } in shorts
        {
            let op = self.new_op(id, token, level, buffers);
            self.go_direct(
                op,
                if write {
                    Goal::Write {
                        target,
                        queue,
                        data: None,
                    }
                } else {
                    Goal::Read { target, queue }
                },
            );
        }
        self.mark(id);
    }

    /// Takes the end of a transfer, if it was a short's.
    #[inline(never)]
    pub(super) fn land_short(
        &mut self,
        number: ConnId,
        take: &mut impl FnMut(&Completion) -> bool,
    ) -> bool {
        let conn = self
            .conns
            .get_mut(number as usize)
            .filter(|conn| conn.transfers.front() == Some(&SHORT));
        let Some((Some(short), conn)) = conn.map(|conn| (conn.shorts.pop_front(), conn)) else {
            return false;
        };
        conn.transfers.pop_front();
        conn.shorts_started -= 1;
        let traffic = self.stats.on(conn.route.kind);
        traffic.direct_bytes += short.target.len;
        *(if short.write {
            &mut traffic.writes
        } else {
            &mut traffic.reads
        }) += 1;
        let completion = Completion::of(short.token, None);
        if short.level != Level::Silent && (!self.completions.is_empty() || !take(&completion)) {
            self.completions.push_back(completion);
        }
        let (id, open, waiting) = (
            conn.peer,
            conn.state == State::Open,
            conn.shorts.len() > conn.shorts_started,
        );
        if waiting {
            self.start_shorts(number);
        }
        // A fence, a longer transfer or a drain may have waited for it.
        if !open || self.peer(id).busy {
            self.mark(id);
        }
        true
    }
}
