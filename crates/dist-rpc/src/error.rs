//! The crate's one error.

use std::time::Duration;

use dist_core::log::name_ranks;
use dist_transport::TransportError;

/// The result of a call.
pub type Result<T, E = RpcError> = std::result::Result<T, E>;

/// Why a call failed. Nothing is retried, and the agent goes on serving.
///
/// As in [`TransportError`], ranks are numbered as in the whole job, also in a sub-group.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum RpcError {
    /// The callee has no function of this name. `similar` holds the nearest names that it has.
    #[error("rank {rank} has no function `{function}`{}", suggest(similar))]
    FunctionNotFound { rank: usize, function: String, similar: Vec<String> },

    /// The handler returned an error, or dropped its [`Responder`](crate::Responder).
    #[error("`{function}` failed on rank {rank}: {message}")]
    HandlerFailed { rank: usize, function: String, message: String },

    /// The handler panicked.
    #[error("`{function}` panicked on rank {rank}: {message}")]
    HandlerPanicked { rank: usize, function: String, message: String },

    /// Caller and callee disagree on the types of the arguments or of the result.
    #[error("the types of `{function}` differ on rank {rank}: {reason}")]
    TypeMismatch { rank: usize, function: String, reason: String },

    /// The deadline passed. The function may have run, and may still be running.
    ///
    /// `late` holds the callee, or if its handler waited for a call of its own, the rank that held that up. For a
    /// shutdown it holds the ranks that held that up.
    #[error("`{function}` timed out after {waited:.1?}, waiting for {}", name_ranks(late))]
    Timeout { function: String, waited: Duration, late: Vec<usize> },

    /// The rank died, ended, dropped its agent or cannot be reached.
    #[error("no connection to rank {rank}: {source}")]
    NoConnection { rank: usize, source: TransportError },

    /// The rank has too many waiting handlers or queued calls.
    #[error("rank {rank} is overloaded: {reason}")]
    Overloaded { rank: usize, reason: String },

    /// The callee is [draining](crate::RpcAgent::drain). The function has not run, so another rank may be asked.
    #[error("rank {rank} is draining, and takes no new call of `{function}`")]
    Draining { rank: usize, function: String },

    /// Arguments or a result are larger than the rank allows.
    #[error("a message of {size} bytes is over the limit of {limit} bytes on rank {rank}")]
    MessageTooLarge { rank: usize, size: usize, limit: usize },

    /// Bytes from the rank do not follow the wire format.
    #[error("invalid message from rank {rank}: {reason}")]
    InvalidMessage { rank: usize, reason: String },

    /// The call was refused before anything was sent.
    #[error("{reason}")]
    InvalidArgument { reason: String },

    /// This rank's agent was shut down or dropped.
    #[error("the RPC agent has stopped")]
    Stopped,

    /// The agent itself failed, for example to start a thread.
    #[error("the RPC agent failed: {reason}")]
    Internal { reason: String },

    /// The transport's own error: a rank that does not exist, say, or an aborted job.
    #[error(transparent)]
    Transport(#[from] TransportError),
}

impl RpcError {
    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::InvalidArgument { .. } | Self::Stopped | Self::Internal { .. } => None,
            Self::Timeout { late, .. } => late.first().copied(),
            Self::Transport(error) => error.rank(),
            Self::FunctionNotFound { rank, .. }
            | Self::HandlerFailed { rank, .. }
            | Self::HandlerPanicked { rank, .. }
            | Self::TypeMismatch { rank, .. }
            | Self::NoConnection { rank, .. }
            | Self::Overloaded { rank, .. }
            | Self::Draining { rank, .. }
            | Self::MessageTooLarge { rank, .. }
            | Self::InvalidMessage { rank, .. } => Some(*rank),
        }
    }

    /// Whether the callee was lost, left or was late. Calls to other ranks still work.
    pub fn is_survivable(&self) -> bool {
        matches!(self, Self::NoConnection { .. } | Self::Timeout { .. } | Self::Draining { .. })
    }

    /// Sorts a transport failure into the variant that a caller would match on.
    pub(crate) fn from_link(source: TransportError) -> Self {
        match source {
            TransportError::NoConnection { rank, .. }
            | TransportError::ChannelClosed { rank }
            | TransportError::RankLost { rank, .. } => Self::NoConnection { rank, source },
            TransportError::Timeout { call, waited, late } => Self::Timeout { function: call, waited, late },
            other => Self::Transport(other),
        }
    }
}

fn suggest(similar: &[String]) -> String {
    if similar.is_empty() { String::new() } else { format!("; did you mean `{}`?", similar.join("`, `")) }
}
