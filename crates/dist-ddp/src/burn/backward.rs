//! A backward pass through units.
//!
//! Burn has no hook in its backward pass that works on every backend. So a unit's call leaves Burn's graph in pieces,
//! and goes onto a tape. The pass runs through those pieces from the last to the first, and computes each unit again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::module::Module;
use burn::tensor::{DType, Device, Distribution, Gradients, Tensor};

use super::graph::Graph;
use super::memory::{buffer_of, framework};
use super::tensors::AnyTensor;
use super::walk;
use crate::random::derive;
use crate::{DdpError, Result};

/// Calls that no backward pass reaches keep their inputs until the step ends.
const MOST_CALLS: usize = 65_536;
/// How far a second run's results may be from the first's, as a share of the largest. GPUs add in any order.
const TOLERANCE: f64 = 0.02;

type Floats = Vec<Box<dyn AnyTensor>>;
/// Flat gradients, by parameter index.
type Sums = BTreeMap<usize, Tensor<1>>;
/// Tensors, each with its parameter's index.
pub(super) type Weights = Vec<(usize, Box<dyn AnyTensor>)>;

/// A unit's forward pass, with a graph.
pub(super) struct Run {
    pub(super) weights: Weights,
    pub(super) inputs: Floats,
    pub(super) outputs: Floats,
}

pub(super) struct Call {
    pub(super) graph: Arc<Graph>,
    pub(super) unit: usize,
    pub(super) seed: u64,
    pub(super) inputs: Floats,
    /// Each with its [anchor](AnyTensor::anchored).
    pub(super) outputs: Vec<[Box<dyn AnyTensor>; 2]>,
    /// Runs it again, and starts to gather the given unit.
    pub(super) repeat: Box<dyn Fn(Option<usize>) -> Result<Run>>,
}

thread_local! {
    static TAPE: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
}

impl Call {
    pub(super) fn record(self) -> Result<()> {
        if self.graph.pending_calls.fetch_add(1, Ordering::Relaxed) >= MOST_CALLS {
            return Err(self.refuse("has run 65,536 times with no backward pass: evaluate with the module's valid()"));
        }
        TAPE.with_borrow_mut(|tape| tape.push(self));
        Ok(())
    }

    fn refuse(&self, reason: &str) -> DdpError {
        DdpError::invalid(format!("unit `{}` {reason}", self.graph.units[self.unit]))
    }

