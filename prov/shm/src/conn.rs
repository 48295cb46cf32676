//! The data path: an endpoint's connections and its doorbell.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use rustix::net::SendFlags;
use rustix::thread::{MembarrierCommand, membarrier};
use slab::Slab;
use weft_os::Fd;
use weft_transport::*;

use crate::cma::{self, PeerMemory};
use crate::copies::{self, Copies, Failed};
use crate::layout::{Pair, RING, SMALL_RING, Shared, Side};
use crate::ring_pool::RingPool;
use crate::signal::{Barrier, Doorbell, End, Slot};

const EAGER: u32 = 32 << 10;
const WATCHED: usize = 4;
/// How many doorbell answers pass before the watched connections give way to busier ones.
const REVIEW: u32 = 256;
/// How many doorbell answers pass after `arm` before anything is watched. Unwatching interrupts the other
/// ranks' cores, which a rank that only sends a few messages between computations must not cause.
const WARM_UP: u32 = 32;
/// The most that is copied between two polls, so that one poll stays short.
const MAX_COPY: usize = 4 << 20;
/// Stands for a connection that is not on shm. No slab is that large.
const NO_SLOT: Slot = Slot(u32::MAX);

/// What each end tells the other, after the engine's handshake.
#[derive(Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
pub struct ConnParams {
    /// Where the sender has mapped the cookie.
    cookie_at: u64,
    slot: u32,
    has_membarrier: u32,
    /// The size of the ring that the sender writes.
    ring: u64,
}

struct Peer {
    doorbell: Shared<Doorbell>,
    slot: Slot,
    copies: Option<Copies>,
    barrier: Barrier,
}

struct Conn {
    id: ConnId,
    socket: Fd,
    pair: Shared<Pair>,
    side: Side,
    /// `None` until the request is accepted.
    peer: Option<Peer>,
    last_update: u64,
    /// What the pool has given the ring that this end writes, and the size of the other.
    tx_size: usize,
    rx_size: usize,
    /// Has had an update since the last review.
    active: bool,
}

impl Conn {
    fn own_end(&self) -> &End {
        self.pair.end(self.side)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) {
        let theirs = self.side.other();
        // The next frame's line then comes from the sender's core beside the update's, and not after it.
        let next_frame = RingUpdate::unpack(self.last_update).tail as usize & (self.rx_size - 1);
        self.pair.ring(theirs).view().prefetch(next_frame);
        if let Some(update) = self.pair.end(theirs).poll(&mut self.last_update) {
            self.active = true;
            events.push(Event::RingUpdate(self.id, update));
        }
    }

    /// Carries out the reads that wait, and returns whether there were any.
    fn read(&mut self, own: &Doorbell, events: &mut Vec<Event>) -> bool {
        let Some(peer) = &mut self.peer else {
            return false;
        };
        let Some(copies) = peer.copies.as_mut().filter(|copies| copies.is_reading()) else {
            return false;
        };
        let announce = || peer.doorbell.ring_quietly(peer.slot);
        own.while_copying(|| {
            loop {
                match copies.read_batch(&self.pair, announce) {
                    Ok(0) => break,
                    Ok(reads) => events.extend((0..reads).map(|_| Event::RmaDone(self.id))),
                    Err(Failed) => break events.push(Event::Broken(self.id)),
                }
            }
        });
        true
    }

    /// Takes up the peer's offer, if it has made one.
    fn assist(&mut self) {
        let copies = self.peer.as_mut().and_then(|peer| peer.copies.as_mut());
        if copies.is_some_and(|copies| copies.assist(&self.pair))
            && let Some(peer) = &self.peer
        {
            self.ring_doorbell(peer);
        }
    }

    #[inline(never)]
    fn ring_doorbell(&self, peer: &Peer) {
        if peer.doorbell.ring(peer.slot) {
            self.wake();
        }
    }

