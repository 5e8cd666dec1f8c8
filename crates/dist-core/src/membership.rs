//! Who is in a group, and how that changes.

use serde::{Deserialize, Serialize};

use crate::config::MAX_RANKS;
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
    /// The job ranks that were in the group that `regroup` was called on, and are not in this one. In generation 0, those
    /// without which the job has started.
    pub left: Vec<usize>,
    /// The job ranks that are new. A process that joins finds itself here.
    pub joined: Vec<usize>,
}

impl Membership {
    #[doc(hidden)]
    pub fn new(generation: u64, ranks: Vec<usize>) -> Self {
        Self { generation, ranks, ..Self::default() }
    }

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

/// One generation of the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct View {
    pub generation: u64,
    /// The members' job ranks, rising.
    pub ranks: Vec<usize>,
    /// The processes that join with this generation. They are its last members.
    pub joiners: Vec<JoinRequest>,
    /// The lowest job rank that has never been given.
    pub next_rank: usize,
}

impl View {
    pub fn first(ranks: usize) -> Self {
        Self { generation: 0, ranks: (0..ranks).collect(), joiners: Vec::new(), next_rank: ranks }
    }

    pub fn contains(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// The members that were in the generation before.
    pub fn survivors(&self) -> &[usize] {
        &self.ranks[..self.ranks.len() - self.joiners.len()]
    }

    /// Each joiner with its job rank.
    pub fn joiner_ranks(&self) -> impl Iterator<Item = (usize, &JoinRequest)> {
        (self.next_rank - self.joiners.len()..).zip(&self.joiners)
    }

    /// Whether a view that came over the network can be used.
    pub fn is_sound(&self) -> bool {
        self.ranks.is_sorted_by(|a, b| a < b)
            && self.ranks.last().is_some_and(|&last| last < self.next_rank)
            && (self.joiners.len()..=MAX_RANKS).contains(&self.next_rank)
            && self.joiner_ranks().all(|(rank, _)| self.contains(rank))
    }
}

/// A process that asks to join.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct JoinRequest {
    /// Random, and so its own.
    pub token: [u8; 16],
    /// Its items for the job's topology.
    pub host: usize,
    pub shared: Option<usize>,
    pub oversubscribed: bool,
    /// Where it listens, in the fabric's own encoding.
    pub contact: Vec<u8>,
}
