//! What operations and the connection manager work with: the transports, and the owners below them.

use std::collections::VecDeque;

use weft_transport::{
    Buffers, Capabilities, DeviceBuffers, Host, Instant, Name, Route, Transports, View,
};

use crate::keys::PeerId;
use crate::matching::{Matcher, MultiId, Receive};
use crate::op::{Completion, CompletionSink, Error, FollowUp, RxQueue};
use crate::peers::{Addresses, Peers};
use crate::schedule::Schedule;
use crate::staging::Staging;
use crate::stats::Stats;
use crate::stream::{Outlet, Phase, Streams};
use crate::waits::{Expected, Waits};
use crate::ways::{Premises, Signatures, Way, Ways};
use crate::wire::datagram::signature;
use crate::wire::{Frame, FrameFlags, JobKey, Order};

/// Whom an endpoint admits, of those that have its job key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Admit {
    #[default]
    Anyone,
    /// It tells nobody its incarnation, so only a peer that was given its name can address it.
    HoldersOfName,
}

/// How an endpoint brings in a long message on a connection that has rkeys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rendezvous {
    #[default]
    Read,
    /// It invites the sender to write.
    Write,
}

bitflags::bitflags! {
    /// How an endpoint treats device memory. Any can stage it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct DeviceWays: u8 {
        /// Its peers' regions may well be in device memory.
        const EXPECTED = 1;
        /// NICs and other processes may reach its own.
        const PEER_TO_PEER = 2;
    }
}

pub struct Context<T: Transports> {
    pub transports: T,
    pub name: Name,
    /// If it is a shard of a scalable endpoint: the others, for which it answers probes.
    pub shards: Vec<Name>,
    pub key: JobKey,
    pub admission: Admit,
    pub rendezvous: Rendezvous,
    pub device_ways: DeviceWays,
    pub staging: Staging,
    /// The endpoint only delivers what it owes.
    pub closing: bool,
    pub rng: fastrand::Rng,
    pub stats: Stats,
    pub completions: VecDeque<Completion>,
    pub schedule: Schedule,
    pub waits: Waits,
    pub peers: Peers,
    pub ways: Ways<T::Path>,
    pub addresses: Addresses,
    pub streams: Streams,
    pub matcher: Matcher,
}

/// Offers a success to `sink`, and queues it if that would put it out of order or the sink declines.
#[inline(always)]
pub fn offer(
    completion: Completion,
    sink: &mut impl CompletionSink,
    queue: &mut VecDeque<Completion>,
    av_index: impl FnOnce() -> Option<u32>,
) -> FollowUp {
    if queue.is_empty() && sink.accept(&completion, av_index) {
        return FollowUp::None;
    }
    queue.push_back(completion);
    FollowUp::Needed
}

impl<T: Transports> Context<T> {
    pub fn now(&self) -> Instant {
        self.transports.now()
    }

    #[inline]
    pub fn complete(&mut self, completion: Completion, multi: Option<MultiId>) {
        self.matcher
            .complete(completion, multi, &mut self.completions);
    }

    /// Stores at most a frame's bytes at offset `at`, dropping what does not fit.
    #[inline(always)]
    pub fn store(&mut self, to: &Buffers, at: usize, from: View) -> Result<(), Error> {
        match to.device() {
            Some(device) => self.copy(device, at, Host::Source(from)),
            None => Ok(to.scatter(at, from)),
        }
    }

    /// Copies a few KiB to or from device memory, and waits for that.
    #[cold]
    pub fn copy(&mut self, device: &DeviceBuffers, at: usize, host: Host) -> Result<(), Error> {
        self.stats.events.device_staged_bytes += device.copy(at, host)? as u64;
        Ok(())
    }

    /// Whether a NIC on this route may be given device memory.
    pub fn reaches_devices(&self, route: Route) -> bool {
        route.has(Capabilities::RKEYS) && self.device_ways.contains(DeviceWays::PEER_TO_PEER)
    }

    /// The route of the peer's connection, or else of the next attempt.
    pub fn route_to(&self, peer: PeerId) -> Option<Route> {
        let route = self.streams.conn_of(peer).map(|conn| conn.route);
        route.or_else(|| self.next_route(peer))
    }

    /// Takes the first posted receive that matches a message.
    #[inline]
    pub fn take_posted(&mut self, queue: RxQueue, envelope: &Completion) -> Option<Receive> {
        self.matcher
            .take_posted(queue, envelope, &mut self.completions)
    }

    /// Sends a control frame, ahead of all operations.
    pub fn control(&mut self, peer: PeerId, frame: Frame) {
        self.control_with(peer, frame, FrameFlags::empty(), &[]);
    }

    pub fn control_with(&mut self, peer: PeerId, frame: Frame, flags: FrameFlags, payload: &[u8]) {
        self.streams.push_control(peer, frame, flags, payload);
        self.schedule.push(peer);
    }

    /// Sends a control frame that the peer must act on even if its application is not polling.
    pub fn request(&mut self, peer: PeerId, frame: Frame, flags: FrameFlags, payload: &[u8]) {
        self.control_with(peer, frame, flags | FrameFlags::ACK, payload);
        _ = self.expect(peer, Expected::Answer);
    }

