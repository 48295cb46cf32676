//! Checked transfers. Both sides make the same calls in the same order, so data goes both ways at once.

use std::ops::Range;

use anyhow::Result;

use super::session::{LONGEST, REGION, SINK, SOURCE, Session, WORDS, pattern};
use super::trial::{Carrier, Kind, Side};
use crate::fabric::Op;

/// On each side of the limits of inline data, a frame, a datagram, an injection and an eager message.
const SIZES: [usize; 19] = [
    0,
    1,
    8,
    31,
    64,
    97,
    257,
    1000,
    1025,
    4000,
    4097,
    8192,
    8193,
    32768,
    32769,
    65536,
    65537,
    (1 << 20) + 3,
    LONGEST,
];
/// One for each protocol.
const FEW_SIZES: [usize; 6] = [0, 8, 1025, 20_000, 70_001, 300_003];
const LONGEST_INJECTION: usize = 8192;
/// What follows a transfer's place, and must not change.
const GUARD: [u8; 16] = [0xa5; 16];
const TAG: u64 = 7;

#[derive(Clone, Copy, Debug)]
enum Way {
    Untagged,
    Expected,
    Unexpected,
    Scattered,
    Injected,
    Write,
    Read,
}

impl Way {
    const ALL: [Way; 7] = [
        Way::Untagged,
        Way::Expected,
        Way::Unexpected,
        Way::Scattered,
        Way::Injected,
        Way::Write,
        Way::Read,
    ];

    fn label(self) -> &'static str {
        match self {
            Way::Untagged => "an untagged message",
            Way::Expected => "a tagged message",
            Way::Unexpected => "an unexpected message",
            Way::Scattered => "a scattered message",
            Way::Injected => "an injected message",
            Way::Write => "a write",
            Way::Read => "a read",
        }
    }
}

fn split(range: &Range<usize>, at: usize) -> [Range<usize>; 2] {
    [range.start..range.start + at, range.start + at..range.end]
}

struct Checker<'a> {
    session: &'a mut Session,
    count: u64,
}

impl Checker<'_> {
    /// What this side sends next, and what the other does.
    fn next_patterns(&mut self, len: usize) -> [Vec<u8>; 2] {
        self.count += 1;
        let side = self.session.trial.side;
        [side, side.other()].map(|side| pattern(self.count << 1 | side as u64, len))
    }

    fn transfer(&mut self, way: Way, len: usize) -> Result<()> {
        let [own, theirs] = self.next_patterns(len);
        // Most transfers are unaligned, and differently at their two ends.
        let (from_offset, to_offset) = (self.count as usize % 5, self.count as usize % 3);
        let (from, to) = match way {
            Way::Write => (SOURCE, REGION),
            Way::Read => (REGION, SINK),
            _ => (SOURCE, SINK),
        };
        let (from, to) = (from + from_offset, to + to_offset);
        let (source, sink) = (from..from + len, to..to + len);
        let session = &mut *self.session;
        session.stage = format!("{} of {len} bytes", way.label());
        session.fill(from, &own);
        session.fill(to + len, &GUARD);
        match way {
            Way::Untagged | Way::Injected => session.post(Op::Receive(sink.clone()))?,
            Way::Expected => session.post(Op::ReceiveTagged(sink.clone(), TAG))?,
            Way::Scattered => session.post(Op::ReceiveScattered(split(&sink, len / 3), TAG))?,
            Way::Unexpected | Way::Write | Way::Read => {}
        }
        session.ready()?;
        match way {
            Way::Untagged => session.post(Op::Send(source))?,
            Way::Injected => session.post(Op::Inject(source))?,
            Way::Expected => session.post(Op::SendTagged(source, TAG))?,
            Way::Scattered => session.post(Op::SendScattered(split(&source, len / 2), TAG))?,
            Way::Unexpected => {
                session.post(Op::SendTagged(source, TAG))?;
                session.ready()?;
                session.post(Op::ReceiveTagged(sink, TAG))?;
            }
            Way::Write => session.post(Op::Write(source, session.remote(to_offset)))?,
            Way::Read => session.post(Op::Read(sink, session.remote(from_offset)))?,
        }
        session.wait()?;
        session.sync()?;
        session.check(to, &theirs)?;
        session.check(to + len, &GUARD)
    }

    /// Many messages with one tag, which fill the rings and must keep their order.
    fn burst(&mut self, count: usize, spread: usize) -> Result<()> {
        let mut end = 0;
        let places: Vec<_> = (0..count)
            .map(|index| {
                let start = end;
                end += 8 + index * 397 % spread;
                start..end
            })
            .collect();
        let [own, theirs] = self.next_patterns(end);
        let session = &mut *self.session;
        session.stage = format!("a burst of {count} messages");
        session.fill(SOURCE, &own);
        for Range { start, end } in &places {
            session.post(Op::SendTagged(SOURCE + start..SOURCE + end, TAG))?;
        }
        for Range { start, end } in &places {
            session.post(Op::ReceiveTagged(SINK + start..SINK + end, TAG))?;
        }
        session.wait()?;
        session.check(SINK, &theirs)
    }

    /// Each must take effect exactly once.
    fn atomics(&mut self, count: u64) -> Result<()> {
        let session = &mut *self.session;
        let (operand, compare, result) = (WORDS, WORDS + 8, WORDS + 16);
        let (target, step) = (session.remote(0), 0x1_0000_0003u64);
        session.stage = "an atomic operation".into();
        session.fill(REGION, &[0; 8]);
        session.sync()?;
        for index in 0..count {
            let before = (index * step).to_ne_bytes();
            if index % 2 == 0 {
                session.fill(operand, &step.to_ne_bytes());
                session.post(Op::FetchAdd {
                    operand,
                    result,
                    target,
                })?;
            } else {
                session.fill(operand, &((index + 1) * step).to_ne_bytes());
                session.fill(compare, &before);
                session.post(Op::CompareSwap {
                    operand,
                    compare,
                    result,
                    target,
                })?;
            }
            session.wait()?;
            session.check(result, &before)?;
        }
        session.sync()?;
        session.check(REGION, &(count * step).to_ne_bytes())
    }

    fn every_way(&mut self, sizes: &[usize]) -> Result<()> {
        for &len in sizes {
            for way in Way::ALL {
                if len <= LONGEST_INJECTION || !matches!(way, Way::Injected) {
                    self.transfer(way, len)?;
                }
            }
        }
        Ok(())
    }
}

