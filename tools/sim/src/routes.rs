//! The ways between two endpoints, and what can be wrong with each.

use weft_transport::{Capabilities, Link, Route};

/// Has no window, counts against no cap and does not cross the network.
pub const SHM: Route = Route {
    link: Link::Shm,
    rail: 0,
    capabilities: Capabilities::SHARED_RING.union(Capabilities::LONG_RMA),
};
/// Datagrams travel on the first.
pub const RAILS: [Route; 2] = [rail(0), rail(1)];
pub const TCP: Route = Route {
    link: Link::Tcp,
    rail: 0,
    capabilities: Capabilities::CAPPED
        .union(Capabilities::FORWARDED)
        .union(Capabilities::FALLBACK),
};
/// That of a device with only datagrams, which it does not keep in order. Only probes are answered.
pub const SRD: Route = Route {
    link: Link::Verbs,
    rail: 0,
    capabilities: Capabilities::CAPPED
        .union(Capabilities::DATAGRAMS)
        .union(Capabilities::CONNECTIONLESS)
        .union(Capabilities::LIGHT_PROBES)
        .union(Capabilities::UNORDERED),
};
/// In the order that the provider tries them.
pub const EVERY_ROUTE: [Route; 4] = [SHM, RAILS[0], RAILS[1], TCP];

const fn rail(rail: u8) -> Route {
    Route {
        link: Link::Verbs,
        rail,
        capabilities: Capabilities::CAPPED
            .union(Capabilities::RKEYS)
            .union(Capabilities::DATAGRAMS),
    }
}

/// The state of one route to one endpoint. Only a working route brings it requests and datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Working,
    /// Connecting fails at once.
    Absent,
    /// It leads to a host where nobody listens.
    Refused,
    /// It leads to an endpoint of another job.
    Denied,
    /// Each request ends with an error that says nothing about the peer.
    Congested,
    /// Nothing passes in either direction. On shm only requests are lost.
    Silent,
}
