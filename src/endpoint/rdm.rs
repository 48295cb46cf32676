//! An endpoint or a context, and an operation's way from it to its worker's engine.

use std::collections::VecDeque;

use libfabric_sys::*;
use weft_rdm::{
    CompletionLevel, Filter, FollowUp, NoSink, Peek, PeerId, RxQueue, TxFlags, TxOptions,
};
use weft_transport::{Buffers, LocalMemory};

use super::bindings::{Bindings, side_of};
use super::op::{Counting, OpFlags, OpInfo, Request, RxOp, Tag, TxOp, TxRequest};
use crate::error::{Errno, Result, allow_flags};
use crate::limits::INJECT_SIZE;
use crate::objects::{
    Class, CompletionRoute, Context, EndpointId, NoArray, Objects, Reader, RouteFlags, Routes,
    Side, Sink, WorkerId,
};
use crate::worker::{WorkerSpec, Workers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plain,
    /// With the most contexts that it may have, by [`Side`].
    Scalable([usize; 2]),
    /// A context of that scalable endpoint.
    Context(EndpointId, Side),
    SharedReceive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    New,
    /// `fi_getname` has opened its worker.
    Named,
    Enabled,
    /// Its engine has panicked.
    Failed,
}

/// Anything that C sees as a `fid_ep`.
pub struct Endpoint {
    pub(super) role: Role,
    pub(super) stage: Stage,
    /// While it is named or enabled.
    pub(super) worker: WorkerId,
    pub(super) caps: u64,
    /// Which of its worker's contexts it is.
    pub(super) number: u8,
    /// Only while it is enabled.
    pub(super) routes: Routes,
    pub(super) bindings: Bindings,
    pub(super) spec: WorkerSpec,
    pub min_multi_recv: usize,
    /// Contexts, aliases, groups and bound endpoints that must be closed first.
    pub(super) dependants: usize,
    /// Of a shared receive context: the receives that wait for any of its endpoints' messages.
    pub(super) waiting: VecDeque<RxOp>,
}

impl Endpoint {
    pub fn new(role: Role, caps: u64, spec: WorkerSpec) -> Endpoint {
        Endpoint {
            role,
            stage: Stage::New,
            worker: WorkerId::default(),
            caps,
            number: 0,
            routes: Routes::default(),
            bindings: Bindings::default(),
            spec,
            min_multi_recv: 64,
            dependants: 0,
            waiting: VecDeque::new(),
        }
    }

