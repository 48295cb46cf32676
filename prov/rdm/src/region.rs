//! Registered memory, as its owner sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use hashbrown::HashMap;
use parking_lot::Mutex;
use weft_transport::{Buffers, RemoteAccess, Span};

use crate::op::Error;
use crate::wire::{Target, Targets};

#[derive(Debug)]
pub struct Region {
    pub memory: Span<'static>,
    /// The address that peers use for the first byte.
    pub base: u64,
    pub access: RemoteAccess,
    /// Every remote access yields a completion, so none may go straight to the NIC.
    counted: AtomicBool,
    open: AtomicBool,
}

impl Region {
    pub fn new(memory: Span<'static>, base: u64, access: RemoteAccess) -> Region {
        Region {
            memory,
            base,
            access,
            counted: false.into(),
            open: true.into(),
        }
    }

    pub fn count_accesses(&self) {
        self.counted.store(true, Ordering::Relaxed);
    }

    pub fn is_counted(&self) -> bool {
        self.counted.load(Ordering::Relaxed)
    }
}

/// The offset of `addr..addr + len` in a region of `size` bytes at `base`.
pub(crate) fn offset_in(base: u64, size: u64, addr: u64, len: u64) -> Result<u64, Error> {
    addr.checked_sub(base)
        .filter(|at| *at <= size && len <= size - at)
        .ok_or(Error::OutOfRange)
}

/// A domain's regions by key. Engines that share the table must not run while a region is removed.
#[derive(Clone, Default)]
pub struct Regions(Arc<Mutex<HashMap<u64, Arc<Region>>>>);

impl Regions {
    /// Returns false if the key is taken.
    pub fn insert(&self, key: u64, region: Region) -> bool {
        self.0.lock().try_insert(key, Arc::new(region)).is_ok()
    }

    pub fn get(&self, key: u64) -> Option<Arc<Region>> {
        self.0.lock().get(&key).cloned()
    }

    /// Follow this with [`Engine::revoke`](crate::Engine::revoke) on each engine.
    pub fn remove(&self, key: u64) {
        if let Some(region) = self.0.lock().remove(&key) {
            region.open.store(false, Ordering::Relaxed);
        }
    }

    /// Checks all of a peer's targets before any is touched.
    #[inline(always)]
    pub(crate) fn grant(
        &self,
        targets: &Targets,
        access: RemoteAccess,
        term: Term,
    ) -> Result<Grant, Error> {
        let (table, mut regions, mut counted) = (self.0.lock(), Vec::new(), false);
        let mut span = |target: &Target| {
            let region = table.get(&target.key).ok_or(Error::BadKey)?;
            if !region.access.contains(access) {
                return Err(Error::Forbidden);
            }
            let size = region.memory.len() as u64;
            let at = offset_in(region.base, size, target.addr, target.len)?;
            counted |= region.is_counted();
            if term == Term::Lasting {
                regions.push(region.clone());
            }
            Ok(region.memory.slice(at as usize, target.len as usize))
        };
        let buffers = match targets.list() {
            [target] => Buffers::One(span(target)?),
            list => list.iter().map(span).collect::<Result<_, _>>()?,
        };
        Ok(Grant {
            buffers,
            counted,
            regions,
        })
    }
}

/// How long a [`Grant`] is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Term {
    /// Only during the engine's current call, in which no region can close.
    Call,
    Lasting,
}

/// Memory that a peer's operation may touch for as long as its regions stay open.
pub(crate) struct Grant {
    buffers: Buffers,
    /// One of its regions counts every access.
    pub counted: bool,
    regions: Vec<Arc<Region>>,
}

impl Grant {
    #[inline]
    pub fn buffers(&self) -> Result<&Buffers, Error> {
        let is_open = |region: &Arc<Region>| region.open.load(Ordering::Relaxed);
        let open = self.regions.iter().all(is_open);
        open.then_some(&self.buffers).ok_or(Error::BadKey)
    }
}
