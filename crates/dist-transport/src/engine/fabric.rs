//! What the engine asks of whatever connects its endpoints.

use std::io;
use std::sync::Arc;

use super::endpoint::Lane;
use super::group::Group;
use super::notice::ShunAddress;
use crate::agreement::View;
use crate::config::Config;
use crate::error::Result;
use crate::net::Roster;

/// Applies to join the job, and waits to be admitted.
pub(crate) type Application = Box<dyn FnOnce() -> Result<Group>>;

/// Sockets or the simulator, with whatever threads they need. It is dropped when the rank has left. No method blocks.
pub(crate) trait Fabric: Send {
    /// Starts to make a link, which comes to both ends through `Endpoint::attach`.
    fn open(&self, peer: usize, lane: Lane);
    /// A new generation begins: lets its newcomers in, and frees what the ranks that it lacks held.
    fn install(&mut self, view: &Arc<View>, roster: &Arc<Roster>);
    /// Where a new process finds the job.
    fn contacts(&self) -> Vec<String>;
    /// The way back into the job, for after this rank has left.
    fn reapply(&self, config: &Config) -> Option<Application>;
    /// This rank is out, and must no longer speak for the job.
    fn stand_down(&mut self);

    /// Whether the launcher says that the peer has ended, without a vote for any generation after `generation`.
    fn has_ended_in(&mut self, peer: usize, generation: u64) -> bool;
    /// Whether the kernel says that a peer of this host has ended, without having used its [`ShunAddress`].
    fn has_ended_without_shun(&mut self, peer: usize) -> bool;
    /// Makes the address at which a peer of this host can shun this rank.
    fn shun_address(&mut self, peer: usize) -> Option<ShunAddress>;
    /// Once this succeeds, the address's owner knows of it, whatever becomes of this process and its connections.
    fn shun(&self, address: &ShunAddress) -> io::Result<()>;
}
