//! Where completions go: queues, counters, and the operations that counters trigger.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use libfabric_sys::*;
use weft_rdm::{Cause, Completion, Error, Name, Queue};

use super::{Class, Incoming, Outgoing, State};
use crate::error::Errno;

/// Rides with an operation and says what its completion does: libfabric's completion flags in the low 16 bits,
/// then the queue, the counter, and the bits below.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u64);

impl Label {
    const NONE: u64 = 0xffff;
    /// Success gets an entry. Failure always does.
    pub const REPORT: u64 = 1 << 48;
    pub const SOURCE: u64 = 1 << 49;
    pub const SOURCE_ERR: u64 = 1 << 50;
    /// It is a step of a collective.
    pub const INTERNAL: u64 = 1 << 51;
    /// It is a peek, which takes no message and so is not counted.
    pub const PEEK: u64 = 1 << 52;

    /// For an operation that the application has given up by closing its endpoint. Nobody hears how it ends.
    pub const DROPPED: Label = Label(Label::NONE << 16 | Label::NONE << 32);

    pub fn new(flags: u64, cq: Option<usize>, cntr: Option<usize>) -> Label {
        Label(flags | cq.map_or(Label::NONE, |cq| cq as u64) << 16).counted_by(cntr)
    }

    pub fn counted_by(self, cntr: Option<usize>) -> Label {
        Label(self.0 & !(Label::NONE << 32) | cntr.map_or(Label::NONE, |cntr| cntr as u64) << 32)
    }

    #[inline]
    pub fn cq(self) -> usize {
        (self.0 >> 16 & Label::NONE) as usize
    }

    #[inline]
    pub fn cntr(self) -> usize {
        (self.0 >> 32 & Label::NONE) as usize
    }

    /// Says which context of a scalable endpoint an operation belongs to. It is 0 on a plain endpoint.
    pub const OWNER: u64 = 0xff << 56;

    /// Whether anybody learns of its success.
    #[inline]
    pub fn is_heard(self) -> bool {
        self.0 & Label::REPORT != 0 || self.is_counted()
    }

    /// Whether it has a queue or a counter.
    #[inline]
    pub fn has_output(self) -> bool {
        self.cq() != Label::NONE as usize || self.is_counted()
    }

    #[inline]
    pub fn is_counted(self) -> bool {
        self.cntr() != Label::NONE as usize
    }
}

/// Starts like `fi_cq_tagged_entry`, of which the other formats are prefixes.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub words: [u64; 6],
    pub source: fi_addr_t,
    /// The rest is the first of `Cq::failures`.
    pub failed: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Failure {
    pub code: i32,
    pub cause: Option<Error>,
    pub overflow: usize,
    /// A sender that is not in the address vector.
    pub stranger: Option<Name>,
}

/// The descriptor of an object with `FI_WAIT_FD`, or of its wait set.
#[derive(Default)]
pub struct Waker {
    pub signal: Option<Arc<crate::sets::Signal>>,
    pub armed: bool,
}

impl Waker {
    #[inline]
    pub fn wake(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.signal.iter().for_each(|signal| signal.bell.ring());
        }
    }
}

/// It grows as needed, so that no entry is ever dropped.
#[derive(Default)]
pub struct Cq {
    pub entries: VecDeque<Entry>,
    pub failures: VecDeque<Failure>,
    /// The words of an entry that its format has.
    pub words: usize,
    pub can_wait: bool,
    pub threshold_waits: bool,
    pub waker: Waker,
    /// `fi_cq_signal` was called and no wait has seen it yet.
    pub signalled: bool,
    /// How often it has been called, so that every waiting thread sees it.
    pub signals: u64,
    /// What the latest error entry's `err_data` points to.
    pub err_data: Vec<u8>,
    /// The nodes that reading it drives. It keeps its index until they are gone, even if it is closed.
    pub nodes: Vec<usize>,
    pub binds: usize,
    pub closed: bool,
}

impl Cq {
    pub fn push_failure(&mut self, entry: Entry, failure: Failure) {
        self.entries.push_back(Entry {
            failed: true,
            ..entry
        });
        self.failures.push_back(failure);
        self.waker.wake();
    }
}

pub enum Triggered {
    Outgoing(usize, Outgoing),
    Incoming(usize, Incoming),
    Counter { cntr: usize, value: u64, add: bool },
}

pub struct Trigger {
    /// The application's context or work request, by which it can be cancelled.
    pub id: u64,
    pub action: Triggered,
}

