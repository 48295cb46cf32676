//! An established connection: its rings, its notes and its direct transfers.

use std::collections::VecDeque;

use verbs_sys::*;
use weft_os::Mapping;
use weft_rdm::Span;
use weft_rdm::link::{ConnId, Event, Note, RING_SLACK, Rings, Transfer};
use zerocopy::little_endian::{U32, U64};

use crate::Pin;
use crate::host::Host;
use crate::lanes::Lanes;
use crate::memory::{Mr, rkey};
use crate::qp::{Qp, RECEIVES, REPOST, SENDS, Ticket, WINDOW, Work};

// A connection's one registered block holds the two rings, the bounce buffer, and words for notes.
const RING: usize = 64 << 10;
const RING_LEN: usize = (RING + RING_SLACK).next_multiple_of(64);
const BOUNCE_AT: usize = 2 * RING_LEN;
const BOUNCE: usize = 24 << 10;
const NOTES_IN_AT: usize = BOUNCE_AT + BOUNCE;
const NOTES_OUT_AT: usize = NOTES_IN_AT + 4 * RECEIVES;
/// Has a word for each send in flight, and divides the send counter's range.
const NOTES_OUT: usize = SENDS.next_power_of_two();
const SCRATCH_AT: usize = NOTES_OUT_AT + 4 * NOTES_OUT;

/// The longest transfer that goes through the bounce buffer.
pub const UNPINNED: usize = 8 << 10;
const EAGER: u32 = 32 << 10;
const BURST: u8 = 8;

/// What one connection pins.
pub fn block_size() -> usize {
    (SCRATCH_AT + 8).next_multiple_of(rustix::param::page_size())
}

/// What the two ends tell each other, after the engine's handshake in the private data.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    zerocopy::FromBytes,
    zerocopy::IntoBytes,
    zerocopy::Immutable,
)]
#[repr(C)]
pub struct Card {
    pub ring: U64,
    pub rkey: U32,
    /// The sender's number for the rail, which picks the key from its windows.
    pub rail: u8,
    pub immediates: u8,
}

/// A note is two ring positions in units of 8 bytes, modulo four rings, and the closing flag.
const POSITION: u32 = 0x7fff;

fn pack(note: Note) -> u32 {
    note.written >> 3 & POSITION
        | (note.consumed >> 3 & POSITION) << 15
        | u32::from(note.closing) << 30
}

fn unpack(word: u32, last: Note) -> Note {
    let advance =
        |last: u32, bits: u32| last.wrapping_add((bits.wrapping_sub(last >> 3) & POSITION) << 3);
    Note {
        written: advance(last.written, word),
        consumed: advance(last.consumed, word >> 15),
        closing: word >> 30 & 1 != 0,
    }
}

/// A transfer that has not been reported.
struct Pending {
    /// Where its part of the bounce buffer ends.
    bounce_end: usize,
    /// For a read through the bounce buffer: from where to where its bytes go.
    copy_out: Option<(Span<'static>, Span<'static>)>,
    /// The extra queue pair that carries it, or `Ticket::SEND`.
    lane: u8,
    len: usize,
    landed: bool,
}

pub struct Conn {
    pub qp: Qp,
    pub rail: usize,
    pub peer: Card,
    immediates: bool,
    heard: Note,
    /// How many more receives complete before a batch is reposted.
    repost_in: usize,
    pending: VecDeque<Pending>,
    /// How many transfers have been posted to `qp`, modulo 256.
    posted: u8,
    /// A write that must be visible has not been followed by a read yet.
    pub unflushed: bool,
    bounce: std::ops::Range<usize>,
    pub lanes: Lanes,
    mr: Mr,
    block: Mapping,
}

impl Conn {
    /// `None` if the memory cannot be had. The queue pair must be destroyed before the result is dropped.
    pub fn new(host: &'static Host, rail: usize, qp: Qp) -> Option<Conn> {
        let block = Mapping::private(block_size()).ok()?;
        let mr = Mr::own(
            host,
            rail,
            block.span(),
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
        )?;
        Some(Conn {
            qp,
            rail,
            peer: Card::default(),
            immediates: host.rails[rail].immediates,
            heard: Note::default(),
            repost_in: REPOST,
            pending: VecDeque::new(),
            posted: 0,
            unflushed: false,
            bounce: 0..0,
            lanes: Lanes::default(),
            mr,
            block,
        })
    }

    pub fn card(&self) -> Card {
        let ring = self.block.span().skip(RING_LEN).addr().into();
        Card {
            ring,
            rkey: self.mr.rkey.into(),
            rail: self.rail as u8,
            immediates: self.immediates.into(),
        }
    }

