//! A fixed pool of datagram buffers on one rail, with a shared receive queue if the device has those. Endpoints share
//! one only where a process has more of them than it may have pools.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::SeqCst;

use arrayvec::ArrayVec;
use parking_lot::Mutex;
use verbs_sys::*;
use weft_transport::{REPOST, Span};

use crate::incidents::Flags;
use crate::mr::{Charge, OwnMemory, Registrar};
use crate::mr_cache::MrCache;
use crate::ptr::Owned;
use crate::rail::Rail;
use crate::wr_id::{WorkQueue, WrId};

/// A datagram that UD receives starts with this much routing header.
pub const GRH: usize = 40;
pub const MAX_SENDS: usize = 64;
pub const MAX_RECEIVES: usize = 1024;
/// Enough for handshakes.
pub const MIN_BUFFERS: usize = 24;
/// What a driver pins for each entry of a shared receive queue.
const ENTRY_BYTES: usize = 32;

/// Send buffers come first.
#[derive(Clone, Copy, PartialEq)]
pub struct BufferId(pub u16);

/// The fields are in the order in which they must be dropped.
pub struct Pool {
    rail: &'static Rail,
    /// Each queue pair that uses it keeps the pool.
    srq: Option<(Owned<ibv_srq>, Charge)>,
    flags: Box<Flags>,
    free_sends: Mutex<Vec<BufferId>>,
    receives: std::ops::Range<u16>,
    stride: usize,
    memory: OwnMemory,
}

/// The bytes that an `ibv_mtu` stands for.
pub fn mtu_bytes(mtu: u32) -> usize {
    128 << mtu.min(IBV_MTU_4096)
}

/// The size of one buffer.
pub fn stride(rail: &Rail) -> usize {
    (GRH + mtu_bytes(rail.port_attr.active_mtu)).next_multiple_of(64)
}

impl Pool {
    /// It has `count` buffers, a fifth of them for sends.
    pub fn new(
        rail: &'static Rail,
        count: usize,
        registrar: &'static Registrar,
        cache: &MrCache,
    ) -> Option<Pool> {
        let sends = (count / 5).min(MAX_SENDS);
        let receives = (count - sends)
            .min(MAX_RECEIVES)
            .min(rail.device_attr.max_qp_wr as usize);
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;
        let memory = cache.allocate(rail, (sends + receives) * stride(rail), access)?;
        let flags = Box::<Flags>::default();
        let mut init = ibv_srq_init_attr {
            srq_context: flags.context(),
            ..Default::default()
        };
        init.attr.max_wr = receives as _;
        init.attr.max_sge = 1;
        // SAFETY: the domain is never freed, and the flags are dropped after the queue.
        let create = || unsafe {
            Owned::new(
                (rail.api.ibv_create_srq)(rail.pd(), &mut init),
                rail.api.ibv_destroy_srq,
            )
            .ok()
        };
        let srq = (rail.device_attr.max_srq > 0).then(create).flatten();
        let charge =
            || registrar.charge_queue(rail, (receives + 1).next_power_of_two() * ENTRY_BYTES);
        let pool = Pool {
            rail,
            srq: srq.map(|srq| (srq, charge())),
            flags,
            free_sends: Mutex::new((0..sends as u16).map(BufferId).collect()),
            receives: sends as u16..(sends + receives) as u16,
            stride: stride(rail),
            memory,
        };
        pool.post_shared(&Vec::from_iter(pool.receives()));
        Some(pool)
    }

    /// Null if each queue pair must have its own receive queue, and so its own pool.
    pub fn srq(&self) -> *mut ibv_srq {
        self.srq.as_ref().map_or(null_mut(), |(srq, _)| srq.get())
    }

    pub fn has_failed(&self) -> bool {
        self.flags.failed.load(SeqCst)
    }

    pub fn receives(&self) -> impl ExactSizeIterator<Item = BufferId> + use<> {
        self.receives.clone().map(BufferId)
    }

    /// A receive buffer's place among those.
    pub fn receive_index(&self, id: BufferId) -> usize {
        usize::from(id.0 - self.receives.start)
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

    /// Calls `post` with chains of requests for receives into the buffers.
    pub fn post(&self, ids: &[BufferId], generation: u16, post: impl Fn(*mut ibv_recv_wr) -> i32) {
        for batch in ids.chunks(REPOST) {
            let mut chain = ArrayVec::<(ibv_recv_wr, ibv_sge), REPOST>::new();
            for id in batch {
                let wr_id = WrId::datagram(WorkQueue::UD_RECEIVE, self.rail.id, id.0, generation);
                let request = ibv_recv_wr {
                    wr_id: wr_id.pack(),
                    num_sge: 1,
                    ..Default::default()
                };
                chain.push((request, self.sge(*id, self.stride)));
            }
            let mut next = null_mut();
            for (request, buffer) in chain.iter_mut().rev() {
                request.sg_list = buffer;
                request.next = next;
                next = request;
            }
            post(next);
        }
    }

    /// Gives receive buffers to the shared queue, if there is one.
    pub fn post_shared(&self, ids: &[BufferId]) {
        if let Some(((srq, _), post)) = self.srq.as_ref().zip(self.rail.ops().post_srq_recv) {
            // SAFETY: the buffers are registered and outlive the queue, and drivers lock shared queues themselves.
            self.post(ids, 0, |request| unsafe {
                post(srq.get(), request, &mut null_mut())
            });
        }
    }
}
