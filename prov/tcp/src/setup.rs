//! Listening, dialling and accepting. The dialler sends its greeting; the answer is followed by a byte, 1 to accept.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use weft_os::{Fd, Interest, Poller};
use weft_rdm::hello::{ANSWER_LEN, Answer, Greeting, HELLO_LEN};
use weft_rdm::link::{ConnId, Control, Failure, Kind, Request, Rings, Route};
use weft_rdm::{Name, SECOND, Time};

use crate::Tcp;
use crate::stream::Stream;

const ROUTE: Route = Route {
    kind: Kind::Tcp,
    rail: 0,
};
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const LISTENER: u64 = u64::MAX;
/// How many sockets may be open with no greeting yet, and for how long.
const MAX_SILENT: usize = 128;
const GREETING_TIME: Time = 10 * SECOND;

pub struct Handshake {
    socket: Fd,
    since: Time,
    /// The connection that we are dialling, or `None` for a peer's request.
    conn: Option<ConnId>,
    unsent: Option<Greeting>,
    received: Vec<u8>,
}

impl Handshake {
    fn is_silent(&self) -> bool {
        self.conn.is_none() && self.received.len() < HELLO_LEN
    }

    /// Goes on as far as the socket allows, and returns whether the other end's part is here.
    fn advance(&mut self) -> io::Result<bool> {
        if let Some(greeting) = self.unsent {
            net::send(&self.socket, &greeting, SendFlags::NOSIGNAL)?;
            self.unsent = None;
        }
        let mut bytes = [0; ANSWER_LEN + 1];
        let missing = if self.conn.is_some() {
            ANSWER_LEN + 1
        } else {
            HELLO_LEN
        } - self.received.len();
        let (count, _) = net::recv(&self.socket, &mut bytes[..missing], RecvFlags::empty())?;
        self.received.extend(&bytes[..count]);
        if count == 0 {
            Err(ErrorKind::UnexpectedEof.into())
        } else {
            Ok(count == missing)
        }
    }
}

fn socket(ip: IpAddr) -> io::Result<Fd> {
    let family = if ip.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let socket = net::socket_with(family, SocketType::STREAM, FLAGS, None)?;
    // Accepted sockets inherit these. Keep-alives free the slot of an idle connection to a host that has vanished.
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(&socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepcnt(&socket, 4)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket.into())
}

fn failure_of(error: io::Error) -> Failure {
    match Errno::from_io_error(&error) {
        Some(Errno::CONNREFUSED) => Failure::Refused,
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) => Failure::Exhausted,
        Some(Errno::AFNOSUPPORT) => Failure::Absent,
        _ => Failure::Silent,
    }
}

impl Tcp {
    /// Listens at `place`, whose port may be 0, and adds itself to `name`.
    pub fn open(name: &mut Name, place: SocketAddr) -> io::Result<Tcp> {
        let (listener, control) = (socket(place.ip())?, Poller::new()?);
        net::bind(&listener, &place)?;
        net::listen(&listener, 4096)?;
        control.add(&listener, LISTENER, Interest::IN | Interest::ET)?;
        name.tcp_port = SocketAddr::try_from(net::getsockname(&listener)?)?
            .port()
            .into();
        name.add_link(Kind::Tcp);
        Ok(Tcp {
            streams: Vec::new(),
            open: 0,
            data: Poller::new()?,
            broken: Vec::new(),
            reviewed: 0,
            offers: Default::default(),
            keys: fastrand::Rng::with_seed(weft_os::random()?),
            control,
            listener,
            handshakes: Default::default(),
            ready: Default::default(),
            starved: false,
        })
    }

