//! What travels between replicas.

mod local;
mod power_sgd;

use std::collections::HashMap;

use dist_collectives::{Collectives, ElementType, ReduceOp};
pub(crate) use local::{LocalSteps, Meeting};
use power_sgd::LowRank;

use crate::buffer::{allreduce, converted};
use crate::{Buffer, Hook, Result};

/// A gradient on its way to the other replicas.
pub(crate) struct Gradient<B> {
    /// Tells this gradient from all others, at every step.
    pub(crate) key: usize,
    /// The length of the first dimension, if there are several.
    pub(crate) rows: Option<usize>,
    pub(crate) values: B,
}

/// Averages gradients across the replicas of a model, or of a shard.
pub(crate) struct Averager<B: Buffer> {
    pub(crate) comm: B::Comm,
    hook: Hook,
    low_rank: HashMap<usize, LowRank>,
}

impl<B: Buffer> Averager<B> {
    pub(crate) fn new(comm: B::Comm, hook: Hook) -> Self {
        Self { comm, hook, low_rank: HashMap::new() }
    }

    /// Replaces gradients of one type by their means.
    pub(crate) fn average(&mut self, gradients: &[Gradient<B>], step: u64) -> Result<()> {
        match self.hook {
            _ if self.comm.host().world_size() == 1 => Ok(()),
            // Only the first step tells what a step's weight is, so its gradients may be far from their final scale.
            Hook::F16 if step > 0 => self.average_as(ElementType::F16, gradients),
            Hook::Bf16 if step > 0 => self.average_as(ElementType::BF16, gradients),
            Hook::PowerSgd { matrix_rank, warm_up } if step >= warm_up.max(1) => {
                self.average_low_rank(matrix_rank, gradients)
            }
            _ => self.average_exactly(gradients),
        }
    }

    fn average_exactly<'a>(&self, gradients: impl IntoIterator<Item = &'a Gradient<B>>) -> Result<()> {
        let buffers: Vec<_> = gradients.into_iter().map(|gradient| gradient.values.clone()).collect();
        allreduce(&self.comm, &buffers, ReduceOp::Mean)
    }

    fn average_as(&self, wire_type: ElementType, gradients: &[Gradient<B>]) -> Result<()> {
        let round = |gradient: &Gradient<B>| converted(&self.comm, &gradient.values, wire_type);
        let rounded = gradients.iter().map(round).collect::<Result<Vec<_>>>()?;
        allreduce(&self.comm, &rounded, ReduceOp::Mean)?;
        gradients.iter().zip(&rounded).try_for_each(|(gradient, mean)| gradient.values.copy_from(mean))
    }

    fn average_low_rank(&mut self, rank: usize, gradients: &[Gradient<B>]) -> Result<()> {
        let (mut exact, mut matrices, mut states) = (Vec::new(), Vec::new(), Vec::new());
        for gradient in gradients {
            let rows = gradient.rows.filter(|_| gradient.values.element_type() == ElementType::F32);
            let fresh = || LowRank::new(rows?, gradient.values.len(), rank, gradient.key as u64);
            match self.low_rank.remove(&gradient.key).or_else(fresh) {
                Some(state) => {
                    matrices.push(gradient);
                    states.push(state);
                }
                None => exact.push(gradient),
            }
        }
        self.average_exactly(exact)?;
        for (state, matrix) in states.iter_mut().zip(&matrices) {
            matrix.values.read(|bytes| state.compress_left(bytemuck::cast_slice(bytes)))?;
        }
        self.average_factors(states.iter_mut().map(|state| &mut state.left[..]).collect())?;
        states.iter_mut().for_each(LowRank::compress_right);
        self.average_factors(states.iter_mut().map(|state| &mut state.right[..]).collect())?;
        for (mut state, matrix) in states.into_iter().zip(matrices) {
            // A NaN in the state would spoil every later step, so all ranks start that matrix afresh.
            if matrix.values.write(|bytes| state.expand(bytemuck::cast_slice_mut(bytes)))? {
                self.low_rank.insert(matrix.key, state);
            }
        }
        Ok(())
    }

    fn average_factors(&self, mut factors: Vec<&mut [f32]>) -> Result<()> {
        if !factors.is_empty() {
            self.comm.host().allreduce_many(&mut factors, ReduceOp::Mean)?;
        }
        Ok(())
    }
}
