//! A domain's endpoints: opening, binding, enabling and removing them.

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use libfabric_sys::*;
use slab::Slab;

use super::bindings::{Binding, Bindings, side_of};
use super::rdm::{Endpoint, Role, Stage};
use crate::error::{Result, stale_key};
use crate::objects::{EndpointId, Eq, Objects, Outputs, RouteFlags, Routes, Side, WorkerId};
use crate::worker::{WorkerSpec, Workers};

#[derive(Default)]
pub struct Endpoints(Slab<Box<Endpoint>>);

impl Index<EndpointId> for Endpoints {
    type Output = Endpoint;

    fn index(&self, id: EndpointId) -> &Endpoint {
        &self.0[id.0]
    }
}

impl IndexMut<EndpointId> for Endpoints {
    #[inline(always)]
    fn index_mut(&mut self, id: EndpointId) -> &mut Endpoint {
        self.0.get_mut(id.0).unwrap_or_else(|| stale_key())
    }
}

impl Endpoints {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (EndpointId, &Endpoint)> {
        self.0
            .iter()
            .map(|(id, endpoint)| (EndpointId(id), &**endpoint))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Endpoint> {
        self.0.iter_mut().map(|(_, endpoint)| &mut **endpoint)
    }

    pub fn open(&mut self, endpoint: Endpoint) -> EndpointId {
        EndpointId(self.0.insert(Box::new(endpoint)))
    }

    pub fn open_context(
        &mut self,
        parent: EndpointId,
        side: Side,
        number: usize,
    ) -> Result<EndpointId> {
        let (whole, role) = (&self[parent], Role::Context(parent, side));
        let Role::Scalable(limits) = whole.role else {
            return Err(fault!(ENOSYS, "only a scalable endpoint has contexts"));
        };
        let limit = limits[side as usize];
        require!(
            number < limit,
            EINVAL,
            "the endpoint has {limit} such contexts"
        );
        let is_it = |(_, other): (_, &Endpoint)| other.role == role && other.number == number as u8;
        require!(
            !self.iter().any(is_it),
            EBUSY,
            "that context is already open"
        );
        let mut context = Endpoint::new(role, whole.caps, whole.spec.clone());
        context.number = number as u8;
        context.min_multi_recv = whole.min_multi_recv;
        context.bindings.eq = whole.bindings.eq.clone();
        self[parent].add_dependant();
        Ok(self.open(context))
    }

    /// The endpoint that has the worker and the address vector.
    fn owner(&self, id: EndpointId) -> EndpointId {
        match self[id].role {
            Role::Context(parent, _) => parent,
            _ => id,
        }
    }

    pub fn eq(&self, id: EndpointId) -> Option<Arc<Eq>> {
        self[id].bindings.eq.clone()
    }

    pub fn check_bindable(&self, id: EndpointId) -> Result {
        // A scalable endpoint's contexts may be enabled before it has its address vector.
        let is_late =
            self[id].stage == Stage::Enabled && !matches!(self[id].role, Role::Scalable(_));
        require!(!is_late, FI_EOPBADSTATE, "bind before fi_enable");
        Ok(())
    }

