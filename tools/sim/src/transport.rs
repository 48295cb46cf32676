//! One endpoint's view of the network. Every call checks that the engine keeps the contract.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use weft_rdm::RESERVE;
use weft_transport::*;

use crate::connection::{ACTIVE, EndId, PASSIVE, Packet, Phase, Transfer};
use crate::net::{Happening, Net};
use crate::registrations::Registration;
use crate::routes::Condition;

/// The longest read or write without a registration.
const MAX_UNREGISTERED: usize = 2048;

pub struct SimTransport {
    net: Rc<RefCell<Net>>,
    endpoint: usize,
    /// The datagrams of the latest poll.
    polled: Vec<Vec<u8>>,
    owes_doorbell: bool,
}

impl SimTransport {
    pub(crate) fn new(net: Rc<RefCell<Net>>, endpoint: usize) -> SimTransport {
        SimTransport {
            net,
            endpoint,
            polled: Vec::new(),
            owes_doorbell: false,
        }
    }
}

impl Net {
    /// Gives an end its key and its slot, and sends its part of the handshake.
    fn attach(&mut self, end: EndId, conn: ConnId, handshake: Packet) {
        let route = self.conns[end.slot()].route;
        assert_eq!(
            conn.link(),
            route.link,
            "a connection has the key of another link"
        );
        self.end(end).conn = Some(conn);
        let endpoint = self.end(end).endpoint;
        let device = &mut self.devices[endpoint];
        device
            .conns
            .resize(device.conns.len().max(conn.index() + 1), None);
        assert!(
            device.conns[conn.index()].replace(end).is_none(),
            "{conn:?} is reused before its close"
        );
        if route.is_capped() {
            let slots = &mut self.slots[device.process];
            slots.used += 1;
            slots.peak = slots.peak.max(slots.used);
            assert!(
                slots.used <= slots.cap + RESERVE,
                "a process has more connections than its cap and the reserve"
            );
            if !self.profile.overlap && slots.used > slots.cap {
                return slots.held.push_back((end, handshake));
            }
        }
        self.post(end.other(), handshake);
    }

    /// A handshake that was held goes on: that of the end that closes, or else the oldest.
    fn free_slot(&mut self, process: usize, end: EndId) {
        let slots = &mut self.slots[process];
        slots.used -= 1;
        let own = slots.held.iter().position(|(held, _)| *held == end);
        if let Some((end, handshake)) = slots.held.remove(own.unwrap_or(0)) {
            self.post(end.other(), handshake);
        }
    }

    /// The end of a connection on which the engine may send.
    fn established(&mut self, endpoint: usize, conn: ConnId) -> EndId {
        let id = self.devices[endpoint].conns[conn.index()]
            .expect("a connection is used after its close");
        let end = self.end(id);
        assert_eq!(end.conn, Some(conn), "a connection is used on another link");
        assert_eq!(
            end.phase,
            Phase::Up,
            "a connection is used before it is accepted"
        );
        assert!(
            id.side() == ACTIVE || end.has_polled_update,
            "the end that accepted sends first"
        );
        id
    }

    fn unanswered(&self, request: RequestId) -> EndId {
        let conn = &self.conns[request.id as usize];
        assert_eq!(
            conn.ends[PASSIVE].phase,
            Phase::Waiting,
            "a request gets two replies"
        );
        conn.end_id(request.id as usize, PASSIVE)
    }

    fn is_full(&mut self) -> bool {
        self.chance(self.profile.refusal)
    }
}

impl Transports for SimTransport {
    fn now(&self) -> Instant {
        self.net.borrow().now()
    }
}

// SAFETY: a connection keeps its rings until both of its ends are closed.
unsafe impl Connect for SimTransport {
    fn routes(&self, _: &Name) -> impl Iterator<Item = Route> {
        self.net.borrow().profile.routes.iter().copied()
    }

    fn connect(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let net = &mut *self.net.borrow_mut();
        let target = net
            .locate(to)
            .filter(|target| net.devices[*target].condition(route) != Condition::Absent);
        let end = net.add_conn(self.endpoint, target.ok_or(Failure::Absent)?, route);
        net.attach(end, conn, Packet::Request(*data));
        Ok(())
    }

