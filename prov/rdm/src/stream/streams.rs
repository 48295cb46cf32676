//! The owner of all streams and of the connections that carry them.

use std::ops::Index;

use slab::Slab;
use weft_transport::{ConnId, Direction, Link, Loan, NAME_LEN, Name, Rings, Route, Span};

use super::bytes::ByteQueue;
use super::connection::{Carrier, Connection, OPEN_LEN, Path, Phase};
use super::datagrams::DatagramState;
use super::record::{Activity, Buffered, Stream};
use super::resting::Resting;
use super::ring::Ring;
use super::sender::WINDOW;
use super::sizing::Sizing;
use super::usage::Usage;
use crate::keys::{Freed, PeerId, SideTable};
use crate::op::RxQueue;
use crate::wire::{Frame, FrameFlags, MAX_PAYLOAD};

/// Where a peer's new frames go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlet {
    Ring(ConnId),
    /// The retransmit buffer, from where datagrams take them.
    Datagrams,
    /// The retransmit buffer, from where the endpoint itself takes them.
    Loopback,
}

impl Outlet {
    pub fn link(self) -> Link {
        match self {
            Outlet::Ring(conn) => conn.link(),
            Outlet::Datagrams => Link::Datagram,
            Outlet::Loopback => Link::Loop,
        }
    }
}

impl Buffered {
    /// Whether the retransmit buffer takes another frame.
    #[inline]
    pub(super) fn has_room(&self, outlet: Outlet) -> bool {
        let most = match outlet {
            Outlet::Datagrams => DatagramState::backlog(self.datagrams.as_deref()),
            _ => WINDOW,
        };
        self.retransmit.len() < most
    }
}

#[derive(Default)]
pub struct Streams {
    pub(super) streams: SideTable<PeerId, Stream>,
    conns: Slab<Connection>,
    pub(super) usage: Usage,
    resting: Resting,
}

impl Index<PeerId> for Streams {
    type Output = Stream;

    #[inline]
    fn index(&self, peer: PeerId) -> &Stream {
        &self.streams[peer]
    }
}

impl Index<ConnId> for Streams {
    type Output = Connection;

    #[inline]
    fn index(&self, conn: ConnId) -> &Connection {
        &self.conns[conn.index()]
    }
}

/// Looking up, and keeping count.
impl Streams {
    /// `None` if it has been closed.
    pub fn conn(&self, conn: ConnId) -> Option<&Connection> {
        self.conns.get(conn.index())
    }

    #[inline]
    pub fn conn_of(&self, peer: PeerId) -> Option<&Connection> {
        self.conn(self[peer].conn?)
    }

    #[inline]
    pub fn carrying(&self, peer: PeerId) -> Option<&Connection> {
        self.conn_of(peer).filter(|conn| conn.carries())
    }

    pub fn conns(&self) -> impl Iterator<Item = &Connection> {
        self.conns.iter().map(|(_, conn)| conn)
    }

