//! The frames of a stream: a header word, some field words and a payload, padded to a multiple of 8 bytes.

use weft_transport::{RING_SLACK, RemoteBuffer, Span, View};

use crate::op::{Error, RxQueue};

pub const MAX_PAYLOAD: usize = 8192;
pub const MAX_TARGETS: usize = 4;
const MAX_FIELDS: usize = 3 + 3 * MAX_TARGETS;
pub const MAX_FRAME: usize = 8 + 8 * MAX_FIELDS + MAX_PAYLOAD;
const _: () = assert!(MAX_FRAME == RING_SLACK);
/// The operation id of a write that wants a `Fin` only if it fails.
pub const NO_ID: u64 = u64::MAX;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct FrameFlags: u8 {
        /// The `data` field is meant.
        const HAS_DATA = 1;
        /// The sender waits for this frame to be consumed, so return its credits at once.
        const ACK = 2;
        /// The write's bytes went straight to memory, and this frame only reports them.
        const PLACED = 4;
        /// On a `Nop`: the sender is closing its endpoint, and has nothing more to deliver.
        const LEAVING = 8;
        /// On a `Nop`: the payload is the id of an `Rts`, to be dropped unless it is matched.
        const WITHDRAW = 16;
        /// On an `Open`: some rendezvous buffers are gone, so none may be read on this connection.
        const STALE = 32;
        /// On a `Cts` or a `Read`: answer with `Piece` frames. On a `Write`: the bytes wait for such a `Cts`.
        const PIECES = 64;
        /// Beside `PIECES`: a `Handle` will do too.
        const HANDLE = 128;
    }
}

bitflags::bitflags! {
    /// What a peer must do to reach a region directly.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct RkeyTerms: u64 {
        /// Report each write, since the target counts them.
        const REPORT_WRITES = 4;
        /// Have the range of each operation pinned first. The region itself has no rkeys.
        const PIN_FIRST = 8;
    }
}

impl FrameFlags {
    #[inline]
    pub fn for_data(data: Option<u64>) -> FrameFlags {
        data.map_or(FrameFlags::empty(), |_| FrameFlags::HAS_DATA)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// A range of a peer's registered memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub addr: u64,
    pub len: u64,
    pub key: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Targets {
    count: u8,
    list: [Target; MAX_TARGETS],
}

impl Targets {
    /// `None` if there are too many.
    #[inline(always)]
    pub fn new(targets: impl IntoIterator<Item = Target>) -> Option<Targets> {
        let mut all = Targets::default();
        for target in targets {
            *all.list.get_mut(usize::from(all.count))? = target;
            all.count += 1;
        }
        Some(all)
    }

    #[inline]
    pub fn one(target: Target) -> Targets {
        Targets {
            count: 1,
            list: [target; MAX_TARGETS],
        }
    }

    #[inline]
    pub fn list(&self) -> &[Target] {
        &self.list[..self.count.into()]
    }

    #[inline]
    pub fn total(&self) -> u64 {
        self.list()
            .iter()
            .fold(0, |sum, target| sum.saturating_add(target.len))
    }
}

/// The first word of a frame. From its low end: the payload's length in two bytes, then a byte each
/// for the number of fields, the kind, the flags and the queue.
#[derive(Clone, Copy, Debug)]
pub struct Header(u64);

impl Header {
    #[inline]
    pub fn from_word(word: u64) -> Header {
        Header(word)
    }

    #[inline]
    pub fn payload_len(self) -> usize {
        (self.0 as u16).into()
    }

    #[inline]
    fn fields(self) -> u8 {
        (self.0 >> 16) as u8
    }

    #[inline]
    fn kind(self) -> u8 {
        (self.0 >> 24) as u8
    }

    #[inline]
    pub fn flags(self) -> FrameFlags {
        FrameFlags::from_bits_retain((self.0 >> 32) as u8)
    }

    #[inline]
    pub fn queue(self) -> RxQueue {
        RxQueue((self.0 >> 40) as u8)
    }

    #[inline]
    pub fn payload_at(self) -> usize {
        8 + 8 * usize::from(self.fields())
    }

    /// The whole frame's length, with padding.
    #[inline]
    pub fn size(self) -> usize {
        (self.payload_at() + self.payload_len() + 7) & !7
    }

    /// The header that `bytes` start with, if they hold its whole frame.
    #[inline]
    pub fn whole(bytes: View) -> Result<Option<Header>, Malformed> {
        if bytes.len() < 8 {
            return Ok(None);
        }
        let header = Header(bytes.word(0));
        if header.size() > MAX_FRAME {
            return Err(Malformed("a frame is too long"));
        }
        Ok((header.size() <= bytes.len()).then_some(header))
    }

    #[inline]
    pub fn payload(self, frame: View) -> View {
        frame.slice(self.payload_at(), self.payload_len())
    }

    #[inline]
    pub fn data(self, value: u64) -> Option<u64> {
        self.flags().contains(FrameFlags::HAS_DATA).then_some(value)
    }

    /// Whether it starts a [`Frame::Eager`], which the receive path takes without building a `Frame`.
    #[inline]
    pub fn is_eager(self) -> bool {
        self.kind() == 1 && self.fields() == 2
    }

    /// Writes the header and the fields, and returns the room for the payload.
    #[inline(always)]
    pub fn write<'a>(self, frame: &Frame, to: Span<'a>) -> Span<'a> {
        // Padding must not carry what the buffer held before.
        to.set_word(self.size() / 8 - 1, 0);
        to.set_word(0, self.0);
        let mut index = 0;
        frame.each_word(&mut |word| {
            index += 1;
            to.set_word(index, word);
        });
        to.slice(self.payload_at(), self.payload_len())
    }
}

