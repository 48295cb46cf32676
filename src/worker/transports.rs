//! One endpoint's transports, behind the engine's one interface. Each call goes to the one that its link names.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;

use arrayvec::ArrayVec;
use weft_os::{Interest, Poller};
use weft_settings::{Settings, Transport};
use weft_shm::Shm;
use weft_tcp::{Inquiry, Ports, Role, Tcp};
use weft_transport::*;
use weft_verbs::sysfs::PortStatus;
use weft_verbs::{Devices, Notify, Options, Rail, Verbs};

use crate::error::{self, unusable};
use crate::objects::address::Format;
use crate::objects::now;

/// The ports that Linux hands out by default.
const EPHEMERAL: std::ops::Range<u16> = 32768..61000;
/// How often a free port is sought. One that is free on one transport may be taken on another.
const PORT_TRIES: usize = 32;
/// One for each port in a name, one for shm and one for tcp.
const MAX_ROUTES: usize = MAX_PORTS + 2;

/// Checks that the folder, interface and devices that are named exist on this host.
/// Returns the RDMA ports that may be used.
pub fn check_settings(settings: &Settings) -> Result<Vec<PortStatus>, String> {
    settings.check_shm_dir()?;
    weft_tcp::interface(settings)?;
    weft_verbs::allowed_ports(settings)
}

/// Where and how an endpoint wants to listen.
pub struct Listen<'a> {
    pub settings: &'a Settings,
    /// The RDMA devices, or why there are none.
    pub devices: &'static Result<Devices, String>,
    /// The most capped connections that the process can have at once.
    pub slots: usize,
    pub source: Option<Name>,
    pub traffic_class: Option<u8>,
    pub shared_memory: bool,
    pub format: Format,
    /// If it is a shard of a scalable endpoint: its incarnation.
    pub shard_id: Option<u64>,
}

