//! Operations: the protocols that turn the caller's requests into frames and zero-copy transfers, and frames into
//! completions.
//!
//! Each file uses only those before it in this order: `job`, `pipeline`, `protocol`, `rkeys`, `exposed`, `responder`,
//! `exposure`, `table`, `emulated`, `pins`, `staged_tx`, `staged_rx`, `bounce`, `zero_copy`, `rendezvous`, `receive`,
//! `segments`, `transmit`, `cancel`.

mod bounce;
mod cancel;
mod emulated;
mod exposed;
mod exposure;
mod job;
mod pins;
mod pipeline;
mod protocol;
mod receive;
mod rendezvous;
mod responder;
mod rkeys;
mod segments;
mod staged_rx;
mod staged_tx;
mod table;
mod transmit;
mod zero_copy;

pub use job::{Request, RmaRequest, Submission, Then};
pub use protocol::{RmaStart, only_frame};
pub use responder::{Remote, Responder};
pub use rkeys::RemoteRegion;
pub use table::{Operations, QUEUE_LIMIT};
pub use transmit::Emitted;
pub use zero_copy::{Outlook, Stall};
