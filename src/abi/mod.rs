//! What C sees: a table of calls for each kind of object, and the checks of their arguments.
//!
//! Every call trusts what libfabric's man pages ask of the caller: a pointer that is not null
//! points to what its type and its count say, and an object is not used after it is closed. The
//! `unsafe` blocks here call that "the caller's promise".
//!
//! The functions in the tables rest on that promise although they are not marked `unsafe`, since
//! [`entry()`] can only take safe ones. So only C may call them, or another function of a table
//! that passes its own arguments on.

// The signatures are libfabric's.
#![allow(clippy::too_many_arguments)]

mod atomic;
mod av;
mod av_set;
mod cntr;
mod collective;
mod cq;
mod deferred;
mod domain;
mod endpoint;
mod endpoint_ops;
mod entry;
mod eq;
mod fabric;
mod hints;
mod hmem;
mod info;
mod library;
mod memory;
mod messages;
mod mr;
mod nic;
mod object;
mod pilot;
mod poll_set;
mod rma;
mod trigger;
mod wait;

use std::panic::catch_unwind;

use libfabric_sys::fi_provider;

use self::entry::entry;

/// The plugin's only export. It runs under libfabric's start-up lock even if another provider is
/// wanted, and may run twice, so it does no more than describe the provider.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut fi_provider {
    // SAFETY: each function is the call that its slot names.
    let (getinfo, fabric) = unsafe { (entry(pilot::getinfo), entry(fabric::open)) };
    let calls = fi_provider {
        getinfo,
        fabric,
        cleanup: Some(cleanup),
        ..Default::default()
    };
    catch_unwind(|| library::register(calls)).unwrap_or_default()
}

/// Runs at exit. A process that did not close its endpoints still delivers what it was told is sent.
extern "C" fn cleanup() {
    _ = catch_unwind(crate::domain::finish_all);
}
