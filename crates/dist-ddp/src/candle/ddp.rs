//! The handle that a training loop holds.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

use candle_core::{Device, Tensor, TensorId, Var};
use candle_nn::{Optimizer, VarMap};
use dist_collectives::Communicator;
use parking_lot::MutexGuard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Resumable;
use super::device::{Link, TensorBuffer};
use super::graph::Graph;
use super::memory::buffer_of;
use super::variables::Variables;
use crate::agree::if_all_succeed;
use crate::replica::builders;
use crate::trainer::Model;
use crate::{Checkpoints, DdpError, Options, Parameter, Replica, Result, Step};

/// Trains a candle model on all ranks as if it were one, under any [`Strategy`](crate::Strategy).
///
/// [`step`](Self::step) takes the place of the optimizer's `backward_step`. It works with any optimizer that was
/// made from [`parameters`](Self::parameters); a sharding strategy needs one that treats each element by itself, as
/// SGD and AdamW do.
pub struct Ddp {
    graph: Arc<OnceLock<Graph>>,
    variables: Variables,
    /// The replica's, where it can be lent.
    comm: Communicator,
}

impl Ddp {
    /// Distributes the model whose variables are in `varmap`, with the default options. Collective.
    ///
    /// It checks that all ranks have the same names, shapes and types, and gives them rank 0's values.
    pub fn new(comm: &Communicator, varmap: &VarMap) -> Result<Self> {
        Self::with_options(comm, varmap, Options::default())
    }

    /// As [`new`](Self::new). Such a model has no units, so under any strategy each rank keeps all weights.
    pub fn with_options(comm: &Communicator, varmap: &VarMap, options: Options) -> Result<Self> {
        let vars = varmap.data().lock().unwrap_or_else(PoisonError::into_inner).clone();
        let builders = &builders(comm, &options)?;
        let (parameters, wholes) = if_all_succeed(builders, untie(vars.into_iter().collect()))?;
        let link = Link::open(builders, if_all_succeed(builders, device_of(&wholes))?, &options)?;
        Self::from_graph(Arc::default(), Graph::new(Replica::with_link(comm, &link, parameters, options)?, wholes, 0))
    }

    pub(super) fn from_graph(shared: Arc<OnceLock<Graph>>, mut graph: Graph) -> Result<Self> {
        let replica = graph.replica.get_mut();
        let (variables, comm) = (Variables::new(replica, &graph.wholes)?, replica.comm().clone());
        shared.get_or_init(|| graph);
        Ok(Self { graph: shared, variables, comm })
    }

    /// The ranks that train, for calls of your own. Under a [`Trainer`](super::Trainer) they change between steps.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// The variables for this rank's optimizer: the trainable parameters, or its flat shares of them.
    pub fn parameters(&self) -> Vec<Var> {
        self.parameters_where(|_, _| true)
    }

    /// Those of the [`parameters`](Self::parameters) whose name and whole shape pass a test.
    pub fn parameters_where(&self, mut test: impl FnMut(&str, &[usize]) -> bool) -> Vec<Var> {
        let specs = &self.graph().specs;
        let chosen =
            self.variables.trained.iter().filter(|(index, _)| test(&specs[**index].name, &specs[**index].shape));
        chosen.map(|(_, var)| var.clone()).collect()
    }

    /// Runs the backward pass of `loss`, averages the gradients over all ranks, and steps `optimizer`. Collective.
    ///
    /// `loss` is the mean over this rank's `weight` examples or tokens, and counts by that weight. So the step is the
    /// one that a single process would take on all ranks' batches together, however unevenly they are cut.
    pub fn step(&mut self, optimizer: &mut impl Optimizer, loss: &Tensor, weight: usize) -> Result<Step> {
        self.replica().check_no_trainer("step")?;
        self.accumulate_last(loss, weight)?;
        self.finish_step(optimizer)
    }

    /// Adds a micro-batch to the next [`step`](Self::step). Ranks may add different numbers of them.
    ///
    /// It does not communicate unless weights are sharded.
    pub fn accumulate(&mut self, loss: &Tensor, weight: usize) -> Result<()> {
        self.graph().backward(loss, weight, false)
    }

    /// Adds this rank's last micro-batch of a step. Its gradients travel while the backward pass is still running.
    pub fn accumulate_last(&mut self, loss: &Tensor, weight: usize) -> Result<()> {
        self.graph().backward(loss, weight, true)
    }

    /// A [`step`](Self::step) with only what has been accumulated, which may be nothing. Collective.
    pub fn finish_step(&mut self, optimizer: &mut impl Optimizer) -> Result<Step> {
        let learning_rate = optimizer.learning_rate();
        self.replica().finish_step(learning_rate, |_, updates| self.variables.apply(optimizer, updates))
    }

    /// Ends a loop in which ranks have different numbers of batches. Collective.
    ///
    /// A rank that has run out takes the others' steps, at their learning rate, until all have come here. It takes
    /// part in nothing else, so the loop must make no other collective call.
    pub fn join(&mut self, optimizer: &mut impl Optimizer) -> Result<()> {
        self.replica().join(|learning_rate, updates| {
            optimizer.set_learning_rate(learning_rate);
            self.variables.apply(optimizer, updates)
        })
    }

