//! The libfabric plugin. One module per libfabric object turns C calls into typed ones and back.
//!
//! Everything that a domain owns lives in one [`core::State`] behind one lock. The objects that C code holds
//! are [`ffi::Handle`]s: a libfabric header, the domain, and an index into that state.

#[macro_use]
mod error;

mod address;
mod av;
mod cntr;
mod collective;
mod core;
mod cq;
mod domain;
mod ep;
mod eq;
mod fabric;
mod ffi;
mod info;
mod mr;
mod provider;
mod sets;
mod trigger;

/// The plugin's only export. It runs under libfabric's start-up lock even if another provider is wanted, and may
/// run twice, so it does no more than describe the provider.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut libfabric_sys::fi_provider {
    std::panic::catch_unwind(provider::describe).unwrap_or_default()
}
