//! One connection's reads and writes of its peer's memory, and its part in the peer's reads.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use weft_os::Fd;
use weft_transport::{RemoteBuffer, Span};

use crate::cma::PeerMemory;
use crate::layout::{Pair, Side};
use crate::offer::{Offer, Outcome, Part};

/// A shorter read is over before the owner could join in.
const SHARED_FROM: usize = 128 << 10;
/// After this many writes in a row have failed, the kernel evidently forbids them.
const MAX_FAILURES: u8 = 3;

/// Returns once the peer cannot carry out this offer. That takes at most the rest of one system call of its.
pub fn await_write(offer: &Offer, socket: &Fd) {
    while offer.is_being_written()
        && !weft_os::wait_hung_up(socket.as_fd(), Duration::from_micros(100))
    {}
}

/// Returns once the peer of `side` will never again write to this process.
pub fn shut_out(pair: &Pair, side: Side, socket: &Fd) {
    pair.closed().store(1, Relaxed);
    await_write(pair.offer(side), socket);
    await_write(pair.write(side.other()), socket);
}

pub struct Copies {
    memory: PeerMemory,
    side: Side,
    /// The half that has been offered to the peer.
    offered: Option<(RemoteBuffer, Span<'static>)>,
    failures: u8,
}

impl Copies {
    /// `None` if the kernel does not let us read the peer.
    pub fn new(memory: PeerMemory, pair: &Pair, side: Side) -> Option<Copies> {
        memory.is_there(pair).then_some(Copies {
            memory,
            side,
            offered: None,
            failures: 0,
        })
    }

    pub fn is_busy(&self) -> bool {
        self.offered.is_some()
    }

    /// Returns whether the read has succeeded, or `None` while the peer is writing its half. `announce` must tell the
    /// peer of an offer.
    ///
    /// # Safety
    /// After `None`, `to` must stay valid until [`finish`](Self::finish) gives a result or [`shut_out`] returns.
    pub unsafe fn start(
        &mut self,
        pair: &Pair,
        from: RemoteBuffer,
        to: Span,
        announce: impl FnOnce(),
    ) -> Option<bool> {
        if to.len() < SHARED_FROM {
            return Some(self.memory.read(pair, &from, to));
        }
        let half = (to.len() / 2).next_multiple_of(4096);
        let (theirs, rest) = (from.skip(half as u64), to.skip(half));
        // SAFETY: the caller's promise.
        self.offered = Some((theirs, unsafe { rest.detach() }));
        pair.offer(self.side).open(Part {
            from: theirs.addr,
            to: rest.addr(),
            len: rest.len(),
        });
        announce();
        if !self.memory.read(pair, &from, to.slice(0, half)) {
            return Some(false);
        }
        self.finish(pair)
    }

    /// As `start`, and also `None` if no read is under way.
    pub fn finish(&mut self, pair: &Pair) -> Option<bool> {
        let (from, to) = self.offered?;
        // An empty read still shows that the buffer was valid to the end.
        let left = match pair.offer(self.side).withdraw() {
            Outcome::Claimed => return None,
            Outcome::Copied => Span::EMPTY,
            Outcome::Left => to,
        };
        self.offered = None;
        Some(self.memory.read(pair, &from, left))
    }

    /// Returns whether the write has succeeded, or `None` if it must be tried again, as some region has just closed.
    pub fn write(&self, pair: &Pair, from: Span, to: RemoteBuffer) -> Option<bool> {
        let (own, len) = (pair.write(self.side), from.len());
        own.open(Part {
            from: from.addr(),
            to: to.addr,
            len,
        });
        let is_region = to.rkeys[1] != 0;
        if !is_region
            || pair.closed().load(Relaxed) != 0
            || !self.memory.read(pair, &to, Span::EMPTY)
        {
            return Some(false);
        }
        own.take_up(|_, landed| self.memory.write(pair, from.addr(), to.addr, len, landed))
    }

    /// Writes the half that the peer offers, if any. Returns whether the peer must be told.
    pub fn assist(&mut self, pair: &Pair) -> bool {
        let offer = pair.offer(self.side.other());
        // An offer outlasts its process, whose id another may get.
        if !offer.is_open() || self.failures == MAX_FAILURES || !self.memory.is_there(pair) {
            return false;
        }
        let write =
            |Part { from, to, len }, landed: &_| self.memory.write(pair, from, to, len, landed);
        let Some(is_copied) = offer.take_up(write) else {
            return false;
        };
        self.failures = if is_copied { 0 } else { self.failures + 1 };
        true
    }
}
