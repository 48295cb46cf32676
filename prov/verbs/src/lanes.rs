//! A connection's extra queue pairs on other rails, which carry nothing but large transfers.
//!
//! Each end dials its own lanes when it first has such a transfer. A lane that fails takes the connection with it.

use weft_rdm::link::Transfer;
use weft_rdm::name::MAX_RAILS;
use weft_rdm::{MILLISECOND, SECOND, Time};

use crate::Pin;
use crate::cm::Id;
use crate::qp::{Qp, Ticket};

/// The length of a transfer on a host with several rails.
pub const STRIPE: usize = 256 << 10;
/// How much work a rail is given ahead of time. More would commit it before its speed is known.
const LOOKAHEAD: Time = 20 * MILLISECOND;

/// How fast a queue pair works while it has work.
#[derive(Clone, Copy, Default)]
struct Meter {
    queued: usize,
    since: Time,
    /// Nanoseconds per stripe, or 0 before the first.
    cost: Time,
}

impl Meter {
    fn time_for(&self, bytes: usize) -> Time {
        (bytes / 1024) as Time * self.cost / (STRIPE / 1024) as Time
    }
}

pub struct Lane {
    pub qp: Option<Qp>,
    pub id: Id,
    /// Our rail and the peer's, once it is up and ours to use.
    pub rails: Option<(usize, u8)>,
}

/// Lanes `0..MAX_RAILS` are those that we dialled, by the peer's rail; the rest are accepted, by our rail.
#[derive(Default)]
pub struct Lanes {
    /// Empty until the first large transfer.
    lanes: Vec<Option<Lane>>,
    /// One per lane that we may dial, then one for the connection's own queue pair.
    meters: [Meter; MAX_RAILS + 1],
    dial_at: Time,
}

impl Lanes {
    pub fn slot(&mut self, lane: u8) -> &mut Option<Lane> {
        self.lanes.resize_with(2 * MAX_RAILS, || None);
        &mut self.lanes[usize::from(lane)]
    }

    #[inline]
    pub fn qp(&mut self, lane: u8) -> Option<&mut Qp> {
        self.lanes.get_mut(usize::from(lane))?.as_mut()?.qp.as_mut()
    }

    #[inline]
    pub fn rails(&self, lane: u8) -> Option<(usize, u8)> {
        self.lanes.get(usize::from(lane))?.as_ref()?.rails
    }

    /// Whether it is time to dial the missing lanes again.
    pub fn is_due(&mut self) -> bool {
        let now = weft_os::now();
        (now >= self.dial_at)
            .then(|| self.dial_at = now + SECOND)
            .is_some()
    }

    fn meter(&mut self, lane: u8) -> &mut Meter {
        &mut self.meters[usize::from(lane).min(MAX_RAILS)]
    }

    /// The queue pair that would finish the transfer first, or `None` if that one has enough to do.
    #[inline(always)]
    pub fn choose(&mut self, transfer: &Transfer<Pin>) -> Option<u8> {
        // Only a read on the connection's own queue pair can show that a write is visible.
        if self.lanes.is_empty()
            || transfer.pin.is_none()
            || transfer.visible
            || transfer.local.len() < STRIPE
        {
            return Some(Ticket::SEND);
        }
        self.choose_for_stripe(transfer.remaining)
    }

    fn choose_for_stripe(&self, remaining: usize) -> Option<u8> {
        let usable = (0..MAX_RAILS as u8)
            .filter(|lane| self.rails(*lane).is_some())
            .chain([Ticket::SEND]);
        let meters = usable.map(|lane| (lane, self.meters[usize::from(lane).min(MAX_RAILS)]));
        // A slow rail must not get a stripe that it would still be carrying when a fast one has done all the rest.
        let alone = |meter: &Meter| meter.time_for(meter.queued + STRIPE + remaining);
        let limit = meters
            .clone()
            .filter(|(_, meter)| meter.cost > 0)
            .map(|(_, meter)| alone(&meter))
            .min();
        let open = meters.filter(|(_, meter)| {
            let hungry = meter.queued < 2 * STRIPE
                || meter.cost > 0 && meter.time_for(meter.queued) < LOOKAHEAD;
            hungry && limit.is_none_or(|limit| meter.time_for(meter.queued + STRIPE) <= limit)
        });
        open.min_by_key(|(_, meter)| (meter.time_for(meter.queued + STRIPE), meter.queued))
            .map(|(lane, _)| lane)
    }

    #[inline]
    pub fn on_posted(&mut self, lane: u8, len: usize) {
        if len == STRIPE {
            let meter = self.meter(lane);
            if meter.queued == 0 {
                meter.since = weft_os::now();
            }
            meter.queued += len;
        }
    }

    #[inline]
    pub fn on_landed(&mut self, lane: u8, len: usize) {
        if len == STRIPE {
            let (meter, now) = (self.meter(lane), weft_os::now());
            let sample = now - std::mem::replace(&mut meter.since, now);
            meter.cost = if meter.cost == 0 {
                sample
            } else {
                (7 * meter.cost + sample) / 8
            }
            .max(1);
            meter.queued -= len;
        }
    }

    pub fn take_ids(&mut self) -> impl Iterator<Item = Id> {
        self.lanes.drain(..).flatten().map(|lane| lane.id)
    }
}
