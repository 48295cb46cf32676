//! What reaches from one worker to another: triggered operations, and matches on shared receive contexts.

use libfabric_sys::fi_addr_t;
use weft_rdm::{Demand, Error, TxFlags};

use super::state::State;
use crate::endpoint::{OpFlags, OpInfo};
use crate::error::{Errno, Result};
use crate::objects::{Change, Class, CntrId, Context, EndpointId, Failure, OutputId, WorkerId};
use crate::offload::{Action, Trigger};
use crate::worker::Workers;

/// Why a triggered operation would get `-FI_EAGAIN`.
enum Obstacle {
    /// Room comes back by itself, so all later operations keep their place behind it.
    Queue,
    /// It lasts until the peer's application acts, which may well wait for a later operation.
    Throttle,
}

impl State {
    /// Starts what the workers' mail has made possible.
    pub(super) fn follow_up(&mut self) {
        while !self.workers.mail.is_empty() {
            let mail = std::mem::take(&mut self.workers.mail);
            for cntr in mail.reached {
                self.triggers.fire(cntr, &self.objects.outputs);
            }
            self.start_fired();
            if mail.has_news {
                self.endpoints.match_shared(&mut self.workers);
            }
        }
    }

    fn start_fired(&mut self) {
        let (mut held, mut throttled) = (Vec::new(), Vec::new());
        while let Some(trigger) = self.triggers.pop_fired() {
            match self.obstacle(&trigger.action, &mut throttled) {
                None => self.start(trigger.action),
                Some(Obstacle::Throttle) => held.push(trigger),
                Some(Obstacle::Queue) => {
                    held.push(trigger);
                    break;
                }
            }
        }
        self.triggers.put_back(held);
    }

    /// With an obstacle, the worker sends mail whenever it has run. What is like one of `throttled` stays behind that.
    fn obstacle(
        &mut self,
        action: &Action,
        throttled: &mut Vec<(WorkerId, fi_addr_t, Demand)>,
    ) -> Option<Obstacle> {
        let Action::Transmit(id, op) = action else {
            return None;
        };
        let (id, demand) = (self.endpoints[*id].worker()?, op.demand());
        if throttled.contains(&(id, op.address, demand)) {
            return Some(Obstacle::Throttle);
        }
        let obstacle = self.workers.enter(id, |running| {
            let worker = &mut running.worker;
            let obstacle = worker.peer(op.address).ok().and_then(|(peer, _)| {
                if worker.engine.is_throttled(peer, demand) {
                    throttled.push((id, op.address, demand));
                    return Some(Obstacle::Throttle);
                }
                let is_full = worker.engine.is_full(peer, TxFlags::INJECT, demand);
                is_full.then_some(Obstacle::Queue)
            });
            running.has_stalled_trigger =
                obstacle.is_some() || throttled.iter().any(|(other, ..)| *other == id);
            worker.is_offloading |= running.has_stalled_trigger;
            obstacle
        });
        obstacle.ok()?
    }

    fn start(&mut self, action: Action) {
        let operation = action.operation();
        let outcome = match action {
            Action::Transmit(id, op) => {
                let this = &self.endpoints[id];
                let worker = this
                    .active_worker()
                    .ok_or_else(|| this.endpoint.refusal(op.class()));
                let transmit = |worker| {
                    self.workers.with(worker, |worker| {
                        this.endpoint.transmit(op, worker).map(drop)
                    })?
                };
                worker.and_then(transmit)
            }
            Action::Receive(id, op) => self.endpoints.receive(id, op, &mut self.workers),
            Action::Count(cntr, change) => Ok(self.count(cntr, change)),
        };
        if let (Err(code), Some(operation)) = (outcome, operation) {
            self.fail(operation, code.into());
        }
    }

    fn count(&mut self, cntr: CntrId, change: Change) {
        if self.objects.outputs.cntr(cntr).apply(change) {
            self.workers.mail.reached.push(cntr);
        }
    }

    /// Reports that an operation has failed without starting.
    fn fail(&mut self, (id, class, info): (EndpointId, Class, OpInfo), failure: Failure) {
        let route = self.endpoints[id].endpoint.route(class, info);
        let conclude = |worker| {
            self.workers
                .with(worker, |worker| {
                    worker
                        .outputs
                        .conclude(route.op(info.context), Some(failure))
                })
                .ok()
        };
        if self.endpoints[id].worker().and_then(conclude).is_none()
            && let Some(cntr) = route.cntr()
        {
            self.count(cntr, Change::AddErrors(1));
        }
    }

    pub fn defer(&mut self, cntr: CntrId, threshold: u64, trigger: Trigger) -> Result {
        if let Action::Transmit(id, op) = &trigger.action {
            let this = &self.endpoints[*id];
            this.endpoint.admit(op.class(), op.info)?;
            require!(
                self.endpoints.shards(*id).len() == 1,
                EOPNOTSUPP,
                "the scalable endpoint lacks FI_TRIGGER; ask fi_getinfo for it"
            );
            let worker = this
                .worker()
                .ok_or_else(|| this.endpoint.refusal(op.class()))?;
            self.workers
                .with(worker, |worker| worker.peer(op.address))??;
            require!(
                !op.info.has(OpFlags::INJECT),
                FI_EBADFLAGS,
                "a triggered operation cannot be injected"
            );
        }
        if let Some(named) = trigger.action.counter() {
            self.name(named);
        }
        let was_awaited = self.objects.outputs.cntr(cntr).is_awaited();
        self.triggers
            .defer(cntr, threshold, trigger, &self.objects.outputs);
        if !was_awaited {
            self.each_user(OutputId::Cntr(cntr), |worker| worker.review_pace());
        }
        Ok(self.workers.mail.reached.push(cntr))
    }

    pub fn cancel_work(&mut self, id: Context) -> Result {
        let taken = self.take_triggers(|trigger| trigger.id == id);
        if taken.is_empty() {
            Err(Errno::new(libc::ENOENT))
        } else {
            Ok(())
        }
    }

    /// fi_endpoint(3): what is finished or under way keeps its own completion.
    pub fn cancel(&mut self, id: EndpointId, target: Context) {
        let is_meant =
            |trigger: &Trigger| trigger.id == target && trigger.action.endpoint() == Some(id);
        if !self.endpoints.cancel(id, target, &mut self.workers)
            && let Some(trigger) = self.take_triggers(is_meant).pop()
            && let Some((id, class, info)) = trigger.action.operation()
        {
            self.fail(
                (id, class, OpInfo::new(info.context, 0)),
                Error::Cancelled.into(),
            );
        }
    }
}
