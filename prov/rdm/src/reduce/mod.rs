//! Atomic operators, carried out by the target's CPU.

mod number;
mod operator;
mod reduction;

pub use operator::{Datatype, Operator};
pub use reduction::{MAX_BYTES, Reduction};
