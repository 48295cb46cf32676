//! The verbs link: rings written by RDMA, direct reads and writes, and datagrams.
//!
//! The methods of [`Verbs`] are those of [`weft_rdm::Links`]. This file has the data path, and `setup` the rest.

mod cache;
mod cm;
mod conn;
mod context;
mod datagram;
mod fork;
mod host;
mod lanes;
mod mappings;
mod memory;
mod monitor;
mod pagemap;
mod pool;
mod port;
mod qp;
mod setup;
pub mod sysfs;
mod watch;

use std::io;
use std::mem::MaybeUninit;
use std::sync::Arc;

pub use conn::block_size;
pub use host::{Host, Options, Profile};
use slab::Slab;
use verbs_sys::*;
use weft_rdm::link::{ConnId, Event, Note, Purpose, Reach, Transfer, Window};
use weft_rdm::{Name, Span, View};

use crate::conn::Conn;
use crate::qp::Ticket;

pub type Pin = Arc<memory::Registration>;

/// The longest transfer on a host with one rail.
const CHUNK: usize = 1 << 20;

/// A pointer to a verbs object.
struct Ptr<T>(*mut T);

// SAFETY: libibverbs and librdmacm allow their objects to be used from any thread, and lock what is shared.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T> Copy for Ptr<T> {}

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Ptr<T> {
    fn checked(raw: *mut T) -> io::Result<Ptr<T>> {
        if raw.is_null() {
            Err(io::Error::last_os_error())
        } else {
            Ok(Ptr(raw))
        }
    }
}

/// A connection from its dial or accept on. The id goes first, so that no queue pair outlives its memory.
struct Slot {
    id: cm::Id,
    conn: Option<Conn>,
    generation: u16,
    /// What to send, while the dial is unanswered.
    greeting: Option<weft_rdm::hello::Greeting>,
}

/// One endpoint's verbs link. The fields are in the order in which they must be dropped.
pub struct Verbs {
    slots: Vec<Option<Slot>>,
    requests: Slab<setup::Waiting>,
    /// Stopped queue pairs that wait for their port to come up: see `dispose`.
    stranded: Vec<cm::Id>,
    listeners: Vec<cm::Id>,
    datagrams: Option<datagram::Datagrams>,
    ports: Vec<port::Port>,
    channel: cm::Channel,
    host: &'static Host,
    _user: cache::User,
    traffic_class: Option<u8>,
    generation: u16,
    /// Connections that have a read to post or a failure to report at the next poll.
    attention: Vec<ConnId>,
    /// The next poll has those to attend to, or datagram buffers to give back.
    untidy: bool,
    /// Sends until the next injected fault, or 0.
    fault_in: u32,
}

impl Verbs {
    #[inline]
    fn conn(&mut self, conn: ConnId) -> Option<&mut Conn> {
        self.slots.get_mut(conn as usize)?.as_mut()?.conn.as_mut()
    }

    #[inline(always)]
    pub fn send(&mut self, id: ConnId, at: usize, len: usize, note: Note) -> bool {
        let Some(conn) = self.conn(id) else {
            return false;
        };
        let sent = conn.send(at, len, note);
        if conn.qp.failed || self.fault_in != 0 {
            self.suspect(id);
        }
        sent
    }

    #[cold]
    fn suspect(&mut self, id: ConnId) {
        self.untidy = true;
        self.attention.push(id);
        if self.fault_in == 1 {
            self.slots[id as usize]
                .iter()
                .for_each(|slot| _ = slot.id.move_to(IBV_QPS_ERR));
            let interval = self.host.options.fault_interval;
            self.fault_in = 2 + interval / 2 + weft_os::now() as u32 / 1024 % interval;
        }
        self.fault_in = self.fault_in.saturating_sub(1);
    }

    pub fn check(&mut self, id: ConnId) {
        self.conn(id).map(Conn::check);
    }

