//! What each packet does when it arrives. Each function returns the endpoint that now has something to do.

use std::time::Duration;

use weft_transport::{
    Arrival, CmEvent, Event, Failure, REPOST, RemoteAccess, RequestId, posted_receives,
};

use crate::connection::{End, EndId, PASSIVE, Packet, Phase, Transfer};
use crate::net::{Happening, Net};
use crate::routes::{Condition, RAILS};

/// How long a device repeats a handshake that is being lost before it gives up.
const HANDSHAKE_TIME: Duration = Duration::from_secs(3);

impl Net {
    pub fn deliver_datagram(
        &mut self,
        from: usize,
        to: usize,
        bytes: Vec<u8>,
        arrival: Arrival,
    ) -> Option<usize> {
        let has_left = !self.devices[from].is_cut_off(RAILS[0]);
        let device = &mut self.devices[to];
        let listens =
            !device.dead && !device.isolated && device.condition(RAILS[0]) == Condition::Working;
        if !has_left || !listens || device.datagrams.len() >= self.profile.datagram_queue {
            return None;
        }
        device.datagrams.push(bytes);
        device.is_interrupted |= arrival == Arrival::Wakes;
        Some(to)
    }

    pub fn deliver(&mut self, to: EndId, packet: Packet) -> Option<usize> {
        let conn = self
            .conns
            .get(to.slot())
            .filter(|conn| conn.serial == to.serial)?;
        let End {
            endpoint,
            conn: id,
            phase,
            ..
        } = conn.ends[to.side()];
        let route = conn.route;
        let is_reachable = conn
            .ends
            .iter()
            .all(|end| !self.devices[end.endpoint].is_cut_off(route));
        let event = match packet {
            Packet::Request(_) if phase == Phase::Closed => return None,
            Packet::Request(data) => {
                let refusal = match self.devices[endpoint].condition(route) {
                    _ if !is_reachable => Some(Packet::Silence),
                    Condition::Absent | Condition::Silent => Some(Packet::Silence),
                    Condition::Denied => Some(Packet::Deny),
                    Condition::Congested => Some(Packet::Mishap),
                    Condition::Refused => Some(Packet::Refuse),
                    Condition::Working => self.devices[endpoint].dead.then_some(Packet::Refuse),
                };
                if let Some(refusal) = refusal {
                    self.close_end(to, refusal);
                    return None;
                }
                CmEvent::Request(
                    RequestId {
                        route,
                        id: to.slot() as u32,
                    },
                    data,
                )
            }
            Packet::KeepAlive
            | Packet::Wake
            | Packet::RingWrite { .. }
            | Packet::Rma(_)
            | Packet::RmaDone(_) => {
                if !is_reachable || phase == Phase::Closed {
                    self.break_conn(to.slot());
                } else if !conn.cut {
                    return self.deliver_data(to, packet);
                }
                return None;
            }
            _ if phase == Phase::Closed || phase == Phase::Waiting && to.side() == PASSIVE => {
                return None;
            }
            Packet::Break if phase == Phase::Up => {
                self.devices[endpoint].events.push(Event::Broken(id?));
                self.devices[endpoint].is_interrupted = true;
                return Some(endpoint);
            }
            Packet::Break => CmEvent::Failed(id?, Failure::Silent),
            _ if !is_reachable || conn.broken || matches!(packet, Packet::Silence) => {
                if phase == Phase::Waiting {
                    self.timeline
                        .schedule_in(HANDSHAKE_TIME, Happening::Packet(to, Packet::Break));
                }
                return None;
            }
            Packet::Accept(data) => {
                let rings = conn.rings(to.side(), &self.profile);
                self.end(to).phase = Phase::Up;
                CmEvent::Accepted(id?, *data, rings)
            }
            Packet::Reject(data) => CmEvent::Rejected(id?, *data),
            Packet::Refuse | Packet::Silence => CmEvent::Failed(id?, Failure::Refused),
            Packet::Deny => CmEvent::Failed(id?, Failure::Denied),
            Packet::Mishap => CmEvent::Failed(id?, Failure::Passing),
            Packet::Close => CmEvent::Closed(id?),
        };
        self.devices[endpoint].cm_events.push_back(event);
        Some(endpoint)
    }

    fn deliver_data(&mut self, to: EndId, packet: Packet) -> Option<usize> {
        let conn = &mut self.conns[to.slot()];
        let rings = conn.rings(to.side(), &self.profile);
        let end = &mut conn.ends[to.side()];
        let event = match packet {
            Packet::RingWrite { at, bytes, update } => {
                // SAFETY: the connection is borrowed here, and its memory with it.
                unsafe { rings.rx.span() }.skip(at).fill(bytes[..].into());
                end.updates += 1;
                if rings.window != 0 {
                    // A batch may be waiting to be posted again, and one is set aside for a wake-up.
                    let posted = posted_receives(rings.window.into()) - REPOST - 1;
                    assert!(
                        end.updates <= posted,
                        "a ring update found no receive posted"
                    );
                    self.peak_receives = self.peak_receives.max(end.updates);
                }
                Event::RingUpdate(end.conn?, update)
            }
            Packet::Wake => {
                let device = &mut self.devices[end.endpoint];
                device.wake_ups.push(to);
                device.is_interrupted = true;
                return Some(end.endpoint);
            }
            Packet::Rma(transfer) => {
                self.serve_rma(to, transfer);
                return None;
            }
            Packet::RmaDone(transfer) => {
                assert!(
                    transfer
                        .registration
                        .is_none_or(|key| self.registrations.contains(key)),
                    "a transfer outlived its registration"
                );
                if transfer.access == RemoteAccess::READ {
                    transfer.local.fill(transfer.bytes[..].into());
                }
                end.rma_in_flight -= 1;
                Event::RmaDone(end.conn?)
            }
            _ => return None,
        };
        self.devices[end.endpoint].events.push(event);
        Some(end.endpoint)
    }

    /// The target's device does this alone.
    fn serve_rma(&mut self, to: EndId, mut transfer: Box<Transfer>) {
        if self.end(to.other()).phase == Phase::Closed {
            self.conns[to.slot()].cut = true;
            return;
        }
        let Transfer {
            remote,
            access,
            local,
            ..
        } = *transfer;
        assert!(
            !self.registrations.is_ended_rendezvous(remote),
            "a read of a buffer that its owner has back"
        );
        let owner = self.end(to).endpoint;
        let Some(memory) = self.registrations.find(owner, remote, local.len(), access) else {
            return self.break_conn(to.slot());
        };
        if access == RemoteAccess::WRITE {
            memory.fill(transfer.bytes[..].into());
        } else {
            transfer.bytes = memory.view().to_vec();
        }
        self.post(to.other(), Packet::RmaDone(transfer));
    }
}
