//! The messages that peers may read, each by a random rkey that only its receiver is told.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Weak};

use weft_transport::{RemoteBuffer, RmaLimits, Span};

/// Marks a remote buffer as ours.
const TAG: u64 = (b't' as u64) << 56;
const MAX_READ: usize = 1 << 20;
/// The most that Linux lets a socket have in flight, by default.
const READ_WINDOW: usize = 4 << 20;

/// The message can be read for as long as this lives.
pub struct Registration {
    _memory: Arc<Span<'static>>,
    pub(crate) remote: RemoteBuffer,
}

/// A message's memory, which must not be touched once it no longer upgrades.
pub type Readable = Weak<Span<'static>>;

pub struct Registry {
    by_rkey: HashMap<u64, Readable>,
    rkeys: fastrand::Rng,
}

impl Registry {
    pub fn new() -> io::Result<Registry> {
        Ok(Registry {
            by_rkey: HashMap::new(),
            rkeys: fastrand::Rng::with_seed(weft_os::random()?),
        })
    }

    /// # Safety
    /// The memory must outlive the registration.
    pub unsafe fn register(&mut self, memory: Span) -> Registration {
        if self.by_rkey.len() == self.by_rkey.capacity() {
            self.by_rkey.retain(|_, memory| memory.strong_count() > 0);
            self.by_rkey.reserve(self.by_rkey.len());
        }
        // SAFETY: the caller's promise, and the span is out of reach once the registration is dropped.
        let memory = Arc::new(unsafe { memory.detach() });
        let rkey = self.rkeys.u64(..);
        self.by_rkey.insert(rkey, Arc::downgrade(&memory));
        let remote = RemoteBuffer {
            addr: memory.addr(),
            rkeys: [TAG, rkey, 0],
        };
        Registration {
            _memory: memory,
            remote,
        }
    }

    pub fn get(&self, rkey: u64) -> Option<&Readable> {
        self.by_rkey.get(&rkey)
    }
}

pub fn limits(remote: &RemoteBuffer) -> Option<RmaLimits> {
    (remote.rkeys[0] == TAG).then_some(RmaLimits {
        max_len: MAX_READ,
        max_unregistered: MAX_READ,
        window: READ_WINDOW,
    })
}

pub fn rkey(remote: &RemoteBuffer) -> u64 {
    remote.rkeys[1]
}
