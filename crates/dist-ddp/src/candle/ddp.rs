//! The handle that a training loop holds.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use candle_core::{Device, Tensor, TensorId, Var};
use candle_nn::{Optimizer, VarMap};
use dist_collectives::Communicator;
use dist_core::log::warn;
use dist_engine::CallSite;
use dist_nn::Generator;
use parking_lot::MutexGuard;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backward::{Batch, backward};
use super::device::{DeviceComm, DeviceSeed, TensorBuffer, buffer_of, element_type};
use super::graph::Graph;
use super::optim::Resumable;
use super::variables::{Replaced, Variables};
use crate::agree::if_all_succeed;
use crate::error::BoxedError;
use crate::gradient_check::Verdict;
use crate::layout::Position;
use crate::model::Spec;
use crate::reduce::Purpose;
use crate::replica::{HasReplica, builders, check_gradients};
use crate::trainer::Parts;
use crate::{Checkpoints, DdpError, OptimizerState, Options, Parameter, Replica, Result, Step, seed_for};

/// Trains a candle model on all ranks as if it were one, under any [`Strategy`](crate::Strategy).
///
/// [`step`](Self::step) takes the place of the optimizer's `backward_step`. It works with any optimizer that was
/// made from [`parameters`](Self::parameters); a sharding strategy needs one that treats each element by itself, as
/// SGD and AdamW do.
pub struct Ddp {
    pub(super) graph: Arc<Graph>,
    variables: Variables,
    /// The replica's, where it can be lent.
    comm: Communicator,
    /// Of the parameters' names.
    digest: u64,
    device_seed: DeviceSeed,
}

impl Ddp {
    /// Distributes the model whose variables are in `varmap`, with the default options. Collective.
    ///
    /// It checks that all ranks have the same names, shapes and types, and gives them rank 0's values.
    #[track_caller]
    pub fn new(comm: &Communicator, varmap: &VarMap) -> Result<Self> {
        let _call = CallSite::enter("Ddp::new");
        Self::with_options(comm, varmap, Options::default())
    }

    /// As [`new`](Self::new). Such a model has no units, so under any strategy each rank keeps all weights.
    #[track_caller]
    pub fn with_options(comm: &Communicator, varmap: &VarMap, options: Options) -> Result<Self> {
        let _call = CallSite::enter("Ddp::with_options");
        let vars: BTreeMap<_, _> =
            varmap.data().lock().unwrap_or_else(PoisonError::into_inner).clone().into_iter().collect();
        let described = |(name, var): (String, Var)| {
            let of = element_type(var.dtype()).map_err(|error| DdpError::invalid(format!("`{name}`: {error}")))?;
            Ok((Spec::new(name, var.dims(), of), Some(var.into_inner())))
        };
        let (builders, tensors) =
            (&builders(comm, &options)?, vars.into_iter().map(described).collect::<Result<Vec<_>>>());
        let (parameters, wholes) = if_all_succeed(builders, tensors.and_then(untie))?;
        let among = DeviceComm::open(builders, if_all_succeed(builders, device_of(&wholes))?, &options)?;
        let replica = Replica::build(comm, &among, parameters, (options, Position::default()), &|_| {
            unreachable!("all are whole")
        })?;
        Self::from_graph(
            Arc::new(Graph { varmap: Some(varmap.clone()), ..Graph::new(replica, wholes, Vec::new()) }),
            Arc::new([]),
        )
    }

    pub(super) fn from_graph(graph: Arc<Graph>, replaced: Arc<[Replaced]>) -> Result<Self> {
        let replica = graph.replica.lock();
        let (variables, comm) = (Variables::new(&graph, &replica.model, replaced)?, replica.comm().clone());
        drop(replica);
        let names = graph.specs.iter().map(|spec| spec.name.as_str()).collect::<String>();
        let digest = crc32fast::hash(names.as_bytes()).into();
        let ddp = Self { digest, device_seed: DeviceSeed::default(), graph, variables, comm };
        ddp.begin_dropout();
        Ok(ddp)
    }

    /// Turns this thread's dropout, and a GPU's random numbers, to those of this model, rank and step. Tensor ranks get
    /// the same.
    pub(super) fn begin_dropout(&self) {
        Generator::begin_stream(seed_for(
            self.digest,
            self.comm.rank() / self.graph.position.layout.tensor,
            self.steps(),
        ));
        let mut replica = self.replica();
        if let Err(error) = self.device_seed.turn(replica.groups.world.device(), Generator::current().key()) {
            replica.reducer.own().fault.get_or_insert(error.into());
        }
    }

    /// The ranks that train, for calls of your own. Under a [`Trainer`](super::Trainer) they change between steps.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Which copy of the model this rank works on, and how many there are. The ranks of one copy need the same examples.
    ///
    /// Without tensor or pipeline parallelism, these are its rank and the world size.
    pub fn data_rank(&self) -> (usize, usize) {
        let parts = self.graph.position.layout.parts();
        (self.comm.rank() / parts, self.comm.world_size().div_ceil(parts))
    }

