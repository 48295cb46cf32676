//! The three ways to CUDA memory: what a NIC registers, IPC handles, and copies.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use weft_os::PerProcess;
use weft_transport::{Backing, Copier, CopyFailed, DeviceSpan, Extent, Host, Span, Started};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::allocation::Allocation;
use crate::cache::Cache;
use crate::context::{Context, Stream};
use crate::driver::{Driver, Handle, IpcHandle, Status, driver};

const HOST_REGISTER_PORTABLE: u32 = 1;
const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// The payload of a `Handle` frame.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Export {
    handle: IpcHandle,
    /// Tells the exporting process from all others.
    process: U64,
    id: U64,
    base: U64,
    size: U64,
    /// Where the bytes start in the allocation.
    offset: U64,
}

/// Another process's allocation, at an address of ours.
struct Imported {
    context: Context,
    base: u64,
}

impl Drop for Imported {
    fn drop(&mut self) {
        let close = self.context.driver.unimport;
        // SAFETY: this owns the mapping, and each copy from it holds this.
        _ = self.context.enter(|| unsafe { close(self.base) }.check());
    }
}

/// The copier for the memory of one context.
struct Memory {
    context: Context,
    process: u64,
    extents: Mutex<Cache<Extent>>,
    imports: Mutex<Cache<Imported>>,
}

impl std::fmt::Debug for Memory {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("CUDA")
    }
}

impl Memory {
    fn around(&self, addr: u64, len: usize) -> Option<Allocation> {
        let around = || Ok(Allocation::around(self.context.driver, addr, len));
        self.context.enter(around).ok()?
    }

    /// # Safety
    /// Both sides must stay valid until the stream has done the copy.
    unsafe fn enqueue(&self, addr: u64, host: Host, stream: Handle) -> Status {
        let driver = self.context.driver;
        // SAFETY: the caller's promise.
        unsafe {
            match host {
                Host::Source(from) => (driver.to_device)(addr, from.ptr(), from.len(), stream),
                Host::Sink(to) => (driver.to_host)(to.ptr(), addr, to.len(), stream),
            }
        }
    }
}

impl Copier for Memory {
    fn copy(&self, addr: u64, host: Host) -> Result<(), CopyFailed> {
        // SAFETY: the copy ends within this call.
        self.context
            .copy(|stream| unsafe { self.enqueue(addr, host, stream) })
    }

    unsafe fn start(&self, addr: u64, host: Host) -> Started {
        let stream = match host {
            Host::Source(_) => Stream::ToDevice,
            Host::Sink(_) => Stream::ToHost,
        };
        // SAFETY: the caller's promise, and dropping the result waits for the copy.
        self.context.start(stream, (), |stream| unsafe {
            self.enqueue(addr, host, stream)
        })
    }

    fn pin(&self, memory: Span<'static>) -> bool {
        let pin = self.context.driver.pin;
        // SAFETY: the memory is never freed.
        let pin = || unsafe { pin(memory.ptr(), memory.len(), HOST_REGISTER_PORTABLE) }.check();
        if let Err(status) = self.context.enter(pin) {
            log::error!(
                "CUDA cannot pin staging memory, so copies are slower: {status}; lower FI_WEFT_STAGING"
            );
        }
        true
    }

    fn extent(&self, addr: u64, len: usize) -> Option<Arc<Extent>> {
        let driver = self.context.driver;
        let allocation = self.around(addr, len)?;
        self.extents.lock().get(self.process, &allocation, || {
            let dmabuf = self.context.enter(|| Ok(allocation.dmabuf(driver))).ok()?;
            let (start, end) = (allocation.range.start, allocation.range.end);
            // SAFETY: nothing copies through the span of a device's extent.
            let memory = unsafe { Span::new(start as _, (end - start) as usize) };
            Some(Extent::new(memory, Backing::Device(dmabuf)))
        })
    }

    fn export(&self, addr: u64, len: usize) -> Option<Vec<u8>> {
        let (driver, mut handle) = (self.context.driver, IpcHandle([0; 64]));
        let Allocation { range, id, .. } = self.around(addr, len)?;
        // SAFETY: the call has a place for its result, and checks the address.
        let export = || unsafe { (driver.export)(&mut handle, range.start) }.check();
        self.context.enter(export).ok()?;
        let export = Export {
            handle,
            process: self.process.into(),
            id: id.into(),
            base: range.start.into(),
            size: (range.end - range.start).into(),
            offset: (addr - range.start).into(),
        };
        Some(export.as_bytes().into())
    }

    fn imports(&self) -> bool {
        true
    }

