//! What the provider starts by itself when something completes: triggered operations and collectives.

mod collectives;
mod groups;
mod schedules;
mod triggers;
mod wire;

pub use self::collectives::{Collectives, Ending};
pub use self::groups::{Call, Groups, Plan};
pub use self::triggers::{Action, Trigger, Triggers};
