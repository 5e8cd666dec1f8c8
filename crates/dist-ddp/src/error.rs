//! The crate's one error.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use dist_collectives::CollectiveError;
use dist_core::log::name_ranks;
use dist_transport::TransportError;

/// The result of a training call.
pub type Result<T, E = DdpError> = std::result::Result<T, E>;

pub(crate) type BoxedError = Box<dyn std::error::Error + Send + Sync>;

const FUSED: &str = "candle's fused rms_norm, layer_norm, softmax_last_dim and rope have no backward pass: use \
                     those of dist::nn, or rms_norm_slow and its kin";

/// The first few of any number of names.
pub(crate) fn list(names: impl IntoIterator<Item: Display, IntoIter: ExactSizeIterator>) -> String {
    const SHOWN: usize = 3;
    let names = names.into_iter();
    let more = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    if more > 0 { format!("{shown} and {more} more") } else { shown }
}

/// Why a training call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum DdpError {
    /// Communication failed.
    #[error(transparent)]
    Collective(#[from] CollectiveError),

    /// Communication between GPUs failed.
    #[cfg(feature = "cuda")]
    #[error(transparent)]
    Nccl(#[from] dist_nccl::NcclError),

    /// The tensor framework, the optimizer or the work that a trainer was given failed.
    #[error(transparent)]
    Framework(Box<dyn std::error::Error + Send + Sync>),

    /// An option, an argument or an order of calls that cannot work.
    #[error("{reason}")]
    InvalidUse { reason: String },

    /// A rank's model differs from rank 0's. Every rank gets this error.
    #[error("the models differ: parameter `{parameter}` is {found} on rank {rank}, but {expected} on rank 0")]
    ModelMismatch { rank: usize, parameter: String, found: String, expected: String },

    /// A setting that must be the same everywhere is not. Every rank gets this error.
    #[error("ranks disagree on {what}: rank {rank} has {found}, but rank {other_rank} has {expected}")]
    Disagreement { what: String, rank: usize, found: String, other_rank: usize, expected: String },

    /// Of the `trainable` parameters, these got no gradient on any rank. Every rank gets this error, and the step is
    /// not taken.
    #[error(
        "no rank has a gradient for {} of the {trainable} trainable parameters ({}): {}",
        parameters.len(),
        list(parameters),
        if 2 * parameters.len() > *trainable {
            format!("the likely cause is a layer that passes no gradient on. {FUSED}")
        } else {
            format!("if they are meant to rest, see Options::freeze and Options::allow_unused. If not: {FUSED}")
        }
    )]
    NoGradient { parameters: Vec<String>, trainable: usize },

    /// The gradient of `what` is not the slope of the loss. The step is not taken.
    #[error(
        "a part of the gradient of {what} is lost in the backward pass. {FUSED}. If the model stops gradients on \
         purpose, with `detach`, set Options::check_gradients(false)"
    )]
    CutGradient { what: String },

    /// A gradient is infinite or NaN, and has been for `steps` steps. Every rank gets this error, and the step is not
    /// taken.
    #[error(
        "the gradient of `{parameter}` is infinite or NaN{}",
        if *steps > 1 {
            format!(", and has been for {steps} steps in a row: check the data, and lower the learning rate")
        } else {
            ": check the data and the learning rate, or skip such steps with Options::skip_non_finite".into()
        }
    )]
    NonFiniteGradient { parameter: String, steps: u32 },

    /// A rank's copy of a parameter differs from most others. Every rank gets this error.
    #[error("the replicas have drifted apart: parameter `{parameter}` differs on rank {rank}")]
    Diverged { rank: usize, parameter: String },

    /// No survivor has some part of the model or of its optimizer, and there is no checkpoint to go back to.
    #[error(
        "a part of the model has no copy left after the loss of {}, and there is no checkpoint to go back to",
        name_ranks(lost)
    )]
    ShardLost { lost: Vec<usize> },

    /// No rank is left for one part of a model that is split by tensor or pipeline parallelism, and none has come.
    #[error(
        "no rank is left for a part of the model after the loss of {}: start the job again, or have lost ranks replaced \
         with --elastic",
        name_ranks(lost)
    )]
    PartLost { lost: Vec<usize> },

    /// A checkpoint is damaged, or belongs to another model. Nothing was loaded from it.
    #[error("cannot load {}: {reason}", path.display())]
    BadCheckpoint { path: PathBuf, reason: String },

    /// Another job saves its checkpoints in this folder.
    #[error("another job is saving checkpoints in {}: end that job, or give this one a folder of its own", path.display())]
    FolderInUse { path: PathBuf },

    /// The operating system refused something.
    #[error("cannot {action}: {source}")]
    Io { action: String, source: io::Error },

    /// Another rank's part of a collective call failed. That rank has the error itself.
    #[error("rank {rank} failed: {reason}")]
    OtherRank { rank: usize, reason: String },
}

