//! The search for a way to one peer: when to try another route, when to try again, and when to give up.

use std::time::Duration;

use weft_transport::{Failure, Instant};

use crate::op::Error;
use crate::wire::Request;

/// How long the first request may hold a slot that others want. It doubles with each retry, up to 16 times.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many retries have no reply on one link before a slower one is tried.
const RETRIES_PER_LINK: u32 = 4;
/// How long a process may stay out of resources before its operations fail.
const EXHAUSTION_TIME: Duration = Duration::from_secs(10);
/// How long a socket address may be silent on one route while another turns us away. On soft-iWARP it is so for good:
/// the TCP port is the RDMA listener's.
const DENIAL_TIME: Duration = Duration::from_secs(10);
/// How long an endpoint that is closing waits for a server to start.
const LAST_CALL: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Step {
    #[default]
    Idle,
    /// Waiting for a slot.
    Queued(Request),
    Sent(Request),
    PausedUntil(Request, Instant),
}

/// Whom an attempt looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sought {
    /// An endpoint that has been there, so a refusal shows its end.
    Peer,
    /// A server that may not have started yet.
    Server,
    /// The same, for an endpoint that is closing.
    LastServer,
    /// A peer that nothing waits on, so it gets a verdict only with proof. A later keep-alive asks again.
    Stray,
    /// The same, where a refusal may come from NAT or a firewall.
    UnverifiedStray,
}

/// What follows a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    TryRoute,
    Retry,
    GiveUp(Error),
    /// Give up with no verdict.
    Stop,
}

/// What else could be tried while a request has had no reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alternative {
    /// There is one route, and nobody waits for the slot.
    None,
    /// The link has no further route.
    SameLink,
    NextRail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overdue {
    WaitUntil(Instant),
    RetryLink,
    Failed,
}

/// One pass over the routes: how many were tried, and what they said.
#[derive(Default)]
struct Round {
    tried: u8,
    refused: Option<Error>,
    unanswered: Option<Error>,
}

#[derive(Default)]
pub struct ConnectAttempt {
    pub step: Step,
    pub started: Instant,
    /// The peer's last use before the operation that needs the connection.
    pub last_used: Option<u64>,
    /// Since when nothing has replied.
    silent_since: Option<Instant>,
    retries: u32,
    round: Round,
}

impl ConnectAttempt {
    pub fn is_first_try(&self) -> bool {
        self.retries == 0 && self.silent_since.is_none()
    }

    pub fn patience(&self) -> Duration {
        PATIENCE * (1 << self.retries.min(4))
    }

    /// The peer has accepted or rejected a request.
    pub fn on_reply(&mut self) {
        self.silent_since = None;
        self.round = Round::default();
    }

    pub fn on_probe_reply(&mut self) {
        self.retries = 0;
    }

    /// Counts a retry, and returns the growing time before it. `jitter` is in 256ths.
    pub fn back_off(&mut self, request: Request, jitter: u32) -> Duration {
        self.retries += 1;
        let unit = Duration::from_millis(if request == Request::Upgrade { 100 } else { 1 });
        (unit * (1 << self.retries.min(8))).min(MAX_BACKOFF) * jitter / 256
    }

    /// Notes that the request that was sent at `sent` has had no reply, and returns since when none has.
    pub fn on_silence(&mut self, sent: Instant) -> Instant {
        *self.silent_since.get_or_insert(sent)
    }

    /// A request has run past its deadline, at `now`. The search may go on until `limit`.
    pub fn on_overdue(
        &mut self,
        alternative: Alternative,
        now: Instant,
        limit: Instant,
    ) -> Overdue {
        match alternative {
            // The peer may only be slow, and aborting would lose our place in its line.
            Alternative::None if now < limit => Overdue::WaitUntil((now + PATIENCE).min(limit)),
            Alternative::SameLink if now < limit && self.retries < RETRIES_PER_LINK => {
                self.round.tried = 0;
                Overdue::RetryLink
            }
            _ => Overdue::Failed,
        }
    }

    /// Whether a [`Failure::Passing`] is worth another try on the same route.
    pub fn has_retries_left(&self) -> bool {
        self.retries < RETRIES_PER_LINK
    }

