//! The trait that every transport presents to programs.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use dist_core::error::Result;
use dist_core::membership::Membership;
use dist_engine::{Changes, Counters, Group, Transfer};

/// One rank's connection to the others of its group.
///
/// Only this workspace implements the trait; a new transport goes beneath it, as a [`Pipe`](crate::Pipe). All
/// backends follow the same rules:
///
/// - **Order.** Messages from one rank to another arrive whole and in the order they were sent. Collectives, RPC and
///   each sub-group have channels of their own, and never take or delay these messages.
/// - **Blocking.** `send` does not wait for the receiver's program while, counting the message, at most 1 MiB is
///   unreceived, where an empty message counts as a byte. Beyond that it may wait for `recv`, as it may once 256 MiB to
///   that rank are unreceived on all channels together.
/// - **Threads.** Any number may call at once, also for the same peer.
/// - **Failure.** An abort, or a call that passes [`Config::timeout`](crate::Config::timeout), fails every call on the
///   group, on every rank, with the first cause. So does a rank that is lost, but for the sends and receives between
///   the others, which go on until one of them regroups. A rank that ends cleanly fails only the
///   calls that it never made. After an error, a receive's buffer holds unspecified bytes. The survivors can go on
///   with [`regroup`](Self::regroup).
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
    #[track_caller]
    fn send(&self, data: &[u8], dst_rank: usize) -> Result<()> {
        self.group().transfer(Transfer::send(dst_rank, data), None)
    }

    /// Receives the next message from a rank. If `dst` does not have its length, this fails with
    /// [`SizeMismatch`](crate::TransportError::SizeMismatch), and the message stays queued.
    #[track_caller]
    fn recv(&self, dst: &mut [u8], src_rank: usize) -> Result<()> {
        self.group().transfer(Transfer::recv(src_rank, dst), None)
    }

    /// Like [`recv`](Self::recv), but fails with [`Timeout`](crate::TransportError::Timeout) if no message has begun
    /// to arrive in time. That consumes nothing, tells no peer, and leaves the group usable.
    #[track_caller]
    fn recv_timeout(&self, dst: &mut [u8], src_rank: usize, timeout: Duration) -> Result<()> {
        self.group().transfer(Transfer::recv(src_rank, dst), Some(timeout))
    }

    /// Returns once every rank of the group has called it.
    #[track_caller]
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

    /// This process's number in the whole job, by which errors name it. See [`Membership`].
    fn job_rank(&self) -> usize {
        self.group().job_rank(self.rank())
    }

    /// The group's generation and members.
    fn membership(&self) -> &Membership {
        self.group().membership()
    }

    /// Agrees with the other survivors on the job's next generation: without the ranks that are lost or have left, and
    /// with the processes that wait to join. Ranks keep their order, and are numbered again from 0.
    ///
    /// Every survivor calls it once, on the whole job's latest group. Another rank may be lost at any moment, so the
    /// first call on the new group can fail too. Older groups go on working unless they contain a lost rank.
    ///
    /// A rank that does not come within [`Config::timeout`](crate::Config::timeout) is put out. After a call has timed
    /// out, it gets only the heartbeat timeout.
    ///
    /// # Errors
    ///
    /// [`Excluded`](crate::TransportError::Excluded) if the others have put this rank out, and
    /// [`NoQuorum`](crate::TransportError::NoQuorum) if another group could be going on: both allow a
    /// [`rejoin`](Self::rejoin). [`TooFewRanks`](crate::TransportError::TooFewRanks) below the job's minimum.
    fn regroup(&self) -> Result<Arc<dyn Backend>> {
        self.group().regroup().map(JobBackend::shared)
    }

    /// Whether this rank knows of a reason to [`regroup`](Self::regroup), or learns of one within `wait`: a rank is
    /// lost or has left, a process waits to join, or another rank is regrouping.
    ///
    /// Ranks learn at different moments. To regroup between two steps, combine the answers in a collective call.
    fn regroup_due(&self, wait: Duration) -> bool {
        self.group().regroup_due(wait)
    }

    /// Says goodbye to the job now, as dropping the last handle would. Later calls of this process fail.
    ///
    /// It waits until the other ranks have all that this one sent, for as long as they are heard from and at most for
    /// [`Config::timeout`](crate::Config::timeout). It warns of those that may not have it.
    fn leave(&self) {
        self.group().leave();
    }

    /// Like [`leave`](Self::leave), but gives [`Undelivered`](crate::TransportError::Undelivered) in place of the
    /// warning.
    fn try_leave(&self) -> Result<()> {
        self.group().try_leave()
    }

    /// Leaves, and joins again under a new job rank when the others next regroup. This is for a rank that is out.
    fn rejoin(&self) -> Result<Arc<dyn Backend>> {
        self.group().rejoin().map(JobBackend::shared)
    }

    /// Where up to 32 members of the job's latest generation listen: what a new process needs in
    /// [`Config::join`](crate::Config::join). There are none if no process can join.
    fn join_addresses(&self) -> Vec<String> {
        self.group().join_addresses()
    }

    /// Watches ranks leave and join.
    fn changes(&self) -> Changes {
        self.group().changes()
    }
}

/// One generation of a whole job.
pub(crate) struct JobBackend(Group);

impl JobBackend {
    pub(crate) fn shared(group: Group) -> Arc<dyn Backend> {
        Arc::new(Self(group))
    }
}

impl Backend for JobBackend {
    fn group(&self) -> &Group {
        &self.0
    }
}

impl std::fmt::Debug for dyn Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.group().fmt(f)
    }
}
