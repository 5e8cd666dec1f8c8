//! The crate's one error.

use cudarc::driver::DriverError;
use dist_collectives::{CollectiveError, ReduceOp};
use dist_transport::TransportError;

/// The result of a call on GPU memory.
pub type Result<T, E = NcclError> = std::result::Result<T, E>;

/// Why a call on GPU memory failed. Ranks are numbered as in the whole job.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum NcclError {
    /// A rank was lost, late or in another call, or the arguments of a call do not fit.
    #[error(transparent)]
    Collective(#[from] CollectiveError),

    /// The CUDA driver cannot be loaded or started.
    #[error("no usable CUDA driver ({reason}): install NVIDIA's driver, or start the container with `--gpus all`")]
    #[non_exhaustive]
    NoDriver { reason: String },

    /// The driver shows no GPU.
    #[error("the CUDA driver shows no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")]
    NoDevice,

    /// NCCL cannot be loaded.
    #[error("cannot load NCCL ({reason}): `pip install nvidia-nccl-cu12`, or set DIST_NCCL_LIB to a libnccl.so.2")]
    #[non_exhaustive]
    NoLibrary { reason: String },

    /// The driver or NCCL lacks a function.
    #[error("{library} has no `{symbol}`: it is too old, or another library; install a current one")]
    #[non_exhaustive]
    MissingSymbol { library: String, symbol: &'static str },

    /// NCCL is too old.
    #[error(
        "{library} is NCCL {found}, but {needed} or later is needed for {purpose}: `pip install --upgrade \
         nvidia-nccl-cu12`"
    )]
    #[non_exhaustive]
    VersionTooOld { library: String, found: String, needed: String, purpose: &'static str },

    /// Ranks have loaded different versions of NCCL. Every rank gets this error.
    #[error("rank {rank} has NCCL {found}, but rank {other_rank} has {expected}: install the same on all hosts")]
    #[non_exhaustive]
    VersionMismatch { rank: usize, found: String, other_rank: usize, expected: String },

    /// Two ranks have the same GPU, which NCCL does not allow. Every rank gets this error.
    #[error(
        "rank {rank} and rank {other_rank} share GPU {uuid}, and NCCL needs one each: start fewer ranks on that \
         host, or go through the host with `gpu_backend`"
    )]
    #[non_exhaustive]
    SharedDevice { rank: usize, other_rank: usize, uuid: String },

    /// Another rank could not get ready. That rank has the error itself.
    #[error("rank {rank} cannot use its GPU: {reason}")]
    #[non_exhaustive]
    OtherRank { rank: usize, reason: String },

    /// NCCL has no bitwise reductions, no right mean of 8-bit types, and reduces 8-bit floats only in recent versions
    /// and on recent GPUs.
    #[error("rank {rank} cannot reduce {element} by {op}: {reason}")]
    #[non_exhaustive]
    UnsupportedReduction { rank: usize, element: &'static str, op: ReduceOp, reason: String },

    /// NCCL reported an error on this rank, with this `ncclResult_t`. Once NCCL has started, the other ranks then
    /// count this one as lost.
    #[error("NCCL failed on rank {rank} in {call}: {reason}; NCCL_DEBUG=WARN prints more")]
    #[non_exhaustive]
    Nccl { rank: usize, call: String, code: i32, reason: String },

    /// A call of the CUDA driver failed.
    #[error("CUDA failed: {0}")]
    Driver(#[from] DriverError),
}

impl From<TransportError> for NcclError {
    fn from(error: TransportError) -> Self {
        Self::Collective(error.into())
    }
}

impl NcclError {
    /// Whether a rank was lost, left or was late, so that a new [`NcclBackend`](crate::NcclBackend) on the result of
    /// [`regroup`](dist_transport::Backend::regroup) can help.
    pub fn is_survivable(&self) -> bool {
        matches!(self, Self::Collective(error) if error.is_survivable())
    }

    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Collective(error) => error.rank(),
            Self::VersionMismatch { rank, .. }
            | Self::SharedDevice { rank, .. }
            | Self::OtherRank { rank, .. }
            | Self::UnsupportedReduction { rank, .. }
            | Self::Nccl { rank, .. } => Some(*rank),
            _ => None,
        }
    }
}
