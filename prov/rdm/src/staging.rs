//! The host memory through which a process stages device memory.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::sync::Arc;

use parking_lot::Mutex;
use weft_transport::{Backing, DeviceBuffers, Extent, Span};

/// The length of a piece on the wire. A transfer idles for two of these, and each costs a few calls of the device's driver.
const PIECE: usize = 512 << 10;
/// No page is shared with other memory, whatever the page size.
const ALIGNMENT: usize = 64 << 10;

/// Each has half of the memory. With one pool, two processes could fill theirs with pieces for each other.
#[derive(Clone, Copy)]
pub enum Bound {
    Out,
    In,
}

struct Block {
    /// It keeps the NIC's registration.
    extent: Arc<Extent>,
    is_pinned: bool,
}

struct Pool {
    idle: Vec<Block>,
    /// How many blocks have yet to be allocated. One that a device's driver has pinned is never freed.
    unmade: usize,
    /// The last blocks are for peers that have none.
    reserve: usize,
    layout: Layout,
}

impl Drop for Pool {
    fn drop(&mut self) {
        for block in self.idle.drain(..).filter(|block| !block.is_pinned) {
            // SAFETY: `Block::new` has allocated it so, and each slot keeps its pool.
            unsafe { dealloc(block.extent.memory.ptr(), self.layout) };
        }
    }
}

#[derive(Clone)]
pub struct Staging {
    pools: [Arc<Mutex<Pool>>; 2],
    piece: usize,
}

/// Room for one piece. It goes back to its pool when it is dropped.
pub struct Slot {
    block: Block,
    pool: Arc<Mutex<Pool>>,
}

impl Staging {
    pub fn new(bytes: usize) -> Staging {
        Staging::with_pieces(PIECE, (bytes / PIECE / 2).max(1))
    }

    /// With that many `blocks` each way. All peers must have the same length of `piece`, which is not 0.
    pub fn with_pieces(piece: usize, blocks: usize) -> Staging {
        let layout =
            Layout::from_size_align(piece.max(1), ALIGNMENT).expect("a piece fits in memory");
        let pool = |_| Pool {
            idle: Vec::new(),
            unmade: blocks,
            reserve: blocks / 2,
            layout,
        };
        let pools = std::array::from_fn(pool).map(|pool| Arc::new(Mutex::new(pool)));
        Staging { pools, piece }
    }

    pub fn piece(&self) -> usize {
        self.piece
    }

    /// For a peer that has `held` pieces under way in that direction.
    pub fn take(&self, bound: Bound, held: usize) -> Option<Slot> {
        let shared = &self.pools[bound as usize];
        let mut pool = shared.lock();
        if pool.idle.len() + pool.unmade <= if held == 0 { 0 } else { pool.reserve } {
            return None;
        }
        let block = match pool.idle.pop() {
            Some(block) => block,
            None => {
                let block = Block::new(pool.layout)?;
                pool.unmade -= 1;
                block
            }
        };
        let pool = shared.clone();
        Some(Slot { block, pool })
    }
}

impl Block {
    fn new(layout: Layout) -> Option<Block> {
        // SAFETY: the size is not 0, and the memory lasts as long as its pool.
        let memory = unsafe {
            Span::new(
                std::ptr::NonNull::new(alloc_zeroed(layout))?.as_ptr(),
                layout.size(),
            )
        };
        Some(Block {
            extent: Extent::new(memory, Backing::Host).into(),
            is_pinned: false,
        })
    }
}

impl Slot {
    /// Its start. Only the slot's holder may use that.
    pub fn memory(&self, len: usize) -> Span<'static> {
        self.block.extent.memory.slice(0, len)
    }

    pub fn extent(&self) -> &Arc<Extent> {
        &self.block.extent
    }

    pub fn pin_for(&mut self, device: &DeviceBuffers) {
        let block = &mut self.block;
        block.is_pinned = block.is_pinned || device.pin(block.extent.memory);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pool.lock().idle.push(Block {
            extent: self.block.extent.clone(),
            ..self.block
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_peer_leaves_half_to_others_and_to_the_other_direction() {
        let staging = Staging::new(16 * PIECE);
        let busy = Vec::from_iter((0..).map_while(|held| staging.take(Bound::Out, held)));
        let others = Vec::from_iter(std::iter::from_fn(|| staging.take(Bound::Out, 0)));
        assert_eq!((busy.len(), others.len()), (4, 4));
        assert!(staging.take(Bound::In, 3).is_some());
        let last = others[3].memory(1).addr();
        drop(others);
        assert_eq!(staging.take(Bound::Out, 0).unwrap().memory(1).addr(), last);
    }
}
