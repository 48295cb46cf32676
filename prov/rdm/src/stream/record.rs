//! One peer's stream, apart from its connection.

use weft_transport::ConnId;

use super::bytes::ByteQueue;
use super::datagrams::DatagramState;
use super::usage::PeerUsage;

/// The bytes of a stream that are on the heap.
#[derive(Default)]
pub struct Buffered {
    /// Whole frames that have their place in the stream, and are neither acknowledged nor in a ring.
    pub(super) retransmit: ByteQueue,
    /// Whole control frames, which go ahead of all operations.
    pub(super) control: ByteQueue,
    pub(super) datagrams: Option<Box<DatagramState>>,
}

impl Buffered {
    /// For an idle peer: gives back the memory that only long messages and bursts need.
    pub(super) fn trim(&mut self) {
        self.retransmit.trim();
        self.control.trim();
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.trim();
        }
    }
}

#[derive(Default)]
pub(super) enum Activity {
    #[default]
    Idle,
    /// Idle, and keeping its buffers for a while.
    Resting(Box<Buffered>),
    /// Some owner may have something in flight with the peer.
    Busy(Box<Buffered>),
}

/// What outlives a peer's connections. Only [`Streams`](super::Streams) changes it.
#[derive(Default)]
pub struct Stream {
    /// How much of our stream the peer is known to have consumed. A connection has a newer figure.
    pub(super) acked: u64,
    /// How much of the peer's stream we have consumed.
    pub consumed: u64,
    pub usage: PeerUsage,
    pub bytes_sent: u64,
    pub(super) activity: Activity,
    pub conn: Option<ConnId>,
    /// Counts the connections and the attempts at one.
    pub serial: u32,
    /// Counts the resets.
    pub epoch: u16,
    /// The peer has sent a datagram, so it knows our name.
    pub knows_us: bool,
}

const _: () = assert!(size_of::<Stream>() <= 72);

impl Stream {
    #[inline]
    pub fn is_busy(&self) -> bool {
        matches!(self.activity, Activity::Busy(_))
    }

    #[inline]
    pub(super) fn buffered(&self) -> Option<&Buffered> {
        match &self.activity {
            Activity::Idle => None,
            Activity::Resting(buffered) | Activity::Busy(buffered) => Some(buffered),
        }
    }

    /// The only way to the buffers, so a stream with anything in them is busy.
    #[inline]
    pub(super) fn activate(&mut self) -> &mut Buffered {
        if !self.is_busy() {
            self.activity = Activity::Busy(match std::mem::take(&mut self.activity) {
                Activity::Resting(buffered) => buffered,
                _ => Box::default(),
            });
        }
        match &mut self.activity {
            Activity::Busy(buffered) => buffered,
            _ => unreachable!("it has just been made busy"),
        }
    }

    /// The connection, if it is the one that both ends know by `serial`.
    pub fn conn_with_serial(&self, serial: u64) -> Option<ConnId> {
        self.conn.filter(|_| u64::from(self.serial) == serial)
    }

    pub fn retransmit_len(&self) -> usize {
        self.buffered()
            .map_or(0, |buffered| buffered.retransmit.len())
    }

    /// Bytes that wait for room in a ring, or for a datagram's acknowledgement.
    #[inline]
    pub fn buffered_len(&self) -> usize {
        self.buffered().map_or(0, |buffered| {
            buffered.retransmit.len() + buffered.control.len()
        })
    }

    pub fn datagrams(&self) -> Option<&DatagramState> {
        self.buffered()?.datagrams.as_deref()
    }

    /// Whether an acknowledgement or a ping must go by datagram.
    pub fn is_datagram_due(&self) -> bool {
        self.datagrams().is_some_and(DatagramState::is_due)
    }

    pub fn owes_delayed_ack(&self) -> bool {
        self.datagrams().is_some_and(DatagramState::owes_ack)
    }

    pub fn has_partial_frame(&self) -> bool {
        self.datagrams()
            .is_some_and(|state| !state.reorder.is_empty())
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.buffered_len() == 0
            && self
                .datagrams()
                .is_none_or(|state| state.reorder.is_empty() && !state.is_due())
    }
}
