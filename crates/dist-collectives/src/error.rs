//! The crate's one error.

use std::str::FromStr;
use std::time::Duration;

use dist_transport::TransportError;

use crate::{Algorithm, ElementType, Operation, ReduceOp};

/// The result of a collective call.
pub type Result<T, E = CollectiveError> = std::result::Result<T, E>;

/// Why a collective call failed. Ranks are numbered as in the whole job, but an error about a peer or root that the
/// caller passed repeats that number.
///
/// A call that is refused for its arguments touches no buffer. If every rank refuses it, the communicator carries on;
/// if only some do, the others get a mismatch.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum CollectiveError {
    /// A rank was lost, late or in another call, or an argument named a rank that does not exist.
    #[error(transparent)]
    Transport(#[from] TransportError),

    /// Two threads made calls on one communicator at once, which could pair up differently on each rank. The later call
    /// was not made, and the earlier fails in place of a result that may be wrong. So does every later call on the
    /// communicator, on every rank.
    #[error("another thread is in a call on this communicator; give each thread its own with `duplicate`")]
    ConcurrentUse,

    /// The asynchronous calls before this one did not end in time. It was not made, and counts as refused.
    #[error("the asynchronous calls before this one have not ended after {waited:.1?}")]
    QueueTimeout { waited: Duration },

    /// The arguments of a call do not fit together.
    #[error("rank {rank} cannot call {operation}: {reason}")]
    InvalidArgument { rank: usize, operation: &'static str, reason: String },

    /// The reduction has no meaning for the type.
    #[error("rank {rank} cannot reduce {element} by {op}, which is for integers")]
    UnsupportedReduction { rank: usize, op: ReduceOp, element: ElementType },

    /// The forced algorithm cannot run this call.
    #[error("rank {rank} cannot run {operation} as {algorithm}: {reason}")]
    UnsupportedAlgorithm { rank: usize, operation: Operation, algorithm: Algorithm, reason: String },

    /// A text is not the name of an [`Algorithm`].
    #[error("there is no algorithm {name:?}; choose from {}", Algorithm::list(Algorithm::ALL))]
    UnknownAlgorithm { name: String },

    /// The next message does not have the type of the buffer. It stays queued.
    #[error("the message from rank {rank} holds {actual}, but the buffer holds {expected}")]
    TypeMismatch { rank: usize, expected: ElementType, actual: ElementType },

    /// A mesh has no axis of this name.
    #[error("the mesh has no axis {name:?}; it has {axes:?}")]
    UnknownAxis { name: String, axes: Vec<String> },

    /// A rank has no memory for a buffer, or for what an uneven call would bring it.
    #[error("rank {rank} has no memory for {elements} elements")]
    OutOfMemory { rank: usize, elements: u128 },

    /// A rank's serde value could not be encoded, or not decoded by its receiver.
    #[error("the value of rank {rank} cannot be carried: {reason}")]
    InvalidValue { rank: usize, reason: String },

    /// An asynchronous job panicked, or no thread could be started for it.
    #[error("an asynchronous call of rank {rank} failed: {reason}")]
    JobFailed { rank: usize, reason: String },
}

impl CollectiveError {
    /// Whether a rank was lost, left or was late, so that [`regroup`](crate::Communicator::regroup) can help.
    pub fn is_survivable(&self) -> bool {
        matches!(self, Self::Transport(error) if error.is_survivable())
    }

    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Transport(error) => error.rank(),
            Self::ConcurrentUse
            | Self::QueueTimeout { .. }
            | Self::UnknownAlgorithm { .. }
            | Self::UnknownAxis { .. } => None,
            Self::InvalidArgument { rank, .. }
            | Self::UnsupportedReduction { rank, .. }
            | Self::UnsupportedAlgorithm { rank, .. }
            | Self::TypeMismatch { rank, .. }
            | Self::OutOfMemory { rank, .. }
            | Self::InvalidValue { rank, .. }
            | Self::JobFailed { rank, .. } => Some(*rank),
        }
    }
}

impl FromStr for Algorithm {
    type Err = CollectiveError;

    fn from_str(name: &str) -> Result<Self, CollectiveError> {
        let found = Self::ALL.iter().copied().find(|algorithm| algorithm.name() == name);
        found.ok_or_else(|| CollectiveError::UnknownAlgorithm { name: name.to_owned() })
    }
}
