//! Looking for a cut gradient within a unit, the first time that a backward pass reaches it.

use candle_core::{DType, Tensor};

use super::run::Run;
use crate::candle::backward::{backward_from, find_fused_norm, is_rough};
use crate::candle::device::{TensorBuffer, buffer_of};
use crate::gradient_check::{Function, Value, Verdict, check};
use crate::model::Role;
use crate::random::Random;
use crate::{Buffer, Result};

/// How an error names a leaf of `run`.
fn name(run: &Run, leaf: Option<usize>) -> String {
    match leaf {
        Some(index) => format!("`{}`", run.leaves.graph.specs[index].name),
        None => format!("the input of unit `{}`", run.leaves.prefix),
    }
}

/// What a fused norm in `nodes`, which are those of `run`, cuts the gradient of.
pub(super) fn by_its_graph(run: &Run, nodes: &[&Tensor]) -> Result<Option<String>> {
    let leaf = |node: &Tensor| run.trained().find(|(_, leaf)| leaf.id() == node.id()).map(|(leaf, _)| leaf);
    let take = |node: &Tensor, gradients: &mut _| run.take_gradient(leaf(node)?, node, gradients);
    let is_leaf = |node: &Tensor| leaf(node).flatten().is_some();
    Ok(find_fused_norm(nodes, &|node| leaf(node).map(|leaf| name(run, leaf)), &is_leaf, &take)?)
}

/// The leaf among `used` whose gradient is not the slope of the unit's result. `forward` computes that from the leaves.
///
/// `gradient` is that of the result in the pass that is running.
pub(super) fn by_running_it(
    run: &Run,
    used: Vec<(Option<usize>, Tensor)>,
    gradient: &Tensor,
    forward: &dyn Fn() -> candle_core::Result<Tensor>,
) -> Result<Option<String>> {
    if used.is_empty() || is_rough(&run.output.sorted_nodes()) || used.iter().any(|(_, leaf)| is_rough(&[leaf])) {
        return Ok(None);
    }
    // What the loss does not depend on may be cut at will.
    let mut random = Random(0);
    let signs = (0..gradient.elem_count()).map(|_| if random.bits() & 1 == 0 { 1f32 } else { -1f32 }).collect();
    let signs = Tensor::from_vec(signs, gradient.shape(), gradient.device())?.to_dtype(gradient.dtype())?;
    let projection = (signs * gradient.ne(&gradient.zeros_like()?)?.to_dtype(gradient.dtype())?)?;

    let buffers = run.weights.iter().filter(|(index, _)| run.leaves.graph.specs[*index].role == Role::Buffer);
    let buffers =
        buffers.map(|(_, it)| Ok((buffer_of(it)?, buffer_of(&it.detach().copy()?)?))).collect::<Result<_>>()?;
    let tensors = used.iter().map(|(_, leaf)| Ok((buffer_of(leaf)?, 0))).collect::<Result<Vec<_>>>()?;
    let mut projected = Projected { run, used, forward, projection, buffers };
    let first = projected.project(&run.output)?.value;
    Ok(match check(&mut projected, &tensors, first)? {
        Verdict::Cut(place) => Some(name(run, projected.used[place].0)),
        Verdict::Sound | Verdict::Unclear => None,
    })
}

/// A unit's result as one number.
struct Projected<'a> {
    run: &'a Run,
    used: Vec<(Option<usize>, Tensor)>,
    forward: &'a dyn Fn() -> candle_core::Result<Tensor>,
    projection: Tensor,
    /// Each with a copy, which it is put back to after each run.
    buffers: Vec<(TensorBuffer, TensorBuffer)>,
}

impl Projected<'_> {
    fn output(&self) -> Result<Tensor> {
        let output = (self.forward)();
        self.buffers.iter().try_for_each(|(buffer, copy)| buffer.copy_from(copy))?;
        Ok(output?)
    }

    fn project(&self, output: &Tensor) -> Result<Value> {
        if output.shape() != self.projection.shape() {
            return Ok(Value { value: f64::NAN, magnitude: 0.0 });
        }
        let terms = (output.detach() * &self.projection)?.to_dtype(DType::F64)?;
        Ok(Value {
            value: terms.sum_all()?.to_scalar()?,
            magnitude: terms.sqr()?.sum_all()?.to_scalar::<f64>()?.sqrt(),
        })
    }
}

impl Function<TensorBuffer> for Projected<'_> {
    fn value(&mut self) -> Result<Value> {
        self.project(&self.output()?)
    }

    fn gradients(&mut self) -> Result<(Value, Vec<Option<TensorBuffer>>, f64)> {
        let output = self.output()?;
        let value = self.project(&output)?;
        if value.value.is_nan() {
            return Ok((value, Vec::new(), 1.0));
        }
        let mut all = self.run.take_gradients(backward_from(&output, &self.projection)?);
        let of = |(leaf, _): &(Option<usize>, _)| all.remove(leaf).map(|it| buffer_of(&it.contiguous()?)).transpose();
        Ok((value, self.used.iter().map(of).collect::<Result<_>>()?, 1.0))
    }

    fn sum(&mut self, _: &mut [f64]) -> Result<()> {
        Ok(())
    }
}
