//! What a domain's lock guards. It only routes between the owners.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use libfabric_sys::{FI_BARRIER, fi_addr_t};
use weft_rdm::{Error, FollowUp, OpContext};
use weft_transport::Span;

use crate::endpoint::{Endpoints, OpInfo};
use crate::error::{Errno, Result};
use crate::objects::*;
use crate::offload::{Call, Collectives, Ending, Groups, Plan, Trigger, Triggers};
use crate::worker::{Driver, Workers};

pub struct State {
    pub objects: Objects,
    pub workers: Workers,
    pub endpoints: Endpoints,
    pub triggers: Triggers,
    groups: Groups,
    collectives: Collectives,
    /// It serves the endpoints that have none of their own.
    pub eq: Option<Arc<Eq>>,
    /// Open objects that have no entry above.
    pub others: usize,
}

impl State {
    pub(super) fn new(regions: MemoryRegions, workers: Workers) -> State {
        let (avs, outputs) = Default::default();
        State {
            objects: Objects {
                avs,
                outputs,
                regions,
            },
            workers,
            endpoints: Endpoints::default(),
            triggers: Triggers::default(),
            groups: Groups::default(),
            collectives: Collectives::default(),
            eq: None,
            others: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        let Objects {
            avs,
            outputs,
            regions,
        } = &self.objects;
        let has_objects = !(avs.is_empty() && outputs.is_empty() && regions.is_empty());
        !has_objects && self.endpoints.is_empty() && self.others == 0
    }

    /// Runs one call. A panic fails the endpoint that caused it, and nothing else. The caller catches it.
    #[inline(always)]
    pub(super) fn shielded<R>(&mut self, act: impl FnOnce(&mut State) -> R) -> R {
        struct Blame<'a>(&'a mut State);
        impl Drop for Blame<'_> {
            fn drop(&mut self) {
                self.0.fail_running();
            }
        }
        let blame = Blame(self);
        let result = act(blame.0);
        std::mem::forget(blame);
        result
    }

    /// Runs a call that may involve any worker or none, and starts what it has made possible.
    pub(super) fn call<R>(&mut self, act: impl FnOnce(&mut State) -> R) -> R {
        self.workers.leave();
        let result = act(self);
        self.follow_up();
        result
    }

    #[cold]
    fn fail_running(&mut self) {
        let id = self.workers.leave();
        let is_known = self.workers.contains(id);
        let victim = if is_known { "an endpoint" } else { "a call" };
        log::error!("an internal error has stopped {victim}; please report the message above");
        if is_known {
            self.endpoints.fail(id);
            _ = catch_unwind(AssertUnwindSafe(|| self.remove_worker(id, Parting::Failed)));
        }
    }

    pub(super) fn remove_worker(&mut self, id: WorkerId, parting: Parting) {
        self.collectives.on_steps(&self.workers.take_steps());
        self.objects.outputs.detach(id, parting);
        self.workers.remove(id);
        // Only now has the NIC stopped writing their buffers.
        self.collectives.forget(id);
        self.groups.forget(id);
    }

    /// Whether a triggered operation or a collective has met a full queue.
    #[inline]
    pub(super) fn is_stalled(&self) -> bool {
        self.triggers.is_stalled() || self.collectives.is_stalled()
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.workers.has_mail() || self.objects.outputs.has_reached()
    }

    /// Starts what completions have made possible: triggered operations, collectives' next steps,
    /// and matches on shared receive contexts. What meets a full queue is left for the next call.
    #[inline]
    pub(super) fn follow_up(&mut self) {
        if self.has_news() || self.is_stalled() {
            self.run_offload();
        }
    }

    /// Passing the call's outcome through here spares the usual case from keeping it.
    #[cold]
    #[inline(never)]
    pub(super) fn follow_up_with(&mut self, outcome: Result) -> Result {
        self.follow_up();
        outcome
    }

    #[cold]
    #[inline(never)]
    fn run_offload(&mut self) {
        loop {
            let State {
                objects,
                workers,
                endpoints,
                ..
            } = self;
            self.triggers.start(endpoints, workers, objects);
            self.collectives.on_steps(&workers.take_steps());
            self.collectives.advance(workers, objects);
            if workers.take_arrivals() {
                endpoints.match_shared(workers);
            }
            for id in workers.ids() {
                workers.settle(id, objects);
            }
            if !self.has_news() {
                return;
            }
        }
    }

    /// Polls the workers of a queue or a counter.
    pub(super) fn poll(&mut self, output: OutputId) {
        let (mut at, mut arrived) = (0, false);
        while let Some(&id) = self.objects.outputs.workers(output).get(at) {
            let progress = self.workers.drive(id, &mut self.objects);
            self.follow_up();
            arrived |= progress.arrived;
            at += 1;
        }
        self.workers.count_poll(arrived);
    }

    /// Fills `array` from a queue, after a poll unless that already has enough.
    #[inline(always)]
    pub(super) fn read_cq(&mut self, id: CqId, array: impl EntryArray) -> Result<usize> {
        let filled = match self.objects.outputs.direct_worker(id) {
            Some(worker) if self.workers.poll(worker) => self.read_directly(id, array),
            Some(_) => {
                self.workers.count_poll(false);
                return Err(Errno::AGAIN);
            }
            None => self.read_queued(id, array),
        };
        match filled {
            0 => self.objects.outputs.cq(id).nothing_read(),
            _ => Ok(filled),
        }
    }

    #[inline(never)]
    fn read_directly(&mut self, id: CqId, mut array: impl EntryArray) -> usize {
        let reader = Reader::new(id, &mut array);
        let progress = self.workers.handle(&mut self.objects, reader);
        if progress.follow_up == FollowUp::None && !self.is_stalled() {
            self.workers.count_poll(true);
        } else {
            self.workers.count_poll(progress.arrived);
            self.follow_up();
            self.objects.outputs.cq(id).drain(&mut array);
        }
        array.filled()
    }

    #[inline(never)]
    fn read_queued(&mut self, id: CqId, mut array: impl EntryArray) -> usize {
        self.workers.leave();
        if self.objects.outputs.cq(id).len() < array.capacity().max(1) {
            self.poll(OutputId::Cq(id));
        }
        self.objects.outputs.cq(id).drain(&mut array);
        array.filled()
    }

    /// For a poll set.
    pub fn take_news(&mut self, output: OutputId) -> bool {
        self.poll(output);
        match output {
            OutputId::Cq(id) => !self.objects.outputs.cq(id).is_empty(),
            OutputId::Cntr(id) => self.objects.outputs.cntr(id).take_news_for_poll(),
        }
    }

    /// Hands the workers of a queue or a counter to the progress thread, because the caller is about to sleep.
    pub(super) fn arm_workers(&mut self, output: OutputId) {
        let State {
            objects, workers, ..
        } = self;
        for id in objects.outputs.workers(output).to_vec() {
            if workers.enter(id).driver() != Driver::Armed && !workers.arm(id, objects) {
                workers.wake_thread();
            }
            workers.settle(id, objects);
        }
        self.follow_up();
    }

    /// Prepares for the caller to block on the descriptor. Returns false if there is news first.
    pub fn arm(&mut self, output: OutputId) -> bool {
        self.arm_workers(output);
        self.objects.outputs.arm(output)
    }

    pub fn write_cntr(&mut self, id: CntrId, change: Change) {
        self.objects.outputs.count(id, change);
        self.objects.outputs.cntr(id).take_news_for_poll();
    }

    pub fn close_output(&mut self, output: OutputId) -> Result {
        self.objects.outputs.check_unbound(output)?;
        if let OutputId::Cntr(cntr) = output
            && self.triggers.forget(cntr, &mut self.objects.outputs)
        {
            self.stop_counting(cntr);
        }
        Ok(self.objects.outputs.close(output))
    }

    /// Takes a counter that is being closed out of the deferred work that has begun. Another may get its key.
    fn stop_counting(&mut self, cntr: CntrId) {
        self.endpoints.stop_counting(cntr);
        for id in self.workers.ids() {
            self.workers.settle(id, &mut self.objects);
            self.workers
                .enter(id)
                .engine
                .change_contexts(|op: &mut OpContext| {
                    let route = CompletionRoute::of(*op);
                    if route.cntr() == Some(cntr) {
                        *op = route.counted_by(None).op(Context(op.context));
                    }
                });
        }
    }

    pub fn close_av(&mut self, id: AvId) -> Result {
        require!(
            !self.objects.avs[id].is_bound(),
            EBUSY,
            "the address vector is still in use by an endpoint or a set"
        );
        self.objects.avs.remove(id);
        Ok(())
    }

    pub fn remove_address(&mut self, av: AvId, address: fi_addr_t) -> Result {
        self.objects.avs[av]
            .remove(address)
            .ok_or_else(|| Av::lacks(address))?;
        for id in self.workers.ids() {
            self.workers.enter(id).release(av, address);
        }
        Ok(())
    }

    /// Ends access by rkey to a region.
    pub fn revoke(&mut self, key: MrKey) {
        for id in self.workers.ids() {
            if self.workers.enter(id).engine.revoke(key.0) {
                self.workers.settle(id, &mut self.objects);
            }
        }
    }

    pub fn bind_region(&mut self, key: MrKey, cntr: CntrId) -> Result {
        self.objects.regions.bind_counter(key, cntr)?;
        self.objects.outputs.bind(OutputId::Cntr(cntr));
        Ok(self.revoke(key))
    }

    pub fn close_region(&mut self, key: MrKey) -> Result {
        if let Some(cntr) = self.objects.regions.remove(key) {
            self.objects.outputs.unbind(OutputId::Cntr(cntr));
        }
        Ok(self.revoke(key))
    }

    pub fn defer(&mut self, cntr: CntrId, threshold: u64, trigger: Trigger) -> Result {
        Triggers::check(
            &trigger.action,
            &self.endpoints,
            &mut self.workers,
            &mut self.objects,
        )?;
        self.triggers
            .defer(cntr, threshold, trigger, &mut self.objects.outputs);
        Ok(())
    }

    pub fn cancel_work(&mut self, id: Context) -> Result {
        let taken = self.triggers.take(|trigger| trigger.id == id);
        if taken.is_empty() {
            Err(Errno::new(libc::ENOENT))
        } else {
            Ok(())
        }
    }

    /// fi_endpoint(3): what is finished or under way keeps its own completion.
    pub fn cancel(&mut self, id: EndpointId, target: Context) {
        let State {
            objects,
            workers,
            endpoints,
            ..
        } = self;
        let is_meant =
            |trigger: &Trigger| trigger.id == target && trigger.action.endpoint() == Some(id);
        if !endpoints.cancel(id, target, workers, objects)
            && let Some(trigger) = self.triggers.take(is_meant).pop()
        {
            trigger
                .action
                .fail(Error::Cancelled.into(), endpoints, &mut objects.outputs);
        }
    }

    /// The join is a barrier among the members. `members` lists those of a set of the given address vector.
    pub fn join(
        &mut self,
        id: EndpointId,
        join: Join,
        members: impl FnOnce(AvId) -> Result<Vec<fi_addr_t>>,
    ) -> Result {
        let info = OpInfo::new(join.context, 0);
        let (worker_id, _) = self.endpoints[id].admit(Class::Collective, info)?;
        let eq = self.endpoints.eq(id).or(self.eq.clone());
        let eq = eq.ok_or_else(|| fault!(FI_ENOEQ, "bind an event queue before joining"))?;
        let worker = self.workers.enter(worker_id);
        let (av, own) = (worker.av()?, worker.engine.name());
        self.groups.join(
            join.group,
            (id, worker_id),
            own,
            members(av)?,
            &mut self.objects.avs[av],
        )?;
        self.endpoints[id].add_dependant();
        let call = Call {
            kind: FI_BARRIER,
            group: join.group,
            ..Call::default()
        };
        let plan = self.groups.plan(id, call)?;
        Ok(self.launch(worker_id, plan, Vec::new(), Ending::Join(eq, join)))
    }

    pub fn leave(&mut self, id: EndpointId, group: fi_addr_t) {
        self.groups.leave(group);
        self.endpoints[id].drop_dependant();
    }

    /// `buffers` gives the input and the result, at the lengths that this member's part needs.
    pub fn start_collective(
        &mut self,
        id: EndpointId,
        info: OpInfo,
        call: Call,
        buffers: impl FnOnce(&Plan) -> Result<[Span<'static>; 2]>,
    ) -> Result {
        let (worker, route) = self.endpoints[id].admit(Class::Collective, info)?;
        let plan = self.groups.plan(id, call)?;
        let [input, result] = buffers(&plan)?;
        let ending = Ending::Complete(route.op(info.context), result);
        Ok(self.launch(worker, plan, input.view().to_vec(), ending))
    }

    fn launch(&mut self, worker: WorkerId, plan: Plan, input: Vec<u8>, ending: Ending) {
        let group = self.groups.next(&plan);
        self.collectives.start(worker, group, plan, input, ending);
    }
}
