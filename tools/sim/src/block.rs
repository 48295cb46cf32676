//! Memory for buffers, regions and rings.

use weft_transport::{Buffers, Span};

/// Bytes that stay in place and are only reached through spans.
pub struct Block(Buffers);

impl Block {
    pub fn zeroed(len: usize) -> Block {
        vec![0; len].into()
    }

    /// # Safety
    /// The span and its copies must not be used after the block is dropped.
    pub unsafe fn span(&self) -> Span<'static> {
        // SAFETY: the bytes never move, and the caller answers for how long they are used.
        unsafe { self.0.spans()[0].detach() }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.0.spans()[0].view().to_vec()
    }
}

impl From<Vec<u8>> for Block {
    fn from(bytes: Vec<u8>) -> Block {
        Block(bytes.into())
    }
}
