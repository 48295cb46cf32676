//! Listening, dialling and accepting.
//!
//! The dialler sends its greeting and card, with the rings and its doorbell as files. The answer has a card and
//! a doorbell if it accepts. After that the socket carries only wake-ups.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{MembarrierCommand, membarrier};
use weft_os::{Fd, Interest, Poller};
use weft_rdm::hello::{ANSWER_LEN, Answer, Greeting, HELLO_LEN};
use weft_rdm::link::{ConnId, Control, Event, Failure, Kind, Request, Rings, Route};
use weft_rdm::{Name, SECOND, Span, Time};
use zerocopy::{FromBytes, IntoBytes};

use crate::layout::{Pair, RING, Shared};
use crate::signal::{Doorbell, MAX_SLOTS};
use crate::socket::{self, Listener};
use crate::{Conn, Peer, Shm, read_peer};

const ROUTE: Route = Route {
    kind: Kind::Shm,
    rail: 0,
};
const EAGER: u32 = 32 << 10;
/// How many sockets may be open with no greeting yet, and for how long.
const MAX_WAITING: usize = 256;
const GREETING_TIME: Time = 10 * SECOND;

// A key in the poller is a number, and one of these in the high half.
const LISTENER: u64 = 0;
const WAITING: u64 = 1 << 32;
const CONN: u64 = 2 << 32;

#[derive(Default, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
#[repr(C)]
struct Card {
    /// Where the sender has mapped the cookie.
    cookie_at: u64,
    slot: u32,
    has_membarrier: u32,
}

pub struct Waiting {
    socket: Fd,
    since: Time,
    offer: Option<(Card, Vec<OwnedFd>)>,
}

fn by_incarnation(name: &Name) -> String {
    format!("weft-{:016x}", name.id())
}

/// For an endpoint that listens at all of the host's addresses.
fn by_port(name: &Name) -> String {
    format!("weft-port-{}", name.port)
}

fn by_place(name: &Name) -> String {
    format!("weft-{}", name.target())
}

fn failure_of(error: io::Error) -> Failure {
    match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::NotFound => Failure::Refused,
        ErrorKind::PermissionDenied => Failure::Absent,
        _ if matches!(
            error.raw_os_error(),
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ETOOMANYREFS)
        ) =>
        {
            Failure::Exhausted
        }
        _ => Failure::Silent,
    }
}

impl Shm {
    /// Listens for `name` and for its place, and adds itself to `name`.
    pub fn open(name: &mut Name, folder: Option<PathBuf>) -> io::Result<Shm> {
        let (poller, (doorbell, file)) = (Poller::new()?, Shared::create()?);
        let names = [
            by_incarnation(name),
            if name.is_bound() {
                by_place(name)
            } else {
                by_port(name)
            },
        ];
        let listeners = names
            .iter()
            .map(|name| Listener::new(folder.as_deref(), name))
            .collect::<io::Result<Vec<_>>>()?;
        for (index, listener) in listeners.iter().enumerate() {
            poller.add(
                &listener.socket,
                LISTENER | index as u64,
                Interest::IN | Interest::ET,
            )?;
        }
        name.add_link(Kind::Shm);
        Ok(Shm {
            conns: Default::default(),
            slots: Vec::new(),
            watched: Vec::new(),
            answers: 0,
            doorbell,
            doorbell_file: file.into(),
            has_membarrier: membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok(),
            due: Vec::new(),
            poller,
            listeners,
            requests: Default::default(),
            ready: Default::default(),
            starved: false,
            folder,
            host: name.host.get(),
        })
    }

