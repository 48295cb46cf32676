//! What a domain knows of an endpoint, from its opening to its close.

use std::collections::VecDeque;

use super::bindings::Bindings;
use super::op::RxOp;
use super::rdm::{Endpoint, Role};
use crate::error::Result;
use crate::objects::WorkerId;
use crate::worker::WorkerSpec;

/// Of anything that C sees as a `fid_ep`.
pub struct Record {
    pub endpoint: Endpoint,
    /// From `fi_getname` or `fi_enable` on.
    pub(super) worker: Option<WorkerId>,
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
            worker: None,
            bindings: Bindings::default(),
            spec,
            dependants: 0,
            waiting: VecDeque::new(),
        }
    }

    pub fn worker(&self) -> Option<WorkerId> {
        self.worker
    }

    /// The worker, once the endpoint is enabled.
    pub fn active_worker(&self) -> Option<WorkerId> {
        self.worker.filter(|_| self.endpoint.is_enabled)
    }

    pub fn spec(&self) -> &WorkerSpec {
        &self.spec
    }

    /// `how` says what the application is doing, in case it is too late.
    pub fn change_spec(&mut self, how: &str) -> Result<&mut WorkerSpec> {
        require!(
            self.worker.is_none(),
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
