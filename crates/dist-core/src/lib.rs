//! What every layer of `dist` shares: errors, settings, membership, the wire encoding, and the care that a library
//! must take of the program's process. It opens no sockets, and knows no peer.
//!
//! This crate is internal to `dist`, and may change in any release. Programs use `dist-transport`.
#![allow(missing_docs, reason = "only the crates of this workspace use what `dist-transport` does not export")]

pub mod config;
pub mod distrun;
pub mod error;
pub mod ipc;
pub mod log;
pub mod membership;
pub mod process;
pub mod topology;
pub mod wire;

/// Settings for a property test that does the same on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
