//! What ranks agree on, and what they say to each other to get there.

use std::sync::Arc;

use crate::wire::{wire_enum, wire_struct};

/// One generation of the job.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct View {
    pub generation: u64,
    /// The members' job ranks, rising.
    pub ranks: Vec<usize>,
    /// The processes that join with this generation. They are its last members.
    pub newcomers: Vec<Applicant>,
    /// The lowest job rank that has never been given.
    pub next_rank: usize,
}
wire_struct!(View { generation, ranks, newcomers, next_rank });

impl View {
    pub(crate) fn first(ranks: usize) -> Self {
        Self { generation: 0, ranks: (0..ranks).collect(), newcomers: Vec::new(), next_rank: ranks }
    }

    pub(crate) fn contains(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    /// The members that were in the generation before.
    pub(crate) fn veterans(&self) -> &[usize] {
        &self.ranks[..self.ranks.len() - self.newcomers.len()]
    }

    /// Each newcomer with its job rank.
    pub(crate) fn arrivals(&self) -> impl Iterator<Item = (usize, &Applicant)> {
        (self.next_rank - self.newcomers.len()..).zip(&self.newcomers)
    }

    /// Whether a view that came over the network can be used.
    pub(crate) fn is_sound(&self) -> bool {
        self.ranks.is_sorted_by(|a, b| a < b)
            && self.ranks.last().is_some_and(|&last| last < self.next_rank)
            && (self.newcomers.len()..=crate::config::MAX_RANKS).contains(&self.next_rank)
            && self.arrivals().all(|(rank, _)| self.contains(rank))
    }
}

/// A process that asks to join.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Applicant {
    /// Random, and so its own.
    pub token: [u8; 16],
    /// Its items for the job's roster.
    pub host: usize,
    pub shared: Option<usize>,
    pub crowded: bool,
    /// Where it listens, in the fabric's own encoding.
    pub contact: Vec<u8>,
}
wire_struct!(Applicant { token, host, shared, crowded, contact });

/// A view that a member has voted for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Vote {
    pub ballot: usize,
    pub view: Arc<View>,
}
wire_struct!(Vote { ballot, view });

/// Where a member that is regrouping stands.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stand {
    pub suspects: Vec<usize>,
    /// The suspects that it knows to have ended without ever voting against it.
    pub exited: Vec<usize>,
    pub applicants: Vec<Applicant>,
    pub vote: Option<Vote>,
}
wire_struct!(Stand { suspects, exited, applicants, vote });

/// `generation` is the one that the sender is in.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Message {
    Stand {
        generation: u64,
        stand: Arc<Stand>,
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
    Shun {},
    Decided {
        view: Arc<View>,
    },
}
wire_enum!(Message {
    0 => Stand { generation, stand },
    1 => Propose { generation, vote },
    2 => Accept { generation, ballot },
    3 => Shun {},
    4 => Decided { view },
});

#[cfg(all(test, not(loom)))]
impl Message {
    /// One of each kind.
    pub(crate) fn samples() -> [Self; 5] {
        let applicant = Applicant { token: [1; 16], host: 2, shared: Some(3), crowded: true, contact: vec![4] };
        let view =
            Arc::new(View { generation: 1, ranks: vec![0, 2], newcomers: vec![applicant.clone()], next_rank: 3 });
        let vote = Vote { ballot: 1, view: Arc::clone(&view) };
        let stand = Stand { suspects: vec![1], exited: vec![5], applicants: vec![applicant], vote: Some(vote.clone()) };
        [
            Self::Stand { generation: 6, stand: Arc::new(stand) },
            Self::Propose { generation: 7, vote },
            Self::Accept { generation: 8, ballot: 9 },
            Self::Shun {},
            Self::Decided { view },
        ]
    }
}
