//! The process's one fixed pool of datagram buffers.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;
use verbs_sys::*;
use weft_os::Mapping;
use weft_rdm::Span;

use crate::Ptr;
use crate::host::{Host, Rail};
use crate::memory::Mr;
use crate::qp::Ticket;

/// Every received datagram starts with this much routing header.
pub const GRH: usize = 40;
const RECEIVE_BUFFERS: u16 = 256;
const SEND_BUFFERS: u16 = 64;

pub struct Pool {
    host: &'static Host,
    /// All the process's datagram queue pairs receive from it.
    pub srq: Ptr<ibv_srq>,
    pub free_sends: Mutex<Vec<u16>>,
    stride: usize,
    mr: Mr,
    memory: Mapping,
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

    /// The pool that is in use, or a new one.
    pub fn share(host: &'static Host) -> Option<Arc<Pool>> {
        let mut current = host.pool.lock();
        current.upgrade().or_else(|| {
            Pool::new(host)
                .map(Arc::new)
                .inspect(|pool| *current = Arc::downgrade(pool))
        })
    }

    fn new(host: &'static Host) -> Option<Pool> {
        let rail = &host.rails[0];
        let memory = Mapping::private(Pool::size(rail)).ok()?;
        let mr = Mr::own(host, 0, memory.span(), IBV_ACCESS_LOCAL_WRITE)?;
        let attr = ibv_srq_attr {
            max_wr: RECEIVE_BUFFERS.into(),
            max_sge: 1,
            srq_limit: 0,
        };
        // SAFETY: the domain is never freed, and the attributes last for the call.
        let srq = Ptr::checked(unsafe {
            (host.api.ibv_create_srq)(
                rail.pd.0,
                &mut ibv_srq_init_attr {
                    attr,
                    ..Default::default()
                },
            )
        })
        .ok()?;
        let free_sends = Mutex::new((RECEIVE_BUFFERS..RECEIVE_BUFFERS + SEND_BUFFERS).collect());
        let pool = Pool {
            host,
            srq,
            free_sends,
            stride: stride(rail),
            mr,
            memory,
        };
        (0..RECEIVE_BUFFERS).for_each(|index| pool.repost(index));
        Some(pool)
    }

    pub fn buffer(&self, index: u16) -> Span<'static> {
        self.memory
            .span()
            .slice(usize::from(index) * self.stride, self.stride)
    }

    pub fn sge(&self, index: u16, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.buffer(index).addr(),
            length: len as u32,
            lkey: self.mr.lkey,
        }
    }

    /// Gives a receive buffer to the device.
    pub fn repost(&self, index: u16) {
        let mut buffer = self.sge(index, self.stride);
        let wr_id = Ticket::datagram(Ticket::DATAGRAM_RECEIVE, index);
        let mut request = ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list: &mut buffer,
            num_sge: 1,
        };
        // SAFETY: the buffer is registered and outlives the queue, and drivers lock shared queues themselves.
        unsafe {
            (*(*self.srq.0).context)
                .ops
                .post_srq_recv
                .map(|post| post(self.srq.0, &mut request, &mut null_mut()))
        };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this owns the queue, and each queue pair that used it held the pool.
        unsafe { (self.host.api.ibv_destroy_srq)(self.srq.0) };
    }
}
