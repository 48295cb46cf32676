//! The shm link: rings in a memfd, set up over a Unix socket that also reports the peer's death.
//!
//! The methods of [`Shm`] are those of [`weft_rdm::Links`]. This file has the data path, and `setup` the rest.

mod layout;
mod setup;
mod signal;
mod socket;

use std::collections::VecDeque;
use std::sync::atomic::{self, Ordering::Relaxed};

use rustix::net::SendFlags;
use rustix::thread::{MembarrierCommand, membarrier};
use slab::Slab;
use weft_os::{Fd, Poller};
use weft_rdm::Span;
use weft_rdm::link::{ConnId, Event, Note, Reach, Transfer, Window};

use crate::layout::{Pair, RING, Shared};
use crate::signal::{Doorbell, End};
pub use crate::socket::host_id;

const WATCHED: usize = 4;
/// How many doorbell answers pass before the watched connections give way to busier ones.
const REVIEW: u32 = 256;
/// How many doorbell answers pass after `arm` before anything is watched. Unwatching interrupts the other
/// ranks' cores, which a rank that only sends a few messages between computations must not cause.
const WARM_UP: u32 = 32;
/// Marks a window as ours.
const WINDOW_KEYS: [u64; 3] = [(b's' as u64) << 56, 0, 0];
/// The longest cross-memory read, so that one poll stays short.
const CHUNK: usize = 4 << 20;

struct Peer {
    doorbell: Shared<Doorbell>,
    slot: u32,
    /// Its process id and the address of its mapping of the cookie, if its memory can be read.
    memory: Option<(libc::pid_t, u64)>,
    /// Both ends have `membarrier`.
    light: bool,
}

struct Conn {
    id: ConnId,
    socket: Fd,
    pair: Shared<Pair>,
    /// 0 for the dialler.
    side: usize,
    /// `None` until the dial is answered.
    peer: Option<Peer>,
    last_note: u64,
    /// Has had news since the last review.
    active: bool,
}

impl Conn {
    #[inline]
    fn poll(&mut self, events: &mut Vec<Event>) {
        let theirs = self.side & 1 ^ 1;
        // The next frame's line then comes from the sender's core beside the note's, and not after it.
        self.pair
            .ring(theirs)
            .view()
            .prefetch(Note::unpack(self.last_note).written as usize % RING);
        if let Some(note) = self.pair.ends[theirs].news(&mut self.last_note) {
            self.active = true;
            events.push(Event::Note(self.id, note));
        }
    }

    #[inline]
    fn end(&self) -> &End {
        &self.pair.ends[self.side & 1]
    }
}

/// One endpoint's shm link.
pub struct Shm {
    /// By doorbell slot.
    conns: Slab<Conn>,
    /// The slot of each of the engine's connections.
    slots: Vec<u32>,
    watched: Vec<u32>,
    answers: u32,
    doorbell: Shared<Doorbell>,
    doorbell_file: Fd,
    has_membarrier: bool,
    /// Events that the next poll reports.
    due: Vec<Event>,
    poller: Poller,
    listeners: Vec<socket::Listener>,
    requests: Slab<setup::Waiting>,
    ready: VecDeque<u64>,
    /// An accept failed, so a listener may have more to give with no new event.
    starved: bool,
    folder: Option<std::path::PathBuf>,
    host: u32,
}

impl Shm {
    #[inline]
    fn conn(&self, id: ConnId) -> Option<(&Conn, &Peer)> {
        let conn = self.conns.get(*self.slots.get(id as usize)? as usize)?;
        Some((conn, conn.peer.as_ref()?))
    }

    #[inline(always)]
    pub fn send(&mut self, id: ConnId, _at: usize, _len: usize, note: Note) -> bool {
        let Some((conn, peer)) = self.conn(id) else {
            return false;
        };
        if conn
            .end()
            .publish(note, &conn.pair.ends[conn.side & 1 ^ 1], peer.light)
        {
            Shm::ring(conn, peer);
        }
        true
    }

