//! The handle that a fault-tolerant training loop holds.

use burn::module::Module;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::backward::forget_calls;
use super::ddp::Ddp;
use super::memory::TensorBuffer;
use super::optimizer::DistributedOptimizer;
use super::weights::{give_back, take};
use crate::optim::Optimizer;
use crate::trainer::{Parts, Trainable, Training};
use crate::{Checkpoints, Ending, Next, Result, Step};

/// Trains a Burn module so that each step is applied once, whichever ranks are lost, leave or join meanwhile.
///
/// It owns all that a step changes: the [`Ddp`], the module, the optimizer, and a state `S` of your own that is the same
/// on all ranks, such as a [`Sampler`](crate::Sampler). The model needs
/// [`Options::fault_tolerant`](crate::Options::fault_tolerant), and the communicator of the whole job.
///
/// Dropping it before the training has ended is collective: if all ranks do, they save and end, and if only some do,
/// those hand their parts over. It panics if that save fails.
pub struct Trainer<M, S>(Training<Model<M>, TensorBuffer, S>);

/// The core holds the weights at all times but during the user's work.
struct Model<M> {
    ddp: Ddp,
    module: M,
    optimizer: DistributedOptimizer,
}

impl<M: Module> Trainable<TensorBuffer> for Model<M> {
    fn with_parts<R>(&mut self, work: impl FnOnce(&mut Parts<TensorBuffer>) -> R) -> R {
        let replica = &mut *self.ddp.graph.replica.lock();
        let outcome = work(&mut Parts { replica, optimizer: &mut self.optimizer });
        self.ddp.comm = replica.comm().clone();
        outcome
    }
}

impl<M: Module, S: Clone + PartialEq + Serialize + DeserializeOwned> Trainer<M, S> {
    /// A trainer of the `module` that `ddp` was made for. It does not communicate.
    pub fn new(
        ddp: Ddp,
        mut module: M,
        mut optimizer: DistributedOptimizer,
        learning_rate: f64,
        state: S,
    ) -> Result<Self> {
        optimizer.check_made_by(&ddp.graph)?;
        optimizer.set_learning_rate(learning_rate);
        take(&ddp.graph, &mut module)?;
        Training::new(Model { ddp, module, optimizer }, state).map(Self)
    }

    /// Resumes from the newest checkpoint, and saves at the end and every `every` steps. Collective.
    ///
    /// If there is no checkpoint yet, the first step saves one. It is what the job goes back to if a shard is lost.
    #[track_caller]
    pub fn with_checkpoints(mut self, checkpoints: Checkpoints, every: u64) -> Result<Self> {
        let _call = CallSite::enter("Trainer::with_checkpoints");
        self.0.resume(checkpoints, every).map(|()| self)
    }

    /// Runs `work` with the module, the learning rate and the state, and takes a step with what it has accumulated.
    ///
    /// After a failure it regroups, undoes what `work` did to those, and runs it again. So all collective calls belong in
    /// `work`, such as [`Ddp::export`] before [`Next::Stop`]. Collective.
    ///
    /// It gives `None` after [`Next::Stop`] or [`leave`](Self::leave). With that, or with an error, this rank has left
    /// the job, and can communicate no more.
    #[track_caller]
    pub fn step(
        &mut self,
        mut work: impl FnMut(&mut Ddp, &M, &mut f64, &mut S) -> Result<Next, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Option<Step>> {
        let _call = CallSite::enter("Trainer::step");
        self.0.step(&mut |Model { ddp, module, optimizer }, state| {
            give_back(&ddp.graph, module)?;
            let mut learning_rate = optimizer.learning_rate().unwrap_or_default();
            let next = work(ddp, module, &mut learning_rate, state);
            optimizer.set_learning_rate(learning_rate);
            forget_calls(&ddp.graph);
            take(&ddp.graph, module)?;
            next
        })
    }

    /// Has this rank hand its part to the others after the next step, so that nothing is lost.
    pub fn leave(&mut self) {
        self.0.driver.leaving = true;
    }

    /// The model's handle, for its steps, ranks and times. Collective calls belong in the work of a step.
    pub fn ddp(&self) -> &Ddp {
        &self.0.model.ddp
    }

    /// Why `step` has given `None`, once it has.
    pub fn ending(&self) -> Option<Ending> {
        self.0.driver.ending()
    }

    /// The state after the last step. A joiner has the job's once its first step has returned.
    pub fn state(&self) -> &S {
        &self.0.driver.state
    }

    /// The job ranks that the job has lost so far, without those that left on purpose.
    pub fn ranks_lost(&self) -> &[usize] {
        &self.0.driver.history.ranks_lost
    }

    /// The steps that the job has had to take again, because it went back to a checkpoint.
    pub fn steps_lost(&self) -> u64 {
        self.0.driver.history.steps_lost
    }
}

impl<M, S> std::fmt::Debug for Trainer<M, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("ddp", &self.0.model.ddp).finish_non_exhaustive()
    }
}
