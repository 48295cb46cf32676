//! An endpoint's unreliable datagram queue pair, on the first rail, and its address handles.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use verbs_sys::*;
use weft_settings::VerbsSettings;
use weft_transport::{Arrival, Chore, Event, Name, View};

use crate::cq::CompletionQueue;
use crate::deferred::Deferred;
use crate::devices::Devices;
use crate::ptr::{Owned, Ptr};
use crate::qp::{self, PostSend};
use crate::rail::{Rail, gid_of};
use crate::ud_pool::{BufferId, GRH, Pool, mtu_bytes};
use crate::wr_id::{WorkQueue, WrId};

const QKEY: u32 = 0x7765_6674;
const SENDS: usize = 64;
const MAX_HANDLES: usize = 1024;
/// Failing to resolve a neighbour blocks for a second, so it is not tried again for this long.
const UNREACHABLE_TIME: Duration = Duration::from_secs(30);

/// Each send that uses one keeps it until its completion.
type AddressHandle = Owned<ibv_ah>;

/// A peer's first rail.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Destination {
    ip: IpAddr,
    lid: u16,
}

impl Destination {
    fn of(name: &Name) -> Option<Destination> {
        let (ip, lid) = (name.rails().next()?, name.datagram_lid.get());
        Some(Destination { ip, lid })
    }
}

enum Entry {
    /// A chore fills it.
    Wanted(Arc<OnceLock<Option<Arc<AddressHandle>>>>),
    Ready(Arc<AddressHandle>),
    /// There is none to be had until then.
    Unreachable(Instant),
}

/// The address handles of the latest destinations.
struct AddressHandles {
    rail: &'static Rail,
    /// All but the destination.
    attr: ibv_ah_attr,
    entries: HashMap<Destination, Entry>,
    /// Some destination has been unreachable.
    has_failed: bool,
    oldest_first: VecDeque<Destination>,
}

impl AddressHandles {
    fn new(rail: &'static Rail, settings: &VerbsSettings) -> Option<AddressHandles> {
        let mut attr = ibv_ah_attr {
            sl: settings.service_level.unwrap_or(0),
            port_num: rail.port,
            ..Default::default()
        };
        if u32::from(rail.port_attr.link_layer) == IBV_LINK_LAYER_ETHERNET {
            attr.is_global = 1;
            attr.grh.sgid_index = rail.find_gid_index()?;
            attr.grh.hop_limit = 64;
            attr.grh.traffic_class = settings.traffic_class.unwrap_or(0);
        }
        Some(AddressHandles {
            rail,
            attr,
            entries: HashMap::new(),
            has_failed: false,
            oldest_first: VecDeque::new(),
        })
    }

    fn is_roce(&self) -> bool {
        self.attr.is_global != 0
    }

    /// Only InfiniBand ports have a LID.
    fn may_reach(&self, to: &Name) -> bool {
        let entry = || self.entries.get(&Destination::of(to)?);
        let is_unreachable =
            || matches!(entry(), Some(Entry::Unreachable(until)) if *until > Instant::now());
        (to.datagram_lid == 0) == self.is_roce() && !(self.has_failed && is_unreachable())
    }

    #[inline]
    fn get(&mut self, to: Destination, chores: &mut Vec<Chore>) -> Option<Arc<AddressHandle>> {
        match self.entries.get(&to) {
            Some(Entry::Ready(handle)) => return Some(handle.clone()),
            Some(Entry::Wanted(made)) => {
                let made = made.get()?.clone();
                let unreachable = || Entry::Unreachable(Instant::now() + UNREACHABLE_TIME);
                let entry = made.clone().map_or_else(unreachable, Entry::Ready);
                self.entries.insert(to, entry);
                self.has_failed |= made.is_none();
                return made;
            }
            Some(Entry::Unreachable(_)) | None => self.create(to, chores),
        }
        None
    }

    #[cold]
    fn create(&mut self, to: Destination, chores: &mut Vec<Chore>) {
        let (mut attr, rail, made) = (self.attr, self.rail, Arc::<OnceLock<_>>::default());
        attr.dlid = to.lid;
        if self.is_roce() {
            attr.grh.dgid.raw = gid_of(to.ip);
        }
        if self
            .entries
            .insert(to, Entry::Wanted(made.clone()))
            .is_none()
        {
            self.oldest_first.push_back(to);
        }
        // One that is being made stays, or a round over more peers than there are handles would never use any.
        let mut evicted = Vec::new();
        while self.oldest_first.len() > MAX_HANDLES
            && let Some(oldest) = self.oldest_first.front()
            && !matches!(&self.entries[oldest], Entry::Wanted(made) if made.get().is_none())
        {
            evicted.push(self.entries.remove(oldest));
            self.oldest_first.pop_front();
        }
        chores.push(Box::new(move || {
            drop(evicted);
            let (create, destroy) = (rail.api.ibv_create_ah, rail.api.ibv_destroy_ah);
            // SAFETY: the domain is never freed, and the attributes last for the call.
            let handle = unsafe { Owned::new(create(rail.pd(), &mut attr), destroy) };
            _ = made.set(handle.map(Arc::new).ok());
        }));
    }
}

pub struct Ud {
    rail: &'static Rail,
    qp: Ptr<ibv_qp>,
    post_send: PostSend,
    _cq: Arc<CompletionQueue>,
    pool: Arc<Pool>,
    handles: AddressHandles,
    sending: VecDeque<(BufferId, Arc<AddressHandle>)>,
}

