//! Transfers that the link carries out with no copy: pulling announced messages, and plain reads and writes.
//!
//! Whatever cannot go that way, or was cut off by a break, goes through the stream instead.

use super::Engine;
use super::short::SHORT;
use super::state::*;
use super::submit::data_flag;
use crate::link::{ConnId, Kind, Links, MAX_TRANSFERS, Purpose, Transfer, Window};
use crate::mem::Buffers;
use crate::op::{Level, PeerId};
use crate::region::{Access, offset_in};
use crate::wire::{Frame, MAX_PAYLOAD, PLACED, Target, Targets};

/// The most remote regions that one connection remembers.
const MAX_LEASES: usize = 256;
/// Copying this little is cheaper than finding a registration.
pub(super) const COPY_BELOW: usize = 1024;

/// A transfer this long is worth a connection's set-up even if datagrams could start at once.
pub(super) const WORTH_CONNECTING: usize = 1 << 20;

/// What the first operation in `Work::direct` can do now.
enum Way {
    Go(ConnId, Window),
    Wait,
    Stream,
}

impl Lease {
    /// The way to `target`, if the lease covers it.
    #[inline]
    pub fn window(&self, target: Target, access: Access) -> Option<Window> {
        let at = offset_in(self.base, self.len, target.addr, target.len)
            .ok()
            .filter(|_| self.access.allows(access))?;
        Some(Window {
            addr: self.window.addr.wrapping_add(at),
            ..self.window
        })
    }
}

impl<L: Links> Engine<L> {
    /// Whether a read or write to the peer has any chance of going straight to the NIC.
    pub(super) fn may_go_direct(&self, id: PeerId) -> bool {
        let kind = self
            .conn_of(id)
            .map(|(_, conn)| conn.route.kind)
            .or_else(|| self.route(id).map(|route| route.kind));
        kind == Some(Kind::Verbs)
    }

    pub(super) fn go_direct(&mut self, slot: u32, goal: Goal) {
        let op = &mut self.ops[slot as usize];
        op.stage = Stage::Direct(Direct {
            goal,
            started: 0,
            interrupted: false,
        });
        let id = op.peer;
        self.work(id).direct.push_back(slot);
    }

    pub(super) fn start_transfers(&mut self, id: PeerId) {
        while let Some(&slot) = self.work(id).direct.front() {
            let way = match self.way(id, slot) {
                Way::Go(number, window) => self.start_chunks(slot, number, window),
                other => Some(other),
            };
            let op = &self.ops[slot as usize];
            let in_flight = matches!(&op.stage, Stage::Direct(direct) if direct.started > op.moved);
            match way {
                Some(Way::Stream) if !in_flight => self.use_stream(slot),
                Some(_) => return,
                None => {}
            }
            self.work(id).direct.pop_front();
        }
    }

