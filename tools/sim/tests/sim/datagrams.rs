//! Streams over datagrams, and how peers earn connections.

use std::time::Duration;

use weft_sim::routes::{Condition, RAILS};
use weft_sim::{MILLISECOND, Profile, SECOND};
use weft_transport::Link;

use crate::job::*;
use crate::seeds::*;

const FAULTS: [Fault; 4] = [Fault::Lose, Fault::Repeat, Fault::Delay, Fault::Break];

/// Sends messages until something has left on a connection.
fn earn_a_connection(job: &mut Job, pair: Pair) {
    let (before, deadline) = (
        bytes_sent(job, pair.0, Link::Verbs),
        job.world.now() + 5 * SECOND,
    );
    let earned = |job: &Job| bytes_sent(job, pair.0, Link::Verbs) > before;
    while !earned(job) {
        assert!(job.world.now() < deadline, "{pair:?} got no connection");
        job.message(pair, 1000, DELIVERED);
        let limit = job.world.now() + 50 * MILLISECOND;
        while !earned(job) && job.step(limit) {}
    }
}

fn bytes_sent(job: &Job, endpoint: usize, link: Link) -> u64 {
    job.world.engine(endpoint).stats().links[link as usize].bytes_sent
}

/// Gives endpoint 0's only slot to endpoint 2, which is too busy to lose it soon.
fn with_a_full_cache(case: &Case, count: usize) -> Job {
    let mut job = Job::new(case, count, 1);
    earn_a_connection(&mut job, (0, 2));
    job.settle();
    job
}

fn mix(job: &mut Job, pair: Pair) {
    job.message(pair, 10, INJECTED);
    job.message(pair, 9000, SENT);
    job.write(pair, 0..10_000, SENT);
    job.add_one(pair, true, SENT);
    job.read(pair, 5000..15_000, SENT);
    job.message(pair, 70_000, DELIVERED);
}

#[test]
fn a_first_message_needs_no_connection() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = Job::new(case, 2, 8);
        let first = job.message((0, 1), 8, DELIVERED);
        job.wait(first, case.profile.control_latency);
        job.run_for(SECOND / 2);
        assert_eq!(job.world.peak_connections(), 0);
        job
    });
}

#[test]
fn a_lost_last_datagram_is_repeated_long_before_its_timer() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = Job::new(case, 2, 8);
        job.message((0, 1), 8, DELIVERED);
        job.settle();
        job.world.adjust(|profile| profile.loss = 1.0);
        let lost = job.message((0, 1), 8, DELIVERED);
        job.world.adjust(|profile| profile.loss = 0.0);
        assert_eq!(job.wait(lost, MILLISECOND / 10), None);
        assert_eq!(job.world.events().retransmissions, 1);
        job
    });
}

#[test]
fn the_thirtieth_loss_takes_no_longer_than_the_first() {
    let profile = Profile {
        latency: MILLISECOND / 4,
        ..Profile::ROCE
    };
    undisturbed(3, &[profile], |case| {
        let mut job = with_a_full_cache(case, 3);
        let round_trip = 2 * profile.latency;
        let deliver = |job: &mut Job, count| {
            for _ in 0..count {
                let sent = job.message((0, 1), 8, DELIVERED);
                assert_eq!(job.wait(sent, 2 * round_trip), None);
            }
        };
        deliver(&mut job, 30);
        for _ in 0..30 {
            deliver(&mut job, 2);
            job.world.adjust(|profile| profile.loss = 1.0);
            let lost = job.message((0, 1), 8, DELIVERED);
            job.world.adjust(|profile| profile.loss = 0.0);
            // Two of silence, one for the ping and one for the repeat.
            assert_eq!(job.wait(lost, round_trip * 9 / 2), None);
        }
        assert_eq!(job.world.events().retransmissions, 30);
        job
    });
}

/// Sends messages from endpoint 0 to a peer that polls only a quarter of a millisecond after each.
fn wake_ups_for_a_slow_peer(job: &mut Job, peer: usize, messages: usize) -> u64 {
    let before = job.world.events().wake_ups_sent;
    for _ in 0..messages {
        job.world.set_stopped(peer, true);
        let sent = job.message((0, peer), 8, DELIVERED);
        job.run_for(MILLISECOND / 4);
        job.world.set_stopped(peer, false);
        assert_eq!(job.wait(sent, MILLISECOND), None);
    }
    job.world.events().wake_ups_sent - before
}