    /// Readable when `control` has something, and when `poll` has.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.control.as_fd(), self.data.as_fd()]
    }

    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.open > 0
    }

    pub fn route(&self, to: &Name) -> Option<Route> {
        to.has_link(Kind::Tcp).then_some(ROUTE)
    }

    fn begin(
        &mut self,
        socket: Fd,
        conn: Option<ConnId>,
        unsent: Option<Greeting>,
    ) -> io::Result<()> {
        self.control.add(
            &socket,
            self.handshakes.vacant_key() as u64,
            Interest::IN | Interest::OUT | Interest::ET,
        )?;
        self.handshakes.insert(Handshake {
            socket,
            since: weft_os::now(),
            conn,
            unsent,
            received: Vec::new(),
        });
        Ok(())
    }

    pub fn dial(
        &mut self,
        id: ConnId,
        to: &Name,
        _route: Route,
        greeting: &Greeting,
    ) -> Result<(), Failure> {
        let place = SocketAddr::new(to.place().ip(), to.tcp_port.get());
        let socket = socket(place.ip()).map_err(failure_of)?;
        match net::connect(&socket, &place) {
            Ok(()) | Err(Errno::INPROGRESS) => self
                .begin(socket, Some(id), Some(*greeting))
                .map_err(failure_of),
            Err(error) => Err(failure_of(error.into())),
        }
    }

    fn establish(&mut self, id: ConnId, socket: Fd) -> io::Result<Rings> {
        self.control.remove(&socket);
        self.data.add(&socket, id.into(), Interest::IN)?;
        let (stream, rings) = Stream::new(socket)?;
        self.streams
            .resize_with(self.streams.len().max(id as usize + 1), || None);
        self.streams[id as usize] = Some(stream);
        self.open += 1;
        Ok(rings)
    }

    /// A new socket always has room for the answer.
    fn answer(&mut self, request: Request, answer: &Answer, accept: bool) -> io::Result<Fd> {
        let socket = self.handshakes.remove(request.id as usize).socket;
        net::send(
            &socket,
            &[&answer[..], &[accept.into()]].concat(),
            SendFlags::NOSIGNAL,
        )?;
        Ok(socket)
    }

    pub fn accept(
        &mut self,
        id: ConnId,
        request: Request,
        answer: &Answer,
    ) -> Result<Rings, Failure> {
        self.answer(request, answer, true)
            .and_then(|socket| self.establish(id, socket))
            .map_err(failure_of)
    }

    pub fn reject(&mut self, request: Request, answer: &Answer) {
        _ = self.answer(request, answer, false);
    }

    pub fn close(&mut self, id: ConnId) {
        self.handshakes
            .retain(|_, handshake| handshake.conn != Some(id));
        if let Some(stream) = self.streams.get_mut(id as usize).and_then(Option::take) {
            self.data.remove(&stream.socket);
            self.open -= 1;
            self.broken.retain(|other| *other != id);
        }
    }

    pub fn control(&mut self) -> Option<Control> {
        self.ready
            .extend(std::mem::take(&mut self.starved).then_some(LISTENER));
        loop {
            if self.ready.is_empty() {
                self.ready.extend(self.control.ready::<32>(0));
            }
            let Some(key) = self.ready.pop_front() else {
                let now = weft_os::now();
                self.review(now);
                self.handshakes.retain(|_, handshake| {
                    !handshake.is_silent() || now - handshake.since < GREETING_TIME
                });
                return None;
            };
            let control = if key == LISTENER {
                self.on_listener()
            } else {
                self.on_handshake(key as usize)
            };
            if control.is_some() {
                return control;
            }
        }
    }

    /// Takes one socket, and comes back for more after the others have had their turn.
    fn on_listener(&mut self) -> Option<Control> {
        let socket = net::accept_with(&self.listener, FLAGS)
            .inspect_err(|error| self.starved = *error != Errno::AGAIN)
            .ok()?
            .into();
        let silent = self
            .handshakes
            .iter()
            .filter(|(_, handshake)| handshake.is_silent());
        if silent.clone().count() >= MAX_SILENT {
            let oldest = silent.min_by_key(|(_, handshake)| handshake.since)?.0;
            self.handshakes.remove(oldest);
        }
        self.ready
            .extend([self.handshakes.vacant_key() as u64, LISTENER]);
        self.begin(socket, None, None).ok().and(None)
    }

    fn on_handshake(&mut self, index: usize) -> Option<Control> {
        let handshake = self
            .handshakes
            .get_mut(index)
            .filter(|handshake| handshake.conn.is_some() || handshake.is_silent())?;
        match (handshake.advance(), handshake.conn) {
            (Ok(false), _) => None,
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => None,
            (Err(error), conn) => self
                .handshakes
                .try_remove(index)
                .and(conn)
                .map(|id| Control::Failed(id, failure_of(error))),
            (Ok(true), None) => Some(Control::Request(
                Request {
                    route: ROUTE,
                    id: index as u32,
                },
                *handshake.received.first_chunk()?,
            )),
            (Ok(true), Some(id)) => {
                let Handshake {
                    socket, received, ..
                } = self.handshakes.remove(index);
                let answer = *received.first_chunk()?;
                if received[ANSWER_LEN] != 1 {
                    return Some(Control::Rejected(id, answer));
                }
                Some(self.establish(id, socket).map_or_else(
                    |error| Control::Failed(id, failure_of(error)),
                    |rings| Control::Accepted(id, answer, rings),
                ))
            }
        }
    }
}
