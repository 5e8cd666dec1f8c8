//! Starting a backward pass from other gradients than candle's ones.

use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor};
use dist_nn::autograd::{Output, unary_function};

use super::leaves::{Leaf, Leaves};
use super::pass::Pass;

/// A backward pass from some tensors, each given with its own gradient.
pub(in crate::candle) fn backward_from(outputs: &[(Tensor, Tensor)]) -> Result<GradStore> {
    if outputs.is_empty() { Ok(GradStore::default()) } else { seeded(outputs)?.backward() }
}

/// A number whose backward pass goes on from `outputs`, of which there is at least one.
pub(in crate::candle) fn seeded(outputs: &[(Tensor, Tensor)]) -> Result<Tensor> {
    let (outputs, gradients): (Vec<_>, Vec<_>) = outputs.iter().map(|(it, of)| (it, Some(of.clone()))).unzip();
    unary_function(&outputs, zero_like(outputs[0])?, move |_| Ok(gradients.clone()))
}

fn zero_like(tensor: &Tensor) -> Result<Output> {
    Tensor::zeros((), DType::F32, tensor.device()).map(Output::Owned)
}

/// A number whose backward pass is that from `loss`, and goes on from the leaves of the `escaped` runs, oldest first.
///
/// candle visits what it has found first last. So it gets to each run after all that can lead to that run's leaves,
/// which is later runs and the loss, and before the run's inputs.
pub(super) fn root<'a>(
    escaped: impl Iterator<Item = &'a Arc<Leaves>>,
    loss: &Tensor,
    gradient: &Tensor,
) -> Result<Tensor> {
    let mut earlier = loss.detach();
    for run in escaped {
        let (places, inputs): (Vec<_>, Vec<_>) = run.inputs().into_iter().flatten().unzip();
        let (operands, own) = (Vec::from_iter([&earlier, &run.anchor.0].into_iter().chain(&inputs)), run.clone());
        earlier = unary_function(&operands, zero_like(loss)?, move |_| pass_on(&own, &places))?;
    }
    seeded(&[(earlier.clone(), earlier.zeros_like()?), (loss.clone(), gradient.clone())])
}

/// Passes on what has reached a run's weights, and its inputs at these `places`.
fn pass_on(run: &Leaves, places: &[usize]) -> Result<Vec<Option<Tensor>>> {
    let mut gradients = run.take_gradients();
    run.hold(&[]);
    if let Some(pass) = Pass::current().filter(|pass| Arc::ptr_eq(&pass.graph, &run.graph)) {
        pass.deliver(run.graph.trained_in(run.unit).map(|index| (index, gradients.remove(&Leaf::Parameter(index)))))?;
    }
    let of_inputs = places.iter().map(|place| gradients.remove(&Leaf::Input(*place)));
    Ok([None, None].into_iter().chain(of_inputs).collect())
}
