//! The header of a datagram.

use std::ops::Range;

use weft_transport::{NAME_LEN, Name, Span, View, WIRE_VERSION};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::hello::{JobKey, Stranger};

pub const HEAD_LEN: usize = size_of::<Head>();
const RANGES: usize = 4;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct HeadFlags(u8);

bitflags::bitflags! {
    impl HeadFlags: u8 {
        /// The sender's name follows the header.
        const NAMED = 1;
        /// The sender would give this stream a connection.
        const WILLING = 2;
        /// Acknowledge this even though it has no data.
        const PING = 4;
        /// The sender is closing its endpoint, and has nothing more to deliver.
        const GOODBYE = 8;
        /// As in a ring update.
        const MORE = 16;
        const WOKEN = 32;
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    version: u8,
    pub flags: HeadFlags,
    pub epoch: U16,
    /// Numbers the data datagrams of a stream, retransmissions included.
    pub serial: U32,
    pub from: U64,
    pub to: U64,
    /// Signs the fields above.
    signature: U32,
    /// The highest serial that has arrived.
    pub echo: U32,
    /// Where the data belongs in the stream.
    pub offset: U64,
    pub consumed: U64,
    /// The latest `Throttle` frame's word, or 0. The frame may be lost while acknowledgements get through.
    pub throttle: U64,
    /// Starts and ends of what has arrived past `consumed`, relative to it. Unused ones are empty.
    ranges: [[U32; 2]; RANGES],
}

/// A datagram that is meant for this endpoint.
pub struct Datagram<'a> {
    pub head: Head,
    pub name: Option<Name>,
    pub body: View<'a>,
}

impl Head {
    pub fn new(from: &Name, to: &Name) -> Head {
        Head {
            version: WIRE_VERSION,
            from: from.incarnation,
            to: to.incarnation,
            ..Head::new_zeroed()
        }
    }

    fn signature_under(&self, key: &JobKey) -> u32 {
        key.sign(&self.as_bytes()[..std::mem::offset_of!(Head, signature)]) as u32
    }

    pub fn sign(&mut self, key: &JobKey) {
        self.signature = self.signature_under(key).into();
    }

    /// Acknowledges the first few of `ranges`, which lie past `consumed`.
    pub fn set_ranges(&mut self, ranges: &[Range<u64>]) {
        let consumed = self.consumed.get();
        for (slot, range) in self.ranges.iter_mut().zip(ranges) {
            *slot = [range.start, range.end].map(|at| ((at - consumed) as u32).into());
        }
    }

    /// Whether anything has arrived out of order.
    pub fn has_ranges(&self) -> bool {
        self.ranges[0][1] != 0
    }

    /// With every range in use, the header says nothing about the bytes after the last.
    pub fn described_end(&self) -> u64 {
        match self.ranges[RANGES - 1][1].get() {
            0 => u64::MAX,
            end => self.consumed.get() + u64::from(end),
        }
    }

    pub fn acknowledges(&self, bytes: &Range<u64>) -> bool {
        let consumed = self.consumed.get();
        let covers = |[from, to]: &[U32; 2]| {
            consumed + u64::from(from.get()) <= bytes.start.max(consumed)
                && bytes.end <= consumed + u64::from(to.get())
        };
        bytes.end <= consumed || self.ranges.iter().any(covers)
    }
}

impl<'a> Datagram<'a> {
    /// `None` if it is meant for an earlier owner of the queue pair's number, who is no stranger.
    #[inline]
    pub fn parse(bytes: View<'a>, own: &Name, key: &JobKey) -> Result<Option<Self>, Stranger> {
        let mut head = Head::new_zeroed();
        if Span::from(head.as_mut_bytes()).fill(bytes) < HEAD_LEN || head.version != WIRE_VERSION {
            return Err(Stranger::Version);
        }
        if head.to != own.id() || head.from == head.to {
            return Ok(None);
        }
        if head.signature != head.signature_under(key) {
            return Err(Stranger::Key);
        }
        let mut body = bytes.skip(HEAD_LEN);
        let mut name = None;
        if head.flags.contains(HeadFlags::NAMED) {
            let mut copy = [0; NAME_LEN];
            body = body.skip(Span::from(&mut copy[..]).fill(body));
            name = Name::parse(&copy)
                .ok()
                .filter(|name| name.incarnation == head.from && !name.is_unresolved());
        }
        Ok(Some(Datagram { head, name, body }))
    }
}