    /// A request has failed on one of `routes`, after `silence` with no reply on any.
    pub fn on_failure(
        &mut self,
        failure: Failure,
        routes: u8,
        sought: Sought,
        silence: Duration,
        timeout: Duration,
    ) -> Next {
        let round = &mut self.round;
        round.tried += 1;
        match failure {
            Failure::Absent => {}
            Failure::Refused => round.refused = round.refused.or(Some(Error::PeerGone)),
            // Another job may own the address on this route, while the peer is at the end of the next.
            Failure::Denied => round.refused = Some(Error::Denied),
            Failure::Silent | Failure::Passing => round.unanswered = Some(Error::TimedOut),
            Failure::Exhausted => round.unanswered = Some(Error::Exhausted),
        }
        if round.tried < routes {
            return Next::TryRoute;
        }
        let round = std::mem::take(round);
        let (error, patience) = match (round.unanswered, round.refused, sought) {
            (None, Some(Error::PeerGone), Sought::Stray) => return Next::GiveUp(Error::PeerGone),
            (_, _, Sought::Stray | Sought::UnverifiedStray) => return Next::Stop,
            (Some(_), Some(Error::Denied), Sought::Server) => {
                (Error::Denied, DENIAL_TIME.min(timeout))
            }
            (Some(Error::Exhausted), ..) => (Error::Exhausted, EXHAUSTION_TIME.min(timeout)),
            (Some(error), ..) => (error, timeout),
            (None, Some(Error::PeerGone), Sought::Server) => (Error::TimedOut, timeout),
            (None, Some(Error::PeerGone), Sought::LastServer) => (Error::TimedOut, LAST_CALL),
            (None, refusal, _) => return Next::GiveUp(refusal.unwrap_or(Error::NoRoute)),
        };
        if silence >= patience {
            Next::GiveUp(error)
        } else {
            Next::Retry
        }
    }
}

#[cfg(test)]
mod tests {
    use Failure::*;
    use Next::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(300);

    #[test]
    fn the_verdict_follows_from_what_every_route_said() {
        for (failures, sought, seconds, expected) in [
            ([Absent, Absent], Sought::Peer, 0, GiveUp(Error::NoRoute)),
            ([Refused, Absent], Sought::Peer, 0, GiveUp(Error::PeerGone)),
            ([Denied, Refused], Sought::Peer, 0, GiveUp(Error::Denied)),
            ([Refused, Silent], Sought::Peer, 299, Retry),
            (
                [Refused, Silent],
                Sought::Peer,
                300,
                GiveUp(Error::TimedOut),
            ),
            ([Absent, Exhausted], Sought::Peer, 9, Retry),
            (
                [Absent, Exhausted],
                Sought::Peer,
                10,
                GiveUp(Error::Exhausted),
            ),
            ([Refused, Refused], Sought::Server, 299, Retry),
            (
                [Refused, Refused],
                Sought::Server,
                300,
                GiveUp(Error::TimedOut),
            ),
            (
                [Refused, Refused],
                Sought::LastServer,
                1,
                GiveUp(Error::TimedOut),
            ),
            (
                [Refused, Refused],
                Sought::Stray,
                0,
                GiveUp(Error::PeerGone),
            ),
            ([Refused, Silent], Sought::Stray, 0, Stop),
            ([Refused, Refused], Sought::UnverifiedStray, 0, Stop),
        ] {
            let (mut attempt, silence) = (ConnectAttempt::default(), Duration::from_secs(seconds));
            let steps =
                failures.map(|failure| attempt.on_failure(failure, 2, sought, silence, TIMEOUT));
            assert_eq!(
                steps,
                [TryRoute, expected],
                "{failures:?} of {sought:?} after {seconds} s"
            );
        }
    }

    #[test]
    fn a_silent_link_is_retried_four_times_before_the_next() {
        let (mut attempt, now) = (ConnectAttempt::default(), Instant::ZERO);
        let waits = attempt.on_overdue(Alternative::None, now, now + TIMEOUT);
        assert_eq!(waits, Overdue::WaitUntil(now + PATIENCE));
        let mut backoffs = Vec::new();
        while attempt.on_overdue(Alternative::SameLink, now, now + TIMEOUT) == Overdue::RetryLink {
            backoffs.push(attempt.back_off(Request::Connect, 256).as_millis());
        }
        assert_eq!(backoffs, [2, 4, 8, 16]);
    }
}
