//! Data-parallel training: every rank works on its share of each batch, and all of them take the same step.
//!
//! | To | Use |
//! |---|---|
//! | train a candle model | `candle::Ddp`, with the feature `candle` |
//! | train a Burn model | `burn::Ddp`, with the feature `burn` |
//! | train anything else | [`Replica`], which knows only named buffers |
//! | shard, clip, compress or freeze | [`Options`] |
//! | share out the examples | [`Sampler`] |
//! | carry on when ranks are lost or join | `candle::Trainer`, `burn::Trainer`, or [`Trainer`] for a [`Replica`] |
//! | save and resume | [`Checkpoints`], [`StopSignal`] |
//!
//! A *collective* method is one that every rank must call, in the same order.
//!
//! Here each of two ranks has one example, and both step by the mean of the two gradients:
//!
//! ```
//! use dist_collectives::Communicator;
//! use dist_ddp::{Buffer, HostBuffer, Options, Parameter, Replica};
//! use dist_transport::testing::Simulation;
//!
//! let trained = Simulation::new(2).run(|backend| {
//!     let (comm, weights) = (Communicator::new(backend), HostBuffer::from(vec![10.0f32]));
//!     let mut replica = Replica::new(&comm, vec![Parameter::new("w", &[1], weights.clone())], Options::default())?;
//!
//!     let (loss, gradient) = (0.5, HostBuffer::from(vec![[1.0f32, 3.0][comm.rank()]]));
//!     gradient.scale(replica.loss_scale(1))?;
//!     replica.accumulate(vec![Some(gradient)], loss, 1)?;
//!     replica.finish_step(1.0, |rate, updates| updates[0].values.add_scaled(-rate, &updates[0].gradient))?;
//!     weights.to_vec::<f32>()
//! });
//! assert!(trained.into_iter().all(|weights| weights.unwrap() == [8.0]));
//! ```

mod agree;
mod announce;
mod buffer;
#[cfg(feature = "burn")]
pub mod burn;
#[cfg(feature = "candle")]
pub mod candle;
mod checkpoint;
mod context;
mod coordination;
mod error;
#[cfg(feature = "candle")]
mod gradient_check;
mod layout;
mod model;
mod optim;
mod options;
mod random;
mod reduce;
mod replica;
mod sampler;
mod shard;
mod step;
mod trainer;

pub use buffer::{Buffer, HostBuffer};
#[doc(hidden)]
pub use buffer::{Heap, Memory};
pub use checkpoint::{Checkpoints, export_weights};
pub use coordination::{StopSignal, rank_zero_first, weighted_mean};
pub use error::{DdpError, Result};
pub use model::Parameter;
pub use optim::{OptimizerState, Schedule, Update};
pub use options::{Hook, Options, Strategy};
pub use random::seed_for;
pub use replica::Replica;
pub use sampler::Sampler;
pub use step::Step;
pub use trainer::{Ending, Next, Trainer};
