//! The optimizers that a `Ddp` takes.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use burn::module::ParamGroup;
use burn::optim::{AdamWConfig, ModuleOptimizer, SgdConfig};
use dist_collectives::Communicator;
use serde::Serialize;
use serde_json::Value;

use super::graph::Graph;
use super::memory::{TensorBuffer, framework};
use crate::agree::Settings;
use crate::buffer::arithmetic::Float;
use crate::model::Model;
use crate::optim::{self, AdamWRule, Moments, Rule, SgdRule};
use crate::{Buffer, DdpError, OptimizerState, Result, Update};

/// A [`DistributedOptimizer`], or any of Burn's own where nothing is sharded.
pub trait Optimizer {
    #[doc(hidden)]
    fn kind(&mut self) -> Kind<'_>;
}

pub enum Kind<'a> {
    Burn(&'a mut ModuleOptimizer),
    Distributed(&'a mut DistributedOptimizer),
}

impl Optimizer for ModuleOptimizer {
    fn kind(&mut self) -> Kind<'_> {
        Kind::Burn(self)
    }
}

impl Optimizer for DistributedOptimizer {
    fn kind(&mut self) -> Kind<'_> {
        Kind::Distributed(self)
    }
}

/// Burn's AdamW or SGD with a state that can be sharded, saved and moved between ranks. [`Ddp`](super::Ddp) makes it.
///
/// It updates the weights in place, in host memory, and computes in `f32` for those in half precision.
pub struct DistributedOptimizer {
    graph: Weak<Graph>,
    /// At a learning rate of 1.
    rule: AnyRule,
    learning_rate: f64,
    /// This and the next go by parameter index.
    decays: Vec<bool>,
    states: BTreeMap<usize, (u64, Moments<TensorBuffer>)>,
}

impl DistributedOptimizer {
    pub(super) fn adam_w(graph: &Arc<Graph>, config: &AdamWConfig) -> Result<Self> {
        let fields = fields(config, &["amsgrad", "cautious_weight_decay", "grad_clipping"])?;
        let [beta1, beta2, eps, weight_decay] =
            ["beta_1", "beta_2", "epsilon", "weight_decay"].map(|name| number(&fields[name]));
        Self::new(graph, AnyRule::AdamW(AdamWRule { lr: 1.0, beta1, beta2, eps, weight_decay }))
    }

    pub(super) fn sgd(graph: &Arc<Graph>, config: &SgdConfig) -> Result<Self> {
        let fields = fields(config, &["gradient_clipping"])?;
        let [momentum, dampening] = ["momentum", "dampening"].map(|name| number(&fields["momentum"][name]));
        let (nesterov, weight_decay) =
            (fields["momentum"]["nesterov"] == true, number(&fields["weight_decay"]["penalty"]));
        Self::new(graph, AnyRule::Sgd(SgdRule { lr: 1.0, momentum, dampening, nesterov, weight_decay }))
    }

    fn new(graph: &Arc<Graph>, rule: AnyRule) -> Result<Self> {
        let (replica, decays) = (graph.replica.lock(), vec![true; graph.specs.len()]);
        let mut new = Self { graph: Arc::downgrade(graph), rule, learning_rate: 0.0, decays, states: BTreeMap::new() };
        optim::Optimizer::follow(&mut new, replica.comm(), &replica.model)?;
        Ok(new)
    }

    /// Leaves a group of parameters, such as biases and norms, out of the weight decay. It must match some.
    pub fn without_decay(mut self, group: &ParamGroup) -> Result<Self> {
        let graph = self.graph.upgrade().ok_or_else(another_ddp)?;
        let matches =
            |&index: &usize| graph.specs[index].names().any(|path| group.matches(&graph.ids[index], Some(path)));
        match (0..graph.specs.len()).filter(matches).map(|index| self.decays[index] = false).count() {
            0 => Err(DdpError::invalid("the group without weight decay matches no parameter")),
            _ => Ok(self),
        }
    }

    pub(super) fn check_made_by(&self, graph: &Arc<Graph>) -> Result<()> {
        if self.graph.ptr_eq(&Arc::downgrade(graph)) { Ok(()) } else { Err(another_ddp()) }
    }
}

