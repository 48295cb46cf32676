//! Rings that grow and shrink.

use weft_sim::routes::SHM;
use weft_sim::{MILLISECOND, Profile, SECOND};

use crate::job::*;
use crate::seeds::*;

const SHARED: Profile = Profile {
    routes: &[SHM],
    shared_rings: true,
    ..Profile::IWARP
};

fn small(profile: Profile) -> Profile {
    Profile {
        small_ring: Some(4096),
        ..profile
    }
}

fn grown(job: &Job) -> u64 {
    job.world.engine(0).stats().events.rings_grown
}

fn flood(job: &mut Job, to: usize, count: usize) {
    for _ in 0..count {
        job.message((0, to), 7000, SENT);
    }
    job.settle();
}

#[test]
fn a_ring_grows_shrinks_and_grows_again_with_a_break_at_any_step() {
    with_breaks(&[Profile::IWARP, Profile::ROCE].map(small), |case| {
        let mut job = Job::new(case, 2, 1);
        for round in 1..=2 {
            job.message((0, 1), 1000, SENT);
            job.message((1, 0), 7000, SENT);
            job.settle();
            job.run_for(10 * MILLISECOND);
            flood(&mut job, 1, 8);
            assert!(
                case.fault.is_some() || grown(&job) == round,
                "{} in round {round}",
                grown(&job)
            );
            job.run_for(3 * SECOND);
        }
        job
    });
}

#[test]
fn the_busiest_peers_get_the_large_rings() {
    undisturbed(3, &[small(SHARED)], |case| {
        let mut job = Job::new(case, 4, 1);
        for to in 1..4 {
            flood(&mut job, to, 8);
        }
        assert_eq!(grown(&job), 2, "the pool has two");
        job.run_for(5 * SECOND);
        flood(&mut job, 1, 8);
        assert_eq!(
            grown(&job),
            2,
            "an idle peer keeps its ring while no other needs it"
        );
        for _ in 0..10 {
            flood(&mut job, 3, 8);
            flood(&mut job, 1, 8);
            job.run_for(500 * MILLISECOND);
        }
        assert_eq!(grown(&job), 3, "only peer 2 has given way");
        job
    });
}

#[test]
fn a_ring_that_found_the_pool_empty_grows_as_soon_as_there_is_room() {
    undisturbed(3, &[small(SHARED)], |case| {
        let mut job = Job::new(case, 4, 1);
        flood(&mut job, 1, 8);
        flood(&mut job, 2, 8);
        // They cannot give way at once, so the rival meets an empty pool after the review too.
        for owner in [1, 2] {
            job.world.set_stopped(owner, true);
        }
        for _ in 0..30 {
            flood(&mut job, 3, 8);
            job.run_for(100 * MILLISECOND);
        }
        flood(&mut job, 3, 8);
        assert_eq!(grown(&job), 2, "the pool has two");
        for owner in [1, 2] {
            job.world.set_stopped(owner, false);
        }
        job.run_for(MILLISECOND);
        flood(&mut job, 3, 8);
        assert_eq!(grown(&job), 3);
        job
    });
}
