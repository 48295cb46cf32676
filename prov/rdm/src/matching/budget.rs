//! The bound on what peers can make a process hold, and which of them must hold back.
//!
//! Senders have their rings' credits and nothing else until they are throttled. So a message that finds its
//! receive costs nothing here, and an idle peer has no allowance set aside.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::keys::{Freed, PeerId, SideTable};
use crate::wire::{Order, Throttle};

/// A peer may always have this much here, so that one flood does not stop the others.
const FLOOR: usize = 16 << 10;
/// An engine tells the budget of its use in steps of this much.
const STEP: usize = 16 << 10;
/// An entry in a completion queue, with the room that the queue keeps for growing.
const ENTRY_COST: usize = 128;

/// What all of a process's engines may hold.
pub struct Budget {
    limit: usize,
    used: AtomicUsize,
    has_warned: AtomicBool,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Budget> {
        Arc::new(Budget {
            limit,
            used: 0.into(),
            has_warned: false.into(),
        })
    }

    /// The rest is for what is on its way when senders are stopped.
    fn stop_above(&self) -> usize {
        self.limit - self.limit / 8
    }

    /// Fewer entries than this are not what fills the budget, so their senders go on.
    fn entries_floor(&self) -> usize {
        self.limit / 16
    }

    /// It is only a little lower: a program may well need the next message before it takes any more.
    fn resume_below(&self) -> usize {
        self.stop_above() - (self.limit / 16).min(1 << 20)
    }
}

/// One engine's part in a [`Budget`].
pub struct Account {
    budget: Arc<Budget>,
    /// The cost of unexpected messages, by their sender and in all, and that of unread entries.
    by_peer: SideTable<PeerId, usize>,
    messages: usize,
    entries: usize,
    /// How much of that the budget knows of.
    reported: usize,
    /// With more `messages` than this, senders are asked to use rendezvous.
    eager_limit: usize,
    throttled: BTreeMap<PeerId, Order>,
    /// What any peer has been told, since [`lift`](Self::lift) last looked.
    imposed: Throttle,
    latest: Order,
}

impl Account {
    pub fn new(budget: Arc<Budget>, eager_limit: usize) -> Account {
        Account {
            eager_limit: eager_limit.min(budget.limit / 2),
            budget,
            by_peer: SideTable::default(),
            messages: 0,
            entries: 0,
            reported: 0,
            throttled: BTreeMap::new(),
            imposed: Throttle::empty(),
            latest: Order::default(),
        }
    }

    /// What the process holds.
    #[inline]
    fn total(&mut self) -> usize {
        let own = self.messages + self.entries;
        if own.abs_diff(self.reported) > STEP {
            let before = std::mem::replace(&mut self.reported, own);
            self.budget
                .used
                .fetch_add(own.wrapping_sub(before), Relaxed);
        }
        self.budget.used.load(Relaxed) - self.reported + own
    }

    /// What the peer was last told, while that holds it back.
    #[inline]
    pub fn order(&self, peer: PeerId) -> Order {
        self.throttled.get(&peer).copied().unwrap_or_default()
    }

    fn change(&mut self, peer: PeerId, throttle: Throttle) -> Option<Order> {
        if throttle == self.order(peer).throttle() {
            return None;
        }
        self.latest = self.latest.next(throttle);
        self.imposed |= throttle;
        if throttle.is_empty() {
            self.throttled.remove(&peer);
        } else {
            self.throttled.insert(peer, self.latest);
        }
        Some(self.latest)
    }

    #[cold]
    fn impose(&mut self, peer: PeerId, throttle: Throttle) -> Option<Order> {
        if throttle != Throttle::RENDEZVOUS && !self.budget.has_warned.swap(true, Relaxed) {
            log::error!(
                "this process holds back its senders: its unexpected messages and unread completions have reached \
                 FI_WEFT_MAX_UNEXPECTED, {} KiB; receive them sooner, or raise the setting",
                self.budget.limit >> 10
            );
        }
        self.change(peer, self.order(peer).throttle() | throttle)
    }

    /// Counts an unexpected message. Returns what its sender must now be told.
    #[inline]
    pub fn charge(&mut self, peer: PeerId, cost: usize) -> Option<Order> {
        self.messages += cost;
        let held = &mut self.by_peer[peer];
        *held += cost;
        let is_past_floor = *held > FLOOR;
        if self.messages <= FLOOR.min(self.eager_limit) {
            None
        } else if self.total() > self.budget.stop_above() && is_past_floor {
            self.impose(peer, Throttle::RENDEZVOUS | Throttle::MESSAGES)
        } else if self.messages > self.eager_limit {
            self.impose(peer, Throttle::RENDEZVOUS)
        } else {
            None
        }
    }

    /// Counts a message that has been taken. Returns what its sender must now be told.
    #[inline]
    pub fn refund(&mut self, peer: PeerId, cost: usize) -> Option<Order> {
        self.messages -= cost;
        self.by_peer[peer] -= cost;
        if self.reported > self.messages + STEP {
            self.total();
        }
        if self.imposed.contains(Throttle::MESSAGES) && self.by_peer[peer] <= FLOOR / 2 {
            return self.change(peer, self.order(peer).throttle() - Throttle::MESSAGES);
        }
        None
    }

