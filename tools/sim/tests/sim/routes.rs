//! Several routes to a peer: which one is taken, falling over to the next, and the verdict when none works.

use std::time::Duration;

use weft_rdm::Error;
use weft_sim::routes::Condition::{self, *};
use weft_sim::routes::{EVERY_ROUTE, RAILS, SHM, TCP};
use weft_sim::{MILLISECOND, Profile, SECOND};
use weft_transport::{Link, Route};

use crate::job::*;
use crate::seeds::*;

const NEARBY: Profile = Profile {
    routes: &EVERY_ROUTE,
    ..Profile::IWARP
};
const REMOTE: Profile = Profile {
    routes: &[RAILS[0], RAILS[1], TCP],
    ..Profile::IWARP
};
const TIMEOUT: Duration = Duration::from_secs(60);

fn with_datagrams(profile: Profile) -> Profile {
    Profile {
        routes: profile.routes,
        ..Profile::ROCE
    }
}

/// Two endpoints, with the first routes to endpoint 1 in these conditions.
fn pair(case: &Case, conditions: &[Condition]) -> Job {
    let mut job = Job::empty(case);
    for _ in 0..2 {
        let process = job.world.add_process(1);
        job.add(process, |config| config.timeout = TIMEOUT);
    }
    set_routes(&mut job, case, conditions);
    job
}

fn set_routes(job: &mut Job, case: &Case, conditions: &[Condition]) {
    for (route, condition) in case.profile.routes.iter().zip(conditions) {
        job.world.set_route(1, *route, *condition);
    }
}

/// Sends a message to endpoint 1, and checks that a connection on `route` carried it.
fn expect_route(job: &mut Job, route: Route, time: Duration) {
    let received =
        |job: &Job| job.world.engine(1).stats().links[route.link as usize].messages_received;
    let before = received(job);
    let message = job.message((0, 1), 100, DELIVERED);
    assert_eq!(job.wait(message, time), None);
    assert_eq!(
        (job.world.routes_in_use(0), received(job)),
        (vec![route], before + 1)
    );
}

#[test]
fn the_first_route_that_works_is_taken() {
    for condition in [Absent, Refused, Denied, Silent] {
        for (bad, route) in EVERY_ROUTE.into_iter().enumerate() {
            undisturbed(2, &[NEARBY], |case| {
                let mut job = pair(case, &vec![condition; bad]);
                expect_route(
                    &mut job,
                    route,
                    if condition == Silent {
                        30 * SECOND
                    } else {
                        MILLISECOND
                    },
                );
                job
            });
        }
    }
}

#[test]
fn a_stream_falls_over_from_route_to_route_and_returns_from_tcp() {
    undisturbed(4, &[NEARBY], |case| {
        let mut job = pair(case, &[]);
        for route in [SHM, RAILS[0], RAILS[1]] {
            expect_route(&mut job, route, 30 * SECOND);
            job.world.set_route(1, route, Silent);
            job.world.cut_route(1, route);
        }
        expect_route(&mut job, TCP, 30 * SECOND);
        job.world.set_route(1, RAILS[0], Working);
        job.world.cut_route(1, TCP);
        expect_route(&mut job, RAILS[0], 30 * SECOND);
        job
    });
}

#[test]
fn every_operation_survives_the_loss_of_its_route_at_any_step() {
    let one_rail = Profile {
        routes: &[RAILS[0], TCP],
        ..Profile::IWARP
    };
    for (profile, next) in [
        (NEARBY, Link::Verbs),
        (REMOTE, Link::Verbs),
        (one_rail, Link::Tcp),
    ] {
        let lost = profile.routes[0];
        with_faults(
            2,
            &[profile, with_datagrams(profile)],
            &[Fault::Silence(lost)],
            |case| {
                let mut job = Job::new(case, 2, 1);
                for pair in [(0, 1), (1, 0)] {
                    job.message(pair, 10, INJECTED);
                    job.message(pair, 40_000, SENT);
                    job.write(pair, 0..10_000, SENT);
                    job.add_one(pair, true, SENT);
                    job.read(pair, 9000..9100, SENT);
                }
                job.settle();
                if job.world.condition(0, lost) == Silent {
                    let carriers = if lost == SHM {
                        &[next, Link::Datagram][..]
                    } else {
                        &[next]
                    };
                    let received = |job: &Job| -> u64 {
                        carriers
                            .iter()
                            .map(|link| {
                                job.world.engine(1).stats().links[*link as usize].messages_received
                            })
                            .sum()
                    };
                    let before = received(&job);
                    job.message((0, 1), 10, DELIVERED);
                    job.settle();
                    assert_eq!(received(&job), before + 1);
                }
                job
            },
        );
    }
}

