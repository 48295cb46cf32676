//! The parts of the `weft` command. `docs/command.md` describes them, and `docs/formats.md` what they read.

pub mod advice;
pub mod buffer;
pub mod child;
pub mod doctor;
pub mod fabric;
pub mod gpu;
pub mod input;
pub mod libfabric;
pub mod live;
pub mod manual;
pub mod mpi;
pub mod ping;
pub mod probe;
pub mod prometheus;
pub mod qualify;
pub mod replay;
pub mod reports;
pub mod rows;
pub mod slurm;
pub mod stats;
pub mod summary;
pub mod svg;
pub mod text;
pub mod top;
pub mod totals;
pub mod trace;
