//! An endpoint's way to its worker, which takes no lock but the worker's.

use std::sync::{Arc, OnceLock};

use libfabric_sys::{FI_BARRIER, fi_addr_t};
use weft_rdm::FollowUp;
use weft_transport::{LocalMemory, Name, Span};

use super::handle::Handle;
use super::instance::Model;
use super::shared::{Caller, Running, SharedWorker, WorkerGuard, not_running, shielded};
use super::state::State;
use crate::endpoint::{Endpoint, OpInfo, Role, RxOp, TxOp, TxRequest};
use crate::error::Result;
use crate::objects::{Av, AvId, Class, EndpointId, Join, OutputId, Side};
use crate::offload::{Call, Ending, Plan};
use crate::worker::{Worker, Workers};

/// A copy of what no longer changes once an endpoint is enabled.
struct Active {
    endpoint: Endpoint,
    worker: Arc<SharedWorker>,
    /// For a transmit context, if its endpoint has several.
    shards: Option<Box<Shards>>,
}

/// An operation goes through the shard that has the number of its receive context at the peer. So one stream carries
/// all that a receive context gets from an endpoint, and threads that each keep to one number share nothing.
struct Shards {
    /// That of the address vector, which may be bound late.
    context_bits: OnceLock<u32>,
    /// Those that the context has used.
    workers: Box<[OnceLock<Arc<SharedWorker>>]>,
}

pub struct EndpointHandle {
    handle: Handle<EndpointId>,
    active: OnceLock<Active>,
}

impl std::ops::Deref for EndpointHandle {
    type Target = Handle<EndpointId>;

    fn deref(&self) -> &Handle<EndpointId> {
        &self.handle
    }
}

impl EndpointHandle {
    pub fn new(handle: Handle<EndpointId>) -> EndpointHandle {
        let active = OnceLock::new();
        EndpointHandle { handle, active }
    }

    #[inline(always)]
    fn active(&self) -> Option<&Active> {
        self.active.get().or_else(|| self.activate())
    }

    #[cold]
    #[inline(never)]
    fn activate(&self) -> Option<&Active> {
        let find = self.with(|state, id| {
            let (record, workers) = (&state.endpoints[id], &self.domain.workers);
            let worker = record.active_worker().and_then(|id| workers.get(id));
            let (endpoint, count) = (record.endpoint.clone(), state.endpoints.shards(id).len());
            let transmits = matches!(endpoint.role(), Role::Context(_, Side::Transmit));
            let shards = (transmits && count > 1).then(|| {
                Box::new(Shards {
                    context_bits: OnceLock::new(),
                    workers: vec![OnceLock::new(); count].into(),
                })
            });
            Ok(worker.map(|worker| Active {
                endpoint,
                worker,
                shards,
            }))
        });
        let active = find.ok()??;
        Some(self.active.get_or_init(|| active))
    }

