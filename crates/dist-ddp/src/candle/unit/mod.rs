//! Parts of a model that have a graph of their own.
//!
//! candle's backward pass is one call with no hooks, and its graph keeps every weight alive. So a unit runs on copies
//! of its inputs, and appears in the caller's graph as one function. When the backward pass reaches that, the unit runs
//! a backward pass of its own and hands its gradients on at once. With recomputation, it drops its graph after the
//! forward pass and computes it again.

mod call;
mod check;
mod run;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Module, ModuleT, Result, Tensor};
use dist_engine::CallSite;
use dist_nn::Generator;
use dist_nn::autograd::{Output, function, is_recording};
use parking_lot::Mutex;

use super::backward::{Anchor, Meaning};
use call::Call;
use run::Kind;
pub(super) use run::{Definition, Shared, at_prefix};

/// How the report of a deadlock names a forward pass.
const GATHER: &str = "a unit's gather of weights, which the others serve in `ddp.barrier()`";

/// A part of a model, such as a transformer block, that is gathered, freed and reduced as one.
///
/// [`Units::wrap`](super::Units::wrap) makes it. It is a [`Module`] if `M` is. All that needs a gradient goes in as an
/// input. An auxiliary loss is one more result, or leaves through a cell that the closure captures.
pub struct Unit<M>(pub(super) Arc<Inner<M>>);

pub(super) struct Inner<M> {
    pub(super) definition: Definition<M>,
    pub(super) stage: usize,
    pub(super) recomputes: bool,
    /// Whether nothing is gained by a graph of its own, so that it is part of the caller's once it has been checked.
    pub(super) is_inline: bool,
    /// Whether a backward pass has yet to check its gradients.
    pub(super) is_unchecked: AtomicBool,
}

impl<M: Send + Sync + 'static> Unit<M> {
    /// Runs `forward` on the wrapped module, for one that needs more than [`Module::forward`] passes.
    ///
    /// With [recomputation](crate::Options::recompute) the backward pass runs `forward` again, and fails unless it gives
    /// the same result, as the dropout of `dist::nn` does. The first backward passes also run it a few more times, to
    /// [check its gradients](crate::Options::check_gradients).
    #[track_caller]
    pub fn call(
        &self,
        input: &Tensor,
        forward: impl Fn(&M, &Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        Ok(self.call_many(&[input], move |module, inputs| Ok(vec![forward(module, &inputs[0])?]))?.remove(0))
    }

    /// As [`call`](Self::call), with any number of inputs and results.
    #[track_caller]
    pub fn call_many(
        &self,
        inputs: &[&Tensor],
        forward: impl Fn(&M, &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        let (unit, inputs) = (&self.0.definition, inputs.iter().map(|&it| it.clone()).collect::<Arc<[_]>>());
        let is_checked = !self.0.is_unchecked.load(Ordering::Relaxed) || unit.shared.graph.get().is_none();
        if let Some(module) = unit.module.as_ref().filter(|_| self.0.is_inline && is_checked) {
            let outputs = forward(module, &inputs)?;
            return Ok(if is_recording() { outputs } else { outputs.iter().map(Tensor::detach).collect() });
        }
        let graph = unit.graph()?;
        let (stage, position) = (self.0.stage, graph.position);
        if stage % position.layout.pipeline != position.pipeline_rank() {
            let reason =
                format!("is in stage {stage}, which another rank holds: run each stage's units through a Pipeline");
            return Err(unit.refuse(&reason).into());
        }
        let mut later = (unit.index + 1..graph.units.len())
            .take_while(|&next| unit.module.is_none() && graph.stages[next] == stage);
        let latest = unit.shared.latest.lock().upgrade();
        drop(latest.map(|kept| kept.lock().take()));
        let generator = Generator::current();
        let gather = CallSite::enter(GATHER);
        let run = unit.run(Kind::First, &inputs, &forward, later.find(|&next| graph.is_sharded(next)))?;
        drop(gather);
        // A frozen encoder needs no backward pass, and what follows it no gradient of its input.
        if !is_recording() || (run.leaves.tracked.is_empty() && !run.outputs.iter().any(Tensor::track_op)) {
            return Ok(run.outputs.iter().map(Tensor::detach).collect());
        }

        let anchor = Anchor::new(&unit.device, Meaning::Call(Arc::downgrade(graph), unit.index))?;
        let (outputs, serial) = (run.outputs.iter().map(|it| Output::Shared(it.detach())).collect(), run.leaves.serial);
        let leaves = Arc::downgrade(&run.leaves);
        let (forward, step) = (Arc::new(Mutex::new(Some(Arc::new(forward)))), graph.replica.lock().steps());
        graph.live_calls.begin((unit.index, serial, step), Arc::downgrade(&forward) as _);
        let kept = Arc::new(Mutex::new(Some(run)));
        if self.0.recomputes {
            *unit.shared.latest.lock() = Arc::downgrade(&kept);
        }
        let call = Call { unit: self.0.clone(), forward, inputs, generator, serial, leaves, kept, anchor };
        let operands: Vec<_> = call.inputs.iter().chain([&call.anchor.0]).cloned().collect();
        function(&operands, outputs, move |gradients| call.backward(&gradients))
    }

    /// The stage that it is in.
    pub fn stage(&self) -> usize {
        self.0.stage
    }

    /// Runs a module that behaves differently in training and in evaluation.
    #[track_caller]
    pub fn forward_t(&self, input: &Tensor, train: bool) -> Result<Tensor>
    where
        M: ModuleT,
    {
        self.call(input, move |module, input| module.forward_t(input, train))
    }
}

impl<M: Module + Send + Sync + 'static> Module for Unit<M> {
    #[track_caller]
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
        f.debug_tuple("Unit").field(&self.0.definition.prefix).finish()
    }
}
