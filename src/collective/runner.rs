//! Running schedules. Each is an `async` function that is polled whenever one of its messages completes, by
//! the application's calls or by the service thread.
//!
//! A member that has met an error still takes every step, and sends the error in place of its data. So the error
//! reaches each member whose result depends on it, and none waits for ever.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use libfabric_sys::fi_addr_t;
use parking_lot::Mutex;
use slab::Slab;
use weft_rdm::{Buffers, Common, Completion, Error, Filter, Level, Queue, Span, Token};

use crate::core::{Label, State};
use crate::error::Errno;
use crate::info::MAX_CONTEXTS;

const QUEUE: Queue = Queue::new(MAX_CONTEXTS as u8, true);

enum Step {
    Send(usize, Vec<u8>),
    /// From a rank, into an entry of `Mail::boxes`.
    Receive(usize, usize),
}

#[derive(Default)]
struct Mail {
    steps: VecDeque<Step>,
    /// Each receive's buffer, and whether it is full. The engine writes it until then.
    boxes: Vec<(Vec<u8>, bool)>,
}

/// A schedule's way to the other members. Between two ranks, messages arrive in order.
#[derive(Clone)]
pub struct Wire {
    pub rank: usize,
    pub size: usize,
    mail: Arc<Mutex<Mail>>,
}

impl Wire {
    pub fn new(rank: usize, size: usize) -> Wire {
        Wire {
            rank,
            size,
            mail: Arc::default(),
        }
    }

    pub fn send(&self, to: usize, data: Vec<u8>) {
        self.mail.lock().steps.push_back(Step::Send(to, data));
    }

    /// Posts the receive at once, whenever it is awaited.
    pub fn receive(&self, from: usize, len: usize) -> impl Future<Output = Vec<u8>> {
        let mail = &mut *self.mail.lock();
        let index = mail.boxes.len();
        mail.boxes.push((vec![0; len], false));
        mail.steps.push_back(Step::Receive(from, index));
        std::future::poll_fn(move |_| match &mut self.mail.lock().boxes[index] {
            (data, true) => Poll::Ready(std::mem::take(data)),
            _ => Poll::Pending,
        })
    }
}

pub type Schedule = Pin<Box<dyn Future<Output = Vec<u8>> + Send>>;

pub enum Ending {
    /// Copies the schedule's result to the buffer, then completes.
    Complete(Token, Span<'static>),
    /// Reports the group at this address, with this context.
    Join(Arc<crate::eq::Queue>, u64, u64),
}

pub struct Run {
    pub node: usize,
    pub members: Arc<[fi_addr_t]>,
    pub tag: u64,
    pub wire: Wire,
    pub schedule: Option<Schedule>,
    pub ending: Ending,
}

struct Running {
    run: Run,
    in_flight: usize,
    error: Option<Error>,
    /// The ranks that this run could not reach. Each further step with one would take another timeout.
    unreachable: Vec<usize>,
}

#[derive(Default)]
pub struct Active {
    runs: Slab<Running>,
    ready: Vec<usize>,
    /// By node and by the hash of their members: how many such groups have been joined.
    pub joins: hashbrown::HashMap<(usize, u64), u64>,
}

/// A step's context is its run, then 0 for a send or one more than a receive's box. Its label has the other rank.
fn token(run: usize, step: usize, rank: usize) -> Token {
    Token {
        context: (run as u64) << 32 | step as u64,
        label: Label::INTERNAL | rank as u64,
    }
}

impl Active {
    pub fn start(&mut self, run: Run) {
        self.ready.push(self.runs.insert(Running {
            run,
            in_flight: 0,
            error: None,
            unreachable: Vec::new(),
        }));
    }