impl Listen<'_> {
    fn source_ip(&self) -> Option<IpAddr> {
        self.source.map(|name| name.place().ip())
    }

    /// Fails if verbs is all that is allowed and cannot be used, and otherwise says what is lost.
    fn check_devices(&self) -> error::Result {
        let allows = |transport| self.settings.allows(transport);
        if let Err(cause) = self.devices
            && allows(Transport::Verbs)
        {
            if !allows(Transport::Shm) && !allows(Transport::Tcp) {
                let cause = format!("cannot use verbs: {cause}");
                return Err(unusable(libc::ENODEV, &cause));
            }
            if self.settings.links.is_some() || !weft_verbs::sysfs::ports().is_empty() {
                log::error!(
                    "not using RDMA, so other hosts are reached more slowly or not at all: {cause}"
                );
            }
        }
        if let (Some(devices), Some(home)) = (self.usable_devices(), &self.settings.verbs.home)
            && self.home_rail(devices).device != *home
        {
            log::error!(
                "the domain {home} uses other devices, since it is not among the {} that this process has opened; see weft doctor",
                devices.rails().len()
            );
        }
        Ok(())
    }

    fn home_rail(&self, devices: &Devices) -> &'static Rail {
        let is_home = |rail: &&Rail| self.settings.verbs.home.as_ref() == Some(&rail.device);
        devices
            .rails()
            .iter()
            .find(is_home)
            .unwrap_or(&devices.rails()[0])
    }

    /// The address in the endpoint's name.
    fn main_ip(&self) -> error::Result<Option<IpAddr>> {
        let chosen =
            weft_tcp::interface(self.settings).map_err(|cause| unusable(libc::EINVAL, &cause))?;
        let chosen = chosen.map(|one| one.ip);
        // A socket address has room for one IP address, and a name for one of IPv6, which must then serve verbs too.
        let mut of_rails: Vec<IpAddr> = match self.usable_devices() {
            Some(devices) if self.format.is_socket() => {
                let own = devices.ips(self.home_rail(devices));
                let mut by_rdma_cm =
                    Vec::from_iter(devices.cm_interfaces().iter().map(|one| one.ip));
                by_rdma_cm.sort_by_key(|ip| !own.contains(ip));
                [by_rdma_cm, own].concat()
            }
            Some(devices)
                if self.settings.iface.is_empty() && chosen.is_some_and(|ip| ip.is_ipv6()) =>
            {
                devices.ips(self.home_rail(devices))
            }
            _ => Vec::new(),
        };
        of_rails.sort_by_key(|ip| self.settings.iface.is_empty() || Some(*ip) != chosen);
        let others = weft_os::interfaces().into_iter().map(|one| one.ip);
        let mut candidates = self
            .source_ip()
            .into_iter()
            .chain(of_rails)
            .chain(chosen)
            .chain(others);
        Ok(candidates.find(|ip| !ip.is_unspecified() && self.format.holds(*ip)))
    }

    fn usable_devices(&self) -> Option<&'static Devices> {
        let allowed = self.settings.allows(Transport::Verbs);
        self.devices.as_ref().ok().filter(|_| allowed)
    }

    /// `wanted` has the main address, and the port that the application asked for or 0.
    fn open_tcp(
        &self,
        name: &mut Name,
        wanted: SocketAddr,
        verbs: Option<&Verbs>,
    ) -> io::Result<Tcp> {
        let role = if self.settings.allows(Transport::Tcp) {
            Role::Link
        } else {
            Role::Witness
        };
        // A server that names only a service is reached at any of the host's addresses.
        let anywhere = self.source_ip().filter(|ip| {
            ip.is_unspecified() && wanted.port() != 0 && self.settings.iface.is_empty()
        });
        let place = SocketAddr::new(anywhere.unwrap_or(wanted.ip()), name.port.get());
        // iWARP takes its ports from TCP's, and a witness needs no particular one while rdma_cm has the service.
        let is_iwarp = self.usable_devices().is_some_and(Devices::is_iwarp);
        let may_move = is_iwarp || role == Role::Witness && verbs.is_some_and(Verbs::is_listening);
        let ports = Ports::new(self.settings);
        match Tcp::open(name, place, role, &ports) {
            Err(error) if error.kind() == ErrorKind::AddrInUse && may_move => {
                Tcp::open(name, SocketAddr::new(wanted.ip(), 0), role, &ports)
            }
            other => other,
        }
    }

    fn open_shm(&self, name: &mut Name) -> io::Result<Shm> {
        Shm::open(name, self.settings.shm_dir.clone()).inspect_err(|error| {
            if let Some(folder) = &self.settings.shm_dir
                && error.kind() != ErrorKind::AddrInUse
            {
                log::error!("cannot listen in FI_WEFT_SHM_DIR, {folder:?}: {error}");
            }
        })
    }

    /// `port` is the one that the application asked for, and `picked` one from the range of ports. Either may be 0.
    fn open_at(
        &self,
        ip: Option<IpAddr>,
        port: u16,
        picked: u16,
    ) -> io::Result<(AllTransports, Name)> {
        let main = ip.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let random = weft_os::random()?;
        let mut name = Name::new(self.shard_id.unwrap_or(random), main, port.max(picked));
        if self.shard_id.is_some() {
            name.mark_as_shard();
        }
        let any_port = (EPHEMERAL.start + (random % EPHEMERAL.len() as u64) as u16).into();
        if ip.is_some() && self.source_ip() == ip {
            name.bind();
            if name.port == 0 {
                name.port = any_port;
            }
        }
        name.host = weft_shm::host_id().into();
        name.tcp_port = 0.into();

        let mut all = AllTransports::default();
        if let Some(devices) = self.usable_devices() {
            let options = Options {
                slots: self.slots,
                traffic_class: self.traffic_class,
                is_server: self.format.is_socket() || port != 0,
                home: self.settings.verbs.home.clone(),
            };
            all.verbs = Some(Verbs::open(devices, &mut name, &options)?.into());
        }
        if ip.is_some() && (self.settings.allows(Transport::Tcp) || all.verbs.is_some()) {
            let wanted = SocketAddr::new(main, port);
            all.tcp = Some(
                self.open_tcp(&mut name, wanted, all.verbs.as_deref())?
                    .into(),
            );
        }
        if name.port == 0 {
            name.port = all.tcp.as_ref().map_or(any_port, |_| name.tcp_port);
        }
        let has_network = all.verbs.is_some() || all.tcp.is_some();
        if self.settings.allows(Transport::Shm) && (self.shared_memory || !has_network) {
            all.shm = Some(self.open_shm(&mut name)?.into());
        } else if !has_network {
            log::error!("cannot use tcp: no interface is up");
            return Err(io::Error::from_raw_os_error(libc::ENETDOWN));
        }
        Ok((all, name))
    }
}

