//! A receiver that has no more room stops its senders' messages, and nothing else.

use weft_rdm::{Budget, Demand, Error};
use weft_sim::{MILLISECOND, Profile, SECOND};

use crate::job::{DELIVERED, INJECTED, Job, SENT, Style};
use crate::seeds::{Case, undisturbed, with_breaks};

const PROFILES: [Profile; 4] = [
    Profile::ROCE,
    Profile::IWARP,
    Profile::SOCKET,
    Profile::LOSSY,
];
const BOUND: usize = 64 << 10;

/// Endpoint 0 sends until it is refused for good. Returns how many messages endpoint 1 then holds.
fn flood(case: &Case, len: usize, style: Style) -> (Job, usize) {
    let mut job = Job::empty(case);
    for _ in 0..3 {
        let process = job.world.add_process(2);
        job.add(process, |config| config.budget = Budget::new(BOUND));
    }
    for _ in 0..500 {
        for _ in 0..20 {
            if !job.is_full((0, 1), Demand::Message) {
                job.send((0, 1), len, style);
            }
        }
        let is_full = job.is_full((0, 1), Demand::Message);
        job.run_for(if is_full { SECOND } else { MILLISECOND });
        if job.is_full((0, 1), Demand::Message) {
            let held = job.world.engine(1).report().unexpected_messages;
            return (job, held);
        }
    }
    panic!("the flood is never stopped");
}

/// Receives the flood, after which its sender goes on.
fn drained(mut job: Job) -> Job {
    job.settle();
    job.run_until(30 * SECOND, |job| !job.is_full((0, 1), Demand::Message));
    job
}

#[test]
fn floods_of_any_kind_stop_near_the_bound_and_then_arrive_in_order() {
    for (len, style, cost) in [
        (0, INJECTED, 96),
        (4000, INJECTED, 4112),
        (70_000, SENT, 512),
    ] {
        undisturbed(2, &PROFILES, |case| {
            let (job, held) = flood(case, len, style);
            // A ring or a datagram window may have been on its way.
            let on_the_way = (96 << 10) / if cost == 512 { 72 } else { len + 24 };
            assert!(
                (BOUND / 2 / cost..=BOUND / cost + on_the_way).contains(&held),
                "{held} messages of {len} bytes"
            );
            drained(job)
        });
    }
}

#[test]
fn one_sided_operations_replies_and_other_senders_pass_a_sender_that_is_stopped() {
    with_breaks(&PROFILES[..2], |case| {
        let (mut job, _) = flood(case, 8000, INJECTED);
        let passing = [
            job.write((0, 1), 0..20_000, DELIVERED),
            job.add_one((0, 1), true, SENT),
            job.read((1, 0), 0..20_000, SENT),
            job.message((1, 0), 100_000, SENT),
            job.send((2, 1), 100, DELIVERED),
        ];
        for id in passing {
            assert_eq!(job.wait(id, 30 * SECOND), None);
        }
        assert!(job.is_full((0, 1), Demand::Message));
        drained(job)
    });
}

#[test]
fn a_sender_that_is_stopped_learns_of_the_receivers_death() {
    undisturbed(3, &PROFILES, |case| {
        let (mut job, _) = flood(case, 8000, INJECTED);
        job.kill(1);
        job.run_until(10 * SECOND, |job| !job.is_full((0, 1), Demand::Message));
        let late = job.send((0, 1), 8, SENT);
        assert_eq!(job.wait(late, SECOND), Some(Error::PeerGone));
        job
    });
}
