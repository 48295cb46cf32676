//! Shared receive contexts, whose receives take the messages of any endpoint that is bound to them.

use weft_rdm::PeerId;

use super::endpoints::Endpoints;
use super::op::{Counting, OpFlags, RxOp};
use super::rdm::Role;
use crate::error::{Result, allow_flags};
use crate::objects::{CntrId, EndpointId};
use crate::worker::Workers;

impl Endpoints {
    /// Posts a receive on any endpoint. A shared context keeps it.
    pub fn receive(&mut self, id: EndpointId, op: RxOp, workers: &mut impl Workers) -> Result {
        let this = &self[id];
        if this.endpoint.role != Role::SharedReceive {
            let worker = this
                .active_worker()
                .ok_or_else(|| this.endpoint.refusal(op.class()))?;
            return workers.with(worker, |worker| this.endpoint.receive(op, worker).map(drop))?;
        }
        let allowed = OpFlags::COMPLETION | OpFlags::MORE;
        allow_flags(
            op.info.flags.bits(),
            allowed.bits(),
            "a receive on a shared context",
        )?;
        self[id].waiting.push_back(op);
        Ok(self.match_shared(workers))
    }

    /// Gives each waiting receive of a shared context, in order, to the first of its endpoints that has a match.
    pub fn match_shared(&mut self, workers: &mut impl Workers) {
        let members = self.iter().filter_map(|(id, member)| {
            Some((id, member.active_worker()?, member.bindings.shared_rx?))
        });
        for (member, worker, shared) in members.collect::<Vec<_>>() {
            let member = self[member].endpoint.clone();
            let waiting = &mut self[shared].waiting;
            if waiting.is_empty() {
                continue;
            }
            _ = workers.with(worker, |worker| {
                let mut at = 0;
                while worker.engine.has_unexpected()
                    && let Some(op) = waiting.get(at)
                {
                    let (queue, filter) = (op.queue(0), op.filter(PeerId::ANY));
                    let route = member.route(op.class(), op.info);
                    if member.is_capable(op.class().flags())
                        && worker.engine.has_match(queue, &filter)
                        && let Some(op) = waiting.remove(at)
                    {
                        _ = worker.engine.receive(
                            queue,
                            filter,
                            op.buffers,
                            route.op(op.info.context),
                        );
                        worker.start_transfers();
                    } else {
                        at += 1;
                    }
                }
            });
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
