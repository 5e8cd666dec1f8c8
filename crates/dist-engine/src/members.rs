//! Who is in a group, and the ids of what it makes.

use std::collections::HashMap;
use std::sync::Arc;

use dist_core::error::{Result, TransportError};
use dist_core::membership::Membership;

use crate::creation::{CreationOrder, Origin};
use crate::endpoint::Endpoint;
use crate::endpoint::leaving::LeaveGuard;
use crate::{ids, mix};

/// What a group makes. Each kind is counted apart, so ranks need only agree on the order within a kind.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Sequence = 1,
    Messages,
    Mailbox,
    SubGroup,
    FramedMessages,
    JobMailbox,
}

/// Who is in a group. Its channels share this.
pub(crate) struct Members {
    pub endpoint: Arc<Endpoint>,
    pub leave_guard: Arc<LeaveGuard>,
    pub id: u64,
    pub membership: Membership,
    /// How many of the endpoint's changes came before this generation.
    pub changes_before: usize,
    pub sorted_job_ranks: Vec<usize>,
    pub rank: usize,
    pub hosts: Vec<usize>,
    pub all_shared_memory: bool,
    pub oversubscribed: bool,
    pub order: CreationOrder,
}

impl Members {
    pub(crate) fn new(
        leave_guard: Arc<LeaveGuard>,
        id: u64,
        membership: Membership,
        changes_before: usize,
    ) -> Arc<Self> {
        let endpoint = Arc::clone(&leave_guard.0);
        let (topology, job_ranks) = (endpoint.topology(), &membership.ranks);
        let mut numbers = HashMap::new();
        let hosts = job_ranks.iter().map(|&rank| {
            let next = numbers.len();
            *numbers.entry(topology.hosts[rank]).or_insert(next)
        });
        let shared = topology.shared[job_ranks[0]];
        let mut sorted_job_ranks = job_ranks.clone();
        sorted_job_ranks.sort_unstable();
        Arc::new(Self {
            sorted_job_ranks,
            hosts: hosts.collect(),
            all_shared_memory: shared.is_some() && job_ranks.iter().all(|&rank| topology.shared[rank] == shared),
            oversubscribed: job_ranks.iter().any(|&rank| topology.oversubscribed[rank]),
            // The first sequence is that of the barriers.
            order: CreationOrder::new(Arc::clone(&endpoint), ids::id(mix(id, Kind::Sequence as u64), 1)),
            rank: membership.rank_of(endpoint.rank()).expect("a rank is in its own groups"),
            endpoint,
            leave_guard,
            id,
            membership,
            changes_before,
        })
    }

    /// Each member's rank in the job.
    #[inline]
    pub(crate) fn job_ranks(&self) -> &[usize] {
        &self.membership.ranks
    }

    pub(crate) fn id_for(&self, kind: u64, origin: Option<Origin>) -> u64 {
        match origin {
            Some(Origin { family, number }) => ids::id(mix(mix(self.id, kind), family), number),
            None => self.next_id(kind),
        }
    }

    /// The id of the next thing of this kind, which every member derives alike. Never 0.
    pub(crate) fn next_id(&self, kind: u64) -> u64 {
        ids::id(mix(self.id, kind), self.order.next(kind, self.job_ranks().len() > 1))
    }

    /// The job's rank for the other end of a transfer.
    #[inline]
    pub(crate) fn peer(&self, rank: usize) -> Result<usize> {
        match self.job_ranks().get(rank) {
            None => Err(TransportError::InvalidRank { rank, world_size: self.job_ranks().len() }),
            Some(_) if rank == self.rank => Err(TransportError::SelfSend { rank }),
            Some(&peer) => Ok(peer),
        }
    }

    pub(crate) fn contains(&self, job_rank: usize) -> bool {
        self.sorted_job_ranks.binary_search(&job_rank).is_ok()
    }
}
