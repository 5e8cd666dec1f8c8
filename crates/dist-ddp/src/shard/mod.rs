//! Tensors that are cut among ranks: their `transfer` in each step, and their move to another group in `reshard`.

mod reshard;
mod samples;
mod transfer;

pub(crate) use reshard::{Resharding, Shares};
pub(crate) use transfer::{Gathered, Shards};