    fn accept(
        &mut self,
        conn: ConnId,
        request: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        let net = &mut *self.net.borrow_mut();
        let end = net.unanswered(request);
        let has_connections = !request.route.has(Capabilities::CONNECTIONLESS);
        assert!(
            has_connections,
            "a connection is accepted on a device that has none"
        );
        net.attach(end, conn, Packet::Accept(Box::new(*data)));
        net.end(end).phase = Phase::Up;
        let accepted = &mut net.conns[end.slot()];
        accepted.allocate_rings(&net.profile);
        let rings = accepted.rings(PASSIVE, &net.profile);
        if accepted.broken || accepted.ends[ACTIVE].phase == Phase::Closed {
            net.post(end, Packet::Break);
        }
        if !net.is_full() {
            return Ok(Some(rings));
        }
        net.devices[self.endpoint]
            .cm_events
            .push_front(CmEvent::Ready(conn, rings));
        Ok(None)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        let net = &mut *self.net.borrow_mut();
        net.close_end(net.unanswered(request), Packet::Reject(Box::new(*data)));
    }

    fn close(&mut self, conn: ConnId) {
        let net = &mut *self.net.borrow_mut();
        let device = &mut net.devices[self.endpoint];
        // A request that failed at once has left nothing here.
        let Some(end) = device.conns.get_mut(conn.index()).and_then(Option::take) else {
            return;
        };
        device.events.retain(|event| match event {
            Event::Datagram(_) | Event::Chores => true,
            Event::RingUpdate(of, _) | Event::RmaDone(of) | Event::Broken(of) => *of != conn,
        });
        device.cm_events.retain(|event| event.conn() != Some(conn));
        let (process, route) = (device.process, net.conns[end.slot()].route);
        assert_eq!(
            route.link,
            conn.link(),
            "a connection is closed on another link"
        );
        if route.is_capped() {
            net.free_slot(process, end);
        }
        // What is still in the send queue may or may not get out.
        net.conns[end.slot()].cut |= net.rng.bool();
        net.close_end(end, Packet::Close);
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        self.net.borrow_mut().devices[self.endpoint]
            .cm_events
            .pop_front()
    }

    fn keep_alive(&mut self, conn: ConnId, _: &Name) {
        let net = &mut *self.net.borrow_mut();
        let end = net.established(self.endpoint, conn);
        net.post(end.other(), Packet::KeepAlive);
    }
}

// SAFETY: the bytes of datagrams stay in `polled`, untouched, until the next poll.
unsafe impl WriteRing for SimTransport {
    fn write_ring(&mut self, conn: ConnId, RingWrite { at, len, update }: RingWrite) -> bool {
        let net = &mut *self.net.borrow_mut();
        let end = net.established(self.endpoint, conn);
        if net.is_full() {
            return false;
        }
        let rings = net.conns[end.slot()].rings(end.side(), &net.profile);
        // SAFETY: the connection is open, and the frames are copied before this returns.
        let frames = unsafe { rings.tx.span() }.slice(at, len).view();
        let bytes = if net.profile.shared_rings {
            Vec::new()
        } else {
            frames.to_vec()
        };
        net.post(end.other(), Packet::RingWrite { at, bytes, update });
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        assert!(!self.owes_doorbell, "datagrams have not been posted");
        let net = &mut *self.net.borrow_mut();
        let device = &mut net.devices[self.endpoint];
        if let Some(CmEvent::Ready(..)) = device.cm_events.front() {
            return;
        }
        for id in device.wake_ups.drain(..) {
            if let Some(conn) = net
                .conns
                .get_mut(id.slot())
                .filter(|conn| conn.serial == id.serial)
            {
                conn.ends[id.side()].has_wake_up = false;
            }
        }
        for event in device.events.drain(..) {
            if let Event::RingUpdate(conn, _) = event
                && let Some(id) = device.conns[conn.index()]
            {
                let end = &mut net.conns[id.slot()].ends[id.side()];
                end.updates = 0;
                end.has_polled_update = true;
            }
            events.push(event);
        }
        self.polled.clear();
        std::mem::swap(&mut self.polled, &mut device.datagrams);
        for bytes in &mut self.polled {
            events.push(Event::Datagram(Span::from(&mut bytes[..]).into()));
        }
    }