#[derive(Default)]
pub struct Cntr {
    pub value: u64,
    pub errors: u64,
    /// By threshold, then in order of posting.
    pub triggers: BTreeMap<u64, Vec<Trigger>>,
    pub can_wait: bool,
    pub waker: Waker,
    /// It has changed since a wait last looked, and since a poll set did or the application wrote it.
    pub news_for_wait: bool,
    pub news_for_poll: bool,
    /// `errors` when the application last learnt of it.
    pub errors_shown: u64,
    /// Operations that are in flight may count on it although it is bound to nothing.
    pub counts_deferred_work: bool,
    /// As in [`Cq`].
    pub nodes: Vec<usize>,
    pub binds: usize,
    pub closed: bool,
}

impl State {
    /// Polls one node for the application.
    #[inline(always)]
    pub fn drive(&mut self, index: usize) -> bool {
        self.current = index;
        let node = &mut self.nodes[index];
        node.note_poll();
        let arrived = node.engine.progress();
        if std::mem::take(&mut node.parked) {
            node.armed = false;
            self.kick();
        }
        self.unfinished |= arrived && self.nodes[index].shared_rx.is_some();
        self.collect(index);
        arrived
    }

    /// Ends a call that has run a node's engine.
    #[inline(never)]
    pub fn collect(&mut self, index: usize) {
        self.alert(index);
        if !self.nodes[index].engine.completions.is_empty() {
            self.hand_out(index);
        }
        if self.unfinished {
            self.follow_up();
        }
    }

    /// Wakes the service thread if the engine now has something that it would sleep through.
    #[inline(always)]
    fn alert(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let stirred = node.parked && node.engine.has_backlog();
        node.armed &= !stirred;
        if stirred || node.engine.next_deadline() < self.wake_at {
            self.kick();
        }
    }

    #[inline(never)]
    pub(super) fn hand_out(&mut self, index: usize) {
        const UNUSUAL: u64 = Label::SOURCE | Label::INTERNAL | Label::PEEK;
        let mut completions = std::mem::take(&mut self.enter_node(index).engine.completions);
        for completion in &completions {
            let label = Label(completion.token.label);
            if completion.cause == Cause::Own
                && completion.error.is_none()
                && label.0 & UNUSUAL == 0
            {
                self.succeed(label, entry(label, completion));
            } else {
                self.hand_out_unusual(index, completion);
            }
        }
        completions.clear();
        self.nodes[index].engine.completions = completions;
        self.wake_sleepers();
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, label: Label, entry: Entry) {
        if label.0 & Label::REPORT != 0
            && let Some(cq) = self.cqs.get_mut(label.cq())
        {
            cq.entries.push_back(entry);
            cq.waker.wake();
        }
        if self.cntrs.contains(label.cntr()) {
            self.count(label.cntr(), |cntr| cntr.value = cntr.value.wrapping_add(1));
        }
    }

    #[inline(never)]
    fn hand_out_unusual(&mut self, index: usize, completion: &Completion) {
        let mut label = Label(completion.token.label);
        if label == Label::DROPPED {
            return;
        }
        let mut completion = *completion;
        // The program may end at the sight of the entry, so the reason comes first.
        if let Some(error) = completion
            .error
            .filter(|error| error.is_about_peer() || label.0 == 0)
        {
            self.nodes[index].explain(completion.source, error);
        }
        match completion.cause {
            Cause::Own if label.0 & Label::INTERNAL != 0 => {
                self.unfinished = true;
                return self.collectives.on_step(&completion);
            }
            Cause::Own if label.0 & Label::PEEK != 0 => label = label.counted_by(None),
            // A silent write or atomic has failed at the target, which knows no label.
            Cause::Own if label.0 == 0 => {
                let sender = self
                    .contexts
                    .iter()
                    .find(|(_, context)| context.node == Some(index) && context.sends());
                label = sender.map_or(Label::new(0, None, None), |(_, context)| {
                    context.labels[Class::Write as usize]
                });
            }
            Cause::Own => {}
            Cause::Last => label.0 |= Label::REPORT,
            Cause::Released => label = Label::new(Label::REPORT, Some(label.cq()), None),
            remote => {
                let Some(found) = self.label_remote(index, remote, &completion) else {
                    return;
                };
                (label, completion.token.context) = (found, 0);
            }
        }
        let mut entry = entry(label, &completion);
        entry.words[1] |= if matches!(completion.cause, Cause::Last | Cause::Released) {
            FI_MULTI_RECV
        } else {
            0
        };
        let node = &self.nodes[index];
        let mut stranger = None;
        if let Some((name, alias)) = node
            .engine
            .identity(completion.source)
            .filter(|_| label.0 & Label::SOURCE != 0)
        {
            entry.source = alias
                .or_else(|| self.tables.get_mut(node.table)?.find(name))
                .map_or(FI_ADDR_NOTAVAIL, u64::from);
            stranger = Some(*name)
                .filter(|_| entry.source == FI_ADDR_NOTAVAIL && label.0 & Label::SOURCE_ERR != 0);
        }
        let code = completion
            .error
            .map(|error| Errno::from(error).0)
            .or(stranger.map(|_| libc::EADDRNOTAVAIL));
        match code {
            None => self.succeed(label, entry),
            Some(code) => self.fail(
                label,
                entry,
                Failure {
                    code,
                    cause: completion.error,
                    overflow: completion.overflow,
                    stranger,
                },
            ),
        }
    }

