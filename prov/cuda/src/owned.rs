//! Device memory of weft's own, for the `weft` command. The plugin allocates none.

use weft_transport::DeviceSpan;

use crate::context::Context;
use crate::copier::Cuda;
use crate::driver::{Status, driver};

/// On the first GPU that the process may see.
pub struct OwnedMemory {
    context: Context,
    addr: u64,
    span: DeviceSpan,
}

impl OwnedMemory {
    /// The error says what is missing.
    pub fn allocate(len: usize) -> Result<OwnedMemory, String> {
        let (cuda, driver) = (Cuda::get()?, driver()?);
        let (mut device, mut handle, mut addr) = (0, 0, 0);
        // SAFETY: each call has a place for its result. The span lasts no longer than the memory.
        let mut allocate = || unsafe {
            (driver.init)(0).check()?;
            (driver.device)(&mut device, 0).check()?;
            (driver.retain_primary)(&mut handle, device).check()?;
            let context = Context::new(driver, handle)?;
            context.enter(|| (driver.allocate)(&mut addr, len).check())?;
            let span = cuda.find(addr, len)?;
            Ok(span.map(|span| OwnedMemory {
                context,
                addr,
                span,
            }))
        };
        let made = allocate().map_err(|status: Status| format!("CUDA gives {status}"))?;
        made.ok_or("CUDA does not know its own memory".into())
    }

    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// # Safety
    /// No clone of it may outlive this.
    pub unsafe fn span(&self) -> &DeviceSpan {
        &self.span
    }
}

impl Drop for OwnedMemory {
    fn drop(&mut self) {
        let free = self.context.driver.free;
        // SAFETY: this owns the memory.
        _ = self.context.enter(|| unsafe { free(self.addr) }.check());
    }
}
