//! Registrations of whole pages of application memory, kept for as long as the memory monitor vouches for them.
//!
//! Only chores and the progress thread take the cache's lock. An endpoint finds an entry again in its own [`Recent`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::Mapping;
use weft_settings::VerbsSettings;

use crate::fork::Protection;
use crate::monitor::{MemoryMonitor, Snapshot, is_passing};
use crate::mr::{OwnMemory, Registrar, Registration};
use crate::pages::{overlap, whole_pages};
use crate::rail::Rail;

const MAX_ENTRIES: usize = 1024;
/// The most that stays pinned for the cache's sake, even with no limit on locked memory.
const MAX_BYTES: usize = 1 << 30;
/// How many entries that start at or before a buffer are looked at.
const LOOK: usize = 8;
/// A miss pins at most this many times its own pages by merging. Without a limit, a walk through an array would pin
/// all of it again at each step.
const MERGE_FACTOR: u64 = 4;
/// With no cache, copying this much is cheaper than registering it.
const UNCACHED_MINIMUM: u64 = 32 << 10;
/// How often, at most, entries are searched for memory that was given back with no event.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

pub struct MrCache {
    registrar: &'static Registrar,
    locked: Mutex<Contents>,
}

/// An open endpoint. When the last one goes, the cache lets go of the application's memory.
pub struct User(&'static MrCache);

struct Contents {
    monitoring: Monitoring,
    entries: Entries,
    next_review: Instant,
    users: usize,
}

enum Monitoring {
    Off,
    /// The monitor starts on first use.
    Wanted(VerbsSettings),
    On(MemoryMonitor),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    start: u64,
    end: u64,
    access: u32,
}

impl Key {
    fn range(self) -> Range<u64> {
        self.start..self.end
    }

    fn with(self, other: Key) -> Key {
        Key {
            start: self.start.min(other.start),
            end: self.end.max(other.end),
            ..self
        }
    }
}

pub struct Entry {
    key: Key,
    registration: Arc<Registration>,
    snapshot: Snapshot,
    /// What it pins, on all rails together.
    charge: usize,
    last_used: AtomicU64,
    /// The transfer that it was made for has outlived its making, so its memory was not freed meanwhile.
    is_confirmed: AtomicBool,
    is_dropped: AtomicBool,
}

impl Entry {
    /// Whether it still has the pages of `wanted`, as far as changes have been taken from the monitor.
    fn holds(&self, wanted: &Range<u64>) -> bool {
        self.last_used.store(weft_os::monotonic_nanos(), Relaxed);
        self.snapshot.is_unchanged(wanted)
    }
}

/// The entries of `map` that cover `wanted` and allow `access`.
fn covering<'a, V>(
    map: &'a BTreeMap<Key, V>,
    wanted: &Range<u64>,
    access: u32,
) -> impl Iterator<Item = &'a V> {
    let (start, end) = (wanted.start, wanted.end);
    let last = Key {
        start,
        end: u64::MAX,
        access: u32::MAX,
    };
    let nearest = map.range(..=last).rev().take(LOOK);
    let fits = move |key: &Key| end <= key.end && key.access & access == access;
    nearest
        .filter(move |(key, _)| fits(key))
        .map(|(_, value)| value)
}

pub enum Found {
    Cached(Arc<Entry>),
    Uncached(Arc<Registration>),
}

/// The entries that one endpoint has used.
#[derive(Default)]
pub struct Recent(BTreeMap<Key, Weak<Entry>>);

impl Recent {
    pub fn find(&self, wanted: &Range<u64>, access: u32) -> Option<Arc<Registration>> {
        let entry = covering(&self.0, wanted, access).find_map(Weak::upgrade)?;
        let is_fresh =
            entry.holds(wanted) && entry.snapshot.is_up_to_date() && !entry.is_dropped.load(SeqCst);
        is_fresh.then(|| entry.registration.clone())
    }

    /// Takes what was found for a transfer that is still under way.
    pub fn accept(&mut self, found: &Found) -> Arc<Registration> {
        let entry = match found {
            Found::Cached(entry) => entry,
            Found::Uncached(registration) => return registration.clone(),
        };
        entry.is_confirmed.store(true, SeqCst);
        if self.0.insert(entry.key, Arc::downgrade(entry)).is_none() {
            self.0.retain(|_, entry| entry.strong_count() > 0);
        }
        entry.registration.clone()
    }
}

#[derive(Default)]
struct Entries {
    all: BTreeMap<Key, Arc<Entry>>,
    /// How many changes the monitor has told of.
    changes: u64,
}

/// A registration that may become an entry.
struct Plan {
    key: Key,
    /// The entries that it takes in.
    merged: Vec<Arc<Entry>>,
    changes: u64,
}

