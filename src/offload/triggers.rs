//! Operations that wait for a counter, as fi_trigger(3) describes.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;

use crate::endpoint::{Counting, OpInfo, RxOp, TxOp};
use crate::objects::{Change, Class, CntrId, Context, EndpointId, Registry};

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

    pub fn operation(&self) -> Option<(EndpointId, Class, OpInfo)> {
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
}

impl Triggers {
    /// Call [`fire`](Self::fire) next.
    pub fn defer(&mut self, cntr: CntrId, threshold: u64, trigger: Trigger, outputs: &Registry) {
        let waiting = self.waiting.entry(cntr).or_default();
        waiting.entry(threshold).or_default().push(trigger);
        outputs
            .cntr(cntr)
            .set_threshold(waiting.keys().next().copied());
    }

    /// Makes the operations due whose thresholds the counter has reached.
    pub fn fire(&mut self, id: CntrId, outputs: &Registry) {
        let Some((waiting, cntr)) = self.waiting.get_mut(&id).zip(outputs.find_cntr(id)) else {
            return;
        };
        let level = cntr.take_level();
        while let Some(first) = waiting.first_entry()
            && *first.key() <= level
        {
            self.fired.extend(first.remove());
        }
        cntr.set_threshold(waiting.keys().next().copied());
    }

    /// The oldest that is due.
    pub fn pop_fired(&mut self) -> Option<Trigger> {
        self.fired.pop_front()
    }

    /// They have to wait for room, and keep their places.
    pub fn put_back(&mut self, triggers: Vec<Trigger>) {
        for trigger in triggers.into_iter().rev() {
            self.fired.push_front(trigger);
        }
    }

    /// The endpoints of the operations that wait for room.
    pub fn stalled_on(&self) -> impl Iterator<Item = EndpointId> {
        self.fired.iter().filter_map(|due| due.action.endpoint())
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
    pub fn flush(&mut self, only: Option<CntrId>, outputs: &Registry) {
        for (cntr, _) in self
            .waiting
            .extract_if(|cntr, _| only.is_none_or(|only| only == *cntr))
        {
            outputs.cntr(cntr).set_threshold(None);
        }
    }
}
