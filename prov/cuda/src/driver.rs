//! `libcuda.so.1`, as the CUDA Driver API's reference describes it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// A context, a stream or an event.
pub type Handle = usize;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

#[must_use]
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(c_int);

impl Status {
    pub const NOT_READY: Status = Status(600);

    pub fn check(self) -> Result<(), Status> {
        if self.0 == 0 { Ok(()) } else { Err(self) }
    }
}

impl std::fmt::Display for Status {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut name = c"an unknown error".as_ptr();
        // SAFETY: the call gives a static string, or null.
        let name = unsafe {
            _ = driver().map(|driver| (driver.error_name)(*self, &mut name));
            name.as_ref().map(|name| CStr::from_ptr(name))
        };
        write!(
            out,
            "{} ({})",
            name.unwrap_or_default().to_string_lossy(),
            self.0
        )
    }
}

macro_rules! driver {
    ($($name:ident = $symbol:literal ($($argument:ty),*);)*) => {
        pub struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
        }

        /// # Safety
        /// The handle must be that of CUDA's driver.
        unsafe fn functions(library: *mut c_void) -> Result<Driver, String> {
            let find = |symbol: &CStr| {
                // SAFETY: the caller's promise, and the name is a C string.
                let address = unsafe { libc::dlsym(library, symbol.as_ptr()) };
                let old = || format!("libcuda.so.1 has no {symbol:?}; install the driver for CUDA 12 or later");
                Some(address).filter(|address| !address.is_null()).ok_or_else(old)
            };
            Ok(Driver {$(
                // SAFETY: each name stands for the function that is declared beside it.
                $name: unsafe {
                    std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> Status>(find($symbol)?)
                },
            )*})
        }
    };
}

driver! {
    error_name = c"cuGetErrorName"(Status, *mut *const c_char);
    init = c"cuInit"(c_uint);
    device = c"cuDeviceGet"(*mut c_int, c_int);
    retain_primary = c"cuDevicePrimaryCtxRetain"(*mut Handle, c_int);
    release_primary = c"cuDevicePrimaryCtxRelease_v2"(c_int);
    context_id = c"cuCtxGetId"(Handle, *mut u64);
    push_context = c"cuCtxPushCurrent_v2"(Handle);
    pop_context = c"cuCtxPopCurrent_v2"(*mut Handle);
    attributes = c"cuPointerGetAttributes"(c_uint, *const c_int, *const *mut c_void, u64);
    set_attribute = c"cuPointerSetAttribute"(*const c_void, c_int, u64);
    range = c"cuMemGetAddressRange_v2"(*mut u64, *mut usize, u64);
    exchange_capture_mode = c"cuThreadExchangeStreamCaptureMode"(*mut c_int);
    allocate = c"cuMemAlloc_v2"(*mut u64, usize);
    free = c"cuMemFree_v2"(u64);
    pin = c"cuMemHostRegister_v2"(*mut u8, usize, c_uint);
    dmabuf = c"cuMemGetHandleForAddressRange"(*mut c_int, u64, usize, c_int, u64);
    create_stream = c"cuStreamCreate"(*mut Handle, c_uint);
    await_stream = c"cuStreamSynchronize"(Handle);
    to_device = c"cuMemcpyHtoDAsync_v2"(u64, *const u8, usize, Handle);
    to_host = c"cuMemcpyDtoHAsync_v2"(*mut u8, u64, usize, Handle);
    between_devices = c"cuMemcpyDtoDAsync_v2"(u64, u64, usize, Handle);
    create_event = c"cuEventCreate"(*mut Handle, c_uint);
    record_event = c"cuEventRecord"(Handle, Handle);
    query_event = c"cuEventQuery"(Handle);
    await_event = c"cuEventSynchronize"(Handle);
    destroy_event = c"cuEventDestroy_v2"(Handle);
    export = c"cuIpcGetMemHandle"(*mut IpcHandle, u64);
    import = c"cuIpcOpenMemHandle_v2"(*mut u64, IpcHandle, c_uint);
    unimport = c"cuIpcCloseMemHandle"(u64);
}

/// Loads the library on the first call, for good. That calls none of its functions.
pub fn driver() -> Result<&'static Driver, &'static str> {
    static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
    // SAFETY: the name is a C string, and the handle is checked.
    let load = || unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
        }
        functions(library)
    };
    DRIVER.get_or_init(load).as_ref().map_err(String::as_str)
}
