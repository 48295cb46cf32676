//! Calls an engine as the provider does, and checks the promises that the provider relies on.

use weft_rdm::{Cause, Completion, CompletionSink, Engine, FollowUp};

use crate::transport::SimTransport;

/// How the calls of a world's endpoints went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallCounts {
    /// Calls that returned [`FollowUp::None`].
    pub plain_sends: u64,
    pub plain_rmas: u64,
    pub plain_receives: u64,
    /// Completions that were offered to the sink.
    pub taken: u64,
    pub declined: u64,
}

#[derive(Default)]
pub(crate) struct Caller {
    /// Without it the sink declines everything. It is not the network's, whose choices must not depend on these.
    rng: Option<fastrand::Rng>,
    pub counts: CallCounts,
    /// What the sink has taken in the current call, each with the index of its source.
    taken: Vec<(Completion, Option<u32>)>,
    /// The engine's queue is known to have a completion.
    has_queued: bool,
}

impl Caller {
    /// From now on the sink takes three completions in four.
    pub fn use_sink(&mut self, seed: u64) {
        self.rng = Some(fastrand::Rng::with_seed(seed));
    }

    /// Makes one call with this as its sink. What the sink takes then goes to the front of the engine's queue, which
    /// so lists all completions in the order in which an application would read them.
    pub fn call<T>(
        &mut self,
        engine: &mut Engine<SimTransport>,
        call: impl FnOnce(&mut Engine<SimTransport>, &mut Caller) -> T,
        is_plain: impl FnOnce(&T) -> bool,
    ) -> T {
        let traces = |engine: &Engine<SimTransport>| {
            (
                engine.completions().len(),
                engine.has_unexpected(),
                engine.has_backlog(),
                engine.next_deadline(),
            )
        };
        let before = traces(engine);
        self.has_queued = !engine.completions().is_empty();
        let result = call(engine, self);
        if is_plain(&result) {
            assert_eq!(
                traces(engine),
                before,
                "{:?} hides a completion, a message, a backlog or a deadline",
                FollowUp::None
            );
            for (completion, av_index) in &self.taken {
                let known = engine
                    .identity(completion.source)
                    .and_then(|(_, index)| index);
                assert_eq!(*av_index, known, "the sink is given the wrong source");
            }
        }
        while let Some((completion, _)) = self.taken.pop() {
            engine.completions_mut().push_front(completion);
        }
        result
    }
}

impl CompletionSink for Caller {
    fn accept(&mut self, completion: &Completion, av_index: impl FnOnce() -> Option<u32>) -> bool {
        assert!(
            !self.has_queued,
            "a completion is offered ahead of one that is queued"
        );
        assert_eq!(
            (completion.cause, completion.error),
            (Cause::Own, None),
            "the sink is offered more than a plain success"
        );
        self.has_queued = self.rng.as_mut().is_none_or(|rng| rng.u8(..4) == 0);
        if self.has_queued {
            self.counts.declined += 1;
        } else {
            self.counts.taken += 1;
            self.taken.push((*completion, av_index()));
        }
        !self.has_queued
    }
}
