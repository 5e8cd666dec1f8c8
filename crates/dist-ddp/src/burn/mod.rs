//! Training Burn models: [`Ddp`] in a loop of your own or in Burn's learner, and [`Trainer`] where ranks may be lost.
//!
//! To shard a model's weights, wrap its blocks in [`Unit`]s and use a [`DistributedOptimizer`].

mod backward;
mod build;
mod ddp;
mod graph;
mod memory;
mod optimizer;
mod tensors;
mod trainer;
mod unit;
mod walk;
mod weights;

pub use ddp::Ddp;
pub use optimizer::{DistributedOptimizer, Optimizer};
pub use tensors::Tensors;
pub use trainer::Trainer;
pub use unit::Unit;