#[derive(Default)]
pub struct AllTransports {
    shm: Option<Box<Shm>>,
    verbs: Option<Box<Verbs>>,
    tcp: Option<Box<Tcp>>,
}

pub enum Registration {
    Shm(<Shm as Rma>::Registration),
    Verbs(<Verbs as Rma>::Registration),
    Tcp(<Tcp as Rma>::Registration),
}

/// Evaluates `$call` with whichever transport `$link` names, or `$missing` if that is not open.
macro_rules! on {
    ($all:expr, $link:expr, $one:ident => $call:expr, else $missing:expr) => {
        match ($link, $all) {
            (
                Link::Shm,
                AllTransports {
                    shm: Some($one), ..
                },
            ) => $call,
            (
                Link::Verbs,
                AllTransports {
                    verbs: Some($one), ..
                },
            ) => $call,
            (
                Link::Tcp,
                AllTransports {
                    tcp: Some($one), ..
                },
            ) => $call,
            _ => $missing,
        }
    };
}

impl AllTransports {
    /// Opens every transport that is allowed and works, and returns the name under which they listen.
    pub fn open(listen: &Listen) -> error::Result<(AllTransports, Name)> {
        listen.check_devices()?;
        let ip = listen.main_ip()?;
        let port = listen.source.map_or(0, |name| name.place().port());
        let listens = listen.settings.allows(Transport::Tcp) || listen.usable_devices().is_some();
        if let (Some(ip), Some(_), 0, true) = (ip, &listen.settings.port_range, port, listens) {
            let open = |picked| listen.open_at(Some(ip), 0, picked);
            return Ok(Ports::new(listen.settings).take_unbound(ip, open)?);
        }
        for _ in 0..PORT_TRIES {
            match listen.open_at(ip, port, 0) {
                Err(error) if port == 0 && error.kind() == ErrorKind::AddrInUse => {}
                other => return Ok(other?),
            }
        }
        Ok(listen.open_at(ip, port, 0)?)
    }

    /// Has `poller` report `key` for connection set-up and wake-ups, and for data once the transports are armed.
    pub fn add_to(&self, poller: &Poller, key: u64) -> io::Result<()> {
        let shm = self.shm.iter().map(|shm| shm.descriptor());
        let verbs = self.verbs.iter().flat_map(|verbs| verbs.descriptors());
        let tcp = self.tcp.iter().map(|tcp| tcp.cm_descriptor());
        for fd in shm.chain(verbs).chain(tcp) {
            poller.add(fd, key, Interest::IN | Interest::ET)?;
        }
        if let Some(tcp) = &self.tcp {
            poller.add(tcp.data_descriptor(), key, Interest::ONESHOT)?;
        }
        Ok(())
    }

    /// Poll once more afterwards.
    pub fn arm(&mut self, poller: &Poller, key: u64) {
        if let Some(shm) = &mut self.shm {
            shm.arm();
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.arm(Notify::Any);
        }
        if let Some(tcp) = self.tcp.as_ref().filter(|tcp| tcp.is_in_use()) {
            poller.change(tcp.data_descriptor(), key, Interest::IN | Interest::ONESHOT);
        }
    }

    /// The application polls again. The other transports disarm themselves at their next signal. tcp's does not count
    /// as one if a poll has taken the record first, and so every record would wake the thread in vain.
    pub fn disarm(&self, poller: &Poller, key: u64) {
        if let Some(tcp) = self.tcp.as_ref().filter(|tcp| tcp.is_in_use()) {
            poller.change(tcp.data_descriptor(), key, Interest::ONESHOT);
        }
    }

    /// Lets the next wake-up from a peer signal the poller. Poll once more afterwards.
    pub fn listen_for_wake_ups(&mut self) {
        if let Some(verbs) = &mut self.verbs {
            verbs.arm(Notify::Solicited);
        }
    }

    /// Those of tcp go by UDP, which a firewall may drop, and EFA has none.
    pub fn may_lose_wake_ups(&self) -> bool {
        self.verbs
            .as_ref()
            .is_some_and(|verbs| !verbs.has_wake_ups())
            || self.tcp.as_ref().is_some_and(|tcp| tcp.is_in_use())
    }

