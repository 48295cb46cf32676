//! The rkeys of a peer's regions, which hold for one connection.

use hashbrown::HashMap;
use weft_transport::{RemoteAccess, RemoteBuffer};

use super::protocol::WORTH_PINNING;
use crate::region::offset_in;
use crate::wire::{MAX_PAYLOAD, RkeyTerms, Target};

/// The most remote regions that one connection remembers.
const MAX_REGIONS: usize = 256;
/// The most misses in a row that cause no request.
const MAX_PAUSE: u8 = 63;

#[derive(Clone, Copy)]
pub struct RemoteRegion {
    pub base: u64,
    pub len: u64,
    pub access: RemoteAccess,
    pub terms: RkeyTerms,
    pub remote: RemoteBuffer,
}

impl RemoteRegion {
    #[inline]
    fn offer(&self, at: u64, len: u64, access: RemoteAccess) -> Lookup {
        let (remote, mut terms) = (self.remote.skip(at), self.terms);
        if access == RemoteAccess::READ {
            terms -= RkeyTerms::REPORT_WRITES;
        }
        let shortest = match terms.contains(RkeyTerms::PIN_FIRST) {
            true => WORTH_PINNING,
            // One frame has both the bytes and their report.
            false => MAX_PAYLOAD + 1,
        };
        match terms.is_empty() {
            true => Lookup::Hit(remote),
            false if len >= shortest as u64 => Lookup::OnTerms(remote, terms),
            false => Lookup::Denied,
        }
    }
}

pub enum Lookup {
    Hit(RemoteBuffer),
    OnTerms(RemoteBuffer, RkeyTerms),
    /// The rkeys do not cover it, or their terms are not worth it, so it goes to the target's CPU.
    Denied,
    Requested,
    Miss,
}

#[derive(Default)]
pub struct RkeyCache {
    /// By the region's key. `None` is requested and has had no reply.
    regions: HashMap<u64, Option<RemoteRegion>>,
    /// Whether any rkey has been used since a region was last found to be gone.
    has_paid: bool,
    /// How many misses go by with no request, and how many of those are left.
    pause: u8,
    pause_left: u8,
}

impl RkeyCache {
    #[inline]
    pub fn lookup(&mut self, target: Target, access: RemoteAccess) -> Lookup {
        match self.regions.get(&target.key) {
            Some(Some(region)) => match offset_in(region.base, region.len, target.addr, target.len)
            {
                Ok(at) if region.access.contains(access) => {
                    self.has_paid = true;
                    region.offer(at, target.len, access)
                }
                _ => Lookup::Denied,
            },
            Some(None) => Lookup::Requested,
            None => Lookup::Miss,
        }
    }

    /// After a miss that will not wait for the reply. A peer that opens a region for each access would pin it, answer
    /// and revoke in vain, so it is asked less and less often.
    pub fn is_worth_asking(&mut self) -> bool {
        let is_due = self.pause_left == 0;
        self.pause_left = self.pause_left.saturating_sub(1);
        is_due
    }

    pub fn on_request(&mut self, key: u64, rng: &mut fastrand::Rng) {
        if self.regions.len() >= MAX_REGIONS {
            let victim = self.regions.keys().nth(rng.usize(..MAX_REGIONS)).copied();
            self.regions.remove(&victim.unwrap_or_default());
        }
        self.regions.insert(key, None);
    }

    /// Returns false if no request waits for it.
    pub fn on_reply(&mut self, key: u64, region: RemoteRegion) -> bool {
        let entry = self.regions.get_mut(&key);
        entry.map(|entry| entry.insert(region)).is_some()
    }

    pub fn on_gone(&mut self, key: u64) {
        if self.regions.remove(&key).is_some() {
            self.pause = match std::mem::take(&mut self.has_paid) {
                true => 0,
                false => (2 * self.pause + 1).min(MAX_PAUSE),
            };
            self.pause_left = self.pause;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests 1,000 regions cause, each of which is accessed that often and then closed.
    fn requests(cache: &mut RkeyCache, accesses: usize) -> usize {
        let (target, mut count) = (Target::default(), 0);
        let region = RemoteRegion {
            base: 0,
            len: 8,
            access: RemoteAccess::READ,
            terms: RkeyTerms::empty(),
            remote: RemoteBuffer::default(),
        };
        for _ in 0..1000 {
            for _ in 0..accesses {
                if matches!(cache.lookup(target, region.access), Lookup::Miss)
                    && cache.is_worth_asking()
                {
                    cache.on_request(target.key, &mut fastrand::Rng::with_seed(0));
                    cache.on_reply(target.key, region);
                    count += 1;
                }
            }
            cache.on_gone(target.key);
        }
        count
    }

    #[test]
    fn rkeys_are_requested_only_while_that_pays() {
        let mut cache = RkeyCache::default();
        assert_eq!(requests(&mut cache, 1), 20);
        assert!(requests(&mut cache, 5) > 950);
    }
}
