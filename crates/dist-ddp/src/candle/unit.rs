//! Parts of a model that have a graph of their own.
//!
//! candle's backward pass is one call with no hooks, and its graph keeps every weight alive. So a unit runs on a copy
//! of its input, and appears in the caller's graph as one custom operation. When the backward pass reaches that, the
//! unit runs a backward pass of its own and hands its gradients on at once. If its weights are sharded, it drops its
//! graph after the forward pass and computes it again.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, Module, ModuleT, Result, Shape, Tensor, TensorId, Var,
};
use candle_nn::VarBuilder;
use parking_lot::Mutex;

use super::device::differ;
use super::graph::{Graph, backward_from};
use super::memory::{to_cuda_storage, to_storage};
use crate::replica::Role;
use crate::{DdpError, Memory};

pub(super) type Constructor<M> = dyn Fn(VarBuilder) -> Result<M> + Send + Sync;

/// A part of a model, such as a transformer block, that is gathered, freed and reduced as one.
///
/// [`Units::wrap`](super::Units::wrap) makes it. It is a [`Module`] if `M` is. One tensor goes in, one comes out, and
/// gradients flow only through those.
pub struct Unit<M>(pub(super) Arc<Definition<M>>);

pub(super) struct Definition<M> {
    pub(super) index: usize,
    pub(super) prefix: String,
    pub(super) dtype: DType,
    pub(super) device: Device,
    pub(super) form: Form<M>,
    /// Set once the whole model is built.
    pub(super) graph: Arc<OnceLock<Graph>>,
}

pub(super) enum Form<M> {
    /// Nothing is gained by a graph of its own, so it is part of the caller's.
    Inline(M),
    /// Its graph is kept for the backward pass.
    Whole(M),
    /// It is made from gathered weights for each pass.
    Sharded(Box<Constructor<M>>),
}

impl<M: Send + Sync + 'static> Unit<M> {
    /// Runs `forward` on the wrapped module, for one that needs more than [`Module::forward`] passes.
    ///
    /// Under `FullShard` the backward pass runs `forward` again, and fails unless it gives the same result. So
    /// dropout must draw its mask from a seed, or outside.
    pub fn call(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let unit = &self.0;
        if let Form::Inline(module) = &unit.form {
            return forward(module, input);
        }
        let graph = unit.graph()?;
        let next = (unit.index + 1..graph.units.len()).find(|&next| graph.is_sharded(next));
        let run = unit.run(input, &forward, next, false)?;

        let anchor = Var::zeros((), DType::F32, input.device())?;
        graph.calls.lock().insert(anchor.id(), unit.index);
        let output = Mutex::new(Some(run.output.detach()));
        let kept = matches!(unit.form, Form::Whole(_)).then_some(run);
        input.apply_op2(&anchor, Call { unit: unit.clone(), anchor: anchor.id(), forward, output, kept })
    }

    /// Runs a module that behaves differently in training and in evaluation.
    pub fn forward_t(&self, input: &Tensor, train: bool) -> Result<Tensor>
    where
        M: ModuleT,
    {
        self.call(input, move |module, input| module.forward_t(input, train))
    }
}

impl<M: Module + Send + Sync + 'static> Module for Unit<M> {
    fn forward(&self, input: &Tensor) -> Result<Tensor> {
        self.call(input, M::forward)
    }
}

impl<M> Clone for Unit<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> std::fmt::Debug for Unit<M> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Unit").field(&self.0.prefix).finish()
    }
}

/// A unit's own graph.
#[derive(Clone)]
struct Run {
    input: Tensor,
    weights: Vec<(usize, Tensor)>,
    output: Tensor,
}

impl<M> Definition<M> {
    fn graph(&self) -> Result<&Graph> {
        self.graph.get().ok_or_else(|| self.refuse("cannot run before Ddp::build has returned"))
    }

    fn refuse(&self, reason: &str) -> candle_core::Error {
        DdpError::invalid(format!("unit `{}` {reason}", self.prefix)).into()
    }

