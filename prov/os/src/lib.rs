//! What weft's crates share of the operating system.

mod clock;
mod fork;
pub mod futex;
mod interfaces;
mod mapping;
mod poll;
mod process;
mod scheduling;
pub mod unmapped;

pub use clock::monotonic_nanos;
pub use fork::{CloseOnFork, Fd, PerProcess, generation};
pub use interfaces::{Interface, host_name, interfaces, is_own_address, service_port};
pub use mapping::Mapping;
pub use poll::{EventFd, Interest, Poller, Timer, Wake, wait_hung_up, wait_readable};
pub use process::{Credentials, memory_limit, own_users_pid, random, spawn, survive_sigpipe};
pub use scheduling::{preemptions, prefer_latency};
