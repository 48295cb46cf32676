//! An object's key with its domain, and the calls that make progress through one.

use std::sync::Arc;

use weft_rdm::FollowUp;
use weft_transport::Name;

use super::instance::Domain;
use super::state::State;
use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::lock::Guard;
use crate::objects::{Cntr, CntrId, CqId, EndpointId, EntryArray, Objects, OutputId};
use crate::worker::Workers;

#[derive(Clone)]
pub struct Handle<K> {
    pub domain: Arc<Domain>,
    pub key: K,
}

impl<K: PartialEq> PartialEq for Handle<K> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.domain, &other.domain) && self.key == other.key
    }
}

impl<K: Copy> Handle<K> {
    /// The handle of the object that `add` makes.
    pub fn new(domain: &Arc<Domain>, add: impl FnOnce(&mut State) -> Result<K>) -> Result<Self> {
        let (key, domain) = (domain.with(add)?, domain.clone());
        Ok(Handle { domain, key })
    }

    pub fn with<R>(&self, act: impl FnOnce(&mut State, K) -> Result<R>) -> Result<R> {
        self.domain.with(|state| act(state, self.key))
    }

    pub fn map<L>(&self, convert: impl FnOnce(K) -> L) -> Handle<L> {
        let (domain, key) = (self.domain.clone(), convert(self.key));
        Handle { domain, key }
    }

    /// The key, for use with an object of `domain`.
    pub fn key_in(&self, domain: &Arc<Domain>) -> Result<K> {
        require!(
            Arc::ptr_eq(&self.domain, domain),
            FI_EDOMAIN,
            "the two objects belong to different domains"
        );
        Ok(self.key)
    }
}

impl Handle<EndpointId> {
    /// Posts an operation under the lock.
    #[inline(always)]
    pub fn post(
        &self,
        post: impl FnOnce(&mut Endpoint, &mut Workers, &mut Objects) -> Result<FollowUp>,
    ) -> Result {
        self.domain.lock()?.shielded(
            #[inline(always)]
            |state| {
                let outcome = post(
                    &mut state.endpoints[self.key],
                    &mut state.workers,
                    &mut state.objects,
                );
                match outcome {
                    Ok(FollowUp::None) => Ok(()),
                    _ => state.follow_up_with(outcome.map(drop)),
                }
            },
        )
    }

    pub fn name(&self) -> Result<Name> {
        self.with(|state, id| {
            let worker = self.domain.worker_of(state, id)?;
            Ok(*state.workers.enter(worker).engine.name())
        })
    }

    pub fn enable(&self) -> Result {
        self.with(|state, id| {
            if let Some(routes) = state.endpoints.plan_routes(id)? {
                let worker = self.domain.worker_of(state, id)?;
                let (workers, outputs) = (&mut state.workers, &mut state.objects.outputs);
                state.endpoints.enable(id, worker, routes, workers, outputs);
            }
            Ok(())
        })
    }
}

/// Leaves the lock, and offers the core to other ranks.
#[cold]
fn yield_with<R>(state: Guard<State>, outcome: R) -> R {
    drop(state);
    std::thread::yield_now();
    outcome
}

impl Handle<CqId> {
    #[inline(always)]
    pub fn read(&self, array: impl EntryArray) -> Result<usize> {
        let mut state = self.domain.lock()?;
        let outcome = state.shielded(
            #[inline(always)]
            |state| state.read_cq(self.key, array),
        );
        match outcome {
            Err(error) if state.workers.should_yield() => Err(yield_with(state, error)),
            _ => outcome,
        }
    }
}

impl Handle<CntrId> {
    pub fn read(&self, value: impl FnOnce(&mut Cntr) -> u64) -> Result<u64> {
        let mut state = self.domain.lock()?;
        state.shielded(|state| state.call(|state| state.poll(OutputId::Cntr(self.key))));
        let value = value(state.objects.outputs.cntr(self.key));
        Ok(if state.workers.should_yield() {
            yield_with(state, value)
        } else {
            value
        })
    }
}
