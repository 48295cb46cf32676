//! libibverbs, librdmacm and libefa, loaded at run time so that the plugin also loads where they are missing.
//!
//! The headers' inline functions are not here: they call through `ibv_context::ops`, and so do we.

use std::ffi::{CStr, c_int, c_void};
use std::sync::OnceLock;

#[allow(
    nonstandard_style,
    unsafe_op_in_unsafe_fn,
    unnecessary_transmutes,
    clippy::all,
    clippy::restriction
)]
mod generated;
pub use generated::*;

/// Declares a table of a library's functions, and the function that loads it on its first call.
macro_rules! functions {
    ($table:ident, $get:ident, $library:literal, $($version:literal { $(fn $name:ident($($arg:ty),*) $(-> $result:ty)?;)* })*) => {
        pub struct $table {
            $($(pub $name: unsafe extern "C" fn($($arg),*) $(-> $result)?,)*)*
        }

        pub fn $get() -> Result<&'static $table, &'static str> {
            static TABLE: OnceLock<Result<$table, String>> = OnceLock::new();
            // SAFETY: each symbol is taken at the version whose signature is declared here.
            let load = || Ok(unsafe {
                $table {$($(
                    $name: std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($arg),*) $(-> $result)?>(
                        symbol($library, concat!(stringify!($name), "\0"), $version)?
                    ),
                )*)*}
            });
            TABLE.get_or_init(load).as_ref().map_err(String::as_str)
        }
    };
}

/// The library is never closed. Without the version, libibverbs would give its 1.0 twins.
fn symbol(library: &CStr, name: &str, version: &CStr) -> Result<*mut c_void, String> {
    // SAFETY: all three strings end in a zero, and the handle is checked before it is used.
    let address = unsafe {
        let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
        if handle.is_null() {
            handle
        } else {
            libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr())
        }
    };
    let missing = || {
        format!(
            "{library:?} is missing or has no {}; install rdma-core 28 or later",
            name.trim_end_matches('\0')
        )
    };
    Some(address)
        .filter(|address| !address.is_null())
        .ok_or_else(missing)
}

functions! {
    Api, api, c"libibverbs.so.1",
    c"IBVERBS_1.1" {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_dontfork_range(*mut c_void, usize) -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
    c"IBVERBS_1.8" {
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    }
    c"IBVERBS_1.0" {
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    }
}

functions! {
    DmabufApi, dmabuf_api, c"libibverbs.so.1",
    c"IBVERBS_1.12" {
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    }
}

functions! {
    EfaApi, efa_api, c"libefa.so.1",
    c"EFA_1.0" {
        fn efadv_create_driver_qp(*mut ibv_pd, *mut ibv_qp_init_attr, u32) -> *mut ibv_qp;
    }
}

/// A macro of `infiniband/verbs_api.h`.
pub const IBV_QPF_GRH_REQUIRED: u32 = 1;
/// From `infiniband/efadv.h`, which not every distribution has.
pub const EFADV_QP_DRIVER_TYPE_SRD: u32 = 0;

functions! {
    CmApi, cm_api, c"librdmacm.so.1",
    c"RDMACM_1.2" {
        fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    }
    c"RDMACM_1.0" {
        fn rdma_create_event_channel() -> *mut rdma_event_channel;
        fn rdma_destroy_event_channel(*mut rdma_event_channel);
        fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        fn rdma_bind_addr(*mut rdma_cm_id, *const c_void) -> c_int;
        fn rdma_get_src_port(*mut rdma_cm_id) -> u16;
        fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *const c_void, usize) -> c_int;
        fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_resolve_addr(*mut rdma_cm_id, *const c_void, *const c_void, c_int) -> c_int;
        fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        fn rdma_create_qp(*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    }
}

/// Whether a forked child gets its own copy of each pinned page. A libibverbs that cannot tell counts as a no.
pub fn kernel_copies_pinned_pages() -> bool {
    const IBV_FORK_UNNEEDED: c_int = 2;
    symbol(
        c"libibverbs.so.1",
        "ibv_is_fork_initialized\0",
        c"IBVERBS_1.13",
    )
    .is_ok_and(|address| {
        // SAFETY: at that version the function takes nothing and returns an enum.
        unsafe {
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(address)()
                == IBV_FORK_UNNEEDED
        }
    })
}
