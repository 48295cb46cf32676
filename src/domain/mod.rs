//! A domain: the lock around its objects, the routing between them, and its progress thread.

mod close;
mod handle;
mod instance;
mod progress;
mod state;
#[cfg(test)]
mod tests;
mod waiting;

pub use self::close::finish_all;
pub use self::handle::Handle;
pub use self::instance::Domain;
pub use self::state::State;
pub use self::waiting::Waited;
