//! What a domain owns, with no C in it: endpoints' engines, queues, counters, addresses and the service thread.

mod links;
mod lock;
mod node;
mod ops;
mod outputs;
mod process;
mod quick;
mod reports;
mod service;
mod table;
#[cfg(test)]
mod tests;
mod verdicts;
mod waiting;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use hashbrown::HashMap;
use libfabric_sys::*;
use parking_lot::Mutex;
use slab::Slab;
use weft_rdm::{Regions, Time};
use weft_settings::Settings;

pub use self::node::{Node, NodeSpec};
pub use self::ops::{Class, Context, Incoming, Outgoing, Role};
pub use self::outputs::{Cntr, Cq, Failure, Label, Trigger, Triggered, Waker};
pub use self::process::finish_all;
pub use self::quick::Shortcut;
pub use self::table::Table;
pub use self::waiting::{Waited, deadline_in};
use crate::address::Format;
use crate::error::{Errno, Result};
use crate::fabric::Fabric;

/// Provider keys count up from here and are never reused. Programs that register in the same order on every
/// rank rely on getting the same keys.
const FIRST_KEY: u64 = 0x7765_6674 << 32;

const NO_NODE: usize = usize::MAX;

/// What is fixed when a domain is opened.
pub struct Traits {
    pub fabric: Arc<Fabric>,
    pub settings: Settings,
    pub format: Format,
    pub virtual_addresses: bool,
    pub provider_keys: bool,
    /// The application never makes two calls on the domain at once.
    pub serialised: bool,
    pub tclass: u32,
    pub key: Option<Vec<u8>>,
}

pub struct Domain {
    pub traits: Traits,
    generation: u32,
    /// The one lock. Every call takes it, and the service thread does when it has work. Inside it only the
    /// process-wide budget, registration cache and buffer pool are locked, and those never call back.
    state: lock::Lock<State>,
    signals: Arc<service::Signals>,
    thread: Mutex<Option<std::thread::JoinHandle<()>>>,
}

pub struct State {
    /// The engines. An endpoint has one once it has a name; a scalable endpoint's contexts share it.
    pub nodes: Slab<Box<Node>>,
    pub contexts: Slab<Context>,
    pub tables: Slab<Table>,
    pub cqs: Slab<Cq>,
    pub cntrs: Slab<Cntr>,
    pub regions: Regions,
    /// The keys of the open regions, each with the counter that is bound to it.
    pub region_counters: HashMap<u64, Option<usize>>,
    pub next_key: u64,
    pub collectives: crate::collective::Active,
    pub groups: crate::collective::Groups,
    pub eq: Option<Arc<crate::eq::Queue>>,
    /// Open objects that have no entry above.
    pub others: usize,
    /// Triggered operations whose counters have reached their thresholds.
    fired: std::collections::VecDeque<Trigger>,
    /// There is more to do than hand out completions: see `State::follow_up`.
    unfinished: bool,
    /// `follow_up` is running.
    following: bool,
    /// The node whose engine ran last in this call, which is the one to blame for a panic.
    pub current: usize,
    /// Polls in a row that found nothing.
    idle_polls: u32,
    /// When the service thread next wakes by itself.
    wake_at: Time,
    /// Threads that are blocked until something completes.
    sleepers: usize,
    signals: Arc<service::Signals>,
}

impl Domain {
    pub fn new(traits: Traits) -> Result<Arc<Domain>> {
        let signals = Arc::new(service::Signals::new()?);
        let state = State {
            nodes: Slab::new(),
            contexts: Slab::new(),
            tables: Slab::new(),
            cqs: Slab::new(),
            cntrs: Slab::new(),
            regions: Regions::default(),
            region_counters: HashMap::new(),
            next_key: FIRST_KEY,
            collectives: Default::default(),
            groups: Default::default(),
            eq: None,
            others: 0,
            fired: Default::default(),
            unfinished: false,
            following: false,
            current: NO_NODE,
            idle_polls: 0,
            wake_at: 0,
            sleepers: 0,
            signals: signals.clone(),
        };
        let (state, generation) = (
            lock::Lock::new(state, traits.serialised),
            weft_os::generation(),
        );
        let domain = Arc::new(Domain {
            traits,
            generation,
            state,
            signals,
            thread: Mutex::new(None),
        });
        process::remember(&domain);
        Ok(domain)
    }

    /// Whether this is a forked child's copy, which must not be used.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != weft_os::generation()
    }

    /// Runs one call of the application's under the lock.
    #[inline(always)]
    pub fn with<R>(&self, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        require!(
            !self.is_inherited(),
            FI_EOPBADSTATE,
            "this object belongs to the parent process; open a new domain after fork"
        );
        self.state.enter().begin_call().shielded(act)
    }

    /// As `with`, for the usual cases in `quick`. They name their node before anything that could panic.
    #[inline(always)]
    pub fn attempt<R>(&self, act: impl FnOnce(&mut State) -> Option<R>) -> Option<R> {
        if let Some(mut state) = self.state.slip_in() {
            return state.shielded(act);
        }
        if self.is_inherited() {
            None
        } else {
            self.state.enter().shielded(act)
        }
    }

    /// As `with`, for calls that may come while another thread is in one, whatever the threading model.
    pub fn interrupt<R>(&self, act: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        require!(
            !self.is_inherited(),
            FI_EOPBADSTATE,
            "this object belongs to the parent process"
        );
        self.state
            .intrude(std::time::Duration::from_secs(3600))
            .ok_or(Errno(libc::ETIMEDOUT))?
            .begin_call()
            .shielded(act)
    }
}

impl State {
    #[inline(always)]
    fn begin_call(&mut self) -> &mut State {
        self.current = NO_NODE;
        self
    }

    /// A panic fails the endpoint that caused it, and nothing else. The caller catches it.
    #[inline(always)]
    fn shielded<R>(&mut self, act: impl FnOnce(&mut State) -> R) -> R {
        struct Blame<'a>(&'a mut State);
        impl Drop for Blame<'_> {
            fn drop(&mut self) {
                self.0.fail_current();
            }
        }
        let blame = Blame(self);
        let result = act(blame.0);
        std::mem::forget(blame);
        result
    }

    #[cold]
    fn fail_current(&mut self) {
        self.following = false;
        let index = std::mem::replace(&mut self.current, NO_NODE);
        let victim = if self.nodes.contains(index) {
            "an endpoint"
        } else {
            "a call"
        };
        log::error!("an internal error has stopped {victim}; please report the message above");
        if self.nodes.contains(index) {
            _ = catch_unwind(AssertUnwindSafe(|| self.remove_node(index, true)));
        }
    }

    /// Ends direct access to a region.
    pub fn revoke(&mut self, key: u64) {
        for index in 0..self.nodes.capacity() {
            if self.nodes.contains(index) && self.enter_node(index).engine.revoke(key) {
                self.collect(index);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        let closed_outputs = self.cqs.is_empty() && self.cntrs.is_empty();
        closed_outputs
            && self.contexts.is_empty()
            && self.tables.is_empty()
            && self.region_counters.is_empty()
            && self.others == 0
    }
}
