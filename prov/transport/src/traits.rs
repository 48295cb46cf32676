//! What a transport implements. No call blocks, and nothing is reported about a closed connection.

use std::sync::Arc;
use std::task::Poll;

use crate::event::{CmEvent, Event, Failure, ReplyData, RequestData, RequestId, RingWrite, Rings};
use crate::link::{ConnId, Link, Route};
use crate::name::Name;
use crate::resize::Resize;
use crate::rma::{Access, Extent, RemoteBuffer, RmaLimits, RmaOp};
use crate::span::{Span, View};
use crate::time::Instant;

/// Work that can sleep, such as pinning memory. A transport leaves it to its owner, who does it with
/// no lock held and then polls.
pub type Chore = Box<dyn FnOnce() + Send>;

/// Setting connections up and ending them.
///
/// # Safety
/// The [`Rings`] of a connection must stay valid until [`close`](Self::close).
pub unsafe trait Connect {
    /// The ways to `to`, best first.
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route>;
    fn connect(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        data: &RequestData,
    ) -> Result<(), Failure>;
    /// As `connect`, for a request that the peer will reject.
    fn probe(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        self.connect(conn, to, route, data)
    }
    /// The engine writes to an accepted connection only after the first ring update from the other
    /// end. On failure the transport turns the request away. `None` promises [`CmEvent::Ready`] or
    /// [`CmEvent::Failed`], before any ring update.
    fn accept(
        &mut self,
        conn: ConnId,
        request: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure>;
    fn reject(&mut self, request: RequestId, data: &ReplyData);
    /// When this returns, neither the rings nor the memory of reads and writes is touched again.
    fn close(&mut self, conn: ConnId);
    fn poll_cm(&mut self) -> Option<CmEvent>;

    /// How many queue pairs chores still have in hand for connections that have closed. `poll_cm` takes them back.
    fn orphans(&self) -> usize {
        0
    }

    /// Makes a connection to a host that has vanished report [`Event::Broken`].
    fn keep_alive(&mut self, _conn: ConnId, _peer: &Name) {}

    /// Makes an open connection on a [`MUTE`](crate::Capabilities::MUTE) route fail as soon as its peer's process ends.
    fn watch_peer(&mut self, _conn: ConnId, _peer: &Name) {}

    /// Whether an accepted connection comes from the address in `name`, and not through a forward.
    fn comes_from(&self, _conn: ConnId, _name: &Name) -> bool {
        true
    }
}

/// The data path of open connections.
///
/// # Safety
/// The bytes of an [`Event::Datagram`] must stay valid until the next [`poll`](Self::poll).
pub unsafe trait WriteRing {
    /// Rings the doorbell. Returns false if it must be tried again after a poll.
    fn write_ring(&mut self, conn: ConnId, write: RingWrite) -> bool;
    fn poll(&mut self, events: &mut Vec<Event>);
    /// Has the peer poll, even if its application does not. Returns false if there is no need, because
    /// the transport has seen the peer at work since the last call.
    fn wake(&mut self, conn: ConnId, peer: &Name) -> bool;
}

/// Zero-copy reads and writes.
pub trait Rma {
    /// Keeps memory within the transport's reach until it is dropped.
    type Registration;

    /// Begins to register `memory`, which may lie in an `extent`. `None` means that the data must be
    /// copied instead.
    ///
    /// # Safety
    /// The memory must outlive the registration.
    unsafe fn register(
        &mut self,
        link: Link,
        memory: Span,
        access: Access,
        extent: Option<&Arc<Extent>>,
    ) -> Option<Self::Registration>;

    /// How a peer reaches the memory, or `None` if registering has failed. Nothing else may be done
    /// with a registration until this has given the former.
    fn poll_registration(
        &mut self,
        registration: &mut Self::Registration,
    ) -> Poll<Option<RemoteBuffer>>;

    /// Follows the drop of a region's registration, and returns once no peer is still writing to it.
    fn await_writes(&mut self) {}

    /// `None` if the connection cannot reach the buffer.
    fn rma_limits(&self, conn: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits>;

    /// Returns false if it must be tried again after a poll. Without a registration the transport
    /// copies, and reads a write's source during the call.
    ///
    /// # Safety
    /// The local memory and its registration must stay valid until the [`Event::RmaDone`], or until
    /// the connection is closed.
    unsafe fn post_rma(
        &mut self,
        conn: ConnId,
        op: RmaOp,
        registration: Option<&Self::Registration>,
    ) -> bool;
}

/// What a datagram does to a peer that is not polling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    Quiet,
    Wakes,
}

/// Unreliable datagrams.
pub trait Datagrams {
    type Path: Copy;

    /// The path of datagrams to `to` by this route, if it has one, and their longest length, which is the same on all
    /// routes.
    fn datagram_path(&self, to: &Name, by: Route) -> Option<(Self::Path, usize)>;
    /// Paths and [routes](Connect::routes) may be kept until this changes.
    fn paths_version(&self) -> u32;
    /// Sends `head` and `body` as one datagram, which may be lost. Returns false if there was no room. The transport
    /// may hold a copy back, so the next call must be this again with the same path, or `post_datagrams`.
    fn send_datagram(
        &mut self,
        path: &Self::Path,
        head: &[u8],
        body: View,
        arrival: Arrival,
    ) -> bool;
    /// Rings one doorbell for the datagrams that are held back.
    fn post_datagrams(&mut self, path: &Self::Path);
}

/// All of an endpoint's transports, which pass each call to the one that its [`Link`] names.
pub trait Transports: Connect + WriteRing + Resize + Rma + Datagrams {
    fn now(&self) -> Instant;
}
