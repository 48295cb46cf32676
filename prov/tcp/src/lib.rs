//! The tcp link. It imitates the verbs one: writes into the peer's ring, and reads of announced messages.
//!
//! The methods of [`Tcp`] are those of [`weft_rdm::Links`]. This file has the data path, and `setup` the rest.

mod setup;
mod stream;

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Arc, Weak};

use slab::Slab;
use weft_os::{Fd, Interest, Poller};
use weft_rdm::link::{ConnId, Event, Note, Reach, Transfer, Window};
use weft_rdm::{SECOND, Span, Time};

use crate::stream::Stream;

pub type Pin = Arc<Span<'static>>;
/// Announced messages, by a random key that only their receiver is told.
type Offers = HashMap<u64, Weak<Span<'static>>>;

/// Marks a window as ours.
const WINDOW_TAG: u64 = (b't' as u64) << 56;
const CHUNK: usize = 16 << 20;

/// One endpoint's tcp link.
pub struct Tcp {
    streams: Vec<Option<Stream>>,
    /// How many of `streams` are there.
    open: usize,
    /// Has the established sockets.
    data: Poller,
    broken: Vec<ConnId>,
    reviewed: Time,
    offers: Offers,
    keys: fastrand::Rng,
    /// Has the listener and the handshakes.
    control: Poller,
    listener: Fd,
    handshakes: Slab<setup::Handshake>,
    ready: VecDeque<u64>,
    /// An accept failed, so the listener may have more to give with no new event.
    starved: bool,
}

impl Tcp {
    fn with_stream(
        &mut self,
        id: ConnId,
        act: impl FnOnce(&mut Stream, &Offers) -> std::io::Result<()>,
    ) {
        let Some(Some(stream)) = self.streams.get_mut(id as usize) else {
            return;
        };
        match act(stream, &self.offers).and_then(|()| stream.flush()) {
            Err(error) => {
                log::debug!("tcp connection {id} ended: {error}");
                self.broken.push(id);
            }
            Ok(flushed) if flushed == stream.wants_room => {
                stream.wants_room = !flushed;
                self.data.change(
                    &stream.socket,
                    id.into(),
                    if flushed {
                        Interest::IN
                    } else {
                        Interest::IN | Interest::OUT
                    },
                );
            }
            Ok(_) => {}
        }
    }

    pub fn send(&mut self, id: ConnId, at: usize, len: usize, note: Note) -> bool {
        self.with_stream(id, |stream, _| {
            stream.write(at, len, note);
            Ok(())
        });
        true
    }

    pub fn check(&mut self, id: ConnId) {
        self.with_stream(id, |stream, _| Ok(stream.ping()));
    }

    /// A process of this host calls a loopback address from a loopback address, whichever it listens at.
    pub fn comes_from(&self, id: ConnId, ip: IpAddr) -> bool {
        let source = self
            .streams
            .get(id as usize)
            .and_then(Option::as_ref)
            .and_then(|stream| stream.remote_ip);
        source.is_some_and(|source| {
            source == ip || source.is_loopback() && weft_os::is_own_address(ip)
        })
    }

    /// About once a second, finds the connections whose other host has vanished.
    fn review(&mut self, now: Time) {
        if now - self.reviewed >= SECOND / 2 {
            self.reviewed = now;
            for (id, stream) in (0..).zip(&mut self.streams) {
                if stream.as_mut().is_some_and(Stream::is_unanswered) {
                    self.broken.push(id);
                }
            }
        }
    }

    #[inline]
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        if self.is_in_use() {
            self.poll_sockets(events);
        }
    }

    /// Even one socket is read only when it is ready: a read that finds nothing still takes the socket's lock.
    #[inline(never)]
    fn poll_sockets(&mut self, events: &mut Vec<Event>) {
        for id in self.data.ready::<32>(0).map(|key| key as ConnId) {
            self.with_stream(id, |stream, offers| stream.receive(id, offers, events));
        }
        events.extend(self.broken.drain(..).map(Event::Broken));
    }

    pub fn pin(&mut self, memory: Span<'static>) -> (Pin, Window) {
        if self.offers.len() == self.offers.capacity() {
            self.offers.retain(|_, offer| offer.strong_count() > 0);
            self.offers.reserve(self.offers.len());
        }
        let (pin, key) = (Arc::new(memory), self.keys.u64(..));
        self.offers.insert(key, Arc::downgrade(&pin));
        (
            pin,
            Window {
                addr: memory.addr(),
                keys: [WINDOW_TAG, key, 0],
            },
        )
    }

    pub fn reach(&self, _id: ConnId, window: &Window) -> Option<Reach> {
        (window.keys[0] == WINDOW_TAG).then_some(Reach {
            chunk: CHUNK,
            unpinned: CHUNK,
        })
    }

    /// The engine only reads directly on tcp.
    pub fn transfer<Pin>(&mut self, id: ConnId, transfer: Transfer<Pin>) -> bool {
        self.with_stream(id, |stream, _| {
            stream.read(
                transfer.local,
                transfer.remote.addr,
                transfer.remote.keys[1],
            );
            Ok(())
        });
        true
    }
}
