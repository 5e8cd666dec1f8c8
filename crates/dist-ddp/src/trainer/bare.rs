//! The trainer of a bare [`Replica`].

use dist_collectives::Communicator;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Ending, Next, Parts, Trainable, Training};
use crate::agree::Settings;
use crate::buffer::gradient_type;
use crate::model::Model;
use crate::optim::Optimizer;
use crate::{Buffer, Checkpoints, OptimizerState, Replica, Result, Step, Update};

/// Trains a [`Replica`] so that each step is applied once, whichever ranks are lost, leave or join meanwhile.
///
/// It owns all that a step changes: the replica, the optimizer's buffers, and a state `S` of your own that is the same
/// on all ranks, such as a [`Sampler`](crate::Sampler). The replica needs
/// [`Options::fault_tolerant`](crate::Options::fault_tolerant), and the communicator of the whole job.
///
/// Dropping it before the training has ended is collective: if all ranks do, they save and end, and if only some do,
/// those hand their parts over. It panics if that save fails.
///
/// ```
/// # fn run(comm: &dist_collectives::Communicator) -> dist_ddp::Result<()> {
/// use dist_ddp::{Buffer, HostBuffer, Next, Options, Parameter, Replica, Sampler, Trainer};
///
/// let parameters = vec![Parameter::new("w", &[2], HostBuffer::from(vec![1.0f32, 2.0]))];
/// let replica = Replica::new(comm, parameters, Options::default().fault_tolerant(true))?;
/// let mut trainer = Trainer::new(replica, Sampler::new(1000, 32, 0)?, &[], |update, _| {
///     update.values.add_scaled(-0.1, &update.gradient)
/// })?;
/// while let Some(step) = trainer.step(|replica, sampler| {
///     if sampler.epoch() == 3 {
///         return Ok(Next::Stop);
///     }
///     let examples = sampler.next_batch(replica.comm());
///     let (loss, gradient) = (0.25, HostBuffer::from(vec![0.5f32, -0.5]));
///     gradient.scale(replica.loss_scale(examples.len()))?;
///     replica.accumulate(vec![Some(gradient)], loss, examples.len())?;
///     Ok(Next::Step)
/// })? {
///     println!("step {} had a loss of {}", trainer.steps(), step.loss);
/// }
/// # Ok(()) }
/// ```
pub struct Trainer<B: Buffer, S>(Training<(Replica<B>, ByRule<B>), B, S>);

impl<B: Buffer> Trainable<B> for (Replica<B>, ByRule<B>) {
    fn with_parts<R>(&mut self, work: impl FnOnce(&mut Parts<B>) -> R) -> R {
        work(&mut Parts { replica: &mut self.0, optimizer: &mut self.1 })
    }
}

impl<B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Trainer<B, S> {
    /// A trainer whose optimizer updates one parameter at a time, by `rule`. It does not communicate.
    ///
    /// For each parameter, the optimizer has a buffer of zeros for each name in `moments`. Its `steps` include the
    /// update that `rule` is called for.
    pub fn new(
        replica: Replica<B>,
        state: S,
        moments: &[&'static str],
        rule: impl FnMut(&Update<B>, &OptimizerState<B>) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let mut optimizer = ByRule { moments: moments.to_vec(), states: Vec::new(), rule: Box::new(rule) };
        optimizer.follow(&replica.groups.world, &replica.model)?;
        Training::new((replica, optimizer), state).map(Self)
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
    /// After a failure it regroups, undoes what `work` did to the state and to the model's buffers, and runs it again.
    /// So all collective calls belong in `work`, on [`Replica::comm`].
    ///
    /// It gives `None` after [`Next::Stop`] or [`leave`](Self::leave). With that, or with an error, this rank has left
    /// the job, and can communicate no more.
    #[track_caller]
    pub fn step(
        &mut self,
        mut work: impl FnMut(&mut Replica<B>, &mut S) -> Result<Next, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<Option<Step>> {
        let _call = CallSite::enter("Trainer::step");
        self.0.step(&mut |(replica, _), state| work(replica, state))
    }

    /// Has this rank hand its part to the others after the next step, so that nothing is lost.
    ///
    /// If too few would remain, all ranks end the training there.
    pub fn leave(&mut self) {
        self.0.driver.leaving = true;
    }

    /// The ranks that train now, for their numbers. Collective calls belong in the work of a [`step`](Self::step).
    pub fn comm(&self) -> &Communicator {
        self.0.model.0.comm()
    }

    /// Why `step` has given `None`, once it has.
    pub fn ending(&self) -> Option<Ending> {
        self.0.driver.ending()
    }

    /// The state after the last step. A joiner has the job's once its first step has returned.
    pub fn state(&self) -> &S {
        &self.0.driver.state
    }

    /// The steps since the start of training.
    pub fn steps(&self) -> u64 {
        self.0.model.0.steps()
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

type Rule<B> = dyn FnMut(&Update<B>, &OptimizerState<B>) -> Result<()> + Send;

/// An optimizer that is only a rule. Its learning rate is the rule's own business.
struct ByRule<B> {
    moments: Vec<&'static str>,
    /// By rising index.
    states: Vec<OptimizerState<B>>,
    rule: Box<Rule<B>>,
}

impl<B> ByRule<B> {
    fn place(&self, index: usize) -> usize {
        self.states.partition_point(|state| state.index < index)
    }
}

impl<B: Buffer> Optimizer<B> for ByRule<B> {
    fn learning_rate(&self) -> Option<f64> {
        None
    }

    fn set_learning_rate(&mut self, _: f64) {}

    fn settings(&self, _: &Model<B>) -> Settings {
        Settings::new()
    }

    fn apply(&mut self, updates: Vec<Update<B>>) -> Result<()> {
        updates.iter().try_for_each(|update| {
            let place = self.place(update.index);
            self.states[place].steps += 1;
            (self.rule)(update, &self.states[place])
        })
    }

    fn states(&self) -> Result<Vec<OptimizerState<B>>> {
        Ok(self.states.clone())
    }

    fn set_steps(&mut self, index: usize, steps: u64) {
        let place = self.place(index);
        self.states[place].steps = steps;
    }

    fn follow(&mut self, comm: &B::Comm, model: &Model<B>) -> Result<()> {
        let fresh = |(index, values): (usize, &B)| {
            let zeros = |&name| Ok((name, B::zeros(comm, gradient_type(values.element_type()), &[values.len()])?));
            Ok(OptimizerState::new(index, self.moments.iter().map(zeros).collect::<Result<_>>()?))
        };
        self.states = model.all_trained().map(fresh).collect::<Result<_>>()?;
        Ok(())
    }
}

impl<B: Buffer, S> std::fmt::Debug for Trainer<B, S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Trainer").field("replica", &self.0.model.0).finish_non_exhaustive()
    }
}