    /// Returns whether that is a change to reckon with. A few entries count as none.
    #[inline(always)]
    pub fn set_unread(&mut self, entries: usize) -> bool {
        let cost = (entries * ENTRY_COST) & !(FLOOR / 2 - 1);
        let is_news = std::mem::replace(&mut self.entries, cost) != cost;
        if is_news {
            self.total();
        }
        is_news
    }

    /// The peer has sent something that may yield an entry, while `queued` have yet to reach the caller's queues.
    /// Returns what it must now be told.
    #[inline]
    pub fn on_entry(&mut self, peer: PeerId, queued: usize) -> Option<Order> {
        let queued = queued * ENTRY_COST;
        if self.entries + queued > self.budget.entries_floor()
            && self.total() + queued > self.budget.stop_above()
        {
            return self.impose(peer, Throttle::ENTRIES);
        }
        None
    }

    /// The throttles that there is no more reason for.
    fn needless(&mut self) -> Throttle {
        let has_room = self.total() <= self.budget.resume_below();
        let mut needless = Throttle::empty();
        needless.set(Throttle::RENDEZVOUS, self.messages <= self.eager_limit / 2);
        needless.set(Throttle::MESSAGES, has_room);
        let has_few_entries = self.entries <= self.budget.entries_floor() / 2;
        needless.set(Throttle::ENTRIES, has_room || has_few_entries);
        needless
    }

    #[inline]
    pub fn may_lift(&mut self) -> bool {
        !self.imposed.is_empty() && self.needless().intersects(self.imposed)
    }

    /// Ends the throttles that there is no more reason for, and returns what each peer must be told.
    pub fn lift(&mut self) -> Vec<(PeerId, Order)> {
        let needless = self.needless();
        self.imposed -= needless;
        let throttled: Vec<_> = self.throttled.clone().into_iter().collect();
        let ease = |(peer, order): (PeerId, Order)| {
            Some((peer, self.change(peer, order.throttle() - needless)?))
        };
        throttled.into_iter().filter_map(ease).collect()
    }

    /// The peer's stream starts afresh, and so it has forgotten its throttle.
    pub fn on_reset(&mut self, peer: PeerId) {
        self.throttled.remove(&peer);
    }

    pub fn forget(&mut self, freed: &Freed) {
        self.throttled.retain(|peer, _| !freed.peers.contains(peer));
        self.by_peer.forget(freed);
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.reported, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 1 << 20;
    const FLOODER: PeerId = PeerId::new(0);
    const OTHER: PeerId = PeerId::new(1);
    const STOP: Throttle = Throttle::RENDEZVOUS.union(Throttle::MESSAGES);

    fn told(order: Option<Order>) -> Option<Throttle> {
        order.map(Order::throttle)
    }

    #[test]
    fn a_flood_is_slowed_then_stopped_and_resumes_as_room_returns() {
        let mut account = Account::new(Budget::new(LIMIT), usize::MAX);
        let orders: Vec<_> = (0..8)
            .map(|_| told(account.charge(FLOODER, LIMIT / 8)))
            .collect();
        let slow = Some(Throttle::RENDEZVOUS);
        assert_eq!(
            orders,
            [None, None, None, None, slow, None, None, Some(STOP)]
        );
        assert_eq!(
            told(account.charge(OTHER, FLOOR)),
            slow,
            "it is within its floor"
        );
        let mut lifted = Vec::new();
        for taken in 1..=8 {
            assert_eq!(account.refund(FLOODER, LIMIT / 8), None);
            if account.may_lift() {
                let orders = account.lift().into_iter();
                lifted.extend(orders.map(|(peer, order)| (taken, peer, order.throttle())));
            }
        }
        let free = Throttle::empty();
        assert_eq!(
            lifted,
            [
                (2, FLOODER, Throttle::RENDEZVOUS),
                (7, FLOODER, free),
                (7, OTHER, free)
            ]
        );
    }

    #[test]
    fn engines_share_the_bound_and_a_peer_resumes_once_its_own_messages_are_taken() {
        let budget = Budget::new(LIMIT);
        let [mut full, mut account] = [(); 2].map(|()| Account::new(budget.clone(), usize::MAX));
        full.charge(FLOODER, LIMIT);
        assert_eq!(told(account.charge(OTHER, 2 * FLOOR)), Some(STOP));
        assert_eq!(
            told(account.refund(OTHER, 2 * FLOOR)),
            Some(Throttle::RENDEZVOUS)
        );
        drop(full);
        assert_eq!(account.total(), 0);
    }

    #[test]
    fn only_unread_entries_stop_remote_data() {
        let mut account = Account::new(Budget::new(LIMIT), usize::MAX);
        account.charge(FLOODER, LIMIT);
        account.set_unread(300);
        assert_eq!(account.on_entry(OTHER, 0), None);
        assert_eq!(told(account.on_entry(OTHER, 700)), Some(Throttle::ENTRIES));
        account.set_unread(1000);
        assert!(!account.may_lift());
        account.set_unread(0);
        assert!(account.may_lift());
        assert_eq!(account.lift().len(), 1);
        assert_eq!(account.order(OTHER), Order::default());
    }
}
