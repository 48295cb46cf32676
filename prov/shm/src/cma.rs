//! Cross-memory attach: the kernel's copies between this process and a peer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use weft_transport::{RemoteBuffer, Span};

use crate::layout::Pair;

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

fn iovec(base: u64, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: base as _,
        iov_len: len,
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
    /// Whether the process is the peer, still has the connection, and can be read.
    pub fn is_there(self, pair: &Pair) -> bool {
        self.read(pair, &RemoteBuffer::default(), Span::EMPTY)
    }

    /// The token and the cookie are read last: if they are still there, the process is the peer and had not closed
    /// the region or the connection, so it had not given the buffer back to its application.
    pub fn read(self, pair: &Pair, from: &RemoteBuffer, to: Span) -> bool {
        let [_, token_at, token] = from.rkeys;
        let (mut found, token_len) = ([0u64; 2], if token_at == 0 { 0 } else { 8 });
        let local = [
            iovec(to.addr(), to.len()),
            iovec(found.as_mut_ptr() as u64, 8 + token_len),
        ];
        let remote = [
            iovec(from.addr, to.len()),
            iovec(self.cookie_at, 8),
            iovec(token_at, token_len),
        ];
        // SAFETY: both local buffers are valid for writing, and the kernel checks the remote ones.
        let copied =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 3, 0) };
        copied == (to.len() + 8 + token_len) as isize
            && found == [pair.cookie().load(Relaxed), token]
    }

    /// Copies `len` bytes, and in the same call then sets `mark`, a word of the pair, to 1.
    pub fn write(self, pair: &Pair, from: u64, to: u64, len: usize, mark: &AtomicU64) -> bool {
        let past_cookie = (mark.as_ptr() as u64).wrapping_sub(pair.cookie().as_ptr() as u64);
        let one = 1u64;
        let local = [iovec(from, len), iovec(&raw const one as u64, 8)];
        let remote = [
            iovec(to, len),
            iovec(self.cookie_at.wrapping_add(past_cookie), 8),
        ];
        // SAFETY: the kernel checks every address, and changes nothing in this process but `mark`, which is atomic.
        let copied =
            unsafe { libc::process_vm_writev(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        copied == len as isize + 8
    }
}
