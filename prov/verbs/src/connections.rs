//! An endpoint's reliable connections: finding the one that a call or a completion is for, and retiring its queue pairs.

use verbs_sys::IBV_QPS_ERR;
use weft_transport::*;
use zerocopy::little_endian::U64;

use crate::deferred::Deferred;
use crate::drain::Drains;
use crate::large_rings::Source;
use crate::mr::Registration;
use crate::multi_rail::Lane;
use crate::qp::Qp;
use crate::rail::RailId;
use crate::rc::Conn;
use crate::spares::Spares;
use crate::wr_id::WrId;

/// An endpoint's connections, from when they have a queue pair.
pub struct Connections {
    spares: &'static Spares,
    pub large_rings: Source,
    pub drains: Drains,
    /// By the index of a [`ConnId`].
    conns: Vec<Option<Conn>>,
    /// Stopped queue pairs that wait for their port to come up: see `dispose`.
    stranded: Vec<Qp>,
    /// For tests: about how many sends pass between injected faults, and how many until the next. 0 for none.
    fault_interval: u32,
    fault_in: u32,
}

impl Connections {
    pub fn new(spares: &'static Spares, large_rings: Source, fault_interval: u32) -> Connections {
        Connections {
            large_rings,
            spares,
            drains: Drains::default(),
            conns: Vec::new(),
            stranded: Vec::new(),
            fault_interval,
            fault_in: fault_interval,
        }
    }

    pub fn get_mut(&mut self, id: ConnId) -> Option<&mut Conn> {
        self.conns.get_mut(id.index())?.as_mut()
    }

    #[inline(always)]
    pub fn write_ring(
        &mut self,
        id: ConnId,
        write: RingWrite,
        deferred: &mut Vec<Deferred>,
    ) -> bool {
        let Some(conn) = self.get_mut(id) else {
            return false;
        };
        let posted = conn.write_ring(write);
        if conn.qp().has_failed() || self.fault_in != 0 {
            self.defer(id, deferred);
        }
        posted
    }

    pub fn wake(&mut self, id: ConnId, deferred: &mut Vec<Deferred>) {
        if let Some(conn) = self.get_mut(id) {
            conn.wake();
            if conn.has_failed() {
                deferred.push(Deferred::Flush(id));
            }
        }
    }

    #[inline]
    pub fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        self.conns.get(id.index())?.as_ref()?.rma_limits(remote)
    }

    /// # Safety
    /// As for [`weft_transport::Rma::post_rma`].
    #[inline(always)]
    pub unsafe fn post_rma(
        &mut self,
        id: ConnId,
        op: &RmaOp,
        mr: Option<&Registration>,
        deferred: &mut Vec<Deferred>,
    ) -> bool {
        let Some(conn) = self.get_mut(id) else {
            return false;
        };
        // SAFETY: the caller's promise.
        let posted = unsafe { conn.post_rma(op, mr) }.is_some();
        let needs_poll = conn.is_unflushed() || conn.has_failed() || self.fault_in != 0;
        if needs_poll && deferred.last() != Some(&Deferred::Flush(id)) {
            self.defer(id, deferred);
        }
        posted
    }

    /// Has the next poll look at the connection, and counts down to an injected fault.
    #[cold]
    fn defer(&mut self, id: ConnId, deferred: &mut Vec<Deferred>) {
        deferred.push(Deferred::Flush(id));
        if self.fault_in == 1 {
            if let Some(conn) = self.get_mut(id) {
                conn.qp_mut().move_to(IBV_QPS_ERR);
            }
            let jitter = weft_os::monotonic_nanos() as u32 / 1024 % self.fault_interval;
            self.fault_in = 2 + self.fault_interval / 2 + jitter;
        }
        self.fault_in = self.fault_in.saturating_sub(1);
    }

    pub fn flush(&mut self, id: ConnId, events: &mut Vec<Event>) {
        if let Some(conn) = self.get_mut(id) {
            conn.flush_writes();
            if conn.has_failed() {
                events.push(Event::Broken(id));
            }
        }
    }

    /// The connection that posted the work, unless it has been closed since.
    #[inline(always)]
    pub fn owner_of(&mut self, wr_id: WrId) -> Option<&mut Conn> {
        self.get_mut(wr_id.conn())
            .filter(|conn| conn.qp().wr_id().generation == wr_id.generation)
    }

    pub fn insert(&mut self, conn: Conn) -> &mut Conn {
        let index = conn.qp().wr_id().conn().index();
        let len = self.conns.len().max(index + 1);
        self.conns.resize_with(len, || None);
        self.conns[index].insert(conn)
    }

    /// The connection that has told its peer this cookie.
    pub fn find(&mut self, cookie: U64) -> Option<&mut Conn> {
        let mut conns = self.conns.iter_mut().flatten();
        conns.find(|conn| conn.params().cookie == cookie)
    }

    pub fn rail_of(&self, owner: WrId) -> Option<RailId> {
        Some(
            self.conns
                .get(owner.conn().index())?
                .as_ref()?
                .qp()
                .rail()
                .id,
        )
    }

    /// The connections that post work on a rail.
    pub fn using(&self, rail: RailId) -> impl Iterator<Item = ConnId> {
        let conns = self.conns.iter().flatten();
        let using = conns.filter(move |conn| conn.uses(rail));
        using.map(|conn| conn.qp().wr_id().conn())
    }

    /// The lane is dropped if its connection has closed.
    pub fn insert_lane(&mut self, owner: WrId, lane: Lane) {
        if let Some(conn) = self.owner_of(owner) {
            conn.lanes_mut().insert(owner.queue, lane);
        }
    }

    /// It must have no transfers in flight.
    pub fn drop_lane(&mut self, owner: WrId) {
        let lane = self
            .owner_of(owner)
            .and_then(|conn| conn.lanes_mut().take(owner.queue));
        if let Some(qp) = lane.and_then(Lane::into_qp) {
            self.dispose(qp);
        }
    }

    pub fn remove(&mut self, id: ConnId) {
        if let Some(conn) = self.conns.get_mut(id.index()).and_then(Option::take) {
            self.recycle(conn);
        }
    }

    /// Ends a connection, and keeps its queue pair and rings for another if the device allows that.
    pub fn recycle(&mut self, mut conn: Conn) {
        let is_kept = conn.stop(&mut self.drains);
        let (spare, lanes, _large_rings) = conn.into_parts();
        for lane in lanes.into_qps() {
            self.dispose(lane);
        }
        let surplus = match is_kept {
            true => self.spares.put(spare),
            false => Some(spare),
        };
        if let Some(spare) = surplus {
            self.dispose(spare.qp);
        }
    }

    pub fn clear(&mut self) {
        self.conns.clear();
    }

    /// Destroys a queue pair, or only stops it if its port is down. On soft-RoCE, destroying it would wait for
    /// packets that cannot leave, and the disconnect message that cannot be sent would break the port's rdma_cm.
    pub fn dispose(&mut self, mut qp: Qp) {
        if qp.rail().is_stalled() && qp.stop() {
            self.stranded.push(qp);
        }
    }

    /// Destroys the stopped queue pairs whose port has come up.
    pub fn free_stranded(&mut self) {
        self.stranded.retain(|qp| qp.rail().is_stalled());
    }
}
