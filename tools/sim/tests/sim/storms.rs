//! Many peers at once, against small caps. The transport checks the cap throughout.

use weft_rdm::Policy;
use weft_sim::{MILLISECOND, Profile, SECOND};

use crate::job::*;
use crate::seeds::*;

#[test]
fn everybody_connects_to_one_endpoint() {
    for cap in [1, 8] {
        undisturbed(2, &[Profile::IWARP.compact()], |case| {
            // More than may wait in line, so some are told to try again.
            let mut job = Job::new(case, 1200, cap);
            for endpoint in 1..1200 {
                job.message((endpoint, 0), 50, DELIVERED);
            }
            job.settle();
            job
        });
    }
}

#[test]
fn everybody_connects_to_everybody() {
    for (cap, policy) in [
        (1, Policy::Lru),
        (1, Policy::LruM),
        (2, Policy::LruM),
        (4, Policy::Lru),
    ] {
        undisturbed(3, &ALL, |case| {
            let mut job = Job::empty(case);
            for _ in 0..16 {
                let process = job.world.add_process(cap);
                job.add(process, |config| config.policy = policy);
            }
            for (from, to) in (0..16).flat_map(|from| (0..16).map(move |to| (from, to))) {
                job.message(
                    (from, to),
                    if (from + to) % 5 == 0 { 70_000 } else { 1000 },
                    DELIVERED,
                );
            }
            let start = job.world.now();
            job.settle();
            assert!(
                job.world.now() - start < SECOND,
                "it took a timeout to make progress"
            );
            job
        });
    }
}

#[test]
fn two_peers_evict_each_other_at_once() {
    with_breaks(&CONNECTED, |case| {
        let mut job = Job::new(case, 4, 1);
        job.message((0, 1), 10, DELIVERED);
        job.settle();
        job.run_for(20 * MILLISECOND);
        for pair in [(0, 1), (1, 0), (0, 2), (1, 3), (0, 1), (1, 0)] {
            job.message(pair, 5000, SENT);
        }
        job.settle();
        job.wait_until_idle();
        let evicted = [0, 1].map(|endpoint| {
            job.world
                .engine(endpoint)
                .stats()
                .events
                .connections_evicted
        });
        assert!(case.fault.is_some() || !evicted.contains(&0), "{evicted:?}");
        job
    });
}

#[test]
fn endless_talkers_starve_nobody() {
    undisturbed(3, &ALL, |case| {
        let mut job = Job::new(case, 12, 1);
        job.world.adjust(|profile| profile.latency *= 50);
        let mut talk = [(0, 1), (2, 0)].map(|pair| (pair, job.message(pair, 100, DELIVERED)));
        let quiet: Vec<_> = (3..12)
            .map(|endpoint| {
                if endpoint % 2 == 0 {
                    (endpoint, 0)
                } else {
                    (0, endpoint)
                }
            })
            .collect();
        let quiet: Vec<_> = quiet
            .into_iter()
            .map(|pair| job.message(pair, 100, DELIVERED))
            .collect();
        job.run_until(SECOND, |job| {
            for (pair, latest) in &mut talk {
                if job.outcome(*latest).is_some() {
                    *latest = job.message(*pair, 100, DELIVERED);
                }
            }
            quiet.iter().all(|id| job.outcome(*id).is_some())
        });
        job
    });
}

#[test]
fn the_endpoints_of_a_process_share_one_cap() {
    undisturbed(10, &ALL, |case| {
        let mut job = Job::empty(case);
        for _ in 0..3 {
            let process = job.world.add_process(2);
            for _ in 0..3 {
                job.add(process, |_| {});
            }
        }
        for (from, to) in (0..9).flat_map(|from| (0..9).map(move |to| (from, to))) {
            job.message((from, to), 3000, DELIVERED);
        }
        job.settle();
        job.run_for(100 * MILLISECOND);
        assert!((0..3).all(|process| job.world.connections(process) <= 2));
        job
    });
}

#[test]
fn stopped_peers_do_not_keep_the_others_out() {
    undisturbed(3, &CONNECTED, |case| {
        let mut job = Job::new(case, 8, 1);
        for endpoint in 1..7 {
            job.world.set_stopped(endpoint, true);
            job.message((0, endpoint), 10, DELIVERED);
        }
        let incoming = job.message((7, 0), 10, DELIVERED);
        job.wait(incoming, 100 * MILLISECOND);
        job.world.break_connections(7);
        job.run_for(MILLISECOND);
        let outgoing = job.message((0, 7), 10, DELIVERED);
        job.wait(outgoing, 30 * SECOND);
        for endpoint in 1..7 {
            job.world.set_stopped(endpoint, false);
        }
        job
    });
}