    fn wake(&mut self, conn: ConnId, _: &Name) -> bool {
        let net = &mut *self.net.borrow_mut();
        let other = net.established(self.endpoint, conn).other();
        if !std::mem::replace(&mut net.end(other).has_wake_up, true) {
            net.post(other, Packet::Wake);
        }
        true
    }
}

// SAFETY: a connection has its rings at their largest.
unsafe impl Resize for SimTransport {
    fn reserve_ring(&mut self, conn: ConnId, which: Direction) -> Poll<Option<RingPlace>> {
        let has_room = self.pool(conn) == Pool::HasRoom;
        let net = &mut *self.net.borrow_mut();
        if net.profile.small_ring.is_none() || which == Direction::Tx && !has_room {
            return Poll::Ready(None);
        } else if net.is_full() {
            return Poll::Pending;
        } else if net.chance(net.profile.registration_failure) {
            return Poll::Ready(None);
        }
        let end = net.established(self.endpoint, conn);
        net.end(end).has_large_ring |= which == Direction::Tx;
        Poll::Ready(Some(RingPlace {
            size: net.profile.ring,
            ..RingPlace::default()
        }))
    }

    fn move_ring(&mut self, conn: ConnId, which: Direction, to: RingPlace) -> Option<Loan> {
        let net = &mut *self.net.borrow_mut();
        let (end, is_large) = (
            net.established(self.endpoint, conn),
            to.size == net.profile.ring,
        );
        let rings = net.conns[end.slot()].rings(end.side(), &net.profile);
        if which == Direction::Rx {
            return (is_large || to.size == rings.least_size).then_some(rings.rx);
        }
        assert!(net.end(end).has_large_ring, "no ring was set aside");
        net.end(end).has_large_ring = is_large;
        // SAFETY: the connection is open. An engine that still needs the old frames will now find none.
        let memory = unsafe { rings.tx.span() };
        memory.fill(vec![0xff; memory.len()][..].into());
        Some(rings.tx)
    }

    fn release_ring(&mut self, conn: ConnId) {
        let net = &mut *self.net.borrow_mut();
        let end = net.established(self.endpoint, conn);
        net.end(end).has_large_ring = false;
    }

    fn pool(&self, _: ConnId) -> Pool {
        let net = self.net.borrow();
        let ends = net.devices[self.endpoint].conns.iter().flatten();
        match ends
            .filter(|end| net.conns[end.slot()].ends[end.side()].has_large_ring)
            .count()
        {
            ..2 => Pool::HasRoom,
            _ => Pool::Full,
        }
    }
}

impl Rma for SimTransport {
    type Registration = Registration;

    unsafe fn register(
        &mut self,
        link: Link,
        memory: Span,
        access: Access,
        _: Option<&Arc<Extent>>,
    ) -> Option<Registration> {
        let net = &mut *self.net.borrow_mut();
        let needs_rkeys = matches!(access, Access::Region(_) | Access::Unchecked(_));
        if net.profile.max_rma.is_none() || needs_rkeys && link == Link::Tcp {
            return None;
        }
        // SAFETY: the memory outlives the registration, whose end takes the span out of the table.
        let memory = unsafe { memory.detach() };
        Some(
            net.registrations
                .register(self.endpoint, link, memory, access),
        )
    }

    fn poll_registration(&mut self, registration: &mut Registration) -> Poll<Option<RemoteBuffer>> {
        let net = &mut *self.net.borrow_mut();
        registration.polls_left = registration.polls_left.saturating_sub(1);
        // Whoever does a chore then runs the engine, even if the application computes.
        net.devices[self.endpoint].is_interrupted |= registration.polls_left > 0;
        if !registration.is_ready && (registration.polls_left > 0 || net.is_full()) {
            return Poll::Pending;
        }
        registration.is_ready =
            registration.is_ready || !net.chance(net.profile.registration_failure);
        Poll::Ready(registration.is_ready.then_some(registration.remote))
    }

