//! The engine between a job's connections and the crates above.
//!
//! An [`Endpoint`] owns a rank's peers. A [`Group`] is a fixed list of them, and opens channels of three kinds:
//! [`Sequence`] for collective calls, [`Messages`] for sends and receives, and [`Mailbox`] for RPC. The calling thread
//! moves its own bytes. Background threads only carry control messages, and wake threads that sleep.
//!
//! This crate is internal to `dist`, and may change in any release. Programs use `dist-transport`.
#![allow(missing_docs, reason = "only the crates of this workspace use what `dist-transport` does not export")]

mod agreement;
mod arena;
mod backoff;
mod blame;
mod call_log;
mod call_site;
pub mod carrier;
mod channel;
mod control;
mod copy;
mod creation;
mod endpoint;
mod event_count;
mod failure;
#[cfg(all(test, target_os = "linux", not(loom)))]
mod golden;
mod group;
mod ids;
mod lane;
mod link;
mod lock;
mod members;
mod status;
mod table;
#[cfg(all(test, not(loom)))]
mod tests;
mod timeline;
mod tuner;
mod turns;
mod wait_graph;

pub use arena::{Arena, SharedBytes};
pub use backoff::SpinPolicy;
pub use call_log::Signature;
pub use call_site::{CallScope, CallSite};
pub use carrier::{MAX_PARTS, Payload};
pub use channel::mailbox::Mailbox;
pub use channel::messages::{Envelope, Messages, Request, Resize, Transfer};
pub use channel::sequence::{Call, Children, IN_FLIGHT, Sequence};
pub use channel::wait::set_interrupt_check;
pub use control::message::ExclusionAddress;
pub use copy::{append, copy_raw};
pub use creation::Origin;
pub use endpoint::fabric::{Fabric, Rejoin};
pub use endpoint::leaving::LeaveGuard;
pub use endpoint::monitor::{Monitor, longest_silence};
pub use endpoint::monitor_handle::MonitorHandle;
pub use endpoint::waits::{Awaiting, Busy, Stuck};
pub use endpoint::{Counters, Endpoint};
pub use failure::Failure;
pub use group::Group;
pub use group::changes::Changes;
pub use lane::{Lane, PIPES};
pub use link::flow::bytes_in_flight;
pub use lock::{Lock, LockGuard};
pub use table::Table;
pub use tuner::Tuner;

/// Folds `value` into `hash`. Every rank must get the same result, so this is no `std` hasher.
#[inline]
pub fn mix(hash: u64, value: u64) -> u64 {
    let product = u128::from(hash ^ value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_add(hash.rotate_left(23))
}

/// Settings for a property test that does the same on every run.
#[cfg(all(test, not(loom)))]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
