//! Registered memory, as its owner sees it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};

use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use weft_transport::{Backing, Buffers, DeviceBuffers, Extent, Host, RemoteAccess, Span, View};

use crate::op::Error;
use crate::wire::{Target, Targets};

/// How many regions that start at or before a buffer are looked at.
const LOOK: usize = 16;
/// How many regions an engine remembers by address, and how many buffers that are in none.
const RECENT_EXTENTS: usize = 64;
const RECENT_STRAYS: usize = 1024;

/// What the application has promised about a region's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pages {
    /// They stay the same while the region is open.
    Fixed,
    MayChange,
}

/// How to reach memory that may not be mapped. Neither function faults.
#[derive(Debug)]
pub struct CheckedAccess {
    /// Copies between two ranges of one length, and returns whether that worked.
    pub copy: fn(Span, View) -> bool,
    pub is_writable: fn(Span) -> bool,
}

#[derive(Debug)]
pub struct Region {
    /// One range of the application's.
    pub memory: Buffers,
    /// The address that peers use for the first byte.
    pub base: u64,
    pub access: RemoteAccess,
    /// For a region that may have holes. Such a region is never pinned whole.
    pub checked: Option<&'static CheckedAccess>,
    /// If not 0, every remote write yields a completion.
    counter: AtomicU16,
    open: AtomicBool,
}

impl Region {
    pub fn new(memory: impl Into<Buffers>, base: u64, access: RemoteAccess) -> Region {
        Region {
            memory: memory.into(),
            base,
            access,
            checked: None,
            counter: 0.into(),
            open: true.into(),
        }
    }

    /// Makes it a region that may have holes.
    pub fn checked_by(self, checked: &'static CheckedAccess) -> Region {
        let checked = Some(checked);
        Region { checked, ..self }
    }

    /// `counter` is not 0, and comes back in each completion.
    pub fn count_accesses(&self, counter: u16) {
        self.counter.store(counter, Relaxed);
    }

    pub fn counter(&self) -> u16 {
        self.counter.load(Relaxed)
    }
}

/// The offset of `addr..addr + len` in a region of `size` bytes at `base`.
pub(crate) fn offset_in(base: u64, size: u64, addr: u64, len: u64) -> Result<u64, Error> {
    addr.checked_sub(base)
        .filter(|at| *at <= size && len <= size - at)
        .ok_or(Error::OutOfRange)
}

fn contains(whole: Span, part: Span) -> bool {
    offset_in(
        whole.addr(),
        whole.len() as u64,
        part.addr(),
        part.len() as u64,
    )
    .is_ok()
}

/// A region with fixed pages. Holding the region shows [`Regions::remove`] that an engine has it.
type Fixed = (Arc<Region>, Arc<Extent>);

#[derive(Default)]
struct Table {
    /// Each with the count of insertions that it had.
    by_key: HashMap<u64, (Arc<Region>, u64)>,
    /// By address, and then by that count.
    fixed: BTreeMap<(u64, u64), Fixed>,
}

#[derive(Default)]
struct Shared {
    table: Mutex<Table>,
    insertions: AtomicU64,
    /// How many regions have fixed pages.
    fixed: AtomicU64,
}

/// A domain's regions. Its engines come here once for each, and then use their [`RegionCache`].
#[derive(Clone, Default)]
pub struct Regions(Arc<Shared>);

fn extent_of(memory: Span<'static>) -> Arc<Extent> {
    Extent::new(memory, Backing::Host).into()
}

impl Regions {
    /// Returns false if the key is taken.
    pub fn insert(&self, key: u64, region: Region, pages: Pages) -> bool {
        let (mut table, region) = (self.0.table.lock(), Arc::new(region));
        let serial = self.0.insertions.fetch_add(1, Relaxed);
        let is_new = table
            .by_key
            .try_insert(key, (region.clone(), serial))
            .is_ok();
        if let Buffers::One(memory) = region.memory
            && is_new
            && pages == Pages::Fixed
            && region.checked.is_none()
        {
            let (place, extent) = ((memory.addr(), serial), extent_of(memory));
            table.fixed.insert(place, (region, extent));
            self.0.fixed.fetch_add(1, Relaxed);
        }
        is_new
    }

    pub fn get(&self, key: u64) -> Option<Arc<Region>> {
        Some(self.0.table.lock().by_key.get(&key)?.0.clone())
    }

    /// The region has new pages. Follow this with [`Engine::revoke`](crate::Engine::revoke) on each engine, and then
    /// drop the result, which unpins the old ones.
    pub fn refresh(&self, key: u64) -> impl Sized + use<> {
        let mut table = self.0.table.lock();
        let place = table
            .by_key
            .get(&key)
            .map(|(region, serial)| (region.memory.addr(), *serial));
        let fixed = place.and_then(|place| table.fixed.get_mut(&place));
        fixed.map(|(_, extent)| std::mem::replace(extent, extent_of(extent.memory)))
    }

