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
    /// Whether a rank was lost, left or was late, so that the others can [`regroup`](crate::Backend::regroup).
    ///
    /// ```
    /// use dist::{Error, TransportError};
    ///
    /// assert!(Error::from(TransportError::ChannelClosed { rank: 1 }).is_survivable());
    /// assert!(!Error::from(TransportError::SelfSend { rank: 1 }).is_survivable());
    /// ```
    pub fn is_survivable(&self) -> bool {
        match self {
            Self::Transport(error) => error.is_survivable(),
            #[cfg(feature = "collectives")]
            Self::Collective(error) => error.is_survivable(),
            #[cfg(feature = "ddp")]
            Self::Ddp(error) => error.is_survivable(),
            #[cfg(feature = "nccl")]
            Self::Nccl(error) => error.is_survivable(),
            #[cfg(feature = "rpc")]
            Self::Rpc(error) => error.is_survivable(),
        }
    }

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
