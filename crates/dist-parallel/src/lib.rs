//! Models that no single rank can hold: layers that several ranks share, and stages that each of them holds alone.
//!
//! | To | Use |
//! |---|---|
//! | split a layer | [`ColumnLinear`] and then [`RowLinear`], or [`SwiGlu`]; [`Heads`] for attention |
//! | split a vocabulary | [`VocabularyEmbedding`], [`VocabularyLinear`] |
//! | write a split layer of your own | [`TensorGroup`] |
//! | run a model's stages | [`Pipeline`] |
//! | read only this rank's part of the weights | [`SafetensorsFiles`] |
//!
//! `Options::tensor` and `Options::pipeline` say how many ranks take part. The same program runs at any of them:
//!
//! ```
//! use candle_core::{DType, Device, Module, Tensor};
//! use dist_ddp::Options;
//! use dist_ddp::candle::{Ddp, seeded};
//! use dist_nn::{Optimizer, SGD};
//! use dist_parallel::{ColumnLinear, RowLinear, TensorGroup};
//!
//! let second_loss = |ranks| dist_transport::testing::Simulation::new(ranks).run(|backend| {
//!     let (comm, options) = (dist_collectives::Communicator::new(backend), Options::default().tensor(ranks));
//!     let (mut ddp, (up, down)) = Ddp::build(&comm, seeded(0, DType::F32), options, |vb, units| {
//!         let group = TensorGroup::of(units);
//!         Ok((ColumnLinear::new(&group, 4, 9, true, vb.pp("up"))?, RowLinear::new(&group, 9, 1, true, vb.pp("down"))?))
//!     })?;
//!     let (mut optimizer, x) = (SGD::new(ddp.parameters(), 0.01)?, Tensor::ones((3, 4), DType::F32, &Device::Cpu)?);
//!     let mut step = || ddp.step(&mut optimizer, &down.forward(&up.forward(&x)?.tanh()?)?.sqr()?.mean_all()?, 3);
//!     step().and_then(|_| step())
//! }).remove(0).unwrap().loss;
//! assert!((second_loss(2) - second_loss(1)).abs() < 1e-5);
//! ```

mod attention;
mod files;
mod group;
mod linear;
mod pipeline;
mod vocabulary;

pub use attention::Heads;
pub use files::SafetensorsFiles;
pub use group::TensorGroup;
pub use linear::{ColumnLinear, RowLinear, SwiGlu};
pub use pipeline::Pipeline;
pub use vocabulary::{VocabularyEmbedding, VocabularyLinear};
