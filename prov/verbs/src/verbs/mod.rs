//! One endpoint's verbs transport, which passes each call and each completion on.

mod control;
mod data;
mod state;

pub use self::state::{Options, Verbs};
