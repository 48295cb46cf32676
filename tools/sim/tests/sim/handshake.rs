//! Connection set-up in datagrams, with every fault at every step, and every pair of those.

use std::collections::VecDeque;

use weft_sim::SECOND;
use weft_transport::Instant;
use weft_verbs::handshake::{Body, Handshakes, Kind, Message, News, Token};
use zerocopy::{FromZeros, IntoBytes};

const TOKEN: Token = Token(7);
const ACTIVE: usize = 0;
const PASSIVE: usize = 1;
/// More than any run takes.
const STEPS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// These happen to the datagram that is next to arrive.
    Lose,
    Repeat,
    /// It arrives after all that the ends would send without it.
    Delay,
    /// A copy arrives that late.
    Echo,
    /// A timer fires before anything more arrives.
    Stall,
    Close(usize),
}

const FAULTS: [Fault; 7] = [
    Fault::Lose,
    Fault::Repeat,
    Fault::Delay,
    Fault::Echo,
    Fault::Stall,
    Fault::Close(ACTIVE),
    Fault::Close(PASSIVE),
];

#[derive(Default)]
struct End {
    handshakes: Handshakes<()>,
    news: Vec<News>,
    /// Its owner has a queue pair for the exchange.
    is_open: bool,
}

#[derive(Default)]
struct Run {
    ends: [End; 2],
    now: Instant,
    /// With the end that each is for.
    wire: VecDeque<(usize, Message)>,
    late: Vec<(usize, Message)>,
    has_closed: bool,
}

fn body_of(end: usize) -> Body {
    let mut body = Body::new_zeroed();
    body.qp.psn = (100 + end as u32).into();
    body
}

impl Run {
    fn flush(&mut self) {
        for (from, end) in self.ends.iter_mut().enumerate() {
            end.handshakes.send_with(|(), message| {
                self.wire
                    .push_back((1 - from, Message::parse(message.as_bytes()).unwrap()));
                true
            });
        }
    }

    fn fire_timer(&mut self) -> bool {
        let due = self.ends.iter().map(|end| end.handshakes.deadline()).min();
        let Some(due) = due.filter(|due| *due != Instant::NEVER) else {
            return false;
        };
        assert!(due < Instant::ZERO + 10 * SECOND, "it never ends");
        self.now = due;
        for end in &mut self.ends {
            end.handshakes.on_timer(due);
        }
        true
    }

    fn close(&mut self, end: usize) {
        self.has_closed |= std::mem::take(&mut self.ends[end].is_open);
        self.ends[end].handshakes.close(TOKEN, self.now);
    }

    fn disturb(&mut self, fault: Fault) {
        let next = self.wire.front().copied();
        match fault {
            Fault::Lose => _ = self.wire.pop_front(),
            Fault::Repeat => self.wire.extend(next),
            Fault::Delay => self.late.extend(self.wire.pop_front()),
            Fault::Echo => self.late.extend(next),
            Fault::Stall => _ = self.fire_timer(),
            Fault::Close(end) => self.close(end),
        }
        self.flush();
    }

    fn deliver(&mut self, to: usize, message: &Message) {
        let end = &mut self.ends[to];
        let Some(news) = end.handshakes.on_message((), message) else {
            return;
        };
        end.is_open = matches!(news, News::Requested | News::Accepted);
        if end.is_open {
            assert_eq!(message.body.qp.psn, body_of(1 - to).qp.psn);
        }
        end.news.push(news);
    }

    /// The verdict is a step of its own, so that faults also strike while it is pending.
    fn step(&mut self, verdict: Kind) -> bool {
        if let Some((to, message)) = self.wire.pop_front() {
            self.deliver(to, &message);
        } else if self.ends[PASSIVE].handshakes.is_deciding(TOKEN) {
            let end = &mut self.ends[PASSIVE];
            end.handshakes
                .answer(TOKEN, verdict, Some(&body_of(PASSIVE)));
            end.is_open = verdict == Kind::Accept;
        } else if !self.fire_timer() {
            self.wire.extend(self.late.drain(..));
            return !self.wire.is_empty();
        }
        self.flush();
        true
    }
}

/// Connects, and then has `closer` end what is left.
fn check(verdict: Kind, closer: usize, faults: [(usize, Fault); 2]) {
    let hint = format!("{verdict:?}, closed by {closer}, with {faults:?}");
    let mut run = Run::default();
    run.ends[ACTIVE]
        .handshakes
        .request(TOKEN, (), &body_of(ACTIVE), run.now);
    run.ends[ACTIVE].is_open = true;
    run.flush();
    let mut step = 0;
    let mut settle = |run: &mut Run| {
        loop {
            for (_, fault) in faults.iter().filter(|(at, _)| *at == step) {
                run.disturb(*fault);
            }
            step += 1;
            if !run.step(verdict) {
                break;
            }
        }
    };
    settle(&mut run);
    let is_up = verdict == Kind::Accept && !run.has_closed;
    assert_eq!(
        run.ends.each_ref().map(|end| end.is_open),
        [is_up; 2],
        "{hint}"
    );
    if !run.has_closed {
        let told = match verdict {
            Kind::Accept => News::Accepted,
            Kind::Reject => News::Rejected,
            _ => News::Refused,
        };
        assert_eq!(run.ends[ACTIVE].news, [told], "{hint}");
    }
    run.disturb(Fault::Close(closer));
    settle(&mut run);
    assert!(
        run.ends
            .iter()
            .all(|end| !end.is_open && end.handshakes.is_idle()),
        "{hint}"
    );
    let requests = run.ends[PASSIVE]
        .news
        .iter()
        .filter(|news| **news == News::Requested);
    assert!(verdict != Kind::Accept || requests.count() <= 1, "{hint}");
}

#[test]
fn both_ends_agree_after_any_two_faults_at_any_steps() {
    let all = || (0..STEPS).flat_map(|step| FAULTS.map(|fault| (step, fault)));
    for verdict in [Kind::Accept, Kind::Reject, Kind::Refuse] {
        for closer in [ACTIVE, PASSIVE] {
            for faults in all().flat_map(|first| all().map(move |second| [first, second])) {
                check(verdict, closer, faults);
            }
        }
    }
}

#[test]
fn a_request_is_doubted_after_five_silent_tries_but_not_while_it_is_judged() {
    for is_heard in [false, true] {
        let mut run = Run::default();
        run.ends[ACTIVE]
            .handshakes
            .request(TOKEN, (), &body_of(ACTIVE), run.now);
        let doubts: Vec<usize> = (0..7)
            .map(|_| {
                run.flush();
                while let Some((to, message)) = run.wire.pop_front().filter(|_| is_heard) {
                    run.deliver(to, &message);
                    run.flush();
                }
                let active = &mut run.ends[ACTIVE].handshakes;
                active.on_timer(active.deadline()).len()
            })
            .collect();
        assert_eq!(
            doubts,
            if is_heard {
                [0; 7]
            } else {
                [0, 0, 0, 0, 1, 1, 1]
            }
        );
    }
}
