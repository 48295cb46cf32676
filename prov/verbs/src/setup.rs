//! Listening, dialling and accepting through rdma_cm.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::{io, iter};

use verbs_sys::*;
use weft_rdm::Name;
use weft_rdm::hello::{ANSWER_LEN, Answer, Greeting, HELLO_LEN};
use weft_rdm::link::{ConnId, Control, Failure, Kind, Request, Rings, Route};
use weft_rdm::name::MAX_RAILS;
use zerocopy::{FromBytes, IntoBytes};

use crate::cm::{Channel, CmEvent, Id};
use crate::conn::{Card, Conn};
use crate::datagram::Datagrams;
use crate::host::Host;
use crate::lanes::Lane;
use crate::port::Port;
use crate::qp::{Qp, Ticket};
use crate::{Slot, Verbs};

/// InfiniBand's reason for a reject when nobody listens, and iWARP's.
const NO_LISTENER: [i32; 2] = [8, -libc::ECONNREFUSED];
/// The private data of a reject for lack of resources, which iWARP would otherwise report like no listener.
const TRY_AGAIN: [u8; 2] = [0, 1];
/// Starts the private data of a lane, where a handshake has its version.
const LANE: u8 = 0xff;
/// The label of an id whose own events mean nothing.
const UNHEARD: usize = usize::MAX;

/// Ports above those that Linux hands out by default.
const SPARE_PORTS: std::ops::RangeInclusive<u16> = 61000..=u16::MAX;

