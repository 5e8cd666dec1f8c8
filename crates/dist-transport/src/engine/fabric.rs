//! What the engine asks of whatever connects its endpoints.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::endpoint::Lane;
use super::group::Group;
use super::notice::Notice;
use crate::agreement::View;
use crate::config::Config;
use crate::error::Result;
use crate::net::Roster;

/// Applies to join the job, and waits to be admitted.
pub(crate) type Application = Box<dyn FnOnce() -> Result<Group>>;

/// Sockets, a user's pipes or the simulator.
pub(crate) trait Fabric: Send + Sync {
    /// Starts to make a link, which comes to both ends through `Endpoint::attach`.
    fn open(&self, peer: usize, lane: Lane);
    /// Gets a notice to the peer's `Endpoint::hear`, in order. It may get there before this returns, so the caller must
    /// hold no lock.
    fn tell(&self, peer: usize, notice: &Notice);
    /// A waker that has the link tended in the background.
    fn caretaker(&self, peer: usize, lane: Lane) -> Waker;
    /// A new generation begins: lets its newcomers in, and frees what the ranks that it lacks held.
    fn install(&self, view: &Arc<View>, roster: &Arc<Roster>);
    /// Whether the peer has certainly ended, and either all that it ever told this rank has been heard, or it never
    /// voted for a generation after `generation`. `is_drained` says that its control pipe was read to the end.
    fn has_exited(&self, peer: usize, is_drained: bool, generation: u64) -> bool;
    /// How long ranks without a quorum wait for `has_exited` to change its answer.
    fn exit_news_time(&self) -> Duration;
    /// Where a new process finds the job.
    fn contacts(&self) -> Vec<String>;
    /// The way back into the job, for after this rank has left.
    fn reapply(&self, config: &Config) -> Option<Application>;
    /// Stops all background work; if `linger`, only once the peers have read what was sent, or a short time is up.
    /// This rank knows of the job ranks below `ranks`.
    fn stop(&self, linger: bool, ranks: usize);
}