    #[inline(always)]
    pub fn carrier(&mut self, conn: ConnId) -> Option<Carrier<'_>> {
        let conn = self.conns.get_mut(conn.index())?;
        let stream = self.streams.get_mut(conn.peer)?;
        Some(Carrier {
            conn,
            stream,
            usage: &mut self.usage,
        })
    }

    #[inline(always)]
    pub fn carrier_of(&mut self, peer: PeerId) -> Option<Carrier<'_>> {
        let stream = self.streams.get_mut(peer)?;
        let conn = self.conns.get_mut(stream.conn?.index())?;
        Some(Carrier {
            conn,
            stream,
            usage: &mut self.usage,
        })
    }

    pub fn usage(&self) -> &Usage {
        &self.usage
    }

    pub fn start_usage_period(&mut self) {
        self.usage.start_period();
    }

    /// Counts one operation to or from the peer.
    #[inline(always)]
    pub fn count_use(&mut self, peer: PeerId, bytes: usize) {
        match self.carrier_of(peer) {
            Some(mut carrier) => carrier.count_use(bytes),
            None => self.usage.count(&mut self.streams[peer].usage, bytes),
        }
    }

    /// Counts an outgoing operation on `len` bytes, of which it sends `sent`.
    #[inline]
    pub fn count_posted(&mut self, peer: PeerId, len: usize, sent: usize) {
        self.streams[peer].bytes_sent += sent as u64;
        self.count_use(peer, len);
    }

    /// Makes the peer busy. Every owner does so before it keeps anything for it.
    #[inline]
    pub fn activate(&mut self, peer: PeerId) {
        self.streams[peer].activate();
    }

    pub fn busy(&self) -> impl Iterator<Item = PeerId> {
        let busy = self.streams.iter().filter(|(_, stream)| stream.is_busy());
        busy.map(|(peer, _)| peer)
    }

    /// The peers that were last to become idle.
    pub fn resting(&self) -> Vec<PeerId> {
        self.resting.recent()
    }

    /// No owner has anything in flight with the peer. Returns another idle one, for which all owners should now keep
    /// only a little.
    #[inline]
    pub fn rest(&mut self, peer: PeerId) -> Option<PeerId> {
        let activity = &mut self.streams.get_mut(peer)?.activity;
        let (Activity::Busy(buffered) | Activity::Resting(buffered)) = std::mem::take(activity)
        else {
            return None;
        };
        *activity = Activity::Resting(buffered);
        let older = self.resting.push(peer)?;
        let Activity::Resting(buffered) = &mut self.streams[older].activity else {
            return None;
        };
        buffered.trim();
        Some(older)
    }

    /// After `rest`: returns an idle peer for which all owners should free what they keep.
    pub fn free_surplus(&mut self) -> Option<PeerId> {
        let peer = self.resting.pop_surplus()?;
        self.free_unless_busy(peer).then_some(peer)
    }

    /// The same for those that have not been used in this keep-alive period, unless the endpoint is still going round
    /// its peers.
    pub fn free_unused(&mut self) -> Vec<PeerId> {
        let is_used = |peer| self.usage.is_recent(&self.streams[peer].usage);
        let mut unused = self.resting.take_unused(is_used);
        unused.retain(|peer| self.free_unless_busy(*peer));
        unused
    }

    fn free_unless_busy(&mut self, peer: PeerId) -> bool {
        let is_idle = !self[peer].is_busy() && !self[peer].owes_delayed_ack();
        if is_idle {
            self.streams[peer].activity = Activity::Idle;
        }
        is_idle
    }

    /// Starts a stream that has no connection afresh.
    pub fn reset(&mut self, peer: PeerId) {
        let stream = &mut self.streams[peer];
        *stream.activate() = Buffered::default();
        stream.acked = 0;
        stream.consumed = 0;
        stream.epoch = stream.epoch.wrapping_add(1);
    }

    pub fn set_epoch(&mut self, peer: PeerId, epoch: u16) {
        self.streams[peer].epoch = epoch;
    }

    pub fn set_serial(&mut self, peer: PeerId, serial: u32) {
        self.streams[peer].serial = serial;
    }

    pub fn forget(&mut self, freed: &Freed) {
        self.resting.forget(freed);
        self.streams.forget(freed);
        self.conns.shrink_to_fit();
    }

    /// No connection has a higher index.
    pub fn conn_capacity(&self) -> usize {
        self.conns.capacity()
    }
}

/// A connection's phases, in their order.
impl Streams {
    pub fn add_conn(&mut self, peer: PeerId, route: Route, phase: Phase) -> ConnId {
        let id = ConnId::new(route.link, self.conns.vacant_key());
        self.conns.insert(Connection {
            id,
            peer,
            route,
            phase,
            ring: Ring::unopened(),
            sizing: Sizing::default(),
            tx_base: 0,
            rx_base: None,
            proof: 0,
            is_proven: false,
            sent_stale: false,
            heard_stale: false,
            is_awaited: false,
        });
        self.streams[peer].conn = Some(id);
        id
    }

    /// # Safety
    /// They must be that connection's, and it must be removed here before its transport closes it.
    pub unsafe fn set_rings(&mut self, conn: ConnId, rings: Rings) {
        // SAFETY: the ring goes with the connection's record.
        self.conns[conn.index()].ring = unsafe { Ring::new(rings) };
    }

    pub fn set_proof(&mut self, conn: ConnId, proof: u64) {
        self.conns[conn.index()].proof = proof;
    }

    /// Makes the connection carry the stream, from the first byte that is not known to be consumed.
    pub fn open(&mut self, conn: ConnId, own: &Name, flags: FrameFlags) {
        let conn = &mut self.conns[conn.index()];
        let stream = &mut self.streams[conn.peer];
        conn.phase = Phase::Open(Path::Queued);
        conn.sent_stale = flags.contains(FrameFlags::STALE);
        conn.tx_base = stream.acked.wrapping_sub(OPEN_LEN);
        if let Some(room) = conn.ring.reserve(OPEN_LEN as usize) {
            let (offset, proof) = (stream.acked, conn.proof);
            let frame = Frame::Open { offset, proof };
            let header = frame.header(flags, RxQueue::default(), NAME_LEN);
            header.write(&frame, room).fill(own.bytes().into());
        }
        if conn.route.is_capped() {
            self.usage.lru.push(conn.id);
        }
        if let Some(datagrams) = &mut stream.activate().datagrams {
            datagrams.abandon();
        }
    }

