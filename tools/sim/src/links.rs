//! One endpoint's view of the network. Every call checks that the engine keeps the contract.

use std::cell::RefCell;
use std::rc::Rc;

use weft_rdm::hello::{Answer, Greeting};
use weft_rdm::link::*;
use weft_rdm::{Name, Span, Time, View};

use crate::memory::{Block, Pin};
use crate::net::*;
use crate::routes::Condition;

/// The longest transfer without a pin.
const UNPINNED: usize = 2048;

pub struct SimLinks {
    net: Rc<RefCell<Net>>,
    node: usize,
    /// The datagrams of the latest poll.
    polled: Vec<Vec<u8>>,
}

impl SimLinks {
    pub(crate) fn new(net: Rc<RefCell<Net>>, node: usize) -> SimLinks {
        SimLinks {
            net,
            node,
            polled: Vec::new(),
        }
    }
}

impl Net {
    fn attach(&mut self, node: usize, conn: ConnId, end: EndId) {
        let port = &mut self.ports[node];
        port.conns
            .resize(port.conns.len().max(conn as usize + 1), None);
        assert!(
            port.conns[conn as usize].replace(end).is_none(),
            "connection {conn} is reused before its close"
        );
        let slots = &mut self.slots[port.process];
        slots.used += usize::from(self.wires[end.wire as usize].route.kind.is_capped());
        slots.peak = slots.peak.max(slots.used);
        assert!(
            slots.used <= slots.limit,
            "a process has more connections than its cap and the reserve"
        );
    }

    /// The end of a connection on which the engine may send.
    fn established(&mut self, node: usize, conn: ConnId, kind: Kind) -> EndId {
        let id =
            self.ports[node].conns[conn as usize].expect("a connection is used after its close");
        assert_eq!(
            self.wires[id.wire as usize].route.kind, kind,
            "a connection is used on another link"
        );
        let end = self.end(id);
        assert_eq!(
            end.phase,
            Phase::Up,
            "a connection is used before it is accepted"
        );
        assert!(
            usize::from(id.side) == DIALLER || end.has_heard,
            "the acceptor sends before the dialler"
        );
        id
    }

    fn unanswered(&self, request: Request) -> EndId {
        let wire = &self.wires[request.id as usize];
        assert_eq!(
            wire.ends[ACCEPTOR].phase,
            Phase::Waiting,
            "a request is answered twice"
        );
        EndId {
            wire: request.id,
            serial: wire.serial,
            side: ACCEPTOR as u8,
        }
    }

    fn is_full(&mut self) -> bool {
        self.chance(self.profile.refusal)
    }
}

impl Links for SimLinks {
    type Pin = Pin;

    fn now(&self) -> Time {
        self.net.borrow().now
    }

    fn routes(&self, _: &Name) -> impl Iterator<Item = Route> {
        self.net.borrow().profile.routes.iter().copied()
    }

    fn dial(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        greeting: &Greeting,
    ) -> Result<(), Failure> {
        let net = &mut *self.net.borrow_mut();
        let target = net
            .locate(to)
            .filter(|target| net.ports[*target].condition(route) != Condition::Absent);
        let target = target.ok_or(Failure::Absent)?;
        net.wire_serial = net.wire_serial.wrapping_add(1);
        let (serial, ends) = (
            net.wire_serial,
            [End::new(self.node, conn), End::new(target, 0)],
        );
        let wire = net.wires.insert(Wire {
            serial,
            route,
            ends,
            cut: false,
            broken: false,
            memory: None,
        }) as u32;
        let end = EndId {
            wire,
            serial,
            side: DIALLER as u8,
        };
        net.attach(self.node, conn, end);
        net.post(end.other(), Packet::Request(*greeting));
        Ok(())
    }

    fn accept(
        &mut self,
        conn: ConnId,
        request: Request,
        answer: &Answer,
    ) -> Result<Rings, Failure> {
        let net = &mut *self.net.borrow_mut();
        let (id, profile) = (net.unanswered(request), net.profile);
        net.attach(self.node, conn, id);
        net.post(id.other(), Packet::Accept(Box::new(*answer)));
        let wire = &mut net.wires[id.wire as usize];
        (wire.ends[ACCEPTOR].conn, wire.ends[ACCEPTOR].phase) = (conn, Phase::Up);
        let count = if profile.shared_rings { 2 } else { 4 };
        wire.memory = Some(Block::zeroed(
            count * (profile.ring as usize + profile.slack),
        ));
        let rings = wire.rings(ACCEPTOR, &profile);
        if wire.broken || wire.ends[DIALLER].phase == Phase::Closed {
            net.post(id, Packet::Break);
        }
        Ok(rings)
    }

    fn reject(&mut self, request: Request, answer: &Answer) {
        let net = &mut *self.net.borrow_mut();
        net.retire(net.unanswered(request), Packet::Reject(Box::new(*answer)));
    }

