//! Shared receive contexts, whose receives take the messages of any endpoint that is bound to them.

use weft_rdm::PeerId;

use super::endpoints::Endpoints;
use super::op::Counting;
use super::rdm::Stage;
use crate::objects::CntrId;
use crate::worker::Workers;

impl Endpoints {
    /// Gives each waiting receive of a shared context, in order, to the first of its endpoints that has a match.
    pub fn match_shared(&mut self, workers: &mut Workers) {
        let members = self
            .iter()
            .filter_map(|(id, member)| Some((id, member.bindings.shared_rx?)));
        for (member, shared) in members.collect::<Vec<_>>() {
            let mut at = 0;
            while self[member].stage == Stage::Enabled
                && let engine = &mut workers.enter(self[member].worker).engine
                && engine.has_unexpected()
                && let Some(op) = self[shared].waiting.get(at)
            {
                let (queue, filter) = (op.queue(0), op.filter(PeerId::ANY));
                let route = self[member].route(op.class(), op.info);
                if self[member].is_capable(op.class().flags())
                    && engine.has_match(queue, &filter)
                    && let Some(op) = self[shared].waiting.remove(at)
                {
                    _ = engine.receive(queue, filter, op.buffers, route.op(op.info.context));
                } else {
                    at += 1;
                }
            }
        }
    }

    /// Takes a counter that is being closed out of the receives that wait in shared contexts.
    pub fn stop_counting(&mut self, cntr: CntrId) {
        for op in self.iter_mut().flat_map(|shared| &mut shared.waiting) {
            if op.info.counting == Counting::On(cntr) {
                op.info.counting = Counting::Never;
            }
        }
    }
}
