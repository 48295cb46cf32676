//! The process's connection slots, shared by all its engines.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use slab::Slab;

use crate::{SECOND, Time};

/// How long a lowered cap stays before it doubles, and again each time after that.
const RECOVERY: Time = 3 * SECOND;
/// Fewer messages than this for each connection never take a slot from another endpoint.
const LEAST_BID: u64 = 4;

/// Slots beyond the cap. They let a newcomer connect while its victim drains. Dials and probes never fill
/// them, so an incoming request always gets in, and two full processes cannot wait for each other.
pub const RESERVE: usize = 4;

/// What a slot is being used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Dialling,
    Accepting,
    /// Asking whether a peer is alive. It evicts nothing.
    Probing,
    Open,
    Draining,
}

impl Use {
    const WAITED_FOR: [Use; 3] = [Use::Dialling, Use::Accepting, Use::Probing];
}

pub struct Budget(Mutex<Ledger>);

struct Ledger {
    /// The cap that was asked for.
    limit: usize,
    cap: usize,
    /// When the cap was last lowered or raised.
    changed_at: Option<Time>,
    /// Slots per [`Use`].
    used: [usize; 5],
    peak: usize,
    grants: u64,
    members: Slab<Member>,
    /// The members that wait for a slot to dial, accept or probe with, in order.
    lines: [VecDeque<usize>; 3],
}

struct Member {
    open: usize,
    /// What losing a slot would cost it, in messages a sweep. Highest until it has said.
    price: u64,
    last_grant: u64,
    wake: Box<dyn Fn() + Send>,
}

impl Budget {
    pub fn new(cap: usize) -> Arc<Budget> {
        let ledger = Ledger {
            limit: cap,
            cap,
            changed_at: None,
            used: [0; 5],
            peak: 0,
            grants: 0,
            members: Slab::new(),
            lines: Default::default(),
        };
        Arc::new(Budget(Mutex::new(ledger)))
    }

    pub fn cap(&self) -> usize {
        self.0.lock().cap
    }

    /// The highest that the cap can be.
    pub fn limit(&self) -> usize {
        self.0.lock().limit
    }

    /// The most slots that were ever taken at once.
    pub fn peak(&self) -> usize {
        self.0.lock().peak
    }

    /// Returns whether this is the first time.
    pub fn lower(&self, cap: usize, now: Time) -> bool {
        let mut ledger = self.0.lock();
        ledger.cap = ledger.cap.min(cap.max(1));
        ledger.changed_at.replace(now).is_none()
    }

    /// Raises a lowered cap step by step, since the shortage may have passed.
    pub(crate) fn recover(&self, now: Time) {
        let mut ledger = self.0.lock();
        if ledger.cap < ledger.limit && ledger.changed_at.is_some_and(|then| now >= then + RECOVERY)
        {
            ledger.cap = ledger.limit.min(2 * ledger.cap);
            ledger.changed_at = Some(now);
        }
    }
}

impl Ledger {
    fn total(&self) -> usize {
        self.used.iter().sum()
    }

    /// Slots that are not on their way out.
    fn live(&self) -> usize {
        self.total() - self.used[Use::Draining as usize] - self.used[Use::Probing as usize]
    }

    fn has_room(&self, purpose: Use) -> bool {
        let most = match purpose {
            Use::Dialling => self.cap,
            Use::Probing => RESERVE / 2,
            _ => usize::MAX,
        };
        self.total() < self.cap + RESERVE && self.used[purpose as usize] < most
    }

    /// The member that must evict: the one whose connections carry least. Among equals it is the one with most of
    /// them, and then the one served longest ago.
    fn debtor(&self) -> Option<usize> {
        let holders = self.members.iter().filter(|(_, member)| member.open > 0);
        let rank = |member: &Member| (!member.price, member.open, !member.last_grant);
        (self.live() > self.cap).then(|| {
            holders
                .max_by_key(|(_, member)| rank(member))
                .map(|(id, _)| id)
        })?
    }

