//! Opening, replacing and closing connections. Each test has a break at every step.

use weft_rdm::CompletionLevel;
use weft_sim::{MILLISECOND, SECOND};

use crate::job::*;
use crate::seeds::*;

#[test]
fn a_victim_that_never_answers_is_closed_alone_and_loses_nothing() {
    with_breaks(&CONNECTED, |case| {
        let mut job = Job::new(case, 3, 1);
        job.message((0, 1), 10, DELIVERED);
        job.settle();
        job.world.set_stopped(1, true);
        for _ in 0..12 {
            job.message((0, 1), 100, INJECTED);
        }
        let newcomer = job.message((0, 2), 10, DELIVERED);
        // The new connection does not wait for the drain. After a break it may wait for a request to time out.
        job.wait(
            newcomer,
            if case.fault.is_none() {
                20 * MILLISECOND
            } else {
                30 * SECOND
            },
        );
        job.run_for(2500 * MILLISECOND);
        assert!(!job.is_connected((0, 1)));
        job.world.set_stopped(1, false);
        job
    });
}

#[test]
fn a_lost_acknowledgement_repeats_nothing() {
    with_breaks(&CONNECTED, |case| {
        let mut job = Job::new(case, 3, 1);
        for round in 0..6 {
            // Silent operations leave the sender with consumed bytes that it has no word of.
            job.add_one((0, 1 + round % 2), false, INJECTED);
            job.message((0, 1 + round % 2), 10, INJECTED);
            job.settle();
        }
        job
    });
}

#[test]
fn crossed_requests_leave_one_connection() {
    with_faults(20, &CONNECTED, &[Fault::Break], |case| {
        let mut job = Job::new(case, 2, 4);
        job.message((0, 1), 10, DELIVERED);
        job.message((1, 0), 10, DELIVERED);
        job.settle();
        job.run_for(100 * MILLISECOND);
        let connections = [0, 1].map(|process| job.world.connections(process));
        assert!(
            connections == [1, 1] || case.fault.is_some() && connections == [0, 0],
            "{connections:?}"
        );
        job
    });
}

#[test]
fn a_ring_of_full_processes_that_connect_to_each_other_makes_progress() {
    with_breaks(&CONNECTED, |case| {
        let mut job = Job::new(case, 4, 1);
        for distance in 1..4 {
            for endpoint in 0..4 {
                job.message((endpoint, (endpoint + distance) % 4), 100, DELIVERED);
            }
        }
        job
    });
}

#[test]
fn what_waits_for_the_application_holds_no_slot() {
    with_breaks(&CONNECTED, |case| {
        let mut job = Job::new(case, 3, 1);
        let unmatched = job.send((0, 1), 100_000, SENT);
        job.send(
            (0, 0),
            100_000,
            Style {
                level: CompletionLevel::Match,
                ..SENT
            },
        );
        job.run_until(30 * SECOND, |job| job.world.engine(1).has_unexpected());
        job.run_for(20 * MILLISECOND);
        let other = job.message((0, 2), 10, DELIVERED);
        job.wait(other, 30 * SECOND);
        job.run_for(100 * MILLISECOND);
        assert_eq!(job.outcome(unmatched), None);
        assert!(
            case.fault.is_some() || job.world.connections(0) == 1 && job.world.connections(1) == 0
        );
        job
    });
}

#[test]
fn a_directed_receive_takes_no_connection_from_anyone() {
    undisturbed(3, &CONNECTED, |case| {
        let mut job = Job::new(case, 3, 1);
        job.message((0, 1), 10, DELIVERED);
        let waiting = job.receive_in_vain((2, 0));
        job.run_for(20 * SECOND);
        assert_eq!(job.outcome(waiting), None);
        let events = job.world.events();
        assert_eq!(
            (events.connections_opened, events.connections_evicted),
            (1, 0)
        );
        job.kill(2);
        job
    });
}

#[test]
fn a_message_arrives_before_its_sender_is_known_and_its_address_is_the_same_peer() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        job.use_address((0, 1));
        job.send((0, 1), 100, SENT);
        let last = job.send((0, 1), 20_000, DELIVERED);
        job.wait(last, 30 * SECOND);
        assert!(job.world.engine(1).knows(&job.world.name(0)));
        // Both receives are directed, this one at the address.
        job.message((1, 0), 100, SENT);
        job
    });
}

#[test]
fn a_keep_alive_does_not_give_up_on_a_peer_whose_name_has_not_arrived() {
    undisturbed(4, &CONNECTED, |case| {
        let mut job = Job::new(case, 2, 1);
        let message = job.send((0, 1), 100, DELIVERED);
        job.run_until(MILLISECOND, |job| job.world.connections(1) == 1);
        // Endpoint 1 has accepted, and learns of the break in the same call as its next keep-alive.
        for endpoint in [0, 1] {
            job.world.set_stopped(endpoint, true);
        }
        job.world.break_connections(1);
        job.run_for(1500 * MILLISECOND);
        job.world.set_stopped(1, false);
        job.run_for(MILLISECOND);
        job.world.set_stopped(0, false);
        assert_eq!(job.wait(message, SECOND), None);
        job
    });
}

#[test]
fn closing_lingers_until_injected_messages_have_arrived() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        for _ in 0..12 {
            job.send((0, 1), 4000, INJECTED);
        }
        job.world.call(0, |engine| engine.begin_close());
        job.run_until(30 * SECOND, |job| {
            job.world.call(0, |engine| engine.poll_closed())
        });
        job.kill(0);
        let last = job.receive((0, 1)).unwrap();
        assert_eq!(job.outcome(last), Some(None));
        job
    });
}
