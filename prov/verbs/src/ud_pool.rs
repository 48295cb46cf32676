//! A fixed pool of datagram buffers, and the receive queue that it fills. Endpoints share one only where a process
//! has more of them than it may have pools.

use std::ptr::null_mut;

use parking_lot::Mutex;
use verbs_sys::*;
use weft_transport::Span;

use crate::mr::OwnMemory;
use crate::mr_cache::MrCache;
use crate::ptr::Owned;
use crate::rail::Rail;
use crate::wr_id::{WorkQueue, WrId};

/// Every received datagram starts with this much routing header.
pub const GRH: usize = 40;
const RECEIVE_BUFFERS: u16 = 256;
const SEND_BUFFERS: u16 = 64;

#[derive(Clone, Copy, PartialEq)]
pub struct BufferId(pub u16);

pub struct Pool {
    rail: &'static Rail,
    /// Each queue pair that uses it keeps the pool.
    srq: Owned<ibv_srq>,
    free_sends: Mutex<Vec<BufferId>>,
    stride: usize,
    memory: OwnMemory,
}

/// The bytes that an `ibv_mtu` stands for.
pub fn mtu_bytes(mtu: u32) -> usize {
    128 << mtu.min(IBV_MTU_4096)
}

fn stride(rail: &Rail) -> usize {
    (GRH + mtu_bytes(rail.port_attr.active_mtu)).next_multiple_of(64)
}

impl Pool {
    pub fn size(rail: &Rail) -> usize {
        usize::from(RECEIVE_BUFFERS + SEND_BUFFERS) * stride(rail)
    }

    pub fn new(rail: &'static Rail, cache: &MrCache) -> Option<Pool> {
        let memory = cache.allocate(rail, Pool::size(rail), IBV_ACCESS_LOCAL_WRITE)?;
        let mut init = ibv_srq_init_attr::default();
        init.attr.max_wr = RECEIVE_BUFFERS.into();
        init.attr.max_sge = 1;
        // SAFETY: the domain is never freed, and the attributes last for the call.
        let srq = unsafe {
            let raw = (rail.api.ibv_create_srq)(rail.pd(), &mut init);
            Owned::new(raw, rail.api.ibv_destroy_srq).ok()?
        };
        let sends = RECEIVE_BUFFERS..RECEIVE_BUFFERS + SEND_BUFFERS;
        let pool = Pool {
            rail,
            srq,
            free_sends: Mutex::new(sends.map(BufferId).collect()),
            stride: stride(rail),
            memory,
        };
        for index in 0..RECEIVE_BUFFERS {
            pool.repost(BufferId(index));
        }
        Some(pool)
    }

    pub fn srq(&self) -> *mut ibv_srq {
        self.srq.get()
    }

    pub fn buffer(&self, id: BufferId) -> Span<'_> {
        self.memory
            .slice(usize::from(id.0) * self.stride, self.stride)
    }

    pub fn sge(&self, id: BufferId, len: usize) -> ibv_sge {
        self.memory.sge(usize::from(id.0) * self.stride, len)
    }

    pub fn take_send_buffer(&self) -> Option<BufferId> {
        self.free_sends.lock().pop()
    }

    pub fn free_send_buffer(&self, id: BufferId) {
        self.free_sends.lock().push(id);
    }

    /// Gives a receive buffer to the device.
    #[inline(never)]
    pub fn repost(&self, id: BufferId) {
        let mut buffer = self.sge(id, self.stride);
        let mut request = ibv_recv_wr {
            wr_id: WrId::datagram(WorkQueue::UD_RECEIVE, id.0).pack(),
            next: null_mut(),
            sg_list: &mut buffer,
            num_sge: 1,
        };
        if let Some(post) = self.rail.ops().post_srq_recv {
            // SAFETY: the buffer is registered and outlives the queue, and drivers lock shared queues themselves.
            unsafe { post(self.srq.get(), &mut request, &mut null_mut()) };
        }
    }
}