    /// Wakes the other members that have something to do now.
    fn nudge(&self, me: usize) {
        let next = Use::WAITED_FOR.map(|purpose| {
            self.lines[purpose as usize]
                .front()
                .copied()
                .filter(|_| self.has_room(purpose))
        });
        for id in next
            .into_iter()
            .chain([self.debtor()])
            .flatten()
            .filter(|id| *id != me)
        {
            (self.members[id].wake)();
        }
    }
}

/// One engine's part in a [`Budget`].
pub(crate) struct Share {
    budget: Arc<Budget>,
    id: usize,
}

impl Share {
    pub fn new(budget: Arc<Budget>, wake: Box<dyn Fn() + Send>) -> Share {
        let id = budget.0.lock().members.insert(Member {
            open: 0,
            price: u64::MAX,
            last_grant: 0,
            wake,
        });
        Share { budget, id }
    }

    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Takes a slot for dialling, accepting or probing, or joins the line for one.
    pub fn take(&self, purpose: Use) -> bool {
        let ledger = &mut *self.budget.0.lock();
        let has_room = ledger.has_room(purpose);
        let line = &mut ledger.lines[purpose as usize];
        if !has_room || line.front().is_some_and(|first| *first != self.id) {
            if !line.contains(&self.id) {
                line.push_back(self.id);
            }
            return false;
        }
        line.pop_front();
        ledger.used[purpose as usize] += 1;
        ledger.peak = ledger.peak.max(ledger.total());
        ledger.grants += 1;
        ledger.members[self.id].last_grant = ledger.grants;
        ledger.nudge(self.id);
        true
    }

    pub fn leave_line(&self, purpose: Use) {
        let ledger = &mut *self.budget.0.lock();
        if let Some(place) = ledger.lines[purpose as usize]
            .iter()
            .position(|id| *id == self.id)
        {
            ledger.lines[purpose as usize].remove(place);
            ledger.nudge(self.id);
        }
    }

    /// Changes what a slot is used for, or frees it.
    pub fn change(&self, from: Use, to: Option<Use>) {
        let ledger = &mut *self.budget.0.lock();
        ledger.used[from as usize] -= 1;
        ledger.members[self.id].open -= usize::from(from == Use::Open);
        if let Some(to) = to {
            ledger.used[to as usize] += 1;
            ledger.members[self.id].open += usize::from(to == Use::Open);
        }
        ledger.nudge(self.id);
    }

    pub fn open(&self) -> usize {
        self.budget.0.lock().members[self.id].open
    }

    pub fn set_price(&self, price: u64) {
        let ledger = &mut *self.budget.0.lock();
        ledger.members[self.id].price = price;
        ledger.nudge(self.id);
    }

    pub fn raise_price(&self, least: u64) {
        if self.budget.0.lock().members[self.id].price < least {
            self.set_price(least);
        }
    }

    /// Whether `messages`, spread over this member's connections and one more, beat another member's price.
    pub fn outbids(&self, messages: u64) -> bool {
        let ledger = self.budget.0.lock();
        let bid = messages / (ledger.members[self.id].open as u64 + 1);
        let is_cheaper =
            |(id, member): (usize, &Member)| id != self.id && member.open > 0 && member.price < bid;
        bid >= LEAST_BID && ledger.members.iter().any(is_cheaper) && ledger.live() <= ledger.cap
    }

    pub fn must_evict(&self) -> bool {
        self.budget.0.lock().debtor() == Some(self.id)
    }

    /// How many more connections fit under the cap.
    pub fn free(&self) -> usize {
        let ledger = self.budget.0.lock();
        ledger.cap.saturating_sub(ledger.live())
    }

    pub fn used(&self, purpose: Use) -> usize {
        self.budget.0.lock().used[purpose as usize]
    }

    pub fn is_awaited(&self) -> bool {
        self.budget
            .0
            .lock()
            .lines
            .iter()
            .any(|line| !line.is_empty())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        Use::WAITED_FOR
            .into_iter()
            .for_each(|purpose| self.leave_line(purpose));
        self.budget.0.lock().members.remove(self.id);
    }
}
