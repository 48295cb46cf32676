//! An engine with its links, and the map from the application's addresses to its peers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libfabric_sys::*;
use weft_rdm::hello::JobKey;
use weft_rdm::{Config, Engine, Name, PeerId, Time};

use super::links::AllLinks;
use super::process::Process;
use super::reports::Trace;
use super::{Domain, Failure, Role, Shortcut, State, Table};
use crate::error::Result;

/// What an endpoint asks of its node.
#[derive(Clone)]
pub struct NodeSpec {
    pub source: Option<Name>,
    pub key: Option<Vec<u8>>,
    pub traffic_class: Option<u8>,
    pub shared_memory: bool,
}

pub struct Node {
    pub engine: Engine<AllLinks>,
    pub shortcut: Shortcut,
    /// The address vector, once the endpoint is enabled.
    pub table: usize,
    /// The peer of each address that has been used, or `ANY`.
    peers: Vec<PeerId>,
    /// The context that reports what peers do to each receive queue.
    pub receivers: Vec<Option<usize>>,
    /// The shared receive context that takes its messages.
    pub shared_rx: Option<usize>,
    pub trace: Option<Trace>,
    /// The application has polled it since the service thread last looked, which it does without the lock.
    pub polled: Arc<AtomicBool>,
    /// The service thread drives it.
    pub parked: bool,
    /// Its links will wake the service thread.
    pub armed: bool,
    /// It may have control events.
    pub signalled: bool,
    pub process: &'static Process,
}

impl Node {
    #[inline(always)]
    pub fn note_poll(&self) {
        self.polled.store(true, Relaxed);
    }

    /// The peer of an address that has been used before.
    #[inline(always)]
    pub fn known_peer(&self, address: fi_addr_t) -> Option<PeerId> {
        self.peers
            .get(address as usize)
            .copied()
            .filter(|peer| *peer != PeerId::ANY)
    }

    /// The peer and receive context of an address.
    #[inline(always)]
    pub fn peer(
        &mut self,
        address: fi_addr_t,
        tables: &mut slab::Slab<Table>,
    ) -> Result<(PeerId, u8)> {
        match (self.known_peer(address), tables.get_mut(self.table)) {
            (Some(peer), _) => Ok((peer, 0)),
            (None, Some(table)) => self.look_up(address, table),
            (None, None) => Err(fault!(FI_ENOAV, "bind an address vector first")),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, address: fi_addr_t, table: &mut Table) -> Result<(PeerId, u8)> {
        let index = address & u64::MAX >> table.context_bits;
        let context = address.checked_shr(64 - table.context_bits).unwrap_or(0);
        let name = table
            .get(index)
            .filter(|_| context < crate::info::MAX_CONTEXTS as u64);
        let name = name.ok_or_else(|| {
            fault!(
                libc::EINVAL,
                "the address {address:#x} is not in the address vector"
            )
        })?;
        self.peers
            .resize(self.peers.len().max(index as usize + 1), PeerId::ANY);
        let peer = &mut self.peers[index as usize];
        if *peer == PeerId::ANY {
            *peer = self.engine.hold(name, index as u32);
        }
        Ok((*peer, context as u8))
    }

    /// The address has left the address vector.
    pub fn release(&mut self, index: u64) {
        if let Some(peer) = self.known_peer(index) {
            self.peers[index as usize] = PeerId::ANY;
            self.engine.release(peer, index as u32);
        }
    }

    /// Holds the peers that have only ever sent to us, if they are in the address vector. The engine keeps asking
    /// after the others, to free their records when they are gone.
    pub(super) fn hold_senders(&mut self, tables: &mut slab::Slab<Table>, now: Time) {
        let Some(table) = tables.get_mut(self.table) else {
            return;
        };
        for name in self.engine.unheld(now) {
            if let Some(index) = table.find(&name) {
                _ = self.look_up(index.into(), table);
            }
        }
    }
}

impl Domain {
    /// Opens an endpoint's links. It answers peers from now on.
    pub fn add_node(self: &Arc<Self>, state: &mut State, spec: &NodeSpec) -> Result<usize> {
        // Its endpoint still has the failed node's index, which a new node would get.
        require!(
            state
                .contexts
                .iter()
                .all(|(_, context)| context.role != Role::Failed),
            FI_EOPBADSTATE,
            "close the failed endpoint first"
        );
        let settings = &self.traits.settings;
        let (process, index) = (Process::get(settings)?, state.nodes.vacant_key());
        let (links, name) = AllLinks::open(&self.traits, process, spec)?;
        links.register(&self.signals.poller, index as u64)?;
        let config = Config {
            key: JobKey::new(
                spec.key
                    .as_ref()
                    .or(self.traits.key.as_ref())
                    .unwrap_or(&settings.job_key),
            ),
            policy: settings.policy,
            timeout: settings.timeout,
            takes_others_slots: !settings.busy_endpoints,
            regions: state.regions.clone(),
            atomics: process.atomics.clone(),
            ..Config::new(name, process.budget.clone())
        };
        let trace = settings
            .trace
            .as_ref()
            .map(|folder| Trace::create(folder, process.id, &config))
            .transpose()?;
        super::reports::prepare(settings)?;
        self.start()?;
        let signals = self.signals.clone();
        let engine = Engine::new(config, links, Box::new(move || signals.wake_for_budget()));
        let (peers, receivers) = Default::default();
        let node = Node {
            engine,
            shortcut: Shortcut::default(),
            table: usize::MAX,
            peers,
            receivers,
            shared_rx: None,
            trace,
            polled: Arc::default(),
            parked: true,
            armed: false,
            signalled: true,
            process,
        };
        state.kick();
        Ok(state.nodes.insert(Box::new(node)))
    }
}

impl State {
    /// A node whose engine is about to run. A panic from now on is its fault.
    #[inline(always)]
    pub fn enter_node(&mut self, index: usize) -> &mut Node {
        self.current = index;
        &mut self.nodes[index]
    }

    /// The indexes of the nodes that `wanted` picks.
    pub fn nodes_where(&self, wanted: impl Fn(&Node) -> bool) -> Vec<usize> {
        self.nodes
            .iter()
            .filter(|(_, node)| wanted(node))
            .map(|(index, _)| index)
            .collect()
    }

    /// Destroys a node and its connections. If it has `failed`, its queues and counters say so.
    pub fn remove_node(&mut self, index: usize, failed: bool) {
        for (_, context) in self
            .contexts
            .iter_mut()
            .filter(|(_, context)| context.node == Some(index))
        {
            (context.node, context.enabled_caps, context.role) =
                (None, 0, if failed { Role::Failed } else { context.role });
        }
        let unlink =
            |nodes: &mut Vec<usize>| nodes.extract_if(.., |node| *node == index).count() > 0;
        self.cqs.retain(|_, cq| {
            if unlink(&mut cq.nodes) && failed {
                cq.push_failure(
                    Default::default(),
                    Failure {
                        code: FI_EOTHER,
                        ..Failure::default()
                    },
                );
            }
            !cq.closed || !cq.nodes.is_empty()
        });
        self.cntrs.retain(|_, cntr| {
            cntr.errors += u64::from(unlink(&mut cntr.nodes) && failed);
            !cntr.closed || !cntr.nodes.is_empty()
        });
        self.wake_sleepers();
        self.nodes.remove(index);
        // Only now has the NIC stopped writing their buffers.
        self.collectives.forget(index);
    }
}
