//! The engine's behaviour under simulated faults.
//!
//! A failure prints its seed, and `WEFT_SIM_SEED` repeats it. `WEFT_SIM_RUNS` sets the number of random runs, and
//! `WEFT_SIM_FIRST_SEED` where the seeds start.

mod addresses;
mod back_pressure;
mod connections;
mod datagrams;
mod fabrics;
mod failures;
mod handshake;
mod job;
mod memory;
mod random;
mod replay;
mod ring_sizes;
mod routes;
mod seeds;
mod sink;
mod storms;
mod streams;
mod waking;
