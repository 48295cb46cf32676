//! The layout of a connection's one registered block: two rings, the bounce buffer, and words for ring updates.

use verbs_sys::*;
use weft_transport::RING_SLACK;

use crate::mr::OwnMemory;
use crate::mr_cache::MrCache;
use crate::qp::{RECEIVES, SENDS};
use crate::rail::Rail;
use crate::wire::RING;

pub const RING_LEN: usize = (RING + RING_SLACK).next_multiple_of(64);
/// The transmit ring comes first, so an offset in it is also one in the block.
pub const RX_RING_AT: usize = RING_LEN;
pub const BOUNCE_AT: usize = 2 * RING_LEN;
pub const BOUNCE: usize = 24 << 10;
/// Without immediate data, a ring update is a send of one word. Each receive has its own.
pub const UPDATES_IN_AT: usize = BOUNCE_AT + BOUNCE;
pub const UPDATES_OUT_AT: usize = UPDATES_IN_AT + 4 * RECEIVES;
/// Has a word for each send in flight, and divides the send counter's range.
pub const UPDATES_OUT: usize = SENDS.next_power_of_two();
/// Takes the byte of a read that only shows that writes are visible.
pub const SCRATCH_AT: usize = UPDATES_OUT_AT + 4 * UPDATES_OUT;
/// How many of our wake-ups the peer has taken, which it writes here, and the source for our own such count.
pub const WAKES_IN_AT: usize = SCRATCH_AT + 8;
pub const WAKES_OUT_AT: usize = WAKES_IN_AT + 8;

/// What one connection pins.
pub fn block_size() -> usize {
    (WAKES_OUT_AT + 8).next_multiple_of(rustix::param::page_size())
}

/// Peers reach a block that is `behind_window` only through that.
pub fn allocate(cache: &MrCache, rail: &'static Rail, behind_window: bool) -> Option<OwnMemory> {
    let remote = match behind_window {
        true => IBV_ACCESS_MW_BIND,
        false => IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
    };
    // Nothing in a ring is read before its completion, which is ordered after it.
    cache.allocate(
        rail,
        block_size(),
        IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING | remote,
    )
}
