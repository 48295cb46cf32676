//! The frames of a stream. `docs/wire-protocol.md` describes them in prose.
//!
//! A frame is a header word, some field words and a payload, padded to a multiple of 8 bytes.

use crate::link::Window;
use crate::mem::{Span, View};
use crate::op::Queue;

/// Changes with any change to names, handshakes, frames or datagrams that an earlier release could not ignore.
pub const VERSION: u8 = 1;
pub const MAX_PAYLOAD: usize = 8192;
pub const MAX_TARGETS: usize = 4;
const MAX_FIELDS: usize = 3 + 3 * MAX_TARGETS;
pub const MAX_FRAME: usize = 8 + 8 * MAX_FIELDS + MAX_PAYLOAD;
/// The operation id of a write that wants an answer only if it fails.
pub const NO_ID: u64 = u64::MAX;

/// Header flag: the `data` field is meant.
pub const HAS_DATA: u8 = 1;
/// Header flag: the sender waits for this frame to be consumed, so report it at once.
pub const ACK: u8 = 2;
/// Header flag: the write's bytes went straight to memory, and this frame only reports them.
pub const PLACED: u8 = 4;
/// Header flag of a `Nop`: the sender is closing its endpoint, and has nothing more to deliver.
pub const LEAVING: u8 = 8;
/// Header flag of a `Nop`: the payload is the id of an announcement, to be dropped unless it is matched.
pub const WITHDRAW: u8 = 16;
/// Header flag of an `Open`: some announced buffers are gone, so none may be read directly on this connection.
pub const STALE: u8 = 32;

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

/// The first word of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub payload: u16,
    pub fields: u8,
    pub kind: u8,
    pub flags: u8,
    pub queue: Queue,
}

impl Header {
    #[inline]
    pub fn unpack(word: u64) -> Header {
        let byte = |index: u32| (word >> (8 * index)) as u8;
        Header {
            payload: word as u16,
            fields: byte(2),
            kind: byte(3),
            flags: byte(4),
            queue: Queue(byte(5)),
        }
    }

    #[inline]
    pub fn pack(self) -> u64 {
        let byte = |value: u8, index: u32| u64::from(value) << (8 * index);
        u64::from(self.payload)
            | byte(self.fields, 2)
            | byte(self.kind, 3)
            | byte(self.flags, 4)
            | byte(self.queue.0, 5)
    }

    #[inline]
    pub fn payload_at(self) -> usize {
        8 + 8 * usize::from(self.fields)
    }

    /// The whole frame's length, with padding.
    #[inline]
    pub fn size(self) -> usize {
        (self.payload_at() + usize::from(self.payload) + 7) & !7
    }

    /// The header that `bytes` start with, if they hold its whole frame.
    #[inline]
    pub fn whole(bytes: View) -> Result<Option<Header>, Malformed> {
        if bytes.len() < 8 {
            return Ok(None);
        }
        let header = Header::unpack(bytes.word(0));
        if header.size() > MAX_FRAME {
            return Err(Malformed("a frame is too long"));
        }
        Ok((header.size() <= bytes.len()).then_some(header))
    }

    #[inline]
    pub fn payload(self, frame: View) -> View {
        frame.slice(self.payload_at(), self.payload.into())
    }

    #[inline]
    pub fn data(self, value: u64) -> Option<u64> {
        (self.flags & HAS_DATA != 0).then_some(value)
    }

    /// Writes the header and the fields, and returns the room for the payload.
    #[inline(always)]
    pub fn write<'a>(self, frame: &Frame, to: Span<'a>) -> Span<'a> {
        // Padding must not carry what the buffer held before.
        to.set_word(self.size() / 8 - 1, 0);
        to.set_word(0, self.pack());
        let mut index = 0;
        frame.each_word(&mut |word| {
            index += 1;
            to.set_word(index, word);
        });
        to.slice(self.payload_at(), self.payload.into())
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

impl Field for Window {
    fn put(&self, out: &mut impl FnMut(u64)) {
        out(self.addr);
        self.keys.into_iter().for_each(out);
    }

