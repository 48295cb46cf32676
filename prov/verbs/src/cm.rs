//! Safe handles for rdma_cm.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{null, null_mut};

use rustix::net::addr::SocketAddrArg;
use verbs_sys::*;
use weft_os::Private;

use crate::Ptr;
use crate::fork::without_forks;

/// How long address and route resolution may take, in milliseconds.
const RESOLVE_TIME: i32 = 4000;
const BACKLOG: i32 = 1024;
/// A packet is resent after 4.096 µs × 2^16, a quarter of a second, so a dead path shows within seconds.
const ACK_TIMEOUT: u8 = 16;
/// The most is 7, but soft-RoCE takes that for no limit, and would never report a host that has vanished.
const RETRIES: u8 = 6;
/// The private data that an accept can hold.
pub const PRIVATE_LEN: usize = 196;

fn check(result: i32) -> io::Result<()> {
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

pub fn set_nonblocking(fd: BorrowedFd) -> io::Result<()> {
    Ok(rustix::io::ioctl_fionbio(fd, true)?)
}

/// It must outlive its ids.
pub struct Channel {
    api: &'static Api,
    raw: Ptr<rdma_event_channel>,
    private: Option<Private>,
}

/// A copy of an event that has been acknowledged.
pub struct CmEvent {
    pub kind: rdma_cm_event_type,
    pub status: i32,
    /// What the id was labelled with.
    pub label: usize,
    /// The new id of a connect request.
    pub request: Option<Id>,
    /// Padded with zeros.
    pub private: [u8; PRIVATE_LEN],
    /// How many reads the peer may have in flight to us, and we to it.
    pub depths: (u8, u8),
}

impl Channel {
    pub fn new(api: &'static Api) -> io::Result<Channel> {
        // SAFETY: the call takes nothing, and its result is checked.
        let raw = without_forks(|| unsafe { (api.rdma_create_event_channel)().as_mut() })
            .ok_or_else(io::Error::last_os_error)?;
        let channel = Channel {
            api,
            private: Some(Private::new(raw.fd)),
            raw: Ptr(raw),
        };
        set_nonblocking(channel.fd())?;
        Ok(channel)
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.raw.0).fd) }
    }

    pub fn next(&self) -> Option<CmEvent> {
        let mut raw = null_mut();
        // SAFETY: the event, its id and its private data are valid until the acknowledgement.
        unsafe {
            check(without_forks(|| {
                (self.api.rdma_get_cm_event)(self.raw.0, &mut raw)
            }))
            .ok()?;
            let (event, conn) = (&*raw, (*raw).param.conn);
            let mut private = [0; PRIVATE_LEN];
            if !conn.private_data.is_null() {
                let len = usize::from(conn.private_data_len).min(PRIVATE_LEN);
                std::ptr::copy_nonoverlapping(conn.private_data.cast(), private.as_mut_ptr(), len);
            }
            let copy = CmEvent {
                kind: event.event,
                status: event.status,
                label: (*event.id).context as usize,
                request: (event.event == RDMA_CM_EVENT_CONNECT_REQUEST).then(|| Id {
                    api: self.api,
                    raw: Ptr(event.id),
                }),
                private,
                depths: (conn.responder_resources, conn.initiator_depth),
            };
            (self.api.rdma_ack_cm_event)(raw);
            Some(copy)
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.private = None;
        // SAFETY: this owns the channel.
        unsafe { (self.api.rdma_destroy_event_channel)(self.raw.0) }
    }
}

/// An rdma_cm id and its queue pair. Dropping it disconnects.
pub struct Id {
    api: &'static Api,
    raw: Ptr<rdma_cm_id>,
}

impl Id {
    pub fn new(channel: &Channel) -> io::Result<Id> {
        let mut raw = null_mut();
        // SAFETY: the channel is open and the output is valid.
        check(without_forks(|| unsafe {
            (channel.api.rdma_create_id)(channel.raw.0, &mut raw, null_mut(), RDMA_PS_TCP)
        }))?;
        Ok(Id {
            api: channel.api,
            raw: Ptr(raw),
        })
    }

    pub fn bound(channel: &Channel, place: SocketAddr) -> io::Result<Id> {
        let id = Id::new(channel)?;
        // SAFETY: the id is open, and the address lasts for the call.
        check(without_forks(|| unsafe {
            (id.api.rdma_bind_addr)(id.raw.0, place.as_any().as_ptr().cast())
        }))?;
        Ok(id)
    }

    fn get(&self) -> &rdma_cm_id {
        // SAFETY: this owns the id, and librdmacm changes it only inside calls that we make.
        unsafe { &*self.raw.0 }
    }

