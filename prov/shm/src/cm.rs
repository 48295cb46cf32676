//! Listening, connecting and accepting.
//!
//! A request has the engine's data and the connection parameters, with the rings and the sender's doorbell as
//! files. A reply has parameters and a doorbell if it accepts. After that the socket carries only wake-ups.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use slab::Slab;
use weft_os::{Fd, Interest, Poller};
use weft_transport::*;
use zerocopy::{FromBytes, IntoBytes};

use crate::conn::{ConnParams, Connections};
use crate::layout::{Pair, Shared, Side};
use crate::signal::Slot;
use crate::socket::{self, Listener};

const ROUTE: Route = Route {
    link: Link::Shm,
    rail: 0,
    capabilities: Capabilities::SHARED_RING.union(Capabilities::LONG_RMA),
};
/// How many sockets may be open with no request yet, and for how long.
const MAX_INCOMING: usize = 256;
const REQUEST_TIME: Duration = Duration::from_secs(10);

/// A socket in the poller.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Listener(u32),
    Incoming(u32),
    Conn(Slot),
}

impl Source {
    fn key(self) -> u64 {
        match self {
            Source::Listener(index) => index.into(),
            Source::Incoming(index) => 1 << 32 | u64::from(index),
            Source::Conn(slot) => 2 << 32 | u64::from(slot.0),
        }
    }

    fn of(key: u64) -> Source {
        match key >> 32 {
            0 => Source::Listener(key as u32),
            1 => Source::Incoming(key as u32),
            _ => Source::Conn(Slot(key as u32)),
        }
    }
}

/// An accepted socket that has had no reply. Its parameters and files come with the request.
struct Incoming {
    socket: Fd,
    since: Instant,
    params: ConnParams,
    files: Vec<OwnedFd>,
}

/// One endpoint's shm transport.
pub struct Shm {
    pub(crate) conns: Connections,
    poller: Poller,
    listeners: [Listener; 2],
    incoming: Slab<Incoming>,
    ready: VecDeque<Source>,
    /// An accept failed, so a listener may have more to give with no new event.
    starved: bool,
    folder: Option<PathBuf>,
    host: u32,
}

/// Every user can list a host's sockets, so the incarnation is only the key of a hash.
fn by_incarnation(name: &Name) -> String {
    let hash = siphasher::sip::SipHasher24::new_with_keys(name.id(), 0).hash(b"shm");
    format!("weft-{hash:016x}")
}

/// For an endpoint that listens at all of the host's addresses.
fn by_port(name: &Name) -> String {
    format!("weft-port-{}", name.port)
}

fn by_place(name: &Name) -> String {
    format!("weft-{}", name.target())
}

fn failure_of(error: io::Error) -> Failure {
    use libc::{EMFILE, ENFILE, ENOMEM, ETOOMANYREFS};
    match (error.kind(), error.raw_os_error()) {
        (ErrorKind::ConnectionRefused | ErrorKind::NotFound, _) => Failure::Refused,
        (ErrorKind::PermissionDenied, _) => Failure::Absent,
        (_, Some(EMFILE | ENFILE | ENOMEM | ETOOMANYREFS)) => Failure::Exhausted,
        _ => Failure::Silent,
    }
}

impl Shm {
    /// Listens for `name` and for its place, and adds itself to `name`.
    pub fn open(name: &mut Name, folder: Option<PathBuf>) -> io::Result<Shm> {
        let poller = Poller::new()?;
        let by_address = if name.is_bound() { by_place } else { by_port };
        let listeners = [
            Listener::new(folder.as_deref(), &by_incarnation(name))?,
            Listener::new(folder.as_deref(), &by_address(name))?,
        ];
        for (index, listener) in (0..).zip(&listeners) {
            let key = Source::Listener(index).key();
            poller.add(listener, key, Interest::IN | Interest::ET)?;
        }
        name.add_link(Link::Shm);
        Ok(Shm {
            conns: Connections::new()?,
            poller,
            listeners,
            incoming: Slab::new(),
            ready: VecDeque::new(),
            starved: false,
            folder,
            host: name.host.get(),
        })
    }

    /// Makes the next ring update signal the descriptor. Poll once more afterwards.
    pub fn arm(&mut self) {
        self.conns.arm();
    }

    /// Readable when `poll_cm` has something, when a peer wakes us, and after `arm` when `poll` has something.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    /// Has the poller report `socket` as that of the next connection to be inserted.
    fn watch(&self, socket: &Fd) -> io::Result<Slot> {
        let slot = self.conns.vacant_slot().ok_or(Errno::NOMEM)?;
        let key = Source::Conn(slot).key();
        self.poller.add(socket, key, Interest::IN)?;
        Ok(slot)
    }

    fn open_socket(&self, to: &Name) -> Result<Fd, Failure> {
        let connect =
            |name: String| socket::connect(self.folder.as_deref(), &name).map_err(failure_of);
        if !to.is_unresolved() {
            return connect(by_incarnation(to));
        }
        match connect(by_place(to)) {
            Err(Failure::Refused) => connect(by_port(to)),
            other => other,
        }
    }

    fn on_listener(&mut self, index: u32) {
        self.incoming
            .retain(|_, incoming| incoming.since.elapsed() < REQUEST_TIME);
        let error = loop {
            match self.listeners[index as usize].accept() {
                Ok(socket) => self.admit(socket),
                Err(error) => break error,
            }
        };
        self.starved |= error.kind() != ErrorKind::WouldBlock;
    }

