//! Workers: an engine with its transports, and its way to the queues and counters.

mod addresses;
mod completions;
mod driving;
mod hmem;
mod identity;
mod instance;
mod monitor;
mod offers;
mod pace;
mod peer_map;
mod process;
mod reports;
mod saving;
mod signals;
mod trace;
mod transports;
mod verdicts;
mod yielding;

pub use self::driving::Application;
pub use self::hmem::{Ban, Hmem, Interface, offers_hmem};
pub use self::identity::Identity;
pub use self::instance::{DomainConfig, Worker, WorkerSpec, Workers};
pub use self::monitor::Monitor;
pub use self::offers::{Offer, home_of, offers};
pub use self::process::Process;
pub use self::reports::{Gathered, print_error};
pub use self::signals::{Signals, Source};