    /// The variables for this rank's optimizer: the model's own, or its flat shares of those that no rank keeps whole.
    pub fn parameters(&self) -> Vec<Var> {
        self.parameters_where(|_, _| true)
    }

    /// Those of the [`parameters`](Self::parameters) whose name and whole shape pass a test. A tied one passes if any
    /// of its names does.
    pub fn parameters_where(&self, mut test: impl FnMut(&str, &[usize]) -> bool) -> Vec<Var> {
        let mut passes = |spec: &Spec| spec.names().any(|name| test(name, &spec.whole_shape));
        self.variables
            .all()
            .filter(|(index, _)| passes(&self.graph.specs[*index]))
            .map(|(_, var)| var.clone())
            .collect()
    }

    /// Fails, naming a parameter, if the gradient of `loss` is not its slope: if some layer cuts a part of it off.
    ///
    /// It computes `loss` about eight times, at weights that it then puts back, so that should use the same few examples
    /// each time, and no dropout but that of `dist::nn`. Where it cannot tell, as in half precision, it warns. Collective.
    #[track_caller]
    pub fn check_gradients<E: Into<BoxedError>>(&mut self, mut loss: impl FnMut() -> Result<Tensor, E>) -> Result<()> {
        let _call = CallSite::enter("Ddp::check_gradients");
        // A trainer's own check is running the work that has this call.
        if self.replica().reducer.purpose != Purpose::Training {
            return Ok(());
        }
        let generator = Generator::current();
        let verdict = check_gradients(self, None, &mut |ddp| {
            let loss = (CallSite::clear(), generator.replay(&mut loss)).1;
            ddp.accumulate(&loss.map_err(|error| DdpError::unboxed(error.into()))?, 1)?;
            Ok(!ddp.graph.is_nonsmooth.load(Ordering::Relaxed))
        })?;
        if verdict != Verdict::Sound && self.comm.rank() == 0 {
            warn("check_gradients cannot tell: it needs a loss that is the same twice, in f32 and without pooling");
        }
        Ok(())
    }

    /// Runs the backward pass of `loss`, averages the gradients over all ranks, and steps `optimizer`. Collective.
    ///
    /// `loss` is the mean over this rank's `weight` examples or tokens, and counts by that weight. So the step is the
    /// one that a single process would take on all ranks' batches together, however unevenly they are cut.
    #[track_caller]
    pub fn step(&mut self, optimizer: &mut impl Optimizer, loss: &Tensor, weight: usize) -> Result<Step> {
        let _call = CallSite::enter("Ddp::step");
        self.replica().check_no_trainer("step")?;
        self.accumulate_last(loss, weight)?;
        self.finish_step(optimizer)
    }

    /// Adds a micro-batch to the next [`step`](Self::step). Ranks may add different numbers of them.
    ///
    /// It does not communicate unless weights are sharded.
    #[track_caller]
    pub fn accumulate(&mut self, loss: &Tensor, weight: usize) -> Result<()> {
        let _call = CallSite::enter("Ddp::accumulate");
        backward(&self.graph, loss, weight, Batch::Further)
    }

    /// Adds this rank's last micro-batch of a step. Its gradients travel while the backward pass is still running.
    #[track_caller]
    pub fn accumulate_last(&mut self, loss: &Tensor, weight: usize) -> Result<()> {
        let _call = CallSite::enter("Ddp::accumulate_last");
        backward(&self.graph, loss, weight, Batch::Last)
    }

    /// A [`step`](Self::step) with only what has been accumulated, which may be nothing. Collective.
    #[track_caller]
    pub fn finish_step(&mut self, optimizer: &mut impl Optimizer) -> Result<Step> {
        let _call = CallSite::enter("Ddp::finish_step");
        let learning_rate = optimizer.learning_rate();
        let step = self.replica().finish_step(learning_rate, |_, updates| self.variables.apply(optimizer, updates));
        self.graph.strangers.lock().clear();
        self.begin_dropout();
        step
    }

    /// Ends a loop in which ranks have different numbers of batches. Collective.
    ///
    /// A rank that has run out takes the others' steps, at their learning rate, until all have come here. It also takes
    /// part in their `should_stop`, `weighted_mean`, `save`, `barrier`, `weights` and `check_replicas`.
    #[track_caller]
    pub fn join(&mut self, optimizer: &mut impl Optimizer) -> Result<()> {
        let _call = CallSite::enter("Ddp::join");
        let optimize = |learning_rate, updates| {
            optimizer.set_learning_rate(learning_rate);
            self.variables.apply(optimizer, updates)
        };
        self.replica().join_with(optimize, || self.variables.known_states())?;
        self.begin_dropout();
        Ok(())
    }