    fn way(&mut self, id: PeerId, slot: u32) -> Way {
        let op = &self.ops[slot as usize];
        let Stage::Direct(Direct {
            goal,
            interrupted: false,
            ..
        }) = op.stage
        else {
            return Way::Stream;
        };
        // Only a long transfer is worth waiting for a connection or a lease.
        let patient = op.len > MAX_PAYLOAD && op.buffers.contiguous().is_some();
        let (target, access) = match goal {
            Goal::Pull { window, .. } if !patient || window.keys == [0; 3] => return Way::Stream,
            Goal::Pull { .. } => (Target::default(), Access::READ),
            Goal::Write { target, .. } => (target, Access::WRITE),
            Goal::Read { target, .. } => (target, Access::READ),
        };
        let long = patient && op.len >= WORTH_CONNECTING;
        let hold = if patient { Way::Wait } else { Way::Stream };
        let Some((number, _)) = self
            .conn_of(id)
            .filter(|(_, conn)| conn.state == State::Open)
        else {
            return if self.outlet(id).is_none() || long && self.hurry_connection(id) {
                hold
            } else {
                Way::Stream
            };
        };
        if let Goal::Pull { window, .. } = goal {
            let conn = &self.conns[number as usize];
            return match conn.rx_base {
                // Only the peer's `Open` says whether its announced buffers are all still there.
                None => Way::Wait,
                Some(_) if conn.heard_stale => Way::Stream,
                Some(_) => Way::Go(number, window),
            };
        }
        // A region is often read only once, and then the target's answer comes a round trip sooner than a direct read.
        let eager = self.conns[number as usize].pipe.eager();
        let hold = if access == Access::READ && self.ops[slot as usize].len <= eager {
            Way::Stream
        } else {
            hold
        };
        let leases = &mut self.conns[number as usize].leases;
        match leases.get(&target.key) {
            // Outside the lease, the target gives the verdict.
            Some(Some(lease)) => lease
                .window(target, access)
                .map_or(Way::Stream, |window| Way::Go(number, window)),
            Some(None) => hold,
            None => {
                if leases.len() >= MAX_LEASES {
                    let victim = self.rng.usize(..leases.len());
                    let victim = leases.keys().nth(victim).copied();
                    leases.remove(&victim.unwrap_or_default());
                }
                leases.insert(target.key, None);
                self.reply(
                    id,
                    Frame::Ask {
                        key: target.key,
                        number: self.peer(id).number.into(),
                    },
                );
                hold
            }
        }
    }

    /// Hands the link as much of the operation as it takes. `None` means all of it.
    fn start_chunks(&mut self, slot: u32, number: ConnId, window: Window) -> Option<Way> {
        let (op, conn) = (
            &mut self.ops[slot as usize],
            &mut self.conns[number as usize],
        );
        let (kind, id) = (conn.route.kind, op.peer);
        let (Stage::Direct(direct), Some(memory), Some(reach)) = (
            &mut op.stage,
            op.buffers.contiguous(),
            self.links.reach(number, kind, &window),
        ) else {
            return Some(Way::Stream);
        };
        let (memory, write) = (
            memory.slice(0, op.len),
            matches!(direct.goal, Goal::Write { .. }),
        );
        let copies = op.len <= reach.unpinned;
        if op.pin.is_none() && !(copies && (op.len < COPY_BELOW || op.buffers.kept_len() > 0)) {
            let purpose = if write {
                Purpose::Source
            } else {
                Purpose::Sink
            };
            op.pin = self.links.pin(kind, memory, purpose).map(|(pin, _)| pin);
            if op.pin.is_none() && !copies {
                return Some(Way::Stream);
            }
        }
        while direct.started < op.len {
            if conn.transfers.len() == MAX_TRANSFERS {
                return Some(Way::Wait);
            }
            let len = reach.chunk.min(op.len - direct.started);
            let transfer = Transfer {
                peer: &self.peers[id.0 as usize].name,
                local: memory.slice(direct.started, len),
                remaining: op.len - direct.started - len,
                pin: op.pin.as_ref(),
                remote: Window {
                    addr: window.addr.wrapping_add(direct.started as u64),
                    ..window
                },
                write,
                visible: write
                    && (op.level >= Level::Delivered
                        || matches!(direct.goal, Goal::Write { data: Some(_), .. })),
            };
            if !self.links.transfer(number, kind, transfer) {
                self.mark(id);
                return Some(Way::Wait);
            }
            conn.transfers.push_back((slot, len));
            direct.started += len;
        }
        None
    }

