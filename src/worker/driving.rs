//! Running a worker's engine, for the application or for the progress thread.
//!
//! Whatever has run it ends with [`Worker::flush`], and then with `keep_pace` or `keep_pace_asleep`. Only a call
//! that got [`FollowUp::None`] need not.

use std::time::Duration;

use weft_rdm::{Error, FollowUp, NoSink, PeerId, Poller, Unfinished};
use weft_transport::Instant;

use super::completions::flush_completions;
use super::instance::{BURST, Worker};
use super::pace::{Driver, LONG_LEASH, Needs, OWN_LEASH, SHORT_LEASH};
use super::signals::Source;
use super::verdicts::explain;
use crate::objects::{Attention, EntryArray, NoArray, Reader, Sink, now};

/// A transport that was busy may become free with no event, so it is tried this often.
const RETRY: Duration = Duration::from_millis(1);

/// The same for the end of a copy of device memory.
const COPY_RETRY: Duration = Duration::from_micros(50);

/// A poll can copy MiBs of a transfer, and an application that comes back waits for the lock until the polls end.
const TRANSFER_BURST: Duration = Duration::from_micros(250);

/// Where the progress thread has found the application.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Application {
    /// So if it is late, it has been preempted or the call is long. It has not gone off to compute.
    InCall,
    Elsewhere,
}

/// The application's side.
impl Worker {
    /// If it returns true, `handle` must be the next call.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.engine.poll() || self.pace.must_look(self.engine.polls())
    }

    /// Handles what that poll has found. Plain successes go straight to `reader`.
    #[inline(always)]
    pub fn handle(&mut self, reader: Reader<impl EntryArray>) -> FollowUp {
        let progress = self
            .engine
            .handle(&mut Sink::new(&mut self.outputs, reader));
        if progress.arrived {
            self.yielding.on_news();
        }
        if self.pace.must_look(self.engine.polls()) {
            return FollowUp::Needed;
        }
        progress.follow_up
    }

    /// The same for a call that reads no queue.
    #[inline(never)]
    pub fn handle_for_none(&mut self) -> FollowUp {
        self.handle(Reader::none(&mut NoArray))
    }

    /// Polls and handles, for a call that follows up anyway.
    #[inline(never)]
    pub fn drive(&mut self) {
        if self.poll() {
            _ = self.handle_for_none();
        }
    }

    /// Starts what a call has made possible, and ends at once a transfer that the transport has done in that call.
    pub fn advance(&mut self) {
        if self.pace.driver() == Driver::Armed {
            // Another thread may be asleep on it.
            return self.arm();
        }
        self.progress();
        if self.engine.is_transferring() {
            self.progress();
        }
    }

    /// After a receive: if it has met an announced message, the transfer starts in this call.
    #[inline]
    pub fn start_transfers(&mut self) {
        if self.engine.has_backlog() && self.engine.is_transferring() {
            self.advance();
        }
    }

    /// Ends a call that has posted `len` bytes, if it left more to do, was refused or is traced.
    #[cold]
    #[inline(never)]
    pub fn after_post(&mut self, peer: PeerId, len: usize, refusal: Option<Error>) {
        match refusal {
            // A caller that only retries must still get somewhere.
            Some(Error::Again) => self.drive(),
            Some(error) => explain(&self.engine, self.engine.resolve(peer), error),
            None => {
                if let Some(trace) = &mut self.trace {
                    trace.record(&self.engine, peer, len);
                }
                if self.engine.lacks_credits(peer) {
                    self.advance();
                }
            }
        }
    }

    /// After chores.
    pub fn resume(&mut self) {
        if self.engine.transports().is_cm_due() {
            self.service(now());
        }
        self.advance();
    }

    /// Reports the completions that the engine has queued.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.pace.must_look(self.engine.polls()) {
            self.look();
        }
        if !self.engine.completions().is_empty() {
            flush_completions(self);
        }
    }

    /// Does on a poll what the thread would otherwise be woken for.
    #[inline(never)]
    fn look(&mut self) {
        if self.pace.driver() == Driver::Armed {
            let key = Source::Worker(self.id).key();
            self.engine.transports().disarm(&self.signals.poller, key);
        }
        let now = now();
        self.pace.on_look(self.engine.polls());
        self.engine.retransmit(now);
        self.engine.ask(now);
        self.pace.keep(self.needs(), now, self.engine.polls());
    }

    /// Sees to it that the thread comes if the application does not come back.
    #[inline(always)]
    pub fn keep_pace(&mut self) {
        self.engine.set_unread(self.outputs.unread());
        let unfinished = self.engine.unfinished();
        // Under manual progress that has no leash, yet polls must wake a silent peer.
        if unfinished == Unfinished::Own {
            self.pace.look_soon(self.engine.polls());
        }
        // A call that copies a long message may take most of the leash.
        if self.engine.is_transferring()
            || !self
                .pace
                .covers(self.longest_leash(unfinished), self.engine.next_deadline())
        {
            self.review_pace();
        }
    }

    /// As `keep_pace`, and also for a change in who waits for its queues and counters.
    #[inline(never)]
    pub fn review_pace(&mut self) {
        self.pace.keep(self.needs(), now(), self.engine.polls());
    }

    #[inline(always)]
    fn longest_leash(&self, unfinished: Unfinished) -> Option<Duration> {
        match unfinished {
            _ if self.is_offloading => Some(SHORT_LEASH),
            Unfinished::Nothing => None,
            Unfinished::Own => self.is_automatic.then_some(OWN_LEASH),
            Unfinished::Peers => Some(SHORT_LEASH),
        }
    }

    fn needs(&self) -> Needs {
        let longest = self.longest_leash(self.engine.unfinished());
        let leash = match self.outputs.attention() {
            Attention::Certain => Some(SHORT_LEASH),
            Attention::None if longest.is_some() && !self.engine.has_posted_rma() => longest,
            _ if longest.is_some() => {
                longest.map(|most| (8 * self.engine.round_trip()).clamp(SHORT_LEASH, most))
            }
            Attention::Possible => Some(LONG_LEASH),
            Attention::None => self
                .engine
                .transports()
                .may_lose_wake_ups()
                .then_some(LONG_LEASH),
        };
        Needs {
            leash,
            deadline: self.engine.next_deadline(),
            is_run_by_polls: self.engine.retransmits_next()
                || self.engine.next_ask() != Instant::NEVER,
        }
    }
}

