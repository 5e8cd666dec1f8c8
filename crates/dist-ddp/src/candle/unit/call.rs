//! A unit's backward pass.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use candle_core::{Device, Result, Tensor};
use dist_nn::Generator;
use dist_nn::autograd::Gradient;

use super::run::{Kept, Kind, Run};
use super::{Inner, check};
use crate::candle::backward::{Anchor, Leaf, Leaves, Meaning, Pass, seeded};
use crate::candle::device::differ;
use crate::candle::live_calls::Closure;
use crate::{DdpError, Memory};

/// One call of a unit, in the caller's graph.
pub(super) struct Call<M, F> {
    pub(super) unit: Arc<Inner<M>>,
    pub(super) forward: Arc<Closure<F>>,
    pub(super) inputs: Arc<[Tensor]>,
    /// Dropout's, before the first run.
    pub(super) generator: Generator,
    /// Those of the first run.
    pub(super) serial: u64,
    pub(super) leaves: Weak<Leaves>,
    pub(super) kept: Arc<Kept>,
    pub(super) anchor: Anchor,
}

impl<M, F> Drop for Call<M, F> {
    fn drop(&mut self) {
        drop(self.kept.lock().take());
        // Only a tensor that has escaped can still hold them.
        if let Some(leaves) = self.leaves.upgrade() {
            leaves.graph.live_calls.keep(leaves.unit, self.serial, &self.inputs);
        }
    }
}

impl<M, F: Fn(&M, &[Tensor]) -> Result<Vec<Tensor>>> Call<M, F> {
    /// The gradient of each input, from those of the results.
    pub(super) fn backward(&self, of_outputs: &[Option<Gradient>]) -> Result<Vec<Option<Tensor>>> {
        let without_ddp =
            || DdpError::invalid("a model with units gets its gradients through Ddp::step or Ddp::accumulate");
        let unit = &self.unit.definition;
        let (pass, graph) = (Pass::current().ok_or_else(without_ddp)?, unit.graph()?);
        // In the pass of another model, as in a GAN, a unit only passes the gradient on.
        let is_trained = Arc::ptr_eq(&pass.graph, graph);
        let next = is_trained.then(|| pass.advance(unit.index)).flatten();
        // The activations make room for the gradients, unless another pass is likely to need them.
        let is_last = self.unit.recomputes || (is_trained && pass.is_final());
        let kept = if is_last { self.kept.lock().take() } else { self.kept.lock().clone() };
        // What has escaped must not be added up with the rest in one attempt of the pass, and apart in the next.
        let is_unfit = |run: &Run| self.unit.recomputes && (run.communicates || pass.escaped.contains(&self.serial));
        let run = match kept.filter(|run| !is_unfit(run)) {
            Some(run) => run.leaves.gather(next).map(|weights| run.leaves.hold(&weights)).map(|()| run)?,
            None => self.run_again(&pass, of_outputs, next, is_trained || self.unit.recomputes)?,
        };
        let gradients = self.differentiate(&pass, &run, of_outputs);
        run.leaves.hold(&[]);
        let mut gradients = gradients?;
        drop(run);
        if is_trained {
            pass.deliver(graph.trained_in(unit.index).map(|it| (it, gradients.remove(&Leaf::Parameter(it)))))?;
        }
        Ok((0..self.inputs.len()).map(|place| gradients.remove(&Leaf::Input(place))).collect())
    }

    fn forward(&self) -> Result<Arc<F>> {
        let reason = "ran two or more steps ago for this loss: detach what is carried from one step to the next";
        Ok(self.forward.lock().clone().ok_or_else(|| self.unit.definition.refuse(reason))?)
    }

    fn run_again(&self, pass: &Pass, first: &[Option<Gradient>], next: Option<usize>, compares: bool) -> Result<Run> {
        let (unit, forward) = (&self.unit.definition, self.forward()?);
        let run = self.generator.replay(|| unit.run(Kind::Repeat, &self.inputs, &*forward, next))?;
        let pairs = || run.outputs.iter().zip(first).filter_map(|(second, it)| Some((&it.as_ref()?.output, second)));
        if run.outputs.len() != first.len() || pairs().any(|(first, second)| first.shape() != second.shape()) {
            return Err(unit.refuse("gave another shape when the backward pass ran it again").into());
        }
        for (first, second) in pairs().filter(|_| compares) {
            let differs = match first.device() {
                Device::Cpu => second.contiguous()?.read(|second| first.read(|first| first != second))??,
                _ => differ(&second.detach(), first)?,
            };
            if differs {
                pass.fail_step(unit.refuse(
                    "gave another result when the backward pass ran it again: use the dropout of dist::nn, and draw \
                     other random numbers from a seed",
                ));
            }
        }
        Ok(run)
    }

