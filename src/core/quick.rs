//! The usual cases of sending, receiving and reading completions, each in a straight line. Whatever these
//! decline is left untouched, for `ops` and `outputs` to handle or to refuse.

use libfabric_sys::*;
use weft_rdm::{Completion, Envelope, Filter, Level, PeerId, Queue, Quick, Span, Token};

use super::ops::{adjust, level};
use super::outputs::entry;
use super::{Class, Context, Label, Outgoing, Role, State};

/// What the quick paths need of an endpoint, kept with its node. It is all zero for one that cannot take them.
#[derive(Clone, Copy, Default)]
pub struct Shortcut {
    /// The labels of untagged and tagged sends and of tagged receives, or 0 where they are not allowed.
    sends: [u64; 2],
    receive: u64,
    directed: bool,
}

impl Shortcut {
    pub fn new(context: &Context, traced: bool) -> Shortcut {
        let plain = context.role == Role::Endpoint && !traced;
        let label = |class| {
            context
                .allows(class, 0)
                .filter(|_| plain)
                .map_or(0, |(_, label)| label.0)
        };
        let directed = context.caps & FI_DIRECTED_RECV != 0;
        let receive = Some(label(Class::TaggedReceive))
            .filter(|label| Label(*label).has_output())
            .unwrap_or(0);
        Shortcut {
            sends: [Class::Send, Class::TaggedSend].map(label),
            receive,
            directed,
        }
    }
}

#[inline(always)]
fn reporting(label: u64, flags: u64) -> Label {
    Label(
        label
            | if flags & FI_COMPLETION != 0 {
                Label::REPORT
            } else {
                0
            },
    )
}

impl State {
    /// Sends one buffer from the endpoint of node `index`.
    #[inline(always)]
    pub fn send_quickly(
        &mut self,
        index: usize,
        to: fi_addr_t,
        (tag, data): (Option<u64>, Option<u64>),
        buffer: Span,
        context: u64,
        flags: u64,
    ) -> Option<()> {
        let node = self
            .nodes
            .get_mut(index)
            .filter(|_| flags & (FI_TRIGGER | FI_FENCE | FI_MATCH_COMPLETE) == 0)?;
        let label = node.shortcut.sends[usize::from(tag.is_some())];
        // Leaving counted injects to the general code lets the compiler see that the others complete silently.
        if label == 0 || flags & Outgoing::QUIET != 0 && Label(label).is_counted() {
            return None;
        }
        let label = adjust(reporting(label, flags), flags, None);
        let level = if flags & Outgoing::QUIET != 0 {
            Level::Silent
        } else {
            level(Class::Send, flags, label)
        };
        let token = Token {
            context,
            label: label.0,
        };
        let (queue, confirm) = (
            Queue::new(0, tag.is_some()),
            (level == Level::Delivered).then_some(token),
        );
        self.current = index;
        let envelope = Envelope {
            queue,
            tag: tag.unwrap_or(0),
            data,
            confirm,
            more: flags & FI_MORE != 0,
        };
        let outcome = node
            .engine
            .send_quickly(node.known_peer(to)?, envelope, buffer.view());
        if let Quick::Declined | Quick::Full = outcome {
            return None;
        } else if level == Level::Sent {
            self.succeed(label, entry(label, &Completion::of(token, None)));
            self.wake_sleepers();
        }
        if outcome == Quick::SentAndMore || level == Level::Sent && self.unfinished {
            self.collect(index);
        }
        Some(())
    }

    /// Posts one buffer for the tag and ignored bits in `pattern`.
    #[inline(always)]
    pub fn receive_quickly(
        &mut self,
        index: usize,
        from: fi_addr_t,
        pattern: (u64, u64),
        buffer: Span<'static>,
        context: u64,
        flags: u64,
    ) -> Option<()> {
        let node = self
            .nodes
            .get_mut(index)
            .filter(|node| node.shortcut.receive != 0 && flags & !FI_COMPLETION == 0)?;
        let token = Token {
            context,
            label: reporting(node.shortcut.receive, flags).0,
        };
        let source = if from != FI_ADDR_NOTAVAIL && node.shortcut.directed {
            node.known_peer(from)?
        } else {
            PeerId::ANY
        };
        self.current = index;
        node.engine
            .receive_quickly(
                Queue::new(0, true),
                Filter {
                    tag: pattern.0,
                    ignore: pattern.1,
                    source,
                },
                buffer,
                token,
            )
            .then_some(())
    }

    /// Polls the only node of an empty queue. `Some(None)` is nothing new; a node needs `finish_read`.
    #[inline(always)]
    pub fn start_read(&mut self, cq: usize) -> Option<Option<usize>> {
        let &[index] = &self
            .cqs
            .get(cq)
            .filter(|queue| queue.entries.is_empty())?
            .nodes[..]
        else {
            return None;
        };
        let node = &mut **self
            .nodes
            .get_mut(index)
            .filter(|node| !node.parked && !self.unfinished)?;
        self.current = index;
        node.note_poll();
        if node.engine.start_poll() {
            return Some(Some(index));
        }
        self.idle_polls = self.idle_polls.wrapping_add(1);
        Some(None)
    }

    /// Gives up to `count` plain successes straight to `put`, and queues the rest. Returns how many it gave.
    #[inline(always)]
    pub fn finish_read(
        &mut self,
        cq: usize,
        index: usize,
        count: usize,
        mut put: impl FnMut(usize, [u64; 6]),
    ) -> usize {
        let (plain, mut taken) = (Label::new(Label::REPORT, Some(cq), None).0, 0);
        let take = |completion: &Completion| {
            let direct = taken < count && completion.token.label & !0xffff == plain;
            if direct {
                put(
                    taken,
                    entry(Label(completion.token.label), completion).words,
                );
                taken += 1;
            }
            direct
        };
        self.idle_polls = 0;
        if self.nodes[index].engine.finish_poll(take) {
            self.unfinished |= self.nodes[index].shared_rx.is_some();
            self.collect(index);
        }
        taken
    }
}