#[test]
fn a_peer_that_polls_slowly_is_soon_not_woken_any_more() {
    undisturbed(3, &[Profile::ROCE], |case| {
        let mut job = with_a_known_round_trip(case);
        assert!(wake_ups_for_a_slow_peer(&mut job, 1, 20) > 0);
        assert_eq!(wake_ups_for_a_slow_peer(&mut job, 1, 10), 0);
        job
    });
}

/// From endpoint 0 to 1, by datagram.
fn with_a_known_round_trip(case: &Case) -> Job {
    let mut job = with_a_full_cache(case, 3);
    job.message((0, 1), 8, DELIVERED);
    job.settle();
    job
}

/// Injects messages from endpoint 0 to 1, each a little less than a round trip after the last.
fn inject_a_run(job: &mut Job, count: usize) {
    for _ in 0..count {
        job.message((0, 1), 8, INJECTED);
        job.run_for(Profile::ROCE.latency);
    }
}

fn datagrams_sent(job: &Job, endpoint: usize) -> u64 {
    job.world.engine(endpoint).stats().events.datagrams_sent
}

#[test]
fn a_run_and_a_long_message_need_few_acknowledgements_and_wake_nobody() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = with_a_known_round_trip(case);
        let before = (datagrams_sent(&job, 1), job.world.events().wake_ups_sent);
        inject_a_run(&mut job, 60);
        job.run_for(MILLISECOND);
        assert_eq!(job.world.engine(0).busy_peers().count(), 0);
        let acks = datagrams_sent(&job, 1) - before.0;
        assert!(acks <= 15, "{acks} acknowledgements for 60 messages");
        assert_eq!(job.world.events().wake_ups_sent, before.1);

        let before = [0, 1].map(|endpoint| datagrams_sent(&job, endpoint));
        job.message((0, 1), 60_000, DELIVERED);
        job.settle();
        let [data, acks] = [0, 1].map(|endpoint| datagrams_sent(&job, endpoint) - before[endpoint]);
        assert!(2 * acks <= data, "{acks} acknowledgements for {data}");
        assert_eq!(job.world.events().retransmissions, 0);
        job
    });
}

/// Injects a run whose last message is lost, and waits for all of it.
fn lose_the_end_of_a_run(job: &mut Job, limit: Duration) {
    let received =
        |job: &Job| job.world.engine(1).stats().links[Link::Datagram as usize].messages_received;
    let before = received(job);
    inject_a_run(job, 25);
    job.world.adjust(|profile| profile.loss = 1.0);
    job.message((0, 1), 8, INJECTED);
    job.world.adjust(|profile| profile.loss = 0.0);
    job.run_until(limit, |job| received(job) == before + 26);
}

#[test]
fn the_lost_end_of_a_run_is_repeated_long_before_its_timer() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = with_a_known_round_trip(case);
        lose_the_end_of_a_run(&mut job, MILLISECOND / 5);
        job
    });
}

#[test]
fn a_slow_peer_does_not_delay_the_repeat_of_a_run_to_another() {
    undisturbed(3, &[Profile::ROCE], |case| {
        let mut job = with_a_full_cache(case, 4);
        wake_ups_for_a_slow_peer(&mut job, 3, 20);
        lose_the_end_of_a_run(&mut job, MILLISECOND / 10);
        job
    });
}

#[test]
fn a_repeat_wakes_a_receiver_that_computes_after_a_ping_and_after_a_timeout() {
    for outage in [Duration::ZERO, 5 * MILLISECOND] {
        undisturbed(5, &[Profile::ROCE], |case| {
            let mut job = with_a_known_round_trip(case);
            job.world.set_computing(1, true);
            job.world.adjust(|profile| profile.loss = 1.0);
            job.message((0, 1), 8, DELIVERED);
            job.run_for(outage);
            job.world.adjust(|profile| profile.loss = 0.0);
            job.run_until(SECOND, |job| job.world.events().retransmissions == 1);
            // So that no later ping does it.
            job.world.set_stopped(0, true);
            job.run_for(MILLISECOND / 10);
            let arrived = job.world.engine(1).stats().links[Link::Datagram as usize];
            assert_eq!(arrived.messages_received, 2);
            job.world.set_stopped(0, false);
            job.world.set_computing(1, false);
            job
        });
    }
}

