//! Training candle models on the CPU or, with the feature `cuda`, on GPUs.
//!
//! [`Ddp::new`] distributes a model as it is. [`Ddp::build`] makes one of [`Unit`]s, which is what lets communication
//! overlap with the backward pass, and lets `FullShard` keep only a share of the weights. A [`Trainer`] keeps either
//! kind training when ranks are lost or join.

mod axes;
mod backward;
mod batch_norm;
mod build;
mod collectives;
mod ddp;
mod device;
mod graph;
mod init;
mod live_calls;
mod optim;
mod trainer;
mod unit;
mod variables;
mod weights;

pub use batch_norm::SyncBatchNorm;
pub use build::Units;
pub use collectives::TensorCollectives;
pub use ddp::Ddp;
#[cfg(feature = "cuda")]
pub use device::cuda;
pub use init::{seeded, with_new_tensors};
pub use optim::{AdamW, Resumable, Sgd};
pub use trainer::Trainer;
pub use unit::Unit;
#[doc(hidden)]
pub use {
    crate::layout::Split,
    axes::{GraphAnchor, TensorAxis, requested_part},
};

pub use crate::optim::ParamsSgd;
