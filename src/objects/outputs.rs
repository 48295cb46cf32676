//! A domain's completion queues and counters, and waking whoever waits for them.

use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use libfabric_sys::FI_EOTHER;
use slab::Slab;
use weft_rdm::{Completion, OpContext};

use super::cntr::{Change, Cntr};
use super::cq::{Cq, Entry, Failure};
use super::keys::{CntrId, CqId, OutputId, WorkerId};
use super::route::CompletionRoute;
use super::wait::Waker;
use crate::error::{Errno, Result};
use crate::limits::MAX_OBJECTS;

/// What queues and counters have in common.
#[derive(Default)]
struct Ties {
    waker: Waker,
    /// The workers that reading it drives. It keeps its slot until they are gone.
    workers: Vec<WorkerId>,
    binds: usize,
    closed: bool,
}

impl Ties {
    fn is_needed(&self) -> bool {
        !self.closed || !self.workers.is_empty()
    }

    /// Returns whether it had the worker.
    fn detach(&mut self, worker: WorkerId) -> bool {
        self.workers
            .extract_if(.., |other| *other == worker)
            .count()
            > 0
    }
}

/// Why a worker goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Closed,
    Failed,
}

#[derive(Default)]
pub struct Outputs {
    cqs: Slab<(Cq, Ties)>,
    cntrs: Slab<(Cntr, Ties)>,
    /// The levels that counters have had at or past their thresholds, in order.
    reached: VecDeque<(CntrId, u64)>,
    /// Some thread is blocked until something completes.
    has_sleepers: bool,
    /// The futex that it sleeps on.
    news: Arc<AtomicU32>,
}

fn slot(id: NonZeroU16) -> usize {
    usize::from(id.get()) - 1
}

fn insert<T: Default>(slab: &mut Slab<(T, Ties)>, waker: Waker, what: &str) -> Result<NonZeroU16> {
    require!(
        slab.len() < MAX_OBJECTS,
        ENOSPC,
        "a domain has at most {MAX_OBJECTS} {what}"
    );
    let ties = Ties {
        waker,
        ..Ties::default()
    };
    Ok(NonZeroU16::MIN.saturating_add(slab.insert((T::default(), ties)) as u16))
}

impl Outputs {
    pub fn open_cq(&mut self, waker: Waker) -> Result<CqId> {
        insert(&mut self.cqs, waker, "completion queues").map(CqId)
    }

    pub fn open_cntr(&mut self, waker: Waker) -> Result<CntrId> {
        insert(&mut self.cntrs, waker, "counters").map(CntrId)
    }

    pub fn check_unbound(&mut self, id: OutputId) -> Result {
        let cause = match id {
            OutputId::Cq(_) => "completion queue is still bound to an endpoint",
            OutputId::Cntr(_) => "counter is still bound to an endpoint or a region,",
        };
        require!(
            self.ties(id).binds == 0,
            EBUSY,
            "the {cause} or in a poll set"
        );
        Ok(())
    }

