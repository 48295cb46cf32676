//! A domain's endpoints: opening, binding, enabling and removing them.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use slab::Slab;

use super::bindings::{Binding, Bindings, side_of};
use super::rdm::{Endpoint, Role};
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

    pub fn check_bindable(&self, id: EndpointId) -> Result {
        // A scalable endpoint's contexts may be enabled before it has its address vector.
        let Endpoint {
            is_enabled, role, ..
        } = self[id].endpoint;
        let is_late = is_enabled && !matches!(role, Role::Scalable(_));
        require!(!is_late, FI_EOPBADSTATE, "bind before fi_enable");
        Ok(())
    }

    pub fn bind(
        &mut self,
        id: EndpointId,
        binding: Binding,
        workers: &mut impl Workers,
        objects: &mut Objects,
    ) -> Result {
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
        if let (Role::Scalable(_), Some(worker), Some(av)) =
            (this.endpoint.role, this.worker, this.bindings.av)
        {
            workers.with(worker, |worker| worker.bind_av(&objects.avs[av]))?;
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

    pub fn set_worker(&mut self, id: EndpointId, worker: WorkerId) {
        self[id].worker = Some(worker);
    }

    /// The routes that it would have if it were enabled now, or `None` if it needs no enabling.
    pub fn plan_routes(&self, id: EndpointId) -> Result<Option<Routes>> {
        let (this, unbound) = (&self[id].endpoint, Bindings::default());
        if this.is_enabled || this.role == Role::SharedReceive {
            return Ok(None);
        }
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
            if this.bindings.counts_remote() {
                worker.engine.count_remote();
            }
            for output in routes.outputs() {
                worker.outputs.attach(output, &objects.outputs);
            }
            worker.shares_receives |= this.bindings.shared_rx.is_some();
            worker.review_pace();
        })?;
        this.worker = Some(worker);
        this.endpoint.is_enabled = true;
        this.endpoint.routes = routes;
        Ok(())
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

    /// Removes an endpoint whose worker, if it has one of its own, goes with it.
    pub fn remove(&mut self, id: EndpointId, objects: &mut Objects) {
        let parent = Some(self.owner(id)).filter(|owner| *owner != id);
        let endpoint = self.0.remove(id.0);
        for other in parent.into_iter().chain(endpoint.bindings.shared_rx) {
            self[other].drop_dependant();
        }
        endpoint.bindings.release(objects);
    }
}
