//! One endpoint's links, behind the engine's one interface.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use weft_os::{Interest, Poller};
use weft_rdm::hello::{Answer, Greeting};
use weft_rdm::link::*;
use weft_rdm::{Name, Span, Time, View};
use weft_shm::Shm;
use weft_tcp::Tcp;
use weft_verbs::Verbs;

use super::Traits;
use super::node::NodeSpec;
use super::process::Process;
use crate::address::Format;
use crate::error::{Result, unusable};

/// The ports that Linux hands out by default.
const EPHEMERAL: std::ops::Range<u16> = 32768..61000;

pub struct AllLinks {
    shm: Option<Shm>,
    verbs: Option<Verbs>,
    tcp: Option<Tcp>,
    /// This host has a working RDMA device, so a peer on tcp deserves a warning.
    has_rdma: bool,
}

pub enum Pin {
    Shm,
    Verbs(weft_verbs::Pin),
    Tcp(#[allow(dead_code)] weft_tcp::Pin),
}

/// Calls the same method on whichever link `$kind` names.
macro_rules! on {
    ($links:expr, $kind:expr, $link:ident => $call:expr, else $missing:expr) => {
        match ($kind, $links) {
            (
                Kind::Shm,
                AllLinks {
                    shm: Some($link), ..
                },
            ) => $call,
            (
                Kind::Verbs,
                AllLinks {
                    verbs: Some($link), ..
                },
            ) => $call,
            (
                Kind::Tcp,
                AllLinks {
                    tcp: Some($link), ..
                },
            ) => $call,
            _ => $missing,
        }
    };
}

impl AllLinks {
    /// Opens every link that is allowed and works, and returns the name under which they listen.
    pub fn open(
        traits: &Traits,
        process: &'static Process,
        spec: &NodeSpec,
    ) -> Result<(AllLinks, Name)> {
        let (settings, wanted) = (&traits.settings, spec.source.map(|name| name.place()));
        if let Err(cause) = &process.host
            && settings.allows(Kind::Verbs)
        {
            if !settings.allows(Kind::Shm) && !settings.allows(Kind::Tcp) {
                return Err(unusable(
                    libc::ENODEV,
                    &format!("cannot use verbs: {cause}"),
                ));
            } else if settings.links.is_some() || !weft_verbs::sysfs::ports().is_empty() {
                log::error!(
                    "not using RDMA, so other hosts are reached more slowly or not at all: {cause}"
                );
            }
        }
        let chosen = settings
            .interface()
            .map_err(|cause| unusable(libc::EINVAL, &cause))?
            .map(|interface| interface.ip);
        // A socket address has room for one IP address, which must then serve verbs too.
        let rail = process
            .host
            .as_ref()
            .ok()
            .filter(|_| traits.format != Format::Native)
            .map(|host| host.rails[0].interface.ip);
        let others = weft_os::interfaces()
            .into_iter()
            .map(|interface| interface.ip);
        let mut candidates = wanted
            .map(|place| place.ip())
            .into_iter()
            .chain(rail)
            .chain(chosen)
            .chain(others);
        let ip = candidates.find(|ip| !ip.is_unspecified() && traits.format.holds(*ip));

        let port = wanted.map_or(0, |place| place.port());
        // A free port of one link may be taken on another.
        for _ in 0..if port == 0 { 32 } else { 0 } {
            match AllLinks::listen(traits, process, spec, ip, 0) {
                Err(error) if error.kind() == ErrorKind::AddrInUse => {}
                other => return Ok(other?),
            }
        }
        Ok(AllLinks::listen(traits, process, spec, ip, port)?)
    }

