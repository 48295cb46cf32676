//! An application that stops polling delays nothing, and no timer has to make up for it.

use weft_rdm::Error;
use weft_sim::{MICROSECOND, MILLISECOND, Profile};

use crate::job::{DELIVERED, INJECTED, Job, LANE, SENT};
use crate::seeds::{Case, undisturbed};

/// No datagram is lost.
const PROFILES: [Profile; 3] = [Profile::ROCE, Profile::IWARP, Profile::SOCKET];

#[derive(Clone, Copy)]
enum Carrier {
    Connection,
    /// Where the profile has them.
    Datagrams,
}

/// Two endpoints that know each other, long after the timers of their set-up and long before a keep-alive.
fn pair(case: &Case, carrier: Carrier) -> Job {
    let mut job = Job::new(case, 2, 1);
    let rounds = match carrier {
        Carrier::Connection => 30,
        Carrier::Datagrams => 1,
    };
    for round in 0..2 * rounds {
        job.message((round % 2, 1 - round % 2), 8, DELIVERED);
        job.settle();
    }
    job.run_for(200 * MILLISECOND);
    job
}

/// Runs until these have succeeded, which no timer may have a part in.
fn arrive(job: &mut Job, ids: &[usize]) {
    let timers = job.world.timers();
    job.run_until(20 * MILLISECOND, |job| {
        ids.iter().all(|id| job.outcome(*id).is_some())
    });
    assert!(ids.iter().all(|id| job.outcome(*id) == Some(None::<Error>)));
    assert_eq!(job.world.timers(), timers, "a timer has run");
}

fn each_way(scenario: impl Fn(&mut Job, &mut fastrand::Rng)) {
    for carrier in [Carrier::Connection, Carrier::Datagrams] {
        undisturbed(40, &PROFILES, |case| {
            let mut job = pair(case, carrier);
            scenario(&mut job, &mut fastrand::Rng::with_seed(case.seed));
            for endpoint in 0..2 {
                job.world.set_computing(endpoint, false);
            }
            job
        });
    }
}

#[test]
fn a_long_first_access_to_a_region_waits_for_no_timer() {
    each_way(|job, rng| {
        job.world.set_computing(1, rng.bool());
        let access = match rng.bool() {
            true => job.read((0, 1), 0..LANE, SENT),
            false => job.write((0, 1), 0..LANE, SENT),
        };
        arrive(job, &[access]);
    });
}

#[test]
fn what_a_computing_sender_has_left_arrives_with_no_timer() {
    each_way(|job, rng| {
        job.world.set_computing(0, true);
        let longest = rng.choice([8, 8000, 30_000, 200_000]).unwrap();
        for _ in 0..rng.usize(1..60) {
            let len = rng.usize(..=longest);
            job.send(
                (0, 1),
                len,
                if len <= 1000 && rng.bool() {
                    INJECTED
                } else {
                    SENT
                },
            );
        }
        let last = job.receive((0, 1)).unwrap();
        arrive(job, &[last]);
    });
}

#[test]
fn a_computing_receiver_takes_eager_messages_with_no_timer() {
    each_way(|job, rng| {
        job.world.set_computing(1, true);
        let mut sends: Vec<_> = (0..rng.usize(..40))
            .map(|_| job.message((0, 1), rng.usize(..30_000), SENT))
            .collect();
        sends.push(job.message((0, 1), 8, DELIVERED));
        arrive(job, &sends);
    });
}

#[test]
fn a_computing_target_serves_one_sided_operations_with_no_timer() {
    each_way(|job, rng| {
        job.world.set_computing(1, true);
        for _ in 0..5 {
            let range = 0..rng.choice([8, 5000, LANE]).unwrap();
            let id = match rng.u8(..3) {
                0 => job.write((0, 1), range, DELIVERED),
                1 => job.read((0, 1), range, SENT),
                _ => job.add_one((0, 1), true, SENT),
            };
            arrive(job, &[id]);
        }
    });
}

#[test]
fn an_injected_atomic_takes_effect_at_a_computing_target_with_no_timer() {
    each_way(|job, _| {
        job.world.set_computing(1, true);
        job.add_one((0, 1), false, INJECTED);
        let served = |job: &Job| {
            job.world
                .engine(1)
                .stats()
                .links
                .iter()
                .any(|traffic| traffic.served > 0)
        };
        job.run_until(MILLISECOND, |job| served(job));
    });
}

#[test]
fn a_peer_that_polls_is_never_woken() {
    undisturbed(10, &PROFILES, |case| {
        let mut job = pair(case, Carrier::Connection);
        let before = job.world.events().wake_ups_sent;
        for count in 1..=20 {
            for _ in 0..count {
                job.message((0, 1), 1000 * (count % 3), INJECTED);
            }
            job.add_one(
                (1, 0),
                count % 2 == 0,
                if count % 2 == 0 { SENT } else { INJECTED },
            );
            job.settle();
            job.run_for(300 * MICROSECOND);
        }
        assert_eq!(job.world.events().wake_ups_sent, before);
        job
    });
}