    /// Posts a send, an RMA operation or an atomic one.
    #[inline(always)]
    pub fn transmit(
        &self,
        op: TxOp<impl TxRequest, impl LocalMemory>,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Result<FollowUp> {
        let (class, len, info) = (op.class(), op.buffers.total_len(), op.info);
        let (id, route) = self.admit(class, info)?;
        let flags = info.tx_flags(class);
        require!(
            len <= INJECT_SIZE || !flags.contains(TxFlags::INJECT),
            EMSGSIZE,
            "cannot inject more than inject_size, {INJECT_SIZE} bytes"
        );
        let worker = workers.enter(id);
        let (peer, context) = worker.peer(op.address, &mut objects.avs)?;
        let queue = match class {
            Class::TaggedSend => RxQueue::tagged(context),
            _ => RxQueue::untagged(context),
        };
        let options = |level| TxOptions {
            op: route.op(info.context),
            level,
            queue,
            data: op.data,
            flags,
        };
        let engine = &mut worker.engine;
        let outcome = match op.request.into() {
            // Here the compiler knows the level, and drops what only the others need.
            Request::Send(Tag(tag)) if !route.is_heard() => {
                let options = options(CompletionLevel::Silent);
                engine.send(peer, options, tag.unwrap_or(0), op.buffers, &mut NoSink)
            }
            Request::Send(Tag(tag)) => {
                let (options, array) = (options(info.level(class, route)), &mut NoArray);
                let sink = &mut Sink::new(&mut objects.outputs, Reader::none(array));
                engine.send(peer, options, tag.unwrap_or(0), op.buffers, sink)
            }
            Request::Rma(request) => engine.rma(
                peer,
                options(info.level(class, route)),
                request,
                op.buffers.into(),
            ),
        };
        if outcome == Ok(FollowUp::None) && !worker.is_traced() {
            return Ok(FollowUp::None);
        }
        workers.after_post(objects, peer, len, outcome.err());
        outcome.map(|_| FollowUp::Needed).map_err(Errno::from)
    }

    #[inline(always)]
    pub fn receive(
        &mut self,
        op: RxOp<impl LocalMemory>,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Result<FollowUp> {
        const PROBES: OpFlags = OpFlags::PEEK.union(OpFlags::CLAIM);
        let Some((id, route)) = self.permits(op.class(), op.info) else {
            return self.receive_shared(op.into_general(), workers);
        };
        let worker = workers.enter(id);
        // The source that comes with a claim is not looked at, and Open MPI passes 0.
        let is_directed = op.address != FI_ADDR_NOTAVAIL
            && self.caps & FI_DIRECTED_RECV != 0
            && op.info.flags & PROBES != OpFlags::CLAIM;
        let source = if is_directed {
            worker.peer(op.address, &mut objects.avs)?.0
        } else {
            PeerId::ANY
        };
        let (queue, filter) = (op.queue(self.number), op.filter(source));
        if op.info.has(PROBES | OpFlags::DISCARD | OpFlags::MULTI_RECV) {
            self.receive_unusual(op.into_general(), filter, workers, objects)?;
        } else if worker
            .engine
            .receive(queue, filter, op.buffers, route.op(op.info.context))
            == FollowUp::None
        {
            return Ok(FollowUp::None);
        }
        workers.settle(workers.running(), objects);
        Ok(FollowUp::Needed)
    }

    #[cold]
    #[inline(never)]
    fn receive_unusual(
        &self,
        op: RxOp,
        filter: Filter,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Result {
        let (info, queue) = (op.info, op.queue(self.number));
        let (id, route) = self.admit(op.class(), info)?;
        let (claims, discards) = (info.has(OpFlags::CLAIM), info.has(OpFlags::DISCARD));
        if info.has(OpFlags::PEEK) {
            require!(
                !claims || info.context != Context::NONE,
                EINVAL,
                "FI_CLAIM needs a context"
            );
            workers.drive(id, objects);
            let then = match (discards, claims) {
                (true, _) => Peek::Discard,
                (false, true) => Peek::Claim,
                (false, false) => Peek::Leave,
            };
            // A peek takes no message, and so is not counted.
            let context = route.counted_by(None).op(info.context);
            workers.enter(id).engine.peek(queue, filter, then, context);
            return Ok(());
        }
        let (engine, context) = (&mut workers.enter(id).engine, route.op(info.context));
        if claims {
            require!(
                engine.has_claimed(context.context),
                EINVAL,
                "no message was claimed with this context"
            );
            engine.receive_claimed((!discards).then_some(op.buffers), context);
        } else {
            require!(
                !discards,
                FI_EBADFLAGS,
                "FI_DISCARD needs FI_PEEK or FI_CLAIM"
            );
            let Buffers::One(buffer) = op.buffers else {
                return Err(fault!(EINVAL, "FI_MULTI_RECV takes one buffer"));
            };
            engine.receive_many(queue, filter, buffer, self.min_multi_recv, context);
        }
        Ok(())
    }

    /// A shared context keeps the receive. Any other endpoint that comes here refuses it.
    #[cold]
    fn receive_shared(&mut self, op: RxOp, workers: &mut Workers) -> Result<FollowUp> {
        workers.leave();
        if self.role != Role::SharedReceive {
            return Err(self.refusal(op.class()));
        }
        let allowed = OpFlags::COMPLETION | OpFlags::MORE;
        allow_flags(
            op.info.flags.bits(),
            allowed.bits(),
            "a receive on a shared context",
        )?;
        self.waiting.push_back(op);
        workers.note_arrivals();
        Ok(FollowUp::Needed)
    }

    /// The worker and the route for an operation, if the endpoint may carry it.
    #[inline(always)]
    pub(super) fn permits(
        &self,
        class: Class,
        info: OpInfo,
    ) -> Option<(WorkerId, CompletionRoute)> {
        let route = self.routes.get(class);
        // Deferred work may bring the only counter that a receive has.
        let has_own_output = matches!(info.counting, Counting::On(_))
            && self.stage == Stage::Enabled
            && self.is_capable(class.flags());
        (route.has(RouteFlags::PERMITTED) || has_own_output)
            .then(|| (self.worker, info.route(route)))
    }

    #[inline(always)]
    pub fn admit(&self, class: Class, info: OpInfo) -> Result<(WorkerId, CompletionRoute)> {
        self.permits(class, info).ok_or_else(|| self.refusal(class))
    }

    #[cold]
    fn refusal(&self, class: Class) -> Errno {
        if self.stage != Stage::Enabled {
            fault!(FI_EOPBADSTATE, "the endpoint is not enabled, or has failed")
        } else if self.is_capable(class.flags()) {
            fault!(
                FI_ENOCQ,
                "bind a completion queue or a counter with FI_RECV before fi_enable"
            )
        } else {
            fault!(
                EOPNOTSUPP,
                "the endpoint lacks the capabilities for {class:?}; ask fi_getinfo for them"
            )
        }
    }

    /// Whether it has the capabilities for operations with these completion flags.
    pub(super) fn is_capable(&self, flags: u64) -> bool {
        self.caps & flags == flags && self.has_side(side_of(flags))
    }

    pub(super) fn has_side(&self, side: Side) -> bool {
        match self.role {
            Role::Plain => true,
            Role::Context(_, own) => own == side,
            Role::Scalable(_) | Role::SharedReceive => false,
        }
    }

    /// The route of an operation that no engine has, whether or not the endpoint may carry it.
    pub fn route(&self, class: Class, info: OpInfo) -> CompletionRoute {
        info.route(self.routes.get(class))
    }

    pub fn worker(&self) -> Option<WorkerId> {
        match self.stage {
            Stage::Named | Stage::Enabled => Some(self.worker),
            Stage::New | Stage::Failed => None,
        }
    }

    pub fn spec(&self) -> &WorkerSpec {
        &self.spec
    }

    /// `how` says what the application is doing, in case it is too late.
    pub fn change_spec(&mut self, how: &str) -> Result<&mut WorkerSpec> {
        require!(
            self.worker().is_none(),
            FI_EOPBADSTATE,
            "{how} before fi_enable and fi_getname"
        );
        Ok(&mut self.spec)
    }

    pub fn add_dependant(&mut self) {
        self.dependants += 1;
    }

    pub fn drop_dependant(&mut self) {
        self.dependants -= 1;
    }
}