    #[inline]
    pub fn has_chores(&self) -> bool {
        self.verbs.as_ref().is_some_and(|verbs| verbs.has_chores())
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        self.verbs
            .as_mut()
            .map_or(Vec::new(), |verbs| verbs.take_chores())
    }

    /// Whether a chore has left something for `poll_cm`.
    pub fn is_cm_due(&self) -> bool {
        self.verbs.as_ref().is_some_and(|verbs| verbs.is_cm_due())
    }

    /// Asks at their TCP ports after the peers that verbs has doubts about.
    fn inquire(&mut self) -> Option<CmEvent> {
        let verbs = self.verbs.as_mut()?;
        let mut doubts = std::iter::from_fn(|| verbs.take_doubt());
        doubts.find_map(|(conn, name)| self.tcp.as_mut()?.inquire(conn, &name, Inquiry::Once))
    }

    fn warn_if_slow(&self, conn: ConnId) {
        if conn.link() == Link::Tcp && self.verbs.is_some() {
            log::error!(
                "using tcp for a peer that RDMA does not reach, which is much slower; run weft doctor on both hosts"
            );
        }
    }
}

impl Transports for AllTransports {
    fn now(&self) -> Instant {
        now()
    }
}

// SAFETY: each transport keeps the promise for its own connections.
unsafe impl Connect for AllTransports {
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        let mut routes = ArrayVec::<Route, MAX_ROUTES>::new();
        if let Some(shm) = &self.shm {
            routes.extend(shm.routes(to));
        }
        if let Some(verbs) = &self.verbs {
            routes.extend(verbs.routes(to));
        }
        if let Some(tcp) = &self.tcp {
            routes.extend(tcp.routes(to));
        }
        routes.into_iter()
    }

    fn connect(
        &mut self,
        id: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        on!(self, id.link(), one => one.connect(id, to, by, data), else Err(Failure::Absent))
    }

    fn probe(
        &mut self,
        id: ConnId,
        to: &Name,
        by: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        on!(self, id.link(), one => one.probe(id, to, by, data), else Err(Failure::Absent))
    }

    fn accept(
        &mut self,
        id: ConnId,
        from: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        let rings = on!(&mut *self, id.link(), one => one.accept(id, from, data), else Err(Failure::Absent))?;
        self.warn_if_slow(id);
        Ok(rings)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        on!(self, request.route.link, one => one.reject(request, data), else ())
    }

    fn close(&mut self, id: ConnId) {
        if id.link() == Link::Verbs
            && let Some(tcp) = &mut self.tcp
        {
            // It may have an inquiry.
            tcp.close(id);
        }
        on!(self, id.link(), one => one.close(id), else ())
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        let poll = |link| on!(&mut *self, link, one => one.poll_cm(), else None);
        let event = Link::CONNECTED
            .into_iter()
            .find_map(poll)
            .or_else(|| self.inquire())?;
        if let CmEvent::Accepted(id, ..) = event {
            self.warn_if_slow(id);
        }
        Some(event)
    }

    fn orphans(&self) -> usize {
        self.verbs.as_ref().map_or(0, |verbs| verbs.orphans())
    }

    fn keep_alive(&mut self, id: ConnId, peer: &Name) {
        on!(self, id.link(), one => one.keep_alive(id, peer), else ())
    }

    fn watch_peer(&mut self, id: ConnId, peer: &Name) {
        // If the peer has ended already, the connection's first write finds out.
        if let Some(tcp) = &mut self.tcp {
            tcp.inquire(id, peer, Inquiry::Watch);
        }
    }

    fn comes_from(&self, id: ConnId, name: &Name) -> bool {
        on!(self, id.link(), one => one.comes_from(id, name), else false)
    }
}

// SAFETY: only verbs has datagrams, and it keeps the promise.
unsafe impl WriteRing for AllTransports {
    #[inline(always)]
    fn write_ring(&mut self, id: ConnId, write: RingWrite) -> bool {
        on!(self, id.link(), one => one.write_ring(id, write), else false)
    }

    #[inline(always)]
    fn poll(&mut self, events: &mut Vec<Event>) {
        if let Some(shm) = &mut self.shm {
            shm.poll(events);
        }
        if let Some(verbs) = &mut self.verbs {
            verbs.poll(events);
        }
        if let Some(tcp) = &mut self.tcp {
            tcp.poll(events);
        }
    }

