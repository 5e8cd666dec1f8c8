//! The transport's one error.

mod start;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use self::start::{SECRET_CURES, StartError};
use crate::log::name_ranks;

/// The result of a transport call.
pub type Result<T, E = TransportError> = std::result::Result<T, E>;

/// Why a transport call failed.
///
/// An error about an argument repeats the rank as the caller passed it. An error about a failure numbers ranks as
/// the whole job does, also in a sub-group, because that is how launchers and logs name a process.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum TransportError {
    /// A group must have from 1 to `max` ranks.
    #[error("a group has from 1 to {max} ranks, not {world_size}")]
    InvalidWorldSize { world_size: usize, max: usize },

    /// The group has no such rank.
    #[error("there is no rank {rank} in a group of {world_size}")]
    InvalidRank { rank: usize, world_size: usize },

    /// A rank made a sub-group that it is not part of.
    #[error("rank {rank} is not one of the members of the sub-group that it tried to make")]
    NotAMember { rank: usize },

    /// A rank named itself as the other end of a transfer on GPUs.
    #[error("rank {rank} cannot send to or receive from itself")]
    SelfSend { rank: usize },

    /// The next message does not have the length of the buffer. It stays queued.
    #[error("the message from rank {rank} has {actual} bytes, but the buffer has {expected}")]
    SizeMismatch { rank: usize, expected: usize, actual: usize },

    /// The next message holds another type of element than the buffer. It stays queued.
    #[doc(hidden)]
    #[error("the message from rank {rank} was sent as another type of element than it is received as")]
    TypeMismatch { rank: usize, expected: u8, actual: u8 },

    /// A send or receive is over one of the limits on messages. Nothing of it has moved.
    #[error("rank {rank} {what}")]
    MessageLimit { rank: usize, what: String },

    /// A variable or a field of the configuration has a value that cannot be used.
    #[error("{name}: {reason}")]
    InvalidSetting { name: String, reason: String },

    /// The ranks of a job could not meet.
    #[error(transparent)]
    Start(#[from] StartError),

    /// The operating system refused something.
    #[error("cannot {action}: {source}")]
    Io { action: String, source: Arc<io::Error> },

    /// No connection to a rank could be made.
    #[error("no connection to rank {rank}: {reason}")]
    NoConnection { rank: usize, reason: String },

    /// A rank ended cleanly, or dropped the group, without making this call.
    #[error("rank {rank} left without making this call")]
    ChannelClosed { rank: usize },

    /// A rank was killed, panicked, fell silent or sent bytes that make no sense.
    #[error("rank {rank} was lost: {reason}")]
    RankLost { rank: usize, reason: String },

    /// A rank called `abort`.
    #[error("rank {rank} aborted the job: {reason}")]
    Aborted { rank: usize, reason: String },

    /// A call ran out of time. `late` holds the ranks that held it up, and none that only waited for those.
    #[error("{call} timed out after {waited:.1?}, waiting for {}", name_ranks(late))]
    Timeout { call: String, waited: Duration, late: Vec<usize> },

    /// Two ranks made different collective calls. `rank` is the one that fewer ranks agree with.
    #[error("ranks disagree on call {number}: rank {rank} made {call}, but rank {other_rank} made {other_call}")]
    CallMismatch { number: u64, rank: usize, call: String, other_rank: usize, other_call: String },

    /// The `ranks` wait for each other in a cycle that no thread can end. `cycle` has a line for each, with its call
    /// and the line of the program. This fails every call of the job.
    #[error("deadlock:{cycle}")]
    Deadlock { ranks: Vec<usize>, cycle: String },

    /// Two threads of a rank did something whose order the other ranks must share, so results may be wrong.
    #[error("two threads of rank {rank} {what}")]
    ConcurrentUse { rank: usize, what: String },

    /// This rank, which is `rank`, has left without word from `peers` that all it sent them has come.
    #[error("rank {rank} has left, and what it last sent may not have reached {}", name_ranks(peers))]
    Undelivered { rank: usize, peers: Vec<usize> },

    /// The call was made in a forked child of this rank. The job knows nothing of it.
    #[error("this process is a forked child of rank {rank}, and only that rank's own process can make its calls")]
    ForkedChild { rank: usize },

    /// This rank, which is `rank`, can be in no later generation. It may rejoin.
    #[error("rank {rank} is out of the job: {reason}")]
    Excluded { rank: usize, reason: String },

    /// The survivors are too few to be sure that the `lost` ranks are not going on by themselves.
    #[error(
        "no quorum: of {ranks} ranks, {} cannot be reached, and may be going on without the rest",
        name_ranks(lost)
    )]
    NoQuorum { ranks: usize, lost: Vec<usize> },

    /// The survivors are fewer than `Config::min_ranks`.
    #[error(
        "without {}, the job has {ranks} of the {min_ranks} ranks that it needs (DIST_MIN_RANKS)",
        name_ranks(lost)
    )]
    TooFewRanks { ranks: usize, min_ranks: usize, lost: Vec<usize> },

    /// `regroup` or `rejoin` was called on a group that cannot do it. Nothing has changed.
    #[error("rank {rank} cannot regroup: {reason}")]
    CannotRegroup { rank: usize, reason: String },
}

impl TransportError {
    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::InvalidWorldSize { .. } | Self::InvalidSetting { .. } | Self::Io { .. } => None,
            Self::Start(error) => error.rank(),
            Self::Timeout { late, .. } => late.first().copied(),
            Self::Undelivered { peers: ranks, .. } | Self::Deadlock { ranks, .. } => ranks.first().copied(),
            Self::NoQuorum { lost, .. } | Self::TooFewRanks { lost, .. } => lost.first().copied(),
            Self::InvalidRank { rank, .. }
            | Self::ForkedChild { rank }
            | Self::ConcurrentUse { rank, .. }
            | Self::Excluded { rank, .. }
            | Self::CannotRegroup { rank, .. }
            | Self::NotAMember { rank }
            | Self::SelfSend { rank }
            | Self::MessageLimit { rank, .. }
            | Self::SizeMismatch { rank, .. }
            | Self::TypeMismatch { rank, .. }
            | Self::NoConnection { rank, .. }
            | Self::ChannelClosed { rank }
            | Self::RankLost { rank, .. }
            | Self::Aborted { rank, .. }
            | Self::CallMismatch { rank, .. } => Some(*rank),
        }
    }

    /// Whether a rank was lost, left or was late, so that `regroup` can help.
    pub fn is_survivable(&self) -> bool {
        matches!(
            self,
            Self::RankLost { .. } | Self::NoConnection { .. } | Self::ChannelClosed { .. } | Self::Timeout { .. }
        )
    }

    /// Wraps an I/O error; `action` completes "cannot ...".
    #[doc(hidden)]
    pub fn io(action: impl Into<String>, source: impl Into<io::Error>) -> Self {
        Self::Io { action: action.into(), source: Arc::new(source.into()) }
    }
}