#[test]
fn shm_takes_no_slot_from_a_peer_on_verbs() {
    undisturbed(2, &[NEARBY], |case| {
        let mut job = Job::new(case, 8, 1);
        job.world.set_route(1, SHM, Absent);
        for endpoint in 1..8 {
            job.message((0, endpoint), 100, DELIVERED);
        }
        job.settle();
        job.run_for(100 * MILLISECOND);
        assert!((1..8).all(|endpoint| job.is_connected((0, endpoint))));
        let events = job.world.events();
        assert_eq!(
            (
                events.shm_connections,
                events.connections_opened,
                events.connections_evicted
            ),
            (6, 1, 0)
        );
        job
    });
}

/// Any silence leaves the peer a chance, another job's answer says more than a refusal, and absence says least.
fn verdict(conditions: &[Condition]) -> Error {
    let verdicts = [
        (Silent, Error::TimedOut),
        (Denied, Error::Denied),
        (Refused, Error::PeerGone),
    ];
    verdicts
        .into_iter()
        .find(|(sign, _)| conditions.contains(sign))
        .map_or(Error::NoRoute, |(_, error)| error)
}

#[test]
fn routes_that_disagree_give_the_same_verdict_in_any_order() {
    let bad = [Absent, Refused, Denied, Silent];
    for index in 0..bad.len().pow(3) {
        let conditions = [1, 4, 16].map(|digit| bad[index / digit % bad.len()]);
        undisturbed(2, &[REMOTE], |case| {
            let (mut job, error) = (pair(case, &conditions), verdict(&conditions));
            let start = job.world.now();
            job.lenient = true;
            let lost = job.write((0, 1), 0..100, DELIVERED);
            assert_eq!(
                job.wait(lost, TIMEOUT + 30 * SECOND),
                Some(error),
                "{conditions:?}"
            );
            let took = job.world.now() - start;
            assert!(
                if error == Error::TimedOut {
                    took >= TIMEOUT
                } else {
                    took < MILLISECOND
                },
                "{conditions:?}"
            );

            // Only a verdict on the peer itself is final.
            set_routes(&mut job, case, &[Working; 3]);
            let later = job.add_one((0, 1), true, SENT);
            let expected =
                Some(error).filter(|error| matches!(error, Error::PeerGone | Error::Denied));
            assert_eq!(job.wait(later, SECOND), expected, "{conditions:?}");
            job.lenient = false;
            job
        });
    }
}

#[test]
fn a_silent_route_that_comes_back_outweighs_the_refusals_of_the_others() {
    for (silent, route) in REMOTE.routes.iter().enumerate() {
        undisturbed(2, &[REMOTE], |case| {
            let mut conditions = [Refused, Denied, Refused];
            conditions[silent] = Silent;
            let mut job = pair(case, &conditions);
            let message = job.message((0, 1), 100, DELIVERED);
            job.run_for(TIMEOUT / 2);
            assert_eq!(job.outcome(message), None);
            job.world.set_route(1, *route, Working);
            job.wait(message, 10 * SECOND);
            expect_route(&mut job, *route, MILLISECOND);
            job
        });
    }
}

#[test]
fn a_refusal_on_the_route_that_has_worked_is_a_death_whatever_the_others_say() {
    undisturbed(2, &[REMOTE], |case| {
        let mut job = pair(case, &[Silent, Working, Silent]);
        expect_route(&mut job, RAILS[1], 30 * SECOND);
        job.kill(1);
        let doomed = job.send((0, 1), 100, DELIVERED);
        assert_eq!(job.wait(doomed, SECOND), Some(Error::PeerGone));
        job
    });
}
