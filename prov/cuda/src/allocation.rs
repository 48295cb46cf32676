//! What the driver knows of an address.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use weft_transport::Dmabuf;

use crate::driver::{Driver, Handle};

// Values of `CUpointer_attribute`.
const CONTEXT: c_int = 1;
const MEMORY_TYPE: c_int = 2;
const SYNC_MEMOPS: c_int = 6;
const BUFFER_ID: c_int = 7;
const IS_MANAGED: c_int = 8;
const DEVICE_ORDINAL: c_int = 9;

const TYPE_DEVICE: u32 = 2;
const HANDLE_DMA_BUF_FD: c_int = 1;

#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// Empty unless it comes from `around`.
    pub range: Range<u64>,
    /// No other allocation of the process ever has it, even at the same address.
    pub id: u64,
    /// 0 for memory that belongs to a device and not to a context, such as that of a pool.
    pub context: Handle,
    pub ordinal: c_int,
    /// Its pages move, so only a copy may reach it.
    pub is_managed: bool,
}

impl Allocation {
    /// `None` if the CPU can use the address, or CUDA is not in use.
    pub fn at(driver: &Driver, addr: u64) -> Option<Allocation> {
        let mut found = Allocation::default();
        let (mut kind, mut is_synchronous, mut is_managed) = (0u32, 0u32, 0u32);
        let fields: [(c_int, *mut c_void); 6] = [
            (MEMORY_TYPE, (&raw mut kind).cast()),
            (SYNC_MEMOPS, (&raw mut is_synchronous).cast()),
            (IS_MANAGED, (&raw mut is_managed).cast()),
            (BUFFER_ID, (&raw mut found.id).cast()),
            (CONTEXT, (&raw mut found.context).cast()),
            (DEVICE_ORDINAL, (&raw mut found.ordinal).cast()),
        ];
        let (names, places) = (fields.map(|field| field.0), fields.map(|field| field.1));
        // SAFETY: each place has room for its attribute. Any address may be asked about.
        let status =
            unsafe { (driver.attributes)(names.len() as _, names.as_ptr(), places.as_ptr(), addr) };
        found.is_managed = is_managed != 0;
        if status.check().is_err() || kind != TYPE_DEVICE && !found.is_managed {
            return None;
        }
        // Without this, the program's own cuMemcpy may return before its bytes are there for us. Pools refuse it.
        if is_synchronous == 0 && found.context != 0 {
            // SAFETY: the attribute is a number.
            _ = unsafe {
                (driver.set_attribute)(std::ptr::from_ref(&1u32).cast(), SYNC_MEMOPS, addr)
            };
        }
        Some(found)
    }

    /// The one with fixed pages that holds the whole range. A context must be current.
    pub fn around(driver: &Driver, addr: u64, len: usize) -> Option<Allocation> {
        let (found, mut start, mut size) = (Allocation::at(driver, addr)?, 0, 0);
        // The pointer's attributes would give the whole reservation, in which other mappings come and go.
        // SAFETY: the call has places for its results, and checks the address.
        unsafe { (driver.range)(&mut start, &mut size, addr) }
            .check()
            .ok()?;
        let range = start..start + size as u64;
        (!found.is_managed && addr + len as u64 <= range.end)
            .then_some(Allocation { range, ..found })
    }

    /// `None` where the driver or the GPU exports none. A context must be current.
    pub fn dmabuf(&self, driver: &Driver) -> Option<Dmabuf> {
        // SAFETY: this only reads a constant.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
        let (start, end) = (
            self.range.start / page * page,
            self.range.end.next_multiple_of(page),
        );
        let (mut fd, len) = (-1, (end - start) as usize);
        // SAFETY: the driver checks the range, and on success gives a descriptor that nothing else owns.
        let fd = unsafe {
            (driver.dmabuf)(&mut fd, start, len, HANDLE_DMA_BUF_FD, 0)
                .check()
                .ok()?;
            OwnedFd::from_raw_fd(fd)
        };
        let offset = self.range.start - start;
        Some(Dmabuf { fd, offset })
    }
}