#[test]
fn a_receiver_that_reports_a_loss_and_then_computes_is_woken_for_the_repeat() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = with_a_known_round_trip(case);
        job.world.adjust(|profile| profile.loss = 1.0);
        let lost = job.message((0, 1), 8, DELIVERED);
        job.world.adjust(|profile| profile.loss = 0.0);
        job.run_until(MILLISECOND, |job| job.world.events().retransmissions == 1);
        job.world.set_computing(1, true);
        let before = job.world.events().wake_ups_sent;
        assert_eq!(job.wait(lost, MILLISECOND / 10), None);
        assert_eq!(job.world.events().wake_ups_sent, before + 1);
        job.world.set_computing(1, false);
        job
    });
}

#[test]
fn a_sender_that_pauses_after_a_run_repeats_nothing() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let mut job = with_a_known_round_trip(case);
        inject_a_run(&mut job, 25);
        job.world.set_stopped(0, true);
        job.run_for(100 * MILLISECOND);
        job.world.set_stopped(0, false);
        job.run_for(MILLISECOND);
        assert_eq!(job.world.engine(0).busy_peers().count(), 0);
        assert_eq!(job.world.events().retransmissions, 0);
        job
    });
}

#[test]
fn a_run_survives_a_fault_at_any_step() {
    with_faults(2, &[Profile::ROCE, Profile::LOSSY], &FAULTS, |case| {
        let mut job = with_a_known_round_trip(case);
        inject_a_run(&mut job, 25);
        job
    });
}

#[test]
fn every_operation_survives_a_fault_at_any_step() {
    with_faults(2, &[Profile::ROCE, Profile::LOSSY], &FAULTS, |case| {
        let mut job = with_a_full_cache(case, 3);
        mix(&mut job, (0, 1));
        mix(&mut job, (1, 0));
        job.settle();
        // Only a break frees the slot.
        if !matches!(case.fault, Some((_, Fault::Break))) {
            let by_connection = job.world.engine(1).stats().links[Link::Verbs as usize];
            assert_eq!(
                (by_connection.bytes_sent, by_connection.bytes_received),
                (0, 0)
            );
        }
        assert!(
            case.profile.loss == 0.0
                || case.fault.is_some()
                || job.world.events().retransmissions > 0
        );
        job
    });
}

#[test]
fn a_stream_changes_carrier_in_mid_flight() {
    with_faults(2, &[Profile::ROCE, Profile::LOSSY], &FAULTS, |case| {
        let mut job = Job::new(case, 2, 1);
        for _ in 0..3 {
            mix(&mut job, (0, 1));
            job.message((1, 0), 5000, SENT);
            earn_a_connection(&mut job, (0, 1));
            let datagrams = |job: &Job| job.world.engine(0).stats().events.datagrams_sent;
            let before = datagrams(&job);
            job.world.break_connections(0);
            // Datagrams take over what the connection had not delivered, long before any timer.
            job.run_until(MILLISECOND, |job| {
                !job.is_connected((0, 1)) && datagrams(job) > before
            });
        }
        job
    });
}