    /// Has the peer acknowledge the stream so far.
    pub fn request_ack(&mut self, peer: PeerId) {
        self.request(peer, Frame::Nop {}, FrameFlags::empty(), &[]);
    }

    pub fn throttle(&mut self, peer: PeerId, Order(order): Order) {
        self.request(peer, Frame::Throttle { order }, FrameFlags::empty(), &[]);
    }

    /// Begins to wait for the peer to take in the stream so far.
    #[inline]
    pub fn expect(&mut self, peer: PeerId, expected: Expected) -> FollowUp {
        if let Some(mut carrier) = self.streams.carrier_of(peer) {
            carrier.set_awaited(true);
        }
        self.waits.expect(peer, expected)
    }

    /// Lets the peers send again that there is now room for.
    #[inline]
    pub fn lift_throttles(&mut self) {
        for (peer, order) in self.matcher.account.lift() {
            self.throttle(peer, order);
        }
    }

    /// Why the source of a receive can send nothing more.
    pub fn death_of(&self, source: PeerId) -> Option<Error> {
        self.peers.get(source)?.dead
    }

    pub fn is_self(&self, peer: PeerId) -> bool {
        self.peers[peer].name.id() == self.name.id()
    }

    #[inline]
    pub fn premises(&self, peer: PeerId) -> Premises {
        Premises::new(&self.peers[peer], self.transports.paths_version())
    }

    #[inline]
    pub fn kept_way(&self, peer: PeerId) -> Option<&Way<T::Path>> {
        self.ways.get(peer, self.premises(peer))
    }

    /// The route that the next attempt to connect will take.
    pub fn next_route(&self, id: PeerId) -> Option<Route> {
        let peer = &self.peers[id];
        match self.kept_way(id) {
            Some(way) if way.is_next => Some(way.route),
            _ => self.transports.routes(&peer.name).nth(peer.route.into()),
        }
    }

    /// Whether datagrams are the way to the peer while it has no connection.
    #[inline]
    pub fn has_datagrams(&self, id: PeerId) -> bool {
        let peer = &self.peers[id];
        !peer.unreachable_by_ud
            && peer.dead.is_none()
            && match self.kept_way(id) {
                Some(way) => way.is_next,
                None => self.find_way(id).is_some_and(|way| way.is_next),
            }
    }

    /// Has `ways` keep the way of the peer's datagrams, if there is one. Acknowledgements need one even where
    /// connections take another link.
    #[cold]
    pub fn keep_way(&mut self, peer: PeerId, premises: Premises) {
        if let Some(way) = self.find_way(peer) {
            self.ways.put(peer, premises, way);
        }
    }

    #[cold]
    fn find_way(&self, peer: PeerId) -> Option<Way<T::Path>> {
        let name = &self.peers[peer].name;
        let has_datagrams = |route: &Route| route.has(Capabilities::DATAGRAMS);
        let next = self.next_route(peer).filter(has_datagrams);
        let route = next.or_else(|| self.transports.routes(name).find(has_datagrams))?;
        let (path, max_len) = self.transports.datagram_path(name, route)?;
        Some(Way {
            route,
            is_next: next.is_some(),
            path,
            max_len,
            signatures: Signatures {
                ours: signature(&self.key, self.name.id(), name.id()),
                theirs: signature(&self.key, name.id(), self.name.id()),
            },
        })
    }

    /// Whether the next attempt to connect would take a route with that capability.
    pub fn next_route_has(&self, peer: PeerId, capability: Capabilities) -> bool {
        self.next_route(peer)
            .is_some_and(|route| route.has(capability))
    }

    /// `None` if the peer's frames must wait for a connection.
    #[inline(always)]
    pub fn outlet(&self, peer: PeerId) -> Option<Outlet> {
        match self.streams.conn_of(peer).map(|conn| (conn.id, conn.phase)) {
            Some((conn, Phase::Open(_))) => Some(Outlet::Ring(conn)),
            Some((_, Phase::Draining { .. })) => None,
            _ if self.is_self(peer) => Some(Outlet::Loopback),
            _ => self.has_datagrams(peer).then_some(Outlet::Datagrams),
        }
    }

    /// Whether the peer's end would have shown by now, or it has been in use in this keep-alive period.
    pub fn is_present(&self, id: PeerId) -> bool {
        let peer = &self.peers[id];
        let is_in_use =
            self.streams.usage().is_recent(&self.streams[id].usage) && peer.dead.is_none();
        let conn = self.streams.conn_of(id);
        let is_watched =
            conn.is_some_and(|conn| conn.carries() && !conn.route.has(Capabilities::MUTE));
        self.is_self(id) || !peer.leaving && (is_in_use || is_watched)
    }

    /// The peer is closing its endpoint.
    pub fn on_goodbye(&mut self, peer: PeerId) {
        self.peers.set_leaving(peer);
        if self.streams[peer].conn.is_none() {
            self.addresses.doubt(&self.peers, peer);
        }
    }

    pub fn is_connected(&self, peer: PeerId) -> bool {
        self.streams
            .conn_of(peer)
            .is_some_and(|conn| conn.is_open())
    }
}
