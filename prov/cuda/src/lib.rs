//! The [`Copier`](weft_transport::Copier) for CUDA memory.
//!
//! Nothing here initialises CUDA: a program that has not done so has no device memory, and may yet want to fork.

mod allocation;
mod cache;
mod context;
mod copier;
mod driver;
mod owned;

pub use copier::Cuda;
pub use owned::OwnedMemory;
