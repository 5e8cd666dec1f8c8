//! What ranks agree on, and what they say to each other to get there.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// One generation of the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct View {
    pub generation: u64,
    /// The members' job ranks, rising.
    pub ranks: Vec<usize>,
    /// The processes that join with this generation. They are its last members.
    pub joiners: Vec<JoinRequest>,
    /// The lowest job rank that has never been given.
    pub next_rank: usize,
}

impl View {
    pub(crate) fn first(ranks: usize) -> Self {
        Self { generation: 0, ranks: (0..ranks).collect(), joiners: Vec::new(), next_rank: ranks }
    }

    pub(crate) fn contains(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// The members that were in the generation before.
    pub(crate) fn survivors(&self) -> &[usize] {
        &self.ranks[..self.ranks.len() - self.joiners.len()]
    }

    /// Each joiner with its job rank.
    pub(crate) fn joiner_ranks(&self) -> impl Iterator<Item = (usize, &JoinRequest)> {
        (self.next_rank - self.joiners.len()..).zip(&self.joiners)
    }

    /// Whether a view that came over the network can be used.
    pub(crate) fn is_sound(&self) -> bool {
        self.ranks.is_sorted_by(|a, b| a < b)
            && self.ranks.last().is_some_and(|&last| last < self.next_rank)
            && (self.joiners.len()..=crate::config::MAX_RANKS).contains(&self.next_rank)
            && self.joiner_ranks().all(|(rank, _)| self.contains(rank))
    }
}

/// A process that asks to join.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    /// Random, and so its own.
    pub token: [u8; 16],
    /// Its items for the job's topology.
    pub host: usize,
    pub shared: Option<usize>,
    pub oversubscribed: bool,
    /// Where it listens, in the fabric's own encoding.
    pub contact: Vec<u8>,
}

/// A view that a member has voted for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Vote {
    pub ballot: usize,
    pub view: Arc<View>,
}

/// Where a member that is regrouping stands.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Promise {
    pub suspects: Vec<usize>,
    /// The suspects that it knows to have ended without ever voting against it.
    pub exited: Vec<usize>,
    pub join_requests: Vec<JoinRequest>,
    pub vote: Option<Vote>,
}

/// `generation` is the one that the sender is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Message {
    Promise {
        generation: u64,
        promise: Arc<Promise>,
    },
    Propose {
        generation: u64,
        vote: Vote,
    },
    Accept {
        generation: u64,
        ballot: usize,
    },
    /// The sender is about to vote without the receiver.
    Exclude,
    Decided {
        view: Arc<View>,
    },
}

#[cfg(all(test, not(loom)))]
impl Message {
    /// One of each kind.
    pub(crate) fn samples() -> [Self; 5] {
        let join_request =
            JoinRequest { token: [1; 16], host: 2, shared: Some(3), oversubscribed: true, contact: vec![4] };
        let view =
            Arc::new(View { generation: 1, ranks: vec![0, 2], joiners: vec![join_request.clone()], next_rank: 3 });
        let vote = Vote { ballot: 1, view: Arc::clone(&view) };
        let promise =
            Promise { suspects: vec![1], exited: vec![5], join_requests: vec![join_request], vote: Some(vote.clone()) };
        [
            Self::Promise { generation: 6, promise: Arc::new(promise) },
            Self::Propose { generation: 7, vote },
            Self::Accept { generation: 8, ballot: 9 },
            Self::Exclude,
            Self::Decided { view },
        ]
    }
}
