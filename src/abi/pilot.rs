//! A pilot installation, in which only programs that name weft are offered it.
//!
//! libfabric offers every plugin in its folder to every program, and Open MPI 5 takes a provider that
//! it does not know for a fast one. The switch is a file, because other people's jobs set no variable.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use libfabric_sys::fi_info;

use super::memory::{self, Out};
use super::{info, library};
use crate::error::{Errno, Result};

/// The file beside the plugin that makes it a pilot. What it holds does not matter.
const MARKER: &str = "libweft_fi.pilot";

/// The plugin's path, as libfabric opened it.
fn plugin() -> Option<PathBuf> {
    // SAFETY: zeroes are a valid `Dl_info`. On success it has the name of the plugin, which is never unloaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(plugin as *const _, &mut found) == 0 {
            return None;
        }
        Some(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

/// The plugin may be a symbolic link, and then the marker counts at either end.
fn marker() -> Option<PathBuf> {
    let opened = plugin()?;
    [opened.canonicalize().ok(), Some(opened)]
        .into_iter()
        .flatten()
        .map(|plugin| plugin.with_file_name(MARKER))
        .find(|marker| marker.exists())
}

fn is_weft(name: &str) -> bool {
    name.eq_ignore_ascii_case("weft")
}

/// In `FI_PROVIDER`, a `^` at the start makes the whole list one of providers to leave out.
fn is_in_filter(filter: &str) -> bool {
    !filter.starts_with('^') && filter.split(',').any(is_weft)
}

fn is_named(hints: Option<&fi_info>) -> bool {
    // SAFETY: the caller's promise.
    let hint =
        hints.and_then(|hints| unsafe { memory::text(hints.fabric_attr.as_ref()?.prov_name) });
    hint.is_some_and(|layers| layers.split(';').any(is_weft))
        || library::provider_filter().is_some_and(|filter| is_in_filter(&filter))
}

/// Comes before all else in `fi_getinfo`, so that a program that is passed over opens no device and prints nothing.
pub fn getinfo(
    api: u32,
    node: Option<String>,
    service: Option<String>,
    flags: u64,
    hints: Option<&fi_info>,
    out: Out<*mut fi_info>,
) -> Result {
    // A process keeps its first answer, so a job that is running when the pilot ends sees no change.
    static FOUND: LazyLock<Option<PathBuf>> = LazyLock::new(marker);
    if let Some(marker) = &*FOUND
        && !is_named(hints)
    {
        log::info!(
            "no match: {} keeps weft for programs that name it; set FI_PROVIDER=weft",
            marker.display()
        );
        return Err(Errno::new(libc::ENODATA));
    }
    info::getinfo(api, node, service, flags, hints, out)
}
