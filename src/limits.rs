//! The limits that `fi_getinfo` shows and the calls enforce.

use libfabric_sys::*;

pub const INJECT_SIZE: usize = weft_rdm::wire::MAX_PAYLOAD;
pub const IOV_LIMIT: usize = 16;
pub const MAX_MSG_SIZE: usize = isize::MAX as usize;
/// The most contexts of a scalable endpoint. The receive queue after the last is the collectives'.
pub const MAX_CONTEXTS: usize = 64;
/// The most completion queues, and the most counters, of a domain.
pub const MAX_OBJECTS: usize = u16::MAX as usize;
/// The most that one collective may hold in memory.
pub const MAX_COLLECTIVE_BYTES: usize = 1 << 32;

pub const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// What an endpoint's `op_flags` may hold.
pub const TX_DEFAULTS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
pub const RX_DEFAULTS: u64 = FI_COMPLETION | FI_MULTI_RECV;
