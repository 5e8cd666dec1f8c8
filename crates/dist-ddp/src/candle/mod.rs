//! Training candle models on the CPU or, with the feature `cuda`, on GPUs.
//!
//! [`Ddp::new`] distributes a model as it is. [`Ddp::build`] makes one of [`Unit`]s, which is what lets communication
//! overlap with the backward pass, and lets `FullShard` keep only a share of the weights. A [`Trainer`] keeps either
//! kind training when ranks are lost or join.

mod batch_norm;
mod build;
mod collectives;
mod ddp;
mod device;
mod graph;
mod init;
mod memory;
mod optim;
mod trainer;
mod unit;
mod variables;

pub use batch_norm::SyncBatchNorm;
pub use build::Units;
pub use collectives::TensorCollectives;
pub use ddp::Ddp;
#[cfg(feature = "cuda")]
pub use device::cuda;
pub use init::seeded;
pub use optim::{AdamW, ParamsSgd, Resumable, Sgd};
pub use trainer::Trainer;
pub use unit::Unit;

use candle_core::Error;

use crate::DdpError;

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
            Error::Io(error) => error.downcast().unwrap_or_else(|error| Self::Framework(Box::new(Error::Io(error)))),
            other => Self::Framework(Box::new(other)),
        }
    }
}
