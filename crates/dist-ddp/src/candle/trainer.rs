//! The handle that a fault-tolerant training loop holds.

use std::sync::atomic::Ordering;

use candle_nn::Optimizer;
use dist_collectives::ReduceOp;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ddp::Ddp;
use super::device::TensorBuffer;
use super::optim::Resumable;
use crate::gradient_check::Verdict;
use crate::replica::{HasReplica, Prepared, check_gradients};
use crate::trainer::{Parts, Trainable, Training};
use crate::{Checkpoints, Ending, Next, Result, Step};

/// Trains a candle model so that each step is applied once, whichever ranks are lost, leave or join meanwhile.
///
/// It owns all that a step changes: the [`Ddp`], the optimizer, and a state `S` of your own that is the same on all
/// ranks, such as a [`Sampler`](crate::Sampler). The model needs
/// [`Options::fault_tolerant`](crate::Options::fault_tolerant), and the communicator of the whole job.
///
/// Dropping it before the training has ended is collective: if all ranks do, they save and end, and if only some do,
/// those hand their parts over. It panics if that save fails.
pub struct Trainer<O, S>(Training<(Ddp, O), TensorBuffer, S>);

impl<O: Optimizer + Resumable> Trainable<TensorBuffer> for (Ddp, O) {
    fn with_parts<R>(&mut self, work: impl FnOnce(&mut Parts<TensorBuffer>) -> R) -> R {
        self.0.with_parts(&mut self.1, work)
    }

    fn check_gradients(
        &mut self,
        prepared: &Prepared<TensorBuffer>,
        run: &mut dyn FnMut(&mut Self) -> Result<()>,
    ) -> Result<bool> {
        let is_smooth = !self.0.graph.is_nonsmooth.load(Ordering::Relaxed);
        let is_wanted = self.with_replica(|replica| {
            // A sampler that is not in the state would lose a batch to each further run.
            let samplers: Vec<_> = replica.requested.samplers.values().copied().collect();
            let may_run = replica.options.check_gradients && replica.context.lock().batches.has_only(&samplers);
            replica.groups.host().allreduce_scalar(u8::from(may_run && is_smooth), ReduceOp::Min)
        })?;
        let mut run = |model: &mut Self| run(model).map(|()| true);
        Ok(is_wanted == 1 && check_gradients(self, Some(prepared), &mut run)? == Verdict::Varies)
    }

    fn begin_work(&mut self) {
        self.0.begin_dropout();
    }
}

impl<O: Optimizer + Resumable, S: Clone + PartialEq + Serialize + DeserializeOwned> Trainer<O, S> {
    /// A trainer of `ddp`, from whose [`parameters`](Ddp::parameters) `optimizer` was made. It does not communicate.
    pub fn new(ddp: Ddp, optimizer: O, state: S) -> Result<Self> {
        Training::new((ddp, optimizer), state).map(Self)
    }

    /// Resumes from the newest checkpoint, and saves at the end and every `every` steps. Collective.
    ///
    /// If there is no checkpoint yet, the first step saves one. It is what the job goes back to if a shard is lost.
    /// With an `every` of 0, there are no saves but that one and the last.
    #[track_caller]
    pub fn with_checkpoints(mut self, checkpoints: Checkpoints, every: u64) -> Result<Self> {
        let _call = CallSite::enter("Trainer::with_checkpoints");
        self.0.resume(checkpoints, every).map(|()| self)
    }

    /// Runs `work`, and takes a step with the gradients that it has accumulated. Collective.
    ///
    /// After a failure it regroups, undoes what `work` did to the state, the learning rate and the model's buffers, and
    /// runs it again. So all collective calls belong in `work`, on [`Ddp::comm`]. The first step that makes none runs it
    /// a few more times too, on altered weights, to [check its gradients](crate::Options::check_gradients).
    ///
    /// It gives `None` after [`Next::Stop`] or [`leave`](Self::leave). With that, or with an error, this rank has left
    /// the job, and can communicate no more.
    #[track_caller]
    pub fn step(
        &mut self,
        mut work: impl FnMut(&mut Ddp, &mut O, &mut S) -> Result<Next, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Option<Step>> {
        let _call = CallSite::enter("Trainer::step");
        self.0.step(&mut |(ddp, optimizer), state| work(ddp, optimizer, state))
    }

    /// Has this rank hand its part to the others after the next step, so that nothing is lost.
    ///
    /// If too few would remain, all ranks end the training there.
    pub fn leave(&mut self) {
        self.0.driver.leaving = true;
    }

    /// The model's handle, for its steps, ranks and times. Collective calls belong in the work of a step.
    pub fn ddp(&self) -> &Ddp {
        &self.0.model.0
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

impl<O, S> std::fmt::Debug for Trainer<O, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("ddp", &self.0.model.0).finish_non_exhaustive()
    }
}
