//! What the engine asks of whatever connects its endpoints.

use std::io;
use std::sync::Arc;

use dist_core::config::Config;
use dist_core::error::Result;
use dist_core::membership::View;
use dist_core::topology::Topology;

use super::leaving::LeaveGuard;
use crate::control::message::ExclusionAddress;
use crate::lane::Lane;

/// Applies to join the job, and waits to be admitted.
pub type Rejoin = Box<dyn FnOnce() -> Result<LeaveGuard>>;

/// Sockets or the simulator, with whatever threads they need. It is dropped when the rank has left. No method blocks.
pub trait Fabric: Send {
    /// Starts to make a link, which comes to both ends through `Endpoint::attach`.
    fn open(&self, peer: usize, lane: Lane);
    /// A new generation begins: lets its joiners in, and frees what the ranks that it lacks held.
    fn install(&mut self, view: &Arc<View>, topology: &Arc<Topology>);
    /// Where a new process finds the job.
    fn contacts(&self) -> Vec<String>;
    /// The way back into the job, for after this rank has left.
    fn rejoin(&self, config: &Config) -> Option<Rejoin>;
    /// This rank is out, and must no longer speak for the job.
    fn stop_admitting(&mut self);

    /// Whether the launcher says that the peer has ended, without a vote for any generation after `generation`.
    fn has_ended_in(&mut self, peer: usize, generation: u64) -> bool;
    /// Whether the kernel says that a peer of this host has ended, without having used its [`ExclusionAddress`].
    fn has_ended_without_excluding(&mut self, peer: usize) -> bool;
    /// Makes the address at which a peer of this host can exclude this rank.
    fn exclusion_address(&mut self, peer: usize) -> Option<ExclusionAddress>;
    /// Once this succeeds, the address's owner knows of it, whatever becomes of this process and its connections.
    fn exclude(&self, address: &ExclusionAddress) -> io::Result<()>;
}
