//! An object's key with its domain.

use std::sync::Arc;

use super::instance::Domain;
use super::state::State;
use crate::error::Result;
use crate::objects::{AvId, SharedAv};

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

impl Handle<AvId> {
    /// The address vector, which has a lock of its own.
    pub fn av(&self) -> Result<SharedAv> {
        self.with(|state, id| Ok(state.objects.avs[id].clone()))
    }
}