    pub fn on_step(&mut self, completion: &Completion) {
        let (index, step) = (
            (completion.token.context >> 32) as usize,
            completion.token.context as u32 as usize,
        );
        let running = &mut self.runs[index];
        running.in_flight -= 1;
        if completion.error.is_some_and(Error::is_about_peer) {
            running
                .unreachable
                .push(completion.token.label as u32 as usize);
        }
        running.error = running
            .error
            .or(completion.error)
            .or(completion.data.and_then(Error::from_code));
        if let Some(step) = step.checked_sub(1) {
            let (data, full) = &mut running.run.wire.mail.lock().boxes[step];
            // Members that disagree on the count must not get a result.
            running.error = running
                .error
                .or((completion.len != data.len()).then_some(Error::Truncated));
            *full = true;
        }
        self.ready.push(index);
    }

    /// Drops the runs of a node whose engine is gone.
    pub fn forget(&mut self, node: usize) {
        self.runs.retain(|_, running| running.run.node != node);
        self.joins.retain(|(other, _), _| *other != node);
    }
}

impl State {
    /// Takes each ready run as far as it goes. Returns false if one has met a full queue.
    pub fn advance_collectives(&mut self) -> bool {
        for index in std::mem::take(&mut self.collectives.ready) {
            if self.collectives.runs.contains(index) && !self.advance(index) {
                self.collectives.ready.push(index);
            }
        }
        self.collectives.ready.is_empty()
    }

    fn advance(&mut self, index: usize) -> bool {
        let Running {
            run,
            in_flight,
            error,
            unreachable,
        } = &mut self.collectives.runs[index];
        self.current = run.node;
        let node = &mut self.nodes[run.node];
        if let Some(Poll::Ready(result)) = run.schedule.as_mut().map(|schedule| {
            schedule
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
        }) {
            run.schedule = None;
            if let (Ending::Complete(_, buffer), None) = (&run.ending, *error) {
                buffer.fill(result[..].into());
            }
        }
        let mut mail = run.wire.mail.lock();
        while let Some(&(Step::Send(rank, _) | Step::Receive(rank, _))) = mail.steps.front() {
            let peer = match node.peer(run.members[rank], &mut self.tables) {
                Ok((peer, _)) if !unreachable.contains(&rank) => peer,
                _ => {
                    let step = if let Some(Step::Receive(_, at)) = mail.steps.pop_front() {
                        at + 1
                    } else {
                        0
                    };
                    node.engine.completions.push_back(Completion::of(
                        token(index, step, rank),
                        Some(Error::NoRoute),
                    ));
                    *in_flight += 1;
                    continue;
                }
            };
            if let Ending::Complete(..) = run.ending {
                node.engine.assume_started(peer);
            }
            if node.engine.is_crowded(peer, false) {
                return false;
            }
            *in_flight += 1;
            match mail.steps.pop_front() {
                Some(Step::Send(_, data)) => {
                    let common = Common::new(token(index, 0, rank), Level::Sent, QUEUE);
                    let (data, payload) =
                        error.map_or((None, data), |error| (Some(error as u64), Vec::new()));
                    _ = node
                        .engine
                        .send(peer, Common { data, ..common }, run.tag, payload.into());
                }
                Some(Step::Receive(_, at)) => {
                    let data = &mut mail.boxes[at].0;
                    // SAFETY: the vector is not touched until this receive completes, and the run outlives that.
                    let buffer = Buffers::One(unsafe { Span::new(data.as_mut_ptr(), data.len()) });
                    node.engine.receive(
                        QUEUE,
                        Filter {
                            tag: run.tag,
                            ignore: 0,
                            source: peer,
                        },
                        buffer,
                        token(index, at + 1, rank),
                    );
                }
                None => {}
            }
        }
        drop(mail);
        if *in_flight == 0 && run.schedule.is_none() {
            let Running { run, error, .. } = self.collectives.runs.remove(index);
            match run.ending {
                Ending::Complete(token, _) => self.conclude(
                    token,
                    error.map_or(Ok(()), |error| Err(Errno::from(error))),
                    error,
                ),
                Ending::Join(queue, group, context) => queue.report_join(group, context, error),
            }
        }
        true
    }
}
