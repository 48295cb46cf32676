//! The ways between two endpoints, and what can be wrong with each.

use weft_rdm::link::{Kind, Route};

/// Has no window, counts against no cap and does not cross the network.
pub const SHM: Route = Route {
    kind: Kind::Shm,
    rail: 0,
};
/// Datagrams travel on the first.
pub const RAILS: [Route; 2] = [
    Route {
        kind: Kind::Verbs,
        rail: 0,
    },
    Route {
        kind: Kind::Verbs,
        rail: 1,
    },
];
pub const TCP: Route = Route {
    kind: Kind::Tcp,
    rail: 0,
};
/// In the order that the provider tries them.
pub const EVERY_ROUTE: [Route; 4] = [SHM, RAILS[0], RAILS[1], TCP];

/// The state of one route to one endpoint. Only a working route brings it requests and datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Working,
    /// A dial fails at once.
    Absent,
    /// It leads to a host where nobody listens.
    Refused,
    /// It leads to an endpoint of another job.
    Denied,
    /// Nothing passes in either direction. On shm only requests are lost.
    Silent,
}
