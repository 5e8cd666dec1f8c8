//! Who is in a group, and how that changes.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::Endpoint;
use crate::error::TransportError;

/// The members of a group.
///
/// A process's *job rank* is its rank at the start of the job, or the next unused number if it joined later. It never
/// changes and is never given again. Errors name job ranks.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Membership {
    /// 0 at the start, and higher after each `regroup`. A sub-group has its parent's.
    pub generation: u64,
    /// Each member's job rank, in the order of its rank in the group.
    pub ranks: Vec<usize>,
    /// The job ranks that were in the group that `regroup` was called on, and are not in this one.
    pub left: Vec<usize>,
    /// The job ranks that are new. A process that joins finds itself here.
    pub joined: Vec<usize>,
}

impl Membership {
    /// A process's rank in the group, if it is a member.
    pub fn rank_of(&self, job_rank: usize) -> Option<usize> {
        self.ranks.iter().position(|&member| member == job_rank)
    }
}

/// A rank that has come or gone, by its job rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc explains its fields")]
pub enum Change {
    /// The rank is gone, which shows without a `regroup`. After a goodbye, `cause` is `ChannelClosed`.
    Left { rank: usize, cause: TransportError },
    /// A `regroup` has admitted the rank.
    Joined { rank: usize },
}

/// The changes in the whole job since a group's generation began, in the order in which this rank learnt of them.
///
/// It is no `Iterator`, since each wait needs a timeout and the changes have no end.
pub struct Changes {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) seen: usize,
}

impl Changes {
    /// The next change, or `None` if there is none within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Option<Change> {
        self.endpoint.change(self.seen, timeout).inspect(|_| self.seen += 1)
    }
}

impl std::fmt::Debug for Changes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Changes").field("seen", &self.seen).finish_non_exhaustive()
    }
}
