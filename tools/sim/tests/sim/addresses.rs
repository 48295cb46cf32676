//! Peers that are known only by their socket address, or not at all.

use weft_rdm::Error;
use weft_sim::routes::{Condition, TCP};
use weft_sim::{MILLISECOND, Profile, SECOND};

use crate::job::*;
use crate::seeds::*;

#[test]
fn an_address_leads_to_the_successor_of_an_endpoint_that_has_ended() {
    for len in [10, 1000] {
        with_breaks(&ALL, |case| {
            let mut job = Job::new(case, 2, 1);
            job.use_address((0, 1));
            job.message((0, 1), len, DELIVERED);
            job.settle();
            job.run_for(20 * MILLISECOND);
            let successor = job.restart(1);
            job.run_for(3 * SECOND);
            job.use_address((0, successor));
            job.message((0, successor), 200, DELIVERED);
            job.message((successor, 0), 300, DELIVERED);
            job
        });
    }
}

#[test]
fn what_an_endpoint_may_have_seen_does_not_go_to_its_successor() {
    undisturbed(5, &ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        job.use_address((0, 1));
        job.message((0, 1), 10, DELIVERED);
        job.settle();
        job.world.set_stopped(1, true);
        let old = job.send((0, 1), 100, DELIVERED);
        job.restart(1);
        assert_eq!(job.wait(old, 5 * SECOND), Some(Error::PeerGone));
        job
    });
}

#[test]
fn a_receive_directed_at_the_address_of_a_known_sender_matches_at_once() {
    for pause in [0, 5].map(|seconds| seconds * SECOND) {
        undisturbed(5, &ALL, |case| {
            let mut job = Job::new(case, 2, 1);
            let first = job.send((1, 0), 10, DELIVERED);
            job.wait(first, SECOND);
            job.run_for(pause);
            job.use_address((0, 1));
            job.send((1, 0), 10, DELIVERED);
            let second = job.receive((1, 0)).unwrap();
            assert_eq!(job.wait(second, 10 * MILLISECOND), None);
            job
        });
    }
}

#[test]
fn a_sender_that_is_never_held_is_forgotten_once_it_has_gone_and_not_before() {
    undisturbed(5, &ALL, |case| {
        let mut job = Job::new(case, 3, 1);
        for client in [1, 2] {
            job.write((client, 0), 0..10, DELIVERED);
            job.settle();
        }
        job.kill(2);
        job.run_for(10 * SECOND);
        assert_eq!(
            [1, 2].map(|client| job.world.engine(0).knows(&job.world.name(client))),
            [true, false]
        );
        job.read((1, 0), 0..10, SENT);
        job
    });
}

#[test]
fn a_client_that_cannot_be_connected_to_keeps_its_stream_across_an_eviction() {
    for condition in [Condition::Refused, Condition::Absent, Condition::Denied] {
        undisturbed(
            3,
            &[Profile {
                routes: &[TCP],
                ..Profile::SOCKET
            }],
            |case| {
                let mut job = Job::new(case, 3, 1);
                job.world.set_route(1, TCP, condition);
                for client in [1, 2, 1] {
                    job.write((client, 0), 0..10, DELIVERED);
                    job.settle();
                    job.run_for(10 * SECOND);
                }
                job
            },
        );
    }
}

#[test]
fn datagrams_confirm_an_idle_listener_sooner_than_a_probe_could() {
    undisturbed(
        3,
        &[Profile {
            control_latency: MILLISECOND,
            ..Profile::ROCE
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            job.use_address((0, 1));
            job.write((0, 1), 0..10, DELIVERED);
            job.settle();
            job.run_for(3 * SECOND);
            let later = job.write((0, 1), 0..10, DELIVERED);
            assert_eq!(job.wait(later, MILLISECOND / 2), None);
            job
        },
    );
}

#[test]
fn all_that_was_posted_before_the_verdict_on_a_listener_fails_with_it() {
    undisturbed(5, &CONNECTED, |case| {
        let mut job = Job::new(case, 2, 1);
        job.use_address((0, 1));
        let unmatched = job.send((0, 1), 100_000, SENT);
        job.run_for(20 * MILLISECOND);
        job.kill(1);
        job.run_for(MILLISECOND);
        let receive = job.receive_in_vain((1, 0));
        assert_eq!(
            [unmatched, receive].map(|id| job.wait(id, 5 * SECOND)),
            [Some(Error::PeerGone); 2]
        );
        job
    });
}
