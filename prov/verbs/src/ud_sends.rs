//! What the sends of a datagram queue pair keep until they are known to have left.

use std::sync::Arc;

use crate::ah::AddressHandle;
use crate::ud_pool::{BufferId, MAX_SENDS, Pool};

/// At most this many sends in a row ask for no completion.
const UNSIGNALLED: u32 = 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signal {
    Yes,
    No,
}

struct Send {
    _handle: Arc<AddressHandle>,
    buffer: Option<BufferId>,
    /// The unsignalled sends just before it, which its completion finishes too.
    earlier: u64,
}

/// The words are sets of slots. Signalled sends may complete in any order.
pub struct Sends {
    pub pool: Arc<Pool>,
    slots: [Option<Send>; MAX_SENDS],
    used: u64,
    signalled: u64,
    /// Those since the last signalled one.
    unsignalled: u64,
    /// How many more may follow them.
    unsignalled_left: u32,
    generation: u16,
}

const _: () = assert!(MAX_SENDS == u64::BITS as usize);

impl Sends {
    pub fn new(pool: Arc<Pool>) -> Sends {
        Sends {
            pool,
            slots: [const { None }; MAX_SENDS],
            used: 0,
            signalled: 0,
            unsignalled: 0,
            unsignalled_left: UNSIGNALLED,
            generation: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.used != u64::MAX
    }

    pub fn awaits_completion(&self) -> bool {
        self.signalled != 0
    }

    /// Tells a slot's completions from those of its uses before `finish_all`.
    pub fn generation(&self) -> u16 {
        self.generation
    }

    pub fn signal_next(&mut self) {
        self.unsignalled_left = 0;
    }

    /// Takes a slot, of which there must be one. A send with a buffer is signalled, since others wait for that.
    #[inline]
    pub fn begin(&mut self, handle: Arc<AddressHandle>, buffer: Option<BufferId>) -> (u16, Signal) {
        let slot = self.used.trailing_ones();
        self.used |= 1 << slot;
        self.slots[slot as usize] = Some(Send {
            _handle: handle,
            buffer,
            earlier: self.unsignalled,
        });
        if buffer.is_some() || self.unsignalled_left == 0 {
            self.signalled |= 1 << slot;
            self.unsignalled = 0;
            self.unsignalled_left = UNSIGNALLED;
            (slot as u16, Signal::Yes)
        } else {
            self.unsignalled |= 1 << slot;
            self.unsignalled_left -= 1;
            (slot as u16, Signal::No)
        }
    }

    /// The device has refused this send, and any that were begun after it.
    pub fn undo(&mut self, slot: u16) {
        self.unsignalled |= self.earlier(slot);
        self.free(1 << slot);
        self.signal_next();
    }

    /// After a failure unsignalled sends complete too, so some of the earlier ones may be finished already. No slot is
    /// taken again until `finish_all`.
    pub fn finish(&mut self, slot: u16) {
        self.free(self.earlier(slot) | 1 << slot);
    }

    /// The queue pair has stopped.
    pub fn finish_all(&mut self) {
        self.free(u64::MAX);
        self.generation = self.generation.wrapping_add(1);
    }

    fn earlier(&self, slot: u16) -> u64 {
        self.slots[usize::from(slot)]
            .as_ref()
            .map_or(0, |send| send.earlier)
    }

    fn free(&mut self, slots: u64) {
        let mut left = slots & self.used;
        self.used &= !slots;
        self.signalled &= !slots;
        self.unsignalled &= !slots;
        while left != 0 {
            let send = self.slots[left.trailing_zeros() as usize].take();
            if let Some(id) = send.and_then(|send| send.buffer) {
                self.pool.free_send_buffer(id);
            }
            left &= left - 1;
        }
    }
}

impl Drop for Sends {
    fn drop(&mut self) {
        self.finish_all();
    }
}
