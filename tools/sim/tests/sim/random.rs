//! Random operations under random faults, against the reference model.

use fastrand::Rng;
use weft_rdm::{CompletionLevel, Policy, Rendezvous, Staging};
use weft_sim::device::Device;
use weft_sim::routes::{Condition, EVERY_ROUTE, RAILS, SHM, TCP};
use weft_sim::{MICROSECOND, MILLISECOND, Profile, SECOND};
use weft_transport::Route;

use crate::job::*;
use crate::seeds::*;

const ROUTES: [&[Route]; 4] = [
    &RAILS,
    &[RAILS[1], RAILS[0], TCP],
    &[SHM, TCP],
    &EVERY_ROUTE,
];

fn profile(rng: &mut Rng) -> Profile {
    let base = rng
        .choice([
            Profile::IWARP,
            Profile::SOCKET,
            Profile::ROCE,
            Profile::LOSSY,
            Profile::SRD,
        ])
        .unwrap();
    Profile {
        routes: if rng.bool() {
            base.routes
        } else {
            rng.choice(ROUTES).unwrap()
        },
        window: if base.window == 0 {
            0
        } else {
            rng.choice([2, 4, 8]).unwrap()
        },
        jitter: rng.choice([0, 3, 100]).unwrap() * MICROSECOND,
        control_latency: rng.choice([1, 20, 1000]).unwrap() * MICROSECOND,
        max_rma: base.max_rma.map(|_| rng.choice([2048, 16 << 10]).unwrap()),
        loss: base.loss * rng.f32() * 4.0,
        datagram_queue: rng.choice([8, 256]).unwrap(),
        refusal: rng.choice([0.0, 0.0, 0.2]).unwrap(),
        registration_failure: rng.choice([0.0, 0.0, 0.3]).unwrap(),
        small_ring: rng.choice([None, None, Some(1024), Some(4096)]).unwrap(),
        ..base
    }
}

fn size(rng: &mut Rng, most: usize) -> usize {
    match rng.u8(..10) {
        0..5 => rng.usize(..200),
        5 => rng
            .choice([0, 8191, 8192, 8193, 32 << 10, (32 << 10) + 1])
            .unwrap(),
        6..9 => rng.usize(..12_000),
        _ => rng.usize(..most),
    }
}

fn operate(job: &mut Job, rng: &mut Rng, pair: Pair) {
    let kind = rng.u8(..10);
    let len = size(rng, if kind < 5 { 100_000 } else { LANE });
    let at = rng.usize(..=LANE.saturating_sub(len));
    let style = Style {
        level: rng
            .choice([CompletionLevel::Inject, CompletionLevel::Delivery])
            .unwrap(),
        inject: false,
        more: rng.u8(..6) == 0,
        fence: rng.u8(..12) == 0,
        data: rng.u8(..4) == 0,
        split: rng.u8(..6) == 0,
    };
    let injected = Style {
        inject: true,
        level: rng.choice([CompletionLevel::Silent, style.level]).unwrap(),
        ..style
    };
    let outgoing = if len <= 4096 && rng.u8(..3) == 0 {
        injected
    } else {
        style
    };
    match kind {
        0..3 => job.message(pair, len, outgoing),
        3 => job.send(pair, len, outgoing),
        4 => job.send(
            pair,
            len,
            Style {
                level: CompletionLevel::Match,
                ..style
            },
        ),
        5 | 6 => job.write(pair, at..at + len.max(1).min(LANE - at), outgoing),
        7 => job.read(
            pair,
            at.min(LANE - 1)..(at + len.max(1)).min(LANE),
            Style {
                data: false,
                ..style
            },
        ),
        8 => job.add_one(pair, true, style),
        _ => job.add_one(pair, false, injected),
    };
}

fn build(seed: u64, rng: &mut Rng) -> (Job, usize) {
    let profile = profile(rng);
    let mut job = Job::empty(&Case {
        seed,
        profile,
        fault: None,
    });
    let (count, mut process) = (rng.usize(2..8), 0);
    job.device = seed.is_multiple_of(3).then(|| Device::new(seed));
    let staging = || Staging::with_pieces(9000, 1 + seed as usize % 11);
    for endpoint in 0..count {
        if endpoint == 0 || rng.u8(..4) > 0 {
            process = job.world.add_process(rng.choice([1, 1, 2, 8]).unwrap());
        }
        job.add(process, |config| {
            config.policy = rng.choice([Policy::Lru, Policy::LruM]).unwrap();
            config.rendezvous = rng.choice([Rendezvous::Read, Rendezvous::Write]).unwrap();
            config.staging = staging();
            config.unexpected_limit = rng.choice([2000, 64 << 20]).unwrap();
        });
        // The last route always leads to the endpoint. A refusal on one that has worked would mean its death.
        for route in &profile.routes[..profile.routes.len() - 1] {
            if rng.u8(..3) == 0 {
                let condition = rng
                    .choice([Condition::Absent, Condition::Refused, Condition::Denied])
                    .unwrap();
                job.world.set_route(endpoint, *route, condition);
            }
        }
    }
    if rng.u8(..4) == 0 {
        // An unresolved address waits for its server to come back, and endpoint 0 may die for good.
        job.use_address((rng.usize(..count), rng.usize(1..count)));
    }
    (job, count)
}