    fn listen(
        traits: &Traits,
        process: &'static Process,
        spec: &NodeSpec,
        ip: Option<IpAddr>,
        port: u16,
    ) -> io::Result<(AllLinks, Name)> {
        let settings = &traits.settings;
        let mut name = Name::new(
            weft_os::random()?,
            ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            port,
        );
        let any_port = (EPHEMERAL.start + (name.id() % EPHEMERAL.len() as u64) as u16).into();
        if spec
            .source
            .is_some_and(|source| Some(source.place().ip()) == ip)
        {
            name.bind();
            name.port = if port == 0 { any_port } else { name.port };
        }
        name.host = weft_shm::host_id().into();
        let host = process
            .host
            .as_ref()
            .ok()
            .filter(|_| settings.allows(Kind::Verbs));
        let slots = process.budget.limit() + weft_rdm::RESERVE;
        let verbs = host
            .map(|host| Verbs::open(host, &mut name, slots, spec.traffic_class))
            .transpose()?;

        let mut tcp = None;
        if let Some(ip) = ip.filter(|_| settings.allows(Kind::Tcp)) {
            // A server that names only a service is reached at any of the host's addresses.
            let anywhere = spec
                .source
                .map(|name| name.place().ip())
                .filter(|ip| ip.is_unspecified() && port != 0 && settings.iface.is_empty());
            let place = SocketAddr::new(anywhere.unwrap_or(ip), name.port.get());
            tcp = Some(match Tcp::open(&mut name, place) {
                // iWARP takes its ports from TCP's.
                Err(error)
                    if error.kind() == ErrorKind::AddrInUse
                        && host.is_some_and(|host| host.is_iwarp()) =>
                {
                    Tcp::open(&mut name, SocketAddr::new(ip, 0))?
                }
                other => other?,
            });
        }
        if name.port == 0 {
            name.port = if tcp.is_some() {
                name.tcp_port
            } else {
                any_port
            };
        }
        let shm_allowed =
            settings.allows(Kind::Shm) && (spec.shared_memory || verbs.is_none() && tcp.is_none());
        let shm = shm_allowed
            .then(|| Shm::open(&mut name, settings.shm_dir.clone()))
            .transpose();
        let shm = shm.inspect_err(|error| {
            settings
                .shm_dir
                .iter()
                .filter(|_| error.kind() != ErrorKind::AddrInUse)
                .for_each(|folder| {
                    log::error!("cannot listen in FI_WEFT_SHM_DIR, {folder:?}: {error}")
                })
        })?;
        if shm.is_none() && verbs.is_none() && tcp.is_none() {
            log::error!("cannot use tcp: no interface is up");
            return Err(io::Error::from_raw_os_error(libc::ENETDOWN));
        }
        Ok((
            AllLinks {
                shm,
                has_rdma: verbs.is_some(),
                verbs,
                tcp,
            },
            name,
        ))
    }

    /// Has `poller` report `key` for control events, and for data once the links are armed.
    pub fn register(&self, poller: &Poller, key: u64) -> io::Result<()> {
        let tcp = self.tcp.as_ref().map(Tcp::descriptors);
        let verbs = self.verbs.iter().flat_map(Verbs::descriptors);
        let mut always = self
            .shm
            .iter()
            .map(Shm::descriptor)
            .chain(verbs)
            .chain(tcp.map(|[control, _]| control));
        always.try_for_each(|fd| poller.add(fd, key, Interest::IN | Interest::ET))?;
        tcp.map_or(Ok(()), |[_, data]| poller.add(data, key, Interest::ONESHOT))
    }

    /// Poll once more afterwards.
    pub fn arm(&mut self, poller: &Poller, key: u64) {
        self.shm.iter_mut().for_each(Shm::arm);
        self.verbs.iter_mut().for_each(Verbs::arm);
        if let Some(tcp) = self.tcp.as_ref().filter(|tcp| tcp.is_in_use()) {
            poller.change(tcp.descriptors()[1], key, Interest::IN | Interest::ONESHOT);
        }
    }
}

impl Links for AllLinks {
    type Pin = Pin;

    fn now(&self) -> Time {
        weft_os::now()
    }

    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        let verbs = self.verbs.iter().flat_map(|verbs| verbs.routes(to));
        self.shm
            .iter()
            .filter_map(|shm| shm.route(to))
            .chain(verbs)
            .chain(self.tcp.iter().filter_map(|tcp| tcp.route(to)))
    }

