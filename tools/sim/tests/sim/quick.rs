//! The fast path. The other tests take it with odd seeds; this one shows that a run which asks for it gets it.

use weft_sim::Profile;
use weft_sim::routes::SHM;

use crate::job::*;
use crate::seeds::*;

#[test]
fn small_operations_take_the_fast_path_before_and_after_a_break() {
    with_faults(
        2,
        &[
            Profile::IWARP,
            Profile {
                routes: &[SHM],
                ..Profile::IWARP
            },
        ],
        &[Fault::Break],
        |case| {
            let mut job = Job::new(case, 2, 1);
            for _ in 0..2 {
                let before = job.world.quick_counts();
                for round in 0..8 {
                    for style in [
                        INJECTED,
                        SENT,
                        Style {
                            data: true,
                            ..DELIVERED
                        },
                    ] {
                        job.message((round % 2, 1 - round % 2), 8 * round, style);
                    }
                    job.write((0, 1), 8 * round..8 * round + 8, SENT);
                    job.settle();
                }
                assert_eq!(before.is_some(), case.seed % 2 == 1);
                if let Some((before, after)) = before.zip(job.world.quick_counts()) {
                    assert!(
                        after.sends > before.sends && after.receives > before.receives,
                        "{before:?}, {after:?}"
                    );
                    assert!(after.taken > before.taken, "{before:?}, {after:?}");
                }
            }
            assert!(
                job.world
                    .quick_counts()
                    .is_none_or(|counts| counts.declined > 0)
            );
            job
        },
    );
}
