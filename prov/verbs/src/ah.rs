//! The address handles of a rail's latest destinations. Making one can take a second, so that is a chore.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use verbs_sys::*;
use weft_transport::Chore;

use crate::paths::{Path, Paths};
use crate::ptr::Owned;
use crate::rail::Rail;

/// A handle serves all the endpoints behind a port, so this many reach a job on as many hosts.
const MAX_HANDLES: usize = 16384;
/// A neighbour that does not answer twice is left alone for this long, doubling up to 16 times.
const UNREACHABLE_TIME: Duration = Duration::from_secs(2);

/// Each send that uses one keeps it until its completion.
pub type AddressHandle = Owned<ibv_ah>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Destination {
    gid: Ipv6Addr,
    lid: u16,
    source: u8,
}

impl Destination {
    #[inline]
    fn of(path: &Path) -> Destination {
        Destination {
            gid: path.to.gid,
            lid: path.to.lid,
            source: path.source.index,
        }
    }
}

enum Entry {
    /// A chore fills it. That many have failed before.
    Wanted(Arc<OnceLock<Option<Arc<AddressHandle>>>>, u32),
    Ready(Arc<AddressHandle>),
    /// There is none to be had until then.
    Unreachable(Instant, u32),
}

pub struct AddressHandles {
    rail: &'static Rail,
    entries: HashMap<Destination, Entry>,
    /// Some destination has been unreachable.
    has_failed: bool,
    oldest_first: VecDeque<Destination>,
}

impl AddressHandles {
    pub fn new(rail: &'static Rail) -> AddressHandles {
        AddressHandles {
            rail,
            entries: HashMap::new(),
            has_failed: false,
            oldest_first: VecDeque::new(),
        }
    }

    #[inline]
    pub fn may_reach(&self, path: &Path) -> bool {
        let entry = || self.entries.get(&Destination::of(path));
        !(self.has_failed
            && matches!(entry(), Some(Entry::Unreachable(until, _)) if *until > Instant::now()))
    }

    /// `None` if the destination is unreachable for now.
    #[inline]
    pub fn get(
        &mut self,
        path: &Path,
        paths: &Paths,
        chores: &mut Vec<Chore>,
    ) -> Poll<Option<Arc<AddressHandle>>> {
        match self.entries.get(&Destination::of(path)) {
            Some(Entry::Ready(handle)) => Poll::Ready(Some(handle.clone())),
            _ => self.get_slowly(path, paths, chores),
        }
    }

    #[cold]
    fn get_slowly(
        &mut self,
        path: &Path,
        paths: &Paths,
        chores: &mut Vec<Chore>,
    ) -> Poll<Option<Arc<AddressHandle>>> {
        let to = Destination::of(path);
        let failures = match self.entries.get(&to) {
            Some(Entry::Wanted(made, failures)) => match made.get().cloned() {
                None => return Poll::Pending,
                Some(Some(handle)) => {
                    self.entries.insert(to, Entry::Ready(handle.clone()));
                    return Poll::Ready(Some(handle));
                }
                Some(None) if *failures == 0 => 1,
                Some(None) => {
                    self.on_unreachable(path, *failures);
                    return Poll::Ready(None);
                }
            },
            Some(Entry::Unreachable(until, _)) if *until > Instant::now() => {
                return Poll::Ready(None);
            }
            Some(Entry::Unreachable(_, failures)) => *failures,
            Some(Entry::Ready(_)) | None => 0,
        };
        self.create(to, paths.attr(path), failures, chores);
        Poll::Pending
    }

    fn on_unreachable(&mut self, path: &Path, failures: u32) {
        if !std::mem::replace(&mut self.has_failed, true) {
            log::error!(
                "{} cannot reach {} from {}; check the routes between them, or name the right address in FI_WEFT_IFACE",
                self.rail,
                path.to,
                path.source.gid.to_canonical()
            );
        }
        let until = Instant::now() + UNREACHABLE_TIME * (1 << (failures - 1).min(4));
        self.entries.insert(
            Destination::of(path),
            Entry::Unreachable(until, failures + 1),
        );
    }

    fn create(
        &mut self,
        to: Destination,
        mut attr: ibv_ah_attr,
        failures: u32,
        chores: &mut Vec<Chore>,
    ) {
        let (rail, made) = (self.rail, Arc::<OnceLock<_>>::default());
        if self
            .entries
            .insert(to, Entry::Wanted(made.clone(), failures))
            .is_none()
        {
            self.oldest_first.push_back(to);
        }
        // One that is being made stays, or a round over more peers than there are handles would never use any.
        let mut evicted = Vec::new();
        while self.oldest_first.len() > MAX_HANDLES.min(rail.device_attr.max_ah.max(1) as usize)
            && let Some(oldest) = self.oldest_first.front()
            && !matches!(&self.entries[oldest], Entry::Wanted(made, _) if made.get().is_none())
        {
            evicted.push(self.entries.remove(oldest));
            self.oldest_first.pop_front();
        }
        chores.push(Box::new(move || {
            drop(evicted);
            let (create, destroy) = (rail.api.ibv_create_ah, rail.api.ibv_destroy_ah);
            // SAFETY: the domain is never freed, and the attributes last for the call.
            let handle = unsafe { Owned::new(create(rail.pd(), &mut attr), destroy) };
            _ = made.set(handle.map(Arc::new).ok());
        }));
    }

    /// The rail's own addresses have changed.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.oldest_first.clear();
    }
}
