//! What fabrics and settings change for the engine: no connections, no order, passing errors, privacy, and replays.

use weft_rdm::{Admit, Error, Rendezvous};
use weft_sim::routes::{Condition, RAILS, TCP};
use weft_sim::{MILLISECOND, Profile, SECOND};
use weft_transport::Link;

use crate::job::*;
use crate::seeds::*;

fn pair_with(case: &Case, adjust: impl Fn(&mut weft_rdm::Config)) -> Job {
    let mut job = Job::empty(case);
    for _ in 0..2 {
        let process = job.world.add_process(1);
        job.add(process, &adjust);
    }
    job
}

#[test]
fn a_device_with_only_unordered_datagrams_carries_everything_and_repeats_nothing() {
    undisturbed(4, &[Profile::SRD], |case| {
        let mut job = Job::new(case, 2, 1);
        for pair in [(0, 1), (1, 0)] {
            job.message(pair, 300_000, DELIVERED);
            job.write(pair, 0..LANE, SENT);
            job.add_one(pair, true, SENT);
            job.read(pair, 0..LANE, SENT);
        }
        job.settle();
        let events = job.world.events();
        assert_eq!((events.connections_opened, events.retransmissions), (0, 0));
        job.kill(1);
        let doomed = job.send((0, 1), 100, DELIVERED);
        assert_eq!(job.wait(doomed, 5 * SECOND), Some(Error::PeerGone));
        job
    });
}

#[test]
fn a_first_datagram_that_is_lost_is_repeated_within_milliseconds() {
    undisturbed(2, &[Profile::ROCE], |case| {
        let mut job = Job::new(case, 2, 1);
        job.world.adjust(|profile| profile.loss = 1.0);
        let message = job.message((0, 1), 8, DELIVERED);
        job.run_for(MILLISECOND);
        job.world.adjust(|profile| profile.loss = 0.0);
        assert_eq!(job.wait(message, 20 * MILLISECOND), None);
        job
    });
}

#[test]
fn a_passing_error_does_not_move_a_pair_to_tcp() {
    let profile = Profile {
        routes: &[RAILS[0], TCP],
        ..Profile::IWARP
    };
    undisturbed(4, &[profile], |case| {
        let mut job = Job::new(case, 2, 1);
        job.world.set_route(1, RAILS[0], Condition::Congested);
        let message = job.message((0, 1), 100, DELIVERED);
        job.run_for(2 * MILLISECOND);
        job.world.set_route(1, RAILS[0], Condition::Working);
        assert_eq!(job.wait(message, SECOND), None);
        assert_eq!(job.world.routes_in_use(0), [RAILS[0]]);
        job
    });
}

#[test]
fn a_long_message_that_is_written_survives_a_break_at_any_step() {
    with_breaks(&[Profile::IWARP], |case| {
        let mut job = pair_with(case, |config| config.rendezvous = Rendezvous::Write);
        job.message((0, 1), 100_000, SENT);
        job.message((1, 0), 70_000, DELIVERED);
        job.settle();
        let sender = job.world.engine(0).stats().links[Link::Verbs as usize];
        assert!(case.fault.is_some() || sender.direct_bytes >= 100_000);
        job
    });
}

#[test]
fn a_private_endpoint_admits_only_those_that_hold_its_name() {
    undisturbed(2, &ALL, |case| {
        let mut job = pair_with(case, |config| config.admission = Admit::HoldersOfName);
        job.message((0, 1), 100, DELIVERED);
        job.settle();
        let process = job.world.add_process(1);
        let stranger = job.add(process, |_| {});
        job.use_address((stranger, 1));
        job.lenient = true;
        let refused = job.send((stranger, 1), 100, DELIVERED);
        assert_eq!(job.wait(refused, SECOND), Some(Error::Denied));
        assert_eq!(job.world.engine(1).stats().events.strangers, 1);
        job.unposted.clear();
        job
    });
}