    /// A full socket is as good as a written one.
    fn wake(&self) {
        _ = rustix::net::send(&self.socket, &[0], SendFlags::NOSIGNAL);
    }
}

fn is_ring_size(size: usize) -> bool {
    size.is_power_of_two() && (SMALL_RING..=RING).contains(&size)
}

pub struct Connections {
    by_slot: Slab<Conn>,
    /// By the index of a [`ConnId`].
    slots: Vec<Slot>,
    /// Those that each poll looks at, whose peers therefore need not ring.
    watched: ArrayVec<Slot, WATCHED>,
    answers: u32,
    doorbell: Shared<Doorbell>,
    doorbell_file: Fd,
    has_membarrier: bool,
    /// Events that the next poll reports.
    due: Vec<Event>,
    pool: RingPool,
}

impl Connections {
    pub fn new() -> io::Result<Connections> {
        let (doorbell, file) = Shared::create()?;
        Ok(Connections {
            by_slot: Slab::new(),
            slots: Vec::new(),
            watched: ArrayVec::new(),
            answers: 0,
            doorbell,
            doorbell_file: file.into(),
            has_membarrier: membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok(),
            due: Vec::new(),
            pool: RingPool::default(),
        })
    }

    #[inline(always)]
    fn established(&self, id: ConnId) -> Option<(&Conn, &Peer)> {
        let conn = self.by_slot.get(self.slots.get(id.index())?.index())?;
        Some((conn, conn.peer.as_ref()?))
    }

    /// The frames are in shared memory already, so one store publishes them.
    #[inline(always)]
    pub fn write_ring(&mut self, id: ConnId, update: RingUpdate) -> bool {
        let Some((conn, peer)) = self.established(id) else {
            return false;
        };
        let theirs = conn.pair.end(conn.side.other());
        if conn.own_end().publish(update, theirs, peer.barrier) {
            conn.ring_doorbell(peer);
        }
        true
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        // Updates that are due are older than those in the rings.
        if self.doorbell.is_rung() || !self.due.is_empty() {
            self.answer_doorbell(events);
        }
        match self.watched[..] {
            [] => {}
            [only] => {
                if let Some(conn) = self.by_slot.get_mut(only.index()) {
                    conn.poll(events);
                }
            }
            _ => self.poll_watched(events),
        }
    }

    #[inline(never)]
    fn poll_watched(&mut self, events: &mut Vec<Event>) {
        for slot in &self.watched {
            self.by_slot[slot.index()].poll(events);
        }
    }

    #[inline(never)]
    fn answer_doorbell(&mut self, events: &mut Vec<Event>) {
        self.answers = self.answers.wrapping_add(1);
        if self.answers.is_multiple_of(REVIEW) && self.watched.is_full() {
            self.unwatch(|conn| !std::mem::take(&mut conn.active));
        }
        events.append(&mut self.due);
        // Those that ring during a copy hold their wake-ups back. No read is posted during a poll, so this ends.
        while self.answer_slots(events) && self.doorbell.is_rung() {}
    }

    /// Returns whether it has copied.
    fn answer_slots(&mut self, events: &mut Vec<Event>) -> bool {
        let mut has_read = false;
        self.doorbell.answer(|slot| {
            if let Some(conn) = self.by_slot.get_mut(slot.index())
                && conn.peer.is_some()
            {
                has_read |= conn.read(&self.doorbell, events);
                conn.assist();
                conn.poll(events);
                let may_watch = self.answers >= WARM_UP && !self.watched.is_full();
                if may_watch && !self.watched.contains(&slot) {
                    conn.own_end().watch();
                    self.watched.push(slot);
                }
            }
        });
        has_read
    }

