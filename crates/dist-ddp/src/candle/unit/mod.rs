//! Parts of a model that have a graph of their own.
//!
//! candle's backward pass is one call with no hooks, and its graph keeps every weight alive. So a unit runs on a copy
//! of its input, and appears in the caller's graph as one custom operation. When the backward pass reaches that, the
//! unit runs a backward pass of its own and hands its gradients on at once. If its weights are sharded, it drops its
//! graph after the forward pass and computes it again.

mod check;
mod run;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Device, Layout, Module, ModuleT, Result, Shape, Tensor};
use candle_nn::VarBuilder;
use run::Run;

use super::backward::{Anchor, Leaves, Meaning, Pass, backward_from};
use super::device::{Output, differ};
use super::graph::Graph;
use crate::{DdpError, Memory};

pub(super) type Constructor<M> = dyn Fn(VarBuilder) -> Result<M> + Send + Sync;

/// A part of a model, such as a transformer block, that is gathered, freed and reduced as one.
///
/// [`Units::wrap`](super::Units::wrap) makes it. It is a [`Module`] if `M` is. One tensor goes in and one comes
/// out. Others, such as an auxiliary loss, may leave through a cell that the closure of [`call`](Self::call) captures.
pub struct Unit<M>(pub(super) Arc<Definition<M>>);

pub(super) struct Definition<M> {
    pub(super) index: usize,
    pub(super) prefix: String,
    pub(super) dtype: DType,
    pub(super) device: Device,
    pub(super) form: Form<M>,
    /// Whether nothing is gained by a graph of its own, so that it is part of the caller's once it has been checked.
    pub(super) is_inline: bool,
    /// Whether a backward pass has yet to check its gradients.
    pub(super) is_unchecked: AtomicBool,
    /// Set once the whole model is built.
    pub(super) graph: Arc<OnceLock<Arc<Graph>>>,
}

pub(super) enum Form<M> {
    /// Its graph is kept for the backward pass.
    Whole(M),
    /// It is made from gathered weights for each pass.
    Sharded(Box<Constructor<M>>),
}

impl<M: Send + Sync + 'static> Unit<M> {
    /// Runs `forward` on the wrapped module, for one that needs more than [`Module::forward`] passes.
    ///
    /// Under `FullShard` the backward pass runs `forward` again, and fails unless it gives the same result. So
    /// dropout must draw its mask from a seed, or outside. The first backward pass also runs it a few more times, to
    /// [check its gradients](crate::Options::check_gradients).
    pub fn call(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let unit = &self.0;
        let is_checked = !unit.is_unchecked.load(Ordering::Relaxed) || unit.graph.get().is_none();
        if let (Form::Whole(module), true) = (&unit.form, unit.is_inline && is_checked) {
            return forward(module, input);
        }
        let graph = unit.graph()?;
        let is_sharded = matches!(unit.form, Form::Sharded(_));
        let next = (unit.index + 1..graph.units.len()).take_while(|_| is_sharded).find(|&next| graph.is_sharded(next));
        let run = unit.run(input, &forward, next, false)?;
        // A frozen encoder needs no backward pass, and what follows it no gradient of its input.
        if !run.output.track_op() && run.leaves.input.is_none() {
            return Ok(run.output);
        }
        let anchor = Anchor::new(input.device(), Meaning::Call(Arc::downgrade(graph), unit.index))?;
        let (variable, output, serial) = (anchor.0.clone(), Output::copying(&run.output), run.leaves.serial);
        let kept = (!is_sharded).then_some(run);
        input.apply_op2(&variable, Call { unit: unit.clone(), forward, output, serial, kept, _anchor: anchor })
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

impl<M> Definition<M> {
    fn graph(&self) -> Result<&Arc<Graph>> {
        Ok(self.graph.get().ok_or_else(|| self.refuse("cannot run before Ddp::build has returned"))?)
    }

    fn refuse(&self, reason: &str) -> DdpError {
        DdpError::invalid(format!("unit `{}` {reason}", self.prefix))
    }

    fn run(&self, input: &Tensor, forward: &Forward<M>, next: Option<usize>, is_repeat: bool) -> Result<Run> {
        let leaves = Leaves::new(self.graph()?, (self.index, &self.prefix), input, is_repeat)?;
        Run::new(leaves, input, next, |weights, input| self.compute(forward, weights, input))
    }

    fn compute(&self, forward: &Forward<M>, weights: &[(usize, Tensor)], input: &Tensor) -> Result<Tensor> {
        match &self.form {
            Form::Whole(module) => forward(module, input),
            Form::Sharded(constructor) => {
                let specs = &self.graph()?.specs;
                let named = weights
                    .iter()
                    .flat_map(|(index, it)| specs[*index].names().map(|name| (name.to_owned(), it.clone())));
                let root = VarBuilder::from_tensors(named.collect::<HashMap<_, _>>(), self.dtype, &self.device);
                forward(&constructor(at_prefix(root, &self.prefix))?, input)
            }
        }
    }
}

type Forward<'a, M> = dyn Fn(&M, &Tensor) -> Result<Tensor> + 'a;

pub(super) fn at_prefix<'a>(root: VarBuilder<'a>, prefix: &str) -> VarBuilder<'a> {
    if prefix.is_empty() { root } else { root.pp(prefix) }
}

