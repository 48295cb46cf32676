//! Safe handles for rdma_cm.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::net::addr::SocketAddrArg;
use verbs_sys::*;
use weft_os::CloseOnFork;

use crate::fork::without_forks;
use crate::ptr::{Owned, Ptr};
use crate::rail::{Rail, name_of};
use crate::wire::{ACK_TIMEOUT, RETRIES};
use crate::wr_id::WrId;

/// How long address and route resolution may take, in milliseconds.
const RESOLVE_TIME: i32 = 4000;
const BACKLOG: i32 = 1024;

/// The private data that an accept can hold.
const PRIVATE_LEN: usize = 196;
/// The context of an id with no owner. No work queue has a number that high.
const NOBODY: usize = usize::MAX;

/// # Safety
/// The id must outlive the result.
unsafe fn context_of<'a>(id: *mut rdma_cm_id) -> &'a AtomicPtr<std::ffi::c_void> {
    // SAFETY: the caller's promise. librdmacm only copies the field, when it makes the id of a request.
    unsafe { AtomicPtr::from_ptr(&raw mut (*id).context) }
}

fn check(result: i32) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// How many reads may be in flight.
#[derive(Clone, Copy)]
pub struct ReadDepths {
    /// The peer's, to us.
    pub responder: u8,
    /// Ours, to the peer.
    pub initiator: u8,
}

impl ReadDepths {
    /// Before the devices' limits apply.
    pub const ANY: ReadDepths = ReadDepths {
        responder: u8::MAX,
        initiator: u8::MAX,
    };
}

/// The port that an id is bound to.
pub struct CmPort {
    device: String,
    port: u8,
}

impl CmPort {
    pub fn is(&self, rail: &Rail) -> bool {
        self.device == rail.device && self.port == rail.port
    }
}

/// A copy of an event that has been acknowledged.
pub struct RdmaEvent {
    pub kind: rdma_cm_event_type,
    pub status: i32,
    /// As given to [`CmId::set_owner`].
    pub owner: Option<WrId>,
    /// The new id of a connect request.
    pub request: Option<CmId>,
    /// Padded with zeros.
    pub private: [u8; PRIVATE_LEN],
    pub depths: ReadDepths,
}

/// Each id keeps a reference to it.
pub struct Channel {
    api: &'static CmApi,
    /// Held while an event is taken, which may change the state of its id's queue pair.
    taking: Mutex<()>,
    _mark: CloseOnFork,
    raw: Owned<rdma_event_channel, ()>,
}

impl Channel {
    pub fn new() -> io::Result<Arc<Channel>> {
        let api = cm_api().map_err(io::Error::other)?;
        let create = api.rdma_create_event_channel;
        // SAFETY: the channel is new.
        let raw =
            without_forks(|| unsafe { Owned::new(create(), api.rdma_destroy_event_channel) })?;
        // SAFETY: the channel owns the descriptor, and is dropped after the mark.
        let _mark = unsafe { CloseOnFork::new((*raw.get()).fd) };
        let channel = Channel {
            api,
            taking: Mutex::new(()),
            _mark,
            raw,
        };
        rustix::io::ioctl_fionbio(channel.descriptor(), true)?;
        Ok(Arc::new(channel))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }

    pub fn take_event(self: &Arc<Self>) -> Option<RdmaEvent> {
        let (mut raw, _taking) = (null_mut(), self.taking.lock());
        // SAFETY: the event, its id and its private data are valid until the acknowledgement.
        unsafe {
            if without_forks(|| (self.api.rdma_get_cm_event)(self.raw.get(), &mut raw)) != 0 {
                return None;
            }
            let (event, conn) = (&*raw, (*raw).param.conn);
            let mut private = [0; PRIVATE_LEN];
            if !conn.private_data.is_null() {
                let len = usize::from(conn.private_data_len).min(PRIVATE_LEN);
                std::ptr::copy_nonoverlapping(conn.private_data.cast(), private.as_mut_ptr(), len);
            }
            let context = context_of(event.id).load(Relaxed) as usize;
            let copy = RdmaEvent {
                kind: event.event,
                status: event.status,
                owner: (context != NOBODY).then(|| WrId::unpack(context as u64)),
                request: match event.event {
                    RDMA_CM_EVENT_CONNECT_REQUEST => CmId::adopt(self, event.id).ok(),
                    _ => None,
                },
                private,
                depths: ReadDepths {
                    responder: conn.responder_resources,
                    initiator: conn.initiator_depth,
                },
            };
            (self.api.rdma_ack_cm_event)(raw);
            Some(copy)
        }
    }
}

/// An rdma_cm id and its queue pair. Dropping it disconnects.
pub struct CmId {
    channel: Arc<Channel>,
    raw: Ptr<rdma_cm_id>,
}

impl CmId {
    pub fn new(channel: &Arc<Channel>) -> io::Result<CmId> {
        let create = channel.api.rdma_create_id;
        let mut raw = null_mut();
        // SAFETY: the channel is open, and the output is valid and then a new id.
        unsafe {
            check(without_forks(|| {
                create(channel.raw.get(), &mut raw, null_mut(), RDMA_PS_TCP)
            }))?;
            CmId::adopt(channel, raw)
        }
    }

    /// # Safety
    /// `raw` must be an id on `channel` that nothing else owns.
    unsafe fn adopt(channel: &Arc<Channel>, raw: *mut rdma_cm_id) -> io::Result<CmId> {
        let id = CmId {
            raw: Ptr::checked(raw)?,
            channel: channel.clone(),
        };
        id.set_owner(None);
        Ok(id)
    }

