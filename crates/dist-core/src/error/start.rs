//! Why a job could not start.

use serde::{Deserialize, Serialize};

/// What to do about hosts that have different secrets.
pub const SECRET_CURES: &str = "copy ~/.dist-secret from one host to the others, or give all the same DIST_SECRET";

/// Why the ranks of a job could not meet.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's doc and message explain its fields")]
pub enum StartError {
    // The first three variants cross between releases, so they never move.
    /// A rank was built with another release of this crate than rank 0.
    #[error("rank {rank} speaks protocol version {version}, but rank 0 speaks {expected}; run one build on all ranks")]
    VersionMismatch { rank: usize, version: String, expected: String },

    /// A rank reached the master of another job, or of another attempt of its own. That job goes on.
    #[error(
        "rank {rank} is stale or of another job: its run id is {run_id}, but the master's is {expected}; \
         end what is left of earlier attempts, or use another MASTER_PORT"
    )]
    StaleRank { rank: usize, run_id: String, expected: String },

    /// A running job turned this process away, or did not admit it in time. That job goes on.
    #[error("this process cannot join the job: {reason}")]
    JoinRefused { reason: String },

    /// A rank has another world size than rank 0.
    #[error(
        "rank {rank} has a world size of {world_size}, but rank 0 has {expected}; give all ranks the same WORLD_SIZE"
    )]
    WorldSizeMismatch { rank: usize, world_size: usize, expected: usize },

    /// A setting that must be the same on all ranks is not.
    #[error("{name} is {value} on rank {rank}, but {expected} on rank 0; it must be the same on all ranks")]
    SettingMismatch { rank: usize, name: String, value: String, expected: String },

    /// Two processes have the same rank. `first` and `second` say which.
    #[error("duplicate rank: both {first} and {second} are rank {rank}; give each process its own RANK")]
    DuplicateRank { rank: usize, first: String, second: String },

    /// A rank and the master that it reached have different secrets.
    #[error("rank {rank} and the master at {address} do not have the same secret; {SECRET_CURES}")]
    WrongSecret { rank: usize, address: String },

    /// The master has refused a host for its key file, and no missing rank has come in the 10 seconds since.
    #[error("start-up gives up, as a process on {address} has another secret and nobody has come since; {cure}")]
    HostRefused { address: String, cure: String },

    /// Rank 0 cannot listen for the others, because something else listens there.
    #[error(
        "cannot listen on {address}: the address is already in use, by another program or a duplicate rank 0; \
         end it, or use another MASTER_PORT"
    )]
    PortTaken { address: String },

    /// Something listens at the master's address, but it is not what a rank expects there.
    #[error(
        "the program that listens on {address} is not this job's master: {reason}; check MASTER_ADDR and MASTER_PORT"
    )]
    NotAMaster { address: String, reason: String },

    /// Shared memory was demanded, and a rank cannot have it.
    #[error(
        "DIST_TRANSPORT is shm, but rank {rank} cannot use shared memory with all ranks: {reason}; use auto instead"
    )]
    NoSharedMemory { rank: usize, reason: String },

    /// The job would open more files than the hard limit allows.
    #[error("rank {rank} needs up to {needed} open files, but its limit is {limit}; raise it with `ulimit -n`")]
    TooFewFiles { rank: usize, needed: u64, limit: u64 },

    /// The ranks on one host could together pass a limit of its kernel, which is called `name`.
    #[error(
        "the ranks on the host of rank {rank} need up to {needed} {what}, but {name} allows {limit}; \
         raise that, or put fewer ranks on the host"
    )]
    OverLimit { rank: usize, needed: u64, what: String, name: String, limit: u64 },

    /// Nothing listens where the job to be joined was.
    #[error("there is no job to join at {addresses}: it has ended, or DIST_JOIN is wrong")]
    JobGone { addresses: String },
}

impl StartError {
    /// The rank at fault, if the error has one.
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::HostRefused { .. }
            | Self::PortTaken { .. }
            | Self::NotAMaster { .. }
            | Self::JoinRefused { .. }
            | Self::JobGone { .. } => None,
            Self::VersionMismatch { rank, .. }
            | Self::WorldSizeMismatch { rank, .. }
            | Self::SettingMismatch { rank, .. }
            | Self::DuplicateRank { rank, .. }
            | Self::StaleRank { rank, .. }
            | Self::WrongSecret { rank, .. }
            | Self::NoSharedMemory { rank, .. }
            | Self::OverLimit { rank, .. }
            | Self::TooFewFiles { rank, .. } => Some(*rank),
        }
    }
}