    fn import(&self, addr: u64, len: usize, handle: &[u8]) -> Option<Started> {
        let (context, export) = (self.context, Export::read_from_bytes(handle).ok()?);
        let (driver, offset) = (context.driver, export.offset.get());
        // CUDA does not open a handle in the process that has made it.
        if export.process == self.process || offset.checked_add(len as u64)? > export.size.get() {
            return None;
        }
        let allocation = Allocation {
            range: export.base.get()..export.base.get().checked_add(export.size.get())?,
            id: export.id.get(),
            ..Default::default()
        };
        let imported = self
            .imports
            .lock()
            .get(export.process.get(), &allocation, || {
                let mut base = 0;
                let (open, flags) = (driver.import, IPC_LAZY_ENABLE_PEER_ACCESS);
                // SAFETY: the call has a place for its result, and checks the handle.
                let open = || unsafe { open(&mut base, export.handle, flags) }.check();
                let refusal =
                    |status: &Status| log::info!("staging, since an IPC handle gives {status}");
                context.enter(open).inspect_err(refusal).ok()?;
                Some(Imported { context, base })
            })?;
        let from = imported.base + offset;
        // SAFETY: the copy keeps its source mapped, and dropping it waits for its end.
        Some(context.start(Stream::Imported, imported, |stream| unsafe {
            (driver.between_devices)(addr, from, len, stream)
        }))
    }
}

/// The process's use of CUDA.
pub struct Cuda {
    driver: &'static Driver,
    id: u64,
    /// By the context's id, which unlike its handle is new after `cudaDeviceReset`. None is dropped, since its context
    /// may be gone.
    contexts: Mutex<Vec<(u64, Arc<Memory>)>>,
}

fn current() -> &'static OnceLock<Cuda> {
    static CUDA: PerProcess<OnceLock<Cuda>> = PerProcess::new();
    CUDA.get(OnceLock::new)
}

impl Cuda {
    /// The error says what is missing.
    pub fn get() -> Result<&'static Cuda, &'static str> {
        let driver = driver()?;
        Ok(current().get_or_init(|| Cuda {
            driver,
            id: weft_os::random().unwrap_or(std::process::id().into()),
            contexts: Mutex::default(),
        }))
    }

    /// Lets go of memory that has been freed, or may have been by another process. Call it about once a second.
    pub fn drop_stale() {
        let contexts = current().get().map(|cuda| cuda.contexts.lock().clone());
        for (_, memory) in contexts.into_iter().flatten() {
            let is_freed = |addr, id| {
                Allocation::at(memory.context.driver, addr).is_none_or(|now| now.id != id)
            };
            let extents = memory.extents.lock().take_idle(is_freed);
            let imports = memory.imports.lock().take_idle(|_, _| true);
            drop((extents, imports));
        }
    }

    /// This does initialise CUDA.
    pub fn has_device(&self) -> bool {
        // SAFETY: the second call has a place for its result.
        unsafe {
            (self.driver.init)(0)
                .check()
                .and_then(|()| (self.driver.device)(&mut 0, 0).check())
        }
        .is_ok()
    }

    /// The range as device memory, or `None` if it is the host's.
    ///
    /// # Safety
    /// As for [`Span::new`].
    pub unsafe fn find(&self, addr: u64, len: usize) -> Result<Option<DeviceSpan>, Status> {
        let Some(allocation) = Allocation::at(self.driver, addr) else {
            return Ok(None);
        };
        let memory = self.memory_of(&allocation)?;
        // SAFETY: the caller's promise.
        Ok(Some(unsafe { DeviceSpan::new(memory, addr, len) }))
    }

    /// The number of the device whose memory an address is.
    pub fn ordinal_at(&self, addr: u64) -> u64 {
        Allocation::at(self.driver, addr).map_or(0, |found| found.ordinal as u64)
    }

    fn memory_of(&self, allocation: &Allocation) -> Result<Arc<Memory>, Status> {
        let (driver, mut handle, mut id) = (self.driver, allocation.context, 0);
        // SAFETY: each call has a place for its result. A primary context stays retained once.
        unsafe {
            let (is_primary, mut device) = (handle == 0, 0);
            if is_primary {
                (driver.device)(&mut device, allocation.ordinal).check()?;
                (driver.retain_primary)(&mut handle, device).check()?;
            }
            (driver.context_id)(handle, &mut id).check()?;
            let mut contexts = self.contexts.lock();
            if let Some((_, memory)) = contexts.iter().find(|(known, _)| *known == id) {
                if is_primary {
                    _ = (driver.release_primary)(device);
                }
                return Ok(memory.clone());
            }
            let memory = Arc::new(Memory {
                context: Context::new(driver, handle)?,
                process: self.id,
                extents: Mutex::default(),
                imports: Mutex::default(),
            });
            contexts.push((id, memory.clone()));
            Ok(memory)
        }
    }
}
