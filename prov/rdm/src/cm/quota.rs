//! The process's connection slots, shared by all its engines.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use weft_transport::Instant;

/// How long a lowered cap stays before it doubles, and again each time after that.
const RECOVERY: Duration = Duration::from_secs(3);
/// Fewer messages than this for each connection never take a slot from another endpoint.
const LEAST_BID: u64 = 4;

/// Slots beyond the cap. They let a newcomer connect while its victim drains. Our own attempts never fill
/// them, so an incoming request always gets in, and two full processes cannot wait for each other.
pub const RESERVE: usize = 4;

/// What a slot is being used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotUse {
    Connecting,
    Accepting,
    /// Asking whether a peer is alive. It evicts nothing.
    Probing,
    Open,
    Draining,
}

impl SlotUse {
    const WAITED_FOR: [SlotUse; 3] = [SlotUse::Connecting, SlotUse::Accepting, SlotUse::Probing];
}

pub struct Quota(Mutex<Ledger>, Summary);

/// What each datagram asks of the ledger, to be read with no lock. It may lag, since it only decides whether to
/// try for a slot.
#[derive(Default)]
struct Summary {
    /// How many more connections fit under the cap.
    free: AtomicUsize,
    /// The two lowest prices at which a slot can be had, and the member that has the first.
    prices: [AtomicU64; 2],
    cheapest: AtomicUsize,
}

struct Ledger {
    /// The cap that was asked for.
    limit: usize,
    cap: usize,
    /// When the cap was last lowered or raised.
    changed_at: Option<Instant>,
    /// Slots per [`SlotUse`].
    used: [usize; 5],
    peak: usize,
    grants: u64,
    members: Slab<Member>,
    /// The members that wait for a slot to connect, accept or probe with, in order.
    lines: [VecDeque<usize>; 3],
}

struct Member {
    open: usize,
    /// What losing a slot would cost it, in messages a keep-alive period. Highest until it has said.
    price: u64,
    last_grant: u64,
    wake: Box<dyn Fn() + Send>,
}

impl Quota {
    pub fn new(cap: usize) -> Arc<Quota> {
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
        let quota = Quota(Mutex::new(ledger), Summary::default());
        quota.summarise(&quota.0.lock());
        Arc::new(quota)
    }

    /// Follows each change of the cap, a slot or a price.
    fn summarise(&self, ledger: &Ledger) {
        let (mut first, mut second) = ((u64::MAX, 0), u64::MAX);
        for (id, member) in ledger.members.iter().filter(|(_, member)| member.open > 0) {
            second = second.min(member.price.max(first.0));
            first = first.min((member.price, id));
        }
        let is_over = ledger.live() > ledger.cap;
        self.1
            .free
            .store(ledger.cap.saturating_sub(ledger.live()), Relaxed);
        self.1.cheapest.store(first.1, Relaxed);
        for (word, price) in self.1.prices.iter().zip([first.0, second]) {
            word.store(if is_over { u64::MAX } else { price }, Relaxed);
        }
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
    pub fn lower(&self, cap: usize, now: Instant) -> bool {
        let mut ledger = self.0.lock();
        ledger.cap = ledger.cap.min(cap.max(1));
        self.summarise(&ledger);
        ledger.changed_at.replace(now).is_none()
    }

    /// Raises a lowered cap step by step, since the shortage may have passed.
    pub(crate) fn recover(&self, now: Instant) {
        let mut ledger = self.0.lock();
        if ledger.cap < ledger.limit && ledger.changed_at.is_some_and(|then| now >= then + RECOVERY)
        {
            ledger.cap = ledger.limit.min(2 * ledger.cap);
            ledger.changed_at = Some(now);
            self.summarise(&ledger);
        }
    }
}

impl Ledger {
    fn total(&self) -> usize {
        self.used.iter().sum()
    }

    /// Slots that are not on their way out.
    fn live(&self) -> usize {
        self.total() - self.used[SlotUse::Draining as usize] - self.used[SlotUse::Probing as usize]
    }

    fn has_room(&self, purpose: SlotUse) -> bool {
        let most = match purpose {
            SlotUse::Connecting => self.cap,
            SlotUse::Probing => RESERVE / 2,
            _ => usize::MAX,
        };
        self.total() < self.cap + RESERVE && self.used[purpose as usize] < most
    }

