//! What went wrong, and which calls it fails.

use std::time::Duration;

use dist_core::error::TransportError;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub scope: Scope,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    Job,
    /// Every group that contains the rank.
    Rank {
        rank: usize,
    },
    Group {
        group: u64,
    },
    /// Calls on one channel from a number on. Slower ranks can still finish the earlier ones.
    Calls {
        channel: u64,
        from: u64,
    },
}

impl Scope {
    /// Whether every call that `other` fails is failed by this already.
    pub(crate) fn covers(self, other: Self) -> bool {
        match (self, other) {
            (Self::Calls { channel, from }, Self::Calls { channel: same, from: later }) => {
                channel == same && from <= later
            }
            _ => self == other,
        }
    }
}

/// A failure as it travels. Ranks are numbered as in the job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    Lost { rank: usize, reason: String },
    Unreachable { rank: usize, reason: String },
    Left { rank: usize },
    Aborted { rank: usize, reason: String },
    Timeout { call: String, waited: Duration, late: Vec<usize> },
    Mismatch { number: u64, rank: usize, call: String, other_rank: usize, other_call: String },
    Deadlock { ranks: Vec<usize>, cycle: String },
    ConcurrentUse { rank: usize, what: String },
}

impl Failure {
    pub fn lost(rank: usize, reason: impl Into<String>) -> Self {
        Self { scope: Scope::Rank { rank }, cause: Cause::Lost { rank, reason: reason.into() } }
    }
}

impl Cause {
    /// The cause that gives `error`, or else the loss of `own_rank` for that reason.
    pub(crate) fn of(error: TransportError, own_rank: usize) -> Self {
        match error {
            TransportError::RankLost { rank, reason } => Self::Lost { rank, reason },
            TransportError::NoConnection { rank, reason } => Self::Unreachable { rank, reason },
            TransportError::ChannelClosed { rank } => Self::Left { rank },
            TransportError::Aborted { rank, reason } => Self::Aborted { rank, reason },
            TransportError::Timeout { call, waited, late } => Self::Timeout { call, waited, late },
            TransportError::CallMismatch { number, rank, call, other_rank, other_call } => {
                Self::Mismatch { number, rank, call, other_rank, other_call }
            }
            TransportError::Deadlock { ranks, cycle } => Self::Deadlock { ranks, cycle },
            TransportError::ConcurrentUse { rank, what } => Self::ConcurrentUse { rank, what },
            other => Self::Lost { rank: own_rank, reason: other.to_string() },
        }
    }
}

impl From<Cause> for TransportError {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Lost { rank, reason } => Self::RankLost { rank, reason },
            Cause::Unreachable { rank, reason } => Self::NoConnection { rank, reason },
            Cause::Left { rank } => Self::ChannelClosed { rank },
            Cause::Aborted { rank, reason } => Self::Aborted { rank, reason },
            Cause::Timeout { call, waited, late } => Self::Timeout { call, waited, late },
            Cause::Deadlock { ranks, cycle } => Self::Deadlock { ranks, cycle },
            Cause::ConcurrentUse { rank, what } => Self::ConcurrentUse { rank, what },
            Cause::Mismatch { number, rank, call, other_rank, other_call } => {
                Self::CallMismatch { number, rank, call, other_rank, other_call }
            }
        }
    }
}