impl MrCache {
    pub fn new(registrar: &'static Registrar, settings: &VerbsSettings) -> MrCache {
        let monitoring = if settings.cache_registrations {
            Monitoring::Wanted(settings.clone())
        } else {
            Monitoring::Off
        };
        let locked = Mutex::new(Contents {
            monitoring,
            entries: Entries::default(),
            next_review: Instant::now(),
            users: 0,
        });
        MrCache { registrar, locked }
    }

    pub fn add_user(&'static self) -> User {
        self.locked.lock().users += 1;
        User(self)
    }

    /// Deregisters the pages that the application has given back, unless the cache is busy.
    pub fn drop_stale(&self) {
        if let Some(mut contents) = self.locked.try_lock() {
            contents.drop_stale();
        }
    }

    /// A registration that covers `wanted` and allows `access`.
    ///
    /// # Safety
    /// As for [`Registrar::register`].
    pub unsafe fn get(&self, wanted: &Range<u64>, access: u32) -> Option<Found> {
        let mut contents = self.locked.lock();
        if let Some(entry) = contents.reuse(wanted, access) {
            return Some(Found::Cached(entry));
        }
        let plan = contents.plan(wanted, access, self.registrar);
        drop(contents);
        if let Some(plan) = plan
            // SAFETY: the caller's promise, and an entry is used again only if its pages are the same.
            && let Some(registration) = unsafe { self.bypass(&plan.key.range(), plan.key.access) }
        {
            let charge = self.registrar.charge(&plan.key.range());
            let entry = self.locked.lock().keep(plan, charge, &registration);
            return Some(entry.map_or(Found::Uncached(registration), Found::Cached));
        }
        if wanted.end - wanted.start < UNCACHED_MINIMUM {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { self.bypass(wanted, access) }.map(Found::Uncached)
    }

    /// A registration that ends when it is dropped. Idle entries make way within the limit on locked memory, unless
    /// all of them would not be enough.
    ///
    /// # Safety
    /// As for [`Registrar::register`].
    pub unsafe fn bypass(&self, memory: &Range<u64>, access: u32) -> Option<Arc<Registration>> {
        let (mut contents, charge) = (self.locked.lock(), self.registrar.charge(memory));
        contents.drop_stale();
        while !self.registrar.has_room(charge) {
            let idle = contents.entries.charge(is_idle);
            if !self.registrar.has_room(charge.saturating_sub(idle)) {
                return None;
            }
            contents.entries.drop_oldest(is_idle)?;
        }
        drop(contents);
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(memory, access) }.map(Arc::new)
    }

    /// New registered memory for weft itself, at the cost of all cached registrations if need be.
    pub fn allocate(&self, rail: &'static Rail, size: usize, access: u32) -> Option<OwnMemory> {
        let register = |mapping| self.registrar.register_own(rail, mapping, access);
        let memory = register(Mapping::private(size).ok()?).or_else(|mapping| {
            self.locked.lock().entries.drop_where(|_| true);
            register(mapping)
        });
        memory.ok()
    }
}

fn is_idle(entry: &Arc<Entry>) -> bool {
    Arc::strong_count(entry) == 1 && Arc::strong_count(&entry.registration) == 1
}

impl Drop for User {
    fn drop(&mut self) {
        let contents = &mut *self.0.locked.lock();
        contents.users -= 1;
        if contents.users == 0
            && let Monitoring::On(monitor) = &mut contents.monitoring
        {
            contents.entries.drop_overlapping(&(0..u64::MAX));
            monitor.release();
        }
    }
}

impl Monitoring {
    fn start(settings: &VerbsSettings, protection: Protection) -> Monitoring {
        if protection == Protection::Needed {
            log::info!(
                "libibverbs hides registered memory from forked children, so registrations are not cached"
            );
            return Monitoring::Off;
        }
        match MemoryMonitor::start(settings) {
            Ok(monitor) => Monitoring::On(monitor),
            Err(error) if is_passing(&error) => {
                log::debug!("the registration cache cannot start yet: {error}");
                Monitoring::Wanted(settings.clone())
            }
            Err(error) => {
                log::error!(
                    "each long message registers its buffer anew, since userfaultfd is not available ({error}); allow it, or set FI_WEFT_MR_CACHE=no to accept that"
                );
                Monitoring::Off
            }
        }
    }

    fn monitor(&mut self) -> Option<&mut MemoryMonitor> {
        match self {
            Monitoring::On(monitor) => Some(monitor),
            Monitoring::Off | Monitoring::Wanted(_) => None,
        }
    }
}

impl Contents {
    fn reuse(&mut self, wanted: &Range<u64>, access: u32) -> Option<Arc<Entry>> {
        let monitor = self.monitoring.monitor()?;
        let found = covering(&self.entries.all, wanted, access)
            .find(|entry| entry.is_confirmed.load(SeqCst));
        let found = found.cloned();
        if let Some(entry) = found.as_ref().filter(|entry| !entry.holds(wanted)) {
            self.entries.drop_where(|other| other.key == entry.key);
        }
        monitor.take_changes(|changed| self.entries.drop_overlapping(changed));
        found.filter(|entry| !entry.is_dropped.load(SeqCst))
    }

