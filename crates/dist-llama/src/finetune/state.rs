//! What a checkpoint keeps of a run besides the model and the optimizer, and which runs may resume from it.

use dist::ddp::Sampler;
use serde::{Deserialize, Serialize};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) sampler: Sampler,
    /// The fingerprint of the weights that the run began with.
    pub(super) model: u32,
    /// The checksum of the examples, and how many steps were taken before those came.
    pub(super) data: u32,
    pub(super) first_step: u64,
}

/// Why a run cannot resume. Every rank finds the same.
#[derive(Debug, thiserror::Error)]
pub(super) enum CannotResume {
    #[error("the checkpoint was trained from another --model: give that one, or another --checkpoint")]
    Model,
    #[error("the checkpoint was trained on other examples: give the same --data and --seq-len, or --restart-epoch")]
    Data,
    #[error("the checkpoint has {done} steps, and this run would end at step {last}: raise --steps, which counts all")]
    Steps { done: u64, last: u64 },
}

impl State {
    /// Goes over to the examples of this run, whose state at the start is `own`, if they are others.
    pub(super) fn follow(&mut self, own: &Self, steps: u64) {
        if self.data != own.data {
            *self = Self { first_step: steps, ..own.clone() };
        }
    }
}
