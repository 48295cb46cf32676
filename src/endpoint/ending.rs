//! Ending operations early: one that is cancelled, or all those of a context that closes.

use weft_rdm::{Error, OpContext};
use weft_transport::Instant;

use super::endpoints::Endpoints;
use super::rdm::Role;
use crate::objects::{Class, CompletionRoute, Context, EndpointId, RouteFlags, Side, now};
use crate::worker::{Worker, Workers};

/// How far the closing of a context has come.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Quiescence {
    Reached,
    Pending,
}

impl Endpoints {
    /// Cancels an operation that has not begun, and returns whether there was one.
    pub fn cancel(&mut self, id: EndpointId, target: Context, workers: &mut impl Workers) -> bool {
        let is_meant = |op: OpContext| {
            op.context == target.0 && !CompletionRoute::of(op).has(RouteFlags::STEP)
        };
        // An inject has no context.
        let cancel = |Worker { engine, .. }: &mut Worker| {
            engine.cancel_receive(is_meant)
                || target != Context::NONE && engine.cancel_outgoing(is_meant)
        };
        let mut own = self[id].workers.iter();
        if own.any(|worker| workers.with(*worker, cancel) == Ok(true)) {
            return true;
        }
        let shared = self[id].bindings.shared_rx.unwrap_or(id);
        let waiting = &mut self[shared].waiting;
        let at = waiting.iter().position(|op| op.info.context == target);
        let Some(op) = at.and_then(|at| waiting.remove(at)) else {
            return false;
        };
        // A shared context has no routes of its own.
        let mut members = self.iter().map(|(_, member)| member);
        let member = members.find(|member| member.bindings.shared_rx == Some(id));
        let member = member.unwrap_or(&self[id]);
        let op = member.endpoint.routes.get(op.class()).op(target);
        if let Some(worker) = member.worker() {
            _ = workers.with(worker, |worker| {
                worker.outputs.conclude(op, Some(Error::Cancelled.into()))
            });
        }
        true
    }

    /// One step in ending the operations of a scalable endpoint's context. Those that are still under
    /// way at `deadline` are abandoned, which costs the other contexts nothing. None is reported afterwards.
    pub fn quiesce(
        &self,
        id: EndpointId,
        deadline: Instant,
        workers: &mut impl Workers,
    ) -> Quiescence {
        let this = &self[id].endpoint;
        let Role::Context(_, side) = this.role else {
            return Quiescence::Reached;
        };
        let own = this.routes.get(match side {
            Side::Transmit => Class::Send,
            Side::Receive => Class::Receive,
        });
        let is_own = |op| CompletionRoute::of(op).has_owner_of(own);
        let step = |worker: &mut Worker| {
            if side == Side::Receive {
                worker.set_context(side, this.number, None);
                worker.engine.drop_receives(this.number);
            }
            worker.drive();
            worker.flush();
            if worker.engine.is_using(is_own) && now() < deadline {
                return Quiescence::Pending;
            }
            let muted = CompletionRoute::DROPPED.op(Context::NONE);
            worker
                .engine
                .change_contexts(|op| *op = if is_own(*op) { muted } else { *op });
            worker.engine.abandon_operations(|op| op == muted);
            worker.flush();
            worker.set_context(side, this.number, None);
            Quiescence::Reached
        };
        let steps = self[id]
            .workers
            .iter()
            .map(|worker| workers.with(*worker, step));
        steps.flatten().max().unwrap_or(Quiescence::Reached)
    }
}