#[test]
fn a_connection_that_opens_in_the_middle_of_a_frame_leaves_no_part_of_it_behind() {
    undisturbed(
        4,
        &[Profile {
            datagram_queue: 1,
            ..Profile::ROCE
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            // The frame takes two datagrams, and the second finds the queue full.
            job.world.set_stopped(1, true);
            let message = job.message((0, 1), 6000, DELIVERED);
            job.run_for(MILLISECOND);
            job.world.set_stopped(1, false);
            let busy = |job: &Job| {
                job.world
                    .engine(1)
                    .busy_peers()
                    .map(|(_, reason)| reason)
                    .next()
            };
            job.run_until(MILLISECOND, |job| busy(job) == Some("a partial frame"));
            // With no more datagrams getting through, a connection takes over and repeats the frame.
            job.world.adjust(|profile| profile.loss = 1.0);
            job.wait(message, 30 * SECOND);
            job.run_for(MILLISECOND);
            assert_eq!(
                job.world.engine(1).stats().links[Link::Verbs as usize].messages_received,
                1
            );
            assert_eq!(busy(&job), None);
            job
        },
    );
}

#[test]
fn a_long_first_message_is_zero_copy_if_a_connection_can_be_had() {
    const LONG: usize = 1 << 20;
    let direct_bytes =
        |job: &Job| job.world.engine(1).stats().links[Link::Verbs as usize].direct_bytes;
    undisturbed(4, &[Profile::ROCE], |case| {
        let mut job = Job::new(case, 2, 1);
        job.message((0, 1), LONG, SENT);
        job.settle();
        assert_eq!(direct_bytes(&job), LONG as u64);
        job
    });
    undisturbed(4, &[Profile::ROCE], |case| {
        let mut job = with_a_full_cache(case, 3);
        job.message((0, 1), LONG, SENT);
        job.settle();
        assert_eq!(direct_bytes(&job), 0);
        job
    });
    undisturbed(
        4,
        &[Profile {
            control_latency: 20 * SECOND,
            ..Profile::ROCE
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            let long = job.message((0, 1), LONG, SENT);
            assert_eq!(job.wait(long, 3 * SECOND), None);
            job.run_for(60 * SECOND);
            job
        },
    );
}

#[test]
fn a_thousand_senders_do_not_collapse_one_receiver() {
    undisturbed(1, &[Profile::ROCE, Profile::LOSSY], |case| {
        let mut job = Job::new(case, 1001, 8);
        for endpoint in 1..=1000 {
            for _ in 0..3 {
                job.message((endpoint, 0), 10_000, DELIVERED);
            }
        }
        let start = job.world.now();
        job.settle();
        let (events, took) = (job.world.events(), job.world.now() - start);
        assert!(
            took < 10 * SECOND && events.retransmissions < events.datagrams_sent / 2,
            "{took:?}, {events:?}"
        );
        assert!(events.connections_opened < 100, "{events:?}");
        job
    });
}

#[test]
fn after_a_phase_change_the_new_busy_peers_hold_the_connections() {
    undisturbed(3, &[Profile::ROCE], |case| {
        let mut job = Job::new(case, 13, 4);
        for phase in [1..5, 5..9, 9..13] {
            for _ in 0..700 {
                for endpoint in phase.clone() {
                    job.message((0, endpoint), 200, SENT);
                }
                job.settle();
            }
            let connected: Vec<_> = (1..13)
                .filter(|endpoint| job.is_connected((0, *endpoint)))
                .collect();
            assert_eq!(connected, phase.collect::<Vec<_>>());
        }
        assert_eq!(job.world.events().connections_opened, 12);
        job
    });
}

#[test]
fn a_peer_that_datagrams_never_reach_gets_a_connection() {
    undisturbed(
        5,
        &[Profile {
            loss: 1.0,
            ..Profile::ROCE
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            mix(&mut job, (0, 1));
            mix(&mut job, (1, 0));
            job.settle();
            assert!(job.is_connected((0, 1)));
            job
        },
    );
}

#[test]
fn a_peer_whose_datagrams_arrive_while_ours_are_lost_gets_a_connection() {
    undisturbed(
        4,
        &[Profile {
            routes: &RAILS,
            ..Profile::ROCE
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            job.world.set_route(1, RAILS[0], Condition::Absent);
            // The receive is directed, so endpoint 1 keeps asking after endpoint 0.
            let message = job.message((0, 1), 100, DELIVERED);
            assert_eq!(job.wait(message, 10 * SECOND), None);
            assert!(job.world.engine(0).stats().events.datagrams_received > 0);
            assert_eq!(
                job.world.engine(1).stats().links[Link::Verbs as usize].messages_received,
                1
            );
            job
        },
    );
}
