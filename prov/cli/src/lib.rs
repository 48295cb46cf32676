//! The parts of the `weft` command. `docs/command.md` describes them and the formats that they read.

pub mod input;
pub mod live;
pub mod reports;
pub mod stats;
pub mod summary;
pub mod svg;
pub mod text;
pub mod top;