    fn run(
        &self,
        input: &Tensor,
        forward: &impl Fn(&M, &Tensor) -> Result<Tensor>,
        next: Option<usize>,
        again: bool,
    ) -> Result<Run> {
        let graph = self.graph()?;
        let mut weights = Vec::new();
        if graph.is_sharded(self.index) {
            let gathered = graph.replica.lock().gather(self.index, next)?;
            weights.extend(gathered.iter().map(|(index, buffer)| (*index, buffer.parts().0.clone())));
        }
        for &index in &graph.units[self.index] {
            let Some(whole) = &graph.wholes[index] else { continue };
            // A second run must not update running statistics a second time.
            let scratch = again && graph.specs[index].role == Role::Buffer;
            weights.push((index, if scratch { fresh_variable(whole)? } else { whole.clone() }));
        }
        let input = if input.track_op() && input.dtype().is_float() { fresh_variable(input)? } else { input.detach() };
        let output = match &self.form {
            Form::Inline(module) | Form::Whole(module) => forward(module, &input)?,
            Form::Sharded(constructor) => forward(&constructor(self.var_builder(graph, &weights))?, &input)?,
        };
        Ok(Run { input, weights, output })
    }

    fn var_builder(&self, graph: &Graph, weights: &[(usize, Tensor)]) -> VarBuilder<'static> {
        let named = |(index, weight): &(usize, Tensor)| {
            let spec = &graph.specs[*index];
            (spec.name.clone(), if spec.role == Role::Frozen { weight.detach() } else { weight.clone() })
        };
        let tensors: HashMap<_, _> = weights.iter().map(named).collect();
        at_prefix(VarBuilder::from_tensors(tensors, self.dtype, &self.device), &self.prefix)
    }

    /// A gradient for a variable that is neither the input nor a weight would be lost in silence.
    fn check_closed(&self, run: &Run) -> Result<()> {
        let own: HashSet<_> = run.weights.iter().map(|(_, weight)| weight.id()).chain([run.input.id()]).collect();
        if run.output.sorted_nodes().iter().any(|node| node.is_variable() && !own.contains(&node.id())) {
            return Err(self.refuse(
                "uses a trainable tensor that is neither its input nor from its VarBuilder: join it to the input, \
                 get it from the VarBuilder, or detach it",
            ));
        }
        Ok(())
    }
}

pub(super) fn at_prefix<'a>(root: VarBuilder<'a>, prefix: &str) -> VarBuilder<'a> {
    if prefix.is_empty() { root } else { root.pp(prefix) }
}

pub(super) fn fresh_variable(tensor: &Tensor) -> Result<Tensor> {
    Ok(Var::from_tensor(&tensor.detach())?.into_inner())
}

/// One call of a unit, in the caller's graph. Its second operand is a variable that only makes candle visit it.
struct Call<M, F> {
    unit: Arc<Definition<M>>,
    anchor: TensorId,
    forward: F,
    /// Until candle has taken a copy.
    output: Mutex<Option<Tensor>>,
    kept: Option<Run>,
}

impl<M, F> Call<M, F> {
    fn take_output(&self) -> Result<Tensor> {
        self.output.lock().take().ok_or_else(|| self.unit.refuse("was applied twice"))
    }
}

impl<M, F: Fn(&M, &Tensor) -> Result<Tensor>> CustomOp2 for Call<M, F> {
    fn name(&self) -> &'static str {
        "dist-unit"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok(to_storage(&self.take_output()?)?)
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok(to_cuda_storage(&self.take_output()?)?)
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let graph = self.unit.graph()?;
        let next = graph.advance();
        let run = match &self.kept {
            Some(run) => run.clone(),
            None => {
                let run = self.unit.run(input, &self.forward, next, true)?;
                let differs = match output.device() {
                    Device::Cpu => run.output.contiguous()?.read(|second| output.read(|first| first != second))??,
                    _ => differ(&run.output.detach(), &output.detach())?,
                };
                if differs {
                    return Err(self.unit.refuse(
                        "gave another result when the backward pass ran it again: draw its random numbers from a seed",
                    ));
                }
                run
            }
        };
        self.unit.check_closed(&run)?;
        let mut gradients = backward_from(&run.output, grad)?;
        graph.deliver(&run.weights, &mut gradients)?;

        // candle panics if an operand that it tracks gets no gradient.
        let of_input = || gradients.get(&run.input).map_or_else(|| input.zeros_like(), |grad| Ok(grad.detach()));
        Ok((run.input.is_variable().then(of_input).transpose()?, None))
    }
}

impl<M, F> Drop for Call<M, F> {
    fn drop(&mut self) {
        if let Some(graph) = self.unit.graph.get() {
            graph.calls.lock().remove(&self.anchor);
        }
    }
}