    pub fn is_empty(&self) -> bool {
        self.0.table.lock().by_key.is_empty()
    }

    /// Returns something if an engine may have used the region. Then follow this as for `refresh`.
    pub fn remove(&self, key: u64) -> Option<impl Sized + use<>> {
        let mut table = self.0.table.lock();
        let (mut region, serial) = table.by_key.remove(&key)?;
        let fixed = table.fixed.remove(&(region.memory.addr(), serial));
        drop(table);
        self.0.fixed.fetch_sub(fixed.is_some().into(), Relaxed);
        let extent = fixed.map(|(_, extent)| extent);
        region.open.store(false, Relaxed);
        Arc::get_mut(&mut region)
            .is_none()
            .then_some((region, extent))
    }

    fn fixed_around(&self, memory: Span) -> Option<Fixed> {
        let table = self.0.table.lock();
        let nearest = table
            .fixed
            .range(..=(memory.addr(), u64::MAX))
            .rev()
            .take(LOOK);
        let around = nearest.filter(|(_, (_, extent))| contains(extent.memory, memory));
        Some(around.max_by_key(|((_, serial), _)| serial)?.1.clone())
    }
}

/// The regions that one engine has used, to be found again with no lock.
pub struct RegionCache {
    all: Regions,
    by_key: HashMap<u64, Arc<Region>>,
    extents: Vec<Fixed>,
    /// Buffers that are in no region, as of this count of insertions.
    strays: HashSet<(u64, usize)>,
    insertions: u64,
}

impl RegionCache {
    pub(crate) fn new(all: Regions) -> RegionCache {
        RegionCache {
            all,
            by_key: HashMap::new(),
            extents: Vec::new(),
            strays: HashSet::new(),
            insertions: 0,
        }
    }

    #[inline]
    pub(crate) fn get(&mut self, key: u64) -> Option<&Arc<Region>> {
        Some(match self.by_key.entry(key) {
            hashbrown::hash_map::Entry::Occupied(known) => known.into_mut(),
            hashbrown::hash_map::Entry::Vacant(room) => room.insert(self.all.get(key)?),
        })
    }

    pub(crate) fn forget(&mut self, key: u64) {
        self.by_key.remove(&key);
        self.extents.clear();
    }

    /// The region with fixed pages that holds a local buffer. The latest wins, in case an older one was left open
    /// after its memory had been freed.
    pub(crate) fn extent_around(&mut self, memory: Span) -> Option<&Arc<Extent>> {
        if self.all.0.fixed.load(Relaxed) == 0 {
            return None;
        }
        let insertions = self.all.0.insertions.load(Relaxed);
        if std::mem::replace(&mut self.insertions, insertions) != insertions
            || self.strays.len() == RECENT_STRAYS
        {
            self.extents.clear();
            self.strays.clear();
        }
        let holds = |(_, extent): &Fixed| contains(extent.memory, memory);
        if let Some(at) = self.extents.iter().position(holds) {
            return Some(&self.extents[at].1);
        }
        let buffer = (memory.addr(), memory.len());
        if self.strays.contains(&buffer) {
            return None;
        }
        let Some(fixed) = self.all.fixed_around(memory) else {
            self.strays.insert(buffer);
            return None;
        };
        self.extents.truncate(RECENT_EXTENTS - 1);
        self.extents.insert(0, fixed);
        Some(&self.extents[0].1)
    }

    /// Checks all of a peer's targets before any is touched.
    #[inline(always)]
    pub(crate) fn grant(
        &mut self,
        targets: &Targets,
        access: RemoteAccess,
        term: Term,
    ) -> Result<Grant, Error> {
        let (mut regions, mut counter, mut checked) = (Vec::new(), 0, None);
        let mut range = |target: &Target| {
            let region = self.get(target.key).ok_or(Error::BadKey)?;
            if !region.access.contains(access) {
                return Err(Error::Forbidden);
            }
            let size = region.memory.len() as u64;
            let at = offset_in(region.base, size, target.addr, target.len)?;
            if counter == 0 {
                counter = region.counter();
            }
            checked = checked.or(region.checked);
            if term == Term::Lasting {
                regions.push(region.clone());
            }
            // SAFETY: the memory is the application's.
            Ok(unsafe { region.memory.slice(at as usize, target.len as usize) })
        };
        let buffers = match targets.list() {
            [target] => range(target)?,
            list => {
                let ranges: Vec<_> = list.iter().map(range).collect::<Result<_, _>>()?;
                // SAFETY: as above.
                let parts = ranges
                    .iter()
                    .flat_map(|range| unsafe { range.parts(0, usize::MAX) });
                let buffers: Buffers = parts.collect();
                // A device's copier would not check the holes.
                if checked.is_some() && buffers.device().is_some() {
                    return Err(Error::Forbidden);
                }
                buffers
            }
        };
        Ok(Grant {
            buffers,
            counter,
            checked,
            regions,
        })
    }
}

