//! Between the core's buffers and the variables that a candle optimizer holds.

use std::collections::BTreeMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::Optimizer;

use super::Resumable;
use super::device::TensorBuffer;
use super::memory::{buffer_of, tensor_of};
use crate::trainer::Optimize;
use crate::{Buffer, DdpError, OptimizerState, Replica, Result, Update};

pub(super) struct Variables {
    /// What the optimizer works on, by parameter index.
    pub(super) trained: BTreeMap<usize, Var>,
    wholes: Vec<Option<Tensor>>,
}

impl Variables {
    pub(super) fn new(replica: &Replica<TensorBuffer>, wholes: &[Option<Tensor>]) -> Result<Self> {
        let trained = (0..wholes.len()).filter_map(|index| Some((index, replica.trained(index)?)));
        let trained = trained.map(|(index, values)| Ok((index, Var::from_tensor(values.parts().0)?)));
        Ok(Self { trained: trained.collect::<Result<_>>()?, wholes: wholes.to_vec() })
    }

    pub(super) fn apply(&self, optimizer: &mut impl Optimizer, updates: Vec<Update<TensorBuffer>>) -> Result<()> {
        // An optimizer that holds a whole variable in place of its share would find no gradient, and do nothing in
        // silence. It finds one that it cannot use instead.
        let unusable = Tensor::zeros([0; 7].as_slice(), DType::U8, &Device::Cpu)?;
        let (mut gradients, mut sharded) = (GradStore::default(), false);
        for Update { index, gradient, .. } in updates {
            let var = &self.trained[&index];
            if gradient.len() > 0 {
                gradients.insert(var, tensor_of(&gradient, var.shape())?.to_dtype(var.dtype())?);
            }
            if let Some(whole) = self.wholes[index].as_ref().filter(|whole| whole.id() != var.id()) {
                gradients.insert(whole, unusable.clone());
                sharded = true;
            }
        }
        optimizer.step(&gradients).map_err(|error| match sharded {
            true => DdpError::invalid(format!("the optimizer failed (was it made from Ddp::parameters?): {error}")),
            false => error.into(),
        })
    }

    pub(super) fn states(&self, optimizer: &impl Resumable) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        let state = |(&index, var)| {
            let lend = |(kind, tensor)| Ok((kind, buffer_of(&tensor)?));
            let buffers = optimizer.tensors(var).into_iter().map(lend).collect::<Result<_>>()?;
            Ok(OptimizerState { index, steps: optimizer.steps(var), buffers })
        };
        self.trained.iter().map(state).collect()
    }
}

impl<O: Optimizer + Resumable> Optimize<TensorBuffer> for (&mut Variables, &mut O) {
    fn learning_rate(&self) -> f64 {
        self.1.learning_rate()
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.1.set_learning_rate(learning_rate);
    }

    fn apply(&mut self, updates: Vec<Update<TensorBuffer>>) -> Result<()> {
        self.0.apply(self.1, updates)
    }

    fn states(&self) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        self.0.states(self.1)
    }

    fn set_steps(&mut self, index: usize, steps: u64) {
        self.1.set_steps(&self.0.trained[&index], steps);
    }

    fn follow(&mut self, replica: &Replica<TensorBuffer>) -> Result<()> {
        let new = Variables::new(replica, &self.0.wholes)?;
        let successors = self.0.trained.values().map(|old| old.id()).zip(new.trained.values().cloned()).collect();
        *self.0 = new;
        Ok(self.1.replace_vars(&successors)?)
    }
}
