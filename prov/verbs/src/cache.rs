//! Registrations of application memory, kept for as long as userfaultfd vouches for their pages.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use verbs_sys::IBV_ACCESS_LOCAL_WRITE;
use weft_rdm::Span;

use crate::host::Host;
use crate::memory::{Registration, footprint};
use crate::watch::{Watch, overlap};

const MAX_ENTRIES: usize = 1024;
/// The most that stays pinned for the cache's sake, even with no limit on locked memory.
const MAX_BYTES: usize = 1 << 30;
/// How many entries that start at or before a buffer are looked at.
const LOOK: usize = 4;
/// With no cache, copying this much is cheaper than registering it.
const UNCACHED_MINIMUM: usize = 32 << 10;

pub struct Cache(Mutex<State>);

struct State {
    /// Started on first use. `Some(None)` means that there is none.
    watch: Option<Option<Watch>>,
    /// By start address, length and access, with the time of last use.
    entries: BTreeMap<(u64, usize, u32), (Arc<Registration>, u64)>,
    clock: u64,
}

fn range(memory: Span) -> Range<u64> {
    memory.addr()..memory.addr().saturating_add(memory.len() as u64)
}

impl Cache {
    pub fn new(enabled: bool) -> Cache {
        Cache(Mutex::new(State { watch: (!enabled).then_some(None), entries: BTreeMap::new(), clock: 0 }))
    }

    pub fn flush(&self) {
        self.0.lock().entries.clear();
    }

    /// Unpins the pages that the application has given back.
    pub fn tidy(&self) {
        self.0.lock().drop_changed();
    }

    /// A registration that covers `memory` and allows `access`.
    pub fn get(&self, host: &'static Host, memory: Span<'static>, access: u32) -> Option<Arc<Registration>> {
        let state = &mut *self.0.lock();
        let wanted = range(memory);
        // The order matters: a change that is no longer under way is in the log.
        let steady =
            !state.entries.is_empty() && state.watch.iter().flatten().any(|watch| watch.is_steady(wanted.start));
        state.drop_changed();
        state.clock += 1;
        let mut nearest = state.entries.range_mut(..=(wanted.start, usize::MAX, u32::MAX)).rev().take(LOOK);
        let fits = |entry: &Registration| wanted.end <= range(entry.memory).end && entry.access & access == access;
        if steady && let Some((_, (entry, used))) = nearest.find(|(_, (entry, _))| fits(entry)) {
            *used = state.clock;
            return Some(entry.clone());
        }

        let watch = state.watch.get_or_insert_with(|| {
            Watch::start().or_else(|| {
                log::info!("userfaultfd is not available, so registrations are not cached");
                None
            })
        });
        let cacheable = memory.len() <= MAX_BYTES && watch.as_mut().is_some_and(|watch| watch.cover(&wanted));
        state.make_room(host, footprint(memory).saturating_mul(host.rails.len()));
        // Write access makes the kernel give the process its own pages now, not at its next store.
        if cacheable && let Some(entry) = Registration::new(host, memory, access | IBV_ACCESS_LOCAL_WRITE).map(Arc::new)
        {
            state.entries.insert((wanted.start, memory.len(), entry.access), (entry.clone(), state.clock));
            return Some(entry);
        }
        (memory.len() >= UNCACHED_MINIMUM).then(|| Registration::new(host, memory, access).map(Arc::new))?
    }

    /// A registration that ends when it is dropped.
    pub fn bypass(&self, host: &'static Host, memory: Span<'static>, access: u32) -> Option<Arc<Registration>> {
        self.0.lock().make_room(host, footprint(memory).saturating_mul(host.rails.len()));
        Registration::new(host, memory, access).map(Arc::new)
    }
}

impl State {
    fn drop_changed(&mut self) {
        if let Some(Some(watch)) = &mut self.watch {
            watch.changes(|changed| self.entries.retain(|_, (entry, _)| !overlap(&range(entry.memory), changed)));
        }
    }

    /// Drops the least recently used entries until `bytes` more fit, unless they never can.
    fn make_room(&mut self, host: &Host, bytes: usize) {
        let crowded = |count: usize| {
            count >= MAX_ENTRIES || !host.pinned.can_lend(bytes) || host.pinned.now() + bytes > MAX_BYTES
        };
        while bytes <= (host.pinned.limit / 4).min(MAX_BYTES)
            && crowded(self.entries.len())
            && let Some((oldest, _)) = self.entries.iter().min_by_key(|(_, (_, used))| *used)
        {
            let oldest = *oldest;
            self.entries.remove(&oldest);
        }
    }
}