    #[inline(never)]
    fn shard_for<'a>(&self, shards: &'a Shards, address: fi_addr_t) -> Result<&'a SharedWorker> {
        let context_bits = match shards.context_bits.get() {
            Some(bits) => *bits,
            None => {
                let bits = self.with(|state, id| {
                    Ok(state.objects.avs[state.endpoints.av(id)?]
                        .lock()
                        .context_bits())
                })?;
                *shards.context_bits.get_or_init(|| bits)
            }
        };
        let at = Av::split(address, context_bits).1 as usize % shards.workers.len();
        if let Some(worker) = shards.workers[at].get() {
            return Ok(worker);
        }
        let worker = self.with(|state, id| {
            let shard = state.endpoints.shards(id)[at];
            state.attach(id, &[shard])?;
            self.domain.workers.get(shard).ok_or_else(not_running)
        })?;
        Ok(shards.workers[at].get_or_init(|| worker))
    }

    #[inline(always)]
    fn post(
        &self,
        (endpoint, worker): (&Endpoint, &SharedWorker),
        post: impl FnOnce(&Endpoint, &mut Worker) -> Result<FollowUp>,
    ) -> Result {
        let mut guard = worker.lock(Caller::Owner)?;
        let outcome = shielded(
            &mut guard,
            #[inline(always)]
            |running| post(endpoint, &mut running.worker),
        );
        match outcome {
            Some(Ok(FollowUp::None)) => Ok(()),
            Some(outcome) => self.follow_up(worker, guard, outcome.map(drop)),
            None => Err(not_running()),
        }
    }

    /// Passing the call's outcome through here spares the usual case from keeping it.
    #[cold]
    #[inline(never)]
    fn follow_up<'a>(
        &self,
        worker: &'a SharedWorker,
        guard: WorkerGuard<'a>,
        outcome: Result,
    ) -> Result {
        self.domain
            .finish((worker, guard), Caller::Owner, Worker::keep_pace, |_| ());
        outcome
    }

    /// Posts a send, an RMA operation or an atomic one.
    #[inline(always)]
    pub fn transmit(&self, op: TxOp<impl TxRequest, impl LocalMemory>) -> Result {
        let active = self.active().ok_or_else(not_running)?;
        let worker = match &active.shards {
            None => &active.worker,
            Some(shards) => self.shard_for(shards, op.address)?,
        };
        self.post(
            (&active.endpoint, worker),
            #[inline(always)]
            |endpoint, worker| endpoint.transmit(op, worker),
        )
    }

    #[inline(always)]
    pub fn receive(&self, op: RxOp<impl LocalMemory>) -> Result {
        let Some(active) = self.active() else {
            return self.receive_shared(op.into_general());
        };
        self.post(
            (&active.endpoint, &active.worker),
            #[inline(always)]
            |endpoint, worker| endpoint.receive(op, worker),
        )
    }

    #[cold]
    #[inline(never)]
    fn receive_shared(&self, op: RxOp) -> Result {
        self.with(|state, id| state.endpoints.receive(id, op, &mut state.workers))
    }

    pub fn name(&self) -> Result<Name> {
        let worker = self.domain.worker_of(self.key)?;
        self.with(|state, _| state.workers.with(worker, |worker| *worker.engine.name()))
    }

    pub fn enable(&self) -> Result {
        let is_due = |state: &mut State, id| match state.endpoints.needs_enabling(id) {
            true => state.endpoints.plan_routes(id).map(|_| true),
            false => Ok(false),
        };
        if !self.with(is_due)? {
            return Ok(());
        }
        let id = self.domain.worker_of(self.key)?;
        self.with(|state, endpoint| {
            let (true, Some(worker)) = (is_due(state, endpoint)?, self.domain.workers.get(id))
            else {
                return Ok(());
            };
            let routes = state.attach(endpoint, &state.endpoints.first_workers(endpoint))?;
            let first = routes.outputs().next();
            let has_one_queue = matches!(first, Some(OutputId::Cq(_)))
                && routes.outputs().all(|other| Some(other) == first);
            if self.domain.model == Model::PerCompletion
                && has_one_queue
                && state.endpoints[endpoint].endpoint.role() == Role::Plain
            {
                // SAFETY: the owner's calls are those on this endpoint and that queue, which the model keeps apart.
                unsafe { worker.lock.bias() };
            }
            Ok(())
        })
    }

    /// The join is a barrier among the members. `members` lists those of a set of the given address vector, and
    /// `publish` runs before the barrier's event can come.
    pub fn join(
        &self,
        join: Join,
        members: impl FnOnce(AvId) -> Result<Vec<fi_addr_t>>,
        publish: impl FnOnce() -> Result,
    ) -> Result {
        self.with(|state, id| {
            let record = &state.endpoints[id];
            record
                .endpoint
                .admit(Class::Collective, OpInfo::new(join.context, 0))?;
            let eq = state.endpoints.eq(id).or(state.eq.clone());
            let eq = eq.ok_or_else(|| fault!(FI_ENOEQ, "bind an event queue before joining"))?;
            let members = members(state.endpoints.av(id)?)?;
            let call = Call {
                kind: FI_BARRIER,
                group: join.group,
                ..Call::default()
            };
            state
                .workers
                .enter(record.worker().ok_or_else(not_running)?, |running| {
                    let Running { worker, groups, .. } = running;
                    groups.join(
                        join.group,
                        id,
                        worker.engine.name(),
                        members,
                        &mut worker.av()?.lock(),
                    )?;
                    let plan = groups.plan(id, call)?;
                    running.collectives.start(
                        groups.next(&plan),
                        plan,
                        Vec::new(),
                        Ending::Join(eq, join),
                    );
                    publish()
                })??;
            Ok(state.endpoints[id].add_dependant())
        })
    }

    /// `buffers` gives the input and the result, at the lengths that this member's part needs.
    pub fn start_collective(
        &self,
        info: OpInfo,
        call: Call,
        buffers: impl FnOnce(&Plan) -> Result<[Span<'static>; 2]>,
    ) -> Result {
        let active = self.active().ok_or_else(not_running)?;
        let route = active.endpoint.admit(Class::Collective, info)?;
        let start = |Running {
                         groups,
                         collectives,
                         ..
                     }: &mut Running| {
            let plan = groups.plan(self.key, call)?;
            let [input, result] = buffers(&plan)?;
            let ending = Ending::Complete(route.op(info.context), result);
            Ok(collectives.start(groups.next(&plan), plan, input.view().to_vec(), ending))
        };
        let outcome = self
            .domain
            .run(&active.worker, Caller::Owner, Worker::keep_pace, start)?;
        outcome.ok_or_else(not_running)?
    }
}