    fn take(words: &mut impl Iterator<Item = u64>) -> Option<Self> {
        Some(Window {
            addr: words.next()?,
            keys: [words.next()?, words.next()?, words.next()?],
        })
    }
}

/// Takes all the remaining words, so it comes last.
impl Field for Targets {
    #[inline(always)]
    fn put(&self, out: &mut impl FnMut(u64)) {
        for target in self.list() {
            [target.addr, target.len, target.key]
                .into_iter()
                .for_each(&mut *out);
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
                let words = &mut (1..=usize::from(header.fields)).map(|index| bytes.word(index));
                let short = Malformed("a frame has the wrong number of fields");
                match header.kind {
                    $($code => Ok(Frame::$name { $($field: <$type>::take(words).ok_or(short)?),* }),)*
                    _ => Err(Malformed("a frame is of an unknown kind")),
                }
            }
        }
    };
}

/// The kind of [`Frame::Message`], which the receive path takes without building a `Frame`.
pub const MESSAGE: u8 = 1;

frames! {
    /// A whole message.
    1 => Message { tag: u64, data: u64 },
    /// The start of a message of `total` bytes.
    2 => Begin { tag: u64, data: u64, total: u64 },
    /// The next piece of the last `Begin` or `Write`.
    3 => More {},
    /// A message that stays with its sender until it is matched.
    4 => Announce { tag: u64, data: u64, total: u64, id: u64, window: Window },
    /// Asks for bytes `from..to` of announcement `id`, as `Data` for `reply`. This ends the announcement.
    5 => Fetch { id: u64, reply: u64, from: u64, to: u64 },
    /// A piece of what operation `id` asked for. The last piece ends it.
    6 => Data { id: u64, at: u64 },
    /// Ends operation `id`. `status` is 0 or an error code.
    7 => Done { id: u64, status: u64 },
    8 => Write { id: u64, data: u64, targets: Targets },
    9 => Read { id: u64, targets: Targets },
    10 => Atomic { id: u64, data: u64, operation: u64, targets: Targets },
    /// Asks for direct access to a region, for as long as connection `number` lasts.
    11 => Ask { key: u64, number: u64 },
    /// Answers `Ask`. An `access` of 0 declines.
    12 => Lease { key: u64, number: u64, base: u64, len: u64, access: u64, window: Window },
    13 => Revoke { key: u64 },
    /// While `on`, the sender of this frame is short of room for unexpected messages.
    14 => Throttle { on: u64 },
    /// Only there to be acknowledged, or to carry a flag.
    15 => Nop {},
    /// Starts every connection and takes no stream offset. The payload is the sender's name.
    16 => Open { offset: u64 },
}

impl Frame {
    #[inline(always)]
    pub fn header(&self, flags: u8, queue: Queue, payload: usize) -> Header {
        debug_assert!(payload <= MAX_PAYLOAD);
        let mut fields = 0;
        self.each_word(&mut |_| fields += 1);
        Header {
            payload: payload as u16,
            fields,
            kind: self.code(),
            flags,
            queue,
        }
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
            operation: 3,
            targets,
        };
        let header = frame.header(ACK, Queue(5), MAX_PAYLOAD);
        assert_eq!(header.size(), MAX_FRAME);
        let mut bytes = vec![0; MAX_FRAME];
        header.write(&frame, bytes[..].as_mut().into());
        let view = View::from(&bytes[..]);
        assert_eq!(Frame::read(Header::unpack(view.word(0)), view), Ok(frame));
    }

    #[test]
    fn version_1_messages_keep_their_bytes() {
        let frame = Frame::Message {
            tag: 0xaa,
            data: 0xbb,
        };
        let mut bytes = [0xff; 32];
        frame
            .header(HAS_DATA, Queue(1), 3)
            .write(&frame, bytes[..].as_mut().into())
            .fill(b"abc"[..].into());
        let words: Vec<u64> = (0..4)
            .map(|index| View::from(&bytes[..]).word(index))
            .collect();
        assert_eq!(words, [0x0101_0102_0003, 0xaa, 0xbb, 0x63_6261]);
    }
}