    fn wake(&mut self, id: ConnId, peer: &Name) -> bool {
        on!(self, id.link(), one => one.wake(id, peer), else true)
    }
}

// SAFETY: each transport keeps the promise for its own connections.
unsafe impl Resize for AllTransports {
    fn reserve_ring(&mut self, id: ConnId, which: Direction) -> Poll<Option<RingPlace>> {
        on!(self, id.link(), one => one.reserve_ring(id, which), else Poll::Ready(None))
    }

    fn move_ring(&mut self, id: ConnId, which: Direction, to: RingPlace) -> Option<Loan> {
        on!(self, id.link(), one => one.move_ring(id, which, to), else None)
    }

    fn release_ring(&mut self, id: ConnId) {
        on!(self, id.link(), one => one.release_ring(id), else ())
    }

    fn pool(&self, id: ConnId) -> Pool {
        on!(self, id.link(), one => one.pool(id), else Pool::Full)
    }
}

impl Rma for AllTransports {
    type Registration = Registration;

    unsafe fn register(
        &mut self,
        link: Link,
        memory: Span,
        access: Access,
        extent: Option<&Arc<Extent>>,
    ) -> Option<Registration> {
        // SAFETY: the caller's promise.
        unsafe {
            match link {
                Link::Shm => self
                    .shm
                    .as_mut()?
                    .register(link, memory, access, extent)
                    .map(Registration::Shm),
                Link::Verbs => self
                    .verbs
                    .as_mut()?
                    .register(link, memory, access, extent)
                    .map(Registration::Verbs),
                Link::Tcp => self
                    .tcp
                    .as_mut()?
                    .register(link, memory, access, extent)
                    .map(Registration::Tcp),
                Link::Datagram | Link::Loop => None,
            }
        }
    }

    fn poll_registration(&mut self, registration: &mut Registration) -> Poll<Option<RemoteBuffer>> {
        let polled = match registration {
            Registration::Shm(own) => self.shm.as_mut().map(|shm| shm.poll_registration(own)),
            Registration::Verbs(own) => self
                .verbs
                .as_mut()
                .map(|verbs| verbs.poll_registration(own)),
            Registration::Tcp(own) => self.tcp.as_mut().map(|tcp| tcp.poll_registration(own)),
        };
        polled.unwrap_or(Poll::Ready(None))
    }

    fn await_writes(&mut self) {
        if let Some(shm) = &mut self.shm {
            shm.await_writes();
        }
    }

    #[inline(always)]
    fn rma_limits(&self, id: ConnId, remote: &RemoteBuffer) -> Option<RmaLimits> {
        on!(self, id.link(), one => one.rma_limits(id, remote), else None)
    }

    #[inline(always)]
    unsafe fn post_rma(&mut self, id: ConnId, op: RmaOp, local: Option<&Registration>) -> bool {
        // SAFETY: the caller's promise. A registration of another transport counts as none.
        unsafe {
            match (id.link(), local, &mut self.verbs) {
                (Link::Verbs, Some(Registration::Verbs(own)), Some(verbs)) => {
                    verbs.post_rma(id, op, Some(own))
                }
                (link, ..) => on!(self, link, one => one.post_rma(id, op, None), else false),
            }
        }
    }
}

impl Datagrams for AllTransports {
    type Path = <Verbs as Datagrams>::Path;

    fn datagram_path(&self, to: &Name, by: Route) -> Option<(Self::Path, usize)> {
        self.verbs.as_ref()?.datagram_path(to, by)
    }

    #[inline]
    fn paths_version(&self) -> u32 {
        self.verbs.as_deref().map_or(0, Verbs::paths_version)
    }

    fn send_datagram(
        &mut self,
        path: &Self::Path,
        head: &[u8],
        body: View,
        arrival: Arrival,
    ) -> bool {
        let verbs = self.verbs.as_mut();
        verbs.is_some_and(|verbs| verbs.send_datagram(path, head, body, arrival))
    }

    #[inline]
    fn post_datagrams(&mut self, path: &Self::Path) {
        if let Some(verbs) = &mut self.verbs {
            verbs.post_datagrams(path);
        }
    }
}