    /// Has no effect unless the peer has an open connection.
    #[inline]
    pub fn set_path(&mut self, peer: PeerId, path: Path) {
        if let Some(carrier) = self.carrier_of(peer)
            && carrier.conn.is_open()
        {
            carrier.conn.phase = Phase::Open(path);
        }
    }

    pub fn drain(&mut self, conn: ConnId) {
        self.leave_lru(conn);
        self.conns[conn.index()].phase = Phase::Draining {
            sent: false,
            heard: false,
        };
    }

    /// The peer has sent a closing update.
    pub fn on_closing(&mut self, conn: ConnId) {
        if let Phase::Draining { heard, .. } = &mut self.conns[conn.index()].phase {
            *heard = true;
        }
    }

    fn leave_lru(&mut self, conn: ConnId) {
        if self[conn].is_open() && self[conn].route.is_capped() {
            self.usage.lru.remove(conn);
        }
    }

    /// Saves what the connection has not delivered, so the transport must not have closed it yet.
    pub fn remove_conn(&mut self, conn: ConnId) {
        self.leave_lru(conn);
        let conn = self.conns.remove(conn.index());
        let stream = &mut self.streams[conn.peer];
        stream.conn = None;
        let buffered = stream.activate();
        if conn.carries() {
            let mut unacked = ByteQueue::default();
            for run in conn.ring.written_since(conn.ring.acked().max(OPEN_LEN)) {
                unacked.push(run);
            }
            unacked.push(buffered.retransmit.view());
            buffered.retransmit = unacked;
            stream.acked = conn.acked();
        }
    }
}

/// Frames and offsets.
impl Streams {
    /// How much of our stream the peer has consumed.
    pub fn acked(&self, peer: PeerId) -> u64 {
        self.carrying(peer)
            .map_or(self[peer].acked, Connection::acked)
    }

    /// How long our stream is.
    pub fn produced(&self, peer: PeerId) -> u64 {
        let in_ring = |conn: &Connection| conn.tx_base.wrapping_add(conn.ring.written());
        self.carrying(peer).map_or(self[peer].acked, in_ring) + self[peer].retransmit_len() as u64
    }

    /// Queues a frame ahead of all operations. It never fails and never waits.
    pub fn push_control(&mut self, peer: PeerId, frame: Frame, flags: FrameFlags, payload: &[u8]) {
        let header = frame.header(flags, RxQueue::default(), payload.len());
        let stream = &mut self.streams[peer];
        let is_first = stream.buffered().is_none_or(|kept| kept.control.is_empty());
        let conn = stream.conn.map(|conn| &mut self.conns[conn.index()]);
        let direct = conn.filter(|conn| conn.phase == Phase::Open(Path::Direct) && is_first);
        let room = direct.and_then(|conn| conn.ring.reserve(header.size()));
        let room = room.unwrap_or_else(|| stream.activate().control.reserve(header.size()));
        header.write(&frame, room).fill(payload.into());
    }

    /// Moves the buffered frames to the outlet. Returns false if some found no room.
    pub fn flush_buffered(&mut self, peer: PeerId, outlet: Outlet) -> bool {
        let buffered = self.streams[peer].activate();
        let (retransmit, control) = (&mut buffered.retransmit, &mut buffered.control);
        let Outlet::Ring(conn) = outlet else {
            retransmit.push(control.view());
            control.pop(usize::MAX);
            return true;
        };
        for queue in [retransmit, control] {
            while let Some(frame) = queue.first_frame() {
                let Some(room) = self.conns[conn.index()].ring.reserve_any(frame.len()) else {
                    return false;
                };
                let len = room.fill(frame);
                queue.pop(len);
            }
        }
        true
    }

    /// What a segment should not exceed.
    #[inline]
    pub fn max_payload(&self, outlet: Outlet) -> usize {
        match outlet {
            Outlet::Ring(conn) => self[conn].ring.max_payload(),
            _ => MAX_PAYLOAD,
        }
    }

    /// Room for the stream's next frame.
    pub fn reserve(&mut self, peer: PeerId, outlet: Outlet, len: usize) -> Option<Span<'_>> {
        if let Outlet::Ring(conn) = outlet {
            return self.conns[conn.index()].ring.reserve_any(len);
        }
        let buffered = self.streams[peer].activate();
        buffered
            .has_room(outlet)
            .then(|| buffered.retransmit.reserve(len))
    }

    /// Takes what the endpoint has sent to itself, which is thereby acknowledged.
    pub fn take_loopback(&mut self, peer: PeerId) -> ByteQueue {
        let frames = std::mem::take(&mut self.streams[peer].activate().retransmit);
        self.streams[peer].acked += frames.len() as u64;
        frames
    }

    /// Counts a frame that came by another way than a ring.
    #[inline]
    pub fn consume(&mut self, peer: PeerId, len: usize) {
        self.streams[peer].consumed += len as u64;
    }
}

