//! Deadlines.

use std::cmp::Reverse;

use super::Engine;
use super::state::*;
use super::sweep::SWEEP;
use crate::Time;
use crate::link::{ConnId, Links};
use crate::op::PeerId;

/// A timer is never cancelled: whoever it names checks its own deadline.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Conn(ConnId),
    Dial(PeerId),
    Datagrams(PeerId),
    Slots,
    Sweep,
}

impl<L: Links> Engine<L> {
    pub(super) fn set_timer(&mut self, at: Time, timer: Timer) {
        self.timers.push(Reverse((at, timer)));
    }

    /// When [`service`](Self::service) is next due.
    #[inline]
    pub fn next_deadline(&self) -> Time {
        self.timers.peek().map_or(Time::MAX, |Reverse((at, _))| *at)
    }

    pub(super) fn run_timers(&mut self) {
        let now = self.links.now();
        while self.next_deadline() <= now
            && let Some(Reverse((_, timer))) = self.timers.pop()
        {
            match timer {
                Timer::Conn(number) => match self
                    .conns
                    .get(number as usize)
                    .filter(|conn| conn.deadline <= now)
                {
                    Some(conn) if matches!(conn.state, State::Dialling | State::Probing) => {
                        self.on_dial_overdue(number)
                    }
                    Some(_) => self.disconnect(number),
                    None => {}
                },
                Timer::Dial(id) => self.resume_dial(id, now),
                Timer::Datagrams(id) => self.on_datagram_timer(id, now),
                Timer::Slots => self.unsettled = true,
                Timer::Sweep => {
                    self.sweep();
                    self.timers.shrink_to(4 * self.timers.len() + 64);
                    self.sweep_at = now + SWEEP;
                    self.set_timer(self.sweep_at, Timer::Sweep);
                }
            }
        }
    }
}
