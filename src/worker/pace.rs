//! Who drives a worker, and the alarm that brings the progress thread to it.
//!
//! The thread has no tick. While the application polls and something is unfinished, the alarm is a dead man's switch:
//! the polls keep putting it off, so it rings only once they stop.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use weft_os::Timer;
use weft_transport::Instant;

/// How long after the application's last poll the thread takes over work that is unfinished.
pub const SHORT_LEASH: Duration = Duration::from_millis(2);
/// The same where work may come of which nobody would tell the thread.
pub const LONG_LEASH: Duration = Duration::from_millis(16);
/// The most for work that only the application waits for. An alarm that is due before the kernel's next tick makes
/// it reprogram the CPU's timer, which in a virtual machine takes as long as a message of 64 KiB.
pub const OWN_LEASH: Duration = Duration::from_millis(8);
/// How long a polling application has to run a timer itself.
const LAG: Duration = Duration::from_millis(1);
/// While the alarm must be put off, one poll in this many reads the clock.
const POLLS_PER_LOOK: u32 = 8;
const NO_LOOK: u32 = 1 << 30;

/// Who makes a worker's progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    /// It polls, so the transports wake the thread only when a peer asks them to.
    Application,
    /// The progress thread, which has yet to arm the transports.
    Thread,
    /// The progress thread, which the transports will wake for anything.
    Armed,
}

/// What the alarm must be set for, while the application drives.
#[derive(Clone, Copy)]
pub struct Needs {
    pub leash: Option<Duration>,
    /// The engine's next timer, and whether polls run that.
    pub deadline: Instant,
    pub is_run_by_polls: bool,
}

pub struct Pace {
    driver: Driver,
    timer: Timer,
    alarm: Instant,
    /// What the alarm was last set for.
    leash: Option<Duration>,
    /// Counts of the engine's polls: the next that must read the clock, and the last that was not the application's.
    look_at: u32,
    visited: u32,
}

impl Pace {
    pub fn new() -> io::Result<Pace> {
        Ok(Pace {
            driver: Driver::Thread,
            timer: Timer::new()?,
            alarm: Instant::NEVER,
            leash: None,
            look_at: 1,
            visited: 0,
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    #[inline(always)]
    pub fn must_look(&self, polls: u32) -> bool {
        polls.wrapping_sub(self.look_at) as i32 >= 0
    }

    /// The application has polled, and now reads the clock.
    pub fn on_look(&mut self, polls: u32) {
        self.driver = Driver::Application;
        self.look_at = polls.wrapping_add(NO_LOOK);
    }

    /// Ends polls that were made on the thread's behalf.
    pub fn hand_to(&mut self, driver: Driver, polls: u32) {
        self.driver = driver;
        self.visited = polls;
        self.look_at = polls.wrapping_add(1);
    }

    /// Whether the application has polled since then.
    pub fn is_polled(&self, polls: u32) -> bool {
        polls != self.visited
    }

    pub fn has_rung(&self, now: Instant) -> bool {
        self.alarm <= now
    }

    /// Whether it has rung for lack of polls.
    pub fn has_run_out(&self, now: Instant) -> bool {
        self.leash.is_some() && self.has_rung(now)
    }

    /// Whether the alarm is set for what a call has left: work that allows the `longest` leash, and a `deadline`.
    #[inline]
    pub fn covers(&self, longest: Option<Duration>, deadline: Instant) -> bool {
        longest.is_none_or(|longest| self.leash.is_some_and(|leash| leash <= longest))
            && (deadline >= self.alarm || deadline + LAG >= self.alarm)
    }

    /// For a worker that the thread drives.
    pub fn set_alarm(&mut self, at: Instant) {
        self.leash = None;
        self.set(at);
    }

    fn set(&mut self, at: Instant) {
        self.alarm = at;
        self.timer.set(at.as_nanos());
    }

    /// Brings the alarm forward if it must, and puts it off if it is about to ring for nothing.
    pub fn keep(&mut self, needs: Needs, now: Instant, polls: u32) {
        let by_leash = needs.leash.map_or(Instant::NEVER, |leash| now + leash);
        let wanted = by_leash.min(needs.deadline + LAG);
        let is_near = self.alarm < now + needs.leash.unwrap_or(SHORT_LEASH) / 2;
        let is_polling = self.driver == Driver::Application;
        if wanted < self.alarm || is_polling && is_near && wanted > self.alarm {
            self.set(wanted);
        }
        self.leash = needs.leash;
        if needs.leash.is_some() || needs.is_run_by_polls || self.alarm + LAG < wanted {
            self.look_soon(polls);
        }
    }

    #[inline]
    pub fn look_soon(&mut self, polls: u32) {
        let look_at = polls.wrapping_add(POLLS_PER_LOOK);
        if !self.must_look(look_at) {
            self.look_at = look_at;
        }
    }

    /// Has the next `keep` set the alarm afresh.
    pub fn clear_alarm(&mut self) {
        self.alarm = Instant::NEVER;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_put_the_alarm_off_with_few_system_calls_and_then_stop_looking() {
        let (mut pace, start) = (Pace::new().unwrap(), Instant::from_nanos(1 << 62));
        let (deadline, step) = (start + Duration::from_secs(1), Duration::from_micros(1));
        let (mut settings, mut last_look) = (0, 0);
        for polls in 1..100_000 {
            let now = start + step * polls;
            assert!(!pace.has_rung(now), "it has rung after {polls} polls");
            if pace.must_look(polls) {
                let (before, leash) = (pace.alarm, (polls < 50_000).then_some(SHORT_LEASH));
                let needs = Needs {
                    leash,
                    deadline,
                    is_run_by_polls: false,
                };
                pace.on_look(polls);
                pace.keep(needs, now, polls);
                assert!(leash.is_none_or(|leash| pace.alarm <= now + leash));
                settings += u32::from(pace.alarm != before);
                last_look = polls;
            }
        }
        assert_eq!(
            (settings, last_look / 1000, pace.alarm),
            (51, 50, deadline + LAG)
        );
    }
}
