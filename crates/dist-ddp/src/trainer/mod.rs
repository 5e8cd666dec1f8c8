//! Training that carries on when ranks are lost, leave or join.
//!
//! `driver` makes each change of the model a transaction, and brings a new group to one state. [`Training`] runs the
//! user's work around that, for any kind of model. `bare` is its face for a [`Replica`](crate::Replica), as
//! `candle::Trainer` is for a candle model.

mod bare;
mod driver;

use dist_core::log::warn;
use dist_engine::CallSite;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::report_lost_checkpoint;
use crate::error::BoxedError;
use crate::replica::{HasReplica, Prepared};
use crate::{Buffer, Checkpoints, DdpError, Result, Step};
pub use bare::Trainer;
use driver::Turn;
pub(crate) use driver::{Driver, Parts};

/// What a trainer is to do once the work that it was given has returned. All ranks must say the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Next {
    /// Take a step with the gradients that have been accumulated.
    Step,
    /// End the training. What the work has changed in the state is dropped.
    Stop,
}

/// Why a trainer has no more steps for this rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// All ranks have said [`Next::Stop`].
    Stopped,
    /// This rank has handed its part over, and the others train on. Its number and its weights are out of date.
    Left,
    /// So many ranks asked to leave that all have ended before the training was done.
    TooFewRanks,
}

/// The user's work on a model of the kind `M`.
pub(crate) type Work<'a, M, S> = dyn FnMut(&mut M, &mut S) -> Result<Next, BoxedError> + 'a;

/// A model together with its optimizer.
pub(crate) trait Trainable<B: Buffer>: Sized {
    fn with_parts<R>(&mut self, work: impl FnOnce(&mut Parts<B>) -> R) -> R;

    /// Checks the gradient of the first step, for which it may `run` the work again. Collective.
    ///
    /// It tells whether the work gave another loss the second time.
    fn check_gradients(&mut self, _: &Prepared<B>, _run: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<bool> {
        Ok(false)
    }

    /// Is called before each run of the work.
    fn begin_work(&mut self) {}
}

impl<B: Buffer, M: Trainable<B>> HasReplica<B> for M {
    fn with_replica<R>(&mut self, work: impl FnOnce(&mut crate::Replica<B>) -> R) -> R {
        self.with_parts(|parts| work(parts.replica))
    }
}

pub(crate) struct Training<M, B: Buffer, S> {
    pub(crate) model: M,
    pub(crate) driver: Driver<B, S>,
    /// [`Self::end`], whose bounds a `Drop` could have only if every type that holds this one had them too.
    on_drop: fn(&mut Self),
}

impl<M: Trainable<B>, B: Buffer, S: Clone + PartialEq + Serialize + DeserializeOwned> Training<M, B, S> {
    pub(crate) fn new(mut model: M, state: S) -> Result<Self> {
        Ok(Self { driver: model.with_parts(|parts| Driver::new(parts, state))?, model, on_drop: Self::end })
    }

    pub(crate) fn resume(&mut self, checkpoints: Checkpoints, every: u64) -> Result<()> {
        self.model.with_parts(|parts| self.driver.resume(parts, checkpoints, every))
    }

    pub(crate) fn step(&mut self, work: &mut Work<M, S>) -> Result<Option<Step>> {
        loop {
            match self.model.with_parts(|parts| self.driver.begin(parts))? {
                Turn::Report(step) => return Ok(step),
                Turn::Work => {
                    if let Err(error) = self.attempt(work) {
                        self.model.with_parts(|parts| self.driver.survive(parts, error))?;
                    }
                }
            }
        }
    }

    /// Runs the work, and does what it says.
    fn attempt(&mut self, work: &mut Work<M, S>) -> Result<()> {
        let Self { model, driver, .. } = self;
        let mut state = driver.state.clone();
        let other_calls = |model: &mut M| model.with_replica(|replica| replica.context.lock().other_calls);
        let before = other_calls(model);
        if run(model, work, &mut state)? == Next::Stop {
            return model.with_parts(|parts| driver.stop(parts));
        }
        // Work that evaluates or exports must not do so with the weights of a check, which waits for a plain step.
        let is_plain = other_calls(model) == before;
        let (prepared, learning_rate) = model.with_parts(|parts| {
            let learning_rate = parts.optimizer.learning_rate();
            (parts.replica.prepare(learning_rate), learning_rate)
        });
        let prepared = prepared?;
        if is_plain && !prepared.step.skipped && std::mem::take(&mut driver.is_first_step) {
            let set = |model: &mut M, rate: Option<f64>| {
                model.with_parts(|parts| rate.into_iter().for_each(|rate| parts.optimizer.set_learning_rate(rate)));
            };
            let varies = model.check_gradients(&prepared, &mut |model| {
                set(model, driver.learning_rate_before());
                run(model, work, &mut driver.state.clone()).map(drop)
            })?;
            set(model, learning_rate);
            if varies && state == driver.state && model.with_replica(|replica| replica.comm().rank()) == 0 {
                warn(
                    "the gradient check ran a step's work again and got another loss. If the work takes its batches \
                     from outside the Trainer's state, it has lost one: keep their position in the state",
                );
            }
        }
        model.with_parts(|parts| driver.step(parts, prepared, state))
    }

    /// A loop that is left by `break` or `?` ends as one that says `Next::Stop` or, on some ranks only, calls `leave`.
    fn end(&mut self) {
        if !self.driver.begin_to_drop() {
            return;
        }
        loop {
            match self.model.with_parts(|parts| self.driver.begin(parts)) {
                Ok(Turn::Report(Some(_))) => {}
                Err(error) if self.driver.has_checkpoints() => {
                    return report_lost_checkpoint(self.driver.job_rank(), &error);
                }
                _ => return,
            }
        }
    }
}

fn run<B: Buffer, M: Trainable<B>, S>(model: &mut M, work: &mut Work<M, S>, state: &mut S) -> Result<Next> {
    let context = model.with_replica(|replica| replica.context.clone());
    context.lock().batches.in_work = true;
    model.begin_work();
    let next = (CallSite::clear(), work(model, state)).1;
    context.lock().batches.in_work = false;
    next.map_err(DdpError::unboxed)
}

impl<M, B: Buffer, S> Drop for Training<M, B, S> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            (self.on_drop)(self);
        }
    }
}
