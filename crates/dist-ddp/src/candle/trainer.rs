//! The handle that a fault-tolerant training loop holds.

use candle_nn::Optimizer;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::device::TensorBuffer;
use super::{Ddp, Resumable};
use crate::trainer::{Driver, Turn};
use crate::{Checkpoints, Ending, Next, Result, Step, successor};

/// Trains a candle model so that each step is applied once, whichever ranks are lost, leave or join meanwhile.
///
/// It owns all that a step changes: the [`Ddp`], the optimizer, and a state `S` of your own that is the same on all
/// ranks, such as a [`Sampler`](crate::Sampler). The model needs
/// [`Options::fault_tolerant`](crate::Options::fault_tolerant), and the communicator of the whole job.
pub struct Trainer<O, S> {
    ddp: Ddp,
    optimizer: O,
    driver: Driver<TensorBuffer, S>,
}

impl<O: Optimizer + Resumable, S: Clone + PartialEq + Serialize + DeserializeOwned> Trainer<O, S> {
    /// A trainer of `ddp`, from whose [`parameters`](Ddp::parameters) `optimizer` was made. It does not communicate.
    pub fn new(mut ddp: Ddp, mut optimizer: O, state: S) -> Result<Self> {
        let driver = ddp.with_model(&mut optimizer, |model| Driver::new(model.replica, model.optimizer, state))?;
        Ok(Self { ddp, optimizer, driver })
    }

    /// Resumes from the newest checkpoint, and saves at the end and every `every` steps. Collective.
    ///
    /// If there is no checkpoint yet, the first step saves one. It is what the job goes back to if a shard is lost.
    /// With an `every` of 0, there are no saves but that one and the last.
    pub fn with_checkpoints(mut self, checkpoints: Checkpoints, every: u64) -> Result<Self> {
        self.ddp.with_model(&mut self.optimizer, |model| self.driver.resume(model, checkpoints, every))?;
        Ok(self)
    }

    /// Runs `work`, and takes a step with the gradients that it has accumulated. Collective.
    ///
    /// After a failure it regroups, undoes what `work` did to the state, the learning rate and the model's buffers, and
    /// runs it again. So all collective calls belong in `work`, on [`Ddp::comm`].
    ///
    /// It gives `None` after [`Next::Stop`] or [`leave`](Self::leave). With that, or with an error, this rank has left
    /// the job, and can communicate no more.
    pub fn step(
        &mut self,
        mut work: impl FnMut(&mut Ddp, &mut O, &mut S) -> Result<Next, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Option<Step>> {
        let Self { ddp, optimizer, driver } = self;
        loop {
            match ddp.with_model(optimizer, |model| driver.begin(model))? {
                Turn::Report(step) => return Ok(step),
                Turn::Work(mut state) => {
                    let next =
                        successor::during(&driver.first, ddp.comm().clone(), || work(ddp, optimizer, &mut state));
                    ddp.with_model(optimizer, |model| driver.end(model, next, state))?;
                }
            }
        }
    }

    /// Has this rank hand its part to the others after the next step, so that nothing is lost.
    ///
    /// If too few would remain, all ranks end the training there.
    pub fn leave(&mut self) {
        self.driver.leaving = true;
    }

    /// The model's handle, for its steps, ranks and times. Collective calls belong in the work of a step.
    pub fn ddp(&self) -> &Ddp {
        &self.ddp
    }

    /// Why `step` has given `None`, once it has.
    pub fn ending(&self) -> Option<Ending> {
        self.driver.ending()
    }

    /// The state after the last step. A joiner has the job's once its first step has returned.
    pub fn state(&self) -> &S {
        &self.driver.state
    }

    /// The job ranks that the job has lost so far, without those that left on purpose.
    pub fn ranks_lost(&self) -> &[usize] {
        &self.driver.record.ranks_lost
    }

    /// The steps that the job has had to take again, because it went back to a checkpoint.
    pub fn steps_lost(&self) -> u64 {
        self.driver.record.steps_lost
    }
}

impl<O, S> std::fmt::Debug for Trainer<O, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("ddp", &self.ddp).finish_non_exhaustive()
    }
}
