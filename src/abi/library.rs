//! The provider's description, and what it borrows from libfabric: the log and the parameters.

use std::ffi::{CStr, CString, c_char};
use std::sync::{Once, OnceLock};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_os::PerProcess;
use weft_settings::{HELP, Launch, Misspelt, Settings};

use crate::error::{Result, unusable};
use crate::worker::{Identity, print_error};

const NEWEST_TESTED: u32 = version(2, 6);

struct Provider {
    libfabric: Library,
    /// libfabric writes into it.
    raw: *mut fi_provider,
}

// SAFETY: the description is leaked, and only libfabric touches it after `register`.
unsafe impl Send for Provider {}
// SAFETY: as above.
unsafe impl Sync for Provider {}

static PROVIDER: OnceLock<Provider> = OnceLock::new();

pub fn library() -> &'static Library {
    &PROVIDER
        .get()
        .expect("libfabric calls fi_prov_ini first")
        .libfabric
}

/// Describes the provider, with the functions in `calls`.
pub fn register(calls: fi_provider) -> *mut fi_provider {
    let Some(libfabric) = Library::find() else {
        return std::ptr::null_mut();
    };
    let number = |text: &str| text.parse().unwrap_or(0);
    let provider = PROVIDER.get_or_init(|| {
        let raw = Box::into_raw(Box::new(fi_provider {
            version: version(
                number(env!("CARGO_PKG_VERSION_MAJOR")),
                number(env!("CARGO_PKG_VERSION_MINOR")),
            ),
            // libfabric hides a provider from applications that ask for a newer version than it declares.
            fi_version: libfabric.version.min(version(2, 0xffff)),
            name: c"weft".as_ptr(),
            ..calls
        }));
        for (name, help) in HELP.map(|(name, help)| (c_string(name), c_string(help))) {
            // SAFETY: the format takes one C string, and libfabric copies both. Numbers are declared as
            // strings, because libfabric would read nonsense as 0.
            unsafe {
                (libfabric.param_define)(
                    raw,
                    name.as_ptr(),
                    FI_PARAM_STRING,
                    c"%s".as_ptr(),
                    help.as_ptr(),
                )
            };
        }
        Provider { libfabric, raw }
    });
    if log::set_logger(provider).is_ok() {
        log::set_max_level(log::LevelFilter::Debug);
        if provider.libfabric.version > NEWEST_TESTED {
            log::info!("this libfabric is newer than 2.6, the latest that weft was tested with");
        }
    }
    provider.raw
}

pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// A job's ranks have the same variables, so the others leave standard error to the first.
fn warn_of_misspelt() {
    let level = if Launch::from_environment().speaks_for_job() {
        log::Level::Error
    } else {
        log::Level::Warn
    };
    for Misspelt { name, nearest } in weft_settings::misspelt() {
        log::log!(
            level,
            "{name} is not a setting, and has no effect; did you mean {nearest}?"
        );
    }
}

/// A string parameter of `owner`, or of libfabric itself if that is null. libfabric also reads its configuration file.
fn parameter(owner: *const fi_provider, name: &str) -> Option<String> {
    let mut value = std::ptr::null::<c_char>();
    // SAFETY: a string parameter is returned as a borrowed C string.
    unsafe {
        let found =
            (library().param_get)(owner, c_string(name).as_ptr(), (&raw mut value).cast()) == 0;
        (found && !value.is_null()).then(|| CStr::from_ptr(value).to_string_lossy().into_owned())
    }
}

/// `FI_PROVIDER`.
pub fn provider_filter() -> Option<String> {
    parameter(std::ptr::null(), "provider")
}

pub fn settings() -> Result<Settings> {
    static SPELLING: Once = Once::new();
    SPELLING.call_once(warn_of_misspelt);
    let get = |name: &str| parameter(PROVIDER.get()?.raw, name);
    // libfabric logs each value that it returns, which must not happen to the secret.
    let read = Settings::read(|name| {
        if name == "job_key" {
            std::env::var_os("FI_WEFT_JOB_KEY").map(|key| key.to_string_lossy().into())
        } else {
            get(name)
        }
    });
    read.map_err(|cause| unusable(libc::EINVAL, &cause))
}

fn level_of(level: log::Level) -> u32 {
    match level {
        log::Level::Error | log::Level::Warn => FI_LOG_WARN,
        log::Level::Info => FI_LOG_INFO,
        log::Level::Debug | log::Level::Trace => FI_LOG_DEBUG,
    }
}

/// libfabric's log is silent by default, so each distinct error also goes to standard error, once. An error ends
/// with the process that has it, since a job's lines all land in one file.
impl log::Log for Provider {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        // SAFETY: the description is valid for ever.
        unsafe {
            (self.libfabric.log_enabled)(self.raw, level_of(metadata.level()), FI_LOG_CORE) != 0
        }
    }

    fn log(&self, record: &log::Record) {
        static SHOWN: PerProcess<Mutex<Vec<String>>> = PerProcess::new();
        let signed = || format!("{} [{}]", record.args(), Identity::current());
        if self.enabled(record.metadata()) {
            let place = c_string(record.target());
            let text = c_string(&match record.level() {
                log::Level::Error => signed(),
                _ => record.args().to_string(),
            });
            let (level, line) = (level_of(record.level()), record.line().unwrap_or(0) as _);
            // SAFETY: the format takes one C string.
            unsafe {
                (self.libfabric.log)(
                    self.raw,
                    level,
                    FI_LOG_CORE,
                    place.as_ptr(),
                    line,
                    c"%s\n".as_ptr(),
                    text.as_ptr(),
                )
            };
        } else if record.level() == log::Level::Error {
            let text = format!("weft: {}\n", signed());
            let mut shown = SHOWN.get(Mutex::default).lock();
            if shown.len() < 64 && !shown.contains(&text) {
                print_error(&text);
                shown.push(text);
            }
        }
    }

    fn flush(&self) {}
}
