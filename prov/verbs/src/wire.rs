//! What two verbs transports tell each other: connection parameters, ring updates and rkeys.

use weft_transport::{MAX_RAILS, MAX_UNACKED, MAX_WRITE, RemoteBuffer, RingUpdate, UpdateFlags};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The private data of a reject for lack of resources, which iWARP would otherwise report like no listener.
pub const TRY_AGAIN: [u8; 2] = [0, 1];

/// A packet is resent after 4.096 µs × 2^16, a quarter of a second, so that a dead peer shows within seconds. A break
/// under congestion costs only a new connection.
pub const ACK_TIMEOUT: u8 = 16;
/// The most is 7, but soft-RoCE takes that for no limit, and would never report a host that has vanished.
pub const RETRIES: u8 = 6;

/// Goes with the engine's handshake.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ConnParams {
    /// The address of the sender's receive ring, or on a lane of a byte that may be read.
    pub ring: U64,
    pub rkey: U32,
    /// The sender's number for the rail, which picks the rkey from its remote buffers.
    pub rail: u8,
    /// Not 0 if the sender's device has writes with immediate data.
    pub immediates: u8,
    /// Random. The peer quotes it to add a lane.
    pub cookie: U64,
}

impl ConnParams {
    pub fn parse(bytes: &[u8]) -> ConnParams {
        ConnParams::read_from_prefix(bytes).unwrap_or_default().0
    }
}

/// A ring update is two positions in units of 8 bytes, each with enough bits for its longest step, and the flags.
const TAIL: u32 = (MAX_WRITE / 8) as u32;
const CREDITS: u32 = (MAX_UNACKED / 8) as u32;
const _: () = assert!(TAIL == 0x3fff && CREDITS == 0x7fff);
/// Stands in the place of a ring update, which never has all three flags.
pub const WAKE: u32 = 7 << 29;
pub const RING: usize = 64 << 10;
/// At 200 Gb/s it lasts for a round trip of 10 µs.
pub const LARGE_RING: usize = 256 << 10;

#[inline]
pub fn pack_update(update: RingUpdate) -> u32 {
    update.tail >> 3 & TAIL
        | (update.credits >> 3 & CREDITS) << 14
        | u32::from(update.flags.bits()) << 29
}

#[inline]
pub fn unpack_update(word: u32, last: RingUpdate) -> RingUpdate {
    let advance = |last: u32, bits: u32, mask: u32| {
        last.wrapping_add((bits.wrapping_sub(last >> 3) & mask) << 3)
    };
    RingUpdate {
        tail: advance(last.tail, word, TAIL),
        credits: advance(last.credits, word >> 14, CREDITS),
        flags: UpdateFlags::from_bits_retain((word >> 29) as u8),
    }
}

/// Marks a remote buffer as ours. The low bits of its first word say which rails have an rkey in the other two.
const TAG: u64 = b'v' as u64;

#[inline]
pub fn remote_buffer(addr: u64, rkeys_by_rail: impl Iterator<Item = u32>) -> RemoteBuffer {
    let mut rkeys = [TAG << 56, 0, 0];
    for (rail, rkey) in rkeys_by_rail.enumerate() {
        rkeys[0] |= 1 << rail;
        rkeys[1 + rail / 2] |= u64::from(rkey) << (32 * (rail % 2));
    }
    RemoteBuffer { addr, rkeys }
}

/// The buffer's rkey on one of its owner's rails.
#[inline]
pub fn rkey(remote: &RemoteBuffer, rail: u8) -> Option<u32> {
    let (words, rail) = (&remote.rkeys, usize::from(rail));
    let present = words[0] >> 56 == TAG && rail < MAX_RAILS && words[0] >> rail & 1 != 0;
    present.then(|| (words[1 + rail / 2] >> (32 * (rail % 2))) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ring_updates_survive_packing_across_every_wrap() {
        let mut last = RingUpdate {
            tail: u32::MAX - 7,
            ..RingUpdate::default()
        };
        for step in (0..=MAX_WRITE as u32).step_by(8) {
            let next = RingUpdate {
                tail: last.tail.wrapping_add(step),
                credits: last.credits.wrapping_add(MAX_UNACKED as u32 - step),
                flags: UpdateFlags::from_bits_truncate((step / 8) as u8),
            };
            assert_eq!(unpack_update(pack_update(next), last), next);
            last = next;
        }
    }

    #[test]
    fn a_remote_buffer_has_an_rkey_for_each_rail_of_its_owner_and_no_other() {
        let remote = remote_buffer(0, [7, u32::MAX, 0].into_iter());
        let found = [0, 1, 2, 3, 200].map(|rail| rkey(&remote, rail));
        assert_eq!(found, [Some(7), Some(u32::MAX), Some(0), None, None]);
        assert_eq!(rkey(&RemoteBuffer::default(), 0), None);
    }
}
