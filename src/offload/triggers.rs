//! Operations that wait for a counter, as fi_trigger(3) describes.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::{HashMap, HashSet};
use weft_rdm::TxFlags;

use crate::endpoint::{Counting, Endpoints, OpFlags, OpInfo, RxOp, TxOp};
use crate::error::Result;
use crate::objects::{Change, Class, CntrId, Context, EndpointId, Failure, Objects, Outputs};
use crate::worker::Workers;

pub enum Action {
    Transmit(EndpointId, TxOp),
    Receive(EndpointId, RxOp),
    Count(CntrId, Change),
}

impl Action {
    pub fn info_mut(&mut self) -> Option<&mut OpInfo> {
        match self {
            Action::Transmit(_, op) => Some(&mut op.info),
            Action::Receive(_, op) => Some(&mut op.info),
            Action::Count(..) => None,
        }
    }

    fn operation(&self) -> Option<(EndpointId, Class, OpInfo)> {
        match self {
            Action::Transmit(id, op) => Some((*id, op.class(), op.info)),
            Action::Receive(id, op) => Some((*id, op.class(), op.info)),
            Action::Count(..) => None,
        }
    }

    pub fn endpoint(&self) -> Option<EndpointId> {
        Some(self.operation()?.0)
    }

    /// The counter that it names, to be changed when it runs or completes.
    pub fn counter(&self) -> Option<CntrId> {
        match (self, self.operation().map(|(.., info)| info.counting)) {
            (&Action::Count(cntr, _), _) | (_, Some(Counting::On(cntr))) => Some(cntr),
            _ => None,
        }
    }

    /// Reports that its operation has failed without starting.
    pub fn fail(&self, failure: Failure, endpoints: &Endpoints, outputs: &mut Outputs) {
        if let Some((id, class, info)) = self.operation() {
            let route = endpoints[id].route(class, OpInfo::new(info.context, 0));
            outputs.conclude(route.op(info.context), Some(failure));
        }
    }
}

pub struct Trigger {
    /// The application's context or work request, by which it can be cancelled.
    pub id: Context,
    pub action: Action,
}

#[derive(Default)]
pub struct Triggers {
    /// By counter, then by threshold, then in order of posting.
    waiting: HashMap<CntrId, BTreeMap<u64, Vec<Trigger>>>,
    /// Those whose counters have reached their thresholds.
    fired: VecDeque<Trigger>,
    /// Operations that are in flight may count on these although they are bound to nothing.
    named: HashSet<CntrId>,
}

/// Whether the operation would get `-FI_EAGAIN`.
fn must_wait(
    action: &Action,
    endpoints: &Endpoints,
    workers: &mut Workers,
    objects: &mut Objects,
) -> bool {
    let Action::Transmit(id, op) = action else {
        return false;
    };
    endpoints[*id].worker().is_some_and(|id| {
        let worker = workers.enter(id);
        let peer = worker.peer(op.address, &mut objects.avs);
        peer.is_ok_and(|(peer, _)| worker.engine.is_full(peer, TxFlags::INJECT))
    })
}

impl Triggers {
    /// Checks what can be checked of an operation before it starts.
    pub fn check(
        action: &Action,
        endpoints: &Endpoints,
        workers: &mut Workers,
        objects: &mut Objects,
    ) -> Result {
        if let Action::Transmit(id, op) = action {
            let (worker, _) = endpoints[*id].admit(op.class(), op.info)?;
            workers.enter(worker).peer(op.address, &mut objects.avs)?;
            require!(
                !op.info.has(OpFlags::INJECT),
                FI_EBADFLAGS,
                "a triggered operation cannot be injected"
            );
        }
        Ok(())
    }

    pub fn defer(&mut self, cntr: CntrId, threshold: u64, trigger: Trigger, outputs: &mut Outputs) {
        self.named.extend(trigger.action.counter());
        let waiting = self.waiting.entry(cntr).or_default();
        waiting.entry(threshold).or_default().push(trigger);
        outputs
            .cntr(cntr)
            .set_threshold(waiting.keys().next().copied());
        outputs.count(cntr, Change::Add(0));
    }

    /// Starts, in order, the operations whose counters have reached their thresholds. It stops at
    /// one that has to wait for room.
    pub fn start(
        &mut self,
        endpoints: &mut Endpoints,
        workers: &mut Workers,
        objects: &mut Objects,
    ) {
        loop {
            self.fire(&mut objects.outputs);
            let is_ready =
                |first: &mut Trigger| !must_wait(&first.action, endpoints, workers, objects);
            if !self.fired.front_mut().is_some_and(is_ready) {
                return;
            }
            let Some(Trigger { action, .. }) = self.fired.pop_front() else {
                return;
            };
            let operation = action.operation();
            let outcome = match action {
                Action::Transmit(id, op) => endpoints[id].transmit(op, workers, objects).map(drop),
                Action::Receive(id, op) => endpoints[id].receive(op, workers, objects).map(drop),
                Action::Count(cntr, change) => Ok(objects.outputs.count(cntr, change)),
            };
            if let (Err(code), Some((id, class, info))) = (outcome, operation) {
                let op = endpoints[id].route(class, info).op(info.context);
                objects.outputs.conclude(op, Some(code.into()));
            }
        }
    }

    fn fire(&mut self, outputs: &mut Outputs) {
        while let Some((cntr, level)) = outputs.pop_reached() {
            let waiting = self.waiting.entry(cntr).or_default();
            while let Some(first) = waiting.first_entry()
                && *first.key() <= level
            {
                self.fired.extend(first.remove());
            }
            outputs
                .cntr(cntr)
                .set_threshold(waiting.keys().next().copied());
        }
    }

    /// Whether an operation is due and waits for room.
    pub fn is_stalled(&self) -> bool {
        !self.fired.is_empty()
    }

    /// Removes those that `wanted` picks.
    pub fn take(&mut self, wanted: impl Fn(&Trigger) -> bool) -> Vec<Trigger> {
        let (mut taken, kept): (Vec<_>, Vec<_>) = self.fired.drain(..).partition(&wanted);
        self.fired = kept.into();
        for triggers in self.waiting.values_mut().flat_map(BTreeMap::values_mut) {
            taken.extend(triggers.extract_if(.., |trigger| wanted(trigger)));
        }
        taken
    }

    /// Drops the work that waits for one counter, or for any.
    pub fn flush(&mut self, only: Option<CntrId>, outputs: &mut Outputs) {
        for (cntr, _) in self
            .waiting
            .extract_if(|cntr, _| only.is_none_or(|only| only == *cntr))
        {
            outputs.cntr(cntr).set_threshold(None);
        }
    }

    /// Drops all that involves a counter. Returns whether operations in flight may count on it.
    pub fn forget(&mut self, cntr: CntrId, outputs: &mut Outputs) -> bool {
        self.take(|trigger| trigger.action.counter() == Some(cntr));
        self.flush(Some(cntr), outputs);
        self.named.remove(&cntr)
    }
}