impl Ud {
    /// `cq` is that of the first rail. `None` if the endpoint must do without datagrams.
    pub fn open(devices: &Devices, cq: &Arc<CompletionQueue>) -> Option<Ud> {
        let pool = devices.share_pool()?;
        let (rail, api) = (cq.rail(), cq.rail().api);
        let mut init = ibv_qp_init_attr {
            send_cq: cq.raw(),
            recv_cq: cq.raw(),
            srq: pool.srq(),
            qp_type: IBV_QPT_UD,
            sq_sig_all: 1,
            ..Default::default()
        };
        init.cap.max_send_wr = SENDS as _;
        init.cap.max_send_sge = 1;
        let ud = Ud {
            rail,
            post_send: rail.ops().post_send?,
            handles: AddressHandles::new(rail, devices.settings())?,
            // SAFETY: the domain is never freed, and this keeps the pool and the completion queue.
            qp: Ptr::checked(unsafe { (api.ibv_create_qp)(rail.pd(), &mut init) }).ok()?,
            _cq: cq.clone(),
            pool,
            sending: VecDeque::new(),
        };
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        for (qp_state, mask) in steps {
            let mut attr = ibv_qp_attr {
                qp_state,
                port_num: rail.port,
                qkey: QKEY,
                ..Default::default()
            };
            // SAFETY: the queue pair is open, and the attributes last for the call.
            if unsafe { (api.ibv_modify_qp)(ud.qp.get(), &mut attr, (IBV_QP_STATE | mask) as _) }
                != 0
            {
                return None;
            }
        }
        Some(ud)
    }

    pub fn add_to(&self, name: &mut Name) {
        // SAFETY: the queue pair is open.
        name.datagram_qp = unsafe { (*self.qp.get()).qp_num }.into();
        name.datagram_lid = self.rail.port_attr.lid.into();
        name.datagram_mtu = self.rail.port_attr.active_mtu as u8;
    }

    pub fn max_len(&self, to: &Name) -> Option<usize> {
        let listens = to.datagram_qp != 0 && to.datagram_mtu > 0 && to.rails().len() > 0;
        let mtu = self.rail.port_attr.active_mtu.min(to.datagram_mtu.into());
        (listens && self.handles.may_reach(to)).then(|| mtu_bytes(mtu))
    }

    pub fn send(
        &mut self,
        to: &Name,
        head: &[u8],
        body: View,
        arrival: Arrival,
        chores: &mut Vec<Chore>,
    ) -> bool {
        let destination = Destination::of(to).filter(|_| self.sending.len() < SENDS);
        let Some(handle) = destination.and_then(|to| self.handles.get(to, chores)) else {
            return false;
        };
        let Some(id) = self.pool.take_send_buffer() else {
            return false;
        };
        let buffer = self.pool.buffer(id);
        let len = buffer.fill(head.into()) + buffer.skip(head.len()).fill(body);
        let mut local = self.pool.sge(id, len);
        let mut request = ibv_send_wr {
            wr_id: WrId::datagram(WorkQueue::UD_SEND, id.0).pack(),
            sg_list: &mut local,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            send_flags: match arrival {
                Arrival::Quiet => 0,
                Arrival::Wakes => IBV_SEND_SOLICITED,
            },
            ..Default::default()
        };
        request.wr.ud.ah = handle.get();
        request.wr.ud.remote_qpn = to.datagram_qp.get();
        request.wr.ud.remote_qkey = QKEY;
        // SAFETY: the buffer is registered, and it and the handle are kept until the completion.
        if unsafe { (self.post_send)(self.qp.get(), &mut request, &mut null_mut()) } == 0 {
            self.sending.push_back((id, handle));
        } else {
            self.pool.free_send_buffer(id);
        }
        true
    }

    pub fn on_completion(
        &mut self,
        completion: &ibv_wc,
        events: &mut Vec<Event>,
        deferred: &mut Vec<Deferred>,
    ) {
        let wr_id = WrId::of(completion);
        let succeeded = completion.status == IBV_WC_SUCCESS;
        if wr_id.queue == WorkQueue::UD_RECEIVE {
            let id = BufferId(wr_id.count);
            deferred.push(Deferred::Repost(id));
            if succeeded && let Some(len) = (completion.byte_len as usize).checked_sub(GRH) {
                let bytes = self.pool.buffer(id).slice(GRH, len);
                events.push(Event::Datagram(bytes.into()));
            }
        } else if let Some((id, _)) = self.sending.pop_front() {
            self.pool.free_send_buffer(id);
            if !succeeded {
                // A failed send stops a datagram queue pair until it is told to go on.
                self.move_to(IBV_QPS_RTS);
            }
        }
    }

    pub fn repost(&self, id: BufferId) {
        self.pool.repost(id);
    }

    /// Stops the queue pair, so that all its buffers are in completions that can be polled.
    pub fn stop(&self) {
        self.move_to(IBV_QPS_ERR);
    }

    fn move_to(&self, state: ibv_qp_state) {
        // SAFETY: the queue pair is open.
        unsafe { qp::set_state(self.rail.api, &self.qp, state) };
    }
}

impl Drop for Ud {
    fn drop(&mut self) {
        // SAFETY: this owns the queue pair.
        unsafe { (self.rail.api.ibv_destroy_qp)(self.qp.get()) };
        for (id, _) in self.sending.drain(..) {
            self.pool.free_send_buffer(id);
        }
    }
}
