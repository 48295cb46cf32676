//! Peers that die, stop, restart, vanish or do not belong.

use weft_rdm::{CompletionLevel, Error, JobKey, OpContext, RxQueue, TxFlags, TxOptions};
use weft_sim::{MILLISECOND, Profile, SECOND};
use weft_transport::Buffers;

use crate::job::*;
use crate::seeds::*;

/// Runs the scenario with endpoint 1 connected to endpoint 0, evicted by it, and barely known to it.
fn in_every_standing(scenario: impl Fn(&mut Job)) {
    for history in [&[(1, 1000)][..], &[(1, 10), (2, 1000)], &[(1, 10)]] {
        undisturbed(5, &ALL, |case| {
            let mut job = Job::new(case, 3, 1);
            for &(to, len) in history {
                job.message((0, to), len, DELIVERED);
                job.settle();
                job.run_for(20 * MILLISECOND);
            }
            scenario(&mut job);
            job
        });
    }
}

fn start_one_of_each(job: &mut Job) -> [usize; 5] {
    [
        job.send((0, 1), 10, DELIVERED),
        job.send((0, 1), 100_000, SENT),
        job.write((0, 1), 0..20_000, DELIVERED),
        job.read((0, 1), 20_000..40_000, SENT),
        job.add_one((0, 1), true, SENT),
    ]
}

#[test]
fn operations_on_a_killed_peer_fail_within_five_seconds() {
    in_every_standing(|job| {
        job.kill(1);
        let (doomed, other) = (
            start_one_of_each(job),
            job.message((0, 2), 50_000, DELIVERED),
        );
        job.run_for(5 * SECOND);
        assert_eq!(
            doomed.map(|id| job.outcome(id)),
            [Some(Some(Error::PeerGone)); 5]
        );
        assert_eq!(job.outcome(other), Some(None));
    });
}

#[test]
fn a_receive_directed_at_a_killed_peer_fails_within_five_seconds() {
    in_every_standing(|job| {
        let receive = job.receive_in_vain((1, 0));
        job.kill(1);
        assert_eq!(job.wait(receive, 5 * SECOND), Some(Error::PeerGone));
    });
}

#[test]
fn a_peer_that_is_stopped_for_a_minute_loses_nothing() {
    in_every_standing(|job| {
        job.world.set_stopped(1, true);
        let waiting = start_one_of_each(job);
        job.run_for(60 * SECOND);
        assert_eq!(job.outcome(waiting[0]), None);
        job.world.set_stopped(1, false);
    });
}

#[test]
fn a_restarted_peer_is_a_new_peer_and_gets_none_of_the_old_data() {
    in_every_standing(|job| {
        job.world.set_stopped(1, true);
        let old = job.send((0, 1), 100, DELIVERED);
        job.run_for(MILLISECOND);
        let successor = job.restart(1);
        let new = [
            job.message((0, successor), 200, DELIVERED),
            job.message((successor, 0), 300, DELIVERED),
        ];
        assert_eq!(job.wait(old, 5 * SECOND), Some(Error::PeerGone));
        job.settle();
        assert_eq!(new.map(|id| job.outcome(id)), [Some(None); 2]);
        assert!(!job.world.engine(successor).has_unexpected());
    });
}

#[test]
fn an_unreachable_host_times_out_and_may_come_back() {
    in_every_standing(|job| {
        job.world.set_isolated(1, true);
        job.lenient = true;
        let lost = job.write((0, 1), 0..100, DELIVERED);
        job.run_for(295 * SECOND);
        assert_eq!(job.outcome(lost), None);
        assert_eq!(job.wait(lost, 45 * SECOND), Some(Error::TimedOut));
        job.lenient = false;
        job.world.set_isolated(1, false);
        // The other end learns of the reset from this message, before it has anything to lose.
        let later = job.send((0, 1), 100, DELIVERED);
        assert_eq!(job.wait(later, 5 * SECOND), None);
        let receive = job.receive((0, 1)).unwrap();
        assert_eq!(job.outcome(receive), Some(None));
    });
}

#[test]
fn a_sender_that_is_refused_for_lack_of_room_learns_that_the_host_has_gone() {
    undisturbed(2, &[Profile::IWARP], |case| {
        let mut job = Job::new(case, 2, 1);
        job.message((0, 1), 10, DELIVERED);
        job.settle();
        let peer = job.peer((0, 1));
        let mut options = TxOptions::new(
            OpContext::default(),
            CompletionLevel::Silent,
            RxQueue::untagged(0),
        );
        options.flags = TxFlags::INJECT;
        let inject = |job: &mut Job| {
            job.world
                .send(0, peer, options, 0, Buffers::from(vec![0; 8192]))
        };
        job.world.set_stopped(1, true);
        while inject(&mut job).is_ok() {
            job.run_for(MILLISECOND);
        }
        job.world.set_isolated(1, true);
        job.run_for(30 * SECOND);
        assert_eq!(job.world.events().connections_broken, 1);
        job.world.set_isolated(1, false);
        job.kill(1);
        job
    });
}

#[test]
fn a_peer_with_another_key_is_turned_away_while_the_others_go_on() {
    undisturbed(5, &ALL, |case| {
        let mut job = Job::new(case, 2, 1);
        let process = job.world.add_process(1);
        let stranger = job.add(process, |config| config.key = JobKey::new(b"another job"));
        job.lenient = true;
        let (refused, good) = (
            job.send((stranger, 0), 100, DELIVERED),
            job.message((1, 0), 50_000, DELIVERED),
        );
        assert_eq!(job.wait(good, 10 * MILLISECOND), None);
        assert_eq!(job.wait(refused, 5 * SECOND), Some(Error::Denied));
        assert!(
            job.world.engine(0).stats().events.strangers > 0
                && !job.world.engine(0).has_unexpected()
        );
        job.lenient = false;
        job.kill(stranger);
        job
    });
}

#[test]
fn datagrams_of_random_bytes_change_nothing() {
    undisturbed(5, &[Profile::ROCE], |case| {
        let (mut job, mut rng) = (Job::new(case, 2, 1), fastrand::Rng::with_seed(case.seed));
        job.message((0, 1), 50_000, DELIVERED);
        for len in 0..200 {
            job.world
                .inject_datagram(1, (0..len).map(|_| rng.u8(..)).collect());
        }
        job.settle();
        assert!(job.world.engine(1).stats().events.strangers > 150);
        job
    });
}
