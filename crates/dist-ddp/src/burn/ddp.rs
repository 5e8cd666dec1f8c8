//! The handle that a training loop holds.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use burn::module::Module;
use burn::optim::{AdamWConfig, GradientsParams, SgdConfig};
use burn::tensor::Tensor;
use dist_collectives::Communicator;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backward::{backward, forget_calls};
use super::build::build;
use super::graph::Graph;
use super::memory::{TensorBuffer, into_tensor};
use super::optimizer::{DistributedOptimizer, Kind, Optimizer};
use super::walk;
use super::weights::{gather, give_back, lend, take};
use crate::agree::from_rank_zero;
use crate::announce::Call;
use crate::optim::Optimizer as _;
use crate::{Checkpoints, DdpError, OptimizerState, Options, Replica, Result, Step, Strategy, Update};

/// Trains a Burn module on all ranks as if it were one, under any [`Strategy`].
///
/// Float parameters are matched across ranks by their paths, such as `layers.0.weight`. Those that require no
/// gradient are frozen, and running states are buffers. Fields that hold one `Param` are tied.
pub struct Ddp {
    pub(super) graph: Arc<Graph>,
    /// The replica's, where it can be lent.
    pub(super) comm: Communicator,
}

impl Ddp {
    /// Checks that all ranks have the same module, and gives it rank 0's values. Collective.
    ///
    /// Only the weights inside a [`Unit`](super::Unit) can be sharded. Load a record and freeze layers before this.
    #[track_caller]
    pub fn new<M: Module>(comm: &Communicator, module: &mut M, options: Options) -> Result<Self> {
        let _call = CallSite::enter("Ddp::new");
        let graph = build(comm, module, options)?;
        let comm = graph.replica.lock().comm().clone();
        Ok(Self { graph, comm })
    }

    /// Burn's AdamW, for sharding, checkpoints and a [`Trainer`](super::Trainer).
    pub fn adam_w(&self, config: &AdamWConfig) -> Result<DistributedOptimizer> {
        DistributedOptimizer::adam_w(&self.graph, config)
    }

    /// Burn's SGD, for the same.
    pub fn sgd(&self, config: &SgdConfig) -> Result<DistributedOptimizer> {
        DistributedOptimizer::sgd(&self.graph, config)
    }

    /// Runs the backward pass of `loss`, averages the gradients over all ranks, and steps `optimizer`. Collective.
    ///
    /// `loss` is the mean over this rank's `weight` examples or tokens, and counts by that weight.
    #[track_caller]
    pub fn step<M: Module>(
        &mut self,
        module: &mut M,
        optimizer: &mut impl Optimizer,
        learning_rate: f64,
        loss: Tensor<1>,
        weight: usize,
    ) -> Result<Step> {
        let _call = CallSite::enter("Ddp::step");
        self.graph.replica.lock().check_no_trainer("step")?;
        self.accumulate(module, loss, weight)?;
        self.finish_step(module, optimizer, learning_rate)
    }

    /// Adds a micro-batch to the next [`step`](Self::step). It does not communicate unless weights are sharded.
    #[track_caller]
    pub fn accumulate<M: Module>(&mut self, module: &M, loss: Tensor<1>, weight: usize) -> Result<()> {
        let _call = CallSite::enter("Ddp::accumulate");
        backward(&self.graph, module, &loss, weight)
    }

    /// A [`step`](Self::step) with only what has been accumulated, which may be nothing. Collective.
    #[track_caller]
    pub fn finish_step<M: Module>(
        &mut self,
        module: &mut M,
        optimizer: &mut impl Optimizer,
        learning_rate: f64,
    ) -> Result<Step> {
        let _call = CallSite::enter("Ddp::finish_step");
        self.check(optimizer)?;
        self.change(module, |replica, module| {
            replica.finish_step(learning_rate, |rate, updates| self.apply(module, optimizer, rate, updates))
        })
    }

    /// Ends a loop in which ranks have different numbers of batches, by taking the others' steps. Collective.
    #[track_caller]
    pub fn join<M: Module>(&mut self, module: &mut M, optimizer: &mut impl Optimizer) -> Result<()> {
        let _call = CallSite::enter("Ddp::join");
        self.check(optimizer)?;
        let optimizer = RefCell::new(optimizer);
        let states = || match optimizer.borrow_mut().kind() {
            Kind::Burn(_) => Ok(Vec::new()),
            Kind::Distributed(optimizer) => optimizer.states(),
        };
        self.change(module, |replica, module| {
            replica.join_with(|rate, updates| self.apply(module, *optimizer.borrow_mut(), rate, updates), states)
        })
    }

    /// Waits for all ranks, and meanwhile serves the weights of the units that they still run. Collective.
    ///
    /// Call it after forward passes that not all ranks make alike, before a collective call on a `Communicator`.
    #[track_caller]
    pub fn barrier(&mut self) -> Result<()> {
        let _call = CallSite::enter("Ddp::barrier");
        self.graph.replica.lock().barrier()
    }

    /// The [`weighted_mean`](crate::weighted_mean) over the ranks that train, as at the end of an evaluation. Collective.
    #[track_caller]
    pub fn weighted_mean(&mut self, value: f64, weight: usize) -> Result<f64> {
        let _call = CallSite::enter("Ddp::weighted_mean");
        self.graph.replica.lock().weighted_mean(value, weight)
    }

    /// Fails, naming a parameter and a rank, if the ranks' copies of the module are not the same. Collective.
    #[track_caller]
    pub fn check_replicas<M: Module>(&mut self, module: &M) -> Result<()> {
        let _call = CallSite::enter("Ddp::check_replicas");
        lend(&self.graph, module, || self.graph.replica.lock().check_replicas())
    }

