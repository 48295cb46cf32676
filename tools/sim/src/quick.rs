//! Calls an engine's fast path as the provider does, and checks the promises that the provider relies on.

use weft_rdm::{
    Buffers, Common, Completion, Engine, Envelope, Filter, Level, PeerId, Queue, Quick, Token,
};

use crate::SimLinks;

/// How often each part of the fast path was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuickCounts {
    pub sends: u64,
    pub receives: u64,
    /// Completions that a poll offered.
    pub taken: u64,
    pub declined: u64,
}

pub(crate) struct QuickCaller {
    /// Its own, so that the network's choices do not depend on the caller's.
    rng: fastrand::Rng,
    pub counts: QuickCounts,
}

impl QuickCaller {
    pub fn new(seed: u64) -> QuickCaller {
        QuickCaller {
            rng: fastrand::Rng::with_seed(seed),
            counts: QuickCounts::default(),
        }
    }

    /// Returns false if the message must go through [`Engine::send`].
    pub fn send(
        &mut self,
        engine: &mut Engine<SimLinks>,
        to: PeerId,
        common: Common,
        tag: u64,
        buffers: &Buffers,
    ) -> bool {
        let Common {
            token,
            level,
            queue,
            data,
            more,
            fence,
            ..
        } = common;
        let Some(buffer) = buffers
            .contiguous()
            .filter(|_| level != Level::Matched && !fence)
        else {
            return false;
        };
        let envelope = Envelope {
            queue,
            tag,
            data,
            confirm: (level == Level::Delivered).then_some(token),
            more,
        };
        let traces = |engine: &Engine<SimLinks>| (engine.completions.len(), engine.has_backlog());
        let before = traces(engine);
        let outcome = engine.send_quickly(to, envelope, buffer.view());
        assert!(
            outcome == Quick::SentAndMore || traces(engine) == before,
            "a quick send hides other work"
        );
        if matches!(outcome, Quick::Declined | Quick::Full) {
            return false;
        }
        if level == Level::Sent {
            engine.completions.push_back(Completion::of(token, None));
        }
        self.counts.sends += 1;
        true
    }

    /// Returns false if the receive must go through [`Engine::receive`].
    pub fn receive(
        &mut self,
        engine: &mut Engine<SimLinks>,
        queue: Queue,
        filter: Filter,
        buffers: &Buffers,
        token: Token,
    ) -> bool {
        let posted = buffers
            .contiguous()
            .is_some_and(|buffer| engine.receive_quickly(queue, filter, buffer, token));
        self.counts.receives += u64::from(posted);
        posted
    }

    /// Takes three completions in four. They go to the front of the engine's queue, so that it lists all
    /// completions in the order in which an application would read them.
    pub fn poll(&mut self, engine: &mut Engine<SimLinks>) {
        let (deadline, mut queued) = (engine.next_deadline(), !engine.completions.is_empty());
        if !engine.start_poll() {
            return;
        }
        let mut taken = Vec::new();
        let more = engine.finish_poll(|completion| {
            assert!(
                !queued,
                "a completion is offered ahead of one that is queued"
            );
            assert_eq!(
                completion.error, None,
                "a failure is offered as a plain success"
            );
            queued = self.rng.u8(..4) == 0;
            if queued {
                self.counts.declined += 1;
            } else {
                taken.push(*completion);
            }
            !queued
        });
        let nothing_else = engine.completions.is_empty()
            && !engine.has_backlog()
            && engine.next_deadline() == deadline;
        assert!(
            more || nothing_else,
            "a poll hides completions, a backlog or a new deadline"
        );
        self.counts.taken += taken.len() as u64;
        for completion in taken.into_iter().rev() {
            engine.completions.push_front(completion);
        }
    }
}
