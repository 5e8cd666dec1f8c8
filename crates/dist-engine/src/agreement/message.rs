//! What ranks agree on, and what they say to each other to get there.

use std::sync::Arc;

use dist_core::membership::{JoinRequest, View};
use serde::{Deserialize, Serialize};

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
