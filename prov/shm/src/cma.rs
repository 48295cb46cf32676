//! Cross-memory attach: the kernel's copies between this process and a peer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use arrayvec::ArrayVec;
use weft_transport::{RemoteBuffer, Span};

use crate::layout::Pair;
use crate::offer::{MAX_PARTS, Part};

/// Marks a remote buffer as ours. The other two words are the address and the value of its token, or zeros.
const TAG: u64 = (b's' as u64) << 56;

/// Memory that peers may reach.
pub struct Registration {
    pub(crate) remote: RemoteBuffer,
    /// A region can close at any time, so a peer looks for this after a read, and before a write.
    token: Option<Box<AtomicU64>>,
}

impl Registration {
    /// It is given back only once its reader has answered, or the connection is closed.
    pub(crate) fn of_message(memory: Span) -> Registration {
        Registration {
            remote: RemoteBuffer {
                addr: memory.addr(),
                rkeys: [TAG, 0, 0],
            },
            token: None,
        }
    }

    pub(crate) fn of_region(memory: Span) -> Option<Registration> {
        let value = weft_os::random().ok()? | 1;
        let token = Box::new(AtomicU64::new(value));
        Some(Registration {
            remote: RemoteBuffer {
                addr: memory.addr(),
                rkeys: [TAG, token.as_ptr() as u64, value],
            },
            token: Some(token),
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(token) = &self.token {
            token.store(0, SeqCst);
            // Only another process reads it, so the compiler could take the store for a dead one.
            std::hint::black_box(token);
        }
    }
}

pub fn is_ours(remote: &RemoteBuffer) -> bool {
    remote.rkeys[0] == TAG
}

/// The word of the owner's that shows a remote buffer to be still valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    at: u64,
    value: u64,
}

impl Token {
    /// A message has none.
    pub fn of(remote: &RemoteBuffer) -> Option<Token> {
        let [_, at, value] = remote.rkeys;
        (at != 0).then_some(Token { at, value })
    }
}

/// The two sides of one system call: its parts, and up to two words.
struct Vectors {
    from: ArrayVec<libc::iovec, { MAX_PARTS + 2 }>,
    to: ArrayVec<libc::iovec, { MAX_PARTS + 2 }>,
    total: usize,
}

impl Vectors {
    fn new(parts: &[Part], words: impl IntoIterator<Item = (u64, u64)>) -> Vectors {
        let words = words
            .into_iter()
            .map(|(from, to)| Part { from, to, len: 8 });
        let mut all = Vectors {
            from: ArrayVec::new(),
            to: ArrayVec::new(),
            total: 0,
        };
        for Part { from, to, len } in parts.iter().copied().chain(words) {
            let iovec = |base: u64| libc::iovec {
                iov_base: base as _,
                iov_len: len,
            };
            all.from.push(iovec(from));
            all.to.push(iovec(to));
            // A peer chooses the lengths of an offer. The kernel refuses absurd ones.
            all.total = all.total.wrapping_add(len);
        }
        all
    }
}

/// A peer's address space.
#[derive(Clone, Copy)]
pub struct PeerMemory {
    pub pid: libc::pid_t,
    /// Where it has mapped the connection's cookie.
    pub cookie_at: u64,
}

impl PeerMemory {
    /// Whether the process is the peer, can be read, and still has the connection and the region of `token`.
    pub fn is_there(self, pair: &Pair, token: Option<Token>) -> bool {
        // SAFETY: there are no parts.
        unsafe { self.read(pair, &[], token) }
    }

    /// The token and the cookie are read last: if they are still there, the process is the peer and had not closed
    /// the region or the connection, so it had not given the buffer back to its application.
    ///
    /// # Safety
    /// The memory that the parts go to must be valid for writing.
    pub unsafe fn read(self, pair: &Pair, parts: &[Part], token: Option<Token>) -> bool {
        let mut found = [0u64; 2];
        let found_at = found.as_mut_ptr() as u64;
        let cookie = std::iter::once((self.cookie_at, found_at));
        let words = cookie.chain(token.map(|token| (token.at, found_at + 8)));
        let Vectors { from, to, total } = &Vectors::new(parts, words);
        let count = from.len() as _;
        // SAFETY: the caller's promise, `found` has both words, and the kernel checks the remote addresses.
        let copied = unsafe {
            libc::process_vm_readv(self.pid, to.as_ptr(), count, from.as_ptr(), count, 0)
        };
        let expected = [
            pair.cookie().load(Relaxed),
            token.map_or(0, |token| token.value),
        ];
        usize::try_from(copied) == Ok(*total) && found == expected
    }

    /// Copies the parts, and in the same call then sets `mark`, a word of the pair, to 1.
    pub fn write(self, pair: &Pair, parts: &[Part], mark: &AtomicU64) -> bool {
        let past_cookie = (mark.as_ptr() as u64).wrapping_sub(pair.cookie().as_ptr() as u64);
        let one = 1u64;
        let word = (
            &raw const one as u64,
            self.cookie_at.wrapping_add(past_cookie),
        );
        let Vectors { from, to, total } = &Vectors::new(parts, [word]);
        let count = from.len() as _;
        // SAFETY: the kernel checks every address, and changes nothing in this process but `mark`, which is atomic.
        let copied = unsafe {
            libc::process_vm_writev(self.pid, from.as_ptr(), count, to.as_ptr(), count, 0)
        };
        usize::try_from(copied) == Ok(*total)
    }
}
