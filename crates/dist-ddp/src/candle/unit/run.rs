//! One forward pass of a unit, with a graph of its own.

use std::collections::HashMap;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};

use crate::candle::backward::Leaves;
use crate::candle::device::{Output, fresh_variable};
use crate::model::Role;

#[derive(Clone)]
pub(super) struct Run {
    pub(super) leaves: Arc<Leaves>,
    pub(super) input: Tensor,
    /// Each with its parameter's index.
    pub(super) weights: Vec<(usize, Tensor)>,
    pub(super) output: Tensor,
    /// Whether the forward pass has made collective calls, so that it cannot run on this rank alone.
    pub(super) communicates: bool,
}

impl Run {
    /// Gathers the weights, starts to gather those of the unit `next`, and runs `forward` on the weights and the input.
    pub(super) fn new(
        leaves: Arc<Leaves>,
        input: &Tensor,
        next: Option<usize>,
        forward: impl FnOnce(&[(usize, Tensor)], &Tensor) -> Result<Tensor>,
    ) -> Result<Self> {
        let (graph, mut weights) = (&leaves.graph, Vec::new());
        if graph.is_sharded(leaves.unit) {
            let gathered = graph.replica.lock().reducer.gather(leaves.unit, next)?;
            for (index, values) in gathered.iter().map(|(index, buffer)| (*index, buffer.parts().0)) {
                let leaf = || leaves.leaf(Some(index), Output::taking(values));
                weights.push((index, if graph.is_trained(index) { leaf()? } else { values.detach() }));
            }
        }
        for &index in &graph.units[leaves.unit].0 {
            let Some(whole) = &graph.wholes[index] else { continue };
            let weight = match graph.specs[index].role {
                // A second run must not update running statistics a second time.
                Role::Buffer if leaves.is_repeat => fresh_variable(whole)?,
                Role::Frozen => whole.detach(),
                _ => whole.clone(),
            };
            weights.push((index, weight));
        }
        let input = if leaves.input.is_some() { leaves.leaf(None, Output::copying(input))? } else { input.detach() };
        let calls = dist_collectives::calls_of_this_thread();
        let output = forward(&weights, &input)?;
        Ok(Self { communicates: dist_collectives::calls_of_this_thread() != calls, leaves, input, weights, output })
    }

    /// The tensors that get a gradient: each trained parameter with its index, and the input if it needs one.
    pub(super) fn trained(&self) -> impl Iterator<Item = (Option<usize>, &Tensor)> {
        let weights = self.weights.iter().filter(|(index, _)| self.leaves.graph.is_trained(*index));
        weights
            .map(|(index, weight)| (Some(*index), weight))
            .chain(self.leaves.input.iter().map(|_| (None, &self.input)))
    }

    pub(super) fn take_gradient(
        &self,
        leaf: Option<usize>,
        tensor: &Tensor,
        of_variables: &mut GradStore,
    ) -> Option<Tensor> {
        if tensor.is_variable() { of_variables.remove(tensor) } else { self.leaves.take_gradient(leaf) }
    }

    /// Those of all [`trained`](Self::trained) tensors that have got one.
    pub(super) fn take_gradients(&self, mut of_variables: GradStore) -> HashMap<Option<usize>, Tensor> {
        let take = |(leaf, tensor)| Some((leaf, self.take_gradient(leaf, tensor, &mut of_variables)?.detach()));
        self.trained().filter_map(take).collect()
    }
}
