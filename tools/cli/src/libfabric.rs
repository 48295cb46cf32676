//! The system's libfabric, and where it looks for the plugin.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use libfabric_sys::{Library, fi_fabric_attr, fi_info, fid_fabric};

pub const PLUGIN: &str = "libweft_fi.so";

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;
type OpenFabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;

pub struct Libfabric {
    pub path: PathBuf,
    pub core: Library,
    pub getinfo: GetInfo,
    pub fabric: OpenFabric,
}

impl Libfabric {
    pub fn load() -> Result<Libfabric> {
        // SAFETY: the names are C strings, results are checked before they are used, and each symbol is taken at
        // the version whose signature is declared above. The library is never closed.
        unsafe {
            let handle = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                bail!(
                    "cannot load libfabric: {}",
                    CStr::from_ptr(libc::dlerror()).to_string_lossy()
                );
            }
            let getinfo = libc::dlvsym(handle, c"fi_getinfo".as_ptr(), c"FABRIC_1.3".as_ptr());
            let fabric = libc::dlvsym(handle, c"fi_fabric".as_ptr(), c"FABRIC_1.1".as_ptr());
            let mut found: libc::Dl_info = std::mem::zeroed();
            let complete =
                !getinfo.is_null() && !fabric.is_null() && libc::dladdr(getinfo, &mut found) != 0;
            Ok(Libfabric {
                core: Library::find()
                    .filter(|_| complete)
                    .context("libfabric is too old")?,
                path: Path::new(OsStr::from_bytes(
                    CStr::from_ptr(found.dli_fname).to_bytes(),
                ))
                .canonicalize()?,
                getinfo: std::mem::transmute::<*mut c_void, GetInfo>(getinfo),
                fabric: std::mem::transmute::<*mut c_void, OpenFabric>(fabric),
            })
        }
    }

    pub fn version(&self) -> (u32, u32) {
        (self.core.version >> 16, self.core.version & 0xffff)
    }

    /// Where this library looks when `FI_PROVIDER_PATH` is unset.
    pub fn default_folder(&self) -> PathBuf {
        self.path.with_file_name("libfabric")
    }

    /// The folders in which libfabric looks, given the present environment.
    pub fn searched(&self) -> Vec<PathBuf> {
        let given = std::env::var("FI_PROVIDER_PATH")
            .ok()
            .filter(|paths| !paths.is_empty());
        given.map_or(vec![self.default_folder()], |paths| {
            std::env::split_paths(paths.trim_start_matches('@')).collect()
        })
    }

    /// The first folder with the plugin in it: of those searched, the default one, and this program's own.
    pub fn plugin_folder(&self) -> Option<PathBuf> {
        let own = std::env::current_exe().ok();
        let near = own
            .iter()
            .filter_map(|own| own.parent())
            .flat_map(own_folders);
        let mut folders = self
            .searched()
            .into_iter()
            .chain([self.default_folder()])
            .chain(near);
        folders
            .find(|folder| folder.join(PLUGIN).is_file())?
            .canonicalize()
            .ok()
    }
}

/// Where the plugin may be that was installed or built with the programs in `bin`.
fn own_folders(bin: &Path) -> Vec<PathBuf> {
    let prefix = bin.join("..");
    // scripts/install writes a line for each --libdir, the latest first. A line may be an absolute path.
    let record = std::fs::read(prefix.join("share/weft/libdirs")).unwrap_or_default();
    record
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty())
        .chain([b"lib".as_slice()])
        .map(|libdir| prefix.join(OsStr::from_bytes(libdir)).join("libfabric"))
        .chain([bin.into()])
        .collect()
}