    /// Waits for all ranks, and meanwhile serves the weights of the units that they still run. Collective.
    ///
    /// Call it after forward passes that not all ranks make alike, before any other collective.
    pub fn barrier(&mut self) -> Result<()> {
        self.replica().barrier()
    }

    /// Ends an evaluation: a [`barrier`](Self::barrier), then the [`weighted_mean`](crate::weighted_mean). Collective.
    pub fn weighted_mean(&mut self, value: f64, weight: usize) -> Result<f64> {
        self.barrier()?;
        crate::weighted_mean(self.replica().host(), value, weight)
    }

    /// Fails, naming a parameter and a rank, if the ranks' copies of the model are not the same. Collective.
    ///
    /// It reads each weight once, and sends four bytes a parameter.
    pub fn check_replicas(&mut self) -> Result<()> {
        self.replica().check_replicas()
    }

    /// A copy of the whole model on every rank, however it is sharded. Collective.
    pub fn weights(&mut self) -> Result<HashMap<String, Tensor>> {
        self.barrier()?;
        let graph = self.graph();
        let copy = |whole: &Option<Tensor>| whole.as_ref().map(|whole| whole.detach().copy()).transpose();
        let mut tensors = graph.wholes.iter().map(copy).collect::<candle_core::Result<Vec<_>>>()?;
        for unit in (0..graph.units.len()).filter(|&unit| graph.is_sharded(unit)) {
            for (index, buffer) in self.replica().gather(unit, None)? {
                tensors[index] = Some(buffer.parts().0.detach());
            }
        }
        self.replica().synchronize()?;
        let named = graph.specs.iter().zip(&tensors).filter_map(|(spec, tensor)| Some((spec, tensor.as_ref()?)));
        Ok(named.flat_map(|(spec, tensor)| spec.names().map(|name| (name.to_owned(), tensor.clone()))).collect())
    }

    /// Saves the weights, the optimizer, the step count and rank 0's `state`, such as its sampler. Collective.
    pub fn save<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &impl Resumable, state: &S) -> Result<()>
    where
        S: Serialize + DeserializeOwned + PartialEq,
    {
        self.replica().save(checkpoints, &self.variables.states(optimizer)?, state)
    }

    /// Loads the newest checkpoint, if there is one, and gives the state that was saved with it. Collective.
    ///
    /// It may come from any number of ranks and any strategy. If it is damaged or does not fit, nothing changes.
    pub fn load<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &mut impl Resumable) -> Result<Option<S>>
    where
        S: DeserializeOwned,
    {
        let mut states = self.variables.states(optimizer)?;
        let state = self.replica().load(checkpoints, &mut states)?;
        states.iter().for_each(|loaded| optimizer.set_steps(&self.variables.trained[&loaded.index], loaded.steps));
        Ok(state)
    }

    /// The steps since the start of training, skipped ones and those before a loaded checkpoint too.
    pub fn steps(&self) -> u64 {
        self.replica().steps()
    }

    /// How long this rank's thread has communicated or waited for other ranks. What overlap hid is not counted.
    pub fn communication_time(&self) -> Duration {
        self.replica().communication_time()
    }

    fn graph(&self) -> &Graph {
        self.graph.get().expect("it is set before a Ddp is made")
    }

    fn replica(&self) -> MutexGuard<'_, Replica<TensorBuffer>> {
        self.graph().replica.lock()
    }

    /// Lends the core the replica and the optimizer together.
    pub(super) fn with_model<R>(
        &mut self,
        optimizer: &mut (impl Optimizer + Resumable),
        work: impl FnOnce(&mut Model<TensorBuffer>) -> R,
    ) -> R {
        let replica = &mut *self.graph.get().expect("it is set before a Ddp is made").replica.lock();
        let outcome = work(&mut Model { replica, optimizer: &mut (&mut self.variables, optimizer) });
        self.comm = replica.comm().clone();
        outcome
    }
}

/// The one device that all tensors are on.
fn device_of(tensors: &[Option<Tensor>]) -> Result<&Device> {
    let mut devices = tensors.iter().flatten().map(Tensor::device);
    let first = devices.next().unwrap_or(&Device::Cpu);
    match devices.find(|device| !device.same_device(first)) {
        Some(other) => Err(DdpError::invalid(format!("the model is on two devices: {first:?} and {other:?}"))),
        None => Ok(first),
    }
}

type Untied = (Vec<Parameter<TensorBuffer>>, Vec<Option<Tensor>>);

/// One parameter for each variable, under the first of its names.
fn untie(vars: BTreeMap<String, Var>) -> Result<Untied> {
    let (mut parameters, mut wholes) = (Vec::<Parameter<_>>::new(), Vec::new());
    let mut seen = HashMap::<TensorId, usize>::new();
    for (name, var) in vars {
        match *seen.entry(var.id()).or_insert(parameters.len()) {
            first if first < parameters.len() => parameters[first].spec.aliases.push(name),
            _ => {
                let values = buffer_of(&var).map_err(|error| DdpError::invalid(format!("`{name}`: {error}")))?;
                parameters.push(Parameter::new(name, var.dims(), values));
                wholes.push(Some(var.into_inner()));
            }
        }
    }
    Ok((parameters, wholes))
}

impl std::fmt::Debug for Ddp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ddp").field("comm", &self.comm).finish_non_exhaustive()
    }
}
