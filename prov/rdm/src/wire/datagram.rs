//! The header of a datagram.

use std::ops::Range;

use weft_transport::{NAME_LEN, Name, Span, View, WIRE_VERSION};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::hello::{JobKey, Stranger};
use super::throttle::Order;

const HEAD_LEN: usize = size_of::<Head>();
const TROUBLES_LEN: usize = size_of::<Troubles>();
const RANGES: usize = 4;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct HeadFlags(u8);

bitflags::bitflags! {
    impl HeadFlags: u8 {
        /// [`Troubles`] and then the sender's name follow the header.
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
        /// [`Troubles`] follow the header.
        const TROUBLED = 64;
        /// If this comes in order, its acknowledgement may wait for a later one.
        const DELAY_ACK = 128;
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Head {
    version: u8,
    pub flags: HeadFlags,
    pub epoch: U16,
    /// Numbers the pings and data datagrams of a stream, retransmissions included.
    pub serial: U32,
    pub from: U64,
    pub to: U64,

    signature: U32,
    /// The highest serial that has arrived.
    pub echo: U32,
    /// Where the data belongs in the stream.
    pub offset: U64,
    pub consumed: U64,
}

/// What few datagrams have to say. Without it, an acknowledgement or a short message fits in a work request.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Troubles {
    /// The latest `Throttle` frame's word, or 0. The frame may be lost while acknowledgements get through.
    pub throttle: U64,
    /// Starts and ends of what has arrived past `consumed`, relative to it. Unused ones are empty.
    ranges: [[U32; 2]; RANGES],
}

/// It is the same for all datagrams from one incarnation to another, so that both ends can keep it.
pub fn signature(key: &JobKey, from: u64, to: u64) -> u32 {
    key.sign([U64::new(from), U64::new(to)].as_bytes()) as u32
}

impl Head {
    pub fn is_signed(&self, signature: u32) -> bool {
        self.signature == signature
    }
}

/// All that goes ahead of a datagram's stream bytes.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Front {
    pub head: Head,
    troubles: Troubles,
    name: [u8; NAME_LEN],
}

impl Front {
    pub fn new(from: &Name) -> Front {
        let mut front = Front::new_zeroed();
        front.head.version = WIRE_VERSION;
        front.head.from = from.incarnation;
        front.name.copy_from_slice(from.bytes());
        front
    }

    /// Begins the next peer's datagrams.
    #[inline]
    pub fn address(&mut self, to: u64, signature: u32, flags: HeadFlags) {
        self.head.to = to.into();
        self.head.signature = signature.into();
        self.head.flags = flags;
        self.troubles.zero();
    }

    #[inline]
    pub fn set_throttle(&mut self, Order(order): Order) {
        if order != 0 {
            self.head.flags.insert(HeadFlags::TROUBLED);
            self.troubles.throttle = order.into();
        }
    }

    /// Acknowledges the first few of `ranges`, which lie past `consumed`.
    pub fn set_ranges(&mut self, ranges: &[Range<u64>]) {
        let consumed = self.head.consumed.get();
        for (slot, range) in self.troubles.ranges.iter_mut().zip(ranges) {
            *slot = [range.start, range.end].map(|at| ((at - consumed) as u32).into());
            self.head.flags.insert(HeadFlags::TROUBLED);
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.as_bytes()[..self.head.flags.front_len()]
    }

    /// The most stream bytes for a datagram of `max_len`. It leaves room for troubles, which a repeat may have.
    pub fn room(&self, max_len: usize) -> usize {
        max_len - self.head.flags.union(HeadFlags::TROUBLED).front_len()
    }
}

impl HeadFlags {
    #[inline]
    fn front_len(self) -> usize {
        match (
            self.contains(HeadFlags::TROUBLED),
            self.contains(HeadFlags::NAMED),
        ) {
            (_, true) => size_of::<Front>(),
            (true, false) => HEAD_LEN + TROUBLES_LEN,
            (false, false) => HEAD_LEN,
        }
    }
}

/// A datagram that is meant for this endpoint. Its signature has not been checked.
pub struct Datagram<'a> {
    pub head: Head,
    pub troubles: Troubles,
    name: View<'a>,
    pub body: View<'a>,
}

impl<'a> Datagram<'a> {
    /// `None` if it is meant for an earlier owner of the queue pair's number, who is no stranger.
    #[inline(always)]
    pub fn parse(bytes: View<'a>, own: &Name) -> Result<Option<Self>, Stranger> {
        if bytes.len() < HEAD_LEN {
            return Err(Stranger::Version);
        }
        let (mut head, mut troubles) = (Head::new_zeroed(), Troubles::new_zeroed());
        Span::from(head.as_mut_bytes()).fill(bytes.slice(0, HEAD_LEN));
        let front_len = head.flags.front_len();
        if head.version != WIRE_VERSION || bytes.len() < front_len {
            return Err(Stranger::Version);
        }
        if head.to != own.id() || head.from == head.to {
            return Ok(None);
        }
        let mut name = bytes.slice(HEAD_LEN, front_len - HEAD_LEN);
        if !name.is_empty() {
            name = name.skip(Span::from(troubles.as_mut_bytes()).fill(name));
        }
        let body = bytes.skip(front_len);
        Ok(Some(Datagram {
            head,
            troubles,
            name,
            body,
        }))
    }

    #[inline]
    pub fn name(&self) -> Option<Name> {
        if self.name.is_empty() {
            return None;
        }
        let name = Name::parse(&self.name.to_vec()).ok();
        name.filter(|name| name.incarnation == self.head.from && !name.is_unresolved())
    }

    /// With every range in use, the header says nothing about the bytes after the last.
    pub fn described_end(&self) -> u64 {
        match self.troubles.ranges[RANGES - 1][1].get() {
            0 => u64::MAX,
            end => self.head.consumed.get().saturating_add(end.into()),
        }
    }

    #[inline]
    pub fn acknowledges(&self, bytes: &Range<u64>) -> bool {
        let consumed = self.head.consumed.get();
        let covers = |[from, to]: &[U32; 2]| {
            consumed + u64::from(from.get()) <= bytes.start.max(consumed)
                && bytes.end <= consumed + u64::from(to.get())
        };
        bytes.end <= consumed || self.troubles.ranges.iter().any(covers)
    }
}