    fn close(&mut self, conn: ConnId, kind: Kind) {
        let net = &mut *self.net.borrow_mut();
        let port = &mut net.ports[self.node];
        // A dial that failed at once has left nothing here.
        let Some(id) = port.conns.get_mut(conn as usize).and_then(Option::take) else {
            return;
        };
        port.events.retain(
            |event| !matches!(event, Event::Note(of, _) | Event::Transferred(of) | Event::Broken(of) if *of == conn),
        );
        port.controls.retain(|control| match control {
            Control::Request(..) => true,
            Control::Accepted(of, ..)
            | Control::Rejected(of, _)
            | Control::Failed(of, _)
            | Control::Closed(of) => *of != conn,
        });
        assert_eq!(
            net.wires[id.wire as usize].route.kind, kind,
            "a connection is closed on another link"
        );
        net.slots[port.process].used -= usize::from(kind.is_capped());
        // What is still in the send queue may or may not get out.
        net.wires[id.wire as usize].cut |= net.rng.bool();
        net.retire(id, Packet::Close);
    }

    fn control(&mut self) -> Option<Control> {
        self.net.borrow_mut().ports[self.node].controls.pop_front()
    }

    fn send(&mut self, conn: ConnId, kind: Kind, at: usize, len: usize, note: Note) -> bool {
        let net = &mut *self.net.borrow_mut();
        let id = net.established(self.node, conn, kind);
        if net.is_full() {
            return false;
        }
        let frames = net.wires[id.wire as usize]
            .rings(id.side.into(), &net.profile)
            .tx
            .slice(at, len);
        let bytes = if net.profile.shared_rings {
            Vec::new()
        } else {
            frames.view().to_vec()
        };
        net.post(id.other(), Packet::Note { at, bytes, note });
        true
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let net = &mut *self.net.borrow_mut();
        let port = &mut net.ports[self.node];
        for event in port.events.drain(..) {
            if let Event::Note(conn, _) = event
                && let Some(id) = port.conns[conn as usize]
            {
                let end = &mut net.wires[id.wire as usize].ends[usize::from(id.side)];
                (end.notes, end.has_heard) = (0, true);
            }
            events.push(event);
        }
        self.polled.clear();
        std::mem::swap(&mut self.polled, &mut port.datagrams);
        for bytes in &mut self.polled {
            // SAFETY: the bytes stay in `polled`, untouched, until the next poll, which is all that is promised.
            events.push(Event::Datagram(unsafe {
                Span::new(bytes.as_mut_ptr(), bytes.len())
            }));
        }
    }

    fn check(&mut self, conn: ConnId, kind: Kind) {
        let net = &mut *self.net.borrow_mut();
        let id = net.established(self.node, conn, kind);
        net.post(id.other(), Packet::Check);
    }

    fn pin(
        &mut self,
        kind: Kind,
        memory: Span<'static>,
        purpose: Purpose,
    ) -> Option<(Pin, Window)> {
        let net = &mut *self.net.borrow_mut();
        net.profile
            .chunk
            .filter(|_| kind == Kind::Verbs || !matches!(purpose, Purpose::Lease { .. }))?;
        (!net.chance(net.profile.pin_failure))
            .then(|| net.pins.pin(self.node, kind, memory, purpose))
    }

    fn reach(&self, _: ConnId, kind: Kind, window: &Window) -> Option<Reach> {
        let chunk = self
            .net
            .borrow()
            .profile
            .chunk
            .filter(|_| window.keys[0] != 0 && window.keys[1] == kind as u64)?;
        Some(Reach {
            chunk,
            unpinned: UNPINNED,
        })
    }

    fn transfer(&mut self, conn: ConnId, kind: Kind, transfer: Transfer<Pin>) -> bool {
        let net = &mut *self.net.borrow_mut();
        let id = net.established(self.node, conn, kind);
        let Transfer {
            local,
            pin,
            remote,
            write,
            ..
        } = transfer;
        assert!(!write || kind == Kind::Verbs, "only verbs writes directly");
        assert!(
            Some(local.len()) <= pin.map_or(Some(UNPINNED), |_| net.profile.chunk),
            "a transfer is too long"
        );
        if net.is_full() {
            return false;
        }
        net.end(id).transfers += 1;
        assert!(
            net.end(id).transfers as usize <= MAX_TRANSFERS,
            "too many transfers are in flight"
        );
        let (pin, bytes) = (
            pin.map(|pin| pin.key),
            if write {
                local.view().to_vec()
            } else {
                Vec::new()
            },
        );
        net.post(
            id.other(),
            Packet::Transfer(Box::new(Movement {
                local,
                pin,
                remote,
                write,
                bytes,
            })),
        );
        true
    }

    fn datagram_limit(&self, to: &Name) -> Option<usize> {
        self.net.borrow().profile.datagram.filter(|_| !to.is_bare())
    }

    fn send_datagram(&mut self, to: &Name, head: &[u8], body: View) -> bool {
        let net = &mut *self.net.borrow_mut();
        let profile = net.profile;
        assert!(
            Some(head.len() + body.len()) <= profile.datagram,
            "a datagram is too long"
        );
        if net.is_full() {
            return false;
        }
        let Some(to) = net.locate(to) else {
            return true;
        };
        for _ in
            0..usize::from(!net.chance(profile.loss)) + usize::from(net.chance(profile.duplication))
        {
            let mut bytes = Vec::with_capacity(head.len() + body.len());
            bytes.extend_from_slice(head);
            body.append_to(&mut bytes);
            // A few are late enough to outlast a connection or a retransmission.
            let detour = if net.chance(profile.reordering) {
                net.jitter() << net.rng.u32(..14)
            } else {
                0
            };
            net.schedule(
                net.now + profile.latency + detour,
                Happening::Datagram {
                    from: self.node,
                    to,
                    bytes,
                },
            );
        }
        true
    }
}
