//! What a domain's lock guards. It only routes between the owners.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use libfabric_sys::fi_addr_t;
use weft_rdm::OpContext;

use super::members::Members;
use super::shared::{Caller, not_running};
use super::visitor::Visitor;
use crate::endpoint::{Binding, Endpoints};
use crate::error::Result;
use crate::objects::*;
use crate::offload::{Trigger, Triggers};
use crate::worker::{Worker, Workers};

pub struct State {
    pub objects: Objects,
    pub workers: Visitor,
    pub endpoints: Endpoints,
    pub triggers: Triggers,
    pub(super) members: HashMap<OutputId, Arc<Members>>,
    /// The counters of regions and of deferred work, which any worker may have to count on.
    pub(super) named: HashSet<CntrId>,
    /// It serves the endpoints that have none of their own.
    pub eq: Option<Arc<Eq>>,
    /// Open objects that have no entry above.
    pub others: usize,
}

impl State {
    pub(super) fn new(regions: MemoryRegions, workers: Visitor) -> State {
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
            members: HashMap::new(),
            named: HashSet::new(),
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

    /// Lets every worker count on a counter that none of its endpoints is bound to.
    pub(super) fn name(&mut self, cntr: CntrId) {
        if self.named.insert(cntr) {
            let outputs = &self.objects.outputs;
            self.workers
                .each(|worker| worker.outputs.learn(OutputId::Cntr(cntr), outputs));
        }
    }

    /// Runs `act` on each worker that knows a queue or a counter.
    pub(super) fn each_user(&mut self, output: OutputId, mut act: impl FnMut(&mut Worker)) {
        match output {
            OutputId::Cntr(cntr) if self.named.contains(&cntr) => self.workers.each(act),
            _ => {
                for (id, _) in self.members[&output].all().iter() {
                    _ = self.workers.with(*id, &mut act);
                }
            }
        }
    }

    /// Removes the triggered operations that `wanted` picks. Those that waited behind them may start.
    pub(super) fn take_triggers(&mut self, wanted: impl Fn(&Trigger) -> bool) -> Vec<Trigger> {
        let stalled = self.triggers.stalled_on();
        for worker in stalled.filter_map(|id| self.endpoints[id].worker()) {
            _ = self
                .workers
                .enter(worker, |running| running.has_stalled_trigger = false);
            self.workers.mail.has_news = true;
        }
        self.triggers.take(wanted)
    }

    /// Gives an endpoint the routes of its bindings, on each of `workers`. Any others that it has must know them.
    pub(super) fn attach(&mut self, id: EndpointId, workers: &[WorkerId]) -> Result<Routes> {
        let routes = self.endpoints.plan_routes(id)?;
        for &worker in workers {
            let shared = self.workers.directory.get(worker).ok_or_else(not_running)?;
            self.endpoints
                .attach(id, worker, routes, &mut self.workers, &self.objects)?;
            for output in routes.outputs() {
                self.members[&output].add(worker, &shared);
            }
        }
        self.endpoints.enable(id, routes);
        self.workers.mail.has_news = true;
        Ok(routes)
    }

    pub fn bind(&mut self, id: EndpointId, binding: Binding) -> Result {
        let is_late = matches!(binding, Binding::Cntr(..)) && self.endpoints.is_enabled(id);
        self.endpoints
            .bind(id, binding, &mut self.workers, &mut self.objects)?;
        if is_late {
            let workers = self.endpoints[id].workers().to_vec();
            // A bias that rested on its having one queue and no counter must end.
            if self.workers.caller == Caller::Other {
                for worker in workers
                    .iter()
                    .filter_map(|id| self.workers.directory.get(*id))
                {
                    worker.lock.unbias();
                }
            }
            self.attach(id, &workers)?;
        }
        Ok(())
    }

    pub fn leave_group(&mut self, id: EndpointId, group: fi_addr_t) {
        if let Some(worker) = self.endpoints[id].worker() {
            _ = self
                .workers
                .enter(worker, |running| running.groups.leave(group));
        }
        self.endpoints[id].drop_dependant();
    }

    pub fn close_output(&mut self, output: OutputId) -> Result {
        self.objects.outputs.check_unbound(output)?;
        let mut named = None;
        if let OutputId::Cntr(cntr) = output {
            self.take_triggers(|trigger| trigger.action.counter() == Some(cntr));
            self.triggers.flush(Some(cntr), &self.objects.outputs);
            self.endpoints.stop_counting(cntr);
            named = self.named.get(&cntr).copied();
        }
        self.each_user(output, |worker| {
            worker.outputs.forget(output);
            // Deferred work that has begun must not count on whatever gets the key next.
            if named.is_some() {
                worker.engine.change_contexts(|op: &mut OpContext| {
                    let route = CompletionRoute::of(*op);
                    if route.cntr() == named {
                        *op = route.counted_by(None).op(Context(op.context));
                    }
                });
            }
        });
        self.named.retain(|cntr| Some(*cntr) != named);
        self.members.remove(&output);
        Ok(self.objects.outputs.close(output))
    }

    pub fn close_av(&mut self, id: AvId) -> Result {
        require!(
            !self.objects.avs[id].lock().is_bound(),
            EBUSY,
            "the address vector is still in use by an endpoint or a set"
        );
        self.objects.avs.remove(id);
        Ok(())
    }

    /// The index is given out again only once no worker remembers its peer.
    pub fn remove_address(&mut self, id: AvId, address: fi_addr_t) -> Result {
        let av = &self.objects.avs[id];
        av.lock()
            .remove(address)
            .ok_or_else(|| Av::lacks(address))?;
        self.workers.each(|worker| worker.release(av, address));
        Ok(av.lock().recycle(address))
    }

    pub fn set_user_id(&mut self, id: AvId, address: fi_addr_t, user_id: fi_addr_t) -> Result {
        let av = &self.objects.avs[id];
        av.lock()
            .look_up(address)
            .ok_or_else(|| Av::lacks(address))?;
        av.lock().set_user_id(address as u32, user_id);
        Ok(self
            .workers
            .each(|worker| worker.rename(av, address as u32, user_id)))
    }

    /// Has each worker forget what it knows of a region, which ends access by rkey.
    fn revoke(&mut self, key: MrKey) {
        self.workers.each(|worker| _ = worker.engine.revoke(key.0));
    }

    /// The next transfer pins the pages that are there now. Drop the result with no lock held.
    pub fn refresh_region(&mut self, key: MrKey) -> impl Sized + use<> {
        let pinned = self.objects.regions.published().refresh(key.0);
        self.revoke(key);
        pinned
    }

    pub fn bind_region(&mut self, key: MrKey, cntr: CntrId) -> Result {
        self.name(cntr);
        self.objects.regions.bind_counter(key, cntr)?;
        self.objects.outputs.bind(OutputId::Cntr(cntr));
        Ok(self.revoke(key))
    }

    /// Drop the result with no lock held: it may unpin the memory.
    pub fn close_region(&mut self, key: MrKey) -> impl Sized + use<> {
        if let Some(cntr) = self.objects.regions.counter(key) {
            self.objects.outputs.unbind(OutputId::Cntr(cntr));
        }
        let used = self.objects.regions.published().remove(key.0);
        if used.is_some() {
            self.revoke(key);
        }
        used
    }
}
