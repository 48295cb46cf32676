//! Latency, rate and bandwidth. The near side holds the clock, and tells the far side how many rounds come next.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::session::{LONGEST, SINK, SOURCE, Session, pattern};
use super::trial::{Kind, Point, Side, Symptom};
use crate::fabric::Op;

const TAG: u64 = 9;
/// The most messages, and bytes, that are under way at once.
const WINDOW: usize = 64;
const WINDOW_BYTES: usize = 16 << 20;
const QUICK_WINDOW_BYTES: usize = 2 << 20;
/// The sizes by which pairs of hosts are compared.
pub const SHORT: usize = 8;
pub const LONG: usize = 1 << 20;

fn round_trip(session: &mut Session, len: usize) -> Result<()> {
    session.post(Op::ReceiveTagged(SINK..SINK + len, TAG))?;
    if session.trial.side == Side::Far {
        session.wait_for_receives()?;
    }
    session.post(Op::SendTagged(SOURCE..SOURCE + len, TAG))?;
    session.wait()
}

fn window(session: &mut Session, len: usize, count: usize) -> Result<()> {
    if session.trial.side == Side::Near {
        session.expect_signal()?;
        for _ in 0..count {
            session.post(Op::SendTagged(SOURCE..SOURCE + len, TAG))?;
        }
    } else {
        for _ in 0..count {
            session.post(Op::ReceiveTagged(SINK..SINK + len, TAG))?;
        }
        session.wait()?;
        session.signal()?;
    }
    session.wait()
}

/// Repeats `round` for about `span`, and returns its median time in seconds. The first is a warm-up.
fn median_time(
    session: &mut Session,
    span: Duration,
    round: impl Fn(&mut Session) -> Result<()>,
) -> Result<f64> {
    round(session)?;
    let (start, mut times) = (Instant::now(), Vec::new());
    loop {
        let is_over = !times.is_empty() && start.elapsed() >= span;
        let wish = if is_over {
            0
        } else {
            times.len() as u64 / 4 + 1
        };
        let told = session.swap(wish)?;
        let count = match session.trial.side {
            Side::Near => wish,
            Side::Far => told,
        };
        if count == 0 {
            times.sort();
            return Ok(times
                .get(times.len() / 2)
                .map_or(0.0, Duration::as_secs_f64));
        }
        for _ in 0..count {
            let start = Instant::now();
            round(session)?;
            times.push(start.elapsed());
        }
    }
}

/// As the kernel counts it, and so the same for any provider.
fn pinned_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn point(session: &mut Session, len: usize) -> Result<Point> {
    let trial = session.trial;
    let (span, most) = if trial.options.quick {
        (Duration::from_millis(10), QUICK_WINDOW_BYTES)
    } else {
        (Duration::from_millis(200), WINDOW_BYTES)
    };
    let count = (most / len).clamp(1, WINDOW);
    let seed = len as u64;

    session.stage = format!("a round trip of {len} bytes");
    let bytes = pattern(seed, len);
    session.fill(SOURCE, &bytes);
    let trip = median_time(session, span, |session| round_trip(session, len))?;
    session.check(SINK, &bytes)?;
    if len >= LONG {
        session.silence = Symptom::Stalled;
    }

    session.stage = format!("a stream of messages of {len} bytes");
    let bytes = pattern(!seed, len);
    session.fill(SOURCE, &bytes);
    let time = median_time(session, span, |session| window(session, len, count))?;
    if trial.side == Side::Far {
        session.check(SINK, &bytes)?;
    }
    let messages_per_second = count as f64 / time.max(1e-9);
    Ok(Point {
        bytes: len,
        latency_us: trip * 1e6 / 2.0,
        messages_per_second,
        bytes_per_second: messages_per_second * len as f64,
    })
}

pub fn measure(session: &mut Session) -> Result<()> {
    let sizes = match (session.trial.kind, session.trial.options.quick) {
        (Kind::Reach, _) => vec![SHORT, LONG],
        (_, true) => vec![SHORT, 512, 16 << 10, LONG],
        (_, false) => (SHORT.ilog2()..=LONGEST.ilog2())
            .map(|power| 1 << power)
            .collect(),
    };
    if session.trial.kind == Kind::Speed {
        // A long message earns a connection, so that the first sizes are not timed on datagrams.
        session.stage = "the warm-up".into();
        round_trip(session, LONG)?;
    } else {
        // Short messages that are sent together make a full packet too.
        session.silence = Symptom::LongMessagesLost;
    }
    for len in sizes {
        let point = point(session, len)?;
        let measured = &mut session.measured;
        measured.points.push(point);
        measured.pinned_bytes = measured.pinned_bytes.max(pinned_bytes().unwrap_or(0));
    }
    Ok(())
}