    /// Stops watching the connections that `pick` picks. The next poll catches what they sent meanwhile.
    fn unwatch(&mut self, pick: impl Fn(&mut Conn) -> bool) {
        let watched = self.watched.take().into_iter();
        let (dropped, kept): (ArrayVec<_, WATCHED>, _) =
            watched.partition(|slot| pick(&mut self.by_slot[slot.index()]));
        self.watched = kept;
        let end = |slot: &Slot| self.by_slot[slot.index()].own_end();
        End::unwatch(dropped.iter().map(end), || {
            if self.has_membarrier && !dropped.is_empty() {
                _ = membarrier(MembarrierCommand::GlobalExpedited);
            }
        });
        for slot in dropped {
            self.collect_update(slot);
        }
    }

    /// Has the next poll report the connection's latest update.
    pub fn collect_update(&mut self, slot: Slot) {
        self.by_slot[slot.index()].poll(&mut self.due);
    }

    pub fn wake(&self, id: ConnId) {
        if let Some((conn, peer)) = self.established(id)
            && !peer.doorbell.is_copying()
        {
            conn.wake();
        }
    }

    pub fn arm(&mut self) {
        self.answers = 0;
        self.unwatch(|_| true);
        self.doorbell.sleep();
    }

    pub fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        let readable = cma::is_ours(remote) && self.established(id)?.1.copies.is_some();
        readable.then_some(RmaLimits {
            max_len: MAX_COPY,
            max_unregistered: MAX_COPY,
            window: MAX_COPY,
        })
    }

    pub fn await_writes(&self) {
        for (_, conn) in &self.by_slot {
            copies::await_write(conn.pair.write(conn.side.other()), &conn.socket);
        }
    }

    /// Writes at once. A read waits for the next poll, which then has all that were posted together.
    ///
    /// # Safety
    /// The local memory must stay valid until the transfer is reported, or the connection is removed.
    pub unsafe fn copy(&mut self, id: ConnId, op: RmaOp) -> bool {
        let slot = *self.slots.get(id.index()).unwrap_or(&NO_SLOT);
        let Some(conn) = self.by_slot.get_mut(slot.index()) else {
            return false;
        };
        // Transfers are reported in the order of their posts.
        if op.kind != RmaKind::Read {
            conn.read(&self.doorbell, &mut self.due);
        }
        let Some(copies) = conn.peer.as_mut().and_then(|peer| peer.copies.as_mut()) else {
            return false;
        };
        if op.kind == RmaKind::Read {
            if !copies.is_reading() {
                self.doorbell.ring_quietly(slot);
            }
            // SAFETY: the caller's promise, and `remove` shuts the peer out.
            unsafe { copies.queue_read(op.remote, op.local) };
            return true;
        } else if copies.is_reading() {
            return false;
        }
        let write = || copies.write(&conn.pair, op.local, op.remote);
        self.due.push(match self.doorbell.while_copying(write) {
            Some(true) => Event::RmaDone(id),
            Some(false) => Event::Broken(id),
            None => return false,
        });
        true
    }

    pub fn doorbell_file(&self) -> BorrowedFd<'_> {
        self.doorbell_file.as_fd()
    }

    /// The slot that the next `insert` takes, unless the doorbell has no more.
    pub fn vacant_slot(&self) -> Option<Slot> {
        Some(Slot(self.by_slot.vacant_key() as u32)).filter(|slot| *slot < Slot::LIMIT)
    }

    /// Adds a connection that is not established yet, and returns what its peer must be told.
    pub fn insert(&mut self, id: ConnId, socket: Fd, pair: Shared<Pair>, side: Side) -> ConnParams {
        let (cookie_at, tx_size) = (pair.cookie().as_ptr() as u64, self.pool.add());
        let slot = self.by_slot.insert(Conn {
            id,
            socket,
            pair,
            side,
            peer: None,
            last_update: 0,
            tx_size,
            rx_size: RING,
            active: true,
        }) as u32;
        self.slots
            .resize(self.slots.len().max(id.index() + 1), NO_SLOT);
        self.slots[id.index()] = Slot(slot);
        ConnParams {
            cookie_at,
            slot,
            has_membarrier: self.has_membarrier.into(),
            ring: tx_size as u64,
        }
    }

    /// Completes a connection with the peer's parameters and doorbell.
    pub fn establish(
        &mut self,
        slot: Slot,
        theirs: &ConnParams,
        doorbell: &OwnedFd,
    ) -> io::Result<Rings> {
        let conn = &mut self.by_slot[slot.index()];
        conn.rx_size = Some(theirs.ring as usize)
            .filter(|size| is_ring_size(*size))
            .ok_or(ErrorKind::InvalidData)?;
        let memory = PeerMemory {
            pid: weft_os::own_users_pid(&conn.socket).ok_or(ErrorKind::PermissionDenied)?,
            cookie_at: theirs.cookie_at,
        };
        conn.peer = Some(Peer {
            copies: Copies::new(memory, &conn.pair, conn.side),
            doorbell: Shared::open(doorbell)?,
            slot: Slot(theirs.slot),
            barrier: if self.has_membarrier && theirs.has_membarrier != 0 {
                Barrier::Compiler
            } else {
                Barrier::Full
            },
        });
        let ring = |side| conn.pair.ring(side).into();
        Ok(Rings {
            tx: ring(conn.side),
            rx: ring(conn.side.other()),
            size: conn.tx_size as u32,
            rx_size: conn.rx_size as u32,
            least_size: SMALL_RING as u32,
            window: 0,
            burst: 0,
            eager: EAGER,
        })
    }

    pub fn id_at(&self, slot: Slot) -> Option<ConnId> {
        Some(self.by_slot.get(slot.index())?.id)
    }

    pub fn is_established(&self, id: ConnId) -> bool {
        self.established(id).is_some()
    }

    pub fn socket(&self, slot: Slot) -> &Fd {
        &self.by_slot[slot.index()].socket
    }

    /// Unmaps the rings, and returns the slot and socket that the connection had.
    pub fn remove(&mut self, id: ConnId) -> Option<(Slot, Fd)> {
        let slot = std::mem::replace(self.slots.get_mut(id.index())?, NO_SLOT);
        let conn = self.by_slot.try_remove(slot.index())?;
        copies::shut_out(&conn.pair, conn.side, &conn.socket);
        self.pool.remove(conn.tx_size);
        self.watched.retain(|other| *other != slot);
        self.due.retain(|event| match event {
            Event::RingUpdate(of, _) | Event::RmaDone(of) | Event::Broken(of) => *of != id,
            Event::Datagram(_) | Event::Chores => true,
        });
        Some((slot, conn.socket))
    }
}

