//! Optimizers that work on buffers, in one pass, and know no framework.
//!
//! A [`Rule`] is an optimizer's arithmetic, in a file of its own. [`Optimizer`] is what training needs of any
//! optimizer, which each framework's adapter provides for that framework's.

#[cfg(any(feature = "burn", feature = "candle"))]
mod adam_w;
#[cfg(any(feature = "burn", feature = "candle"))]
mod rule;
mod schedule;
#[cfg(any(feature = "burn", feature = "candle"))]
mod sgd;

#[cfg(any(feature = "burn", feature = "candle"))]
pub(crate) use adam_w::AdamWRule;
#[cfg(any(feature = "burn", feature = "candle"))]
pub(crate) use rule::{Moments, Rule};
pub use schedule::Schedule;
#[cfg(feature = "candle")]
pub use sgd::ParamsSgd;
#[cfg(feature = "burn")]
pub(crate) use sgd::SgdRule;

use crate::agree::Settings;
use crate::model::Model;
use crate::{Buffer, DdpError, Result};

/// One parameter's part of a step, for the optimizer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Update<B> {
    /// The parameter's place in [`Replica::names`](crate::Replica::names).
    pub index: usize,
    /// What to change: the parameter, or this rank's share of it.
    pub values: B,
    /// The mean gradient of those values, clipped. It is `f32` for a half-precision parameter.
    pub gradient: B,
}

/// What an optimizer remembers of one parameter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizerState<B> {
    /// The parameter's place in [`Replica::names`](crate::Replica::names).
    pub index: usize,
    /// How often it has been updated.
    pub steps: u64,
    /// Named buffers, each as long as [`Update::values`].
    pub buffers: Vec<(&'static str, B)>,
}

impl<B> OptimizerState<B> {
    /// The state of parameter `index` before its first update.
    pub fn new(index: usize, buffers: Vec<(&'static str, B)>) -> Self {
        Self { index, steps: 0, buffers }
    }
}

/// Fails unless each state is that of a trained parameter, and can be saved under its buffers' names.
pub(crate) fn check_fits<B: Buffer>(model: &Model<B>, states: &[OptimizerState<B>]) -> Result<()> {
    for OptimizerState { index, buffers, .. } in states {
        let refuse = |reason: &str| {
            let name = model.specs.get(*index).map_or(format!("parameter {index}"), |spec| format!("`{}`", spec.name));
            Err(DdpError::invalid(format!("the optimizer's state of {name} {reason}")))
        };
        let len = model.trained(*index).map(B::len);
        if len.is_none() || buffers.iter().any(|(_, buffer)| Some(buffer.len()) != len) {
            return refuse("does not fit");
        }
        let is_unfit =
            |(at, (kind, _)): (usize, &(&str, B))| kind.contains('/') || buffers[..at].iter().any(|b| b.0 == *kind);
        if buffers.iter().enumerate().any(is_unfit) {
            return refuse("needs a different name for each buffer, without a slash");
        }
    }
    Ok(())
}

/// What a trainer needs of an optimizer.
pub(crate) trait Optimizer<B: Buffer> {
    /// `None` if that is the optimizer's own business.
    fn learning_rate(&self) -> Option<f64>;
    fn set_learning_rate(&mut self, learning_rate: f64);
    /// All else that decides its steps.
    fn settings(&self, model: &Model<B>) -> Settings;
    fn apply(&mut self, updates: Vec<Update<B>>) -> Result<()>;
    /// Handles on its own buffers.
    fn states(&self) -> Result<Vec<OptimizerState<B>>>;
    fn set_steps(&mut self, index: usize, steps: u64);
    /// Turns to the model's new shares, with new buffers of their length.
    fn follow(&mut self, comm: &B::Comm, model: &Model<B>) -> Result<()>;
}