    pub fn bound(channel: &Arc<Channel>, place: SocketAddr) -> io::Result<CmId> {
        let id = CmId::new(channel)?;
        // SAFETY: the id is open, and the address lasts for the call.
        check(without_forks(|| unsafe {
            (id.api().rdma_bind_addr)(id.raw.get(), place.as_any().as_ptr().cast())
        }))?;
        Ok(id)
    }

    fn api(&self) -> &'static CmApi {
        self.channel.api
    }

    /// Names the connection and send queue that the id's events are about.
    pub fn set_owner(&self, owner: Option<WrId>) {
        let context = owner.map_or(NOBODY, |owner| owner.pack() as usize);
        // SAFETY: the field is the caller's to use, and is only accessed atomically.
        unsafe { context_of(self.raw.get()) }.store(context as _, Relaxed);
    }

    /// `None` until the id is bound or resolved.
    pub fn port(&self) -> Option<CmPort> {
        // SAFETY: this owns the id, and librdmacm keeps the context of a present device open.
        unsafe {
            let (context, port) = (
                (*self.raw.get()).verbs.as_ref()?,
                (*self.raw.get()).port_num,
            );
            Some(CmPort {
                device: name_of(context.device),
                port,
            })
        }
    }

    /// Returns the port number.
    pub fn listen(&self) -> io::Result<u16> {
        // SAFETY: the id is open.
        unsafe {
            check((self.api().rdma_listen)(self.raw.get(), BACKLOG))?;
            Ok(u16::from_be((self.api().rdma_get_src_port)(self.raw.get())))
        }
    }

    /// Kernels that lack an option keep their default.
    fn set(&self, option: u32, value: u8) {
        let (set, value) = (self.api().rdma_set_option, (&raw const value).cast());
        // SAFETY: the value is one byte, as both options that we use require.
        unsafe { set(self.raw.get(), RDMA_OPTION_ID as _, option as _, value, 1) };
    }

    pub fn set_traffic_class(&self, class: u8) {
        self.set(RDMA_OPTION_ID_TOS, class);
    }

    pub fn resolve_address(&self, from: Option<SocketAddr>, to: SocketAddr) -> io::Result<()> {
        let (from, to) = (from.map(|from| from.as_any()), to.as_any());
        let from = from.as_ref().map_or(null(), |from| from.as_ptr().cast());
        // SAFETY: the id is open, and both addresses last for the call.
        check(unsafe {
            (self.api().rdma_resolve_addr)(self.raw.get(), from, to.as_ptr().cast(), RESOLVE_TIME)
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is open.
        check(unsafe { (self.api().rdma_resolve_route)(self.raw.get(), RESOLVE_TIME) })
    }

    /// The queue pair lasts as long as the id.
    ///
    /// # Safety
    /// The protection domain and the queues in `attr` must be of the id's device, and outlive the id.
    pub unsafe fn create_qp(
        &self,
        pd: *mut ibv_pd,
        attr: &mut ibv_qp_init_attr,
    ) -> io::Result<Ptr<ibv_qp>> {
        self.set(RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT);
        let raw = self.raw.get();
        // SAFETY: the caller's promise. librdmacm makes the queue pair in the context that this field names, which must
        // be the domain's. It keeps its own context elsewhere, and later calls go through the queue pair.
        unsafe {
            let shared = std::mem::replace(&mut (*raw).verbs, (*pd).context);
            let created = check((self.api().rdma_create_qp)(raw, pd, attr));
            (*raw).verbs = shared;
            created.and_then(|()| Ptr::checked((*raw).qp))
        }
    }

    /// Whether the peer has given up its request. That can happen at any moment, and the id then takes no queue pair.
    pub fn is_withdrawn(&self) -> bool {
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            ..Default::default()
        };
        // SAFETY: the id is open, and the outputs last for the call.
        unsafe { (self.api().rdma_init_qp_attr)(self.raw.get(), &mut attr, &mut 0) != 0 }
    }

    pub fn connect(&self, private: &[u8], depths: ReadDepths) -> io::Result<()> {
        // SAFETY: the id is open, and the private data lasts for the call.
        check(unsafe { (self.api().rdma_connect)(self.raw.get(), &mut param(private, depths)) })
    }

    pub fn accept(&self, private: &[u8], depths: ReadDepths) -> io::Result<()> {
        // SAFETY: as above.
        check(unsafe { (self.api().rdma_accept)(self.raw.get(), &mut param(private, depths)) })
    }

    pub fn reject(&self, private: &[u8]) {
        let reject = self.api().rdma_reject;
        // SAFETY: as above.
        unsafe { reject(self.raw.get(), private.as_ptr().cast(), private.len() as u8) };
    }
}

/// Flow control is exact, so a missing receive is an error and never retried.
fn param(private: &[u8], depths: ReadDepths) -> rdma_conn_param {
    rdma_conn_param {
        private_data: private.as_ptr().cast(),
        private_data_len: private.len() as u8,
        responder_resources: depths.responder,
        initiator_depth: depths.initiator,
        retry_count: RETRIES,
        ..Default::default()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: this owns both. No event finds the queue pair once the id has lost it, and one that is being taken
        // delays the last call until its acknowledgement.
        unsafe {
            let taking = self.channel.taking.lock();
            let qp = std::mem::replace(&mut (*self.raw.get()).qp, null_mut());
            drop(taking);
            if let Some(api) = api().ok().filter(|_| !qp.is_null()) {
                (api.ibv_destroy_qp)(qp);
            }
            without_forks(|| (self.api().rdma_destroy_id)(self.raw.get()));
        }
    }
}