fn disturb(job: &mut Job, rng: &mut Rng, endpoint: usize) {
    match rng.u8(..40) {
        0..4 => job.world.break_connections(endpoint),
        4 => job.world.set_stopped(endpoint, true),
        5 => job.world.set_isolated(endpoint, true),
        6..14 => heal(job, endpoint),
        14 => job.run_for(
            rng.choice([MILLISECOND, 20 * MILLISECOND, 3 * SECOND])
                .unwrap(),
        ),
        15 | 16 => job
            .world
            .cut_route(endpoint, rng.choice(EVERY_ROUTE).unwrap()),
        17 | 18 => replace_condition(
            job,
            endpoint,
            rng.choice(EVERY_ROUTE).unwrap(),
            Condition::Working,
            Condition::Silent,
        ),
        _ => {}
    }
    let limit = job.world.now() + MILLISECOND;
    _ = (0..rng.u32(..12)).all(|_| job.step(limit));
}

fn replace_condition(job: &mut Job, endpoint: usize, route: Route, old: Condition, new: Condition) {
    if job.world.condition(endpoint, route) == old {
        job.world.set_route(endpoint, route, new);
    }
}

fn heal(job: &mut Job, endpoint: usize) {
    job.world.set_stopped(endpoint, false);
    job.world.set_isolated(endpoint, false);
    for route in EVERY_ROUTE {
        replace_condition(job, endpoint, route, Condition::Silent, Condition::Working);
    }
}

fn runs() -> u64 {
    setting("WEFT_SIM_RUNS").unwrap_or(2000).max(1)
}

#[test]
fn random_operations_and_faults_agree_with_the_model() {
    each_seed(runs(), |seed| {
        let rng = &mut Rng::with_seed(!seed);
        let (mut job, count) = build(seed, rng);
        let mut pair = (0, 1);
        for _ in 0..rng.u32(10..80) {
            if rng.bool() {
                pair = (rng.usize(..count), rng.usize(..count));
            }
            operate(&mut job, rng, pair);
            job.receive((rng.usize(..count), rng.usize(..count)));
            let endpoint = rng.usize(..count);
            disturb(&mut job, rng, endpoint);
        }
        for endpoint in 0..count {
            heal(&mut job, endpoint);
        }
        job.finish();
    });
}

fn kill_one(seed: u64) {
    let rng = &mut Rng::with_seed(!seed);
    let (mut job, count) = build(seed, rng);
    for _ in 0..rng.u32(5..40) {
        let pair = (rng.usize(..count), rng.usize(..count));
        operate(&mut job, rng, pair);
        disturb(&mut job, rng, pair.0);
    }
    job.kill(0);
    for endpoint in 0..count {
        heal(&mut job, endpoint);
    }
    job.finish();
}

#[test]
fn a_death_at_a_random_time_ends_each_operation_once_and_spares_the_others() {
    each_seed(runs().div_ceil(4), kill_one);
}

#[test]
fn closing_at_a_random_time_delivers_all_that_was_reported_sent() {
    each_seed(runs().div_ceil(4), |seed| {
        let rng = &mut Rng::with_seed(!seed);
        let (mut job, count) = build(seed, rng);
        let mut sent = Vec::new();
        for _ in 0..rng.u32(1..30) {
            let (to, style) = (rng.usize(1..count), rng.choice([SENT, INJECTED]).unwrap());
            let send = job.send(
                (0, to),
                size(rng, 100_000).min(if style.inject { 4096 } else { usize::MAX }),
                style,
            );
            sent.push((style.inject, send, job.receive((0, to)).unwrap()));
            let endpoint = rng.usize(..count);
            disturb(&mut job, rng, endpoint);
        }
        for endpoint in 0..count {
            heal(&mut job, endpoint);
        }
        job.run_until(60 * SECOND, |job| {
            sent.iter()
                .all(|(injected, send, _)| *injected || job.outcome(*send).is_some())
        });
        job.world.call(0, |engine| engine.begin_close());
        job.run_until(60 * SECOND, |job| {
            job.world.call(0, |engine| engine.poll_closed())
        });
        job.kill(0);
        job.finish();
        assert!(
            sent.iter()
                .all(|(.., receive)| job.outcome(*receive) == Some(None))
        );
    });
}

#[test]
fn operations_that_are_taken_back_at_random_times_disturb_no_others() {
    each_seed(runs().div_ceil(2), |seed| {
        let rng = &mut Rng::with_seed(!seed);
        let (mut job, count) = build(seed, rng);
        let (pair, mut messages, mut reads) = ((0, rng.usize(..count)), Vec::new(), Vec::new());
        for _ in 0..rng.u32(5..40) {
            let style = Style {
                fence: rng.u8(..8) == 0,
                split: rng.u8(..4) == 0,
                ..DELIVERED
            };
            let pick = rng
                .usize(..messages.len().max(1))
                .max(messages.len().saturating_sub(2));
            match (rng.u8(..12), messages.get_mut(pick)) {
                (0..3, _) => {
                    let len = rng.choice([200, 20_000, 100_000]).unwrap();
                    messages.push(job.send_doomed(pair, len, style));
                }
                (3 | 4, Some(doomed)) => job.receive_doomed(doomed),
                (5, Some(doomed)) => job.cancel(doomed.send),
                (6, Some(doomed)) => job.abandon(doomed.send),
                (7, Some(doomed)) => job.abandon(doomed.receive.unwrap_or(doomed.send)),
                (8, _) => reads.push(job.read(pair, 0..size(rng, LANE).clamp(1, LANE), SENT)),
                (9, _) if !reads.is_empty() => job.abandon(reads[reads.len() - 1]),
                _ => _ = job.message(pair, size(rng, 100_000), SENT),
            }
            let endpoint = if rng.bool() { pair.0 } else { pair.1 };
            disturb(&mut job, rng, endpoint);
        }
        for endpoint in 0..count {
            heal(&mut job, endpoint);
        }
        for doomed in &mut messages {
            job.conclude(doomed);
        }
        job.finish();
    });
}
