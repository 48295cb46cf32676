//! Running a scenario under many seeds, and with a fault at each of its steps.

use weft_sim::Profile;
use weft_transport::Route;

use crate::job::Job;

pub const CONNECTED: [Profile; 2] = [Profile::IWARP, Profile::SOCKET];
pub const ALL: [Profile; 3] = [Profile::IWARP, Profile::SOCKET, Profile::ROCE];

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| {
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a number"))
    })
}

/// Prints its text if a panic passes by.
struct PanicHint(String);

impl Drop for PanicHint {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.0);
        }
    }
}

pub fn each_seed(count: u64, mut test: impl FnMut(u64)) {
    let first = setting("WEFT_SIM_FIRST_SEED").unwrap_or(0);
    for seed in setting("WEFT_SIM_SEED").map_or(first..=first + count - 1, |seed| seed..=seed) {
        let _hint = PanicHint(format!("repeat this with WEFT_SIM_SEED={seed}"));
        test(seed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Every connection breaks, open or not.
    Break,
    /// One route of every endpoint is cut, and stays silent.
    Silence(Route),
    /// These happen to all the datagrams of one step.
    Lose,
    Repeat,
    Delay,
}

/// What a scenario is run with.
pub struct Case {
    pub seed: u64,
    pub profile: Profile,
    pub fault: Option<(u64, Fault)>,
}

/// Runs the scenario undisturbed, and then once for each of its steps and each fault. Two seeds or more run it
/// both with and without a sink.
pub fn with_faults(
    seeds: u64,
    profiles: &[Profile],
    faults: &[Fault],
    scenario: impl Fn(&Case) -> Job,
) {
    each_seed(seeds, |seed| {
        for &profile in profiles {
            let run = |fault| {
                let _hint = PanicHint(format!("with the step and fault {fault:?} on {profile:?}"));
                let mut job = scenario(&Case {
                    seed,
                    profile,
                    fault,
                });
                job.finish();
                job.steps
            };
            for step in 0..run(None) {
                for fault in faults {
                    run(Some((step, *fault)));
                }
            }
        }
    });
}

pub fn with_breaks(profiles: &[Profile], scenario: impl Fn(&Case) -> Job) {
    with_faults(3, profiles, &[Fault::Break], scenario);
}

/// Runs the scenario with no added faults.
pub fn undisturbed(seeds: u64, profiles: &[Profile], scenario: impl Fn(&Case) -> Job) {
    with_faults(seeds, profiles, &[], scenario);
}
