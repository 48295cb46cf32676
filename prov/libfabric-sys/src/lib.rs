//! libfabric's provider interface as 1.17 declares it, which later releases only extend.
//!
//! Nothing here links to libfabric: [`Library`] finds the functions in the copy that loaded the plugin.

#![allow(nonstandard_style)]

use std::ffi::{CStr, c_char, c_int, c_void};

#[allow(
    dead_code,
    unsafe_op_in_unsafe_fn,
    unnecessary_transmutes,
    clippy::all,
    clippy::restriction
)]
mod generated;
#[macro_use]
mod lists;
mod grown;

pub use generated::*;
pub use grown::*;

// Here and not in a module, so that these hide any generated enum values of the same names.
include!("constants.rs");

/// What later releases have added. These names are ours, so that they cannot clash with newer headers.
pub mod later {
    /// From 2.0: any IP socket address.
    pub const SOCKADDR_IP: u32 = 17;
    pub const TAGGED_DIRECTED_RECV: u64 = 1 << 45;
    /// From 1.20.
    pub const MR_DMABUF: u64 = 1 << 40;
    pub const PROGRESS_CONTROL_UNIFIED: u32 = 3;
    pub const OPT_CUDA_API_PERMITTED: u32 = 10;
    pub const OPT_SHARED_MEMORY_PERMITTED: u32 = 11;
    /// The limits for messages, tagged messages, RMA and atomics follow each of these two.
    pub const OPT_MAX_SIZES: u32 = 12;
    pub const OPT_INJECT_SIZES: u32 = 16;
    /// From 1.20 and from 2.0: where `max_ep_auth_key` and `max_group_id` are in `fi_domain_attr`.
    pub const MAX_EP_AUTH_KEY_AT: usize = 192;
    pub const MAX_GROUP_ID_AT: usize = 200;
    /// From 2.5: where `max_cntr_value` and `max_err_cntr_value` are in `fi_domain_attr`.
    pub const COUNTER_LIMITS_AT: usize = 208;
    /// The words of `fi_ops_av` in 1.17. Two calls for authorization keys and then `set_user_id` follow from 1.20 on.
    pub const AV_OPS_WORDS: usize = 8;
}

pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

pub struct Library {
    pub version: u32,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub log: unsafe extern "C" fn(
        *const fi_provider,
        u32,
        u32,
        *const c_char,
        c_int,
        *const c_char,
        ...
    ),
    pub log_enabled: unsafe extern "C" fn(*const fi_provider, u32, u32) -> c_int,
    pub param_define:
        unsafe extern "C" fn(*const fi_provider, *const c_char, u32, *const c_char, ...) -> c_int,
    pub param_get: unsafe extern "C" fn(*const fi_provider, *const c_char, *mut c_void) -> c_int,
}

/// # Safety
/// `F` must be a pointer to the function that this name and version stand for.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Option<F> {
    // SAFETY: both are C strings, and the caller promises the type.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

impl Library {
    /// The libfabric that is already loaded. The handle is kept, so that it cannot be unloaded under us.
    pub fn find() -> Option<Library> {
        // SAFETY: NOLOAD runs no code. A null handle is RTLD_DEFAULT, which serves a renamed library. Each
        // symbol is taken at the version whose signature is declared above.
        unsafe {
            let handle = libc::dlopen(
                c"libfabric.so.1".as_ptr(),
                libc::RTLD_NOW | libc::RTLD_NOLOAD,
            );
            Some(Library {
                version: symbol::<unsafe extern "C" fn() -> u32>(
                    handle,
                    c"fi_version",
                    c"FABRIC_1.0",
                )?(),
                dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                log: symbol(handle, c"fi_log", c"FABRIC_1.0")?,
                log_enabled: symbol(handle, c"fi_log_enabled", c"FABRIC_1.0")?,
                param_define: symbol(handle, c"fi_param_define", c"FABRIC_1.0")?,
                param_get: symbol(handle, c"fi_param_get", c"FABRIC_1.0")?,
            })
        }
    }
}
