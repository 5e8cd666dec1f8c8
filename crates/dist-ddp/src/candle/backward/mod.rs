//! Backward passes, and the way of their gradients to the core.
//!
//! A pass starts from a gradient of 1 at the rank's own mean loss, whatever that weighs, and its results are weighed
//! once they are `f32`. So nothing is smaller than in one process, and vanishes. What is larger may overflow `f16`: then
//! the pass runs again from a smaller gradient, for only the results that did.

mod fused_norm;
mod leaves;
mod nonsmooth;
mod pass;
mod seed;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};

use candle_core::{DType, Tensor};
pub(super) use fused_norm::find_fused_norm;
pub(super) use leaves::{Anchor, Leaf, Leaves, Meaning};
pub(super) use pass::Pass;
pub(super) use seed::{backward_from, seeded};

use super::graph::Graph;
use crate::{DdpError, Result};

/// Which of a step's micro-batches a pass is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Batch {
    Further,
    Last,
    /// One that a pass through a later stage has counted.
    Counted,
}

/// Adds the gradients of `loss` to the step in progress.
pub(super) fn backward(graph: &Arc<Graph>, loss: &Tensor, weight: usize, batch: Batch) -> Result<()> {
    dist_nn::autograd::with_grad(|| run_passes(graph, loss, weight, batch))
}

fn run_passes(graph: &Arc<Graph>, loss: &Tensor, weight: usize, batch: Batch) -> Result<()> {
    if loss.elem_count() != 1 {
        return Err(DdpError::invalid(format!("the loss must be one number, not of shape {:?}", loss.dims())));
    }
    let value: f64 = loss.detach().to_dtype(DType::F64)?.sum_all()?.to_scalar()?;
    let survey = Survey::new(graph, loss)?;
    let scale = {
        let reducer = &mut graph.replica.lock().reducer;
        if !reducer.count(value, if batch == Batch::Counted { 0 } else { weight }, batch == Batch::Last)? {
            return Ok(());
        }
        reducer.loss_scale(weight)
    };

    let pass = Pass::begin(graph, scale, value.is_finite(), survey.escaped.values().map(|run| run.serial).collect());
    survey.report_strangers(&pass);
    let nodes = loss.sorted_nodes();
    pass.note(&nodes, false)?;
    if pass.looks_for_fused_norms {
        let trained = |node: &Tensor| match Meaning::of(node) {
            Some(Meaning::Call(of, unit)) if of.ptr_eq(&Arc::downgrade(graph)) => graph.trained_in(unit).next(),
            _ => graph.index_of.get(&node.id()).copied().filter(|&index| graph.is_trained(index)),
        };
        let name = |node: &Tensor| trained(node).map(|index| format!("`{}`", graph.specs[index].name));
        let cut = find_fused_norm(&nodes, &name, &Tensor::is_variable, &|leaf, gradients| gradients.remove(leaf))?;
        cut.into_iter().for_each(|what| pass.fail_step(DdpError::CutGradient { what }));
    }
    // A bucket that has left for good could not be corrected.
    let is_final = batch == Batch::Last && !graph.has_f16.load(Ordering::Relaxed);
    while let Some(seed) = pass.next_attempt(&survey.calls, is_final)? {
        graph.replica.lock().reducer.begin_backward(survey.awaited(graph), is_final);
        let seed = loss.ones_like()?.affine(seed, 0.0)?;
        let root = seed::root(survey.escaped.values(), loss, &seed)?;
        let mut gradients = dist_nn::with_frozen(graph.frozen.clone(), || root.backward())?;
        pass.deliver(survey.direct.iter().map(|(index, whole)| (*index, gradients.remove(whole))))?;
        graph.replica.lock().reducer.end_backward()?;
    }
    Ok(())
}

/// What a loss depends on. It tells beforehand which gradients will come, so that a bucket can leave with its last.
#[derive(Default)]
struct Survey {
    /// The trained variables that it uses outside any unit's own graph.
    direct: Vec<(usize, Tensor)>,
    /// The units that the pass will reach, in order.
    calls: Vec<usize>,
    /// The runs of units from which a tensor has come out through a closure, oldest first.
    escaped: BTreeMap<u64, Arc<Leaves>>,
    strangers: Vec<Tensor>,
}