    fn differentiate(&self, pass: &Pass, run: &Run, of_outputs: &[Option<Gradient>]) -> Result<HashMap<Leaf, Tensor>> {
        let seeds: Vec<_> = of_outputs.iter().map(|it| Some(it.as_ref()?.gradient.clone())).collect();
        let Some(root) = root(&run.outputs, &seeds)? else { return Ok(HashMap::new()) };
        let nodes = root.sorted_nodes();
        let own: HashSet<_> =
            run.weights.iter().map(|(_, weight)| weight.id()).chain([run.leaves.anchor.0.id()]).collect();
        let is_stranger = |node: &&Tensor| {
            node.is_variable() && !own.contains(&node.id()) && !matches!(Meaning::of(node), Some(Meaning::Collective))
        };
        if nodes.iter().any(is_stranger) {
            pass.fail_step(self.unit.definition.refuse(
                "uses a trainable tensor that is neither an input nor from its VarBuilder: pass it to call_many, get \
                 it from the VarBuilder, or detach it",
            ));
            return Ok(HashMap::new());
        }
        let is_nonsmooth = pass.note(&nodes, self.unit.is_unchecked.load(Ordering::Relaxed))?;
        let mut of_variables = root.backward()?;
        for (leaf, variable) in run.tracked().filter(|(leaf, it)| it.is_variable() && run.trains(*leaf)) {
            of_variables.remove(variable).map(|gradient| run.leaves.add(leaf, gradient)).transpose()?;
        }
        let gradients = run.leaves.take_gradients();
        if let Some(what) = self.find_cut(pass, (run, &nodes, is_nonsmooth), &seeds, &gradients)? {
            pass.fail_step(DdpError::CutGradient { what });
        }
        Ok(gradients)
    }

    fn find_cut(
        &self,
        pass: &Pass,
        (run, nodes, is_nonsmooth): (&Run, &[&Tensor], bool),
        seeds: &[Option<Tensor>],
        gradients: &HashMap<Leaf, Tensor>,
    ) -> Result<Option<String>> {
        let (unit, searches) = (&self.unit.definition, pass.looks_for_fused_norms);
        let measures = pass.factor() > 0.0 && self.unit.is_unchecked.swap(false, Ordering::Relaxed) && !is_nonsmooth;
        // Each further run would put one more tensor into a cell that the loss takes from.
        let may_run = !run.communicates && (self.unit.recomputes || !pass.escaped.contains(&self.serial));
        let probe = || self.generator.replay(|| unit.run(Kind::Probe, &self.inputs, &*self.forward()?, None));
        let probe = match (may_run && (searches || measures)).then(probe) {
            Some(Ok(probe)) => probe,
            // A module that is only ever made once may need more than its constructor gives it.
            Some(Err(error)) if unit.module.is_none() => return Err(error),
            _ => return Ok(if searches { check::by_its_graph(run, nodes)? } else { None }),
        };
        if let Some(root) = root(&probe.outputs, seeds)?.filter(|_| searches)
            && let Some(cut) = check::by_its_graph(&probe, &root.sorted_nodes())?
        {
            return Ok(Some(cut));
        }
        let forward = |weights: &[(usize, Tensor)]| {
            self.generator.replay(|| self.forward()?(&unit.construct(weights)?, &probe.inputs))
        };
        Ok(if measures { check::by_running_it(&probe, gradients, seeds, &forward)? } else { None })
    }
}

/// A number whose backward pass is that from the `outputs` that have a gradient, if any has.
fn root(outputs: &[Tensor], gradients: &[Option<Tensor>]) -> Result<Option<Tensor>> {
    let pairs: Vec<_> = outputs.iter().zip(gradients).filter_map(|(it, of)| Some((it.clone(), of.clone()?))).collect();
    (!pairs.is_empty()).then(|| seeded(&pairs)).transpose()
}
