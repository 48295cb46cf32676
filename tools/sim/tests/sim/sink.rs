//! The usual case of each operation, and the completion sink. The other tests use a sink with odd seeds.

use weft_sim::Profile;
use weft_sim::routes::SHM;

use crate::job::*;
use crate::seeds::*;

#[test]
fn small_operations_need_no_follow_up_and_reach_the_sink_before_and_after_a_break() {
    let nearby = Profile {
        routes: &[SHM],
        ..Profile::IWARP
    };
    let with_data = Style {
        data: true,
        ..DELIVERED
    };
    with_faults(2, &[Profile::IWARP, nearby], &[Fault::Break], |case| {
        let mut job = Job::new(case, 2, 1);
        for _ in 0..2 {
            let before = job.world.call_counts();
            for round in 0..8 {
                for style in [INJECTED, SENT, with_data] {
                    job.message((round % 2, 1 - round % 2), 8 * round, style);
                }
                job.write((0, 1), 8 * round..8 * round + 8, SENT);
                job.settle();
            }
            let after = job.world.call_counts();
            assert!(
                after.plain_sends > before.plain_sends
                    && after.plain_rmas > before.plain_rmas
                    && after.plain_receives > before.plain_receives,
                "{before:?}, {after:?}"
            );
            assert_eq!(
                after.taken > before.taken,
                case.seed % 2 == 1,
                "{before:?}, {after:?}"
            );
        }
        assert!(job.world.call_counts().declined > 0);
        job
    });
}
