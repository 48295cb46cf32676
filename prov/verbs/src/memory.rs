//! Registered memory, and the budget that it is charged to.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use verbs_sys::*;
use weft_rdm::Span;
use weft_rdm::link::Window;

use crate::Ptr;
use crate::fork::{Protection, let_children_inherit, without_forks};
use crate::host::Host;

/// Marks a window as ours. The low bits of its first key say which rails have a key in the other two.
const WINDOW_TAG: u64 = (b'v' as u64) << 56;

/// The process's pinned memory.
pub struct Pinned {
    pub limit: usize,
    now: AtomicUsize,
    peak: AtomicUsize,
    /// The part of `now` that is the application's memory.
    borrowed: AtomicUsize,
}

impl Pinned {
    pub(crate) fn new() -> Pinned {
        let exempt =
            capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
        let limit = getrlimit(Resource::Memlock)
            .current
            .filter(|_| !exempt)
            .map_or(usize::MAX, |limit| limit as usize);
        Pinned {
            limit,
            now: 0.into(),
            peak: 0.into(),
            borrowed: 0.into(),
        }
    }

    pub fn now(&self) -> usize {
        self.now.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    /// Whether the application's memory may take `bytes` more. Rings need the rest to make any progress.
    pub(crate) fn can_lend(&self, bytes: usize) -> bool {
        self.borrowed.load(Relaxed).saturating_add(bytes) <= self.limit / 4
    }

    pub(crate) fn refusal(&self, bytes: usize) -> String {
        format!(
            "cannot pin {} KiB: RLIMIT_MEMLOCK is {} KiB; raise it with ulimit -l",
            bytes >> 10,
            self.limit >> 10
        )
    }
}

/// The size of the pages that `memory` touches, which is what the kernel charges.
pub(crate) fn footprint(memory: Span) -> usize {
    let page = rustix::param::page_size();
    (memory.addr() as usize % page)
        .saturating_add(memory.len())
        .saturating_add(page - 1)
        / page
        * page
}

/// One registration on one rail.
pub(crate) struct Mr {
    host: &'static Host,
    raw: Ptr<ibv_mr>,
    charge: usize,
    borrowed: bool,
    pub lkey: u32,
    pub rkey: u32,
}

impl Mr {
    /// `borrowed` says that the memory is the application's.
    pub fn new(
        host: &'static Host,
        rail: usize,
        memory: Span<'static>,
        access: u32,
        borrowed: bool,
    ) -> Option<Mr> {
        let (charge, pinned) = (footprint(memory), &host.pinned);
        if borrowed && !pinned.can_lend(charge) {
            return None;
        }
        let protection = Protection::of(host.api);
        let raw = without_forks(|| {
            // SAFETY: the kernel checks the range.
            let raw = unsafe {
                (host.api.ibv_reg_mr)(
                    host.rails[rail].pd.0,
                    memory.ptr().cast(),
                    memory.len(),
                    access as _,
                )
            };
            // The application does not know that its memory is registered, and may well use it in a child.
            if borrowed && protection == Protection::Needless {
                let_children_inherit(memory);
            }
            raw
        });
        // SAFETY: the result is null or a registration.
        let mr = unsafe { raw.as_ref() }?;
        pinned
            .peak
            .fetch_max(pinned.now.fetch_add(charge, Relaxed) + charge, Relaxed);
        pinned
            .borrowed
            .fetch_add(if borrowed { charge } else { 0 }, Relaxed);
        Some(Mr {
            host,
            raw: Ptr(raw),
            charge,
            borrowed,
            lkey: mr.lkey,
            rkey: mr.rkey,
        })
    }

    /// Registers weft's own memory, at the cost of cached registrations if need be.
    pub fn own(host: &'static Host, rail: usize, memory: Span<'static>, access: u32) -> Option<Mr> {
        Mr::new(host, rail, memory, access, false).or_else(|| {
            host.cache.flush();
            Mr::new(host, rail, memory, access, false)
        })
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: this owns the registration.
        without_forks(|| unsafe { (self.host.api.ibv_dereg_mr)(self.raw.0) });
        self.host.pinned.now.fetch_sub(self.charge, Relaxed);
        self.host
            .pinned
            .borrowed
            .fetch_sub(if self.borrowed { self.charge } else { 0 }, Relaxed);
    }
}

/// Application memory, registered on every rail.
pub struct Registration {
    pub(crate) memory: Span<'static>,
    pub(crate) mrs: Vec<Mr>,
}

impl Registration {
    pub(crate) fn new(
        host: &'static Host,
        memory: Span<'static>,
        access: u32,
    ) -> Option<Registration> {
        let mrs = (0..host.rails.len())
            .map(|rail| Mr::new(host, rail, memory, access, true))
            .collect::<Option<_>>()?;
        host.registrations.fetch_add(1, Relaxed);
        Some(Registration { memory, mrs })
    }

    pub(crate) fn window(&self, addr: u64) -> Window {
        let mut keys = [WINDOW_TAG, 0, 0];
        for (rail, mr) in self.mrs.iter().enumerate() {
            keys[0] |= 1 << rail;
            keys[1 + rail / 2] |= u64::from(mr.rkey) << (32 * (rail % 2));
        }
        Window { addr, keys }
    }
}

/// The window's key on one of its owner's rails.
pub(crate) fn rkey(window: &Window, rail: u8) -> Option<u32> {
    let present =
        window.keys[0] >> 56 == WINDOW_TAG >> 56 && rail < 4 && window.keys[0] >> rail & 1 != 0;
    present.then(|| (window.keys[1 + usize::from(rail / 2)] >> (32 * (rail % 2))) as u32)
}