    /// Readable when `control` has something, and after `arm` when `poll` has.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    pub fn route(&self, to: &Name) -> Option<Route> {
        let local = if to.is_bare() {
            weft_os::is_own_address(to.place().ip())
        } else {
            to.host == self.host
        };
        (local && to.has_link(Kind::Shm)).then_some(ROUTE)
    }

    /// Adds a connection, and returns its card.
    fn place(
        &mut self,
        id: ConnId,
        socket: Fd,
        pair: Shared<Pair>,
        side: usize,
    ) -> io::Result<Card> {
        let slot = self.conns.vacant_key();
        if slot == MAX_SLOTS {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        self.poller.add(&socket, CONN | slot as u64, Interest::IN)?;
        self.slots
            .resize(self.slots.len().max(id as usize + 1), u32::MAX);
        self.slots[id as usize] = slot as u32;
        let card = Card {
            cookie_at: pair.cookie.0.as_ptr() as u64,
            slot: slot as u32,
            has_membarrier: self.has_membarrier.into(),
        };
        self.conns.insert(Conn {
            id,
            socket,
            pair,
            side,
            peer: None,
            last_note: 0,
            active: true,
        });
        Ok(card)
    }

    /// Completes a connection with the peer's card and doorbell.
    fn join(&mut self, slot: usize, card: &Card, doorbell: &OwnedFd) -> io::Result<Rings> {
        let conn = &mut self.conns[slot];
        let pid = weft_os::own_users_pid(&conn.socket).ok_or(ErrorKind::PermissionDenied)?;
        let memory = Some((pid, card.cookie_at))
            .filter(|memory| read_peer(*memory, &conn.pair, 0, Span::EMPTY));
        let light = self.has_membarrier && card.has_membarrier != 0;
        conn.peer = Some(Peer {
            doorbell: Shared::<Doorbell>::open(doorbell)?,
            slot: card.slot,
            memory,
            light,
        });
        Ok(Rings {
            tx: conn.pair.ring(conn.side),
            rx: conn.pair.ring(conn.side ^ 1),
            size: RING as u32,
            window: 0,
            burst: 0,
            eager: EAGER,
        })
    }

    pub fn dial(
        &mut self,
        id: ConnId,
        to: &Name,
        _route: Route,
        greeting: &Greeting,
    ) -> Result<(), Failure> {
        let connect =
            |name: String| socket::connect(self.folder.as_deref(), &name).map_err(failure_of);
        let socket = match connect(if to.is_bare() {
            by_place(to)
        } else {
            by_incarnation(to)
        }) {
            Err(Failure::Refused) if to.is_bare() => connect(by_port(to)),
            other => other,
        }?;
        let dial = || {
            weft_os::own_users_pid(&socket).ok_or(ErrorKind::PermissionDenied)?;
            let (pair, file) = Shared::<Pair>::create()?;
            pair.cookie.0.store(weft_os::random()?, Relaxed);
            let card = self.place(id, socket, pair, 0)?;
            socket::send(
                &self.conns[card.slot as usize].socket,
                [greeting, card.as_bytes()],
                &[file.as_fd(), self.doorbell_file.as_fd()],
            )
        };
        dial().map_err(failure_of)
    }

    pub fn accept(
        &mut self,
        id: ConnId,
        request: Request,
        answer: &Answer,
    ) -> Result<Rings, Failure> {
        let Waiting { socket, offer, .. } = self.requests.remove(request.id as usize);
        let (theirs, files) = offer.unwrap_or_default();
        // The kernel drops the files of a process that has no descriptors left.
        let [pair, doorbell] = &files[..] else {
            return Err(Failure::Exhausted);
        };
        let accept = || {
            let card = self.place(id, socket, Shared::open(pair)?, 1)?;
            let rings = self.join(card.slot as usize, &theirs, doorbell)?;
            socket::send(
                &self.conns[card.slot as usize].socket,
                [answer, card.as_bytes()],
                &[self.doorbell_file.as_fd()],
            )?;
            Ok(rings)
        };
        accept().map_err(failure_of)
    }

    pub fn reject(&mut self, request: Request, answer: &Answer) {
        _ = socket::send(
            &self.requests.remove(request.id as usize).socket,
            [answer, &[]],
            &[],
        );
    }

    pub fn close(&mut self, id: ConnId) {
        let Some(slot) = self
            .slots
            .get_mut(id as usize)
            .map(|slot| std::mem::replace(slot, u32::MAX))
        else {
            return;
        };
        if let Some(conn) = self.conns.try_remove(slot as usize) {
            self.poller.remove(&conn.socket);
            self.watched.retain(|other| *other != slot);
            self.ready.retain(|key| *key != CONN | u64::from(slot));
            self.due.retain(
                |event| !matches!(event, Event::Note(of, _) | Event::Transferred(of) | Event::Broken(of) if *of == id),
            );
        }
    }

    pub fn control(&mut self) -> Option<Control> {
        if std::mem::take(&mut self.starved) {
            self.ready
                .extend((0..self.listeners.len() as u64).map(|index| LISTENER | index));
        }
        loop {
            if self.ready.is_empty() {
                self.ready.extend(self.poller.ready::<32>(0));
            }
            let key = self.ready.pop_front()?;
            let control = match (key & !0xffff_ffff, key as u32 as usize) {
                (LISTENER, index) => self.on_listener(index),
                (WAITING, index) => self.on_greeting(index),
                (_, slot) => self.on_socket(slot),
            };
            if control.is_some() {
                return control;
            }
        }
    }

    fn on_listener(&mut self, index: usize) -> Option<Control> {
        let now = weft_os::now();
        self.requests
            .retain(|_, waiting| now - waiting.since < GREETING_TIME);
        loop {
            let socket = self.listeners[index]
                .accept()
                .inspect_err(|error| self.starved |= error.kind() != ErrorKind::WouldBlock)
                .ok()?;
            if weft_os::own_users_pid(&socket).is_none() {
                log::warn!("turned away a peer on shm: it belongs to another user");
                continue;
            }
            if self.requests.len() >= MAX_WAITING {
                // The oldest dials again, if it is honest.
                let oldest = self
                    .requests
                    .iter()
                    .min_by_key(|(_, waiting)| waiting.since)?
                    .0;
                self.requests.remove(oldest);
            }
            let key = WAITING | self.requests.vacant_key() as u64;
            if self.poller.add(&socket, key, Interest::IN).is_ok() {
                self.requests.insert(Waiting {
                    socket,
                    since: weft_os::now(),
                    offer: None,
                });
            }
        }
    }

    fn on_greeting(&mut self, index: usize) -> Option<Control> {
        let waiting = self.requests.get_mut(index)?;
        let mut bytes = [0; HELLO_LEN + size_of::<Card>()];
        match socket::receive(&waiting.socket, &mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            Ok((1.., files)) => {
                self.poller.remove(&waiting.socket);
                waiting.offer = Some((Card::read_from_bytes(&bytes[HELLO_LEN..]).ok()?, files));
                Some(Control::Request(
                    Request {
                        route: ROUTE,
                        id: index as u32,
                    },
                    *bytes.first_chunk()?,
                ))
            }
            _ => self.requests.try_remove(index).and(None),
        }
    }

    fn on_socket(&mut self, slot: usize) -> Option<Control> {
        let conn = self.conns.get_mut(slot)?;
        let mut bytes = [0; ANSWER_LEN + size_of::<Card>()];
        let (id, received) = (conn.id, socket::receive(&conn.socket, &mut bytes));
        let answer = *bytes.first_chunk()?;
        match (received, conn.peer.is_some()) {
            (Err(error), _) if error.kind() == ErrorKind::WouldBlock => None,
            (Ok((1.., _)), true) => None,
            (_, true) => {
                conn.poll(&mut self.due);
                Some(Control::Closed(id))
            }
            (Ok((ANSWER_LEN, _)), false) => Some(Control::Rejected(id, answer)),
            (Ok((1.., files)), false) => {
                let card = Card::read_from_bytes(&bytes[ANSWER_LEN..]).ok()?;
                let rings = files
                    .first()
                    .ok_or(Failure::Exhausted)
                    .and_then(|file| self.join(slot, &card, file).map_err(failure_of));
                Some(rings.map_or_else(
                    |failure| Control::Failed(id, failure),
                    |rings| Control::Accepted(id, answer, rings),
                ))
            }
            (_, false) => Some(Control::Failed(id, Failure::Silent)),
        }
    }
}