    /// Takes the peer's card and posts the receives. The dialler writes first, so it may do this late.
    pub fn start(&mut self, peer: Card) -> Rings {
        (self.peer, self.immediates) = (peer, self.immediates && peer.immediates != 0);
        (0..RECEIVES)
            .step_by(REPOST)
            .for_each(|first| self.post_receives(first));
        let [tx, rx] = [0, RING_LEN].map(|at| self.block.span().slice(at, RING_LEN));
        Rings {
            tx,
            rx,
            size: RING as u32,
            window: WINDOW as u8,
            burst: BURST,
            eager: EAGER,
        }
    }

    #[inline]
    fn own(&self, at: usize, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.block.span().slice(at, len).addr(),
            length: len as u32,
            lkey: self.mr.lkey,
        }
    }

    #[inline(never)]
    fn post_receives(&mut self, first: usize) {
        let notes = (!self.immediates).then(|| self.own(NOTES_IN_AT, 4 * RECEIVES));
        // SAFETY: the words are in the registered block, which outlives the queue pair.
        unsafe { self.qp.post_receives(first, notes) }
    }

    /// Posts work whose local memory is `len` bytes at `at` of the block, and whose remote one is the same
    /// offset of the peer's ring.
    #[inline(never)]
    fn post_own(
        &mut self,
        opcode: ibv_wr_opcode,
        at: usize,
        len: usize,
        immediate: u32,
        signal: bool,
    ) {
        let ring_offset = if at < RING_LEN { at as u64 } else { 0 };
        let remote = (
            self.peer.ring.get().wrapping_add(ring_offset),
            self.peer.rkey.get(),
        );
        // SAFETY: the memory is in the registered block, which outlives the queue pair.
        unsafe {
            self.qp.post(
                Work {
                    opcode,
                    local: self.own(at, len),
                    remote,
                    immediate,
                },
                signal,
            )
        }
    }

    #[inline(always)]
    pub fn send(&mut self, at: usize, len: usize, note: Note) -> bool {
        // Leaves room for the read that may have to follow.
        if !self.qp.has_room(3) {
            return false;
        }
        if self.immediates {
            let (local, remote) = (
                self.own(at, len),
                (
                    self.peer.ring.get().wrapping_add(at as u64),
                    self.peer.rkey.get(),
                ),
            );
            // SAFETY: the memory is in the registered block, which outlives the queue pair.
            unsafe {
                self.qp.post(
                    Work {
                        opcode: IBV_WR_RDMA_WRITE_WITH_IMM,
                        local,
                        remote,
                        immediate: pack(note),
                    },
                    false,
                )
            };
        } else {
            self.send_without_immediate(at, len, note);
        }
        true
    }

    #[inline(never)]
    fn send_without_immediate(&mut self, at: usize, len: usize, note: Note) {
        if len != 0 {
            self.post_own(IBV_WR_RDMA_WRITE, at, len, 0, false);
        }
        let word_at = NOTES_OUT_AT + 4 * (usize::from(self.qp.ticket.count) % NOTES_OUT);
        self.block
            .span()
            .slice(word_at, 4)
            .fill(pack(note).to_be_bytes()[..].into());
        self.post_own(IBV_WR_SEND, word_at, 4, 0, false);
    }

    /// The note in a receive completion. Its receive is reposted, in a batch, before the engine sees it.
    #[inline(always)]
    pub fn on_receive(&mut self, slot: usize, completion: &ibv_wc) -> Note {
        let word = if self.immediates {
            // SAFETY: both variants of the union are plain 32-bit numbers.
            u32::from_be(unsafe { completion.__bindgen_anon_1.imm_data })
        } else {
            self.sent_note(slot)
        };
        let note = unpack(word, self.heard);
        self.heard = note;
        self.repost_in -= 1;
        if self.repost_in == 0 {
            self.repost_in = REPOST;
            self.post_receives((slot + 1).saturating_sub(REPOST));
        }
        note
    }

    #[inline(never)]
    fn sent_note(&self, slot: usize) -> u32 {
        let mut word = [0; 4];
        Span::from(&mut word[..]).fill(self.block.span().view().slice(NOTES_IN_AT + 4 * slot, 4));
        u32::from_be_bytes(word)
    }

    /// Posts an empty write, which the peer's NIC must acknowledge and its CPU never sees.
    pub fn check(&mut self) {
        if self.qp.has_room(3) {
            self.post_own(IBV_WR_RDMA_WRITE, 0, 0, 0, false);
        }
    }

    /// Posts a read, which the peer's NIC answers only after earlier writes have reached memory.
    pub fn flush(&mut self) {
        if std::mem::take(&mut self.unflushed) {
            self.qp.ticket.finished = self.posted;
            self.post_own(IBV_WR_RDMA_READ, SCRATCH_AT, 1, 0, true);
        }
    }

    /// Room in the bounce buffer, which is used and freed in order.
    fn take_bounce(&mut self, len: usize) -> Option<usize> {
        let fits = self.bounce.end % BOUNCE + len <= BOUNCE;
        let start = if fits {
            self.bounce.end
        } else {
            self.bounce.end.next_multiple_of(BOUNCE)
        };
        (start + len - self.bounce.start <= BOUNCE).then(|| {
            self.bounce.end = (start + len).next_multiple_of(8);
            BOUNCE_AT + start % BOUNCE
        })
    }

    #[inline(always)]
    pub fn transfer(&mut self, transfer: &Transfer<Pin>) -> bool {
        let (memory, len) = (transfer.local, transfer.local.len());
        let Some(lane) = self.lanes.choose(transfer) else {
            return false;
        };
        let (mut local, mut copy_out) = (
            ibv_sge {
                addr: memory.addr(),
                length: len as u32,
                lkey: 0,
            },
            None,
        );
        let (rail, peer_rail) = self
            .lanes
            .rails(lane)
            .unwrap_or((self.rail, self.peer.rail));
        let has_room = self.lanes.qp(lane).unwrap_or(&mut self.qp).has_room(3);
        let Some(rkey) = rkey(&transfer.remote, peer_rail).filter(|_| has_room) else {
            return false;
        };
        if let Some(pin) = transfer.pin {
            local.lkey = pin.mrs[rail].lkey;
        } else if !transfer.write || len > self.qp.inline as usize {
            let Some(at) = self.take_bounce(len) else {
                return false;
            };
            local = self.own(at, len);
            let bounce = self.block.span().slice(at, len);
            if transfer.write {
                bounce.fill(memory.view());
            } else {
                copy_out = Some((bounce, memory));
            }
        }
        self.pending.push_back(Pending {
            bounce_end: self.bounce.end,
            copy_out,
            lane,
            len,
            landed: false,
        });
        self.lanes.on_posted(lane, len);
        let qp = if let Some(qp) = self.lanes.qp(lane) {
            qp.ticket.finished = qp.ticket.finished.wrapping_add(1);
            qp
        } else {
            self.posted = self.posted.wrapping_add(1);
            self.unflushed = transfer.write && (self.unflushed || transfer.visible);
            if !self.unflushed {
                self.qp.ticket.finished = self.posted;
            }
            &mut self.qp
        };
        let opcode = if transfer.write {
            IBV_WR_RDMA_WRITE
        } else {
            IBV_WR_RDMA_READ
        };
        // SAFETY: the memory is inline, in the block, or pinned by the engine until the transfer is reported.
        unsafe {
            qp.post(
                Work {
                    opcode,
                    local,
                    remote: (transfer.remote.addr, rkey),
                    immediate: 0,
                },
                true,
            )
        };
        let failed = qp.failed;
        self.qp.failed |= failed;
        true
    }

    /// Takes a send completion, and reports the transfers that are finished, in the order of their posting.
    #[inline(never)]
    pub fn on_send(&mut self, conn: ConnId, ticket: Ticket, events: &mut Vec<Event>) {
        let finished = self
            .lanes
            .qp(ticket.kind)
            .unwrap_or(&mut self.qp)
            .reap(ticket);
        let flying = self
            .pending
            .iter_mut()
            .filter(|pending| pending.lane == ticket.kind && !pending.landed);
        for pending in flying.take(finished.into()) {
            pending.landed = true;
            self.lanes.on_landed(ticket.kind, pending.len);
        }
        while let Some(first) = self.pending.front().filter(|first| first.landed) {
            if let Some((from, to)) = first.copy_out {
                to.fill(from.view());
            }
            self.bounce.start = first.bounce_end;
            self.pending.pop_front();
            events.push(Event::Transferred(conn));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn notes_survive_packing_across_every_wrap() {
        let mut last = Note {
            written: u32::MAX - 7,
            consumed: 0,
            closing: false,
        };
        for step in (0..=RING as u32).step_by(8) {
            let consumed = last.consumed.wrapping_add(RING as u32 - step);
            let next = Note {
                written: last.written.wrapping_add(step),
                consumed,
                closing: step % 16 == 0,
            };
            assert_eq!(unpack(pack(next), last), next);
            last = next;
        }
    }
}
