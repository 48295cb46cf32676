//! Memory regions, as fi_mr(3) describes. Registering only records the range: a region is pinned
//! when a NIC first needs it, and local buffers need no region at all.

use weft_rdm::{Pages, Region, Regions};
use weft_transport::{RemoteAccess, Span};

use super::keys::{CntrId, MrKey};
use crate::error::Result;

/// Provider keys count up from here and are never reused. Programs that register in the same order
/// on every rank rely on getting the same keys.
const FIRST_KEY: u64 = 0x7765_6674 << 32;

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
    last_key: u64,
}

impl MemoryRegions {
    pub fn new(keying: Keying, addressing: Addressing, pages: Pages) -> MemoryRegions {
        MemoryRegions {
            keying,
            addressing,
            published: Regions::default(),
            pages,
            last_key: FIRST_KEY,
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
        memory: Span<'static>,
        access: RemoteAccess,
        mut key: u64,
    ) -> Result<MrKey> {
        // The key of a local region means nothing, and applications reuse it freely.
        if self.keying == Keying::Provider || access.is_empty() {
            self.last_key += 1;
            key = self.last_key;
        }
        let base = match self.addressing {
            Addressing::Virtual => memory.addr(),
            Addressing::Offset => 0,
        };
        let is_new = self
            .published
            .insert(key, Region::new(memory, base, access), self.pages);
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

    /// The engines must revoke the key next, since a NIC counts nothing.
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
