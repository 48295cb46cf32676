//! Streams: flow control, completion, and the ways that data moves. Each test has a break at every step.

use weft_rdm::wire::Target;
use weft_rdm::{CompletionLevel, Error, NoSink};
use weft_sim::{MILLISECOND, Profile, SECOND};
use weft_transport::{Link, MAX_WINDOW};

use crate::job::*;
use crate::seeds::*;

#[test]
fn two_full_rings_do_not_deadlock() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        for _ in 0..16 {
            job.message((0, 1), 8000, SENT);
            job.message((1, 0), 8000, SENT);
        }
        job
    });
}

#[test]
fn a_short_message_passes_a_long_write() {
    undisturbed(
        3,
        &[Profile {
            small_ring: Some(4096),
            ..Profile::SOCKET
        }],
        |case| {
            let mut job = Job::new(case, 2, 1);
            job.message((0, 1), 8, DELIVERED);
            job.settle();
            let write = job.write((0, 1), 0..LANE, SENT);
            let message = job.message((0, 1), 8, DELIVERED);
            assert_eq!(job.wait(message, SECOND), None);
            let received = job.world.engine(1).stats().links[Link::Verbs as usize].bytes_received;
            assert!(
                received < LANE as u64 && job.outcome(write).is_none(),
                "{received}"
            );
            job
        },
    );
}

#[test]
fn a_stopped_receiver_never_runs_out_of_receives() {
    let profiles = [4, MAX_WINDOW as u8 - 1].map(|window| Profile {
        window,
        ..Profile::IWARP
    });
    with_faults(2, &profiles, &[Fault::Break], |case| {
        let (mut job, window) = (Job::new(case, 3, 1), usize::from(case.profile.window));
        // Both windows start empty.
        for pair in [(0, 1), (1, 0)] {
            job.message(pair, 8, DELIVERED);
            job.settle();
        }
        job.run_for(20 * MILLISECOND);
        // Each of 1's writes earns an empty ring update, and 0 then fills its own window and evicts the connection.
        for (from, to, count) in [(1, 0, window + 2), (0, 1, window)] {
            job.world.set_stopped(to, true);
            job.world.set_stopped(from, false);
            job.run_for(MILLISECOND);
            for _ in 0..count {
                job.message((from, to), 8, DELIVERED);
                job.world.call(from, |engine| engine.progress(&mut NoSink));
            }
            job.run_for(MILLISECOND);
        }
        job.message((0, 2), 8, DELIVERED);
        job.run_for(20 * MILLISECOND);
        // The transport checks each update against the receives that verbs posts. This shows that the test got there.
        let used = job.world.peak_receives();
        assert!(
            case.fault.is_some() || used > 2 * window,
            "only {used} receives were needed"
        );
        job.world.set_stopped(1, false);
        job
    });
}

#[test]
fn unexpected_messages_do_not_hold_up_the_stream_and_past_the_limit_go_by_rendezvous() {
    with_breaks(&ALL, |case| {
        let mut job = Job::empty(case);
        for _ in 0..2 {
            let process = job.world.add_process(1);
            job.add(process, |config| config.unexpected_limit = 20_000);
        }
        for _ in 0..8 {
            job.send((0, 1), 7000, SENT);
        }
        let behind = job.read((0, 1), 0..100, SENT);
        assert_eq!(job.wait(behind, 30 * SECOND), None);
        let rendezvous = job.send((0, 1), 7000, SENT);
        job.run_for(100 * MILLISECOND);
        assert_eq!(
            job.outcome(rendezvous),
            None,
            "the receiver is over its limit, and has not matched it"
        );
        job
    });
}

#[test]
fn writes_leave_at_once_and_what_is_behind_a_burst_follows_unprompted() {
    with_breaks(&[Profile::IWARP], |case| {
        let mut job = Job::new(case, 2, 1);
        job.message((0, 1), 8, DELIVERED);
        job.settle();
        for _ in 0..50 {
            job.message((0, 1), 8, INJECTED);
        }
        if case.fault.is_none() {
            job.world.set_stopped(0, true);
            job.run_for(MILLISECOND);
            let arrived = job.world.engine(1).stats().links[Link::Verbs as usize].messages_received;
            assert_eq!(
                arrived,
                1 + u64::from(case.profile.window / 2),
                "one burst, and the message before it"
            );
            job.world.set_stopped(0, false);
        }
        job.settle();
        job
    });
}

