//! What the transport is made of, and what its owner asks of it besides the traits.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use weft_os::{Interest, Poller, Timer};
use weft_transport::*;

use crate::cm::{DatagramCm, RdmaCm, Setup};
use crate::connections::Connections;
use crate::cq::{CompletionQueue, Notify};
use crate::deferred::Deferred;
use crate::devices::Devices;
use crate::paths::Paths;
use crate::pin::Pinner;
use crate::qp;
use crate::ud::Ud;

/// The poller's keys. That of a rail's events is the rail's number.
pub(super) const OTHER: u64 = u64::MAX;

pub struct Options {
    /// The completion queues have room for this many connections.
    pub slots: usize,
    pub traffic_class: Option<u8>,
    /// Peers may know the endpoint only by a socket address.
    pub is_server: bool,
    /// The device to prefer. The endpoint then stripes nothing.
    pub home: Option<String>,
}

pub struct Verbs {
    pub(super) setup: Setup,
    /// One for each rail, or none where connections go through rdma_cm.
    pub(super) uds: Vec<Ud>,
    pub(super) deferred: Vec<Deferred>,
    pub(super) datagram_cm: DatagramCm,
    /// Opened when it is first needed.
    pub(super) rdma_cm: Option<RdmaCm>,
    /// It has the timer, the rails' events and those of rdma_cm.
    pub(super) poller: Poller,
    pub(super) timer: Timer,
    pub(super) alarm: Instant,
    /// As in its name.
    pub(super) datagram_mtu: u8,
    pub(super) pinner: Pinner,
}

impl Verbs {
    /// Adds itself to `name`. If it listens with rdma_cm, that is at `name`'s port, or at a free one if that is 0.
    pub fn open(
        devices: &'static Devices,
        name: &mut Name,
        options: &Options,
    ) -> io::Result<Verbs> {
        let (poller, timer) = (Poller::new()?, Timer::new()?);
        poller.add(&timer, OTHER, Interest::IN | Interest::ET)?;
        let mut paths = Paths::new(name.place().ip(), options.home.clone(), devices.settings());
        let (mut cqs, mut uds) = (Vec::new(), Vec::new());
        for rail in devices.rails() {
            for fd in rail.descriptors() {
                poller.add(fd, rail.id.0.into(), Interest::IN | Interest::ET)?;
            }
            let entries = qp::cq_entries(if devices.has_connections() {
                options.slots
            } else {
                0
            });
            let cq = Arc::new(CompletionQueue::new(devices.registrar(), rail, entries)?);
            let addresses = devices.state(rail).addresses();
            if !devices.uses_rdma_cm() {
                let pool = devices
                    .share_pool(rail, options.slots)
                    .ok_or(rustix::io::Errno::NOMEM)?;
                uds.push(Ud::open(
                    devices.registrar(),
                    &cq,
                    pool,
                    addresses.pkey_index,
                )?);
            }
            let class = options.traffic_class.or(devices.settings().traffic_class);
            paths.add_rail(rail, addresses, uds.last().map_or(0, Ud::number), class);
            cqs.push(cq);
        }
        let mtus = devices
            .rails()
            .iter()
            .map(|rail| rail.port_attr.active_mtu as u8);
        let mut verbs = Verbs {
            setup: Setup {
                conns: Connections::new(
                    &devices.spares,
                    devices.large_rings(options.slots),
                    devices.settings().fault_interval,
                ),
                cqs,
                devices,
                paths,
                chores: Vec::new(),
                events: Default::default(),
                doubts: Vec::new(),
                generation: 0,
            },
            uds,
            deferred: Vec::new(),
            datagram_cm: DatagramCm::default(),
            rdma_cm: None,
            poller,
            timer,
            alarm: Instant::NEVER,
            datagram_mtu: mtus.min().filter(|_| devices.has_datagrams()).unwrap_or(0),
            pinner: Pinner::new(devices),
        };
        if devices.uses_rdma_cm() || options.is_server && !devices.cm_interfaces().is_empty() {
            let rdma_cm = verbs.rdma_cm.insert(RdmaCm::new(&verbs.poller, OTHER)?);
            rdma_cm.listen(&verbs.setup, name)?;
        }
        verbs.setup.paths.add_to(name);
        if name.ports().next().is_none() {
            log::error!(
                "a name has no room for the IPv6 address {} and an RDMA port's; name an IPv4 address or the port's own in FI_WEFT_IFACE",
                name.place().ip()
            );
        }
        name.set_datagram_mtu(verbs.datagram_mtu);
        name.add_link(Link::Verbs);
        Ok(verbs)
    }

    /// Whether it holds its name's port through rdma_cm.
    pub fn is_listening(&self) -> bool {
        self.rdma_cm.as_ref().is_some_and(RdmaCm::is_listening)
    }

    /// Readable when `poll_cm` has something, and after `arm` when `poll` has.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let cqs = self.setup.cqs.iter().map(|cq| cq.descriptor());
        cqs.chain([self.poller.as_fd()])
    }

    /// Makes the next such completion signal the descriptors. Poll once more afterwards.
    pub fn arm(&mut self, notify: Notify) {
        for cq in &self.setup.cqs {
            cq.arm(notify);
        }
    }

    /// Whether a peer can wake this end while it is armed only for that.
    pub fn has_wake_ups(&self) -> bool {
        self.setup
            .devices
            .rails()
            .iter()
            .all(|rail| rail.has_solicited_events())
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        !self.setup.chores.is_empty()
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        std::mem::take(&mut self.setup.chores)
    }

    /// Whether `poll_cm` has something of which no descriptor tells. Ask after chores.
    pub fn is_cm_due(&self) -> bool {
        self.datagram_cm.is_due()
            || !self.setup.events.is_empty()
            || self.rdma_cm.as_ref().is_some_and(RdmaCm::is_due)
    }

    /// After `poll_cm`: a connection that cannot tell a peer's end from its silence. The owner should find out.
    pub fn take_doubt(&mut self) -> Option<(ConnId, Name)> {
        self.setup.doubts.pop()
    }
}