    pub(super) fn on_transferred(&mut self, number: ConnId) {
        let Some(conn) = self.conns.get_mut(number as usize) else {
            return;
        };
        let Some((slot, len)) = conn.transfers.pop_front() else {
            return;
        };
        let (id, traffic, op) = (
            conn.peer,
            self.stats.on(conn.route.kind),
            &mut self.ops[slot as usize],
        );
        op.moved += len;
        traffic.direct_bytes += len as u64;
        match op.stage {
            Stage::Direct(Direct { goal, .. }) if op.moved == op.len => match goal {
                Goal::Pull { offer, .. } => {
                    traffic.bytes_received += op.len as u64;
                    self.reply(
                        id,
                        Frame::Done {
                            id: offer,
                            status: 0,
                        },
                    );
                    self.finish_op(slot, None);
                }
                Goal::Write {
                    target,
                    queue,
                    data: Some(data),
                } => {
                    (op.stage, op.pin, op.buffers) = (Stage::Queued, None, Buffers::EMPTY);
                    let frame = Frame::Write {
                        id: self.op_id(Some(slot)),
                        data,
                        targets: Targets::one(target),
                    };
                    self.enqueue(
                        id,
                        Job::new(
                            frame,
                            PLACED | data_flag(Some(data)),
                            queue,
                            Buffers::EMPTY,
                            Then::Await(slot),
                        ),
                    );
                }
                Goal::Write { .. } => {
                    traffic.writes += 1;
                    self.finish_op(slot, None);
                }
                Goal::Read { .. } => {
                    traffic.reads += 1;
                    self.finish_op(slot, None);
                }
            },
            _ => {}
        }
        self.start_shorts(number);
        self.mark(id);
    }

    /// Takes back the transfers of a connection that has closed.
    pub(super) fn interrupt_transfers(&mut self, conn: Conn) {
        let id = conn.peer;
        self.queue_shorts(id, conn.shorts);
        for (slot, _) in conn
            .transfers
            .into_iter()
            .rev()
            .filter(|transfer| *transfer != SHORT)
        {
            let op = &mut self.ops[slot as usize];
            if let Stage::Direct(direct) = &mut op.stage {
                // Only an operation with all its chunks started has left the queue.
                let left_queue = direct.started == op.len;
                (direct.started, direct.interrupted) = (op.moved, true);
                if left_queue {
                    self.work(id).direct.push_front(slot);
                }
            }
        }
    }

    fn use_stream(&mut self, slot: u32) {
        let reply = self.op_id(Some(slot));
        let op = &mut self.ops[slot as usize];
        let Stage::Direct(Direct { goal, .. }) = std::mem::replace(&mut op.stage, Stage::Queued)
        else {
            return;
        };
        let id = op.peer;
        op.pin = None;
        match goal {
            Goal::Pull { offer, .. } => {
                op.stage = Stage::Asked;
                let frame = Frame::Fetch {
                    id: offer,
                    reply,
                    from: op.moved as u64,
                    to: op.len as u64,
                };
                self.reply(id, frame);
            }
            Goal::Write {
                target,
                queue,
                data,
            } => {
                let buffers = std::mem::replace(&mut op.buffers, Buffers::EMPTY);
                self.write_by_stream(
                    id,
                    Then::Await(slot),
                    Targets::one(target),
                    queue,
                    data,
                    buffers,
                );
            }
            Goal::Read { target, queue } => self.read_by_stream(slot, Targets::one(target), queue),
        }
    }

    pub(super) fn on_lease(&mut self, id: PeerId, key: u64, number: u64, lease: Lease) {
        let peer = &self.peers[id.0 as usize];
        if let Some(conn) = self
            .conns
            .get_mut(peer.conn as usize)
            .filter(|_| u64::from(peer.number) == number)
            && let Some(entry) = conn.leases.get_mut(&key)
        {
            *entry = Some(lease);
            // No such region, for now: send what waited to the target, and ask again next time.
            if lease.len == 0 {
                let number = peer.conn;
                self.start_transfers(id);
                self.conns[number as usize].leases.remove(&key);
            }
            self.mark(id);
        }
    }

    pub(super) fn on_revoke(&mut self, id: PeerId, key: u64) {
        if let Some(conn) = self.conns.get_mut(self.peers[id.0 as usize].conn as usize) {
            conn.leases.remove(&key);
            self.mark(id);
        }
    }
}