impl DdpError {
    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Collective(error) => error.rank(),
            #[cfg(feature = "cuda")]
            Self::Nccl(error) => error.rank(),
            Self::ModelMismatch { rank, .. }
            | Self::Disagreement { rank, .. }
            | Self::Diverged { rank, .. }
            | Self::OtherRank { rank, .. } => Some(*rank),
            Self::ShardLost { lost } | Self::PartLost { lost } => lost.last().copied(),
            _ => None,
        }
    }

    /// Whether a `regroup` could let the other ranks go on. A [`Trainer`](crate::Trainer) acts on that by itself.
    pub fn is_survivable(&self) -> bool {
        self.transport_error().is_some_and(TransportError::is_survivable)
    }

    /// What went wrong between the ranks, if that is the cause.
    pub fn transport_error(&self) -> Option<&TransportError> {
        match self {
            Self::Collective(CollectiveError::Transport(error)) => Some(error),
            #[cfg(feature = "cuda")]
            Self::Nccl(dist_nccl::NcclError::Collective(CollectiveError::Transport(error))) => Some(error),
            _ => None,
        }
    }

    /// Gives an error that has passed through the user's code its own type back.
    pub(crate) fn unboxed(error: BoxedError) -> Self {
        fn convert<E: std::error::Error + Into<DdpError> + 'static>(error: BoxedError) -> Result<DdpError, BoxedError> {
            error.downcast::<E>().map(|error| (*error).into())
        }
        let known = convert::<Self>(error).or_else(convert::<CollectiveError>);
        #[cfg(feature = "candle")]
        let known = known.or_else(convert::<candle_core::Error>);
        known.unwrap_or_else(Self::Framework)
    }

    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidUse { reason: reason.into() }
    }

    pub(crate) fn bad_checkpoint(path: &Path, reason: impl ToString) -> Self {
        Self::BadCheckpoint { path: path.to_owned(), reason: reason.to_string() }
    }

    /// For `map_err`: says that doing `verb` to `path` failed.
    pub(crate) fn io(verb: &str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |source| Self::Io { action: format!("{verb} {}", path.display()), source }
    }
}

#[cfg(feature = "candle")]
mod candle {
    use candle_core::Error;

    use super::DdpError;

    /// Our errors cross candle's code inside its I/O variant, the only one that keeps a foreign error's type and text.
    impl From<DdpError> for Error {
        fn from(error: DdpError) -> Self {
            Self::Io(std::io::Error::other(error))
        }
    }

    /// Unwraps an error of ours that has passed through candle, such as a lost rank in a unit's `forward`.
    impl From<Error> for DdpError {
        fn from(error: Error) -> Self {
            match error {
                Error::Io(error) => {
                    error.downcast().unwrap_or_else(|error| Self::Framework(Box::new(Error::Io(error))))
                }
                other => Self::Framework(Box::new(other)),
            }
        }
    }
}