    #[inline(never)]
    fn ring(conn: &Conn, peer: &Peer) {
        if peer.doorbell.ring(peer.slot) {
            // A full socket is as good as a written one.
            _ = rustix::net::send(&conn.socket, &[0], SendFlags::NOSIGNAL);
        }
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        // Notes that are due are older than those in the rings.
        if self.doorbell.is_rung() || !self.due.is_empty() {
            self.answer_doorbell(events);
        }
        for slot in &self.watched {
            self.conns[*slot as usize].poll(events);
        }
    }

    #[inline(never)]
    fn answer_doorbell(&mut self, events: &mut Vec<Event>) {
        self.answers = self.answers.wrapping_add(1);
        if self.answers.is_multiple_of(REVIEW) && self.watched.len() == WATCHED {
            self.unwatch(|conn| !std::mem::take(&mut conn.active));
        }
        events.append(&mut self.due);
        self.doorbell.answer(|slot| {
            if let Some(conn) = self.conns.get_mut(slot).filter(|conn| conn.peer.is_some()) {
                conn.poll(events);
                if self.answers >= WARM_UP
                    && self.watched.len() < WATCHED
                    && !self.watched.contains(&(slot as u32))
                {
                    conn.end().watch();
                    self.watched.push(slot as u32);
                }
            }
        });
    }

    /// Stops watching the connections that `pick` picks. The next poll catches what they sent meanwhile.
    fn unwatch(&mut self, pick: impl Fn(&mut Conn) -> bool) {
        let dropped: Vec<u32> = self
            .watched
            .extract_if(.., |slot| pick(&mut self.conns[*slot as usize]))
            .collect();
        End::unwatch(
            dropped.iter().map(|slot| self.conns[*slot as usize].end()),
            || {
                if self.has_membarrier && !dropped.is_empty() {
                    _ = membarrier(MembarrierCommand::GlobalExpedited);
                }
            },
        );
        dropped
            .iter()
            .for_each(|slot| self.conns[*slot as usize].poll(&mut self.due));
    }

    /// Makes the next note signal the descriptor. Poll once more afterwards.
    pub fn arm(&mut self) {
        self.answers = 0;
        self.unwatch(|_| true);
        self.doorbell.sleep();
    }

    pub fn window(memory: Span) -> Window {
        Window {
            addr: memory.addr(),
            keys: WINDOW_KEYS,
        }
    }

    pub fn reach(&self, id: ConnId, window: &Window) -> Option<Reach> {
        let readable = window.keys == WINDOW_KEYS && self.conn(id)?.1.memory.is_some();
        readable.then_some(Reach {
            chunk: CHUNK,
            unpinned: CHUNK,
        })
    }

    /// Reads at once. The engine never writes directly on shm.
    pub fn transfer<Pin>(&mut self, id: ConnId, transfer: Transfer<Pin>) -> bool {
        let Some((
            conn,
            Peer {
                memory: Some(memory),
                ..
            },
        )) = self.conn(id)
        else {
            return false;
        };
        let read =
            !transfer.write && read_peer(*memory, &conn.pair, transfer.remote.addr, transfer.local);
        self.due.push(if read {
            Event::Transferred(id)
        } else {
            Event::Broken(id)
        });
        true
    }
}

/// Copies from the peer's memory. The cookie is read last: if it is still there, the process is the peer and
/// had not closed the connection, so it had not given the buffer back to its application.
fn read_peer((pid, cookie_at): (libc::pid_t, u64), pair: &Pair, from: u64, to: Span) -> bool {
    let mut cookie = 0u64;
    let iovec = |base: u64, len: usize| libc::iovec {
        iov_base: base as _,
        iov_len: len,
    };
    let local = [iovec(to.addr(), to.len()), iovec(&raw mut cookie as u64, 8)];
    let remote = [iovec(from, to.len()), iovec(cookie_at, 8)];
    // SAFETY: both local buffers are valid for writing, and the kernel checks the remote ones.
    let copied = unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
    copied == to.len() as isize + 8 && cookie == pair.cookie.0.load(Relaxed)
}