/// How long a [`Grant`] is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Term {
    /// Only during the engine's current call, which closing a region waits for.
    Call,
    Lasting,
}

/// Memory that a peer's operation may touch for as long as its regions stay open.
pub(crate) struct Grant {
    buffers: Buffers,
    /// That of the first of its regions that has one, or 0.
    pub counter: u16,
    checked: Option<&'static CheckedAccess>,
    regions: Vec<Arc<Region>>,
}

impl Grant {
    /// They may have holes, unless [`load`](Self::load) gives `None`.
    #[inline]
    pub fn buffers(&self) -> Result<&Buffers, Error> {
        let open = self.regions.iter().all(|region| region.open.load(Relaxed));
        open.then_some(&self.buffers).ok_or(Error::BadKey)
    }

    #[inline]
    pub fn device(&self) -> Option<&DeviceBuffers> {
        self.buffers.device()
    }

    #[inline]
    pub fn store(&self, at: usize, mut from: View) -> Result<(), Error> {
        let buffers = self.buffers()?;
        if let Some(device) = buffers.device() {
            return Ok(device.copy(at, Host::Source(from)).map(drop)?);
        }
        let Some(checked) = self.checked else {
            buffers.scatter(at, from);
            return Ok(());
        };
        for span in buffers.tail(at) {
            let len = span.len().min(from.len());
            if !(checked.copy)(span.slice(0, len), from.slice(0, len)) {
                return Err(Error::OutOfRange);
            }
            from = from.skip(len);
        }
        Ok(())
    }

    /// A copy of `len` bytes from `at` on, if the buffers may have holes or are a device's.
    #[inline]
    pub fn load(&self, at: usize, len: usize) -> Result<Option<Buffers>, Error> {
        if self.checked.is_none() && self.device().is_none() {
            return Ok(None);
        }
        let mut copy = vec![0; len];
        self.gather(at, copy[..].as_mut().into())?;
        Ok(Some(copy.into()))
    }

    /// Fills `to` from offset `at`.
    pub fn gather(&self, at: usize, mut to: Span) -> Result<(), Error> {
        let buffers = self.buffers()?;
        if let Some(device) = buffers.device() {
            return Ok(device.copy(at, Host::Sink(to)).map(drop)?);
        }
        let Some(checked) = self.checked else {
            return Ok(buffers.gather(at, to));
        };
        for span in buffers.tail(at) {
            let len = span.len().min(to.len());
            if !(checked.copy)(to.slice(0, len), span.view().slice(0, len)) {
                return Err(Error::OutOfRange);
            }
            to = to.skip(len);
        }
        Ok(())
    }

    /// Its buffers, if the CPU can access them now. They must be short.
    #[inline]
    pub fn mapped(&self, access: RemoteAccess) -> Result<&Buffers, Error> {
        let buffers = self.buffers()?;
        match self.checked {
            None => {}
            Some(_) if access == RemoteAccess::READ => _ = self.load(0, buffers.len())?,
            Some(checked) if buffers.spans().iter().copied().all(checked.is_writable) => {}
            Some(_) => return Err(Error::OutOfRange),
        }
        Ok(buffers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_finds_the_latest_fixed_region_around_it() {
        let memory = Span::from(vec![0; 1000].leak());
        let (regions, part) = (Regions::default(), memory.slice(500, 100));
        let mut cache = RegionCache::new(regions.clone());
        let add = |key, len, pages| {
            let region = Region::new(memory.slice(0, len), 0, RemoteAccess::empty());
            assert!(regions.insert(key, region, pages));
        };
        let found =
            |cache: &mut RegionCache| cache.extent_around(part).map(|extent| extent.memory.len());
        add(1, 1000, Pages::MayChange);
        add(2, 599, Pages::Fixed);
        assert_eq!(found(&mut cache), None);
        add(3, 700, Pages::Fixed);
        assert_eq!(found(&mut cache), Some(700));
        add(4, 600, Pages::Fixed);
        assert_eq!(found(&mut cache), Some(600));
        assert!(regions.remove(2).is_none() && regions.remove(4).is_some());
        cache.forget(4);
        assert_eq!(found(&mut cache), Some(700));
        let nearer = Region::new(memory.slice(400, 300), 0, RemoteAccess::empty());
        assert!(regions.insert(5, nearer, Pages::Fixed));
        assert_eq!(found(&mut cache), Some(300));
        add(6, 800, Pages::Fixed);
        assert_eq!(found(&mut cache), Some(800));
    }
}
