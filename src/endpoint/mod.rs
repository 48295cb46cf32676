//! Endpoints and their contexts, and posting operations through them.

mod bindings;
mod ending;
mod endpoints;
mod op;
mod rdm;
mod record;
mod shared_rx;

pub use self::bindings::{Binding, DIRECTIONS};
pub use self::ending::Quiescence;
pub use self::endpoints::Endpoints;
pub use self::op::{Counting, OpFlags, OpInfo, Pattern, Request, RxOp, Tag, TxOp, TxRequest};
pub use self::rdm::{Endpoint, Role};
pub use self::record::Record;