    pub fn close(&mut self, id: OutputId) {
        let ties = self.ties(id);
        ties.closed = true;
        ties.waker = Waker::default();
        match id {
            _ if ties.is_needed() => {}
            OutputId::Cq(id) => _ = self.cqs.remove(slot(id.0)),
            OutputId::Cntr(id) => _ = self.cntrs.remove(slot(id.0)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.cqs.is_empty() && self.cntrs.is_empty()
    }

    #[inline]
    pub fn cq(&mut self, id: CqId) -> &mut Cq {
        &mut self.cqs[slot(id.0)].0
    }

    #[inline]
    pub fn cntr(&mut self, id: CntrId) -> &mut Cntr {
        &mut self.cntrs[slot(id.0)].0
    }

    #[inline]
    fn ties(&mut self, id: OutputId) -> &mut Ties {
        match id {
            OutputId::Cq(id) => &mut self.cqs[slot(id.0)].1,
            OutputId::Cntr(id) => &mut self.cntrs[slot(id.0)].1,
        }
    }

    pub fn waker(&mut self, id: OutputId) -> &Waker {
        &self.ties(id).waker
    }

    pub fn bind(&mut self, id: OutputId) {
        self.ties(id).binds += 1;
    }

    pub fn unbind(&mut self, id: OutputId) {
        self.ties(id).binds -= 1;
    }

    /// The workers that reading it drives.
    #[inline]
    pub fn workers(&mut self, id: OutputId) -> &[WorkerId] {
        &self.ties(id).workers
    }

    /// The worker whose completions may pass the queue by: its only one, while it is empty.
    #[inline(always)]
    pub fn direct_worker(&self, id: CqId) -> Option<WorkerId> {
        let (cq, ties) = self.cqs.get(slot(id.0))?;
        match ties.workers[..] {
            [worker] if cq.is_empty() => Some(worker),
            _ => None,
        }
    }

    pub fn attach(&mut self, id: OutputId, worker: WorkerId) {
        let workers = &mut self.ties(id).workers;
        if !workers.contains(&worker) {
            workers.push(worker);
        }
    }

    /// Forgets a worker. If it has failed, its queues and counters say so.
    pub fn detach(&mut self, worker: WorkerId, parting: Parting) {
        self.cqs.retain(|_, (cq, ties)| {
            if ties.detach(worker) && parting == Parting::Failed {
                cq.push_failure(Entry::default(), Errno::new(FI_EOTHER).into());
                ties.waker.wake();
            }
            ties.is_needed()
        });
        self.cntrs.retain(|_, (cntr, ties)| {
            if ties.detach(worker) && parting == Parting::Failed {
                cntr.apply(Change::AddErrors(1));
                ties.waker.wake();
            }
            ties.is_needed()
        });
        self.wake_sleepers();
    }

    #[inline]
    pub(super) fn write_cq(&mut self, id: CqId, entry: Entry) {
        if let Some((cq, ties)) = self.cqs.get_mut(slot(id.0)) {
            cq.push(entry);
            ties.waker.wake();
            self.wake_sleepers();
        }
    }

    /// Counts a success, unless triggered operations wait for the counter.
    #[inline(always)]
    pub(super) fn count_unless_awaited(&mut self, id: CntrId) -> bool {
        let is_free = |(cntr, _): &(Cntr, Ties)| cntr.threshold().is_none();
        let is_free = self.cntrs.get(slot(id.0)).is_some_and(is_free);
        if is_free {
            self.count(id, Change::Add(1));
        }
        is_free
    }

    #[inline(always)]
    pub fn count(&mut self, id: CntrId, change: Change) {
        let Some((cntr, ties)) = self.cntrs.get_mut(slot(id.0)) else {
            return;
        };
        cntr.apply(change);
        if cntr.threshold().is_some_and(|first| first <= cntr.level()) {
            self.reached.push_back((id, cntr.level()));
        }
        ties.waker.wake();
        self.wake_sleepers();
    }

    /// Reports how an operation has ended, to its queue and its counter.
    pub fn complete(&mut self, route: CompletionRoute, entry: Entry, failure: Option<Failure>) {
        match (
            failure,
            route.cq().and_then(|id| self.cqs.get_mut(slot(id.0))),
        ) {
            (Some(failure), Some((cq, ties))) => {
                cq.push_failure(entry, failure);
                ties.waker.wake();
                self.wake_sleepers();
            }
            _ => {
                if let Some(id) = route.reported_to() {
                    self.write_cq(id, entry);
                }
            }
        }
        if let Some(id) = route.cntr() {
            self.count(id, failure.map_or(Change::Add(1), |_| Change::AddErrors(1)));
        }
    }

    /// Completes an operation that no engine has.
    pub fn conclude(&mut self, op: OpContext, failure: Option<Failure>) {
        let route = CompletionRoute::of(op);
        self.complete(route, Entry::new(route, &Completion::success(op)), failure);
    }

    pub fn has_reached(&self) -> bool {
        !self.reached.is_empty()
    }

    pub fn pop_reached(&mut self) -> Option<(CntrId, u64)> {
        self.reached.pop_front()
    }

    /// Ends the waits on a queue.
    pub fn signal(&mut self, id: CqId) {
        let (cq, ties) = &mut self.cqs[slot(id.0)];
        cq.signal();
        ties.waker.signal();
        self.wake_sleepers();
    }

    /// Prepares for the caller to block on the descriptor. Returns false if there is news first.
    pub fn arm(&mut self, id: OutputId) -> bool {
        self.ties(id).waker.arm();
        match id {
            OutputId::Cq(id) => self.cq(id).is_empty() && !self.cq(id).take_signal(),
            OutputId::Cntr(id) => !self.cntr(id).take_news_for_wait(),
        }
    }

    /// Returns a futex that changes when anything next completes.
    pub fn add_sleeper(&mut self) -> Arc<AtomicU32> {
        self.has_sleepers = true;
        self.news.clone()
    }

    #[inline]
    fn wake_sleepers(&mut self) {
        if self.has_sleepers {
            self.has_sleepers = false;
            weft_os::futex::wake_all(&self.news);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_queue_keeps_its_key_until_its_workers_are_gone() {
        let (mut outputs, worker) = (Outputs::default(), WorkerId::default());
        let first = outputs.open_cq(Waker::default()).unwrap();
        outputs.attach(OutputId::Cq(first), worker);
        outputs.close(OutputId::Cq(first));
        assert_ne!(outputs.open_cq(Waker::default()), Ok(first));
        outputs.detach(worker, Parting::Closed);
        assert_eq!(outputs.open_cq(Waker::default()), Ok(first));
    }

    #[test]
    fn a_level_is_reported_even_if_the_counter_falls_again() {
        let mut outputs = Outputs::default();
        let id = outputs.open_cntr(Waker::default()).unwrap();
        outputs.cntr(id).set_threshold(Some(2));
        for change in [Change::Add(1), Change::AddErrors(1), Change::Set(0)] {
            outputs.count(id, change);
        }
        assert_eq!(outputs.reached, [(id, 2)]);
    }
}