/// One call of a unit, in the caller's graph. Its second operand is its anchor.
struct Call<M, F> {
    unit: Arc<Definition<M>>,
    forward: F,
    output: Output,
    /// That of its first run.
    serial: u64,
    kept: Option<Run>,
    _anchor: Anchor,
}

impl<M, F: Fn(&M, &Tensor) -> Result<Tensor>> Call<M, F> {
    fn run_again(&self, pass: &Pass, input: &Tensor, output: &Tensor, next: Option<usize>) -> Result<Run> {
        let run = self.unit.run(input, &self.forward, next, true)?;
        if run.output.shape() != output.shape() {
            return Err(self.unit.refuse("gave another shape when the backward pass ran it again").into());
        }
        let differs = match output.device() {
            Device::Cpu => run.output.contiguous()?.read(|second| output.read(|first| first != second))??,
            _ => differ(&run.output.detach(), &output.detach())?,
        };
        if differs {
            pass.fail_step(self.unit.refuse(
                "gave another result when the backward pass ran it again: draw its random numbers from a seed",
            ));
        }
        Ok(run)
    }

    /// The gradients of the tensors that `run` has [`trained`](Run::trained), where that of its result is `gradient`.
    fn differentiate(&self, pass: &Pass, run: &Run, gradient: &Tensor) -> Result<HashMap<Option<usize>, Tensor>> {
        let nodes = run.output.sorted_nodes();
        let own: HashSet<_> =
            run.weights.iter().map(|(_, weight)| weight.id()).chain([run.leaves.anchor.0.id()]).collect();
        let is_stranger = |node: &&Tensor| node.is_variable() && !own.contains(&node.id());
        if nodes
            .iter()
            .filter(|node| is_stranger(node))
            .any(|node| !matches!(Meaning::of(node), Some(Meaning::Collective)))
        {
            pass.fail_step(self.unit.refuse(
                "uses a trainable tensor that is neither its input nor from its VarBuilder: join it to the input, \
                 get it from the VarBuilder, or detach it",
            ));
            return Ok(HashMap::new());
        }
        pass.note(&nodes);
        let gradients = run.take_gradients(backward_from(&run.output, gradient)?);

        let mut cut = if pass.looks_for_fused_norms { check::by_its_graph(run, &nodes)? } else { None };
        // Each further run would put one more tensor into a cell that the loss takes from.
        let may_run = !run.communicates && !pass.escaped.contains(&self.serial);
        if pass.factor() > 0.0 && self.unit.is_unchecked.swap(false, Ordering::Relaxed) && may_run && cut.is_none() {
            // A weight with no gradient at all is refused later, or meant to rest.
            let used = run.trained().filter(|(leaf, _)| leaf.is_none() || gradients.contains_key(leaf));
            let forward = || self.unit.compute(&self.forward, &run.weights, &run.input);
            cut = check::by_running_it(run, used.map(|(leaf, it)| (leaf, it.clone())).collect(), gradient, &forward)?;
        }
        cut.into_iter().for_each(|what| pass.fail_step(DdpError::CutGradient { what }));
        Ok(gradients)
    }
}

impl<M, F: Fn(&M, &Tensor) -> Result<Tensor>> CustomOp2 for Call<M, F> {
    fn name(&self) -> &'static str {
        "dist-unit"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.output.cpu()
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        self.output.cuda()
    }

    fn bwd(
        &self,
        input: &Tensor,
        _: &Tensor,
        output: &Tensor,
        grad: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let without_ddp =
            || DdpError::invalid("a model with units gets its gradients through Ddp::step or Ddp::accumulate");
        let (pass, graph) = (Pass::current().ok_or_else(without_ddp)?, self.unit.graph()?);
        // In the pass of another model, as in a GAN, a unit only passes the gradient on.
        let is_trained = Arc::ptr_eq(&pass.graph, graph);
        let next = is_trained.then(|| pass.advance(self.unit.index)).flatten();
        let run = self.kept.clone().map_or_else(|| self.run_again(&pass, input, output, next), Ok)?;
        let mut gradients = self.differentiate(&pass, &run, grad)?;
        if is_trained {
            pass.deliver(graph.trained_in(self.unit.index).map(|index| (index, gradients.remove(&Some(index)))))?;
        }
        // candle panics if an operand that it tracks gets no gradient.
        let of_input = |_| gradients.remove(&None).map_or_else(|| input.zeros_like(), Ok);
        Ok((run.leaves.input.as_ref().map(of_input).transpose()?, None))
    }
}