    /// Waits for all ranks, and meanwhile serves the weights of the units that they still run. Collective.
    ///
    /// Call it after forward passes that not all ranks make alike, before a collective call on a `Communicator`.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<()> {
        let _call = CallSite::enter("Ddp::barrier");
        self.replica().barrier()
    }

    /// The [`weighted_mean`](crate::weighted_mean) over the ranks that train, as at the end of an evaluation. Collective.
    #[track_caller]
    pub fn weighted_mean(&mut self, value: f64, weight: usize) -> Result<f64> {
        let _call = CallSite::enter("Ddp::weighted_mean");
        self.replica().weighted_mean(value, weight)
    }

    /// Fails, naming a parameter and a rank, if the ranks' copies of the model are not the same. Collective.
    ///
    /// It reads each weight once, and sends four bytes a parameter.
    #[track_caller]
    pub fn check_replicas(&mut self) -> Result<()> {
        let _call = CallSite::enter("Ddp::check_replicas");
        self.replica().check_replicas()
    }

    /// Saves the weights, the optimizer, the step count and `state`, such as the sampler. Collective.
    #[track_caller]
    pub fn save<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &impl Resumable, state: &S) -> Result<()>
    where
        S: Serialize + DeserializeOwned + PartialEq,
    {
        let _call = CallSite::enter("Ddp::save");
        self.replica().check_no_trainer("save")?;
        self.replica().write(checkpoints, self.variables.states(optimizer), None, state)
    }

    /// Loads the newest checkpoint, if there is one, and gives the state to carry on with. Collective.
    ///
    /// `fresh` is the state of a new run. Where its [`Sampler`](crate::Sampler)s differ from those that the saved run
    /// began with, they win: only the position is kept, unless that would skip or repeat examples, which is an error.
    #[track_caller]
    pub fn resume<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &mut impl Resumable, fresh: S) -> Result<S>
    where
        S: Serialize + DeserializeOwned,
    {
        let _call = CallSite::enter("Ddp::resume");
        self.fill(optimizer, |replica, states| replica.resume(checkpoints, states, fresh))
    }

    /// Loads the newest checkpoint, if there is one, and gives its state just as it was saved. Collective.
    ///
    /// It may come from any number of ranks and any strategy. If it is damaged or does not fit, nothing changes.
    #[track_caller]
    pub fn load<S>(&mut self, checkpoints: &mut Checkpoints, optimizer: &mut impl Resumable) -> Result<Option<S>>
    where
        S: DeserializeOwned,
    {
        let _call = CallSite::enter("Ddp::load");
        self.fill(optimizer, |replica, states| replica.load(checkpoints, states))
    }

    fn fill<R>(
        &self,
        optimizer: &mut impl Resumable,
        read: impl FnOnce(&mut Replica<TensorBuffer>, &mut [OptimizerState<TensorBuffer>]) -> Result<R>,
    ) -> Result<R> {
        let mut states = self.variables.states(optimizer)?;
        let outcome = read(&mut self.replica(), &mut states)?;
        states.iter().for_each(|loaded| optimizer.set_steps(self.variables.get(loaded.index), loaded.steps));
        self.begin_dropout();
        Ok(outcome)
    }

    /// The steps since the start of training, skipped ones and those before a loaded checkpoint too.
    pub fn steps(&self) -> u64 {
        self.replica().steps()
    }

    /// How long this rank's thread has communicated or waited for other ranks. What overlap hid is not counted.
    pub fn communication_time(&self) -> Duration {
        self.replica().communication_time()
    }

    pub(super) fn replica(&self) -> MutexGuard<'_, Replica<TensorBuffer>> {
        self.graph.replica.lock()
    }

    /// Lends the core the replica and the optimizer together.
    pub(super) fn with_parts<R>(
        &mut self,
        optimizer: &mut (impl Optimizer + Resumable),
        work: impl FnOnce(&mut Parts<TensorBuffer>) -> R,
    ) -> R {
        let replica = &mut *self.graph.replica.lock();
        let outcome = work(&mut Parts { replica, optimizer: &mut (&mut self.variables, optimizer) });
        self.comm = replica.comm().clone();
        outcome
    }
}

impl Drop for Ddp {
    fn drop(&mut self) {
        self.graph.live_calls.clear();
    }
}

impl HasReplica<TensorBuffer> for Ddp {
    fn with_replica<R>(&mut self, work: impl FnOnce(&mut Replica<TensorBuffer>) -> R) -> R {
        work(&mut self.replica())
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

/// One parameter for each variable, under the first of its names. They come in the order of those.
pub(super) fn untie(tensors: impl IntoIterator<Item = (Spec, Option<Tensor>)>) -> Result<Untied> {
    let (mut parameters, mut wholes) = (Vec::<Parameter<_>>::new(), Vec::new());
    let mut seen = HashMap::<TensorId, usize>::new();
    for (spec, whole) in tensors {
        match whole.as_ref().map(|whole| *seen.entry(whole.id()).or_insert(parameters.len())) {
            Some(first) if first < parameters.len() => {
                let Spec { aliases, units, .. } = &mut parameters[first].spec;
                aliases.push(spec.name);
                units.extend(spec.units);
                units.sort_unstable();
                units.dedup();
            }
            _ => {
                let values = whole.as_ref().map(buffer_of).transpose();
                let values = values.map_err(|error| DdpError::invalid(format!("`{}`: {error}", spec.name)))?;
                parameters.push(Parameter { spec, values });
                wholes.push(whole);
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
