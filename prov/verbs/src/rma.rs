//! A connection's reads and writes in flight, which are reported in the order of their posting.

use std::collections::VecDeque;

use verbs_sys::ibv_sge;
use weft_transport::{RmaKind, RmaOp, Span};

use crate::block::{BOUNCE, BOUNCE_AT};
use crate::mr::OwnMemory;
use crate::wr_id::WorkQueue;

/// The longest read or write that goes through the bounce buffer.
pub const MAX_BOUNCED: usize = 8 << 10;

struct InFlight {
    queue: WorkQueue,
    len: usize,
    /// Where its part of the bounce buffer ends.
    bounce_end: usize,
    /// For a read through the bounce buffer: its offset in the block, and where its bytes go.
    copy_out: Option<(usize, Span<'static>)>,
    done: bool,
}

#[derive(Default)]
pub struct RmaQueue {
    ops: VecDeque<InFlight>,
    /// The part of the bounce buffer that is in use, as positions that only grow.
    bounce: std::ops::Range<usize>,
}

impl RmaQueue {
    pub fn is_empty(&self) -> bool {
        self.ops.is_empty()
    }

    /// Adds an operation that the device does on the caller's memory, or inline.
    #[inline(always)]
    pub fn push(&mut self, queue: WorkQueue, len: usize) {
        self.ops.push_back(InFlight {
            queue,
            len,
            bounce_end: self.bounce.end,
            copy_out: None,
            done: false,
        });
    }

    /// Adds an operation that goes through the bounce buffer, and returns its part of that, if there is room.
    ///
    /// # Safety
    /// A read's memory must stay valid until [`pop_done`](Self::pop_done) has taken it, or this is dropped.
    #[inline]
    pub unsafe fn push_bounced(&mut self, op: &RmaOp, block: &OwnMemory) -> Option<ibv_sge> {
        let len = op.local.len();
        let mut start = self.bounce.end;
        if start % BOUNCE + len > BOUNCE {
            start = start.next_multiple_of(BOUNCE);
        }
        if start + len - self.bounce.start > BOUNCE {
            return None;
        }
        self.bounce.end = (start + len).next_multiple_of(8);
        self.push(WorkQueue::SEND, len);
        let at = BOUNCE_AT + start % BOUNCE;
        if op.kind == RmaKind::Read {
            // SAFETY: the caller's promise.
            self.ops.back_mut()?.copy_out = Some((at, unsafe { op.local.detach() }));
        } else {
            block.slice(at, len).fill(op.local.view());
        }
        Some(block.sge(at, len))
    }

    /// Marks the oldest `count` operations on `queue` as done, and calls `each` with their lengths.
    #[inline]
    pub fn finish(&mut self, queue: WorkQueue, count: u8, mut each: impl FnMut(usize)) {
        let ops = self.ops.iter_mut();
        let flying = ops.filter(|op| op.queue == queue && !op.done);
        for op in flying.take(count.into()) {
            op.done = true;
            each(op.len);
        }
    }

    /// Takes the oldest operation if it is done, and returns whether it was.
    #[inline]
    pub fn pop_done(&mut self, block: &OwnMemory) -> bool {
        let Some(first) = self.ops.front().filter(|first| first.done) else {
            return false;
        };
        if let Some((at, to)) = first.copy_out {
            to.fill(block.slice(at, first.len).view());
        }
        self.bounce.start = first.bounce_end;
        self.ops.pop_front();
        true
    }
}
