//! The usual cases of sending, receiving and reading completions, each in a straight line. Whatever these
//! decline is left untouched, for `ops` and `outputs` to handle or to refuse.

use libfabric_sys::*;
use weft_rdm::{Cause, Completion, Envelope, Filter, Level, PeerId, Queue, Quick, Span, Token};

use super::ops::{adjust, level};
use super::outputs::entry;
use super::{Class, Label, State};

impl State {
    /// Sends one buffer, with the remote data in `data`.
    #[inline(always)]
    pub fn send_quickly(
        &mut self,
        context: usize,
        to: fi_addr_t,
        (tag, data): (Option<u64>, Option<u64>),
        buffer: Span,
        token: u64,
        flags: u64,
    ) -> Option<()> {
        let class = if tag.is_some() { Class::TaggedSend } else { Class::Send };
        let (index, label) = self
            .contexts
            .get(context)?
            .allows(class, flags)
            .filter(|_| flags & (FI_TRIGGER | FI_FENCE | FI_MATCH_COMPLETE) == 0)?;
        let node = self.nodes.get_mut(index).filter(|node| node.trace.is_none())?;
        let label = adjust(label, flags, None);
        let (level, token) =
            (level(class, flags & !FI_MATCH_COMPLETE, label), Token { context: token, label: label.0 });
        let (queue, confirm) = (Queue::new(0, tag.is_some()), (level == Level::Delivered).then_some(token));
        self.current = index;
        let envelope = Envelope { queue, tag: tag.unwrap_or(0), data, confirm, more: flags & FI_MORE != 0 };
        let outcome = node.engine.send_quickly(node.known_peer(to)?, envelope, buffer.view());
        if outcome == Quick::Declined {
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
        context: usize,
        from: fi_addr_t,
        pattern: (u64, u64),
        buffer: Span<'static>,
        token: u64,
        flags: u64,
    ) -> Option<()> {
        let context = self.contexts.get(context).filter(|_| flags & !FI_COMPLETION == 0)?;
        let (index, label) = context.allows(Class::TaggedReceive, flags)?;
        let node = self.nodes.get_mut(index)?;
        let source = if from != FI_ADDR_NOTAVAIL && context.caps & FI_DIRECTED_RECV != 0 {
            node.known_peer(from)?
        } else {
            PeerId::ANY
        };
        let (filter, token) =
            (Filter { tag: pattern.0, ignore: pattern.1, source }, Token { context: token, label: label.0 });
        node.engine.receive_quickly(Queue::new(context.number, true), filter, buffer, token).then_some(())
    }

    /// Polls the only node of an empty queue, and gives up to `count` plain successes straight to `take`.
    #[inline(always)]
    pub fn read_quickly(
        &mut self,
        cq: usize,
        count: usize,
        mut take: impl FnMut(usize, usize, [u64; 6]),
    ) -> Option<usize> {
        let queue = self.cqs.get(cq).filter(|queue| queue.entries.is_empty())?;
        let (&[index], words) = (&queue.nodes[..], queue.words) else { return None };
        let node =
            self.nodes.get_mut(index).filter(|node| !node.parked && node.shared_rx.is_none() && !self.unfinished)?;
        self.current = index;
        node.note_poll();
        let backlog = node.engine.has_backlog();
        if !node.engine.progress() && !backlog {
            self.idle_polls = self.idle_polls.wrapping_add(1);
            return Some(0);
        }
        self.idle_polls = 0;
        let (plain, completions) = (Label::new(Label::REPORT, Some(cq), None).0, &mut node.engine.completions);
        let mut taken = 0;
        while let Some(first) = completions.front().filter(|_| taken < count)
            && first.token.label & !0xffff == plain
            && (first.cause, first.error) == (Cause::Own, None)
        {
            take(taken, words, entry(Label(first.token.label), first).words);
            completions.pop_front();
            taken += 1;
        }
        if !completions.is_empty() || node.engine.next_deadline() < self.wake_at {
            self.collect(index);
        }
        Some(taken)
    }
}
