//! Workers: an engine with its transports, and its way to the queues and counters.

mod completions;
mod instance;
mod process;
mod reports;
mod signals;
mod trace;
mod transports;
mod verdicts;
mod workers;

pub use self::instance::{DomainConfig, Driver, Worker, WorkerSpec};
pub use self::reports::{Monitor, print_error};
pub use self::signals::{Signals, Source};
pub use self::transports::check_settings;
pub use self::workers::Workers;