    pub fn label(&mut self, label: usize) {
        // SAFETY: the field is the caller's to use.
        unsafe { (*self.raw.0).context = label as _ }
    }

    /// librdmacm's context for the device, and the port. Null until the id is bound or resolved.
    pub fn device(&self) -> (*mut ibv_context, u8) {
        (self.get().verbs, self.get().port_num)
    }

    pub fn qp(&self) -> *mut ibv_qp {
        self.get().qp
    }

    /// Returns the port.
    pub fn listen(&self) -> io::Result<u16> {
        // SAFETY: the id is open.
        unsafe {
            check((self.api.rdma_listen)(self.raw.0, BACKLOG))
                .map(|()| u16::from_be((self.api.rdma_get_src_port)(self.raw.0)))
        }
    }

    /// Kernels that lack an option keep their default.
    fn set(&self, option: u32, value: u8) {
        // SAFETY: the value is one byte, as both options that we use require.
        unsafe {
            (self.api.rdma_set_option)(
                self.raw.0,
                RDMA_OPTION_ID as _,
                option as _,
                (&raw const value).cast(),
                1,
            )
        };
    }

    pub fn set_traffic_class(&self, class: u8) {
        self.set(RDMA_OPTION_ID_TOS, class);
    }

    pub fn resolve_address(&self, from: Option<SocketAddr>, to: SocketAddr) -> io::Result<()> {
        let (from, to) = (from.map(|from| from.as_any()), to.as_any());
        let from = from.as_ref().map_or(null(), |from| from.as_ptr().cast());
        // SAFETY: the id is open, and both addresses last for the call.
        check(unsafe {
            (self.api.rdma_resolve_addr)(self.raw.0, from, to.as_ptr().cast(), RESOLVE_TIME)
        })
    }

    pub fn resolve_route(&self) -> io::Result<()> {
        // SAFETY: the id is open.
        check(unsafe { (self.api.rdma_resolve_route)(self.raw.0, RESOLVE_TIME) })
    }

    /// # Safety
    /// The protection domain and the queues in `attr` must be of the id's device, and outlive the id.
    pub unsafe fn create_qp(&self, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> bool {
        self.set(RDMA_OPTION_ID_ACK_TIMEOUT, ACK_TIMEOUT);
        // SAFETY: the caller's promise. librdmacm makes the queue pair in the context that this field names, which must
        // be the domain's. It keeps its own context elsewhere, and later calls go through the queue pair.
        unsafe {
            let shared = std::mem::replace(&mut (*self.raw.0).verbs, (*pd).context);
            let created = (self.api.rdma_create_qp)(self.raw.0, pd, attr) == 0;
            (*self.raw.0).verbs = shared;
            created
        }
    }

    /// Whether the dialler has given up. That can happen at any moment, and the id then takes no queue pair.
    pub fn is_withdrawn(&self) -> bool {
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            ..Default::default()
        };
        // SAFETY: the id is open, and the outputs last for the call.
        unsafe { (self.api.rdma_init_qp_attr)(self.raw.0, &mut attr, &mut 0) != 0 }
    }

    /// Connects, or accepts. Flow control is exact, so a missing receive is an error and never retried.
    pub fn join(&self, accept: bool, private: &[u8], depths: (u8, u8)) -> io::Result<()> {
        let mut param = rdma_conn_param {
            private_data: private.as_ptr().cast(),
            private_data_len: private.len() as u8,
            responder_resources: depths.0,
            initiator_depth: depths.1,
            retry_count: RETRIES,
            ..Default::default()
        };
        // SAFETY: the id is open, and the private data lasts for the call.
        check(unsafe {
            (if accept {
                self.api.rdma_accept
            } else {
                self.api.rdma_connect
            })(self.raw.0, &mut param)
        })
    }

    pub fn reject(&self, private: &[u8]) {
        // SAFETY: as above.
        unsafe { (self.api.rdma_reject)(self.raw.0, private.as_ptr().cast(), private.len() as u8) };
    }

    /// Returns false if there is no queue pair, or the device refuses.
    pub fn move_to(&self, qp_state: ibv_qp_state) -> bool {
        let mut attr = ibv_qp_attr {
            qp_state,
            ..Default::default()
        };
        // SAFETY: the queue pair is open, and the attributes last for the call.
        !self.qp().is_null()
            && unsafe { (self.api.ibv_modify_qp)(self.qp(), &mut attr, IBV_QP_STATE as _) } == 0
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: this owns both, and every event of the id has been acknowledged, so neither call waits.
        unsafe {
            if !self.qp().is_null() {
                (self.api.rdma_destroy_qp)(self.raw.0);
            }
            without_forks(|| (self.api.rdma_destroy_id)(self.raw.0));
        }
    }
}
