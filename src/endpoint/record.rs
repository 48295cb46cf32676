//! What a domain knows of an endpoint, from its opening to its close.

use std::collections::VecDeque;

use libfabric_sys::{FI_COLLECTIVE, FI_FENCE, FI_TRIGGER};
use weft_transport::MAX_SHARDS;

use super::bindings::Bindings;
use super::op::RxOp;
use super::rdm::{Endpoint, Role};
use crate::error::Result;
use crate::objects::WorkerId;
use crate::objects::address::Format;
use crate::worker::WorkerSpec;

/// Of anything that C sees as a `fid_ep`.
pub struct Record {
    pub endpoint: Endpoint,
    /// From `fi_getname` or `fi_enable` on. A scalable endpoint has its shards here. A context has its own shard, and
    /// then any other that it has transmitted through.
    pub(super) workers: Vec<WorkerId>,
    pub(super) bindings: Bindings,
    pub(super) spec: WorkerSpec,
    /// Contexts, aliases, groups and bound endpoints that must be closed first.
    pub(super) dependants: usize,
    /// Of a shared receive context: the receives that wait for any of its endpoints' messages.
    pub(super) waiting: VecDeque<RxOp>,
}

impl Record {
    pub fn new(role: Role, caps: u64, spec: WorkerSpec) -> Record {
        Record {
            endpoint: Endpoint::new(role, caps),
            workers: Vec::new(),
            bindings: Bindings::default(),
            spec,
            dependants: 0,
            waiting: VecDeque::new(),
        }
    }

    pub fn worker(&self) -> Option<WorkerId> {
        self.workers.first().copied()
    }

    pub fn workers(&self) -> &[WorkerId] {
        &self.workers
    }

    /// How many workers it needs of its own. Triggers, collectives and fences need all contexts in one, and so do peers that
    /// know only a socket address.
    pub fn shard_count(&self, format: Format) -> usize {
        let is_server = format.is_socket() || self.spec.source.is_some_and(|name| name.port != 0);
        match self.endpoint.role {
            Role::Scalable([tx, rx])
                if !is_server
                    && self.endpoint.caps & (FI_TRIGGER | FI_COLLECTIVE | FI_FENCE) == 0 =>
            {
                tx.max(rx).min(MAX_SHARDS)
            }
            _ => 1,
        }
    }

    /// The worker, once the endpoint is enabled.
    pub fn active_worker(&self) -> Option<WorkerId> {
        self.worker().filter(|_| self.endpoint.is_enabled)
    }

    pub fn spec(&self) -> &WorkerSpec {
        &self.spec
    }

    /// `how` says what the application is doing, in case it is too late.
    pub fn change_spec(&mut self, how: &str) -> Result<&mut WorkerSpec> {
        require!(
            self.workers.is_empty(),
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