    pub fn bind(
        &mut self,
        id: EndpointId,
        binding: Binding,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Result {
        if let Binding::SharedRx(shared) = binding {
            if self[shared].role != Role::SharedReceive {
                return Err(Binding::impossible());
            }
            require!(
                self[id].role == Role::Plain && self[id].bindings.shared_rx.is_none(),
                EINVAL,
                "only a plain endpoint takes one shared receive context"
            );
            self[shared].add_dependant();
        }
        let endpoint = &mut self[id];
        endpoint.bindings.add(binding, objects)?;
        if let (Role::Scalable(_), Some(worker), Some(av)) =
            (endpoint.role, endpoint.worker(), endpoint.bindings.av)
        {
            workers.enter(worker).bind_av(av);
        }
        Ok(())
    }

    /// The endpoint's worker, which `open` makes on first use.
    pub fn worker(
        &mut self,
        id: EndpointId,
        open: impl FnOnce(&WorkerSpec) -> Result<WorkerId>,
    ) -> Result<WorkerId> {
        let owner = self.owner(id);
        let owner = &mut self[owner];
        require!(
            owner.role != Role::SharedReceive && owner.stage != Stage::Failed,
            FI_EOPBADSTATE,
            "the object has no address, or has failed"
        );
        if let Some(worker) = owner.worker() {
            return Ok(worker);
        }
        let worker = open(&owner.spec)?;
        owner.stage = Stage::Named;
        owner.worker = worker;
        Ok(worker)
    }

    /// The routes that it would have if it were enabled now, or `None` if it needs no enabling.
    pub fn plan_routes(&self, id: EndpointId) -> Result<Option<Routes>> {
        let (this, unbound) = (&self[id], Bindings::default());
        if this.stage == Stage::Enabled || this.role == Role::SharedReceive {
            return Ok(None);
        }
        let own = &this.bindings;
        let shared = own.shared_rx.map_or(&unbound, |id| &self[id].bindings);
        require!(
            own.av.is_some() || this.role != Role::Plain,
            FI_ENOAV,
            "bind an address vector before fi_enable"
        );
        let starts = this.caps & (FI_SEND | FI_RECV | FI_READ | FI_WRITE) != 0
            && !matches!(this.role, Role::Scalable(_));
        require!(
            !starts || own.has_output() || shared.has_output(),
            FI_ENOCQ,
            "bind a completion queue or a counter before fi_enable"
        );
        Ok(Some(Routes::new(|flags| {
            let mut route = own.route(shared, this.caps, flags);
            if let Role::Context(..) = this.role {
                route = route.owned_by(side_of(flags), this.number);
            }
            if this.is_capable(flags) && (route.has_output() || flags & FI_RECV == 0) {
                route = route.with(RouteFlags::PERMITTED);
            }
            route
        })))
    }

    pub fn enable(
        &mut self,
        id: EndpointId,
        worker_id: WorkerId,
        routes: Routes,
        workers: &mut Workers,
        outputs: &mut Outputs,
    ) {
        let worker = workers.enter(worker_id);
        if let Some(av) = self[self.owner(id)].bindings.av {
            worker.bind_av(av);
        }
        let this = &mut self[id];
        this.stage = Stage::Enabled;
        this.worker = worker_id;
        this.routes = routes;
        for side in [Side::Transmit, Side::Receive] {
            if this.has_side(side) {
                worker.set_context(side, this.number, Some(routes));
            }
        }
        if this.bindings.counts_remote() {
            worker.engine.count_remote();
        }
        for output in routes.outputs() {
            outputs.attach(output, worker_id);
        }
        if this.bindings.shared_rx.is_some() {
            worker.shares_receives = true;
            workers.note_arrivals();
        }
    }

    /// Fails unless it may be closed. Returns the worker that must close with it.
    pub fn check_unused(&self, id: EndpointId) -> Result<Option<WorkerId>> {
        require!(
            self[id].dependants == 0,
            EBUSY,
            "the endpoint still has contexts, aliases, groups or endpoints that use it"
        );
        Ok(self[id].worker().filter(|_| self.owner(id) == id))
    }

    /// The worker's engine has panicked.
    pub fn fail(&mut self, worker: WorkerId) {
        for endpoint in self.iter_mut() {
            if endpoint.worker() == Some(worker) {
                endpoint.stage = Stage::Failed;
                endpoint.routes = Routes::default();
            }
        }
    }

    /// Removes an endpoint whose worker, if it has one of its own, is gone.
    pub fn remove(&mut self, id: EndpointId, objects: &mut Objects) {
        let parent = Some(self.owner(id)).filter(|owner| *owner != id);
        let endpoint = self.0.remove(id.0);
        for other in parent.into_iter().chain(endpoint.bindings.shared_rx) {
            self[other].drop_dependant();
        }
        endpoint.bindings.release(objects);
    }
}
