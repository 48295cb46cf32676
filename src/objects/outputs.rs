//! The completion queues and counters of one worker. Entries stay here, under the worker's lock, until they are read,
//! so a queue needs no lock of its own.

use std::sync::Arc;

use libfabric_sys::{FI_EOTHER, fi_addr_t};
use weft_rdm::{Completion, OpContext};

use super::cntr::{Change, Cntr};
use super::cq::{Cq, Entries, Entry, EntryArray, Failure, Survey};
use super::keys::{CntrId, CqId, OutputId, slot};
use super::registry::Registry;
use super::route::CompletionRoute;
use super::wait::Attention;
use crate::error::Errno;

/// Why a worker goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Closed,
    Failed,
}

/// A queue, with this worker's entries in it.
type Queue = (Entries, Arc<Cq>);

/// Both tables are by key.
#[derive(Default)]
pub struct Outputs {
    cqs: Vec<Option<Box<Queue>>>,
    cntrs: Vec<Option<Arc<Cntr>>>,
    /// What is in them, each with whether an endpoint of the worker is bound to it.
    known: Vec<(OutputId, bool)>,
    /// The entries of all the queues.
    unread: usize,
    /// The counters that have reached their thresholds.
    reached: Vec<CntrId>,
    /// What entries show as their source, by index in the address vector. It ends with the last that has a user id.
    sources: Vec<fi_addr_t>,
}

fn place<T>(table: &mut Vec<Option<T>>, at: usize) -> &mut Option<T> {
    table.resize_with(table.len().max(at + 1), || None);
    &mut table[at]
}

impl Outputs {
    /// Lets completions go to a counter that a region or deferred work names.
    pub fn learn(&mut self, id: OutputId, registry: &Registry) {
        match id {
            _ if self.known.iter().any(|(other, _)| *other == id) => return,
            OutputId::Cq(id) => {
                let part = (Entries::default(), registry.cq(id).clone());
                *place(&mut self.cqs, slot(id.0)) = Some(part.into());
            }
            OutputId::Cntr(id) => {
                *place(&mut self.cntrs, slot(id.0)) = Some(registry.cntr(id).clone())
            }
        }
        self.known.push((id, false));
    }

    /// As `learn`, for an endpoint's own.
    pub fn attach(&mut self, id: OutputId, registry: &Registry) {
        self.learn(id, registry);
        for (other, is_bound) in &mut self.known {
            *is_bound |= *other == id;
        }
    }

    /// For one that is being closed.
    pub fn forget(&mut self, id: OutputId) {
        self.known.retain(|(other, _)| *other != id);
        match id {
            OutputId::Cq(id) => {
                let part = place(&mut self.cqs, slot(id.0)).take();
                self.unread -= part.map_or(0, |part| part.0.survey().len);
            }
            OutputId::Cntr(id) => *place(&mut self.cntrs, slot(id.0)) = None,
        }
    }

    /// Leaves the entries to their queues. If the worker has failed, its queues and counters say so.
    pub fn part(&mut self, parting: Parting) {
        for (id, is_bound) in std::mem::take(&mut self.known) {
            let has_failed = is_bound && parting == Parting::Failed;
            match id {
                OutputId::Cq(id) => {
                    if has_failed {
                        self.write_failure(id, Entry::default(), Errno::new(FI_EOTHER).into());
                    }
                    if let Some(part) = self.cqs[slot(id.0)].take() {
                        part.1.adopt(part.0);
                    }
                }
                OutputId::Cntr(id) if has_failed => self.count(id, Change::AddErrors(1)),
                OutputId::Cntr(_) => {}
            }
        }
    }

    #[inline]
    fn cq(&mut self, id: CqId) -> Option<&mut (Entries, Arc<Cq>)> {
        self.cqs.get_mut(slot(id.0))?.as_deref_mut()
    }

    #[inline]
    fn cntr(&self, id: CntrId) -> Option<&Cntr> {
        self.cntrs.get(slot(id.0))?.as_deref()
    }

    #[inline(always)]
    pub fn source(&self, index: u32) -> fi_addr_t {
        self.sources
            .get(index as usize)
            .copied()
            .unwrap_or(index.into())
    }