/// The port at which an endpoint that is bound to `place` listens on the rail with address `rail`. On the other
/// rails its own port belongs to whoever is bound there, so it takes a spare one that follows from its place.
fn port_on_rail(place: SocketAddr, rail: IpAddr) -> u16 {
    let address = match place.ip() {
        ip if ip == rail => return place.port(),
        IpAddr::V4(ip) => ip.to_bits().into(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let count = SPARE_PORTS.len() as u128;
    // Neighbouring addresses start far apart, since servers tend to take runs of ports.
    SPARE_PORTS.start() + ((address % count * 1733 + u128::from(place.port())) % count) as u16
}

/// A request that the engine has not answered.
pub struct Waiting {
    id: Id,
    card: Card,
    depths: (u8, u8),
}

/// `role` is a lane, or `Ticket::SEND` for a connection's own id.
fn label(number: usize, role: u8) -> usize {
    number << 8 | usize::from(role)
}

fn card_at(private: &[u8], at: usize) -> Card {
    Card::read_from_prefix(&private[at..]).map_or_else(|_| Card::default(), |(card, _)| card)
}

fn failure_of(error: io::Error) -> Failure {
    match error.raw_os_error() {
        Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Failure::Exhausted,
        _ => Failure::Silent,
    }
}

impl Verbs {
    /// Listens on every rail at `name`'s port, or at a free one if that is 0, and adds itself to `name`.
    pub fn open(
        host: &'static Host,
        name: &mut Name,
        slots: usize,
        traffic_class: Option<u8>,
    ) -> io::Result<Verbs> {
        let channel = Channel::new(host.api)?;
        let ports = (0..host.rails.len())
            .map(|rail| Port::new(host, rail, slots))
            .collect::<io::Result<Vec<_>>>()?;
        let mut listeners = Vec::new();
        for rail in &host.rails {
            let port = if name.is_bound() {
                port_on_rail(name.place(), rail.interface.ip)
            } else {
                name.port.get()
            };
            let mut id = Id::bound(&channel, (rail.interface.ip, port).into())?;
            id.label(UNHEARD);
            let port = id.listen()?;
            if name.port == 0 {
                name.port = port.into();
            }
            listeners.push(id);
            if !name.add_rail(rail.interface.ip) {
                break;
            }
        }
        name.add_link(Kind::Verbs);
        let datagrams = host
            .has_datagrams()
            .then(|| Datagrams::open(host, &ports[0]))
            .flatten();
        datagrams
            .iter()
            .for_each(|datagrams| datagrams.describe(name));
        Ok(Verbs {
            slots: Vec::new(),
            requests: Default::default(),
            stranded: Vec::new(),
            listeners,
            datagrams,
            ports,
            channel,
            host,
            _user: host.cache.add_user(),
            // On InfiniBand over rdma_cm the same option selects the service level.
            traffic_class: traffic_class
                .or(host.options.traffic_class)
                .or(host.options.service_level.map(|level| level << 5)),
            generation: 0,
            attention: Vec::new(),
            untidy: false,
            fault_in: host.options.fault_interval,
        })
    }

    /// Readable when `control` has something, and after `arm` when `poll` has.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports
            .iter()
            .map(Port::fd)
            .chain(iter::once(self.channel.fd()))
    }

    /// The peer's rails. A nearby one of ours comes first, and otherwise peers are spread over them.
    /// A loopback address has two routes: to whoever is bound there, and to whoever listens at all addresses.
    pub fn routes(&self, to: &Name) -> impl Iterator<Item = Route> + use<> {
        let count = if to.has_link(Kind::Verbs) {
            to.rails().count()
        } else {
            0
        };
        let count = count + usize::from(to.is_bare() && to.target().ip().is_loopback());
        let nearby = self.host.rails.iter().filter(|rail| rail.nearby).count();
        let favoured = if nearby == 0 {
            self.listeners.len()
        } else {
            nearby
        };
        let first = to.id() as usize % favoured.min(count).max(1);
        (0..count).map(move |step| Route {
            kind: Kind::Verbs,
            rail: ((first + step) % count) as u8,
        })
    }

    /// An id that has begun to resolve one of the peer's rails.
    fn resolve(&self, to: &Name, rail: u8, label: usize) -> io::Result<Id> {
        let rails = &self.host.rails;
        let local = to.is_bare() && to.target().ip().is_loopback();
        let ip = if local {
            Some(rails[0].interface.ip)
        } else {
            to.rails().nth(rail.into())
        };
        let ip = ip.ok_or(io::ErrorKind::NotFound)?;
        let port = if to.is_bound() || local && rail == 0 {
            port_on_rail(to.target(), ip)
        } else {
            to.port.get()
        };
        // With several ports in one subnet, routing alone would send everything through the first.
        let near: Vec<IpAddr> = rails
            .iter()
            .filter(|own| own.interface.is_near(ip))
            .map(|own| own.interface.ip)
            .collect();
        let from = near
            .iter()
            .find(|own| **own == ip)
            .or(near.get(usize::from(rail) % near.len().max(1)));
        let mut id = Id::new(&self.channel)?;
        id.label(label);
        self.traffic_class
            .iter()
            .for_each(|class| id.set_traffic_class(*class));
        id.resolve_address(
            from.map(|from| SocketAddr::new(*from, 0)),
            SocketAddr::new(ip, port),
        )?;
        Ok(id)
    }

    fn place(&mut self, conn: ConnId, id: Id, greeting: Option<Greeting>) {
        if self.slots.len() <= conn as usize {
            self.slots.resize_with(conn as usize + 1, || None);
        }
        self.generation = self.generation.wrapping_add(1);
        self.slots[conn as usize] = Some(Slot {
            id,
            conn: None,
            generation: self.generation,
            greeting,
        });
    }

    pub fn dial(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        greeting: &Greeting,
    ) -> Result<(), Failure> {
        // Completions have room for no higher number.
        u16::try_from(conn).map_err(|_| Failure::Exhausted)?;
        let id = self
            .resolve(to, route.rail, label(conn as usize, Ticket::SEND))
            .map_err(failure_of)?;
        self.place(conn, id, Some(*greeting));
        Ok(())
    }

    pub(crate) fn dial_lanes(&mut self, number: ConnId, to: &Name) {
        let Some(used) = self
            .conn(number)
            .and_then(|conn| conn.lanes.is_due().then_some(conn.peer.rail))
        else {
            return;
        };
        for rail in (0..to.rails().count() as u8).filter(|rail| *rail != used) {
            if self
                .conn(number)
                .is_some_and(|conn| conn.lanes.slot(rail).is_none())
                && let Ok(id) = self.resolve(to, rail, label(number as usize, rail))
                && let Some(conn) = self.conn(number)
            {
                *conn.lanes.slot(rail) = Some(Lane {
                    qp: None,
                    id,
                    rails: None,
                });
            }
        }
    }

    /// How many reads may be in flight each way, within what the peer has offered.
    fn depths(&self, rail: usize, offered: (u8, u8)) -> (u8, u8) {
        let attr = &self.host.rails[rail].attr;
        let most = |device: i32, offered: u8| {
            offered.min(device.clamp(1, weft_rdm::link::MAX_TRANSFERS as i32) as u8)
        };
        (
            most(attr.max_qp_rd_atom, offered.0),
            most(attr.max_qp_init_rd_atom, offered.1),
        )
    }

    /// Gives the slot its queue pair and memory.
    fn equip(&mut self, number: ConnId) -> Result<&mut Slot, Failure> {
        let slot = self.slots[number as usize]
            .as_mut()
            .ok_or(Failure::Silent)?;
        let rail = self.host.rail_of(&slot.id).ok_or(Failure::Absent)?;
        let ticket = Ticket {
            conn: number as u16,
            generation: slot.generation,
            count: 0,
            finished: 0,
            kind: Ticket::SEND,
        };
        let qp = Qp::new(&slot.id, &self.host.rails[rail], &self.ports[rail], ticket);
        let qp = qp.ok_or_else(|| {
            if slot.id.is_withdrawn() {
                Failure::Silent
            } else {
                Failure::Exhausted
            }
        })?;
        slot.conn = Some(Conn::new(self.host, rail, qp).ok_or(Failure::Exhausted)?);
        Ok(slot)
    }

    fn connect(&mut self, number: ConnId) -> Result<(), Failure> {
        let Slot {
            conn: Some(conn),
            greeting: Some(greeting),
            ..
        } = self.equip(number)?
        else {
            return Err(Failure::Silent);
        };
        let (private, rail) = ([&greeting[..], conn.card().as_bytes()].concat(), conn.rail);
        let depths = self.depths(rail, (u8::MAX, u8::MAX));
        self.slots[number as usize]
            .iter()
            .try_for_each(|slot| slot.id.join(false, &private, depths))
            .map_err(failure_of)
    }

    pub fn accept(
        &mut self,
        number: ConnId,
        request: Request,
        answer: &Answer,
    ) -> Result<Rings, Failure> {
        let Waiting {
            mut id,
            card,
            depths,
        } = self.requests.remove(request.id as usize);
        if id.is_withdrawn() || u16::try_from(number).is_err() {
            return Err(Failure::Silent);
        }
        let depths = self.depths(request.route.rail.into(), depths);
        id.label(label(number as usize, Ticket::SEND));
        self.place(number, id, None);
        if let Err(failure) = self.equip(number) {
            self.slots[number as usize]
                .iter()
                .for_each(|slot| slot.id.reject(&TRY_AGAIN));
            return Err(failure);
        }
        let Some(Slot {
            id,
            conn: Some(conn),
            ..
        }) = &mut self.slots[number as usize]
        else {
            return Err(Failure::Silent);
        };
        let private = [&answer[..], conn.card().as_bytes()].concat();
        let rings = conn.start(card);
        id.join(true, &private, depths).map_err(failure_of)?;
        Ok(rings)
    }

    pub fn reject(&mut self, request: Request, answer: &Answer) {
        self.requests.remove(request.id as usize).id.reject(answer);
    }

    pub fn close(&mut self, conn: ConnId) {
        if let Some(Slot { id, mut conn, .. }) =
            self.slots.get_mut(conn as usize).and_then(Option::take)
        {
            conn.iter_mut()
                .flat_map(|conn| conn.lanes.take_ids())
                .chain([id])
                .for_each(|id| self.dispose(id));
        }
    }

    /// Destroys a queue pair, or only stops it if its port is down. On soft-RoCE, destroying it would wait for
    /// packets that cannot leave, and the disconnect message that cannot be sent would break the port's rdma_cm.
    fn dispose(&mut self, mut id: Id) {
        if !id.qp().is_null()
            && self.host.is_down(&id)
            && id.move_to(IBV_QPS_ERR)
            && id.move_to(IBV_QPS_RESET)
        {
            id.label(UNHEARD);
            self.stranded.push(id);
        }
    }

    pub fn control(&mut self) -> Option<Control> {
        loop {
            let Some(mut event) = self.channel.next() else {
                self.stranded.retain(|id| self.host.is_down(id));
                return None;
            };
            let (number, role) = (event.label >> 8, event.label as u8);
            log::debug!(
                "rdma_cm event {} with status {} for {:#x}",
                event.kind,
                event.status,
                event.label
            );
            let control = match event.request.take() {
                Some(id) => self.on_request(id, &event),
                None if event.label == UNHEARD => None,
                None if role == Ticket::SEND => self.on_event(number as ConnId, &event),
                None => self.on_lane_event(number as ConnId, role, &event),
            };
            if control.is_some() {
                return control;
            }
        }
    }

    fn on_request(&mut self, mut id: Id, event: &CmEvent) -> Option<Control> {
        let rail = self.host.rail_of(&id)?;
        if event.private[0] == LANE {
            return self.accept_lane(id, rail, event).and(None);
        }
        id.label(UNHEARD);
        let waiting = Waiting {
            id,
            card: card_at(&event.private, HELLO_LEN),
            depths: event.depths,
        };
        let request = Request {
            route: Route {
                kind: Kind::Verbs,
                rail: rail as u8,
            },
            id: self.requests.insert(waiting) as u32,
        };
        Some(Control::Request(request, *event.private.first_chunk()?))
    }

    fn on_event(&mut self, number: ConnId, event: &CmEvent) -> Option<Control> {
        let slot = self.slots.get_mut(number as usize)?.as_mut()?;
        let answer: Answer = *event.private.first_chunk()?;
        let outcome = match (event.kind, slot.greeting.is_some()) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, _) => slot.id.resolve_route().map_err(failure_of),
            (RDMA_CM_EVENT_ROUTE_RESOLVED, _) => self.connect(number),
            (RDMA_CM_EVENT_ESTABLISHED, true) => {
                slot.greeting = None;
                let rings = slot
                    .conn
                    .as_mut()?
                    .start(card_at(&event.private, ANSWER_LEN));
                return Some(Control::Accepted(number, answer, rings));
            }
            (
                RDMA_CM_EVENT_ESTABLISHED | RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE,
                _,
            ) => Ok(()),
            // iWARP reports the peer's own reject as a refusal too, so the private data decides.
            (RDMA_CM_EVENT_REJECTED, true) if answer[0] != 0 => {
                return Some(Control::Rejected(number, answer));
            }
            (RDMA_CM_EVENT_REJECTED, true)
                if NO_LISTENER.contains(&event.status) && answer[..2] != TRY_AGAIN =>
            {
                Err(Failure::Refused)
            }
            (_, true) => Err(Failure::Silent),
            (_, false) => return Some(Control::Closed(number)),
        };
        outcome
            .err()
            .map(|failure| Control::Failed(number, failure))
    }

    /// A lane is admitted by quoting our card, which only the connection's peer has seen.
    fn accept_lane(&mut self, mut id: Id, rail: usize, event: &CmEvent) -> Option<()> {
        let (card, depths, lane) = (
            card_at(&event.private, 1),
            self.depths(rail, event.depths),
            (MAX_RAILS + rail) as u8,
        );
        let mut conns = self
            .slots
            .iter_mut()
            .flatten()
            .filter_map(|slot| slot.conn.as_mut());
        let conn = conns.find(|conn| conn.card() == card)?;
        id.label(label(conn.qp.ticket.conn.into(), lane));
        let qp = Qp::new(
            &id,
            &self.host.rails[rail],
            &self.ports[rail],
            Ticket {
                kind: lane,
                ..conn.qp.ticket
            },
        );
        qp.as_ref()?;
        id.join(true, &[LANE, rail as u8], depths).ok()?;
        *conn.lanes.slot(lane) = Some(Lane {
            qp,
            id,
            rails: None,
        });
        Some(())
    }

    fn on_lane_event(&mut self, number: ConnId, index: u8, event: &CmEvent) -> Option<Control> {
        let conn = self
            .slots
            .get_mut(number as usize)?
            .as_mut()?
            .conn
            .as_mut()?;
        let (ticket, peer, own_rail) = (
            Ticket {
                count: 0,
                finished: 0,
                kind: index,
                ..conn.qp.ticket
            },
            conn.peer,
            conn.rail,
        );
        let lane = conn.lanes.slot(index).as_mut()?;
        let rail = self.host.rail_of(&lane.id);
        let going = match (event.kind, rail) {
            (RDMA_CM_EVENT_ADDR_RESOLVED, Some(rail)) => {
                rail != own_rail && lane.id.resolve_route().is_ok()
            }
            (RDMA_CM_EVENT_ROUTE_RESOLVED, Some(rail)) => {
                lane.qp = Qp::new(&lane.id, &self.host.rails[rail], &self.ports[rail], ticket);
                let depth = self.host.rails[rail].attr.max_qp_init_rd_atom.clamp(1, 16) as u8;
                lane.qp.is_some()
                    && lane
                        .id
                        .join(false, &[&[LANE], peer.as_bytes()].concat(), (1, depth))
                        .is_ok()
            }
            (RDMA_CM_EVENT_ESTABLISHED, Some(rail)) => {
                lane.rails = (usize::from(index) < MAX_RAILS).then_some((rail, event.private[1]));
                true
            }
            (RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE, _) => true,
            _ if lane.rails.is_some() => return Some(Control::Closed(number)),
            _ => false,
        };
        if let Some(lane) = conn.lanes.slot(index).take_if(|_| !going) {
            self.dispose(lane.id);
        }
        None
    }
}