    /// Its parameters whose gradients leave as soon as it has them.
    fn sharded(&self) -> impl Iterator<Item = usize> {
        let members = self.graph.members[self.unit].iter().copied();
        members.filter(|&index| self.graph.is_trained(index) && !self.graph.specs[index].resident)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.graph.pending_calls.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Drops a model's calls, which cannot be repeated once its weights have changed.
pub(super) fn forget_calls(graph: &Arc<Graph>) {
    let own = |tape: &RefCell<Vec<Call>>| {
        Vec::from_iter(tape.borrow_mut().extract_if(.., |it| Arc::ptr_eq(&it.graph, graph)))
    };
    // This uses up their pieces of the graph, so that a later pass fails where it would lose a gradient.
    for call in TAPE.try_with(own).unwrap_or_default() {
        call.outputs.iter().for_each(|[output, _]| drop(try_backward(&output.dot(output.flat()))));
    }
}

/// Draws a seed from Burn's own generator, which has no state that could be saved.
pub(super) fn draw_seed(device: &Device) -> Result<u64> {
    let numbers = Tensor::<1>::random([4], Distribution::Default, (&device.clone().inner(), DType::F32));
    let bytes = numbers.try_into_data().map_err(framework)?;
    let [first, second]: [u64; 2] = bytemuck::pod_read_unaligned(bytes.as_bytes());
    Ok(derive(first, second))
}

/// Adds the gradients of `loss` to the step in progress.
pub(super) fn backward<M: Module>(graph: &Arc<Graph>, module: &M, loss: &Tensor<1>, weight: usize) -> Result<()> {
    graph.check(module)?;
    if loss.dims() != [1] || !loss.is_tracked() {
        return Err(DdpError::invalid("the loss must be one number that the module has computed, and not its valid()"));
    }
    let value = loss.clone().try_into_scalar::<f64>().map_err(framework)?;
    let mut wholes = Weights::new();
    walk::visit(module, "", |field, param| {
        let index = graph.index_of(field)?;
        wholes.extend((graph.is_trained(index) && graph.specs[index].resident).then(|| (index, param.tensor())));
        Ok(())
    })?;
    let calls = TAPE.take();
    let own = Vec::from_iter(calls.iter().filter(|call| Arc::ptr_eq(&call.graph, graph)));
    if own.len() != graph.pending_calls.load(Ordering::Relaxed) {
        return Err(DdpError::invalid("a unit has run on another thread than its backward pass"));
    }
    let mut awaited = Vec::from_iter(graph.specs.iter().map(|spec| usize::from(spec.resident)));
    own.into_iter().flat_map(Call::sharded).for_each(|index| awaited[index] += 1);
    let scale = {
        let reducer = &mut graph.replica.lock().reducer;
        reducer.count(value, weight, false)?;
        reducer.begin_backward(awaited, false);
        // The weight comes in once the gradients are `f32`, where it cannot overflow them.
        reducer.loss_scale(weight)
    };
    let arrived = calls.iter().map(|call| vec![None; call.outputs.len()]).collect();
    Pass { graph, scale, wholes, sums: Sums::new(), calls, arrived }.run(loss)
}

struct Pass<'a> {
    graph: &'a Arc<Graph>,
    scale: f64,
    /// The trained weights that this rank keeps whole, and their gradients so far.
    wholes: Weights,
    sums: Sums,
    /// The calls that it has yet to reach, and the gradients of their outputs so far.
    calls: Vec<Call>,
    arrived: Vec<Vec<Option<Tensor<1>>>>,
}

impl Pass<'_> {
    fn run(mut self, loss: &Tensor<1>) -> Result<()> {
        let seed = (!self.calls.is_empty()).then(|| draw_seed(&self.graph.device)).transpose()?;
        self.through_graph(loss);
        let mut unreached = Vec::new();
        while let Some((call, gradients)) = self.calls.pop().zip(self.arrived.pop()) {
            let is_reached = gradients.iter().any(Option::is_some);
            let mut sums = if is_reached { self.through_unit(&call, gradients)? } else { Sums::new() };
            // The units of another model, as in a GAN, only pass the gradient on.
            if Arc::ptr_eq(&call.graph, self.graph) {
                self.deliver(call.sharded().map(|index| (index, sums.remove(&index))))?;
                sums.into_iter().for_each(|(index, gradient)| add(&mut self.sums, index, gradient));
            }
            unreached.extend((!is_reached).then_some(call));
        }
        TAPE.set(unreached.into_iter().rev().collect());
        seed.into_iter().for_each(|seed| self.graph.device.seed(seed));
        let mut sums = std::mem::take(&mut self.sums);
        let resident = (0..self.graph.specs.len()).filter(|&index| self.graph.specs[index].resident);
        self.deliver(resident.map(|index| (index, sums.remove(&index))))?;
        self.graph.replica.lock().reducer.end_backward()
    }

    /// Runs through the piece of Burn's graph that ends in `root`.
    fn through_graph(&mut self, root: &Tensor<1>) {
        let Some(mut gradients) = try_backward(root) else {
            return self.fail_step(DdpError::invalid(
                "Burn has run backward through a part of this loss before. Where units are sharded or recomputed, a \
                 tensor that a unit takes may be used nowhere else: move the other use, such as a skip connection, \
                 into the unit, or have the unit return the tensor too",
            ));
        };
        take_gradients(&self.wholes, &mut gradients, &mut self.sums);
        for (call, arrived) in self.calls.iter().zip(&mut self.arrived) {
            for ([_, anchor], sum) in call.outputs.iter().zip(arrived) {
                *sum = sum.take().into_iter().chain(anchor.take_gradient(&mut gradients)).reduce(|a, b| a + b);
            }
        }
    }