/// Changing a ring's size.
impl Streams {
    pub fn sizing_mut(&mut self, conn: ConnId) -> &mut Sizing {
        &mut self.conns[conn.index()].sizing
    }

    pub fn start_sizing_period(&mut self) {
        for (_, conn) in &mut self.conns {
            conn.sizing.period_start = conn.ring.written();
            conn.sizing.is_declined = false;
            conn.ring.forget_stalls();
        }
    }

    /// Puts `frame` in the ring, which then takes no more until it has moved. Returns false if the frame must wait.
    pub fn end_ring(&mut self, conn: ConnId, frame: Frame) -> bool {
        let conn = &mut self.conns[conn.index()];
        let header = frame.header(FrameFlags::ACK, RxQueue::default(), 0);
        if self.streams[conn.peer].retransmit_len() == 0
            && let Some(room) = conn.ring.reserve(header.size())
        {
            header.write(&frame, room);
            conn.ring.freeze();
            return true;
        }
        false
    }

    /// # Safety
    /// As for [`Ring::move_to`].
    pub unsafe fn move_ring(&mut self, conn: ConnId, which: Direction, memory: Loan, size: u32) {
        // SAFETY: the caller's promise.
        unsafe { self.conns[conn.index()].ring.move_to(which, memory, size) };
    }
}

#[cfg(test)]
mod tests {
    use weft_transport::{Capabilities, RING_SLACK, RingUpdate};

    use super::*;

    const PEER: PeerId = PeerId::new(0);
    const SIZE: usize = 256;

    fn connect(streams: &mut Streams, memory: &mut [u8]) -> ConnId {
        let route = Route {
            link: Link::Tcp,
            rail: 0,
            capabilities: Capabilities::CAPPED,
        };
        let conn = streams.add_conn(PEER, route, Phase::Connecting);
        let rings = Rings {
            tx: Span::from(memory).into(),
            rx: Span::EMPTY.into(),
            size: SIZE as u32,
            rx_size: SIZE as u32,
            least_size: SIZE as u32,
            window: 0,
            burst: 0,
            eager: 0,
        };
        // SAFETY: each test declares the memory first, and reads it only through the streams.
        unsafe { streams.set_rings(conn, rings) };
        streams.open(
            conn,
            &Name::unresolved(([127, 0, 0, 1], 1).into()),
            FrameFlags::empty(),
        );
        conn
    }

    #[test]
    fn what_a_closed_connection_had_not_delivered_goes_first_on_the_next() {
        let mut memory = vec![0; SIZE + RING_SLACK];
        let mut streams = Streams::default();
        let conn = connect(&mut streams, &mut memory);
        streams.set_path(PEER, Path::Direct);
        for key in [1, 2] {
            streams.push_control(PEER, Frame::RkeyRevoke { key }, FrameFlags::empty(), &[]);
        }
        let mut carrier = streams.carrier(conn).unwrap();
        carrier.on_written(carrier.conn().ring.next_write().unwrap());
        let credits = OPEN_LEN as u32 + 16;
        carrier
            .on_update(RingUpdate {
                credits,
                ..RingUpdate::default()
            })
            .unwrap();
        streams.remove_conn(conn);
        assert_eq!((streams.acked(PEER), streams.produced(PEER)), (16, 32));

        streams.push_control(PEER, Frame::RkeyRevoke { key: 3 }, FrameFlags::empty(), &[]);
        let conn = connect(&mut streams, &mut memory);
        assert!(streams.flush_buffered(PEER, Outlet::Ring(conn)));
        let [run, _] = streams[conn].ring.written_since(0);
        assert_eq!(
            [1, 10, 12].map(|index| run.word(index)),
            [16, 2, 3],
            "the offset, then the keys"
        );
    }

    #[test]
    fn only_the_latest_idle_peers_keep_their_buffers() {
        let mut streams = Streams::default();
        let freed = (0..crate::stream::resting::RECENT + 3).filter_map(|index| {
            streams.activate(PeerId::new(index));
            streams.activate(PeerId::new(1));
            streams.rest(PeerId::new(index))
        });
        assert_eq!(
            freed.collect::<Vec<_>>(),
            [0, 2].map(PeerId::new),
            "peer 1 is busy again"
        );
    }
}
