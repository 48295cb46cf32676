//! A domain's endpoints: opening, binding, enabling and removing them.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use slab::Slab;

use super::bindings::{Binding, Bindings, side_of};
use super::rdm::Role;
use super::record::Record;
use crate::error::Result;
use crate::objects::{AvId, EndpointId, Eq, Objects, RouteFlags, Routes, Side, WorkerId};
use crate::worker::Workers;

#[derive(Default)]
pub struct Endpoints(Slab<Record>);

impl Index<EndpointId> for Endpoints {
    type Output = Record;

    fn index(&self, id: EndpointId) -> &Record {
        &self.0[id.0]
    }
}

impl IndexMut<EndpointId> for Endpoints {
    fn index_mut(&mut self, id: EndpointId) -> &mut Record {
        &mut self.0[id.0]
    }
}

impl Endpoints {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_scalable(&self) -> bool {
        self.iter()
            .any(|(_, record)| matches!(record.endpoint.role, Role::Scalable(_)))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (EndpointId, &Record)> {
        self.0.iter().map(|(id, record)| (EndpointId(id), record))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Record> {
        self.0.iter_mut().map(|(_, record)| record)
    }

    pub fn open(&mut self, record: Record) -> EndpointId {
        EndpointId(self.0.insert(record))
    }

    pub fn open_context(
        &mut self,
        parent: EndpointId,
        side: Side,
        number: usize,
    ) -> Result<EndpointId> {
        let (whole, role) = (&self[parent], Role::Context(parent, side));
        let Role::Scalable(limits) = whole.endpoint.role else {
            return Err(fault!(ENOSYS, "only a scalable endpoint has contexts"));
        };
        let limit = limits[side as usize];
        require!(
            number < limit,
            EINVAL,
            "the endpoint has {limit} such contexts"
        );
        let is_it = |(_, other): (_, &Record)| {
            other.endpoint.role == role && other.endpoint.number == number as u8
        };
        require!(
            !self.iter().any(is_it),
            EBUSY,
            "that context is already open"
        );
        let mut context = Record::new(role, whole.endpoint.caps, whole.spec.clone());
        context.endpoint.number = number as u8;
        context
            .endpoint
            .min_multi_recv
            .store(whole.endpoint.min_multi_recv.load(Relaxed), Relaxed);
        context.bindings.eq = whole.bindings.eq.clone();
        self[parent].add_dependant();
        Ok(self.open(context))
    }

    /// The endpoint that has the worker and the address vector.
    fn owner(&self, id: EndpointId) -> EndpointId {
        match self[id].endpoint.role {
            Role::Context(parent, _) => parent,
            _ => id,
        }
    }

    pub fn eq(&self, id: EndpointId) -> Option<Arc<Eq>> {
        self[id].bindings.eq.clone()
    }

    pub fn av(&self, id: EndpointId) -> Result<AvId> {
        let av = self[self.owner(id)].bindings.av;
        av.ok_or_else(|| fault!(FI_ENOAV, "bind an address vector first"))
    }

    /// If it is enabled and takes a counter, `attach` must follow.
    pub fn bind(
        &mut self,
        id: EndpointId,
        binding: Binding,
        workers: &mut impl Workers,
        objects: &mut Objects,
    ) -> Result {
        // A scalable endpoint's contexts may be enabled before it has its address vector.
        let is_late =
            self[id].endpoint.is_enabled && !matches!(self[id].endpoint.role, Role::Scalable(_));
        require!(
            !is_late || matches!(binding, Binding::Cntr(..)),
            FI_EOPBADSTATE,
            "bind all but counters before fi_enable"
        );
        if let Binding::SharedRx(shared) = binding {
            if self[shared].endpoint.role != Role::SharedReceive {
                return Err(Binding::impossible());
            }
            require!(
                self[id].endpoint.role == Role::Plain && self[id].bindings.shared_rx.is_none(),
                EINVAL,
                "only a plain endpoint takes one shared receive context"
            );
            self[shared].add_dependant();
        }
        let this = &mut self[id];
        this.bindings.add(binding, objects)?;
        if let (Role::Scalable(_), Some(av)) = (this.endpoint.role, this.bindings.av) {
            for worker in &this.workers {
                workers.with(*worker, |worker| worker.bind_av(&objects.avs[av]))?;
            }
        }
        Ok(())
    }

    /// The endpoint whose address and worker this one has.
    pub fn addressee(&self, id: EndpointId) -> Result<EndpointId> {
        require!(
            self[id].endpoint.role != Role::SharedReceive,
            FI_EOPBADSTATE,
            "the object has no address"
        );
        Ok(self.owner(id))
    }

    pub fn set_workers(&mut self, id: EndpointId, workers: Vec<WorkerId>) {
        self[id].workers = workers;
    }

    /// The workers of the endpoint whose address it has. That of a context is at its number, modulo their count.
    pub fn shards(&self, id: EndpointId) -> &[WorkerId] {
        &self[self.owner(id)].workers
    }

    /// The workers that it starts with, once those of its address are open.
    pub fn first_workers(&self, id: EndpointId) -> Vec<WorkerId> {
        let (this, shards) = (&self[id].endpoint, self.shards(id));
        match this.role {
            Role::Context(..) => vec![shards[usize::from(this.number) % shards.len()]],
            _ => shards.into(),
        }
    }

    pub fn is_enabled(&self, id: EndpointId) -> bool {
        self[id].endpoint.is_enabled
    }

    pub fn needs_enabling(&self, id: EndpointId) -> bool {
        !self.is_enabled(id) && self[id].endpoint.role != Role::SharedReceive
    }

    /// The routes that its bindings give it, if they are enough to enable it.
    pub fn plan_routes(&self, id: EndpointId) -> Result<Routes> {
        let (this, unbound) = (&self[id].endpoint, Bindings::default());
        let own = &self[id].bindings;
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
        Ok(Routes::new(|flags| {
            let mut route = own.route(shared, this.caps, flags);
            if let Role::Context(..) = this.role {
                route = route.owned_by(side_of(flags), this.number);
            }
            if this.is_capable(flags) && (route.has_output() || flags & FI_RECV == 0) {
                route = route.with(RouteFlags::PERMITTED);
            }
            route
        }))
    }

    /// Tells one of its workers where its completions go.
    pub fn attach(
        &mut self,
        id: EndpointId,
        worker: WorkerId,
        routes: Routes,
        workers: &mut impl Workers,
        objects: &Objects,
    ) -> Result {
        let (av, this) = (self[self.owner(id)].bindings.av, &mut self[id]);
        workers.with(worker, |worker| {
            if let Some(av) = av {
                worker.bind_av(&objects.avs[av]);
            }
            for side in [Side::Transmit, Side::Receive] {
                if this.endpoint.has_side(side) {
                    worker.set_context(side, this.endpoint.number, Some(routes));
                }
            }
            worker.engine.count_remote(this.bindings.counted());
            for output in routes.outputs() {
                worker.outputs.attach(output, &objects.outputs);
            }
            worker.shares_receives |= this.bindings.shared_rx.is_some();
            worker.review_pace();
        })?;
        if !this.workers.contains(&worker) {
            this.workers.push(worker);
        }
        Ok(())
    }

    /// Each of its workers must be attached with these routes.
    pub fn enable(&mut self, id: EndpointId, routes: Routes) {
        self[id].endpoint.is_enabled = true;
        self[id].endpoint.routes.set(routes);
    }

    /// Fails unless it may be closed. Returns the workers that must close with it.
    pub fn check_unused(&self, id: EndpointId) -> Result<Vec<WorkerId>> {
        require!(
            self[id].dependants == 0,
            EBUSY,
            "the endpoint still has contexts, aliases, groups or endpoints that use it"
        );
        let own = self[id].workers.iter().filter(|_| self.owner(id) == id);
        Ok(own.copied().collect())
    }

    /// Removes an endpoint whose workers, if it has its own, go with it.
    pub fn remove(&mut self, id: EndpointId, objects: &mut Objects) {
        let parent = Some(self.owner(id)).filter(|owner| *owner != id);
        let endpoint = self.0.remove(id.0);
        for other in parent.into_iter().chain(endpoint.bindings.shared_rx) {
            self[other].drop_dependant();
        }
        endpoint.bindings.release(objects);
    }
}
