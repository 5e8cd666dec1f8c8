//! One forward pass of a unit, with a graph of its own.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use dist_engine::CallSite;
use dist_nn::autograd::Output;
use parking_lot::Mutex;

use crate::DdpError;
use crate::candle::backward::{Leaf, Leaves};
use crate::candle::device::fresh_variable;
use crate::candle::graph::Graph;
use crate::model::Role;

pub(super) type Forward<'a, M> = dyn Fn(&M, &[Tensor]) -> Result<Vec<Tensor>> + 'a;
type Constructor<M> = dyn Fn(VarBuilder) -> Result<M> + Send + Sync;

/// Where a call keeps its run until the backward pass.
pub(super) type Kept = Mutex<Option<Run>>;

/// What the units of a model have in common.
#[derive(Default)]
pub(in crate::candle) struct Shared {
    /// Set once the whole model is built.
    pub(in crate::candle) graph: OnceLock<Arc<Graph>>,
    /// The latest run, which the backward pass need not compute again if no other has followed it.
    pub(super) latest: Mutex<Weak<Kept>>,
}

/// How to run a unit.
pub(in crate::candle) struct Definition<M> {
    pub(in crate::candle) index: usize,
    pub(in crate::candle) prefix: String,
    pub(in crate::candle) dtype: DType,
    pub(in crate::candle) device: Device,
    pub(in crate::candle) constructor: Box<Constructor<M>>,
    /// `None` where it is made from gathered weights for each pass.
    pub(in crate::candle) module: Option<M>,
    pub(in crate::candle) shared: Arc<Shared>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    First,
    Repeat,
    /// For a check. Each float weight is a leaf on a copy, even a frozen one, and is in the graph as it is.
    Probe,
}

#[derive(Clone)]
pub(super) struct Run {
    pub(super) leaves: Arc<Leaves>,
    pub(super) inputs: Vec<Tensor>,
    /// Each with its parameter's index. Only a probe holds on to those that were gathered.
    pub(super) weights: Vec<(usize, Tensor)>,
    pub(super) outputs: Vec<Tensor>,
    /// Whether the forward pass has made collective calls, so that it cannot run on this rank alone.
    pub(super) communicates: bool,
}

impl<M> Definition<M> {
    pub(super) fn graph(&self) -> Result<&Arc<Graph>> {
        Ok(self.shared.graph.get().ok_or_else(|| self.refuse("cannot run before Ddp::build has returned"))?)
    }

    pub(super) fn refuse(&self, reason: &str) -> DdpError {
        DdpError::invalid(format!("unit `{}` {reason}", self.prefix))
    }

    /// Gathers the weights, starts to gather those of the unit `next`, and runs `forward`.
    pub(super) fn run(
        &self,
        kind: Kind,
        inputs: &Arc<[Tensor]>,
        forward: &Forward<M>,
        next: Option<usize>,
    ) -> Result<Run> {
        let graph = self.graph()?;
        let leaves = Leaves::new(graph, (self.index, &self.prefix, &self.device), inputs, kind != Kind::First)?;
        let is_leaf = |index: usize| match kind {
            Kind::Probe => graph.specs[index].role != Role::Buffer,
            _ => graph.is_trained(index) && !graph.specs[index].resident,
        };
        let mut weights = Vec::new();
        for (index, values) in leaves.gather(next)? {
            let leaf = || leaves.leaf(Leaf::Parameter(index), Output::Owned(values.clone()));
            weights.push((index, if is_leaf(index) { leaf()? } else { values.detach() }));
        }
        for &index in &graph.units[self.index].0 {
            let Some(whole) = &graph.wholes[index] else { continue };
            let weight = match graph.specs[index].role {
                _ if is_leaf(index) => leaves.leaf(Leaf::Parameter(index), Output::Shared(whole.clone()))?,
                // A second run must not update running statistics a second time.
                Role::Buffer if kind != Kind::First => fresh_variable(whole)?,
                Role::Frozen => whole.detach(),
                _ => whole.clone(),
            };
            weights.push((index, weight));
        }
        let mut inputs: Vec<_> = inputs.iter().map(Tensor::detach).collect();
        for &place in &leaves.tracked {
            inputs[place] = leaves.leaf(Leaf::Input(place), Output::Shared(inputs[place].clone()))?;
        }

        let (_own_calls, calls) = (CallSite::clear(), dist_collectives::calls_of_this_thread());
        let compute = || match self.module.as_ref().filter(|_| kind == Kind::First) {
            Some(module) => forward(module, &inputs),
            None => forward(&self.construct(&weights)?, &inputs),
        };
        let outputs = if kind == Kind::Probe {
            compute()?
        } else {
            let managed = weights.iter().filter(|(index, _)| graph.specs[*index].role != Role::Buffer);
            leaves.hold(&weights);
            let outputs =
                dist_nn::with_manager(leaves.clone(), managed.map(|(at, it)| (it.id(), *at)).collect(), compute);
            // A repeat's backward pass follows at once.
            if kind == Kind::First {
                leaves.hold(&[]);
            }
            weights.retain(|(index, _)| graph.specs[*index].resident);
            outputs?
        };
        Ok(Run { communicates: dist_collectives::calls_of_this_thread() != calls, leaves, inputs, weights, outputs })
    }

    pub(super) fn construct(&self, weights: &[(usize, Tensor)]) -> Result<M> {
        let specs = &self.graph()?.specs;
        let named =
            weights.iter().flat_map(|(index, it)| specs[*index].names().map(|name| (name.to_owned(), it.clone())));
        let root = VarBuilder::from_tensors(named.collect::<HashMap<_, _>>(), self.dtype, &self.device);
        (self.constructor)(at_prefix(root, &self.prefix))
    }
}

pub(in crate::candle) fn at_prefix<'a>(root: VarBuilder<'a>, prefix: &str) -> VarBuilder<'a> {
    if prefix.is_empty() { root } else { root.pp(prefix) }
}

impl Run {
    /// Its weights and inputs that may get a gradient.
    pub(super) fn tracked(&self) -> impl Iterator<Item = (Leaf, &Tensor)> {
        let weights = self.weights.iter().map(|(index, weight)| (Leaf::Parameter(*index), weight));
        let inputs = self.inputs.iter().enumerate().map(|(place, input)| (Leaf::Input(place), input));
        weights.chain(inputs).filter(|(_, tensor)| tensor.track_op())
    }

    /// Whether the gradient of a leaf matters.
    pub(super) fn trains(&self, leaf: Leaf) -> bool {
        !matches!(leaf, Leaf::Parameter(index) if !self.leaves.graph.is_trained(index))
    }
}
