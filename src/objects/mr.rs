//! Memory regions, as fi_mr(3) describes. Registering only records the range: a region is pinned
//! when a NIC first needs it, and local buffers need no region at all.

use weft_os::unmapped;
use weft_rdm::{CheckedAccess, JobKey, Pages, Region, Regions};
use weft_transport::{Buffers, RemoteAccess};

use super::keys::{CntrId, MrKey};
use crate::error::Result;

static BY_THE_KERNEL: CheckedAccess = CheckedAccess {
    // SAFETY: `to` is weft's own buffer, or in a region that the application has opened to writes.
    copy: |to, from| unsafe { unmapped::try_copy(to.ptr(), from.ptr(), to.len()) },
    is_writable: |memory| unmapped::is_writable(memory.addr(), memory.len()),
};

/// Who chooses keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keying {
    Provider,
    Application,
}

/// How peers refer to a region's bytes.
#[derive(Clone, Copy)]
pub enum Addressing {
    Virtual,
    Offset,
}

pub struct MemoryRegions {
    keying: Keying,
    addressing: Addressing,
    published: Regions,
    pages: Pages,
    /// Provider keys are the signatures of a count.
    secret: JobKey,
    count: u64,
}

impl MemoryRegions {
    /// Domains with the same `secret` hand out the same keys in the same order.
    pub fn new(
        keying: Keying,
        addressing: Addressing,
        pages: Pages,
        secret: &[u8],
    ) -> MemoryRegions {
        MemoryRegions {
            keying,
            addressing,
            published: Regions::default(),
            pages,
            secret: JobKey::new(&[b"region keys", secret].concat()),
            count: 0,
        }
    }

    /// What the domain's engines look keys up in.
    pub fn published(&self) -> &Regions {
        &self.published
    }

    pub fn is_empty(&self) -> bool {
        self.published.is_empty()
    }

    pub fn register(
        &mut self,
        memory: Buffers,
        access: RemoteAccess,
        mut key: u64,
    ) -> Result<MrKey> {
        // The key of a local region means nothing, and applications reuse it freely.
        if self.keying == Keying::Provider || access.is_empty() {
            self.count += 1;
            // The top bit keeps it clear of `FI_KEY_NOTAVAIL`.
            key = self.secret.sign(&self.count.to_le_bytes()) >> 1;
        }
        let base = match self.addressing {
            Addressing::Virtual => memory.addr(),
            Addressing::Offset => 0,
        };
        let has_holes = memory.contiguous().is_some_and(|memory| {
            memory.addr() == 0 && !memory.is_empty() || memory.len() > isize::MAX as usize
        });
        let mut region = Region::new(memory, base, access);
        if has_holes {
            region = region.checked_by(&BY_THE_KERNEL);
        }
        let is_new = self.published.insert(key, region, self.pages);
        require!(
            is_new,
            FI_ENOKEY,
            "the key {key:#x} is in use; request another"
        );
        Ok(MrKey(key))
    }

    /// The address that peers use for the first byte.
    pub fn base(&self, key: MrKey) -> u64 {
        self.published.get(key.0).map_or(0, |region| region.base)
    }

    pub fn counter(&self, key: MrKey) -> Option<CntrId> {
        CntrId::from_number(self.published.get(key.0)?.counter())
    }

    /// The engines must revoke the key next, so that peers learn to report their writes.
    pub fn bind_counter(&mut self, key: MrKey, cntr: CntrId) -> Result {
        require!(
            self.counter(key).is_none(),
            EINVAL,
            "the region already has a counter"
        );
        if let Some(region) = self.published.get(key.0) {
            region.count_accesses(cntr.0.get());
        }
        Ok(())
    }
}
