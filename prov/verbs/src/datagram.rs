//! An endpoint's unreliable datagram queue pair, on the first rail.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use hashbrown::HashMap;
use verbs_sys::*;
use weft_rdm::link::Event;
use weft_rdm::{Name, SECOND, Time, View};

use crate::host::{Host, Rail};
use crate::pool::{GRH, Pool, mtu_bytes};
use crate::port::Port;
use crate::qp::Ticket;
use crate::{Ptr, sysfs};

const QKEY: u32 = 0x7765_6674;
const SENDS: usize = 64;
const MAX_HANDLES: usize = 1024;
/// Failing to resolve a neighbour blocks for a second, so it is not tried again for this long.
const UNREACHABLE_TIME: Time = 30 * SECOND;

struct Handle(&'static Api, Ptr<ibv_ah>);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this owns the handle, and every send that used it held it until its completion.
        unsafe { (self.0.ibv_destroy_ah)(self.1.0) };
    }
}

type Place = (IpAddr, u16);

pub struct Datagrams {
    host: &'static Host,
    qp: Ptr<ibv_qp>,
    pool: Arc<Pool>,
    /// Our index in the port's GID table, on RoCE.
    gid_index: Option<u8>,
    /// A handle, or until when there is none to be had.
    handles: HashMap<Place, Result<Arc<Handle>, Time>>,
    /// Some entry of `handles` has been an error.
    has_failed: bool,
    /// The keys of `handles`, oldest first.
    places: VecDeque<Place>,
    sending: VecDeque<(u16, Arc<Handle>)>,
    /// Receive buffers that the engine may still be reading.
    lent: Vec<u16>,
}

