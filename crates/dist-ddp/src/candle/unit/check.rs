//! Looking for a cut gradient within a unit, the first times that a backward pass reaches it.

use std::collections::HashMap;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};

use super::run::Run;
use crate::Result;
use crate::candle::backward::{Leaf, backward_from, find_fused_norm};
use crate::candle::device::{TensorBuffer, buffer_of};
use crate::gradient_check::{Function, Value, Verdict, check};
use crate::random::Random;

/// Computes a unit's results from its weights.
type Forward<'a> = dyn Fn(&[(usize, Tensor)]) -> candle_core::Result<Vec<Tensor>> + 'a;

/// How an error names a leaf of `run`.
fn name(run: &Run, leaf: Leaf) -> String {
    match leaf {
        Leaf::Parameter(index) => format!("`{}`", run.leaves.graph.specs[index].name),
        Leaf::Input(_) => format!("the input of unit `{}`", run.leaves.prefix),
    }
}

/// What a fused norm in `nodes`, which are those of `run`, cuts the gradient of.
pub(super) fn by_its_graph(run: &Run, nodes: &[&Tensor]) -> Result<Option<String>> {
    let leaves: HashMap<_, _> = run.tracked().map(|(leaf, tensor)| (tensor.id(), leaf)).collect();
    let leaf = |node: &Tensor| leaves.get(&node.id()).copied();
    let take = |node: &Tensor, of_variables: &mut GradStore| {
        of_variables.remove(node).or_else(|| run.leaves.take_gradient(leaf(node)?))
    };
    let trained = |node: &Tensor| leaf(node).filter(|leaf| run.trains(*leaf)).map(|leaf| name(run, leaf));
    Ok(find_fused_norm(nodes, &trained, &|node| matches!(leaf(node), Some(Leaf::Parameter(_))), &take)?)
}

/// The leaf of `probe` whose gradient is not the slope of the unit's results.
///
/// The pass that is running has found `gradients`, from the `seeds` of the results.
pub(super) fn by_running_it(
    probe: &Run,
    gradients: &HashMap<Leaf, Tensor>,
    seeds: &[Option<Tensor>],
    forward: &Forward,
) -> Result<Option<String>> {
    // A weight with no gradient at all is refused later, or meant to rest.
    let used = probe.tracked().filter(|(leaf, _)| matches!(leaf, Leaf::Input(_)) || gradients.contains_key(leaf));
    let (used, tensors): (Vec<_>, Vec<_>) = used.unzip();
    if used.is_empty() || tensors.iter().any(|it| !matches!(it.dtype(), DType::F32 | DType::F64)) {
        return Ok(None);
    }
    let tensors = tensors.into_iter().map(|it| Ok((buffer_of(it)?, 0))).collect::<Result<Vec<_>>>()?;
    let mut random = Random(0);
    // What the loss does not depend on may be cut at will.
    let mut projection = |seed: &Tensor| {
        let signs = (0..seed.elem_count()).map(|_| if random.bits() & 1 == 0 { 1f32 } else { -1f32 }).collect();
        let signs = Tensor::from_vec(signs, seed.shape(), seed.device())?.to_dtype(seed.dtype())?;
        signs * seed.ne(&seed.zeros_like()?)?.to_dtype(seed.dtype())?
    };
    let projections = seeds.iter().map(|it| it.as_ref().map(&mut projection).transpose());
    let projections = projections.collect::<candle_core::Result<_>>()?;
    let as_trained = |(index, it): &(usize, Tensor)| match probe.trains(Leaf::Parameter(*index)) || it.is_variable() {
        true => (*index, it.clone()),
        false => (*index, it.detach()),
    };
    let weights = probe.weights.iter().map(as_trained).collect();
    let mut projected = Projected { probe, used, weights, forward, projections };
    let first = projected.project(&probe.outputs)?.0.value;
    Ok(match check(&mut projected, &tensors, first)? {
        Verdict::Cut(place) => Some(name(probe, projected.used[place])),
        _ => None,
    })
}

/// A unit's results as one number.
struct Projected<'a> {
    probe: &'a Run,
    used: Vec<Leaf>,
    weights: Vec<(usize, Tensor)>,
    forward: &'a Forward<'a>,
    /// For each result that the loss depends on.
    projections: Vec<Option<Tensor>>,
}

impl Projected<'_> {
    /// Also each result with the number's gradient.
    fn project(&self, outputs: &[Tensor]) -> Result<(Value, Vec<(Tensor, Tensor)>)> {
        let pairs = outputs.iter().zip(&self.projections).filter_map(|(it, of)| Some((it.clone(), of.clone()?)));
        let pairs: Vec<_> = pairs.collect();
        if outputs.len() != self.projections.len() || pairs.iter().any(|(it, of)| it.shape() != of.shape()) {
            return Ok((Value { value: f64::NAN, magnitude: 0.0 }, Vec::new()));
        }
        let (mut value, mut squares) = (0.0, 0.0);
        for (output, projection) in &pairs {
            let terms = (output.detach() * projection)?.to_dtype(DType::F64)?;
            value += terms.sum_all()?.to_scalar::<f64>()?;
            squares += terms.sqr()?.sum_all()?.to_scalar::<f64>()?;
        }
        Ok((Value { value, magnitude: f64::sqrt(squares) }, pairs))
    }
}

impl Function<TensorBuffer> for Projected<'_> {
    fn value(&mut self) -> Result<Value> {
        Ok(self.project(&(self.forward)(&self.weights)?)?.0)
    }

    fn gradients(&mut self) -> Result<(Value, Vec<Option<TensorBuffer>>, f64)> {
        let (value, seeds) = self.project(&(self.forward)(&self.weights)?)?;
        backward_from(&seeds)?;
        let mut all = self.probe.leaves.take_gradients();
        let of = |leaf| all.remove(leaf).map(|it| buffer_of(&it.contiguous()?)).transpose();
        Ok((value, self.used.iter().map(of).collect::<Result<_>>()?, 1.0))
    }

    fn sum(&mut self, _: &mut [f64]) -> Result<()> {
        Ok(())
    }
}