/// The progress thread's side.
impl Worker {
    /// Returns whether anything arrived. The completions wait in the engine.
    #[inline(never)]
    fn progress(&mut self) -> bool {
        self.engine.progress(&mut NoSink).arrived
    }

    /// Handles connection events and timers.
    fn service(&mut self, now: Instant) {
        // The engine keeps asking after peers that have only sent to us, unless they are held.
        for name in self.engine.unheld(now) {
            self.find_and_hold(&name);
        }
        if self.engine.service() {
            self.summon();
        }
        if let Some(trace) = &mut self.trace {
            trace.flush_if_stale(now);
        }
    }

    /// Repeats `attempt` for a short while, and returns whether it has succeeded.
    fn within_a_burst(&mut self, attempt: impl Fn(&mut Worker) -> bool) -> bool {
        let end = now() + TRANSFER_BURST;
        for _ in 0..BURST {
            if attempt(self) {
                return true;
            } else if self.engine.is_transferring() && now() >= end {
                break;
            }
        }
        false
    }

    /// Returns false if there was work instead.
    fn try_arm(&mut self) -> bool {
        let had_backlog = self.engine.has_backlog();
        if self.progress() {
            return false;
        }
        let key = Source::Worker(self.id).key();
        // SAFETY: arming neither closes nor polls.
        unsafe { self.engine.transports_mut() }.arm(&self.signals.poller, key);
        // Only a poll after arming shows that nothing was missed. A backlog gets a second try too.
        !(self.progress() || had_backlog && self.progress())
    }

    /// Leaves it to the progress thread, armed unless it is too busy for that yet.
    pub fn arm(&mut self) {
        let is_armed = self.within_a_burst(Worker::try_arm);
        let driver = if is_armed {
            Driver::Armed
        } else {
            Driver::Thread
        };
        self.pace.hand_to(driver, self.engine.polls());
        if !is_armed {
            self.summon();
        }
    }

    /// Before the application sleeps.
    pub fn hand_over(&mut self) {
        // A transfer that was posted since it was armed may need a poll, and signal nothing.
        let has_work = self.engine.has_backlog() || self.engine.is_transferring();
        if self.pace.driver() != Driver::Armed || has_work {
            self.arm();
        }
    }

    /// Does what the thread was woken for. It keeps the worker only if the application has stopped polling.
    pub fn visit(&mut self, application: Application) {
        let (now, is_away) = (now(), application == Application::Elsewhere);
        let takes_over = match (self.pace.driver(), self.pace.is_polled(self.engine.polls())) {
            (Driver::Thread | Driver::Armed, _) => true,
            _ if !is_away => false,
            (_, true) => self.pace.has_run_out(now) && self.needs().leash.is_some(),
            // Under manual progress, a timer alone is no reason.
            (_, false) => {
                self.is_automatic || !self.pace.has_rung(now) || self.pace.has_run_out(now)
            }
        };
        if self.pace.driver() == Driver::Application && is_away {
            self.engine.set_poller(Poller::Background);
        }
        self.progress();
        self.service(now);
        if takes_over {
            self.arm();
        }
        if self.pace.driver() != Driver::Armed {
            // SAFETY: arming neither closes nor polls.
            unsafe { self.engine.transports_mut() }.listen_for_wake_ups();
            self.is_behind = !self.within_a_burst(|worker| !worker.progress());
            self.pace.hand_to(self.pace.driver(), self.engine.polls());
        }
        self.engine.set_poller(Poller::Application);
    }

    /// Sets the alarm for what is next due, after `visit` or `hand_over`.
    pub fn keep_pace_asleep(&mut self) {
        let (now, polls) = (now(), self.engine.polls());
        self.engine.set_unread(self.outputs.unread());
        self.engine.ask(now);
        let is_behind = std::mem::take(&mut self.is_behind);
        if self.pace.driver() == Driver::Application {
            let mut needs = self.needs();
            needs.leash = is_behind.then_some(SHORT_LEASH).or(needs.leash);
            self.pace.clear_alarm();
            self.pace.keep(needs, now, polls);
        } else {
            let retry = if self.engine.is_copying() {
                now + COPY_RETRY
            } else if self.engine.has_backlog() {
                now + RETRY
            } else {
                Instant::NEVER
            };
            self.pace.set_alarm(
                retry
                    .min(self.engine.next_deadline())
                    .min(self.engine.next_ask()),
            );
        }
    }
}
