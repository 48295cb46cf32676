//! The fabric, and which process an object belongs to.

use crate::error::Result;

/// Whatever is opened from the fabric holds a clone of its `Arc`.
pub struct Fabric {
    pub api_version: u32,
    pub origin: Origin,
}

/// Such versions have shorter structures, and another `mr_mode`. MVAPICH asks for 0.0, and means the latest.
pub fn is_before_1_5(api_version: u32) -> bool {
    (1..libfabric_sys::version(1, 5)).contains(&api_version)
}

impl Fabric {
    pub fn is_before_1_5(&self) -> bool {
        is_before_1_5(self.api_version)
    }
}

/// The process that opened an object. A forked child may open new ones from an inherited fabric.
#[derive(Clone, Copy)]
pub struct Origin {
    generation: u32,
}

impl Origin {
    pub fn here() -> Origin {
        let generation = weft_os::generation();
        Origin { generation }
    }

    /// Whether this is a forked child's copy, whose locks the parent's threads may have held.
    pub fn is_inherited(self) -> bool {
        self.generation != weft_os::generation()
    }

    pub fn check(self) -> Result {
        require!(
            !self.is_inherited(),
            FI_EOPBADSTATE,
            "this object belongs to the parent process; open a new domain after fork"
        );
        Ok(())
    }
}