impl optim::Optimizer<TensorBuffer> for DistributedOptimizer {
    fn learning_rate(&self) -> Option<f64> {
        Some(self.learning_rate)
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = learning_rate;
    }

    fn settings(&self, model: &Model<TensorBuffer>) -> Settings {
        let rule = self
            .rule
            .settings()
            .into_iter()
            .map(|(what, value)| (format!("the optimizer's `{what}`"), value.to_string()));
        let exempt = model.specs.iter().zip(&self.decays).filter(|(_, decays)| !**decays);
        rule.chain(exempt.map(|(spec, _)| (format!("the weight decay of `{}`", spec.name), "0".to_owned()))).collect()
    }

    fn apply(&mut self, updates: Vec<Update<TensorBuffer>>) -> Result<()> {
        let rule = self.rule.times(self.learning_rate);
        updates.into_iter().try_for_each(|Update { index, values, gradient }| {
            let (steps, moments) = self.states.get_mut(&index).ok_or_else(another_ddp)?;
            *steps += 1;
            moments.update(&rule, (*steps, self.decays[index]), &values, &gradient)
        })
    }

    fn states(&self) -> Result<Vec<OptimizerState<TensorBuffer>>> {
        let state = |(&index, (steps, moments)): (&usize, &(u64, Moments<TensorBuffer>))| {
            let buffers = moments.named().map(|(name, buffer)| (name, buffer.clone())).collect();
            OptimizerState { index, steps: *steps, buffers }
        };
        Ok(self.states.iter().map(state).collect())
    }

    fn set_steps(&mut self, index: usize, steps: u64) {
        self.states.entry(index).and_modify(|state| state.0 = steps);
    }

    fn follow(&mut self, _: &Communicator, model: &Model<TensorBuffer>) -> Result<()> {
        let fresh = |(index, values): (usize, &TensorBuffer)| {
            let moments =
                Moments::new(&self.rule, values.element_type(), |of| TensorBuffer::zeroed(of, &[values.len()]));
            Ok((index, (0, moments?)))
        };
        self.states = model.all_trained().map(fresh).collect::<Result<_>>()?;
        Ok(())
    }
}

/// Burn's settings are private, but can be serialised.
fn fields(config: &impl Serialize, refused: &[&str]) -> Result<Value> {
    let fields = serde_json::to_value(config).map_err(framework)?;
    match refused.iter().find(|name| !matches!(fields[name], Value::Null | Value::Bool(false))) {
        Some(name) if name.ends_with("clipping") => {
            Err(DdpError::invalid(format!("`{name}` needs whole parameters: clip with Options::max_grad_norm")))
        }
        Some(name) => Err(DdpError::invalid(format!("`{name}` needs Burn's own optimizer, and Strategy::NoShard"))),
        None => Ok(fields),
    }
}

/// A setting that is off is 0.
fn number(field: &Value) -> f64 {
    field.as_f64().unwrap_or(0.0)
}

fn another_ddp() -> DdpError {
    DdpError::invalid("the optimizer was made by another Ddp")
}

#[derive(Clone, Copy, Debug)]
enum AnyRule {
    AdamW(AdamWRule),
    Sgd(SgdRule),
}

impl Rule for AnyRule {
    fn moments(&self) -> &'static [&'static str] {
        match self {
            Self::AdamW(rule) => rule.moments(),
            Self::Sgd(rule) => rule.moments(),
        }
    }

    fn settings(&self) -> Vec<(&'static str, f64)> {
        match self {
            Self::AdamW(rule) => rule.settings(),
            Self::Sgd(rule) => rule.settings(),
        }
    }

    fn times(&self, factor: f64) -> Self {
        match self {
            Self::AdamW(rule) => Self::AdamW(rule.times(factor)),
            Self::Sgd(rule) => Self::Sgd(rule.times(factor)),
        }
    }

    fn update<F: Float>(&self, step: u64, decays: bool, weights: &mut [F], gradient: &[F], moments: Vec<&mut [F]>) {
        match self {
            Self::AdamW(rule) => rule.update(step, decays, weights, gradient, moments),
            Self::Sgd(rule) => rule.update(step, decays, weights, gradient, moments),
        }
    }
}

impl std::fmt::Debug for DistributedOptimizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DistributedOptimizer").field("rule", &self.rule).finish_non_exhaustive()
    }
}