    pub fn set_source(&mut self, index: u32, source: fi_addr_t) {
        if self.source(index) != source {
            self.sources
                .extend(self.sources.len() as u64..=index.into());
            self.sources[index as usize] = source;
        }
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// With none, completions may pass the queue by.
    #[inline(always)]
    pub fn len(&mut self, id: CqId) -> usize {
        match self.unread {
            0 => 0,
            _ => self.survey(id).len,
        }
    }

    #[inline]
    pub fn survey(&mut self, id: CqId) -> Survey {
        self.cq(id)
            .map_or(Survey::default(), |(entries, _)| entries.survey())
    }

    /// Moves the entries before the first failure to `array`, and says what is left.
    #[inline]
    pub fn drain(&mut self, id: CqId, array: &mut impl EntryArray) -> Survey {
        let Some((entries, _)) = self.cq(id) else {
            return Survey::default();
        };
        let (moved, left) = (entries.drain(array), entries.survey());
        self.unread -= moved;
        left
    }

    pub fn read_failure(&mut self, id: CqId) -> Option<(Entry, Failure)> {
        let failure = self.cq(id)?.0.read_failure()?;
        self.unread -= 1;
        Some(failure)
    }

    /// Passed through the stack, the entry would be loaded in wider pieces than it was stored in. Such a load waits for
    /// all earlier stores, and those to a ring on shm wait for another core.
    #[inline(always)]
    pub(super) fn write_cq(&mut self, id: CqId, entry: Entry) {
        if let Some((entries, cq)) = self.cq(id) {
            entries.push(entry);
            cq.waker.wake();
            self.unread += 1;
        }
    }

    fn write_failure(&mut self, id: CqId, entry: Entry, failure: Failure) {
        if let Some((entries, cq)) = self.cq(id) {
            entries.push_failure(entry, failure);
            cq.waker.wake();
            self.unread += 1;
        }
    }

    /// Counts a success, unless triggered operations wait for the counter. Whoever makes one wait then passes through
    /// the worker's lock, so none is missed between the two steps.
    #[inline(always)]
    pub(super) fn count_unless_awaited(&mut self, id: CntrId) -> bool {
        let cntr = self.cntr(id).filter(|cntr| !cntr.is_awaited());
        cntr.map(Cntr::add_one).is_some()
    }

    pub fn count(&mut self, id: CntrId, change: Change) {
        if self.cntr(id).is_some_and(|cntr| cntr.apply(change)) {
            self.reached.push(id);
        }
    }

    /// Reports how an operation has ended, to its queue and its counter.
    pub fn complete(&mut self, route: CompletionRoute, entry: Entry, failure: Option<Failure>) {
        if let Some((id, failure)) = route.cq().zip(failure) {
            self.write_failure(id, entry, failure);
        } else if let Some(id) = route.reported_to() {
            self.write_cq(id, entry);
        }
        if let Some(id) = route.cntr() {
            self.count(id, failure.map_or(Change::Add(1), |_| Change::AddErrors(1)));
        }
    }

    /// Completes an operation that the engine does not have.
    pub fn conclude(&mut self, op: OpContext, failure: Option<Failure>) {
        let route = CompletionRoute::of(op);
        self.complete(route, Entry::new(route, &Completion::success(op)), failure);
    }

    #[inline]
    pub fn has_reached(&self) -> bool {
        !self.reached.is_empty()
    }

    pub fn take_reached(&mut self) -> Vec<CntrId> {
        std::mem::take(&mut self.reached)
    }

    /// The most that any of them is waited for, by the application or by a triggered operation.
    pub fn attention(&self) -> Attention {
        let of = |(id, _): &(OutputId, bool)| match *id {
            OutputId::Cq(id) => Some(self.cqs[slot(id.0)].as_ref()?.1.waker.attention()),
            OutputId::Cntr(id) if self.cntr(id)?.is_awaited() => Some(Attention::Certain),
            OutputId::Cntr(id) => Some(self.cntr(id)?.waker.attention()),
        };
        self.known
            .iter()
            .filter_map(of)
            .max()
            .unwrap_or(Attention::None)
    }
}