    /// The member that must evict: the one whose connections carry least. Among equals it is the one with most of
    /// them, and then the one served longest ago.
    fn victim(&self) -> Option<usize> {
        let holders = self.members.iter().filter(|(_, member)| member.open > 0);
        let rank = |member: &Member| (!member.price, member.open, !member.last_grant);
        let holders = (self.live() > self.cap).then_some(holders)?;
        Some(holders.max_by_key(|(_, member)| rank(member))?.0)
    }

    /// Wakes the other members that have something to do now.
    fn wake_others(&self, me: usize) {
        let served = SlotUse::WAITED_FOR
            .into_iter()
            .filter(|purpose| self.has_room(*purpose));
        let next = served.filter_map(|purpose| self.lines[purpose as usize].front().copied());
        for id in next.chain(self.victim()).filter(|id| *id != me) {
            (self.members[id].wake)();
        }
    }
}

/// One engine's part in a [`Quota`].
pub struct QuotaHandle {
    quota: Arc<Quota>,
    id: usize,
    /// As in its [`Member`].
    open: Cell<usize>,
}

impl QuotaHandle {
    pub fn new(quota: Arc<Quota>, wake: Box<dyn Fn() + Send>) -> QuotaHandle {
        let id = quota.0.lock().members.insert(Member {
            open: 0,
            price: u64::MAX,
            last_grant: 0,
            wake,
        });
        let open = Cell::new(0);
        QuotaHandle { quota, id, open }
    }

    pub fn quota(&self) -> &Quota {
        &self.quota
    }

    /// Takes a slot for connecting, accepting or probing, or joins the line for one.
    pub fn take(&self, purpose: SlotUse) -> bool {
        let ledger = &mut *self.quota.0.lock();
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
        self.quota.summarise(ledger);
        ledger.wake_others(self.id);
        true
    }

    pub fn leave_line(&self, purpose: SlotUse) {
        let ledger = &mut *self.quota.0.lock();
        let line = &mut ledger.lines[purpose as usize];
        if let Some(place) = line.iter().position(|id| *id == self.id) {
            line.remove(place);
            ledger.wake_others(self.id);
        }
    }

    /// Changes what a slot is used for, or frees it.
    pub fn change(&self, from: SlotUse, to: Option<SlotUse>) {
        let ledger = &mut *self.quota.0.lock();
        ledger.used[from as usize] -= 1;
        ledger.members[self.id].open -= usize::from(from == SlotUse::Open);
        if let Some(to) = to {
            ledger.used[to as usize] += 1;
            ledger.members[self.id].open += usize::from(to == SlotUse::Open);
        }
        self.open.set(ledger.members[self.id].open);
        self.quota.summarise(ledger);
        ledger.wake_others(self.id);
    }

    pub fn open(&self) -> usize {
        self.open.get()
    }

    pub fn set_price(&self, price: u64) {
        let ledger = &mut *self.quota.0.lock();
        ledger.members[self.id].price = price;
        self.quota.summarise(ledger);
        ledger.wake_others(self.id);
    }

    pub fn raise_price(&self, least: u64) {
        if self.quota.0.lock().members[self.id].price < least {
            self.set_price(least);
        }
    }

    /// Whether `messages`, spread over this member's connections and one more, beat another member's price.
    pub fn outbids(&self, messages: u64) -> bool {
        let (summary, bid) = (&self.quota.1, messages / (self.open() as u64 + 1));
        let is_cheapest = summary.cheapest.load(Relaxed) == self.id;
        bid >= LEAST_BID && summary.prices[usize::from(is_cheapest)].load(Relaxed) < bid
    }

    pub fn must_evict(&self) -> bool {
        self.quota.0.lock().victim() == Some(self.id)
    }

    /// How many more connections fit under the cap.
    pub fn free(&self) -> usize {
        self.quota.1.free.load(Relaxed)
    }

    pub fn used(&self, purpose: SlotUse) -> usize {
        self.quota.0.lock().used[purpose as usize]
    }

    pub fn is_awaited(&self) -> bool {
        let ledger = self.quota.0.lock();
        ledger.lines.iter().any(|line| !line.is_empty())
    }
}

impl Drop for QuotaHandle {
    fn drop(&mut self) {
        for purpose in SlotUse::WAITED_FOR {
            self.leave_line(purpose);
        }
        let ledger = &mut *self.quota.0.lock();
        ledger.members.remove(self.id);
        self.quota.summarise(ledger);
    }
}
