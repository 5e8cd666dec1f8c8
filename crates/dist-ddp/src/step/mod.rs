//! What the ranks decide between the mean gradient and the optimizer, and what they check after it.
//!
//! The `tally` says what all have brought, the `norm` whether to clip or to skip, and `verify` whether the optimizer
//! has done its part.

mod norm;
mod tally;
mod verify;

pub(crate) use norm::{Norm, Skips};
pub(crate) use tally::{Checks, Tally};
pub(crate) use verify::Verifier;

/// What a step did. It is the same on all ranks, but for the last two fields where ranks train alone between averages.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Step {
    /// The weighted mean of the loss over all ranks and micro-batches, before the update. NaN if `weight` is 0.
    pub loss: f64,
    /// The examples or tokens of all ranks.
    pub weight: u64,
    /// The L2 norm of the mean gradient before clipping, unless there was nothing to learn from.
    pub grad_norm: Option<f64>,
    /// Whether the optimizer was left out, because the gradient was not finite or there was nothing to learn from.
    pub skipped: bool,
}