    #[inline(always)]
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        if self.untidy {
            self.attend(events);
        }
        let mut room = [const { MaybeUninit::uninit() }; port::BATCH];
        let batch = self.ports[0].poll(&mut room);
        match batch {
            _ if self.ports.len() > 1 => self.poll_all(batch, events),
            [] => {}
            [only] => self.on_completion(only, events),
            _ => self.poll_all(batch, events),
        }
    }

    /// Goes on from the first port's batch. A poll with no events must mean that every queue is empty.
    #[inline(never)]
    fn poll_all(&mut self, first: &[ibv_wc], events: &mut Vec<Event>) {
        let mut room = [const { MaybeUninit::uninit() }; port::BATCH];
        let (mut batch, mut port) = (first, 0);
        loop {
            batch
                .iter()
                .for_each(|completion| self.on_completion(completion, events));
            port += usize::from(batch.len() < port::BATCH || !events.is_empty());
            let Some(next) = self.ports.get(port) else {
                return;
            };
            batch = next.poll(&mut room);
        }
    }

    #[inline(never)]
    fn attend(&mut self, events: &mut Vec<Event>) {
        self.untidy = false;
        self.datagrams
            .iter_mut()
            .for_each(|datagrams| datagrams.recycle());
        while let Some(id) = self.attention.pop() {
            if let Some(conn) = self.conn(id) {
                conn.flush();
                events.extend(conn.qp.failed.then_some(Event::Broken(id)));
            }
        }
    }

    #[inline(always)]
    fn on_completion(&mut self, completion: &ibv_wc, events: &mut Vec<Event>) {
        let ticket: Ticket = zerocopy::transmute!(completion.wr_id);
        match self.conn_for(ticket) {
            Some(conn) if (ticket.kind, completion.status) == (Ticket::RECEIVE, IBV_WC_SUCCESS) => {
                events.push(Event::Note(
                    ticket.conn.into(),
                    conn.on_receive(ticket.count.into(), completion),
                ));
            }
            _ => self.on_other_completion(ticket, completion, events),
        }
    }

    #[inline(always)]
    fn conn_for(&mut self, ticket: Ticket) -> Option<&mut Conn> {
        self.conn(ticket.conn.into())
            .filter(|conn| conn.qp.ticket.generation == ticket.generation)
    }

    #[inline(never)]
    fn on_other_completion(
        &mut self,
        ticket: Ticket,
        completion: &ibv_wc,
        events: &mut Vec<Event>,
    ) {
        let id = ticket.conn.into();
        if ticket.kind >= Ticket::DATAGRAM_SEND {
            self.untidy = true;
            self.datagrams
                .iter_mut()
                .for_each(|datagrams| datagrams.on_completion(ticket, completion, events));
        } else if let Some(conn) = self.conn_for(ticket) {
            if completion.status == IBV_WC_SUCCESS {
                return conn.on_send(id, ticket, events);
            }
            log::debug!(
                "work on connection {id} ended with status {}",
                completion.status
            );
            events.push(Event::Broken(id));
        }
    }

    /// Makes the next completion signal the descriptors. Poll once more afterwards.
    pub fn arm(&mut self) {
        self.ports.iter_mut().for_each(port::Port::arm);
        self.host.cache.tidy();
    }

    pub fn pin(&mut self, memory: Span<'static>, purpose: Purpose) -> Option<(Pin, Window)> {
        let (host, when) = (
            self.host,
            |wanted: bool, access: u32| if wanted { access } else { 0 },
        );
        let pin = match purpose {
            Purpose::Offer => host.cache.get(host, memory, IBV_ACCESS_REMOTE_READ),
            Purpose::Source => host.cache.get(host, memory, 0),
            // iWARP places a read's data like a remote write.
            Purpose::Sink if host.is_iwarp() => host.cache.bypass(
                host,
                memory,
                IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
            ),
            Purpose::Sink => host.cache.get(host, memory, IBV_ACCESS_LOCAL_WRITE),
            Purpose::Lease { read, write } => {
                let access = when(read, IBV_ACCESS_REMOTE_READ)
                    | when(write, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
                host.cache.bypass(host, memory, access)
            }
        }?;
        let window = pin.window(memory.addr());
        Some((pin, window))
    }

    #[inline]
    pub fn reach(&self, id: ConnId, window: &Window) -> Option<Reach> {
        let conn = self.slots.get(id as usize)?.as_ref()?.conn.as_ref()?;
        let chunk = if self.ports.len() > 1 {
            lanes::STRIPE
        } else {
            CHUNK
        };
        let chunk = chunk.min(self.host.rails[conn.rail].port_attr.max_msg_sz as usize);
        memory::rkey(window, conn.peer.rail).map(|_| Reach {
            chunk,
            unpinned: conn::UNPINNED,
        })
    }

    #[inline(always)]
    pub fn transfer(&mut self, id: ConnId, transfer: Transfer<Pin>) -> bool {
        if transfer.remaining >= lanes::STRIPE && self.ports.len() > 1 {
            self.dial_lanes(id, transfer.peer);
        }
        // On iWARP a write's completion only says that its source is free.
        let transfer = Transfer {
            visible: transfer.visible || transfer.write && self.host.is_iwarp(),
            ..transfer
        };
        let Some(conn) = self.conn(id) else {
            return false;
        };
        let posted = conn.transfer(&transfer);
        if (conn.unflushed || conn.qp.failed || self.fault_in != 0)
            && self.attention.last() != Some(&id)
        {
            self.suspect(id);
        }
        posted
    }

    pub fn datagram_limit(&self, to: &Name) -> Option<usize> {
        self.datagrams.as_ref()?.limit(to)
    }

    pub fn send_datagram(&mut self, to: &Name, head: &[u8], body: View) -> bool {
        self.datagrams
            .as_mut()
            .is_some_and(|datagrams| datagrams.send(&self.ports[0], to, head, body))
    }
}

impl Drop for Verbs {
    fn drop(&mut self) {
        self.slots.clear();
        // The other endpoints need the buffers that our completions still hold.
        if let Some(datagrams) = &self.datagrams {
            datagrams.stop();
            (0..64).for_each(|_| self.poll(&mut Vec::new()));
        }
    }
}