    fn rma_limits(&self, conn: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        let max_len = self.net.borrow().profile.max_rma?;
        let is_for_link = remote.rkeys[0] != 0 && remote.rkeys[1] == conn.link() as u64;
        is_for_link.then_some(RmaLimits {
            max_len,
            max_unregistered: MAX_UNREGISTERED,
            window: 12 * max_len,
        })
    }

    unsafe fn post_rma(
        &mut self,
        conn: ConnId,
        op: RmaOp,
        registration: Option<&Registration>,
    ) -> bool {
        let net = &mut *self.net.borrow_mut();
        let end = net.established(self.endpoint, conn);
        let has_rkeys = net.conns[end.slot()]
            .route
            .capabilities
            .intersects(Capabilities::RKEYS | Capabilities::LONG_RMA);
        assert!(
            op.kind == RmaKind::Read || has_rkeys,
            "a write on a route that has no rkeys"
        );
        assert!(
            registration.is_none_or(|one| one.is_ready),
            "a registration is used before it is ready"
        );
        let limit = registration.map_or(Some(MAX_UNREGISTERED), |_| net.profile.max_rma);
        assert!(Some(op.local.len()) <= limit, "a transfer is too long");
        if net.is_full() {
            return false;
        }
        net.end(end).rma_in_flight += 1;
        assert!(
            net.end(end).rma_in_flight <= MAX_RMA_OPS,
            "too many transfers are in flight"
        );
        let (access, bytes) = match op.kind {
            RmaKind::Read => (RemoteAccess::READ, Vec::new()),
            RmaKind::Write | RmaKind::VisibleWrite => {
                (RemoteAccess::WRITE, op.local.view().to_vec())
            }
        };
        let transfer = Transfer {
            // SAFETY: the memory is valid until the transfer is done or this end closes, and is not touched later.
            local: unsafe { op.local.detach() },
            registration: registration.map(|registration| registration.key),
            remote: op.remote,
            access,
            bytes,
        };
        net.post(end.other(), Packet::Rma(transfer.into()));
        true
    }
}

impl Datagrams for SimTransport {
    type Path = (Name, Route);

    fn datagram_path(&self, to: &Name, by: Route) -> Option<(Self::Path, usize)> {
        let max_len = self.net.borrow().profile.datagram?;
        (!to.is_unresolved()).then_some(((*to, by), max_len))
    }

    fn paths_version(&self) -> u32 {
        0
    }

    fn send_datagram(
        &mut self,
        (to, route): &Self::Path,
        head: &[u8],
        body: View,
        arrival: Arrival,
    ) -> bool {
        let net = &mut *self.net.borrow_mut();
        let (profile, len) = (net.profile, head.len() + body.len());
        assert!(Some(len) <= profile.datagram, "a datagram is too long");
        self.owes_doorbell = true;
        if net.is_full() {
            return false;
        }
        let Some(to) = net.locate(to) else {
            return true;
        };
        let copies =
            usize::from(!net.chance(profile.loss)) + usize::from(net.chance(profile.duplication));
        for _ in 0..copies {
            let mut bytes = Vec::with_capacity(len);
            bytes.extend_from_slice(head);
            body.append_to(&mut bytes);
            let mut delay = profile.latency;
            if route.has(Capabilities::UNORDERED) {
                delay += net.jitter();
            }
            // A few are late enough to outlast a connection or a retransmission.
            if net.chance(profile.reordering) {
                delay += net.long_jitter(14);
            }
            let from = self.endpoint;
            net.timeline.schedule_in(
                delay,
                Happening::Datagram {
                    from,
                    to,
                    bytes,
                    arrival,
                },
            );
        }
        true
    }

    fn post_datagrams(&mut self, _: &Self::Path) {
        self.owes_doorbell = false;
    }
}