impl Survey {
    fn new(graph: &Arc<Graph>, loss: &Tensor) -> Result<Self> {
        let mut escaped = BTreeMap::new();
        // The input of a run that something has escaped from may lead to more of them.
        loop {
            let mut survey = Self::default();
            let root = seed::root(escaped.values(), loss, loss)?;
            for node in root.sorted_nodes().into_iter().filter(|node| node.is_variable()) {
                survey.add(graph, node);
            }
            if survey.escaped.len() == escaped.len() {
                return Ok(survey);
            }
            escaped = survey.escaped;
        }
    }

    fn add(&mut self, graph: &Arc<Graph>, variable: &Tensor) {
        if let Some(&index) = graph.index_of.get(&variable.id()) {
            return self.direct.extend(graph.is_trained(index).then(|| (index, variable.clone())));
        }
        match Meaning::of(variable) {
            Some(Meaning::Call(of, unit)) => match of.upgrade() {
                Some(of) if Arc::ptr_eq(&of, graph) => self.calls.push(unit),
                Some(other) => self.add_other(&other, unit),
                None => {}
            },
            Some(Meaning::Run(run)) => {
                let Some(run) = run.upgrade() else { return };
                if !Arc::ptr_eq(&run.graph, graph) {
                    self.add_other(&run.graph, run.unit);
                }
                self.escaped.insert(run.serial, run);
            }
            Some(Meaning::Collective) => {}
            None => self.strangers.push(variable.clone()),
        }
    }

    fn add_other(&mut self, model: &Graph, unit: usize) {
        self.strangers.extend(model.trained_in(unit).filter_map(|index| model.wholes[index].clone()));
    }

    /// How many gradients of each parameter will come.
    fn awaited(&self, graph: &Arc<Graph>) -> Vec<usize> {
        let escaped = self.escaped.values().filter(|run| Arc::ptr_eq(&run.graph, graph)).map(|run| run.unit);
        let in_units = self.calls.iter().copied().chain(escaped).flat_map(|unit| graph.trained_in(unit));
        let mut awaited = vec![0; graph.specs.len()];
        in_units.chain(self.direct.iter().map(|(index, _)| *index)).for_each(|index| awaited[index] += 1);
        awaited
    }

    /// Another model may be in the loss, as in a GAN, as long as this one's optimizer does not hold it.
    fn report_strangers(&self, pass: &Pass) {
        let graph = &pass.graph;
        if let Some(run) = self.escaped.values().find(|run| run.is_repeat) {
            pass.fail_step(DdpError::invalid(format!(
                "the loss has a tensor that unit `{}` gave out when a backward pass ran it again: empty the cell that \
                 it goes through before each forward pass",
                run.prefix
            )));
        }
        if let Some(run) = self.escaped.values().find(|run| run.inputs().is_none()) {
            pass.fail_step(DdpError::invalid(format!(
                "the loss has a tensor from an earlier call of unit `{}`, whose results were dropped: return it from \
                 call_many, or empty the cell that it goes through before each forward pass",
                run.prefix
            )));
        }
        if self.strangers.is_empty() {
            return;
        }
        if let Some(index) = self.strangers.iter().find_map(|it| graph.shares.lock().get(&it.id()).copied()) {
            pass.fail_step(DdpError::invalid(format!(
                "the loss uses this rank's share of `{}` from Ddp::parameters: compute that term inside the unit, or \
                 use the optimizer's weight decay",
                graph.specs[index].name
            )));
        }
        let vars =
            graph.varmap.iter().map(|varmap| varmap.data().lock().unwrap_or_else(PoisonError::into_inner).clone());
        let names: HashMap<_, _> = vars.flatten().map(|(name, var)| (var.id(), name)).collect();
        let name = |it: &Tensor| {
            names.get(&it.id()).cloned().unwrap_or_else(|| format!("{} {:?}", it.dtype().as_str(), it.dims()))
        };
        graph.strangers.lock().extend(self.strangers.iter().map(|it| (it.id(), name(it))));
        graph.replica.lock().reducer.own().has_strangers = true;
    }
}
