//! The rkeys of a peer's regions, which hold for one connection.

use hashbrown::HashMap;
use weft_transport::{RemoteAccess, RemoteBuffer};

use crate::region::offset_in;
use crate::wire::Target;

/// The most remote regions that one connection remembers.
const MAX_REGIONS: usize = 256;

#[derive(Clone, Copy)]
pub struct RemoteRegion {
    pub base: u64,
    pub len: u64,
    pub access: RemoteAccess,
    pub remote: RemoteBuffer,
}

pub enum Lookup {
    Hit(RemoteBuffer),
    /// The rkeys do not cover it, so the target must give the verdict.
    Denied,
    Requested,
    Miss,
}

/// By the region's key. `None` is requested and has had no reply.
#[derive(Default)]
pub struct RkeyCache(HashMap<u64, Option<RemoteRegion>>);

impl RkeyCache {
    #[inline]
    pub fn lookup(&self, target: Target, access: RemoteAccess) -> Lookup {
        match self.0.get(&target.key) {
            Some(Some(region)) => match offset_in(region.base, region.len, target.addr, target.len)
            {
                Ok(at) if region.access.contains(access) => Lookup::Hit(region.remote.skip(at)),
                _ => Lookup::Denied,
            },
            Some(None) => Lookup::Requested,
            None => Lookup::Miss,
        }
    }

    pub fn on_request(&mut self, key: u64, rng: &mut fastrand::Rng) {
        if self.0.len() >= MAX_REGIONS {
            let victim = self.0.keys().nth(rng.usize(..self.0.len())).copied();
            self.remove(victim.unwrap_or_default());
        }
        self.0.insert(key, None);
    }

    /// Returns false if no request waits for it.
    pub fn on_reply(&mut self, key: u64, region: RemoteRegion) -> bool {
        let entry = self.0.get_mut(&key);
        entry.map(|entry| entry.insert(region)).is_some()
    }

    pub fn remove(&mut self, key: u64) {
        self.0.remove(&key);
    }
}
