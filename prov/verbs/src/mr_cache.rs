//! Registrations of application memory, kept for as long as the memory monitor vouches for their pages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::Mapping;
use weft_settings::VerbsSettings;
use weft_transport::Span;

use crate::fork::Protection;
use crate::monitor::{MemoryMonitor, Snapshot, is_passing};
use crate::mr::{OwnMemory, Registrar, Registration};
use crate::pages::{overlap, range_of};
use crate::rail::Rail;

const MAX_ENTRIES: usize = 1024;
/// The most that stays pinned for the cache's sake, even with no limit on locked memory.
const MAX_BYTES: usize = 1 << 30;
/// How many entries that start at or before a buffer are looked at.
const LOOK: usize = 4;
/// With no cache, copying this much is cheaper than registering it.
const UNCACHED_MINIMUM: usize = 32 << 10;
/// How often entries are searched for memory that was given back with no event.
const REVIEW_INTERVAL: Duration = Duration::from_secs(1);

pub struct MrCache {
    registrar: &'static Registrar,
    locked: Mutex<Contents>,
}

/// An open endpoint. When the last one goes, the cache lets go of the application's memory.
pub struct User(&'static MrCache);

struct Contents {
    monitoring: Monitoring,
    entries: Entries,
    clock: u64,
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

struct Entry {
    registration: Arc<Registration>,
    snapshot: Snapshot,
    /// What it pins, on all rails together.
    charge: usize,
    last_used: u64,
}

#[derive(Default)]
struct Entries(BTreeMap<Key, Entry>);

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
            clock: 0,
            next_review: Instant::now(),
            users: 0,
        });
        MrCache { registrar, locked }
    }

    pub fn add_user(&'static self) -> User {
        self.locked.lock().users += 1;
        User(self)
    }

    /// Deregisters the pages that the application has given back.
    pub fn drop_stale(&self) {
        self.locked.lock().drop_stale();
    }

    /// A registration that covers `memory` and allows `access`.
    ///
    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn get(&self, memory: Span, access: u32) -> Option<Arc<Registration>> {
        let contents = &mut *self.locked.lock();
        let wanted = range_of(memory);
        contents.clock += 1;
        if let Some(registration) = contents.reuse(&wanted, access) {
            return Some(registration);
        }
        let charge = self.registrar.charge(memory);
        if charge <= MAX_BYTES
            && let Some(more) = contents.admit(&wanted, self.registrar)
            // SAFETY: the caller's promise, and an entry is used again only if its pages are the same.
            && let Some(registration) = unsafe { self.register(contents, memory, access | more) }
        {
            contents.keep(&wanted, access | more, charge, &registration);
            return Some(registration);
        }
        if memory.len() < UNCACHED_MINIMUM {
            return None;
        }
        // SAFETY: the caller's promise.
        unsafe { self.register(contents, memory, access) }
    }

    /// A registration that ends when it is dropped.
    ///
    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn bypass(&self, memory: Span, access: u32) -> Option<Arc<Registration>> {
        // SAFETY: the caller's promise.
        unsafe { self.register(&mut self.locked.lock(), memory, access) }
    }

    /// Idle entries make way within the limit on locked memory, unless all of them would not be enough.
    ///
    /// # Safety
    /// As for [`Registrar::register`].
    unsafe fn register(
        &self,
        contents: &mut Contents,
        memory: Span,
        access: u32,
    ) -> Option<Arc<Registration>> {
        contents.drop_stale();
        let charge = self.registrar.charge(memory);
        let is_idle = |entry: &Entry| Arc::strong_count(&entry.registration) == 1;
        while !self.registrar.has_room(charge) {
            let idle = contents.entries.charge(is_idle);
            if !self.registrar.has_room(charge.saturating_sub(idle)) {
                return None;
            }
            contents.entries.drop_oldest(is_idle)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(memory, access) }.map(Arc::new)
    }

    /// New registered memory for weft itself, at the cost of all cached registrations if need be.
    pub fn allocate(&self, rail: &'static Rail, size: usize, access: u32) -> Option<OwnMemory> {
        let register = |mapping| self.registrar.register_own(rail, mapping, access);
        let memory = register(Mapping::private(size).ok()?).or_else(|mapping| {
            self.locked.lock().entries.0.clear();
            register(mapping)
        });
        memory.ok()
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let contents = &mut *self.0.locked.lock();
        contents.users -= 1;
        if contents.users == 0
            && let Monitoring::On(monitor) = &mut contents.monitoring
        {
            contents.entries.0.clear();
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
                log::info!(
                    "userfaultfd is not available ({error}), so registrations are not cached"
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
    fn reuse(&mut self, wanted: &Range<u64>, access: u32) -> Option<Arc<Registration>> {
        let monitor = self.monitoring.monitor()?;
        let found = self.entries.find(wanted, access);
        if let Some(key) = found
            && !monitor.is_unchanged(&self.entries.0[&key].snapshot, wanted)
        {
            self.entries.0.remove(&key);
        }
        monitor.take_changes(|changed| self.entries.drop_overlapping(changed));
        let entry = self.entries.0.get_mut(&found?)?;
        entry.last_used = self.clock;
        Some(entry.registration.clone())
    }

    /// If `range` looks fit for the cache, the access that its registration must add.
    fn admit(&mut self, range: &Range<u64>, registrar: &Registrar) -> Option<u32> {
        if let Monitoring::Wanted(settings) = &self.monitoring {
            let protection = Protection::of(registrar.rails()[0].api);
            self.monitoring = Monitoring::start(settings, protection);
        }
        let monitor = self.monitoring.monitor()?;
        monitor.admit(range, |changed| self.entries.drop_overlapping(changed))
    }

    /// Keeps a new registration, if its pages turn out to be fit.
    fn keep(&mut self, range: &Range<u64>, access: u32, charge: usize, new: &Arc<Registration>) {
        if let Some(monitor) = self.monitoring.monitor()
            && let Some(snapshot) = monitor.snapshot(range)
        {
            let Range { start, end } = *range;
            let entry = Entry {
                registration: new.clone(),
                snapshot,
                charge,
                last_used: self.clock,
            };
            self.entries.insert(Key { start, end, access }, entry);
        }
    }

    fn drop_stale(&mut self) {
        let Some(monitor) = self.monitoring.monitor() else {
            return;
        };
        monitor.take_changes(|changed| self.entries.drop_overlapping(changed));
        if !monitor.has_events() && Instant::now() >= self.next_review {
            self.next_review = Instant::now() + REVIEW_INTERVAL;
            self.entries.0.retain(|key, entry| {
                let middle = key.start.midpoint(key.end);
                monitor.is_unchanged(&entry.snapshot, &(middle..middle + 1))
            });
        }
    }
}

impl Entries {
    fn find(&self, wanted: &Range<u64>, access: u32) -> Option<Key> {
        let last = Key {
            start: wanted.start,
            end: u64::MAX,
            access: u32::MAX,
        };
        let mut nearest = self.0.range(..=last).rev().take(LOOK).map(|(key, _)| *key);
        nearest.find(|key| wanted.end <= key.end && key.access & access == access)
    }

    /// Only the cache's own entries count against its limits: rings and regions do not.
    fn insert(&mut self, key: Key, entry: Entry) {
        self.0.insert(key, entry);
        while self.0.len() > MAX_ENTRIES || self.charge(|_| true) > MAX_BYTES {
            self.drop_oldest(|_| true);
        }
    }

    fn charge(&self, counts: impl Fn(&Entry) -> bool) -> usize {
        let counted = self.0.values().filter(|entry| counts(entry));
        counted.map(|entry| entry.charge).sum()
    }

    fn drop_oldest(&mut self, may_go: impl Fn(&Entry) -> bool) -> Option<Entry> {
        let candidates = self.0.iter().filter(|(_, entry)| may_go(entry));
        let (&oldest, _) = candidates.min_by_key(|(_, entry)| entry.last_used)?;
        self.0.remove(&oldest)
    }

    fn drop_overlapping(&mut self, changed: &Range<u64>) {
        self.0
            .retain(|key, _| !overlap(&(key.start..key.end), changed));
    }
}
