//! What travels between replicas.

use std::collections::BTreeMap;
use std::sync::Arc;

use dist_collectives::{Collectives, ElementType, ReduceOp};

use super::power_sgd::LowRank;
use crate::buffer::{Staging, allreduce, gradient_type};
use crate::model::{Groups, Model};
use crate::{Buffer, Hook, Result};

/// A gradient on its way to the other replicas.
pub(super) struct Gradient<B> {
    /// Its parameter's.
    pub(super) index: usize,
    pub(super) values: B,
}

/// Averages gradients across the replicas of a model, or of a shard.
pub(super) struct Averager<B: Buffer> {
    groups: Arc<Groups<B::Comm>>,
    hook: Hook,
    /// By parameter index.
    matrices: BTreeMap<usize, Matrix<B>>,
    staging: Staging,
}

/// What PowerSGD carries from one step to the next.
struct Matrix<B> {
    rows: usize,
    residual: B,
    right: B,
    /// What they become if the step in progress is taken.
    next: Option<LowRank>,
}

impl<B: Buffer> Averager<B> {
    pub(super) fn new(model: &Model<B>, groups: &Arc<Groups<B::Comm>>, hook: Hook) -> Result<Self> {
        let mut matrices = BTreeMap::new();
        if let Hook::PowerSgd { matrix_rank, .. } = hook {
            for (index, spec) in model.all_trained().map(|(index, _)| (index, &model.specs[index])) {
                let is_matrix = spec.shape.len() > 1 && gradient_type(spec.element_type) == ElementType::F32;
                let right_len = is_matrix.then(|| LowRank::right_len(spec.shape[0], spec.len(), matrix_rank)).flatten();
                let Some(right_len) = right_len else { continue };
                let zeros = |len| B::zeros(&groups.world, ElementType::F32, &[len]);
                let (residual, right) = (zeros(spec.len())?, zeros(right_len)?);
                matrices.insert(index, Matrix { rows: spec.shape[0], residual, right, next: None });
            }
        }
        Ok(Self { groups: groups.clone(), hook, matrices, staging: Staging::default() })
    }

    pub(super) fn compresses(&self, step: u64) -> bool {
        match self.hook {
            _ if self.groups.replicas.host().world_size() == 1 => false,
            Hook::F16 | Hook::Bf16 => true,
            Hook::PowerSgd { warm_up, .. } => step >= warm_up,
            _ => false,
        }
    }

    /// Replaces gradients of one type by their means. With a `compression`, they are multiplied by it and compressed.
    pub(super) fn average(&mut self, gradients: &[Gradient<B>], compression: Option<f64>) -> Result<()> {
        let Some(factor) = compression else { return self.average_exactly(gradients) };
        if factor != 1.0 {
            gradients.iter().try_for_each(|gradient| gradient.values.scale(factor))?;
        }
        match self.hook {
            Hook::F16 => self.average_as(ElementType::F16, gradients),
            Hook::Bf16 => self.average_as(ElementType::BF16, gradients),
            _ => self.average_low_rank(gradients),
        }
    }

    fn average_exactly<'a>(&self, gradients: impl IntoIterator<Item = &'a Gradient<B>>) -> Result<()> {
        if self.groups.replicas.host().world_size() == 1 {
            return Ok(());
        }
        let buffers: Vec<_> = gradients.into_iter().map(|gradient| gradient.values.clone()).collect();
        allreduce(&self.groups.replicas, &buffers, ReduceOp::Mean)
    }

    fn average_as(&self, wire_type: ElementType, gradients: &[Gradient<B>]) -> Result<()> {
        let comm = &self.groups.replicas;
        let len = gradients.iter().map(|gradient| gradient.values.len()).sum();
        let staged = B::staged(comm, &self.staging, wire_type, len)?;
        let rounded = [staged.map_or_else(|| B::zeros(comm, wire_type, &[len]), Ok)?];
        let parts = || {
            gradients.iter().scan(0, |end, Gradient { values, .. }| {
                *end += values.len();
                Some((values, rounded[0].slice(*end - values.len()..*end)))
            })
        };
        parts().try_for_each(|(values, part)| part.copy_from(values))?;
        allreduce(comm, &rounded, ReduceOp::Mean)?;
        // All ranks have the same means, and so decide alike.
        if wire_type == ElementType::F16 && !B::total_of_squares(&rounded)?.is_finite() {
            return self.average_exactly(gradients);
        }
        parts().try_for_each(|(values, mean)| values.copy_from(&mean))
    }

    fn average_low_rank(&mut self, gradients: &[Gradient<B>]) -> Result<()> {
        let (compressed, exact): (Vec<_>, Vec<_>) =
            gradients.iter().partition(|g| self.matrices.contains_key(&g.index));
        self.average_exactly(exact)?;
        let begin = |gradient: &&Gradient<B>| {
            let Matrix { rows, residual, right, .. } = &self.matrices[&gradient.index];
            let floats = |buffer: &B| buffer.read(|bytes| bytemuck::cast_slice(bytes).to_vec());
            let mut state = LowRank::new(*rows, floats(residual)?, floats(right)?, gradient.index as u64);
            gradient.values.read(|bytes| state.compress_left(bytemuck::cast_slice(bytes)))?;
            Ok(state)
        };
        let mut states = compressed.iter().map(begin).collect::<Result<Vec<_>>>()?;
        self.average_factors(states.iter_mut().map(|state| &mut state.left[..]).collect())?;
        states.iter_mut().for_each(LowRank::compress_right);
        self.average_factors(states.iter_mut().map(|state| &mut state.right[..]).collect())?;
        for (mut state, gradient) in states.into_iter().zip(compressed) {
            gradient.values.write(|bytes| state.expand(bytemuck::cast_slice_mut(bytes)))?;
            self.matrices.entry(gradient.index).and_modify(|matrix| matrix.next = Some(state));
        }
        Ok(())
    }

    fn average_factors(&self, mut factors: Vec<&mut [f32]>) -> Result<()> {
        if !factors.is_empty() {
            self.groups.replicas.host().allreduce_many(&mut factors, ReduceOp::Mean)?;
        }
        Ok(())
    }

    pub(super) fn end_step(&mut self, is_taken: bool) -> Result<()> {
        for Matrix { residual, right, next, .. } in self.matrices.values_mut() {
            if let Some(next) = next.take().filter(|_| is_taken) {
                residual.write(|bytes| bytes.copy_from_slice(bytemuck::cast_slice(&next.residual)))?;
                right.write(|bytes| bytes.copy_from_slice(bytemuck::cast_slice(&next.right)))?;
            }
        }
        Ok(())
    }

    pub(super) fn state(&self) -> Vec<(&'static str, usize, B)> {
        let both = |(&index, matrix): (&usize, &Matrix<B>)| {
            [("power_sgd_residual", index, matrix.residual.clone()), ("power_sgd_right", index, matrix.right.clone())]
        };
        self.matrices.iter().flat_map(both).collect()
    }

    /// The factors are linear in the ranks' residuals, so only the mean of those matters.
    pub(super) fn equalize(&self) -> Result<()> {
        let average = |matrix: &Matrix<B>| {
            allreduce(&self.groups.replicas, std::slice::from_ref(&matrix.residual), ReduceOp::Mean)
        };
        self.matrices.values().try_for_each(average)?;
        self.groups.synchronize()
    }
}