fn gid_of(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// The RoCE v2 entry for the rail's own address, which is the kind that rdma_cm prefers too.
fn find_gid(api: &Api, rail: &Rail) -> Option<u8> {
    (0..rail.port_attr.gid_tbl_len.min(256))
        .map(|index| index as u8)
        .find(|index| {
            let mut gid = ibv_gid::default();
            // SAFETY: the context is open, and both variants of the union are plain bytes.
            let same = unsafe {
                (api.ibv_query_gid)(rail.context.raw(), rail.port, (*index).into(), &mut gid) == 0
                    && gid.raw == gid_of(rail.interface.ip)
            };
            same && sysfs::read(
                &rail.device,
                &format!("ports/{}/gid_attrs/types/{index}", rail.port),
            )
            .is_some_and(|kind| kind.contains("v2"))
        })
}

fn place(name: &Name) -> Option<Place> {
    Some((name.rails().next()?, name.datagram_lid.get()))
}

impl Datagrams {
    pub fn open(host: &'static Host, port: &Port) -> Option<Datagrams> {
        let (api, rail, pool) = (host.api, &host.rails[0], Pool::share(host)?);
        let on_ethernet = u32::from(rail.port_attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        let gid_index = if on_ethernet {
            Some(find_gid(api, rail)?)
        } else {
            None
        };
        let cap = ibv_qp_cap {
            max_send_wr: SENDS as _,
            max_send_sge: 1,
            ..Default::default()
        };
        let (send_cq, recv_cq, srq) = (port.cq.0, port.cq.0, pool.srq.0);
        let mut init = ibv_qp_init_attr {
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type: IBV_QPT_UD,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: the domain is never freed, this holds the pool, and the link drops ports last.
        let qp = Ptr::checked(unsafe { (api.ibv_create_qp)(rail.pd.0, &mut init) }).ok()?;
        let (handles, has_failed, places, sending, lent) = Default::default();
        let datagrams = Datagrams {
            host,
            qp,
            pool,
            gid_index,
            handles,
            has_failed,
            places,
            sending,
            lent,
        };
        let steps = [
            (IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            (IBV_QPS_RTR, 0),
            (IBV_QPS_RTS, IBV_QP_SQ_PSN),
        ];
        let ready = steps.into_iter().all(|(qp_state, mask)| {
            let mut attr = ibv_qp_attr {
                qp_state,
                port_num: rail.port,
                qkey: QKEY,
                ..Default::default()
            };
            // SAFETY: the queue pair is open, and the attributes last for the call.
            unsafe { (api.ibv_modify_qp)(qp.0, &mut attr, (IBV_QP_STATE | mask) as _) == 0 }
        });
        ready.then_some(datagrams)
    }

    pub fn describe(&self, name: &mut Name) {
        let port = &self.host.rails[0].port_attr;
        // SAFETY: the queue pair is open.
        name.datagram_qp = unsafe { (*self.qp.0).qp_num }.into();
        (name.datagram_lid, name.datagram_mtu) = (port.lid.into(), port.active_mtu as u8);
    }

    pub fn limit(&self, to: &Name) -> Option<usize> {
        let place = place(to).filter(|_| {
            to.datagram_qp != 0
                && to.datagram_mtu > 0
                && (to.datagram_lid == 0) == self.gid_index.is_some()
        })?;
        let unreachable = self.has_failed
            && matches!(self.handles.get(&place), Some(Err(until)) if *until > weft_os::now());
        (!unreachable).then(|| {
            mtu_bytes(
                self.host.rails[0]
                    .port_attr
                    .active_mtu
                    .min(to.datagram_mtu.into()),
            )
        })
    }

    fn handle(&mut self, place: Place) -> Option<Arc<Handle>> {
        if let Some(Ok(handle)) = self.handles.get(&place) {
            return Some(handle.clone());
        }
        let (rail, options) = (&self.host.rails[0], &self.host.options);
        let mut attr = ibv_ah_attr {
            dlid: place.1,
            sl: options.service_level.unwrap_or(0),
            port_num: rail.port,
            ..Default::default()
        };
        if let Some(sgid_index) = self.gid_index {
            let (dgid, traffic_class) = (
                ibv_gid {
                    raw: gid_of(place.0),
                },
                options.traffic_class.unwrap_or(0),
            );
            (attr.is_global, attr.grh) = (
                1,
                ibv_global_route {
                    dgid,
                    flow_label: 0,
                    sgid_index,
                    hop_limit: 64,
                    traffic_class,
                },
            );
        }
        // SAFETY: the domain is never freed, and the attributes last for the call.
        let raw = Ptr::checked(unsafe { (self.host.api.ibv_create_ah)(rail.pd.0, &mut attr) });
        let handle = raw
            .map(|raw| Arc::new(Handle(self.host.api, raw)))
            .map_err(|_| weft_os::now() + UNREACHABLE_TIME);
        self.has_failed |= handle.is_err();
        if self.handles.insert(place, handle.clone()).is_none() {
            self.places.push_back(place);
        }
        if self.places.len() > MAX_HANDLES {
            self.places
                .pop_front()
                .map(|oldest| self.handles.remove(&oldest));
        }
        handle.ok()
    }

    pub fn send(&mut self, port: &Port, to: &Name, head: &[u8], body: View) -> bool {
        let Some(handle) = place(to)
            .filter(|_| self.sending.len() < SENDS)
            .and_then(|place| self.handle(place))
        else {
            return false;
        };
        let Some(index) = self.pool.free_sends.lock().pop() else {
            return false;
        };
        let buffer = self.pool.buffer(index);
        let mut local = self.pool.sge(
            index,
            buffer.fill(head.into()) + buffer.skip(head.len()).fill(body),
        );
        let wr_id = Ticket::datagram(Ticket::DATAGRAM_SEND, index);
        let mut request = ibv_send_wr {
            wr_id,
            sg_list: &mut local,
            num_sge: 1,
            opcode: IBV_WR_SEND,
            ..Default::default()
        };
        (
            request.wr.ud.ah,
            request.wr.ud.remote_qpn,
            request.wr.ud.remote_qkey,
        ) = (handle.1.0, to.datagram_qp.get(), QKEY);
        // SAFETY: the buffer is registered, and it and the handle are kept until the completion.
        if unsafe { (port.post_send)(self.qp.0, &mut request, &mut null_mut()) } == 0 {
            self.sending.push_back((index, handle));
        } else {
            self.pool.free_sends.lock().push(index);
        }
        true
    }

    pub fn on_completion(&mut self, ticket: Ticket, completion: &ibv_wc, events: &mut Vec<Event>) {
        let succeeded = completion.status == IBV_WC_SUCCESS;
        if ticket.kind == Ticket::DATAGRAM_RECEIVE {
            self.lent.push(ticket.count);
            let len = (completion.byte_len as usize)
                .checked_sub(GRH)
                .filter(|_| succeeded);
            events.extend(
                len.map(|len| Event::Datagram(self.pool.buffer(ticket.count).slice(GRH, len))),
            );
        } else if let Some((index, _)) = self.sending.pop_front() {
            self.pool.free_sends.lock().push(index);
            if !succeeded {
                // A failed send stops a datagram queue pair until it is told to go on.
                let mut attr = ibv_qp_attr {
                    qp_state: IBV_QPS_RTS,
                    ..Default::default()
                };
                // SAFETY: the queue pair is open.
                unsafe { (self.host.api.ibv_modify_qp)(self.qp.0, &mut attr, IBV_QP_STATE as _) };
            }
        }
    }

    /// Gives back the buffers of the last poll.
    #[inline]
    pub fn recycle(&mut self) {
        while let Some(index) = self.lent.pop() {
            self.pool.repost(index);
        }
    }

    /// Stops the queue pair, so that all its buffers are in completions that can be polled.
    pub fn stop(&self) {
        let mut attr = ibv_qp_attr {
            qp_state: IBV_QPS_ERR,
            ..Default::default()
        };
        // SAFETY: the queue pair is open.
        unsafe { (self.host.api.ibv_modify_qp)(self.qp.0, &mut attr, IBV_QP_STATE as _) };
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        // SAFETY: this owns the queue pair.
        unsafe { (self.host.api.ibv_destroy_qp)(self.qp.0) };
        self.recycle();
        self.pool
            .free_sends
            .lock()
            .extend(self.sending.drain(..).map(|(index, _)| index));
    }
}
