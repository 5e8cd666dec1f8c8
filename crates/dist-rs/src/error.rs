//! One error for programs that use several of the crates.

/// The result of any call in `dist`.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of any of the crates. It prints as that error does, and has that error's source.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// From starting up, or from a backend.
    #[error(transparent)]
    Transport(#[from] dist_transport::TransportError),

    /// From a communicator.
    #[cfg(feature = "collectives")]
    #[error(transparent)]
    Collective(#[from] dist_collectives::CollectiveError),

    /// From training or a checkpoint.
    #[cfg(feature = "ddp")]
    #[error(transparent)]
    Ddp(#[from] dist_ddp::DdpError),

    /// From a call on GPU memory.
    #[cfg(feature = "nccl")]
    #[error(transparent)]
    Nccl(#[from] dist_nccl::NcclError),

    /// From a call between ranks.
    #[cfg(feature = "rpc")]
    #[error(transparent)]
    Rpc(#[from] dist_rpc::RpcError),
}

impl Error {
    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Transport(error) => error.rank(),
            #[cfg(feature = "collectives")]
            Self::Collective(error) => error.rank(),
            #[cfg(feature = "ddp")]
            Self::Ddp(error) => error.rank(),
            #[cfg(feature = "nccl")]
            Self::Nccl(error) => error.rank(),
            #[cfg(feature = "rpc")]
            Self::Rpc(error) => error.rank(),
        }
    }
}
