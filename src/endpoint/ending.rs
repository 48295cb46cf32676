//! Ending operations early: one that is cancelled, or all those of a context that closes.

use weft_rdm::{Error, OpContext};
use weft_transport::Instant;

use super::endpoints::Endpoints;
use super::rdm::{Role, Stage};
use crate::objects::{Class, CompletionRoute, Context, EndpointId, Objects, RouteFlags, Side, now};
use crate::worker::Workers;

/// How far the closing of a context has come.
#[derive(PartialEq, Eq)]
pub enum Quiescence {
    Reached,
    Pending,
}

impl Endpoints {
    /// Cancels an operation that has not begun, and returns whether there was one.
    pub fn cancel(
        &mut self,
        id: EndpointId,
        target: Context,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> bool {
        if let Some(worker) = self[id].worker() {
            let engine = &mut workers.enter(worker).engine;
            let is_meant = |op: OpContext| {
                op.context == target.0 && !CompletionRoute::of(op).has(RouteFlags::STEP)
            };
            // An inject has no context.
            if engine.cancel_receive(is_meant)
                || target != Context::NONE && engine.cancel_outgoing(is_meant)
            {
                workers.settle(worker, objects);
                return true;
            }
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
        let route = member.unwrap_or(&self[id]).routes.get(op.class());
        objects
            .outputs
            .conclude(route.op(target), Some(Error::Cancelled.into()));
        true
    }

    /// One step in ending the operations of a scalable endpoint's context. Those that are still under
    /// way at `deadline` are abandoned, which costs the other contexts nothing. None is reported afterwards.
    pub fn quiesce(
        &self,
        id: EndpointId,
        deadline: Instant,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Quiescence {
        let (this, worker) = (&self[id], self[id].worker);
        let (Role::Context(_, side), Stage::Enabled) = (this.role, this.stage) else {
            return Quiescence::Reached;
        };
        let own = this.routes.get(match side {
            Side::Transmit => Class::Send,
            Side::Receive => Class::Receive,
        });
        let is_own = |op| CompletionRoute::of(op).has_owner_of(own);
        if side == Side::Receive {
            workers.enter(worker).set_context(side, this.number, None);
            workers.enter(worker).engine.drop_receives(this.number);
        }
        workers.drive(worker, objects);
        let engine = &mut workers.enter(worker).engine;
        if engine.is_using(is_own) && now() < deadline {
            return Quiescence::Pending;
        }
        let muted = CompletionRoute::DROPPED.op(Context::NONE);
        engine.change_contexts(|op| *op = if is_own(*op) { muted } else { *op });
        engine.abandon_operations(|op| op == muted);
        workers.settle(worker, objects);
        workers.enter(worker).set_context(side, this.number, None);
        Quiescence::Reached
    }
}