    /// Counts a peer's access to a region, and returns the label for the endpoint's part in reporting it.
    fn label_remote(
        &mut self,
        index: usize,
        cause: Cause,
        completion: &Completion,
    ) -> Option<Label> {
        let class = match cause {
            Cause::Written => Class::Written,
            Cause::Updated => Class::Updated,
            Cause::Fetched => Class::Fetched,
            _ => Class::WasRead,
        };
        if let Some(Some(cntr)) = self
            .region_counters
            .get(&completion.token.context)
            .filter(|_| cause != Cause::Read)
        {
            self.count(*cntr, |cntr| cntr.value = cntr.value.wrapping_add(1));
        }
        let receivers = &self.nodes[index].receivers;
        let context = (*receivers.get(Queue(completion.token.label as u8).context())?)?;
        Some(Label(
            self.contexts[context].labels[class as usize].0
                | if completion.data.is_some() {
                    Label::REPORT
                } else {
                    0
                },
        ))
    }

    fn fail(&mut self, label: Label, entry: Entry, failure: Failure) {
        if let Some(cq) = self.cqs.get_mut(label.cq()) {
            cq.push_failure(entry, failure);
        }
        if self.cntrs.contains(label.cntr()) {
            self.count(label.cntr(), |cntr| {
                cntr.errors = cntr.errors.wrapping_add(1)
            });
        }
    }

    /// Completes an operation that no engine has.
    pub fn conclude(
        &mut self,
        token: weft_rdm::Token,
        outcome: Result<(), Errno>,
        cause: Option<Error>,
    ) {
        let label = Label(token.label);
        let entry = entry(label, &Completion::of(token, None));
        match outcome {
            Ok(()) => self.succeed(label, entry),
            Err(Errno(code)) => self.fail(
                label,
                entry,
                Failure {
                    code,
                    cause,
                    ..Failure::default()
                },
            ),
        }
        self.wake_sleepers();
    }

    /// Changes a counter. What that triggers is started by `follow_up`.
    pub fn count(&mut self, index: usize, change: impl FnOnce(&mut Cntr)) {
        let cntr = &mut self.cntrs[index];
        let before = (cntr.value, cntr.errors);
        change(cntr);
        if before != (cntr.value, cntr.errors) {
            (cntr.news_for_wait, cntr.news_for_poll) = (true, true);
        }
        cntr.waker.wake();
        while let Some(first) = cntr
            .triggers
            .first_entry()
            .filter(|first| *first.key() <= cntr.value.saturating_add(cntr.errors))
        {
            self.fired.extend(first.remove());
            self.unfinished = true;
        }
    }

    /// Starts what completions have made possible: triggered operations, collectives' next steps, and matches
    /// on shared receive contexts. What meets a full queue is left for the next call.
    #[inline(never)]
    pub fn follow_up(&mut self) {
        // A chain of triggered operations must run as a loop, not as a recursion.
        if std::mem::replace(&mut self.following, true) {
            return;
        }
        let mut stalled = false;
        while std::mem::take(&mut self.unfinished) {
            stalled = !self.start_fired() | !self.advance_collectives();
            self.match_shared();
            for index in 0..self.nodes.capacity() {
                if self.nodes.contains(index) {
                    self.hand_out(index);
                    self.alert(index);
                }
            }
        }
        (self.unfinished, self.following) = (stalled, false);
    }

    pub fn needs_follow_up(&mut self) {
        self.unfinished = true;
        self.follow_up();
    }
}

#[inline(always)]
pub(super) fn entry(label: Label, completion: &Completion) -> Entry {
    let flags = label.0 & 0xffff
        | if completion.data.is_some() {
            FI_REMOTE_CQ_DATA
        } else {
            0
        };
    let words = [
        completion.token.context,
        flags,
        completion.len as u64,
        completion.addr,
        completion.data.unwrap_or(0),
        completion.tag,
    ];
    Entry {
        words,
        source: FI_ADDR_NOTAVAIL,
        failed: false,
    }
}