/// See [`Resize`]. The sender alone pays for a ring.
impl Connections {
    pub fn pool(&self) -> Pool {
        self.pool.state()
    }

    pub fn reserve_ring(&mut self, id: ConnId, which: Direction) -> Option<usize> {
        let conn = self.by_slot.get_mut(self.slots.get(id.index())?.index())?;
        if which == Direction::Rx {
            return Some(RING);
        } else if conn.tx_size == SMALL_RING {
            conn.tx_size = self.pool.take()?;
        }
        Some(conn.tx_size)
    }

    pub fn release_ring(&mut self, id: ConnId) {
        let slot = self.slots.get(id.index()).unwrap_or(&NO_SLOT);
        if let Some(conn) = self.by_slot.get_mut(slot.index()) {
            self.pool
                .give_back(std::mem::replace(&mut conn.tx_size, SMALL_RING));
        }
    }

    pub fn move_ring(&mut self, id: ConnId, which: Direction, size: usize) -> Option<Loan> {
        let conn = self.by_slot.get_mut(self.slots.get(id.index())?.index());
        let conn = conn.filter(|_| is_ring_size(size))?;
        if which == Direction::Rx {
            conn.rx_size = size;
            return Some(conn.pair.ring(conn.side.other()).into());
        }
        let ring = conn.pair.ring(conn.side).into();
        if size == SMALL_RING {
            conn.pair.free_ring(conn.side);
            self.release_ring(id);
        }
        Some(ring)
    }
}
