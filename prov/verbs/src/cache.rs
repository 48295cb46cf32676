//! Registrations of application memory, kept for as long as the memory monitor vouches for their pages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use weft_rdm::{SECOND, Span, Time};

use crate::fork::Protection;
use crate::host::Host;
use crate::memory::{Registration, footprint};
use crate::monitor::{Monitor, Snapshot, is_passing};
use crate::watch::overlap;

const MAX_ENTRIES: usize = 1024;
/// The most that stays pinned for the cache's sake, even with no limit on locked memory.
const MAX_BYTES: usize = 1 << 30;
/// How many entries that start at or before a buffer are looked at.
const LOOK: usize = 4;
/// With no cache, copying this much is cheaper than registering it.
const UNCACHED_MINIMUM: usize = 32 << 10;
/// How often entries are searched for memory that was given back with no event.
const SWEEP_INTERVAL: Time = SECOND;

pub struct Cache(Mutex<State>);

/// An open endpoint. When the last one goes, the cache lets go of the application's memory.
pub struct User(&'static Cache);

struct State {
    enabled: bool,
    /// Started on first use.
    monitor: Option<Monitor>,
    entries: Entries,
    clock: u64,
    next_sweep: Time,
    users: usize,
}

/// Start address, length and access.
type Key = (u64, usize, u32);

struct Entry {
    registration: Arc<Registration>,
    snapshot: Snapshot,
    /// What it pins, on all rails together.
    charge: usize,
    last_used: u64,
}

#[derive(Default)]
struct Entries(BTreeMap<Key, Entry>);

fn range(memory: Span) -> Range<u64> {
    memory.addr()..memory.addr().saturating_add(memory.len() as u64)
}

fn charge(host: &Host, memory: Span) -> usize {
    footprint(memory).saturating_mul(host.rails.len())
}

impl Cache {
    pub fn new(enabled: bool) -> Cache {
        Cache(Mutex::new(State {
            enabled,
            monitor: None,
            entries: Entries::default(),
            clock: 0,
            next_sweep: 0,
            users: 0,
        }))
    }

    pub fn add_user(&'static self) -> User {
        self.0.lock().users += 1;
        User(self)
    }

    pub fn flush(&self) {
        self.0.lock().entries.0.clear();
    }

    /// Unpins the pages that the application has given back.
    pub fn tidy(&self) {
        self.0.lock().tidy();
    }

    /// A registration that covers `memory` and allows `access`.
    pub fn get(
        &self,
        host: &'static Host,
        memory: Span<'static>,
        access: u32,
    ) -> Option<Arc<Registration>> {
        let state = &mut *self.0.lock();
        state.clock += 1;
        if let Some(registration) = state
            .reuse(&range(memory), access)
            .or_else(|| state.add(host, memory, access))
        {
            return Some(registration);
        }
        if memory.len() < UNCACHED_MINIMUM {
            return None;
        }
        state.register(host, memory, access)
    }

    /// A registration that ends when it is dropped.
    pub fn bypass(
        &self,
        host: &'static Host,
        memory: Span<'static>,
        access: u32,
    ) -> Option<Arc<Registration>> {
        self.0.lock().register(host, memory, access)
    }
}

impl Drop for User {
    fn drop(&mut self) {
        let state = &mut *self.0.0.lock();
        state.users -= 1;
        if state.users == 0
            && let Some(monitor) = &mut state.monitor
        {
            state.entries.0.clear();
            monitor.release();
        }
    }
}

impl State {
    fn reuse(&mut self, wanted: &Range<u64>, access: u32) -> Option<Arc<Registration>> {
        let monitor = self.monitor.as_mut()?;
        let found = self.entries.find(wanted, access);
        if let Some(key) = found
            && !monitor.is_unchanged(&self.entries.0[&key].snapshot, wanted)
        {
            self.entries.0.remove(&key);
        }
        monitor.changes(|changed| self.entries.drop_overlapping(changed));
        let entry = self.entries.0.get_mut(&found?)?;
        entry.last_used = self.clock;
        Some(entry.registration.clone())
    }

    /// Registers `memory` if it looks fit for the cache, and keeps the registration if it is.
    fn add(
        &mut self,
        host: &'static Host,
        memory: Span<'static>,
        access: u32,
    ) -> Option<Arc<Registration>> {
        let (wanted, charge) = (range(memory), charge(host, memory));
        if charge > MAX_BYTES {
            return None;
        }
        self.start_monitor(host);
        let access = access
            | self
                .monitor
                .as_mut()?
                .admit(&wanted, |changed| self.entries.drop_overlapping(changed))?;
        let registration = self.register(host, memory, access)?;
        if let Some(snapshot) = self
            .monitor
            .as_ref()
            .and_then(|monitor| monitor.snapshot(&wanted))
        {
            let entry = Entry {
                registration: registration.clone(),
                snapshot,
                charge,
                last_used: self.clock,
            };
            self.entries
                .insert((wanted.start, memory.len(), access), entry);
        }
        Some(registration)
    }

    fn start_monitor(&mut self, host: &Host) {
        if !self.enabled || self.monitor.is_some() {
            return;
        }
        if Protection::of(host.api) == Protection::Needed {
            log::info!(
                "libibverbs hides registered memory from forked children, so registrations are not cached"
            );
            self.enabled = false;
            return;
        }
        match Monitor::start(&host.options) {
            Ok(monitor) => self.monitor = Some(monitor),
            Err(error) if is_passing(&error) => {
                log::debug!("the registration cache cannot start yet: {error}")
            }
            Err(error) => {
                log::info!(
                    "userfaultfd is not available ({error}), so registrations are not cached"
                );
                self.enabled = false;
            }
        }
    }

    /// Registers `memory`. Idle entries make way for it in the pin budget, unless all of them would not be enough.
    fn register(
        &mut self,
        host: &'static Host,
        memory: Span<'static>,
        access: u32,
    ) -> Option<Arc<Registration>> {
        self.tidy();
        let charge = charge(host, memory);
        let is_idle = |entry: &Entry| Arc::strong_count(&entry.registration) == 1;
        while !host.pinned.can_lend(charge) {
            if !host
                .pinned
                .can_lend(charge.saturating_sub(self.entries.charge(is_idle)))
            {
                return None;
            }
            self.entries.drop_oldest(is_idle)?;
        }
        Registration::new(host, memory, access).map(Arc::new)
    }

    fn tidy(&mut self) {
        let Some(monitor) = &mut self.monitor else {
            return;
        };
        monitor.changes(|changed| self.entries.drop_overlapping(changed));
        let now = weft_os::now();
        if matches!(monitor, Monitor::Frames(_)) && now >= self.next_sweep {
            self.next_sweep = now + SWEEP_INTERVAL;
            self.entries.0.retain(|(start, len, _), entry| {
                let middle = start + *len as u64 / 2;
                monitor.is_unchanged(&entry.snapshot, &(middle..middle + 1))
            });
        }
    }
}

impl Entries {
    fn find(&self, wanted: &Range<u64>, access: u32) -> Option<Key> {
        let nearest = self
            .0
            .range(..=(wanted.start, usize::MAX, u32::MAX))
            .rev()
            .take(LOOK);
        nearest.map(|(key, _)| *key).find(|(start, len, allowed)| {
            wanted.end <= start + *len as u64 && allowed & access == access
        })
    }

    /// Only the cache's own entries count against its limits: rings and leases do not.
    fn insert(&mut self, key: Key, entry: Entry) {
        self.0.insert(key, entry);
        while self.0.len() > MAX_ENTRIES || self.charge(|_| true) > MAX_BYTES {
            self.drop_oldest(|_| true);
        }
    }

    fn charge(&self, counts: impl Fn(&Entry) -> bool) -> usize {
        self.0
            .values()
            .filter(|entry| counts(entry))
            .map(|entry| entry.charge)
            .sum()
    }

    fn drop_oldest(&mut self, may_go: impl Fn(&Entry) -> bool) -> Option<Entry> {
        let oldest = *self
            .0
            .iter()
            .filter(|(_, entry)| may_go(entry))
            .min_by_key(|(_, entry)| entry.last_used)?
            .0;
        self.0.remove(&oldest)
    }

    fn drop_overlapping(&mut self, changed: &Range<u64>) {
        self.0
            .retain(|_, entry| !overlap(&range(entry.registration.memory), changed));
    }
}