    fn admit(&mut self, socket: Fd) {
        if weft_os::own_users_pid(&socket).is_none() {
            return log::warn!("turned away a peer on shm: it belongs to another user");
        }
        if self.incoming.len() >= MAX_INCOMING
            && let Some((oldest, _)) = self.incoming.iter().min_by_key(|(_, other)| other.since)
        {
            // It connects again, if it is honest.
            self.incoming.remove(oldest);
        }
        let key = Source::Incoming(self.incoming.vacant_key() as u32).key();
        if self.poller.add(&socket, key, Interest::IN).is_ok() {
            self.incoming.insert(Incoming {
                socket,
                since: Instant::now(),
                params: ConnParams::default(),
                files: Vec::new(),
            });
        }
    }

    fn on_request(&mut self, id: u32) -> Option<CmEvent> {
        let incoming = self.incoming.get_mut(id as usize)?;
        let mut bytes = [0; REQUEST_LEN + size_of::<ConnParams>()];
        match socket::receive(&incoming.socket, &mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok((1.., files)) => {
                self.poller.remove(&incoming.socket);
                incoming.params = ConnParams::read_from_bytes(&bytes[REQUEST_LEN..]).ok()?;
                incoming.files = files;
                let request = RequestId { route: ROUTE, id };
                Some(CmEvent::Request(request, *bytes.first_chunk()?))
            }
            _ => {
                self.incoming.remove(id as usize);
                None
            }
        }
    }
}

/// A connection's socket has the reply, a wake-up, or its end.
fn on_socket(conns: &mut Connections, slot: Slot) -> Option<CmEvent> {
    let id = conns.id_at(slot)?;
    let mut bytes = [0; REPLY_LEN + size_of::<ConnParams>()];
    let received = socket::receive(conns.socket(slot), &mut bytes);
    let data = *bytes.first_chunk()?;
    let established = conns.is_established(id);
    Some(match received {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
        Ok((1.., _)) if established => return None,
        _ if established => {
            conns.collect_update(slot);
            CmEvent::Closed(id)
        }
        Ok((REPLY_LEN, _)) => CmEvent::Rejected(id, data),
        Ok((1.., files)) => {
            let params = ConnParams::read_from_bytes(&bytes[REPLY_LEN..]).ok()?;
            let establish = |doorbell| conns.establish(slot, &params, doorbell);
            match files.first().map(establish) {
                Some(Ok(rings)) => CmEvent::Accepted(id, data, rings),
                Some(Err(error)) => CmEvent::Failed(id, failure_of(error)),
                None => CmEvent::Failed(id, Failure::Exhausted),
            }
        }
        _ => CmEvent::Failed(id, Failure::Silent),
    })
}

// SAFETY: a connection owns the mapping of its rings, and only `close` removes it.
unsafe impl Connect for Shm {
    fn routes(&self, to: &Name) -> impl Iterator<Item = Route> {
        let local = if to.is_unresolved() {
            weft_os::is_own_address(to.place().ip())
        } else {
            to.host == self.host
        };
        let is_reachable = local && to.has_link(Link::Shm);
        is_reachable.then_some(ROUTE).into_iter()
    }

    fn connect(
        &mut self,
        id: ConnId,
        to: &Name,
        _: Route,
        data: &RequestData,
    ) -> Result<(), Failure> {
        let socket = self.open_socket(to)?;
        let request = || {
            weft_os::own_users_pid(&socket).ok_or(ErrorKind::PermissionDenied)?;
            let (pair, file) = Shared::<Pair>::create()?;
            pair.cookie().store(weft_os::random()?, Relaxed);
            let slot = self.watch(&socket)?;
            let params = self.conns.insert(id, socket, pair, Side::Active);
            let files = [file.as_fd(), self.conns.doorbell_file()];
            socket::send(self.conns.socket(slot), [data, params.as_bytes()], &files)
        };
        request().map_err(failure_of)
    }

    fn accept(
        &mut self,
        id: ConnId,
        from: RequestId,
        data: &ReplyData,
    ) -> Result<Option<Rings>, Failure> {
        let incoming = self.incoming.remove(from.id as usize);
        // The kernel drops the files of a process that has no descriptors left.
        let [pair, doorbell] = &incoming.files[..] else {
            return Err(Failure::Exhausted);
        };
        let reply = || {
            let pair = Shared::open(pair)?;
            let slot = self.watch(&incoming.socket)?;
            let params = self.conns.insert(id, incoming.socket, pair, Side::Passive);
            let rings = self.conns.establish(slot, &incoming.params, doorbell)?;
            let files = [self.conns.doorbell_file()];
            socket::send(self.conns.socket(slot), [data, params.as_bytes()], &files)?;
            Ok(Some(rings))
        };
        reply().map_err(failure_of)
    }

    fn reject(&mut self, request: RequestId, data: &ReplyData) {
        let incoming = self.incoming.remove(request.id as usize);
        _ = socket::send(&incoming.socket, [data, &[]], &[]);
    }

    fn close(&mut self, id: ConnId) {
        if let Some((slot, socket)) = self.conns.remove(id) {
            self.poller.remove(&socket);
            self.ready.retain(|source| *source != Source::Conn(slot));
        }
    }

    fn poll_cm(&mut self) -> Option<CmEvent> {
        if std::mem::take(&mut self.starved) {
            self.ready.extend([0, 1].map(Source::Listener));
        }
        loop {
            if self.ready.is_empty() {
                let keys = self.poller.ready::<32>(Duration::ZERO);
                self.ready.extend(keys.map(Source::of));
            }
            let event = match self.ready.pop_front()? {
                Source::Listener(index) => {
                    self.on_listener(index);
                    None
                }
                Source::Incoming(index) => self.on_request(index),
                Source::Conn(slot) => on_socket(&mut self.conns, slot),
            };
            if event.is_some() {
                return event;
            }
        }
    }
}
