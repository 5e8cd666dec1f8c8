//! The engine between the carriers and the crates above. It is not a public interface, and may change in any release.
//!
//! An `Endpoint` owns a rank's peers. A [`Group`] is a fixed list of them, and opens channels of three kinds:
//! [`Sequence`] for collective calls, [`Messages`] for sends and receives, and [`Mailbox`] for RPC. The calling thread
//! moves its own bytes. Background threads only carry control messages, and wake threads that sleep.

mod backoff;
mod blame;
mod call_site;
mod channel;
mod control;
mod creation;
mod deadlock;
mod endpoint;

mod call_log;
mod control_message;
mod event_count;
mod exits;
mod fabric;
mod failure;
mod flow;
mod generations;
#[cfg(all(test, target_os = "linux", not(loom)))]
mod golden;
mod group;
mod ids;
mod leaving;
mod link;
mod mailbox;
mod matching;
mod messages;
mod monitor;
mod monitor_handle;
mod regroup;
mod sequence;
mod status;
#[cfg(all(test, not(loom)))]
mod tests;
mod timeline;
mod wait;
mod waits;

pub(crate) use backoff::SpinPolicy;
pub use call_log::Signature;
pub use call_site::{CallScope, CallSite};
pub(crate) use control_message::ExclusionAddress;
pub use creation::Origin;
pub use endpoint::Counters;
pub(crate) use endpoint::{Endpoint, Lane};
pub(crate) use fabric::{Fabric, Rejoin};
pub(crate) use failure::Failure;
pub use group::Group;
pub use mailbox::Mailbox;
pub use messages::{Messages, Transfer};
pub(crate) use monitor::{BEATS, Monitor, longest_silence};
pub(crate) use monitor_handle::MonitorHandle;
pub use sequence::{Call, Children, IN_FLIGHT, Sequence};
pub(crate) use waits::Stuck;
pub use waits::{Awaiting, Busy};

pub use crate::carrier::MAX_PARTS;
pub use crate::copy::{append, copy_raw};
pub use crate::log::{name_ranks, panic_message, warn};
pub use crate::process::{AtExit, at_exit, spawn, spawn_service};

/// The clock for deadlines, which stands still while the process is suspended.
pub mod clock {
    pub use crate::process::clock::{after, now, since, wait_for, wake_time};
}

/// Folds `value` into `hash`. Every rank must get the same result, so this is no `std` hasher.
#[inline]
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let product = u128::from(hash ^ value ^ 0x2545_f491_4f6c_dd1d) * 0x9e37_79b9_7f4a_7c15;
    (product as u64 ^ (product >> 64) as u64).wrapping_add(hash.rotate_left(23))
}