/// Every protocol, in every way that an MPI library uses.
pub fn all(session: &mut Session) -> Result<()> {
    let trial = session.trial;
    let mut checker = Checker { session, count: 0 };
    if trial.carrier == Carrier::Datagrams {
        // A message of this size waits for a connection.
        checker.transfer(Way::Expected, 1 << 20)?;
        checker.session.take_route(1);
    }
    if trial.options.quick {
        checker.every_way(&FEW_SIZES)?;
        // Only a long one is striped.
        if trial.carrier == Carrier::Any {
            checker.transfer(Way::Expected, 2 << 20)?;
        }
        checker.burst(100, 3000)?;
        return checker.atomics(10);
    }
    checker.every_way(match trial.kind {
        Kind::Break => &FEW_SIZES,
        _ => &SIZES,
    })?;
    checker.transfer(Way::Expected, LONGEST)?;
    checker.burst(1000, 3000)?;
    checker.atomics(200)
}

/// Visits each of the far side's endpoints in turn. The near side has room for a connection to only one.
pub fn in_turn(session: &mut Session) -> Result<()> {
    let has_datagrams = session.trial.carrier == Carrier::Verbs;
    let visits = match (has_datagrams, session.trial.options.quick) {
        (true, true) => 3,
        (true, false) | (false, true) => 12,
        (false, false) => 120,
    };
    let routes = session.routes();
    let mut checker = Checker { session, count: 0 };
    for visit in 0..visits {
        checker.session.take_route(visit % routes);
        // The far side speaks second, so that its next endpoint's message is not taken for this one's.
        checker.session.stage = "the first message after an eviction".into();
        if checker.session.trial.side == Side::Far {
            checker.session.expect_signal()?;
        } else {
            checker.session.signal()?;
        }
        checker.session.wait()?;
        let len = FEW_SIZES[(visit + visit / routes) % FEW_SIZES.len()];
        checker.transfer(Way::Unexpected, len)?;
        if has_datagrams {
            // The long message earns the slot. The short ones wear its score down, for the next peer to beat.
            checker.transfer(Way::Expected, 1 << 20)?;
            checker.burst(2100, 8)?;
        }
    }
    Ok(())
}

/// One long message each way.
pub fn one(session: &mut Session) -> Result<()> {
    Checker { session, count: 0 }.transfer(Way::Expected, 70_001)
}