#[test]
fn delivery_waits_for_the_peer_and_a_refused_write_reports_the_refusal() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        job.write((0, 1), 0..8, DELIVERED);
        job.settle();
        job.world.set_stopped(1, true);
        job.lenient = true;
        let message = job.message((0, 1), 100, DELIVERED);
        let unknown = job.write_astray(
            (0, 1),
            Target {
                addr: 0,
                len: 100,
                key: 77,
            },
        );
        let outside = job.write_astray(
            (0, 1),
            Target {
                addr: LANE as u64 - 8,
                len: 20_000,
                key: 0,
            },
        );
        job.run_for(MILLISECOND);
        assert_eq!(
            [message, unknown, outside].map(|id| job.outcome(id)),
            [None; 3]
        );
        job.world.set_stopped(1, false);
        let errors = [message, unknown, outside].map(|id| job.wait(id, 30 * SECOND));
        assert_eq!(errors, [None, Some(Error::BadKey), Some(Error::OutOfRange)]);
        job.lenient = false;
        job
    });
}

#[test]
fn frames_cross_the_end_of_the_ring_wherever_a_connection_resumes() {
    let small = Profile {
        shared_rings: false,
        ..Profile::IWARP.compact()
    };
    with_breaks(&[small, Profile { window: 0, ..small }], |case| {
        let mut job = Job::new(case, 2, 1);
        for len in 0..=96 {
            job.message((0, 1), len, SENT);
        }
        job
    });
}

#[test]
fn messages_of_every_protocol_keep_their_order() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        job.message((0, 1), 600, DELIVERED);
        job.settle();
        job.send((0, 1), 20_000, Style { more: true, ..SENT });
        job.send((0, 1), 1, INJECTED);
        job.send((0, 1), 100_000, SENT);
        job.send(
            (0, 1),
            70_000,
            Style {
                split: true,
                data: true,
                ..SENT
            },
        );
        job.send(
            (0, 1),
            0,
            Style {
                level: CompletionLevel::Match,
                ..SENT
            },
        );
        job
    });
}

#[test]
fn one_sided_operations_happen_once_and_behind_their_fences() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 3, 1);
        for pair in [(0, 2), (1, 2)] {
            job.write(pair, 0..40_000, SENT);
            job.add_one(pair, false, INJECTED);
            job.write(pair, 100..200, INJECTED);
            job.read(pair, 0..LANE, SENT);
            job.write(
                pair,
                9000..30_000,
                Style {
                    data: true,
                    ..DELIVERED
                },
            );
            job.add_one(
                pair,
                true,
                Style {
                    fence: true,
                    ..SENT
                },
            );
        }
        job
    });
}

#[test]
fn a_large_message_is_zero_copy_unless_its_memory_cannot_be_registered() {
    for (registration_failure, direct) in [(0.0, 200_000), (1.0, 0)] {
        undisturbed(
            3,
            &[Profile {
                registration_failure,
                ..Profile::IWARP
            }],
            |case| {
                let mut job = Job::new(case, 2, 1);
                job.message((0, 1), 200_000, SENT);
                job.settle();
                assert_eq!(
                    job.world.engine(1).stats().links[Link::Verbs as usize].direct_bytes,
                    direct
                );
                job
            },
        );
    }
}

#[test]
fn a_closed_region_takes_no_more_writes_from_a_peer_that_holds_its_rkeys() {
    with_breaks(&ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        for _ in 0..2 {
            job.write((0, 1), 0..20_000, DELIVERED);
            job.settle();
        }
        let has_rkeys = case.profile.max_rma.is_some()
            && case.profile.datagram.is_none()
            && case.fault.is_none();
        assert!(
            !has_rkeys || job.world.registrations() == 1,
            "the peer holds no rkeys"
        );
        job.close_lane((0, 1));
        assert_eq!(job.world.registrations(), 0);
        job.lenient = true;
        let late = job.write_astray(
            (0, 1),
            Target {
                addr: 0,
                len: 20_000,
                key: 0,
            },
        );
        assert_eq!(job.wait(late, 30 * SECOND), Some(Error::BadKey));
        job.lenient = false;
        job
    });
}
