//! The trait that every transport presents to programs.

use std::any::Any;
use std::time::Duration;

use crate::engine::{Counters, Group, Transfer};
use crate::error::Result;

/// One rank's connection to the others of its group.
///
/// Only this workspace implements the trait; a new transport goes beneath it, as a [`Pipe`](crate::Pipe). All
/// backends follow the same rules:
///
/// - **Order.** Messages from one rank to another arrive whole and in the order they were sent. Collectives, RPC and
///   each sub-group have channels of their own, and never take or delay these messages.
/// - **Blocking.** `send` does not wait for the receiver's program while, counting the message, at most 1 MiB is
///   unreceived, where each message counts 64 bytes more than its length. Beyond that it may wait for `recv`.
/// - **Threads.** Any number may call at once, also for the same peer.
/// - **Failure.** A rank that is lost, an abort, or a call that passes [`Config::timeout`](crate::Config::timeout)
///   fails every call on the group, on every rank, with the first cause. A rank that ends cleanly fails only the
///   calls that it never made. After an error, a receive's buffer holds unspecified bytes.
pub trait Backend: Any + Send + Sync {
    #[doc(hidden)]
    fn group(&self) -> &Group;

    /// This rank's number, from 0.
    fn rank(&self) -> usize {
        self.group().rank()
    }

    /// How many ranks the group has.
    fn world_size(&self) -> usize {
        self.group().size()
    }

    /// This rank's number among the group's ranks on its host.
    fn local_rank(&self) -> usize {
        let hosts = self.group().hosts();
        hosts[..self.rank()].iter().filter(|&&host| host == hosts[self.rank()]).count()
    }

    /// How many of the group's ranks are on this host.
    fn local_world_size(&self) -> usize {
        let hosts = self.group().hosts();
        hosts.iter().filter(|&&host| host == hosts[self.rank()]).count()
    }

    /// Sends a message of any length, also none. When this returns, `data` can be reused.
    fn send(&self, data: &[u8], dst_rank: usize) -> Result<()> {
        self.group().transfer(Transfer::send(dst_rank, data), None)
    }

    /// Receives the next message from a rank. If `dst` does not have its length, this fails with
    /// [`SizeMismatch`](crate::TransportError::SizeMismatch), and the message stays queued.
    fn recv(&self, dst: &mut [u8], src_rank: usize) -> Result<()> {
        self.group().transfer(Transfer::recv(src_rank, dst), None)
    }

    /// Like [`recv`](Self::recv), but fails with [`Timeout`](crate::TransportError::Timeout) if no message has begun
    /// to arrive in time. That consumes nothing, tells no peer, and leaves the group usable.
    fn recv_timeout(&self, dst: &mut [u8], src_rank: usize, timeout: Duration) -> Result<()> {
        self.group().transfer(Transfer::recv(src_rank, dst), Some(timeout))
    }

    /// Returns once every rank of the group has called it.
    fn barrier(&self) -> Result<()> {
        self.group().barrier()
    }

    /// Fails every call of the whole job, blocked or yet to come, with [`Aborted`](crate::TransportError::Aborted).
    fn abort(&self, reason: &str) {
        self.group().abort(reason);
    }

    /// What this rank has done so far, in all of its groups.
    fn counters(&self) -> Counters {
        self.group().counters()
    }
}

impl std::fmt::Debug for dyn Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.group().fmt(f)
    }
}
