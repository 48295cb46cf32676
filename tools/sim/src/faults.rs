//! What can be done to a world's endpoints and to its network.

use std::time::Duration;

use weft_rdm::Config;
use weft_transport::Route;

use crate::connection::{PASSIVE, Packet, Phase};
use crate::net::Happening;
use crate::profile::Profile;
use crate::routes::Condition;
use crate::world::World;

impl World {
    /// Changes how the network misbehaves. The routes and the rings' shape must stay as they are.
    pub fn adjust(&mut self, change: impl FnOnce(&mut Profile)) {
        change(&mut self.net.borrow_mut().profile);
    }

    /// Stops or continues an endpoint. Its device goes on receiving.
    pub fn set_stopped(&mut self, endpoint: usize, stopped: bool) {
        self.endpoints[endpoint].stopped = stopped;
        self.schedule_run(endpoint, Duration::ZERO);
    }

    /// Has an endpoint's application stop polling, or start again. Meanwhile the endpoint runs only for handshakes,
    /// wake-ups and the engine's timers: it has no alarm, and is never armed.
    pub fn set_computing(&mut self, endpoint: usize, computing: bool) {
        self.endpoints[endpoint].computing = computing;
        self.schedule_run(endpoint, Duration::ZERO);
    }

    /// Cuts an endpoint's host off from the network, or joins it again.
    pub fn set_isolated(&mut self, endpoint: usize, isolated: bool) {
        self.net.borrow_mut().devices[endpoint].isolated = isolated;
    }

    pub fn condition(&self, endpoint: usize, route: Route) -> Condition {
        self.net.borrow().devices[endpoint].condition(route)
    }

    /// Changes one route to an endpoint. Connections on a silent route break when they are next used.
    pub fn set_route(&mut self, endpoint: usize, route: Route, condition: Condition) {
        let conditions = &mut self.net.borrow_mut().devices[endpoint].conditions;
        conditions.retain(|(of, _)| *of != route);
        conditions.push((route, condition));
    }

    /// Ends an endpoint with no goodbye. Its host closes its connections and refuses further ones.
    pub fn kill(&mut self, endpoint: usize) {
        if self.endpoints[endpoint].engine.take().is_none() {
            return;
        }
        let net = &mut *self.net.borrow_mut();
        net.devices[endpoint].dead = true;
        net.devices[endpoint].cm_events.clear();
        let unanswered = net.conns.iter().filter(|(_, conn)| {
            let end = &conn.ends[PASSIVE];
            end.endpoint == endpoint && end.phase == Phase::Waiting
        });
        let ends = unanswered.map(|(slot, conn)| conn.end_id(slot, PASSIVE));
        for end in ends.collect::<Vec<_>>() {
            net.close_end(end, Packet::Refuse);
        }
    }

    /// Kills an endpoint, and starts another at its address.
    pub fn restart(&mut self, endpoint: usize, adjust: impl FnOnce(&mut Config)) -> usize {
        self.kill(endpoint);
        let process = self.net.borrow().devices[endpoint].process;
        self.start(self.name(endpoint).place().ip(), process, adjust)
    }

    /// Breaks every connection of an endpoint, open or not.
    pub fn break_connections(&mut self, endpoint: usize) {
        self.break_where(endpoint, |_| true);
    }

    /// The same on one route.
    pub fn cut_route(&mut self, endpoint: usize, route: Route) {
        self.break_where(endpoint, |of| of == route);
    }

    fn break_where(&mut self, endpoint: usize, wanted: impl Fn(Route) -> bool) {
        let net = &mut *self.net.borrow_mut();
        for end in net.devices[endpoint].conns.clone().into_iter().flatten() {
            if wanted(net.conns[end.slot()].route) {
                net.break_conn(end.slot());
            }
        }
    }

    /// Hands an endpoint a datagram of any bytes.
    pub fn inject_datagram(&mut self, to: usize, bytes: Vec<u8>) {
        let datagram = Happening::Datagram {
            arrival: weft_transport::Arrival::Wakes,
            from: to,
            to,
            bytes,
        };
        self.net
            .borrow_mut()
            .timeline
            .schedule_in(Duration::ZERO, datagram);
    }
}