    fn dial(
        &mut self,
        conn: ConnId,
        to: &Name,
        route: Route,
        greeting: &Greeting,
    ) -> std::result::Result<(), Failure> {
        on!(self, route.kind, link => link.dial(conn, to, route, greeting), else Err(Failure::Absent))
    }

    fn accept(
        &mut self,
        conn: ConnId,
        request: Request,
        answer: &Answer,
    ) -> std::result::Result<Rings, Failure> {
        let rings = on!(&mut *self, request.route.kind, link => link.accept(conn, request, answer), else Err(Failure::Absent));
        rings.inspect(|_| self.warn_if_slow(request.route.kind))
    }

    fn reject(&mut self, request: Request, answer: &Answer) {
        on!(self, request.route.kind, link => link.reject(request, answer), else ())
    }

    fn close(&mut self, conn: ConnId, kind: Kind) {
        on!(self, kind, link => link.close(conn), else ())
    }

    fn control(&mut self) -> Option<Control> {
        Kind::CONNECTED.into_iter().find_map(|kind| {
            let control = on!(&mut *self, kind, link => link.control(), else None);
            control.inspect(|control| {
                if let Control::Accepted(..) = control {
                    self.warn_if_slow(kind)
                }
            })
        })
    }

    #[inline(always)]
    fn send(&mut self, conn: ConnId, kind: Kind, at: usize, len: usize, note: Note) -> bool {
        on!(self, kind, link => link.send(conn, at, len, note), else false)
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

    /// On shm the socket reports a dead peer by itself.
    fn check(&mut self, conn: ConnId, kind: Kind) {
        match (kind, &mut self.verbs, &mut self.tcp) {
            (Kind::Verbs, Some(verbs), _) => verbs.check(conn),
            (Kind::Tcp, _, Some(tcp)) => tcp.check(conn),
            _ => {}
        }
    }

    fn comes_from(&self, conn: ConnId, kind: Kind, name: &Name) -> bool {
        kind != Kind::Tcp
            || self
                .tcp
                .as_ref()
                .is_some_and(|tcp| tcp.comes_from(conn, name.place().ip()))
    }

    fn pin(
        &mut self,
        kind: Kind,
        memory: Span<'static>,
        purpose: Purpose,
    ) -> Option<(Pin, Window)> {
        match kind {
            Kind::Verbs => self
                .verbs
                .as_mut()?
                .pin(memory, purpose)
                .map(|(pin, window)| (Pin::Verbs(pin), window)),
            _ if matches!(purpose, Purpose::Lease { .. }) => None,
            Kind::Tcp if purpose == Purpose::Offer => self
                .tcp
                .as_mut()
                .map(|tcp| tcp.pin(memory))
                .map(|(pin, window)| (Pin::Tcp(pin), window)),
            _ => Some((Pin::Shm, Shm::window(memory))),
        }
    }

    #[inline(always)]
    fn reach(&self, conn: ConnId, kind: Kind, window: &Window) -> Option<Reach> {
        on!(self, kind, link => link.reach(conn, window), else None)
    }

    #[inline(always)]
    fn transfer(&mut self, conn: ConnId, kind: Kind, transfer: Transfer<Pin>) -> bool {
        let Transfer {
            peer,
            local,
            remaining,
            pin,
            remote,
            write,
            visible,
        } = transfer;
        let pin = if let Some(Pin::Verbs(pin)) = pin {
            Some(pin)
        } else {
            None
        };
        on!(self, kind, link => link.transfer(conn, Transfer { peer, local, remaining, pin, remote, write, visible }), else false)
    }

    fn datagram_limit(&self, to: &Name) -> Option<usize> {
        self.verbs.as_ref()?.datagram_limit(to)
    }

    fn send_datagram(&mut self, to: &Name, head: &[u8], body: View) -> bool {
        self.verbs
            .as_mut()
            .is_some_and(|verbs| verbs.send_datagram(to, head, body))
    }
}

impl AllLinks {
    fn warn_if_slow(&self, kind: Kind) {
        if kind == Kind::Tcp && self.has_rdma {
            log::error!(
                "using tcp for a peer that RDMA does not reach, which is much slower; run weft doctor on both hosts"
            );
        }
    }
}