/// A value made of whole words.
trait Field: Sized {
    fn put(&self, out: &mut impl FnMut(u64));
    fn take(words: &mut impl Iterator<Item = u64>) -> Option<Self>;
}

impl Field for u64 {
    #[inline]
    fn put(&self, out: &mut impl FnMut(u64)) {
        out(*self);
    }

    #[inline]
    fn take(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        words.next()
    }
}

impl Field for RemoteBuffer {
    fn put(&self, out: &mut impl FnMut(u64)) {
        out(self.addr);
        for rkey in self.rkeys {
            out(rkey);
        }
    }

    fn take(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(RemoteBuffer {
            addr: words.next()?,
            rkeys: [words.next()?, words.next()?, words.next()?],
        })
    }
}

/// Takes all the remaining words, so it comes last.
impl Field for Targets {
    #[inline(always)]
    fn put(&self, out: &mut impl FnMut(u64)) {
        for target in self.list() {
            out(target.addr);
            out(target.len);
            out(target.key);
        }
    }

    #[inline(always)]
    fn take(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Targets::new(std::iter::from_fn(|| {
            Some(Target {
                addr: words.next()?,
                len: words.next()?,
                key: words.next()?,
            })
        }))
    }
}

macro_rules! frames {
    ($($(#[$doc:meta])* $code:literal => $name:ident { $($field:ident: $type:ty),* },)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Frame {
            $($(#[$doc])* $name { $($field: $type),* },)*
        }

        impl Frame {
            #[inline(always)]
            fn code(&self) -> u8 {
                match self {
                    $(Frame::$name { .. } => $code,)*
                }
            }

            #[inline(always)]
            fn each_word(&self, out: &mut impl FnMut(u64)) {
                match self {
                    $(Frame::$name { $($field),* } => { $($field.put(out);)* })*
                }
            }

            /// Copies the fields out of `bytes`, which starts with `header` and holds the whole frame.
            #[inline(always)]
            pub fn read(header: Header, bytes: View) -> Result<Frame, Malformed> {
                let words = &mut (1..=usize::from(header.fields())).map(|index| bytes.word(index));
                let short = Malformed("a frame has the wrong number of fields");
                match header.kind() {
                    $($code => Ok(Frame::$name { $($field: <$type>::take(words).ok_or(short)?),* }),)*
                    _ => Err(Malformed("a frame is of an unknown kind")),
                }
            }
        }
    };
}

frames! {
    /// A whole message.
    1 => Eager { tag: u64, data: u64 },
    /// The first segment of an eager message of `total` bytes.
    2 => Begin { tag: u64, data: u64, total: u64 },
    /// The next segment of the last `Begin` or `Write`.
    3 => More {},
    /// Request to send: a message that stays with its sender until it is matched.
    4 => Rts { tag: u64, data: u64, total: u64, id: u64, remote: RemoteBuffer },
    /// Clear to send bytes `from..to` of `Rts` `id`, as `Data` for `reply`. This ends the rendezvous.
    5 => Cts { id: u64, reply: u64, from: u64, to: u64 },
    /// A segment of what operation `id` asked for. The last one ends it.
    6 => Data { id: u64, at: u64 },
    /// Ends operation `id`. `status` is 0 or an error code.
    7 => Fin { id: u64, status: u64 },
    8 => Write { id: u64, data: u64, targets: Targets },
    9 => Read { id: u64, targets: Targets },
    10 => Atomic { id: u64, data: u64, reduction: u64, targets: Targets },
    /// Asks for a region's rkeys, to be used for as long as connection `serial` lasts.
    11 => RkeyRequest { key: u64, serial: u64 },
    /// `access` has the bits of `RemoteAccess` and of [`RkeyTerms`]. 0 declines.
    12 => RkeyReply { key: u64, serial: u64, base: u64, len: u64, access: u64, remote: RemoteBuffer },
    13 => RkeyRevoke { key: u64 },
    /// An [`Order`](super::Order): what the sender of this frame has no room for.
    14 => Throttle { order: u64 },
    /// Only there to be acknowledged, or to carry a flag.
    15 => Nop {},
    /// Starts every connection and takes no stream offset. `proof` answers the handshake's challenge. The payload is
    /// the sender's name.
    16 => Open { offset: u64, proof: u64 },
    /// Asks the sender of `Rts` `id` to write its first `len` bytes to `remote`, and then to send `Fin` for `reply`.
    /// It may answer as for a `Cts` instead.
    17 => Invite { id: u64, reply: u64, len: u64, remote: RemoteBuffer },
    /// Asks for a larger ring to write to, on the connection with this `proof`.
    18 => RingRequest { proof: u64 },
    /// A `size` of 0 declines.
    19 => RingGrant { proof: u64, size: u64, remote: RemoteBuffer },
    /// The frames after this one are in a ring of that size.
    20 => RingMove { proof: u64, size: u64 },
    /// Asks for rkeys to one range of a region that is pinned on demand, for operation `id` on connection `serial`.
    21 => PinRequest { id: u64, serial: u64, access: u64, targets: Targets },
    /// No rkeys decline.
    22 => PinReply { id: u64, serial: u64, remote: RemoteBuffer },
    23 => Unpin { id: u64 },
    /// The next `len` bytes for operation `reply` wait as the rendezvous `id`, or are lost if there is a `status`. Once
    /// all have arrived, a `Fin` ends the sender's operation `source`.
    24 => Piece { reply: u64, source: u64, len: u64, status: u64, id: u64, remote: RemoteBuffer },
    /// In place of all pieces. The payload is an IPC handle. If it does not open, another `Cts` asks `source` again.
    25 => Handle { reply: u64, source: u64 },
    /// The copy by a `Handle` has ended. A `Piece` with no id answers whether its source was valid until now.
    26 => Copied { source: u64, reply: u64 },
}

/// What a frame's `status` says.
#[inline]
pub fn outcome_of(status: u64) -> Result<Result<(), Error>, Malformed> {
    match status {
        0 => Ok(Ok(())),
        code => Error::from_code(code)
            .map(Err)
            .ok_or(Malformed("a reply has an unknown status")),
    }
}

impl Frame {
    #[inline]
    pub fn starts_message(&self) -> bool {
        matches!(
            self,
            Frame::Eager { .. } | Frame::Begin { .. } | Frame::Rts { .. }
        )
    }

    /// The `Fin` that ends operation `id`.
    pub fn fin(id: u64, outcome: Result<(), Error>) -> Frame {
        let status = outcome.map_or_else(|error| error as u64, |()| 0);
        Frame::Fin { id, status }
    }

    #[inline(always)]
    pub fn header(&self, flags: FrameFlags, queue: RxQueue, payload: usize) -> Header {
        debug_assert!(payload <= MAX_PAYLOAD);
        let mut fields = 0;
        self.each_word(&mut |_| fields += 1);
        let byte = |value: u8, index: u32| u64::from(value) << (8 * index);
        let shape = u64::from(payload as u16) | byte(fields, 2) | byte(self.code(), 3);
        Header(shape | byte(flags.bits(), 4) | byte(queue.0, 5))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_frame_reads_back() {
        let targets = Targets::new((0..4).map(|i| Target {
            addr: i,
            len: 10 + i,
            key: 20 + i,
        }))
        .unwrap();
        let frame = Frame::Atomic {
            id: 1,
            data: 2,
            reduction: 3,
            targets,
        };
        let header = frame.header(FrameFlags::ACK, RxQueue(5), MAX_PAYLOAD);
        assert_eq!(header.size(), MAX_FRAME);
        let mut bytes = vec![0; MAX_FRAME];
        header.write(&frame, bytes[..].as_mut().into());
        let view = View::from(&bytes[..]);
        assert_eq!(
            Frame::read(Header::from_word(view.word(0)), view),
            Ok(frame)
        );
    }

    #[test]
    fn messages_keep_their_bytes() {
        let frame = Frame::Eager {
            tag: 0xaa,
            data: 0xbb,
        };
        let mut bytes = [0xff; 32];
        frame
            .header(FrameFlags::HAS_DATA, RxQueue(1), 3)
            .write(&frame, bytes[..].as_mut().into())
            .fill(b"abc"[..].into());
        let words: Vec<u64> = (0..4)
            .map(|index| View::from(&bytes[..]).word(index))
            .collect();
        assert_eq!(words, [0x0101_0102_0003, 0xaa, 0xbb, 0x63_6261]);
    }
}
