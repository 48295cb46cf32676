//! One connection's reads and writes of its peer's memory, and its part in the peer's reads.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use weft_os::Fd;
use weft_transport::{RemoteBuffer, Span};

use crate::cma::{PeerMemory, Token};
use crate::layout::{Pair, Side};
use crate::offer::{Offer, Outcome, Part, Parts, total_len};

/// A shorter batch is over before the owner could join in.
const SHARED_FROM: usize = 96 << 10;
/// A batch takes no more reads once it is this long, since an owner that begins to poll can join only the next.
const BATCH: usize = 512 << 10;
/// For the owner's half. The time of the reader's own is no guide if that was preempted.
const LONGEST_WAIT: Duration = Duration::from_micros(200);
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

/// The reads that one system call, or one for each process, carries out.
struct Batch {
    reads: usize,
    token: Option<Token>,
    /// The half that has been offered to the peer.
    offered: Parts,
}

/// A copy has failed, and the connection must be removed.
pub struct Failed;

pub struct Copies {
    memory: PeerMemory,
    side: Side,
    /// The reads that have not begun.
    queued: VecDeque<(Part, Option<Token>)>,
    /// The batch whose half the peer is writing.
    shared: Option<Box<Batch>>,
    failures: u8,
}

impl Copies {
    /// `None` if the kernel does not let us read the peer.
    pub fn new(memory: PeerMemory, pair: &Pair, side: Side) -> Option<Copies> {
        memory.is_there(pair, None).then_some(Copies {
            memory,
            side,
            queued: VecDeque::new(),
            shared: None,
            failures: 0,
        })
    }

    pub fn is_reading(&self) -> bool {
        self.shared.is_some() || !self.queued.is_empty()
    }

    /// Leaves a read for [`read_batch`](Self::read_batch), so that it can share a system call with the next ones.
    ///
    /// # Safety
    /// `to` must stay valid until the read is reported, or [`shut_out`] returns.
    pub unsafe fn queue_read(&mut self, from: RemoteBuffer, to: Span) {
        let part = Part {
            from: from.addr,
            to: to.addr(),
            len: to.len(),
        };
        self.queued.push_back((part, Token::of(&from)));
    }

    /// Returns how many of the oldest reads have ended. That is 0 if there are none, or the peer is still writing its
    /// half and will ring. `announce` must tell the peer of an offer.
    pub fn read_batch(&mut self, pair: &Pair, announce: impl FnOnce()) -> Result<usize, Failed> {
        if let Some(batch) = self.shared.take() {
            return self.finish(pair, *batch);
        }
        let Some(&(_, token)) = self.queued.front() else {
            return Ok(0);
        };
        let mut parts = Parts::new();
        while !parts.is_full()
            && total_len(&parts) < BATCH
            && let Some(&(part, _)) = self.queued.front().filter(|next| next.1 == token)
        {
            parts.push(part);
            self.queued.pop_front();
        }
        let reads = parts.len();
        if total_len(&parts) < SHARED_FROM {
            return self.read(pair, &parts, token).map(|()| reads);
        }
        // So each core keeps to its own lines of a buffer that is used again and again.
        let (own, offered): (Parts, Parts) = parts.into_iter().map(Part::halve).unzip();
        let offer = pair.offer(self.side);
        offer.open(&offered);
        announce();
        let start = Instant::now();
        self.read(pair, &own, token)?;
        // The halves end at about the same time. Were the caller to leave just before, its peer would wait for the leash.
        let took = start.elapsed();
        let patience = took + took.min(LONGEST_WAIT);
        while offer.is_claimed() && start.elapsed() < patience {
            std::hint::spin_loop();
        }
        let batch = Batch {
            reads,
            token,
            offered,
        };
        self.finish(pair, batch)
    }

    fn finish(&mut self, pair: &Pair, batch: Batch) -> Result<usize, Failed> {
        match pair.offer(self.side).withdraw() {
            Outcome::Claimed => {
                self.shared = Some(batch.into());
                return Ok(0);
            }
            // A peer that writes has the connection, and so has not given its messages' buffers back.
            Outcome::Copied if batch.token.is_none() => {}
            // An empty read still shows that the region was open to the end.
            Outcome::Copied => self.read(pair, &[], batch.token)?,
            Outcome::Left => self.read(pair, &batch.offered, batch.token)?,
        }
        Ok(batch.reads)
    }

    fn read(&mut self, pair: &Pair, parts: &[Part], token: Option<Token>) -> Result<(), Failed> {
        // SAFETY: the parts are of reads that have not been reported, so `queue_read`'s promise holds.
        if unsafe { self.memory.read(pair, parts, token) } {
            return Ok(());
        }
        // The peer may still be writing its half, and another offer would hide that from `shut_out`.
        self.queued.clear();
        Err(Failed)
    }

    /// Returns whether the write has succeeded, or `None` if it must be tried again, as some region has just closed.
    pub fn write(&self, pair: &Pair, from: Span, to: RemoteBuffer) -> Option<bool> {
        let (own, token) = (pair.write(self.side), Token::of(&to));
        let parts = [Part {
            from: from.addr(),
            to: to.addr,
            len: from.len(),
        }];
        own.open(&parts);
        if token.is_none() || pair.closed().load(Relaxed) != 0 || !self.memory.is_there(pair, token)
        {
            return Some(false);
        }
        own.take_up(|_, landed| self.memory.write(pair, &parts, landed))
    }

    /// Writes the half that the peer offers, if any. Returns whether the peer must be told.
    pub fn assist(&mut self, pair: &Pair) -> bool {
        let offer = pair.offer(self.side.other());
        // An offer outlasts its process, whose id another may get.
        if !offer.is_open() || self.failures == MAX_FAILURES || !self.memory.is_there(pair, None) {
            return false;
        }
        let Some(is_copied) = offer.take_up(|parts, landed| self.memory.write(pair, parts, landed))
        else {
            return false;
        };
        self.failures = if is_copied { 0 } else { self.failures + 1 };
        true
    }
}