    /// Takes the gradients of a call's outputs on to its inputs, and gives those of its weights.
    fn through_unit(&mut self, call: &Call, gradients: Vec<Option<Tensor<1>>>) -> Result<Sums> {
        let next = self.calls.last().filter(|next| Arc::ptr_eq(&next.graph, &call.graph)).map(|next| next.unit);
        call.graph.device.seed(call.seed);
        let (run, mut sums) = ((call.repeat)(next)?, Sums::new());
        if !is_repeated(call, &run)? {
            self.fail_step(call.refuse(
                "gave other results when the backward pass ran it again: it must depend only on its inputs and \
                 weights, and no other thread may draw Burn's random numbers meanwhile",
            ));
            return Ok(sums);
        }
        let Some(root) = root(&run.outputs, gradients) else { return Ok(sums) };
        let mut gradients = root.backward();
        take_gradients(&run.weights, &mut gradients, &mut sums);
        let of_inputs = run.inputs.iter().map(|input| input.take_gradient(&mut gradients)).collect();
        drop(run);
        self::root(&call.inputs, of_inputs).iter().for_each(|root| self.through_graph(root));
        Ok(sums)
    }

    fn deliver(&self, gradients: impl Iterator<Item = (usize, Option<Tensor<1>>)>) -> Result<()> {
        let buffers = gradients.map(|(index, gradient)| Ok((index, gradient.map(buffer_of).transpose()?)));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        self.graph.replica.lock().reducer.deliver(buffers.into_iter(), self.scale)
    }

    /// Has all ranks refuse the step.
    fn fail_step(&self, error: DdpError) {
        self.graph.replica.lock().reducer.own().fault.get_or_insert(error);
    }
}

/// `None` if a pass has used up a part of the graph, which Burn tells only by a panic.
fn try_backward(root: &Tensor<1>) -> Option<Gradients> {
    match catch_unwind(AssertUnwindSafe(|| root.backward())) {
        Ok(gradients) => Some(gradients),
        Err(panic) if panic.downcast_ref::<String>().is_some_and(|text| text.contains("already been consumed")) => None,
        Err(panic) => resume_unwind(panic),
    }
}

/// A number from which `gradients` flow into `tensors`.
fn root(tensors: &Floats, gradients: Vec<Option<Tensor<1>>>) -> Option<Tensor<1>> {
    let pairs = tensors.iter().zip(gradients).filter(|(tensor, _)| tensor.is_tracked());
    pairs.filter_map(|(tensor, gradient)| Some(tensor.dot(gradient?))).reduce(|a, b| a + b)
}

fn take_gradients(weights: &Weights, gradients: &mut Gradients, sums: &mut Sums) {
    for (index, weight) in weights {
        weight.take_gradient(gradients).into_iter().for_each(|gradient| add(sums, *index, gradient));
    }
}

fn add(sums: &mut Sums, index: usize, gradient: Tensor<1>) {
    let sum = sums.remove(&index).into_iter().fold(gradient, |gradient, sum| sum + gradient);
    sums.insert(index, sum);
}

fn is_repeated(call: &Call, run: &Run) -> Result<bool> {
    let largest = |values: Tensor<1>| values.abs().max().try_into_scalar::<f64>().map_err(framework);
    if !call.outputs.iter().map(|[first, _]| first.shape()).eq(run.outputs.iter().map(|second| second.shape())) {
        return Ok(false);
    }
    for ([first, _], second) in call.outputs.iter().zip(&run.outputs).filter(|(_, it)| !it.shape().contains(&0)) {
        if largest(first.flat() - second.flat())? > TOLERANCE * largest(first.flat())? {
            return Ok(false);
        }
    }
    Ok(true)
}