    /// A copy of the module with all its weights, however they are sharded, on every rank. Collective.
    #[track_caller]
    pub fn gather<M: Module>(&mut self, module: &M) -> Result<M> {
        let _call = CallSite::enter("Ddp::gather");
        self.graph.replica.lock().begin_call(Call::Weights)?;
        let whole = gather(&self.graph, module)?;
        self.graph.replica.lock().begin_call(Call::Weights)?;
        Ok(whole)
    }

    /// Has rank 0 write the whole module to a file that Burn's `load_file` reads, with or without units. Collective.
    #[track_caller]
    pub fn export<M: Module>(&mut self, module: &M, file: impl AsRef<Path>) -> Result<()> {
        let _call = CallSite::enter("Ddp::export");
        self.graph.replica.lock().begin_call(Call::Export)?;
        let comm = self.graph.replica.lock().groups.host().clone();
        let write =
            || gather(&self.graph, module)?.save_file(file).map_err(|error| DdpError::invalid(error.to_string()));
        let written = if comm.rank() == 0 { write() } else { Ok(()) };
        if written.as_ref().is_err_and(|error| error.transport_error().is_some()) {
            return written;
        }
        self.graph.replica.lock().begin_call(Call::Export)?;
        from_rank_zero(&comm, || written)
    }

    /// Saves the weights, the optimizer, the step count and `state`, such as the sampler. Collective.
    #[track_caller]
    pub fn save<M: Module, S: Serialize + DeserializeOwned + PartialEq>(
        &mut self,
        checkpoints: &mut Checkpoints,
        module: &M,
        optimizer: &DistributedOptimizer,
        state: &S,
    ) -> Result<()> {
        let _call = CallSite::enter("Ddp::save");
        optimizer.check_made_by(&self.graph)?;
        lend(&self.graph, module, || self.graph.replica.lock().save(checkpoints, &optimizer.states()?, state))
    }

    /// Loads the newest checkpoint, if there is one, and gives the state to carry on with. Collective.
    ///
    /// It may come from any number of ranks and any strategy. `fresh` is the state of a new run, as in
    /// [`Replica::resume`].
    #[track_caller]
    pub fn resume<M: Module, S: Serialize + DeserializeOwned>(
        &mut self,
        checkpoints: &mut Checkpoints,
        module: &mut M,
        optimizer: &mut DistributedOptimizer,
        fresh: S,
    ) -> Result<S> {
        let _call = CallSite::enter("Ddp::resume");
        optimizer.check_made_by(&self.graph)?;
        let mut states = optimizer.states()?;
        let state = self.change(module, |replica, _| replica.resume(checkpoints, &mut states, fresh))?;
        states.iter().for_each(|OptimizerState { index, steps, .. }| optimizer.set_steps(*index, *steps));
        Ok(state)
    }

    /// The ranks that train, for calls of your own. Under a [`Trainer`](super::Trainer) they change between steps.
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// The steps since the start of training, skipped ones and those before a loaded checkpoint too.
    pub fn steps(&self) -> u64 {
        self.graph.replica.lock().steps()
    }

    /// How long this rank's thread has communicated or waited for other ranks. What overlap hid is not counted.
    pub fn communication_time(&self) -> Duration {
        self.graph.replica.lock().communication_time()
    }

    fn check(&self, optimizer: &mut impl Optimizer) -> Result<()> {
        match optimizer.kind() {
            Kind::Distributed(optimizer) => optimizer.check_made_by(&self.graph),
            Kind::Burn(_) if self.graph.replica.lock().options.strategy == Strategy::NoShard => Ok(()),
            Kind::Burn(_) => {
                Err(DdpError::invalid("Burn's own optimizers cannot be sharded: make one with Ddp::adam_w or Ddp::sgd"))
            }
        }
    }

    /// Runs `work`, in which the core holds the weights.
    fn change<M: Module, R>(
        &self,
        module: &mut M,
        work: impl FnOnce(&mut Replica<TensorBuffer>, &mut M) -> Result<R>,
    ) -> Result<R> {
        forget_calls(&self.graph);
        take(&self.graph, module)?;
        let outcome = work(&mut self.graph.replica.lock(), module);
        give_back(&self.graph, module).and(outcome)
    }

    fn apply<M: Module>(
        &self,
        module: &mut M,
        optimizer: &mut impl Optimizer,
        learning_rate: f64,
        updates: Vec<Update<TensorBuffer>>,
    ) -> Result<()> {
        let optimizer = match optimizer.kind() {
            Kind::Burn(optimizer) => optimizer,
            Kind::Distributed(optimizer) => {
                optimizer.set_learning_rate(learning_rate);
                return optimizer.apply(updates);
            }
        };
        let mut means = HashMap::<_, _>::from_iter(updates.into_iter().map(|update| (update.index, update.gradient)));
        let mut gradients = GradientsParams::new();
        walk::visit(module, "", |field, param| {
            let Some(mean) = means.remove(&self.graph.index_of(field)?) else { return Ok(()) };
            param.set_gradient(into_tensor(&mean, &param.tensor().device())?, &mut gradients);
            Ok(())
        })?;
        give_back(&self.graph, module)?;
        *module = optimizer.step(learning_rate, module.clone(), gradients);
        take(&self.graph, module)
    }
}

impl Drop for Ddp {
    fn drop(&mut self) {
        forget_calls(&self.graph);
    }
}

impl std::fmt::Debug for Ddp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ddp").field("comm", &self.comm).finish_non_exhaustive()
    }
}
