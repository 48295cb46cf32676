//! A domain: its workers with their locks, the state that they share, and its progress thread.
//!
//! A data call takes only its worker's lock. Any other call takes the domain's, and inside that the workers' one at
//! a time. Inside a worker's lock come only those of an address vector, a queue, the regions and the quota, which
//! never call back.

mod close;
mod handle;
mod instance;
mod members;
mod outputs;
mod posting;
mod progress;
mod shared;
mod state;
#[cfg(test)]
mod tests;
mod triggering;
mod visitor;

pub use self::close::finish_all;
pub use self::handle::Handle;
pub use self::instance::{Domain, Model};
pub use self::outputs::{CntrHandle, CqHandle, OutputHandle, Waited};
pub use self::posting::EndpointHandle;
pub use self::shared::Caller;
pub use self::state::State;