    /// What to register for `wanted`, if it looks fit for the cache.
    fn plan(&mut self, wanted: &Range<u64>, access: u32, registrar: &Registrar) -> Option<Plan> {
        if let Monitoring::Wanted(settings) = &self.monitoring {
            let protection = Protection::of(registrar.rails()[0].api);
            self.monitoring = Monitoring::start(settings, protection);
        }
        let monitor = self.monitoring.monitor()?;
        let (Range { start, end }, access) = (whole_pages(wanted), access | monitor.extra_access());
        let (mut key, mut merged) = (Key { start, end, access }, Vec::new());
        for entry in self.entries.all.values() {
            let union = key.with(entry.key);
            if entry.key.access == access
                && overlap(&entry.key.range(), &(start..end))
                && union.end - union.start <= MERGE_FACTOR * (end - start)
                && registrar.has_room(registrar.charge(&union.range()))
                && entry.is_confirmed.load(SeqCst)
                && entry.snapshot.is_unchanged(&entry.key.range())
            {
                key = union;
                merged.push(entry.clone());
            }
        }
        let is_fit = registrar.charge(&key.range()) <= MAX_BYTES
            && monitor.admit(&key.range(), |changed| {
                self.entries.drop_overlapping(changed)
            });
        // What has changed so far cannot affect pages that are pinned later.
        monitor.take_changes(|changed| self.entries.drop_overlapping(changed));
        is_fit.then_some(Plan {
            key,
            merged,
            changes: self.entries.changes,
        })
    }

    /// Keeps a new registration, if its pages turn out to be fit. No transfer holds on to those of merged entries,
    /// so they must be seen to have stayed.
    fn keep(&mut self, plan: Plan, charge: usize, new: &Arc<Registration>) -> Option<Arc<Entry>> {
        let Plan {
            key,
            merged,
            changes,
        } = plan;
        let snapshot = self.monitoring.monitor()?.snapshot(&key.range())?;
        // The event for `MADV_DONTNEED` comes before the pages go, so the new pin may have caught the old ones.
        let has_stayed =
            |old: &Arc<Entry>| !old.is_dropped.load(SeqCst) && snapshot.agrees_with(&old.snapshot);
        if changes != self.entries.changes || !merged.iter().all(has_stayed) {
            return None;
        }
        let entry = Arc::new(Entry {
            key,
            registration: new.clone(),
            snapshot,
            charge,
            last_used: weft_os::monotonic_nanos().into(),
            is_confirmed: false.into(),
            is_dropped: false.into(),
        });
        self.entries.insert(entry.clone());
        Some(entry)
    }

    fn drop_stale(&mut self) {
        let Some(monitor) = self.monitoring.monitor() else {
            return;
        };
        monitor.take_changes(|changed| self.entries.drop_overlapping(changed));
        if !monitor.has_events() && Instant::now() >= self.next_review {
            self.next_review = Instant::now() + REVIEW_INTERVAL;
            self.entries.drop_where(|entry| {
                let middle = entry.key.start.midpoint(entry.key.end);
                !entry.snapshot.is_unchanged(&(middle..middle + 1))
            });
        }
    }
}

impl Entries {
    /// Only the cache's own entries count against its limits: rings and regions do not.
    fn insert(&mut self, entry: Arc<Entry>) {
        let key = entry.key;
        self.drop_where(|other| other.key.access == key.access && key.with(other.key) == key);
        self.all.insert(key, entry);
        while self.all.len() > MAX_ENTRIES || self.charge(|_| true) > MAX_BYTES {
            self.drop_oldest(|_| true);
        }
    }

    fn charge(&self, counts: impl Fn(&Arc<Entry>) -> bool) -> usize {
        let counted = self.all.values().filter(|entry| counts(entry));
        counted.map(|entry| entry.charge).sum()
    }

    fn drop_where(&mut self, must_go: impl Fn(&Entry) -> bool) {
        self.all.retain(|_, entry| {
            let goes = must_go(entry);
            if goes {
                entry.is_dropped.store(true, SeqCst);
            }
            !goes
        });
    }

    fn drop_oldest(&mut self, may_go: impl Fn(&Arc<Entry>) -> bool) -> Option<()> {
        let candidates = self.all.values().filter(|entry| may_go(entry));
        let oldest = candidates
            .min_by_key(|entry| entry.last_used.load(Relaxed))?
            .key;
        Some(self.drop_where(|entry| entry.key == oldest))
    }

    fn drop_overlapping(&mut self, changed: &Range<u64>) {
        self.changes += 1;
        self.drop_where(|entry| overlap(&entry.key.range(), changed));
    }
}
